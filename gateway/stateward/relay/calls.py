"""Tool calls, from the first request to the final result, and draining them when a trial ends.

All rounds of one request, and all polls of one MCP task, count as one call.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Literal

import msgspec

from stateward.relay.protocol.jsonrpc import META_PREFIX, Frame, dig, key
from stateward.relay.protocol.types import Caller, CallWatcher
from stateward.relay.upstream.servers import Server
from stateward.relay.upstream.transport import Headers, InternalRequest, Peer, Transport, TransportError
from stateward_checks.model.task import Fault

Outcome = Literal["succeeded", "failed"]

TASK_METHODS = frozenset({"tasks/get", "tasks/result", "tasks/update", "tasks/cancel"})
TASK_NOTIFICATIONS = frozenset({"notifications/tasks", "notifications/tasks/status"})
CANCEL_SECONDS = 5.0
"""How long to keep waiting for a reply after its request was cancelled."""
_POLL_SECONDS = 0.2
_KEPT_CALLS = 1024
_FINAL_STATUSES = ("completed", "failed", "cancelled")


class Exchange(msgspec.Struct, eq=False):
    """One message from the agent, and what the relay needs to handle its reply."""

    frame: Frame
    server: Server
    transport: Transport
    headers: Headers
    call: "ToolCall | None" = None
    hold_seconds: float = 0.0
    """How long a `delay` fault keeps the reply from the agent."""
    caller: Caller = Caller()
    peer: Peer | None = None


class ToolCall(msgspec.Struct, eq=False):
    seq: int
    opening: Exchange
    fault: Fault | None = None
    has_ended: bool = False
    unanswerable_since: float | None = None
    """When it was cancelled, or sent as a notification. The server need not say when it is done with it."""
    task_id: Hashable = None
    task_status: str | None = None
    request_state: object = None
    has_met_fault: bool = False


class AnsweredCall(msgspec.Struct):
    seq: int
    server: str
    tool: str
    succeeded: bool


class Calls:
    def __init__(self, watcher: CallWatcher) -> None:
        self._watcher = watcher
        self.count = 0
        self.running: dict[ToolCall, bool] = {}
        """The calls that may be writing now, and whether each still needs its `after_call`."""
        self._paused: list[ToolCall] = []
        self._tasks: dict[tuple[str, Hashable], ToolCall] = {}
        self.changed = asyncio.Event()

    async def start(self, call: ToolCall) -> None:
        self.running[call] = False
        try:
            await self._watcher.before_call(call.seq)
        except BaseException:
            self._remove(call)
            raise
        self.running[call] = True

    async def stop(self, call: ToolCall) -> None:
        if self.running.get(call):
            self.running[call] = False
            try:
                await self._watcher.after_call(call.seq)
                await self._write_meanwhile(call)
            finally:
                self._remove(call)

    def expect_no_answer(self, call: ToolCall) -> None:
        call.unanswerable_since = call.unanswerable_since or time.monotonic()
        self.changed.set()

    def continued_by(self, exchange: Exchange) -> ToolCall | None:
        """Return the paused call that this request continues: same caller, tool, arguments and state."""
        body = exchange.frame.body
        if body.request_state is None and body.input_responses is None:
            return None
        for call in self._paused:
            first = call.opening
            is_same_tool = first.server is exchange.server and first.frame.body.name == body.name
            is_same_caller = first.caller == exchange.caller
            is_next_round = is_same_tool and is_same_caller and call.request_state == body.request_state
            if is_next_round and _arguments_text(first) == _arguments_text(exchange):
                self._paused.remove(call)
                return call
        return None

    def of_task(self, server: str, frame: Frame) -> ToolCall | None:
        return self._tasks.get((server, key(frame.body.task_id)))

    def follow_reply(self, call: ToolCall, reply: Frame) -> Outcome | None:
        """Return the outcome that a reply to `tools/call` implies, or None if the call continues."""
        body = reply.body
        if reply.error is not None:
            return "failed"
        if body.result_type == "input_required":
            call.request_state = body.request_state
            self._paused = [*self._paused[-_KEPT_CALLS:], call]
            return None
        is_task = body.result_type == "task"
        if is_task or (body.task is not None and call.opening.frame.body.task is not None):
            call.task_id = key(body.task_id if is_task else dig(body.task, "taskId"))
            self._tasks[call.opening.server.name, call.task_id] = call
            if len(self._tasks) > _KEPT_CALLS:
                self._tasks = {name: each for name, each in self._tasks.items() if each in self.running}
            self.changed.set()
            return self.follow_task(call, "tools/call", reply)
        is_complete = reply.has_result and body.result_type in (None, "complete")
        return "succeeded" if is_complete and not body.is_error else "failed"

    def follow_task(self, call: ToolCall, method: str | None, frame: Frame) -> Outcome | None:
        """Return the outcome that an update of the call's MCP task implies, if any."""
        if method == "tasks/result":
            return "failed" if frame.error is not None or frame.body.is_error else "succeeded"
        status = frame.body.status or dig(frame.body.task, "status")
        if isinstance(status, str):
            call.task_status = status
        if status == "completed":
            result = frame.read("result" if frame.is_response else "params", "result")
            if result:
                return "failed" if dig(result, "isError") else "succeeded"
        # A task of the handshake era that failed still has a result, which says why.
        has_result = status == "failed" and call.opening.frame.version is None
        return "failed" if status in ("failed", "cancelled") and not has_result else None

    def end(self, call: ToolCall) -> None:
        call.has_ended = True
        if call.task_id is not None:
            self._tasks.pop((call.opening.server.name, call.task_id), None)

    def is_idle(self, call: ToolCall) -> bool:
        """Return whether, after a message about this call, the server has stopped working on it."""
        return call.has_ended or call.task_id is None or call.task_status in _FINAL_STATUSES

    def unfinished_tasks(self) -> list[ToolCall]:
        return list(self._tasks.values())

    async def _write_meanwhile(self, call: ToolCall) -> None:
        is_over = call.has_ended or call.task_status in _FINAL_STATUSES
        if call.fault is not None and call.fault.kind == "meanwhile" and is_over and not call.has_met_fault:
            call.has_met_fault = True
            await self._watcher.write_meanwhile(call.seq, call.fault)

    def _remove(self, call: ToolCall) -> None:
        self.running.pop(call, None)
        self.changed.set()


RecordPoll = Callable[[ToolCall, Frame, Frame], Awaitable[None]]


def _arguments_text(exchange: Exchange) -> str:
    return repr(exchange.frame.read("params", "arguments"))


async def wait_for_calls(calls: Calls, timeout: float, record_poll: RecordPoll, *, may_stop_servers: bool) -> list[int]:
    """Wait until no call can write any more. Return the numbers of those that still might."""
    deadline = time.monotonic() + timeout
    grace_seconds = min(CANCEL_SECONDS, timeout / 2)
    polls: dict[ToolCall, asyncio.Task[None]] = {}
    try:
        while (left := deadline - time.monotonic()) > 0:
            calls.changed.clear()
            for call in calls.unfinished_tasks():
                if call not in polls:
                    polls[call] = asyncio.create_task(_poll_task(calls, call, record_poll))
                    polls[call].add_done_callback(lambda _: calls.changed.set())
            polls_are_done = all(poll.done() for poll in polls.values())
            if polls_are_done and all(_is_past_grace(call, grace_seconds) for call in calls.running):
                if may_stop_servers:
                    await _stop_servers(calls, left)
                break
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(left, _POLL_SECONDS)):
                    await calls.changed.wait()
    finally:
        for poll in polls.values():
            poll.cancel()
    return sorted(call.seq for call in calls.running)


def _is_past_grace(call: ToolCall, grace_seconds: float) -> bool:
    since = call.unanswerable_since
    return since is not None and time.monotonic() - since >= grace_seconds


async def _stop_servers(calls: Calls, timeout: float) -> None:
    """End calls that will get no reply. A server that exits on EOF has finished with them."""
    servers = list({call.opening.server for call in calls.running})
    finished = await asyncio.gather(*(server.finish(timeout, any_status=True) for server in servers))
    for call in list(calls.running):
        if finished[servers.index(call.opening.server)]:
            await calls.stop(call)


async def _poll_task(calls: Calls, call: ToolCall, record_poll: RecordPoll) -> None:
    """Poll an MCP task that the agent has stopped polling."""
    opening = call.opening
    params: dict[str, object] = {"taskId": call.task_id}
    if opening.frame.version is not None:
        params["_meta"] = {name: value for name, value in opening.frame.meta.items() if name.startswith(META_PREFIX)}
    with contextlib.suppress(TransportError):
        while not call.has_ended:
            has_result = call.task_status in ("completed", "failed")
            method = "tasks/result" if has_result else "tasks/get"
            internal = InternalRequest.request(method, params, opening.transport, opening.headers)
            reply = await internal.ask()
            await asyncio.shield(record_poll(call, internal.frame, reply))
            if call.task_status == "input_required":
                await calls.stop(call)
                return
            if reply.error is not None:
                break
            if not calls.is_idle(call):
                await asyncio.sleep(_POLL_SECONDS)
    calls.expect_no_answer(call)
