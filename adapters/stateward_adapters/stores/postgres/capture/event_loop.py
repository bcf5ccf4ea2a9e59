"""Asks a yes-or-no question from the event loop, on a connection that worker threads otherwise use."""

import asyncio

import psycopg
from psycopg import pq

from stateward_adapters.stores.postgres.server import Connection


async def is_true(connection: Connection, select: str) -> bool:
    """Return False for any failure too. Nothing else may use the connection meanwhile, nor cancel this."""
    libpq, results = connection.pgconn, []
    try:
        libpq.send_query(select.encode())
        while True:
            while libpq.is_busy():
                await _readable(libpq.socket)
                libpq.consume_input()
            result = libpq.get_result()
            if result is None:
                break
            results.append(result)
    except psycopg.OperationalError:
        return False
    return [each.status for each in results] == [pq.ExecStatus.TUPLES_OK] and results[0].get_value(0, 0) == b"t"


async def _readable(socket: int) -> None:
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(socket, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(socket)
