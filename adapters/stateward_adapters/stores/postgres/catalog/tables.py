"""Reads the catalog: schema objects, the relations that have rows, and the tables that those are reported under."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from psycopg.rows import namedtuple_row

from stateward_adapters.stores.mirror import schema_changes
from stateward_adapters.stores.postgres import fingerprints
from stateward_adapters.stores.postgres.catalog import cells, search_path
from stateward_adapters.stores.postgres.catalog.digests import Digests, read_digests
from stateward_adapters.stores.postgres.catalog.names import Names, read_excluded, read_schemas
from stateward_adapters.stores.postgres.catalog.objects import (
    SchemaObjects,
    columns_of,
    definitions_of,
    read_objects,
    read_subjects,
    without_details,
)
from stateward_adapters.stores.postgres.exclusion import EXCLUDED, or_exclude
from stateward_adapters.stores.postgres.fragments import OUR_TRIGGERS, USER_SCHEMAS
from stateward_adapters.stores.postgres.server import Connection, Server, identifier, value
from stateward_checks.model.evidence import Change
from stateward_checks.model.ignore import is_ignored
from stateward_checks.model.schema import Column, ForeignKey, Table
from stateward_checks.model.values import Row

_GENERATED = re.compile(r"nextval\(|uuid|ulid|random|nanoid", re.IGNORECASE)

_RELATIONS = f"""
    SELECT c.oid, nspname AS schema, relname AS name, relkind AS kind, relispopulated AS populated,
           coalesce(pg_partition_root(c.oid), c.oid)::oid AS root,
           has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT') AS readable,
           row_security_active(c.oid) AS filtered, pg_has_role(relowner, 'USAGE') AS owned,
           has_table_privilege(c.oid, 'INSERT') AND has_table_privilege(c.oid, 'UPDATE')
               AND has_table_privilege(c.oid, 'DELETE') AS writable,
           ARRAY(SELECT tgenabled::text FROM pg_trigger WHERE tgrelid = c.oid AND tgname IN {OUR_TRIGGERS}) AS triggers,
           relpages::bigint * 8192 AS size
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'm') AND n.oid IN {USER_SCHEMAS} AND c.oid NOT IN {EXCLUDED} ORDER BY c.oid
"""
_FIELDS = f"""
    SELECT attrelid AS relation, attnum AS number, attname AS name, atttypid AS type_oid,
           format_type(atttypid, atttypmod) AS type, attgenerated AS computed, attidentity AS identity,
           coalesce(pg_get_expr(adbin, adrelid), pg_get_expr(typdefaultbin, 0), '') AS expression
    FROM pg_attribute JOIN pg_class c ON c.oid = attrelid JOIN pg_type t ON t.oid = atttypid
    LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    WHERE relkind IN ('r', 'p', 'm') AND relnamespace IN {USER_SCHEMAS} AND attnum > 0 AND NOT attisdropped
    ORDER BY attrelid, attnum
"""
_KEYS = f"""
    SELECT conrelid AS relation, conkey AS numbers, confrelid AS parent, confkey AS parent_numbers
    FROM pg_constraint WHERE connamespace IN {USER_SCHEMAS} AND (contype = 'p' OR contype = 'f' AND conparentid = 0)
    ORDER BY conname
"""


@dataclass(frozen=True, slots=True)
class Field:
    number: int
    name: str
    type: str
    base_type: str
    computed: bool
    fixed: bool
    """GENERATED ALWAYS AS IDENTITY: it can be inserted, but not updated."""


@dataclass(frozen=True, slots=True)
class Layout:
    """How one relation's lines are read. Two lines are the same row only under equal layouts."""

    oid: int
    schema: str
    name: str
    table: str
    """The table that its rows are reported under. For a partition, that is the partitioned table."""
    fields: tuple[Field, ...]

    @property
    def sql(self) -> str:
        return identifier(self.schema, self.name)

    @property
    def names(self) -> Names:
        return Names(self.schema, self.name, {field.number: field.name for field in self.fields})

    def parser(self) -> Callable[[bytes], Row]:
        readers = [(field.name, cells.reader_of(field.base_type)) for field in self.fields]
        return lambda line: {
            name: None if text is None else read(text)
            for (name, read), text in zip(readers, cells.texts_of(line), strict=False)
        }


@dataclass(frozen=True, slots=True)
class Relation:
    """A table, a partition or a materialized view."""

    layout: Layout
    primary_key: tuple[str, ...]
    materialized: bool
    owned: bool
    writable: bool
    estimated_bytes: int
    has_triggers: bool
    logged: bool
    """Whether our triggers log every change to it."""
    search_path: str = ""
    """The user's search path, if planning a query on it may need that."""

    @property
    def rows(self) -> str:
        """SQL to follow FROM. Run it under `search_path`."""
        return f"ONLY {self.layout.sql} t {search_path.WITH_PINNED_PATH if self.search_path else ''}"


class Catalog(msgspec.Struct, frozen=True):
    fingerprint: str
    default_schema: str
    relations: Mapping[int, Relation]
    tables: tuple[Table, ...]
    objects: SchemaObjects = msgspec.field(name="pieces")
    problems: tuple[tuple[str, str], ...] = msgspec.field(name="obstacles")
    """Each reason why rows cannot be read, with its remedy. With any of these, the state is unknown."""
    search_path: str = ""
    digests: Digests | None = None
    """None in undo data of format 1, whose objects also lack the details."""
    excluded: Mapping[int, Names] = {}
    schemas: Mapping[int, str] = {}

    @property
    def quick_fingerprint(self) -> str:
        return self.fingerprint.partition(" ")[0]

    def require_readable(self, server: Server) -> None:
        for problem, remedy in self.problems:
            raise server.error(f"{problem}, so its state is unknown; run: {remedy}")


def default_schema(connection: Connection) -> str:
    """Return the schema that the user's own unqualified names resolve to."""
    with connection.transaction(force_rollback=True):
        connection.execute("SET LOCAL search_path TO DEFAULT")
        return str(value(connection, "SELECT coalesce(pg_catalog.current_schema(), 'public')"))


def read_catalog(
    connection: Connection, default: str, optional: Sequence[str] = (), *, details: bool = True
) -> Catalog:
    """Read the catalog, inside a transaction. Unreadable tables that match `optional` are skipped."""
    fingerprint, role = fingerprints.fingerprint(connection), value(connection, "SELECT quote_ident(current_user)")
    with connection.cursor(row_factory=namedtuple_row) as cursor:
        found: dict[int, Any] = {row[0]: row for row in cursor.execute(_RELATIONS)}
        fields, keys = _by_relation(cursor.execute(_FIELDS).fetchall()), _by_relation(cursor.execute(_KEYS).fetchall())
    bases = cells.base_types(connection, (field.type_oid for each in fields.values() for field in each))
    names = {oid: row.name if row.schema == default else f"{row.schema}.{row.name}" for oid, row in found.items()}

    def named(oid: int, numbers: Sequence[int]) -> tuple[str, ...]:
        return tuple(field.name for number in numbers for field in fields[oid] if field.number == number)

    def foreign_key(key: Any) -> ForeignKey:
        parent = names[found[key.parent].root]
        return ForeignKey(named(key.relation, key.numbers), parent, named(key.parent, key.parent_numbers))

    path = search_path.user_search_path(connection)
    planning_path = path if search_path.planner_calls_functions(connection) else ""
    relations, tables, problems = {}, [], []
    for oid, row in found.items():
        table = names[row.root]
        problem = None if row.kind == "p" else _read_problem(row, role)
        if problem:
            if not is_ignored(table, optional):
                problems.append(problem)
            continue
        primary_key = next((named(oid, key.numbers) for key in keys[oid] if not key.parent), ())
        if oid == row.root:
            foreign_keys = tuple(foreign_key(key) for key in keys[oid] if key.parent in found)
            tables.append(Table(table, tuple(_column(each, bases) for each in fields[oid]), primary_key, foreign_keys))
        if row.kind != "p" and row.populated:
            layout = Layout(oid, row.schema, row.name, table, tuple(_field(each, bases) for each in fields[oid]))
            # A trigger sees NULL in a virtual column.
            logged = row.triggers == ["A", "A"] and all(field.computed != "v" for field in fields[oid])
            relations[oid] = Relation(
                layout,
                primary_key,
                row.kind == "m",
                row.owned,
                row.writable,
                row.size,
                len(row.triggers) == 2,
                logged,
                planning_path,
            )
    objects = read_objects(connection, default)
    digests = read_digests(connection, read_subjects(connection, default)) if details else None
    objects = objects if details else without_details(objects)
    excluded, schemas = read_excluded(connection), read_schemas(connection)
    return Catalog(
        fingerprint, default, relations, tuple(tables), objects, tuple(problems), path, digests, excluded, schemas
    )


def catalog_changes(before: Catalog, after: Catalog) -> list[Change]:
    """Describe each change by its definitions or, where those do not show it, by the system catalogs that do."""
    if after is before:
        return []
    old, new = definitions_of(before.objects), definitions_of(after.objects)
    if before.digests is not None and after.digests is not None:
        old_notes, new_notes = _notes(before), _notes(after)
        for subject in old_notes.keys() | new_notes.keys():
            if old.get(subject) == new.get(subject):
                shared = old_notes[subject] & new_notes[subject]
                for definitions, notes in ((old, old_notes[subject]), (new, new_notes[subject])):
                    if notes:
                        lines = [definitions.get(subject, ""), *sorted(notes - shared)]
                        definitions[subject] = "\n".join(lines).strip()
    return schema_changes(old, new)


def read_lines(connection: Connection, relation: Relation, limit: str = "") -> Iterator[bytes]:
    """Yield a relation's lines, inside a transaction."""
    if relation.search_path:
        connection.execute(search_path.set_path(relation.search_path))
    statement = f"COPY (SELECT ROW(t.*)::text FROM {relation.rows} {limit}) TO STDOUT"
    with connection.cursor() as cursor, cursor.copy(statement) as copy:
        yield from map(bytes, copy)


def _notes(catalog: Catalog) -> defaultdict[str, set[str]]:
    """Return SQL comments on what each subject's definition leaves out."""
    notes: defaultdict[str, set[str]] = defaultdict(set)
    for subject, digests in (catalog.digests or {}).items():
        notes[subject] |= {f"-- its rows in {name} have the digest {digest}" for name, digest in digests.items()}
    for subject, keys in columns_of(catalog.objects).items():
        notes[subject].add(f"-- in this order: {', '.join(keys)}")
    return notes


def _by_relation(rows: Sequence[Any]) -> defaultdict[int, list[Any]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.relation].append(row)
    return groups


def _field(row: Any, bases: Mapping[int, str]) -> Field:
    return Field(row.number, row.name, row.type, bases[row.type_oid], bool(row.computed), row.identity == "a")


def _column(row: Any, bases: Mapping[int, str]) -> Column:
    generated = bool(row.identity or (not row.computed and _GENERATED.search(row.expression)))
    return Column(row.name, cells.kind_of(bases[row.type_oid]), generated)


def _read_problem(row: Any, role: str) -> tuple[str, str] | None:
    schema, name = identifier(row.schema), f"{row.schema}.{row.name}"
    if not row.readable:
        remedy = f"GRANT USAGE ON SCHEMA {schema} TO {role}; GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO {role};"
        return f"the role {role} may not read `{name}`", remedy + or_exclude([name])
    if row.filtered:
        remedy = f"ALTER ROLE {role} BYPASSRLS;{or_exclude([name])}"
        return f"row-level security hides rows of `{name}` from the role {role}", remedy
    return None
