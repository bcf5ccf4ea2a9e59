"""Tells whether another client has used a copy.

The server lists only the connections that are still open. One that has closed shows in the counts of reads by table,
if the server keeps them and the account may see them. Those include our own reads, so they only tell between ours.
"""

import time

from pymysql.constants import ER

from stateward_adapters.stores.mysql.server import Connection, Server, literal, suppress_codes

_TABLE_WAITS = """
    SELECT sum(count_star) FROM performance_schema.table_io_waits_summary_by_table
    WHERE object_type = 'TABLE' AND object_schema = {database}
"""
_TABLE_STATISTICS = "SELECT sum(rows_read) FROM information_schema.table_statistics WHERE table_schema = {database}"
_UNREADABLE = (ER.TABLEACCESS_DENIED_ERROR, ER.DBACCESS_DENIED_ERROR, ER.SPECIFIC_ACCESS_DENIED_ERROR, ER.NO_SUCH_TABLE)


class Usage:
    def __init__(self, server: Server, database: str) -> None:
        self._server, self._database = server, database
        self._asked_at: float | None = None
        self._clients: set[tuple[str, str]] = set()
        self._last_connection = 0
        self._reads: int | None = None
        """The count of reads when last looked at. None if we may have read since."""
        self._was_read = False

    def before_own_read(self, connection: Connection) -> None:
        earlier, self._reads = self._reads, None
        if earlier is not None and self._count_reads(connection) > earlier:
            self._was_read = True

    def after_own_read(self, connection: Connection) -> None:
        if self._asked_at is not None and not self._was_read:
            self._reads = self._count_reads(connection)

    def has_grown(self, connection: Connection) -> bool | None:
        """Whether someone has used the copy since this was last asked. None if that may have gone unseen."""
        self.before_own_read(connection)
        was_read, self._was_read, self._reads = self._was_read, False, self._count_reads(connection)
        has_new_statement, has_new_connection = self._read_clients(connection), self._read_connections(connection)
        may_be_unseen = has_new_connection or (bool(self._clients) and not connection.is_mariadb)
        return was_read or has_new_statement or (None if may_be_unseen else False)

    def _count_reads(self, connection: Connection) -> int:
        count = 0
        for sql in [_TABLE_WAITS, _TABLE_STATISTICS] if connection.is_mariadb else [_TABLE_WAITS]:
            with suppress_codes(_UNREADABLE):
                count += int(connection.text(sql.format(database=literal(self._database))) or 0)
        return count

    def _read_clients(self, connection: Connection) -> bool:
        """Whether a connection that is still open is new, or has sent a statement."""
        since, earlier, started = self._asked_at, self._clients, time.monotonic()
        found = connection.texts(
            f"SELECT id, {'query_id' if connection.is_mariadb else 0}, time FROM information_schema.processlist "
            f"WHERE db = {literal(self._database)} AND id <> CONNECTION_ID()"
        )
        ours = self._server.own_connections.copy()
        others = [row for row in found if int(row[0]) not in ours]
        self._asked_at, self._clients = time.monotonic(), {(client, statement) for client, statement, _ in others}
        if since is None:
            return False
        # MySQL numbers no statements, and gives the time since the last in whole seconds.
        return bool(self._clients - earlier) or any(int(idle) + 1 <= started - since for _, _, idle in others)

    def _read_connections(self, connection: Connection) -> bool:
        """Whether someone else has connected to the server, to whatever database."""
        earlier = self._last_connection
        self._last_connection = int(connection.texts("SHOW GLOBAL STATUS LIKE 'Connections'")[0][1])
        ours = set(self._server.own_connections.copy())
        return any(number not in ours for number in range(earlier + 1, self._last_connection + 1))
