"""Notice writes that bypass a trial's copy, and land on the source of a store under `clone`.

The source's fingerprint is sampled around a trial's calls for as long as its copy is unchanged.
A change with no call in flight shows that the source is simply busy. A change during a trial's
calls points at that trial, if nobody used the copy and the source then stays quiet.

Where one connection reaches both, a server may use the copy and the source alike. There, either of
those two signs is enough, a busy table excuses no other, and a call that names the source is refused.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from stateward.trial.environment.source_names import names_database
from stateward.trial.environment.strays import QUIET_SECONDS
from stateward.trial.environment.tracker import ChangeTracker, call_store
from stateward_adapters.stores.capabilities import (
    FingerprintsSource,
    FingerprintsTables,
    SharesConnections,
    TracksReads,
)
from stateward_adapters.stores.protocol import Session
from stateward_checks.model.errors import EvaluationError, StatewardError

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_SAMPLED_CALLS = 5
"""After a trial's first calls, one is sampled only if that adds little to the time since the last."""
_REST_FACTOR = 20
_BUSY_SECONDS = 600.0
"""For how long a table counts as busy after a change that no call explains."""
_ANY_TABLE = ""
"""Stands for all the tables of a store that has one fingerprint for them."""
_MAYBE_A_COLLEAGUE = (
    ". A read of the copy may have gone unseen, so if somebody else made that write, run the trial again"
)

_Result = TypeVar("_Result")


class SourceMonitor:
    """One source, as all the trials of a process see it."""

    def __init__(self, name: str, store: FingerprintsSource) -> None:
        self.calling: set[BypassCheck] = set()
        """The trials that had a call in flight since the last sample began."""
        self.source_name = store.source_name if isinstance(store, SharesConnections) else None
        """Set if a server that is given a copy can reach the source by this name."""
        self._name = name
        self._store = store
        self._lock = asyncio.Lock()
        self._fingerprints: Mapping[str, str] | None = None
        self._sampled_at = self._due_at = -math.inf
        self._busy_at: dict[str, float] = {}
        self._idle_seconds = 0.0
        """The time, so far, in which no call was in flight."""

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    @property
    def busy_tables(self) -> set[str]:
        return {table for table, at in self._busy_at.items() if time.monotonic() < at + _BUSY_SECONDS}

    async def fingerprint(self) -> str | None:
        return await self._ask(self._store.source_fingerprint)

    async def sample(self) -> None:
        async with self._lock:
            started = time.monotonic()
            earlier, self.calling = self.calling, {each for each in self.calling if each.in_flight}
            before, now = self._fingerprints, await self._ask(self._table_fingerprints)
            callers = earlier | self.calling
            if before is not None and now is not None:
                changed = {table for table in {*before, *now} if before.get(table) != now.get(table)}
                for caller in callers:
                    caller.changed_tables |= changed
                if not callers:
                    self._busy_at |= dict.fromkeys(changed, started)
            if before is not None and not callers:
                self._idle_seconds += started - self._sampled_at
            self._fingerprints, self._sampled_at = now, started
            self._due_at = started + max(_POLL_SECONDS, _REST_FACTOR * (time.monotonic() - started))

    async def quiet_among(self, tables: set[str], limit: float, *, is_doubtful: bool) -> set[str]:
        """Watch these tables, and return those that do not change by themselves.

        A few seconds say little of a writer that comes now and then. So where the other evidence is weak, or others
        do write to this source, it must have been watched for `limit` seconds in all.
        """
        deadline, briefly = time.monotonic() + QUIET_SECONDS + limit, self._idle_seconds + QUIET_SECONDS
        while tables - self.busy_tables and time.monotonic() < deadline:
            if self._idle_seconds >= max(briefly, limit if is_doubtful or self.busy_tables else 0):
                break
            await asyncio.sleep(_POLL_SECONDS)
            await self.sample()
        return tables - self.busy_tables

    def _table_fingerprints(self) -> Mapping[str, str]:
        store = self._store
        if isinstance(store, FingerprintsTables):
            return store.table_fingerprints()
        return {_ANY_TABLE: store.source_fingerprint()}

    async def _ask(self, question: Callable[[], _Result]) -> _Result | None:
        """Return None if the source cannot be reached: a copy does not need it."""
        try:
            return await call_store(self._name, question)
        except StatewardError as error:
            _log.debug("%s", error, extra={"store": self._name})
            return None


class BypassCheck:
    """One trial's calls, as they bear on one store."""

    def __init__(self, monitor: SourceMonitor, tracker: ChangeTracker) -> None:
        self.in_flight = 0
        self.changed_tables: set[str] = set()
        """The source's tables that changed during this trial's calls."""
        self._monitor = monitor
        self._tracker = tracker
        self._calls = 0
        self._is_sampling = False
        self._was_read: bool | None = False

    @property
    def store(self) -> str:
        return self._tracker.spec.name

    def refuse_named_source(self, request: str) -> None:
        """Raise `EvaluationError` for a call that would lead its server from the copy to the source."""
        name = self._monitor.source_name
        if name is not None and names_database(request, name):
            raise EvaluationError(
                f"the call names the database `{name}`, which is the source of store `{self.store}` and not this "
                "trial's copy; for a server whose calls choose the database, use `isolation: restore`"
            )

    async def before_call(self) -> None:
        self._calls += 1
        if self._is_in_doubt and not self.in_flight:
            self._is_sampling = self._calls <= _SAMPLED_CALLS or self._monitor.is_due
            if self._calls == 1:
                await self._tracker.use(_was_read)  # What a server read as it started does not count.
            elif self._is_sampling and not self._tracker.has_changed:
                await self._is_copy_read()  # A store may only see the reads that come before its next capture.
            if self._is_sampling:
                await self._monitor.sample()
        self.in_flight += 1
        self._monitor.calling.add(self)

    async def after_call(self) -> None:
        self.in_flight = max(self.in_flight - 1, 0)
        if self._is_sampling and self._is_in_doubt and not self.in_flight:
            await self._monitor.sample()

    async def verify(self, limit: float, *, has_succeeded: bool = True) -> None:
        """After the last capture: raise `EvaluationError` if the evidence points at this trial."""
        if not has_succeeded and self._monitor.source_name is None:
            return
        self.in_flight = 0
        if self._is_in_doubt and self in self._monitor.calling:
            await self._monitor.sample()
        if not self._is_in_doubt or not self.changed_tables:
            return
        is_copy_used = self._tracker.has_changed or await self._is_copy_read()
        source, tables = self._monitor.source_name, self.changed_tables
        if source is not None:
            if is_copy_used:
                tables = await self._monitor.quiet_among(tables, limit, is_doubtful=False)
            if tables:
                names = ", ".join(f"`{table}`" for table in sorted(tables) if table != _ANY_TABLE)
                raise EvaluationError(
                    f"the source of store `{self.store}` changed during this trial's calls{names and f' ({names})'}: "
                    f"a server seems to write to `{source}` whatever database its URL names, and that is not undone; "
                    f"give it `${{stores.{self.store}.database}}`, or use `isolation: restore`"
                )
        elif not is_copy_used and await self._monitor.quiet_among(tables, limit, is_doubtful=is_copy_used is None):
            caveat = _MAYBE_A_COLLEAGUE if is_copy_used is None else ""
            raise EvaluationError(
                f"the source of store `{self.store}` changed during this trial's calls and not after them, while the "
                "trial's copy did not change: a server seems to write to the source, perhaps through an API, and that "
                f"is not undone; point whatever writes at the copy, or use `isolation: restore`{caveat}"
            )

    def close(self) -> None:
        self.in_flight = 0

    async def _is_copy_read(self) -> bool | None:
        """Whether the copy was read since the first call began. None if that may have gone unseen."""
        if not self._was_read:
            answer = await self._tracker.use(_was_read)
            self._was_read = self._was_read if answer is False else self._was_read or answer
        return self._was_read

    @property
    def _is_in_doubt(self) -> bool:
        return self._monitor.source_name is not None or not (self._tracker.has_changed or self._monitor.busy_tables)


def _was_read(session: Session) -> bool | None:
    return session.was_read() if isinstance(session, TracksReads) else None
