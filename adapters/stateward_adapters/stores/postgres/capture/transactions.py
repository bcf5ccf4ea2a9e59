"""Reads the change log one transaction at a time, with the role and application that wrote each."""

import itertools
import operator
import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path

from stateward_adapters.stores.postgres.capture.change_log import unseen
from stateward_adapters.stores.postgres.capture.row_diff import RowDiff
from stateward_adapters.stores.postgres.catalog.tables import Layout
from stateward_adapters.stores.postgres.fragments import OWN_SCHEMA
from stateward_adapters.stores.postgres.server import Connection, value
from stateward_adapters.stores.protocol import Transaction, Writer

_LOG = f"{OWN_SCHEMA}._stateward_log"
_JOINS = f"{OWN_SCHEMA}._stateward_joins"
_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECONDS = "(extract(epoch FROM {}) * 1000000)::bigint"

_READERS = f"""
    SELECT (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND granted AND (classid, objid) = ({{key}})
              AND database = (SELECT oid FROM pg_database WHERE datname = current_database())),
           (SELECT last_value FROM {_JOINS})
"""
# A second writer of a row waits for the first to commit, so the time of the last write puts them in order.
_BY_TRANSACTION = f"""
    COPY (
        WITH entries AS MATERIALIZED (
            SELECT * FROM {_LOG} WHERE ({{unseen}}) AND pg_visible_in_snapshot(xid, '{{until}}')
        ), transactions AS (
            SELECT xid, {_MICROSECONDS.format("min(written)")} AS first, {_MICROSECONDS.format("max(written)")} AS last,
                   {_MICROSECONDS.format("min(began)")} AS began,
                   encode(textsend(min(role::text)), 'hex') AS role, encode(textsend(min(application)), 'hex') AS name
            FROM entries GROUP BY xid
        ), lines AS (
            SELECT xid, relation, sum(count) AS count, line COLLATE "C"
            FROM entries, LATERAL (VALUES (gone, -1), (came, 1)) AS sides(line, count)
            WHERE line IS NOT NULL GROUP BY 1, 2, 4 HAVING sum(count) <> 0
        )
        SELECT concat_ws(' ', xid, first, last, began, role, name), relation, count, line
        FROM transactions JOIN lines USING (xid) ORDER BY last, xid
    ) TO STDOUT
"""


def has_writer_columns(connection: Connection) -> bool:
    """Whether the log names writers. One that an earlier release installed does not."""
    column = f"SELECT FROM pg_attribute WHERE attrelid = to_regclass('{_LOG}') AND attname = 'began'"
    return bool(value(connection, f"SELECT EXISTS ({column})"))


class TransactionReader:
    def __init__(self, connection: Connection, lock_key: str, scratch: Path) -> None:
        """`lock_key` is the advisory lock that every gateway on this database holds."""
        self._connection, self._scratch = connection, scratch
        self._readers_sql = _READERS.format(key=lock_key)
        connection.execute(f"SELECT nextval('{_JOINS}')")
        self._readers = self._count_readers()
        self._log_id = value(connection, f"SELECT '{_LOG}'::regclass::oid")

    def read(
        self, since: str, until: str, layouts: Mapping[int, Layout], *, merge: bool
    ) -> Iterator[tuple[Transaction, RowDiff]]:
        """Yield what committed between two snapshots, in order. `merge` joins one writer's consecutive ones."""
        clock, gateways = _Clock(self._connection), self._gateways()
        statement = _BY_TRANSACTION.format(unseen=unseen(since), until=until)
        with self._connection.cursor() as cursor, cursor.copy(statement) as copy:
            entries = (bytes(entry).split(b"\t", 3) for entry in copy)
            for _, group in itertools.groupby(entries, key=_writer_of if merge else operator.itemgetter(0)):
                with RowDiff(self._scratch) as rows:
                    headings = set()
                    for heading, relation, count, line in group:
                        headings.add(heading)
                        if int(relation) in layouts:
                            rows.add(layouts[int(relation)], [(line, int(count))])
                    yield self._transaction(headings, clock, gateways), rows

    def _transaction(self, headings: set[bytes], clock: "_Clock", gateways: int) -> Transaction:
        fields = [heading.decode().split(" ") for heading in headings]
        first, last = min(int(each[1]) for each in fields), max(int(each[2]) for each in fields)
        xid, _, _, _, *names = max(fields)
        role, application = (bytes.fromhex(name).decode(errors="replace") for name in names)
        writer = Writer(role, application, _EPOCH + timedelta(microseconds=last))
        began = clock.latest(min(int(each[3]) for each in fields))
        return Transaction(f"{self._log_id}:{xid}", writer, clock.earliest(first), clock.latest(last), gateways, began)

    def _count_readers(self) -> tuple[int, int]:
        present, joined = next(self._connection.execute(self._readers_sql))
        return present, joined

    def _gateways(self) -> int:
        """Count the gateways since the last read, including any that has come and gone."""
        present, joined = self._readers
        self._readers = self._count_readers()
        return max(present + self._readers[1] - joined, self._readers[0])


class _Clock:
    """Converts the server's times to bounds on `time.monotonic`, however far the two clocks are apart."""

    def __init__(self, connection: Connection) -> None:
        self._asked = time.monotonic()
        self._server: int = value(connection, f"SELECT {_MICROSECONDS.format('clock_timestamp()')}")
        self._answered = time.monotonic()

    def earliest(self, microseconds: int) -> float:
        return self._asked - (self._server - microseconds) / 1e6

    def latest(self, microseconds: int) -> float:
        return self._answered - (self._server - microseconds) / 1e6


def _writer_of(entry: list[bytes]) -> list[bytes]:
    return entry[0].split(b" ")[4:]
