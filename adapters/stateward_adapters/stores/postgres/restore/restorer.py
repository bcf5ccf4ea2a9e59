"""Restores a database to its baseline, in one transaction: the schema, then rows, then sequences."""

import contextlib
import textwrap
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import psycopg
from msgspec import structs

from stateward_adapters.stores.postgres import fingerprints
from stateward_adapters.stores.postgres.capture.baseline import Baseline, Versions, all_tables, read_sequences
from stateward_adapters.stores.postgres.capture.change_log import BRIEF_LOCK, event_triggers, snapshot_after_commit
from stateward_adapters.stores.postgres.capture.large_objects import large_object_changes, read_large_objects
from stateward_adapters.stores.postgres.capture.reader import diff_relation, is_small
from stateward_adapters.stores.postgres.capture.row_diff import RowDiff
from stateward_adapters.stores.postgres.catalog import cells
from stateward_adapters.stores.postgres.catalog.names import Names, has_rows, read_excluded, read_with_partitions
from stateward_adapters.stores.postgres.catalog.objects import SchemaObjects, read_objects, without_details
from stateward_adapters.stores.postgres.catalog.search_path import user_search_path
from stateward_adapters.stores.postgres.catalog.tables import Catalog, Layout, catalog_changes, read_catalog, read_lines
from stateward_adapters.stores.postgres.restore.large_objects import statements_to_restore
from stateward_adapters.stores.postgres.restore.rows import attempt_write, rewrite_rows
from stateward_adapters.stores.postgres.restore.schema import (
    SchemaRestorer,
    differing_keys,
    differing_storage,
    misplaced_columns,
)
from stateward_adapters.stores.postgres.server import LOCK_TIMEOUT, Connection, Server, cause, literal, value
from stateward_checks.model.evidence import Change

MAX_PASSES = 12
LOCK_ATTEMPTS = 6
BEFORE_ROWS = 20
"""Objects of a lower rank must exist before rows are written. The others may need correct rows first."""

_SEQUENCES_OF = """
    WITH tables AS (SELECT to_regclass(name) AS oid FROM unnest(%s::text[]) AS name),
    roots AS (TABLE tables UNION SELECT pg_partition_ancestors(oid) FROM tables)
    SELECT objid::regclass::text FROM pg_depend WHERE classid = 'pg_class'::regclass AND refobjid IN (TABLE roots)
    UNION SELECT refobjid::regclass::text FROM pg_depend JOIN pg_attrdef d ON (classid, objid) = (d.tableoid, d.oid)
    WHERE adrelid IN (TABLE roots)
"""


@dataclass(frozen=True, slots=True)
class Diff:
    """How the database differs from its baseline."""

    catalog: Catalog
    rows: RowDiff
    from_log: bool
    next_baseline: Baseline | None = None
    """Once it is reverted: the same baseline as of that moment, if the log can still be relied on."""


def block_writers(connection: Connection) -> bool:
    """Block writers until this transaction ends. Return False if an open write prevents that."""
    tables = all_tables(connection)
    for _ in range(LOCK_ATTEMPTS if tables else 0):
        with contextlib.suppress(psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected):
            with connection.transaction():
                normal_timeout = f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT}'"
                connection.execute(f"{BRIEF_LOCK}; LOCK TABLE {tables} IN EXCLUSIVE MODE; {normal_timeout}")
            return True
    return not tables


class Restorer:
    """Restores one baseline. Use it inside a transaction that has called `block_writers`."""

    def __init__(self, server: Server, connection: Connection, baseline: Baseline, scratch: Path) -> None:
        self._server, self._connection, self._baseline, self._scratch = server, connection, baseline, scratch
        self._wanted = self._latest = baseline.checkpoint.catalog
        self._search_path = self._wanted.search_path or user_search_path(connection)
        self._schema = SchemaRestorer(connection, self._search_path, self._read_objects)
        self._from_log = self._log_was_complete = False
        self._doubted: set[int] = set()
        """The tables that are compared although they have triggers."""
        self._resisting: dict[Layout, str] = {}
        """The relations whose rows could not be written, and why."""

    def has_baseline_catalog(self) -> bool:
        return fingerprints.fingerprint(self._connection) == self._wanted.fingerprint

    def diff(self) -> Diff:
        connection, catalog = self._connection, self._catalog()
        checkpoint, versions = self._baseline.checkpoint, self._baseline.versions
        self._log_was_complete = bool(
            catalog is self._wanted and checkpoint.log and checkpoint.log.is_intact(connection)
        )
        if self._log_was_complete and not is_small(self._baseline):
            self._doubted = Versions.read(connection).doubted(versions, checkpoint.logged()) if versions else set()
            return Diff(catalog, self._row_diff(catalog, from_log=True), from_log=True)
        rows = RowDiff(self._scratch)
        for oid in {*self._wanted.relations, *catalog.relations}:
            diff_relation(connection, self._baseline, catalog.relations.get(oid), oid, rows)
        return Diff(catalog, rows, from_log=False)

    def revert(self, diff: Diff) -> bool:
        """Restore the schema and the rows as far as possible. Return whether any rows are known to remain."""
        self._from_log = diff.from_log
        if diff.catalog.objects == self._wanted.objects and _layouts(diff.catalog) == _layouts(self._wanted):
            self._revert_rows(diff.catalog, diff.rows)
        else:
            self._connection.execute("SET LOCAL check_function_bodies = off")
            self._schema.undo_schema_renames(self._wanted.schemas, diff.catalog.schemas)
            catalog = self._catalog()
            self._schema.undo_renames(_names(self._wanted), {**_names(catalog), **catalog.excluded})
            self._protect_excluded()
            if not self._revert_with_column_order():
                self._revert_without_loss()
        self.revert_event_trigger_rows()
        return bool(self._resisting)

    def refresh_views(self, diff: Diff) -> list[str]:
        """Refresh the changed materialized views. Return those that still differ: they were stale before."""
        changed = {layout.sql for layout in diff.rows.layouts()}
        views = [each for each in self._wanted.relations.values() if each.materialized and each.layout.sql in changed]
        stale = []
        for view in views:
            with RowDiff(self._scratch) as rows:
                refreshed = self._schema.attempt(f"REFRESH MATERIALIZED VIEW {view.layout.sql}")
                if refreshed:
                    rows.compare(view.layout, self._baseline.lines(view.layout.oid), read_lines(self._connection, view))
                if not refreshed or rows.layouts():
                    stale.append(view.layout.table)
        if views:
            self.revert_event_trigger_rows()
        return stale

    def changed_large_objects(self) -> Iterator[Change]:
        """Yield the large objects that differ from the baseline, with the content that a revert would overwrite."""
        saved = self._baseline.large_objects
        if saved is None:
            return
        digests = {oid: each.digest for oid, each in saved.items()}
        for change in large_object_changes(digests, read_large_objects(self._server, self._connection)):
            if change.after:
                content = value(self._connection, f"SELECT lo_get({change.after['oid']!r})")
                yield replace(change, after={**change.after, "content": content})
            else:
                yield change

    def revert_large_objects(self) -> None:
        saved = self._baseline.large_objects
        if saved is not None:
            now = read_large_objects(self._server, self._connection)
            for statement in statements_to_restore(saved, now, Path(self._baseline.folder)):
                self._schema.attempt(statement, "pg_largeobject")
            if saved.keys() - now.keys():
                self.revert_event_trigger_rows()

    def revert_event_trigger_rows(self) -> None:
        """Revert what the user's event triggers wrote about our own DDL."""
        if event_triggers(self._connection):
            self._revert_rows(self._catalog())

    def reset_sequences(self) -> None:
        """Reset the sequences. Do this last: it survives a rollback, which would lead to duplicate ids."""
        new, in_use = read_sequences(self._connection), self._sequences_in_use()
        calls = [
            f"SELECT setval({literal(name)}, {last}, {called})"
            for name, (last, called) in self._baseline.sequences.items()
            if name in new and new[name] != (last, called) and name not in in_use
        ]
        if calls:
            self._connection.execute("; ".join(calls))

    def differences(self, *, every_row: bool = True) -> dict[str, str]:
        """Compare the database with the baseline, trusting no earlier step. Return how each object differs.

        Without `every_row`, a table whose log is beyond doubt is checked by that. The triggers have also logged each
        row that we wrote, as it was stored, so all entries since the baseline must cancel out.
        """
        catalog, found = self._catalog(), {}
        from_log = not every_row and self._from_log and self._log_is_complete(catalog)
        # A baseline that was taken from the log has no rows to compare with.
        with self._row_diff(catalog, from_log=from_log or not self._baseline.folder) as rows:
            for layout in _writable(catalog, rows):
                found[layout.table] = _with_reason("its rows differ", self._resisting.get(layout))
        readable = {each.layout.sql for each in catalog.relations.values()}
        for relation in self._wanted.relations.values():
            if relation.layout.sql not in readable:
                found[relation.layout.table] = "its rows cannot be read"
        for change in catalog_changes(self._wanted, catalog):
            found[change.table] = _with_reason(_describe(change), self._schema.failures.get(change.table))
        saved = self._baseline.large_objects
        if saved is not None:
            digests = {oid: each.digest for oid, each in saved.items()}
            if read_large_objects(self._server, self._connection) != digests:
                reason = self._schema.failures.get("pg_largeobject")
                found["pg_largeobject"] = _with_reason("a large object differs", reason)
        return dict(sorted(found.items()))

    def sequence_differences(self) -> dict[str, str]:
        """Return the sequences that are not as in the baseline, except those that were left on purpose."""
        now, in_use = read_sequences(self._connection), self._sequences_in_use()
        changed = [name for name, state in self._baseline.sequences.items() if now.get(name, state) != state]
        return {name: "its value differs" for name in changed if name not in in_use}

    def next_baseline(self) -> Baseline | None:
        """When nothing differs, return the baseline as of this transaction, so that its log is not read again."""
        baseline, catalog = self._baseline, self._latest
        if baseline.versions is None or not self._log_is_complete(catalog):
            return None
        # Turning the user's triggers off and on has changed the fingerprint.
        snapshot = snapshot_after_commit(self._connection)
        checkpoint = structs.replace(baseline.checkpoint, catalog=catalog, snapshot=snapshot)
        versions = structs.replace(Versions.read(self._connection), server=baseline.versions.server)
        return structs.replace(baseline, checkpoint=checkpoint, versions=versions)

    def _log_is_complete(self, catalog: Catalog) -> bool:
        """Whether the log has missed nothing. Since `diff`, our locks have kept others from the tables' triggers."""
        log = self._baseline.checkpoint.log
        has_same_tables = _layouts(catalog) == _layouts(self._wanted)
        return bool(self._log_was_complete and has_same_tables and log and log.is_intact(self._connection))

    def _sequences_in_use(self) -> set[str]:
        """Return the sequences of the tables that keep a trial's rows. A reset would repeat their ids."""
        tables = [layout.sql for layout in self._resisting]
        return {name for (name,) in self._connection.execute(_SEQUENCES_OF, [tables])} if tables else set()

    def _catalog(self) -> Catalog:
        """Return the catalog as it is now, with no more detail than the baseline has."""
        if fingerprints.fingerprint(self._connection) != self._latest.fingerprint:
            has_details = self._wanted.digests is not None
            self._latest = read_catalog(self._connection, self._wanted.default_schema, details=has_details)
        return self._latest

    def _read_objects(self) -> SchemaObjects:
        if fingerprints.quick_fingerprint(self._connection) == self._latest.quick_fingerprint:
            return self._latest.objects
        objects = read_objects(self._connection, self._wanted.default_schema)
        return without_details(objects) if self._wanted.digests is None else objects

    def _protect_excluded(self) -> None:
        """We have no rows of an excluded table. So undo its renames, and never rebuild what may hold its rows."""
        connection, before = self._connection, self._wanted.excluded
        self._schema.undo_renames(before, read_with_partitions(connection, before))
        for oid, new in (read_with_partitions(connection, before) | read_excluded(connection)).items():
            if (oid not in before or new.is_renamed_from(before[oid])) and has_rows(connection, oid):
                subject = new.subject(self._wanted.default_schema)
                self._schema.spare(subject, "it holds excluded rows, which would be lost")

    def _revert_with_column_order(self) -> bool:
        """If columns are out of order, rebuild them and what depends on them, provided that nothing is lost."""
        found, wanted = self._read_objects(), self._wanted.objects
        misplaced = list(misplaced_columns(found, wanted)) if self._wanted.digests is not None else []
        excluded = {names.subject(self._wanted.default_schema) for names in self._wanted.excluded.values()}
        misplaced = [key for key in misplaced if found[key].subject not in excluded]
        if not misplaced:
            return False
        wrong_keys = differing_keys(found, wanted)
        wrong_subjects = {change.table for change in catalog_changes(self._wanted, self._catalog())}
        droppable = {*misplaced, *(differing_storage(found, wanted) & found.keys())}
        with self._connection.transaction():
            for key in misplaced:
                self._schema.attempt(f"{found[key].drop} CASCADE")
            self._revert_with_schema()
            catalog = self._catalog()
            subjects = {change.table for change in catalog_changes(self._wanted, catalog)}
            lost = differing_keys(catalog.objects, wanted) - wrong_keys or subjects - wrong_subjects
            if not lost and not self._resisting and not self._not_wholly_restored(droppable):
                return True
            raise psycopg.Rollback
        return False

    def _revert_without_loss(self) -> None:
        """Dropping a changed table or column loses its values, unless the table can then be wholly restored."""
        found = self._read_objects()
        changed = differing_storage(found, self._wanted.objects) & found.keys()
        while True:
            with self._connection.transaction():
                self._revert_with_schema()
                at_risk = self._not_wholly_restored(changed - self._schema.not_rebuilt)
                if not at_risk:
                    return
                raise psycopg.Rollback
            self._schema.not_rebuilt |= at_risk

    def _not_wholly_restored(self, keys: set[str]) -> set[str]:
        """Return those of these tables and columns whose table still lacks its columns or its rows."""
        wanted = self._wanted.objects
        tables = {wanted[key].subject for key in differing_storage(self._read_objects(), wanted)}
        tables |= {layout.table for layout in self._resisting}
        return {key for key in keys if wanted[key].subject in tables}

    def _revert_with_schema(self) -> None:
        for _ in range(2):  # Rows can need a later object, such as the key of a published table.
            self._schema.restore(self._wanted.objects, below_rank=BEFORE_ROWS)
            self._revert_rows(self._catalog())
            self._schema.restore(self._wanted.objects)
            if not self._resisting:
                return

    def _revert_rows(self, catalog: Catalog, rows: RowDiff | None = None) -> None:
        """Revert all tables together or, failing that, as many as possible."""
        self._resisting = {}
        if not self._attempt_rows(catalog, None, rows):
            return
        for _ in range(MAX_PASSES):
            with self._row_diff(catalog, from_log=self._from_log) as remaining:
                layouts = _writable(catalog, remaining)
            errors = {layout: self._attempt_rows(catalog, [layout]) for layout in layouts}
            failed = {layout: error for layout, error in errors.items() if error}
            # Tables that refer to each other may only be restorable together.
            linked = [each for each, error in failed.items() if isinstance(error, psycopg.errors.ForeignKeyViolation)]
            together = len(linked) > 1 and not self._attempt_rows(catalog, linked)
            self._resisting = {layout: cause(error) for layout, error in failed.items()}
            if len(failed) == len(layouts) and not together:
                return

    def _attempt_rows(
        self, catalog: Catalog, only: Collection[Layout] | None, known: RowDiff | None = None
    ) -> psycopg.Error | None:
        """Revert these relations, or all. If that fails, change nothing and return the error."""

        def write() -> None:
            # Write, diff and repeat: where foreign keys stay on, a cascade can change restored rows.
            with contextlib.ExitStack() as diffs:
                rows = known
                for _ in range(MAX_PASSES):
                    rows = rows or diffs.enter_context(self._row_diff(catalog, from_log=self._from_log, only=only))
                    lines = {catalog.relations[each.oid]: each for each in _writable(catalog, rows)}
                    if not lines:
                        return
                    rewrite_rows(self._connection, self._search_path, list(lines), rows.lines)
                    rows = None
            raise psycopg.DataError("the rows keep changing as they are written")

        return attempt_write(self._connection, self._schema, write)

    def _row_diff(self, catalog: Catalog, *, from_log: bool, only: Collection[Layout] | None = None) -> RowDiff:
        """Diff the rows against the baseline's, both in the tables' current layout."""
        checkpoint, rows = self._baseline.checkpoint, RowDiff(self._scratch)
        by_name = {each.layout.sql: each for each in catalog.relations.values() if not only or each.layout in only}
        logged = {oid: each for oid, each in checkpoint.logged().items() if from_log and each.sql in by_name}
        logged = {oid: each for oid, each in logged.items() if oid not in self._doubted}
        if checkpoint.log and logged and checkpoint.log.read(self._connection, checkpoint.snapshot, logged, rows):
            rows.close()
            logged = {}
        for oid, relation in self._wanted.relations.items():
            old, new = relation.layout, by_name.get(relation.layout.sql)
            if oid in logged or not new or _columns(new.layout) != _columns(old):
                continue
            if oid in self._baseline.sizes:
                lines = _rearranged(self._baseline.lines(oid), old, new.layout)
                rows.compare(new.layout, lines, read_lines(self._connection, new))
            elif not relation.materialized:
                raise self._server.error(f"the log alone is not enough to restore `{old.table}`")
        return rows


def _describe(change: Change) -> str:
    """Say how a definition differs, by the first line that is new or else missing."""
    if not change.before or not change.after:
        return "it is new" if change.after else "it is missing"
    old, new = (str(side["definition"]).replace(";\n", "\n").split("\n") for side in (change.before, change.after))
    lines = [f"now: {line}" for line in new if line not in old] + [
        f"missing: {line}" for line in old if line not in new
    ]
    return textwrap.shorten(lines[0].replace("-- ", ""), 200) if lines else "its definition differs"


def _with_reason(difference: str, reason: str | None) -> str:
    return f"{difference}; {reason}" if reason else difference


def _names(catalog: Catalog) -> dict[int, Names]:
    return {oid: relation.layout.names for oid, relation in catalog.relations.items()}


def _layouts(catalog: Catalog) -> set[Layout]:
    return {relation.layout for relation in catalog.relations.values()}


def _writable(catalog: Catalog, rows: RowDiff) -> list[Layout]:
    return [layout for layout in rows.layouts() if not catalog.relations[layout.oid].materialized]


def _columns(layout: Layout) -> dict[str, str]:
    return {field.name: field.type for field in layout.fields}


def _rearranged(lines: Iterator[bytes], old: Layout, new: Layout) -> Iterator[bytes]:
    """Reorder cells to the current layout: a column that was dropped and added again may now be last."""
    names = [field.name for field in old.fields]
    order = [names.index(field.name) for field in new.fields]
    if order == sorted(order):
        return lines
    return (b"(" + b",".join([fields[each] for each in order]) + b")\n" for fields in map(cells.fields_of, lines))
