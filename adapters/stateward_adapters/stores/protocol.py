"""The interface that a store implements.

Methods block. The gateway calls them from worker threads, one at a time for each session.

A store's lifecycle is `prepare`, any number of sessions, `close`. A session's is:

    open ─► (servers start) ─► hold ─► apply(setup)* ─► begin ─► capture* ─► query* ─► put_back ─► close

`close` may come at any point. A state that cannot be read raises `StoreError`;
it is never reported as "nothing changed".
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal, Protocol, TypeAlias

from stateward_adapters.stores.outbound.spec import Outbound
from stateward_adapters.template import Template, placeholders_of
from stateward_checks.model.errors import NOWHERE, EvaluationError, Place
from stateward_checks.model.evidence import Change, IgnoredPart, StoreShape
from stateward_checks.model.schema import Schema
from stateward_checks.model.task import SetupStep, Sql, ToolCall
from stateward_checks.model.values import JsonValue, Row

Isolation: TypeAlias = Literal["clone", "restore", "observe"]

FileFormat: TypeAlias = Literal["json", "jsonl", "csv"]

Pace: TypeAlias = Literal["around_calls", "after_calls", "at_end"]
"""When a capture is affordable: before and after each call, after each, or only at the end."""


class StoreError(EvaluationError):
    """A store could not be reached, read or restored. It gives the cause and the fix, and no password."""


class NoSourceError(StoreError):
    """The store's file or folder does not exist. A service waits for it; a run reports it."""

    def __init__(self, message: str, path: Path) -> None:
        super().__init__(message)
        self.path = path


class StoreBusyError(StoreError):
    """Another trial, perhaps of another process, holds the store."""


class ServerNeededError(StoreError):
    """The operation needs a tool call, which only a session can make."""


@dataclass(frozen=True, slots=True)
class Command:
    argv: tuple[str, ...]
    timeout: float = 60.0
    templates: tuple[Template, ...] = ()
    """Set if it names a trial's own copy or service. Each trial then makes `argv` from them."""


@dataclass(frozen=True, slots=True)
class Until:
    """A store's `settle.until`. It holds when the command exits 0, or the query returns no rows."""

    command: tuple[Template, ...] = ()
    sql: Template | None = None
    env: Mapping[str, Template] = field(default_factory=dict, repr=False)
    """Replaces the inherited variables that would lead the command to a clone's source."""

    @property
    def templates(self) -> tuple[Template, ...]:
        return (self.sql,) if self.sql else self.command


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A command or a tool that gives `{"table": [rows]}`."""

    source: Command | ToolCall
    json_path: str | None = None
    """The location of the tables in the answer, as dotted keys."""


@dataclass(frozen=True, slots=True)
class Writer:
    """The database session that made a change, and the time of it by the database's clock."""

    role: str
    application: str
    time: datetime


@dataclass(frozen=True, slots=True)
class Writers:
    """How the suite's own servers connect to a database. An empty list allows any name."""

    roles: tuple[str, ...] = ()
    applications: tuple[str, ...] = ()

    def include(self, writer: Writer) -> bool:
        has_role = not self.roles or writer.role in self.roles
        return has_role and (not self.applications or writer.application in self.applications)


@dataclass(frozen=True, slots=True)
class Transaction:
    id: str
    """The same for every gateway that reads this database."""
    writer: Writer
    earliest: float
    latest: float
    """Its writes were made between these two values of `time.monotonic`."""
    gateways: int = 1
    """How many gateways may have had calls in flight."""
    began: float = math.inf
    """It was open by this value of `time.monotonic`."""


@dataclass(frozen=True, slots=True)
class StoreSpec:
    """One entry under `stores`. Exactly one of `url`, `path`, `snapshot` and `outbound` is set."""

    name: str
    folder: Path
    """The suite's folder, where relative paths and commands start."""
    url: str | None = field(default=None, repr=False)
    path: Path | None = None
    format: FileFormat | None = field(default=None, kw_only=True)
    """Set if `path` is a file of records, and not a folder."""
    snapshot: Snapshot | None = None
    outbound: Outbound | None = field(default=None, kw_only=True)
    reset: Command | ToolCall | None = None
    teardown: Command | ToolCall | None = field(default=None, kw_only=True)
    """Frees the resources that a task's setup of a snapshot store allocated."""
    isolation: Isolation = "clone"
    setup: tuple[Sql, ...] = ()
    ignore: tuple[str, ...] = ()
    """Applied by grading. A store reports ignored changes too, for `forbid` and `restore`."""
    exclude: tuple[str, ...] = field(default=(), kw_only=True)
    """Globs of tables that are never read, watched or restored. Only some built-in stores take it."""
    ignore_parts: tuple[IgnoredPart, ...] = field(default=(), kw_only=True)
    """The entries of `ignore` that name some rows of a table, or a member of a JSON value."""
    keys: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    generated: tuple[str, ...] = ()
    unordered_lists: bool = False
    settle: float = 0.0
    """The quiet time, in seconds."""
    settle_timeout: float | None = field(default=None, kw_only=True)
    until: Until | None = field(default=None, kw_only=True)
    reuse: bool = False
    triggers: bool = False
    writers: Writers | None = field(default=None, kw_only=True)
    foreign_writes: bool = field(default=False, kw_only=True)
    """Whether a trial may write to other databases, through foreign tables, dblink and the like."""
    options: Mapping[str, JsonValue] = field(default_factory=dict, kw_only=True, repr=False)
    """Settings of a third-party store, which validates them itself. They may hold credentials."""
    place: Place = NOWHERE

    def shape(self, schema: Schema) -> StoreShape:
        """The store as grading sees it, with all of `ignore`."""
        return StoreShape(schema, (*self.ignore, *self.ignore_parts), self.unordered_lists, exclude=self.exclude)

    @property
    def is_reached_by_name(self) -> bool:
        return self.outbound is not None and self.outbound.serves_hosts

    @property
    def actions(self) -> list[Command | ToolCall]:
        """Its snapshot, reset and teardown actions, where they are set."""
        return [each for each in (self.snapshot and self.snapshot.source, self.reset, self.teardown) if each]

    @property
    def snapshot_placeholders(self) -> set[str]:
        """What the commands of a snapshot store name of a trial's own copies and services."""
        commands = [action for action in self.actions if isinstance(action, Command)]
        return placeholders_of(template for command in commands for template in command.templates)


@dataclass(frozen=True, slots=True)
class Workspace:
    """Where a store may keep files. Both folders exist and are private."""

    scratch: Path
    """For copies. It is removed when this process ends, or by `clean` after a crash."""
    durable: Path
    """For what must survive a crash, such as undo data. All processes of one home share it."""
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Environment variables for the commands that a store runs."""
    sources: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    """Store names by the identity of their source. Each store adds its own in `prepare`."""


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """One line of `stateward doctor`."""

    level: Literal["ok", "warning", "problem"]
    message: str
    cure: str | None = None
    unsettled: bool = False
    """A restore is pending and `prepare` would run it, so a read-only caller must stop here."""


CallTool: TypeAlias = Callable[[ToolCall], JsonValue]
"""Calls the trial's own server, unseen by the agent. Returns the `CallToolResult`, or raises."""


class Session(Protocol):
    """One trial's use of a store: its own copy under `clone`, otherwise the source."""

    @property
    def address(self) -> Mapping[str, str]:
        """The values of `${stores.NAME.*}` (`url`, `path`, `host`...), known from the start."""

    @property
    def schema(self) -> Schema:
        """The tables as of `begin` or the latest `capture`. It is a new object only when they changed."""

    @property
    def method(self) -> str:
        """How changes are being found, in a few words for the record."""

    @property
    def pace(self) -> Pace: ...

    def hold(self, *, graded: bool) -> None:
        """Lock the store without waiting, or raise `StoreBusyError`. A copy is always free.

        A graded hold excludes every other, across processes too. Under `restore` it first recovers
        from any crashed trial, then makes undo data durable. An ungraded hold is never restored.
        """

    def apply(self, step: SetupStep) -> None:
        """Run one step of a task's setup. An invalid step raises `SuiteError` with its place."""

    def begin(self) -> None:
        """Record the "before" state."""

    def capture(self, *, final: bool = False) -> Iterator[Change]:
        """Yield the committed net changes since `begin` or the last capture. The caller reads all.

        It never waits long for another connection's lock, and never blocks a server. A `final`
        capture may check more thoroughly than one between calls.
        """

    def writing(self) -> bool:
        """Whether another connection is seen to hold writes that it has not committed."""

    def query(self, sql: str, *, timeout: float, max_rows: int) -> Sequence[Row]:
        """Run a query that cannot write. Exceeding `max_rows` or `timeout` seconds is an error."""

    def put_back(self) -> Iterable[Change]:
        """Undo every write since a graded `hold` under `restore`, and return the undone changes.

        The restore is complete on return, even if they are not read. In other cases, do nothing.
        """

    def close(self) -> None:
        """Run any pending restore, unlock the store, and remove or recycle the copy. Safe to repeat."""


class Store(Protocol):
    def prepare(self) -> str | None:
        """Connect to the source, build the baseline, and return a digest of it if one is known.

        Equal rows and schema give an equal digest in any process, so that runs can be compared.
        """

    def open(self, call_tool: CallTool) -> Session:
        """Create a session, and under `clone` its copy. Called from several threads at once."""

    def close(self) -> None:
        """Remove the baseline and any copy that is left. Safe to repeat, and without `prepare`."""

    def diagnose(self) -> Iterable[Diagnosis]:
        """Check access and privileges, changing nothing. Works without `prepare`."""

    def clean(self) -> Iterable[str]:
        """Restore the source and remove what dead processes left. Return a line for each action."""


StoreFactory: TypeAlias = Callable[[StoreSpec, Workspace], Store]
"""What an entry point in the group `stateward.stores` names. The entry point's name is the URL scheme."""
