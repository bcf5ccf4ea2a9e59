"""Keeps a baseline from one session to the next, so that a trial costs what has changed and not the whole database.

No restore is pending meanwhile. The log stays installed, and what people write is added to the baseline before the
next trial. In any doubt that trial reads the database anew.
"""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psycopg
from msgspec.structs import replace

from stateward_adapters.disk import sync
from stateward_adapters.stores.postgres import fingerprints
from stateward_adapters.stores.postgres.capture import own_schema
from stateward_adapters.stores.postgres.capture.baseline import (
    Baseline,
    Checkpoint,
    Versions,
    all_tables,
    read_sequences,
    save_lines,
)
from stateward_adapters.stores.postgres.capture.change_log import MAX_LOG_BYTES, set_idle
from stateward_adapters.stores.postgres.capture.reader import is_small
from stateward_adapters.stores.postgres.capture.row_diff import RowDiff
from stateward_adapters.stores.postgres.fragments import OWN_SCHEMA
from stateward_adapters.stores.postgres.server import Connection, one_snapshot, value
from stateward_adapters.stores.protocol import StoreError

IDLE_SECONDS = 300.0
"""After this long without a session, the log and the baseline are removed."""
MAX_APPENDED_BYTES = 8 << 20
"""A file's later changes are held in memory while it is read. Past this size it is written anew."""

_SETTINGS = """
    SELECT array_agg(s::text)::text FROM pg_db_role_setting s
    WHERE setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
"""

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class KeptBaseline:
    baseline: Baseline
    owner: str
    """A token in the folder, which another process of this home may have replaced."""
    connection: Connection
    """While it lives the server has not crashed, which empties unlogged tables and can lose commits."""
    settings: str
    """`read_settings` when it was kept."""

    def has_usable_connection(self) -> bool:
        """Whether the connection is alive, and has the settings and privileges that a new one would get."""
        try:
            return read_settings(self.connection) == self.settings
        except psycopg.Error:
            return False


class BaselineKeeper:
    """Holds a store's baseline while no session does. `remove` takes away its files and the log."""

    def __init__(self, remove: Callable[[], None]) -> None:
        self.is_enabled = False
        self._remove = remove
        self._lock = threading.Lock()
        self._kept: KeptBaseline | None = None
        self._timer: threading.Timer | None = None
        """Set while there may be something to remove."""

    def take(self) -> KeptBaseline | None:
        with self._lock:
            kept, self._kept = self._kept, None
        if kept and not kept.has_usable_connection():
            kept.connection.close()
            return None
        return kept

    def give(self, kept: KeptBaseline) -> None:
        """Its connection must hold no lock."""
        with self._lock:
            self._forget()
            self._kept = kept
            self._timer = threading.Timer(IDLE_SECONDS, self._expire)
            self._timer.daemon = True
            self._timer.start()

    def close(self) -> None:
        with self._lock:
            self.is_enabled = False
            if self._timer:
                self._forget()
                self._timer = None
                self._remove()

    def _expire(self) -> None:
        with self._lock:
            if self._kept and threading.current_thread() is self._timer:
                self._forget()
                try:
                    self._remove()
                except StoreError as error:
                    logger.warning("%s", error)

    def _forget(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._kept:
            self._kept.connection.close()
            self._kept = None


def read_settings(connection: Connection) -> str:
    return f"{fingerprints.roles_fingerprint(connection)} {value(connection, _SETTINGS)}"


def wake_log(connection: Connection) -> None:
    """Have the log record everything again. Do this first: it may give up until then."""
    if own_schema.is_usable(connection):
        set_idle(connection, OWN_SCHEMA, is_idle=False)


def has_usable_log(connection: Connection, baseline: Baseline) -> bool:
    """Whether the schema and the log are still those of the baseline."""
    catalog, log = baseline.checkpoint.catalog, baseline.checkpoint.log
    if log is None or fingerprints.fingerprint(connection) != catalog.fingerprint:
        return False
    return log.is_intact(connection) and log.size(connection) <= MAX_LOG_BYTES


def bring_up_to_date(connection: Connection, baseline: Baseline, scratch: Path) -> Baseline | None:
    """Durably add what was committed since the baseline. Return None if the log cannot tell."""
    before, folder = baseline.checkpoint, Path(baseline.folder)
    wake_log(connection)
    with one_snapshot(connection, lambda: all_tables(connection)), RowDiff(scratch) as rows:
        if not before.log or not baseline.versions or not has_usable_log(connection, baseline):
            return None
        versions = Versions.read(connection)
        if versions.server != baseline.versions.server:
            return None
        now = Checkpoint.read(connection, before.catalog, before.log)
        outdated = set(before.logged()) if is_small(baseline) else versions.doubted(baseline.versions, before.logged())
        outdated |= {oid for oid, checksum in now.checksums.items() if checksum != before.checksums[oid]}
        logged = {oid: layout for oid, layout in before.logged().items() if oid not in outdated}
        outdated |= before.log.read(connection, before.snapshot, logged, rows)
        sizes, appended = dict(baseline.sizes), dict(baseline.appended)
        for layout in rows.layouts():
            with (folder / str(layout.oid)).open("ab") as file:
                file.writelines(b"%d\t%b" % (count, line) for line, count in rows.lines(layout))
                appended[layout.oid] = file.tell() - sizes[layout.oid]
        outdated |= {oid for oid, size in appended.items() if size > MAX_APPENDED_BYTES}
        for oid in outdated:
            sizes[oid] = save_lines(connection, now.catalog.relations[oid], folder)
            appended.pop(oid, None)
        for oid in outdated | {layout.oid for layout in rows.layouts()}:
            sync(folder / str(oid))
        sequences = read_sequences(connection)
    return replace(baseline, checkpoint=now, sequences=sequences, sizes=sizes, appended=appended, versions=versions)
