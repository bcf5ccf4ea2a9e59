"""Loads a dump into an empty database, one statement at a time.

pg_restore only prints the SQL. Its own loading stops at the first statement that fails, or goes past all of them.
We go past only those that leave the tables as they are in the source, and list what the copy then lacks.

Loading runs the user's functions, in checks, indexes and materialized views. So the guard against foreign writes is in
place before the first row.
"""

import contextlib
import itertools
import re
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psycopg
from psycopg import errors

from stateward_adapters.stores.postgres.catalog.search_path import execute_with_path, set_path
from stateward_adapters.stores.postgres.clone import foreign
from stateward_adapters.stores.postgres.clone.programs import Programs
from stateward_adapters.stores.postgres.server import Connection, cause
from stateward_adapters.stores.postgres.suite_sql import statements_of
from stateward_checks.model.task import Sql

_CHUNK_BYTES = 128 << 10
_NOT_THE_STATEMENTS_FAULT = ("08", "53", "55P03", "57", "58030")
"""SQLSTATEs for the connection, resources, locks, an operator and the disk."""
_UNDEFINED = (errors.UndefinedObject, errors.UndefinedFunction, errors.UndefinedTable, errors.InvalidSchemaName)

_NAME = r'(?:"[^"]*"|[^\s"(;])+'
_OPTIONAL_KINDS = "EXTENSION|EVENT TRIGGER|VIEW|FUNCTION|PROCEDURE|FOREIGN DATA WRAPPER|SERVER|USER MAPPING FOR"
_OPTIONAL = re.compile(rf"(?:CREATE|ALTER) (?:OR REPLACE )?({_OPTIONAL_KINDS}) (?:IF NOT EXISTS )?({_NAME})")
"""Without one of these, a statement that uses it fails. Without a trigger or a constraint, it would do other things."""
_FOREIGN_KEY = re.compile(rf"ALTER TABLE [^\n]*\n +ADD CONSTRAINT ({_NAME}) FOREIGN KEY ")
_OWNER_OR_COMMENT = re.compile(rf"COMMENT ON |ALTER [^\n]* OWNER TO {_NAME};$")
_GRANT = re.compile(r"GRANT |REVOKE |ALTER DEFAULT PRIVILEGES |SECURITY LABEL |SET SESSION AUTHORIZATION ")
_INHERITED_NOT_NULL = re.compile(rf",?\n    NOT NULL ({_NAME}?)(?=,?\n)")
_CREATES_DBLINK = re.compile(r"CREATE EXTENSION IF NOT EXISTS dblink ")
_GRANT_ON_DBLINK = re.compile(rf"^((?:GRANT|REVOKE) [A-Z ]+ ON FUNCTION {_NAME}\.)dblink\(")

Guard = Callable[[Connection], object]
"""Closes the ways to write to another database that have appeared since it was last called."""


class LoadError(Exception):
    """The copy would differ from the source in a way that could change a verdict."""

    remedy = "use a role that may create that, `exclude` its table, or use `isolation: restore`"


class ForeignWriteError(LoadError):
    remedy = f"`exclude` that view or table, or {foreign.ALLOW}"

    def __init__(self, statement: str) -> None:
        super().__init__(f"`{_first_line(statement)}` tried to write to another database, which was stopped")


@dataclass(frozen=True, slots=True)
class Dump:
    programs: Programs
    file: Path
    lacks: tuple[str, ...]
    """What was left out of it."""
    search_path: str
    """What the user's functions expect. The dump itself sets an empty path."""


class Loader:
    def __init__(self, connection: Connection, dump: Dump, guard: Guard | None) -> None:
        self._connection, self._programs, self._file = connection, dump.programs, dump.file
        self._lacks, self._search_path = list(dump.lacks), dump.search_path
        self._guard = guard
        self._guard_schema: str | None = None

    def load(self, options: Sequence[str]) -> tuple[str, ...]:
        """Load the dump with these options of pg_restore, and name what the copy lacks."""
        with self._section("pre-data", options) as lines:
            self._run_script(b"".join(lines))
        self._apply_guard()
        with self._section("data", options) as lines:
            self._load_data(lines)
        with self._section("post-data", options) as lines:
            self._run_script(b"".join(lines))
        return tuple(self._lacks)

    @contextlib.contextmanager
    def _section(self, name: str, options: Sequence[str]) -> Iterator[Iterator[bytes]]:
        command = [
            str(self._programs.folder / "pg_restore"),
            f"--section={name}",
            "--file=-",
            *options,
            str(self._file),
        ]
        log = self._file.with_suffix(".log")
        with log.open("wb") as stderr, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr) as process:
            assert process.stdout is not None
            yield process.stdout
        if process.returncode:
            raise LoadError(f"pg_restore failed: {log.read_text(errors='replace').strip() or 'it was killed'}")

    def _run_script(self, script: bytes) -> None:
        for statement in statements_of(Sql(script.decode())):
            is_older = self._connection.info.server_version < 180000
            for text in _before_version_18(statement.text) if is_older else [statement.text]:
                with self._tolerating(text):
                    self._execute(text)
            if _CREATES_DBLINK.match(statement.text):
                self._apply_guard()  # Before a materialized view or a rule can hold on to the unguarded function.

    def _apply_guard(self) -> None:
        if self._guard:
            self._guard(self._connection)
            self._guard_schema = foreign.guard_schema(self._connection)

    def _require_no_foreign_write(self, statement: str) -> None:
        """The statement may have caught the guard's error, and succeeded."""
        if _GRANT.match(statement):  # It calls no function, and may run as a role that cannot ask the guard.
            return
        if self._guard_schema and foreign.was_refused(self._connection, self._guard_schema):
            raise ForeignWriteError(statement)

    def _execute(self, statement: str) -> None:
        """Try the empty path first: under the user's, a name in the dump could mean another function or operator."""
        if self._guard_schema:
            statement = _GRANT_ON_DBLINK.sub(r"\1stateward_dblink(", statement)  # The guard has renamed it.
        try:
            self._connection.execute(statement.encode())
        except _UNDEFINED:
            execute_with_path(self._connection, self._search_path, statement)

    def _load_data(self, lines: Iterator[bytes]) -> None:
        statement = b""
        for line in lines:
            if not statement and line.startswith((b"--", b"\\", b"\n")):
                continue
            statement += line
            if statement.startswith(b"COPY ") and line.endswith(b" FROM stdin;\n"):
                self._copy(statement, itertools.takewhile(lambda row: row != b"\\.\n", lines))
                statement = b""
            elif line.endswith(b";\n"):
                self._run_script(statement)
                statement = b""

    def _copy(self, statement: bytes, rows: Iterator[bytes]) -> None:
        connection = self._connection
        with self._tolerating(statement.decode()), connection.transaction(), connection.cursor() as cursor:
            cursor.execute(set_path(self._search_path))
            with cursor.copy(statement) as copy:
                chunk = bytearray()
                for row in rows:
                    chunk += row
                    if len(chunk) > _CHUNK_BYTES:
                        copy.write(chunk)
                        chunk = bytearray()
                copy.write(chunk)
        for _ in rows:  # Those of a table that the copy lacks.
            pass

    @contextlib.contextmanager
    def _tolerating(self, statement: str) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            if self._connection.broken or (error.sqlstate or "08").startswith(_NOT_THE_STATEMENTS_FAULT):
                raise
            self._require_no_foreign_write(statement)
            lacking = self._lacking(statement, error)
            if lacking is None:
                lacks = f" (the copy lacks {', '.join(self._lacks)})" if self._lacks else ""
                raise LoadError(f"`{_first_line(statement)}` failed: {cause(error)}{lacks}") from error
            if lacking and lacking not in self._lacks:
                self._lacks.append(lacking)
        else:
            self._require_no_foreign_write(statement)

    def _lacking(self, statement: str, error: psycopg.Error) -> str | None:
        """Name what the copy lacks without this statement: "" if that is nothing more, None if it is too much."""
        is_forbidden = isinstance(error, errors.InsufficientPrivilege)
        follows_from_a_lack = bool(self._lacks) and isinstance(error, _UNDEFINED)
        if _OWNER_OR_COMMENT.match(statement):
            return "" if is_forbidden or follows_from_a_lack else None
        optional, key = _OPTIONAL.match(statement), _FOREIGN_KEY.match(statement)
        # An extension can refuse for reasons of its own: pg_cron installs in one database only.
        if optional and (is_forbidden or follows_from_a_lack or optional[1] == "EXTENSION"):
            return f"the {optional[1].lower()} {optional[2]}"
        if key and follows_from_a_lack:
            return f"the foreign key {key[1]}"
        if _GRANT.match(statement):
            return "some grants" if is_forbidden else "" if follows_from_a_lack else None
        # A table that we could not create has ended the load, so this one belongs to an extension that is lacking.
        if statement.startswith(("COPY ", "SELECT pg_catalog.setval(")) and follows_from_a_lack:
            return ""
        return None


def _first_line(statement: str) -> str:
    return statement.partition("\n")[0].rstrip(" (;")[:120]


def _before_version_18(statement: str) -> list[str]:
    """pg_dump 18 writes NOT NULL on an inherited column in a way that only its own server reads."""
    table = re.match(rf"CREATE (?:UNLOGGED |FOREIGN )?TABLE ({_NAME}) \(", statement)
    columns = _INHERITED_NOT_NULL.findall(statement) if table and "\nINHERITS (" in statement else []
    if not (table and columns):
        return [statement]
    create = _INHERITED_NOT_NULL.sub("", statement).replace(f"{table[0]},", table[0])
    return [create, *(f"ALTER TABLE ONLY {table[1]} ALTER COLUMN {column} SET NOT NULL" for column in columns)]
