"""Takes back the sequence values that the user's functions drew in a transaction of ours, which a rollback does not.

A gap is harmless, and a repeated id is not. So a sequence is reset only if our own draws explain all of its advance.
The server counts the pages that a connection fetches, and each draw that misses the cache fetches one.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator

import psycopg

from stateward_adapters.stores.postgres.capture.baseline import read_sequences
from stateward_adapters.stores.postgres.capture.change_log import BRIEF_LOCK
from stateward_adapters.stores.postgres.server import Connection, literal

_FETCHES = """
    SELECT name, pg_catalog.pg_stat_get_xact_blocks_fetched(pg_catalog.to_regclass(name))
    FROM pg_catalog.unnest(%s::text[]) AS name WHERE pg_catalog.to_regclass(name) IS NOT NULL
"""
_STEPS = "SELECT seqincrement, seqcache FROM pg_sequence WHERE seqrelid = %s::regclass"
_TABLES_OF_SEQUENCE = """
    SELECT oid::regclass::text FROM pg_class WHERE relkind IN ('r', 'p') AND oid IN (
        SELECT refobjid FROM pg_depend WHERE (classid, objid) = ('pg_class'::regclass, %(name)s::regclass)
        UNION SELECT adrelid FROM pg_depend JOIN pg_attrdef d ON (classid, objid) = (d.tableoid, d.oid)
        WHERE (refclassid, refobjid) = ('pg_class'::regclass, %(name)s::regclass)
    ) ORDER BY oid
"""
_IN_DOUBT = (
    psycopg.errors.ObjectNotInPrerequisiteState,  # We have only read the sequence.
    psycopg.errors.InsufficientPrivilege,
    psycopg.errors.LockNotAvailable,
    psycopg.errors.DeadlockDetected,
)


@contextlib.contextmanager
def rolled_back(connection: Connection, *, has_sequences: bool) -> Iterator[None]:
    before = read_sequences(connection) if has_sequences else {}
    draws: Counter[str] = Counter()
    try:
        # The counts start again between transactions, so both are read in one.
        with connection.transaction(force_rollback=True):
            earlier = _fetches(connection, list(before))
            try:
                with connection.transaction(force_rollback=True):
                    yield
            finally:
                if not connection.closed:
                    draws = _fetches(connection, list(before)) - earlier
    finally:
        if draws and not connection.closed:
            for name, count in draws.items():
                _take_back(connection, name, *before[name], count)
            connection.execute("DISCARD SEQUENCES")  # Last, since `_take_back` needs each `currval`.


def _fetches(connection: Connection, sequences: list[str]) -> Counter[str]:
    return Counter(dict(connection.execute(_FETCHES, [sequences]).fetchall()) if sequences else {})


def _take_back(connection: Connection, sequence: str, last: int, called: bool, draws: int) -> None:
    name = literal(sequence)
    with contextlib.suppress(*_IN_DOUBT), connection.transaction():
        increment, cache = next(connection.execute(_STEPS, [sequence]))
        ours = last + increment * (draws * cache - (not called))
        connection.execute(BRIEF_LOCK)
        # A sequence cannot be locked, but an insert that would draw from it can be made to wait.
        for (table,) in connection.execute(_TABLES_OF_SEQUENCE, {"name": sequence}).fetchall():
            connection.execute(f"LOCK TABLE {table} IN SHARE MODE")
        connection.execute(
            f"SELECT pg_catalog.setval({name}, {last}, {called}) FROM {sequence} "
            f"WHERE last_value = {ours} AND abs(last_value - currval({name})) < {abs(increment) * cache}"
        )
