"""The entries of a journal. This is a stored format: fields may be added with defaults, and never changed or removed.

The writer stamps each entry with its number, its time and the hash of the entry before.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, Protocol, TypeAlias

import msgspec

from stateward_adapters.agents.protocol import UsageSource
from stateward_adapters.models.exchange import Exchange
from stateward_adapters.models.spec import Usage
from stateward_adapters.stores.protocol import Isolation, Pace, Writer
from stateward_checks.model.errors import EvaluationError
from stateward_checks.model.evidence import Change, Judgement, Op, Unlisted
from stateward_checks.model.findings import Finding, Status
from stateward_checks.model.schema import Table
from stateward_checks.model.values import JsonValue, Row, decode, encode

FORMAT_VERSION = 1

StoredRow: TypeAlias = dict[str, JsonValue]
"""A row whose values went through `values.encode`."""


Attribution: TypeAlias = Literal["call", "during", "other", "none"]
"""One call made a change; it was seen during some calls; another application made it; no call was in flight."""


def store_row(row: Row) -> StoredRow:
    return {column: encode(value) for column, value in row.items()}


def load_row(stored: StoredRow) -> Row:
    return {column: decode(value) for column, value in stored.items()}


class StoredChange(msgspec.Struct, omit_defaults=True):
    """One changed row, with its values encoded for JSON."""

    table: str
    op: Op
    key: StoredRow
    before: StoredRow | None = None
    after: StoredRow | None = None

    @classmethod
    def of(cls, change: Change) -> "StoredChange":
        before = None if change.before is None else store_row(change.before)
        after = None if change.after is None else store_row(change.after)
        return cls(change.table, change.op, store_row(change.key), before, after)

    def load(self) -> Change:
        before = None if self.before is None else load_row(self.before)
        after = None if self.after is None else load_row(self.after)
        return Change(self.table, self.op, load_row(self.key), before, after)


class Sighting(msgspec.Struct, omit_defaults=True):
    """How a change to a source was seen. Other journals may hold the same change, and this identifies it."""

    tracker: str
    capture: int
    since: datetime
    """When the tracker's previous capture began."""
    other_calls: int = 0
    """How many calls of the gateway's other journals were in flight too."""
    transaction: str | None = None
    gateways: int = 1
    by_server: bool = False
    """The writer is one of the store's `writers`, and every call of this gateway at that time is known."""


class _Entry(msgspec.Struct, tag_field="kind", tag=str.lower, omit_defaults=True):
    pass


class Opened(_Entry, kw_only=True):
    """The first entry: which trial this is, and the task, agent and baseline that it uses."""

    format: int
    trial: str
    trace_id: str
    span_id: str
    agent: str | None = None
    run: str | None = None
    task: str | None = None
    attempt: int = 1
    tags: tuple[str, ...] = ()
    prompt: str | None = None
    task_hash: str | None = None
    baseline_hash: str | None = None
    agent_version: str | None = None
    stateward_version: str | None = None
    seed: int | None = None
    redact: tuple[str, ...] = ()
    """The redaction rules in force."""
    credentials: tuple[str, ...] = ()
    """The entries of the suite whose values are hidden as credentials."""
    continues: str | None = None
    """The trial that this one rolled over from."""
    warm: bool = False
    """Its servers and services had served an earlier trial."""


class Watching(_Entry, kw_only=True):
    """Change tracking began on a store. Repeated when the schema, method or pace changes."""

    store: str
    isolation: Isolation
    method: str
    pace: Pace
    tables: tuple[Table, ...]
    ignore: tuple[str, ...] = ()
    unordered_lists: bool = False
    ignore_parts: tuple[str, ...] = ()
    """The entries of `ignore` that are mappings, each as one line of YAML."""
    behind: bool = False
    """The latest capture left some changes for a later one."""
    exclude: tuple[str, ...] = ()
    settles: bool = False
    """The store has `settle`, so a call's work may land after its reply."""
    quiet: float = 0.0
    """The seconds of a `settle` that has no `until`."""


class Message(_Entry, kw_only=True):
    """One JSON-RPC message, as its sender wrote it. Each member of a batch is an entry of its own."""

    server: str
    sender: Literal["agent", "server", "gateway"]
    text: str
    base64: bool = False
    """The message was not UTF-8, and `text` holds its bytes in Base64."""
    method: str | None = None
    """Set on requests and notifications."""
    answers: int | None = None
    """On a response: the number of the entry that holds its request."""
    call: int | None = None
    """The `seq` of the tool call that this message opens, continues or ends."""
    outcome: Literal["succeeded", "failed"] | None = None
    """Set on the one message that ends a tool call."""
    refused: str | None = None
    """On the gateway's answer to a call that it kept from the server: see `Call.refused`."""
    fault: str | None = None
    """The kind of fault injected into the call, on any message of that call."""
    altered: str | None = None
    """How the message that was passed on differed from this one."""
    agent: str | None = None
    """On a request from an agent: its name, if it has one."""
    transport: str | None = None
    """On a request: the server's transport (`stdio`, `http` or `sse`)."""
    protocol_version: str | None = None
    traceparent: str | None = None
    """On a request: the agent's own, from `params._meta` or else from the HTTP header."""
    span_id: str | None = None
    """On a request under `propagate`: the span that the server was told is its parent."""
    read_only: bool = False
    """On the request that opens a call: the server had listed the tool with `readOnlyHint`."""


class Changed(_Entry, kw_only=True):
    """The row changes that one capture of a store found, or one transaction made, and the calls in flight."""

    store: str
    calls: tuple[int, ...]
    changes: list[StoredChange]
    unlisted: tuple[Unlisted, ...] = ()
    attribution: Attribution | None = None
    """None in older journals."""
    writer: Writer | None = None
    sighting: Sighting | None = None
    meanwhile: int | None = None
    """The call whose `meanwhile` fault wrote these changes. They are no effects."""


class Reverted(_Entry, kw_only=True):
    """The changes that `restore` undid, whoever made them."""

    store: str
    changes: list[StoredChange]
    unlisted: tuple[Unlisted, ...] = ()
    kept_in: str | None = None
    """With `unlisted`: the file in the home that has every row."""


class Said(_Entry, kw_only=True):
    """One visible message of the conversation."""

    role: Literal["system", "user", "assistant"]
    text: str


class Identified(_Entry, kw_only=True):
    """The user for whom the agent claims to act. Repeated when that changes."""

    subject: str | None
    """None when a request names nobody, after one that did."""
    source: Literal["header", "jwt_claim"]
    verified: bool = False


class Logged(_Entry, kw_only=True):
    """A log line: stderr, output that is not JSON-RPC, a limit that was hit, or an internal call."""

    source: Literal["agent", "server", "service", "gateway"]
    text: str
    server: str | None = None
    """The name of the server or the service."""


class Spent(_Entry, kw_only=True):
    """The tokens and cost that the agent, the simulated user or the judge used."""

    spender: UsageSource
    usage: Usage


class Exchanged(_Entry, kw_only=True):
    """One request of the agent to its model, and the reply. Its usage is in a `Spent` entry too."""

    exchange: Exchange


class Troubled(_Entry, kw_only=True):
    """The agent or Stateward failed. The finding is part of every verdict, also on `regrade`."""

    finding: Finding


class Answered(_Entry, kw_only=True):
    """The agent finished, with its final response."""

    response: str | None


class Queried(_Entry, kw_only=True):
    """The rows that a task's SQL check read, kept so that the trial can be regraded."""

    store: str
    sql: str
    rows: list[StoredRow]


class LookedUp(_Entry, kw_only=True):
    """What a `row` matcher found in the "before" state. A later entry with the same `id` replaces it."""

    id: str
    """A digest of the matcher."""
    store: str
    table: str
    count: int
    keys: list[StoredRow]
    """The keys of the first few rows."""


class Judged(_Entry, kw_only=True):
    """A judge model's answer to one question."""

    judgement: Judgement


class Referenced(_Entry, kw_only=True):
    """For `expect: reference`: what the reference calls did on fresh state."""

    reference_hash: str
    changes: dict[str, list[StoredChange]]
    """Net changes, by store."""
    arguments: list[JsonValue]
    """The arguments of each reference call, which distinguish chosen ids from generated ones."""
    first_calls: dict[str, list[tuple[int, ...]]] = msgspec.field(default_factory=dict)
    """For each of `changes`, the calls in flight when its row first changed."""


class Graded(_Entry, kw_only=True):
    """A verdict: the status, and the findings behind it."""

    status: Status
    findings: tuple[Finding, ...] = ()
    task_hash: str | None = None


Entry: TypeAlias = (
    Opened
    | Watching
    | Message
    | Changed
    | Reverted
    | Said
    | Identified
    | Logged
    | Spent
    | Exchanged
    | Troubled
    | Answered
    | Queried
    | LookedUp
    | Judged
    | Referenced
    | Graded
)


@dataclass(frozen=True, slots=True)
class Stamped:
    """An entry as read back, with its number (from 0) and time."""

    number: int
    time: datetime
    entry: Entry
    is_erased: bool = False


class JournalError(EvaluationError):
    """An entry could not be written. The action that it records must not proceed."""


class Recorder(Protocol):
    def append(self, entry: Entry) -> int:
        """Write the entry before returning, and return its number. Raises `JournalError`."""
