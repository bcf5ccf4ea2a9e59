"""An audit's question and its answer: who changed or read what, when, for whom and by which call."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime

from stateward.record.format.entries import Attribution
from stateward.record.results.models import SCHEMA_VERSION
from stateward_adapters.stores.protocol import Writer
from stateward_checks.model.evidence import Op
from stateward_checks.model.values import JsonValue


@dataclass(frozen=True, slots=True)
class AuditCall:
    seq: int
    server: str
    tool: str
    arguments: JsonValue
    is_error: bool
    subject: str | None
    refused: str | None
    agent: str | None = None
    verified: bool = False
    trial: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Occurrence:
    time: datetime
    trial: str
    entry: int
    """The number of the journal entry that holds it."""
    run: str | None
    task: str | None
    agent: str | None
    subject: str | None
    """For whom the agent acted. Like `agent`, a change has it only if all its calls share it."""
    verified: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class CallEvent(Occurrence):
    call: AuditCall
    result: JsonValue = None
    error: JsonValue = None
    rows: int = 0
    """How many changes list it among their calls."""
    captured: bool = True
    """If False, it may have made changes that are not in the record yet, or never will be."""


@dataclass(frozen=True, slots=True, kw_only=True)
class AuditEvent(Occurrence):
    """One write, as one capture of a store found it."""

    store: str
    isolation: str | None
    table: str
    op: Op
    key: dict[str, JsonValue]
    before: dict[str, JsonValue] | None = None
    after: dict[str, JsonValue] | None = None
    attribution: Attribution
    writer: Writer | None = None
    calls: tuple[AuditCall, ...]
    undone: bool = False
    """It was reversed within the trial, or it is the write that reversed another."""
    reverted: bool = False
    """Stateward restored the store when the trial ended."""
    ignored: bool = False
    """The store's `ignore` keeps its table out of verdicts."""
    false_read_only: bool = False
    """Its one call is to a tool that is marked read-only."""
    maybe_false_read_only: bool = False
    """In place of `false_read_only`, if it could be the work that another call had queued."""
    meanwhile: bool = False
    """A `meanwhile` fault made it, as someone else."""
    unlisted: int = 0
    """If not 0, this event represents that many rows, which were counted and not kept. Any row may be among them."""


@dataclass(frozen=True, slots=True)
class Query:
    table: str | None = None
    """`table` or `store.table`, in any case."""
    key: Mapping[str, JsonValue] = field(default_factory=dict)
    """All or some columns of a key. In a table with no key, any columns. The column "" is any of them."""
    tool: str | None = None
    """`tool` or `server.tool`."""
    agent: str | None = None
    subject: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    calls: bool = False
    """List every call, and not only changes."""
    mentions: str | None = None
    """A value in a call's arguments or result, or in a changed row."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Audit:
    schema_version: int = SCHEMA_VERSION
    intact: bool = True
    """The trials that were read have their hashes and seals, and the index has found no damage elsewhere."""
    problems: tuple[str, ...] = ()
    open_trials: tuple[str, ...] = ()
    """The trials of these changes that are not sealed yet."""
    uncaptured: tuple[str, ...] = ()
    """The trials with calls whose changes have not been captured."""
    hints: tuple[str, ...] = ()
    """The nearest names or what was listed instead, when nothing matches as asked, and what a bundle leaves out."""
    pruned_before: datetime | None = None
    more: bool = False
    """A limit left older changes out."""
    changes: tuple[AuditEvent, ...] = ()
    """The newest first."""
    calls: tuple[CallEvent, ...] = ()
    """The newest first. Without `calls` or `mentions`, only a tool's calls that changed nothing."""


def read_key(texts: Iterable[str]) -> dict[str, str]:
    """Parse a row's key as typed: `42`, `id=42`, or `region=eu, code=7`. Raises ValueError."""
    key: dict[str, str] = {}
    # A comma belongs to the value unless a column's name follows it.
    for pair in (pair for text in texts for pair in re.split(r",(?=[\w -]+=)", text)):
        column, equals, value = pair.partition("=")
        column = column.strip()
        if not equals:
            column, value = "", pair
        elif not column:
            raise ValueError(f"`{pair}` names no column; write it as id=42, or as region=eu,code=7")
        if key.setdefault(column, value) != value:
            given = f"`{column}`" if column else "a key"
            raise ValueError(f"{given} is given twice; ask for one row at a time")
    return key
