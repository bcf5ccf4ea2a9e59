"""One trial's stores in their starting state, and its services and servers running on them."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from stateward.concurrency import BackgroundTasks, uninterrupted
from stateward.record.format.entries import Changed, Message
from stateward.record.home import Home
from stateward.relay.calls import AnsweredCall
from stateward.relay.policy.hints import Hints
from stateward.relay.protocol.types import Verifier
from stateward.relay.upstream.ports import Ports
from stateward.relay.upstream.process import Stop
from stateward.relay.upstream.servers import Servers
from stateward.suite.config import ServerSpec, SuiteConfig
from stateward.trial.environment.bypass import BypassCheck
from stateward.trial.environment.counters import Counters
from stateward.trial.environment.hold import Phase, SourceHold
from stateward.trial.environment.holds import is_served_by_tool
from stateward.trial.environment.launches import Launcher, placeholder_values
from stateward.trial.environment.network import open_network
from stateward.trial.environment.pending_stops import PendingStops
from stateward.trial.environment.scratch import Scratch
from stateward.trial.environment.services import Services
from stateward.trial.environment.settling import settle
from stateward.trial.environment.stores import Stores
from stateward.trial.environment.strays import TrialLink
from stateward.trial.environment.teardown import TeardownResult
from stateward.trial.environment.tracker import ChangeTracker, call_store
from stateward_adapters.stores.capabilities import TakesPlaceholders
from stateward_adapters.stores.protocol import Session, StoreBusyError, StoreSpec
from stateward_adapters.template import placeholders_of
from stateward_checks.model.errors import EvaluationError, SuiteError
from stateward_checks.model.evidence import Lookup, StoreShape
from stateward_checks.model.findings import Status
from stateward_checks.model.task import SetupStep, Task, ToolCall
from stateward_checks.model.values import JsonValue

if TYPE_CHECKING:
    from stateward_adapters.network.closed import ClosedNetwork


@dataclass(frozen=True)
class GatewayContext:
    config: SuiteConfig
    home: Home
    scratch: Scratch
    stores: Stores
    background: BackgroundTasks
    preempt: Callable[[set[str]], Awaitable[None]]
    """Ends the unattached trials that hold any of these sources."""
    on_trial_ended: Callable[[str], object]
    """Called with the trial's token."""
    on_journal_opened: Callable[[str], None] = lambda _: None
    """Called with the id of each new journal."""
    base_url: str = ""
    ports: Ports = field(default_factory=Ports)
    verifier: Verifier | None = None
    counters: Counters = field(default_factory=Counters)
    hints: Hints = field(default_factory=Hints)

    def redact(self, text: str) -> str:
        """For what is logged outside any trial's record."""
        return self.home.redactor(self.config.redact, self.config.credentials).text(text)


def has_own_copies(config: SuiteConfig, task: Task | None) -> bool:
    """Return whether the task's trials touch no source, so can be set up ahead and in parallel."""
    return all(spec.isolation == "clone" for spec in config.stores_for(task))


def _is_read_through_stack(spec: StoreSpec) -> bool:
    return is_served_by_tool(spec) or bool(spec.snapshot_placeholders)


class Environment:
    takes_startup_writes = True
    """Whether what lands before the servers' handshakes belongs to the "before" state."""
    is_warm = False
    """Whether an earlier trial has used its servers and services."""

    def __init__(self, context: GatewayContext, task: Task | None) -> None:
        self.task = task
        self.counters = context.counters
        self.hints = context.hints
        self.specs = context.config.stores_for(task)
        self.server_specs = context.config.servers_for(task)
        self.service_specs = context.config.services_for(task)
        self.trackers: dict[str, ChangeTracker] = {}
        """The stores whose "before" state is taken."""
        self.network: ClosedNetwork | None = None
        self.services: Services | None = None
        self.servers: Servers | None = None
        self.failure: EvaluationError | None = None
        """Why the set-up failed. The trial is then recorded as an error."""
        self.lookups: Mapping[str, Lookup] = {}
        """What the task's `row` matchers found."""
        config = context.config
        self.link = TrialLink(context.home.redactor(config.redact, config.credentials).entry)
        self.holds: dict[str, SourceHold] = {}
        """The `restore` sources of a graded trial."""
        self.ungraded_calls = 0
        """How many are in flight."""
        self._bypass_checks: list[BypassCheck] = []
        self._first_call = asyncio.Lock()
        self._context = context
        self.launcher = Launcher({}, context.scratch.environ, config.folder)
        self._loop = asyncio.get_running_loop()
        self._opened: dict[str, ChangeTracker] = {}
        self._ports: list[int] = []
        self._claimed: set[str] = set()
        self._shared: list[str] = []
        self._sharing = asyncio.Lock()
        self._teardown: asyncio.Future[TeardownResult] | None = None

    @property
    def shapes(self) -> dict[str, StoreShape]:
        return {name: tracker.shape for name, tracker in self.trackers.items()}

    @property
    def sources(self) -> set[str]:
        return {spec.name for spec in self.specs if spec.isolation != "clone"}

    @property
    def keeps_servers(self) -> bool:
        """Whether its servers still run once the trial has ended."""
        return False

    @property
    def is_lost(self) -> bool:
        """Whether a store, a service or a server has failed permanently."""
        if self._has_service_died():
            return True
        for tracker in self.trackers.values():
            if tracker.failure is not None:
                return True
        return self.failure is not None or (self.servers is not None and self.servers.failure is not None)

    def servers_using(self, store: str) -> list[ServerSpec]:
        return [spec for spec in self.server_specs if store in spec.stores]

    async def set_up(self, *, with_servers: bool = True) -> None:
        """Raises `SuiteError` and `StoreBusyError`. An `EvaluationError` is kept in `failure`."""
        try:
            await self._set_up(with_servers=with_servers)
        except BaseException as error:
            await self.teardown()
            if not isinstance(error, EvaluationError) or isinstance(error, StoreBusyError):
                raise
            self.failure = error

    async def share_sources(self) -> None:
        """Join the shared tracker of each source. An audit trial does so at its first tool call."""
        async with self._sharing:
            for spec in self.specs:
                if spec.name not in self.trackers and self._teardown is None:
                    self.trackers[spec.name] = await self._context.stores.share(spec, self.call_tool)
                    self._shared.append(spec.name)

    async def leave_held_sources(self, leave: Callable[[ChangeTracker], None]) -> None:
        """Hand back the sources that an open run gave up for an ungraded call."""
        stores = self._context.stores
        async with self._sharing:
            names = [] if self.ungraded_calls else list(filter(stores.holds.has_made_way, self._shared))
            for name, tracker in {name: self.trackers.pop(name) for name in names}.items():
                self._shared.remove(name)
                try:
                    await self.settle([tracker])
                    await tracker.capture(final=True)
                finally:
                    leave(tracker)
                    await stores.unshare(name, self.call_tool)

    def refuse_named_sources(self, server: str, request: str) -> None:
        """Raises `EvaluationError`. Another server may have a database of the same name."""
        for check in self._bypass_checks:
            spec = self._context.config.servers[server]
            if check.store in spec.stores or spec.services:
                check.refuse_named_source(request)

    async def before_call(self) -> None:
        """Before a graded trial's first call, set apart what has landed on its sources so far."""
        if not self.link.has_called:
            async with self._first_call:
                for name, hold in self.holds.items():
                    if hold.phase is not Phase.CALLS:
                        await self.end_startup(name)
                        await self.trackers[name].capture()
                        await call_store(name, hold.start_calls)
                self.link.has_called = True
        for check in self._bypass_checks:
            await check.before_call()

    async def after_call(self) -> None:
        for check in self._bypass_checks:
            await check.after_call()
        self.link.last_reply = time.monotonic()

    async def end_startup(self, store: str) -> None:
        """Take a source's start-up writes, if no handshake has marked their end."""
        if store in self.holds and self.holds[store].phase is Phase.SERVER_START:
            await self.trackers[store].absorb_startup_writes()

    async def refuse_bypassed_copies(self, *, has_succeeded: bool) -> None:
        """Raises `EvaluationError`. A store that the trial holds may be the very source of a copy."""
        # An ungraded trial that made no call tracks no source.
        if not any(self.trackers[name].has_changed for name in self.sources & self.trackers.keys()):
            for check in self._bypass_checks:
                await check.verify(self._context.config.limits.drain_seconds, has_succeeded=has_succeeded)

    async def settle(self, trackers: Sequence[ChangeTracker]) -> None:
        """Wait for the `settle` of these stores. Raises `EvaluationError` past a time-out."""
        if any(tracker.spec.until or tracker.spec.settle for tracker in trackers):
            await settle(trackers, self.launcher, self._context.config.limits, self._has_service_died)

    async def take_refusals(self) -> list[EvaluationError]:
        """Return what the closed network has refused since the last call. It also works after `teardown`."""
        return await self.network.take_refusals() if self.network else []

    async def stop_servers(self, how: Stop) -> None:
        if self.servers is not None:
            await self.servers.close(how)

    def note_message(self, message: Message) -> None:
        """Hook: a message is about to be recorded."""

    def check_change(self, changed: Changed) -> EvaluationError | None:
        """Hook: return why the trial cannot be graded with this change."""
        return None

    @property
    def restores_through_stack(self) -> bool:
        """Whether the teardown needs a server or a service to restore a source."""
        return any(_is_read_through_stack(spec) for spec in self.specs if spec.name in self.holds)

    async def end_trial(self, *, has_error: bool) -> TeardownResult:
        """Hook: the trial has read all that it needs, and is about to be graded."""
        return await self.teardown()

    async def release(self, status: Status, calls: Sequence[AnsweredCall]) -> None:
        """Hook: the trial is sealed, and its agent is cut off. Writes of these calls may still be to come."""

    async def teardown(self) -> TeardownResult:
        """Stop servers and services, restore the sources, remove the copies. A failure skips no step."""
        if self._teardown is None:
            self._teardown = asyncio.ensure_future(self._tear_down())
        return await uninterrupted(self._teardown)

    async def _set_up(self, *, with_servers: bool) -> None:
        stores = self._context.stores
        graded = self.task is not None
        if graded:
            await self._claim_sources()
        self._claim_fixed_ports()
        for spec in self.specs:
            if graded and spec.isolation == "restore":
                await self._open_held(spec)
            else:
                self._opened[spec.name] = await stores.open(spec, self.call_tool, graded=graded)
            if graded and spec.name in stores.monitors:
                self._bypass_checks.append(BypassCheck(stores.monitors[spec.name], self._opened[spec.name]))
        await self._prepare_launcher()
        held_now = [spec for spec in self.specs if graded or spec.isolation == "clone"]
        # A server may read its data as it starts, so setup that needs no server comes first.
        early = [spec for spec in held_now if not self._needs_servers(spec)]
        for spec in early:
            if not spec.snapshot_placeholders:
                await self._begin(spec)
        # Also without servers, since a service may make the tables that the tasks name.
        if self.service_specs:
            await self._start_services()
        for spec in early:
            if spec.snapshot_placeholders:
                await self._begin(spec)
        if with_servers or any(map(self._needs_servers, held_now)):
            await self._start_servers()
        for spec in filter(self._needs_servers, held_now):
            await self._begin(spec)

    async def _open_held(self, spec: StoreSpec) -> None:
        stores = self._context.stores
        hold = stores.holds.of(spec, await stores.prepare(spec.name))
        started = [each.name for each in self.servers_using(spec.name) if not each.is_deployed]
        started += [f"services.{each.name}" for each in self.service_specs]
        self.holds[spec.name] = hold
        self._opened[spec.name] = ChangeTracker(spec, hold, self._context.config.limits, graded=True)
        await self._opened[spec.name].use(lambda _: hold.start_trial(self.link, self.call_tool, tuple(started)))

    def _has_service_died(self) -> bool:
        return self.services is not None and self.services.has_died

    def _needs_servers(self, spec: StoreSpec) -> bool:
        return is_served_by_tool(spec) or any(isinstance(step, ToolCall) for step in self._setup_of(spec))

    def _setup_of(self, spec: StoreSpec) -> Sequence[SetupStep]:
        return self.task.setup.get(spec.name, ()) if self.task else ()

    async def _claim_sources(self) -> None:
        stores = self._context.stores
        stores.claim(self.sources)
        self._claimed = self.sources
        await self._context.preempt(self.sources)
        for name in filter(stores.is_shared, sorted(self.sources)):
            raise StoreBusyError(f"store `{name}` is held by an ungraded trial; finish that one first")

    async def _begin(self, spec: StoreSpec) -> None:
        def begin(session: Session) -> None:
            session.hold(graded=self.task is not None)
            for step in self._setup_of(spec):
                session.apply(step)
            session.begin()

        await self._opened[spec.name].use(begin)
        self.trackers[spec.name] = self._opened[spec.name]

    def _claim_fixed_ports(self) -> None:
        if self._context.config.network is not None:
            return  # Each trial has a loopback of its own.
        for port, name in {spec.ready.port: spec.name for spec in self.service_specs if spec.ready.port}.items():
            if not self._context.ports.claim(port):
                raise StoreBusyError(f"service `{name}` has the fixed port {port}, which another trial is using")
            self._ports.append(port)

    async def _prepare_launcher(self) -> None:
        addresses = {name: tracker.session.address for name, tracker in self._opened.items()}
        ports = {spec.name: spec.ready.port for spec in self.service_specs if spec.ready.port}
        ports |= {spec.name: self._take_port() for spec in self.service_specs if spec.takes_port}
        values = placeholder_values(addresses, ports, instance=secrets.token_hex(4))
        closed, scratch = self._context.config.network, self._context.scratch
        if closed is not None:
            self.network = await open_network(
                closed, scratch.folder, scratch.environ, self._opened.values(), ports.values()
            )
        self.launcher = replace(self.launcher, values=values, network=self.network)
        for tracker in self._opened.values():
            if isinstance(tracker.session, TakesPlaceholders):
                tracker.session.fill(values, self.network)

    async def _start_services(self) -> None:
        """What they write until they are ready, such as migrations, is part of the "before" state."""
        stops = PendingStops(self._context.scratch.folder, self.launcher)
        self.services = Services(self.service_specs, self.launcher, self._context.config.limits, stops)
        await self.services.start()
        for name, tracker in self.trackers.items():
            await tracker.absorb_startup_writes(final=True)
            if tracker.failure is not None:
                raise tracker.failure
            if name in self.holds:
                self.holds[name].resume_startup()

    async def _start_servers(self) -> None:
        launches = [
            self.launcher.server(spec, self._take_port() if "port" in placeholders_of(spec.templates) else None)
            for spec in self.server_specs
        ]
        self.servers = Servers(launches, self._context.config.limits)
        await self.servers.start()

    def _take_port(self) -> int:
        self._ports.append(self._context.ports.take())
        return self._ports[-1]

    def call_tool(self, call: ToolCall) -> JsonValue:
        """Stores call this from their worker thread."""
        names = [spec.name for spec in self.server_specs]
        server = call.server or (names[0] if len(names) == 1 else None)
        if self.servers is None or server is None:
            raise SuiteError(f"say which of the task's servers offers `{call.tool}`, with `server:`", call.place)
        if server not in names:
            raise SuiteError(f"`{call.tool}` needs the server `{server}`; add it to the task's `servers`", call.place)
        calling = self.servers.call_tool(server, call.tool, call.arguments)
        return asyncio.run_coroutine_threadsafe(calling, self._loop).result()

    async def _tear_down(self) -> TeardownResult:
        result = TeardownResult([], [])
        attempt = result.attempt

        async def stop_services(services: Services) -> None:
            result.errors.extend(await services.stop())

        async def close_stores(trackers: list[ChangeTracker]) -> None:
            for tracker in trackers:
                if tracker.spec.name in self.holds:
                    await attempt(call_store(tracker.spec.name, self.holds[tracker.spec.name].end_trial))
                await attempt(tracker.use(lambda session: session.close()))

        for check in self._bypass_checks:
            check.close()
        async with self._sharing:
            for name in self._shared:
                await attempt(self._context.stores.unshare(name, self.call_tool))
        # A snapshot's tool or command may need the stack. Other stores are restored once it cannot write.
        await close_stores([tracker for tracker in self._opened.values() if _is_read_through_stack(tracker.spec)])
        is_disposable = self.task is not None and self.specs and not self.sources
        await attempt(self.stop_servers(Stop.HURRIED if is_disposable else Stop.GENTLE))
        if self.services is not None:
            await attempt(stop_services(self.services))
        if self.network is not None:
            await attempt(self.network.close())
        await close_stores([tracker for tracker in self._opened.values() if not _is_read_through_stack(tracker.spec)])
        self._context.stores.release(self._claimed)
        for port in self._ports:
            self._context.ports.release(port)
        return result
