"""Stateward's verdicts on ThinkingBox-Bench beside ThinkingBox's own.

python -m tests.benchmarks.verdicts.thinkingbox DATA

DATA is a clone of their data repository, and `--python` an interpreter that has their servers; see docs/thinkingbox.md.
Their verdict comes from their server, with no gateway in between. The command exits 1 if any verdict differs.
"""

import argparse
import ast
import asyncio
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import textwrap
from collections import Counter, defaultdict
from pathlib import Path

import yaml

from stateward.record.home import Home
from stateward.suite.reader import read_suite
from stateward.trial.gateway import local_gateway
from stateward_checks.model.task import ToolCall
from tests.support.commands import stateward

FORK_SERVER = str(Path(__file__).with_name("fork_server.py"))
TEST_LIST = "releases/thinkingbox_bench_v1/testlist_thinkingbox_bench_v1.yaml"
QUIET = {"FASTMCP_CHECK_FOR_UPDATES": "off", "FASTMCP_LOG_LEVEL": "ERROR"}


class TheirServer:
    """One process of their server, initialised for a task, behind a client that shares no code with Stateward."""

    def __init__(self, command, config):
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
        client = {"name": "oracle", "version": "1"}
        self.request("initialize", {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client})
        self.send({"method": "notifications/initialized"})
        assert json.loads(self.call("__reserved__init", {"config": config})) == {}

    def send(self, message):
        print(json.dumps({"jsonrpc": "2.0", **message}), file=self.process.stdin, flush=True)

    def request(self, method, params):
        self.send({"id": 1, "method": method, "params": params})
        return next(reply for reply in map(json.loads, self.process.stdout) if "method" not in reply)

    def call(self, tool, arguments):
        return self.request("tools/call", {"name": tool, "arguments": arguments})["result"]["content"][0]["text"]

    def effects(self):
        return json.loads(self.call("__reserved__geteffects", {}))

    def close(self):
        self.process.communicate()


def their_verdict(command, config, calls):
    with contextlib.closing(TheirServer(command, config)) as server:
        for tool, arguments in calls:
            server.call(tool, arguments)
        effects = server.effects()
    return "pass" if effects["result_db_hash"] == effects["golden_db_hash"] else "fail"


def positions_of_writes(command, config, calls):
    writes = []
    with contextlib.closing(TheirServer(command, config)) as server:
        before = server.effects()["result_db_state"]
        for position, (tool, arguments) in enumerate(calls):
            server.call(tool, arguments)
            after = server.effects()["result_db_state"]
            if after != before:
                writes.append(position)
            before = after
    return writes


def scalars(value, path=()):
    """Each argument that holds a text, a number or a boolean, with its path."""
    if isinstance(value, dict):
        for name, member in value.items():
            yield from scalars(member, (*path, name))
    elif isinstance(value, str | int | float):
        yield path, value


def with_changed_argument(call, texts, draw):
    tool, arguments = call[0], json.loads(json.dumps(call[1]))
    path, value = draw.choice(list(scalars(arguments)))
    holder = arguments
    for name in path[:-1]:
        holder = holder[name]
    if isinstance(value, str):
        holder[path[-1]] = draw.choice(sorted(texts[tool, path] - {value}) or [value + "x"])
    else:
        holder[path[-1]] = not value if isinstance(value, bool) else value + 1
    return tool, arguments


def mutants(calls, writes, texts, draw):
    at = draw.choice(writes)
    yield "a write dropped", calls[:at] + calls[at + 1 :]
    at = draw.choice(writes)
    yield "a write repeated", calls[: at + 1] + calls[at:]
    at = draw.choice(writes)
    yield "an argument changed", [*calls[:at], with_changed_argument(calls[at], texts, draw), *calls[at + 1 :]]


def their_configs(data):
    """Each listed test's configuration by task id, read from their files and not from what the importer wrote."""
    listed = set(yaml.safe_load((data / TEST_LIST).read_text()))
    configs = {}
    for name in {selector.partition(":")[0] for selector in listed}:
        [file] = (data / "dataset/test_case").rglob(name)
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.FunctionDef) and f"{name}:{node.name}" in listed:
                text = textwrap.dedent(node.body[0].value.value.removeprefix("!"))
                [config] = yaml.load(text, yaml.CSafeLoader)["init"].values()
                configs[f"{file.stem}--{node.name}"] = config
    return configs


def golden_calls(config):
    return [(each["tool"], each["parameters"]) for each in config["golden_test_case"]["tool_interactions"]]


async def measure_domain(gateway, tasks, configs, command, options, counts):
    draw = random.Random(options.seed)
    texts = defaultdict(set)
    for tool, arguments in (call for task in tasks for call in golden_calls(configs[task.id])):
        for path, value in scalars(arguments):
            if isinstance(value, str):
                texts[tool, path].add(value)
    mutated = 0
    for task in draw.sample(tasks, len(tasks))[: options.tasks]:
        config = configs[task.id]
        golden = golden_calls(config)
        attempts = [("reference", golden), ("idle", [])]
        writes = positions_of_writes(command, config, golden) if mutated < options.mutated else []
        if writes:
            mutated += 1
            attempts += mutants(golden, writes, texts, draw)
        for kind, calls in attempts:
            result, _ = await gateway.try_calls(task, [ToolCall(tool, arguments) for tool, arguments in calls])
            theirs = their_verdict(command, config, calls)
            counts[kind].update(trials=1, theirs=theirs == "pass", ours=result.status == "pass")
            counts[kind].update(agree=theirs == result.status)
            if theirs != result.status:
                print(f"{task.id}, {kind}: theirs is {theirs}, ours is {result.status}: {result.findings}")


@contextlib.contextmanager
def forked_servers(suite_file, python):
    """Point the suite at servers that start by forking, which saves each trial their imports."""
    suite = yaml.safe_load(suite_file.read_text())
    with contextlib.ExitStack() as stack:
        for name, server in suite["servers"].items():
            socket = str(suite_file.with_name(name))
            command = [python, FORK_SERVER, socket, server["command"][-1]]
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            parent = stack.enter_context(subprocess.Popen(command, env=os.environ | QUIET, **streams))
            stack.callback(parent.terminate)
            assert parent.stdout.readline() == b"ready\n", f"{python} cannot import the server {name}"
            server["command"] = [sys.executable, "-I", "-S", FORK_SERVER, socket]
        suite_file.write_text(yaml.safe_dump(suite))
        yield {name: server["command"] for name, server in suite["servers"].items()}


async def measure(folder, options):
    counts = defaultdict(Counter)
    configs = their_configs(options.data)
    with forked_servers(folder / "stateward.yaml", options.python) as commands:
        config = read_suite(folder / "stateward.yaml", os.environ)
        async with local_gateway(config, Home(folder / "home", {})) as gateway:
            for name in options.domain or commands:
                tasks = [task for task in config.tasks.values() if name in task.tags]
                await measure_domain(gateway, tasks, configs, commands[name], options, counts)
                print(f"after {name}: {dict(counts)}", file=sys.stderr)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    parser.add_argument("--python", type=os.path.abspath, default=sys.executable)
    parser.add_argument("--domain", action="append", help="a server's name; all five by default")
    parser.add_argument("--tasks", type=int, help="in each domain; all by default")
    parser.add_argument("--mutated", type=int, default=39, help="the tasks of each domain that get three mutants")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        arguments = options.data, "--test-list", options.data / TEST_LIST, "--python", options.python
        stateward("import", "thinkingbox", *arguments, "--without-search", "-o", "s", cwd=folder)
        counts = asyncio.run(measure(Path(folder, "s"), options))
    print(f"{'':20} trials  ThinkingBox passes  Stateward passes  agree")
    for kind, count in counts.items():
        print(f"{kind:20} {count['trials']:6} {count['theirs']:19} {count['ours']:17} {count['agree']:6}")
    return int(any(count["agree"] < count["trials"] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
