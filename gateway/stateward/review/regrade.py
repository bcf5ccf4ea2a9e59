"""Grade recorded trials against the current tasks. Each new verdict is added beside the old."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime

import msgspec

from stateward.concurrency import all_of, blocking
from stateward.record.format.entries import Graded, Opened, Queried, Referenced, Stamped, Watching, load_row
from stateward.record.format.lines import DamageError
from stateward.record.home import Home
from stateward.record.results.evidence import evidence_from
from stateward.record.results.models import RunResult, TrialResult
from stateward.record.results.runs import run_result
from stateward.record.results.trials import damage_of
from stateward.suite.config import BUILT_IN_AGENTS, SuiteConfig
from stateward.trial.environment.scratch import without_own_secrets
from stateward.trial.grading.grader import Grader
from stateward.trial.request import task_for_agent
from stateward_checks.grading.causes import diagnose
from stateward_checks.model.effects import net_effects
from stateward_checks.model.errors import EvaluationError
from stateward_checks.model.findings import REWARDS, Finding
from stateward_checks.model.task import Task
from stateward_checks.model.values import Row

_CONCURRENCY = 4

ComputeReference = Callable[[Task], Awaitable[tuple[Referenced, str | None]]]
"""Returns the effects of the task's current reference, and the hash of the baseline it ran on."""


async def regrade(config: SuiteConfig, home: Home, run_id: str, compute_reference: ComputeReference) -> RunResult:
    """Return the run's result under the current tasks."""
    slots = asyncio.Semaphore(_CONCURRENCY)

    async def regrade_trial(trial: TrialResult) -> TrialResult:
        if trial.task is None or damage_of(trial):
            return trial
        async with slots:
            try:
                graded = await _grade(config, home, trial, compute_reference)
            except DamageError:
                return trial
            except EvaluationError as error:
                graded = Graded(status="error", findings=(Finding("evaluation_error", str(error)),))
            redactor = home.redactor(config.redact, config.credentials)
            await blocking(lambda: home.add_verdict(trial.id, graded, redactor))
            trial = await blocking(lambda: home.read_trial(trial.id))
        latest = trial.regrades[-1]
        provenance = replace(trial.provenance, task_hash=latest.task_hash)
        reward = REWARDS.get(latest.status)
        trial = replace(trial, status=latest.status, findings=latest.findings, reward=reward, provenance=provenance)
        return await blocking(lambda: _with_current_cause(config, home, trial))

    return run_result(home.run_state(run_id), await all_of(map(regrade_trial, home.run(run_id).trials)))


def _with_current_cause(config: SuiteConfig, home: Home, trial: TrialResult) -> TrialResult:
    if trial.status != "fail":
        return replace(trial, cause=None, cause_call=None, claimed_success=None)
    evidence = evidence_from(_with_current_ignores(home.entries(trial.id), config), redacted=True)
    net = net_effects(evidence.steps, evidence.stores)
    diagnosis = diagnose(trial.findings, evidence, [*net.effects, *net.undone])
    return replace(trial, cause=diagnosis.cause, cause_call=diagnosis.call)


async def _grade(config: SuiteConfig, home: Home, trial: TrialResult, compute_reference: ComputeReference) -> Graded:
    if trial.erased:
        raise EvaluationError("values were erased from this trial, so it cannot be graded again; run the task again")
    task = config.tasks.get(trial.task or "")
    if task is None:
        raise EvaluationError(f"task `{trial.task}` is no longer in the suite")
    written = await blocking(lambda: list(home.entries(trial.id)))
    # Not `trial.actor.agent`, which may be the name that the agent gave itself.
    named = next((each.entry.agent for each in written if isinstance(each.entry, Opened)), None)
    agent = {**BUILT_IN_AGENTS, **config.agents}.get(named or "")
    if agent:
        task = task_for_agent(task, agent)
    entries = list(_with_current_ignores(written, config))
    # The recorded reference lacks the changes that `ignore` and `unordered_lists` hid then.
    is_known = _hidden(written) <= _hidden(entries) and any(_is_reference_of(task, each) for each in entries)
    if task.expect == "reference" and not is_known:
        referenced, baseline = await compute_reference(task)
        if baseline != trial.provenance.baseline_hash:
            raise EvaluationError("the reference has to be worked out again, and the baseline is no longer the trial's")
        entries.append(Stamped(len(entries), datetime.now(UTC), referenced))
    recorded = {(each.store, each.sql): each.rows for stamped in entries if isinstance(each := stamped.entry, Queried)}

    async def query(store: str, sql: str) -> Sequence[Row]:
        if (store, sql) not in recorded:
            raise EvaluationError(f"the record holds no result for the query `{sql}`; run the task again")
        return [load_row(row) for row in recorded[store, sql]]

    grader = Grader(task, config, lambda: entries, redacted=True)
    return await grader.verdict(await grader.python_checks(query, without_own_secrets(os.environ)))


def _is_reference_of(task: Task, stamped: Stamped) -> bool:
    return isinstance(stamped.entry, Referenced) and stamped.entry.reference_hash == task.hash


def _hidden(entries: Iterable[Stamped]) -> set[tuple[str, str | None]]:
    """Return, by store, each pattern of `ignore`, and None for the order of lists."""
    watching = [each.entry for each in entries if isinstance(each.entry, Watching)]
    patterns = ((each.store, pattern) for each in watching for pattern in (*each.ignore, *each.ignore_parts))
    return {*patterns, *((each.store, None) for each in watching if each.unordered_lists)}


def _with_current_ignores(entries: Iterable[Stamped], config: SuiteConfig) -> Iterator[Stamped]:
    """A journal holds ignored rows too, so the current `ignore` can replace the recorded one."""
    for stamped in entries:
        entry = stamped.entry
        if isinstance(entry, Watching) and entry.store in config.stores:
            spec = config.stores[entry.store]
            parts = tuple(map(str, spec.ignore_parts))
            current = msgspec.structs.replace(
                entry, ignore=spec.ignore, ignore_parts=parts, unordered_lists=spec.unordered_lists
            )
            yield replace(stamped, entry=current)
        else:
            yield stamped
