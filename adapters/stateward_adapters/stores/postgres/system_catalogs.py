"""Which of PostgreSQL's system catalogs are watched, and the SQL that fingerprints them.

The server is asked for its catalogs, so one that a later version adds is watched unless it is named here.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import psycopg

from stateward_adapters.stores.postgres.fragments import OWN_SCHEMA

NOT_WATCHED = {
    "pg_statistic": "ANALYZE writes it",
    "pg_statistic_ext_data": "ANALYZE writes it",
    "pg_subscription_rel": "the progress of replication",
    "pg_replication_origin": "replication writes it by itself",
    "pg_shdepend": "it repeats the owners and grants in other catalogs",
    "pg_init_privs": "it changes only with its extension",
}
READ_ELSEWHERE = {
    "pg_largeobject": "as rows, by `capture.large_objects`",
    "pg_database": "this database's row by `details.sql`, and the others by `roles.sql`",
    "pg_db_role_setting": "by `objects.sql` and `roles.sql`",
    "pg_shdescription": "by `details.sql` and `roles.sql`",
    "pg_authid": "by `roles.sql`",
    "pg_auth_members": "by `roles.sql`",
    "pg_user_mapping": "through its view, which any role may read",
}

OBJECT_COLUMNS = {
    "pg_aggregate": "aggfnoid",
    "pg_attrdef": "adrelid",
    "pg_attribute": "attrelid",
    "pg_depend": "objid",
    "pg_description": "objoid",
    "pg_enum": "enumtypid",
    "pg_foreign_table": "ftrelid",
    "pg_index": "indexrelid",
    "pg_inherits": "inhrelid",
    "pg_partitioned_table": "partrelid",
    "pg_range": "rngtypid",
    "pg_seclabel": "objoid",
    "pg_sequence": "seqrelid",
    "pg_ts_config_map": "mapcfg",
}
"""The column that says which object a row is about, where that is not `oid`."""
RELATION_COLUMNS = ("conrelid", "ev_class", "indrelid", "polrelid", "stxrelid", "tgrelid", "typrelid")
MAINTENANCE_COLUMNS = re.compile(
    "rel(filenode|pages|tuples|allvisible|allfrozen|toastrelid|frozenxid|minmxid|rewrite)"
    "|relhas(index|rules|triggers|subclass)|indcheckxmin"
)
"""VACUUM, TRUNCATE and REINDEX change these, and no definition with them."""
ROW_FILTERS = {
    # Every other dependency follows from its object's definition.
    "pg_depend": "deptype IN ('e', 'x')",
    # A large object itself is reported as a row.
    "pg_largeobject_metadata": "lomacl IS NOT NULL",
}
TOAST_OPTIONS = "(SELECT toast.reloptions FROM pg_class toast WHERE toast.oid = c.reltoastrelid)"

TEMPORARY = """
    WITH schemas AS (SELECT oid FROM pg_namespace WHERE nspname ~ '^pg_(temp|toast)')
    TABLE schemas
    UNION ALL SELECT oid FROM pg_class WHERE oid >= 16384 AND relnamespace IN (TABLE schemas)
    UNION ALL SELECT oid FROM pg_type WHERE oid >= 16384 AND typnamespace IN (TABLE schemas)
    UNION ALL SELECT oid FROM pg_proc WHERE oid >= 16384 AND pronamespace IN (TABLE schemas)
"""
"""SQL for the oids of temporary objects and of TOAST tables."""

_PUBLIC_SCHEMA = 2200
"""Its oid is that of a built-in object, but it is the user's."""
_CATALOGS = """
    SELECT relname, relisshared, json_object_agg(attname, atttypid::regtype ORDER BY attnum)
    FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
    WHERE relnamespace = 'pg_catalog'::regnamespace AND relkind = 'r' AND attnum > 0 AND NOT attisdropped
      AND (has_table_privilege(c.oid, 'SELECT') OR relisshared AND has_column_privilege(c.oid, attnum, 'SELECT'))
    GROUP BY 1, 2 ORDER BY 1
"""
# Unlike `shobj_description`, this is not planned again for each execution.
_COMMENT = "(SELECT description FROM pg_shdescription WHERE (objoid, classoid) = (d.oid, d.tableoid))"
# By content and without names, so that a copy has the fingerprint of its template.
_DATABASE = f"""
    SELECT (datdba, datconnlimit, datistemplate, {_COMMENT})::text
    FROM pg_database d WHERE datname = current_database()
    UNION ALL SELECT (grantee, privilege_type, is_grantable)::text
    FROM pg_database, aclexplode(coalesce(datacl, acldefault('d', datdba))) WHERE datname = current_database()
    UNION ALL SELECT concat(setrole, unnest(setconfig)) FROM pg_db_role_setting
    WHERE setdatabase = (SELECT oid FROM pg_database WHERE datname = current_database())
    UNION ALL SELECT m::text FROM pg_user_mappings m
"""
DATABASES = f"""
    SELECT datname, datdba, concat(
        (datconnlimit, datistemplate, datallowconn, dattablespace, datacl, {_COMMENT}),
        ARRAY(SELECT (setrole, setconfig)::text FROM pg_db_role_setting WHERE setdatabase = d.oid ORDER BY 1)
    ) AS details
    FROM pg_database d WHERE NOT (starts_with(datname, 'stateward_') AND datname ~ '_[0-9a-f]{{8}}_[0-9]+$')
"""
"""SQL for the server's databases, except our copies. Those go by name, since DROP DATABASE overwrites their mark."""
_ROLES = """
    SELECT r::text FROM pg_roles r
    UNION ALL SELECT m::text FROM pg_auth_members m
    UNION ALL SELECT s::text FROM pg_db_role_setting s WHERE (setdatabase, setrole) = (0, 0)
    UNION ALL SELECT d::text FROM pg_shdescription d WHERE classoid <> 'pg_database'::regclass
"""


@dataclass(frozen=True, slots=True)
class SystemCatalog:
    name: str
    shared: bool
    """Whether it belongs to the whole server."""
    columns: Mapping[str, str]
    """The type of each column that we may read."""

    @property
    def is_watched(self) -> bool:
        """Whether it is watched by the general method, which knows nothing of its meaning."""
        return self.name not in NOT_WATCHED and self.name not in READ_ELSEWHERE

    @property
    def object_oid(self) -> str:
        """SQL for the oid of the object that a row is about, or for NULL."""
        default = "oid" if "oid" in self.columns else "NULL"
        return f"{OBJECT_COLUMNS.get(self.name, default)}::oid"

    @property
    def oid_columns(self) -> list[str]:
        """SQL for the oids of a row's object, relation and schema, as far as it has them."""
        columns = [each for each in self.columns if each in RELATION_COLUMNS or each.endswith("namespace")]
        return columns if self.object_oid.startswith("NULL") else [*columns, self.object_oid]

    def user_rows(self, *, with_hidden: bool = False) -> str:
        """Return FROM and WHERE for the rows about the user's objects, by default except any in the CTE `hidden`."""
        conditions = [ROW_FILTERS.get(self.name, "true")]
        if not self.object_oid.startswith("NULL"):
            conditions.append(f"({self.object_oid} >= 16384 OR {self.object_oid} = {_PUBLIC_SCHEMA})")
        if not with_hidden:
            conditions += [f"{each} NOT IN (TABLE hidden)" for each in self.oid_columns]
        return f"FROM {self.name} c WHERE {' AND '.join(conditions)}"

    def built_in_versions(self) -> str:
        """Return a query for a text that changes with any row about a built-in object."""
        # Most of these rows are from transaction 1, and counting those is enough.
        versions = "sum(hashtextextended(xmin::text, 0)) FILTER (WHERE NOT xmin = 1)"
        if self.name == "pg_class":
            versions = "sum(hashtextextended((oid, relname, relowner, relacl, reloptions)::text, 0))"
        rows = f"{self.name} WHERE {self.object_oid} < 16384 AND {self.object_oid} <> {_PUBLIC_SCHEMA}"
        return f"SELECT concat('{self.name} ', count(*), ' ', {versions}) FROM {rows}"

    def content(self) -> str:
        """Return SQL for the text of a row."""
        columns = [name for name in self.columns if not MAINTENANCE_COLUMNS.fullmatch(name)]
        return f"ROW({', '.join(columns)})::text"

    def shared_rows(self) -> str:
        """Return a query for the text of each row of a shared catalog, except other databases' subscriptions."""
        ours = "subdbid = (SELECT oid FROM pg_database WHERE datname = current_database())"
        return f"SELECT {self.content()} FROM {self.name} WHERE {ours if 'subdbid' in self.columns else 'true'}"


def list_catalogs(connection: psycopg.Connection[Any]) -> list[SystemCatalog]:
    """Return the catalogs that this role may read."""
    return [SystemCatalog(*row) for row in connection.execute(_CATALOGS)]


def prepare_fingerprints(connection: psycopg.Connection[Any]) -> None:
    """Prepare the fingerprint statements that `fingerprints` runs."""
    catalogs = list_catalogs(connection)
    local = [each for each in catalogs if each.is_watched and not each.shared]
    quick = f"WITH hidden AS ({TEMPORARY}) {_digest([*_user_versions(local), _DATABASE])}"
    built_in = _digest(each.built_in_versions() for each in local)
    shared = [each.shared_rows() for each in catalogs if each.is_watched and each.shared]
    if any(each.name == "pg_authid" for each in catalogs):
        shared.append("SELECT rolpassword FROM pg_authid")
    databases = _digest([f"SELECT d::text FROM ({DATABASES}) AS d"])
    connection.execute(f"""
        PREPARE quick_fingerprint AS {quick};
        PREPARE built_in_fingerprint AS {built_in};
        PREPARE server_fingerprint AS SELECT concat(({_digest([*shared, _ROLES])}), ' ', ({databases}))
    """)


def _user_versions(catalogs: Sequence[SystemCatalog]) -> Iterator[str]:
    """Yield queries whose result changes with each write to these catalogs, even one that was reversed."""
    width, versions = max(len(each.oid_columns) for each in catalogs), []
    for catalog in catalogs:
        if catalog.name == "pg_class":
            # By content, since TRUNCATE and VACUUM FULL give a table's row a new version.
            yield f"SELECT concat({catalog.content()}, {TOAST_OPTIONS}) {catalog.user_rows()}"
            continue
        rows = catalog.user_rows(with_hidden=True)
        if catalog.name == "pg_description":
            rows += f" AND objoid NOT IN (SELECT oid FROM pg_namespace WHERE nspname = '{OWN_SCHEMA}')"
        oids = ", ".join([*catalog.oid_columns, *["0::oid"] * width][:width])
        versions.append(f"SELECT concat('{catalog.name} ', {catalog.object_oid}, ' ', xmin), {oids} {rows}")
    # Setting up a filter costs more than reading a small catalog. OFFSET keeps the planner from giving each its own.
    names = [f"oid{number}" for number in range(width)]
    visible = " AND ".join(f"{name} NOT IN (TABLE hidden)" for name in names)
    yield f"SELECT line FROM ({' UNION ALL '.join(versions)} OFFSET 0) AS v(line, {', '.join(names)}) WHERE {visible}"


def _digest(queries: Iterable[str]) -> str:
    lines = " UNION ALL ".join(queries)
    return f"""SELECT sum(hashtextextended(line COLLATE "C", 0))::text FROM ({lines}) AS lines(line)"""
