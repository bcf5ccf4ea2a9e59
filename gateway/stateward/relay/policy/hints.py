"""Which tools their servers mark read-only. A call's entry says so, and results compare that with the rows."""

from stateward.record.results.hints import is_marked_read_only
from stateward.relay.protocol.jsonrpc import Frame, dig


class Hints:
    """What the lists of tools have said. The relays of a gateway share it, since an agent may list them only once."""

    def __init__(self) -> None:
        self.read_only: set[tuple[str, str]] = set()
        """By server and name."""
        self.listed: set[str] = set()
        """The servers whose list has been read to its last page."""
        self.failed_to_list: set[str] = set()
        """The servers that refused, hung or died when the gateway asked. It does not ask them again."""

    def forget(self, server: str) -> None:
        self.listed.discard(server)
        self.read_only = {each for each in self.read_only if each[0] != server}

    def learn(self, server: str, page: Frame) -> None:
        if is_last_page(page):
            self.listed.add(server)
        if not self.read_only and b"readOnlyHint" not in page.original:
            return
        tools = page.read("result", "tools")
        for tool in tools if isinstance(tools, list) else ():
            name = server, str(dig(tool, "name"))
            if is_marked_read_only(tool):
                self.read_only.add(name)
            else:
                self.read_only.discard(name)


def is_last_page(page: Frame) -> bool:
    return b"nextCursor" not in page.original or not page.read("result", "nextCursor")
