"""Digests every row of every watched system catalog, so that a change which no definition shows is still seen.

A restore gives objects new oids, so oids are replaced by names before hashing.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from stateward_adapters.stores.postgres import system_catalogs
from stateward_adapters.stores.postgres.fragments import COLUMN_VERSION, HIDDEN_SCHEMA, OUR_TRIGGERS, OWN_SCHEMA
from stateward_adapters.stores.postgres.server import Connection, execute_prepared, identifier
from stateward_adapters.stores.postgres.system_catalogs import SystemCatalog

Digests = Mapping[str, Mapping[str, str]]
"""For each subject, the digest of its rows in each catalog."""

_IDENTIFIABLE = re.compile(
    "pg_(am|amop|amproc|cast|class|collation|constraint|conversion|default_acl|event_trigger|extension|language"
    "|foreign_data_wrapper|foreign_server|namespace|opclass|operator|opfamily|policy|proc|rewrite|statistic_ext"
    "|publication|publication_namespace|publication_rel|transform|trigger|ts_config|ts_dict|ts_parser|ts_template|type)"
)
"""The catalogs that `pg_identify_object` accepts."""

_SKIPPED_COLUMNS = re.compile(
    # These depend on an object's history, and not on its definition.
    f"{system_catalogs.MAINTENANCE_COLUMNS.pattern}|oid|reltype|relnatts|attnum|attndims|attcacheoff|atthasmissing"
    "|attmissingval|typarray|typdefault|enumsortorder"
    # Column numbers and expressions, which the definitions give by name.
    "|adnum|adbin|conkey|confkey|confdelsetcols|conbin|indkey|indexprs|indpred|partattrs|partexprs|relpartbound"
    "|polqual|polwithcheck|ev_qual|ev_action|tgattr|tgqual|typdefaultbin|proargdefaults|prosqlbody|stxkeys|stxexprs"
    "|prattrs|prqual|objsubid"
)
_DEFAULT_ACLS = {
    "relacl": "acldefault(CASE relkind WHEN 'S' THEN 's' ELSE 'r' END::\"char\", relowner)",
    "proacl": "acldefault('f', proowner)",
    "typacl": "acldefault('T', typowner)",
    "nspacl": "acldefault('n', nspowner)",
}
_COLUMN_NAME = "(SELECT attname FROM pg_attribute WHERE (attrelid, attnum) = (objoid, objsubid))"
_EXTRA_CONTENT = {
    "pg_class": system_catalogs.TOAST_OPTIONS,
    "pg_description": _COLUMN_NAME,
    "pg_seclabel": _COLUMN_NAME,
}
# Rows that the server derives from others, under names of its own choice.
_NOT_DERIVED = {
    "pg_attribute": """NOT attisdropped AND (attacl <> '{}' OR attnum > 0) AND (
        attstattarget >= 0 OR attrelid NOT IN (SELECT indexrelid FROM pg_index))""",
    "pg_constraint": "NOT (contype = 'f' AND conparentid <> 0)",
    "pg_trigger": "NOT tgisinternal",
}
_HIDDEN = f"""
    ({system_catalogs.TEMPORARY})
    UNION ALL SELECT oid FROM pg_trigger WHERE tgname IN {OUR_TRIGGERS}
    UNION ALL SELECT oid FROM pg_namespace WHERE nspname = '{OWN_SCHEMA}'
    UNION ALL SELECT oid FROM (
        SELECT oid, relname, relnamespace FROM pg_class UNION ALL SELECT oid, proname, pronamespace FROM pg_proc
    ) AS o(oid, name, schema)
    WHERE oid >= 16384 AND starts_with(name, '_stateward_')
      AND schema::regnamespace::text IN ('{OWN_SCHEMA}', '{HIDDEN_SCHEMA}')
    UNION ALL SELECT typarray FROM pg_type WHERE oid >= 16384 AND typarray <> 0
"""
_ARRAY_TYPES = "SELECT typarray, oid FROM pg_type WHERE oid >= 16384 AND typarray <> 0"
_USER_MAPPINGS = """
    SELECT 'pg_user_mapping', srvid, NULL::oid, NULL, NULL, md5((usename, umoptions)::text), '' FROM pg_user_mappings
"""
# What each object is a part of. An extension comes last, so that it prevails.
_PARENTS = """
    SELECT objid, refobjid FROM pg_depend WHERE objid >= 16384 AND objid <> refobjid AND deptype IN ('a', 'i', 'P', 'e')
    ORDER BY strpos('aiPe', deptype::text), refclassid = 'pg_publication'::regclass, refobjid DESC
"""


class _Row(NamedTuple):
    catalog: str
    about: int | None
    oid: int | None
    type: str | None
    identity: str | None
    content: str
    references: str


def read_digests(connection: Connection, subjects: Mapping[int, str]) -> Digests:
    """A row counts towards the subject that it is part of, or else its own object, or else its catalog."""
    catalogs = [each for each in system_catalogs.list_catalogs(connection) if each.is_watched and not each.shared]
    queries = [_USER_MAPPINGS, *map(_user_rows, catalogs), *map(_built_in_rows, catalogs)]
    query = f"WITH hidden AS ({_HIDDEN}) {' UNION ALL '.join(queries)}"
    rows = [_Row(*row) for row in execute_prepared(connection, query)]
    parents = {oid: parent for oid, parent in connection.execute(_PARENTS)}  # noqa: C416
    names = {row.oid: f"{row.type} {row.identity}" for row in rows if row.identity}
    names |= {array: f"{names[item]}[]" for array, item in connection.execute(_ARRAY_TYPES) if item in names}

    def subject_of(row: _Row) -> str:
        oid, seen = row.about, set()
        while oid not in subjects and oid in parents and oid not in seen:
            seen.add(oid)
            oid = parents[oid]
        return subjects.get(oid or 0) or names.get(oid) or row.catalog

    lines: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        references = re.sub(r"\d+", lambda oid: names.get(int(oid[0]), oid[0]), row.references)
        lines[subject_of(row)][row.catalog].append(f"{row.content} {references}")
    return {subject: {name: _digest(each) for name, each in found.items()} for subject, found in lines.items()}


def _user_rows(catalog: SystemCatalog) -> str:
    content, references = [_EXTRA_CONTENT.get(catalog.name, "NULL")], list[str]()
    for name, type_ in catalog.columns.items():
        if _SKIPPED_COLUMNS.fullmatch(name):
            continue
        column = identifier(name)
        if type_ == "aclitem[]":
            acl = f"coalesce({column}, {_DEFAULT_ACLS.get(name, 'NULL')})"
            content.append(f"ARRAY(SELECT unnest({acl})::text ORDER BY 1)")
        elif name in ("reloptions", "attoptions", "polroles"):  # Their order means nothing.
            items = f"SELECT item FROM unnest({column}) AS item WHERE item::text !~ '^{COLUMN_VERSION}='"
            content.append(f"ARRAY({items} ORDER BY 1)")
        else:
            (references if type_ in ("oid", "oid[]", "oidvector") else content).append(column)
    identified, source = "NULL::oid, NULL, NULL", catalog.user_rows()
    if _IDENTIFIABLE.fullmatch(catalog.name):
        identified = "oid, o.type, o.identity"
        source = source.replace(" WHERE ", ", pg_identify_object(c.tableoid, c.oid, 0) o WHERE ", 1)
    return f"""
        SELECT '{catalog.name}', {catalog.object_oid}, {identified},
               md5(ROW({", ".join(content)})::text), ROW({", ".join(references)})::text
        {source} AND {_NOT_DERIVED.get(catalog.name, "true")}
    """


def _built_in_rows(catalog: SystemCatalog) -> str:
    """The server's own objects are too many to read, and are never rebuilt. So their row versions will do."""
    return f"SELECT '{catalog.name}', NULL, NULL, NULL, NULL, ({catalog.built_in_versions()}), ''"


def _digest(lines: list[str]) -> str:
    return hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()[:16]
