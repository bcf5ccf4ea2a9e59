"""What a run must say besides its verdicts: stray writes, sources that changed, and false hints."""

from collections import Counter
from collections.abc import Iterable, Sequence

from stateward.record.index.summaries import TrialSummary
from stateward.record.results.models import StrayWrite, TrialResult
from stateward_checks.matching.describe import counted

_KINDS = 8


def stray_notices(writes: Sequence[StrayWrite]) -> list[str]:
    """Return a line for each of the first kinds of write, and then the remedy for each store."""
    counts: Counter[str] = Counter()
    settles: dict[str, float] = {}
    for write in writes:
        when = f"after trial {write.after_trial}" if write.after_trial else "before the first call"
        counts[f"{write.op} {write.store}.{write.table}, {when}"] += write.count
        settles[write.store] = max(settles.get(write.store, 0), write.settle or 0)
    notices = [f"{count:,} × {kind}" for kind, count in list(counts.items())[:_KINDS]]
    if len(counts) > _KINDS:
        notices.append(f"… and {len(counts) - _KINDS:,} more; `stateward show RUN --json` has them all")
    for store, settle in settles.items():
        remedy = f"If they are late writes, `settle: {settle:g}` would have caught them. " if settle else ""
        notices.append(f"Store `{store}` was restored. {remedy}If another program made them, stop it or use `ignore`.")
    return notices


def read_only_notices(trials: Sequence[TrialResult | TrialSummary]) -> list[str]:
    """Return a line for each tool that is marked read-only and seems to write."""
    certain = _calls_by_tool((trial.id, trial.false_read_only_calls) for trial in trials)
    maybe = _calls_by_tool((trial.id, trial.maybe_false_read_only_calls) for trial in trials)
    notices = [
        f"`{tool}` is marked read-only, yet rows changed during {calls}. No verdict depends on the hint."
        for tool, calls in certain.items()
    ]
    return notices + [
        f"`{tool}` is marked read-only, and rows changed during {calls}. "
        "They may be work that an earlier call queued: `stateward probe` tells."
        for tool, calls in maybe.items()
        if tool not in certain
    ]


def _calls_by_tool(trials: Iterable[tuple[str, dict[str, list[int]]]]) -> dict[str, str]:
    calls: dict[str, list[tuple[str, int]]] = {}
    for trial_id, by_tool in trials:
        for tool, seqs in by_tool.items():
            calls.setdefault(tool, []).extend((trial_id, seq) for seq in seqs)
    return {
        tool: f"{counted(len(found), 'call')} of it, first in call {found[0][1]} of trial {found[0][0]}"
        for tool, found in calls.items()
    }


def source_notices(stores: Sequence[str]) -> list[str]:
    return [
        f"The source of store `{store}` changed during the run. Trials use copies, so nothing undoes that: "
        "if no other program writes there, a server is missing its copy."
        for store in stores
    ]
