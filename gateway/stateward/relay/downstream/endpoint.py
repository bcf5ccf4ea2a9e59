"""One agent-facing URL: Streamable HTTP at the URL itself, and the old HTTP+SSE at `/sse` below it."""

import asyncio
import secrets
from collections.abc import Callable

from starlette.types import Receive, Scope, Send

from stateward.relay.downstream.dispatch import StreamConnection, admit_packet, find_trial, refuse_packet, reject
from stateward.relay.downstream.http_request import headers_of, is_sse_client, read_body
from stateward.relay.downstream.http_response import HttpResponse, SharedStream
from stateward.relay.downstream.sessions import Sessions
from stateward.relay.forwarding import ForwardedRequest, ServerStream
from stateward.relay.protocol import jsonrpc
from stateward.relay.protocol.framing import Oversized
from stateward.relay.protocol.jsonrpc import BadMessageError
from stateward.relay.relay import Relay
from stateward.relay.session import EndpointContext, Resolve, Session
from stateward.relay.upstream.transport import Headers, StoppedError, TransportError
from stateward.suite.config import Limits
from stateward_checks.model.errors import StatewardError

_MESSAGES = "/messages/"
_CLOSED = "this URL is closed; its trial has ended"
_UNKNOWN_SESSION = "the session is not known; initialize again"


class Endpoint:
    def __init__(
        self, server: str, resolve: Resolve, limits: Limits, *, current: Callable[[], Relay | None] = lambda: None
    ) -> None:
        self._context = EndpointContext(server, resolve, limits, current)
        self._sessions = Sessions(self._context)
        self._sse_clients: dict[str, tuple[StreamConnection, asyncio.Event]] = {}
        self._streams: set[asyncio.Event] = set()
        self._open_requests: set[ForwardedRequest] = set()

    async def handle(self, scope: Scope, receive: Receive, send: Send, *, base: str, rest: str) -> None:
        headers, method, rest = headers_of(scope), scope["method"], rest.rstrip("/")
        response = HttpResponse(receive, send, headers, base=base, is_secure=scope.get("scheme") == "https")
        try:
            if self._context.is_closed:
                await _refuse(response, 404, _CLOSED)
            elif not rest and method == "POST":
                await self._post(receive, headers, response)
            elif method == "GET" and (rest == "/sse" or (not rest and is_sse_client(headers))):
                await self._open_sse_stream(base, response)
            elif not rest and method in ("GET", "DELETE"):
                await self._serve_session(method, headers, response)
            elif rest.startswith(_MESSAGES) and method in ("POST", "DELETE"):
                await self._serve_sse_client(method, rest.removeprefix(_MESSAGES), receive, headers, response)
            elif rest in ("", "/sse"):
                await _refuse(response, 405, f"{method} is not allowed here", b"GET" if rest else b"GET, POST, DELETE")
            else:
                await _refuse(response, 404, "there is nothing at this path")
            await response.finish()
        finally:
            response.release()

    def announce_tools(self, relay: Relay, key: str | None) -> None:
        """Notify the sessions with this `Stateward-Key` if their new trial offers different tools."""
        for session in self._all_sessions():
            if session.trial_key == key:
                self._context.background.start(session.announce_tools(relay))

    async def close(self, *, ends_server_sessions: bool = False) -> None:
        for ended in self._streams:
            ended.set()
        for forwarded in self._open_requests:
            forwarded.abort()
        sessions = self._all_sessions()
        for session in sessions:
            session.close()
        self._context.is_closed = True
        if ends_server_sessions:
            await asyncio.gather(*(session.transport.close() for session in sessions if session.transport))
        await self._context.close()

    def _all_sessions(self) -> list[Session]:
        return [*self._sessions, *(connection.session for connection, _ in self._sse_clients.values())]

    async def _post(self, receive: Receive, headers: Headers, response: HttpResponse) -> None:
        """Serve a POST of Streamable HTTP."""
        body = await self._read(receive, headers, response)
        if body is None:
            return
        if self._context.is_closed:
            await _refuse(response, 404, _CLOSED)
            return
        found = await find_trial(body, headers, self._context, response)
        if found is None:
            return
        packet, relay, server = found
        is_proxied = server.launch.transport == "http"
        session = self._sessions.find(packet.frames[0], headers, response, is_proxied=is_proxied)
        if session is None:
            await refuse_packet(packet, _UNKNOWN_SESSION, 404, response)
            return
        forwarded = await admit_packet(session, relay, server, packet, headers, response)
        response.expects_reply = not forwarded.is_answered
        response.on_disconnect(forwarded.handle_disconnect)
        self._open_requests.add(forwarded)
        try:
            await forwarded.complete()
        finally:
            self._open_requests.discard(forwarded)

    async def _read(self, receive: Receive, headers: Headers, response: HttpResponse) -> bytes | Oversized | None:
        """Return the body, or None if the agent disconnected or the body was rejected."""
        try:
            return await read_body(receive, headers, self._context.limits.message_bytes)
        except BadMessageError as problem:
            await reject(self._context, headers, problem, response)
            return None

    async def _serve_session(self, method: str, headers: Headers, response: HttpResponse) -> None:
        """Serve a GET or DELETE. It carries no message, so for a known session it opens no trial."""
        known = self._sessions.known(headers)
        relay = None
        server = known.server if known else None
        try:
            if server is None:
                relay = await self._context.resolve(headers)
                server = relay.server(self._context.server)
        except StatewardError as error:
            await _refuse(response, 503, str(error))
            return
        guard = relay or (known and known.relay) or self._context.current()
        refusal = await guard.admit_without_message(method, headers) if guard else None
        if refusal is not None:
            await response.reply(refusal.data, refusal.status, refusal.headers)
            return
        is_proxied = server.launch.transport == "http"
        if "mcp-session-id" not in headers and not is_proxied:
            await _refuse(response, 405, f"{method} needs the Mcp-Session-Id of a handshake", b"POST")
            return
        session = self._sessions.find(None, headers, response, is_proxied=is_proxied)
        if session is None:
            await _refuse(response, 404, _UNKNOWN_SESSION)
            return
        if relay is not None:
            await session.bind(relay, server, headers)
        serve = self._stream if method == "GET" else self._delete
        await serve(session, headers, response, is_proxied=is_proxied)

    async def _delete(self, session: Session, headers: Headers, response: HttpResponse, *, is_proxied: bool) -> None:
        await session.before_end()
        if session.open_requests and session.id is not None:
            self._context.background.start(session.end_with_server())
        elif is_proxied and session.transport is not None:
            try:
                stream = ServerStream(session, session.transport, headers, response, verbatim=True)
                await session.transport.proxy("DELETE", stream)
            except StoppedError:
                pass
            except TransportError as failure:
                await self._send_failure(failure, response)
                return
        self._sessions.end(session)
        if response.can_set_status:
            await response.reply(b"", 200)

    async def _stream(self, session: Session, headers: Headers, response: HttpResponse, *, is_proxied: bool) -> None:
        ended = asyncio.Event()
        feed = self._proxy_stream if is_proxied else _hold_stream
        feeding = self._context.background.start(feed(session, headers, response))
        feeding.add_done_callback(lambda _: ended.set())
        try:
            await self._wait(ended, response)
        finally:
            feeding.cancel()
            if session.stream is response:
                session.stream = None

    async def _proxy_stream(self, session: Session, headers: Headers, response: HttpResponse) -> None:
        """Proxy a GET stream. It stays open between trials, and reconnects to the next server."""
        while (transport := session.transport) is not None and not session.is_closed:
            transport_changed = session.transport_changed
            stream = ServerStream(session, transport, headers, response, verbatim=True)
            try:
                await transport.proxy("GET", stream)
                return
            except StoppedError:
                if response.can_set_status:
                    await response.open_stream()
            except TransportError as failure:
                await self._send_failure(failure, response)
                return
            await transport_changed.wait()
            headers = {name: value for name, value in headers.items() if name != "last-event-id"}

    async def _send_failure(self, failure: TransportError, response: HttpResponse) -> None:
        if response.can_set_status:
            body = failure.body or jsonrpc.error(None, f"server `{self._context.server}` {failure}")
            await response.reply(body, failure.status or 502, failure.headers)

    async def _wait(self, ended: asyncio.Event, response: HttpResponse) -> None:
        self._streams.add(ended)
        response.on_disconnect(ended.set)
        try:
            await ended.wait()
        finally:
            self._streams.discard(ended)

    async def _open_sse_stream(self, base: str, response: HttpResponse) -> None:
        name = secrets.token_hex(16)
        connection, ended = self._sse_clients[name] = (
            StreamConnection(self._context, SharedStream(response)),
            asyncio.Event(),
        )
        try:
            await response.open_stream()
            await response.send_raw(f"event: endpoint\ndata: {base.rstrip('/')}{_MESSAGES}{name}\n\n".encode())
            await self._wait(ended, response)
            await response.finish()
        finally:
            del self._sse_clients[name]
            connection.close()

    async def _serve_sse_client(
        self, method: str, name: str, receive: Receive, headers: Headers, response: HttpResponse
    ) -> None:
        if name not in self._sse_clients:
            await _refuse(response, 404, _UNKNOWN_SESSION)
            return
        connection, ended = self._sse_clients[name]
        if method == "DELETE":
            # The stdio bridge sends this when its input has ended.
            await connection.wait_for_answers(self._context.limits.drain_seconds)
            ended.set()
            return
        body = await self._read(receive, headers, response)
        if body is not None:
            headers = {name: value for name, value in headers.items() if not name.startswith("mcp-")}
            await connection.receive(body, headers)


async def _hold_stream(session: Session, headers: Headers, response: HttpResponse) -> None:
    await response.open_stream()
    await session.attach(response)
    while not session.is_closed:
        await session.transport_changed.wait()


async def _refuse(response: HttpResponse, status: int, reason: str, allow: bytes | None = None) -> None:
    await response.reply(jsonrpc.error(None, reason, jsonrpc.UNAVAILABLE), status, [(b"allow", allow)] if allow else [])
