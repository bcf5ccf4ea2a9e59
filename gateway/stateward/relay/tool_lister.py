"""Asks a server for its list of tools, if rows changed during a call whose hint no list has given."""

import asyncio
from dataclasses import dataclass

from stateward.relay.calls import Exchange
from stateward.relay.journal_writer import JournalWriter, message_of
from stateward.relay.policy.hints import Hints, is_last_page
from stateward.relay.protocol.jsonrpc import META_PREFIX, Frame, dig
from stateward.relay.upstream.servers import Server
from stateward.relay.upstream.transport import Headers, InternalRequest, Peer, StoppedError, Transport, TransportError
from stateward_checks.model.values import JsonValue

_GRACE_SECONDS = 1.0
"""Some clients list the tools just after their first call."""
_LIST_SECONDS = 3.0
_MAX_PAGES = 100
_MIRRORING_HEADERS = ("mcp-method", "mcp-name", "mcp-param-")


class _NoListError(Exception):
    """The server answered, but not with a whole list."""


@dataclass(slots=True)
class _Route:
    """How a call reached its server. The list is asked for in the same way, since it may need the credentials."""

    server: Server
    transport: Transport
    peer: Peer | None
    headers: Headers
    stateless_meta: dict[str, JsonValue] | None


class ToolLister:
    """Asks each server at most once for one journal. A failure is only logged."""

    def __init__(self, hints: Hints, journal: JournalWriter, *, may_open_session: bool) -> None:
        self._hints, self._journal, self._may_open_session = hints, journal, may_open_session
        self._unlisted: dict[str, _Route] = {}
        """By server, the latest call whose hint this journal lacks."""
        self._called: set[str] = set()
        self._not_to_ask: set[str] = set()
        self._has_changes = False
        self._asking = asyncio.Lock()

    def note_call(self, exchange: Exchange) -> None:
        name, frame = exchange.server.name, exchange.frame
        self._called.add(name)
        if name not in self._hints.listed and name not in self._not_to_ask:
            meta = None if frame.version is None else dict(frame.meta)
            self._unlisted[name] = _Route(exchange.server, exchange.transport, exchange.peer, exchange.headers, meta)

    def note_change(self) -> bool:
        """Return whether there is now something to ask, and was not before."""
        is_first = bool(self._unlisted) and not self._has_changes
        self._has_changes |= is_first
        return is_first

    def note_list_changed(self, server: str) -> None:
        """A call may have changed the list. A new one would not hold for the earlier calls, nor for other trials."""
        if server in self._called:
            self._hints.forget(server)
            self._not_to_ask.add(server)
            self._drop(server)

    def learn(self, server: str, page: Frame) -> None:
        self._hints.learn(server, page)
        if is_last_page(page):
            self._drop(server)

    async def ask_soon(self) -> None:
        await asyncio.sleep(_GRACE_SECONDS)
        await self.ask()

    async def ask(self) -> None:
        async with self._asking:
            while self._has_changes and not self._journal.is_closed:
                name, route = next(iter(self._unlisted.items()))
                if name not in self._hints.failed_to_list and (reason := await self._try_listing(route)):
                    text = f"it is not known which tools are read-only: server `{name}` {reason}"
                    self._journal.note("gateway", name, text)
                self._not_to_ask.add(name)
                self._drop(name)

    def _drop(self, server: str) -> None:
        self._unlisted.pop(server, None)
        self._has_changes &= bool(self._unlisted)

    async def _try_listing(self, route: _Route) -> str | None:
        """Return why there is no list, if there is none."""
        try:
            async with asyncio.timeout(_LIST_SECONDS):
                await self._list_in_any_session(route)
        except TimeoutError:
            self._hints.failed_to_list.add(route.server.name)
            return f"did not list its tools within {_LIST_SECONDS:g} s"
        except (TransportError, _NoListError) as error:
            if isinstance(error, _NoListError) or error.server_failed:
                self._hints.failed_to_list.add(route.server.name)
            return str(error)
        return None

    async def _list_in_any_session(self, route: _Route) -> None:
        """Prefer the agent's session: on some servers a second one would take its place."""
        if route.server.launch.command and not route.server.is_running:
            raise StoppedError
        try:
            await self._list(route, route.transport, route.peer, _without(route.headers, _MIRRORING_HEADERS))
        except TransportError:
            # Servers differ in how they refuse a session that has ended.
            if not self._may_open_session:
                raise
            headers = _without(route.headers, ("mcp-",))
            async with route.server.own_session(headers) as transport:
                await self._list(route, transport, None, headers)

    async def _list(self, route: _Route, transport: Transport, peer: Peer | None, headers: Headers) -> None:
        name = route.server.name
        params: dict[str, JsonValue] = {}
        if route.stateless_meta is not None:
            params["_meta"] = {key: value for key, value in route.stateless_meta.items() if key.startswith(META_PREFIX)}
        for _ in range(_MAX_PAGES):
            request = InternalRequest.request("tools/list", params, transport, headers)
            # As the agent's request, it takes none of the messages that a shared stream has for the agent.
            request.peer = peer or request
            number = self._journal.write(message_of(name, "gateway", request.frame))
            page = await request.ask()
            entry = message_of(name, "server", page)
            entry.answers = number
            entry.altered = "not passed on: the gateway asked which tools are read-only"
            self._journal.write(entry)
            if page.error is not None:
                raise _NoListError(f"refused to list its tools: {dig(page.error, 'message')}")
            self.learn(name, page)
            if is_last_page(page):
                return
            params = params | {"cursor": page.read("result", "nextCursor")}
        raise _NoListError(f"has more than {_MAX_PAGES} pages of tools")


def _without(headers: Headers, prefixes: tuple[str, ...]) -> Headers:
    return {name: value for name, value in headers.items() if not name.startswith(prefixes)}
