"""A process of a trial: its messages, its log and the ways to stop it. `Process.start` starts every one."""

import asyncio
import contextlib
import enum
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import DEVNULL

from stateward.relay.protocol.types import ServerError
from stateward_adapters.corking import Corked
from stateward_adapters.network.spec import Network, command_in
from stateward_adapters.processes import QUOTED_BYTES, LogTail, StartError, SupervisedProcess, describe_exit

_LOG_BYTES = 64 * 1024
_READ_BYTES = 256 * 1024
_TERMINATE_SECONDS = 1.0
_DRAIN_SECONDS = 0.25


class Stop(enum.Enum):
    """How a server is stopped. The value is the time that it gets to exit by itself, once its input is closed."""

    KILL = 0.0
    HURRIED = 0.02
    """For a server whose state is discarded. An interpreter's shutdown can take a third of a short trial."""
    GENTLE = 0.5


@dataclass(frozen=True, slots=True)
class Program:
    """A server, a service or a command, with every placeholder filled in."""

    label: str
    """Names it in messages: "server `shop`"."""
    command: tuple[str, ...] = field(repr=False)
    env: Mapping[str, str] = field(repr=False)
    cwd: Path | None
    network: Network | None


class Log(LogTail):
    """The end of a server's stderr, over all its restarts."""

    def __init__(self, *, echo: bool, name: str = "stderr") -> None:
        super().__init__(_LOG_BYTES)
        self._echo = echo
        self._name = name
        self._unrecorded = 0
        self._skips_line = False

    def add(self, chunk: bytes) -> None:
        if self._skips_line:
            _, line_end, chunk = chunk.partition(b"\n")
            self._skips_line = not line_end
        super().add(chunk)
        self._unrecorded += len(chunk)
        if self._echo:
            with contextlib.suppress(OSError, ValueError):
                sys.stderr.buffer.write(chunk)
                sys.stderr.buffer.flush()

    def clear(self) -> None:
        """Drop all, and the rest of an unfinished line when it comes, since that could be half a secret."""
        self._skips_line |= bool(self._tail) and not self._tail.endswith(b"\n")
        self._tail.clear()
        self._unrecorded = 0

    def quote(self) -> str:
        """Return the last lines as the end of an error message."""
        text = self.text(QUOTED_BYTES).strip()
        return f"; its {self._name} ends:\n{text}" if text else ""

    def take(self, *, is_running: bool = False) -> str:
        """Return what was logged since the last call.

        A running server's unfinished line waits for the next call: redaction would miss half a secret.
        """
        count = self._unrecorded
        if count > _LOG_BYTES:
            text = f"[{count - _LOG_BYTES} earlier bytes were not kept]\n{self.text()}"
        else:
            text = self._tail[-count:].decode(errors="replace") if count else ""
        if not is_running:
            self._unrecorded = 0
            return text
        self._unrecorded = min(count, len(self._tail.rpartition(b"\n")[2]))
        return text[: text.rfind("\n") + 1]


class Process:
    """A running program. Only a server on stdio has streams."""

    def __init__(
        self,
        process: SupervisedProcess,
        stdout: asyncio.StreamReader | None = None,
        stdin: asyncio.StreamWriter | None = None,
    ) -> None:
        self._process = process
        self._stdout = stdout
        self._stdin = stdin
        self._input = Corked(stdin.transport) if stdin else None
        self.exited = process.exited

    @classmethod
    async def start(cls, program: Program, log: Log, *, is_stdio: bool = False) -> "Process":
        cwd = program.cwd
        try:
            command, env = command_in(program.network, program.command, program.env or os.environ, cwd)
            if is_stdio:
                return cls(*await SupervisedProcess.connect(command, cwd=cwd, env=env, stderr=log))
            return cls(SupervisedProcess(command, cwd=cwd, env=env, stdio=(DEVNULL, log, log)))
        except StartError as error:
            folder = f" in {cwd}" if cwd else ""
            raise ServerError(f"{program.label}: cannot run `{program.command[0]}`{folder}: {error}") from None

    async def read(self) -> bytes:
        assert self._stdout is not None
        try:
            return await self._stdout.read(_READ_BYTES)
        except OSError:
            return b""

    def write(self, data: bytes) -> bool:
        """Return False if the server no longer reads."""
        if self._input is None or self._input.is_closing():
            return False
        self._input.write(data)
        return True

    async def drain(self) -> None:
        if self._stdin is not None:
            with contextlib.suppress(ConnectionError):
                await self._stdin.drain()

    def close_input(self) -> None:
        if self._input is not None:
            self._input.close()

    async def wait_and_describe_exit(self) -> str:
        """Describe how the server ended, once its last output is in the log."""
        await self._process.drain(_DRAIN_SECONDS)
        return describe_exit(self.exited.result()) if self.exited.done() else "closed its standard streams"

    async def end(self, how: Stop) -> None:
        if how is Stop.KILL:
            await self._process.stop()
        else:
            self.close_input()
            await self._process.stop(exit_seconds=how.value if self._stdin else 0, terminate_seconds=_TERMINATE_SECONDS)


async def run_command(program: Program, log: Log) -> int:
    """Return its exit status. Nothing that it started is left, also if the caller is cancelled."""
    process = await Process.start(program, log)
    try:
        return await asyncio.shield(process.exited)
    finally:
        await process.end(Stop.KILL)
