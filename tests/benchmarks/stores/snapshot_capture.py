"""What a capture of a 3 MB snapshot costs, beside its dump and one JSON parse.

python -m tests.benchmarks.stores.snapshot_capture
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from stateward_adapters.stores.contract import Bench
from stateward_adapters.stores.protocol import Snapshot, StoreSpec
from stateward_checks.model.task import ToolCall

ROWS, ROUNDS = 2800, 21


def order(number):
    lines = [
        {"sku": f"SKU-{number}-{at}", "price": 9.5 + at, "options": {"colour": "blue", "size": "M"}, "note": "x" * 40}
        for at in range(8)
    ]
    return {"id": number, "status": "open", "address": {"street": f"{number} High Street"}, "lines": lines}


def milliseconds(action):
    started = time.perf_counter()
    action()
    return (time.perf_counter() - started) * 1000


def measure(folder):
    state = {"orders": [order(number) for number in range(ROWS)]}

    def dump(_call=None):
        return {"content": [{"type": "text", "text": json.dumps(state)}]}

    text = dump()["content"][0]["text"]
    times = {"dump": [], "parse": [], "unchanged": [], "one row changed": []}
    with Bench(StoreSpec("shop", folder, snapshot=Snapshot(ToolCall("dump"))), folder, dump) as bench:
        session = bench.begin(bench.store())
        for number in range(ROUNDS):
            times["dump"].append(milliseconds(dump))
            times["parse"].append(milliseconds(lambda: json.loads(text)))
            found = []
            times["unchanged"].append(milliseconds(lambda found=found: found.extend(session.capture())))
            state["orders"][number]["status"] = "paid"
            times["one row changed"].append(milliseconds(lambda found=found: found.extend(session.capture())))
            assert [change.key for change in found] == [{"id": number}]
    medians = {name: statistics.median(each) for name, each in times.items()}
    print(f"{len(text) / 1e6:.1f} MB: " + ", ".join(f"{name} {each:.0f} ms" for name, each in medians.items()))
    ratio = medians["one row changed"] / (medians["dump"] + medians["parse"])
    print(f"a capture that finds a change takes {ratio:.1f} times a dump and a parse; the target is 3")
    return ratio <= 3


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if measure(Path(scratch)) else 1)
