"""What a capture of a MongoDB copy costs as its documents grow, beside comparing every document.

python -m tests.benchmarks.stores.mongodb_capture [DOCUMENTS...]
"""

import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from pymongo import MongoClient

from stateward_adapters.stores.contract.any_store import Bench
from stateward_adapters.stores.protocol import StoreSpec
from tests.benchmarks.stores.redis_capture import milliseconds
from tests.support.databases.mongodb_server import mongodb_server

CALLS = 200
WRITES = 5


def measure(counts, folder, *, replica_set):
    with (
        mongodb_server(folder, replica_set=replica_set) as url,
        MongoClient(url) as client,
        Bench(StoreSpec("docs", folder), folder) as bench,
    ):
        sessions, figures = {}, {}
        for count in counts:
            client[f"shop{count}"].items.insert_many({"n": n, "label": f"item {n}"} for n in range(count))
            started = time.perf_counter()
            store = bench.store(url=f"{url}/shop{count}")
            prepared = time.perf_counter()
            sessions[count] = bench.begin(store)
            figures[count] = f"baseline {prepared - started:.2f} s, copy {time.perf_counter() - prepared:.2f} s"
        # The sizes take turns, so that load on the machine falls on all alike.
        idle = defaultdict(list)
        for _ in range(CALLS):
            for count, session in sessions.items():
                client[session.address["database"]].items.find_one()
                idle[count].append(milliseconds(session))
        for count, session in sessions.items():
            writing = []
            for _ in range(WRITES):
                client[session.address["database"]].items.update_one({}, {"$inc": {"n": 1}})
                writing.append(milliseconds(session))
            cost = statistics.median(idle[count])
            print(
                f"{'replica set' if replica_set else 'standalone'}, {count} documents: no write {cost:.2f} ms "
                f"({cost / statistics.median(idle[counts[0]]):.2f} ×), one write {statistics.median(writing):.0f} ms, "
                f"every document {milliseconds(session, final=True):.0f} ms, {figures[count]}"
            )


if __name__ == "__main__":
    for is_replica_set in (False, True):
        with tempfile.TemporaryDirectory() as scratch:
            measure([*map(int, sys.argv[1:] or (1_000, 100_000))], Path(scratch), replica_set=is_replica_set)
