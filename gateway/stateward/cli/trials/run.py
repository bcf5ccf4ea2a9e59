"""`stateward run`."""

import contextlib
import logging
import os
import secrets
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import click

from stateward.cli.options import DONE, Location, http_url, with_location
from stateward.cli.output import output_file, write_json, write_output
from stateward.cli.trials.gate import conclude, gate_options, overridden
from stateward_checks.model.errors import SuiteError
from stateward_checks.model.findings import FindingKind

if TYPE_CHECKING:
    from stateward.record.home import Home
    from stateward.record.results.models import RunResult
    from stateward.report.run_comparison import RunComparison
    from stateward.run.scheduler import RunConfig, Runner
    from stateward.suite.config import SuiteConfig
    from stateward_checks.model.task import Task

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Choice:
    """The options that say what to run."""

    tasks: tuple[str, ...]
    agent: str | None
    tags: tuple[str, ...]
    excluded_tags: tuple[str, ...]
    repeats: int | None
    jobs: int | None
    seed: int | None
    max_cost: float | None
    resume: str | None

    def choose(self, config: "SuiteConfig") -> list["Task"]:
        from stateward.run.scheduler import choose_tasks

        return choose_tasks(config, self.tasks, self.tags, self.excluded_tags)


@dataclass(frozen=True)
class _ResultFiles:
    json: str | None
    junit: str | None
    markdown: str | None

    def write(self, result: "RunResult", explanation: Sequence[str], comparison: "RunComparison | None") -> None:
        from stateward.report.junit import junit_xml
        from stateward.report.markdown import run_markdown

        if self.json:
            write_json(self.json, result)
        if self.junit:
            write_output(self.junit, junit_xml(result))
        if self.markdown:
            write_output(self.markdown, run_markdown(result, explanation, comparison))


warm_option = click.option(
    "--warm/--no-warm", default=None, help="Keep servers and services running between trials. [default: the suite's]"
)


def with_warm(config: "SuiteConfig", warm: bool | None) -> "SuiteConfig":
    return config if warm is None else replace(config, warm=warm)


def default_jobs() -> int:
    return min(os.cpu_count() or 1, 8)


def _last_agent(_context: click.Context, _parameter: click.Parameter, agents: tuple[str, ...]) -> str | None:
    if len(set(agents)) > 1:
        _log.warning("a run has one agent, so only `%s` runs; make a run for each, and `compare` them", agents[-1])
    return agents[-1] if agents else None


@click.command()
@click.argument("tasks", nargs=-1, metavar="[TASK]...")
@click.option(
    "--agent",
    multiple=True,
    callback=_last_agent,
    metavar="A",
    help="An agent of the suite, `reference` or `idle`. [default: the only one]",
)
@click.option("--tag", "tags", multiple=True, metavar="T", help="Only tasks with this tag. May be repeated.")
@click.option(
    "--exclude-tag", "excluded_tags", multiple=True, metavar="T", help="No task with this tag. May be repeated."
)
@click.option("--failed", metavar="RUN", help="Only the tasks that did not always pass in that run or `--json` file.")
@click.option("-n", "--repeats", type=click.IntRange(1), metavar="N", help="Attempts at each task.")
@click.option("-j", "--jobs", type=click.IntRange(1), metavar="N", help="Agents at once. [default: one a core, to 8]")
@click.option("--json", "json_file", metavar="FILE", callback=output_file, help="Write the result; - is stdout.")
@click.option("--junit", "junit_file", metavar="FILE", callback=output_file, help="Write JUnit XML.")
@click.option(
    "--markdown", "markdown_file", metavar="FILE", callback=output_file, help="Write a pull request's summary."
)
@gate_options
@warm_option
@click.option("--baseline", "baseline_file", metavar="FILE", help="Gate: no regression against this `--json` result.")
@click.option("--seed", type=int, metavar="S", help="Makes `probability` faults repeatable.")
@click.option(
    "--max-cost", type=click.FloatRange(0, min_open=True), metavar="C", help="Start no trial once C is spent."
)
@click.option("--resume", metavar="RUN", help="Make the attempts that an interrupted run lacks.")
@click.option("--gateway", metavar="URL", callback=http_url, help="Attach the trials to a running `serve`.")
@click.option("--ray", "ray_address", metavar="ADDRESS", help="Run on a Ray cluster; `local` starts one.")
@with_location
def command(
    location: Location,
    json_file: str | None,
    junit_file: str | None,
    markdown_file: str | None,
    min_pass_rate: float | None,
    min_task_pass_rate: float | None,
    never: tuple[FindingKind, ...],
    baseline_file: str | None,
    failed: str | None,
    gateway: str | None,
    ray_address: str | None,
    warm: bool | None,
    **options: Any,
) -> int:
    """Run an agent on the suite's tasks, and grade what it leaves behind.

    A TASK is an id, a file, a folder or a glob.
    """
    from stateward.maintenance.preflight import files_out_of_reach
    from stateward.report.run_comparison import compare_runs, renamed_tasks, task_hashes
    from stateward.report.terminal.console import make_console
    from stateward.report.terminal.run import print_run
    from stateward.run.gate import check_gate, uncompared_failures

    if gateway and ray_address:
        raise click.UsageError("--gateway and --ray cannot be combined")
    if warm is not None and (gateway or ray_address):
        raise click.UsageError("with --gateway or --ray, the suite's `warm` decides; set it there")
    config, home = with_warm(location.suite(), warm), location.home()
    files = _ResultFiles(json_file, junit_file, markdown_file)
    console = make_console(stderr="-" in (json_file, junit_file, markdown_file))
    choice = _Choice(**options) if failed is None else _only_failed(location, config, _Choice(**options), failed)
    if choice is None:
        reason = "Every trial of that run passed, so there is nothing to run again."
        files.write(_run_of_nothing(options["agent"]), [reason], None)
        console.print(reason)
        return DONE
    run_config = _run_config(config, home, choice)
    baseline = None if baseline_file is None else _read_baseline(baseline_file, run_config.tasks)
    for warning in files_out_of_reach(run_config.agent, config.folder):
        _log.warning("%s", warning)
    result = run_with_progress(run_config, config, home, gateway=gateway, ray_address=ray_address)

    # A run that stopped early may not have reached any task of the baseline. It meets no gate anyway.
    comparison = None
    if baseline and (baseline.by_task.keys() & result.by_task or renamed_tasks(baseline, task_hashes(result))):
        comparison = compare_runs(baseline, result)
    uncompared = uncompared_failures(baseline, result, config.tasks) if baseline else ()
    gate = overridden(config.gate, min_pass_rate, min_task_pass_rate, never)
    check = check_gate(gate, result, comparison, uncompared)
    result = replace(result, gate=check.result)
    files.write(result, check.explanation, comparison)
    if gateway is None:
        home.add_gate(result.id, check.result)
    print_run(console, result)
    _warn_of_unknown_tools(run_config, config, result)
    _warn_of_unknown_arguments(run_config, home, result)
    return conclude(console, check)


def _read_baseline(file: str, tasks: Sequence["Task"]) -> "RunResult":
    """Refuse a baseline that cannot be compared, before any trial is paid for."""
    from stateward.cli.records.saved_runs import place_of_tasks, read_result_file
    from stateward.report.phrases import some_of
    from stateward.report.run_comparison import renamed_tasks

    baseline = read_result_file(file)
    attempted = [task for task, figures in baseline.by_task.items() if figures.trials]
    hashes = {task.id: task.hash for task in tasks}
    if hashes.keys().isdisjoint(attempted) and not renamed_tasks(baseline, hashes):
        theirs = some_of(attempted, 3) or "none"
        raise SuiteError(
            f"this baseline has no task in common with this run; its tasks: {theirs}", place_of_tasks(file)
        )
    return baseline


def _run_of_nothing(agent: str | None) -> "RunResult":
    """The result of `--failed` with nothing to run. It is in no record."""
    from stateward.record.format.layout import new_id
    from stateward.record.results.models import GateResult
    from stateward.record.results.runs import RunPlan, RunState, run_result

    now = datetime.now(UTC)
    state = RunState(RunPlan(new_id(), agent), now, now, None, gate=GateResult(met=True, reasons=()))
    return replace(run_result(state, []), planned=0)


def _only_failed(location: Location, config: "SuiteConfig", choice: _Choice, reference: str) -> _Choice | None:
    """Narrow the choice to the tasks that did not always pass in a run. None if that run passed in full."""
    from stateward.cli.records.saved_runs import read_run
    from stateward.run.gate import check_gate
    from stateward.suite.config import Gate

    run = read_run(location, reference)
    failed = {task for task, figures in run.by_task.items() if figures.passed < figures.trials}
    if not failed:
        reasons = check_gate(Gate(), run).result.reasons
        if reasons and run.planned != 0:
            raise SuiteError(f"no task failed in run {run.id}, but {reasons[0]}")
        return None
    if run.stopped or run.ended_at is None:
        _log.warning("run %s did not finish, and `--failed` leaves out the tasks that it never reached", run.id)
    for task in sorted(failed - config.tasks.keys()):
        _log.warning("task `%s` failed in run %s, and is no longer in the suite", task, run.id)
    tasks = tuple(task.id for task in choice.choose(config) if task.id in failed)
    if not tasks:
        raise SuiteError(f"none of the tasks that failed in run {run.id} is chosen")
    return replace(choice, tasks=tasks, agent=choice.agent or run.agent)


def run_with_progress(
    run_config: "RunConfig",
    config: "SuiteConfig",
    home: "Home",
    *,
    gateway: str | None = None,
    ray_address: str | None = None,
    resume_command: str = "stateward run --resume",
) -> "RunResult":
    from stateward.concurrency import run_until_signalled
    from stateward.report.progress import RunProgress
    from stateward.report.terminal.console import make_console
    from stateward.run.scheduler import execute_run

    progress = RunProgress(make_console(stderr=True), run_config.agent.name)

    async def run() -> "RunResult":
        with contextlib.ExitStack() as held:
            async with _runner(config, home, gateway, ray_address) as runner:
                return await execute_run(
                    run_config, runner, progress, lambda run: held.enter_context(home.lock_run(run))
                )

    try:
        with progress:
            return run_until_signalled(run())
    except KeyboardInterrupt:
        if progress.run_id is not None:
            flag = {None: "", True: " --warm", False: " --no-warm"}[click.get_current_context().params.get("warm")]
            click.echo(f"Interrupted. Go on with: {resume_command} {progress.run_id}{flag}", err=True)
        raise


@contextlib.asynccontextmanager
async def _runner(
    config: "SuiteConfig", home: "Home", gateway: str | None, ray_address: str | None
) -> AsyncIterator["Runner"]:
    from stateward.run.local import LocalRunner
    from stateward.trial.gateway import local_gateway

    if gateway is not None:
        from stateward.run.remote import remote_runner

        async with remote_runner(gateway, config, home) as remote:
            yield remote
    elif ray_address is not None:
        from stateward.run.ray.runner import ray_runner

        async with ray_runner(ray_address, config, home) as cluster:
            yield cluster
    else:
        async with local_gateway(config, home) as local:
            yield LocalRunner(local)


def _run_config(config: "SuiteConfig", home: "Home", choice: _Choice) -> "RunConfig":
    from stateward.record.results.probes import aims_of
    from stateward.run.scheduler import RunConfig

    jobs = choice.jobs or default_jobs()
    if choice.resume is None:
        seed = secrets.randbelow(2**32) if choice.seed is None else choice.seed
        tasks = choice.choose(config)
        return RunConfig(
            config.agent(choice.agent), tasks, choice.repeats or config.repeats, seed, jobs, choice.max_cost
        )
    plan = home.run_plan(home.resolve(choice.resume, "run")[1])
    if not plan.tasks:
        raise SuiteError(f"run {plan.id} was opened through /v1 with no list of tasks, so it cannot be resumed")
    gone = sorted(plan.tasks.keys() - config.tasks.keys())
    if gone and aims_of(plan.tasks):
        raise SuiteError(f"run {plan.id} is a probe's; go on with `stateward probe --resume {plan.id}`")
    if gone:
        raise SuiteError(f"run {plan.id} cannot go on, since its task `{gone[0]}` is no longer in the suite")
    is_narrowed = choice.tasks or choice.tags or choice.excluded_tags
    chosen = {task.id for task in choice.choose(config)} if is_narrowed else None
    asked = {"--agent": choice.agent, "-n": choice.repeats, "--seed": choice.seed, "the choice of tasks": chosen}
    for (name, now), then in zip(asked.items(), (plan.agent, plan.repeats, plan.seed, set(plan.tasks)), strict=True):
        if now not in (None, then):
            raise SuiteError(f"{name} differs from that of run {plan.id}; leave it out, or start a new run")
    tasks = [config.tasks[name] for name in plan.tasks]
    return RunConfig(config.agent(plan.agent), tasks, plan.repeats, plan.seed or 0, jobs, choice.max_cost, plan.id)


def _warn_of_unknown_tools(run_config: "RunConfig", config: "SuiteConfig", result: "RunResult") -> None:
    from stateward.maintenance.preflight import unknown_tools

    shown = {name for trial in result.trials for name in trial.provenance.tools}
    for task in run_config.tasks:
        by_server = [
            {name.removeprefix(f"{server.name}.") for name in shown if name.startswith(f"{server.name}.")}
            for server in config.servers_for(task)
        ]
        if all(by_server):
            for message in unknown_tools(task, set().union(*by_server)):
                _log.warning("%s", message)


def _warn_of_unknown_arguments(run_config: "RunConfig", home: "Home", result: "RunResult") -> None:
    from stateward.maintenance.preflight import unknown_arguments_in

    listed_tools = {trial.task: trial.id for trial in result.trials if trial.provenance.tools}
    for task in (each for each in run_config.tasks if each.id in listed_tools):
        for message in unknown_arguments_in(task, home, listed_tools[task.id]):
            _log.warning("%s", message)
