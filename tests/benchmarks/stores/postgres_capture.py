"""What a trial that changes 10 rows costs on PostgreSQL at each size, beside dumping and comparing.

python -m tests.benchmarks.stores.postgres_capture [ROWS...]
"""

import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psycopg

from stateward_adapters.stores.contract import Bench
from stateward_adapters.stores.protocol import StoreSpec
from tests.support.databases.postgres import execute, fresh_database

TRIALS = 15
TABLE = """
    CREATE TABLE orders AS
    SELECT id, 'customer ' || id % 1000 AS customer, (id % 9999 / 100.0)::numeric(8, 2) AS total, 'open' AS status,
           timestamptz '2024-01-01 00:00Z' + id * interval '1 second' AS placed_at
    FROM generate_series(1, {rows}) AS id;
    ALTER TABLE orders ADD PRIMARY KEY (id); ANALYZE orders
"""
TEN_ROWS = "UPDATE orders SET total = total + 1 WHERE id IN (SELECT generate_series(1, 1000, 100))"


def timed(action):
    start = time.perf_counter()
    result = action()
    return (time.perf_counter() - start) * 1000, result


def count(session, *, final=False):
    return Counter(change.op for change in session.capture(final=final)).total()


def warm_trials(bench):
    """The medians of a whole trial, of the capture of its ten rows, and of a capture that finds nothing."""
    store, samples = bench.store(reuse=True), []
    bench.begin(store).close()
    for _ in range(TRIALS):
        opening, session = timed(lambda: bench.begin(store))
        execute(session.address["url"], TEN_ROWS)
        capture, changes = timed(lambda session=session: count(session))
        quiet, others = timed(lambda session=session: count(session, final=True))
        closing, _ = timed(session.close)
        assert (changes, others) == (10, 0)
        samples.append((opening + capture + quiet + closing, capture, quiet))
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def dump_and_compare(url):
    """The peer: read every row into a dict, and compare it with the dict from before. Only the second read counts."""
    with psycopg.connect(url, autocommit=True) as connection:

        def dump():
            return {row[0]: row for row in connection.execute("SELECT * FROM orders")}

        before = dump()
        connection.execute(TEN_ROWS)
        elapsed, changed = timed(lambda: [key for key, row in dump().items() if before[key] != row])
    assert len(changed) == 10
    return elapsed


def one_capture(url, isolation, sql):
    """Milliseconds, changes, and this process's peak memory in MB."""
    with tempfile.TemporaryDirectory() as folder, Bench(StoreSpec("shop", Path(), url=url), Path(folder)) as bench:
        session = bench.begin(bench.store(isolation=isolation))
        execute(session.address["url"], sql)
        elapsed, changes = timed(lambda: count(session, final=True))
    return elapsed, changes, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def apart(function, *arguments):
    """Run it in a new process, so that its memory is its own."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(sizes):
    print("rows, warm trial ms, x smallest, capture ms, quiet capture ms, dump and compare ms, x capture")
    smallest = None
    for rows in sizes:
        with fresh_database() as database, tempfile.TemporaryDirectory() as folder:
            database.execute(TABLE.format(rows=rows))
            with Bench(StoreSpec("shop", Path(), url=database.url), Path(folder)) as bench:
                trial, capture, quiet = warm_trials(bench)
            smallest, peer = smallest or trial, apart(dump_and_compare, database.url)
            figures = trial, trial / smallest, capture, quiet, peer, peer / capture
            print(rows, *(f"{figure:.1f}" for figure in figures), sep=", ")
            if rows == max(sizes):
                for title, isolation, sql in [
                    ("comparing everything", "observe", TEN_ROWS),
                    ("every row updated", "clone", "UPDATE orders SET status = 'closed'"),
                ]:
                    elapsed, changes, memory = apart(one_capture, database.url, isolation, sql)
                    print(f"{title}, {rows} rows: {changes} changes in {elapsed:.0f} ms, peak memory {memory:.0f} MB")


if __name__ == "__main__":
    main([int(each) for each in sys.argv[1:]] or [10_000, 100_000, 1_000_000])
