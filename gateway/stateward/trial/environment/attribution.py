"""Which calls may have made a change, and how sure that is."""

import math
import re
import secrets
import time
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Protocol

import msgspec

from stateward.record.format import json
from stateward.record.format.entries import Attribution, Changed, Entry, Message, Sighting, StoredChange
from stateward_adapters.stores.protocol import StoreSpec, Transaction
from stateward_checks.model.errors import EvaluationError
from stateward_checks.model.values import JsonValue

_KEPT_CALLS = 1024
_UNANSWERED_SECONDS = 600.0
"""For how long a call that got no reply is taken to be running still."""
_LATE_SECONDS = 60.0
"""For how long a call's arguments may explain a later write."""
_MAX_REQUEST_LENGTH = 4096
_COMPARED_ROWS = 20


class ChangeSink(Protocol):
    """Where a tracker records changes: one journal of a trial. Neither method raises."""

    def record(self, entry: Entry) -> None: ...

    def record_error(self, error: EvaluationError) -> None: ...


@dataclass
class _Call:
    sink: ChangeSink | None
    """None once its journal has left."""
    seq: int
    actor: Hashable
    started: float
    read_only: bool
    request: str | None
    """None if it is too long to keep."""
    answered: float = math.inf

    @cached_property
    def words(self) -> set[str]:
        match json.parse(self.request or ""):
            case {"params": {"arguments": arguments}}:
                return _words(arguments)
        return set()


class Attributor:
    """Follows the calls of every journal that tracks one store, and records each change with its calls."""

    def __init__(self, spec: StoreSpec, *, graded: bool) -> None:
        self.sinks: dict[ChangeSink, object] = {}
        """Each journal, and its trial. That is the same for the old journal and the new one in a roll-over."""
        self._spec = spec
        self._graded = graded
        self._has_background_work = spec.until is not None
        self._in_flight: dict[tuple[ChangeSink, int], _Call] = {}
        """The calls that have started, until the capture after their reply."""
        self._uncaptured: list[_Call] = []
        """Calls that have ended with no complete capture since."""
        self._ended: deque[_Call] = deque()
        """Recent calls, since a transaction may commit after the reply of the call that made it."""
        self._forgotten_until = -math.inf
        self._late_tables: set[str] = set()
        """The tables that a server has written with no call in flight."""
        self._latest_replies: dict[Hashable, float] = {}
        """When each of the last two actors last had a reply."""
        self._unanswered: deque[_Call] = deque(maxlen=_KEPT_CALLS)
        self._id = secrets.token_hex(8)
        self._captures = 0
        self._since = self._capture_began = datetime.now(UTC)

    @property
    def is_idle(self) -> bool:
        return not self._in_flight

    def leave(self, sink: ChangeSink) -> None:
        self.sinks.pop(sink, None)
        for call in [call for call in self._in_flight.values() if call.sink is sink]:
            self.end(sink, call.seq, is_captured=True)
        for call in (*self._ended, *self._uncaptured, *self._unanswered):
            if call.sink is sink:
                call.sink = None

    def start(
        self, sink: ChangeSink, seq: int, actor: Hashable, request: Message | None, *, has_services: bool
    ) -> None:
        self._has_background_work |= has_services
        text = request.text if request and len(request.text) <= _MAX_REQUEST_LENGTH else None
        self._in_flight[sink, seq] = _Call(
            sink, seq, actor, time.monotonic(), bool(request and request.read_only), text
        )

    def answer(self, sink: ChangeSink, seq: int, *, has_reply: bool) -> None:
        call = self._in_flight.get((sink, seq))
        if call is not None:
            self._note_reply(call)
            if not has_reply:
                self._unanswered.append(call)

    def end(self, sink: ChangeSink, seq: int, *, is_captured: bool) -> None:
        call = self._in_flight.pop((sink, seq), None)
        if call is None:
            return
        if call.answered == math.inf:
            self._note_reply(call)
        if not is_captured:
            self._uncaptured.append(call)
        self._ended.append(call)
        if len(self._ended) > _KEPT_CALLS:
            self._forgotten_until = max(self._forgotten_until, self._ended.popleft().answered)

    def _note_reply(self, call: _Call) -> None:
        call.answered = time.monotonic()
        others = [each for each in self._latest_replies.items() if each[0] != call.actor]
        self._latest_replies = dict([*others[-1:], (call.actor, call.answered)])

    def begin_capture(self) -> None:
        self._captures += 1
        self._capture_began = datetime.now(UTC)

    def record(self, found: list[tuple[Transaction | None, Changed]], *, is_complete: bool) -> None:
        """Record what one capture found. One that is not complete has left some changes for later."""
        calls = [*self._in_flight.values(), *(self._uncaptured if is_complete else ())]
        for transaction, changed in found:
            for sink, entry in self._entries(changed, transaction, calls):
                sink.record(entry)
        if is_complete:
            self._uncaptured = []
            self._since = self._capture_began

    def _entries(
        self, changed: Changed, transaction: Transaction | None, calls: list[_Call]
    ) -> Iterator[tuple[ChangeSink, Changed]]:
        is_ours = self._is_ours(transaction)
        # Grading keeps the calls of the capture, so that a verdict does not depend on a clock.
        if transaction is not None and not self._graded:
            calls = [] if is_ours is False else self._in_flight_during(transaction)
        tables = {each.table for each in changed.changes} | {each.table for each in changed.unlisted}
        # With several gateways, the call may have been another's.
        if is_ours and not calls and (transaction is None or transaction.gateways == 1):
            self._late_tables |= tables
        if is_ours and self._may_be_late(changed, tables, transaction, calls):
            is_ours = None
        attribution = self._attribution(transaction, calls, is_ours)
        seqs: defaultdict[ChangeSink, set[int]] = defaultdict(set)
        for call in calls:
            if call.sink is not None:
                seqs[call.sink].add(call.seq)
        # A change that no call explains goes to every trial, but only to its newest journal.
        for sink in list(seqs) or {trial: sink for sink, trial in self.sinks.items()}.values():
            entry = msgspec.structs.replace(changed, calls=tuple(sorted(seqs[sink])), attribution=attribution)
            entry.writer = transaction.writer if transaction else None
            if not self._graded and self._spec.isolation != "clone":
                entry.sighting = self._sighting(transaction, calls, sink, is_ours)
            yield sink, entry

    def _is_ours(self, transaction: Transaction | None) -> bool | None:
        """Whether one of the suite's servers wrote it, or None if that is not known."""
        if self._spec.isolation == "clone":
            return True
        if transaction is None or self._spec.writers is None:
            return None
        return self._spec.writers.include(transaction.writer)

    def _may_be_late(
        self, changed: Changed, tables: set[str], transaction: Transaction | None, calls: list[_Call]
    ) -> bool:
        """Whether it may have been written for an earlier call of another actor than the one in flight."""
        if not calls and transaction is not None and transaction.gateways > 1:
            # Anybody's call may be in flight at another gateway, which cannot know of the earlier ones here.
            return self._may_follow_another_actor(object(), transaction.earliest, tables, was_open=False)
        began = transaction.began if transaction else math.inf
        for call in calls:
            if self._may_follow_another_actor(call.actor, call.started, tables, was_open=began < call.started):
                return True
        return len(calls) == 1 and self._fits_another_actor(calls[0], changed, transaction)

    def _may_follow_another_actor(self, actor: Hashable, started: float, tables: set[str], *, was_open: bool) -> bool:
        """Whether these tables may still be written for someone else's call, when this actor's has started.

        The suite says so with `settle` or services. A server shows it by writing outside any call, by never
        replying, or by a transaction that was open already.
        """
        for earlier in self._unanswered:
            if earlier.actor != actor and started < earlier.answered + _UNANSWERED_SECONDS:
                return True
        is_unbounded = was_open or self._has_background_work or not tables.isdisjoint(self._late_tables)
        seconds = math.inf if is_unbounded else self._spec.settle
        replies = (answered for other, answered in self._latest_replies.items() if other != actor)
        return seconds > 0 and any(started < answered + seconds for answered in replies)

    def _fits_another_actor(self, call: _Call, changed: Changed, transaction: Transaction | None) -> bool:
        """Whether someone else's recent call explains the change as well, as it does a server's first late write.

        It does unless this call's arguments hold more of what was written, and its tool is not marked read-only.
        """
        since = call.started - _LATE_SECONDS
        recent = (each for each in (*self._ended, *self._in_flight.values()) if each.answered > since)
        others = [each for each in recent if each.actor != call.actor and not each.read_only]
        if not others:
            return False
        if call.read_only or any(each.request is None for each in (call, *others)):
            return True
        rows = [_written_words(row) for row in changed.changes[:_COMPARED_ROWS]]
        written = set[str]().union(*rows)
        theirs = {frozenset(each.words & written) for each in others}
        if any(len(words) >= len(call.words & written) for words in theirs):
            return True
        # Unless the rows are one transaction's, the call's own may be mixed with a late one.
        is_mixed = transaction is None or self._graded
        return is_mixed and any(len(words & row) > len(call.words & row) for words in theirs for row in rows)

    def _in_flight_during(self, transaction: Transaction) -> list[_Call]:
        calls = [*self._in_flight.values(), *self._ended]
        return [call for call in calls if call.started <= transaction.latest and transaction.earliest <= call.answered]

    def _attribution(self, transaction: Transaction | None, calls: list[_Call], is_ours: bool | None) -> Attribution:
        if is_ours is False:
            return "other"
        if not calls:
            return "none"
        is_alone = len({(call.sink, call.seq) for call in calls}) == 1 and calls[0].sink is not None
        if transaction is not None:
            in_time = {(call.sink, call.seq) for call in self._in_flight_during(transaction)}
            is_alone &= in_time == {(calls[0].sink, calls[0].seq)}
            is_alone &= transaction.gateways == 1 and self._knows_calls_of(transaction)
        return "call" if is_ours and is_alone else "during"

    def _knows_calls_of(self, transaction: Transaction) -> bool:
        return transaction.earliest > self._forgotten_until

    def _sighting(
        self, transaction: Transaction | None, calls: list[_Call], sink: ChangeSink, is_ours: bool | None
    ) -> Sighting:
        elsewhere = sum(call.sink is not sink for call in calls)
        sighting = Sighting(self._id, self._captures, self._since, elsewhere)
        if transaction is not None:
            sighting.transaction, sighting.gateways = transaction.id, transaction.gateways
            sighting.by_server = bool(is_ours) and self._knows_calls_of(transaction)
        return sighting


def _written_words(row: StoredChange) -> set[str]:
    new = [cell for column, cell in (row.after or {}).items() if cell != (row.before or {}).get(column)]
    return _words([row.key, new])


def _words(document: JsonValue) -> set[str]:
    """Return the words of its values. Names are left out."""
    waiting, words = [document], set()
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value
        elif value is not None:
            words.update(re.findall(r"\w+", str(value)[:_MAX_REQUEST_LENGTH].lower()))
    return words
