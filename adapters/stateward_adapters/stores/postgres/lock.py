"""The lock on a source database. It is the server's own, so it spans machines and ends with the holder's connection."""

import contextlib
from collections.abc import Iterator

import psycopg

from stateward_adapters.stores.postgres.server import Connection, value

_CLASS = 2002874980
"""The bytes of `ward`."""
_STORE = f"{_CLASS}, 1"
_DOOR = f"{_CLASS}, 2"


def scope(connection: Connection) -> str:
    """Equal for connections that compete for one lock, whatever their URLs. A standby has locks of its own."""
    return str(value(connection, "SELECT concat(pg_postmaster_start_time(), ' ', current_database())"))


def take_alone(connection: Connection, *, patience: str = "200ms") -> bool:
    """The short wait is for the connection of a process that has only just died."""
    try:
        connection.execute(f"SET LOCAL lock_timeout = '{patience}'; SELECT pg_advisory_lock({_STORE})")
    except psycopg.errors.LockNotAvailable:
        return False
    return True


def try_alone(connection: Connection) -> bool:
    """Take it alone if nobody else shares it, without waiting."""
    return bool(value(connection, f"SELECT pg_try_advisory_lock({_STORE})"))


def share(connection: Connection) -> bool:
    """Take it along with other ungraded trials, or turn a sole hold into a shared one."""
    if shared := bool(value(connection, f"SELECT pg_try_advisory_lock_shared({_STORE})")):
        connection.execute(f"SELECT pg_advisory_unlock({_STORE})")
    return shared


def release(connection: Connection) -> None:
    """Closing the connection would do it too, but only a moment after `close` has returned."""
    connection.execute("SELECT pg_advisory_unlock_all()")


@contextlib.contextmanager
def door(connection: Connection) -> Iterator[None]:
    """Ungraded trials come and go one at a time: the first installs the log, and the last removes it."""
    connection.execute(f"SET LOCAL lock_timeout = '120s'; SELECT pg_advisory_lock({_DOOR})")
    try:
        yield
    finally:
        if not connection.closed:
            connection.execute(f"SELECT pg_advisory_unlock({_DOOR})")
