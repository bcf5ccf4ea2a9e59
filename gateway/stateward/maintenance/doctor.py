"""`doctor`: diagnose a suite's stores, servers, tasks and agents."""

import asyncio
import shutil
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace

from stateward.maintenance.network import diagnose_closed_network, diagnose_open_network
from stateward.maintenance.preflight import files_out_of_reach, preflight, unknown_filters, unknown_tools
from stateward.maintenance.warm_check import CURE, WarmCheck
from stateward.record.home import Home
from stateward.suite.config import Identity, Readiness, ServiceSpec, SuiteConfig
from stateward.trial.environment.environment import Environment, has_own_copies
from stateward.trial.environment.tracker import call_store
from stateward.trial.gateway import Gateway, local_gateway
from stateward.trial.request import TrialRequest
from stateward_adapters.agents.protocol import CommandAgentSpec
from stateward_adapters.stores.protocol import Diagnosis, StoreSpec
from stateward_adapters.stores.registry import create_store, engine_of
from stateward_checks.grading.idle_rules import unknown_arguments
from stateward_checks.matching.describe import counted
from stateward_checks.model.errors import StatewardError, SuiteError
from stateward_checks.model.findings import Finding
from stateward_checks.model.task import Task
from stateward_checks.model.values import JsonValue


async def diagnose_suite(config: SuiteConfig, home: Home) -> AsyncIterator[tuple[str, Diagnosis]]:
    """Yield each diagnosis with the name of its subject. No source is written to."""
    async with local_gateway(config, home) as gateway:
        stores_are_sound = True
        for spec in config.stores.values():
            for diagnosis in await _diagnose_store(gateway, spec):
                stores_are_sound &= _allows_use(diagnosis)
                yield f"store {spec.name}", diagnosis
        if stores_are_sound:
            async for finding in _diagnose_stack(gateway):
                yield finding
        else:
            yield "servers", Diagnosis("warning", "not tried, since they need the stores")
    if config.identity != Identity():
        yield "identity", await _diagnose_identity(config.identity)
    for finding in _diagnose_agents(config):
        yield finding
    for origin in config.credential_origins:
        yield "records", Diagnosis("ok", f"{origin} is taken for a credential, and hidden wherever it appears")


def _allows_use(diagnosis: Diagnosis) -> bool:
    return diagnosis.level != "problem" and not diagnosis.unsettled


async def _diagnose_store(gateway: Gateway, spec: StoreSpec) -> list[Diagnosis]:
    def diagnose() -> list[Diagnosis]:
        with closing(create_store(spec, gateway.scratch.workspace)) as store:
            return list(store.diagnose())

    try:
        found = await call_store(spec.name, diagnose)
    except StatewardError as error:
        return [Diagnosis("problem", str(error))]
    if all(map(_allows_use, found)):
        found.append(_diagnose_attribution(spec))
        try:
            await gateway.stores.prepare(spec.name)
        except StatewardError as error:
            found.append(Diagnosis("problem", str(error)))
    return found


def _diagnose_attribution(spec: StoreSpec) -> Diagnosis:
    """Say what the store's settings can tell of who made a change, and how to get more."""
    if spec.isolation == "clone":
        return Diagnosis("ok", "attribution: `call` when one call is in flight, since each trial has its own copy")
    if spec.outbound is not None:
        return Diagnosis("ok", "attribution: only `during`, since another application may reach its `listen` address")
    is_postgres = engine_of(spec.url or "") in ("postgresql", "postgres")
    has_log = is_postgres and (spec.triggers or spec.isolation == "restore")
    if has_log and spec.writers:
        return Diagnosis("ok", "attribution: `call` when one call is in flight, and `other` for another application")
    needed = [("`triggers: true`", has_log), ("`writers: {role: ROLE}`, with the servers' own role", spec.writers)]
    settings = " and ".join(setting for setting, is_set in needed if not is_set)
    cure = f"for `call` and `other`, set {settings}" if is_postgres else "for `call`, use `isolation: clone`"
    if spec.writers:
        return Diagnosis("warning", "attribution: only `during`, since `writers` needs PostgreSQL's change log", cure)
    return Diagnosis("ok", "attribution: only `during`, since another application may write at the same time", cure)


async def _diagnose_stack(gateway: Gateway) -> AsyncIterator[tuple[str, Diagnosis]]:
    config = gateway.config
    if config.network is not None:
        diagnosis = await diagnose_closed_network(gateway)
        yield "network", diagnosis
        if not _allows_use(diagnosis):
            return
    started = time.monotonic()
    is_sound = True
    async for subject, diagnosis in _diagnose_servers(gateway):
        is_sound &= _allows_use(diagnosis)
        yield subject, diagnosis
    starts_anything = config.services or any(server.command for server in config.servers.values())
    if config.network is None and starts_anything and is_sound:
        yield "network", await diagnose_open_network(gateway, seconds=5 + 2 * (time.monotonic() - started))
    tasks = await _diagnose_tasks(gateway)
    yield "tasks", tasks
    if config.warm and is_sound and _allows_use(tasks):
        for finding in await _diagnose_warm(gateway):
            yield finding


async def _diagnose_servers(gateway: Gateway) -> AsyncIterator[tuple[str, Diagnosis]]:
    config = gateway.config
    trial = await gateway.open(TrialRequest(agent="doctor", experiment=True))
    offered: dict[str, dict[str, JsonValue]] = {}
    silent: dict[str, str] = {}
    urls = {} if trial.has_error else trial.urls
    for name, url in urls.items():
        try:
            async with asyncio.timeout(config.limits.start_seconds):
                offered[name] = await _input_schemas(name, url)
        except TimeoutError:
            silent[name] = f"it did not answer in {config.limits.start_seconds:g} s"
        except StatewardError as error:
            silent[name] = str(error)
    findings = (await trial.finish()).findings
    for spec in _sound_services(trial.environment, findings):
        yield f"service {spec.name}", _diagnose_service(spec, shares_ports=config.network is None)
    for name, tools in offered.items():
        yield f"server {name}", Diagnosis("ok", f"it answers, and offers {counted(len(tools), 'tool')}")
    for name, reason in silent.items():
        if config.servers[name].forward_auth:
            yield f"server {name}", Diagnosis("warning", f"not listed, since it needs an agent's own token: {reason}")
        elif not any(f"`{name}`" in finding.message for finding in findings):
            yield f"server {name}", Diagnosis("problem", reason, "check its command, or its URL and headers")
    for finding in findings:
        yield "servers", Diagnosis("problem", finding.message)
    for subject_and_diagnosis in _diagnose_tool_names(config, offered):
        yield subject_and_diagnosis


def _diagnose_tool_names(
    config: SuiteConfig, offered: dict[str, dict[str, JsonValue]]
) -> Iterator[tuple[str, Diagnosis]]:
    tasks = {"forbid": Task("forbid", "", forbid=config.forbid)}
    for task in config.tasks.values():
        own = tuple(rule for rule in task.forbid if rule not in config.forbid)
        tasks[f"task {task.id}"] = replace(task, forbid=own)
    for subject, task in tasks.items():
        names = [server.name for server in config.servers_for(task)]
        if offered.keys() >= set(names):
            known = {tool: schema for name in names for tool, schema in offered[name].items()}
            for message in (
                *unknown_tools(task, known),
                *unknown_filters(task, known),
                *unknown_arguments(task, known),
            ):
                yield subject, Diagnosis("warning", message)


def _sound_services(environment: Environment, findings: Iterable[Finding]) -> list[ServiceSpec]:
    problems = "\n".join(finding.message for finding in findings)
    started = environment.service_specs if environment.failure is None else ()
    return [spec for spec in started if f"service `{spec.name}`" not in problems]


def _diagnose_service(spec: ServiceSpec, *, shares_ports: bool) -> Diagnosis:
    if spec.ready.port is not None and shares_ports:
        cure = "pass it `${port}` to run trials in parallel"
        return Diagnosis("ok", f"it is ready on the fixed port {spec.ready.port}, so trials take turns", cure)
    if spec.ready == Readiness():
        return Diagnosis("ok", "it starts", "if it writes as it starts, give it `ready`, so that those are no effects")
    return Diagnosis("ok", "it starts, and becomes ready")


async def _input_schemas(name: str, url: str) -> dict[str, JsonValue]:
    from stateward_adapters.agents.toolbox import open_toolbox

    async with open_toolbox({name: url}) as toolbox:
        return {tool.name: dict(tool.parameters) for tool in await toolbox.tools()}


async def _diagnose_tasks(gateway: Gateway) -> Diagnosis:
    config = gateway.config
    tasks = [task for task in config.tasks.values() if has_own_copies(config, task)]
    # With no task yet, `ignore` is still worth checking.
    blank = [Task("doctor", "")] if not config.tasks and has_own_copies(config, None) else []
    try:
        await preflight(gateway, tasks or blank, wait=False)
    except SuiteError as error:
        return Diagnosis("problem", str(error))
    if len(tasks) < len(config.tasks):
        return Diagnosis("ok", f"{len(config.tasks)} read; `run` checks their tables once it holds the source")
    return Diagnosis("ok", f"{len(tasks)} read, and checked against the stores' tables")


async def _diagnose_warm(gateway: Gateway) -> list[tuple[str, Diagnosis]]:
    config = gateway.config
    if not all(has_own_copies(config, task) for task in config.tasks.values()):
        return [
            ("warm", Diagnosis("warning", "it has no effect, since only servers on copies are kept", "use `clone`"))
        ]
    check = WarmCheck(gateway, list(config.tasks.values()), asyncio.Semaphore(1))
    if not check.tasks:
        return [("warm", Diagnosis("warning", "nothing shows whether a server remembers", "give a task a `reference`"))]
    try:
        await check.run()
    except SuiteError as error:
        return [("warm", Diagnosis("problem", str(error)))]
    by_server = {name: each for each in reversed(check.differences) for name in each.servers}
    if by_server:
        return [(f"server {name}", Diagnosis("problem", each.describe(), CURE)) for name, each in by_server.items()]
    compared = len(check.tasks) - len(check.not_kept)
    if not compared:
        return [("warm", Diagnosis("warning", "it has no effect, since the servers started afresh for each reference"))]
    afresh = f"; the servers started afresh after {len(check.not_kept)} more" if check.not_kept else ""
    return [("warm", Diagnosis("ok", f"the same results cold and warm, from {counted(compared, 'reference')}{afresh}"))]


async def _diagnose_identity(identity: Identity) -> Diagnosis:
    if not identity.has_keys:
        return Diagnosis("ok", "subjects are recorded as not verified", "to verify them, set `jwks_url` or `key_file`")
    from stateward.relay.jwt_verifier import JwtVerifier

    try:
        keys = counted(await JwtVerifier(identity).count_keys(), "key")
    except StatewardError as error:
        return Diagnosis("problem", str(error))
    if not identity.audience:
        return Diagnosis("warning", f"{keys} read, but a token for any other service is accepted", "set `audience`")
    return Diagnosis("ok", f"{keys} read")


def _diagnose_agents(config: SuiteConfig) -> Iterator[tuple[str, Diagnosis]]:
    for agent in config.agents.values():
        for message in files_out_of_reach(agent, config.folder):
            yield f"agent {agent.name}", Diagnosis("warning", message)
        if isinstance(agent.kind, CommandAgentSpec) and not agent.kind.command[0].placeholders:
            program = agent.kind.command[0].render({})
            if "/" not in program and not agent.kind.env.get("PATH") and shutil.which(program) is None:
                yield f"agent {agent.name}", Diagnosis("warning", f"`{program}` is not on PATH")
