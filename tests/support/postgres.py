"""Fresh databases and roles on a real PostgreSQL server.

Import the `postgres` fixture into a test module or a conftest. The server is the one that STATEWARD_TEST_POSTGRES_URL
names, else the local one. It must be PostgreSQL 15 or later, and the role a superuser.
"""

import contextlib
import os
import subprocess

import psycopg
import pytest

from tests.support.environments import unavailable
from tests.support.server_database import ServerDatabase

SERVER_URL = os.environ.get("STATEWARD_TEST_POSTGRES_URL", "postgresql://127.0.0.1:5432/postgres")


class Database(ServerDatabase):
    server_url = SERVER_URL

    def connect(self, *, autocommit=True):
        return psycopg.connect(self.url, autocommit=autocommit)

    def execute(self, sql):
        return execute(self.url, sql)

    def role(self, options=""):
        """A new role that can log in, dropped with the database. Gives its name and its URL for this database."""
        name, password = self._new_login()
        execute(SERVER_URL, f"CREATE ROLE {name} LOGIN PASSWORD '{password}' {options}")
        self.accounts.append(name)
        return name, self.url_with(username=name, password=password)

    def dump(self):
        """The lines of `pg_dump`, with each table's rows sorted: a table's physical order is not part of its state."""
        text = subprocess.run(
            ["pg_dump", "--encoding=UTF8", self.url], capture_output=True, text=True, check=True
        ).stdout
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
def fresh_database(options=""):
    try:
        psycopg.connect(SERVER_URL, connect_timeout=30).close()
    except psycopg.OperationalError as error:
        unavailable(f"no PostgreSQL server; set STATEWARD_TEST_POSTGRES_URL ({error})")
    database = Database()
    execute(SERVER_URL, f"CREATE DATABASE {database.name} {options}")
    try:
        yield database
    finally:
        execute(SERVER_URL, f"DROP DATABASE IF EXISTS {database.name} WITH (FORCE)")
        for role in database.accounts:
            execute(SERVER_URL, f"DROP OWNED BY {role}; DROP ROLE {role}")


@pytest.fixture
def postgres():
    """An empty database."""
    with fresh_database() as database:
        yield database
