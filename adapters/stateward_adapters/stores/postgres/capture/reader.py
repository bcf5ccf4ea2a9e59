"""Finds what was committed since the previous capture.

Changes are read from the log for the tables that it covers, and a checksum shows which others to compare.
Once the catalog has changed, everything is compared. While no transaction ends on the server, nothing is read.
"""

import contextlib
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import psycopg
from msgspec.structs import replace

from stateward_adapters.stores.postgres import fingerprints
from stateward_adapters.stores.postgres.capture import event_loop
from stateward_adapters.stores.postgres.capture.baseline import (
    Baseline,
    Checkpoint,
    Versions,
    all_tables,
    checksums,
    select_checksums,
)
from stateward_adapters.stores.postgres.capture.row_diff import RowDiff
from stateward_adapters.stores.postgres.catalog.tables import Relation, read_catalog, read_lines
from stateward_adapters.stores.postgres.server import Connection, Server, one_snapshot, value
from stateward_adapters.stores.protocol import Pace

NEGLIGIBLE_BYTES = 256 << 10
"""Reading this much costs about as much as checking whether it changed."""
CHEAP_BYTES = 8 << 20
"""Reading this much after each call is affordable."""
VERIFIED_BYTES = 256 << 10
"""Up to this size, the final capture checks the log against the tables themselves."""


class ChangeReader:
    def __init__(
        self, server: Server, baseline: Baseline, scratch: Path, optional: Sequence[str], *, may_defer: bool = False
    ) -> None:
        """With `may_defer`, large tables that the log does not cover are left to the final capture."""
        self._may_defer = may_defer
        self.checkpoint = baseline.checkpoint
        self.tampered = False
        """Whether somebody has interfered with the log or its triggers."""
        self.server_fingerprint: str | None = None
        """The server's fingerprint, if the latest capture read it. That saves the caller a round trip."""
        self.has_read_log = False
        """Whether the latest capture took its changes from the log."""
        self._server, self._baseline, self._scratch, self._optional = server, baseline, scratch, optional
        self._reported = RowDiff(scratch)
        """The difference between the baseline and the state at the previous capture."""
        self._compared_all = False
        self._verified_on: Connection | None = None
        """The connection that read both fingerprints, no earlier than the checkpoint's snapshot."""

    @property
    def method(self) -> str:
        if not self.checkpoint.logged():
            return "comparing everything"
        unlogged = f", comparing {len(self.checkpoint.checksums)} without triggers" if self.checkpoint.checksums else ""
        return "trigger log" + unlogged + (", comparing everything after DDL" if self._compared_all else "")

    @property
    def pace(self) -> Pace:
        if not self.checkpoint.logged():
            return (
                "at_end" if self._may_defer and self._bytes(self.checkpoint.checksums) > CHEAP_BYTES else "after_calls"
            )
        return "after_calls" if self._bytes(self._checksummed_between_calls()) > NEGLIGIBLE_BYTES else "around_calls"

    @property
    def defers_tables(self) -> bool:
        """Whether a capture between calls leaves out the tables that the log does not cover."""
        checkpoint = self.checkpoint
        return self._may_defer and bool(checkpoint.logged()) and self._bytes(checkpoint.checksums) > CHEAP_BYTES

    def capture(self, connection: Connection, *, final: bool) -> RowDiff:
        """Return the lines added and removed. When nothing was committed, this takes one short query."""
        checkpoint = self.checkpoint
        if not final and self._nothing_committed(connection):
            self.has_read_log = False
            return RowDiff(self._scratch)
        if final and ((checkpoint.logged() and is_small(self._baseline)) or self._has_other_catalog(connection)):
            return self._capture(connection, None)
        if final:
            return self._capture(connection, checkpoint.checksums, self._doubted(connection))
        return self._capture(
            connection, self._checksummed_between_calls() if checkpoint.logged() else checkpoint.checksums
        )

    async def is_unchanged(self) -> bool:
        """Ask that short query from the event loop. After a no, the next capture does not ask it again."""
        connection = self._verified_on
        if connection is not None and not await event_loop.is_true(connection, self._select_nothing_committed()):
            self._verified_on = None
        return self._verified_on is not None

    def skip_changes(self, connection: Connection) -> None:
        """Skip the changes made so far."""
        unlogged = None if self._has_other_catalog(connection) else self.checkpoint.checksums
        self._capture(connection, unlogged, self._doubted(connection)).close()
        self._compared_all = False

    def close(self) -> None:
        self._verified_on = None  # The connection may go on to another session.
        self._reported.close()

    def _nothing_committed(self, connection: Connection) -> bool:
        try:
            return connection is self._verified_on and bool(value(connection, self._select_nothing_committed()))
        except psycopg.ProgrammingError:  # The log is gone.
            return False

    def _select_nothing_committed(self) -> str:
        """SQL for whether no writing transaction has ended since the checkpoint, in any database of the server.

        One that ends, prepared or not, either raises the snapshot's upper bound or leaves its list of running ones.
        A standby keeps no such list. A server that crashed may repeat a snapshot, but not on the same connection.
        """
        snapshot, log = self.checkpoint.snapshot, self.checkpoint.log
        refused = log.refusals if log else "false"  # A sequence changes without a commit.
        return f"SELECT pg_current_snapshot()::text = '{snapshot}' AND NOT pg_is_in_recovery() AND NOT {refused}"

    def _has_other_catalog(self, connection: Connection) -> bool:
        """Unlike the check between calls, this includes the server's built-in objects."""
        return fingerprints.fingerprint(connection) != self.checkpoint.catalog.fingerprint

    def _doubted(self, connection: Connection) -> Collection[int]:
        """Return the logged tables that may have been written to without their triggers."""
        versions = self._baseline.versions
        return Versions.read(connection).doubted(versions, self.checkpoint.logged()) if versions else ()

    def _checksummed_between_calls(self) -> Collection[int]:
        """Choose what to checksum. Deferring hides a reverted write; a materialized view only repeats its tables."""
        checkpoint = self.checkpoint
        if self._bytes(checkpoint.checksums) <= CHEAP_BYTES:
            return checkpoint.checksums
        return (
            ()
            if self._may_defer
            else [oid for oid in checkpoint.checksums if not checkpoint.catalog.relations[oid].materialized]
        )

    def _capture(
        self, connection: Connection, unlogged: Iterable[int] | None, doubted: Collection[int] = ()
    ) -> RowDiff:
        """Read the log, checksum `unlogged` and compare `doubted`. With None, compare everything."""
        with contextlib.ExitStack() as on_failure:
            delta = on_failure.enter_context(RowDiff(self._scratch))
            self.checkpoint = self._read(connection, unlogged, doubted, delta)
            self._reported.merge(delta)
            on_failure.pop_all()
        return delta

    def _read(
        self, connection: Connection, unlogged: Iterable[int] | None, doubted: Collection[int], delta: RowDiff
    ) -> Checkpoint:
        checkpoint = self.checkpoint
        self.has_read_log, self.server_fingerprint, self._verified_on = False, None, None
        if unlogged is not None:
            checked = [checkpoint.catalog.relations[oid] for oid in unlogged]
            with contextlib.suppress(psycopg.ProgrammingError):  # a table or the log is gone
                snapshot = None if doubted else self._snapshot_if_unchanged(connection, checked)
                if snapshot:
                    self._verified_on = connection
                    return replace(checkpoint, snapshot=snapshot)
                later = self._read_changes(connection, checked, doubted, delta)
                if later:
                    self.has_read_log, self._verified_on = checkpoint.log is not None, connection
                    return later
        delta.close()
        return self._read_everything(connection, delta)

    def _snapshot_if_unchanged(self, connection: Connection, checked: Sequence[Relation]) -> str | None:
        checkpoint = self.checkpoint
        sums = ", ".join(f"'{checkpoint.checksums[each.layout.oid]}'" for each in checked)
        same = f"{checksums(checked)} = ARRAY[{sums}]::text[]"
        if checkpoint.log:
            same = f"NOT {checkpoint.log.tampered} AND NOT {checkpoint.log.has_entries(checkpoint.snapshot)} AND {same}"
        snapshot, unchanged = select_checksums(connection, checked, f"SELECT pg_current_snapshot()::text, {same}")
        # Read the fingerprints second, so that they cover the time up to the snapshot.
        return snapshot if unchanged and self._has_same_user_objects(connection) else None

    def _has_same_user_objects(self, connection: Connection) -> bool:
        quick, self.server_fingerprint = fingerprints.quick_and_server_fingerprints(connection)
        return quick == self.checkpoint.catalog.quick_fingerprint

    def _read_changes(
        self, connection: Connection, checked: Sequence[Relation], doubted: Collection[int], delta: RowDiff
    ) -> Checkpoint | None:
        """Read the changes, or return None if that takes comparing everything."""
        checkpoint = self.checkpoint
        logged = {oid: layout for oid, layout in checkpoint.logged().items() if oid not in doubted}
        read = [*checked, *(checkpoint.catalog.relations[oid] for oid in doubted)]
        with one_snapshot(connection, lambda: ", ".join(f"ONLY {r.layout.sql}" for r in read if not r.materialized)):
            is_tampered = checkpoint.log.tampered if checkpoint.log else "false"
            select = f"SELECT pg_current_snapshot()::text, {is_tampered}, {checksums(checked)}"
            snapshot, tampered, sums = select_checksums(connection, checked, select)
            if tampered or not self._has_same_user_objects(connection):
                return None
            if checkpoint.log and checkpoint.log.read(connection, checkpoint.snapshot, logged, delta):
                return None
            now = {each.layout.oid: total for each, total in zip(checked, sums, strict=True)}
            changed = [oid for oid in now if now[oid] != checkpoint.checksums[oid]]
            self._compare(connection, checkpoint, [*changed, *doubted], delta)
        return replace(checkpoint, snapshot=snapshot, checksums={**checkpoint.checksums, **now})

    def _read_everything(self, connection: Connection, delta: RowDiff) -> Checkpoint:
        before = self.checkpoint
        catalog, log = before.catalog, before.log
        with one_snapshot(connection, lambda: all_tables(connection)):
            if fingerprints.fingerprint(connection) != catalog.fingerprint:
                catalog = read_catalog(connection, catalog.default_schema, self._optional)
                catalog.require_readable(self._server)
                self._compared_all = True
            remaining = before.logged().keys() & catalog.relations.keys()
            lost_triggers = any(not catalog.relations[oid].has_triggers for oid in remaining)
            if log and (lost_triggers or not log.is_intact(connection)):
                self.tampered, log = True, None
            checkpoint = Checkpoint.read(connection, catalog, log)
            self._compare(connection, checkpoint, {*before.catalog.relations, *catalog.relations}, delta)
        return checkpoint

    def _compare(self, connection: Connection, checkpoint: Checkpoint, oids: Collection[int], delta: RowDiff) -> None:
        if any(oid in self._baseline.checkpoint.catalog.relations and oid not in self._baseline.sizes for oid in oids):
            raise self._server.error(
                "the schema or the triggers changed, so the log cannot be relied on, and the database was too large to "
                "read beforehand; make schema changes between trials, or use `isolation: clone`"
            )
        for oid in oids:
            diff_relation(connection, self._baseline, checkpoint.catalog.relations.get(oid), oid, delta)
        for layout in self._reported.layouts():
            if layout.oid in oids:
                delta.add(layout, ((line, -count) for line, count in self._reported.lines(layout)))

    def _bytes(self, oids: Iterable[int]) -> int:
        relations = self.checkpoint.catalog.relations
        return sum(self._baseline.sizes.get(oid, relations[oid].estimated_bytes) for oid in oids)


def is_small(baseline: Baseline) -> bool:
    is_complete = len(baseline.sizes) == len(baseline.checkpoint.catalog.relations)
    size = sum(baseline.sizes.values()) + sum(baseline.appended.values())
    return is_complete and len(baseline.sizes) <= 50 and size <= VERIFIED_BYTES


def diff_relation(
    connection: Connection, baseline: Baseline, now: Relation | None, oid: int, row_diff: RowDiff
) -> None:
    old = baseline.checkpoint.catalog.relations.get(oid)
    if old and now and old.layout == now.layout:
        row_diff.compare(now.layout, baseline.lines(oid), read_lines(connection, now))
        return
    if old:
        row_diff.compare(old.layout, baseline.lines(oid), ())
    if now:
        row_diff.compare(now.layout, (), read_lines(connection, now))


def has_large_objects(connection: Connection) -> bool:
    return bool(value(connection, "SELECT EXISTS (SELECT FROM pg_largeobject_metadata)"))
