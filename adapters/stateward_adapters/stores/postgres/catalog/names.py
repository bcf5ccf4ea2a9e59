"""The names of schemas, tables and columns, by oid and number. They show a rename, without a look at the rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from stateward_adapters.stores.postgres.exclusion import EXCLUDED
from stateward_adapters.stores.postgres.fragments import USER_SCHEMAS
from stateward_adapters.stores.postgres.server import Connection, identifier, value

_NAMES = """
    SELECT c.oid, nspname, relname, ARRAY(
        SELECT ARRAY[attnum::text, attname::text] FROM pg_attribute
        WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
    )
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind IN ('r', 'p') AND ({condition})
"""


@dataclass(frozen=True, slots=True)
class Names:
    schema: str
    table: str
    columns: Mapping[int, str]

    @property
    def sql(self) -> str:
        return identifier(self.schema, self.table)

    def is_renamed_from(self, old: "Names") -> bool:
        shared = self.columns.keys() & old.columns.keys()
        return self.sql != old.sql or any(self.columns[number] != old.columns[number] for number in shared)

    def subject(self, default_schema: str) -> str:
        return self.table if self.schema == default_schema else f"{self.schema}.{self.table}"


def read_schemas(connection: Connection) -> dict[int, str]:
    return dict(connection.execute(f"SELECT oid, nspname FROM pg_namespace WHERE oid IN {USER_SCHEMAS}").fetchall())


def read_excluded(connection: Connection) -> dict[int, Names]:
    return _read(connection, f"c.oid IN {EXCLUDED}")


def read_with_partitions(connection: Connection, oids: Iterable[int]) -> dict[int, Names]:
    listed = f"ANY('{{{','.join(map(str, oids))}}}'::oid[])"
    return _read(connection, f"c.oid = {listed} OR pg_partition_root(c.oid)::oid = {listed}")


def has_rows(connection: Connection, oid: int) -> bool:
    """Whether a table or its partitions may have rows. Their size tells, and needs no privilege."""
    tables = f"SELECT {oid}::oid UNION SELECT relid::oid FROM pg_partition_tree({oid}::oid)"
    return bool(value(connection, f"SELECT sum(pg_relation_size(oid)) FROM ({tables}) AS tables(oid)"))


def _read(connection: Connection, condition: str) -> dict[int, Names]:
    return {
        oid: Names(schema, table, {int(number): name for number, name in columns})
        for oid, schema, table, columns in connection.execute(_NAMES.format(condition=condition))
    }
