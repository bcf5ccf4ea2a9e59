"""Reads one journal's audit events: its changes and its calls."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from stateward.record.format.entries import Changed, Message, Reverted, Sighting, Stamped, Troubled, Watching
from stateward.record.index import terms
from stateward.record.index.audit import AuditCall, AuditEvent, CallEvent
from stateward.record.index.terms import Term
from stateward.record.results.actors import NOBODY, Actors, is_request
from stateward.record.results.evidence import evidence_from
from stateward.record.results.hints import false_hints
from stateward.record.results.models import Actor
from stateward.record.results.trials import opening, plain_row, row_id
from stateward.record.storage.journal import Contents
from stateward_checks.model.effects import Views, net_effects
from stateward_checks.model.evidence import Call, Op
from stateward_checks.model.values import JsonValue


class Found(NamedTuple):
    event: AuditEvent | CallEvent
    terms: set[Term]
    sighting: Sighting | None = None


class Events:
    def __init__(self, trial_id: str, contents: Contents) -> None:
        self._contents = contents
        entries = self._entries = contents.entries
        evidence = evidence_from(entries, redacted=True)
        self._opened = opening(trial_id, entries)
        self._actors = Actors(self._opened, entries)
        self._calls = {call.seq: call for call in evidence.calls}
        self._audit_calls = {call.seq: self._audit_call(call) for call in evidence.calls}
        self._reverted = {each.entry.store for each in entries if isinstance(each.entry, Reverted)}
        self._false_hints = false_hints(entries, evidence)
        self._views = Views(evidence.stores)
        self._undone: dict[Hashable, set[int]] = {}
        for effect in net_effects(evidence.steps, evidence.stores).undone:
            self._undone.setdefault(row_id(effect.store, effect), set()).update(effect.calls)

    def __iter__(self) -> Iterator[Found]:
        """Yield each write, also to an ignored table, and then each call."""
        rows: Counter[int] = Counter()
        row_terms: defaultdict[int, set[Term]] = defaultdict(set)
        first_messages: dict[int, Stamped] = {}
        for stamped in self._entries:
            entry = stamped.entry
            if isinstance(entry, Message) and entry.call is not None:
                first_messages.setdefault(entry.call, stamped)
            elif isinstance(entry, Changed):
                calls = self._calls_of(entry)
                shared = _call_terms(calls) | {terms.A_CHANGE} | ({terms.ON_A_SOURCE} if entry.sighting else set())
                count, of_rows = 0, set[Term]()
                for event, own in self._changes(stamped, entry, calls):
                    count += event.unlisted or 1
                    of_rows |= own
                    yield Found(event, shared | own, entry.sighting)
                for call in calls:
                    rows[call.seq] += count
                    row_terms[call.seq] |= of_rows
        captured = self._captured_calls()
        for seq, stamped in first_messages.items():
            call, made = self._audit_calls[seq], self._calls[seq]
            listed = CallEvent(
                **self._occurrence(stamped, self._actors.of_call.get(seq, NOBODY)),
                call=call,
                result=made.result,
                error=made.error,
                rows=rows[seq],
                captured=seq in captured or call.refused is not None,
            )
            kind = terms.A_CALL if rows[seq] else terms.A_QUIET_CALL
            yield Found(listed, _call_terms([call]) | row_terms[seq] | {kind})

    @property
    def awaits_capture(self) -> bool:
        """Whether a call was made, and a store has put off capturing its changes."""
        latest = {each.entry.store: each.entry for each in self._entries if isinstance(each.entry, Watching)}
        puts_off = (each.behind or (each.pace == "at_end" and not self._has_ended) for each in latest.values())
        return bool(self._calls) and any(puts_off)

    @property
    def _has_ended(self) -> bool:
        return self._contents.seal is not None and not self._contents.seal.interrupted

    def _captured_calls(self) -> set[int]:
        """Return the calls after whose reply every store is known to have been captured."""
        if self.awaits_capture:
            return set()
        captured, answered = set[int](), set[int]()
        for entry in (each.entry for each in self._entries):
            if isinstance(entry, Troubled) and entry.finding.message.startswith("store `"):
                return captured
            if isinstance(entry, Message) and entry.outcome and entry.call is not None:
                answered.add(entry.call)
            elif isinstance(entry, Message) and is_request(entry):
                # A reply reaches the agent only after its capture.
                captured |= answered
                answered = set()
        return captured | answered if self._has_ended or self._contents.is_alive else captured

    def _calls_of(self, changed: Changed) -> tuple[AuditCall, ...]:
        seqs = () if changed.attribution == "other" else changed.calls
        return tuple(self._audit_calls[seq] for seq in seqs if seq in self._audit_calls)

    def _changes(
        self, stamped: Stamped, changed: Changed, calls: tuple[AuditCall, ...]
    ) -> Iterator[tuple[AuditEvent, set[Term]]]:
        store = changed.store
        occurrence = self._occurrence(stamped, self._actors.of_change(changed))
        false_hint = self._false_hints.get(stamped.number)

        def event(table: str, op: Op, **rest: JsonValue) -> AuditEvent:
            is_ignored = self._views[store, table].ignored
            return AuditEvent(
                **occurrence,
                store=store,
                isolation=self._actors.isolations.get(store),
                table=table,
                op=op,
                attribution=self._actors.attribution(changed),
                writer=changed.writer,
                calls=calls,
                reverted=store in self._reverted,
                ignored=is_ignored,
                false_read_only=false_hint == "certain" and not is_ignored,
                maybe_false_read_only=false_hint == "maybe" and not is_ignored,
                meanwhile=changed.meanwhile is not None,
                **rest,
            )

        for change in (each.load() for each in changed.changes):
            undoing = self._undone.get(row_id(store, change)) if self._undone else None
            rows = {"key": plain_row(change.key), "before": plain_row(change.before), "after": plain_row(change.after)}
            found = event(change.table, change.op, undone=undoing is not None and undoing >= set(changed.calls), **rows)
            yield found, terms.table_terms(store, change.table) | terms.key_terms(change)
        for unlisted in changed.unlisted:
            found = event(unlisted.table, unlisted.op, key={}, unlisted=unlisted.count)
            yield found, terms.table_terms(store, unlisted.table) | {terms.ANY_ROW}

    def _occurrence(self, stamped: Stamped, actor: Actor) -> dict[str, JsonValue]:
        opened = self._opened
        where = {"trial": opened.trial, "entry": stamped.number, "run": opened.run, "task": opened.task}
        who = {"agent": actor.agent, "subject": actor.subject, "verified": actor.verified}
        return {"time": stamped.time, **where, **who}

    def _audit_call(self, call: Call) -> AuditCall:
        actor = self._actors.of_call.get(call.seq, NOBODY)
        return AuditCall(
            seq=call.seq,
            server=call.server,
            tool=call.tool,
            arguments=call.arguments,
            is_error=not call.succeeded,
            subject=actor.subject,
            refused=call.refused,
            agent=actor.agent,
            verified=actor.verified,
            trial=self._opened.trial,
        )


def names_in(events: Iterable[Found]) -> set[tuple[str, str]]:
    """Return the names of tables, tools and agents, with which a mistyped one is compared."""
    names = set()
    for event, _, _ in events:
        if isinstance(event, AuditEvent):
            names.add(("table", event.table))
        else:
            names |= {("tool", event.call.tool), ("agent", event.call.agent or "")}
    return {(kind, name) for kind, name in names if name}


def _call_terms(calls: Sequence[AuditCall]) -> set[Term]:
    named = [("tool", name.lower()) for call in calls for name in (call.tool, f"{call.server}.{call.tool}")]
    named += [("agent", call.agent.lower()) for call in calls if call.agent is not None]
    named += [("subject", call.subject) for call in calls if call.subject is not None]
    return set(named)
