"""One trial's traffic: journals every message, and follows each tool call to its end."""

import asyncio
import functools
import time
from collections.abc import Iterable

from stateward.concurrency import BackgroundTasks
from stateward.record.format.entries import Identified, JournalError, Logged, Message
from stateward.record.results.hints import LIST_CHANGED
from stateward.relay import identity
from stateward.relay.admission import Admission, Refusal
from stateward.relay.calls import TASK_NOTIFICATIONS, AnsweredCall, Calls, Exchange, Outcome, ToolCall, wait_for_calls
from stateward.relay.journal_writer import JournalWriter, message_of
from stateward.relay.policy import faults
from stateward.relay.policy.hints import Hints
from stateward.relay.policy.rules import Rules
from stateward.relay.policy.standing import StandingBans
from stateward.relay.protocol import jsonrpc
from stateward.relay.protocol.jsonrpc import Frame
from stateward.relay.protocol.types import Caller, RelayContext, ServerError, UnavailableError, UnverifiedError
from stateward.relay.server_requests import ServerRequest, ServerRequests, replace_roots
from stateward.relay.tool_lister import ToolLister
from stateward.relay.upstream.servers import Server, Servers
from stateward.relay.upstream.transport import NO_HEADERS, Headers, Transport, TransportError
from stateward.suite.config import Identity
from stateward.suite.credentials import cookie_secrets


class Relay:
    def __init__(self, servers: Servers, context: RelayContext, hints: Hints | None = None) -> None:
        self.servers, self._context = servers, context
        self.is_graded = context.task is not None
        self._asks_identity = context.identity != Identity()
        # A graded trial is one person's conversation.
        needs_subject = self._asks_identity and not self.is_graded
        standing = StandingBans(context.standing_bans, context.permits, needs_subject=needs_subject)
        self.rules = Rules(context.task, context.seed, standing)
        self.journal = JournalWriter(context.recorder)
        self.connected = False
        self.answered: list[AnsweredCall] = []
        """Kept only in a graded trial."""
        self.last_activity = time.monotonic()
        self.ending = asyncio.Event()
        self._background = BackgroundTasks()
        self._forwards_auth = any(server.launch.forward_auth for server in servers.by_name.values())
        self._calls = Calls(context.watcher)
        self._lost_requests: dict[tuple[str, ...], str] = {}
        """Why each request failed whose session the server had lost, until the agent repeats it."""
        hints = hints or Hints()
        self._admission = Admission(self.rules, self._calls, self.journal, self.ending, hints)
        self._tool_lister = ToolLister(hints, self.journal, may_open_session=self.is_graded)
        self._server_requests = ServerRequests(self.journal, self._background.start)
        self._identified: Identified | None = None
        self._unverified: UnverifiedError | None = None
        """Why the agent's latest message was refused, if that was for its token."""
        for server in servers.by_name.values():
            server.note = functools.partial(self.journal.note, "server", server.name)
            while server.unrecorded:
                server.note(server.unrecorded.popleft())

    @property
    def open_calls(self) -> int:
        """The number of calls that await a reply. Cancelled calls and MCP tasks do not keep a trial open."""
        return sum(call.unanswerable_since is None and call.task_id is None for call in self._calls.running)

    async def drain(self, timeout: float) -> list[int]:
        """Refuse new tool calls and wait for those in flight. Return any that may still be running."""
        self.ending.set()
        if self.is_graded:
            self._server_requests.decline_all()
        return await wait_for_calls(self._calls, timeout, self._record_poll, may_stop_servers=self.is_graded)

    def note_change(self) -> None:
        """Rows changed during one call alone, so its tool's hint is worth knowing."""
        if self._tool_lister.note_change() and not self.is_graded:
            self._background.start(self._tool_lister.ask_soon())

    async def before_session_ends(self) -> None:
        """Outside a graded trial, tools are listed only in an agent's own session, so this is the last chance."""
        if not self.is_graded:
            await self._tool_lister.ask()

    async def close(self, *, may_list_tools: bool = False) -> None:
        """Journal what the servers logged and how they failed. Nothing is appended afterwards.

        A graded trial lists tools only here, after its last capture, so that what a server then writes is not graded.
        """
        if self.journal.is_closed:
            return
        self.ending.set()
        try:
            for call in list(self._calls.running):
                await self._calls.stop(call)
            await self._background.close()
            for server in self.servers.by_name.values():
                await server.check()
                text = server.log.take(is_running=server.is_running)
                if text:
                    self.journal.note("server", server.name, text)
                if server.failure is not None:
                    self.journal.record_error(server.failure)
            for text in self._lost_requests.values():
                self.journal.record_error(f"{text}, as if it had lost the session, and the request was not repeated")
            if self.is_graded and self._unverified is not None:
                self.journal.record_error(f"the agent could not reach its tools: {self._unverified}")
            if may_list_tools:
                # After the failures, so that a server which dies of it does not make the trial an error.
                await self._tool_lister.ask()
            if self.journal.write_error is not None:
                self.journal.record_error(f"part of the traffic could not be recorded: {self.journal.write_error}")
        finally:
            self.journal.close()

    def server(self, name: str) -> Server:
        if name not in self.servers.by_name:
            raise UnavailableError(f"the server `{name}` is not part of the open trial")
        return self.servers.by_name[name]

    def mark_activity(self, headers: Headers) -> None:
        """Note that the agent sent something, and register its credentials for redaction."""
        self.connected = True
        self.last_activity = time.monotonic()
        if self._forwards_auth and headers.get("authorization"):
            self.conceal(identity.credentials_in(headers["authorization"]))
        if headers.get("cookie"):
            self.conceal(cookie_secrets(headers["cookie"]))

    def conceal(self, secrets: Iterable[str]) -> None:
        """Register credentials for redaction."""
        if self._context.conceal is not None:
            self._context.conceal(secrets)

    async def admit(self, exchange: Exchange, version: str | None, client_name: str | None) -> Refusal | None:
        """Journal a message from the agent. Return a refusal if the server must not see it."""
        frame, launch = exchange.frame, exchange.server.launch
        try:
            problem = await self._identify(exchange.headers) if self._asks_identity else None
        except JournalError as error:
            # The message would otherwise be recorded under the previous subject.
            return Refusal.unrecorded(exchange, error)
        if launch.roots:
            replace_roots(frame, launch)
        traceparent = span_id = None
        if frame.is_request:
            traceparent = identity.traceparent_of(frame, exchange.headers)
            if self._context.propagate is not None:
                span_id = identity.propagate(frame, traceparent, self._context.propagate)
        entry = message_of(launch.name, "agent", frame)
        if frame.is_response:
            entry.answers = None if problem else self._server_requests.answered(exchange.transport, frame)
        else:
            named = identity.agent_named_in(exchange.headers) or self._context.agent
            entry.agent = named or identity.client_name(frame) or client_name
            entry.transport, entry.traceparent, entry.span_id = launch.transport, traceparent, span_id
            entry.protocol_version = version if version and version.isascii() else None
        self._unverified = problem
        if problem is not None:
            refusal = self._admission.refuse_unverified(exchange, entry, problem)
            if self.is_graded and exchange.call is not None:
                # A task that expects no change would otherwise pass.
                self.journal.record_error(f"a call was refused for its token: {problem}", (exchange.call.seq,))
            return refusal
        user = self._identified
        exchange.caller = Caller(entry.agent, user.subject, user.verified) if user else Caller(entry.agent)
        refused = await self._admission.admit(exchange, entry)
        if refused is None and frame.method == "tools/call":
            self._tool_lister.note_call(exchange)
        return refused

    async def admit_without_message(self, method: str, headers: Headers) -> Refusal | None:
        """Return a refusal for an HTTP GET or DELETE that lacks a required token."""
        if not self._context.identity.require:
            return None
        _, problem = await identity.identify(self._context.identity, self._context.verifier, headers)
        if problem is None:
            return None
        self.journal.write(Logged(source="gateway", text=f"refused a {method}: {problem}"))
        return Refusal.unverified(None, problem)

    async def record_reply(self, exchange: Exchange, reply: Frame) -> None:
        """Journal the server's reply, capture the call's changes, and set `reply.data` for the agent."""
        self.last_activity = time.monotonic()
        request = exchange.frame
        server = exchange.server
        if self._lost_requests:
            self._lost_requests.pop(_purpose(exchange), None)
        # Break the reference cycle, so that a large message is freed with its call.
        call, exchange.call = exchange.call, None
        if request.method == "tools/list" and reply.error is None:
            server.catalog.learn(reply)
            self._tool_lister.learn(server.name, reply)
            self.rules.filter_list(server.launch, reply)
        entry = message_of(server.name, "server", reply)
        entry.answers = request.number
        if call is None or call.has_ended:
            reply.number = self.journal.write(entry)
            return
        if request.method == "tools/call":
            outcome = self._calls.follow_reply(call, reply)
        else:
            outcome = self._calls.follow_task(call, request.method, reply)
        is_nested = call.task_id is not None and request.method != "tasks/result"
        self._record(call, outcome, entry, reply, is_nested=is_nested)
        await self._capture_if_idle(call)
        if outcome is not None and call.fault is not None and call.fault.kind == "delay":
            exchange.hold_seconds = call.fault.seconds

    async def record_failure(self, exchange: Exchange, failure: TransportError) -> bytes:
        """Journal and return the error that the agent gets in place of a reply."""
        self.last_activity = time.monotonic()
        request = exchange.frame
        call = exchange.call
        server = exchange.server
        text = f"server `{server.name}` {failure}"
        data = jsonrpc.error_like(request.id, failure.body) or jsonrpc.error(request.id, text)
        entry = Message(server=server.name, sender="gateway", text=data.decode(), answers=request.number)
        if call is not None and request.method == "tools/call" and not call.has_ended:
            entry.call = call.seq
            entry.outcome = "failed"
            self._calls.end(call)
        self.journal.write(entry)
        if failure.server_failed:
            await server.wait_for_exit_reason()
            if server.failure:
                self.journal.record_error(server.failure)
            else:
                self.journal.record_error(text, (call.seq,) if call else ())
        elif failure.session_lost and self.is_graded and request.method in ("tools/call", "tools/list"):
            self._lost_requests[_purpose(exchange)] = text
        if call is not None and call.has_ended:
            await self._calls.stop(call)
        return data

    def record_unsolicited(self, server: Server, frame: Frame, transport: Transport, headers: Headers) -> bool:
        """Journal a server message that answers no open request. Return whether to forward it."""
        if frame.number is not None:
            return True
        if frame.is_response:
            # A resumed stream may deliver a tool list a second time.
            self.rules.filter_list(server.launch, frame)
        elif frame.method == LIST_CHANGED:
            self._tool_lister.note_list_changed(server.name)
        entry = message_of(server.name, "server", frame)
        call = self._calls.of_task(server.name, frame) if frame.method in TASK_NOTIFICATIONS else None
        if call is not None:
            outcome = self._calls.follow_task(call, frame.method, frame)
            self._record(call, outcome, entry, frame, is_nested=True)
            # Not awaited: a store's snapshot may need the stream that delivered this message.
            self._background.start(self._capture_if_idle(call))
            return True
        frame.number = self.journal.write(entry)
        return not frame.is_request or self._server_requests.asked(
            ServerRequest(frame, server.launch, transport, headers)
        )

    def cancelled(self, exchange: Exchange) -> None:
        if exchange.call is not None and exchange.frame.method == "tools/call":
            self._calls.expect_no_answer(exchange.call)

    async def abandon(self, exchange: Exchange) -> None:
        """Stop waiting for a reply. A graded trial keeps the call open until `drain`."""
        self.cancelled(exchange)
        call = exchange.call
        if not self.is_graded and call and call.task_id is None and call in self._calls.running:
            text = f"call {call.seq} got no reply; a later write of its own will not be tied to it"
            self.journal.note("gateway", exchange.server.name, text)
            await self._calls.stop(call)

    async def _identify(self, headers: Headers) -> UnverifiedError | None:
        """Journal a change of identity, and return the reason to refuse the request, if there is one.

        The identity applies to later entries, so do not await before the next.
        """
        identified, problem = await identity.identify(self._context.identity, self._context.verifier, headers)
        if identified is None and self._identified is not None:
            identified = Identified(subject=None, source=self._identified.source)
        if identified is not None and identified != self._identified:
            self.journal.require(identified)
            self._identified = identified
        return problem if self._context.identity.require else None

    def _record(
        self, call: ToolCall, outcome: Outcome | None, entry: Message, update: Frame, *, is_nested: bool
    ) -> None:
        entry.call = call.seq
        entry.outcome = outcome
        fault = call.fault if outcome else None
        if fault is not None:
            entry.fault = fault.kind
            if fault.kind in faults.REPLACING:
                faults.replace_result(update, call.opening.frame, fault, is_nested=is_nested)
                entry.altered = update.altered
        update.number = self.journal.write(entry)
        if entry.fault in faults.REPLACING:
            shown = update.data.decode(errors="replace")
            self.journal.write(
                Message(server=entry.server, sender="gateway", text=shown, call=call.seq, fault=entry.fault)
            )
        if outcome is not None:
            self._calls.end(call)
            if self.is_graded:
                tool = str(call.opening.frame.body.name)
                self.answered.append(AnsweredCall(call.seq, entry.server, tool, outcome == "succeeded"))
        if outcome == "succeeded":
            opening = call.opening
            self.rules.succeeded(call.seq, entry.server, opening.frame, update, opening.caller, is_nested=is_nested)

    async def _capture_if_idle(self, call: ToolCall) -> None:
        """Capture the call's changes if the server has stopped working on it."""
        if self._calls.is_idle(call):
            await self._calls.stop(call)
        if call.has_ended and call.fault is not None and call.fault.kind == "crash":
            await self._crash(call.opening.server, call.seq)

    async def _crash(self, server: Server, seq: int) -> None:
        if not server.launch.command:
            text = f"a `crash` fault cannot kill server `{server.name}`: Stateward did not start it"
            self.journal.record_error(text, (seq,))
        elif not self.ending.is_set():
            self.journal.note("gateway", server.name, f"killed after call {seq} and started again, as a fault asks")
            try:
                await server.restart()
            except ServerError as error:
                self.journal.record_error(str(error), (seq,))

    async def _record_poll(self, call: ToolCall, request: Frame, reply: Frame) -> None:
        """Journal the gateway's own poll of an MCP task, and its reply."""
        entry = message_of(call.opening.server.name, "gateway", request)
        entry.call = call.seq
        request.number = self.journal.write(entry)
        exchange = Exchange(request, call.opening.server, call.opening.transport, NO_HEADERS, call)
        await self.record_reply(exchange, reply)


def _purpose(exchange: Exchange) -> tuple[str, ...]:
    return exchange.server.name, str(exchange.frame.method), str(exchange.frame.body.name)
