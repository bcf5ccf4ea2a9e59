"""Find servers that remember: run the references cold, and warm in two orders, and compare what they give."""

import asyncio
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from stateward.concurrency import all_of, blocking
from stateward.record.results.evidence import evidence_from
from stateward.trial.environment.strays import QUIET_SECONDS
from stateward.trial.gateway import Gateway
from stateward.trial.grading.reference import without_rules
from stateward.trial.request import TrialRequest, without_response_checks
from stateward.trial.trial import Trial
from stateward_adapters.agents.protocol import AgentSpec, ScriptAgentSpec
from stateward_checks.authoring.captures import result_text
from stateward_checks.authoring.variation import differences
from stateward_checks.matching.describe import shorten
from stateward_checks.model.effects import net_effects
from stateward_checks.model.evidence import Call, Evidence
from stateward_checks.model.task import Task

CURE = "have it read its state from the stores at each call, cover late writes with `settle`, or turn `warm` off"
_POLL_SECONDS = 0.05
_CLOCK_TICK_SECONDS = 1.0
_CONTEXT_CHARACTERS = 30
_TOKEN = re.compile(r"""[^\s"',\\\[\]{}]+""")
"""A timestamp or an id stays whole, so that two runs which differ in it mask all of it."""


@dataclass(frozen=True, slots=True)
class WarmDifference:
    task: str
    servers: tuple[str, ...]
    what: str

    def describe(self) -> str:
        return f"under `warm`, the reference of `{self.task}` gives other results than cold: {self.what}"


async def run_reference(gateway: Gateway, task: Task, *, warm: bool, linger: float, trials: list[Trial]) -> Trial:
    """Make the reference's calls, with no rules. The trial is added to `trials` as it opens."""
    bare = replace(without_response_checks(without_rules(task)), forbid=())
    request = TrialRequest(bare, judged=False, experiment=True, linger=linger, warm=warm, watched=True)
    await gateway.run_trial(request, AgentSpec("reference", ScriptAgentSpec(task.reference)), opened=trials.append)
    return trials[-1]


def linger_for(gateway: Gateway, task: Task) -> float:
    """Under `until`, a trial waits for the work itself, however late it lands."""
    stores = gateway.config.stores_for(task)
    return QUIET_SECONDS if stores and not any(store.until for store in stores) else 0.0


class WarmCheck:
    """For tasks that have their own copies."""

    def __init__(self, gateway: Gateway, tasks: Sequence[Task], slots: asyncio.Semaphore) -> None:
        self.tasks = [task for task in tasks if task.reference]
        self.cold: dict[str, Trial] = {}
        """By task. Each was watched for late writes."""
        self.differences: list[WarmDifference] = []
        self.not_kept: set[str] = set()
        """The tasks after whose reference the servers started afresh, so that what it left could not show."""
        self.has_run_warm = asyncio.Event()
        self._gateway = gateway
        self._slots = slots
        self._warm: dict[str, list[Evidence]] = {task.id: [] for task in self.tasks}
        config = gateway.config
        self._redactor = gateway.home.redactor(config.redact, config.credentials)

    async def run(self) -> None:
        if any(service.ready.port for service in self._gateway.config.services.values()):
            # A cold trial would take the fixed port from the kept servers.
            await all_of(map(self._run_cold, self.tasks))
            await self._run_warm()
        else:
            await all_of([self._run_warm(), *map(self._run_cold, self.tasks)])
        for found in await all_of(map(self._compare, self.tasks)):
            self.differences += found

    async def _run_cold(self, task: Task) -> None:
        """Watching for late writes is only waiting, so it takes no slot."""
        opened: list[Trial] = []
        turn = asyncio.Event()

        async def run() -> None:
            await turn.wait()
            linger = linger_for(self._gateway, task)
            self.cold[task.id] = await run_reference(self._gateway, task, warm=False, linger=linger, trials=opened)

        async def hold_slot() -> None:
            async with self._slots:
                turn.set()
                while not (opened and opened[0].ending):  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)

        await all_of([hold_slot(), run()])

    async def _run_warm(self) -> None:
        by_servers = defaultdict(list)
        for task in self.tasks:
            by_servers[frozenset(spec.name for spec in self._gateway.config.servers_for(task))].append(task)
        for tasks in by_servers.values():
            await self._run_in_both_orders(tasks)
            kept = [task for task in tasks if task.id not in self.not_kept]
            if len(kept) < len(tasks):  # A fresh start also erased what the others had left.
                await self._run_in_both_orders(kept)
        self.has_run_warm.set()

    async def _run_in_both_orders(self, tasks: Sequence[Task]) -> None:
        """One at a time, so that the same processes serve them all. Each runs once before and once after the others."""
        previous = None
        for task in (*tasks, *reversed(tasks)):
            trial = await run_reference(self._gateway, task, warm=True, linger=0.0, trials=[])
            if previous is not None and not trial.environment.is_warm:
                self.not_kept.add(previous.id)
            self._warm[task.id].append(await _evidence(trial))
            previous = task

    async def _compare(self, task: Task) -> list[WarmDifference]:
        cold = await _evidence(self.cold[task.id])
        found = {place: each for warm in self._warm[task.id] for place, each in self._differences(task, cold, warm)}
        if not found:
            return []
        # What also differs between two cold runs is a clock or a random value.
        await asyncio.sleep(_CLOCK_TICK_SECONDS)
        async with self._slots:
            linger = linger_for(self._gateway, task)
            again = await run_reference(self._gateway, task, warm=False, linger=linger, trials=[])
        varying = {place for place, _ in self._differences(task, cold, await _evidence(again))}
        real = [each for place, each in found.items() if place not in varying]
        return list({each.servers: each for each in reversed(real)}.values())

    def _differences(self, task: Task, cold: Evidence, other: Evidence) -> Iterator[tuple[object, WarmDifference]]:
        """Yield each difference after its place in the cold run."""
        all_servers = tuple(spec.name for spec in self._gateway.config.servers_for(task))
        for problem in other.problems[:1]:
            yield "error", WarmDifference(task.id, all_servers, self._redactor.text(problem.message))
        for first, second in zip(cold.calls, other.calls, strict=False):
            answers = self._answer(first), self._answer(second)
            for index, tokens in enumerate(zip_longest(*map(_TOKEN.finditer, answers))):
                if None in tokens or tokens[0][0] != tokens[1][0]:
                    was, now = map(_excerpt, answers, tokens)
                    what = f"call {first.seq} ({first.tool}) answered `{now}`, not `{was}`"
                    yield (first.seq, index), WarmDifference(task.id, (first.server,), what)
        for each in differences(*(net_effects(side.steps, side.stores).effects for side in (cold, other))):
            effect = each.first or each.effect
            servers = tuple(sorted({call.server for call in cold.calls if call.seq in effect.calls})) or all_servers
            what = f"the {effect.op} of `{effect.table}` differs" + (f" in `{each.column}`" if each.column else "")
            yield (effect.store, effect.table, effect.op, each.column), WarmDifference(task.id, servers, what)

    def _answer(self, call: Call) -> str:
        """The members around a result's content depend on the protocol's version, and are left out."""
        result = call.result if isinstance(call.result, dict) else {}
        rest = [json.dumps(each, default=str) for each in (result.get("structuredContent"), call.error) if each]
        return self._redactor.text(" ".join([result_text(result), *rest, "" if call.succeeded else "(failed)"]))


def _excerpt(answer: str, token: re.Match[str] | None) -> str:
    start = max((token.start() if token else len(answer)) - _CONTEXT_CHARACTERS, 0)
    return "…" * bool(start) + shorten(" ".join(answer[start : start + 3 * _CONTEXT_CHARACTERS].split()))


async def _evidence(trial: Trial) -> Evidence:
    return await blocking(lambda: evidence_from(list(trial.entries()), redacted=False))
