"""The MongoDB store, and its session on a trial's own copy or on the source."""

import contextlib
import re
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import islice

from stateward_adapters.stores.declared import with_declarations
from stateward_adapters.stores.failures import explained, problem_diagnosis
from stateward_adapters.stores.locks import claim_source
from stateward_adapters.stores.mirror import baseline_digest, recipe_digest
from stateward_adapters.stores.mongodb.building import require_buildable
from stateward_adapters.stores.mongodb.changes import EMPTY, Comparer
from stateward_adapters.stores.mongodb.commands import run_setup
from stateward_adapters.stores.mongodb.copies import Copies
from stateward_adapters.stores.mongodb.diagnosis import diagnose
from stateward_adapters.stores.mongodb.documents import decoded, row_of
from stateward_adapters.stores.mongodb.restore import SourceDatabase, require_restorable
from stateward_adapters.stores.mongodb.server import Server
from stateward_adapters.stores.mongodb.state import Reader, State, tables
from stateward_adapters.stores.protocol import (
    CallTool,
    Diagnosis,
    Session,
    StoreBusyError,
    StoreError,
    StoreSpec,
    Workspace,
)
from stateward_adapters.stores.server.store import warn_of_leftovers
from stateward_adapters.stores.sqlite.statements import query_rows
from stateward_adapters.stores.undo_log import FileUndoLog, UndoLogSession
from stateward_checks.model.errors import StatewardError, SuiteError
from stateward_checks.model.evidence import Change
from stateward_checks.model.ignore import is_ignored
from stateward_checks.model.schema import Schema, Table
from stateward_checks.model.task import SetupStep
from stateward_checks.model.values import Row


class MongodbStore:
    def __init__(self, spec: StoreSpec, workspace: Workspace) -> None:
        if spec.keys:
            raise SuiteError(f"store `{spec.name}` is MongoDB, whose key is always `_id`; remove `keys`", spec.place)
        self.recipe: str | None = None
        self._spec = spec
        self._workspace = workspace
        self._server = Server(spec.name, spec.url or "")
        self._copies = Copies(self._server, spec.exclude, workspace.durable)
        self._baseline: State | None = None
        self._proved: set[bytes] = set()
        self._source_reader: Reader | None = None
        self._source_lock = threading.Lock()
        self._source_writes: Counter[str] = Counter()

    @property
    def source_name(self) -> str:
        return self._server.source_name

    def prepare(self) -> str | None:
        if self._spec.isolation != "clone":
            claim_source(self._spec, self._workspace, self._server.identity)
        with self._server.explained("read the source"):
            self._server.require_supported()
            try:
                self._undo_log().recover()
            except StoreBusyError:
                return None
            reader = Reader(self._server.database(), self._spec.exclude)
            state = reader.read()
        if self._spec.isolation == "restore":
            require_restorable(self._spec.name, state)
        elif self._spec.isolation == "clone":
            self._source_reader = reader
            state = self._baseline = self._build_baseline(state)
        with_declarations(tables(state), self._spec)
        return None if self._spec.isolation == "observe" else _digest(state)

    def open(self, call_tool: CallTool) -> Session:
        if self._spec.isolation != "clone":
            return SourceSession(self._spec, self._workspace, self._server, self._proved)
        if self._baseline is None:
            raise StoreError(f"store `{self._spec.name}` is not prepared")
        with self._server.explained("make a copy"):
            return CopySession(self._spec, self._server, self._copies, self._baseline)

    def close(self) -> None:
        self._baseline = self._source_reader = None
        with contextlib.closing(self._server):
            self._copies.close()

    def diagnose(self) -> Iterator[Diagnosis]:
        yield from self._undo_log().diagnose()
        try:
            with self._server.explained("read the source"):
                yield from diagnose(self._spec, self._server)
            yield from warn_of_leftovers(False, self._copies.abandoned())
        except StatewardError as error:
            yield problem_diagnosis(self._spec.name, error)

    def clean(self) -> Iterable[str]:
        return [*self._undo_log().clean(), *self._copies.clean()]

    def source_fingerprint(self) -> str:
        return str(self._count_source_writes().total())

    def table_fingerprints(self) -> Mapping[str, str]:
        writes = self._count_source_writes()
        return {name: str(count) for name, count in writes.items() if not is_ignored(name, self._spec.ignore)}

    def _count_source_writes(self) -> Counter[str]:
        """The write counters alone would also move for a command that changes nothing."""
        reader = self._source_reader
        with self._source_lock, self._server.explained("read the source"):
            if reader is not None:
                before = reader.state
                changes = Comparer(reader.database, before).changes(before, reader.read())
                self._source_writes.update({change.table for change in changes})
            return self._source_writes.copy()

    def _build_baseline(self, source: State) -> State:
        require_buildable(self._spec.name, source)
        with explained(self._spec.name, "note its copies in the home"):
            self._copies.claim()
        if not self._spec.setup:
            return source
        self.recipe = recipe_digest(_digest(source), self._spec.setup)
        with self._server.explained("build the baseline"):
            reader = self._copies.create(source)
            try:
                for step in self._spec.setup:
                    run_setup(self._spec.name, reader.database, step, self._spec.exclude)
                return reader.read(everything=True)
            finally:
                self._copies.drop(reader.database.name)

    def _undo_log(self) -> FileUndoLog:
        return FileUndoLog(self._spec, self._workspace, SourceDatabase(self._server, self._spec.exclude))


def _digest(state: State) -> str:
    return baseline_digest((table, map(row_of, map(decoded, state[table.name].documents))) for table in tables(state))


class MongodbSession(UndoLogSession):
    address: Mapping[str, str]

    def __init__(self, spec: StoreSpec, server: Server, reader: Reader, undo_log: FileUndoLog | None) -> None:
        super().__init__(spec, undo_log)
        self.schema: Schema = {}
        self._server = server
        self._reader = reader
        self._state: State = {}
        self._comparer = Comparer(reader.database, {})

    @property
    def method(self) -> str:
        return "comparing the collections written to" if self._reader.has_counters else "comparing every document"

    def apply(self, step: SetupStep) -> None:
        excluded = () if self._spec.isolation == "clone" else self._spec.exclude
        with self._server.explained("run the setup"):
            run_setup(self._spec.name, self._reader.database, step, excluded)

    def begin(self) -> None:
        with self._server.explained("read the database"):
            self._state = self._reader.read()
        self._comparer = Comparer(self._reader.database, self._state)
        self.schema = with_declarations(tables(self._state), self._spec, check=False)

    def capture(self, *, final: bool = False) -> Iterator[Change]:
        with self._server.explained("read the database"):
            with contextlib.nullcontext() if final else self._pacer.timing():
                state = self._reader.read(everything=final)
            schema = with_declarations(tables(state), self._spec, check=False)
            if schema != self.schema:
                self.schema = schema
            yield from self._comparer.changes(self._state, state)
        self._state = state

    def query(self, sql: str, *, timeout: float, max_rows: int) -> Sequence[Row]:
        with self._server.explained("read the database"), explained(self._spec.name, "load documents for a query"):
            state = self._reader.read()
            named = [table for table in tables(state) if table.name.replace('"', '""').lower() in sql.lower()]
            loaded = [(_for_sqlite(table, sql), map(_sqlite_row, state[table.name].documents)) for table in named]
            return query_rows(self._spec.name, loaded, sql, timeout=timeout, max_rows=max_rows)

    def read_columns(self, table: str, columns: Sequence[str], *, timeout: float, max_rows: int) -> Sequence[Row]:
        with self._server.explained(f"read the collection `{table}`"):
            documents = self._reader.read().get(table, EMPTY).documents
        rows = (row_of(decoded(raw)) for raw in islice(documents, max_rows))
        return [{name: row.get(name) for name in columns} for row in rows]

    def put_back(self) -> Iterable[Change]:
        return ()


def _for_sqlite(table: Table, sql: str) -> Table:
    """SQLite ignores case in names. Of fields that differ only so, keep the one that the query spells."""
    columns = sorted(table.columns, key=lambda column: bool(re.search(rf"\b{re.escape(column.name)}\b", sql)))
    kept = {column.name.lower(): column for column in columns}
    return replace(table, columns=tuple(column for column in table.columns if kept[column.name.lower()] is column))


def _sqlite_row(raw: bytes) -> Row:
    row = row_of(decoded(raw))
    return {name: cell.isoformat() if isinstance(cell, datetime) else cell for name, cell in row.items()}


class CopySession(MongodbSession):
    def __init__(self, spec: StoreSpec, server: Server, copies: Copies, baseline: State) -> None:
        super().__init__(spec, server, copies.create(baseline), None)
        self.address = server.address(self._reader.database.name)
        self._copies: Copies | None = copies

    def was_read(self) -> bool:
        with self._server.explained("read its counters"):
            return self._reader.was_used()

    def close(self) -> None:
        copies, self._copies = self._copies, None
        if copies is not None:
            copies.drop(self._reader.database.name)


class SourceSession(MongodbSession):
    def __init__(self, spec: StoreSpec, workspace: Workspace, server: Server, proved: set[bytes]) -> None:
        self._source = SourceDatabase(server, spec.exclude)
        undo_log = FileUndoLog(spec, workspace, self._source)
        super().__init__(spec, server, Reader(server.database(), spec.exclude), undo_log)
        self.address = server.address()
        self._proved = proved

    def hold(self, *, graded: bool) -> None:
        super().hold(graded=graded)
        if self._has_undo_data:
            self._source.prove(self._proved)
            self._reader.state = self._source.saved

    def apply(self, step: SetupStep) -> None:
        if not self._has_undo_data:
            raise StoreError(f"store `{self._spec.name}`: a setup can only run in a trial that is undone afterwards")
        super().apply(step)

    def put_back(self) -> Iterable[Change]:
        return self._restore(stays_pending=False)

    def rewind(self) -> Iterable[Change]:
        return self._restore(stays_pending=True)

    @property
    def _has_undo_data(self) -> bool:
        return self._undo_log is not None and self._undo_log.undo_data is not None

    def _restore(self, *, stays_pending: bool) -> Iterable[Change]:
        if self._undo_log is None or not self._has_undo_data:
            return ()
        self._undo_log.restore(stays_pending=stays_pending)
        return self._source.undone
