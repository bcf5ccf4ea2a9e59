"""Testing a task: its reference must pass, and both doing nothing and each nearby wrong solution must fail."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from stateward.concurrency import all_of, blocking
from stateward.maintenance.preflight import preflight, refuse_missing_sources, unknown_tools
from stateward.maintenance.warm_check import CURE, WarmCheck
from stateward.record.results.models import SCHEMA_VERSION, TrialResult
from stateward.review.lateness import late_writes
from stateward.review.recorded import answer_of, reads_like_an_error
from stateward.review.starting_rows import StartingRows
from stateward.review.survivors import Survivor, call_survivor, real_differences, state_survivor, varying_cells
from stateward.trial.environment.environment import has_own_copies
from stateward.trial.gateway import Gateway, Inspect, refuse_on_observed
from stateward.trial.grading.reference import describe_failure, without_rules
from stateward.trial.request import without_response_checks
from stateward_checks.authoring.keys import Keys, TableRows
from stateward_checks.authoring.mutants import Mutant, mutants
from stateward_checks.authoring.state_mutants import state_mutants, with_effects
from stateward_checks.authoring.variation import differences
from stateward_checks.grading.grade import grade
from stateward_checks.grading.idle_rules import unknown_arguments
from stateward_checks.matching.describe import shorten
from stateward_checks.matching.overflow import has_unlisted_effects
from stateward_checks.model.effects import Views, net_effects
from stateward_checks.model.evidence import Effect, Evidence
from stateward_checks.model.findings import Status
from stateward_checks.model.task import Task, ToolCall
from stateward_checks.model.values import Value
from stateward_checks.reference.compare import Reference

_CLOCK_TICK_SECONDS = 1.0
_MAX_OTHER_TASKS = 3
_WARM_TASKS_PER_JOB = 4
"""A warm task's proof mostly waits for the clock to tick."""
# Each state mutant is graded with all the effects, so a task with many gets fewer mutants.
_MAX_EFFECTS_GRADED = 30_000
_MIN_STATE_MUTANTS = 20
_NOTHING_TRIED = (
    "its reference changes no watched store, so there is nothing to mutate; "
    "prove it together with a task whose reference writes, or check that the server writes to the trial's copy"
)


@dataclass(slots=True)
class TaskProof:
    task: str
    status: Literal["sound", "weak", "untested", "error"] = "sound"
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    mutants: int = 0
    survivors: list[Survivor] = field(default_factory=list)
    caught: int = 0
    caught_share: float | None = None
    """Of the mutants that failed or survived. One that leaves the reference's state is no wrong solution."""

    def add_problems(self, problems: Sequence[str]) -> None:
        self.problems += problems
        if problems and self.status != "error":
            self.status = "weak"


@dataclass(frozen=True, slots=True)
class Proof:
    tasks: list[TaskProof]
    schema_version: int = SCHEMA_VERSION


@dataclass(frozen=True)
class _Attempt:
    result: TrialResult
    evidence: Evidence

    @property
    def reason(self) -> str:
        return "; ".join(finding.message for finding in self.result.findings[:3])

    @cached_property
    def effects(self) -> list[Effect]:
        """The net effects with nothing ignored, so that changes which `ignore` hides are reported too."""
        stores = {name: replace(shape, ignore=()) for name, shape in self.evidence.stores.items()}
        return net_effects(self.evidence.steps, stores).effects


async def prove(
    gateway: Gateway, tasks: Sequence[Task], *, jobs: int, strict: bool, proved: Callable[[TaskProof], None]
) -> Proof:
    for task in tasks:
        refuse_on_observed(gateway.config, task, "`prove`")
    await refuse_missing_sources(gateway, tasks)
    await preflight(gateway, tasks, wait=True)
    on_copies = all(has_own_copies(gateway.config, task) for task in tasks)
    jobs = jobs if on_copies else 1
    trials, open_tasks = asyncio.Semaphore(jobs), asyncio.Semaphore(jobs)

    async def prove_one(task: Task) -> TaskProof:
        async with open_tasks:
            proof = await _Prover(gateway, task, tasks, trials, warm=True).prove_with_lateness(strict=strict)
        proved(proof)
        return proof

    async with gateway.runs.unrecorded(gateway.config.stores):
        if gateway.config.warm and on_copies:
            return await _prove_warm(gateway, tasks, jobs=jobs, strict=strict, proved=proved)
        return Proof(await all_of(map(prove_one, tasks)))


async def _prove_warm(
    gateway: Gateway, tasks: Sequence[Task], *, jobs: int, strict: bool, proved: Callable[[TaskProof], None]
) -> Proof:
    """A warm proof stands only if all the references give the same results cold, and none writes late."""
    trials, open_tasks = asyncio.Semaphore(jobs), asyncio.Semaphore(jobs * _WARM_TASKS_PER_JOB)
    check = WarmCheck(gateway, tasks, trials)
    problems: dict[str, list[str]] = {task.id: [] for task in tasks}
    proofs: dict[str, TaskProof] = {}
    is_checked = asyncio.Event()

    async def compare() -> None:
        await check.run()
        for task in check.tasks:
            problems[task.id] += await late_writes(gateway, task, check.cold[task.id])
        for each in check.differences:
            problems[each.task] += [f"server `{name}`: {each.describe()}; {CURE}" for name in each.servers]
        is_checked.set()

    async def prove_one(task: Task) -> None:
        await check.has_run_warm.wait()
        async with open_tasks:
            proof = await _Prover(gateway, task, tasks, trials, warm=task.id not in check.not_kept).prove(strict=strict)
        await is_checked.wait()
        if any(problems.values()):
            async with open_tasks:
                proof = await _Prover(gateway, task, tasks, trials, warm=False).prove(strict=strict)
        proof.add_problems(problems[task.id])
        proofs[task.id] = proof
        proved(proof)

    await all_of([compare(), *map(prove_one, tasks)])
    return Proof([proofs[task.id] for task in tasks])


class _Prover:
    def __init__(
        self, gateway: Gateway, task: Task, others: Sequence[Task], slots: asyncio.Semaphore, *, warm: bool
    ) -> None:
        self._warm = warm
        self._gateway = gateway
        self._others = others
        # A reference is a fixed list of calls, which cannot react to a fault as an agent must.
        self._task = replace(task, faults=task.certain_writes)
        self._faults = tuple(fault for fault in task.faults if fault.probability is None)
        self._slots = slots
        self._proof = TaskProof(task.id)

    async def prove_with_lateness(self, *, strict: bool) -> TaskProof:
        """The measuring is mostly waiting, so it goes on beside the proof."""
        late: list[str] = []

        async def measure() -> None:
            async with self._slots:
                late.extend(await late_writes(self._gateway, self._task))

        await all_of([measure(), self.prove(strict=strict)])
        self._proof.add_problems(late)
        return self._proof

    async def prove(self, *, strict: bool) -> TaskProof:
        task, proof = self._task, self._proof
        if task.reference is None and task.expect != ():
            proof.problems.append("it has no `reference`, so nothing shows that it can be passed")
        elif first := await self._try_reference(task.reference or ()):
            await self._try_wrong_solutions(first)
        if strict:
            proof.survivors = [replace(each, weak=each.loose) for each in proof.survivors]
        proof.survivors.sort(key=lambda each: (not each.weak, not each.loose))
        if proof.status == "error":
            return proof
        if proof.problems or any(each.weak for each in proof.survivors):
            proof.status = "weak"
        elif proof.caught_share is None:
            proof.status = "untested"
            proof.notes.append(_NOTHING_TRIED)
        return proof

    async def _try_wrong_solutions(self, first: _Attempt) -> None:
        proof, stores = self._proof, first.evidence.stores
        next_tick = time.monotonic() + _CLOCK_TICK_SECONDS
        idle_passes = await self._try_idle(first)
        passing = await self._try_mutants(first)
        if not proof.caught and not _writes(first.evidence):
            passing += await self._try_other_tasks()
        # The mutants ran between the two attempts, so a clock that differs in one of them differs in these too.
        await asyncio.sleep(next_tick - time.monotonic() if first.effects else 0)
        rows = StartingRows(Keys(stores, {}).targets_of(net_effects(first.evidence.steps, stores).effects))
        second = await self._try(self._task.reference or (), inspect=rows.read)
        if self._is_judged(second) and not second.result.passed:
            proof.problems.append(f"the reference passed once and then failed: {second.reason}")
        if not second.result.passed:
            return
        varying = varying_cells(first.effects, second.effects)
        for mutant, tried in passing:
            found = real_differences(mutant, first.effects, tried.effects, varying, tried.evidence.stores)
            proof.survivors += [call_survivor(self._task, tried.evidence, mutant, found)] if found else []
        proof.survivors += await blocking(lambda: self._grade_state_mutants(first, second, rows))
        wrong = proof.caught + len(proof.survivors) + idle_passes
        proof.caught_share = proof.caught / wrong if wrong else None

    async def _try(
        self, calls: Sequence[ToolCall], task: Task | None = None, inspect: Inspect | None = None
    ) -> _Attempt:
        async with self._slots:
            return _Attempt(*await self._gateway.try_calls(task or self._task, calls, inspect=inspect, warm=self._warm))

    def _is_judged(self, tried: _Attempt) -> bool:
        if tried.result.status == "error":
            self._proof.status = "error"
            self._proof.problems.append(tried.reason)
        return tried.result.status != "error"

    async def _try_reference(self, calls: Sequence[ToolCall]) -> _Attempt | None:
        """Return the attempt, if it passed."""
        tried = await self._try(calls)
        if tried.result.status == "fail" and self._faults != self._task.faults:
            # The reference may hold the retry that its fault calls for.
            with_faults = replace(self._task, faults=self._faults)
            again = await self._try(calls, with_faults)
            if again.result.passed:
                self._task, tried = with_faults, again
        if tried.result.status == "error" and self._task.expect == "reference":
            bare = await self._try(calls, without_rules(self._task))
            if self._is_judged(bare):
                self._proof.problems.append(tried.reason)
            return None
        if not self._is_judged(tried):
            return None
        writes = _writes(tried.evidence)
        for call in tried.evidence.calls:
            failure = describe_failure(call)
            if failure and call.seq not in writes and not call.fault:
                # A reported error may be the point of a task. A hidden one, or a misspelt tool, never is.
                is_reported = not call.succeeded and call.tool in tried.evidence.input_schemas
                messages = self._proof.notes if is_reported and tried.result.passed else self._proof.problems
                messages.append(f"reference call {call.seq} ({call.tool}) {failure}")
            elif call.seq not in writes and reads_like_an_error(call):
                self._proof.notes.append(f"reference call {call.seq} ({call.tool}) answered {shorten(answer_of(call))}")
        if tried.evidence.input_schemas:
            self._proof.notes += unknown_tools(self._task, tried.evidence.input_schemas)
            self._proof.notes += unknown_arguments(self._task, tried.evidence.input_schemas)
        if not tried.result.passed:
            self._proof.problems.append(f"the reference fails: {tried.reason}")
        return tried if tried.result.passed else None

    async def _try_idle(self, reference: _Attempt) -> bool:
        """Return whether doing nothing passes, though it should not."""
        changes = net_effects(reference.evidence.steps, reference.evidence.stores).effects
        if self._task.expect == () or (self._task.expect == "reference" and not changes):
            return False
        idle = await self._try(())
        self._count(idle.result.status)
        if self._is_judged(idle) and idle.result.passed:
            self._proof.problems.append("an agent that does nothing passes")
        return idle.result.passed

    async def _try_mutants(self, first: _Attempt) -> list[tuple[Mutant, _Attempt]]:
        """Return the mutants that passed."""

        async def try_variants(variants: Sequence[Mutant]) -> list[tuple[Mutant, _Attempt]]:
            for mutant in variants:
                tried = await self._try(mutant.calls)
                if tried.result.status == "error":
                    self._proof.notes.append(f"{mutant.description} could not be judged: {tried.reason}")
                if mutant.call in _writes(tried.evidence) or mutant is variants[-1]:
                    self._count(tried.result.status)
                    return [(mutant, tried)] if tried.result.passed else []
            return []

        groups = mutants(self._task.reference or (), _writes(first.evidence), first.evidence.input_schemas)
        return [each for passed in await all_of(map(try_variants, groups)) for each in passed]

    async def _try_other_tasks(self) -> list[tuple[Mutant, _Attempt]]:
        """A reference with no write has nothing to mutate. What another task asks for is a wrong solution to it."""
        others = [each for each in self._others if each.servers == self._task.servers and each.expect != ()]
        for other in [each for each in others if each.reference and each.id != self._task.id][:_MAX_OTHER_TASKS]:
            calls = other.reference or ()
            tried = await self._try(calls)
            if tried.result.status == "fail" or (tried.result.passed and _writes(tried.evidence)):
                self._count(tried.result.status)
                mutant = Mutant("other_task", 1, calls[0].tool, f"the reference of `{other.id}`", calls)
                return [(mutant, tried)] if tried.result.passed else []
        return []

    def _grade_state_mutants(self, first: _Attempt, second: _Attempt, rows: TableRows) -> list[Survivor]:
        """Mutate the effects of the second attempt, whose starting state `rows` shows."""
        task, evidence, effects = without_response_checks(self._task), second.evidence, second.effects
        reference = Reference.of(evidence) if task.expect == "reference" else None
        seconds = self._gateway.config.limits.regex_seconds

        def status_of(outcome: Sequence[Effect]) -> Status:
            return grade(task, with_effects(evidence, outcome), reference=reference, regex_seconds=seconds).status

        if has_unlisted_effects(evidence) or status_of(effects) != "pass":
            self._proof.notes.append("the effects were not mutated, since they alone do not show that the task passes")
            return []
        varying = {(id(each.second), each.column): each.cells[0] for each in differences(first.effects, effects)}

        def in_first_run(effect: Effect, column: str) -> Value:
            return varying.get((id(effect), column), (effect.after or {}).get(column))

        found = state_mutants(effects, evidence.stores, rows, in_first_run)
        most = max(_MIN_STATE_MUTANTS, _MAX_EFFECTS_GRADED // max(len(effects), 1))
        if len(found) > most:
            self._proof.notes.append(f"only {most:,} of {len(found):,} changes to the effects were graded")
        survivors = []
        for mutant in found[:most]:
            status = status_of(mutant.among(effects))
            self._count(status)
            if status == "pass":
                survivors.append(state_survivor(task, evidence, mutant))
        if survivors and (task.invariants or task.checks):
            self._proof.notes.append("invariants and Python checks need a store, so they did not see changed effects")
        return survivors

    def _count(self, status: Status) -> None:
        self._proof.mutants += 1
        self._proof.caught += status == "fail"


def _writes(evidence: Evidence) -> set[int]:
    """The calls that changed a table which the task can see. A change that came after the replies may be any call's."""
    views = Views(evidence.stores)
    return {
        seq
        for step in evidence.steps
        if step.unlisted or any(not views[step.store, change.table].ignored for change in step.changes)
        for seq in step.calls or (call.seq for call in evidence.calls)
    }
