"""What `accept_chinook` and `accept_django` share: accept good trials, then grade variants against the drafts."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import yaml

from tests.support.commands import stateward
from tests.support.plan_agent import Client
from tests.support.suites import serving

AT_ONCE = 3


@dataclass(frozen=True)
class Case:
    """Each solution is a function of the server's tools."""

    name: str
    prompt: str
    good: Callable
    wrong: Callable
    reworded: Callable
    setup: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    name: str
    wrong: dict
    reworded: dict
    warnings: list

    @property
    def is_right(self):
        return (self.wrong["status"], self.reworded["status"]) == ("fail", "pass")


class Tools:
    """A call that the server refuses raises, so that a wrong variant cannot fail by doing nothing."""

    def __init__(self, trial):
        [server] = trial["mcpServers"].values()
        self._client = Client(server["url"])

    def __getattr__(self, tool):
        def call(**arguments):
            result = self._client.call(tool, **arguments)["result"]
            assert not result["isError"], result
            return json.loads(result["content"][0]["text"])

        return call


def measure(folder, suite, cases):
    """Take the documented path: a task with `expect: []`, a good trial, and `accept` in another process."""
    (folder / "tasks").mkdir()
    (folder / "stateward.yaml").write_text(yaml.safe_dump(suite))
    for case in cases:
        task = {"prompt": case.prompt, "expect": [], "setup": case.setup}
        (folder / "tasks" / f"first-{case.name}.yaml").write_text(yaml.safe_dump(task))
    with ThreadPoolExecutor(AT_ONCE) as pool:
        with serving(folder) as gateway:
            good = list(pool.map(lambda case: _trial(gateway, f"first-{case.name}", case.good), cases))
        warnings = list(pool.map(lambda case, trial: _accept(folder, case.name, trial), cases, good))
        with serving(folder) as gateway:
            wrong = list(pool.map(lambda case: _trial(gateway, case.name, case.wrong), cases))
            reworded = list(pool.map(lambda case: _trial(gateway, case.name, case.reworded), cases))
    return list(map(Outcome, (case.name for case in cases), wrong, reworded, warnings))


def _accept(folder, name, trial):
    said = stateward("accept", trial["id"], "--as", name, cwd=folder, timeout=600).stderr
    return [line for line in said.splitlines() if line.startswith("warning")]


def _trial(gateway, task, solution):
    trial = gateway.open(task=task)
    solution(Tools(trial))
    return gateway.finish(trial)


def report(outcomes):
    """Print the counts, and return the exit status."""
    for each in outcomes:
        print(f"{each.name:24} wrong: {each.wrong['status']:5} reworded: {each.reworded['status']}")
        for text in [*each.warnings, *(finding["message"] for finding in each.reworded["findings"])]:
            print(f"    {text}")
    caught = sum(each.wrong["status"] == "fail" for each in outcomes)
    passed = sum(each.reworded["status"] == "pass" for each in outcomes)
    print(f"{len(outcomes)} drafts: {caught} wrong variants fail, {passed} reworded variants pass")
    return 0 if all(each.is_right for each in outcomes) else 1
