"""Under `warm`: find the messages after which a server holds state that no reset of a copy undoes."""

import re
from collections.abc import Iterator

from stateward.record.format import json
from stateward.record.format.entries import Message
from stateward_checks.model.values import JsonValue

_COMMENT = re.compile(r"--[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_SETS_UP_CONNECTION = re.compile(
    r"""
    (?: begin (?:\s*$|\s+(?:transaction|work|deferred|immediate|exclusive|isolation|read)\b)
      | (?: start\s+transaction | savepoint | xa\s+(?:start|begin) | lock\s+tables? | attach\s+database ) \b
      | attach\s+['"]
      | set\s+ (?: (?:session|global|role|names|schema|time\s+zone|transaction)\b | [@\w.]+\s*(?::?=|to\b) )
      | pragma\s+[\w.]+\s* (?: = | \(\s*(?:\d+|on|off|true|false)\s*\) )
      | (?:use|listen)\s+\S+\s*$
      | prepare\s+\w+\s*(?:\(|as\b|from\b)
      | create\s+(?:or\s+replace\s+)?(?:global\s+|local\s+)? (?: temp(?:orary)?\s | (?:table|view)\s+(?:pg_)?temp\. )
      | select\s.*\b(?:set_config\s*\(|into\s+temp(?:orary)?\s)
    )""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)


def lasting_state(message: Message, *, has_sql: bool) -> str | None:
    """Return what its server may now hold for the next trial. A wrong guess costs only a fresh start."""
    if message.sender == "server" and message.method == "notifications/tools/list_changed":
        return f"server `{message.server}` changed its tools during a trial"
    # Any other transport has sessions, and these end with the trial.
    if message.method == "resources/subscribe" and message.transport == "stdio":
        return f"an agent subscribed to a resource of server `{message.server}`"
    if has_sql and message.method == "tools/call" and any(map(_sets_up_connection, _arguments(message))):
        return f"server `{message.server}` was sent SQL such as BEGIN or SET, whose effect stays with its connection"
    return None


def _sets_up_connection(text: str) -> bool:
    return any(_SETS_UP_CONNECTION.match(statement.strip()) for statement in _COMMENT.sub(" ", text).split(";"))


def _arguments(message: Message) -> Iterator[str]:
    """Yield each text in a call's arguments."""
    waiting: list[JsonValue] = []
    match json.parse(message.text):
        case {"params": {"arguments": arguments}}:
            waiting.append(arguments)
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value
        elif isinstance(value, str):
            yield value
