"""Fresh databases and roles on a real PostgreSQL server.

Import the `postgres` fixture into a test module or a conftest. The server is the one that STATEWARD_TEST_POSTGRES_URL
names, else a throwaway one. A named server must be PostgreSQL 15 or later, and the role a superuser.
"""

import contextlib
import functools
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psycopg
import pytest

from tests.support.databases.server_database import ServerDatabase
from tests.support.databases.throwaway import USER, run_as_server, throwaway_url
from tests.support.environments import require, unavailable
from tests.support.tiers import refuse_in_quick_test

OLDEST_DEFAULT = 15
NOT_INSTALLED = f"no PostgreSQL {OLDEST_DEFAULT} or later: `apt install postgresql`"
ADDRESS = ("listen_addresses=127.0.0.1", "unix_socket_directories=")
SETTINGS = (
    "max_connections=200",
    "shared_buffers=32MB",
    "max_prepared_transactions=5",
    # The tests create and drop hundreds of databases, and on a durable server each DROP waits for the disk.
    "fsync=off",
    "synchronous_commit=off",
    "full_page_writes=off",
)


@dataclass(frozen=True)
class PostgresRecipe:
    bin: Path
    worker: str = os.environ.get("PYTEST_XDIST_WORKER", "")
    """Each worker has its own server, because a role that one test makes is an effect in another's trial."""
    settings: tuple[str, ...] = SETTINGS

    def initialize(self, folder, password):
        (folder / "password").write_text(password)
        (folder / "password").chmod(0o644)
        login = [f"--username={USER}", "--pwfile=password", "--auth=scram-sha-256"]
        run_as_server([self.bin / "initdb", "--no-sync", "--encoding=UTF8", "--locale=C.UTF-8", *login, "data"], folder)

    def command(self, folder, port):
        options = [f"--{each}" for each in (f"port={port}", *ADDRESS, *self.settings)]
        return [self.bin / "postgres", "-D", folder / "data", *options]

    def url(self, port, password):
        return f"postgresql://{USER}:{password}@127.0.0.1:{port}/postgres"

    def answers(self, url):
        try:
            psycopg.connect(url, connect_timeout=30).close()
        except psycopg.OperationalError:
            return False
        return True


@functools.cache
def installed_bin():
    """The `bin` folder of the PostgreSQL on the PATH, else of the newest that a distribution keeps off it."""
    on_path = shutil.which("initdb")
    packaged = [*Path("/usr/lib/postgresql").glob("*/bin/initdb"), *Path("/usr").glob("pgsql-*/bin/initdb")]
    candidates = [Path(on_path).resolve()] if on_path else []
    candidates += sorted(packaged, key=_major_version, reverse=True)
    return next((each.parent for each in candidates if _major_version(each) >= OLDEST_DEFAULT), None)


def _major_version(program):
    said = subprocess.run([program, "--version"], capture_output=True, text=True, check=True).stdout
    return int(re.search(r"\d+", said)[0])


def server_url(bin_folder=None):
    """A superuser's URL: of the named or installed server, or of a throwaway one from the build in `bin_folder`."""
    refuse_in_quick_test("a PostgreSQL server")
    if bin_folder:
        return throwaway_url(PostgresRecipe(Path(bin_folder).resolve()))
    named = os.environ.get("STATEWARD_TEST_POSTGRES_URL")
    if not named and not installed_bin():
        unavailable(f"{NOT_INSTALLED}, or set STATEWARD_TEST_POSTGRES_URL")
    require("pg_dump", package="postgresql-client")
    return named or throwaway_url(PostgresRecipe(installed_bin()))


@dataclass
class Database(ServerDatabase):
    bin_folder: Path | None = None

    def connect(self, *, autocommit=True):
        return psycopg.connect(self.url, autocommit=autocommit)

    def execute(self, sql):
        return execute(self.url, sql)

    def role(self, options=""):
        """A new role that can log in, dropped with the database. Gives its name and its URL for this database."""
        name, password = self._new_login()
        execute(self.server_url, f"CREATE ROLE {name} LOGIN PASSWORD '{password}' {options}")
        self.accounts.append(name)
        return name, self.url_with(username=name, password=password)

    def dump(self):
        """The lines of `pg_dump`, with each table's rows sorted: a table's physical order is not part of its state."""
        program = shutil.which("pg_dump", path=self.bin_folder)
        text = subprocess.run([program, "--encoding=UTF8", self.url], capture_output=True, text=True, check=True).stdout
        lines, rows = [], None
        for line in text.split("\n"):
            if rows is None:
                if not line.startswith(("\\restrict", "\\unrestrict")):
                    lines.append(line)
                rows = [] if line.startswith("COPY ") else None
            elif line == "\\.":
                lines, rows = lines + sorted(rows), None
            else:
                rows.append(line)
        return lines


def execute(url, sql):
    """Run SQL on a connection of its own, and give the rows of its first statement, if that has any."""
    with psycopg.connect(url, autocommit=True, connect_timeout=30) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else None


@contextlib.contextmanager
def fresh_database(options="", *, bin_folder=None, server=None):
    server = server or server_url(bin_folder)
    database = Database(server_url=server, bin_folder=bin_folder)
    execute(server, f"CREATE DATABASE {database.name} {options}")
    try:
        yield database
    finally:
        execute(server, f"DROP DATABASE IF EXISTS {database.name} WITH (FORCE)")
        for role in database.accounts:
            execute(server, f"DROP OWNED BY {role}; DROP ROLE {role}")


@pytest.fixture
def postgres():
    """An empty database."""
    with fresh_database() as database:
        yield database
