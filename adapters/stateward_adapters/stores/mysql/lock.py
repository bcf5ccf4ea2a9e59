"""The lock on a source database. It is the server's own, so it spans machines and ends with the holder's connection.

A named lock cannot be shared, so each ungraded holder takes one of several seats. Either side takes its own lock first
and then looks for the other's: two that come at once may both give up, but never both go on.
"""

from stateward_adapters.stores.locks import short_name
from stateward_adapters.stores.mysql.connection import Connection

_SEATS = 64
_PATIENCE = 0.2
"""For the connection of a process that has only just died."""
_SERVER_NAMES = "('hostname', 'port', 'datadir', 'server_id', 'server_uid', 'server_uuid')"


def lock_scope(connection: Connection, database: str) -> str:
    """Equal for connections that compete for one lock, whatever their URLs."""
    return ascii((connection.texts(f"SHOW GLOBAL VARIABLES WHERE Variable_name IN {_SERVER_NAMES}"), database.lower()))


class DatabaseLock:
    def __init__(self, connection: Connection, database: str) -> None:
        self._connection = connection
        prefix = f"stateward:{short_name(database.lower())}"
        self._whole = f"'{prefix}'"
        self._seats = [f"'{prefix}:{number}'" for number in range(_SEATS)]
        self._held: str | None = None

    def take_alone(self, patience: float = _PATIENCE) -> bool:
        return self._take(self._whole, patience) and self._keep_if_free(self._seats)

    def share(self) -> bool:
        return any(self._take(seat, 0) for seat in self._seats) and self._keep_if_free([self._whole])

    def release(self) -> None:
        """Closing the connection would do it too, but only a moment after `close` has returned."""
        held, self._held = self._held, None
        if held and self._connection.is_open:
            self._connection.execute(f"DO RELEASE_LOCK({held})")

    def _take(self, name: str, patience: float) -> bool:
        if taken := self._connection.text(f"SELECT GET_LOCK({name}, {patience})") == "1":
            self._held = name
        return taken

    def _keep_if_free(self, names: list[str]) -> bool:
        if self._connection.text("SELECT " + " AND ".join(f"IS_FREE_LOCK({name})" for name in names)) != "1":
            self.release()
        return self._held is not None
