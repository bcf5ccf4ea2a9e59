"""`isolation: restore` and `observe`: trials on the source database itself.

The source is locked with an advisory lock, which spans machines and ends with the holder's connection.
"""

import contextlib
import itertools
import logging
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import psycopg

from stateward_adapters.stores.failures import busy
from stateward_adapters.stores.postgres.capture import change_log, own_schema
from stateward_adapters.stores.postgres.capture.baseline import Baseline, save_baseline
from stateward_adapters.stores.postgres.capture.change_log import ChangeLog
from stateward_adapters.stores.postgres.capture.large_objects import hash_large_objects
from stateward_adapters.stores.postgres.capture.reader import ChangeReader
from stateward_adapters.stores.postgres.capture.transactions import TransactionReader, has_writer_columns
from stateward_adapters.stores.postgres.diagnosis import is_published, restore_problems
from stateward_adapters.stores.postgres.fragments import OWN_SCHEMA
from stateward_adapters.stores.postgres.restore.kept import BaselineKeeper, KeptBaseline, has_usable_log, wake_log
from stateward_adapters.stores.postgres.restore.proof import RestoreProof
from stateward_adapters.stores.postgres.restore.restorer import Diff
from stateward_adapters.stores.postgres.restore.undo_log import UndoLog
from stateward_adapters.stores.postgres.roles import ServerRoles
from stateward_adapters.stores.postgres.server import Connection, Server, value
from stateward_adapters.stores.postgres.session import DatabaseSession, changes_between, is_writing
from stateward_adapters.stores.protocol import StoreBusyError, StoreError, StoreSpec, Transaction, Workspace
from stateward_checks.model.evidence import Change

_LOCK_CLASS = 2002874980
"""The bytes of `ward`."""
_SOURCE_KEY = f"{_LOCK_CLASS}, 1"
_MEMBERSHIP_KEY = f"{_LOCK_CLASS}, 2"

logger = logging.getLogger(__name__)


def lock_scope(connection: Connection) -> str:
    """Return a key shared by all connections that compete for one lock. A standby has its own locks."""
    return str(value(connection, "SELECT concat(pg_postmaster_start_time(), ' ', current_database())"))


def lock_exclusive(connection: Connection, *, timeout: str = "200ms") -> bool:
    """Lock the source exclusively. The short wait covers the connection of a process that just died."""
    try:
        connection.execute(f"SET LOCAL lock_timeout = '{timeout}'; SELECT pg_advisory_lock({_SOURCE_KEY})")
    except psycopg.errors.LockNotAvailable:
        return False
    return True


def try_lock_exclusive(connection: Connection) -> bool:
    """Lock the source exclusively if nobody else shares it, without waiting."""
    return bool(value(connection, f"SELECT pg_try_advisory_lock({_SOURCE_KEY})"))


def lock_shared(connection: Connection) -> bool:
    """Share the lock with other ungraded trials, or downgrade an exclusive lock."""
    shared = bool(value(connection, f"SELECT pg_try_advisory_lock_shared({_SOURCE_KEY})"))
    if shared:
        connection.execute(f"SELECT pg_advisory_unlock({_SOURCE_KEY})")
    return shared


def unlock(connection: Connection) -> None:
    """Release the locks now. Closing the connection does so only a moment after `close` returns."""
    connection.execute("SELECT pg_advisory_unlock_all()")


@contextlib.contextmanager
def membership_lock(connection: Connection) -> Iterator[None]:
    """Make ungraded trials start and end in turn: the first installs the log, the last removes it."""
    connection.execute(f"SET LOCAL lock_timeout = '120s'; SELECT pg_advisory_lock({_MEMBERSHIP_KEY})")
    try:
        yield
    finally:
        if not connection.closed:
            connection.execute(f"SELECT pg_advisory_unlock({_MEMBERSHIP_KEY})")


def installs_log(spec: StoreSpec) -> bool:
    return spec.isolation == "restore" or spec.triggers


def remove_log(connection: Connection) -> bool:
    """Drop the log unless a restore needs it, and return whether we did. Needs the exclusive lock."""
    if own_schema.read_note(connection):
        return False
    try:
        return own_schema.drop(connection)
    except (psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected):
        change_log.deactivate(connection, OWN_SCHEMA)
        logger.warning("an open transaction keeps our triggers from being dropped; they are idle until `clean`")
        return False


def remove_kept_baseline(connection: Connection, undo_log: UndoLog) -> None:
    """Remove the files and the log. A session that is using either removes it when it ends."""
    with membership_lock(connection):
        with contextlib.suppress(StoreBusyError), undo_log.reserved():
            undo_log.remove_kept()
        if try_lock_exclusive(connection):
            remove_log(connection)
        unlock(connection)


class SourceSession(DatabaseSession):
    def __init__(
        self,
        server: Server,
        spec: StoreSpec,
        workspace: Workspace,
        roles: ServerRoles,
        proof: RestoreProof,
        keeper: BaselineKeeper,
    ) -> None:
        super().__init__(server, spec, server.database, roles)
        self._workspace, self._proof, self._keeper = workspace, proof, keeper
        self._kept: KeptBaseline | None = None
        """What the keeper gets when this session ends. It is None while a restore is pending."""
        self._has_rewound = False
        self._connection: Connection | None = None
        self._held = False
        self._log: ChangeLog | None = None
        self._transactions: TransactionReader | None = None
        self._pending_baseline: Baseline | None = None
        self._reservation = contextlib.ExitStack()
        self._cleanup = contextlib.ExitStack()

    def hold(self, *, graded: bool) -> None:
        if self._held:
            return
        try:
            with self._server.wrap_errors("lock the database"), self._connected() as connection:
                if graded:
                    self._hold_exclusive(connection)
                else:
                    self._hold_shared(connection)
        except BaseException:
            with contextlib.suppress(StoreError):
                self.close()
            raise

    def capture_transactions(self, *, final: bool = False) -> Iterator[tuple[Transaction | None, Change]]:
        if self._reader and self._transactions:
            yield from self._logged_changes(self._reader, self._transactions)
            if not final:
                return
        # A final capture may compare tables, which names no writer. So it comes after the log was read.
        yield from ((None, change) for change in self.capture(final=final))

    def put_back(self) -> Iterable[Change]:
        baseline = self._pending_baseline
        if baseline is None:
            return ()
        with self._server.wrap_errors("restore the database (the undo data is kept for `stateward clean`)"):
            # A run's last restore reads every row, which checks the log that its trials relied on.
            diff = self._restore(baseline, every_row=self._has_rewound or not self._keeper.is_enabled)
        self._pending_baseline = None
        if diff is None:
            return ()
        self._cleanup.enter_context(diff.rows)
        return self._reverted_changes(baseline, diff)

    def rewind(self) -> Iterator[Change]:
        baseline = self._pending_baseline
        if baseline is None:
            return
        with self._server.wrap_errors("restore the database (the undo data is kept for `stateward clean`)"):
            diff = self._restore(baseline, every_row=False, stays_pending=True)
        if diff is None:
            self._pending_baseline = None
            raise self._server.error("its connection was lost, and with it the lock; it has been restored")
        self._pending_baseline, self._has_rewound = diff.next_baseline or baseline, True
        with diff.rows:
            yield from self._reverted_changes(baseline, diff)
        self._restore_roles()

    def close(self) -> None:
        try:
            with contextlib.ExitStack() as afterwards, self._reservation:
                try:
                    self.put_back()
                except StoreError:
                    with contextlib.suppress(StoreError):
                        self._restore_roles()
                    raise
                afterwards.callback(self._remove_triggers)
                self._restore_roles()
        finally:
            self._held, self._pending_baseline = False, None
            self._role_note.close()
            self._disconnect()
            self._cleanup.close()

    def _remove_triggers(self) -> None:
        if self._held and self._connection and not self._connection.closed:
            with self._server.wrap_errors("remove its triggers, which `stateward clean` can do later"):
                self._uninstall(self._connection)

    def _has_undo_data(self) -> bool:
        return self._pending_baseline is not None

    def _logged_changes(
        self, reader: ChangeReader, transactions: TransactionReader
    ) -> Iterator[tuple[Transaction | None, Change]]:
        """Capture, and replace the net changes of the logged tables with those of each transaction."""
        since = reader.checkpoint.snapshot
        rest = self.capture()
        first = list(itertools.islice(rest, 1))
        checkpoint = reader.checkpoint
        layouts = {}
        if reader.has_read_log:
            compared = {checkpoint.catalog.relations[oid].layout.table for oid in checkpoint.checksums}
            layouts = {oid: layout for oid, layout in checkpoint.logged().items() if layout.table not in compared}
            with self._server.wrap_errors("read who made the changes"):
                for transaction, rows in transactions.read(since, checkpoint.snapshot, layouts, merge=self._graded):
                    yield from ((transaction, change) for change in rows.changes(self.schema))
        logged = {layout.table for layout in layouts.values()}
        yield from ((None, change) for change in itertools.chain(first, rest) if change.table not in logged)

    def _hold_exclusive(self, connection: Connection) -> None:
        if not lock_exclusive(connection):
            raise busy(self._spec.name)
        self._held = self._graded = True
        if self._spec.isolation != "restore":
            self._install(connection)
            return
        undo_log = self._undo_log(connection)
        self._reservation.enter_context(undo_log.reserved())
        kept, self._kept = self._kept, None
        if not kept or not undo_log.has_kept(kept):
            kept = None
            self._recover(connection)
        for problem, remedy in restore_problems(connection):
            raise self._server.error(f"{problem}, so the database could not be restored; run: {remedy}")
        large_objects = hash_large_objects(self._server, connection, self._spec) is not None
        baseline = undo_log.resume(kept, large_objects=large_objects) if kept else None
        if baseline is None:
            self._install(connection)
            baseline = undo_log.save(self._log, large_objects=large_objects)
        self._pending_baseline, self._log = baseline, baseline.checkpoint.log
        with self._server.wrap_errors("try the undo before the trial"):
            self._proof.require(connection, baseline.checkpoint.catalog)

    def _hold_shared(self, connection: Connection) -> None:
        with membership_lock(connection):
            first = try_lock_exclusive(connection)
            installs = first and not self._has_kept_log(connection)
            if installs:
                self._kept = None
                if self._spec.isolation == "restore":
                    with self._undo_log(connection).reserved():
                        self._recover(connection)
                self._install(connection)
            if not lock_shared(connection):
                raise busy(self._spec.name)
            self._held = True
            if not installs and installs_log(self._spec):
                self._log = change_log.join(connection, OWN_SCHEMA) if own_schema.is_usable(connection) else None

    def _has_kept_log(self, connection: Connection) -> bool:
        kept = self._kept
        if not kept or not self._undo_log(connection).has_kept(kept):
            return False
        wake_log(connection)
        return has_usable_log(connection, kept.baseline)

    def _undo_log(self, connection: Connection) -> UndoLog:
        return UndoLog(self._server, connection, self._workspace)

    def _recover(self, connection: Connection) -> None:
        for line in self._undo_log(connection).recover():
            logger.warning(line, extra={"store": self._spec.name})

    def _install(self, connection: Connection) -> None:
        """Install the log where possible. Without it, capture and restore still work, by comparing."""
        if not installs_log(self._spec) or own_schema.read_note(connection):
            return
        if change_log.event_triggers(connection):  # Our DDL would fire them, and they may write.
            return
        remove_log(connection)
        taken_over = own_schema.exists(connection)
        if own_schema.may_create(connection):
            own_schema.create(connection)
        if own_schema.is_usable(connection) and not is_published(connection):
            with contextlib.suppress(psycopg.errors.LockNotAvailable):
                restores = self._spec.isolation == "restore"
                self._log = change_log.install(connection, OWN_SCHEMA, for_restore=restores, writers=True)
            # Creating a trigger waits for the table's writers. Reactivating one does not, and would miss rows.
            if taken_over and is_writing(connection):
                change_log.deactivate(connection, OWN_SCHEMA)
                self._log = None

    def _restore(self, baseline: Baseline, *, every_row: bool, stays_pending: bool = False) -> Diff | None:
        if self._connection and not self._connection.closed:
            try:
                undo_log = self._undo_log(self._connection)
                undo_log.ensure_pending(baseline)
                keeps = self._keeper.is_enabled and not stays_pending
                diff = undo_log.restore(baseline, stays_pending=stays_pending, every_row=every_row, keeps_files=keeps)
            except psycopg.OperationalError:
                if not self._connection.closed:
                    raise
            else:
                self._kept = undo_log.keep(diff.next_baseline) if keeps and diff.next_baseline else None
                return diff
        # The lock was lost with the connection, so recover as after any crash.
        self._connection = self._server.connect(self._database)
        if not lock_exclusive(self._connection, timeout="5s"):
            self._disconnect()
            raise busy(self._spec.name)
        self._recover(self._connection)
        return None

    def _reverted_changes(self, baseline: Baseline, diff: Diff) -> Iterator[Change]:
        with self._server.wrap_errors("list the changes that were undone"):
            yield from changes_between(baseline.checkpoint.catalog, diff.catalog, diff.rows, self._spec)

    def _uninstall(self, connection: Connection) -> None:
        """The last session to end removes the log, or leaves it idle for the kept baseline."""
        if installs_log(self._spec):
            with contextlib.nullcontext() if self._graded else membership_lock(connection):
                is_last = try_lock_exclusive(connection)
                if is_last and not self._kept:
                    remove_log(connection)
                elif is_last and own_schema.is_usable(connection) and not own_schema.read_note(connection):
                    change_log.set_idle(connection, OWN_SCHEMA, is_idle=True)
                unlock(connection)

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Connection]:
        if self._connection is None:
            self._kept = self._keeper.take()
            self._connection = self._kept.connection if self._kept else None
        if self._connection is None:
            read_only = "off" if installs_log(self._spec) else "on"
            self._connection = self._server.connect(self._database, default_transaction_read_only=read_only)
        yield self._connection

    def _open_reader(self, connection: Connection) -> ChangeReader:
        observes = self._spec.isolation == "observe"
        scratch = self._workspace.scratch
        optional = self._spec.ignore if observes else ()
        baseline = self._pending_baseline
        if baseline is None:
            folder = Path(tempfile.mkdtemp(prefix="postgres-", dir=scratch))
            self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            baseline = save_baseline(self._server, connection, self._log, folder, optional=optional, whole=False)
        if self._reader:
            self._reader.close()
        reader = ChangeReader(self._server, baseline, scratch, optional, may_defer=observes)
        self._cleanup.callback(reader.close)
        if self._pending_baseline:
            reader.skip_changes(connection)
        if self._log and (self._spec.writers or not self._graded) and has_writer_columns(connection):
            self._transactions = TransactionReader(connection, _SOURCE_KEY, scratch)
        return reader

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        kept, self._kept = self._kept, None
        if connection is None:
            return
        try:
            unlock(connection)
        except psycopg.Error:
            connection.close()
        if kept:
            self._keeper.give(kept)
        else:
            connection.close()
