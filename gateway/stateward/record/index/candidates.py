"""Selects the trials that may match a query, newest first, so that a page's cost does not grow with the home."""

import contextlib
import heapq
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, exists, func, select

from stateward.record.index.database import Tables, microseconds, term_number
from stateward.record.index.terms import Term

_COUNTED_TRIALS = 1000


@contextlib.contextmanager
def candidates(
    connection: Connection, tables: Tables, wanted: Sequence[set[Term]], since: datetime | None, until: datetime | None
) -> Iterator[Iterator[tuple[str, int]]]:
    """Yield the id and last change of each sealed, intact trial that has a term from each set.

    It follows the rarest set's rows, which are stored in time order, so nothing is sorted. A trial comes once for
    each term of that set that it has.
    """
    trials, terms = tables.trials.c, tables.terms.c
    rarest = _rarest(connection, tables, wanted)
    time = trials.last_change if rarest is None else terms.last_change
    matching: Select[Any, Any] = select(trials.id, time).where(
        trials.is_open.is_not(True),
        trials.is_damaged.is_not(True),
        trials.last_change.is_not(None),
        *(_has_any(tables, each) for each in wanted if each is not rarest),
    )
    if since is not None:
        matching = matching.where(time >= microseconds(since))
    if until is not None:
        matching = matching.where(trials.first_change <= microseconds(until))
    # One select for each term: with `IN` or a union, the database would sort all their rows first.
    by_term = [
        matching.where(terms.term == term_number(each), terms.position == trials.position) for each in rarest or ()
    ]
    with contextlib.ExitStack() as stack:
        ordered = (each.order_by(time.desc()).execution_options(stream_results=True) for each in by_term or [matching])
        results = [stack.enter_context(connection.execute(each)) for each in ordered]
        yield ((row[0], row[1]) for row in heapq.merge(*results, key=lambda row: row[1], reverse=True))


def _has_any(tables: Tables, alternatives: set[Term]) -> ColumnElement[bool]:
    trials, terms = tables.trials.c, tables.terms.alias().c
    is_of_trial = (terms.last_change == trials.last_change) & (terms.position == trials.position)
    return exists().where(terms.term.in_([*map(term_number, alternatives)]), is_of_trial)


def _rarest(connection: Connection, tables: Tables, choices: Sequence[set[Term]]) -> set[Term] | None:
    """Return the terms that the fewest trials have. Counting stops early, so its cost does not grow."""

    def count(alternatives: set[Term]) -> int:
        terms = tables.terms.c
        some = select(terms.position).where(terms.term.in_([*map(term_number, alternatives)])).limit(_COUNTED_TRIALS)
        return connection.scalar(select(func.count()).select_from(some.subquery())) or 0

    return min(choices, key=count) if len(choices) > 1 else next(iter(choices), None)
