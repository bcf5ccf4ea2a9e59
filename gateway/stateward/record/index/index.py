"""Finding runs, trials and changes without reading every journal. It can always be rebuilt from the records."""

import contextlib
import functools
import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from typing import Any, Self

import msgspec
from sqlalchemy import ColumnElement, Connection, Select, func, select
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from stateward.record.format import json
from stateward.record.home import Home
from stateward.record.index.audit import Audit, Query
from stateward.record.index.candidates import candidates
from stateward.record.index.database import FILE_NAME, URL_VARIABLE, Database, Tables, term_number
from stateward.record.index.indexer import PINS, Indexer, Progress
from stateward.record.index.search import Search, answer
from stateward.record.index.summaries import RunListing, RunSummary, TrialSummary
from stateward.record.index.terms import ON_A_SOURCE, Wanted, task_term
from stateward.record.results.runs import run_fields
from stateward.record.results.trials import trial_result
from stateward.record.storage import journal
from stateward.record.verify.verify import SealState, no_chain, verify_trial
from stateward_checks.model.errors import StatewardError

_RUNS, _TRIALS = msgspec.json.Decoder(RunListing), msgspec.json.Decoder(TrialSummary)
_MAX_PROBLEMS = 100
_REINDEXED_AT_ONCE = 500
CHECKED_TRIALS = 2000
"""A list of runs looks for edits to this many of their trials, so that its time does not grow with the home."""


class Index:
    """Queries over a home. Each first indexes the chain's new links, which is cheap if there are none. Thread-safe.

    It lives at `STATEWARD_INDEX_URL`, or else at `url`, or else in a SQLite file in the home.
    """

    def __init__(self, home: Home, url: str | None = None) -> None:
        self._home = home
        self._url = os.environ.get(URL_VARIABLE) or url
        self._database: Database | None = None
        self._progress = Progress()
        self._open_lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._database is not None:
            self._database.close()
            self._database = None

    def refresh(self, *, rebuild: bool = False) -> None:
        with self._open_lock:
            if self._database is None and self._home.chain.size():
                self._database = Database(self._home, self._url)
        database = self._database
        if database is None:
            return
        try:
            try:
                self._catch_up(database, rebuild=rebuild)
            except DBAPIError as error:
                if not database.is_corrupt(error):
                    raise
                database.discard()
                self._catch_up(database, rebuild=False)
        except SQLAlchemyError as error:
            raise database.explain(error) from error

    @property
    def problems(self) -> list[str]:
        """The damage that the latest query found in the chain."""
        return [*filter(None, [self._progress.rewritten]), *self._progress.problems]

    def runs(self, *, limit: int | None = None, offset: int = 0) -> list[RunListing]:
        """Return runs, newest first. An edit beyond `CHECKED_TRIALS` is noticed once its run or trial is opened."""
        with self._reading() as opened:
            if opened is None:
                return []
            connection, tables = opened
            runs = tables.runs.c
            page = select(runs.listing).order_by(runs.position.desc()).limit(limit).offset(offset)
            listings = [json.decode(each, _RUNS) for each in connection.scalars(page)]
            trials, unchecked = tables.trials.c, CHECKED_TRIALS
            for run in listings:
                newest = select(trials.id, trials.pins).where(trials.run == run.id).order_by(trials.position.desc())
                unchecked -= self._reindex_edited(connection, newest.limit(unchecked))
            damaged, still_open = (
                _by_run(connection, tables, flag) for flag in (trials.is_damaged.is_(True), trials.is_open.is_(True))
            )
            return [self._tallied(connection, tables, each, damaged[each.id], still_open[each.id]) for each in listings]

    def trials(
        self,
        *,
        run: str | None = None,
        outside_runs: bool = False,
        task: str | None = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> list[TrialSummary]:
        """Return trials, newest first: those of one run, those of no run, or all. `task` narrows them."""
        with self._reading() as opened:
            if opened is None:
                return []
            connection, tables = opened
            trials = tables.trials.c
            page = select(trials.summary).order_by(trials.position.desc()).limit(limit).offset(offset)
            if run is not None or outside_runs:
                page = page.where(trials.run == run)
            if task is not None:
                terms = tables.terms.c
                of_task = select(terms.position).where(terms.term == term_number(task_term(task)))
                page = page.where(trials.position.in_(of_task))
            self._reindex_edited(connection, page.with_only_columns(trials.id, trials.pins))
            return [self._current(json.decode(each, _TRIALS)) for each in connection.scalars(page)]

    def lists_trial(self, trial_id: str) -> bool:
        """Whether the chain lists the trial, even if its journal is gone."""
        with self._reading() as opened:
            return opened is not None and self._pins(*opened, trial_id) is not None

    def run(self, run_id: str) -> RunSummary:
        """Return the same metrics as `Home.run`, from the index alone."""
        # Asked first: a run that ends meanwhile must not look killed.
        is_locked = self._home.is_running(run_id)
        state = self._home.run_state(run_id)
        trials = sorted(self.trials(run=run_id), key=lambda each: (each.task or "", each.attempt, each.started_at))
        return RunSummary(
            **run_fields(state, ((each.counts_as, each.tags) for each in trials if each.counts_as)),
            trials=tuple(each for each in trials if each.ended_at and not each.interrupted),
            unfinished=tuple(each for each in trials if not each.ended_at or each.interrupted),
            plan=state.plan,
            running=state.ended_at is None and (is_locked or any(each.ended_at is None for each in trials)),
            gate=state.gate,
        )

    def seal_state(self, trial_id: str) -> SealState:
        """Verify a trial's files against their signatures and the chain's pins."""
        with self._reading() as opened:
            pins = None if opened is None else self._pins(*opened, trial_id)
        return self._seal_state(trial_id, pins)

    def audit(self, query: Query, *, limit: int | None = None, offset: int = 0) -> Audit:
        """Return the matching events. The index only selects journals; each is then verified and read."""
        needed = None if limit is None else offset + limit
        with self._reading() as opened:
            if opened is None:
                return self._audit_without_chain()
            search = functools.partial(self._search, *opened, query, needed)
            audit = answer(query, search, self._progress.names, slice(offset, needed))
        problems = (*self.problems, *audit.problems)
        pruned_before = self._progress.pruned_before
        return replace(audit, intact=not problems, problems=problems[:_MAX_PROBLEMS], pruned_before=pruned_before)

    def _search(
        self, connection: Connection, tables: Tables, query: Query, needed: int | None, any_column: bool
    ) -> Search:
        wanted = Wanted(query, self._home.placeholder_for, any_column=any_column)
        trials = tables.trials.c
        # The contents of open and damaged trials are not indexed, so they are always read.
        flagged = (select(trials.id).where(flag.is_(True)) for flag in (trials.is_open, trials.is_damaged))
        unindexed = list(dict.fromkeys(each for ids in flagged for each in connection.scalars(ids)))

        def load(trial_id: str) -> tuple[journal.Contents, SealState]:
            pins = self._pins(connection, tables, trial_id)
            return journal.load(self._home.layout, trial_id), self._seal_state(trial_id, pins)

        def tracking(since: datetime, until: datetime) -> list[str]:
            with candidates(connection, tables, [{ON_A_SOURCE}], since, until) as between:
                return [*unindexed, *(trial_id for trial_id, _ in between)]

        search = Search(wanted, needed, load, tracking)
        for trial_id in unindexed:
            search.add(trial_id)
        added = set(unindexed)  # They may have been sealed and indexed since.
        terms = [*wanted.keys, *wanted.words, *wanted.labels]
        with candidates(connection, tables, terms, query.since, query.until) as newest_first:
            for trial_id, last_change in newest_first:
                if search.has_enough(last_change):
                    break
                if trial_id not in added:
                    added.add(trial_id)
                    search.add(trial_id)
        return search

    def _audit_without_chain(self) -> Audit:
        """A home with no chain is new, unless it holds records."""
        # Files first: a writer holds the chain's lock from making its first file until it has pinned it.
        if next(self._home.layout.names(), None) is None or self._home.chain.size():
            return Audit()
        return Audit(intact=False, problems=(no_chain(self._home),))

    def _catch_up(self, database: Database, *, rebuild: bool) -> None:
        with database.exclusive():
            indexer = Indexer(self._home, database.engine, database.tables)
            if rebuild:
                indexer.clear(Progress())
            self._progress = indexer.catch_up()
            trials = database.tables.trials.c
            with database.engine.connect() as connection:
                marked = select(trials.id, trials.pins).where(trials.is_damaged.is_(True)).limit(_REINDEXED_AT_ONCE)
                damaged = connection.execute(marked).all()
            restored = [trial_id for trial_id, pins in damaged if self._seal_state(trial_id, pins).intact]
            if restored:
                indexer.reindex(restored)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[tuple[Connection, Tables] | None]:
        """Refresh, then yield a connection, or None for a home with no chain."""
        self.refresh()
        database = self._database
        if database is None:
            yield None
            return
        try:
            with database.engine.connect() as connection:
                yield connection, database.tables
        except SQLAlchemyError as error:
            raise database.explain(error) from error

    def _tallied(
        self, connection: Connection, tables: Tables, run: RunListing, damaged_trials: list[str], open_trials: list[str]
    ) -> RunListing:
        trials = tables.trials.c
        tally = select(trials.counts_as, func.count()).where(trials.run == run.id).group_by(trials.counts_as)
        counts = {row[0]: row[1] for row in connection.execute(tally)}
        passed, failed, errors = (counts.get(status, 0) for status in ("pass", "fail", "error"))
        damaged = len(damaged_trials)
        open_files = map(self._home.journal_file, open_trials)
        is_locked = self._home.is_running(run.id) or any(map(journal.is_locked, open_files))
        try:
            state = self._home.run_state(run.id)
            run = replace(run, ended_at=state.ended_at, stopped=state.stopped)
        except StatewardError:
            damaged += 1
        running = is_locked and run.ended_at is None
        total = passed + failed + errors
        return replace(run, trials=total, passed=passed, failed=failed, errors=errors, running=running, damaged=damaged)

    def _reindex_edited(self, connection: Connection, ids_and_pins: Select[Any, Any]) -> int:
        """Index again the sealed trials whose files changed since they were read. Return how many were checked."""
        stored = [(trial_id, json.decode(pins, PINS)) for trial_id, pins in connection.execute(ids_and_pins)]
        file_stamp, database = self._home.layout.file_stamp, self._database
        edited = [trial_id for trial_id, pins in stored if pins.seal and pins.file_stamp != file_stamp(trial_id)]
        if edited and database is not None:
            with database.exclusive():
                indexer = Indexer(self._home, database.engine, database.tables)
                for start in range(0, len(edited), _REINDEXED_AT_ONCE):
                    indexer.reindex(edited[start : start + _REINDEXED_AT_ONCE])
        return len(stored)

    def _pins(self, connection: Connection, tables: Tables, trial_id: str) -> bytes | None:
        pins: bytes | None = connection.scalar(select(tables.trials.c.pins).where(tables.trials.c.id == trial_id))
        return pins

    def _current(self, trial: TrialSummary) -> TrialSummary:
        """A trial whose process has died is not sealed until the next start, but it is no longer open."""
        if trial.ended_at is None and not journal.is_locked(self._home.journal_file(trial.id)):
            contents, additions = self._home.read_files(trial.id)
            damage = str(contents.damage) if contents.damage else None
            return TrialSummary.of(trial_result(trial.id, contents, additions), damage)
        return trial

    def _seal_state(self, trial_id: str, stored_pins: bytes | None) -> SealState:
        if stored_pins is None:
            state = verify_trial(self._home, trial_id)
            is_listed = state.state in ("open", "damaged")
            return state if is_listed else SealState("damaged", f"trial {trial_id}: the chain does not list it")
        return json.decode(stored_pins, PINS).verify(self._home, trial_id)


def purge(home: Home, url: str | None) -> None:
    """Empty the home's index file and the index at `url`, free space included. The next query builds them again."""
    urls: set[str | None] = set(filter(None, [os.environ.get(URL_VARIABLE), url]))
    if any(home.folder.glob(f"{FILE_NAME}*")):
        urls.add(None)
    for each in urls:
        with contextlib.closing(Database(home, each)) as database:
            try:
                with database.exclusive():
                    Indexer(home, database.engine, database.tables).forget()
                    database.vacuum()
            except SQLAlchemyError as error:
                if not (isinstance(error, DBAPIError) and database.is_corrupt(error)):
                    raise database.explain(error) from error
                database.discard()


def _by_run(connection: Connection, tables: Tables, flag: ColumnElement[bool]) -> defaultdict[str, list[str]]:
    """Return the few trials that have a flag. Asking for them by run would read every trial of the run."""
    trials, found = tables.trials.c, defaultdict(list)
    for run_id, trial_id in connection.execute(select(trials.run, trials.id).where(flag)):
        found[run_id].append(trial_id)
    return found
