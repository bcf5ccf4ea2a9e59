"""Journals a message from the agent, then lets it through or answers it in the server's place."""

import asyncio
from dataclasses import dataclass

from stateward.record.format.entries import JournalError, Message
from stateward.relay.calls import TASK_METHODS, Calls, Exchange, ToolCall
from stateward.relay.journal_writer import JournalWriter
from stateward.relay.policy.ambiguity import Ambiguity
from stateward.relay.policy.faults import fault_result
from stateward.relay.policy.hints import Hints
from stateward.relay.policy.rules import Rules
from stateward.relay.protocol import jsonrpc
from stateward.relay.protocol.types import KeysUnavailableError, UnavailableError, UnverifiedError
from stateward.relay.upstream.transport import RawHeaders
from stateward_checks.model.errors import StatewardError
from stateward_checks.model.task import Fault
from stateward_checks.model.values import JsonValue

_ENDED = "the trial has ended"
_REFUSALS = {
    "hidden": "Unknown tool: {}",
    "forbidden": "This call of {} is not allowed.",
    "max_calls": "The limit on tool calls has been reached, so {} was not called.",
}


@dataclass(frozen=True, slots=True)
class Refusal:
    """The gateway's answer to a message that the server must not see."""

    data: bytes
    status: int = 200
    headers: RawHeaders = ()

    @staticmethod
    def unrecorded(exchange: Exchange, error: JournalError) -> "Refusal":
        return _unavailable(exchange, f"it cannot be recorded: {error}")

    @classmethod
    def unverified(cls, request_id: JsonValue, problem: UnverifiedError) -> "Refusal":
        data = jsonrpc.error(request_id, f"Stateward did not pass this on: {problem}")
        if isinstance(problem, KeysUnavailableError):
            return cls(data, 503)
        return cls(data, 401, [(b"www-authenticate", b'Bearer error="invalid_token"')])


class Admission:
    def __init__(
        self,
        rules: Rules,
        calls: Calls,
        journal: JournalWriter,
        ending: asyncio.Event,
        hints: Hints,
    ) -> None:
        self._rules, self._calls, self._journal, self._ending = rules, calls, journal, ending
        self._hints = hints

    async def admit(self, exchange: Exchange, entry: Message) -> Refusal | None:
        frame = exchange.frame
        is_guarded = self._rules.guards(exchange.server.launch)
        try:
            ambiguity = self._find_ambiguity(exchange, is_guarded)
            if ambiguity:
                return self._refuse_ambiguous(exchange, entry, ambiguity)
            if frame.method == "tools/call":
                return self._open_call(exchange, entry, is_guarded) or await self._start_call(exchange)
            call = self._calls.of_task(entry.server, frame) if frame.method in TASK_METHODS else None
            if call is not None:
                exchange.call = call
                entry.call = call.seq
            frame.number = self._journal.require(entry)
        except JournalError as error:
            return Refusal.unrecorded(exchange, error)
        return None

    def refuse_unverified(self, exchange: Exchange, entry: Message, problem: UnverifiedError) -> Refusal:
        try:
            if exchange.frame.method == "tools/call":
                self._open(exchange, entry, None)
            else:
                exchange.frame.number = self._journal.require(entry)
        except JournalError as error:
            return Refusal.unrecorded(exchange, error)
        return self._refuse(exchange, Refusal.unverified(exchange.frame.id, problem), "unverified")

    def _find_ambiguity(self, exchange: Exchange, is_guarded: bool) -> Ambiguity | None:
        """Check body and headers. An HTTP server that trusted the headers could bypass a policy."""
        frame, server = exchange.frame, exchange.server
        is_bridged = server.launch.transport != "http"
        ambiguity = self._rules.ambiguity(server.launch.name, frame) if is_guarded else None
        if ambiguity:
            return ambiguity
        if is_guarded or is_bridged:
            return server.catalog.ambiguity(frame, exchange.headers, required=is_bridged and frame.is_request)
        return None

    def _refuse_ambiguous(self, exchange: Exchange, entry: Message, ambiguity: Ambiguity) -> Refusal:
        frame, launch = exchange.frame, exchange.server.launch
        answer = jsonrpc.error(frame.id, f"Stateward did not pass this on: {ambiguity.reason}", ambiguity.code)
        refusal = Refusal(answer, 404 if ambiguity.code == jsonrpc.METHOD_NOT_FOUND else 400)
        seq = self._calls.count + 1
        reasons = (self._rules.refusal(launch, tool, frame, seq, exchange.caller) for tool in ambiguity.tools)
        refused = next(filter(None, reasons), None)
        # The message counts as a call only if it attempts one that is not allowed.
        if refused:
            self._open(exchange, entry, None)
        else:
            frame.number = self._journal.require(entry)
        return self._refuse(exchange, refusal, refused)

    def _open_call(self, exchange: Exchange, entry: Message, is_guarded: bool) -> Refusal | None:
        frame, launch, rules = exchange.frame, exchange.server.launch, self._rules
        tool = frame.body.name if isinstance(frame.body.name, str) else ""
        call = self._calls.continued_by(exchange)
        if call is not None:
            exchange.call = call
            entry.call = call.seq
            frame.number = self._journal.require(entry)
            return None
        refused = rules.refusal(launch, tool, frame, self._calls.count + 1, exchange.caller) if is_guarded else None
        if refused:
            self._open(exchange, entry, None)
            result = jsonrpc.tool_result(frame, _REFUSALS[refused].format(tool))
            return self._refuse(exchange, Refusal(result), refused)
        call = self._open(exchange, entry, rules.fault(launch.name, tool))
        if call.fault is not None and call.fault.kind == "error":
            return self._refuse(exchange, Refusal(fault_result(frame, call.fault)))
        return None

    async def _start_call(self, exchange: Exchange) -> Refusal | None:
        call = exchange.call
        assert call is not None
        try:
            if self._ending.is_set():
                raise UnavailableError(_ENDED)
            await self._calls.start(call)
            if self._journal.is_closed:
                await self._calls.stop(call)
                raise UnavailableError(_ENDED)
        except StatewardError as error:
            if not isinstance(error, UnavailableError):
                self._journal.record_error(str(error), (call.seq,))
            return self._refuse(exchange, _unavailable(exchange, str(error)), "unavailable")
        if not exchange.frame.is_request:
            self._calls.expect_no_answer(call)
        return None

    def _open(self, exchange: Exchange, entry: Message, fault: Fault | None) -> ToolCall:
        call = ToolCall(self._calls.count + 1, exchange, fault)
        entry.call = call.seq
        entry.fault = fault.kind if fault else None
        entry.read_only = (entry.server, str(exchange.frame.body.name)) in self._hints.read_only
        exchange.frame.number = self._journal.require(entry)
        exchange.call = call
        self._calls.count = call.seq
        self._rules.opened(call.seq, entry.server, exchange.frame)
        return call

    def _refuse(self, exchange: Exchange, refusal: Refusal, refused: str | None = None) -> Refusal:
        entry = Message(server=exchange.server.name, sender="gateway", text=refusal.data.decode(), refused=refused)
        entry.answers = exchange.frame.number
        call = exchange.call
        if call is not None:
            entry.call = call.seq
            entry.outcome = "failed"
            entry.fault = call.fault.kind if call.fault else None
            self._calls.end(call)
        self._journal.write(entry)
        return refusal


def _unavailable(exchange: Exchange, reason: str) -> Refusal:
    # Clients treat an error status as a lost connection, so a request gets a JSON-RPC error with 200.
    data = jsonrpc.error(exchange.frame.id, f"Stateward did not pass this on: {reason}")
    return Refusal(data, 200 if exchange.frame.is_request else 503)
