"""`probe` on the third-party servers of the tests: `python -m tests.benchmarks.verdicts.probe_servers`.

Each call is also made twice directly, with no gateway, and the state is read by the database's own driver or from the
disk. The command exits 1 if `probe` and those calls disagree about a tool.
"""

import contextlib
import json
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml
from sqlalchemy import make_url

from tests.benchmarks.verdicts.thinkingbox import TheirServer
from tests.gateway.test_third_party_servers import filesystem_server, mysql_server, sqlite_server
from tests.support.commands import stateward
from tests.support.databases import mysql, postgres
from tests.support.environments import node_environment

SCHEMA = "CREATE TABLE stock (id INTEGER PRIMARY KEY, on_hand INTEGER); INSERT INTO stock VALUES (1, 5), (2, 5);"
READ = "SELECT * FROM stock ORDER BY id"
STATEMENTS = ["UPDATE stock SET on_hand = 3 WHERE id = 1", "UPDATE stock SET on_hand = on_hand - 1 WHERE id = 2"]
TEXT = {"path": "a.txt"}
FILE_CALLS = [
    ("write_file", {**TEXT, "content": "Shipped."}),
    ("edit_file", {**TEXT, "edits": [{"oldText": "Shipped", "newText": "Shipped today"}]}),
    *((name, TEXT) for name in ("read_file", "read_text_file", "get_file_info")),
    ("read_multiple_files", {"paths": ["a.txt"]}),
    ("create_directory", {"path": "old"}),
    ("move_file", {"source": "a.txt", "destination": "old/a.txt"}),
    *((name, {"path": "."}) for name in ("list_directory", "list_directory_with_sizes", "directory_tree")),
    ("search_files", {"path": ".", "pattern": "**/*.txt"}),
    ("list_allowed_directories", {}),
]


class Direct(TheirServer):
    def __init__(self, server, values):
        def filled(text):
            return re.sub(r"\$\{stores\.shop\.(\w+)\}", lambda match: str(values[match[1]]), text)

        command = [server["command"], *map(filled, server.get("args", ()))]
        env = os.environ | {name: filled(value) for name, value in server.get("env", {}).items()}
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(command, env=env, text=True, **streams)
        client = {"name": "oracle", "version": "1"}
        self.request("initialize", {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client})
        self.send({"method": "notifications/initialized"})

    def close(self):
        self.process.terminate()
        self.process.communicate()


def compare(name, folder, store, server, calls, values, state):
    """The direct calls come last, since they change the source."""
    (folder / "tasks").mkdir()
    reference = [{"call": tool, "arguments": arguments} for tool, arguments in calls]
    (folder / "tasks/all.yaml").write_text(yaml.safe_dump({"prompt": "Go.", "expect": [], "reference": reference}))
    (folder / "stateward.yaml").write_text(yaml.safe_dump({"stores": {"shop": store}, "servers": {name: server}}))
    done = stateward("probe", "--json", "-", cwd=folder, expect=None, timeout=600)
    print(f"== {name}\n{done.stderr}", flush=True)
    wrote, wrote_again = set(), set()
    with contextlib.closing(Direct(server, values)) as direct:
        for tool, arguments in calls:
            for changed in (wrote, wrote_again):
                before = state()
                direct.request("tools/call", {"name": tool, "arguments": arguments})
                changed.update([tool] if state() != before else [])
    tools = json.loads(done.stdout)["tools"]
    ours = [{each["tool"] for each in tools if each[field]} for field in ("writes", "problems")]
    print(f"directly, these wrote: {sorted(wrote)}; and again: {sorted(wrote_again)}\n")
    not_known = {each["tool"] for each in tools if each["safe_to_retry"] is None}
    return done.returncode == 0 and ours == [wrote - not_known, wrote_again]


def filesystem(folder):
    (files := folder / "files").mkdir()

    def state():
        return {path: path.is_file() and path.read_bytes() for path in files.rglob("*")}

    return compare(
        "filesystem", folder, {"path": "files"}, filesystem_server("shop"), FILE_CALLS, {"path": files}, state
    )


def sqlite(folder):
    calls = [("read_query", {"query": READ}), ("list_tables", {}), ("describe_table", {"table_name": "stock"})]
    calls += [("write_query", {"query": each}) for each in STATEMENTS]
    calls += [("create_table", {"query": "CREATE TABLE bins (id INTEGER)"})]
    with contextlib.closing(sqlite3.connect(folder / "shop.db")) as database:
        database.executescript(SCHEMA)
        store, values = {"url": "sqlite:///shop.db"}, {"path": folder / "shop.db"}
        return compare("sqlite", folder, store, sqlite_server("shop"), calls, values, lambda: list(database.iterdump()))


def mysql_mcp_server(folder):
    calls = [("execute_sql", {"query": each}) for each in (READ, *STATEMENTS)]
    with mysql.fresh_database() as database:
        database.execute(SCHEMA)
        url = database.user("ALL ON {}.*", r"ALL ON `stateward\_%`.*")
        values = make_url(url).translate_connect_args(username="user")
        return compare("mysql", folder, {"url": url}, mysql_server("shop"), calls, values, database.dump)


def dbhub(folder):
    program = node_environment("--ignore-scripts", "@bytebase/dbhub@0.21.2") / "dbhub"
    server = {"command": str(program), "args": ["--transport", "stdio", "--dsn", "${stores.shop.url}"]}
    calls = [("search_objects", {"object_type": "table"}), *(("execute_sql", {"sql": each}) for each in STATEMENTS)]
    with postgres.fresh_database() as database:
        database.execute(SCHEMA)
        return compare("dbhub", folder, {"url": database.url}, server, calls, {"url": database.url}, database.dump)


def main():
    agreed = []
    for measure in (filesystem, sqlite, mysql_mcp_server, dbhub):
        with tempfile.TemporaryDirectory() as folder:
            agreed.append(measure(Path(folder).resolve()))
    print(f"{sum(agreed)} of {len(agreed)} servers agree with the direct calls")
    return int(not all(agreed))


if __name__ == "__main__":
    sys.exit(main())
