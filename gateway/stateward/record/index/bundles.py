"""Answers an audit from a bundle. It has no index, so every journal is read."""

import functools
import tempfile
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from stateward.record.format.entries import Changed
from stateward.record.format.layout import Layout, Name
from stateward.record.index.audit import Audit, Query
from stateward.record.index.search import Search, answer
from stateward.record.index.terms import Wanted
from stateward.record.storage import journal
from stateward.record.verify.bundle import unpack_journals, verify_bundle
from stateward.record.verify.verify import SealState
from stateward_checks.model.values import REDACTED

_NO_REDACTION_KEY = (
    "Some values in this bundle are redacted, and only the home that wrote it can find those by their real value."
)


def audit_bundle(file: Path, query: Query, *, limit: int | None = None) -> Audit:
    """The bundle is verified against the keys that it names. Raises `SuiteError` if the file is no bundle."""
    with tempfile.TemporaryDirectory(prefix="stateward-") as scratch:
        layout = Layout(Path(scratch))
        trial_ids = unpack_journals(file, layout)
        report = verify_bundle(file)
        journals = _Journals(layout, trial_ids)
        audit = answer(query, functools.partial(journals.search, query, limit), set(), slice(limit))
    hints = list(audit.hints)
    if journals.has_redacted and (query.key or query.subject or query.mentions):
        hints.append(_NO_REDACTION_KEY)
    if report.until is not None:
        start = "the first record" if report.since is None else _moment(report.since)
        pruned = f", but for {report.pruned:,} that were pruned" if report.pruned else ""
        hints.append(f"This bundle is for the trials from {start} to {_moment(report.until)}{pruned}.")
    problems = tuple(dict.fromkeys([*report.problems, *audit.problems]))
    return replace(audit, intact=not problems, problems=problems, hints=tuple(hints))


class _Journals:
    def __init__(self, layout: Layout, trial_ids: list[str]) -> None:
        self._layout, self._trial_ids = layout, trial_ids
        self._on_sources: dict[str, tuple[datetime, datetime]] = {}
        """The span of each trial's changes that other journals may hold too."""
        self.has_redacted = False
        for trial_id in trial_ids:
            times = [
                time
                for each in journal.load(layout, trial_id).entries
                if isinstance(each.entry, Changed) and each.entry.sighting
                for time in (each.entry.sighting.since, each.time)
            ]
            if times:
                self._on_sources[trial_id] = min(times), max(times)
            with layout.file(Name("journal", trial_id)).open(errors="replace") as stream:
                self.has_redacted = self.has_redacted or any(map(REDACTED.search, stream))

    def search(self, query: Query, limit: int | None, any_column: bool) -> Search:
        search = Search(Wanted(query, lambda _: None, any_column=any_column), limit, self._load, self._tracking)
        for trial_id in self._trial_ids:
            search.add(trial_id)
        return search

    def _load(self, trial_id: str) -> tuple[journal.Contents, SealState]:
        return journal.load(self._layout, trial_id), SealState("sealed")

    def _tracking(self, since: datetime, until: datetime) -> list[str]:
        return [each for each, (first, last) in self._on_sources.items() if first <= until and since <= last]


def _moment(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"
