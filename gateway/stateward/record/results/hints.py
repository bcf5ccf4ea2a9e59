"""Holding a tool's `readOnlyHint` against the rows that changed during its calls."""

from collections.abc import Iterable
from datetime import datetime
from typing import Literal

from stateward.record.format.entries import Changed, Message, Opened, Stamped, Watching
from stateward_checks.matching.overflow import has_unlisted_effects
from stateward_checks.model.effects import net_effects
from stateward_checks.model.evidence import Call, Evidence, Step
from stateward_checks.model.values import JsonValue

LIST_CHANGED = "notifications/tools/list_changed"

Certainty = Literal["certain", "maybe"]
"""`maybe`: the changes could be the work that another call had queued."""


def is_marked_read_only(tool: JsonValue) -> bool:
    annotations = tool.get("annotations") if isinstance(tool, dict) else None
    return isinstance(annotations, dict) and annotations.get("readOnlyHint") is True


def false_hints(entries: Iterable[Stamped], evidence: Evidence) -> dict[int, Certainty]:
    """Return, by the number of their entry, the changes that came while a read-only call alone was in flight."""
    if not any(call.read_only for call in evidence.calls):
        return {}
    calls = {call.seq: call for call in evidence.calls}
    queued = _QueuedWork()
    found: dict[int, Certainty] = {}
    for stamped in entries:
        match entry := stamped.entry:
            case Opened() if entry.continues:
                queued.note_sign(stamped.time, None)
            case Watching():
                queued.watch(entry)
            case Message() if entry.call in calls:
                queued.follow_call(calls[entry.call], stamped.time)
            case Changed():
                call = calls.get(entry.calls[0]) if len(entry.calls) == 1 else None
                if call is not None and call.read_only and _is_alone(entry) and _has_effects(entry, evidence):
                    found[stamped.number] = "maybe" if queued.may_explain(entry, call) else "certain"
                queued.note_sign(stamped.time, call.seq if call else None)
    return found


class _QueuedWork:
    """Whether other calls may still write, by what the stores' `settle` promises.

    Any call may have queued work, since hints are what is in doubt. One store's queue may write to any other.
    """

    def __init__(self) -> None:
        self._signs: list[tuple[datetime, int | None]] = []
        """When there was a message of a call or a change, and the call's `seq`, if there is just one."""
        self._unanswered: set[int] = set()
        self._settles = False
        self._quiet = 0.0
        self._can_see_it_end = True

    def watch(self, store: Watching) -> None:
        self._settles |= store.settles
        self._quiet = max(self._quiet, store.quiet)
        # An `until` is not asked between calls, and only a capture before a call shows that nothing had changed.
        if (store.settles and not store.quiet) or store.pace != "around_calls" or store.behind:
            self._can_see_it_end = False

    def note_sign(self, time: datetime, seq: int | None) -> None:
        self._signs.append((time, seq))

    def follow_call(self, call: Call, time: datetime) -> None:
        if call.refused is not None or call.fault == "error":
            return
        self.note_sign(time, call.seq)
        if call.ended_at is None or time < call.ended_at:
            self._unanswered.add(call.seq)
        else:
            self._unanswered.discard(call.seq)

    def may_explain(self, changed: Changed, call: Call) -> bool:
        latest = next((time for time, seq in reversed(self._signs) if seq != call.seq), None)
        if changed.attribution is None:
            # So old a journal does not say whether a store has `settle`.
            return latest is not None
        if not self._settles:
            return False
        if changed.sighting is not None:
            # The calls of other journals write to a shared source too, and this one does not hold them.
            return True
        if latest is None:
            return False
        is_quiet = self._can_see_it_end and (call.started_at - latest).total_seconds() >= self._quiet
        return not is_quiet or bool(self._unanswered - {call.seq})


def _is_alone(changed: Changed) -> bool:
    return changed.attribution != "other" and (changed.sighting is None or not changed.sighting.other_calls)


def _has_effects(changed: Changed, evidence: Evidence) -> bool:
    step = Step(changed.store, changed.calls, [change.load() for change in changed.changes], changed.unlisted)
    return bool(net_effects([step], evidence.stores).effects) or has_unlisted_effects(Evidence(evidence.stores, [step]))
