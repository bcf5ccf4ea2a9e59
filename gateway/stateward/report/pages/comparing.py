"""The data behind the pages that compare: two attempts, two runs, or many runs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from stateward.record.home import Home
from stateward.record.index.summaries import RunListing, RunSummary, TrialSummary
from stateward.record.results.actors import Actors
from stateward.record.results.models import CallResult, RunResult
from stateward.record.results.runs import run_result
from stateward.record.results.trials import effect_result, opening
from stateward.report.pages.contents import Event, TrialPage
from stateward.report.pages.divergence import Write, divergence
from stateward.report.row_diff import RowDiff, diff_of
from stateward_checks.model.errors import StatewardError
from stateward_checks.stats.significance import Comparison, TaskChange

_ROWS = 8
_EVENTS = 60


@dataclass(frozen=True, slots=True)
class AttemptSide:
    page: TrialPage
    calls: list[CallResult]
    """Those in flight during its first write that the other attempt never made."""
    rows: list[tuple[RowDiff, set[str]]]
    """The rows of that write, each with the columns that differ. Empty if it has no such write."""
    more_rows: int
    events: list[Event]
    """The part of its timeline around that write."""
    marks: list[str | None]
    """For each of `events`: `first` at that write, and `later` at others like it."""


@dataclass(frozen=True, slots=True)
class AttemptPair:
    failing: AttemptSide
    passing: AttemptSide
    varying: list[str]


def attempt_pair(failing: TrialPage, passing: TrialPage, other_passes: Sequence[TrialPage]) -> AttemptPair:
    task_hash = passing.trial.provenance.task_hash
    alike = [each.entries for each in other_passes if each.seal.intact and each.trial.provenance.task_hash == task_hash]
    found = divergence(failing.entries, passing.entries, failing.trial.findings, alike)
    return AttemptPair(_side(failing, found.failing), _side(passing, found.passing), found.varying)


def _side(page: TrialPage, unmatched: Mapping[Write, set[str]]) -> AttemptSide:
    trial, writes = page.trial, list(unmatched)
    first = [each for each in writes if (each.entry.calls or each.time) == (writes[0].entry.calls or writes[0].time)]
    actors = Actors(opening(trial.id, page.entries), page.entries)
    rows = []
    for write in first[:_ROWS]:
        effect = effect_result(write.entry.store, write.change, [write.entry], actors)
        rows.append((diff_of([effect], trial.findings, limit=1).rows[0], unmatched[write]))
    # A write is shown beside its calls or, if it has none, at its own time.
    mark_at = {
        place: mark
        for mark, marked in (("later", writes), ("first", first))
        for write in marked
        for place in write.entry.calls or [write.time]
    }
    events = page.timeline.events
    marks = [mark_at.get(event.call.seq if event.call else event.time if event.changes else 0) for event in events]
    start = max(marks.index("first") - _EVENTS // 2, 0) if "first" in marks and len(marks) > _EVENTS else 0
    shown = slice(start, start + _EVENTS)
    calls = [call for call in trial.calls if mark_at.get(call.seq) == "first"]
    return AttemptSide(page, calls, rows, len(first[_ROWS:]), events[shown], marks[shown])


def opposites(status: str, agent: str | None, attempts: Sequence[TrialSummary]) -> list[TrialSummary]:
    """Return the passes for a failure, and the failures for a pass. Those of the same agent come first."""
    wanted = {"fail": "pass", "pass": "fail"}.get(status)
    found = [each for each in attempts if each.status == wanted and each.counts_as and not each.damage]
    return sorted(found, key=lambda each: each.agent != agent)


@dataclass(frozen=True, slots=True)
class TaskAcrossRuns:
    task: str
    attempts: list[list[TrialSummary]]
    """By run."""
    change: TaskChange | None = None

    @property
    def pair(self) -> tuple[TrialSummary, TrialSummary] | None:
        """A failure of the worse of two runs, and a pass of the better."""
        worse, better = sorted(self.attempts, key=_pass_rate)
        failures, passes = opposites("pass", None, worse), opposites("fail", None, better)
        return (failures[0], passes[0]) if failures and passes else None


def result_to_compare(home: Home, run: RunSummary) -> RunResult:
    """Read a run's journals. The index says which were rewritten, which spares a search of the chain."""
    trials = []
    for listed in run.trials:
        trial = home.read_trial(listed.id)
        if listed.damage and listed.status == "error":
            trial = replace(trial, status="error", reward=None, cause=None, interrupted=False)
        trials.append(trial)
    return run_result(home.run_state(run.id), trials)


def tasks_across(runs: Sequence[RunSummary], comparison: Comparison | None = None) -> list[TaskAcrossRuns]:
    """Return the tasks that all the runs attempted: those that broke, those that were fixed, then the weakest."""
    attempts: defaultdict[str, list[list[TrialSummary]]] = defaultdict(lambda: [[] for _ in runs])
    for position, run in enumerate(runs):
        for trial in run.trials:
            if trial.counts_as:
                attempts[trial.counts_as.task][position].append(trial)
    shared = {task: by_run for task, by_run in attempts.items() if all(by_run)}
    changes = (*comparison.broke, *comparison.mended) if comparison else ()
    changed = [TaskAcrossRuns(each.task, shared.pop(each.task), each) for each in changes if each.task in shared]
    rest = [TaskAcrossRuns(task, by_run) for task, by_run in shared.items()]
    return changed + sorted(rest, key=lambda row: sum(map(_pass_rate, row.attempts)))


def _pass_rate(attempts: Sequence[TrialSummary]) -> float:
    return sum(each.status == "pass" for each in attempts) / len(attempts)


def contenders(home: Home, newest_first: Sequence[RunListing]) -> list[str]:
    """Choose runs to rank: each agent's newest complete run of the set of tasks that the most agents ran."""
    by_tasks: defaultdict[frozenset[str], dict[str | None, str]] = defaultdict(dict)
    for run in newest_first:
        if run.ended_at and run.trials and not run.stopped:
            try:
                by_tasks[frozenset(home.run_plan(run.id).tasks)].setdefault(run.agent, run.id)
            except StatewardError:
                continue  # The list of runs marks it as damaged.
    return list(max(by_tasks.values(), key=len, default={}).values())
