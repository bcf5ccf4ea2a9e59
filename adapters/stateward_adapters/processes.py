"""The process supervisor: it starts a child, keeps the end of its output, and stops it with all its descendants.

Use `SupervisedProcess` on an event loop, and `ProcessTree` in blocking code. A child gets its own session and a mark in
its environment variables. The session covers ordinary descendants; the mark finds daemons, which leave it.

The event loop's own subprocesses are not used. Under uvloop all their streams are sockets, on which `> /dev/stderr`
fails, and under asyncio waiting for one lasts as long as any grandchild keeps a pipe open.
"""

import asyncio
import contextlib
import math
import os
import secrets
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Self

import psutil

TREE_VARIABLE = "STATEWARD_FAMILY"
OWNER_VARIABLE = "STATEWARD_OWNER"
QUOTED_BYTES = 2000
"""How much of a child's output an error message quotes."""

_READ_BYTES = 256 * 1024
_REAP_SECONDS = 2.0
_PID_REUSE_SECONDS = 2.0
"""No system runs through all its process ids in less."""

_File = IO[bytes] | int


class StartError(Exception):
    """A program cannot start. The message is the cause; `errno` is None for an argument that no program can take."""

    def __init__(self, error: OSError | ValueError) -> None:
        super().__init__(getattr(error, "strerror", None) or str(error))
        self.errno: int | None = getattr(error, "errno", None)


class LogTail:
    """The last `max_bytes` of a child's output."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._tail = bytearray()

    def add(self, chunk: bytes) -> None:
        self._tail += chunk
        del self._tail[: -self.max_bytes - 1]  # one byte more, which shows whether the first line is whole

    def text(self, max_bytes: int | None = None) -> str:
        """Return the last whole lines that fit. Half a line could hold half a secret, which redaction would miss."""
        limit = min(self.max_bytes, max_bytes or self.max_bytes)
        if len(self._tail) <= limit:
            return self._tail.decode(errors="replace")
        _, _, lines = self._tail[-limit - 1 :].partition(b"\n")
        return lines.decode(errors="replace") if lines.strip() else f"[a line of more than {limit} bytes]"


class ProcessTree:
    """A child and its descendants. Creating one starts the child, or raises `StartError`."""

    def __init__(
        self, argv: Sequence[str], *, cwd: Path | None, env: Mapping[str, str], stdio: Sequence[_File]
    ) -> None:
        self._mark = secrets.token_hex(8)
        self._descendants: set[psutil.Process] = set()
        self._started_at, self._earlier_pids = time.monotonic(), psutil.pids()
        stdin, stdout, stderr = stdio
        marked = {**env, TREE_VARIABLE: self._mark}
        try:
            self.child = subprocess.Popen(
                argv, cwd=cwd, env=marked, stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True
            )
        except (OSError, ValueError) as error:
            raise StartError(error) from error

    def wait(self, timeout: float) -> int:
        """Return the exit status, and leave daemons running. On `TimeoutExpired` or an interrupt, kill the tree."""
        try:
            return self.child.wait(timeout)
        except BaseException:
            self.kill()
            self.child.wait()
            raise

    def signal_group(self, number: signal.Signals) -> None:
        if self.child.returncode is None:
            # A process that left the session and cleared its variables can be found only while its parent lives.
            with contextlib.suppress(psutil.Error):
                self._descendants = self._descendants.union(psutil.Process(self.child.pid).children(recursive=True))
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.child.pid, number)

    def kill(self) -> None:
        self.signal_group(signal.SIGKILL)
        for process in self._descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        # Reading the variables of every process costs more than a short command does.
        unrelated = self._earlier_pids if time.monotonic() < self._started_at + _PID_REUSE_SECONDS else ()
        _kill_marked(TREE_VARIABLE, lambda mark: mark == self._mark, unrelated)


class SupervisedProcess:
    """A process tree on the event loop. Creating one starts it, or raises `StartError`; `stop` must follow."""

    def __init__(
        self,
        argv: Sequence[str],
        *,
        cwd: Path | None,
        env: Mapping[str, str],
        stdio: Sequence[LogTail | _File],
        max_output_bytes: float = math.inf,
    ) -> None:
        """`stdio` is stdin, stdout and stderr. An output that is a `LogTail` is read into it through a pipe."""
        files = [subprocess.PIPE if isinstance(each, LogTail) else each for each in stdio]
        self._tree = ProcessTree(argv, cwd=cwd, env=env, stdio=files)
        self._loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[int] = self._loop.create_future()
        """The exit status. It does not wait for pipes that a grandchild holds open."""
        self.overflowed: asyncio.Future[str] = self._loop.create_future()
        """The name of the first stream to exceed `max_output_bytes`. It is not read further, which blocks the child."""
        self._cleanup = contextlib.ExitStack()
        self._readers: list[_PipeReader] = []
        child = self._tree.child
        for name, pipe, log in (("stdout", child.stdout, stdio[1]), ("stderr", child.stderr, stdio[2])):
            if pipe and isinstance(log, LogTail):
                reader = _PipeReader(name, pipe, log, max_output_bytes, self.overflowed)
                self._readers.append(reader)
                self._cleanup.callback(reader.close)
        threading.Thread(target=self._wait_for_exit, name="stateward-child", daemon=True).start()

    @classmethod
    async def connect(
        cls, argv: Sequence[str], *, cwd: Path | None, env: Mapping[str, str], stderr: LogTail | None = None
    ) -> tuple[Self, asyncio.StreamReader, asyncio.StreamWriter]:
        """Start a child that exchanges messages. Return it, with streams for its stdout and its stdin."""
        with contextlib.ExitStack() as child_ends, contextlib.ExitStack() as our_ends:
            stdin, _, writer = await _socket_pair(child_ends, our_ends)
            stdout, reader, _ = await _socket_pair(child_ends, our_ends)
            process = cls(argv, cwd=cwd, env=env, stdio=(stdin, stdout, stderr or subprocess.DEVNULL))
            process._cleanup.push(our_ends.pop_all())
        return process, reader, writer

    async def drain(self, seconds: float) -> None:
        """Wait up to `seconds` for the exit, and for the last output to reach the logs."""
        endings: list[asyncio.Future[Any]] = [self.exited, *(reader.ended for reader in self._readers)]
        await asyncio.wait(endings, timeout=seconds)
        for reader in self._readers:
            reader.read()

    async def stop(self, *, exit_seconds: float = 0, terminate_seconds: float = 0) -> None:
        """Allow `exit_seconds` for an exit, then `terminate_seconds` after SIGTERM, then kill the whole tree.

        Cancellation kills the tree at once with no further `await`, so callers need no shield.
        """
        try:
            if exit_seconds:
                await asyncio.wait([self.exited], timeout=exit_seconds)
            if terminate_seconds and not self.exited.done():
                self._tree.signal_group(signal.SIGTERM)
                await asyncio.wait([self.exited], timeout=terminate_seconds)
            self._tree.signal_group(signal.SIGKILL)
            await asyncio.to_thread(self._tree.kill)
            await asyncio.wait([self.exited], timeout=_REAP_SECONDS)
        except BaseException:
            self._tree.kill()
            raise
        finally:
            self._cleanup.close()

    def _wait_for_exit(self) -> None:
        status = self._tree.child.wait()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.exited.set_result, status)


class _PipeReader:
    """Copies a pipe into a log as it fills, up to `limit` bytes."""

    def __init__(self, name: str, pipe: IO[bytes], log: LogTail, limit: float, overflowed: asyncio.Future[str]) -> None:
        self._name = name
        self._pipe = pipe
        self._log = log
        self._remaining = limit
        self._overflowed = overflowed
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        os.set_blocking(pipe.fileno(), False)
        self._loop.add_reader(pipe.fileno(), self.read)

    def read(self) -> None:
        if self.ended.done():
            return
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._pipe.fileno(), _READ_BYTES)
            self._log.add(data)
            self._remaining -= len(data)
            if self._remaining < 0 and not self._overflowed.done():
                self._overflowed.set_result(self._name)
            if not data or self._remaining < 0:
                self._stop_reading()

    def close(self) -> None:
        self.read()
        self._stop_reading()
        self._pipe.close()

    def _stop_reading(self) -> None:
        if not self.ended.done():
            self._loop.remove_reader(self._pipe.fileno())
            self.ended.set_result(None)


class _CloseAtEof(asyncio.StreamReaderProtocol):
    def eof_received(self) -> bool:
        super().eof_received()
        return False  # close the transport, so that a writer can see that the child no longer reads


async def _socket_pair(
    child_ends: contextlib.ExitStack, our_ends: contextlib.ExitStack
) -> tuple[int, asyncio.StreamReader, asyncio.StreamWriter]:
    """Return the child's descriptor and our streams. A socket buffers more than a pipe, which speeds large messages."""
    loop = asyncio.get_running_loop()
    ours, theirs = socket.socketpair()
    child_ends.enter_context(theirs)
    reader = asyncio.StreamReader(_READ_BYTES)
    transport, protocol = await loop.create_unix_connection(lambda: _CloseAtEof(reader), sock=ours)
    writer = asyncio.StreamWriter(transport, protocol, reader, loop)
    our_ends.callback(writer.close)
    return theirs.fileno(), reader, writer


def owner_mark(scope: str) -> str:
    """Return the value of `OWNER_VARIABLE` by which `kill_orphans` finds our children after a crash."""
    return f"{scope}:{os.getpid()}"


def kill_orphans(scope: str) -> int:
    """Kill the processes that a Stateward process of this scope left behind when it died."""

    def is_orphan(mark: str) -> bool:
        marked_scope, _, pid = mark.rpartition(":")
        return marked_scope == scope and pid.isdigit() and not _is_alive(int(pid))

    return _kill_marked(OWNER_VARIABLE, is_orphan)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _kill_marked(variable: str, matches: Callable[[str], bool], unrelated: Collection[int] = ()) -> int:
    killed: set[int] = set()
    while True:
        before = len(killed)
        for pid in set(psutil.pids()) - killed - {os.getpid(), *unrelated}:
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                if matches(process.environ().get(variable, "")):
                    killed.add(pid)
                    process.kill()
        # A process may fork during the scan, so scan again until nothing new turns up.
        if len(killed) == before:
            return before
