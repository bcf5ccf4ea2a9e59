"""The summary of one run, which stays short at any size, and the list of runs and trials."""

from collections.abc import Iterator, Mapping, Sequence

from rich.console import Console
from rich.text import Text

from stateward.record.index.summaries import RunListing, TrialSummary
from stateward.record.results.models import RunResult
from stateward.report import phrases
from stateward.report.causes import MEANINGS
from stateward.report.notices import read_only_notices, source_notices, stray_notices
from stateward.report.phrases import FailureGroup, group_failures, money, percent
from stateward.report.terminal.console import STATUS_STYLES, Part, columns, hanging, heading, line, print_lines
from stateward.report.text import clip
from stateward_checks.grading.tool_results import ToolError
from stateward_checks.matching.describe import counted
from stateward_checks.stats.metrics import Figures

_ROWS = 20
_GROUPS = 8


def print_run(console: Console, run: RunResult) -> None:
    print_lines(console, _summary(run))
    print_lines(console, _breakdown("task", run.by_task, run.summary))
    print_lines(console, _breakdown("tag", run.by_tag, run.summary))
    groups = group_failures(run.trials)
    errors = [group for group in groups if group.example.kind == "evaluation_error"]
    others = [group for group in groups if group.example.kind != "evaluation_error"]
    judged = [group for group in others if group.example.model_judged]
    failures = [group for group in others if not group.example.model_judged]
    print_lines(console, _causes(run.summary))
    print_lines(console, _tool_errors(run.tool_errors))
    print_lines(console, _groups("Failures", "red", failures))
    print_lines(console, _groups("Model-judged failures, apart from the state verdict", "red", judged))
    print_lines(console, _groups("Errors: Stateward could not judge these trials", "yellow", errors))
    print_lines(console, _notices("Stray writes: no verdict covers them", stray_notices(run.stray_writes)))
    print_lines(console, _notices("Changed sources", source_notices(run.changed_sources)))
    print_lines(console, _notices("Read-only hints", read_only_notices(run.trials)))


def _causes(figures: Figures) -> Iterator[Text]:
    if figures.causes:
        yield from heading("Causes")
        rows = [((f"{n:,}", "bold"), (cause, "red"), (MEANINGS[cause], "dim")) for cause, n in figures.causes.items()]
        yield from columns(rows, right={0})


def _tool_errors(errors: Sequence[ToolError]) -> Iterator[Text]:
    if errors:
        yield from heading("Tool errors")
    for error in errors[:_GROUPS]:
        where = f" in {counted(error.trials, 'trial')}  "
        yield line(
            (f"  {counted(error.calls, 'call')}", "bold"), f" of {clip(error.tool, 80)}", (where, "dim"), error.message
        )
    if len(errors) > _GROUPS:
        yield line((f"  … {counted(len(errors) - _GROUPS, 'rarer error')}; --json has them all", "dim"))


def _notices(title: str, notices: Sequence[str]) -> Iterator[Text]:
    if notices:
        yield from heading(title)
    for notice in notices:
        yield from hanging(line("  "), notice, "    ")


def _tally(figures: Figures) -> Text:
    """Passes, failures and errors, with the errors always apart."""
    all_passed = 0 < figures.passed == figures.trials
    return line(
        (f"{figures.passed:,} of {counted(figures.trials, 'trial')} passed", "bold green" if all_passed else "bold"),
        (f", {figures.failed:,} failed" if figures.failed else "", "bold red"),
        (f", {counted(figures.errors, 'error')}" if figures.errors else "", "bold yellow"),
    )


def _summary(run: RunResult) -> Iterator[Text]:
    agent = f" · agent {run.agent}" if run.agent else ""
    yield line((f"Run {run.id}{agent} · {counted(run.summary.tasks, 'task')}", "bold"))
    yield line((f"{phrases.moment(run.started_at)} · {phrases.duration(run.started_at, run.ended_at)}", "dim"))
    if run.stopped:
        yield from hanging(line(("Stopped early: ", "yellow")), run.stopped)
    if run.interrupted:
        yield line((f"Not counted: {counted(len(run.interrupted), 'interrupted trial')}", "yellow"))
    regraded = sum(bool(trial.regrades) for trial in run.trials)
    if regraded:
        yield line((f"Regraded since: {counted(regraded, 'trial')}; `stateward show TRIAL` has every verdict", "dim"))
    yield Text()
    yield _tally(run.summary)
    figures = phrases.headlines(run.summary)
    yield from columns([(each.name, (each.value, "bold"), (each.meaning, "dim")) for each in figures], right={1})


def _breakdown(noun: str, parts: Mapping[str, Figures], whole: Figures) -> Iterator[Text]:
    if not parts:
        return
    weakest_first = sorted(parts.items(), key=lambda part: (part[1].passed / max(part[1].trials, 1), part[0]))
    shown, rest = weakest_first[:_ROWS], weakest_first[_ROWS:]
    cells = [{noun: name, **_cells(figures, whole, with_interval=noun == "tag")} for name, figures in shown]
    header = [(title, "dim") for title in cells[0]]
    yield from heading(f"By {noun}" + (", weakest first" if rest else ""))
    yield from columns([header, *(list(row.values()) for row in cells)], right=range(1, len(header)))
    if rest:
        perfect = sum(0 < figures.passed == figures.trials for _, figures in rest)
        yield line((f"  … {counted(len(rest), f'more {noun}')}, of which {perfect:,} passed every attempt", "dim"))


def _cells(figures: Figures, whole: Figures, *, with_interval: bool) -> dict[str, Part]:
    """The run as a whole decides which columns there are, so that every row has the same."""
    style = _style(figures.failed, all_passed=figures.passed == figures.trials)
    cells: dict[str, Part] = {"passed": (f"{figures.passed}/{figures.trials}", style)}
    if whole.errors:
        cells["errors"] = (str(figures.errors), "yellow" if figures.errors else "dim")
    cells["pass@1"] = percent(figures.pass_at_1)
    if with_interval:
        cells["95% interval"] = phrases.interval(figures.pass_at_1_interval)
    k = phrases.largest_k(whole)
    if k:
        cells[f"pass@{k}"] = percent(figures.pass_at_k.get(k))
        cells[f"pass^{k}"] = percent(figures.pass_hat_k.get(k))
    if whole.cost is not None and not with_interval:
        cells["cost"] = money(figures.cost)
    return cells


def _style(failed: int, *, all_passed: bool) -> str:
    if failed:
        return "red"
    return "green" if all_passed else "yellow"


def _groups(title: str, style: str, groups: Sequence[FailureGroup]) -> Iterator[Text]:
    if not groups:
        return
    yield from heading(title)
    width = len(f"{groups[0].trials:,}")
    indent = " " * (width + 5)
    for group in groups[:_GROUPS]:
        subject = f" {group.subject}" if group.subject else ""
        count = (f"  {group.trials:>{width},} × ", "bold")
        yield line(count, (group.example.kind, style), subject, (f" in {phrases.some_of(group.tasks, 2)}", "dim"))
        yield from hanging(line(indent), group.example.message, indent, limit=6)
        yield line(indent, (f"stateward show {group.trial}", "dim"))
    if len(groups) > _GROUPS:
        yield line((f"  … {counted(len(groups) - _GROUPS, 'rarer kind')}; see `stateward view`", "dim"))


def print_listing(console: Console, runs: Sequence[RunListing], trials: Sequence[TrialSummary]) -> None:
    if runs:
        header = [(title, "dim") for title in ("run", "started (UTC)", "agent", "passed", "errors", "")]
        print_lines(console, columns([header, *map(_run_row, runs)], right={3, 4}, indent=""))
    if runs and trials:
        console.print()
    if trials:
        header = [(title, "dim") for title in ("trial", "started (UTC)", "agent", "task", "calls", "status")]
        print_lines(console, columns([header, *map(_trial_row, trials)], right={4}, indent=""))


def _run_row(run: RunListing) -> Sequence[Part]:
    style = _style(run.failed, all_passed=0 < run.passed == run.trials)
    passed = (f"{run.passed}/{run.trials}", style)
    errors = (str(run.errors), "yellow" if run.errors else "dim")
    return (
        run.id,
        phrases.minute(run.started_at),
        run.agent or "",
        passed,
        errors,
        ("damaged", "red") if run.damaged else (phrases.run_status(run), "yellow"),
    )


def _trial_row(trial: TrialSummary) -> Sequence[Part]:
    task = f"{trial.task} #{trial.attempt}" if trial.task and trial.run else trial.task or ""
    calls = str(trial.calls) if trial.ended_at else ""
    status = ("damaged" if trial.damage else phrases.trial_status(trial), STATUS_STYLES[trial.status])
    return trial.id, phrases.minute(trial.started_at), trial.agent or "", task, calls, status
