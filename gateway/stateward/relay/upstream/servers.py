"""The running servers of a trial. They are started ahead, before any relay or journal exists."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from stateward.relay.protocol.types import Launch, ServerError
from stateward.relay.upstream.client import InternalClient
from stateward.relay.upstream.cookies import Cookies
from stateward.relay.upstream.mcp_headers import Catalog
from stateward.relay.upstream.ports import is_listening
from stateward.relay.upstream.process import Log, Process, Program, Stop
from stateward.relay.upstream.stdio import StdioTransport
from stateward.relay.upstream.transport import BrokenTransport, Headers, StoppedError, Transport, TransportError
from stateward.suite.config import Limits
from stateward_checks.model.values import JsonValue

if TYPE_CHECKING:
    from stateward.relay.upstream.http.client import HttpClient

_POLL_SECONDS = 0.02
_LAST_OUTPUT_SECONDS = 0.5
_DYING_SECONDS = 0.1
_KEPT_NOTES = 100


class Connections:
    """The HTTP connections of one owner. The client is imported when the first is needed, to keep start-up short."""

    def __init__(self) -> None:
        self._client: HttpClient | None = None

    @property
    def client(self) -> "HttpClient":
        if self._client is None:
            from stateward.relay.upstream.http.client import HttpClient

            self._client = HttpClient()
        return self._client

    def close(self) -> None:
        if self._client is not None:
            self._client.close()


class _Instance:
    """One process of a server, from its start to its end."""

    def __init__(self, process: Process, stdio: StdioTransport | None) -> None:
        self.process, self.stdio = process, stdio
        self.is_stopped = self.may_exit = False
        self.watch: asyncio.Task[None] | None = None


class Server:
    def __init__(self, launch: Launch, limits: Limits) -> None:
        self.launch, self.name, self._limits = launch, launch.name, limits
        self.log = Log(echo=launch.echo_stderr)
        self.catalog = Catalog()
        self.failure: str | None = None
        """Why it is dead, if it died by itself."""
        self.died = asyncio.Event()
        self._restarting = asyncio.Lock()
        self._is_closed = False
        self.unrecorded: deque[str] = deque(maxlen=_KEPT_NOTES)
        self.note: Callable[[str], object] = self.unrecorded.append
        """Records output that is not a message. A relay points this at its journal."""
        self._instance: _Instance | None = None
        self._internal_client: InternalClient | None = None
        self._connections = Connections()

    @property
    def identity(self) -> object:
        """Equal for two servers only if a session with one is a session with the other."""
        return self._instance or self.launch.url

    def connect(self, connections: Connections, note: Callable[[str], None], cookies: Cookies) -> Transport:
        """Return a transport for a new session or, on stdio, the single shared one."""
        instance = self._instance
        if instance and instance.stdio:
            return instance.stdio
        if self.launch.transport == "stdio":
            return BrokenTransport(TransportError("is not running", server_failed=True))
        from stateward.relay.upstream.sse import SseTransport
        from stateward.relay.upstream.streamable_http import StreamableHttpTransport

        def is_stopped() -> bool:
            return instance is not None and instance.is_stopped

        if self.launch.transport == "sse":
            return SseTransport(self.launch, self._limits, connections.client, cookies, note, is_stopped)
        return StreamableHttpTransport(self.launch, self._limits, connections.client, cookies, self.catalog, is_stopped)

    async def start(self) -> None:
        if not self.launch.command:
            return
        launch = self.launch
        is_stdio = launch.transport == "stdio"
        program = Program(f"server `{self.name}`", launch.command, launch.env, launch.cwd, launch.network)
        process = await Process.start(program, self.log, is_stdio=is_stdio)
        stdio = StdioTransport(process, self._limits, self._note) if is_stdio else None
        self._instance = instance = _Instance(process, stdio)
        instance.watch = asyncio.create_task(self._watch(instance))
        if not is_stdio:
            await self._wait_until_listening(instance.watch)

    async def restart(self) -> None:
        """Kill it, and start it again as it was started."""
        async with self._restarting:
            await self._stop(Stop.KILL)
            if not self._is_closed:
                await self.start()

    @property
    def is_running(self) -> bool:
        """Whether a process that we started is alive."""
        return self._instance is not None and not self._instance.process.exited.done()

    @property
    def is_restarting(self) -> bool:
        return self._restarting.locked()

    async def wait_for_restart(self) -> None:
        if self._restarting.locked():
            async with self._restarting:
                pass

    async def finish(self, timeout: float, *, any_status: bool) -> bool:
        """Close its input and return whether it exits, which proves that it writes no more."""
        instance = self._instance
        if instance is None or instance.stdio is None or instance.watch is None or self._internal_client is not None:
            return False
        instance.may_exit = True
        instance.is_stopped |= any_status
        instance.process.close_input()
        await asyncio.wait([instance.watch], timeout=timeout)
        return instance.process.exited.done()

    async def check(self) -> None:
        """Let `failure` catch up with a process that has just exited."""
        if self._instance and self._instance.watch and self._instance.process.exited.done():
            await asyncio.wait([self._instance.watch])

    async def wait_for_exit_reason(self) -> None:
        """After a failed exchange, wait briefly for an exit, which would explain it better."""
        if self._instance and self._instance.watch:
            await asyncio.wait([self._instance.process.exited], timeout=_DYING_SECONDS)
            await self.check()

    async def repeat_handshake(self) -> bool:
        """Make a handshake as a new client would, if we started the server. Return whether it was accepted.

        Raises `ServerError`.
        """
        if self._instance is None:
            return False
        transport = self.connect(self._connections, self._note, Cookies())
        try:
            return await InternalClient(transport, self._limits).repeat_handshake()
        except TransportError as error:
            if error.server_failed:  # Otherwise it has answered, and may only want an agent's token.
                raise ServerError(f"server `{self.name}` {error}") from None
            return False
        finally:
            await transport.close()

    @contextlib.asynccontextmanager
    async def own_session(self, headers: Headers) -> AsyncIterator[Transport]:
        """Yield a transport that has made its handshake, with these headers. Raises `TransportError`."""
        transport = self.connect(self._connections, self._note, Cookies())
        client = InternalClient(transport, self._limits, headers)
        try:
            await client.shake_hands()
            yield transport
        finally:
            client.leave()
            await client.close()

    async def replace_client(self) -> None:
        """A stdio server has one session, which would keep the last agent's subscriptions and capabilities."""
        if self._instance and self._instance.stdio:
            await self._instance.stdio.cancel_subscriptions()
            await self.repeat_handshake()

    @property
    def has_missed_capabilities(self) -> bool:
        """Whether a request lost its `elicitation` or `sampling` as it was translated for this server."""
        return bool(self._instance and self._instance.stdio and self._instance.stdio.versions.has_dropped_capabilities)

    @property
    def is_idle(self) -> bool:
        """Whether it still runs, if we started it, and no request is open on its stream."""
        instance = self._instance
        if instance is None:
            return True
        return self.is_running and not instance.is_stopped and (instance.stdio is None or instance.stdio.is_idle)

    def forget_trial(self) -> None:
        """Drop what it has sent or logged since its trial ended, which the next one's agent and record must not get."""
        self.note = self.unrecorded.append
        self.unrecorded.clear()
        self.log.clear()
        if self._instance and self._instance.stdio:
            self._instance.stdio.drop_undelivered()

    async def call_tool(self, tool: str, arguments: Mapping[str, JsonValue]) -> JsonValue:
        await self.wait_for_restart()
        try:
            return await self._client().call_tool(tool, arguments)
        except TransportError as error:
            if error.server_failed:
                await self.wait_for_exit_reason()
            raise ServerError(self.failure or f"server `{self.name}` {error}") from None

    async def shake_hands(self) -> None:
        """Return once it has answered a handshake, or has failed to. The caller bounds the time."""
        with contextlib.suppress(TransportError):
            await self._client().shake_hands()

    async def close(self, how: Stop) -> None:
        self._is_closed = True
        try:
            await self.wait_for_restart()
            if self._internal_client is not None and self._instance is None:
                await self._internal_client.close()
        finally:
            try:
                await self._stop(how)
            finally:
                self._connections.close()

    def _client(self) -> InternalClient:
        if self._internal_client is None or self._internal_client.is_lost:
            transport = self.connect(self._connections, self._note, Cookies())
            self._internal_client = InternalClient(transport, self._limits)
        return self._internal_client

    def _note(self, text: str) -> None:
        self.note(text)

    async def _stop(self, how: Stop) -> None:
        if self._internal_client is not None:
            self._internal_client.leave()
        instance = self._instance
        if instance is not None and instance.watch is not None:
            instance.is_stopped = True
            watch, instance.watch = instance.watch, None
            try:
                await instance.process.end(how)
            finally:
                watch.cancel()
                if instance.stdio:
                    instance.stdio.fail(StoppedError())

    async def _watch(self, instance: _Instance) -> None:
        output = asyncio.ensure_future(
            instance.stdio.pump() if instance.stdio else asyncio.shield(instance.process.exited)
        )
        try:
            either: list[asyncio.Future[Any]] = [output, instance.process.exited]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([output], timeout=_LAST_OUTPUT_SECONDS)
            how = await instance.process.wait_and_describe_exit()
            if output.done() and output.exception():
                how = f"could not be read: {output.exception()!r}"
        finally:
            output.cancel()
        exited = instance.process.exited
        instance.is_stopped |= instance.may_exit and exited.done() and exited.result() == 0
        if not instance.is_stopped:
            self.failure = f"server `{self.name}` {how}{self.log.quote()}"
            self.died.set()
        if instance.stdio:
            instance.stdio.fail(StoppedError() if instance.is_stopped else TransportError(how, server_failed=True))

    async def _wait_until_listening(self, watch: asyncio.Task[None]) -> None:
        url = urlsplit(self.launch.url or "")
        port = url.port or (443 if url.scheme == "https" else 80)
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._limits.start_seconds
        while loop.time() < deadline:
            if await is_listening(port, url.hostname or "", self.launch.network):
                return
            await asyncio.wait([watch], timeout=_POLL_SECONDS)
            if watch.done():
                raise ServerError(self.failure or f"server `{self.name}` was stopped")
        seconds = f"{self._limits.start_seconds:g} s (limits.start_seconds)"
        raise ServerError(f"server `{self.name}` did not listen on port {port} within {seconds}{self.log.quote()}")


class Servers:
    def __init__(self, launches: Sequence[Launch], limits: Limits) -> None:
        self.by_name: Mapping[str, Server] = {launch.name: Server(launch, limits) for launch in launches}

    @property
    def failure(self) -> str | None:
        """Why one of them is dead, if one is."""
        for server in self.by_name.values():
            if server.failure:
                return server.failure
        return None

    async def start(self) -> None:
        """Start every server. On `ServerError` nothing is left running."""
        starts = [asyncio.create_task(server.start()) for server in self.by_name.values()]
        try:
            await asyncio.gather(*starts)
        except BaseException:
            for start in starts:
                start.cancel()
            await asyncio.gather(*starts, return_exceptions=True)
            await self.close()
            raise

    async def close(self, how: Stop = Stop.GENTLE) -> None:
        closing = asyncio.gather(*(server.close(how) for server in self.by_name.values()))
        try:
            await asyncio.shield(closing)
        except asyncio.CancelledError:
            # Closing is bounded, and a process must not outlive its trial.
            await closing
            raise

    async def call_tool(self, server: str, tool: str, arguments: Mapping[str, JsonValue]) -> JsonValue:
        """Make a call that no agent sees and no trial counts. Return its `CallToolResult`."""
        if server not in self.by_name:
            raise ServerError(f"server `{server}` is not part of this trial")
        return await self.by_name[server].call_tool(tool, arguments)
