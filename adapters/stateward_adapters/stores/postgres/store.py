"""The store: it prepares, diagnoses and cleans the source, and opens the session for its isolation mode."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import psycopg

from stateward_adapters.stores.declared import with_declarations
from stateward_adapters.stores.locks import claim_source
from stateward_adapters.stores.postgres import diagnosis, source
from stateward_adapters.stores.postgres.capture import own_schema
from stateward_adapters.stores.postgres.capture.baseline import is_worth_reading, save_baseline
from stateward_adapters.stores.postgres.catalog.tables import Catalog, default_schema, read_catalog
from stateward_adapters.stores.postgres.clone.copies import Copies
from stateward_adapters.stores.postgres.clone.databases import Databases
from stateward_adapters.stores.postgres.clone.source_writes import SourceWrites
from stateward_adapters.stores.postgres.restore.kept import BaselineKeeper
from stateward_adapters.stores.postgres.restore.proof import RestoreProof, UndoTrial
from stateward_adapters.stores.postgres.restore.undo_log import UndoLog
from stateward_adapters.stores.postgres.roles import ServerRoles
from stateward_adapters.stores.postgres.server import Connection, Server
from stateward_adapters.stores.protocol import Diagnosis, Session, StoreBusyError, StoreSpec, Workspace
from stateward_adapters.stores.server.store import ServerStore, warn_of_leftovers
from stateward_checks.matching.describe import counted

_SAME_IDENTITY = (
    "are on servers made from one backup, so their undo data cannot be told apart; rename one of the databases"
)


class PostgresStore(ServerStore):
    def __init__(self, spec: StoreSpec, workspace: Workspace) -> None:
        self._server = Server(spec)
        self._roles, self._proof = ServerRoles(self._server, spec, workspace.durable), RestoreProof(self._server)
        self._keeper = BaselineKeeper(self._remove_kept_baseline)
        self._source_writes = SourceWrites(self._server)
        super().__init__(spec, workspace, Copies(self._server, spec, workspace.scratch, self._roles))

    def keep_baseline(self) -> None:
        self._keeper.is_enabled = True

    def close(self) -> None:
        self._source_writes.close()
        self._keeper.close()
        super().close()

    def clean(self) -> Iterable[str]:
        messages = []
        with self._source("clean the database") as connection:
            undo_log = UndoLog(self._server, connection, self._workspace)
            if undo_log.has_files() or own_schema.exists(connection):
                messages = self._clean_source(connection, undo_log)
                source.unlock(connection)
        with self._server.wrap_errors("drop the copies of dead processes"):
            messages += [f"dropped the copy `{name}`" for name in Databases(self._server).drop_abandoned()]
        # Last, since a role cannot be dropped while it owns something.
        with self._source("restore the roles") as connection:
            return [*messages, *self._roles.notes.clean(partial(self._roles.recover, connection))]

    def source_fingerprint(self) -> str:
        return self._source_writes.fingerprint()

    def _prepare_source(self) -> str | None:
        with self._source("reach the database") as connection:
            undo_log = UndoLog(self._server, connection, self._workspace)
            claim_source(self._spec, self._workspace, source.lock_scope(connection))
            if self._spec.isolation == "restore":
                claim_source(self._spec, self._workspace, undo_log.identity, _SAME_IDENTITY)
            # Until a crashed trial is undone, the tables may not be those that the suite names.
            if undo_log.is_pending():
                return None
            catalog = self._catalog(connection)
            catalog.require_readable(self._server)
            with_declarations(catalog.tables, self._spec)
            if self._spec.isolation == "restore":
                for problem, remedy in diagnosis.foreign_write_problems(connection, self._spec):
                    raise self._server.error(f"{problem}; {remedy}")
            if self._spec.isolation == "observe" or not is_worth_reading(catalog):
                return None
            with tempfile.TemporaryDirectory(dir=self._workspace.scratch) as folder:
                try:
                    baseline = save_baseline(self._server, connection, None, Path(folder), optional=())
                except psycopg.errors.LockNotAvailable:
                    return None
                # Another process may have begun a trial meanwhile.
                return None if undo_log.is_pending() else baseline.digest()

    def _diagnose(self) -> Iterator[Diagnosis]:
        with self._source("reach the database") as connection:
            catalog, info = self._catalog(connection), connection.info
            version = (info.parameter_status("server_version") or "").partition(" ")[0]
            tables = counted(len(catalog.tables), "table")
            yield Diagnosis("ok", f"PostgreSQL {version}: `{info.dbname}` as {info.user}, {tables}")
            yield from diagnosis.for_any(connection, catalog, self._spec)
            if self._spec.isolation == "clone":
                yield from diagnosis.for_clone(connection, catalog, self._spec)
            elif source.installs_log(self._spec):
                yield from diagnosis.for_log(connection, catalog)
            else:
                yield from diagnosis.for_comparing(connection)
            if self._spec.writers:
                yield from diagnosis.for_writers(connection, self._spec.writers)
            if self._spec.isolation == "restore":
                yield from diagnosis.for_restore(connection, self._spec)
                yield from self._try_undo(connection, catalog)
            undo_log = UndoLog(self._server, connection, self._workspace)
            is_pending = undo_log.is_pending()
            yield from warn_of_leftovers(is_pending, Databases(self._server).abandoned(connection))
            if not is_pending and own_schema.exists(connection):
                message = "the change log and its triggers are installed: a process is using them, or was killed"
                yield Diagnosis("warning", message, "stateward clean")

    def _open_source(self) -> Session:
        return source.SourceSession(self._server, self._spec, self._workspace, self._roles, self._proof, self._keeper)

    def _remove_kept_baseline(self) -> None:
        with self._source("remove its triggers, which `stateward clean` can do later") as connection:
            source.remove_kept_baseline(connection, UndoLog(self._server, connection, self._workspace))

    def _try_undo(self, connection: Connection, catalog: Catalog) -> Iterator[Diagnosis]:
        if catalog.problems or any(diagnosis.restore_problems(connection)):
            return
        if not source.lock_exclusive(connection):
            yield Diagnosis("warning", "the undo was not tried, because a running trial holds the database")
            return
        trial = UndoTrial(connection, catalog)
        problems = [Diagnosis("problem", problem, remedy) for problem, remedy in trial.problems()]
        source.unlock(connection)
        yield from problems
        if trial.locked:
            yield Diagnosis("warning", f"the undo was not tried on locked tables: {', '.join(trial.locked)}")
        elif not problems:
            yield Diagnosis("ok", "the undo works: it was tried on every table, and rolled back")

    def _clean_source(self, connection: Connection, undo_log: UndoLog) -> list[str]:
        held = [f"left `{self._server.database}` alone: a running trial holds it"]
        if not source.lock_exclusive(connection, timeout="2s"):
            return held
        try:
            with undo_log.reserved():
                # Only a suite that may write to the source restores it, unless the undo data is in this home.
                messages = undo_log.recover() if self._spec.isolation == "restore" or undo_log.has_files() else []
        except StoreBusyError:
            return held
        if source.remove_log(connection):
            messages.append(f"removed the change log and its triggers from `{self._server.database}`")
        elif own_schema.exists(connection):
            messages.append("left the change log: an open transaction, another role or a `restore` suite still has it")
        return messages

    def _catalog(self, connection: Connection) -> Catalog:
        optional = () if self._spec.isolation == "restore" else self._spec.ignore
        default = default_schema(connection)
        with connection.transaction():
            return read_catalog(connection, default, optional)

    @contextlib.contextmanager
    def _source(self, action: str) -> Iterator[Connection]:
        with (
            self._server.wrap_errors(action),
            contextlib.closing(self._server.connect(self._server.database)) as opened,
        ):
            yield opened
