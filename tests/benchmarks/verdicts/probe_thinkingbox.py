"""`probe` on ThinkingBox-Bench's servers: `python -m tests.benchmarks.verdicts.probe_thinkingbox DATA`.

DATA and `--python` are as for `thinkingbox.py`. Each answer about a retry is checked by making the calls
on their server directly, and comparing its own hash of the state. The command exits 1 if one does not hold.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.benchmarks.verdicts.thinkingbox import TEST_LIST, TheirServer, forked_servers, golden_calls, their_configs
from tests.support.commands import stateward


def covering(configs):
    """A few tasks whose golden calls use every tool that any of them uses."""
    tools = {task: {tool for tool, _ in golden_calls(config)} for task, config in sorted(configs.items())}
    missing, chosen = set().union(*tools.values()), []
    while missing:
        chosen.append(max(tools, key=lambda task: len(tools[task] & missing)))
        missing -= tools[chosen[-1]]
    return chosen


def directly(command, config, position):
    """Whether a golden call changed the state, and whether it did so again."""
    calls = golden_calls(config)
    with contextlib.closing(TheirServer(command, config)) as server:
        for call in calls[:position]:
            server.call(*call)
        hashes = [server.effects()["result_db_hash"]]
        for _ in range(2):
            server.call(*calls[position])
            hashes.append(server.effects()["result_db_hash"])
    return hashes[0] != hashes[1], hashes[1] != hashes[2]


def holds(tool, command, configs):
    """A problem is checked on the call that it names, and a safe write on the first call that writes."""
    calls = [
        (task, position, arguments)
        for task, config in configs.items()
        for position, (name, arguments) in enumerate(golden_calls(config))
        if name == tool["tool"]
    ]
    if tool["safe_to_retry"]:
        outcomes = (directly(command, configs[task], position) for task, position, _ in calls)
        return next((not again for wrote, again in outcomes if wrote), False)
    [problem] = tool["problems"]
    named = [each for each in calls if f"`{each[0]}`" in problem["source"] and each[2] == problem["arguments"]]
    return any(directly(command, configs[task], position) == (True, True) for task, position, _ in named)


def measure(suite, name, command, configs, samples):
    tasks = [file.stem for file in suite.glob("tasks/*.yaml") if f"\nservers: [{name}]\n" in file.read_text()]
    assert tasks, f"no task uses {name}"
    chosen = {task: configs[task] for task in covering({task: configs[task] for task in tasks})}
    done = stateward("probe", *chosen, "--samples", samples, "--json", "-", cwd=suite, expect=None, timeout=1800)
    print(done.stderr, file=sys.stderr)
    result = json.loads(done.stdout)
    counts = Counter(tasks=len(chosen), tools=len(result["tools"]), errors=len(result["errors"]))
    for tool in result["tools"]:
        counts["other problems"] += sum(each["kind"] != "unsafe_retry" for each in tool["problems"])
        if not tool["retries"]:
            counts["no write" if tool["samples"] else "not tried"] += 1
        else:
            counts["safe" if tool["safe_to_retry"] else "unsafe"] += 1
            counts["confirmed" if holds(tool, command, chosen) else f"refuted: {tool['tool']}"] += 1
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    parser.add_argument("--python", type=os.path.abspath, default=sys.executable)
    parser.add_argument("--domain", action="append", help="a server's name; all five by default")
    parser.add_argument("--samples", type=int, default=1)
    options = parser.parse_args()
    total, configs = Counter(), their_configs(options.data)
    with tempfile.TemporaryDirectory() as folder:
        arguments = options.data, "--test-list", options.data / TEST_LIST, "--python", options.python
        stateward("import", "thinkingbox", *arguments, "--without-search", "-o", "s", cwd=folder)
        with forked_servers(Path(folder, "s/stateward.yaml"), options.python) as commands:
            for name in options.domain or commands:
                counts = measure(Path(folder, "s"), name, commands[name], configs, options.samples)
                print(name, dict(counts), flush=True)
                total += counts
    return int(total["confirmed"] < total["safe"] + total["unsafe"] or total["other problems"] > 0)


if __name__ == "__main__":
    sys.exit(main())
