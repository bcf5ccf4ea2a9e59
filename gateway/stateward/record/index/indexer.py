"""Bringing the index up to date with the chain."""

import contextlib
import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import datetime

import msgspec
from sqlalchemy import Connection, Engine, delete, insert, select

from stateward.record.format import json, lines
from stateward.record.format.entries import Stamped
from stateward.record.format.layout import Name, Part
from stateward.record.format.lines import DamageError, Tip
from stateward.record.format.signed_entries import Erased, Link, Pinned, Pruned
from stateward.record.home import Home
from stateward.record.index.database import Tables, microseconds, term_number
from stateward.record.index.events import Events, names_in
from stateward.record.index.summaries import RunListing, TrialSummary
from stateward.record.index.terms import task_term, word_terms
from stateward.record.results.trials import trial_result
from stateward.record.storage import journal
from stateward.record.storage.chain import START
from stateward.record.verify.inspector import Inspector, Pin
from stateward.record.verify.verify import SealState, verify_trial
from stateward_checks.model.errors import StatewardError

CONTENTS_VERSION = 8
"""Raise it when tables, terms or summaries change. An index of another version is built again, with no migration."""

_BATCH = 500
_MAX_NAMES = 5000
_MAX_NAME_LENGTH = 200


class Progress(msgspec.Struct):
    """How far the index has read the chain, and the problems that it found."""

    offset: int = 0
    tip: Tip = START
    last_line: bytes = b""
    problems: list[str] = []
    rewritten: str | None = None
    """Set when an indexed entry has vanished from the chain. Only an explicit rebuild clears it."""
    modified: int = 0
    """The chain file's mtime when it was read. A damaged chain that has changed since may have been restored."""
    pruned_before: datetime | None = None
    version: int = 1
    names: set[tuple[str, str]] = msgspec.field(default_factory=set)
    """The tables, tools and agents in the indexed trials."""


class Pins(msgspec.Struct):
    """The chain's pins for a trial's seal and latest addition, and its hashes of the erased lines."""

    seal: Pin | None = None
    added: Pin | None = None
    erased: dict[Part, str] = {}
    file_stamp: str = ""
    """`Layout.file_stamp` just before a sealed trial was read."""

    def verify(self, home: Home, trial_id: str) -> SealState:
        erased = {Name(part, trial_id): each for part, each in self.erased.items()}
        return verify_trial(home, trial_id, journal_pin=self.seal, added_pin=self.added, erased=erased)


@dataclass(slots=True)
class _Trial:
    position: int
    run: str | None
    pins: Pins = field(default_factory=Pins)
    is_indexed: bool = False


PROGRESS, PINS = msgspec.json.Decoder(Progress), msgspec.json.Decoder(Pins)


class Indexer:
    """Updates the index, one transaction per batch. The caller locks out other indexers."""

    def __init__(self, home: Home, engine: Engine, tables: Tables) -> None:
        self._home, self._engine, self._tables = home, engine, tables
        self._names: set[tuple[str, str]] = set()

    def clear(self, progress: Progress) -> Progress:
        stored, metadata = self._stored(), self._tables.metadata
        with self._engine.begin() as connection:
            for table in metadata.tables.values():
                connection.execute(delete(table))
            if stored is None or stored.version != CONTENTS_VERSION:
                # Its tables may have other columns.
                metadata.drop_all(connection)
                metadata.create_all(connection)
            self._save(connection, progress)
        return progress

    def forget(self) -> None:
        """Clear all but the sign that the chain was rewritten."""
        self.clear(Progress(rewritten=self._resume(0, 0).rewritten))

    def catch_up(self) -> Progress:
        size, modified = self._home.chain.size(), self._home.layout.chain.stat().st_mtime_ns
        progress = self._resume(size, modified)
        inspector = Inspector(self._home.keys.published(), progress.tip)
        raw_lines = self._home.chain.raw_lines(progress.offset, size)
        while batch := list(itertools.islice(raw_lines, _BATCH)):
            links = [(inspector.tip.lines - 1, link) for link in inspector.links(batch)]
            with self._engine.begin() as connection:
                self._index_links(connection, links, progress)
                progress.offset += sum(map(len, batch))
                progress.tip, progress.last_line, progress.modified = inspector.tip, batch[-1], modified
                progress.problems = list(dict.fromkeys(progress.problems + inspector.report.problems))[:20]
                self._save(connection, progress)
        return progress

    def reindex(self, trial_ids: Collection[str]) -> None:
        """Index these trials again: their files changed, or were damaged and may have been restored."""
        with self._engine.begin() as connection:
            self._store_trials(connection, self._indexed_trials(connection, trial_ids))

    def _resume(self, size: int, modified: int) -> Progress:
        """Return the saved progress, or clear the index if the chain has changed behind it or lists a new erasure."""
        progress = self._stored()
        if progress is None:
            return self.clear(Progress())
        if progress.problems and progress.modified != modified:
            return self.clear(Progress(rewritten=progress.rewritten))
        last = b"".join(self._home.chain.raw_lines(progress.offset - len(progress.last_line), progress.offset))
        if last != progress.last_line:
            lost = f"the chain, entry {progress.tip.lines - 1}: it is gone or changed since the index read it"
            return self.clear(Progress(rewritten=lost))
        unread = self._home.chain.raw_lines(progress.offset, size)
        if progress.version != CONTENTS_VERSION or any(b'"entry":{"kind":"erased"' in raw for raw in unread):
            return self.clear(Progress(rewritten=progress.rewritten))
        return progress

    def _stored(self) -> Progress | None:
        with self._engine.connect() as connection:
            stored = connection.scalar(select(self._tables.progress.c.state))
        return None if stored is None else json.decode(stored, PROGRESS)

    def _save(self, connection: Connection, progress: Progress) -> None:
        progress.version = CONTENTS_VERSION
        names = (each for each in self._names - progress.names if len(each[1]) <= _MAX_NAME_LENGTH)
        progress.names.update(list(itertools.islice(names, _MAX_NAMES - len(progress.names))))
        connection.execute(delete(self._tables.progress))
        connection.execute(insert(self._tables.progress), {"state": json.encode(progress)})

    def _index_links(self, connection: Connection, links: list[tuple[int, Link]], progress: Progress) -> None:
        pins = [(position, link) for position, link in links if isinstance(link, Pinned)]
        erased = [file for _, link in links if isinstance(link, Erased) for file in link.files if file.part != "run"]
        ids = {link.id for _, link in pins if link.part != "run"} | {file.id for file in erased}
        trials: dict[str, _Trial] = {}
        for start in range(0, len(ordered := list(ids)), _BATCH):
            trials |= self._indexed_trials(connection, ordered[start : start + _BATCH])
        for position, link in pins:
            if link.part == "run":
                self._store_run(connection, link.id, position)
                continue
            trial = trials.setdefault(link.id, _Trial(position, link.run))
            if link.part == "added":
                trial.pins.added = Pin.of(link)
            elif link.of == "sealed":
                trial.pins.seal = trial.pins.seal or Pin.of(link)
        for file in erased:
            if file.id in trials:
                trials[file.id].pins.erased[file.part] = file.hash
        self._store_trials(connection, trials)
        for _, pruned in links:
            if isinstance(pruned, Pruned):
                self._delete_trials(
                    connection, [each.position for each in self._indexed_trials(connection, pruned.trials).values()]
                )
                connection.execute(delete(self._tables.runs).where(self._tables.runs.c.id.in_(pruned.runs)))
                progress.pruned_before = max(pruned.before, progress.pruned_before or pruned.before)

    def _indexed_trials(self, connection: Connection, ids: Collection[str]) -> dict[str, _Trial]:
        trials = self._tables.trials.c
        rows = connection.execute(select(trials.id, trials.position, trials.run, trials.pins).where(trials.id.in_(ids)))
        return {id_: _Trial(position, run, json.decode(pins, PINS), True) for id_, position, run, pins in rows}

    def _delete_trials(self, connection: Connection, positions: list[int]) -> None:
        for table in (self._tables.terms, self._tables.trials) if positions else ():
            connection.execute(delete(table).where(table.c.position.in_(positions)))

    def _store_run(self, connection: Connection, run_id: str, position: int) -> None:
        runs = self._tables.runs
        try:
            state = self._home.run_state(run_id)
        except StatewardError:
            return  # It is pruned or damaged. Opening it says which.
        listing = RunListing(
            id=run_id,
            agent=state.plan.agent,
            started_at=state.started_at,
            ended_at=state.ended_at,
            stopped=state.stopped,
            tasks=len(state.plan.tasks),
            repeats=state.plan.repeats,
        )
        stored = {"listing": json.encode(listing)}
        if not connection.execute(runs.update().where(runs.c.id == run_id), stored).rowcount:
            connection.execute(insert(runs), {"id": run_id, "position": position, **stored})

    def _store_trials(self, connection: Connection, trials: dict[str, _Trial]) -> None:
        self._delete_trials(connection, [trial.position for trial in trials.values() if trial.is_indexed])
        rows, terms = [], []
        for trial_id, trial in trials.items():
            row, numbers = self._trial_row(trial_id, trial)
            rows.append(row)
            of_trial = {"last_change": row["last_change"] or 0, "position": trial.position}
            terms += [{"term": number, **of_trial} for number in numbers]
            if len(terms) > 20 * _BATCH:
                connection.execute(insert(self._tables.terms), terms)
                terms = []
        for table, values in ((self._tables.trials, rows), (self._tables.terms, terms)):
            if values:
                connection.execute(insert(table), values)

    def _trial_row(self, trial_id: str, trial: _Trial) -> tuple[dict[str, object], Iterable[int]]:
        seal = trial.pins.seal
        trial.pins.file_stamp = self._home.layout.file_stamp(trial_id)
        contents = self._home.read_files(trial_id)[0] if seal else self._opening(trial_id)
        if seal and contents.damage is None and (contents.seal is None or self._last_hash(trial_id) != seal.hash):
            contents.damage = DamageError(Name("journal", trial_id), seal.entry, "it is not the seal in the chain")
        damage = str(contents.damage) if contents.damage else None
        # Reading a file does not show that an addition is gone, or that a copy from before an erasure was put back.
        if not damage and (trial.pins.added or trial.pins.erased):
            damage = trial.pins.verify(self._home, trial_id).problem
        summary = TrialSummary.of(trial_result(trial_id, contents, ()), damage)
        events = list(Events(trial_id, contents))
        self._names |= names_in(events)
        times, terms = [], {task_term(summary.listed_task or "")}
        for event, found_by, sighting in events:
            times += [event.time, sighting.since] if sighting else [event.time]
            terms |= found_by | word_terms(event)
        row = {
            "position": trial.position,
            "id": trial_id,
            "run": trial.run,
            "counts_as": summary.counts_as and summary.counts_as.status,
            "is_open": seal is None,
            "is_damaged": damage is not None,
            "first_change": microseconds(min(times)) if times else None,
            "last_change": microseconds(max(times)) if times else None,
            "pins": json.encode(trial.pins),
            "summary": json.encode(summary),
        }
        return row, set(map(term_number, terms))

    def _opening(self, trial_id: str) -> journal.Contents:
        """Read only the first entry: an open journal may be long, and is read again once sealed."""
        contents = journal.Contents(is_alive=True)
        with contextlib.suppress(DamageError):
            first = next(journal.read(self._home.journal_file(trial_id), Name("journal", trial_id)), None)
            if isinstance(first, Stamped):
                contents.entries.append(first)
        return contents

    def _last_hash(self, trial_id: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), self._home.journal_file(trial_id).open("rb") as stream:
            last = lines.split(next(lines.backwards(stream), b""))
            return last.hash if last else None
        return None
