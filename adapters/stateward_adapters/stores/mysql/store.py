"""The store: it prepares, diagnoses and cleans the source, and opens the session for its isolation mode."""

import contextlib
from collections.abc import Iterable, Iterator

import pymysql

from stateward_adapters.stores.declared import with_declarations
from stateward_adapters.stores.locks import claim_source
from stateward_adapters.stores.mysql import diagnosis
from stateward_adapters.stores.mysql.accounts import Accounts, diagnose_accounts
from stateward_adapters.stores.mysql.catalog.objects import Catalog, empty_catalog, read_catalog
from stateward_adapters.stores.mysql.clone import Copies, Databases, digest_of, drop_copy
from stateward_adapters.stores.mysql.image import Image
from stateward_adapters.stores.mysql.restore.baseline import KeptBaseline
from stateward_adapters.stores.mysql.restore.proof import Proof, Proved
from stateward_adapters.stores.mysql.restore.undo_log import UndoLog
from stateward_adapters.stores.mysql.server import LOCK_ERRORS, Connection, Server, identifier, literal, suppress_codes
from stateward_adapters.stores.mysql.source import DatabaseLock, SourceSession, lock_scope, prove_restore
from stateward_adapters.stores.protocol import Diagnosis, Session, StoreSpec, Workspace
from stateward_adapters.stores.server.store import ServerStore, warn_of_leftovers
from stateward_checks.matching.describe import counted

_TABLE_WRITES = """
    SELECT table_name, sum(data_length) OVER (ORDER BY data_length, table_name) < 4e6, update_time
    FROM information_schema.tables WHERE table_schema = {database} AND table_type = 'BASE TABLE' ORDER BY table_name
"""


class MysqlStore(ServerStore):
    def __init__(self, spec: StoreSpec, workspace: Workspace) -> None:
        self._server = Server(spec)
        self._accounts = Accounts(self._server, spec, workspace.durable)
        self._proved: Proved = {}
        self._baseline = KeptBaseline(workspace.scratch, spec.exclude)
        super().__init__(spec, workspace, Copies(self._server, spec, workspace.scratch, self._accounts))

    def close(self) -> None:
        self._baseline.close()
        super().close()

    def clean(self) -> Iterable[str]:
        with self._source("clean the database") as connection:
            messages = [*self._clean_source(connection), *self._drop_abandoned(connection)]
            return [*messages, *self._accounts.notes.clean(lambda note: self._accounts.compare(connection, note))]

    def source_fingerprint(self) -> str:
        """Checksums show a write at once. A large table has only the second of its last update."""
        with self._source("read the source") as connection:
            if not connection.is_mariadb:
                connection.execute("SET SESSION information_schema_stats_expiry = 0")
            tables = connection.texts(_TABLE_WRITES.format(database=literal(self._server.database)))
            tables = [table for table in tables if not empty_catalog(self._spec.exclude).excludes(table[0])]
            small = [identifier(self._server.database, name) for name, is_small, _ in tables if is_small == "1"]
            sums = connection.texts(f"CHECKSUM TABLE {', '.join(small)}") if small else []
            return ascii((sums, [table for table in tables if table[1] != "1"]))

    def _prepare_source(self) -> str | None:
        with self._source("reach the database") as connection:
            claim_source(self._spec, self._workspace, lock_scope(connection, self._server.database))
            # Until a crashed trial is undone, the tables may not be those that the suite names.
            undo_log = UndoLog(self._server, self._spec, connection, self._workspace)
            if undo_log.is_pending():
                return None
            connection.execute(f"USE {identifier(self._server.database)}")
            catalog = read_catalog(connection, self._server.database, empty_catalog(self._spec.exclude))
            with_declarations(catalog.tables(), self._spec)
            if self._spec.isolation != "restore":
                return None
            with suppress_codes(LOCK_ERRORS), self._image(connection) as image:
                # Another process may have begun a trial meanwhile.
                if not undo_log.is_pending():
                    diagnosis.raise_problems(self._server, prove_restore(self._server, connection, image, self._proved))
                    return digest_of(image, self._server.database)
            return None

    def _diagnose(self) -> Iterator[Diagnosis]:
        server, database = self._server, self._server.database
        with server.wrap_errors("reach the database"), contextlib.closing(server.connect(None)) as connection:
            try:
                connection.execute(f"USE {identifier(database)}")
                catalog = read_catalog(connection, database, empty_catalog(self._spec.exclude))
            except pymysql.Error as error:
                problems = diagnosis.for_denial(connection, database, error)
                if not problems:
                    raise
                yield from problems
                return
            [(version, user)] = connection.texts("SELECT VERSION(), CURRENT_USER()")
            product = f"{'MariaDB' if connection.is_mariadb else 'MySQL'} {version.partition('-')[0]}"
            yield Diagnosis("ok", f"{product}: `{database}` as {user}, {counted(len(catalog.layouts), 'table')}")
            yield diagnose_accounts(connection)
            undo_log = UndoLog(self._server, self._spec, connection, self._workspace)
            yield from warn_of_leftovers(undo_log.is_pending(), Databases(self._server).abandoned(connection))
            if self._spec.reuse or self._spec.triggers:
                yield Diagnosis("warning", "`reuse` and `triggers` do nothing on MySQL and MariaDB", "remove them")
            if self._spec.isolation == "clone":
                yield from diagnosis.for_clone(connection, database, catalog, foreign_writes=self._spec.foreign_writes)
            elif self._spec.isolation == "observe":
                yield from diagnosis.for_observe(connection, database)
            else:
                yield from self._diagnose_restore(connection, catalog, is_pending=undo_log.is_pending())

    def _diagnose_restore(self, connection: Connection, catalog: Catalog, *, is_pending: bool) -> list[Diagnosis]:
        found = list(diagnosis.for_restore(connection, self._server.database, catalog))
        if is_pending or any(each.level == "problem" for each in found):
            return found
        with self._image(connection) as image:
            return found + Proof(self._server, connection, image).run(self._proved)

    def _open_source(self) -> Session:
        return SourceSession(self._server, self._spec, self._workspace, self._accounts, self._proved, self._baseline)

    @contextlib.contextmanager
    def _image(self, connection: Connection) -> Iterator[Image]:
        image = self._baseline.take(connection, self._server.database)
        try:
            yield image
            image.close()
            self._baseline.keep(image.file)
        finally:
            image.discard()

    def _clean_source(self, connection: Connection) -> Iterator[str]:
        database = self._server.database
        undo_log = UndoLog(self._server, self._spec, connection, self._workspace)
        # Only a suite that may write to the source restores it, unless the undo data is in this home.
        if self._spec.isolation != "restore" and not undo_log.own_files():
            return
        lock = DatabaseLock(connection, database)
        if not lock.lock_exclusive(timeout=2):
            yield f"left `{database}` alone: a running trial holds it"
        else:
            yield from undo_log.recover()
        lock.release()

    def _drop_abandoned(self, connection: Connection) -> Iterator[str]:
        for name in Databases(self._server).abandoned(connection):
            message = f"left the copy `{name}`: another connection has a transaction open there"
            with suppress_codes(LOCK_ERRORS):
                drop_copy(connection, name)
                message = f"dropped the copy `{name}`"
            yield message

    @contextlib.contextmanager
    def _source(self, action: str) -> Iterator[Connection]:
        with self._server.wrap_errors(action), contextlib.closing(self._server.connect_to_source()) as connection:
            yield connection
