"""The trigger log: each row that is added or removed, written in the writer's own transaction.

The log is append-only. A reader asks for the entries of the transactions that its last snapshot could not see. That
is exact whatever order writers commit in, which a high-water mark is not, and any number of readers can share it.
"""

import itertools
import re
from collections.abc import Iterator, Mapping

import msgspec
import psycopg

from stateward_adapters.stores.postgres.capture.row_diff import RowDiff
from stateward_adapters.stores.postgres.catalog.search_path import WITH_PINNED_PATH, execute_with_path, user_search_path
from stateward_adapters.stores.postgres.catalog.tables import Layout
from stateward_adapters.stores.postgres.exclusion import EXCLUDED
from stateward_adapters.stores.postgres.fragments import (
    ENABLED,
    OUR_TRIGGERS,
    ROW_TRIGGER,
    TRUNCATE_TRIGGER,
    USER_SCHEMAS,
)
from stateward_adapters.stores.postgres.server import TEXT_SETTINGS, Connection, literal, prepared_value, value

BRIEF_LOCK = "SET LOCAL lock_timeout = '500ms'"
"""Shorter than the default deadlock_timeout, so that a deadlock aborts us and not a server."""
MAX_LOG_BYTES = 32 << 20
"""A log that has grown past this size is not used for another session. If it is idle, it stops recording."""

_RECORD_ROW = """INSERT INTO {s}._stateward_log (relation, gone, came)
            VALUES (TG_RELID, textin(record_out(OLD)), textin(record_out(NEW)))"""
_RECORD_UNKNOWN = "INSERT INTO {s}._stateward_log (relation, gone) VALUES (TG_RELID, 'unknown')"
_RECORD_TABLE = "INSERT INTO {s}._stateward_log (relation, gone) SELECT %s, ROW(t.*)::text FROM ONLY %s t "
# Unlike a sequence's value, an entry cannot be taken back.
_MARK_FORGED = "INSERT INTO {s}._stateward_log (xid, relation) VALUES ('0', 0)"
_IS_FORGED = "(SELECT count(*) > 0 FROM {s}._stateward_log WHERE xid = '0')"

_OBJECTS = """
    CREATE TABLE IF NOT EXISTS {s}._stateward_log (
        xid xid8 NOT NULL DEFAULT pg_current_xact_id(), relation oid NOT NULL, gone text, came text
    ) WITH (autovacuum_enabled = off);
    CREATE INDEX IF NOT EXISTS _stateward_log_xid ON {s}._stateward_log (xid);
    CREATE SEQUENCE IF NOT EXISTS {s}._stateward_refusals;
    CREATE SEQUENCE IF NOT EXISTS {s}._stateward_idle;
    SELECT setval('{s}._stateward_refusals', 1, false), setval('{s}._stateward_idle', 1, false);

    CREATE OR REPLACE FUNCTION {s}._stateward_refuse() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    BEGIN
        PERFORM nextval('{s}._stateward_refusals');  -- unlike a row, this outlives the rollback
        RAISE insufficient_privilege USING MESSAGE = 'permission denied for table _stateward_log';
    END $$;
    DROP TRIGGER IF EXISTS append_only ON {s}._stateward_log;
    CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON {s}._stateward_log
        EXECUTE FUNCTION {s}._stateward_refuse();
    DROP TRIGGER IF EXISTS triggers_only ON {s}._stateward_log;
    CREATE TRIGGER triggers_only BEFORE INSERT ON {s}._stateward_log
        WHEN (pg_trigger_depth() = 0) EXECUTE FUNCTION {s}._stateward_refuse();
    ALTER TABLE {s}._stateward_log ENABLE ALWAYS TRIGGER append_only, ENABLE ALWAYS TRIGGER triggers_only;

    CREATE OR REPLACE FUNCTION {s}._stateward_record() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER {settings} SET lc_monetary FROM CURRENT AS $record$
    DECLARE
        statement text;
        is_idle boolean := (SELECT is_called FROM {s}._stateward_idle);
    BEGIN
        IF TG_NAME NOT IN {our_triggers} THEN
            {mark_forged};
        ELSIF is_idle AND pg_table_size('{s}._stateward_log') > {max_bytes} THEN
            PERFORM nextval('{s}._stateward_refusals');  -- so that nobody relies on this log again
        ELSIF TG_OP <> 'TRUNCATE' THEN
            {record_row};  -- a cast could be the user's own
        ELSIF NOT is_idle AND current_setting('transaction_isolation') = 'read committed' THEN
            statement := format('{record_table}', TG_RELID, TG_RELID::regclass) || {with_pinned_path};
            PERFORM set_config('search_path', {user_path}, true);  -- to plan it, an index may need this
            EXECUTE statement;
        ELSE
            -- TRUNCATE also removes rows that this transaction's older snapshot cannot see.
            {record_unknown};
        END IF;
        RETURN NULL;
    END $record$;
    REVOKE ALL ON FUNCTION {s}._stateward_record(), {s}._stateward_refuse() FROM PUBLIC
"""
# A trigger that is created and dropped leaves no trace in the catalog. Only the call stack tells its entries from ours.
# It refuses nothing, so a stack of an unforeseen form cannot fail the user's write.
_CALLER_CHECK = """
    CREATE OR REPLACE FUNCTION {s}._stateward_check_caller() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $check$
    DECLARE stack text;
    BEGIN
        GET DIAGNOSTICS stack = PG_CONTEXT;
        stack := substr(stack, strpos(stack, chr(10)) + 1);
        IF starts_with(stack, {row_call}) OR starts_with(stack, {unknown_call}) OR stack ~ {table_call} THEN
            RETURN NULL;
        END IF;
        IF NOT {is_forged} THEN
            {mark_forged};
        END IF;
        RETURN NULL;
    END $check$;
    REVOKE ALL ON FUNCTION {s}._stateward_check_caller() FROM PUBLIC;
    DROP TRIGGER IF EXISTS check_caller ON {s}._stateward_log;
    CREATE TRIGGER check_caller AFTER INSERT ON {s}._stateward_log EXECUTE FUNCTION {s}._stateward_check_caller();
    ALTER TABLE {s}._stateward_log ENABLE ALWAYS TRIGGER check_caller
"""
_CALL = 'SQL statement "{statement}"\nPL/pgSQL function {s}._stateward_record() line '
_SPEAKS_ENGLISH = r"SELECT current_setting('lc_messages') ~* '^(C|POSIX|C\..*|en.*)$'"
# Defaults fill these columns, so the triggers are the same with and without them. The sequence counts readers.
_WRITERS = """
    ALTER TABLE {s}._stateward_log
        ADD IF NOT EXISTS role name, ADD IF NOT EXISTS application text, ADD IF NOT EXISTS written timestamptz,
        ADD IF NOT EXISTS began timestamptz;
    ALTER TABLE {s}._stateward_log
        ALTER role SET DEFAULT session_user,
        ALTER application SET DEFAULT pg_catalog.current_setting('application_name'),
        ALTER written SET DEFAULT pg_catalog.clock_timestamp(),
        ALTER began SET DEFAULT pg_catalog.transaction_timestamp();
    CREATE SEQUENCE IF NOT EXISTS {s}._stateward_joins
"""
_TRIGGERS = f"""
    CREATE TRIGGER {ROW_TRIGGER} AFTER INSERT OR UPDATE OR DELETE ON {{table}}
        FOR EACH ROW EXECUTE FUNCTION {{s}}._stateward_record();
    CREATE TRIGGER {TRUNCATE_TRIGGER} BEFORE TRUNCATE ON {{table}} EXECUTE FUNCTION {{s}}._stateward_record();
    ALTER TABLE ONLY {{table}} ENABLE ALWAYS TRIGGER {ROW_TRIGGER}, ENABLE ALWAYS TRIGGER {TRUNCATE_TRIGGER}
"""
_TABLES_WITHOUT_TRIGGERS = f"""
    SELECT c.oid::regclass::text FROM pg_class c
    WHERE relkind = 'r' AND relnamespace IN {USER_SCHEMAS} AND pg_has_role(relowner, 'USAGE')
      AND has_table_privilege(c.oid, 'TRIGGER') AND has_schema_privilege(relnamespace, 'USAGE')
      AND c.oid NOT IN {EXCLUDED}
      AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgname IN {OUR_TRIGGERS})
    ORDER BY c.oid
"""
_VERSIONS = """
    WITH ours AS (SELECT oid FROM pg_namespace WHERE nspname = '{s}'),
    log AS (SELECT oid FROM pg_class WHERE relnamespace IN (TABLE ours) AND relname ~ '^_stateward_(log|refusals)$')
    SELECT string_agg(version, ' ' ORDER BY version) FROM (
        SELECT oid::text FROM log
        UNION ALL SELECT xmin::text FROM pg_proc WHERE pronamespace IN (TABLE ours) AND proname ~ '^_stateward_'
        UNION ALL SELECT xmin::text FROM pg_trigger WHERE tgrelid IN (TABLE log)
        UNION ALL SELECT xmin::text FROM pg_attribute WHERE attrelid IN (TABLE log)
        UNION ALL SELECT xmin::text FROM pg_attrdef WHERE adrelid IN (TABLE log)
        UNION ALL SELECT xmin::text FROM pg_rewrite WHERE ev_class IN (TABLE log)
        UNION ALL SELECT xmin::text FROM pg_inherits WHERE inhparent IN (TABLE log) OR inhrelid IN (TABLE log)
    ) AS versions(version)
"""
_EVENT_TRIGGERS = f"""
    SELECT evtname FROM pg_event_trigger
    WHERE evtevent IN ('ddl_command_start', 'ddl_command_end', 'sql_drop')
      AND evtenabled::text IN {ENABLED}
    ORDER BY 1
"""
# One row for each line whose copies do not cancel out.
_NET = """
    COPY (
        SELECT relation, sum(count), line COLLATE "C"
        FROM {s}._stateward_log, LATERAL (VALUES (gone, -1), (came, 1)) AS sides(line, count)
        WHERE ({unseen}) AND line IS NOT NULL GROUP BY 1, 3 HAVING sum(count) <> 0 ORDER BY 1, 3
    ) TO STDOUT
"""


class ChangeLog(msgspec.Struct, frozen=True):
    schema: str
    versions: str = msgspec.field(name="seal")
    """The row versions of the log's own catalog entries. They differ once anybody has altered those."""

    @property
    def refusals(self) -> str:
        """SQL that tests whether anybody has tried to write to the log."""
        return f"(SELECT is_called FROM {self.schema}._stateward_refusals)"

    @property
    def tampered(self) -> str:
        """SQL that tests whether anybody has tried to write to the log, or has done so from a trigger."""
        return f"({self.refusals} OR {_IS_FORGED.format(s=self.schema)})"

    def has_entries(self, snapshot: str) -> str:
        """Return SQL that tests whether anything was logged since `snapshot`."""
        # For EXISTS the planner would expect an early hit, and read the whole log instead of the index.
        return f"(SELECT count(*) > 0 FROM {self.schema}._stateward_log WHERE {unseen(snapshot)})"

    def is_intact(self, connection: Connection) -> bool:
        return _versions_of(connection, self.schema) == self.versions and not value(
            connection, f"SELECT {self.tampered}"
        )

    def size(self, connection: Connection) -> int:
        return int(value(connection, f"SELECT pg_table_size('{self.schema}._stateward_log')"))

    def read(self, connection: Connection, snapshot: str, layouts: Mapping[int, Layout], row_diff: RowDiff) -> set[int]:
        """Add these relations' entries since `snapshot`. Return the relations with unreliable entries."""
        unreliable: set[int] = set()
        with connection.cursor() as cursor, cursor.copy(_NET.format(s=self.schema, unseen=unseen(snapshot))) as copy:
            entries = (bytes(entry).split(b"\t", 2) for entry in copy)
            for relation, group in itertools.groupby(entries, key=lambda entry: int(entry[0])):
                if relation in layouts:
                    row_diff.add(layouts[relation], _counted(group, relation, unreliable))
        return unreliable


def install(connection: Connection, schema: str, *, for_restore: bool = False, writers: bool = False) -> ChangeLog:
    """Create the log, or adopt a leftover one, and add triggers to each unlocked table that we own.

    With `for_restore`, also notice forged entries, and skip tables with an open reader, which lets us create a trigger
    but not drop it.
    With `writers`, also log who made each change, and when.
    """
    path = user_search_path(connection)  # In a copy, the user's event triggers fire.
    statements = [_objects(schema, path)]
    if writers:
        statements.append(_WRITERS.format(s=schema))
    if for_restore and value(connection, _SPEAKS_ENGLISH):
        statements.append(_caller_check(schema))
    execute_with_path(connection, path, "; ".join(statements))
    waiting = BRIEF_LOCK
    for (table,) in connection.execute(_TABLES_WITHOUT_TRIGGERS).fetchall():
        try:
            lock = f"LOCK TABLE ONLY {table};" if for_restore else ""
            triggers = _TRIGGERS.format(s=schema, table=table)
            execute_with_path(connection, path, f"{waiting}; SET LOCAL synchronous_commit = off; {lock}{triggers}")
        except (psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected):
            waiting = "SET LOCAL lock_timeout = '10ms'"
    return ChangeLog(schema, _versions_of(connection, schema))


def event_triggers(connection: Connection) -> list[str]:
    """Return the user's event triggers that DDL on this connection may fire. Only a superuser can disable them."""
    return [name for (name,) in connection.execute(_EVENT_TRIGGERS)]


def join(connection: Connection, schema: str) -> ChangeLog | None:
    """Return the log that another reader has installed, if it is recording."""
    is_active = f"SELECT prosecdef FROM pg_proc WHERE oid = to_regprocedure('{schema}._stateward_record()')"
    if not value(connection, is_active):
        return None
    set_idle(connection, schema, is_idle=False)
    return ChangeLog(schema, _versions_of(connection, schema))


def set_idle(connection: Connection, schema: str, *, is_idle: bool) -> None:
    """Say whether the log is only kept for a later session. It then stays small, even if we are killed."""
    connection.execute(f"SELECT setval(to_regclass('{schema}._stateward_idle'), 1, {is_idle})")


def deactivate(connection: Connection, schema: str) -> None:
    """Make the triggers do nothing. Unlike dropping them, it needs no lock on the user's tables."""
    if value(connection, f"SELECT to_regprocedure('{schema}._stateward_record()')"):
        connection.execute(f"""
            CREATE OR REPLACE FUNCTION {schema}._stateward_record() RETURNS trigger
            LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'
        """)


def _objects(schema: str, path: str) -> str:
    return _OBJECTS.format(
        s=schema,
        settings=" ".join(f"SET {name} = {setting}" for name, setting in TEXT_SETTINGS.items()),
        user_path=literal(path).replace("$", r"\x24"),  # A schema's name must not end the function's body.
        with_pinned_path=literal(WITH_PINNED_PATH),
        our_triggers=OUR_TRIGGERS,
        max_bytes=MAX_LOG_BYTES,
        mark_forged=_MARK_FORGED.format(s=schema),
        record_row=_RECORD_ROW.format(s=schema),
        record_table=_RECORD_TABLE.format(s=schema),
        record_unknown=_RECORD_UNKNOWN.format(s=schema),
    )


def _caller_check(schema: str) -> str:
    def call(statement: str) -> str:
        return _CALL.format(s=schema, statement=statement.format(s=schema))

    table_call = re.escape(call(_RECORD_TABLE + WITH_PINNED_PATH)) % (r"\d+", r'([\w.]|"[^"]*")+')
    return _CALLER_CHECK.format(
        s=schema,
        row_call=literal(call(_RECORD_ROW)),
        unknown_call=literal(call(_RECORD_UNKNOWN)),
        table_call=literal(f"^{table_call}"),
        is_forged=_IS_FORGED.format(s=schema),
        mark_forged=_MARK_FORGED.format(s=schema),
    )


def _versions_of(connection: Connection, schema: str) -> str:
    return prepared_value(connection, _VERSIONS.format(s=schema)) or ""


def unseen(snapshot: str) -> str:
    _, first_unseen, running = snapshot.split(":")
    # The upper bound is there for the planner, which would read the whole log for an open range.
    return f"xid BETWEEN '{first_unseen}' AND '{2**63 - 1}' OR xid = ANY('{{{running}}}')"


def snapshot_after_commit(connection: Connection) -> str:
    """Return the present snapshot, changed so that it also sees what this transaction has written."""
    select = "SELECT pg_current_snapshot()::text, pg_current_xact_id_if_assigned()::text::bigint"
    snapshot, own = next(connection.execute(select))
    if own is None:
        return str(snapshot)
    oldest, first_unseen, running = snapshot.split(":")
    unfinished = [*filter(None, running.split(",")), *map(str, range(int(first_unseen), own))]
    return f"{oldest}:{max(int(first_unseen), own + 1)}:{','.join(unfinished)}"


def _counted(entries: Iterator[list[bytes]], relation: int, unreliable: set[int]) -> Iterator[tuple[bytes, int]]:
    for _, count, line in entries:
        if line.startswith(b"("):
            yield line, int(count)
        else:
            unreliable.add(relation)
