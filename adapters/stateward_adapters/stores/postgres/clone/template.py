"""Makes the template: a private copy of the source, which is only read."""

import contextlib
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psycopg

from stateward_adapters.stores.postgres import pooler
from stateward_adapters.stores.postgres.catalog.search_path import user_search_path
from stateward_adapters.stores.postgres.clone import foreign
from stateward_adapters.stores.postgres.clone.databases import Databases
from stateward_adapters.stores.postgres.clone.dump import Dump, Guard, Loader, LoadError
from stateward_adapters.stores.postgres.clone.programs import Programs, find_programs, missing_programs, run_dump
from stateward_adapters.stores.postgres.exclusion import EXCLUDED
from stateward_adapters.stores.postgres.server import Connection, Server, identifier, is_pooled, literal, value

_LOCK_WAIT = "20s"
_LOCALE_OPTIONS = {
    "datcollate": "LC_COLLATE",
    "datctype": "LC_CTYPE",
    "daticulocale": "ICU_LOCALE",
    "daticurules": "ICU_RULES",
}
_PROVIDERS = {"c": "libc", "i": "icu", "b": "builtin"}
_WHY_NOT_A_TEMPLATE = """
    SELECT CASE WHEN NOT (datistemplate OR pg_has_role(datdba, 'USAGE')) THEN 'belongs to another role'
                WHEN EXISTS (SELECT FROM pg_stat_activity WHERE datid = d.oid AND pid <> pg_backend_pid()
                             AND usesysid IS NOT NULL) THEN 'has live connections'
                WHEN EXISTS (SELECT FROM pg_prepared_xacts WHERE database = datname) THEN 'has a prepared transaction'
           END
    FROM pg_database d WHERE datname = {name}
"""
_EXCLUDED_RELATIONS = f"""
    SELECT nspname, relname, relkind = 'S',
           has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
               AND NOT row_security_active(c.oid)
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid IN {EXCLUDED} ORDER BY 1, 2
"""


@dataclass(frozen=True, slots=True)
class _Excluded:
    schema: str
    name: str
    is_sequence: bool
    is_readable: bool


@dataclass(frozen=True, slots=True)
class Template:
    name: str
    lacks: tuple[str, ...] = ()
    """The source's objects that the role could not copy."""


def may_create_databases(connection: Connection) -> bool:
    return bool(value(connection, "SELECT rolsuper OR rolcreatedb FROM pg_roles WHERE rolname = current_user"))


def why_not_a_template(connection: Connection, source: str) -> str | None:
    """Complete the sentence "the source ...", if CREATE DATABASE cannot copy it."""
    if is_pooled(connection):
        return "is behind a pooler"  # Which keeps connections to it open.
    reason: str | None = value(connection, _WHY_NOT_A_TEMPLATE.format(name=literal(source)))
    return reason


def copy_source(server: Server, databases: Databases, scratch: Path, guard: Guard | None) -> Template:
    """`guard` is None if the suite allows foreign writes. A template that is not from a dump still needs it."""
    source, name = server.database, None
    with databases.admin_connection() as connection:
        _check_access(server, connection)
        reason = why_not_a_template(connection, source)
        if reason is None:
            with contextlib.suppress(psycopg.errors.ObjectInUse):
                name = databases.create(connection, f"TEMPLATE {identifier(source)}", like=source)
        version, options = connection.info.server_version, _empty_like(connection, source)
    if name:
        with contextlib.closing(databases.connect(name)) as connection:
            reason = foreign.why_dblink_needs_a_dump(connection) if guard else None
        if reason is None:
            return Template(name)
        databases.drop(name)
    programs = find_programs(version)
    if programs is None:
        problem, remedy = missing_programs(version)
        raise server.error(f"`{source}` {reason or 'has live connections'}, so copying it takes {problem}; {remedy}")
    with contextlib.closing(server.connect(source)) as connection:
        excluded = [_Excluded(*row) for row in connection.execute(_EXCLUDED_RELATIONS)]
        search_path = user_search_path(connection)
    # Servers may need the excluded tables, so the copy goes without those that we can read only if it must.
    unreadable = [each for each in excluded if not each.is_readable]
    for left_out in (unreadable, excluded) if unreadable != excluded else (excluded,):
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            file = Path(folder, "source.dump")
            _dump(server, programs, file, left_out)
            try:
                return _load(databases, Dump(programs, file, _describe(left_out), search_path), options, source, guard)
            except LoadError as error:
                failure = error
    raise server.error(f"cannot load a dump of `{source}`: {failure}; {failure.remedy}")


def _load(databases: Databases, dump: Dump, create_options: str, source: str, guard: Guard | None) -> Template:
    def attempt(*options: str) -> Template:
        with databases.admin_connection() as connection:
            name = databases.create(connection, create_options, like=source)
        try:
            with contextlib.closing(databases.connect(name)) as connection:
                return Template(name, Loader(connection, dump, guard).load(options))
        except LoadError:
            databases.drop(name)
            raise

    try:
        return attempt()
    except LoadError:
        # A role that can give an object away may be unable to finish it afterwards.
        return attempt("--no-owner")


def _check_access(server: Server, admin: Connection) -> None:
    source = server.database
    if is_pooled(admin):
        with contextlib.closing(server.connect(source)) as connection:
            reached = pooler.backend_of(connection)
        if (reached.database, reached.server_started) != (source, pooler.backend_of(admin).server_started):
            raise server.error(
                f"a pooler leads `{source}` to another name or server than it would lead a copy to; use the server's "
                f"own address in the `url` (it reports {reached.address}), with the database `{reached.database}`"
            )
    if not may_create_databases(admin):
        role = value(admin, "SELECT quote_ident(current_user)")
        raise server.error(
            f"the role {role} may not create databases, which `isolation: clone` needs; "
            f"run: ALTER ROLE {role} CREATEDB; or use `isolation: restore`"
        )
    if not value(admin, f"SELECT has_database_privilege({literal(source)}, 'CONNECT')"):
        raise server.error(f"permission denied for database `{source}`; GRANT CONNECT on it to the `url`'s user")


def _dump(server: Server, programs: Programs, file: Path, left_out: Sequence[_Excluded]) -> None:
    options = ["--format=custom", "--compress=0", "--encoding=UTF8", f"--lock-wait-timeout={_LOCK_WAIT}"]
    options += ["--no-subscriptions", "--no-publications", f"--file={file}"]
    for each in left_out:
        option = "--exclude-table-data" if each.is_sequence else "--exclude-table"
        options.append(f"{option}={identifier(each.schema, each.name)}")
    failure = run_dump(server, programs, options)
    if failure:
        remedy = "`stateward doctor` checks privileges and versions"
        if "LOCK TABLE" in failure and "timeout" in failure:
            remedy = "end the transaction that has locked that table"
        elif "permission denied" in failure or "row-level security" in failure:
            remedy = "`stateward doctor` prints the missing GRANT, and what to `exclude` if it cannot be given"
        raise server.error(f"cannot copy `{server.database}`: {failure}; {remedy}")


def _describe(left_out: Sequence[_Excluded]) -> tuple[str, ...]:
    tables = tuple(f"the table {each.schema}.{each.name}" for each in left_out if not each.is_sequence)
    return tables if len(tables) == len(left_out) else ("the values of excluded sequences", *tables)


def _empty_like(connection: Connection, source: str) -> str:
    """Return CREATE DATABASE options for the source's encoding and locale, on any server version."""
    sql = f"SELECT to_jsonb(d), pg_encoding_to_char(encoding) FROM pg_database d WHERE datname = {literal(source)}"
    row, encoding = next(connection.execute(sql))
    options = {option: row.get(column) for column, option in _LOCALE_OPTIONS.items()} | {"ENCODING": encoding}
    provider = _PROVIDERS.get(row.get("datlocprovider"))
    if provider:
        options["LOCALE_PROVIDER"] = provider
        if row.get("datlocale"):
            options[f"{provider.upper()}_LOCALE"] = row["datlocale"]
    return "TEMPLATE template0 " + " ".join(f"{option} {literal(text)}" for option, text in options.items() if text)
