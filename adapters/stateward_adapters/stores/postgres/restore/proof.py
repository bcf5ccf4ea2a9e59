"""Tries the undo on the real tables before it is needed, in transactions that are rolled back.

A few rows of each table are written back as a restore would write them. Locks are thus brief, and the user's
triggers do not fire. The expressions that a write evaluates are then tried on all rows, by reading.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence

import psycopg

from stateward_adapters.stores.postgres.capture.baseline import read_sequences
from stateward_adapters.stores.postgres.capture.change_log import BRIEF_LOCK, event_triggers
from stateward_adapters.stores.postgres.catalog.objects import SchemaObjects, read_objects
from stateward_adapters.stores.postgres.catalog.search_path import set_path
from stateward_adapters.stores.postgres.catalog.tables import Catalog, Layout, Relation, read_lines
from stateward_adapters.stores.postgres.exclusion import or_exclude
from stateward_adapters.stores.postgres.restore.draws import rolled_back
from stateward_adapters.stores.postgres.restore.rows import attempt_write, rewrite_rows, without_user_triggers
from stateward_adapters.stores.postgres.restore.schema import SchemaRestorer, is_fatal
from stateward_adapters.stores.postgres.server import Connection, Server, cause, value

SAMPLE_ROWS = 20
TABLES_AT_ONCE = 10

# Each condition holds for a row that could not be written back. An owner can drop a NOT VALID check meanwhile.
_CONDITIONS = """
    SELECT conrelid, format('a row breaks the constraint `%s`', conname),
           format('NOT (%s)', pg_get_expr(conbin, conrelid))
    FROM pg_constraint JOIN pg_class c ON c.oid = conrelid
    WHERE contype = 'c' AND (convalidated OR NOT pg_has_role(relowner, 'USAGE'))
      AND to_jsonb(pg_constraint) -> 'conenforced' IS DISTINCT FROM 'false'
    UNION ALL
    SELECT attrelid, format('a row breaks NOT NULL on `%s`', attname), format('pg_catalog.num_nulls(%I) > 0', attname)
    FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
    WHERE attnotnull AND attnum > 0 AND c.oid >= 16384 AND NOT pg_has_role(relowner, 'USAGE')
    UNION ALL
    SELECT attrelid, format('a stored value of `%s` is not what its expression gives now', attname),
           format('ROW((%s)::%s)::text <> ROW(%I)::text', pg_get_expr(adbin, adrelid),
                  format_type(atttypid, atttypmod), attname)
    FROM pg_attribute JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum) WHERE attgenerated = 's'
    UNION ALL
    SELECT indrelid, '', format('CASE WHEN %s THEN ROW(%s)::text IS NULL END',
                                coalesce(pg_get_expr(indpred, indrelid), 'true'), pg_get_expr(indexprs, indrelid))
    FROM pg_index WHERE indexprs IS NOT NULL OR indpred IS NOT NULL
    UNION ALL
    -- Reading a value from text applies the constraints of the domains in it.
    SELECT attrelid, '', format('ROW(%I::text::%s)::text IS NULL', attname, format_type(atttypid, atttypmod))
    FROM pg_attribute WHERE atttypid >= 16384 AND attnum > 0 AND NOT attisdropped
"""
_IS_DROPPABLE = """
    SELECT FROM pg_constraint JOIN pg_type t ON t.oid = contypid
    WHERE conname = %s AND NOT convalidated AND pg_has_role(typowner, 'USAGE')
"""
_IS_WRITTEN = "SELECT FROM pg_locks WHERE pid = pg_backend_pid() AND relation = %s AND mode = 'RowExclusiveLock'"

logger = logging.getLogger(__name__)


class RestoreProof:
    """Remembers which schema was proved restorable, so that only a store's first trial pays for the proof."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._proved: SchemaObjects | None = None

    def require(self, connection: Connection, catalog: Catalog) -> None:
        """Refuse a database that could not be restored."""
        if catalog.objects == self._proved:
            return
        trial = UndoTrial(connection, catalog)
        problems = [f"{problem}; {remedy}" for problem, remedy in trial.problems()]
        if problems:
            raise self._server.error("no trial was started, because " + "\nand ".join(problems))
        if trial.locked:
            logger.warning("the undo could not be tried on locked tables", extra={"tables": trial.locked})
        else:
            self._proved = catalog.objects


class UndoTrial:
    """Run it under the source's exclusive lock."""

    def __init__(self, connection: Connection, catalog: Catalog) -> None:
        self.locked: list[str] = []
        """The tables that another connection's lock kept us from trying."""
        self._connection, self._catalog, self._path = connection, catalog, catalog.search_path
        self._event_triggers = event_triggers(connection)
        self._has_sequences = bool(read_sequences(connection))

    def problems(self) -> Iterator[tuple[str, str]]:
        """Yield each table that could not be restored and why, with the remedy."""
        tables = [each for each in self._catalog.relations.values() if not each.materialized]
        conditions = self._connection.execute(_CONDITIONS).fetchall()
        for start in range(0, len(tables), TABLES_AT_ONCE):
            group = tables[start : start + TABLES_AT_ONCE]
            group_failed = self._write(group)
            for relation in group:
                own = [(reason, sql) for oid, reason, sql in conditions if oid == relation.layout.oid]
                error = self._write([relation]) if group_failed else None
                error = error or self._scan(relation, own) or self._check_event_triggers(relation)
                if isinstance(error, psycopg.errors.LockNotAvailable | psycopg.errors.DeadlockDetected):
                    self.locked.append(relation.layout.table)
                elif error:
                    problem = f"`{relation.layout.table}` could not be restored: {cause(error)}"
                    yield problem, self._remedy(relation.layout, error)

    def _write(self, relations: Sequence[Relation]) -> psycopg.Error | None:
        connection = self._connection

        def write() -> None:
            sample = f"LIMIT {SAMPLE_ROWS} FOR UPDATE SKIP LOCKED"
            lines = {each.layout: list(read_lines(connection, each, sample)) for each in relations}
            both_ways = {each: [(line, count) for line in lines[each] for count in (1, -1)] for each in lines}
            rewrite_rows(connection, self._path, relations, both_ways.__getitem__)

        schema = SchemaRestorer(connection, self._path, lambda: read_objects(connection, self._catalog.default_schema))
        with self._rolled_back():
            return attempt_write(connection, schema, write)

    def _scan(self, relation: Relation, conditions: Sequence[tuple[str, str]]) -> psycopg.Error | None:
        connection = self._connection
        for reason, condition in conditions:
            try:
                with connection.transaction(force_rollback=True):
                    connection.execute(f"SET TRANSACTION READ ONLY; {BRIEF_LOCK}; {set_path(self._path)}")
                    if value(connection, f"SELECT true FROM ONLY {relation.layout.sql} WHERE {condition} LIMIT 1"):
                        return psycopg.IntegrityError(reason)
            except psycopg.errors.ReadOnlySqlTransaction:
                continue  # A function that writes can only be tried on the sample.
            except psycopg.Error as error:
                if is_fatal(connection, error):
                    raise
                if not connection.execute(_IS_DROPPABLE, [error.diag.constraint_name]).rowcount:
                    return error
        return None

    def _check_event_triggers(self, relation: Relation) -> psycopg.Error | None:
        """A table can never be restored if an event trigger writes to it when we turn its triggers back on."""
        if not self._event_triggers:
            return None
        with self._rolled_back():
            with without_user_triggers(self._connection, self._path, [relation]):
                pass
            if self._connection.execute(_IS_WRITTEN, [relation.layout.oid]).rowcount:
                return psycopg.DataError("an event trigger writes to it whenever we switch its own triggers off or on")
        return None

    @contextlib.contextmanager
    def _rolled_back(self) -> Iterator[None]:
        with rolled_back(self._connection, has_sequences=self._has_sequences):
            self._connection.execute(BRIEF_LOCK)
            yield

    def _remedy(self, layout: Layout, error: psycopg.Error) -> str:
        other = or_exclude([layout.table]).replace("if that cannot be granted, ", "use `isolation: clone`, or ")
        if isinstance(error, psycopg.errors.ObjectNotInPrerequisiteState) and "replica identity" in cause(error):
            return f"ALTER TABLE {layout.sql} REPLICA IDENTITY FULL;{other}"
        if self._event_triggers and not isinstance(error, psycopg.IntegrityError):
            names = ", ".join(f"`{name}`" for name in self._event_triggers)
            return f"if an event trigger ({names}) is the cause, have it skip Stateward's role{other}"
        return f"correct the rows, or the constraint or function that refuses them{other}"
