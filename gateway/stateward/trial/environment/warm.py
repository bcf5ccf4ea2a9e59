"""Under `warm`: a stack that is kept from trial to trial, and one trial's use of it."""

import logging
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from stateward.concurrency import all_of
from stateward.record.format.entries import Changed, Message
from stateward.relay.calls import AnsweredCall
from stateward.relay.upstream.servers import Server
from stateward.trial.environment.bypass import BypassCheck
from stateward.trial.environment.environment import Environment, GatewayContext
from stateward.trial.environment.lasting_state import lasting_state
from stateward.trial.environment.teardown import TeardownResult
from stateward.trial.environment.tracker import ChangeTracker
from stateward_adapters.stores.capabilities import Resets
from stateward_adapters.stores.protocol import Session, StoreError
from stateward_adapters.stores.registry import takes_only_sql
from stateward_checks.model.effects import net_effects
from stateward_checks.model.errors import EvaluationError
from stateward_checks.model.evidence import SCHEMA_OPS, Change, Step
from stateward_checks.model.findings import Status
from stateward_checks.model.task import Task

_log = logging.getLogger(__name__)


class CannotBeWarmError(EvaluationError):
    """What holds of this stack would hold of a new one too, so its trials must be cold."""


class ToolUse(NamedTuple):
    server: str
    tool: str
    has_written: bool


class WarmStack:
    """Copies with their services and servers, started for no task. A task's setup comes later."""

    def __init__(self, context: GatewayContext, task: Task) -> None:
        self.environment = Environment(context, Task("warm", "", servers=task.servers))
        self.key = stack_key(context, task)
        self.trials = 0
        self.idle_since = time.monotonic()
        self.uses_in_doubt: set[ToolUse] = set()
        """Those of its last trial whose writes may still be to come."""
        self._processes: list[object] = []
        self._context = context

    @property
    def is_sound(self) -> bool:
        """Whether every process is the one that was started, and has nothing left to answer."""
        is_same = self._processes == [server.identity for server in self._servers]
        return is_same and not self.environment.is_lost and all(server.is_idle for server in self._servers)

    async def start(self) -> None:
        """Start it, and mark the copies with what it wrote as it started. Raises `EvaluationError`."""
        await self.environment.set_up()
        if self.environment.failure is not None:
            raise self.environment.failure
        trackers = self.environment.trackers
        for name in (name for name, tracker in trackers.items() if not isinstance(tracker.session, Resets)):
            raise CannotBeWarmError(f"store `{name}` cannot be reset in place")
        first = await all_of(server.repeat_handshake() for server in self._servers)
        for tracker in trackers.values():
            await tracker.absorb_startup_writes(final=True)
            await tracker.use(_mark)
        # Each trial's agent will make a handshake of its own.
        try:
            second = await all_of(server.repeat_handshake() for server in self._servers)
        except EvaluationError as error:
            raise CannotBeWarmError(f"at a second handshake, {error}") from error
        for server, took_first, took_second in zip(self._servers, first, second, strict=True):
            if took_first and not took_second:
                raise CannotBeWarmError(f"server `{server.name}` takes one handshake only, so no agent's would count")
        await self._refuse_writes("after the servers had started; `ignore` that table, or give its writer `ready`")
        self._processes = [server.identity for server in self._servers]

    async def reset(self) -> None:
        """Make it ready for another trial. Raises `EvaluationError`."""
        for server in self._servers:
            await server.replace_client()
        await self._refuse_writes("after a trial had ended; give the store a longer `settle`")
        for refusal in await self.environment.take_refusals():
            raise CannotBeWarmError(f"after a trial had ended, {refusal}")
        for name, tracker in self.environment.trackers.items():
            if not await tracker.use(_reset):
                raise StoreError(f"store `{name}` could not be reset in place")
        for server in self._servers:
            server.forget_trial()
        if self.environment.services is not None:
            self.environment.services.clear_logs()

    async def close(self) -> None:
        for error in (await self.environment.teardown()).errors:
            _log.error("%s", self._context.redact(str(error)))

    @property
    def _servers(self) -> list[Server]:
        return list(self.environment.servers.by_name.values()) if self.environment.servers else []

    async def _refuse_writes(self, when: str) -> None:
        for tracker in self.environment.trackers.values():
            tables = _visible_tables(tracker, await tracker.use(lambda session: list(session.capture())))
            if tables:
                raise CannotBeWarmError(f"store `{tracker.spec.name}` was written to ({tables}) {when}")


class Pool(Protocol):
    async def keep(self, stack: WarmStack) -> None: ...

    def give_up(self, key: frozenset[str], reason: str) -> None: ...

    def warn_of_fresh_start(self, reason: str) -> None: ...


class WarmEnvironment(Environment):
    """Borrows the stack's copies and processes. All that a trial counts or records is its own."""

    takes_startup_writes = False

    def __init__(self, context: GatewayContext, task: Task, stack: WarmStack, pool: Pool) -> None:
        super().__init__(context, task)
        self.is_warm = stack.trials > 0
        kept = stack.environment
        self.services, self.servers, self.launcher = kept.services, kept.servers, kept.launcher
        self.network = kept.network
        self._stack: WarmStack | None = stack
        self._pool = pool
        self._sessions = {name: tracker.session for name, tracker in kept.trackers.items()}
        self._writers: set[int] = set()
        """The calls during which a table changed that `ignore` does not hide."""
        self._needs_fresh_start = self._has_stray_write = False
        self._has_sql = any(map(takes_only_sql, self.specs))
        self._settles = any(spec.settle or spec.until for spec in self.specs)

    @property
    def keeps_servers(self) -> bool:
        return self._teardown is None

    async def before_call(self) -> None:
        """What has landed outside the calls must be seen as such, whatever the store's pace."""
        checks_between_calls = self.is_warm and not self._settles
        for tracker in self.trackers.values():
            if not self.link.has_called or (checks_between_calls and tracker.session.pace != "around_calls"):
                await tracker.capture()
        await super().before_call()

    def note_message(self, message: Message) -> None:
        if not self._needs_fresh_start and (reason := lasting_state(message, has_sql=self._has_sql)):
            self._needs_fresh_start = True
            self._pool.warn_of_fresh_start(reason)

    def check_change(self, changed: Changed) -> EvaluationError | None:
        """A write that no call explains may be an earlier trial's, unless `settle` says that writes come late."""
        self._needs_fresh_start |= any(each.op in SCHEMA_OPS for each in changed.changes)
        tables = _visible_tables(self.trackers[changed.store], (each.load() for each in changed.changes))
        tables = tables or ", ".join(sorted({each.table for each in changed.unlisted}))
        if not tables or self._stack is None or self._has_stray_write:
            return None
        self._writers.update(changed.calls)
        is_settling = self.link.has_called and self._settles
        if changed.calls or changed.attribution == "other" or is_settling:
            return None
        written = f"store `{changed.store}` was written to ({tables}) with no call in flight"
        self._has_stray_write = True
        self._pool.give_up(self._stack.key, f"{written}; give the store a longer `settle`")
        if not self.is_warm and self.link.has_called:
            return None
        return EvaluationError(
            f"{written}, and under `warm` that may not be this trial's write; give the store a longer `settle`, "
            "or use `--no-warm`"
        )

    async def end_trial(self, *, has_error: bool) -> TeardownResult:
        errors = self._refuse_missed_capabilities()
        if not (errors or has_error or self._needs_fresh_start or self.is_lost):
            return TeardownResult([], [])
        result = await self.teardown()
        return TeardownResult(result.reverted, [*errors, *result.errors])

    async def release(self, status: Status, calls: Sequence[AnsweredCall]) -> None:
        stack = self._stack
        if stack is not None and self._teardown is None:
            stack.trials += 1
            stack.idle_since = time.monotonic()
            # A pass shows that the expected writes have landed. A call that has shown no write may still make one.
            stack.uses_in_doubt = {
                ToolUse(call.server, call.tool, call.seq in self._writers)
                for call in calls
                if status != "pass" or (call.succeeded and call.seq not in self._writers)
            }
            self._stack = None
            await self.teardown()
            await (stack.close() if status == "error" else self._pool.keep(stack))

    def _refuse_missed_capabilities(self) -> list[EvaluationError]:
        """A server that would have asked the agent before it acted may have acted without."""
        for server in self.servers.by_name.values() if self.servers else ():
            if server.has_missed_capabilities and self._stack is not None:
                reason = (
                    f"server `{server.name}` keeps to the protocol of Stateward's own handshake, "
                    "and so did not learn that the agent takes its requests"
                )
                self._pool.give_up(self._stack.key, reason)
                return [EvaluationError(f"under `warm`, {reason}; let the agent use `initialize`, or use `--no-warm`")]
        return []

    async def _set_up(self, *, with_servers: bool) -> None:
        limits, monitors = self._context.config.limits, self._context.stores.monitors
        for spec in self.specs:
            self._opened[spec.name] = tracker = ChangeTracker(spec, self._sessions[spec.name], limits, graded=True)
            if spec.name in monitors:
                self._bypass_checks.append(BypassCheck(monitors[spec.name], tracker))
            await self._begin(spec)

    async def _tear_down(self) -> TeardownResult:
        for check in self._bypass_checks:
            check.close()
        return await self._stack.environment.teardown() if self._stack else TeardownResult([], [])


def stack_key(context: GatewayContext, task: Task) -> frozenset[str]:
    """Tasks with the same servers have the same stores and services."""
    return frozenset(spec.name for spec in context.config.servers_for(task))


def _mark(session: Session) -> None:
    assert isinstance(session, Resets)
    session.mark()
    session.begin()


def _reset(session: Session) -> bool:
    return isinstance(session, Resets) and not session.writing() and session.reset()


def _visible_tables(tracker: ChangeTracker, changes: Iterable[Change]) -> str:
    name = tracker.spec.name
    effects = net_effects([Step(name, (), list(changes))], {name: tracker.shape}).effects
    return ", ".join(sorted({effect.table for effect in effects}))
