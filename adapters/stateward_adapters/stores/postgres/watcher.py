"""Finding what was committed since the last look.

The log answers for the tables that it covers, and a checksum shows which of the others to compare. Once the catalog
has changed nothing is taken on trust, and everything is compared.
"""

import contextlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import psycopg

from stateward_adapters.stores.postgres.catalog import Relation, read_catalog
from stateward_adapters.stores.postgres.objects import FINGERPRINT
from stateward_adapters.stores.postgres.origin import (
    Origin,
    View,
    all_tables,
    checksums,
    lines_now,
    one_state,
    readable,
    view_of,
)
from stateward_adapters.stores.postgres.server import Connection, Server, first_rows, value
from stateward_adapters.stores.postgres.tally import Tally
from stateward_adapters.stores.protocol import Pace

TRIFLING_BYTES = 256 << 10
"""Reading this much costs about as much as asking whether to."""
CHEAP_BYTES = 8 << 20
"""Reading this much after each call is affordable."""
VERIFIED_BYTES = 256 << 10
"""Up to this size, a last look checks the log against the tables themselves."""


class Watcher:
    def __init__(
        self, server: Server, origin: Origin, scratch: Path, optional: Sequence[str], *, may_wait: bool = False
    ) -> None:
        """With `may_wait`, large tables that the log does not cover are left to the last look."""
        self._may_wait = may_wait
        self.view = origin.view
        self.tampered = False
        """Somebody has interfered with the log or its triggers."""
        self._server, self._origin, self._scratch, self._optional = server, origin, scratch, optional
        self._drift = Tally(scratch)
        """The state at the last look, less the origin."""
        self._compared_all = False

    @property
    def method(self) -> str:
        if not self.view.logged():
            return "comparing everything"
        unlogged = f", comparing {len(self.view.checksums)} without triggers" if self.view.checksums else ""
        return "trigger log" + unlogged + (", comparing everything after DDL" if self._compared_all else "")

    @property
    def pace(self) -> Pace:
        if not self.view.logged():
            return "at_end" if self._may_wait and self._bytes(self.view.checksums) > CHEAP_BYTES else "after_calls"
        return "after_calls" if self._bytes(self._summed_between_calls()) > TRIFLING_BYTES else "around_calls"

    def look(self, connection: Connection, *, final: bool) -> Tally:
        """The lines that came and went. When there are none, it takes one round trip."""
        view = self.view
        if final and view.logged() and is_small(self._origin):
            return self._look(connection, None)
        return self._look(connection, view.checksums if final or not view.logged() else self._summed_between_calls())

    def catch_up(self, connection: Connection) -> None:
        """Pass over what has happened so far."""
        self._look(connection, self.view.checksums).close()
        self._compared_all = False

    def close(self) -> None:
        self._drift.close()

    def _summed_between_calls(self) -> Collection[int]:
        """What is put off hides a write that is undone. A materialized view only repeats what its tables show."""
        view = self.view
        if self._bytes(view.checksums) <= CHEAP_BYTES:
            return view.checksums
        return () if self._may_wait else [oid for oid in view.checksums if not view.catalog.relations[oid].materialized]

    def _look(self, connection: Connection, unlogged: Iterable[int] | None) -> Tally:
        """Read the log and these other relations. With None, compare everything."""
        with contextlib.ExitStack() as on_failure:
            delta = on_failure.enter_context(Tally(self._scratch))
            self.view = self._read(connection, unlogged, delta)
            self._drift.absorb(delta)
            on_failure.pop_all()
        return delta

    def _read(self, connection: Connection, unlogged: Iterable[int] | None, delta: Tally) -> View:
        view = self.view
        if unlogged is not None:
            summed = [view.catalog.relations[oid] for oid in unlogged]
            with contextlib.suppress(psycopg.ProgrammingError):  # a table or the log is gone
                if snapshot := self._snapshot_if_quiet(connection, summed):
                    return replace(view, snapshot=snapshot)
                if later := self._read_changes(connection, summed, delta):
                    return later
        delta.close()
        return self._read_everything(connection, delta)

    def _snapshot_if_quiet(self, connection: Connection, summed: Sequence[Relation]) -> str | None:
        view = self.view
        sums = ", ".join(f"'{view.checksums[each.layout.oid]}'" for each in summed)
        same = f"{checksums(summed)} = ARRAY[{sums}]::text[]"
        if view.log:
            same = f"NOT {view.log.refusals} AND NOT {view.log.has_entries(view.snapshot)} AND {same}"
        # The fingerprint comes second, so that it vouches for the time up to the snapshot.
        (snapshot, quiet), (fingerprint,) = first_rows(
            connection, f"SELECT pg_current_snapshot()::text, {same}", FINGERPRINT
        )
        return snapshot if quiet and fingerprint == view.catalog.fingerprint else None

    def _read_changes(self, connection: Connection, summed: Sequence[Relation], delta: Tally) -> View | None:
        """None if it cannot be done without comparing everything."""
        view = self.view
        with one_state(connection, lambda: ", ".join(f"ONLY {r.layout.sql}" for r in summed if not r.materialized)):
            refused = view.log.refusals if view.log else "false"
            (snapshot, tampered, sums), (fingerprint,) = first_rows(
                connection, f"SELECT pg_current_snapshot()::text, {refused}, {checksums(summed)}", FINGERPRINT
            )
            if tampered or fingerprint != view.catalog.fingerprint:
                return None
            if view.log and view.log.read(connection, view.snapshot, view.logged(), delta):
                return None
            now = {each.layout.oid: total for each, total in zip(summed, sums, strict=True)}
            self._compare(connection, view, [oid for oid in now if now[oid] != view.checksums[oid]], delta)
        return replace(view, snapshot=snapshot, checksums={**view.checksums, **now})

    def _read_everything(self, connection: Connection, delta: Tally) -> View:
        before = self.view
        catalog, log = before.catalog, before.log
        with one_state(connection, lambda: all_tables(connection)):
            if value(connection, FINGERPRINT) != catalog.fingerprint:
                catalog = readable(self._server, read_catalog(connection, catalog.default_schema, self._optional))
                self._compared_all = True
            stripped = any(
                not catalog.relations[oid].has_triggers for oid in before.logged() if oid in catalog.relations
            )
            if log and (stripped or not log.is_intact(connection)):
                self.tampered, log = True, None
            view = view_of(connection, catalog, log)
            self._compare(connection, view, {*before.catalog.relations, *catalog.relations}, delta)
        return view

    def _compare(self, connection: Connection, view: View, oids: Collection[int], delta: Tally) -> None:
        if any(oid in self._origin.view.catalog.relations and oid not in self._origin.sizes for oid in oids):
            raise self._server.error(
                "the schema or the triggers changed, so the log cannot be relied on, and the database was too large to "
                "read beforehand; make schema changes between trials, or use `isolation: clone`"
            )
        for oid in oids:
            compare_with_origin(connection, self._origin, view.catalog.relations.get(oid), oid, delta)
        for layout in self._drift.layouts():
            if layout.oid in oids:
                delta.add(layout, ((line, -count) for line, count in self._drift.lines(layout)))

    def _bytes(self, oids: Iterable[int]) -> int:
        relations = self.view.catalog.relations
        return sum(self._origin.sizes.get(oid, relations[oid].estimated_bytes) for oid in oids)


def is_small(origin: Origin) -> bool:
    return (
        len(origin.sizes) == len(origin.view.catalog.relations) <= 50 and sum(origin.sizes.values()) <= VERIFIED_BYTES
    )


def compare_with_origin(connection: Connection, origin: Origin, now: Relation | None, oid: int, tally: Tally) -> None:
    then = origin.view.catalog.relations.get(oid)
    if then and now and then.layout == now.layout:
        tally.compare(now.layout, origin.lines(oid), lines_now(connection, now.layout))
        return
    if then:
        tally.compare(then.layout, origin.lines(oid), ())
    if now:
        tally.compare(now.layout, (), lines_now(connection, now.layout))
