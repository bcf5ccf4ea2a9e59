"""Attribution against a ledger that Stateward never sees: `python -m tests.benchmarks.attribution [N]`.

3 agents, for 50 users, and another application make N concurrent reads and writes on one PostgreSQL database.
Each write leaves a stamp of its own in its row, and the ledger says who made each stamp.
"""

import argparse
import json
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import yaml

from tests.support.commands import stateward
from tests.support.databases.postgres import fresh_database
from tests.support.plan_agent import Client
from tests.support.suites import serving

AGENTS = ("support", "billing", "sales")
USERS = [f"user-{number}" for number in range(50)]
ACCOUNTS = 20
OTHER = "another application"
SCHEMA = f"""
    CREATE TABLE accounts (id int PRIMARY KEY, stamp text);
    CREATE TABLE notes (id serial PRIMARY KEY, account int, stamp text);
    INSERT INTO accounts SELECT id, 'start' FROM generate_series(1, {ACCOUNTS}) id;
    GRANT ALL ON accounts, notes, notes_id_seq TO PUBLIC
"""


def write_suite(folder, database, **store):
    """Create the tables, and a suite whose server has a role of its own. Return that role's URL."""
    database.execute(SCHEMA)
    role, url = database.role()
    store = {"url": database.url, "isolation": "observe", "triggers": True, "writers": {"role": role}, **store}
    server = {"command": "${python}", "args": [str(Path(__file__).with_name("attribution_server.py")), url]}
    suite = {"stores": {"crm": store}, "servers": {"crm": server}, "identity": {"header": "X-User"}}
    (folder / "stateward.yaml").write_text(yaml.safe_dump(suite))
    return url


def audit(folder, *options):
    return json.loads(stateward("audit", "--json", *options, cwd=folder).stdout)


def act_as_agent(client, agent, stamps, pause):
    ledger, chance = {}, random.Random(stamps[0])
    for stamp in stamps:
        time.sleep(chance.expovariate(1 / pause))
        user = client.headers["X-User"] = chance.choice(USERS)
        tool = chance.choice(["read", "read", "update", "insert"])
        assert "result" in client.call(tool, account=chance.randint(1, ACCOUNTS), stamp=stamp)
        if tool != "read":
            ledger[stamp] = agent, user
    return ledger


def act_as_other_application(url, stamps, pause):
    chance = random.Random(stamps[0])
    with psycopg.connect(url, autocommit=True, application_name="nightly") as connection:
        for stamp in stamps:
            time.sleep(chance.expovariate(1 / pause))
            connection.execute("UPDATE accounts SET stamp = %s WHERE id = %s", [stamp, chance.randint(1, ACCOUNTS)])
    return dict.fromkeys(stamps, OTHER)


def exercise(folder, operations, pause):
    """Return the ledger and the audit's changes. Each agent has two sessions, which pause between calls."""
    agents = AGENTS * 2
    with fresh_database() as database:
        write_suite(folder, database)
        with serving(folder) as gateway, ThreadPoolExecutor(len(agents) + 1) as pool:
            clients = [Client(f"{gateway.url}/mcp/crm", name=agent) for agent in agents]
            # The gateway tracks a source from the first call on.
            clients[0].call("read", account=1)
            stamps = [f"stamp-{number}" for number in range(operations)]
            *shares, rest = (stamps[start :: len(agents) + 1] for start in range(len(agents) + 1))
            work = [pool.submit(act_as_agent, *each, pause) for each in zip(clients, agents, shares, strict=True)]
            work.append(pool.submit(act_as_other_application, database.url, rest, pause))
            ledger = {stamp: maker for each in work for stamp, maker in each.result().items()}
    return ledger, audit(folder)["changes"]


def complaints(ledger, changes):
    listed = Counter(change["after"]["stamp"] for change in changes)
    found = [f"{stamp} is listed {listed[stamp]} times" for stamp in ledger if listed[stamp] != 1]
    for change in changes:
        stamp, attribution = change["after"]["stamp"], change["attribution"]
        maker, named = ledger.get(stamp), (change["agent"], change["subject"])
        if maker == OTHER:
            is_right = (attribution, named, change["calls"]) == ("other", (None, None), [])
        elif attribution == "call":
            is_right = named == maker and [call["arguments"]["stamp"] for call in change["calls"]] == [stamp]
        else:
            candidates = [(call["agent"], call["subject"]) for call in change["calls"]]
            is_right = attribution == "during" and maker in candidates
        if not is_right:
            found.append(f"{stamp} was made by {maker}, and is `{attribution}` for {named}")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operations", type=int, nargs="?", default=10_000)
    parser.add_argument("--pause", type=float, default=0.05, help="a session's mean pause between calls, in seconds")
    options = parser.parse_args()
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        ledger, changes = exercise(Path(folder), options.operations, options.pause)
    counts = Counter(change["attribution"] for change in changes)
    during = [change for change in changes if change["attribution"] == "during"]
    first = sum(change["calls"][0]["arguments"].get("stamp") == change["after"]["stamp"] for change in during)
    print(f"{options.operations:,} operations in {time.monotonic() - started:.0f} s: {dict(counts)}")
    print(f"`call`: {counts['call'] / (len(changes) - counts['other']):.1%} of the agents' changes")
    print(f"`during` with the right call first: {first:,} of {len(during):,}")
    problems = complaints(ledger, changes)
    print("\n".join(problems[:20]) or "No change is missing, doubled or wrongly attributed.")
    raise SystemExit(bool(problems))


if __name__ == "__main__":
    main()
