"""What a capture of a Redis copy costs as its keys grow, beside comparing every key.

python -m tests.benchmarks.stores.redis_capture [KEYS...]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from redis import Redis

from stateward_adapters.stores.contract.any_store import Bench
from stateward_adapters.stores.protocol import StoreSpec
from tests.support.databases.redis_server import redis_server

CALLS = 200


def milliseconds(session, *, final=False):
    started = time.perf_counter()
    list(session.capture(final=final))
    return (time.perf_counter() - started) * 1000


def measure(keys, folder):
    with redis_server(folder) as url, Bench(StoreSpec("cache", folder, url=url), folder) as bench:
        with Redis.from_url(url) as source:
            source.mset({f"key:{number}": number for number in range(keys)})
        started = time.perf_counter()
        store = bench.store()
        prepared = time.perf_counter()
        session = bench.begin(store)
        opened = time.perf_counter()
        idle = statistics.median(milliseconds(session) for _ in range(CALLS))
        writing = []
        with Redis.from_url(session.address["url"]) as client:
            for _ in range(CALLS):
                client.incr("key:0")
                writing.append(milliseconds(session))
        print(
            f"{keys} keys: no write {idle:.2f} ms, one write {statistics.median(writing):.2f} ms, "
            f"every key {milliseconds(session, final=True):.0f} ms, "
            f"baseline {prepared - started:.2f} s, copy {opened - prepared:.2f} s"
        )


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or (1_000, 100_000)):
        with tempfile.TemporaryDirectory() as scratch:
            measure(count, Path(scratch))
