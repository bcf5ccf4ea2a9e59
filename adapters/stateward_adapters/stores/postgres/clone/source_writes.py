"""A fingerprint of the source's rows, which shows a write that has missed a trial's copy."""

import contextlib
import threading

import psycopg

from stateward_adapters.stores.postgres.catalog.search_path import set_path, user_search_path
from stateward_adapters.stores.postgres.server import Connection, Server, execute_prepared, first_rows, is_pooled

IDLE_SECONDS = 1.0
"""Connecting costs ten times as much as reading. But an open connection keeps others from copying the source."""

_TABLE_WRITES = """
    SELECT relid::regclass::text,
           sum(pg_relation_size(relid)) OVER (ORDER BY pg_relation_size(relid), relid) < 4e6
               AND has_schema_privilege(schemaname, 'USAGE') AND has_table_privilege(relid, 'SELECT'),
           n_tup_ins + n_tup_upd + n_tup_del
    FROM pg_stat_user_tables JOIN pg_class c ON c.oid = relid
    WHERE relkind = 'r' AND relpersistence <> 't' ORDER BY relid
"""
_ROW_VERSIONS = "pg_catalog.concat(pg_catalog.count(*), ' ', pg_catalog.sum(xmin::text::bigint))"


class SourceWrites:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._lock = threading.Lock()
        self._idle: tuple[Connection, threading.Timer] | None = None

    def fingerprint(self) -> str:
        """Row versions show a write at once. A large table has only its statistics, which lag by seconds."""
        with self._server.wrap_errors("read the source"):
            kept = self._take()
            if kept is not None:
                with contextlib.suppress(psycopg.OperationalError):  # The server may have closed it.
                    return self._read_and_keep(kept)
            return self._read_and_keep(self._server.connect(self._server.database, reads_catalog=False))

    def close(self) -> None:
        kept = self._take()
        if kept is not None:
            kept.close()

    def _take(self) -> Connection | None:
        with self._lock:
            idle, self._idle = self._idle, None
        if idle is None:
            return None
        connection, timer = idle
        timer.cancel()
        return connection

    def _read_and_keep(self, connection: Connection) -> str:
        with contextlib.ExitStack() as unless_kept:
            unless_kept.callback(connection.close)
            fingerprint = _read(connection)
            with self._lock:
                if self._idle is None and not is_pooled(connection):
                    timer = threading.Timer(IDLE_SECONDS, self.close)
                    timer.daemon = True
                    timer.start()
                    self._idle = connection, timer
                    unless_kept.pop_all()
        return fingerprint


def _read(connection: Connection) -> str:
    parts = [
        f"(SELECT {_ROW_VERSIONS} FROM ONLY {name})" if small else f"'{writes}'"
        for name, small, writes in execute_prepared(connection, _TABLE_WRITES).fetchall()
    ]
    path = set_path(user_search_path(connection))  # An index may need it, just to plan the query.
    return str(first_rows(connection, path, f"SELECT ARRAY[{', '.join(parts)}]::text[]")[1:])
