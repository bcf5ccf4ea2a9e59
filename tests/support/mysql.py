"""Fresh databases and users on a real MySQL or MariaDB server.

Import the `mysql` fixture into a test module or a conftest. The server is the one that STATEWARD_TEST_MYSQL_URL names,
else the local one; its user must have every privilege.
"""

import contextlib
import os
import re
import shutil
import subprocess
from dataclasses import dataclass

import pymysql
import pytest
from pymysql.constants import CLIENT
from sqlalchemy import make_url

from stateward_adapters.stores.locks import short_name
from tests.support.environments import unavailable
from tests.support.server_database import ServerDatabase

SERVER_URL = os.environ.get("STATEWARD_TEST_MYSQL_URL", "mysql://root@127.0.0.1:3306")


def connect(url, **options):
    parts = make_url(url).translate_connect_args(username="user")
    return pymysql.connect(**parts, client_flag=CLIENT.MULTI_STATEMENTS, ssl_disabled=True, **options)


def execute(url, sql):
    """Run statements on a connection of their own, and give the rows of the last one that has any."""
    with connect(url, autocommit=True) as connection, connection.cursor() as cursor:
        cursor.execute(sql)
        rows = list(cursor)
        while cursor.nextset():
            rows = list(cursor) if cursor.description else rows
        return rows


@dataclass
class Database(ServerDatabase):
    server_url = SERVER_URL
    is_mariadb: bool = False

    def execute(self, sql):
        return execute(self.url, sql)

    def user(self, *grants):
        """The URL of a new user, dropped with the database. A grant reads `SELECT ON {}.*`."""
        name, password = self._new_login()
        execute(SERVER_URL, f"CREATE USER {name}@'%' IDENTIFIED BY '{password}'")
        self.accounts.append(name)
        for grant in grants:
            execute(SERVER_URL, f"GRANT {grant.format(self.name)} TO {name}@'%'")
        return self.url_with(username=name, password=password)

    def copies(self):
        prefix = f"stateward_{short_name(self.name)[:8]}_"
        return [name for (name,) in execute(SERVER_URL, "SHOW DATABASES") if name.startswith(prefix)]

    def dump(self, *options):
        if not (program := shutil.which("mysqldump") or shutil.which("mariadb-dump")):
            unavailable("mysqldump is not installed")
        url = make_url(SERVER_URL)
        server = ["--protocol=tcp", f"--host={url.host}", f"--port={url.port or 3306}", f"--user={url.username}"]
        content = ["--routines", "--events", "--hex-blob", "--skip-dump-date", "--skip-lock-tables", *options]
        text = subprocess.run(
            [program, "--no-defaults", *server, *content, self.name],
            env={**os.environ, "MYSQL_PWD": url.password or ""},
            capture_output=True,
            check=True,
        ).stdout.decode(errors="surrogateescape")
        return re.sub(r"(GTID_PURGED=.*?:)[\d:-]+", r"\g<1>1", text)  # It counts the whole server's transactions.


@contextlib.contextmanager
def fresh_database(options="CHARACTER SET utf8mb4"):
    try:
        [(version,)] = execute(SERVER_URL, "SELECT VERSION()")
    except pymysql.OperationalError as error:
        unavailable(f"no MySQL or MariaDB server; set STATEWARD_TEST_MYSQL_URL ({error})")
    database = Database(is_mariadb="MariaDB" in version)
    execute(SERVER_URL, f"CREATE DATABASE {database.name} {options}")
    try:
        yield database
    finally:
        for name in (database.name, *database.copies()):
            execute(SERVER_URL, f"SET lock_wait_timeout = 60, foreign_key_checks = 0; DROP DATABASE IF EXISTS {name}")
        for user in database.accounts:
            execute(SERVER_URL, f"DROP USER {user}@'%'")


@pytest.fixture
def mysql():
    """An empty database."""
    with fresh_database() as database:
        yield database
