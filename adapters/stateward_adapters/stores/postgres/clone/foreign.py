"""Keeps a copy from writing to other databases, through foreign tables or dblink. Reading still works.

This guards against accidents, such as a trigger that names the source. An agent that may run DDL can remove it.
"""

from collections.abc import Iterator
from importlib.resources import files

from stateward_adapters.stores.postgres.catalog.search_path import execute_with_path, user_search_path
from stateward_adapters.stores.postgres.exclusion import EXCLUDED
from stateward_adapters.stores.postgres.fragments import USER_SCHEMAS
from stateward_adapters.stores.postgres.server import Connection, is_superuser, literal, value

ALLOW = "allow such writes with the store's `foreign_writes: true`"

_TRIGGER = "_stateward_no_foreign_writes"
# postgres_fdw sends TRUNCATE on from version 14, even to a table that is not `updatable`.
_WRITABLE = f"""
    SELECT name, owned, excluded, truncatable, has_option FROM (
        SELECT c.oid, c.oid::regclass::text AS name, pg_has_role(relowner, 'USAGE') AS owned,
               c.oid IN {EXCLUDED} AS excluded, own.option_value IS NOT NULL AS has_option,
               CASE WHEN fdwhandler <> 0 THEN pg_relation_is_updatable(c.oid, false) <> 0 END AS updatable,
               fdwhandler::regproc::text ~ 'postgres_fdw_handler$'
                   AND current_setting('server_version_num')::int >= 140000
                   AND coalesce(own.option_value, inherited.option_value, 'true')::bool AS truncatable
        FROM pg_foreign_table JOIN pg_class c ON c.oid = ftrelid
        JOIN pg_foreign_server s ON s.oid = ftserver JOIN pg_foreign_data_wrapper w ON w.oid = srvfdw
        LEFT JOIN pg_options_to_table(ftoptions) own ON own.option_name = 'truncatable'
        LEFT JOIN pg_options_to_table(srvoptions) inherited ON inherited.option_name = 'truncatable'
    ) AS tables
    WHERE (updatable OR truncatable)
      AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = tables.oid AND tgname = '{_TRIGGER}')
    ORDER BY name
"""
_OPEN_DBLINK = """
    SELECT extnamespace::regnamespace::text FROM pg_extension WHERE extname = 'dblink'
    AND NOT EXISTS (SELECT FROM pg_proc WHERE pronamespace = extnamespace AND proname = 'stateward_dblink')
"""
_CALLS_DBLINK = r"'\mdblink\w*\s*\('"
_DBLINK_USERS = f"""
    SELECT oid::regproc::text FROM pg_proc p WHERE pronamespace IN {USER_SCHEMAS} AND prosrc ~* {_CALLS_DBLINK}
    UNION ALL
    SELECT identity FROM pg_depend JOIN pg_proc p ON (refclassid, refobjid) = (p.tableoid, p.oid),
                         pg_identify_object(classid, objid, 0)
    WHERE probin ~ 'dblink' AND deptype = 'n' AND classid <> 'pg_foreign_data_wrapper'::regclass
"""
# These hold the original function by its oid, so the guard cannot come between. Only a plain view can be bound anew.
_BOUND_TO_DBLINK = """
    SELECT coalesce(view.oid::regclass::text, identity)
    FROM pg_depend JOIN pg_proc p ON (refclassid, refobjid) = (p.tableoid, p.oid)
    LEFT JOIN pg_rewrite r ON (classid, objid) = (r.tableoid, r.oid) AND rulename = '_RETURN'
    LEFT JOIN pg_class view ON view.oid = ev_class, pg_identify_object(classid, objid, 0)
    WHERE prosrc = 'dblink_record' AND deptype = 'n' AND view.relkind IS DISTINCT FROM 'v'
"""
_REBIND_VIEWS = """
    SELECT DISTINCT format('CREATE OR REPLACE VIEW %s %s AS %s', c.oid::regclass,
                           'WITH (' || array_to_string(reloptions, ', ') || ')', pg_get_viewdef(c.oid))
    FROM pg_depend JOIN pg_proc p ON (refclassid, refobjid) = (p.tableoid, p.oid)
    JOIN pg_rewrite r ON (classid, objid) = (r.tableoid, r.oid) JOIN pg_class c ON c.oid = ev_class
    WHERE prosrc = 'dblink_record' AND relkind = 'v'
"""
_GUARD_SCHEMA = "SELECT relnamespace::regnamespace::text FROM pg_class WHERE relname = 'stateward_foreign_writes'"
_OBJECTS = """
    CREATE SEQUENCE IF NOT EXISTS {s}.stateward_foreign_writes;
    CREATE OR REPLACE FUNCTION {s}.stateward_refuse(way text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    BEGIN
        PERFORM nextval('{s}.stateward_foreign_writes');  -- unlike a row, this outlives the rollback
        RAISE read_only_sql_transaction USING MESSAGE = format('this copy may not write through %s', way),
            HINT = 'Stateward allows it if the store has `foreign_writes: true`.';
    END $$;
    CREATE OR REPLACE FUNCTION {s}.stateward_refuse_row() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    BEGIN
        PERFORM {s}.stateward_refuse('the foreign table ' || TG_RELID::regclass);
    END $$
"""


def writable_tables(connection: Connection) -> list[str]:
    """List the foreign tables that take writes, except those in `exclude`."""
    return [name for name, _, excluded, _, _ in connection.execute(_WRITABLE) if not excluded]


def has_dblink(connection: Connection) -> bool:
    return value(connection, _OPEN_DBLINK) is not None


def has_unguardable_dblink(connection: Connection) -> bool:
    return has_dblink(connection) and not is_superuser(connection)


def why_dblink_needs_a_dump(connection: Connection) -> str | None:
    """Complete the sentence "the source ...", if dblink cannot be guarded in a finished copy.

    A dump leaves out an extension that the role may not create, and is guarded before anything can hold on to dblink.
    """
    if has_unguardable_dblink(connection):
        return "has dblink, which the role cannot guard"
    name = value(connection, _BOUND_TO_DBLINK)
    return f"calls dblink in `{name}`" if name else None


def dblink_user(connection: Connection) -> str | None:
    """Name a function or another object that calls dblink, if there is one."""
    name: str | None = value(connection, _DBLINK_USERS)
    return name


def needs_guard(connection: Connection) -> bool:
    return has_dblink(connection) or value(connection, _WRITABLE) is not None


def problems(connection: Connection) -> Iterator[tuple[str, str]]:
    """Yield each way out of this database that `guard` could not close, with its remedy."""
    for name, owned, _, _, _ in connection.execute(_WRITABLE).fetchall():
        if not owned:
            problem = f"a copy could write through the foreign table `{name}`, which only its owner can prevent"
            yield problem, f"connect as its owner, make it neither `updatable` nor `truncatable`, or {ALLOW}"
    if has_unguardable_dblink(connection):
        yield "a copy could write through dblink, which only a superuser can prevent", f"connect as one, or {ALLOW}"
    elif has_dblink(connection):
        for (name,) in connection.execute(_BOUND_TO_DBLINK).fetchall():
            problem = f"a copy could write through dblink in `{name}`, which holds on to the unguarded function"
            yield problem, f"create the extension in the source or in an earlier `setup` script, or {ALLOW}"


def guard(connection: Connection, schema: str) -> None:
    """Close each way out of a database of ours that has no `problems`. Our objects go in `schema`."""
    statements = [_OBJECTS.format(s=schema)]
    refuse = f"EXECUTE FUNCTION {schema}.stateward_refuse_row()"
    for name, _, _, truncatable, has_option in connection.execute(_WRITABLE).fetchall():
        statements += [
            f"CREATE TRIGGER {_TRIGGER} BEFORE INSERT OR UPDATE OR DELETE ON {name} FOR EACH ROW {refuse}",
            f"ALTER TABLE {name} ENABLE ALWAYS TRIGGER {_TRIGGER}",
        ]
        if connection.info.server_version >= 160000:
            statements += [
                f"CREATE TRIGGER {_TRIGGER}_all BEFORE TRUNCATE ON {name} {refuse}",
                f"ALTER TABLE {name} ENABLE ALWAYS TRIGGER {_TRIGGER}_all",
            ]
        elif truncatable:
            statements.append(f"ALTER TABLE {name} OPTIONS ({'SET' if has_option else 'ADD'} truncatable 'false')")
    dblink = value(connection, _OPEN_DBLINK)
    if dblink:
        script = files(__package__).joinpath("dblink.sql").read_text()
        statements.append(script.format(s=schema, d=dblink, d_text=literal(dblink)))
        statements += [statement for (statement,) in connection.execute(_REBIND_VIEWS)]
    execute_with_path(connection, user_search_path(connection), ";\n".join(statements))  # An event trigger may fire.


def guard_schema(connection: Connection) -> str | None:
    schema: str | None = value(connection, _GUARD_SCHEMA)
    return schema


def was_refused(connection: Connection, schema: str) -> bool:
    """Whether the guard has stopped a write."""
    return bool(value(connection, f"SELECT is_called FROM {schema}.stateward_foreign_writes"))
