"""What the index knows of runs and trials without opening a journal."""

from dataclasses import dataclass, field, replace
from datetime import datetime

from stateward.record.results.models import GateResult, StrayWrite, TrialResult
from stateward.record.results.runs import UNKNOWN_TASK, RunPlan, attempt_of
from stateward_adapters.models.spec import Usage
from stateward_checks.grading.tool_results import ToolError
from stateward_checks.model.findings import Finding, Status
from stateward_checks.stats.metrics import Attempt, Figures

MAX_FINDINGS = 50
MAX_TOOL_ERRORS = 50


@dataclass(frozen=True, slots=True, kw_only=True)
class TrialSummary:
    id: str
    run: str | None = None
    task: str | None = None
    attempt: int = 1
    tags: tuple[str, ...] = ()
    agent: str | None = None
    subject: str | None = None
    verified: bool = False
    actors: int = 1
    status: Status
    interrupted: bool = False
    started_at: datetime
    ended_at: datetime | None = None
    """None while the trial is open. Until then, only what its first entry says is filled in."""
    calls: int = 0
    effects: int = 0
    usage: Usage = field(default_factory=Usage)
    findings: tuple[Finding, ...] = ()
    """The first `MAX_FINDINGS`, without `expected` and `actual`."""
    tool_errors: tuple[ToolError, ...] = ()
    """The commonest `MAX_TOOL_ERRORS`. A damaged trial has none: an unreadable answer is no error of its tool."""
    false_read_only_calls: dict[str, list[int]] = field(default_factory=dict)
    maybe_false_read_only_calls: dict[str, list[int]] = field(default_factory=dict)
    counts_as: Attempt | None = None
    """None when it does not count as an attempt of its run."""
    damage: str | None = None

    @property
    def listed_task(self) -> str | None:
        """Its task, or the name under which a damaged trial is counted."""
        return self.task or (UNKNOWN_TASK if self.counts_as else None)

    @classmethod
    def of(cls, trial: TrialResult, damage: str | None = None) -> "TrialSummary":
        return cls(
            id=trial.id,
            run=trial.run,
            task=trial.task,
            attempt=trial.attempt,
            tags=trial.tags,
            agent=trial.actor.agent,
            subject=trial.actor.subject,
            verified=trial.actor.verified,
            actors=len(trial.actors),
            status=trial.status,
            interrupted=trial.interrupted,
            started_at=trial.started_at,
            ended_at=trial.ended_at,
            calls=len(trial.calls),
            effects=len(trial.effects) + len(trial.schema_changes),
            usage=trial.usage,
            findings=tuple(replace(each, expected=None, actual=None) for each in trial.findings[:MAX_FINDINGS]),
            tool_errors=() if damage else trial.tool_errors[:MAX_TOOL_ERRORS],
            false_read_only_calls=trial.false_read_only_calls,
            maybe_false_read_only_calls=trial.maybe_false_read_only_calls,
            counts_as=attempt_of(trial),
            damage=damage,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class RunListing:
    id: str
    agent: str | None = None
    started_at: datetime
    ended_at: datetime | None = None
    stopped: str | None = None
    tasks: int = 0
    """The number planned, like `repeats`."""
    repeats: int = 1
    trials: int = 0
    """The attempts that count: `passed`, `failed` and `errors` together."""
    passed: int = 0
    failed: int = 0
    errors: int = 0
    running: bool = False
    """A live process has it open. A run that has not ended and is not running was killed."""
    damaged: int = 0
    """The number of damaged records: its trials' and its own."""

    @property
    def planned(self) -> int | None:
        return self.tasks * self.repeats or None


@dataclass(frozen=True, slots=True, kw_only=True)
class RunSummary:
    """Like a `RunResult`, with summaries in place of whole trials."""

    id: str
    agent: str | None
    started_at: datetime
    ended_at: datetime | None
    stopped: str | None
    summary: Figures
    by_task: dict[str, Figures]
    by_tag: dict[str, Figures]
    stray_writes: tuple[StrayWrite, ...]
    changed_sources: tuple[str, ...]
    trials: tuple[TrialSummary, ...]
    """The trials that ended, by task and attempt."""
    unfinished: tuple[TrialSummary, ...]
    """The trials that are open or were interrupted."""
    plan: RunPlan
    running: bool
    gate: GateResult | None

    @property
    def planned(self) -> int | None:
        return len(self.plan.tasks) * self.plan.repeats or None
