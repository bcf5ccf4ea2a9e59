"""What happened in a trial: the calls, and the changes captured from each store."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Literal, Protocol, TypeAlias

from stateward_checks.model.documents import MemberPath
from stateward_checks.model.findings import Finding
from stateward_checks.model.schema import Schema, Table
from stateward_checks.model.values import JsonValue, Row

Op: TypeAlias = Literal["insert", "update", "delete", "create", "alter", "drop"]
SCHEMA_OPS: tuple[Op, ...] = ("create", "alter", "drop")


@dataclass(frozen=True, slots=True)
class Change:
    """One row that differs between two captures of a store. `before` and `after` are whole rows.

    A change of schema has one of `SCHEMA_OPS`, the object's name as `table`, no key, and `{"definition": text}` rows.
    """

    table: str
    op: Op
    key: Row
    before: Row | None
    after: Row | None


@dataclass(frozen=True, slots=True)
class Unlisted:
    """Changes past `limits.diff_rows`, which are counted and not kept."""

    table: str
    op: Op
    count: int
    columns: tuple[str, ...] = ()
    """The columns that each of these updates changed. Empty when that is not known."""


@dataclass(frozen=True, slots=True)
class Step:
    """The changes that one capture of a store found, and the calls in flight since the previous one."""

    store: str
    calls: tuple[int, ...]
    changes: Sequence[Change]
    unlisted: Sequence[Unlisted] = ()
    other_writes: int = 0
    """How many writes of `meanwhile` faults came before it. Those are no steps."""
    after_call: int | None = None
    """With no call in flight: the latest call that changed any row, such as a queue's, or else the latest call."""


@dataclass(frozen=True, slots=True)
class Effect:
    """One net change to one row (or to one object of the schema) over a whole trial."""

    store: str
    table: str
    op: Op
    key: Row
    before: Row | None
    after: Row | None
    calls: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Call:
    """One tool call. The rounds of a multi-round-trip request, or of an MCP task, are one call."""

    seq: int
    server: str
    tool: str
    arguments: JsonValue
    started_at: datetime
    ended_at: datetime | None = None
    """None when the call never got a final result."""
    succeeded: bool = False
    """The server's final result was complete and not `isError`, whatever the agent was shown."""
    result: JsonValue = None
    """The server's `CallToolResult`, if it sent one."""
    error: JsonValue = None
    """The JSON-RPC error object, if the call ended in one."""
    refused: str | None = None
    """Why the gateway did not forward it: `forbidden`, `hidden`, `max_calls`, `unverified` or `unavailable`."""
    fault: str | None = None
    ended_before: int | None = None
    """The `seq` that the next call would have got when this one ended: it orders calls without trusting a clock."""
    read_only: bool = False
    """Its server listed the tool with `readOnlyHint`."""

    @property
    def is_error(self) -> bool:
        """For Python checks, under the name that results use."""
        return not self.succeeded


class RowTest(Protocol):
    def holds(self, row: Row, table: Table | None) -> bool | None:
        """None when that cannot be told, as with a redacted value."""


@dataclass(frozen=True, slots=True)
class IgnoredRows:
    """`{table, where}` under a store's `ignore`."""

    text: str
    """The entry in one line of YAML, as records and messages show it."""
    table: str
    where: RowTest = field(compare=False)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class IgnoredMember:
    """`{table, column, path}` under a store's `ignore`."""

    text: str
    table: str
    column: str
    path: MemberPath

    def __str__(self) -> str:
        return self.text


IgnoredPart: TypeAlias = IgnoredRows | IgnoredMember


@dataclass(frozen=True, slots=True)
class StoreShape:
    """What grading knows of a store. The schema holds every table and column that existed at any step."""

    schema: Schema
    ignore: tuple[str | IgnoredPart, ...] = ()
    """Text is a glob for tables or columns."""
    unordered_lists: bool = False
    """Lists of scalars inside a cell are compared in any order."""
    exclude: tuple[str, ...] = field(default=(), kw_only=True)
    """Globs of tables that were not watched, and so are not in the schema."""


@dataclass(frozen=True, slots=True)
class Judgement:
    """A judge model's answer to one rubric."""

    question: str
    answer: bool
    reasons: str
    model: str


@dataclass(frozen=True, slots=True)
class Lookup:
    """What a `row` matcher found in the "before" state: how many rows, and the keys of the first few."""

    store: str
    table: str
    count: int
    keys: Sequence[Row]


@dataclass(frozen=True, slots=True)
class Evidence:
    stores: Mapping[str, StoreShape] = field(default_factory=dict)
    steps: Sequence[Step] = ()
    calls: Sequence[Call] = ()
    response: str | None = None
    queries: Mapping[tuple[str, str], Sequence[Row]] = field(default_factory=dict)
    """The rows of each query on the final state, by store and SQL."""
    judgements: Sequence[Judgement] = ()
    problems: Sequence[Finding] = ()
    """Findings that arose outside this package: agent failures, broken stores and servers, Python checks."""
    redacted: bool = False
    """Values come from a record, so some may be `values.REDACTED` markers. A verdict that needs one is an error."""
    input_schemas: Mapping[str, JsonValue] = field(default_factory=dict)
    """By tool, where Stateward made the calls itself. No verdict depends on them."""
    started_at: datetime | None = None
    duration: timedelta = timedelta()
    """From the start to the last message or change."""
    lookups: Mapping[str, Lookup] = field(default_factory=dict)
    """By `matching.lookups.lookup_id`."""
