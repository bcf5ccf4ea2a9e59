"""The baseline that a trial starts from: every relation's lines in files, the catalog and the sequences."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import msgspec

from stateward_adapters.disk import sync
from stateward_adapters.stores.mirror import baseline_digest
from stateward_adapters.stores.postgres import fingerprints
from stateward_adapters.stores.postgres.capture.change_log import ChangeLog
from stateward_adapters.stores.postgres.catalog.objects import definitions_of, without_details
from stateward_adapters.stores.postgres.catalog.search_path import PIN_PATH, set_path
from stateward_adapters.stores.postgres.catalog.tables import (
    Catalog,
    Layout,
    Relation,
    default_schema,
    read_catalog,
    read_lines,
)
from stateward_adapters.stores.postgres.exclusion import EXCLUDED
from stateward_adapters.stores.postgres.fragments import OWN_SCHEMA, USER_SCHEMAS
from stateward_adapters.stores.postgres.server import (
    Connection,
    Server,
    execute_prepared,
    first_rows,
    literal,
    one_snapshot,
    prepared_value,
    value,
)
from stateward_adapters.stores.protocol import StoreError
from stateward_checks.model.schema import Table
from stateward_checks.model.values import Row

MAX_READ_BYTES = 256 << 20
"""Without a restore to prepare for, a database beyond this size is not read, and relies on the log."""

_READABLE_TABLES = f"""
    SELECT string_agg('ONLY ' || oid::regclass, ', ' ORDER BY oid) FROM pg_class
    WHERE relkind = 'r' AND relnamespace IN {USER_SCHEMAS} AND oid NOT IN {EXCLUDED}
      AND has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(oid, 'SELECT')
"""
_SEQUENCES = f"""
    SELECT seqrelid::regclass::text FROM pg_sequence JOIN pg_class c ON c.oid = seqrelid
    WHERE relnamespace IN {USER_SCHEMAS} AND has_schema_privilege(relnamespace, 'USAGE')
      AND has_table_privilege(seqrelid, 'SELECT') AND seqrelid NOT IN {EXCLUDED}
"""
# TRUNCATE, a rewrite or a direct write to `pg_class` gives this row a new version, and may leave the fingerprint alone.
_TABLE_VERSIONS = f"""
    SELECT oid, concat(xmin, ' ', relfilenode), relnamespace = to_regnamespace('{OWN_SCHEMA}') IS TRUE FROM pg_class
    WHERE oid >= 16384 AND relkind = 'r' AND relpersistence <> 't' AND relhastriggers
"""

Sequences = Mapping[str, tuple[int, bool]]


class Checkpoint(msgspec.Struct, frozen=True):
    """Identifies one committed state, so that later changes can be detected."""

    catalog: Catalog
    snapshot: str
    log: ChangeLog | None
    checksums: Mapping[int, str]
    """The checksum of each relation that the log does not cover."""

    @classmethod
    def read(cls, connection: Connection, catalog: Catalog, log: ChangeLog | None) -> Self:
        unlogged = [each for each in catalog.relations.values() if not (log and each.logged)]
        select = f"SELECT pg_current_snapshot()::text, {checksums(unlogged)}"
        snapshot, sums = select_checksums(connection, unlogged, select)
        return cls(catalog, snapshot, log, {each.layout.oid: total for each, total in zip(unlogged, sums, strict=True)})

    def logged(self) -> dict[int, Layout]:
        return {oid: each.layout for oid, each in self.catalog.relations.items() if oid not in self.checksums}


class Versions(msgspec.Struct, frozen=True):
    """Shows what can get past the log's triggers without changing the catalog's fingerprint."""

    tables: Mapping[int, str]
    """The version of each table's row in `pg_class`, if its triggers are switched on there."""
    log: tuple[str, ...]
    server: str
    """`roles_fingerprint`. Roles decide what we may read, and how some values print."""

    @classmethod
    def read(cls, connection: Connection) -> Self:
        rows = execute_prepared(connection, _TABLE_VERSIONS).fetchall()
        tables = {oid: version for oid, version, is_log in rows if not is_log}
        log = tuple(version for _, version, is_log in rows if is_log)
        return cls(tables, log, fingerprints.roles_fingerprint(connection))

    def doubted(self, earlier: Self, oids: Iterable[int]) -> set[int]:
        """Return those of these tables whose log may lack a write that was made since `earlier`."""
        if self.log != earlier.log:
            return set(oids)
        return {oid for oid in oids if oid not in self.tables or self.tables[oid] != earlier.tables.get(oid)}


class SavedLargeObject(msgspec.Struct, frozen=True):
    digest: str
    owner: str
    offset: int
    """Where its content is, in the file that holds all of them."""
    size: int


class Baseline(msgspec.Struct, frozen=True):
    checkpoint: Checkpoint = msgspec.field(name="view")
    sequences: Sequences
    folder: str
    sizes: Mapping[int, int]
    """The size of the lines in each relation's file."""
    large_objects: dict[int, SavedLargeObject] | None = None
    """None if a restore leaves them alone."""
    appended: Mapping[int, int] = {}
    """The size of the later changes that follow those lines: each is a count, a tab and a line."""
    versions: Versions | None = None
    """None for a copy, and in undo data of earlier releases."""

    def lines(self, oid: int) -> Iterator[bytes]:
        with Path(self.folder, str(oid)).open("rb") as file:
            if oid not in self.appended:
                yield from file
                return
            file.seek(self.sizes[oid])
            changes = Counter[bytes]()
            for count, _, line in (entry.partition(b"\t") for entry in file):
                changes[line] += int(count)
            file.seek(0)
            for line in itertools.takewhile(lambda line: line.startswith(b"("), file):
                if changes[line] < 0:
                    changes[line] += 1
                else:
                    yield line
        if -changes:
            raise StoreError(
                f"the undo data in {self.folder} is damaged (it removes a row that it lacks); move it away"
            )
        yield from changes.elements()

    def has_whole_files(self) -> bool:
        sizes = {Path(self.folder, str(oid)): size + self.appended.get(oid, 0) for oid, size in self.sizes.items()}
        return all(file.exists() and file.stat().st_size == size for file, size in sizes.items())

    def digest(self) -> str:
        catalog = self.checkpoint.catalog

        def rows(table: Table) -> Iterator[Row]:
            for oid, relation in catalog.relations.items():
                if relation.layout.table == table.name:
                    yield from ({"line": line} for line in self.lines(oid))

        schema: tuple[Table, Iterable[Row]] = (Table("", ()), [_shared_definitions(catalog)])
        return baseline_digest([schema, *((table, rows(table)) for table in catalog.tables)])


def save_baseline(
    server: Server,
    connection: Connection,
    log: ChangeLog | None,
    folder: Path,
    *,
    optional: Sequence[str],
    whole: bool = True,
    durable: bool = False,
) -> Baseline:
    """Save the baseline. Without `whole`, a large database's logged tables are skipped; DDL is then an error."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    default, sizes = default_schema(connection), {}
    with one_snapshot(connection, lambda: all_tables(connection)):
        catalog = read_catalog(connection, default, optional)
        catalog.require_readable(server)
        checkpoint = Checkpoint.read(connection, catalog, log)
        whole = whole or is_worth_reading(catalog)
        for oid in catalog.relations if whole else checkpoint.checksums:
            sizes[oid] = save_lines(connection, catalog.relations[oid], folder)
            if durable:
                sync(folder / str(oid))
        versions = Versions.read(connection) if durable else None
        return Baseline(checkpoint, read_sequences(connection), str(folder), sizes, versions=versions)


def save_lines(connection: Connection, relation: Relation, folder: Path) -> int:
    """Write a relation's file, and return its size."""
    with (folder / str(relation.layout.oid)).open("wb") as file:
        file.writelines(read_lines(connection, relation))
        return file.tell()


def outline(connection: Connection) -> list[tuple[str, str]]:
    """Return each object's definition and each table's checksum. No row leaves the server."""
    default = default_schema(connection)
    with connection.transaction():
        checkpoint = Checkpoint.read(connection, read_catalog(connection, default), None)
    sums = [(each.layout.sql, checkpoint.checksums[oid]) for oid, each in checkpoint.catalog.relations.items()]
    return sorted([*_shared_definitions(checkpoint.catalog).items(), *sums])


def _shared_definitions(catalog: Catalog) -> dict[str, str]:
    """Return definitions without owners and grants, which differ between machines with the same content."""
    objects = without_details(catalog.objects)
    return definitions_of({key: item for key, item in objects.items() if not key.startswith(("owner ", "grant "))})


def is_worth_reading(catalog: Catalog) -> bool:
    return sum(each.estimated_bytes for each in catalog.relations.values()) <= MAX_READ_BYTES


def checksums(relations: Iterable[Relation]) -> str:
    """Return SQL for an array with a digest of each relation's rows. Run it with `select_checksums`."""
    total = "pg_catalog.sum(pg_catalog.hashtextextended(ROW(t.*)::text, 0))"
    digest = f"SELECT pg_catalog.concat(pg_catalog.count(*), ' ', {total}) FROM"
    return "ARRAY[" + ", ".join(f"({digest} {each.rows})" for each in relations) + "]::text[]"


def select_checksums(connection: Connection, relations: Iterable[Relation], select: str) -> tuple[Any, ...]:
    """Return the one row of a statement that reads these relations."""
    path = next((each.search_path for each in relations if each.search_path), None)
    if path is None:
        return first_rows(connection, select)[0]
    return first_rows(connection, set_path(path), select, PIN_PATH)[1]


def read_sequences(connection: Connection) -> Sequences:
    names = [name for (name,) in execute_prepared(connection, _SEQUENCES)]
    rows = [f"(SELECT ARRAY[{literal(name)}, last_value::text, is_called::text] FROM {name})" for name in names]
    found = value(connection, f"SELECT ARRAY[{', '.join(rows)}]::text[]")
    return {name: (int(last), called == "true") for name, last, called in found}


def all_tables(connection: Connection) -> str | None:
    """Return every readable table, as a list for LOCK TABLE."""
    tables: str | None = prepared_value(connection, _READABLE_TABLES)
    return tables
