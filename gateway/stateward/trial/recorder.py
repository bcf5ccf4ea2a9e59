"""One journal being written: the relay's messages, and the row changes that go with its calls."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stateward.concurrency import blocking, uninterrupted
from stateward.record.format.entries import (
    Changed,
    Entry,
    Graded,
    Identified,
    JournalError,
    Logged,
    Message,
    Recorder,
    Troubled,
)
from stateward.record.storage.journal import Journal
from stateward.relay.protocol.types import CallWatcher, RelayContext
from stateward.relay.relay import Relay
from stateward.relay.upstream.process import Stop
from stateward.relay.upstream.servers import Servers
from stateward.trial.environment.environment import Environment
from stateward.trial.environment.holds import is_served_by_tool
from stateward.trial.environment.meanwhile import MeanwhileWriter
from stateward.trial.environment.stores import stored_secrets
from stateward.trial.environment.tracker import ChangeTracker
from stateward_checks.model.errors import EvaluationError, StatewardError
from stateward_checks.model.findings import Finding
from stateward_checks.model.task import Fault

_log = logging.getLogger(__name__)

LINGER_POLL_SECONDS = 0.05
_HANDSHAKES = frozenset({"initialize", "server/discover"})


class TrialRecorder:
    """The relay's `Recorder` and `CallWatcher`, and each store's `ChangeSink`."""

    def __init__(
        self,
        trial_id: str,
        journal: Journal,
        environment: Environment,
        context: Callable[[Recorder, CallWatcher], RelayContext],
    ) -> None:
        self.id = trial_id
        self.journal = journal
        self.opened_at = time.monotonic()
        self.has_error = False
        self._has_succeeded = False
        self._awaiting_reply: set[int] = set()
        self._subject: str | None = None
        self._caller: tuple[str | None, str | None] = (None, None)
        """The agent and the subject of the latest call."""
        self._request = Message(server="", sender="agent", text="")
        """That of the latest call."""
        self._write_error: JournalError | None = None
        """An entry could not be written, so this record can never support a pass."""
        self._environment = environment
        self._trackers: list[ChangeTracker] = []
        self._unread: list[ChangeTracker] = []
        """The trackers whose redacted columns the journal has not yet learned."""
        self.starting: dict[ChangeTracker, set[str]] = {}
        """The copies that only a starting server can have written to, and those servers' names."""
        self.relay: Relay | None = None
        self._meanwhile: MeanwhileWriter | None = None
        if environment.failure is None:
            if environment.servers is not None:
                self._start_relay(environment.servers, context(self, self))
            self._join_trackers()

    def absorb_startup_writes(self) -> None:
        """Count writes to a copy or a held source as start-up, until its servers have answered a handshake."""
        for tracker in self._trackers if self._environment.takes_startup_writes else ():
            servers = self._environment.servers_using(tracker.spec.name)
            if tracker.spec.isolation == "clone" and not is_served_by_tool(tracker.spec):
                self.starting[tracker] = {spec.name for spec in servers}
            elif tracker.spec.name in self._environment.holds and not all(spec.is_deployed for spec in servers):
                self.starting[tracker] = {spec.name for spec in servers if not spec.is_deployed}

    async def before_message(self) -> None:
        for tracker in [tracker for tracker, servers in self.starting.items() if not servers]:
            if self.starting.pop(tracker, None) is not None:
                await tracker.absorb_startup_writes()

    def append(self, entry: Entry) -> int:
        if type(entry) is Troubled:
            self.has_error |= entry.finding.kind == "evaluation_error"
        elif type(entry) is Changed:
            if (error := self._environment.check_change(entry)) is not None:
                self.record_error(error)
            if len(entry.calls) == 1 and self.relay is not None:
                self.relay.note_change()
        elif type(entry) is Identified:
            self._subject = entry.subject
        elif type(entry) is Message:
            if entry.sender == "agent" and entry.call is not None:
                self._caller = entry.agent, self._subject
                self._request = entry
            elif entry.sender == "server" and entry.call is not None:
                self._awaiting_reply.discard(entry.call)
            self._has_succeeded |= entry.outcome == "succeeded"
            self._environment.counters.count_message(entry)
            self._environment.note_message(entry)
            if self.starting:
                self._track_startup(entry)
        try:
            return self.journal.append(entry)
        except JournalError as error:
            self._environment.counters.journal_failures += 1
            self._write_error = error
            self.has_error = True
            raise

    def record(self, entry: Entry) -> None:
        try:
            self.append(entry)
        except JournalError as error:
            _log.error("%s", error, extra={"trial": self.id})

    def record_error(self, error: StatewardError) -> None:
        self.record(Troubled(finding=Finding("evaluation_error", str(error))))

    async def before_call(self, seq: int) -> None:
        # The relay has just recorded this call, and may record another while we wait.
        caller, request = self._caller, self._request
        self._environment.refuse_named_sources(request.server, request.text)
        await self._prepare_for_call()
        if self._meanwhile is not None:
            await self._meanwhile.before_call(seq)
        self._awaiting_reply.add(seq)
        for tracker in self._trackers:
            await tracker.before_call(self, seq, caller, request, has_services=bool(self._environment.service_specs))

    async def after_call(self, seq: int) -> None:
        has_reply = seq not in self._awaiting_reply
        self._awaiting_reply.discard(seq)
        if len(self._trackers) == 1:
            await self._trackers[0].after_call(self, seq, has_reply=has_reply)
        elif self._trackers:
            await asyncio.gather(*(tracker.after_call(self, seq, has_reply=has_reply) for tracker in self._trackers))
        await self._environment.after_call()
        if self._meanwhile is not None:
            self._meanwhile.after_call(seq)

    async def write_meanwhile(self, seq: int, fault: Fault) -> None:
        assert self._meanwhile is not None
        try:
            await uninterrupted(self._meanwhile.write(seq, fault))
        except StatewardError as error:
            self.record_error(error)

    async def drain(self, seconds: float) -> None:
        if self.relay is None:
            return
        running = await self.relay.drain(seconds)
        if running:
            calls = ", ".join(map(str, sorted(running)))
            message = (
                f"call {calls} had no reply {seconds:g} s after the trial ended, so its write may "
                "still be running; raise `limits.drain_seconds` if the tool is just slow"
            )
            self.record_error(EvaluationError(message))

    async def capture_after_state(self) -> None:
        await self._learn_secrets()
        uncommitted = []
        with self._recording_errors():
            for tracker in self._trackers:
                await self._environment.end_startup(tracker.spec.name)
                if self._environment.task is not None and await tracker.transaction_stays_open():
                    uncommitted.append(tracker)
            await self._environment.settle(self._trackers)
        for tracker in self._trackers:
            await tracker.capture(final=True)
        for tracker in uncommitted:
            with self._recording_errors():
                await self._end_open_transaction(tracker)
        await self._environment.refuse_bypassed_copies(has_succeeded=self._has_succeeded)

    async def linger(self, seconds: float) -> None:
        """Capture again and again, so that the journal shows when a late write landed."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self.has_error:
            started = time.monotonic()
            await self.capture()
            await asyncio.sleep(max(LINGER_POLL_SECONDS, 4 * (time.monotonic() - started)))

    async def capture(self) -> None:
        for tracker in self._trackers:
            await tracker.capture()

    async def stop(self) -> None:
        """Stop the relay and the trackers from adding to the journal."""
        if self.relay is not None:
            # A server that died of being asked could not restore its store.
            await self.relay.close(may_list_tools=not self._environment.restores_through_stack)
        for tracker in self._trackers:
            tracker.leave(self)
        services = self._environment.services
        if services is not None:
            for error in await services.deaths():
                self.record_error(error)
            self.record_service_logs()
        await self.record_refusals()

    async def record_refusals(self) -> None:
        for error in await self._environment.take_refusals():
            self.record_error(error)

    def record_service_logs(self) -> None:
        if self._environment.services is not None:
            for entry in self._environment.services.take_logs():
                self.record(entry)

    def ungraded_outcome(self) -> Graded:
        """Return `recorded`, or `error` if an evaluation error was recorded."""
        if not self.has_error:
            return Graded(status="recorded")
        entries = (stamped.entry for stamped in self.journal.entries())
        findings = tuple(entry.finding for entry in entries if isinstance(entry, Troubled))
        return Graded(status="error", findings=findings)

    async def seal(self, outcome: Graded) -> None:
        if self._write_error is not None:
            incomplete = Finding("evaluation_error", f"the record is incomplete: {self._write_error}")
            findings = (incomplete, *outcome.findings)
            outcome = Graded(status="error", findings=findings, task_hash=outcome.task_hash)

        def write() -> None:
            self.record(outcome)
            self.journal.seal()

        try:
            await blocking(write)
        except JournalError:
            self._environment.counters.journal_failures += 1
            raise

    def _start_relay(self, servers: Servers, context: RelayContext) -> None:
        self.relay = Relay(servers, context, self._environment.hints)
        if context.task is not None and any(fault.kind == "meanwhile" for fault in context.task.faults):
            environment = self._environment
            self._meanwhile = MeanwhileWriter(environment.trackers, environment.settle, context.limits.drain_seconds)

    @contextmanager
    def _recording_errors(self) -> Iterator[None]:
        try:
            yield
        except EvaluationError as error:
            self.record_error(error)

    async def _end_open_transaction(self, tracker: ChangeTracker) -> None:
        if not await tracker.use(lambda session: session.writing()):
            await tracker.capture(final=True)  # It may have committed since the last capture.
            return
        name = tracker.spec.name
        writers = self._environment.servers_using(name)
        # A service may be in the middle of a job, and stopping it would hide that job's writes.
        if not writers or not all(spec.command for spec in writers) or self._environment.service_specs:
            raise EvaluationError(
                f"a transaction on store `{name}` holds writes that were neither committed nor rolled back when the "
                "trial ended; make the server commit before it replies, or give the store a longer `settle`"
            )
        text = f"a server left a transaction open on store `{name}`, and was stopped"
        self.record(Logged(source="gateway", text=text))
        if self.relay is not None:
            await self.relay.close()
        await self._environment.stop_servers(Stop.GENTLE)
        await tracker.capture(final=True)

    async def _prepare_for_call(self) -> None:
        if self._unread:
            await self._learn_secrets()
        await self._environment.before_call()

    def _join_trackers(self) -> None:
        for tracker in self._environment.trackers.values():
            if tracker not in self._trackers:
                self._trackers.append(tracker)
                tracker.on_captured = self._environment.counters.count_capture
                tracker.join(self, self._environment)
                if self.journal.hides_columns:
                    self._unread.append(tracker)

    async def _learn_secrets(self) -> None:
        while self._unread:
            await self._learn_secrets_of(self._unread.pop())

    async def _learn_secrets_of(self, tracker: ChangeTracker) -> None:
        await tracker.use(lambda session: self.journal.learn(stored_secrets(session, tracker.spec, self.journal.hides)))

    def _track_startup(self, message: Message) -> None:
        for tracker, servers in list(self.starting.items()):
            if message.sender == "server" and message.answers is not None:
                servers.discard(message.server)
            elif message.sender == "agent" and _may_write(message, servers):
                del self.starting[tracker]


def _may_write(message: Message, still_starting: set[str]) -> bool:
    """Return whether this is a tool call, or more than a handshake with a starting server."""
    return message.call is not None or (message.server in still_starting and message.method not in _HANDSHAKES)
