"""The two eras of MCP: the `initialize` handshake, and the stateless revisions from 2026-07-28 on.

Some stdio servers support both, but stay in the era of the first request that they read, which may
be a snapshot call or another client's. Only then are requests translated, so no client is refused.
"""

import asyncio
import contextlib
from weakref import WeakKeyDictionary

from msgspec import UNSET

from stateward.relay.protocol import jsonrpc
from stateward.relay.protocol.jsonrpc import CAPABILITIES_KEY, CLIENT_KEY, META_PREFIX, VERSION_KEY, Frame, dig
from stateward.relay.upstream.transport import InternalRequest, Peer, Transport
from stateward_checks.model.values import JsonValue

HANDSHAKE_VERSION = "2025-11-25"
STATELESS_VERSION = "2026-07-28"
GATEWAY = {"name": "stateward", "version": "1"}
ENVELOPE = {VERSION_KEY: STATELESS_VERSION, CAPABILITIES_KEY: {}, CLIENT_KEY: GATEWAY}

_TRANSLATED = "translated, because the server's process keeps to the other protocol era"
_REPEATED = "the server takes one handshake only, so its first answer was given again"
_SERVER_KEY = META_PREFIX + "serverInfo"
_CACHEABLE = ("tools/list", "prompts/list", "resources/list", "resources/templates/list", "resources/read")
_PROBE_SECONDS = 5.0


class VersionAdapter:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.handshake_result: JsonValue = None
        """The result of the first handshake that succeeded."""
        self.is_stateless = False
        """A stateless request succeeded."""
        self.has_dropped_capabilities = False
        """A request that accepts the server's requests was translated, and the server was not told."""
        self._probed: Frame | None = None
        self._upgraded: WeakKeyDictionary[Peer, JsonValue] = WeakKeyDictionary()

    def may_adapt(self, request: Frame) -> bool:
        """False while every client is of one era, which is nearly always."""
        return self.is_stateless if request.version is None else self.handshake_result is not None

    async def adapt(self, request: Frame, peer: Peer) -> None:
        if request.method == "server/discover" and isinstance(peer, InternalRequest):
            return
        if request.version is not None:
            if self.handshake_result is not None and not self.is_stateless:
                await self._probe()
                if self._keeps_to_handshake and request.method != "server/discover":
                    self.has_dropped_capabilities |= _accepts_requests(request)
                    for name in [name for name in request.meta if name in ENVELOPE]:
                        request.set(["params", "_meta", name], UNSET, _TRANSLATED)
        elif request.method == "initialize":
            if self.is_stateless and self.handshake_result is None:
                await self._probe()
        elif self._upgraded and peer in self._upgraded:
            for name, value in self._upgraded[peer].items():
                request.set(["params", "_meta", name], value, _TRANSLATED)

    def translate(self, request: Frame, reply: Frame, peer: Peer) -> None:
        if request.method == "initialize":
            self._translate_handshake(request, reply, peer)
        elif request.version is None:
            if reply.error and request.method in ("ping", "logging/setLevel") and peer in self._upgraded:
                _answer(reply, {}, _TRANSLATED)
        elif self._keeps_to_handshake:
            self._translate_result(request, reply)
        elif reply.error is None and (self.handshake_result is None or request.method == "server/discover"):
            self.is_stateless = True

    @property
    def _keeps_to_handshake(self) -> bool:
        """A server that knows no other era says "method not found" instead, and is left to say so."""
        return self._probed is not None and dig(self._probed.error, "code") == jsonrpc.INVALID_REQUEST

    async def _probe(self) -> None:
        if self._probed is None:
            silence = Frame(jsonrpc.error(None, "no answer", jsonrpc.METHOD_NOT_FOUND))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PROBE_SECONDS):
                    probe = InternalRequest.request("server/discover", {"_meta": ENVELOPE}, self._transport)
                    self._probed = await probe.ask()
            self._probed = self._probed or silence

    def _translate_handshake(self, request: Frame, reply: Frame, peer: Peer) -> None:
        if reply.error is None:
            self.handshake_result = self.handshake_result or reply.read("result")
        elif self.handshake_result is not None and dig(reply.error, "code") != jsonrpc.INVALID_PARAMS:
            _answer(reply, self.handshake_result, _REPEATED)
        elif self._probed is not None and isinstance(found := self._probed.read("result"), dict):
            self._upgraded[peer] = {**ENVELOPE, CLIENT_KEY: request.read("params", "clientInfo") or GATEWAY}
            asked = request.read("params", "protocolVersion")
            handshake_result = {
                "protocolVersion": min(asked, HANDSHAKE_VERSION) if isinstance(asked, str) else HANDSHAKE_VERSION,
                "serverInfo": dig(found, "_meta", _SERVER_KEY) or found.get("serverInfo") or GATEWAY,
            }
            _answer(reply, handshake_result | _description(found), _TRANSLATED)

    def _translate_result(self, request: Frame, reply: Frame) -> None:
        uncached = {"ttlMs": 0, "cacheScope": "private"}
        if request.method == "server/discover":
            # Server requests are not translated, so a client that accepts them should fall back.
            if not _accepts_requests(request):
                about = {
                    "_meta": {_SERVER_KEY: dig(self.handshake_result, "serverInfo")},
                    **_description(self.handshake_result),
                }
                discovery = {"resultType": "complete", "supportedVersions": [STATELESS_VERSION], **uncached, **about}
                _answer(reply, discovery, _TRANSLATED)
        elif reply.error is None:
            for name, value in {"resultType": "complete", **(uncached if request.method in _CACHEABLE else {})}.items():
                reply.set(["result", name], value, _TRANSLATED)


def _accepts_requests(request: Frame) -> bool:
    return any(dig(request.meta.get(CAPABILITIES_KEY), kind) is not None for kind in ("elicitation", "sampling"))


def _description(server: JsonValue) -> dict[str, JsonValue]:
    return {name: dig(server, name) for name in ("capabilities", "instructions") if dig(server, name) is not None}


def _answer(reply: Frame, value: JsonValue, why: str) -> None:
    reply.replace(jsonrpc.result(reply.id, value), why)
    reply.error = None
