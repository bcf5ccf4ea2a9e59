"""One two-way stream to a server, shared by any number of clients.

Ids and progress tokens pass unchanged unless two open requests would have the same one.
"""

import asyncio
import itertools
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Hashable

import msgspec

from stateward.relay.protocol import jsonrpc
from stateward.relay.protocol.framing import Oversized
from stateward.relay.protocol.jsonrpc import SUBSCRIPTION_KEY, BadMessageError, Frame, LimitError, Packet, key
from stateward.relay.upstream.transport import (
    Headers,
    InternalRequest,
    OutboundRequest,
    Peer,
    Transport,
    TransportError,
)
from stateward.suite.config import Limits
from stateward_checks.model.values import JsonValue

_MAPPED_ID = "its id was mapped, because another open request had the same"
_MAPPED_TOKEN = "its progress token was mapped, because another open request had the same"
_KEPT_IDS = 4096
_KEPT_MESSAGES = 64


class _Slot(msgspec.Struct, eq=False):
    """An open request, with the id and the progress token that the server knows it by."""

    request: Frame
    peer: Peer
    id: JsonValue
    id_key: Hashable
    token: JsonValue
    reply: asyncio.Future[Frame | TransportError]
    outbound: OutboundRequest | None = None
    """Set once it is sent."""


class MultiplexedTransport(Transport):
    def __init__(self, limits: Limits, note: Callable[[str], None]) -> None:
        self._limits, self._note = limits, note
        self._slots: dict[Frame, _Slot] = {}
        self._by_id: dict[Hashable, _Slot] = {}
        self._by_token: dict[Hashable, _Slot] = {}
        self._abandoned: dict[Hashable, str | None] = {}
        """Ids that the server may still answer, with their methods. They are not reused, lest a reply be misrouted."""
        self._cancelled_subscriptions: set[Hashable] = set()
        self._peers: dict[Peer, None] = {}
        """Ordered by their latest message, oldest first."""
        self._undelivered: deque[Frame] = deque(maxlen=_KEPT_MESSAGES)
        self._loop = asyncio.get_running_loop()
        self._aliases = itertools.count(1)
        self._just_replied = False
        self.failure: TransportError | None = None

    @abstractmethod
    async def _write(self, data: bytes, headers: Headers) -> None: ...

    async def _wait_until_writable(self) -> None:
        """Apply backpressure to a sender that has no reply to wait for."""

    def _translate(self, request: Frame, reply: Frame, peer: Peer) -> None:
        """Hook for changing a reply before its peer receives it."""

    @property
    def is_idle(self) -> bool:
        """Whether neither side waits for the other. A subscription that was given up has no answer to wait for."""
        is_busy = self._slots or any(method != "subscriptions/listen" for method in self._abandoned.values())
        return not (is_busy or self.failure or any(frame.is_request for frame in self._undelivered))

    async def cancel_subscriptions(self) -> None:
        """Cancel those that were given up. The server may know already."""
        given_up = {id_key for id_key, method in self._abandoned.items() if method == "subscriptions/listen"}
        for id_key in given_up - self._cancelled_subscriptions:
            await InternalRequest(jsonrpc.message("notifications/cancelled", {"requestId": id_key}), self).tell()
        self._cancelled_subscriptions = given_up

    def drop_undelivered(self) -> None:
        self._undelivered.clear()

    def join(self, peer: Peer) -> None:
        self._peers[peer] = None

    def leave(self, peer: Peer | None) -> None:
        if peer is not None:
            self._peers.pop(peer, None)

    async def prepare(self, frame: Frame, peer: Peer) -> None:
        self._map_ids(frame, peer)

    def _map_ids(self, frame: Frame, peer: Peer) -> None:
        if frame.is_request:
            self._reserve(frame, peer)
        elif frame.method == "notifications/cancelled":
            self._map_cancellation(frame, peer)

    def release(self, frame: Frame) -> None:
        slot = self._slots.get(frame)
        if slot is not None:
            self._free(slot)
            if slot.outbound is not None:
                self._abandoned[slot.id_key] = frame.method
                if len(self._abandoned) > _KEPT_IDS:
                    del self._abandoned[next(iter(self._abandoned))]

    async def send(self, outbound: OutboundRequest) -> None:
        if outbound.peer in self._peers:
            self._peers[outbound.peer] = self._peers.pop(outbound.peer)
            while self._undelivered:
                await outbound.peer.deliver(self._undelivered.popleft(), self)
        if self.failure is not None:
            raise self.failure.with_traceback(None)
        packet = outbound.packet
        replies = []
        for frame in packet.frames:
            slot = self._slots.get(frame)
            if slot is not None:
                slot.outbound = outbound
                replies.append(slot.reply)
        # What a policy left of a batch goes one by one, which every server understands.
        for part in packet.frames if packet.original is None else (packet,):
            await self._write(part.data, outbound.headers)
        if not replies:
            await self._wait_until_writable()
        for coming in replies if len(replies) < 2 else asyncio.as_completed(replies):
            reply = await coming
            if isinstance(reply, TransportError):
                raise reply.with_traceback(None)
            await outbound.receive(Packet([reply]))

    def fail(self, failure: TransportError) -> None:
        """End the stream. Every open or later request gets this error."""
        self.failure = self.failure or failure
        for slot in list(self._slots.values()):
            self._resolve(slot, self.failure)

    async def receive(self, data: bytes | Oversized) -> None:
        """Route one line or event. Waiting for the recipient applies backpressure to the server."""
        try:
            if isinstance(data, Oversized):
                raise LimitError.too_large(self._limits.message_bytes, data.sample)
            packet = Packet.parse(data, self._limits.nesting)
        except BadMessageError as problem:
            self._reject(problem)
            return
        for frame in packet.frames:
            if _is_stray(frame):
                self._note(f"not a JSON-RPC message: {frame.original[:1024].decode(errors='replace')}")
            elif frame.is_response and self._answer(frame):
                self._just_replied = True
            else:
                if self._just_replied:
                    # Let the replies that came first be passed on first.
                    self._just_replied = False
                    await asyncio.sleep(0)
                await self._route(frame)

    def _reserve(self, frame: Frame, peer: Peer) -> None:
        slot = _Slot(frame, peer, frame.id, frame.id_key, frame.meta.get("progressToken"), self._loop.create_future())
        while slot.id_key in self._by_id or slot.id_key in self._abandoned:
            slot.id = slot.id_key = self._alias()
            frame.set(["id"], slot.id, _MAPPED_ID)
        if slot.token is not None:
            while key(slot.token) in self._by_token:
                slot.token = self._alias()
                frame.set(["params", "_meta", "progressToken"], slot.token, _MAPPED_TOKEN)
            self._by_token[key(slot.token)] = slot
        self._slots[frame] = self._by_id[slot.id_key] = slot

    def _alias(self) -> str:
        return f"stateward-{next(self._aliases)}"

    def _map_cancellation(self, frame: Frame, peer: Peer) -> None:
        target = key(frame.body.request_id)
        own = [slot for slot in self._slots.values() if slot.peer is peer and slot.request.id_key == target]
        if own and own[-1].id_key != target:
            frame.set(["params", "requestId"], own[-1].id, _MAPPED_ID)
        elif not own and target in self._by_id:
            # Its own request is over. As it stands, it would cancel somebody else's.
            frame.set(["params", "requestId"], self._alias(), _MAPPED_ID)

    def id_of(self, request: Frame) -> JsonValue:
        """Return the id by which the server knows an open request, or None."""
        slot = self._slots.get(request)
        return slot.id if slot else None

    def _free(self, slot: _Slot) -> None:
        del self._slots[slot.request], self._by_id[slot.id_key]
        if slot.token is not None:
            del self._by_token[key(slot.token)]

    def _resolve(self, slot: _Slot, outcome: Frame | TransportError) -> None:
        self._free(slot)
        if not slot.reply.done():
            slot.reply.set_result(outcome)

    def _answer(self, reply: Frame) -> bool:
        slot = self._by_id.get(reply.id_key)
        if slot is None or slot.outbound is None:
            return self._handle_unmatched(reply)
        if slot.id is not slot.request.id:
            reply.set(["id"], slot.request.id, _MAPPED_ID)
            reply.id, reply.id_key = slot.request.id, slot.request.id_key
            if SUBSCRIPTION_KEY in reply.meta:
                reply.set(["result", "_meta", SUBSCRIPTION_KEY], slot.request.id, _MAPPED_ID)
        self._translate(slot.request, reply, slot.peer)
        self._resolve(slot, reply)
        return True

    def _handle_unmatched(self, reply: Frame) -> bool:
        if reply.id_key in self._abandoned:
            del self._abandoned[reply.id_key]
            self._note(f"an answer that came after its request was given up: {reply.original.decode(errors='replace')}")
            return True
        batched = [slot for slot in self._slots.values() if slot.outbound and slot.outbound.packet.is_batch]
        if reply.id is None and batched:
            # A server that takes no batches says so once, with no id.
            refusal = TransportError("refused the batch", status=400, body=reply.data)
            for slot in batched:
                if slot.outbound is batched[0].outbound:
                    self._resolve(slot, refusal)
            return True
        return False

    def _reject(self, problem: BadMessageError) -> None:
        self._note(f"{problem}: {problem.sample.decode(errors='replace')}")
        if b'"method"' in problem.sample[:64] or not isinstance(problem, LimitError):
            return
        # It was a reply. If its request is unknown, fail them all, so that none waits for ever.
        known = self._by_id.get(key(problem.id))
        for slot in [known] if known else list(self._slots.values()):
            if slot.outbound is not None and slot.request.method != "subscriptions/listen":
                reason = f"sent an answer that was not passed on: {problem}"
                self._resolve(slot, TransportError(reason, server_failed=True))

    async def _route(self, frame: Frame) -> None:
        owner = self._owner(frame)
        if owner and owner.outbound:
            await owner.outbound.receive(Packet([frame]))
            return
        # The stream does not say which request a message belongs to. The latest open one is the best guess.
        carriers = {slot.peer: slot.outbound for slot in self._slots.values() if _carries(slot)}
        internal = self._internal_cause(frame)
        if internal and not carriers:
            await internal.receive(Packet([frame]))
            return
        if frame.is_request or frame.method == "notifications/message":
            recipients = list(carriers)[-1:] or list(self._peers)[-1 if frame.is_request else 0 :]
        else:
            recipients = list(self._peers)
        if not recipients:
            self._undelivered.append(frame)
        for peer in recipients:
            outbound = carriers.get(peer)
            if outbound:
                await outbound.receive(Packet([frame]))
            else:
                await peer.deliver(frame, self)

    def _internal_cause(self, frame: Frame) -> OutboundRequest | None:
        """Return an internal request that may have caused this message, which is then not the agent's."""
        if frame.method == "notifications/message" or (frame.is_request and not self._peers):
            internal = (slot for slot in self._slots.values() if isinstance(slot.peer, InternalRequest))
            return next((slot.outbound for slot in internal), None)
        return None

    def _owner(self, frame: Frame) -> _Slot | None:
        """Return the request that a notification refers to, and restore its sender's id or token."""
        if frame.method == "notifications/progress":
            slot = self._by_token.get(key(frame.body.progress_token))
            if slot and slot.token is not slot.request.meta["progressToken"]:
                frame.set(["params", "progressToken"], slot.request.meta["progressToken"], _MAPPED_TOKEN)
            return slot
        slot = self._by_id.get(key(frame.meta[SUBSCRIPTION_KEY])) if SUBSCRIPTION_KEY in frame.meta else None
        if slot and slot.id is not slot.request.id:
            frame.set(["params", "_meta", SUBSCRIPTION_KEY], slot.request.id, _MAPPED_ID)
        return slot


def _is_stray(frame: Frame) -> bool:
    """Detect JSON log lines. They may have a `result`, `error` or `method`, but no `jsonrpc`."""
    if frame.id is None and b'"jsonrpc"' not in frame.original:
        return frame.method is None or "/" not in frame.method
    return frame.method is None and not frame.is_response


def _carries(slot: _Slot) -> bool:
    is_subscription = slot.request.method == "subscriptions/listen"
    return slot.outbound is not None and slot.outbound.accepts_messages and not is_subscription
