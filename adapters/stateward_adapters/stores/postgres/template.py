"""A private copy of the source, from which each trial's copy is made. The source is only read."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import psycopg
from psycopg.conninfo import make_conninfo

from stateward_adapters.stores.postgres.databases import Databases
from stateward_adapters.stores.postgres.server import Connection, Server, literal, value

_LOCALE_OPTIONS = {
    "datcollate": "LC_COLLATE",
    "datctype": "LC_CTYPE",
    "daticulocale": "ICU_LOCALE",
    "daticurules": "ICU_RULES",
}
_LOCK_WAIT = "20s"
_PROVIDERS = {"c": "libc", "i": "icu", "b": "builtin"}
# A role that is no superuser may be unable to give objects their owners, or even their grants.
_CONCESSIONS: Sequence[Sequence[str]] = (
    (),
    ("--no-owner",),
    ("--no-owner", "--no-comments"),
    ("--no-owner", "--no-comments", "--no-acl"),
)


def may_create_databases(connection: Connection) -> bool:
    return bool(value(connection, "SELECT rolsuper OR rolcreatedb FROM pg_roles WHERE rolname = current_user"))


def why_not_a_template(connection: Connection, source: str) -> str | None:
    reason: str | None = value(
        connection,
        f"""SELECT CASE WHEN NOT (datistemplate OR pg_has_role(datdba, 'USAGE')) THEN 'belongs to another role'
                        WHEN EXISTS (SELECT FROM pg_stat_activity WHERE datid = d.oid AND pid <> pg_backend_pid()
                                     AND usesysid IS NOT NULL) THEN 'has live connections' END
            FROM pg_database d WHERE datname = {literal(source)}""",
    )
    return reason


def find_program(name: str, server_version: int) -> str | None:
    """The server's own version where a distribution keeps several side by side, else whichever is on the PATH."""
    major = server_version // 10000
    return shutil.which(name, path=f"/usr/lib/postgresql/{major}/bin:/usr/pgsql-{major}/bin") or shutil.which(name)


def copy_source(server: Server, databases: Databases, scratch: Path) -> str:
    source = server.database
    with databases.administering() as connection:
        if not may_create_databases(connection):
            role = value(connection, "SELECT quote_ident(current_user)")
            raise server.error(
                f"the role {role} may not create databases, which `isolation: clone` needs; "
                f"run: ALTER ROLE {role} CREATEDB; or use `isolation: restore`"
            )
        if not value(connection, f"SELECT has_database_privilege({literal(source)}, 'CONNECT')"):
            raise server.error(f"permission denied for database `{source}`; GRANT CONNECT on it to the `url`'s user")
        reason = why_not_a_template(connection, source)
        if reason is None:
            with contextlib.suppress(psycopg.errors.ObjectInUse):
                quoted = value(connection, f"SELECT quote_ident({literal(source)})")
                return databases.create(connection, f"TEMPLATE {quoted}", like=source)
        version, options = connection.info.server_version, _empty_like(connection, source)
    dump, restore = find_program("pg_dump", version), find_program("pg_restore", version)
    if not (dump and restore):
        raise server.error(
            f"`{source}` {reason or 'has live connections'}, so it must be copied with pg_dump and pg_restore, which "
            f"are not installed; install the PostgreSQL {version // 10000} client programs"
        )
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        file = f"{folder}/source.dump"
        arguments = [dump, "--format=custom", "--compress=0", f"--lock-wait-timeout={_LOCK_WAIT}", f"--file={file}"]
        if failure := _run(server, source, [*arguments, "--no-subscriptions", "--no-publications"]):
            cure = "`stateward doctor` checks privileges and versions"
            if "LOCK TABLE" in failure and "timeout" in failure:
                cure = "end the transaction that has locked that table"
            raise server.error(f"cannot copy `{source}`: {failure}; {cure}")
        for concessions in _CONCESSIONS:
            with databases.administering() as connection:
                name = databases.create(connection, options, like=source)
            if not (failure := _run(server, name, [restore, "--single-transaction", *concessions, file])):
                return name
            databases.drop(name)
    raise server.error(f"cannot load a dump of `{source}`: {failure}; use a role that may create all that it holds")


def _empty_like(connection: Connection, source: str) -> str:
    """The options of CREATE DATABASE for the source's encoding and locale. Their columns differ between versions."""
    row, encoding = next(
        connection.execute(
            f"SELECT to_jsonb(d), pg_encoding_to_char(encoding) FROM pg_database d WHERE datname = {literal(source)}"
        )
    )
    options = {option: row.get(column) for column, option in _LOCALE_OPTIONS.items()} | {"ENCODING": encoding}
    if provider := _PROVIDERS.get(row.get("datlocprovider")):
        options["LOCALE_PROVIDER"] = provider
        if row.get("datlocale"):
            options[f"{provider.upper()}_LOCALE"] = row["datlocale"]
    return "TEMPLATE template0 " + " ".join(f"{option} {literal(text)}" for option, text in options.items() if text)


def _run(server: Server, database: str, command: Sequence[str]) -> str | None:
    """Gives what went wrong, if anything did."""
    parameters = server.parameters(database)
    # Anybody on the machine can read a command line.
    environment = {**os.environ, "PGOPTIONS": "-c default_transaction_read_only=off"}
    if password := parameters.pop("password", None):
        environment["PGPASSWORD"] = password
    done = subprocess.run(
        [*command, "--no-password", f"--dbname={make_conninfo(**parameters)}"],
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    )
    if done.returncode == 0:
        return None
    return server.without_password(" ".join(done.stderr.decode(errors="replace").split()))[:500] or "it was killed"
