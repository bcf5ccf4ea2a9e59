"""What a SQLite trial that changes 10 rows costs, beside dumping the table and comparing it.

python -m tests.benchmarks.stores.sqlite_capture [ROWS...]
"""

import contextlib
import resource
import sqlite3
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from stateward_adapters.stores.protocol import StoreSpec, Workspace
from stateward_adapters.stores.registry import create_store

TRIALS = 25
CHANGED = 10
SERVERS = {
    "rollback journal": ("DELETE", False),
    "WAL, server stays connected": ("WAL", True),
    "WAL, server reconnects": ("WAL", False),
}


def build(file, rows, key="INTEGER PRIMARY KEY"):
    with contextlib.closing(sqlite3.connect(file)) as connection:
        connection.executescript(f"""
            CREATE TABLE orders (id {key}, customer TEXT, status TEXT, total REAL, note TEXT);
            WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {rows})
            INSERT INTO orders SELECT i, 'customer-' || (i % 5000), 'new', i * 0.37, 'order number ' || i FROM n;
        """)


def change(server, rows):
    """As a server would, with SQLite's default durability."""
    with server:
        ids = [(rows * number // CHANGED,) for number in range(1, CHANGED + 1)]
        server.executemany("UPDATE orders SET status = status || '!' WHERE id = ?", ids)


@contextlib.contextmanager
def prepared(folder):
    store = create_store(StoreSpec("shop", folder, url="sqlite:///shop.db"), Workspace(folder, folder))
    with contextlib.closing(store):
        store.prepare()
        yield store


def trial(store, rows, stays_connected):
    """Seconds for the whole trial with the server's write, for our share of that, and for the capture alone."""
    started = time.perf_counter()
    session = store.open(None)
    session.hold(graded=True)
    session.begin()
    begun = time.perf_counter()
    server = sqlite3.connect(session.address["path"])
    change(server, rows)
    if not stays_connected:
        server.close()
    written = time.perf_counter()
    assert len(list(session.capture())) == CHANGED
    captured = time.perf_counter()
    assert not list(session.capture(final=True))
    finished = time.perf_counter()
    server.close()
    stopped = time.perf_counter()
    session.close()
    whole = time.perf_counter() - started
    return whole, whole - (written - begun) - (stopped - finished), captured - written


def dump_and_compare(file, rows):
    with contextlib.closing(sqlite3.connect(file)) as server:
        started = time.perf_counter()
        before = {row[0]: row for row in server.execute("SELECT * FROM orders")}
        spent = time.perf_counter() - started
        change(server, rows)
        started = time.perf_counter()
        after = {row[0]: row for row in server.execute("SELECT * FROM orders")}
        assert sum(before.get(key) != after.get(key) for key in before.keys() | after.keys()) == CHANGED
        return spent + time.perf_counter() - started


def measure(rows):
    with tempfile.TemporaryDirectory() as name:
        file = Path(name, "shop.db")
        build(file, rows)
        plain = dump_and_compare(file, rows)
        found = {}
        for label, (mode, stays_connected) in SERVERS.items():
            with contextlib.closing(sqlite3.connect(file)) as connection:
                connection.execute(f"PRAGMA journal_mode={mode}")
            with prepared(file.parent) as store:
                trials = [trial(store, rows, stays_connected) for _ in range(TRIALS + 1)][1:]
            found[label] = [statistics.median(each) for each in zip(*trials, strict=True)]
        return plain, found


def update_everything(rows, key):
    """Seconds to stream every change, and the peak memory of this process in MB."""
    with tempfile.TemporaryDirectory() as name:
        build(Path(name, "shop.db"), rows, key)
        with prepared(Path(name)) as store, contextlib.closing(store.open(None)) as session:
            session.begin()
            with contextlib.closing(sqlite3.connect(session.address["path"])) as server, server:
                server.execute("UPDATE orders SET status = 'lost'")
            started = time.perf_counter()
            assert sum(1 for _ in session.capture()) == rows
            return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main():
    sizes = [int(size) for size in sys.argv[1:]] or [10_000, 100_000, 1_000_000]
    # First, and each in a new process: peak memory is inherited, and never falls.
    for key in ("INTEGER PRIMARY KEY", "TEXT PRIMARY KEY"):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            seconds, megabytes = pool.submit(update_everything, sizes[-1], key).result()
        print(f"all {sizes[-1]:,} rows changed, {key}: {seconds:.1f} s, peak {megabytes:.0f} MB")
    results = {rows: measure(rows) for rows in sizes}
    for label in SERVERS:
        print(f"\n{label}: medians of {TRIALS} warm trials, in ms")
        print(f"{'rows':>10} {'trial':>8} {'growth':>7} {'ours':>8} {'growth':>7} {'capture':>8} {'dump':>8} ratio")
        first = results[sizes[0]][1][label]
        for rows, (plain, found) in results.items():
            whole, ours, capture = found[label]
            print(
                f"{rows:>10,} {whole * 1e3:>8.1f} {whole / first[0]:>6.1f}× {ours * 1e3:>8.1f} "
                f"{ours / first[1]:>6.1f}× {capture * 1e3:>8.1f} {plain * 1e3:>8.0f} {plain / capture:>4.0f}×"
            )


if __name__ == "__main__":
    main()
