"""`isolation: clone`: a template with the log installed, and a copy of it for each trial."""

import contextlib
import logging
import shutil
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from stateward_adapters.stores.declared import with_declarations
from stateward_adapters.stores.mirror import recipe_digest
from stateward_adapters.stores.postgres import fingerprints
from stateward_adapters.stores.postgres.capture import change_log, own_schema
from stateward_adapters.stores.postgres.capture.baseline import Baseline, outline, save_baseline
from stateward_adapters.stores.postgres.capture.change_log import MAX_LOG_BYTES
from stateward_adapters.stores.postgres.capture.reader import ChangeReader, has_large_objects
from stateward_adapters.stores.postgres.clone import foreign
from stateward_adapters.stores.postgres.clone.databases import Databases
from stateward_adapters.stores.postgres.clone.event_triggers import without_trace
from stateward_adapters.stores.postgres.clone.template import copy_source
from stateward_adapters.stores.postgres.clone.usage import Usage
from stateward_adapters.stores.postgres.fragments import HIDDEN_SCHEMA, OWN_SCHEMA
from stateward_adapters.stores.postgres.restore.restorer import Restorer, block_writers
from stateward_adapters.stores.postgres.roles import ServerRoles
from stateward_adapters.stores.postgres.server import Connection, Server, first_rows, value
from stateward_adapters.stores.postgres.session import DatabaseSession
from stateward_adapters.stores.postgres.suite_sql import run_script, statements_of
from stateward_adapters.stores.protocol import StoreError, StoreSpec
from stateward_checks.model.evidence import Change
from stateward_checks.model.task import Sql

MAX_RESTORE_SHARE = 0.005
"""Once this share of the data has changed, a new copy is cheaper than a restore."""
ALWAYS_RESTORED_BYTES = 128 << 10
CONNECTION_SHARE = 0.1
"""The share of max_connections that we keep open. Further sessions connect for each capture."""

_END_OTHER_CONNECTIONS = """
    SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
    WHERE datname = current_database() AND pid <> pg_backend_pid() AND usesysid IS NOT NULL
"""
_PREPARED = "SELECT EXISTS (SELECT FROM pg_prepared_xacts WHERE database = current_database())"
# Such a connection would go on in the ended trial's transaction, or with the values that it took from a sequence.
_KEPT_BY_CONNECTIONS = """
    SELECT EXISTS (SELECT FROM pg_sequences WHERE cache_size > 1 AND last_value IS NOT NULL) OR EXISTS (
        SELECT FROM pg_stat_activity
        WHERE datname = current_database() AND state LIKE 'idle in transaction%'
    )
"""
_TEMPORARY_TABLES_AND_LOCKS = """
    SELECT array(
        SELECT oid::text FROM pg_class WHERE relpersistence = 't' AND relnamespace <> pg_my_temp_schema()
            AND relkind IN ('r', 'p', 'v', 'S')
        UNION SELECT (classid, objid)::text FROM pg_locks WHERE locktype = 'advisory' AND pid <> pg_backend_pid()
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
    )
"""

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Copy:
    name: str
    baseline: Baseline
    guard_schema: str | None = None
    """Where the guard against foreign writes is, if the copy needs one."""
    connection: Connection | None = None


class Copies:
    """The template, the copies that are ready for reuse, and our connections to all copies."""

    def __init__(self, server: Server, spec: StoreSpec, scratch: Path, roles: ServerRoles) -> None:
        self.server, self.spec, self.scratch, self.roles = server, spec, scratch, roles
        self.recipe: str | None = None
        self.lacks: tuple[str, ...] = ()
        self._databases = Databases(server)
        self._template: Copy | None = None
        self._folder: Path | None = None
        self._lock = threading.Lock()
        self._idle: list[Copy] = []
        self._connected: dict[str, Copy] = {}
        self._connection_limit = 0
        self._has_large_objects = False

    def prepare(self) -> str:
        for sql in self.spec.setup:
            list(statements_of(sql))  # Refuse a bad dump before spending time on a copy.
        with self.server.wrap_errors(f"copy the database `{self.server.database}`"):
            self._databases.claim()
            guard = None if self.spec.foreign_writes else self.guard
            template = copy_source(self.server, self._databases, self.scratch, guard)
            name, self.lacks = template.name, template.lacks
            with contextlib.closing(self._databases.connect(name)) as connection:
                if own_schema.exists(connection):  # A trial of another suite may have created it in the source.
                    with self._without_trace(connection):
                        own_schema.drop(connection)
                self._check_lacks(connection)
                guard_schema = self.guard(connection)
                if self.spec.setup:
                    self.recipe = recipe_digest(outline(connection), self.spec.setup)
            for sql in self.spec.setup:
                run_script(self.server, name, sql)
                with contextlib.closing(self._databases.connect(name)) as connection:
                    guard_schema = self.guard_after_setup(connection)
            self._folder = Path(tempfile.mkdtemp(prefix="postgres-", dir=self.scratch))
            with contextlib.closing(self._databases.connect(name)) as connection:
                self._connection_limit = int(int(value(connection, "SHOW max_connections")) * CONNECTION_SHARE)
                self._has_large_objects = has_large_objects(connection)
                baseline = self._instrument(connection, self._folder)
            self._databases.seal(name)
            with_declarations(baseline.checkpoint.catalog.tables, self.spec)
            self._template = Copy(name, baseline, guard_schema)
            return baseline.digest()

    def open(self) -> "CopySession":
        return CopySession(self)

    def acquire(self) -> Copy:
        with self._lock:
            if self._idle:
                return self._idle.pop()
        template = self._template
        if template is None:
            raise self.server.error("a copy was asked for before its baseline was built")
        with self.server.wrap_errors("make a copy"), self._databases.admin_connection() as connection:
            name = self._databases.create(connection, f"TEMPLATE {template.name}", like=template.name)
        return Copy(name, template.baseline, template.guard_schema)

    def guard(self, connection: Connection) -> str | None:
        """Close any new way to write to another database. Return the guard's schema, if it has one."""
        if self.spec.foreign_writes:
            return None
        if foreign.needs_guard(connection):
            for problem, remedy in foreign.problems(connection):
                raise self.server.error(f"{problem}; {remedy}")
            with self._without_trace(connection):
                foreign.guard(connection, _our_schema(connection))
        return foreign.guard_schema(connection)

    def guard_after_setup(self, connection: Connection) -> str | None:
        """A script may have caught the guard's error, which would then be taken for a trial's."""
        schema = self.guard(connection)
        if schema and foreign.was_refused(connection, schema):
            raise self.server.error(
                f"`setup` tried to write to another database, which was stopped; avoid that write, or {foreign.ALLOW}"
            )
        return schema

    @contextlib.contextmanager
    def connected(self, copy: Copy) -> Iterator[Connection]:
        connection = copy.connection = copy.connection or self._databases.connect(copy.name)
        try:
            yield connection
        finally:
            with self._lock:
                if copy.name in self._connected or len(self._connected) < self._connection_limit:
                    self._connected[copy.name] = copy
            if connection.closed or copy.name not in self._connected:
                self._disconnect(copy)

    def release(self, copy: Copy, *, reusable: bool) -> None:
        # What a trial wrote to an excluded table would reach the next one.
        if self.spec.reuse and reusable and self._template and not self.spec.exclude:
            try:
                with self.server.wrap_errors("undo a copy's changes"), self.connected(copy) as connection:
                    # This is our own database, and what is still connected belongs to a trial that has ended.
                    connection.execute(_END_OTHER_CONNECTIONS)
                    if self.reset(copy, connection):
                        self._idle.append(copy)
                        return
            except StoreError as error:
                logger.info("a copy is dropped, not reused", extra={"reason": str(error)})
        self._disconnect(copy)
        try:
            with self.server.wrap_errors(f"drop the copy `{copy.name}`"):
                self._databases.drop(copy.name)
        except StoreError as error:
            logger.warning("a copy stays until the store closes", extra={"reason": str(error)})

    def close(self) -> None:
        self._template, self._idle = None, []
        for copy in list(self._connected.values()):
            self._disconnect(copy)
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        with self.server.wrap_errors("drop its copies, which `stateward clean` can do later"):
            self._databases.close()

    def _check_lacks(self, connection: Connection) -> None:
        user = foreign.dblink_user(connection) if "the extension dblink" in self.lacks else None
        if user:
            raise self.server.error(
                f"`{user}` calls dblink, which this role may not create in a copy, nor keep from writing; "
                "connect as a superuser, or use `isolation: restore`"
            )
        if self.lacks:
            logger.warning("the copy lacks %s", ", ".join(self.lacks), extra={"store": self.spec.name})

    def _without_trace(self, connection: Connection) -> contextlib.AbstractContextManager[None]:
        return without_trace(self.server, connection, self.scratch, self.spec.ignore)

    def _instrument(self, connection: Connection, folder: Path) -> Baseline:
        with self._without_trace(connection):
            log = change_log.install(connection, _our_schema(connection))
        return save_baseline(self.server, connection, log, folder, optional=self.spec.ignore)

    def reset(self, copy: Copy, connection: Connection) -> bool:
        """Restore a copy to its baseline. Return False if a new copy would be cheaper or safer."""
        checkpoint = copy.baseline.checkpoint
        if not checkpoint.log or checkpoint.log.size(connection) > MAX_LOG_BYTES or value(connection, _PREPARED):
            return False
        if copy.guard_schema and foreign.was_refused(connection, copy.guard_schema):
            return False
        if self._has_large_objects or has_large_objects(connection):
            return False
        if not all(each.writable or each.materialized for each in checkpoint.catalog.relations.values()):
            return False
        with connection.transaction():
            restorer = Restorer(self.server, connection, copy.baseline, self.scratch)
            if not block_writers(connection) or not restorer.has_baseline_catalog():
                return False
            diff = restorer.diff()
            with diff.rows as rows:
                size = sum(len(line) for layout in rows.layouts() for line, _ in rows.lines(layout))
                if size > max(ALWAYS_RESTORED_BYTES, 2 * MAX_RESTORE_SHARE * sum(copy.baseline.sizes.values())):
                    return False
                if restorer.revert(diff) or restorer.refresh_views(diff):
                    return False
            restorer.reset_sequences()
            # A writer that waits for our locks commits right after us, and its rows are not the baseline's.
            snapshot = change_log.snapshot_after_commit(connection)
            # Turning the user's triggers off and on may have changed the fingerprint.
            catalog = replace(checkpoint.catalog, fingerprint=fingerprints.fingerprint(connection))
        copy.baseline = replace(copy.baseline, checkpoint=replace(checkpoint, catalog=catalog, snapshot=snapshot))
        return True

    def _disconnect(self, copy: Copy) -> None:
        with self._lock:
            self._connected.pop(copy.name, None)
        if copy.connection:
            copy.connection.close()
            copy.connection = None


def _our_schema(connection: Connection) -> str:
    """Return the schema for our objects in a copy, which is created if need be."""
    if value(connection, f"SELECT has_schema_privilege('{HIDDEN_SCHEMA}', 'CREATE')"):
        return HIDDEN_SCHEMA
    if not own_schema.exists(connection):
        own_schema.create(connection)
    return OWN_SCHEMA


class CopySession(DatabaseSession):
    def __init__(self, copies: Copies) -> None:
        self._copies = copies
        self._copy: Copy | None = copies.acquire()
        super().__init__(copies.server, copies.spec, self._copy.name, copies.roles)
        self._usage = Usage(copies.server, self._copy.name)
        self._mark_folder: Path | None = None
        self._held_at_mark: set[str] = set()
        """What the connections of servers and services had as they started."""

    def mark(self) -> None:
        copy, log = self._open_copy(), self._open_copy().baseline.checkpoint.log
        self._mark_folder = folder = Path(tempfile.mkdtemp(prefix="postgres-", dir=self._copies.scratch))
        with self._server.wrap_errors("read the starting state"), self._connected() as connection:
            copy.baseline = save_baseline(self._server, connection, log, folder, optional=self._spec.ignore)
            self._held_at_mark = set(value(connection, _TEMPORARY_TABLES_AND_LOCKS))
        self._close_reader()

    def reset(self) -> bool:
        if self._spec.exclude or (self._role_watch and self._role_watch.needs_restore):
            return False
        self._close_reader()
        with self._server.wrap_errors("undo a copy's changes"), self._connected() as connection:
            (is_kept,), (held,) = first_rows(connection, _KEPT_BY_CONNECTIONS, _TEMPORARY_TABLES_AND_LOCKS)
            if is_kept or set(held) - self._held_at_mark:
                return False
            return self._copies.reset(self._open_copy(), connection)

    def was_read(self) -> bool | None:
        with self._server.wrap_errors("check who used the copy"), self._connected() as connection:
            return self._usage.has_grown(connection)

    def capture(self, *, final: bool = False) -> Iterator[Change]:
        yield from super().capture(final=final)
        schema = self._open_copy().guard_schema
        if final and schema:
            with self._server.wrap_errors("check for foreign writes"), self._connected() as connection:
                if foreign.was_refused(connection, schema):
                    raise self._server.error(
                        "the trial tried to write to another database, through a foreign table or dblink. That was "
                        f"stopped, so the trial cannot be judged; avoid that write, or {foreign.ALLOW}"
                    )

    def close(self) -> None:
        copy, self._copy = self._copy, None
        if self._reader:
            self._reader.close()
        if copy:
            is_reusable = not (self._mark_folder or (self._reader and self._reader.tampered))
            with contextlib.closing(self._role_note):
                self._copies.release(copy, reusable=is_reusable)
                self._restore_roles()
        if self._mark_folder:
            shutil.rmtree(self._mark_folder, ignore_errors=True)

    def _close_reader(self) -> None:
        reader, self._reader = self._reader, None
        if reader:
            reader.close()

    def _method(self) -> str:
        lacks = self._copies.lacks
        return super()._method() + (f" (the copy lacks {', '.join(lacks)})" if lacks else "")

    def _run_script(self, script: Sql) -> None:
        super()._run_script(script)
        copy = self._open_copy()
        with self._server.wrap_errors("guard the copy"), self._connected() as connection:
            copy.guard_schema = self._copies.guard_after_setup(connection)

    def _connected(self) -> contextlib.AbstractContextManager[Connection]:
        return self._copies.connected(self._open_copy())

    def _open_reader(self, connection: Connection) -> ChangeReader:
        baseline = self._open_copy().baseline
        reader = self._reader or ChangeReader(self._server, baseline, self._copies.scratch, self._spec.ignore)
        reader.skip_changes(connection)
        return reader

    def _open_copy(self) -> Copy:
        if self._copy is None:
            raise self._server.error("the trial's copy has been removed")
        return self._copy
