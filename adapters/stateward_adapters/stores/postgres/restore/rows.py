"""Reverts a `RowDiff`: deletes the lines that were added, and inserts those that were removed."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import psycopg

from stateward_adapters.stores.postgres.capture.row_diff import CountedLine
from stateward_adapters.stores.postgres.catalog import cells
from stateward_adapters.stores.postgres.catalog.search_path import execute_with_path
from stateward_adapters.stores.postgres.catalog.tables import Layout, Relation
from stateward_adapters.stores.postgres.exclusion import EXCLUDED
from stateward_adapters.stores.postgres.fragments import ENABLED, OUR_TRIGGERS, USER_SCHEMAS
from stateward_adapters.stores.postgres.restore.schema import SchemaRestorer, differing_keys, is_fatal, relaxed
from stateward_adapters.stores.postgres.server import Connection, execute_prepared, identifier, value

# Triggers and rules that our writes would fire: the table, whether we own it, and how to disable and enable each.
FIRING = f"""
    SELECT c.oid::regclass::text, pg_has_role(relowner, 'USAGE'),
           format('ALTER TABLE ONLY %s DISABLE %s', c.oid::regclass, name),
           format('ALTER TABLE ONLY %s ENABLE %s %s', c.oid::regclass,
                  CASE enabled WHEN 'A' THEN 'ALWAYS' WHEN 'R' THEN 'REPLICA' END, name)
    FROM (
        SELECT tgrelid, format('TRIGGER %I', tgname), tgenabled FROM pg_trigger t
        WHERE tgname NOT IN {OUR_TRIGGERS} AND (NOT tgisinternal OR tgconstraint = 0)
          AND (tgtype & 1 = 0 OR tgrelid NOT IN (SELECT partrelid FROM pg_partitioned_table))
        UNION ALL SELECT ev_class, format('RULE %I', rulename), ev_enabled FROM pg_rewrite WHERE oid >= 16384
    ) AS firing(relation, name, enabled) JOIN pg_class c ON c.oid = relation
    WHERE relkind IN ('r', 'p') AND relnamespace IN {USER_SCHEMAS} AND c.oid NOT IN {EXCLUDED}
      AND enabled::text IN {ENABLED}
"""
# An extension's type (citext, ltree) has an `=` of its own, which is outside our search_path.
_EQUALITY = """
    SELECT indrelid, attname, format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname)
    FROM pg_index, unnest(indkey::int2[], indclass::oid[]) AS keys(number, class), pg_attribute, pg_opclass c,
         pg_amop, pg_operator o
    WHERE indisprimary AND indrelid = ANY($1::oid[]) AND (attrelid, attnum) = (indrelid, number) AND c.oid = class
      AND (amopfamily, amoplefttype, amoprighttype, amopstrategy) = (opcfamily, opcintype, opcintype, 3)
      AND o.oid = amopopr
"""
_HAS_COUNTERPART = """EXISTS (
    SELECT FROM pg_temp._stateward_undo o WHERE o.relation = s.relation AND o.key = s.key AND o.came <> s.came
)"""
_CREATE_WORK_TABLE = "CREATE TEMPORARY TABLE _stateward_undo (relation oid, came boolean, key text, line text)"
# Some tables, and those that a foreign key's action on them can reach.
_REACHED = """
    WITH RECURSIVE reached(oid) AS (
        SELECT unnest($1::oid[])
        UNION SELECT coalesce(relid::oid, conrelid) FROM reached JOIN pg_constraint ON confrelid = reached.oid
              LEFT JOIN pg_partition_tree(conrelid) ON true
              WHERE current_setting('session_replication_role') <> 'replica'
                AND (confdeltype NOT IN ('a', 'r') OR confupdtype NOT IN ('a', 'r'))
    ) TABLE reached
"""

Lines = Callable[[Layout], Iterable[CountedLine]]


def is_replica_role(connection: Connection) -> bool:
    """Whether we were allowed `session_replication_role`, which turns off triggers and foreign keys for us alone."""
    return bool(value(connection, "SHOW session_replication_role") == "replica")


@contextlib.contextmanager
def without_user_triggers(connection: Connection, search_path: str, relations: Iterable[Relation]) -> Iterator[None]:
    """Disable the triggers that writes to these would fire. Use inside a transaction, so that nobody else sees it."""
    firing = execute_prepared(connection, f"{FIRING} AND c.oid IN ({_REACHED})", _oid_array(relations)).fetchall()
    if firing:
        execute_with_path(connection, search_path, "; ".join(off for _, _, off, _ in firing))
    yield
    enabling = (on for _, _, _, on in firing)
    execute_with_path(connection, search_path, "; ".join(["SET CONSTRAINTS ALL IMMEDIATE", *enabling]))


def rewrite_rows(connection: Connection, search_path: str, relations: Sequence[Relation], lines: Lines) -> None:
    """Revert the rows of all tables in one statement, because foreign keys are checked at its end."""
    _load_work_table(connection, search_path, relations, lines)
    operators = execute_prepared(connection, _EQUALITY, _oid_array(relations))
    equality = {(oid, name): operator for oid, name, operator in operators}
    with without_user_triggers(connection, search_path, relations):
        if not is_replica_role(connection):
            # Deleting a changed row would cascade, so try updates. Those fail where two rows swapped a unique value.
            with contextlib.suppress(psycopg.errors.UniqueViolation, psycopg.errors.ExclusionViolation):
                with connection.transaction():
                    execute_with_path(connection, search_path, _statement(relations, equality, updating=True))
                return
        execute_with_path(connection, search_path, _statement(relations, equality, updating=False))


def attempt_write(connection: Connection, schema: SchemaRestorer, write: Callable[[], None]) -> psycopg.Error | None:
    """Run `write`, if need be without the constraints that refuse it. On failure change nothing, and say why."""

    def write_relaxed(refusal: psycopg.Error, *, foreign_keys: bool) -> None:
        objects = schema.read()
        fewer = relaxed(objects, foreign_keys=foreign_keys)
        if fewer == objects:
            raise refusal
        schema.restore(fewer)
        write()
        if differing_keys(schema.restore(objects), objects):
            raise refusal

    error = _attempt(connection, write)
    if isinstance(error, psycopg.IntegrityError):
        error = _attempt(connection, partial(write_relaxed, error, foreign_keys=False))
    if isinstance(error, psycopg.errors.ForeignKeyViolation | psycopg.errors.RestrictViolation):
        error = _attempt(connection, partial(write_relaxed, error, foreign_keys=True))
    return error


def _oid_array(relations: Iterable[Relation]) -> str:
    return "{" + ",".join(str(relation.layout.oid) for relation in relations) + "}"


def _attempt(connection: Connection, write: Callable[[], None]) -> psycopg.Error | None:
    try:
        with connection.transaction():
            write()
    except psycopg.Error as error:
        if is_fatal(connection, error):
            raise
        return error
    return None


def _load_work_table(connection: Connection, search_path: str, relations: Sequence[Relation], lines: Lines) -> None:
    # Even CREATE IF NOT EXISTS would fire event triggers again, whose rows we may be reverting.
    exists = value(connection, "SELECT to_regclass('pg_temp._stateward_undo')")
    execute_with_path(connection, search_path, "TRUNCATE pg_temp._stateward_undo" if exists else _CREATE_WORK_TABLE)
    with connection.cursor() as cursor, cursor.copy("COPY pg_temp._stateward_undo FROM STDIN") as copy:
        for relation in relations:
            layout = relation.layout
            key = [
                index for index, field in enumerate(layout.fields) if field.fixed or field.name in relation.primary_key
            ]
            for line, count in lines(layout):
                fields = cells.fields_of(line)
                entry = b"%d\t%d\t%b\t%b" % (layout.oid, count > 0, b",".join([fields[index] for index in key]), line)
                copy.write(entry * abs(count))
    connection.execute("ANALYZE pg_temp._stateward_undo")


def _statement(relations: Sequence[Relation], equality: dict[tuple[int, str], str], *, updating: bool) -> str:
    writes = [_writes(relation, equality, updating=updating) for relation in relations]
    ordered = [write for of_one_kind in zip(*writes, strict=True) for write in of_one_kind if write]
    steps = ", ".join(f"step{number} AS ({write} RETURNING 1)" for number, write in enumerate(ordered))
    # Reading the steps in turn is what makes all deletes run before any update, and those before any insert.
    return f"WITH {steps} " + " UNION ALL ".join(f"SELECT count(*) FROM step{number}" for number in range(len(ordered)))


def _writes(relation: Relation, equality: dict[tuple[int, str], str], *, updating: bool) -> tuple[str, str, str]:
    """Return the DELETE, the UPDATE if there is one, and the INSERT."""
    layout = relation.layout
    table, work_rows = layout.sql, f"pg_temp._stateward_undo s WHERE relation = {layout.oid}"
    stored = [identifier(field.name) for field in layout.fields if not field.computed]
    settable = [identifier(field.name) for field in layout.fields if not field.computed and not field.fixed]
    updating = updating and bool(relation.primary_key and settable)
    counterpart = _HAS_COUNTERPART if updating else "false"
    same_key = " AND ".join(
        f"t.{identifier(name)} {equality.get((layout.oid, name), '=')} (u.r).{identifier(name)}"
        for name in relation.primary_key
    )

    def chosen(condition: str) -> str:
        return f"(SELECT line::{table} AS r FROM {work_rows} AND {condition} OFFSET 0) AS u"

    if same_key:
        delete = f"DELETE FROM ONLY {table} t USING {chosen(f'came AND NOT {counterpart}')} WHERE {same_key}"
    else:
        delete = f"""
            DELETE FROM ONLY {table} WHERE ctid = ANY(ARRAY(
                SELECT place FROM (
                    SELECT t.ctid, u.copies, row_number() OVER (PARTITION BY u.line) FROM ONLY {table} t
                    JOIN (SELECT line, count(*) FROM {work_rows} AND came GROUP BY line) AS u(line, copies)
                    ON ROW(t.*)::text = u.line::{table}::text
                ) AS alike(place, copies, number) WHERE number <= copies
            ))
        """
    assignments = ", ".join(f"{name} = (u.r).{name}" for name in settable)
    update = f"UPDATE ONLY {table} t SET {assignments} FROM {chosen(f'NOT came AND {counterpart}')} WHERE {same_key}"
    target = f"{table} ({', '.join(stored)}) OVERRIDING SYSTEM VALUE" if stored else table
    values = ", ".join(f"(u.r).{name}" for name in stored)
    insert = f"INSERT INTO {target} SELECT {values} FROM {chosen(f'NOT came AND NOT {counterpart}')}"
    return delete, update if updating else "", insert
