"""The index's tables, and the connection to the database that holds them."""

import contextlib
import fcntl
import hashlib
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

from sqlalchemy import (
    URL,
    BigInteger,
    Boolean,
    Column,
    Engine,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    create_engine,
    event,
    make_url,
)
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from stateward.record.format.layout import open_private
from stateward.record.home import Home
from stateward.record.index.terms import Term
from stateward_checks.model.errors import StatewardError

_EPOCH = datetime.fromtimestamp(0, UTC)
URL_VARIABLE = "STATEWARD_INDEX_URL"
FILE_NAME = "index.sqlite"


class Tables:
    """The schema. Text from agents and users is stored as digests or JSON bytes, which any engine takes."""

    def __init__(self, scope: str) -> None:
        self.metadata = MetaData()
        # Every release uses these names, so that an erasure leaves no other release's tables behind.
        prefix = f"stateward1_{scope}"
        self.progress = Table(f"{prefix}_progress", self.metadata, Column("state", LargeBinary, nullable=False))
        self.runs = Table(
            f"{prefix}_runs",
            self.metadata,
            Column("id", String(64), primary_key=True),
            Column("position", BigInteger, nullable=False, unique=True),
            Column("listing", LargeBinary, nullable=False),
        )
        self.trials = Table(
            f"{prefix}_trials",
            self.metadata,
            # The number of the chain entry that opened it. In SQLite only INTEGER makes this the rowid.
            Column("position", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False),
            Column("id", String(64), nullable=False, unique=True),
            Column("run", String(64)),
            Column("counts_as", String(8)),
            Column("is_open", Boolean, nullable=False),
            Column("is_damaged", Boolean, nullable=False),
            Column("first_change", BigInteger),
            Column("last_change", BigInteger),
            Column("pins", LargeBinary, nullable=False),
            Column("summary", LargeBinary, nullable=False),
            Index(f"{prefix}_trials_by_run", "run", "position"),
            Index(f"{prefix}_trials_by_status", "run", "counts_as"),
            Index(f"{prefix}_trials_by_change", "last_change"),
            Index(f"{prefix}_trials_open", "is_open"),
            Index(f"{prefix}_trials_damaged", "is_damaged"),
        )
        self.terms = Table(
            f"{prefix}_terms",
            self.metadata,
            Column("term", BigInteger, primary_key=True, autoincrement=False),
            # The trial's, so that a term's trials are stored in time order. The first release writes none.
            Column("last_change", BigInteger, primary_key=True, autoincrement=False, server_default="0"),
            Column("position", BigInteger, primary_key=True, autoincrement=False),
            Index(f"{prefix}_terms_by_trial", "position"),
            sqlite_with_rowid=False,
        )


def term_number(term: Term) -> int:
    """Hash a term. A collision only costs a journal read, since the journal decides what matches."""
    digest = hashlib.blake2b("\0".join(term).encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def microseconds(time: datetime) -> int:
    return (time - _EPOCH) // timedelta(microseconds=1)


class IndexingError(StatewardError):
    """The index cannot be reached or written. The records themselves are unharmed."""


class Database:
    def __init__(self, home: Home, url: str | None) -> None:
        # A home that we may only read, such as a mounted copy, gets an index that lasts as long as this process.
        self._scratch = None if os.access(home.folder, os.W_OK) else tempfile.TemporaryDirectory(prefix="stateward-")
        self._folder = Path(self._scratch.name) if self._scratch else home.folder
        self._file = None if url else self._folder / FILE_NAME
        self._url = _parse(url) if url else URL.create("sqlite", database=str(self._file))
        # Several homes may share one server, so each has its own tables there, named for the start of its chain.
        first_line = next(home.chain.raw_lines(0, home.chain.size()), b"")
        self.tables = Tables(hashlib.sha256(first_line).hexdigest()[:12] if url else "home")
        self.engine = _engine(self._url)
        self._has_tables = False

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Lock out other indexers, and create the tables if needed. Trials never wait for this lock."""
        lock = open_private(self._folder / "index.lock", os.O_RDWR)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if self._file is not None and not self._file.exists():
                self.discard()
            if not self._has_tables:
                self.tables.metadata.create_all(self.engine)
                self._has_tables = True
            yield
        finally:
            os.close(lock)

    def discard(self) -> None:
        """Replace the home's own SQLite file with an empty one."""
        if self._file is not None:
            self.engine.dispose()
            for suffix in ("", "-wal", "-shm"):
                Path(f"{self._file}{suffix}").unlink(missing_ok=True)
            os.close(open_private(self._file, os.O_WRONLY))
            self._has_tables = False

    def vacuum(self) -> None:
        """Drop deleted rows from the database's files, and from SQLite's write-ahead log."""
        with self.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            if self.engine.name != "sqlite":
                connection.exec_driver_sql(f"VACUUM FULL {', '.join(self.tables.metadata.tables)}")
                return
            connection.exec_driver_sql("VACUUM")
            if connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar():
                raise IndexingError("another process is reading the index; let it end, and run this again")

    def is_corrupt(self, error: DBAPIError) -> bool:
        code = getattr(error.orig, "sqlite_errorcode", 0) & 0xFF
        return self._file is not None and code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)

    def explain(self, error: SQLAlchemyError) -> IndexingError:
        cause = str(getattr(error, "orig", None) or error).strip().partition("\n")[0]
        shown = self._url.set(query={}).render_as_string(hide_password=True)
        return IndexingError(f"the index at {shown} cannot be used: {cause}")

    def close(self) -> None:
        self.engine.dispose()
        if self._scratch is not None:
            self._scratch.cleanup()


def _parse(text: str) -> URL:
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        raise IndexingError("the index's URL cannot be read; write it as postgresql://user@host/database") from None
    if url.drivername in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() not in ("postgresql", "sqlite"):
        raise IndexingError(f"the index needs SQLite or PostgreSQL, not `{url.get_backend_name()}`")
    return url


def _engine(url: URL) -> Engine:
    try:
        if url.get_backend_name() != "sqlite":
            # A prepared statement would stay on a pooler's connection, for another client to find.
            unprepared = {"prepare_threshold": None} if url.get_driver_name() == "psycopg" else {}
            return create_engine(url, pool_pre_ping=True, connect_args={"connect_timeout": 10, **unprepared})
        engine = create_engine(url, connect_args={"timeout": 60})
    except (ImportError, ArgumentError) as error:
        raise IndexingError(
            f"the index's driver is missing ({error}); install it, for PostgreSQL with Stateward's `postgres` extra"
        ) from error
    event.listen(engine, "connect", _tune_sqlite)
    return engine


def _tune_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    # secure_delete: what is pruned must not linger in free pages.
    connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON;")
