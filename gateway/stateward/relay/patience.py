"""A wait for a server that someone else may cut short."""

import asyncio
from typing import Any


class Patience:
    """`with` raises `TimeoutError` when it runs out. Unlike `asyncio.timeout`, it costs little until it has an end."""

    __slots__ = ("_ends_at", "_has_run_out", "_is_held", "_task", "_timer")

    def __init__(self) -> None:
        self._ends_at: float | None = None
        self._is_held = self._has_run_out = False
        self._task: asyncio.Task[Any] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> None:
        self._task = asyncio.current_task()
        if self._ends_at is not None:
            self._set_timer()

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        task, self._task = self._task, None
        if self._timer is not None:
            self._timer.cancel()
            # A task that was also cancelled from outside stays cancelled.
            if self._has_run_out and task is not None and not task.uncancel() and kind is asyncio.CancelledError:
                raise TimeoutError from None

    def end_in(self, seconds: float) -> None:
        self._ends_at = asyncio.get_running_loop().time() + seconds
        self._set_timer()

    def hold(self, is_held: bool) -> None:
        """While held it does not run out: the capture of a call's changes must not be cut short."""
        self._is_held = is_held
        if self._ends_at is not None:
            self._set_timer()

    def _set_timer(self) -> None:
        if self._task is None or self._ends_at is None or self._has_run_out:
            return
        if self._timer is not None:
            self._timer.cancel()
        if not self._is_held:
            self._timer = asyncio.get_running_loop().call_at(self._ends_at, self._run_out, self._task)

    def _run_out(self, task: asyncio.Task[Any]) -> None:
        self._has_run_out = True
        task.cancel()
