"""Requests on their way from the agent to a server, and the replies on their way back."""

import asyncio
import contextlib
from collections.abc import Hashable

from stateward.concurrency import Deadline, uninterrupted
from stateward.relay.admission import Refusal
from stateward.relay.calls import CANCEL_SECONDS, Exchange
from stateward.relay.journal_writer import message_of
from stateward.relay.protocol import jsonrpc
from stateward.relay.protocol.framing import Event
from stateward.relay.protocol.jsonrpc import Frame, Packet, key
from stateward.relay.relay import Relay
from stateward.relay.session import Session
from stateward.relay.sink import MessageSink
from stateward.relay.upstream.mcp_headers import status_of
from stateward.relay.upstream.multiplexer import MultiplexedTransport
from stateward.relay.upstream.servers import Server
from stateward.relay.upstream.transport import (
    Headers,
    InternalRequest,
    OutboundRequest,
    RawHeaders,
    StoppedError,
    Transport,
    TransportError,
)

LISTEN = "subscriptions/listen"
_LEAVING_SECONDS = 1.0
"""An agent that disconnects and exits within this time has not cancelled: its call is waited for."""
_LINGER_SECONDS = 1.0


class ForwardedRequest(OutboundRequest):
    """One packet from the agent: `admit` journals it, `complete` forwards it once and replies."""

    def __init__(
        self,
        session: Session,
        relay: Relay,
        server: Server,
        transport: Transport,
        packet: Packet,
        headers: Headers,
        sink: MessageSink,
    ) -> None:
        self.peer = self._session = session
        self.packet = packet
        self.headers = headers
        self.verbatim = False
        self._relay, self._server, self._transport, self._sink = relay, server, transport, sink
        self._waiting: dict[Hashable, list[Exchange]] = {}
        self._notifications: list[Exchange] = []
        self._replies: list[bytes] = []
        self._server_batch: bytes | None = None
        self._status = 0
        self._reply_headers: RawHeaders = ()
        self._deadline = Deadline()
        self._cancelled: set[Exchange] = set()
        self._resumed: asyncio.Event | None = None
        self._is_repeat = False

    @property
    def is_answered(self) -> bool:
        return not self._waiting

    @property
    def accepts_messages(self) -> bool:
        return self._sink.accepts_messages

    @property
    def is_due(self) -> bool:
        """Whether a reply is expected. A subscription or a cancelled request may get none."""
        exchanges = self._open_exchanges()
        return not exchanges or any(self._is_due(exchange) for exchange in exchanges)

    async def admit(self) -> None:
        """Journal each message, and withhold those that the server must not see."""
        kept, session = [], self._session
        version = self.headers.get("mcp-protocol-version") or session.version
        for frame in self.packet.frames:
            exchange = Exchange(frame, self._server, self._transport, self.headers, peer=session)
            is_wanted = frame.method != "notifications/cancelled" or self._take_cancellation(frame)
            await self._transport.prepare(frame, session)
            try:
                refusal = await self._relay.admit(exchange, frame.version or version, session.client_name)
            except BaseException:
                self._transport.release(frame)
                raise
            if refusal is not None:
                self._transport.release(frame)
                self._withhold(frame, refusal)
            elif frame.is_request:
                kept.append(frame)
                self._waiting.setdefault(frame.id_key, []).append(exchange)
                session.open_requests[frame.id_key] = self
            elif is_wanted:
                kept.append(frame)
                self._notifications.append(exchange)
        if len(kept) < len(self.packet.frames):
            self.packet, self.verbatim = self.packet.only(kept), False

    async def complete(self) -> None:
        try:
            if self.packet.frames:
                await self._forward()
            await self._send_replies()
            await self._sink.finish()
        finally:
            if self._waiting or self._notifications:
                await uninterrupted(self._abandon_unanswered())

    def handle_disconnect(self) -> None:
        """Handle the agent's disconnect, which in the stateless era is how it cancels."""
        if not self._waiting:
            self._deadline.expire_in(0)
        for exchange in self._open_exchanges():
            if exchange.frame.version is not None:
                self._session.context.background.start(self._cancel_for_agent(exchange))
            elif exchange.frame.method != "tools/call":
                self._cancel(exchange, CANCEL_SECONDS)

    def abort(self) -> None:
        self._deadline.expire_in(0)

    async def begin(self, status: int, headers: RawHeaders, *, streaming: bool) -> None:
        if self.verbatim and not self._is_repeat:
            await self._sink.begin(status, headers, streaming=streaming)

    async def send_raw(self, chunk: bytes) -> None:
        if self.verbatim:
            await self._sink.send_raw(chunk)

    async def suspend(self) -> None:
        await self._sink.finish()
        self._resumed = asyncio.Event()
        if not self._relay.is_graded:
            # We do not resume it ourselves: that could take the reply from an agent which outlives this journal.
            self._deadline.expire_in(self._session.context.limits.idle_seconds)
            await self._resumed.wait()
        either = [asyncio.create_task(event.wait()) for event in (self._resumed, self._relay.ending)]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for waiter in either:
                waiter.cancel()

    async def receive(self, packet: Packet, event: Event | None = None) -> None:
        shown = []
        for frame in packet.frames:
            if frame.is_response and await self.handle_reply(frame):
                if self.verbatim:
                    shown.append(frame)
                else:
                    self._replies.append(frame.data)
                    self._server_batch = frame.batch
            elif self._session.record_unsolicited(frame, self._transport, self.headers) and not self._is_stale(frame):
                shown.append(frame)
        if shown:
            data = packet.only(shown).data
            if self.verbatim or self._sink.accepts_messages:
                await self._sink.send(data, event if self.verbatim else None)
            else:
                await self._session.push(data)
        if self._replies and not self._waiting and event is not None:
            # Every reply has arrived, but the server may keep its stream open. The agent does not wait for that.
            await self._send_replies()
            self._deadline.expire_in(_LINGER_SECONDS)

    async def handle_reply(self, reply: Frame) -> bool:
        """Handle the reply to one of this packet's requests. Return False if it matches none."""
        exchanges = self._waiting.get(reply.id_key)
        if not exchanges:
            return False
        exchange = exchanges[0]
        self._forget(exchange)
        with self._deadline.suspended():  # The capture of a call's changes must not be cut short.
            await self._relay.record_reply(exchange, reply)
        if reply.number is None and self._relay.journal.is_closed:
            # Its own journal has closed, so record it in the current one.
            self._session.record_unsolicited(reply, self._transport, self.headers)
        if reply.error is None:
            self._session.remember(exchange.frame, reply, self._relay)
        elif not self.packet.is_batch:
            self._status = status_of(exchange.frame, reply)
        if exchange.hold_seconds:
            await asyncio.sleep(exchange.hold_seconds)
        if self._resumed is not None and not self._waiting:
            self._resumed.set()
        return True

    def cancel(self, cancellation: Frame) -> bool:
        """Cancel one of this packet's requests. Return whether to forward the notification."""
        exchange = self._waiting[key(cancellation.body.request_id)][-1]
        if exchange.frame.version is None or isinstance(self._transport, MultiplexedTransport):
            self._cancel(exchange, 0 if exchange.frame.method == LISTEN else CANCEL_SECONDS)
            return True
        cancellation.altered = "not passed on: over HTTP this revision cancels by ending the request"
        if self._cancel(exchange, 0):
            cancellation.altered = "not passed on: a graded call over HTTP is followed to its end"
        return False

    async def _forward(self) -> None:
        failure = None
        try:
            with self._deadline.scope:
                await self._send()
            if self._deadline.scope.cancelled_caught:
                if self._session.context.is_closed and self._waiting:
                    failure = TransportError("was left, because the gateway closed this URL")
            elif self._waiting and any(self._is_due(exchange) for exchange in self._open_exchanges()):
                failure = TransportError("ended the exchange without an answer", server_failed=True)
        except TransportError as error:
            failure = error
        if failure is not None:
            await self._fail(failure)

    async def _send(self) -> None:
        while True:
            transport_changed = self._session.transport_changed
            try:
                return await self._transport.send(self)
            except StoppedError:
                if self.packet.is_batch or self.packet.frames[0].method != LISTEN or not self._waiting:
                    raise
            await self._subscribe_again(transport_changed)

    async def _subscribe_again(self, transport_changed: asyncio.Event) -> None:
        """Repeat a subscription on the next trial's server, keeping the agent's stream open."""
        session = self._session
        [exchange] = self._open_exchanges()
        if session.transport is self._transport:
            await transport_changed.wait()
        if session.is_closed or session.transport is None or session.relay is None or session.server is None:
            raise StoppedError
        self._transport.release(exchange.frame)
        self._relay = session.relay
        self._server = session.server
        self._transport = session.transport
        self._is_repeat = True
        frame = exchange.frame = Frame(exchange.frame.original)
        exchange.server = self._server
        exchange.transport = self._transport
        self.packet = Packet([frame])
        await self._transport.prepare(frame, session)
        frame.number = self._relay.journal.write(message_of(self._server.name, "gateway", frame))

    async def _fail(self, failure: TransportError) -> None:
        exchanges = self._open_exchanges()
        for exchange in exchanges:
            self._forget(exchange)
            self._transport.release(exchange.frame)
        notifications, self._notifications = self._notifications, []
        errors = [await self._relay.record_failure(exchange, failure) for exchange in exchanges]
        unsent = [await self._relay.record_failure(exchange, failure) for exchange in notifications]
        if self._sink.can_set_status and (failure.status or not exchanges) and not self._replies:
            data = next(iter(errors + unsent), b"")
            if self.packet.is_batch and errors:
                data = jsonrpc.join_array(errors)
            await self._sink.reply(failure.body or data, failure.status or 502, failure.headers)
        else:
            self._replies += errors

    async def _send_replies(self) -> None:
        if self._replies:
            replies, self._replies = self._replies, []
            data = jsonrpc.join_replies(replies, self._server_batch) if self.packet.is_batch else replies[0]
            await self._sink.reply(data, self._status, self._reply_headers)

    async def _abandon_unanswered(self) -> None:
        for exchange in self._open_exchanges():
            self._forget(exchange)
            self._transport.release(exchange.frame)
            await self._relay.abandon(exchange)
        for exchange in self._notifications:
            if exchange.call is not None and not self._relay.is_graded:
                self._session.context.background.start(self._abandon_later(exchange))

    async def _abandon_later(self, exchange: Exchange) -> None:
        await asyncio.sleep(CANCEL_SECONDS)
        await self._relay.abandon(exchange)

    async def _cancel_for_agent(self, exchange: Exchange) -> None:
        if exchange.call is not None and self._relay.is_graded:
            await asyncio.sleep(_LEAVING_SECONDS)
            if self._relay.ending.is_set() or not isinstance(self._transport, MultiplexedTransport):
                return
        if exchange not in self._open_exchanges():
            return
        if not isinstance(self._transport, MultiplexedTransport):
            self._cancel(exchange, 0)
            return
        params = {"requestId": self._transport.id_of(exchange.frame), "reason": "the client closed the stream"}
        self._cancel(exchange, 0 if exchange.frame.method == LISTEN else CANCEL_SECONDS)
        if params["requestId"] is not None:
            internal = InternalRequest(
                jsonrpc.message("notifications/cancelled", params), self._transport, self.headers
            )
            self._relay.journal.write(message_of(self._server.name, "gateway", internal.frame))
            with contextlib.suppress(TransportError):
                await self._transport.send(internal)

    def _cancel(self, exchange: Exchange, seconds: float) -> bool:
        """Stop waiting after `seconds`. Return True for a graded call, which is still awaited."""
        self._relay.cancelled(exchange)
        self._cancelled.add(exchange)
        exchanges = self._open_exchanges()
        if self._relay.is_graded and any(each.frame.method == "tools/call" for each in exchanges):
            return True
        if self._cancelled.issuperset(exchanges):
            self._deadline.expire_in(seconds)
        return False

    def _take_cancellation(self, frame: Frame) -> bool:
        target = self._session.open_requests.get(key(frame.body.request_id))
        return target.cancel(frame) if target else True

    def _withhold(self, frame: Frame, refusal: Refusal) -> None:
        is_alone = not self.packet.is_batch
        if frame.is_request or (is_alone and self._sink.can_set_status and refusal.status != 200):
            self._replies.append(refusal.data)
            self._status = refusal.status if is_alone else 0
            self._reply_headers = refusal.headers

    def _is_due(self, exchange: Exchange) -> bool:
        return exchange.frame.method != LISTEN and exchange not in self._cancelled

    def _is_stale(self, frame: Frame) -> bool:
        return self._is_repeat and frame.method == "notifications/subscriptions/acknowledged"

    def _open_exchanges(self) -> list[Exchange]:
        return [exchange for exchanges in self._waiting.values() for exchange in exchanges]

    def _forget(self, exchange: Exchange) -> None:
        id_key = exchange.frame.id_key
        exchanges = self._waiting[id_key]
        exchanges.remove(exchange)
        if not exchanges:
            del self._waiting[id_key]
            self._session.forget(id_key, self)


class ServerStream(OutboundRequest):
    """A GET or DELETE for an HTTP server. A GET carries server-initiated and resumed messages."""

    def __init__(
        self, session: Session, transport: Transport, headers: Headers, sink: MessageSink, *, verbatim: bool
    ) -> None:
        self.peer = self._session = session
        self.packet = Packet([])
        self.headers = headers
        self.verbatim = verbatim
        self._transport, self._sink = transport, sink

    @property
    def is_answered(self) -> bool:
        return True

    @property
    def accepts_messages(self) -> bool:
        return self._sink.is_open

    async def begin(self, status: int, headers: RawHeaders, *, streaming: bool) -> None:
        if self._sink.can_set_status:
            await self._sink.begin(status, headers, streaming=streaming)
        if streaming and self.verbatim:
            await self._session.attach(self._sink)

    async def send_raw(self, chunk: bytes) -> None:
        if self.verbatim:
            await self._sink.send_raw(chunk)

    async def receive(self, packet: Packet, event: Event | None = None) -> None:
        shown = []
        for frame in packet.frames:
            resumed = self._session.open_requests.get(frame.id_key) if frame.is_response else None
            # Shielded: the agent may disconnect while the call's changes are captured.
            is_handled = resumed is not None and await asyncio.shield(resumed.handle_reply(frame))
            if is_handled or self._session.record_unsolicited(frame, self._transport, self.headers):
                shown.append(frame)
        if shown:
            await self._sink.send(packet.only(shown).data, event if self.verbatim else None)
