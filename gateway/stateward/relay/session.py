"""One agent's session with one server. It outlives trials and their server processes."""

import asyncio
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Iterable
from typing import TYPE_CHECKING

from stateward.concurrency import BackgroundTasks
from stateward.record.results.hints import LIST_CHANGED
from stateward.relay.identity import client_name
from stateward.relay.journal_writer import message_of
from stateward.relay.protocol import jsonrpc
from stateward.relay.protocol.jsonrpc import Frame, key
from stateward.relay.relay import Relay
from stateward.relay.sink import MessageSink
from stateward.relay.upstream.cookies import Cookies
from stateward.relay.upstream.servers import Connections, Server
from stateward.relay.upstream.transport import (
    NO_HEADERS,
    BrokenTransport,
    Headers,
    InternalRequest,
    Transport,
    TransportError,
)
from stateward.suite.config import Limits
from stateward_checks.model.task import ToolFilter

if TYPE_CHECKING:
    from stateward.relay.forwarding import ForwardedRequest

Resolve = Callable[[Headers], Awaitable[Relay]]

_KEPT_MESSAGES = 64
_KEPT_SETTINGS = 256


class EndpointContext:
    """What the sessions at one agent-facing address share."""

    def __init__(self, server: str, resolve: Resolve, limits: Limits, current: Callable[[], Relay | None]) -> None:
        self.server, self.resolve, self.limits, self.current = server, resolve, limits, current
        self.connections = Connections()
        self.background = BackgroundTasks()
        self.is_closed = False

    async def close(self) -> None:
        self.is_closed = True
        await self.background.close()
        self.connections.close()


class Session:
    def __init__(self, context: EndpointContext) -> None:
        self.context = context
        self.id: str | None = None
        """The `Mcp-Session-Id` that the agent holds."""
        self.trial_key: str | None = None
        self.handshake: Frame | None = None
        self.client_name: str | None = None
        self.version: str | None = None
        self.open_requests: dict[Hashable, ForwardedRequest] = {}
        """By the id of each open request."""
        self._all_answered = asyncio.Event()
        self.stream: MessageSink | None = None
        """Takes the messages that belong to no request."""
        self.transport: Transport | None = None
        self.cookies = Cookies(self._conceal)
        self._relay: Callable[[], Relay | None] = lambda: None
        self.server: Server | None = None
        self.transport_changed = asyncio.Event()
        """Set, and replaced, whenever the transport changes. Also set when the session ends."""
        self.is_closed = False
        self._connected_to: object = None
        self._connecting = asyncio.Lock()
        self._settings: dict[Hashable, Frame] = {}
        """The requests whose effect lasts for the session."""
        self._listed_under: ToolFilter | None = None
        self._unsent: deque[bytes] = deque(maxlen=_KEPT_MESSAGES)

    @property
    def relay(self) -> Relay | None:
        """The relay of the last message. Held weakly, so an idle session keeps no trial in memory."""
        return self._relay()

    async def bind(self, relay: Relay, server: Server, headers: Headers) -> Transport:
        """Return the transport to this trial's server. A new server first gets the agent's handshake."""
        transport = self.transport
        if transport is None or self._connecting.locked() or server.is_restarting or not self._is_connected_to(server):
            async with self._connecting:
                await server.wait_for_restart()
                transport = self.transport
                if transport is None or not self._is_connected_to(server):
                    transport = await self._reconnect(relay, server, headers)
        self._relay = weakref.ref(relay)
        self.server = server
        self.trial_key = headers.get("stateward-key")
        if self._listed_under is not None and self._listed_under is not relay.rules.tools:
            await self.announce_tools(relay)
        return transport

    async def announce_tools(self, relay: Relay) -> None:
        """Notify an agent that has listed the tools if this trial offers different ones."""
        if self._listed_under is None:
            return
        listed_under, self._listed_under = self._listed_under, relay.rules.tools
        if listed_under != relay.rules.tools and self.handshake is not None:
            notice = Frame(jsonrpc.message(LIST_CHANGED))
            relay.journal.write(message_of(self.context.server, "gateway", notice))
            await self.push(notice.data)

    def remember(self, request: Frame, reply: Frame, relay: Relay) -> None:
        """Keep the session state that a successful request has set, to replay it later."""
        if request.method == "initialize":
            version = reply.read("result", "protocolVersion")
            self.handshake = request
            self.client_name = client_name(request)
            self.version = version if isinstance(version, str) else None
            self._settings.clear()
        elif request.method == "tools/list":
            self._listed_under = relay.rules.tools
        elif request.method == "resources/unsubscribe":
            self._settings.pop(key(request.body.uri), None)
        elif request.method in ("resources/subscribe", "logging/setLevel") and len(self._settings) < _KEPT_SETTINGS:
            self._settings[key(request.body.uri)] = request

    def record_unsolicited(self, frame: Frame, transport: Transport, headers: Headers) -> bool:
        """Journal a server message that answers no open request. Return whether to forward it."""
        relay = self._recording_relay()
        return relay is None or self.server is None or relay.record_unsolicited(self.server, frame, transport, headers)

    async def deliver(self, frame: Frame, transport: Transport) -> None:
        if self.record_unsolicited(frame, transport, NO_HEADERS):
            await self.push(frame.data)

    def note(self, text: str) -> None:
        relay = self._recording_relay()
        if relay is not None:
            relay.journal.note("server", self.context.server, text)

    async def push(self, data: bytes) -> None:
        if self.stream is not None and self.stream.is_open:
            await self.stream.send(data)
        elif self.id is not None:
            self._unsent.append(data)

    async def attach(self, stream: MessageSink) -> None:
        self.stream = stream
        while self._unsent:
            await stream.send(self._unsent.popleft())

    def forget(self, id_key: Hashable, forwarded: "ForwardedRequest") -> None:
        if self.open_requests.get(id_key) is forwarded:
            del self.open_requests[id_key]
            if self.is_closed and not self.open_requests:
                self._all_answered.set()

    async def before_end(self) -> None:
        if (relay := self.relay) is not None:
            await relay.before_session_ends()

    def close(self) -> None:
        """Close the session. Its calls in flight are still followed to their end."""
        self.is_closed = True
        self.transport_changed.set()
        if not self.open_requests:
            self._all_answered.set()
        if self.transport is not None:
            self.transport.leave(self)

    async def end_with_server(self) -> None:
        """After `close`, end the server's session. Wait for open calls first, or it may drop them."""
        await self._all_answered.wait()
        await self.before_end()
        if self.transport is not None:
            await self.transport.close()

    def _conceal(self, secrets: Iterable[str]) -> None:
        relay = self._recording_relay()
        if relay is not None:
            relay.conceal(secrets)

    def _recording_relay(self) -> Relay | None:
        relay = self.relay
        if relay is not None and not relay.journal.is_closed:
            return relay
        return self.context.current() or relay

    def _is_connected_to(self, server: Server) -> bool:
        return self._connected_to == server.identity and self.transport is not None and not self.transport.is_lost

    async def _reconnect(self, relay: Relay, server: Server, headers: Headers) -> Transport:
        transport = server.connect(self.context.connections, self.note, self.cookies)
        self._relay = weakref.ref(relay)
        self.server = server
        transport.join(self)
        try:
            if self.handshake is not None:
                own = {name: value for name, value in headers.items() if not name.startswith(("mcp-", "last-event-id"))}
                await self._replay(self.handshake, relay, transport, own)
        except TransportError as failure:
            transport.leave(self)
            return BrokenTransport(failure)
        if self.transport is not None and self.transport is not transport:
            self.transport.leave(self)
        self.transport = transport
        self._connected_to = server.identity
        transport_changed, self.transport_changed = self.transport_changed, asyncio.Event()
        transport_changed.set()
        return transport

    async def _replay(self, handshake: Frame, relay: Relay, transport: Transport, headers: Headers) -> None:
        error = (await self._repeat(handshake, relay, transport, headers)).error
        if error:
            raise TransportError(f"refused the handshake that the agent had made before: {error}", server_failed=True)
        ready = InternalRequest(jsonrpc.message("notifications/initialized"), transport, headers)
        relay.journal.write(message_of(self.context.server, "gateway", ready.frame))
        await ready.tell()
        for setting in list(self._settings.values()):
            await self._repeat(setting, relay, transport, headers)

    async def _repeat(self, request: Frame, relay: Relay, transport: Transport, headers: Headers) -> Frame:
        internal = InternalRequest.request(request.method or "", request.read("params"), transport, headers)
        internal.peer = self
        number = relay.journal.write(message_of(self.context.server, "gateway", internal.frame))
        reply = await internal.ask()
        entry = message_of(self.context.server, "server", reply)
        entry.answers = number
        entry.altered = "not passed on: the gateway repeated the request for a new server"
        relay.journal.write(entry)
        return reply
