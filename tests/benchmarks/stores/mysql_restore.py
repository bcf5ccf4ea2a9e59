"""A whole trial under `isolation: restore` on MariaDB that changes one row, beside the same trial at a release.

    python -m tests.benchmarks.stores.mysql_restore RELEASED [ROWS]

RELEASED is a checkout with its own `.venv`. A trial's time is that from its tool call to the next trial's, so it has
the starts of a server and an agent, every capture, the restore and its check. Exit status 1 says that the target was
missed.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from sqlalchemy import make_url

from tests.support import plan_agent
from tests.support.databases.mysql import fresh_database

TRIALS, RELEASED_TRIALS, TARGET = 6, 2, 10
TABLE = """
    CREATE TABLE orders (id INT PRIMARY KEY, customer INT, status VARCHAR(20), note VARCHAR(100), total DECIMAL(9, 2));
    INSERT INTO orders SELECT seq, seq % 1000, 'open', concat('order number ', seq), seq / 100 FROM seq_1_to_{rows}
"""
TASK = {
    "prompt": '[["pay", {}]]',
    "expect": [{"update": "orders", "where": {"id": 7}, "set": {"status": "paid"}}],
}
WITHOUT_A_RUN = """
import runpy, sys
from stateward import Suite

Client = runpy.run_path(sys.argv[1])["Client"]
with Suite.load("stateward.yaml") as suite:
    for _ in range(int(sys.argv[2])):
        with suite.trial("pay") as trial:
            Client(trial.mcp_servers["orders"]["url"]).call("pay")
            result = trial.finish(response="Done.")
        assert result.passed, result.explain()
"""


def in_a_run(trials):
    return ["-m", "stateward", "run", "--agent", "plan", "--repeats", str(trials)]


def without_a_run(trials):
    return ["-c", WITHOUT_A_RUN, plan_agent.__file__, str(trials)]


def measure(label, python, arguments, database):
    """Return a trial's median seconds by the clock, and of CPU time in Stateward, its children and the database."""
    with tempfile.TemporaryDirectory() as name:
        folder, before = Path(name), database.execute("CHECKSUM TABLE orders")
        login = json.dumps(make_url(database.url).translate_connect_args(username="user"))
        server = [str(Path(__file__).with_name("mysql_restore_server.py")), login, str(folder / "calls")]
        suite = {
            "stores": {"shop": {"url": database.url, "isolation": "restore"}},
            "servers": {"orders": {"command": sys.executable, "args": server, "stores": ["shop"]}},
            "agents": {"plan": {"command": [sys.executable, plan_agent.__file__]}},
        }
        (folder / "stateward.yaml").write_text(json.dumps(suite))
        (folder / "tasks").mkdir()
        (folder / "tasks" / "pay.yaml").write_text(json.dumps(TASK))
        done = subprocess.run([python, "-B", *arguments], cwd=folder, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        assert database.execute("CHECKSUM TABLE orders") == before
        calls = [list(map(float, line.split())) for line in (folder / "calls").read_text().splitlines()]
    clock, cpu = (statistics.median(b - a for a, b in itertools.pairwise(each)) for each in zip(*calls, strict=True))
    print(f"{label}: {clock:.2f} s a trial, {cpu:.2f} s of CPU", flush=True)
    return clock, cpu


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("released", type=Path)
    parser.add_argument("rows", type=int, nargs="?", default=300_000)
    arguments = parser.parse_args()
    with fresh_database() as database:
        database.execute(TABLE.format(rows=arguments.rows))
        released = arguments.released.absolute() / ".venv/bin/python"
        theirs = measure("released, in a run", released, in_a_run(RELEASED_TRIALS), database)
        ratios = []
        for label, command in {"in a run": in_a_run, "without a run": without_a_run}.items():
            ours = measure(label, sys.executable, command(TRIALS), database)
            ratios.append(theirs[0] / ours[0])
            print(f"  {ratios[-1]:.1f} times as fast, {theirs[1] / ours[1]:.1f} by CPU; the target is {TARGET}")
    return 0 if min(ratios) >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
