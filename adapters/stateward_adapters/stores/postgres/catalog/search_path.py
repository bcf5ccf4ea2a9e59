"""Runs the user's functions under the search path that they expect.

Our connections pin `search_path`, so that names print in full and nobody's function replaces a built-in one. But
checks, domains, indexes and event triggers call the user's functions, which may omit schemas.
"""

from stateward_adapters.stores.postgres.fragments import USER_SCHEMAS
from stateward_adapters.stores.postgres.server import TEXT_SETTINGS, Connection, literal, prepared_value, value

# The servers' role is unknown. So: a path set for ours, those of the tables' owners, and then every other schema.
_USER_PATH = f"""
    SELECT string_agg(path, ', ' ORDER BY rank, path) FROM (
        SELECT CASE WHEN reset_val = boot_val THEN 3 ELSE 1 END, reset_val FROM pg_settings WHERE name = 'search_path'
        UNION SELECT 2, replace(substr(setting, 13), '"$user"', setrole::regrole::text)
        FROM pg_db_role_setting, unnest(setconfig) AS setting
        WHERE starts_with(setting, 'search_path=')
          AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
          AND setrole IN (SELECT relowner FROM pg_class WHERE relnamespace IN {USER_SCHEMAS})
        UNION SELECT 4, oid::regnamespace::text FROM {USER_SCHEMAS} AS schemas
        UNION SELECT 5, 'pg_temp'
    ) AS paths(rank, path) WHERE path <> ''
"""
_PLANNER_CALLS_FUNCTIONS = """
    SELECT EXISTS (
        SELECT FROM pg_depend WHERE refclassid IN ('pg_proc'::regclass, 'pg_operator'::regclass) AND refobjid >= 16384
           AND classid IN ('pg_class'::regclass, 'pg_constraint'::regclass, 'pg_statistic_ext'::regclass)
    )
"""


def set_path(path: str) -> str:
    """Return a SELECT that sets the search path until the transaction ends."""
    return f"SELECT pg_catalog.set_config('search_path', {literal(path)}, true)"


PIN_PATH = set_path(TEXT_SETTINGS["search_path"])
WITH_PINNED_PATH = f"WHERE ({PIN_PATH}) IS NOT NULL"
"""It pins the path again after planning and before the first row, since a `regclass` prints according to it."""


def user_search_path(connection: Connection) -> str:
    return str(prepared_value(connection, _USER_PATH))


def planner_calls_functions(connection: Connection) -> bool:
    """Whether just planning a query on a table may run the user's functions, as for an index on an expression."""
    return bool(value(connection, _PLANNER_CALLS_FUNCTIONS))


def execute_with_path(connection: Connection, path: str, statement: str) -> None:
    connection.execute(f"{set_path(path)}; {statement}; {PIN_PATH}")
