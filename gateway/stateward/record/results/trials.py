"""Building a `TrialResult` from a stored journal."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from datetime import UTC, datetime

from stateward.record.format.entries import Changed, Graded, Opened, Said, Spent, Stamped, Watching
from stateward.record.format.signed_entries import Addition, Noted
from stateward.record.results.actors import NOBODY, Actors, shared
from stateward.record.results.evidence import evidence_from, tool_lists
from stateward.record.results.hints import Certainty, false_hints
from stateward.record.results.model_calls import model_calls
from stateward.record.results.models import (
    CallResult,
    Coverage,
    EffectResult,
    Note,
    Provenance,
    Regrade,
    StoreCoverage,
    TrialResult,
    Utterance,
)
from stateward.record.storage.journal import Contents
from stateward_adapters.models.spec import Usage
from stateward_checks.grading.causes import claimed_success, diagnose
from stateward_checks.grading.tool_results import tool_errors
from stateward_checks.model.effects import net_effects
from stateward_checks.model.evidence import SCHEMA_OPS, Call, Change, Effect, Evidence
from stateward_checks.model.findings import REWARDS, Finding, Status
from stateward_checks.model.values import JsonValue, Row, plain_cells, row_identity

_DAMAGED = "the record is damaged: "


def trial_result(trial_id: str, contents: Contents, additions: Sequence[tuple[datetime, Addition]]) -> TrialResult:
    entries = contents.entries
    opened = opening(trial_id, entries)
    evidence = evidence_from(entries, redacted=True)
    net = net_effects(evidence.steps, evidence.stores)
    interrupted = _is_interrupted(contents)
    status, findings = _verdict(contents, opened, evidence, interrupted=interrupted)
    diagnosis = diagnose(findings, evidence, [*net.effects, *net.undone]) if status == "fail" else None
    actors = Actors(opened, entries)
    changed = [each.entry for each in entries if isinstance(each.entry, Changed)]
    result_of = _EffectResults(actors, changed, evidence).of
    hints = _false_hints_by_call(entries, evidence)
    started_at = entries[0].time if entries else datetime.fromtimestamp(0, UTC)
    last_time = entries[-1].time if entries else started_at
    return TrialResult(
        id=trial_id,
        run=opened.run,
        task=opened.task,
        attempt=opened.attempt,
        tags=opened.tags,
        status=status,
        reward=REWARDS.get(status),
        interrupted=interrupted,
        erased=any(each.is_erased for each in entries),
        warm=opened.warm,
        response=evidence.response,
        started_at=started_at,
        ended_at=None if contents.is_alive else last_time,
        trace_id=opened.trace_id,
        usage=_usage(entries, "agent"),
        user_usage=_usage(entries, "user"),
        judge_usage=_usage(entries, "judge"),
        actor=shared(actors.distinct),
        actors=actors.distinct,
        provenance=_provenance(opened, entries),
        coverage=_coverage(opened, entries, evidence),
        messages=tuple(Utterance(e.entry.role, e.entry.text, e.time) for e in entries if isinstance(e.entry, Said)),
        calls=tuple(_call_result(call, actors, hints.get(call.seq)) for call in evidence.calls),
        model_calls=model_calls(entries),
        effects=tuple(result_of(each) for each in net.effects if each.op not in SCHEMA_OPS),
        schema_changes=tuple(result_of(each) for each in net.effects if each.op in SCHEMA_OPS),
        undone=tuple(map(result_of, net.undone)),
        meanwhile=tuple(
            effect_result(entry.store, change.load(), [entry], actors)
            for entry in changed
            if entry.meanwhile is not None
            for change in entry.changes
        ),
        findings=findings,
        cause=diagnosis.cause if diagnosis else None,
        cause_call=diagnosis.call if diagnosis else None,
        claimed_success=claimed_success(evidence) if status == "fail" else None,
        tool_errors=tool_errors(evidence.calls),
        judgements=tuple(evidence.judgements),
        regrades=tuple(Regrade(t, e.status, e.findings, e.task_hash) for t, e in additions if isinstance(e, Graded)),
        notes=tuple(Note(time, each.author, each.text) for time, each in additions if isinstance(each, Noted)),
    )


def damage_of(trial: TrialResult) -> str | None:
    """Return what is wrong with the trial's record, if anything."""
    message = trial.findings[0].message if trial.status == "error" and trial.findings else ""
    return message if message.startswith(_DAMAGED) else None


def opening(trial_id: str, entries: Sequence[Stamped]) -> Opened:
    """Return the first entry, or a blank one if it is damaged."""
    opened = entries[0].entry if entries else None
    if not isinstance(opened, Opened):
        return Opened(format=0, trial=trial_id, trace_id="", span_id="")
    return opened


def _is_interrupted(contents: Contents) -> bool:
    """Damage never counts as interruption, or an edit could remove a failed attempt from its run."""
    if contents.damage is not None:
        return False
    return contents.seal.interrupted if contents.seal else not contents.is_alive


def plain_row(row: Row | None) -> dict[str, JsonValue] | None:
    return None if row is None else plain_cells(row)


def _false_hints_by_call(entries: Sequence[Stamped], evidence: Evidence) -> dict[int, Certainty]:
    by_entry = false_hints(entries, evidence)
    by_call: dict[int, Certainty] = {}
    for stamped in entries if by_entry else ():
        if stamped.number in by_entry and isinstance(stamped.entry, Changed):
            by_call.setdefault(stamped.entry.calls[0], by_entry[stamped.number])
    return by_call


def _call_result(call: Call, actors: Actors, false_hint: Certainty | None) -> CallResult:
    actor = actors.of_call.get(call.seq, NOBODY)
    return CallResult(
        call.seq,
        call.server,
        call.tool,
        call.arguments,
        not call.succeeded,
        call.started_at,
        call.ended_at,
        call.result,
        call.error,
        call.refused,
        call.fault,
        agent=actor.agent,
        subject=actor.subject,
        verified=actor.verified,
        false_read_only=false_hint == "certain",
        maybe_false_read_only=false_hint == "maybe",
    )


def _verdict(
    contents: Contents, opened: Opened, evidence: Evidence, *, interrupted: bool
) -> tuple[Status, tuple[Finding, ...]]:
    graded = next((each.entry for each in reversed(contents.entries) if isinstance(each.entry, Graded)), None)
    if contents.damage is not None:
        reason = f"{_DAMAGED}{contents.damage}"
    elif interrupted:
        reason = "the trial was interrupted before its record was complete"
    elif graded is not None and contents.seal is not None:
        return graded.status, graded.findings
    elif opened.task is None:
        return "recorded", tuple(evidence.problems)
    else:
        reason = "the trial is still open" if contents.is_alive else "the trial ended without a verdict"
    return "error", (Finding("evaluation_error", reason), *evidence.problems)


def _usage(entries: Iterable[Stamped], spender: str) -> Usage:
    spent = (each.entry for each in entries if isinstance(each.entry, Spent))
    return sum((each.usage for each in spent if each.spender == spender), Usage())


def _provenance(opened: Opened, entries: Iterable[Stamped]) -> Provenance:
    pages = list(tool_lists(entries))
    tools = {f"{server}.{tool.get('name')}": _digest(tool) for server, listed in pages for tool in listed}
    tools_hash = _digest(tools) if pages else None
    return Provenance(opened.task_hash, opened.baseline_hash, tools_hash, opened.agent_version, tools)


def _digest(document: JsonValue) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def _coverage(opened: Opened, entries: Iterable[Stamped], evidence: Evidence) -> Coverage:
    stores = {}
    for entry in (each.entry for each in entries if isinstance(each.entry, Watching)):
        unlisted = tuple(each for step in evidence.steps if step.store == entry.store for each in step.unlisted)
        stores[entry.store] = StoreCoverage(
            entry.isolation,
            entry.method,
            entry.pace,
            (*entry.ignore, *entry.ignore_parts),
            unlisted,
            exclude=entry.exclude,
        )
    return Coverage(stores, opened.redact, opened.credentials)


def row_id(store: str, change: Change | Effect) -> Hashable:
    row = {} if change.op in SCHEMA_OPS else change.key or change.before or change.after or {}
    return store, change.table, row_identity(row)


def effect_result(store: str, change: Change | Effect, writes: Sequence[Changed], actors: Actors) -> EffectResult:
    """`writes` are the entries that hold the changes behind it."""
    attributions = {actors.attribution(each) for each in writes}
    actor = shared(map(actors.of_change, writes))
    return EffectResult(
        store,
        change.table,
        change.op,
        plain_row(change.key) or {},
        plain_row(change.before),
        plain_row(change.after),
        change.calls if isinstance(change, Effect) else writes[0].calls,
        attribution=attributions.pop() if len(attributions) == 1 else "during",
        agent=actor.agent,
        subject=actor.subject,
        verified=actor.verified,
    )


class _EffectResults:
    """Finds the writes behind each net effect."""

    def __init__(self, actors: Actors, entries: Iterable[Changed], evidence: Evidence) -> None:
        self._actors = actors
        self._writes: defaultdict[Hashable, list[Changed]] = defaultdict(list)
        recorded = (each for each in entries if each.meanwhile is None)
        for changed, step in zip(recorded, evidence.steps, strict=True):
            for change in step.changes:
                self._writes[row_id(step.store, change)].append(changed)

    def of(self, effect: Effect) -> EffectResult:
        calls = set(effect.calls)
        writes = [each for each in self._writes[row_id(effect.store, effect)] if calls.issuperset(each.calls)]
        return effect_result(effect.store, effect, writes, self._actors)
