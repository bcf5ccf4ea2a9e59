"""Capture one store's changes, and attribute them to the calls that were in flight."""

import asyncio
import itertools
import operator
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import msgspec

from stateward.concurrency import blocking, uninterrupted
from stateward.record.format.entries import Changed, Entry, Logged, Message, StoredChange, Watching
from stateward.suite.config import Limits
from stateward.trial.environment.attribution import Attributor, ChangeSink
from stateward_adapters.stores.capabilities import ChecksOnLoop, Defers, NamesWriters
from stateward_adapters.stores.protocol import Session, StoreError, StoreSpec, Transaction
from stateward_checks.model.errors import EvaluationError, StatewardError
from stateward_checks.model.evidence import Change, IgnoredPart, Op, StoreShape, Unlisted
from stateward_checks.model.ignore import TableView, changed_columns
from stateward_checks.model.values import Row

_Result = TypeVar("_Result")

OPEN_TRANSACTION_SECONDS = 3.0
_POLL_SECONDS = 0.05
# Past this many kinds of update, their columns are no longer warned apart, to keep the counts short.
_MAX_KINDS = 20


class ChangeTracker:
    """One session of one store. A graded trial has its own; audit trials share a source's."""

    def __init__(self, spec: StoreSpec, session: Session, limits: Limits, *, graded: bool) -> None:
        self.spec = spec
        self.session = session
        self.failure: StoreError | None = None
        self.has_startup_writes = False
        self.on_captured: Callable[[str, float], None] = lambda _store, _seconds: None
        self._limits = limits
        self._graded = graded
        self._budget = ChangeBudget(limits.diff_rows, spec.shape({}).ignore)
        self._attributor = Attributor(spec, graded=graded)
        self._sinks = self._attributor.sinks
        self._names_writers = session if isinstance(session, NamesWriters) else None
        self._defers = session if isinstance(session, Defers) else None
        self._checks_on_loop = session if isinstance(session, ChecksOnLoop) else None
        self._lock = asyncio.Lock()
        self._captures_begun = 0
        self._last_change = 0.0
        self._early_notes: list[Logged] = []
        """What services wrote as they started, before the trial had a journal."""
        self._described: tuple[object, ...] = ()

    @property
    def shape(self) -> StoreShape:
        return self.spec.shape(self.session.schema)

    @property
    def _is_behind(self) -> bool:
        return self._defers is not None and self._defers.is_behind

    @property
    def has_changed(self) -> bool:
        return bool(self._last_change)

    async def use(self, action: Callable[[Session], _Result]) -> _Result:
        """Call the session in a worker thread, when nothing else is doing so."""
        async with self._lock:
            return await call_store(self.spec.name, lambda: action(self.session))

    def join(self, sink: ChangeSink, trial: object) -> None:
        self._sinks[sink] = trial
        self._described = self._description()
        sink.record(self._watching())
        while self._early_notes:
            sink.record(self._early_notes.pop(0))

    def leave(self, sink: ChangeSink) -> None:
        self._attributor.leave(sink)

    async def before_call(
        self,
        sink: ChangeSink,
        seq: int,
        actor: Hashable = None,
        request: Message | None = None,
        *,
        has_services: bool = False,
    ) -> None:
        """Capture first where that is cheap, since a change between calls belongs to no call."""
        if self.session.pace == "around_calls" and self._attributor.is_idle:
            await self.capture()
        if sink in self._sinks:
            self._attributor.start(sink, seq, actor, request, has_services=has_services)

    async def after_call(self, sink: ChangeSink, seq: int, *, has_reply: bool = True) -> None:
        if sink not in self._sinks:
            return
        self._attributor.answer(sink, seq, has_reply=has_reply)
        captures = self.session.pace != "at_end"
        if captures:
            await self.capture()
        self._attributor.end(sink, seq, is_captured=captures and not self._is_behind)

    async def capture(self, *, final: bool = False) -> None:
        """Record what changed. Waiting callers share one capture, begun after they all asked."""
        await uninterrupted(self._capture(self._captures_begun, final=final))

    async def absorb_startup_writes(self, *, final: bool = False) -> None:
        """Make the start-up writes of servers or services part of the "before" state, and log them."""
        await uninterrupted(self._capture(self._captures_begun, final=final, startup=True))

    async def capture_meanwhile(self, seq: int) -> None:
        """Record what changed as someone else's: the writes of the `meanwhile` fault of call `seq`."""
        await uninterrupted(self._capture(self._captures_begun, final=True, meanwhile=seq))

    async def wait_until_quiet(self) -> None:
        """Return once the store has not changed for `settle` seconds."""
        quiet = self.spec.settle
        timeout = self.spec.settle_timeout
        started = time.monotonic()
        while quiet and self.failure is None:
            await asyncio.sleep(max(started, self._last_change) + quiet - time.monotonic())
            seen = self._last_change
            await self.capture()
            if self._last_change == seen:
                break
            if time.monotonic() > started + quiet + (timeout or self._limits.drain_seconds):
                raise EvaluationError(
                    f"store `{self.spec.name}` was never quiet for {quiet:g} s, so a write may still be running; "
                    "stop its background writer, lower `settle`, or raise "
                    + ("`settle.timeout`" if timeout else "`limits.drain_seconds`")
                )

    async def transaction_stays_open(self) -> bool:
        """Wait briefly for uncommitted writes to end. Return whether some are still open."""
        deadline = time.monotonic() + min(self._limits.drain_seconds, max(self.spec.settle, OPEN_TRANSACTION_SECONDS))
        while self.failure is None and await self.use(lambda session: session.writing()):
            if time.monotonic() > deadline:
                return True
            await asyncio.sleep(_POLL_SECONDS)
        return False

    async def query(self, sql: str) -> Sequence[Row]:
        limits = self._limits
        return await self.use(
            lambda session: session.query(sql, timeout=limits.check_seconds, max_rows=limits.query_rows)
        )

    async def _capture(
        self, begun_when_asked: int, *, final: bool, startup: bool = False, meanwhile: int | None = None
    ) -> None:
        async with self._lock:
            if self.failure is not None or (self._captures_begun > begun_when_asked and not final):
                return
            self._captures_begun += 1
            budget = self._budget
            if startup or meanwhile is not None or not self._graded:
                budget = ChangeBudget(self._limits.diff_rows, self.shape.ignore)
            self._attributor.begin_capture()
            started = time.monotonic()
            found = []
            if final or self._checks_on_loop is None or not await self._checks_on_loop.is_unchanged():
                found = await blocking(lambda: self._keep_changes(budget, final=final))
            self.on_captured(self.spec.name, time.monotonic() - started)
            if self.failure is not None:
                for sink in self._sinks:
                    sink.record_error(self.failure)
            if self._description() != self._described:
                self._described = self._description()
                self._broadcast(self._watching())
            if meanwhile is not None:
                for _, changed in found:
                    self._broadcast(msgspec.structs.replace(changed, attribution="other", meanwhile=meanwhile))
            elif not startup:
                self._attributor.record(found, is_complete=not self._is_behind)
                self._last_change = time.monotonic() if found else self._last_change
            elif found:
                self.has_startup_writes = True
                changes = [changed for _, changed in found]
                if self._sinks:
                    self._broadcast(_startup_note(self.spec.name, "its server", changes))
                else:
                    self._early_notes.append(_startup_note(self.spec.name, "the services", changes))

    def _keep_changes(self, budget: "ChangeBudget", *, final: bool) -> list[tuple[Transaction | None, Changed]]:
        found = []
        for transaction, group in itertools.groupby(self._read_changes(final=final), key=operator.itemgetter(0)):
            changes, unlisted = budget.keep(change for _, change in group)
            found.append((transaction, Changed(store=self.spec.name, calls=(), changes=changes, unlisted=unlisted)))
        return found

    def _read_changes(self, *, final: bool) -> Iterator[tuple[Transaction | None, Change]]:
        """Yield changes until the store fails: those read so far did happen, and are recorded."""
        try:
            with _as_store_error(self.spec.name):
                if self._names_writers is not None:
                    yield from self._names_writers.capture_transactions(final=final)
                else:
                    yield from ((None, change) for change in self.session.capture(final=final))
        except StatewardError as error:
            self.failure = StoreError(str(error))

    def _description(self) -> tuple[object, ...]:
        return self.session.schema, self.session.method, self.session.pace, self._is_behind

    def _broadcast(self, entry: Entry) -> None:
        for sink in self._sinks:
            sink.record(entry)

    def _watching(self) -> Watching:
        return Watching(
            store=self.spec.name,
            isolation=self.spec.isolation,
            method=self.session.method,
            pace=self.session.pace,
            tables=tuple(self.session.schema.values()),
            ignore=self.spec.ignore,
            ignore_parts=tuple(map(str, self.spec.ignore_parts)),
            unordered_lists=self.spec.unordered_lists,
            behind=self._is_behind,
            exclude=self.spec.exclude,
            settles=bool(self.spec.settle or self.spec.until),
            quiet=0.0 if self.spec.until else self.spec.settle,
        )


async def call_store(name: str, action: Callable[[], _Result]) -> _Result:
    with _as_store_error(name):
        return await blocking(action)


@contextmanager
def _as_store_error(name: str) -> Iterator[None]:
    """Turn any unexpected exception, also a third-party store's, into an error naming the store."""
    try:
        yield
    except StatewardError:
        raise
    except Exception as error:
        raise StoreError(f"store `{name}` failed: {type(error).__name__}: {error}") from error


def _startup_note(store: str, writer: str, found: list[Changed]) -> Logged:
    counts = Counter((change.table, change.op) for changed in found for change in changed.changes)
    for each in (each for changed in found for each in changed.unlisted):
        counts[each.table, each.op] += each.count
    summary = ", ".join(f"{count} × {op} {table}" for (table, op), count in counts.items())
    return Logged(source="gateway", text=f"store `{store}` changed as {writer} started, before any call: {summary}")


class ChangeBudget:
    """Keeps up to `limits.diff_rows` changes for the record, and counts the rest.

    Ignored changes have a budget of their own, so a busy log cannot crowd out the graded rows.
    """

    def __init__(self, rows: int, ignore: tuple[str | IgnoredPart, ...] = ()) -> None:
        self._rows = rows
        self._shape = StoreShape({}, ignore)
        self._views: dict[str, TableView] = {}
        self._kept: Counter[bool] = Counter()

    def keep(self, changes: Iterable[Change]) -> tuple[list[StoredChange], tuple[Unlisted, ...]]:
        kept: list[StoredChange] = []
        counted: Counter[tuple[str, Op, tuple[str, ...]]] = Counter()
        for change in changes:
            columns: tuple[str, ...] = ()
            if change.op == "update":
                columns = tuple(changed_columns(change.before or {}, change.after or {}))
            hidden = self._is_hidden(change, columns)
            if self._kept[hidden] < self._rows:
                self._kept[hidden] += 1
                kept.append(StoredChange.of(change))
                continue
            kind = change.table, change.op, columns
            if kind not in counted and len(counted) >= _MAX_KINDS:
                kind = change.table, change.op, ()
            counted[kind] += 1
        return kept, tuple(Unlisted(table, op, count, columns) for (table, op, columns), count in counted.items())

    def _is_hidden(self, change: Change, columns: tuple[str, ...]) -> bool:
        if change.table not in self._views:
            self._views[change.table] = TableView(self._shape, change.table)
        view = self._views[change.table]
        return view.is_hidden(change) if view.row_tests or view.members else view.hides_change(change.op, columns)
