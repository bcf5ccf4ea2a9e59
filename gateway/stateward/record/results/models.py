"""Results as users read them: `--json`, `show --json`, `/v1` and the Python API. Fields are only ever added."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime

from stateward.record.format.entries import Attribution
from stateward_adapters.models.spec import ApiName, Usage
from stateward_checks.grading.tool_results import ToolError
from stateward_checks.model.evidence import Judgement, Op, Unlisted
from stateward_checks.model.findings import Cause, Finding, Status
from stateward_checks.model.values import JsonValue
from stateward_checks.stats.metrics import Figures

SCHEMA_VERSION = 1


@dataclass(frozen=True, slots=True)
class Actor:
    agent: str | None
    subject: str | None = None
    source: str | None = None
    verified: bool = False


@dataclass(frozen=True, slots=True)
class Provenance:
    task_hash: str | None = None
    baseline_hash: str | None = None
    tools_hash: str | None = None
    agent_version: str | None = None
    tools: dict[str, str] = field(default_factory=dict)
    """A digest of each tool's definition that the agent was shown, by `server.tool`."""


@dataclass(frozen=True, slots=True)
class CallResult:
    seq: int
    server: str
    tool: str
    arguments: JsonValue
    is_error: bool
    started_at: datetime
    ended_at: datetime | None
    result: JsonValue = None
    error: JsonValue = None
    refused: str | None = None
    fault: str | None = None
    agent: str | None = None
    subject: str | None = None
    verified: bool = False
    false_read_only: bool = False
    """Its tool is marked read-only, and rows changed while it alone was in flight. No verdict depends on this."""
    maybe_false_read_only: bool = False
    """In place of `false_read_only`, if those changes could be the work that another call had queued."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelCallResult:
    """One request of the agent to its model. `request` and `reply` are None without `record_model`."""

    seq: int
    model: str | None
    """The name that the provider answered with, or else the requested one."""
    requested_model: str | None
    api: ApiName
    started_at: datetime
    ended_at: datetime
    usage: Usage
    error: str | None = None
    request: dict[str, JsonValue] | None = None
    """Without the first `repeated_messages` and the `repeated_members`, which are in the call that it `continues`."""
    reply: dict[str, JsonValue] | None = None
    continues: int | None = None
    repeated_messages: int = 0
    repeated_members: tuple[str, ...] = ()
    too_large: bool = False
    """The request and the reply were left out."""


@dataclass(frozen=True, slots=True)
class EffectResult:
    """An effect with its values as plain JSON."""

    store: str
    table: str
    op: Op
    key: dict[str, JsonValue]
    before: dict[str, JsonValue] | None
    after: dict[str, JsonValue] | None
    calls: tuple[int, ...]
    attribution: Attribution | None = None
    """That of all the writes behind it, or `during` if theirs differ."""
    agent: str | None = None
    subject: str | None = None
    """Like `agent`, set only if all those writes share it."""
    verified: bool = False


@dataclass(frozen=True, slots=True)
class Utterance:
    role: str
    content: str
    time: datetime


@dataclass(frozen=True, slots=True)
class StoreCoverage:
    isolation: str
    method: str
    pace: str
    ignore: tuple[str, ...] = ()
    unlisted: tuple[Unlisted, ...] = ()
    exclude: tuple[str, ...] = field(default=(), kw_only=True)


@dataclass(frozen=True, slots=True)
class Coverage:
    """What the record does and does not show."""

    stores: dict[str, StoreCoverage] = field(default_factory=dict)
    redact: tuple[str, ...] = ()
    credentials: tuple[str, ...] = ()
    """The entries of the suite whose values are hidden as credentials."""


@dataclass(frozen=True, slots=True)
class Regrade:
    """A verdict that was added later. The trial's own `status` does not change."""

    time: datetime
    status: Status
    findings: tuple[Finding, ...]
    task_hash: str | None


@dataclass(frozen=True, slots=True)
class Note:
    time: datetime
    author: str
    text: str


@dataclass(frozen=True, slots=True, kw_only=True)
class TrialResult:
    schema_version: int = SCHEMA_VERSION
    id: str
    run: str | None = None
    task: str | None = None
    attempt: int = 1
    tags: tuple[str, ...] = ()
    status: Status
    reward: int | None
    """1 for a pass, 0 for a failure, and None otherwise: an error is never a reward of 0."""
    interrupted: bool = False
    """A crash or Ctrl-C cut it short. Its status is `error`, and it counts as no attempt of its run."""
    erased: bool = False
    """`erase` removed values from its journal. Its verdict is from before that."""
    warm: bool = False
    """Its servers and services had served an earlier trial."""
    response: str | None = None
    started_at: datetime
    ended_at: datetime | None
    """None while the trial is open."""
    trace_id: str
    usage: Usage = field(default_factory=Usage)
    user_usage: Usage = field(default_factory=Usage)
    judge_usage: Usage = field(default_factory=Usage)
    actor: Actor
    """What all of `actors` have in common."""
    actors: tuple[Actor, ...] = ()
    provenance: Provenance = field(default_factory=Provenance)
    coverage: Coverage = field(default_factory=Coverage)
    messages: tuple[Utterance, ...] = ()
    calls: tuple[CallResult, ...] = ()
    model_calls: tuple[ModelCallResult, ...] = ()
    effects: tuple[EffectResult, ...] = ()
    schema_changes: tuple[EffectResult, ...] = ()
    undone: tuple[EffectResult, ...] = ()
    meanwhile: tuple[EffectResult, ...] = ()
    """What `meanwhile` faults wrote as someone else."""
    findings: tuple[Finding, ...] = ()
    cause: Cause | None = None
    """Why it failed. None unless `status` is `fail`."""
    cause_call: int | None = None
    """The `seq` of the call at which the cause arose."""
    claimed_success: bool | None = None
    """Model-judged, under `claims`: whether a failed trial's response claimed success."""
    tool_errors: tuple[ToolError, ...] = ()
    judgements: tuple[Judgement, ...] = ()
    regrades: tuple[Regrade, ...] = ()
    notes: tuple[Note, ...] = ()

    @property
    def passed(self) -> bool:
        return self.status == "pass"

    @property
    def false_read_only_calls(self) -> dict[str, list[int]]:
        """The `seq` of each call that is `false_read_only`, by `server.tool`."""
        return _by_tool(call for call in self.calls if call.false_read_only)

    @property
    def maybe_false_read_only_calls(self) -> dict[str, list[int]]:
        return _by_tool(call for call in self.calls if call.maybe_false_read_only)

    def explain(self) -> str:
        """Return the verdict and its reasons as plain text."""
        heading = f"{self.task or 'trial'} attempt {self.attempt}: {self.status} (trial {self.id})"
        return "\n".join([heading, *(f"  {finding.kind}: {finding.message}" for finding in self.findings)])


@dataclass(frozen=True, slots=True, kw_only=True)
class StrayWrite:
    """A write that landed between a run's trials, or before a trial's first call. It was reverted."""

    store: str
    table: str
    op: Op
    key: dict[str, JsonValue] = field(default_factory=dict)
    before: dict[str, JsonValue] | None = None
    after: dict[str, JsonValue] | None = None
    count: int = 1
    """More than 1 for rows that were only counted."""
    time: datetime
    after_trial: str | None
    """The trial before it, passing over those that made no call."""
    settle: float | None
    """The `settle` with which that trial would have seen it."""


@dataclass(frozen=True, slots=True)
class GateResult:
    met: bool
    reasons: tuple[str, ...]
    """Why it was not met."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RunResult:
    schema_version: int = SCHEMA_VERSION
    id: str
    agent: str | None
    started_at: datetime
    ended_at: datetime | None
    stopped: str | None = None
    """Why the run ended before every attempt was made."""
    planned: int | None = None
    """The number of trials that it set out to make. None for a run that named no tasks."""
    gate: GateResult | None = None
    """None unless `stateward run` checked one."""
    summary: Figures
    by_task: dict[str, Figures]
    by_tag: dict[str, Figures]
    trials: tuple[TrialResult, ...]
    """The trials that ended, by task and attempt."""
    interrupted: tuple[str, ...] = ()
    """The ids of trials that were cut short. They stay in the audit trail, and count in no figure."""
    tool_errors: tuple[ToolError, ...] = ()
    stray_writes: tuple[StrayWrite, ...] = ()
    changed_sources: tuple[str, ...] = ()
    """The stores under `clone` whose source changed while the run went on."""


def _by_tool(calls: Iterable[CallResult]) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for call in calls:
        found.setdefault(f"{call.server}.{call.tool}", []).append(call.seq)
    return found
