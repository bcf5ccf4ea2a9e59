"""Tool calls that Stateward makes for itself: a store's snapshot, its reset, a task's setup."""

import asyncio
from collections.abc import Mapping

from stateward.relay.protocol import jsonrpc
from stateward.relay.protocol.jsonrpc import Frame, dig
from stateward.relay.upstream.stdio import StdioTransport
from stateward.relay.upstream.transport import NO_HEADERS, Headers, InternalRequest, Transport, TransportError
from stateward.relay.upstream.versions import ENVELOPE, GATEWAY, HANDSHAKE_VERSION
from stateward.suite.config import Limits
from stateward_checks.model.values import JsonValue


class InternalClient:
    def __init__(self, transport: Transport, limits: Limits, headers: Headers = NO_HEADERS) -> None:
        self._transport, self._limits, self._headers = transport, limits, headers
        self._is_stateless: bool | None = None
        self._handshake_lock = asyncio.Lock()
        self._has_left = False

    @property
    def is_lost(self) -> bool:
        return self._has_left or self._transport.is_lost

    async def call_tool(self, tool: str, arguments: Mapping[str, JsonValue]) -> JsonValue:
        seconds = self._limits.start_seconds + self._limits.drain_seconds
        try:
            async with asyncio.timeout(seconds):
                reply = await self._call({"name": tool, "arguments": dict(arguments)})
        except TimeoutError:
            raise TransportError(f"did not answer a call of `{tool}` within {seconds:g} s") from None
        if reply.error is not None:
            raise TransportError(f"refused a call of `{tool}`: {dig(reply.error, 'message')}")
        if reply.body.result_type not in (None, "complete"):
            raise TransportError(f"did not finish a call of `{tool}` in one round")
        return reply.read("result")

    async def shake_hands(self) -> None:
        async with self._handshake_lock:
            if self._is_stateless is None:
                self._is_stateless = not await self._initialize()

    async def repeat_handshake(self) -> bool:
        """Return whether the server itself accepted a handshake."""
        seconds = self._limits.start_seconds
        try:
            async with asyncio.timeout(seconds):
                reply = await self._send_handshake()
        except TimeoutError:
            raise TransportError(f"did not answer a handshake within {seconds:g} s", server_failed=True) from None
        return reply is not None and not reply.altered

    def leave(self) -> None:
        self._has_left = True
        self._transport.leave(None)

    async def close(self) -> None:
        await self._transport.close()

    async def _call(self, params: dict[str, JsonValue]) -> Frame:
        try:
            return await self._call_once(params)
        except TransportError as error:
            if error.status != 404 or error.server_failed:
                raise
        # The server has forgotten our session, so it did nothing.
        self._is_stateless = None
        return await self._call_once(params)

    async def _call_once(self, params: dict[str, JsonValue]) -> Frame:
        await self.shake_hands()
        if self._is_stateless:
            params = params | {"_meta": ENVELOPE}
        return await InternalRequest.request("tools/call", params, self._transport, self._headers).ask()

    async def _initialize(self) -> bool:
        """Initialize, unless an agent already has. Return False if the server takes no handshake."""
        if isinstance(self._transport, StdioTransport):
            if self._transport.versions.handshake_result is not None:
                return True
            if self._transport.versions.is_stateless:
                return False
        return await self._send_handshake() is not None

    async def _send_handshake(self) -> Frame | None:
        """Return the reply, or None for a refusal."""
        hello = {"protocolVersion": HANDSHAKE_VERSION, "capabilities": {}, "clientInfo": GATEWAY}
        try:
            reply = await InternalRequest.request("initialize", hello, self._transport, self._headers).ask()
        except TransportError as error:
            if error.status != 400:
                raise
            return None
        if reply.error is not None:
            return None
        await InternalRequest(jsonrpc.message("notifications/initialized"), self._transport, self._headers).tell()
        return reply
