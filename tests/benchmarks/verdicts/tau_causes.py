"""Verdicts and causes on a model's real attempts: `python -m tests.benchmarks.verdicts.tau_causes TAU_BENCH_FOLDER`.

The calls of each attempt in `gpt-4o-airline.json` are made again on tau-bench's own tools and data, in this process.
The rows that change are graded against those that the task's actions change. With `--sheet N`, it prints the first N
failures of the draw, without their findings or causes, for someone to label.
"""

import argparse
import copy
import csv
import importlib
import json
import random
import sys
import types
from collections import Counter, defaultdict
from pathlib import Path

from stateward_checks.grading.causes import diagnose
from stateward_checks.grading.grade import grade
from stateward_checks.model.effects import net_effects
from stateward_checks.model.evidence import Change, Evidence, Step
from stateward_checks.model.task import Task
from stateward_checks.model.values import Json
from stateward_checks.reference.compare import Reference
from tests.support.grading import call, shape, table

SEED = 1
LABELS = Path(__file__).with_suffix(".csv")
TASK = Task("airline", "A customer's request.", expect="reference", reference=(), may_change_nothing=True)


class Airline:
    """tau-bench's tools, on its data."""

    def __init__(self, folder):
        # These packages' own `__init__` files import a model client, which the tools do not need.
        for name in ("tau_bench", "tau_bench.envs", "tau_bench.envs.airline"):
            sys.modules[name] = types.ModuleType(name)
            sys.modules[name].__path__ = [str(folder.joinpath(*name.split(".")))]
        tools = importlib.import_module("tau_bench.envs.airline.tools").ALL_TOOLS
        load = importlib.import_module("tau_bench.envs.airline.data").load_data
        self._tools = {tool.get_info()["function"]["name"]: tool for tool in tools}
        self._baseline, self._data = load(), load()
        self._stores = {"shop": shape(*(table(name, "id:text", open_ended=True) for name in self._baseline))}

    def play(self, calls):
        """Make the calls on fresh data, and return the evidence."""
        captured = {name: dict(rows) for name, rows in self._baseline.items()}
        made, steps = [], []
        for seq, (tool, arguments) in enumerate(calls, 1):
            try:
                text = self._tools[tool].invoke(data=self._data, **copy.deepcopy(arguments))
            except Exception as error:  # as tau-bench answers
                text = f"Error: {error}"
            made.append(call(seq, tool, arguments, text or ""))
            if changes := list(self._capture(captured)):
                steps.append(Step("shop", (seq,), changes))
        for change in (change for step in reversed(steps) for change in step.changes):
            key = change.key["id"]
            if change.before is None:
                del self._data[change.table][key]
            else:
                self._data[change.table][key] = copy.deepcopy(self._baseline[change.table].get(key))
        return Evidence(self._stores, steps, made)

    def _capture(self, captured):
        for name, rows in self._data.items():
            if rows == captured[name]:
                continue
            assert rows.keys() >= captured[name].keys(), "no tool deletes a row"
            for key, row in rows.items():
                before = captured[name].get(key)
                if row != before:
                    captured[name][key] = copy.deepcopy(row)
                    op = "update" if before else "insert"
                    yield Change(name, op, {"id": key}, before and cells(key, before), cells(key, row))


def cells(key, row):
    return {"id": key} | {name: Json.of(each) if isinstance(each, dict | list) else each for name, each in row.items()}


def calls_of(attempt):
    functions = (each["function"] for message in attempt["traj"] for each in message.get("tool_calls") or ())
    return [(each["name"], json.loads(each["arguments"])) for each in functions]


def actions_of(attempt):
    return [(each["name"], each["kwargs"]) for each in attempt["info"]["task"]["actions"]]


def their_verdict(attempt):
    """Whether the state was right, or None. Where a task also checks the response, only a pass tells."""
    if attempt["reward"] == 1:
        return True
    state = ((attempt["info"].get("reward_info") or {}).get("info") or {}).get("r_actions")
    return None if state is None else bool(state)


def name_of(attempt):
    return f"{attempt['task_id']}.{attempt['trial']}"


def print_sheet(attempt):
    print(f"\n## {name_of(attempt)}")
    for tool, arguments in actions_of(attempt):
        print("expected", tool, json.dumps(arguments))
    answers = (message["content"] for message in attempt["traj"] if message["role"] == "tool")
    for (tool, arguments), answer in zip(calls_of(attempt), answers, strict=True):
        print("made", tool, json.dumps(arguments), "->", answer[:100])
    print("said", next(each["content"] for each in reversed(attempt["traj"]) if each["role"] == "assistant"))


def replay(airline, attempts):
    """Yield each attempt's name, status and cause."""
    references = {}
    for attempt in attempts:
        if attempt["task_id"] not in references:
            references[attempt["task_id"]] = Reference.of(airline.play(actions_of(attempt)))
        evidence = airline.play(calls_of(attempt))
        verdict = grade(TASK, evidence, reference=references[attempt["task_id"]])
        net = net_effects(evidence.steps, evidence.stores)
        diagnosis = diagnose(verdict.findings, evidence, [*net.effects, *net.undone])
        yield name_of(attempt), verdict.status, diagnosis.cause if verdict.status == "fail" else None


def compare_with_labels(causes):
    samples = defaultdict(list)
    for row in csv.DictReader(LABELS.read_text().splitlines()):
        samples[row["sample"]].append(row)
    for sample, rows in samples.items():
        differing = [row for row in rows if causes[row["attempt"]] != row["cause"]]
        print(f"{sample}: the cause is the model-labelled one in {len(rows) - len(differing)} of {len(rows)}")
        for row in differing:
            print(f"  {row['attempt']}: {causes[row['attempt']]}, labelled {row['cause']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sheet", type=int, metavar="N")
    options = parser.parse_args()
    attempts = json.loads((options.folder / "historical_trajectories/gpt-4o-airline.json").read_text())
    if options.sheet:
        failures = [each for each in attempts if their_verdict(each) is False]
        random.Random(SEED).shuffle(failures)
        for attempt in failures[: options.sheet]:
            print_sheet(attempt)
        return 0
    results = list(replay(Airline(options.folder), attempts))
    judged = [each for each in attempts if their_verdict(each) is not None]
    theirs = {name_of(each): "pass" if their_verdict(each) else "fail" for each in judged}
    differing = [name for name, status, _ in results if theirs.get(name, status) != status]
    print(f"{len(results)} attempts: {dict(Counter(status for _, status, _ in results))}")
    print(f"the verdict agrees on {len(theirs) - len(differing)} of {len(theirs)}", *differing)
    print("causes:", dict(Counter(cause for _, _, cause in results if cause).most_common()))
    compare_with_labels({name: cause for name, _, cause in results})
    return 1 if differing else 0


if __name__ == "__main__":
    sys.exit(main())
