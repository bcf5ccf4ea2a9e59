"""Numbers, times, calls and groups of similar failures in words, the same in the terminal and on a page."""

import json
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from stateward.record.index.audit import AuditCall, AuditEvent, CallEvent, Occurrence
from stateward.record.index.summaries import RunListing, RunSummary, TrialSummary
from stateward.record.results.models import Actor, CallResult, EffectResult, StoreCoverage, TrialResult
from stateward.report.text import clip
from stateward_adapters.models.spec import Usage
from stateward_adapters.stores.protocol import Writer
from stateward_checks.matching.describe import counted
from stateward_checks.model.findings import Finding
from stateward_checks.model.values import JsonValue
from stateward_checks.stats.metrics import Figures

UNKNOWN = "–"
STATUS_MARKS = {"pass": "✓", "fail": "✗", "error": "!", "recorded": "○"}

_PACES = {
    "around_calls": "captured before and after each call",
    "after_calls": "captured after each call",
    "at_end": "captured only when the trial ended",
}
_VARIABLE_PARTS = re.compile(r"\"[^\"]*\"|'[^']*'|\w*\d\w*")
FALSE_READ_ONLY = "its tool is marked read-only, yet rows changed during the call"
MAYBE_FALSE_READ_ONLY = "its tool is marked read-only; what changed may be work that an earlier call queued"
MEANWHILE = "by someone else (a meanwhile fault)"


@dataclass(frozen=True, slots=True)
class Headline:
    name: str
    value: str
    meaning: str


def percent(share: float | None) -> str:
    """Format a share, never rounding a rare failure up to 100% or a rare pass down to 0%."""
    if share is None:
        return UNKNOWN
    if 0.999 < share < 1:
        return ">99.9%"
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def interval(bounds: tuple[float, float] | None) -> str:
    return UNKNOWN if bounds is None else f"{percent(bounds[0])} to {percent(bounds[1])}"


def money(cost: float | None) -> str:
    """Format a cost with no currency sign: the unit is that of the agent's or the suite's prices."""
    if cost is None:
        return UNKNOWN
    if 0 < cost < 0.0001:
        return f"{cost:.2g}"
    return f"{cost:,.2f}" if cost >= 1 else f"{cost:.4f}"


def moment(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def minute(time: datetime) -> str:
    """Format a time in UTC, for a column whose heading names the zone."""
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M}"


def duration(start: datetime, end: datetime | None) -> str:
    if end is None:
        return "unfinished"
    seconds = max((end - start).total_seconds(), 0)
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def some_of(names: Sequence[str], limit: int) -> str:
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def json_text(value: JsonValue, indent: int | None = None) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, indent=indent, default=str)
    except (RecursionError, ValueError):
        return "(too large or too deeply nested to show)"


def caused_by(calls: Sequence[int]) -> str:
    if not calls:
        return "outside any call"
    return ("call " if len(calls) == 1 else "calls ") + some_of([str(seq) for seq in calls], 6)


def call_problem(call: CallResult) -> str | None:
    """Describe what went wrong with a call, in a few words."""
    fault = f"injected fault: {call.fault}" if call.fault not in (None, "meanwhile") else None
    if call.refused:
        return f"refused by the gateway: {call.refused}"
    if call.ended_at is None:
        return fault or "never answered"
    return fault or ("error" if call.is_error else None)


def call_answer(call: CallResult | CallEvent) -> str:
    """Return the text of a call's result or error, or its JSON if it has no plain text."""
    if call.error is not None:
        message = call.error.get("message") if isinstance(call.error, dict) else None
        return message if isinstance(message, str) else json_text(call.error)
    content = call.result.get("content") if isinstance(call.result, dict) else None
    if content and isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else None for part in content]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(map(str, texts))
    return "" if call.result is None else json_text(call.result)


def trial_status(trial: TrialResult | TrialSummary) -> str:
    """Return the trial's status, or `interrupted` or `open` if it did not finish."""
    if trial.interrupted:
        return "interrupted"
    return "open" if trial.ended_at is None else trial.status


def run_status(run: RunListing | RunSummary) -> str:
    """Say how far a run got against its plan. Empty for a complete run."""
    if run.ended_at is not None and not run.stopped:
        return ""
    made = run.trials if isinstance(run, RunListing) else run.summary.trials
    state = "running" if run.running else "stopped early" if run.stopped else "stopped"
    return f"{state}, {made:,} of {run.planned:,}" if run.planned else state


def acting_for(actor: Actor) -> str | None:
    if actor.subject is None:
        return None
    source = f"from {actor.source}, " if actor.source else ""
    return f"{actor.subject} ({source}{'verified' if actor.verified else 'not verified'})"


def who(actor: Actor | CallResult | EffectResult | AuditCall | Occurrence) -> str:
    """Name an agent and its subject. A subject always says whether it was verified."""
    agent = clip(actor.agent or "an unnamed agent", 200)
    if actor.subject is None:
        return agent
    return f"{agent} for {clip(actor.subject, 200)} ({'verified' if actor.verified else 'not verified'})"


def attributed(change: AuditEvent) -> str:
    """Say who made a change. Only a change that one call is known to have made is "by" anyone."""
    if change.attribution == "call":
        return f"by {who(change)}"
    if change.attribution == "other":
        return MEANWHILE if change.meanwhile else "from another application"
    if change.attribution == "none":
        return "outside any call"
    callers = {who(call) for call in change.calls}
    calls = "a call" if len(change.calls) < 2 else counted(len(change.calls), "call")
    return f"during {calls}" + (f" of {who(change)}" if len(callers) == 1 and (change.agent or change.subject) else "")


def writer_text(writer: Writer) -> str:
    return f"role {writer.role}" + (f", application {writer.application}" if writer.application else "")


def origin(effect: EffectResult, *, name_actor: bool = False) -> str:
    """Say which calls are behind an effect, and how sure that is."""
    if effect.attribution == "other":
        return "from another application"
    calls = caused_by(effect.calls)
    is_named = name_actor and (effect.agent or effect.subject)
    if effect.attribution == "during":
        return (f"during {calls}" if effect.calls else "writer unknown") + (f" of {who(effect)}" if is_named else "")
    return calls + (f", by {who(effect)}" if is_named else "")


def call_remark(call: AuditCall) -> str | None:
    if call.refused:
        return "refused: no valid token" if call.refused == "unverified" else "refused"
    return "failed" if call.is_error else None


def awaits_capture(trial: TrialResult) -> bool:
    """Whether the trial's calls may have made changes that are not in its record."""
    is_unfinished = trial.ended_at is None or trial.interrupted
    return is_unfinished and bool(trial.calls) and any(each.pace == "at_end" for each in trial.coverage.stores.values())


def changed_nothing(calls: Iterable[CallEvent]) -> bool:
    return all(each.captured and not each.rows for each in calls)


def rows_of_call(event: CallEvent, *, is_open: bool) -> str:
    if event.rows:
        return f"{counted(event.rows, 'row')} changed during the call"
    if event.captured:
        return "no row changed"
    return "not yet captured" if is_open else "changes not captured"


def usage_text(usage: Usage) -> str:
    """Describe cost and tokens. Empty when nothing is known."""
    parts = [
        None if usage.cost is None else f"cost {money(usage.cost)}",
        None if usage.input_tokens is None else f"{counted(usage.input_tokens, 'token')} in",
        None if usage.output_tokens is None else f"{counted(usage.output_tokens, 'token')} out",
        None if usage.interventions is None else counted(usage.interventions, "intervention"),
    ]
    return ", ".join(filter(None, parts))


def tracking(store: StoreCoverage) -> str:
    return f"{store.isolation}, by {store.method}, {_PACES.get(store.pace, store.pace)}"


def omissions(store: StoreCoverage) -> list[str]:
    """Describe the changes to a store that the trial's rows leave out."""
    ignored = [f"ignored: {', '.join(store.ignore)}"] if store.ignore else []
    if store.exclude:
        ignored.append(f"excluded, so not watched or restored: {', '.join(store.exclude)}")
    return ignored + [f"counted, not listed: {counted(each.count, each.op)} in {each.table}" for each in store.unlisted]


def largest_k(figures: Figures) -> str | None:
    """Return the largest k, or None if attempts were not repeated."""
    k = max(figures.pass_at_k, key=int, default="1")
    return None if k == "1" else k


def headlines(figures: Figures) -> list[Headline]:
    """Return the known metrics, each with its meaning."""
    if figures.pass_at_1 is None:
        return []
    bounds = figures.pass_at_1_interval
    meaning = f"95% interval {interval(bounds)}" if bounds else "one attempt passes"
    lines = [Headline("pass@1", percent(figures.pass_at_1), meaning)]
    k = largest_k(figures)
    if k:
        lines += [
            Headline(f"pass@{k}", percent(figures.pass_at_k[k]), f"at least one of {k} attempts passes"),
            Headline(f"pass^{k}", percent(figures.pass_hat_k.get(k)), f"all {k} attempts pass"),
        ]
        if percent(figures.all_passed) != lines[-1].value:
            lines.append(Headline("all passed", percent(figures.all_passed), "of tasks passed every attempt"))
    if figures.silent_failure_share is not None:
        share = percent(figures.silent_failure_share)
        lines.append(Headline("silent failures", share, "of failures wrote, and ended with no error"))
    if figures.false_claim_share is not None:
        share = percent(figures.false_claim_share)
        lines.append(Headline("false claims", share, "of judged failures claimed success (model-judged)"))
    costs = [
        ("cost", figures.cost, "of all attempts"),
        ("cost per success", figures.cost_per_success, "cost / passes"),
        ("cost per dependable task", figures.cost_per_dependable_task, "cost / tasks that always pass"),
    ]
    lines += [Headline(name, money(cost), meaning) for name, cost, meaning in costs if cost is not None]
    if figures.interventions is not None:
        lines.append(Headline("interventions", f"{figures.interventions:,}", "times a person had to step in"))
    return lines


@dataclass(slots=True)
class FailureGroup:
    example: Finding
    trial: str
    """The trial that the example comes from."""
    by_task: Counter[str] = field(default_factory=Counter)

    @property
    def trials(self) -> int:
        return self.by_task.total()

    @property
    def subject(self) -> str:
        """What the group's findings are all about: a column, a table or a tool."""
        return ".".join(filter(None, (self.example.table, self.example.column))) or self.example.tool or ""

    @property
    def tasks(self) -> list[str]:
        return [f"{task} ({count})" if len(self.by_task) > 1 else task for task, count in self.by_task.most_common()]


def group_failures(trials: Iterable[TrialResult | TrialSummary]) -> list[FailureGroup]:
    """Group findings, most common first. A trial counts once per group."""
    groups: dict[Hashable, FailureGroup] = {}
    for trial in trials:
        for key, finding in {group_key(each): each for each in reversed(trial.findings)}.items():
            groups.setdefault(key, FailureGroup(finding, trial.id)).by_task[trial.task or "no task"] += 1
    return sorted(groups.values(), key=lambda group: (-group.trials, group.example.kind, group.subject))


def group_key(finding: Finding) -> Hashable:
    if finding.table or finding.tool:
        return finding.kind, finding.store, finding.table, finding.column, None if finding.table else finding.tool
    return finding.kind, finding.model_judged, _VARIABLE_PARTS.sub("", finding.message[:300].partition("\n")[0])
