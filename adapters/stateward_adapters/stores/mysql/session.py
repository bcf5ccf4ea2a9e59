"""The base of both sessions: setup, capture and queries, on a copy or on the source."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pymysql

from stateward_adapters.stores.capabilities import select_sql
from stateward_adapters.stores.declared import with_declarations
from stateward_adapters.stores.mysql.accounts import Accounts, AccountWatch
from stateward_adapters.stores.mysql.capture import changes_of, is_writing, refresh
from stateward_adapters.stores.mysql.image import Image
from stateward_adapters.stores.mysql.server import LOCK_ERRORS, Connection, Server, code_of
from stateward_adapters.stores.mysql.suite_sql import run_query, run_script
from stateward_adapters.stores.pacing import Pacer
from stateward_adapters.stores.protocol import Pace, StoreSpec
from stateward_adapters.stores.server.store import ServerSession
from stateward_checks.model.evidence import Change
from stateward_checks.model.task import Sql
from stateward_checks.model.values import Row


class DatabaseSession(ServerSession):
    def __init__(self, server: Server, spec: StoreSpec, scratch: Path, database: str, accounts: Accounts) -> None:
        super().__init__(spec, server.address(database))
        self._server, self._scratch, self._database = server, scratch, database
        self._connection: Connection | None = None
        self._image: Image | None = None
        self._pacer = Pacer(spec.isolation)
        self._accounts, self._graded = accounts, False
        self._account_watch: AccountWatch | None = None
        self._account_note = accounts.notes.new()

    @property
    def pace(self) -> Pace:
        return self._pacer.pace

    def begin(self) -> None:
        with self._server.wrap_errors("read the starting state"):
            connection, image = self._connection_and_image()
            # The first refresh fetches every row, so only a second shows whether one per call is affordable.
            for _ in range(2):
                with self._pacer.timing():
                    refresh(connection, self._database, image)
                if self.pace != "at_end":
                    break
            note = self._account_note if self._graded and self._spec.isolation != "observe" else None
            self._account_watch = AccountWatch(self._accounts, connection, self._database, note)
        if not image.catalog.options:
            raise self._server.error(f"there is no database `{self._database}`; check the name in the store's `url`")
        self.schema = with_declarations(image.catalog.tables(), self._spec)

    def capture(self, *, final: bool = False) -> Iterator[Change]:
        with self._server.wrap_errors("read the changes"):
            connection, image = self._connection_and_image()
            tables = image.catalog.tables()
            try:
                with self._pacer.timing():
                    diff = refresh(connection, self._database, image, thorough=final)
            except pymysql.Error as error:
                if final or code_of(error) not in LOCK_ERRORS:
                    raise
                # Another connection has locked a table. The next capture includes these changes.
                self._capture_deferred = self.is_behind = True
                return
            self.is_behind = False
            if image.catalog.tables() != tables:
                self.schema = with_declarations(image.catalog.tables(), self._spec, check=False)
            yield from changes_of(diff, self._spec, self._scratch)
            if self._account_watch:
                yield from self._account_watch.capture(connection, must_decide=final and self._graded)

    def writing(self) -> bool:
        with self._server.wrap_errors("check for open transactions"):
            connection, image = self._connection_and_image()
            return is_writing(connection, self._database, image)

    def query(self, sql: str, *, timeout: float, max_rows: int) -> Sequence[Row]:
        with self._server.wrap_errors("run a query"):
            return run_query(self._server, self._database, sql, timeout=timeout, max_rows=max_rows)

    def read_columns(self, table: str, columns: Sequence[str], *, timeout: float, max_rows: int) -> Sequence[Row]:
        sql = select_sql(table, columns, max_rows, "`", has_schemas=False)
        return self.query(sql, timeout=timeout, max_rows=max_rows)

    def _method(self) -> str:
        return "checksums, and at the end every row or a SHA-256 of its range"

    def _run_script(self, script: Sql) -> None:
        run_script(self._server, self._database, script)

    def _restart_from(self, file: Path) -> None:
        """After a restore to this image, so that the next refresh need not fetch the restored rows."""
        _, earlier = self._connection_and_image()
        self._image = Image.create(self._scratch, like=file)
        earlier.discard()

    def _connection_and_image(self) -> tuple[Connection, Image]:
        if self._connection is None or self._image is None:
            raise self._server.error("it was used while no trial held it")
        return self._connection, self._image

    def _release(self) -> None:
        connection, self._connection = self._connection, None
        image, self._image = self._image, None
        self._account_note.close()
        if connection:
            connection.close()
        if image:
            image.discard()
