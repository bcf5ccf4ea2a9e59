"""The base of both sessions: setup, capture and queries, given a database and a baseline."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import psycopg

from stateward_adapters.stores.capabilities import select_sql
from stateward_adapters.stores.declared import with_declarations
from stateward_adapters.stores.postgres.capture.large_objects import hash_large_objects, large_object_changes
from stateward_adapters.stores.postgres.capture.reader import ChangeReader
from stateward_adapters.stores.postgres.capture.row_diff import RowDiff
from stateward_adapters.stores.postgres.catalog.objects import SchemaObjects
from stateward_adapters.stores.postgres.catalog.tables import Catalog, catalog_changes
from stateward_adapters.stores.postgres.exclusion import EXCLUDED
from stateward_adapters.stores.postgres.roles import RoleWatch, ServerRoles
from stateward_adapters.stores.postgres.server import Connection, Server, value
from stateward_adapters.stores.postgres.suite_sql import run_query, run_script
from stateward_adapters.stores.protocol import Pace, StoreSpec
from stateward_adapters.stores.server.store import ServerSession
from stateward_checks.model.evidence import Change
from stateward_checks.model.task import Sql
from stateward_checks.model.values import Row

# A transaction gets an id at its first write. Locks show what it wrote to, which pg_stat_activity may hide from us.
_WRITING = f"""
    WITH locks AS MATERIALIZED (SELECT * FROM pg_locks WHERE granted AND pid IS DISTINCT FROM pg_backend_pid())
    SELECT EXISTS (
        SELECT FROM locks held JOIN locks own USING (virtualtransaction) LEFT JOIN pg_class c ON c.oid = held.relation
        WHERE own.locktype = 'transactionid' AND held.locktype = 'relation' AND relpersistence IS DISTINCT FROM 't'
          AND held.database = (SELECT oid FROM pg_database WHERE datname = current_database())
          AND held.mode IN ('RowExclusiveLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')
          AND held.relation >= 16384 AND relkind IS DISTINCT FROM 'i' AND held.relation NOT IN {EXCLUDED}
    )
"""


def is_writing(connection: Connection) -> bool:
    return bool(value(connection, _WRITING))


def changes_between(before: Catalog, after: Catalog, row_diff: RowDiff, spec: StoreSpec) -> Iterator[Change]:
    yield from catalog_changes(before, after)
    changed = {layout.table for layout in row_diff.layouts()}
    if changed:
        tables = [table for table in (*before.tables, *after.tables) if table.name in changed]
        yield from row_diff.changes(with_declarations(tables, spec, check=False))


class DatabaseSession(ServerSession):
    def __init__(self, server: Server, spec: StoreSpec, database: str, roles: ServerRoles) -> None:
        super().__init__(spec, server.address(database))
        self._server, self._database = server, database
        self._reader: ChangeReader | None = None
        self._graded = False
        self._roles = roles
        self._role_watch: RoleWatch | None = None
        self._role_note = roles.notes.new()
        self._large_objects: Mapping[int, str] = {}

    @property
    def pace(self) -> Pace:
        return self._reader.pace if self._reader else "after_calls"

    def hold(self, *, graded: bool) -> None:
        self._graded = graded

    def begin(self) -> None:
        with self._server.wrap_errors("read the starting state"), self._connected() as connection:
            if self._graded and self._spec.isolation != "observe":
                self._roles.notes.require_recovered(partial(self._roles.recover, connection))
            self._reader = self._open_reader(connection)
            self._large_objects = hash_large_objects(self._server, connection, self._spec) or {}
            self._role_watch = RoleWatch(self._roles, connection, self._role_note, graded=self._graded)
        self._role_watch.require_certainty()
        self.schema = with_declarations(self._reader.checkpoint.catalog.tables, self._spec)

    def capture(self, *, final: bool = False) -> Iterator[Change]:
        reader, role_watch = self._reader, self._role_watch
        if reader is None or role_watch is None:
            raise self._server.error("its changes were asked for before the trial began")
        before = reader.checkpoint.catalog
        with self._server.wrap_errors("read the changes"):
            try:
                with self._connected() as connection:
                    delta = reader.capture(connection, final=final)
                    roles_may_differ = reader.server_fingerprint != role_watch.fingerprint
                    role_changes = role_watch.changes(connection) if roles_may_differ else []
            except psycopg.errors.LockNotAvailable:
                if final:
                    raise
                # An open transaction has locked a table. The next capture includes these changes.
                self._capture_deferred = self.is_behind = True
                return
            self.is_behind = not final and reader.defers_tables
            after = reader.checkpoint.catalog
            if after.tables != before.tables:
                self.schema = with_declarations(after.tables, self._spec, check=False)
            with delta:
                yield from changes_between(before, after, delta, self._spec)
            yield from role_changes
            if final:
                yield from self._large_object_changes()
        if reader.tampered:
            raise self._server.error(
                "something wrote to, altered or dropped Stateward's change log or its triggers during the trial, so it "
                "cannot be judged; give the servers a role that does not own the tables to rule that out"
            )
        role_watch.require_certainty()

    async def is_unchanged(self) -> bool:
        reader, role_watch = self._reader, self._role_watch
        if reader is None or role_watch is None or self.is_behind or reader.tampered:
            return False
        return reader.server_fingerprint == role_watch.fingerprint and await reader.is_unchanged()

    def writing(self) -> bool:
        with self._server.wrap_errors("check for open transactions"), self._connected() as connection:
            return is_writing(connection)

    def query(self, sql: str, *, timeout: float, max_rows: int) -> Sequence[Row]:
        with self._server.wrap_errors("run a query"), self._connected() as connection:
            return run_query(self._server, connection, sql, timeout=timeout, max_rows=max_rows)

    def read_columns(self, table: str, columns: Sequence[str], *, timeout: float, max_rows: int) -> Sequence[Row]:
        return self.query(select_sql(table, columns, max_rows, '"'), timeout=timeout, max_rows=max_rows)

    def _large_object_changes(self) -> Iterator[Change]:
        with self._connected() as connection:
            now = hash_large_objects(self._server, connection, self._spec) or {}
        yield from large_object_changes(self._large_objects, now)
        self._large_objects = now

    def _method(self) -> str:
        return self._reader.method if self._reader else "not begun"

    def _run_script(self, script: Sql) -> None:
        before = self._read_roles()
        run_script(self._server, self._database, script)
        self._roles.accept_setup(before, self._read_roles())

    def _read_roles(self) -> SchemaObjects:
        with self._server.wrap_errors("read the roles"), self._connected() as connection:
            return self._roles.read(connection)[1]

    def _restore_roles(self) -> None:
        """Revert the trial's changes to roles. Do this after its database was restored or dropped."""
        if self._role_watch and self._role_watch.needs_restore:
            server = self._server
            with server.wrap_errors("restore the roles"), contextlib.closing(server.connect(server.database)) as source:
                self._role_watch.restore(source)

    @abstractmethod
    def _connected(self) -> contextlib.AbstractContextManager[Connection]: ...

    @abstractmethod
    def _open_reader(self, connection: Connection) -> ChangeReader:
        """Return a reader that reports the changes made from now on."""
