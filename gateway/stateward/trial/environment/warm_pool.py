"""Under `warm`: which kept stack a trial gets, and when its servers start afresh instead."""

import asyncio
import logging
import time

from stateward.concurrency import BackgroundTasks, uninterrupted
from stateward.trial.environment.environment import Environment, GatewayContext
from stateward.trial.environment.strays import QUIET_SECONDS
from stateward.trial.environment.warm import CannotBeWarmError, ToolUse, WarmEnvironment, WarmStack, stack_key
from stateward_adapters.stores.protocol import StoreBusyError
from stateward_checks.model.errors import EvaluationError
from stateward_checks.model.task import Task

_log = logging.getLogger(__name__)

_MAX_OTHER_STACKS = 4
"""How many idle stacks of other servers may stay, when a task needs a new one."""


class WarmPool:
    """A trial takes an idle stack or starts one, so there are as many of a kind as trials have run at once."""

    def __init__(self, context: GatewayContext) -> None:
        self._context = context
        self._idle: dict[WarmStack, asyncio.TimerHandle] = {}
        """Oldest first, each with its expiry."""
        self._cold: set[frozenset[str]] = set()
        self._quiet_uses: set[ToolUse] = set()
        """The uses of tools after which the copies were once seen to stay quiet."""
        self._warnings: set[str] = set()
        self._closing = BackgroundTasks()
        self._is_closed = False

    async def environment(self, task: Task) -> Environment | None:
        """Return one that is set up for the task, or None if its trial must be cold."""
        key = stack_key(self._context, task)
        if not self._context.config.warm or not self._may_be_warm(key, task):
            return None
        stack = None
        while stack is None and (idle := self._take_idle(key)):
            stack = await self._make_ready(idle)
        if stack is None and key not in self._cold:
            await self._stop(list(self._idle)[:-_MAX_OTHER_STACKS])
            stack = await self._make_ready(WarmStack(self._context, task))
        if stack is None:
            return None
        environment = WarmEnvironment(self._context, task, stack, self)
        await environment.set_up()
        return environment

    async def keep(self, stack: WarmStack) -> None:
        if self._is_closed or stack.key in self._cold or not stack.is_sound:
            await stack.close()
        else:
            seconds = self._context.config.limits.idle_seconds
            self._idle[stack] = asyncio.get_running_loop().call_later(seconds, self._start_closing, stack)

    def give_up(self, key: frozenset[str], reason: str) -> None:
        self._cold.add(key)
        self._warn_once(f"trials start their servers afresh despite `warm`, since {reason}")
        for stack in [stack for stack in self._idle if stack.key == key]:
            self._start_closing(stack)

    def warn_of_fresh_start(self, reason: str) -> None:
        self._warn_once(f"servers start afresh despite `warm`, since {reason}")

    async def free_fixed_ports(self) -> bool:
        """Stop the idle stacks that have such a port. Return whether there was one."""
        holders = [each for each in self._idle if any(spec.ready.port for spec in each.environment.service_specs)]
        await self._stop(holders)
        return bool(holders)

    async def close(self) -> None:
        self._is_closed = True
        await self._stop(list(self._idle))
        await self._closing.wait()

    def _may_be_warm(self, key: frozenset[str], task: Task) -> bool:
        """A server that outlived its trial could write to a source while nothing would undo that."""
        if key in self._cold:
            return False
        for spec in self._context.config.stores_for(task):
            if spec.isolation != "clone":
                self.give_up(key, f"store `{spec.name}` is under `{spec.isolation}`, and only copies are kept")
                return False
            if spec.snapshot or spec.exclude:
                self.give_up(key, f"store `{spec.name}` cannot be reset in place")
                return False
        return True

    def _take_idle(self, key: frozenset[str]) -> WarmStack | None:
        stack = min((each for each in reversed(self._idle) if each.key == key), key=self._rest, default=None)
        if stack is not None:
            self._idle.pop(stack).cancel()
        return stack

    def _rest(self, stack: WarmStack) -> float:
        """Return how long the stack must still be left alone, so that a late write would show."""
        if stack.uses_in_doubt <= self._quiet_uses:
            return 0.0
        return max(stack.idle_since + QUIET_SECONDS - time.monotonic(), 0.0)

    async def _make_ready(self, stack: WarmStack) -> WarmStack | None:
        """Start or reset the stack. In any doubt it is stopped."""
        is_ready = False
        try:
            if not stack.trials:
                await stack.start()
            elif stack.is_sound:
                await asyncio.sleep(self._rest(stack))
                await stack.reset()
                self._quiet_uses |= stack.uses_in_doubt
            is_ready = stack.is_sound and stack.key not in self._cold
        except StoreBusyError:
            raise
        except CannotBeWarmError as error:
            self.give_up(stack.key, str(error))
        except EvaluationError as error:
            # After a failed start, the cold trial records why.
            if stack.trials:
                self.warn_of_fresh_start(str(error))
        finally:
            if not is_ready:
                await stack.close()
        return stack if is_ready else None

    def _start_closing(self, stack: WarmStack) -> asyncio.Future[Exception | None]:
        self._idle.pop(stack).cancel()
        return self._closing.start(stack.close())

    async def _stop(self, stacks: list[WarmStack]) -> None:
        await uninterrupted(asyncio.gather(*map(self._start_closing, stacks)))

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            _log.warning("%s", self._context.redact(text))
