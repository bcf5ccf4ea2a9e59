"""Collects the matches of one audit query, journal by journal."""

import functools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from datetime import datetime

from stateward.record.index.audit import Audit, AuditEvent, CallEvent, Query
from stateward.record.index.copies import Copies, Copy, copy_of, merge
from stateward.record.index.database import microseconds
from stateward.record.index.events import Events, names_in
from stateward.record.index.terms import Wanted, mentions_key
from stateward.record.storage.journal import Contents
from stateward.record.verify.verify import SealState
from stateward_checks.model.errors import suggest

_KEPT_JOURNALS = 16


class Search:
    def __init__(
        self,
        wanted: Wanted,
        needed: int | None,
        load: Callable[[str], tuple[Contents, SealState]],
        tracking: Callable[[datetime, datetime], Iterable[str]],
    ) -> None:
        """`needed` is how many of the newest are wanted. `tracking` lists the trials on a source between two times."""
        self._wanted, self._needed, self._load, self._tracking = wanted, needed, load, tracking
        self._found: list[AuditEvent | CallEvent] = []
        self._listed: set[Hashable] = set()
        self._copies_in = functools.lru_cache(_KEPT_JOURNALS)(lambda trial_id: Copies(self._read(trial_id)))
        self.problems: dict[str, None] = {}
        self.open_trials: set[str] = set()
        self.uncaptured: set[str] = set()
        self.names: set[tuple[str, str]] = set()

    def add(self, trial_id: str) -> None:
        events = list(self._read(trial_id))
        self.names |= names_in(events)
        groups: list[list[Copy]] = []
        for position, found in enumerate(events):
            if self._wanted.matches(found.event, found.terms):
                copy = copy_of(found, position)
                if copy is None:
                    self._found.append(found.event)
                elif copy.id not in self._listed:
                    self._listed.add(copy.id)
                    groups.append([copy])
        if groups:
            self._add_other_copies(trial_id, groups)
            self._found += map(merge, groups)

    def has_enough(self, next_change: int) -> bool:
        """Whether a trial last changed at that time, and so every older one, is beyond the page."""
        if self._needed is None or len(self._found) <= self._needed:
            return False
        self._found = self.newest_first()[: self._needed + 1]
        return next_change < microseconds(self._found[-1].time)

    def newest_first(self) -> list[AuditEvent | CallEvent]:
        return sorted(self._found, key=lambda event: (event.time, event.trial, event.entry), reverse=True)

    def _read(self, trial_id: str) -> Events:
        contents, seal = self._load(trial_id)
        problem = seal.problem or contents.damage
        if problem:
            self.problems[str(problem)] = None
        events = Events(trial_id, contents)
        if seal.state == "open":
            self.open_trials.add(trial_id)
        if events.awaits_capture:
            self.uncaptured.add(trial_id)
        return events

    def _add_other_copies(self, trial_id: str, groups: list[list[Copy]]) -> None:
        start = min(group[0].sighting.since for group in groups)
        end = max(group[0].event.time for group in groups)
        for other in self._tracking(start, end):
            for group in groups if other != trial_id else ():
                copy = self._copies_in(other).find(group[0], self._listed)
                if copy is not None:
                    self._listed.add(copy.id)
                    group.append(copy)


def answer(query: Query, search_by: Callable[[bool], Search], names: set[tuple[str, str]], page: slice) -> Audit:
    """`search_by` is told whether the query's key may be in any column. `names` are those known besides."""
    search, hints = search_by(False), []
    found = search.newest_first()
    if query.key and not found:
        search = search_by(True)
        found = search.newest_first()
        hints = ["No row has that key. These have the value in another column."] if found else []
    listed = found[page]
    return Audit(
        intact=not search.problems,
        problems=tuple(search.problems),
        open_trials=tuple(sorted(search.open_trials & {event.trial for event in listed})),
        uncaptured=tuple(sorted(search.uncaptured)),
        hints=tuple(hints if found else _nearest_names(query, names | search.names)),
        more=page.stop is not None and len(found) > page.stop,
        changes=tuple(_with_calls_ranked(each) for each in listed if isinstance(each, AuditEvent)),
        calls=tuple(each for each in listed if isinstance(each, CallEvent)),
    )


def _with_calls_ranked(change: AuditEvent) -> AuditEvent:
    """Put first the calls whose arguments hold the row's key. That is no proof, so the attribution stays."""
    if len(change.calls) < 2 or not change.key:
        return change
    calls = sorted(change.calls, key=lambda call: not mentions_key(call.arguments, change.key))
    return replace(change, calls=tuple(calls))


def _nearest_names(query: Query, names: set[tuple[str, str]]) -> Iterable[str]:
    """Yield a hint for each name in the query that no record has."""
    for kind, name in (("table", query.table), ("tool", query.tool), ("agent", query.agent)):
        known = {each for of_kind, each in names if of_kind == kind}
        if name and known and _unqualified(name) not in map(_unqualified, known):
            yield f"No {kind} `{name}` is in the records{suggest(name, known)}"


def _unqualified(name: str) -> str:
    return name.lower().rpartition(".")[2]
