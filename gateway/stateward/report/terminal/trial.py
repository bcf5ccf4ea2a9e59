"""One trial: what the agent claimed, what it called, what changed, and why that is the verdict."""

from collections import deque
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from stateward.record.results.models import CallResult, EffectResult, ModelCallResult, TrialResult
from stateward.report import model_calls, phrases
from stateward.report.causes import explain_cause
from stateward.report.phrases import STATUS_MARKS
from stateward.report.row_diff import OP_MARKS, RowDiff, diff_of
from stateward.report.terminal.console import STATUS_STYLES, hanging, heading, line, print_lines, quoted
from stateward.report.text import clip
from stateward_checks.matching.describe import counted
from stateward_checks.model.findings import Finding

_CALLS = 40
_ROWS = 15
_FINDINGS = 20
_MESSAGES = 20
_MARK_STYLES = {"+": "green", "-": "red", "~": "yellow"}


def print_trial(console: Console, trial: TrialResult) -> None:
    for section in (_title, _conversation, _calls, _rows, _verdict, _cause, _judgements, _additions, _coverage):
        print_lines(console, section(trial))


def _finding_lines(findings: Sequence[Finding], indent: str = "  ") -> Iterator[Text]:
    for finding in findings[:_FINDINGS]:
        style = "yellow" if finding.kind == "evaluation_error" else "red"
        yield from hanging(line(indent, (finding.kind, style), "  "), finding.message, indent + "    ")
    if len(findings) > _FINDINGS:
        yield line(indent, (f"… {counted(len(findings) - _FINDINGS, 'more finding')}; --json has them all", "dim"))


def _title(trial: TrialResult) -> Iterator[Text]:
    subject = f"{trial.task}, attempt {trial.attempt}" if trial.task else "no task"
    status = f"{STATUS_MARKS[trial.status]} {phrases.trial_status(trial).upper()}"
    yield line((status, f"bold {STATUS_STYLES[trial.status]}"), "  ", (subject, "bold"))
    names = [("trial", trial.id), ("run", trial.run), ("agent", trial.actor.agent)]
    yield line(" · ".join(f"{label} {name}" for label, name in names if name))
    acting_for = phrases.acting_for(trial.actor)
    if acting_for:
        yield line("acting for ", acting_for)
    if len(trial.actors) > 1:
        yield line(f"{len(trial.actors):,} actors: ", phrases.some_of([*map(phrases.who, trial.actors)], 6))
    facts = [phrases.moment(trial.started_at), phrases.duration(trial.started_at, trial.ended_at)]
    yield line((" · ".join(filter(None, [*facts, phrases.usage_text(trial.usage)])), "dim"))
    if models := model_calls.models_called(trial):
        yield line((f"model {models}", "dim"))
    if trial.erased:
        yield line(("Values were erased from this record; `stateward verify` says when and why.", "yellow"))
    if trial.interrupted:
        yield line(("Interrupted: it counts as no attempt of its run.", "yellow"))
    elif trial.ended_at is None:
        yield line(("Still open: this is what has been recorded so far.", "yellow"))


def _conversation(trial: TrialResult) -> Iterator[Text]:
    messages = [message for message in trial.messages if message.role != "system"]
    if messages and messages[-1].role == "assistant" and messages[-1].content == trial.response:
        messages.pop()
    if messages:
        yield from heading("Conversation")
    for message in messages[:_MESSAGES]:
        yield line("  ", ("agent" if message.role == "assistant" else message.role, "dim"))
        yield from quoted(message.content, limit=8)
    if len(messages) > _MESSAGES:
        yield line((f"  … {counted(len(messages) - _MESSAGES, 'more message')}", "dim"))
    if trial.response or trial.task:
        yield from heading("The agent said")
        yield from quoted(trial.response) if trial.response else [line(("  nothing", "dim"))]


def _calls(trial: TrialResult) -> Iterator[Text]:
    yield from heading("Calls")
    recorded = sorted(model_calls.recorded(trial), key=lambda call: call.started_at)
    waiting = deque(recorded[:_CALLS])
    if not (trial.calls or waiting):
        yield line(("  none", "dim"))
        return
    flagged = {seq for finding in trial.findings for seq in finding.calls}
    writers = {seq for effect in trial.effects for seq in effect.calls}
    ranked = sorted(trial.calls, key=lambda call: (call.seq not in flagged, call.seq not in writers, not call.is_error))
    several_servers = len({call.server for call in trial.calls}) > 1
    width = len(str(trial.calls[-1].seq)) if trial.calls else 1
    for call in sorted(ranked[:_CALLS], key=lambda call: call.seq):
        while waiting and waiting[0].started_at <= call.started_at:
            yield from _model_call(waiting.popleft(), width)
        yield from _call(call, f"{call.server}.{call.tool}" if several_servers else call.tool, width)
        if len(trial.actors) > 1:
            yield line(" " * (width + 5), phrases.who(call))
    for last in waiting:
        yield from _model_call(last, width)
    if len(ranked) > _CALLS:
        yield line((f"  … {counted(len(ranked) - _CALLS, 'more call')}", "dim"))
    if len(recorded) > _CALLS:
        yield line((f"  … {counted(len(recorded) - _CALLS, 'more model call')}", "dim"))


def _model_call(call: ModelCallResult, width: int) -> Iterator[Text]:
    yield line(" " * (width + 3), ("model", "magenta"), " ", (model_calls.facts(call), "dim"))
    if call.error:
        yield line(" " * (width + 5), (clip(call.error, 200), "red"))
    if reply := model_calls.reply_text(call):
        yield line(" " * (width + 5), (clip(" ".join(reply.split()), 200), "dim"))


def _call(call: CallResult, name: str, width: int) -> Iterator[Text]:
    problem = phrases.call_problem(call)
    mark = ("✗", "red") if problem else ("✓", "green")
    arguments = "" if call.arguments is None else " " + clip(phrases.json_text(call.arguments), 200)
    yield line(f"  {call.seq:>{width}} ", mark, " ", (clip(name, 100), "cyan"), (arguments, "dim"))
    if problem:
        answer = clip(phrases.call_answer(call), 200)
        yield line(" " * (width + 5), (problem, "red"), f": {answer}" if answer else "")
    if call.fault == "meanwhile":
        yield line(" " * (width + 5), ("injected fault: meanwhile", "yellow"))
    if call.false_read_only:
        yield line(" " * (width + 5), (phrases.FALSE_READ_ONLY, "yellow"))
    if call.maybe_false_read_only:
        yield line(" " * (width + 5), (phrases.MAYBE_FALSE_READ_ONLY, "yellow"))


def _rows(trial: TrialResult) -> Iterator[Text]:
    yield from heading("Rows")
    if phrases.awaits_capture(trial):
        yield line(("  not yet captured: a store is captured only when the trial ends", "yellow"))
    elif not trial.effects:
        yield line(("  no change was recorded" if trial.coverage.stores else "  no store was watched", "dim"))
    yield from _diff(trial, trial.effects)
    others = {"Schema": trial.schema_changes, "Written, then undone": trial.undone}
    for title, effects in others.items():
        if effects:
            yield from heading(title)
            yield from _diff(trial, effects)
    if trial.meanwhile:
        yield from heading("Meanwhile")
        yield from _diff(trial, trial.meanwhile, is_meanwhile=True)


def _diff(trial: TrialResult, effects: Sequence[EffectResult], *, is_meanwhile: bool = False) -> Iterator[Text]:
    diff = diff_of(effects, () if is_meanwhile else trial.findings, limit=_ROWS)
    for row in diff.rows:
        origin = phrases.MEANWHILE if is_meanwhile else phrases.origin(row.effect, name_actor=len(trial.actors) > 1)
        yield from _row(row, origin, name_store=len(trial.coverage.stores) > 1)
    for count in diff.left_out:
        yield line((f"  … {count}", "dim"))


def _row(row: RowDiff, origin: str, *, name_store: bool) -> Iterator[Text]:
    effect = row.effect
    mark = OP_MARKS[effect.op]
    context = [effect.op, *([f"in {effect.store}"] if name_store else []), origin]
    kinds = ", ".join(dict.fromkeys(finding.kind for finding in row.findings if not finding.column))
    title = (f"{mark} {row.name}", f"bold {_MARK_STYLES[mark]}")
    yield line("  ", title, (f"  {', '.join(context)}", "dim"), (f"  ← {kinds}" if kinds else "", "bold red"))
    for cell in row.cells:
        sides = [("-", cell.before), ("+", cell.after)] if cell.before != cell.after else [(" ", cell.after)]
        lines = [
            line("      ", (f"{sign} {cell.column}: {text}", _MARK_STYLES.get(sign, "")))
            for sign, text in sides
            if text is not None
        ]
        finding = cell.finding
        if finding:
            remark = finding.kind if cell.expected is None else f"expected {cell.expected}"
            lines[-1] = line(lines[-1], (f"  ← {remark}", "bold red"))
        yield from lines
    if row.more_cells:
        yield line((f"      … {counted(row.more_cells, 'more column')}", "dim"))


def _verdict(trial: TrialResult) -> Iterator[Text]:
    findings = [finding for finding in trial.findings if not finding.model_judged]
    if findings:
        yield from heading("Findings")
        yield from _finding_lines(findings)
    elif trial.status in ("pass", "fail"):
        yield from heading("Findings")
        yield line(("  none: the state is as the task expects", "green"))


def _cause(trial: TrialResult) -> Iterator[Text]:
    if trial.cause:
        yield from heading("Cause")
        yield from hanging(line("  ", (trial.cause, "red"), "  "), explain_cause(trial), "      ")


def _judgements(trial: TrialResult) -> Iterator[Text]:
    findings = [finding for finding in trial.findings if finding.model_judged]
    if findings or trial.judgements:
        yield from heading("Model-judged, apart from the state verdict")
    for judgement in trial.judgements:
        yield line("  ", judgement.question, "  ", ("yes" if judgement.answer else "no", "bold"))
        yield from quoted(f"{judgement.model}: {judgement.reasons}", limit=6)
    yield from _finding_lines(findings)


def _additions(trial: TrialResult) -> Iterator[Text]:
    if trial.regrades:
        yield from heading("Regrades")
    for regrade in trial.regrades:
        task = "the same task" if regrade.task_hash == trial.provenance.task_hash else "a changed task"
        status = (regrade.status, STATUS_STYLES[regrade.status])
        yield line("  ", status, (f"  by {task}, {phrases.moment(regrade.time)}", "dim"))
        yield from _finding_lines(regrade.findings, "    ")
    if trial.notes:
        yield from heading("Notes")
    for note in trial.notes:
        yield line("  ", note.author, (f", {phrases.moment(note.time)}", "dim"))
        yield from quoted(note.text)


def _coverage(trial: TrialResult) -> Iterator[Text]:
    coverage = trial.coverage
    if coverage.stores or coverage.redact or coverage.credentials:
        yield from heading("Coverage")
    for name, store in coverage.stores.items():
        yield line((f"  {name}: {phrases.tracking(store)}", "dim"))
        for omission in phrases.omissions(store):
            yield line((f"    {omission}", "dim"))
    if coverage.redact:
        yield line((f"  redacted: {', '.join(coverage.redact)}", "dim"))
    for origin in coverage.credentials:
        yield line((f"  hidden as a credential: {origin}", "dim"))
