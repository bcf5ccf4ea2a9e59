"""Connects to the server that a store's URL names, and explains its failures."""

import contextlib
import getpass
import hashlib
import os
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus

from stateward_adapters.stores.postgres import exclusion, pooler
from stateward_adapters.stores.postgres.system_catalogs import prepare_fingerprints
from stateward_adapters.stores.protocol import StoreError, StoreSpec
from stateward_adapters.stores.server.url import read_url, url_hint, with_database, without_password

Connection: TypeAlias = psycopg.Connection[tuple[Any, ...]]

OLDEST_VERSION = 130000
SLOT_WAIT_SECONDS = 15.0
LOCK_TIMEOUT = "2s"

TEXT_SETTINGS = {
    "search_path": "pg_catalog, pg_temp",
    "TimeZone": "'UTC'",
    "DateStyle": "'ISO, YMD'",
    "IntervalStyle": "'postgres'",
    "extra_float_digits": "3",
    "bytea_output": "'hex'",
    "quote_all_identifiers": "off",
    # With this off, a policy that would hide rows raises an error.
    "row_security": "off",
}
"""The settings that affect a row's text. The log's function and our connections pin the same values."""

_SESSION_SETTINGS = {
    **TEXT_SETTINGS,
    "lock_timeout": f"'{LOCK_TIMEOUT}'",
    "statement_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "default_transaction_isolation": "'read committed'",
    "default_transaction_read_only": "off",
    "standard_conforming_strings": "on",
    "array_nulls": "on",
    "xmloption": "content",
    "synchronize_seqscans": "off",
    "jit": "off",
    # A machine that vanishes must not keep its lock on the store for hours.
    "tcp_keepalives_idle": "30",
    "tcp_keepalives_interval": "10",
}

_OPTIONAL_SETTINGS = """
    DO $$ DECLARE setting text[]; BEGIN
        FOREACH setting SLICE 1 IN ARRAY ARRAY[
            ['session_replication_role', 'replica'], ['idle_session_timeout', '0'], ['transaction_timeout', '0'],
            ['client_connection_check_interval', '500']
        ] LOOP
            BEGIN PERFORM set_config(setting[1], setting[2], false); EXCEPTION WHEN OTHERS THEN NULL; END;
        END LOOP;
    END $$
"""

_NO_SLOT = ("too many clients", "too many connections", "remaining connection slots")
_LOST = ("terminating connection", "connection is", "closed the connection")
_ABOUT_THE_SERVER = ("08", "25006", "28", "3D", "42501", "53", "55", "57", "58")
"""The classes of SQLSTATE that a remedy below can apply to."""
_REMEDIES = (
    (("no answer to a first query", "query_wait_timeout"), "a pooler may have no free connection: raise its pool size"),
    (("no more connections allowed",), "run fewer trials at once (-j), or raise the pooler's max_client_conn"),
    (("no such database",), "the pooler does not route it: add `* = host=...` to its databases, or bypass it"),
    (("unsupported startup parameter",), "the pooler refuses it: take it out of the `url` and PGOPTIONS"),
    (
        ("being accessed by other users",),
        "another role is connected to it: GRANT pg_signal_backend to the `url`'s user or, if that is a pooler's "
        "auth_user, set the pooler's auth_dbname or bypass it",
    ),
    (("prepared transaction",), "end it with ROLLBACK PREPARED, as the role that prepared it or a superuser"),
    (("logical replication",), "drop that database's subscription or replication slot"),
    (("read-only transaction", "during recovery"), "use the primary server, or `isolation: observe`"),
    (("is starting up", "is shutting down", "in recovery mode"), "try again when the server is ready"),
    (_NO_SLOT, "run fewer trials at once (-j), or raise the server's max_connections"),
    (("no password", "authentication failed", 'role "'), "check the user and password in the store's `url`"),
    (("pg_hba.conf",), "allow this machine and user in the server's pg_hba.conf, or check `sslmode` in the `url`"),
    (("support ssl", "certificate"), "check `sslmode` and `sslrootcert` in the store's `url`"),
    (("no space left", "disk full", "disk quota"), "free space on the database server's disk"),
    (("permission denied for database",), "GRANT CONNECT on it to the `url`'s user"),
    (("lock timeout",), "another connection holds a lock; end its transaction, or give it time with `settle`"),
    (('" does not exist',), "check the database name in the store's `url`"),
    (("connection failed", "timeout expired", "resolve host"), "check the `url`'s host and port, and that it is up"),
    (_LOST, "the connection was lost: see the server's log"),
)


def identifier(*names: str) -> str:
    return ".".join('"' + name.replace('"', '""') + '"' for name in names)


def literal(text: str) -> str:
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


def value(connection: Connection, sql: str) -> Any:
    """Return the first cell of the first row, or None."""
    row = connection.execute(sql).fetchone()
    return row[0] if row else None


def is_superuser(connection: Connection) -> bool:
    return bool(value(connection, "SELECT current_setting('is_superuser')::bool"))


def execute_prepared(connection: Connection, query: str, argument: str | None = None) -> psycopg.Cursor[Any]:
    """Run a query that takes longer to plan than to run, with `argument` as `$1`. Each connection plans it once."""
    name = f"stateward_{hashlib.sha256(query.encode()).hexdigest()[:16]}"
    if not isinstance(connection, _PoolableConnection):
        return connection.execute(query if argument is None else query.replace("$1", literal(argument)))
    if name not in connection.prepared:
        connection.execute(f"PREPARE {name} AS {query}")
        connection.prepared |= {name}
    return connection.execute(f"EXECUTE {name}" if argument is None else f"EXECUTE {name}({literal(argument)})")


def prepared_value(connection: Connection, query: str) -> Any:
    """Like `value`, through `execute_prepared`."""
    row = execute_prepared(connection, query).fetchone()
    return row[0] if row else None


def first_rows(connection: Connection, *statements: str) -> list[tuple[Any, ...]]:
    """Return the first row of each statement, in one round trip."""
    return [next(result) for result in connection.execute("; ".join(statements)).results()]


@contextlib.contextmanager
def one_snapshot(connection: Connection, tables: Callable[[], str | None]) -> Iterator[None]:
    """Open a transaction that sees a single committed state.

    The tables are locked before the snapshot is taken, as pg_dump does: TRUNCATE and ALTER TABLE ignore snapshots, so
    a table that they reached first would look empty.
    """
    begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
    try:
        for attempts_left in (2, 1, 0):
            listed = tables()
            try:
                connection.execute(f"{begin}; LOCK TABLE {listed} IN ACCESS SHARE MODE" if listed else begin)
                break
            except (psycopg.errors.UndefinedTable, psycopg.errors.InvalidSchemaName):
                if not attempts_left:
                    raise
                connection.rollback()
        yield
    finally:
        if not connection.closed:
            connection.rollback()


def cause(error: psycopg.Error) -> str:
    return " ".join((error.diag.message_primary or str(error)).split())


def _remedy(error: psycopg.Error) -> str:
    """Choose by SQLSTATE where there is one: a message also holds the user's names, such as a column `password`."""
    if error.sqlstate and not error.sqlstate.startswith(_ABOUT_THE_SERVER):
        return ""
    if isinstance(error, psycopg.errors.InsufficientPrivilege):
        return "; `stateward doctor` prints the missing GRANT"
    text = cause(error).lower()
    return next((f"; {remedy}" for phrases, remedy in _REMEDIES if any(phrase in text for phrase in phrases)), "")


class _PoolableConnection(psycopg.Connection[tuple[Any, ...]]):
    is_pooled = False
    prepared = frozenset[str]()
    """The names of its prepared statements, which outlive a rollback."""
    fingerprints: tuple[str, dict[str, str]] | None = None
    """A state of the server, and the fingerprints that were read in it."""

    def close(self) -> None:
        """Reset a pooled session first: a pooler may be set up to pass it on as it is."""
        if self.is_pooled and not self.closed and self.info.transaction_status == TransactionStatus.IDLE:
            with contextlib.suppress(psycopg.Error):
                self.execute("DISCARD ALL")
        super().close()


def is_pooled(connection: Connection) -> bool:
    return isinstance(connection, _PoolableConnection) and connection.is_pooled


def known_fingerprints(connection: Connection, state: str | None) -> dict[str, str]:
    """Return the connection's fingerprints for this state, to read and to add to. With no state, none is kept."""
    if state is None or not isinstance(connection, _PoolableConnection):
        return {}
    if connection.fingerprints is None or connection.fingerprints[0] != state:
        connection.fingerprints = (state, {})
    return connection.fingerprints[1]


class SessionCounts:
    """Counts our sessions by database, to tell them from other people's in the server's statistics."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._begun, self._established = Counter[str](), Counter[str]()

    def begin(self, database: str) -> None:
        with self._lock:
            self._begun[database] += 1

    def establish(self, database: str) -> None:
        with self._lock:
            self._established[database] += 1

    def at_most(self) -> Counter[str]:
        with self._lock:
            return self._begun.copy()

    def at_least(self) -> Counter[str]:
        with self._lock:
            return self._established.copy()


class Server:
    """The server of one store. `database` is the source."""

    def __init__(self, spec: StoreSpec) -> None:
        self.store = spec.name
        self._url = spec.url or ""
        self.sessions = SessionCounts()
        self._exclude = spec.exclude
        self._pooled_by_session: set[str] = set()
        """The routes that have been checked. A pooler can have another mode for each."""
        url = read_url(spec, "postgresql")
        written = {"host": url.host and unquote(url.host), "port": url.port, "user": url.username}
        written |= {"password": url.password, "dbname": url.database}
        self._parameters = {key: str(part) for key, part in written.items() if part}
        # A query may hold settings for the servers' own drivers (`schema`, `pgbouncer`), which libpq would refuse.
        known = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}
        self._parameters |= {key: ",".join(parts) for key, parts in url.normalized_query.items() if key in known}
        self.database = self._parameters.pop("dbname", "") or os.environ.get("PGDATABASE", "")
        if not self.database:
            raise self.error(f"its `url` names no database; {url_hint('postgresql')}")

    def address(self, database: str) -> dict[str, str]:
        given, environ = self._parameters, os.environ
        return {
            "url": self._url if database == self.database else with_database(self._url, database),
            "host": given.get("host") or environ.get("PGHOST", "localhost"),
            "port": given.get("port") or environ.get("PGPORT", "5432"),
            "database": database,
            "user": given.get("user") or environ.get("PGUSER") or getpass.getuser(),
            "password": given.get("password", ""),
        }

    def parameters(self, database: str) -> dict[str, Any]:
        defaults = conninfo_to_dict("connect_timeout=10 keepalives_idle=30 keepalives_interval=10 keepalives_count=3")
        ours = {"dbname": database, "client_encoding": "UTF8", "application_name": "stateward"}
        return {**defaults, **self._parameters, **ours}

    def connect_as_user(self, database: str) -> Connection:
        """Connect with the settings that the user's own connection would have. Its session is ours alone."""
        self.sessions.begin(database)
        connection = self._open(database)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(connection.close)
            backend = pooler.backend_of(connection)
            if pooler.is_pooled(connection, backend):
                self._check_pooler(connection, database, backend)
                connection.is_pooled = True
            else:
                self.sessions.establish(database)
            connection.execute("SET application_name = stateward")
            on_failure.pop_all()
        return connection

    def connect(self, database: str, *, reads_catalog: bool = True, **settings: str) -> Connection:
        """Connect so that rows print as in the log, lock waits are short and, if allowed, no trigger fires."""
        connection = self.connect_as_user(database)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(connection.close)
            if connection.info.server_version < OLDEST_VERSION:
                raise self.error("the server is too old; Stateward needs PostgreSQL 13 or later")
            pinned = [f"SET {name} = {setting}" for name, setting in (_SESSION_SETTINGS | settings).items()]
            if self._exclude:
                default = value(connection, "SELECT coalesce(pg_catalog.current_schema(), 'public')")
                pinned.append(f"SET {exclusion.SETTING} = {literal(exclusion.pattern_of(self._exclude, default))}")
            connection.execute("; ".join([*pinned, _OPTIONAL_SETTINGS]))
            if reads_catalog:
                prepare_fingerprints(connection)
            on_failure.pop_all()
        return connection

    def error(self, message: str) -> StoreError:
        return StoreError(f"store `{self.store}`: {message}")

    def without_password(self, text: str) -> str:
        return without_password(text, self._parameters.get("password"), (self._parameters.get("user"), self.database))

    @contextlib.contextmanager
    def wrap_errors(self, action: str) -> Iterator[None]:
        """Turn a failure of the driver or of the disk into a `StoreError` that says what we could not do."""
        try:
            yield
        except psycopg.Error as error:
            text = self.without_password(cause(error))
            raise self.error(f"cannot {action}: {text}{_remedy(error)}") from error
        except (OSError, sqlite3.Error) as error:
            raise self.error(f"cannot {action}: {error}; check that the disk of Stateward's home has room") from error

    def _open(self, database: str) -> _PoolableConnection:
        # PgBouncer would leave a name that is given at login on the connection, for the next client.
        parameters: dict[str, Any] = self.parameters(database) | {"application_name": ""}
        deadline = time.monotonic() + SLOT_WAIT_SECONDS
        while True:
            try:
                return _PoolableConnection.connect(autocommit=True, prepare_threshold=None, **parameters)
            except psycopg.OperationalError as error:
                if not any(phrase in str(error) for phrase in _NO_SLOT) or time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    def _check_pooler(self, connection: Connection, database: str, backend: pooler.Backend) -> None:
        """Refuse a pooler that shares sessions, or that would lead a trial from its copy to another database."""
        subject = f"{connection.info.host} port {connection.info.port} is a connection pooler"
        direct = f"the server's own address (it reports {backend.address})"
        if database != self.database and backend.database != database:
            raise self.error(f"{subject} that leads `{database}` to `{backend.database}`; use {direct} in the `url`")
        # No pooler's settings can name a copy, so all copies take one route.
        route = database if database in (self.database, "postgres") else "*"
        if route not in self._pooled_by_session:
            with contextlib.closing(self._open(database)) as other:
                if not pooler.keeps_sessions_apart(connection, other):
                    raise self.error(
                        f"{subject} in transaction or statement mode, where Stateward's settings and locks would "
                        f"reach other clients, so none was set; use {direct} in the `url`, or a pooler in session mode"
                    )
            self._pooled_by_session.add(route)
