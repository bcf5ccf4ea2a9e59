"""The output of `stateward audit`."""

from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.text import Text

from stateward.record.index.audit import Audit, AuditCall, AuditEvent, CallEvent, Occurrence, Query
from stateward.report import phrases
from stateward.report.phrases import json_text, moment
from stateward.report.terminal.console import line, print_lines
from stateward_checks.matching.describe import (
    counted,
    describe_cells,
    describe_pair,
    describe_row,
    shorten,
)

_STYLES = {"insert": "green", "create": "green", "delete": "red", "drop": "red"}
_MAX_CELLS = 12
_MAX_CALLS = 5


def print_audit(console: Console, audit: Audit, query: Query, source: Path, *, is_bundle: bool = False) -> None:
    for change in audit.changes:
        print_lines(console, _change_lines(change))
    for call in audit.calls:
        print_lines(console, _call_lines(call, audit, query))
    print_lines(console, _closing_lines(audit, query, source))
    print_lines(console, _integrity_lines(audit, source if is_bundle else None))


def _change_lines(change: AuditEvent) -> Iterator[Text]:
    row = describe_row(f"{change.store}.{change.table}", change.key)
    remarks = {
        "undone within the trial": change.undone,
        "restored after the trial": change.reverted,
        "ignored in verdicts": change.ignored,
        phrases.FALSE_READ_ONLY: change.false_read_only,
        phrases.MAYBE_FALSE_READ_ONLY: change.maybe_false_read_only,
        "in the trial's own copy": change.isolation == "clone",
    }
    remark = ", ".join(text for text, holds in remarks.items() if holds)
    what = (change.op, _STYLES.get(change.op, "yellow"))
    yield line(moment(change.time), "  ", what, " ", (row, "bold"), (f"  ({remark})" if remark else "", "dim"))
    yield line("    ", _values(change))
    yield from _origin_lines(change)


def _call_lines(event: CallEvent, audit: Audit, query: Query) -> Iterator[Text]:
    rows = phrases.rows_of_call(event, is_open=event.trial in audit.open_trials)
    remark = phrases.call_remark(event.call)
    yield line(moment(event.time), "  ", (rows, "bold"), (f"  ({remark})" if remark else "", "dim"))
    yield line("    caller: ", phrases.who(event), _place(event))
    yield _call_line(event.call, "")
    answer = phrases.call_answer(event)
    if answer and (query.calls or query.mentions or event.call.refused):
        yield line("    → ", (shorten(answer, 200), "dim"))
    yield Text()


def _origin_lines(change: AuditEvent) -> Iterator[Text]:
    writer = f" ({phrases.writer_text(change.writer)})" if change.writer else ""
    yield line("    ", phrases.attributed(change), writer, _place(change))
    callers = {phrases.who(call) for call in change.calls}
    names_callers = len(callers) > 1 or callers != {phrases.who(change)}
    for call in change.calls[:_MAX_CALLS]:
        remark = phrases.call_remark(call)
        details = [
            f" in trial {call.trial}" if call.trial != change.trial else "",
            f" of {phrases.who(call)}" if names_callers else "",
            f" ({remark})" if remark else "",
        ]
        yield _call_line(call, "".join(details))
    if len(change.calls) > _MAX_CALLS:
        yield line((f"    … {counted(len(change.calls) - _MAX_CALLS, 'more call')}; --json has them all", "dim"))
    yield Text()


def _call_line(call: AuditCall, details: str) -> Text:
    arguments = shorten(json_text(call.arguments), 200)
    return line(f"    call {call.seq}{details}: ", (f"{call.server}.{call.tool}", "cyan"), " ", (arguments, "dim"))


def _place(event: Occurrence) -> tuple[str, str]:
    return f"  trial {event.trial}" + (f", task {event.task}" if event.task else ""), "dim"


def _values(change: AuditEvent) -> str:
    if change.unlisted:
        return f"{counted(change.unlisted, 'row')} counted and not kept, past limits.diff_rows"
    before, after = change.before, change.after
    if before is None or after is None:
        return describe_cells(before or after or {}, _MAX_CELLS)
    differing = [column for column in {**before, **after} if repr(before.get(column)) != repr(after.get(column))]
    return "; ".join(f"{each}: {' → '.join(describe_pair(before.get(each), after.get(each)))}" for each in differing)


def _closing_lines(audit: Audit, query: Query, source: Path) -> Iterator[Text]:
    trials = {each.trial for each in (*audit.changes, *audit.calls)}
    if trials:
        quiet = " that changed no row" if phrases.changed_nothing(audit.calls) else ""
        calls = f" and {counted(len(audit.calls), 'call')}{quiet}" if audit.calls else ""
        found = f"{counted(len(audit.changes), 'change')}{calls} in {counted(len(trials), 'trial')}"
        yield line(found, "; there are older ones." if audit.more else ".")
    else:
        kinds = "call or change" if query.calls or query.mentions else "change"
        yield line(f"No recorded {kinds} in {source} matches.")
    yield from map(line, audit.hints)
    lists_calls = query.calls or query.mentions
    if lists_calls and (query.table or query.key):
        yield line("Reads are left out, since a read names no table or row. `--mentions VALUE` alone finds them.")
    elif not trials and (query.agent or query.subject) and not (lists_calls or query.tool):
        yield line("`--calls` lists reads too.")
    if audit.uncaptured:
        missing = f"Changes not yet captured may be missing: trial {phrases.some_of(audit.uncaptured, 5)}."
        yield line((missing, "yellow"), " `stateward doctor` says why.")
    if audit.pruned_before is not None:
        yield line(
            f"Trials and runs last written before {moment(audit.pruned_before)} were pruned; a later note keeps one."
        )
    if audit.open_trials:
        yield line(("Not sealed yet: " + ", ".join(audit.open_trials), "yellow"))


def _integrity_lines(audit: Audit, bundle: Path | None) -> Iterator[Text]:
    verify = f"stateward verify {bundle}" if bundle else "stateward verify"
    for problem in audit.problems:
        yield line(("damaged: ", "bold red"), problem)
    if not audit.intact:
        yield line((f"The records are damaged, so this answer may be incomplete. Run `{verify}`.", "bold red"))
    elif bundle:
        yield line(f"The bundle matches the keys that it names. `{verify} --key PUBLIC_KEY` shows who signed it.")
    elif audit.changes or audit.calls:
        yield line(("The records of these trials are intact.", "green"), " `stateward verify` checks the whole home.")
