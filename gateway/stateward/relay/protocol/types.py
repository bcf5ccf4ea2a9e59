"""The interface between a trial and its relay. The relay knows nothing of stores or verdicts."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, TypeAlias

from stateward.record.format.entries import Recorder
from stateward.suite.config import Identity, Limits
from stateward_adapters.network.spec import Network
from stateward_checks.model.errors import EvaluationError, StatewardError
from stateward_checks.model.task import CallRule, Fault, Task, ToolFilter


class ServerError(EvaluationError):
    """A server would not start, died or could not be reached. The message holds the end of its stderr."""


class UnavailableError(StatewardError):
    """No trial can take this message now. The agent is told why, and the server never sees the message."""


class UnverifiedError(StatewardError):
    """A request's token is missing or invalid. The message says why, and never holds the token."""


class KeysUnavailableError(UnverifiedError):
    """No token can be verified, because the keys cannot be read."""


class Verifier(Protocol):
    async def verify(self, token: str) -> None:
        """Raise `UnverifiedError` unless the token is valid."""


@dataclass(frozen=True, slots=True)
class Launch:
    """A server's entry with every placeholder filled in."""

    name: str
    transport: Literal["stdio", "http", "sse"]
    command: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    cwd: Path | None = None
    url: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    forward_auth: bool = False
    ca_file: Path | None = None
    roots: tuple[Path, ...] = ()
    """If any, the gateway gives these as the roots, in place of the agent's."""
    tools: ToolFilter = field(default_factory=ToolFilter)
    echo_stderr: bool = False
    """Copy the server's stderr to ours as well, as `wrap` must."""
    network: Network | None = None
    """The closed network in which it runs, and in which its `url` holds."""


class Caller(NamedTuple):
    """Who sent a request. A subject that is only claimed differs from the same one verified."""

    agent: str | None = None
    subject: str | None = None
    verified: bool = False


Permits: TypeAlias = dict[tuple[int, Caller], None]
"""The number of each standing ban whose `unless_after` a caller has met, oldest first."""


class CallWatcher(Protocol):
    """Notified of each tool call that goes to a server. Calls overlap freely."""

    async def before_call(self, seq: int) -> None:
        """Awaited after the request is journalled and before it is forwarded. May raise `UnavailableError`."""

    async def after_call(self, seq: int) -> None:
        """Awaited once for each `before_call` that returned, before the agent gets the reply. Never raises."""

    async def write_meanwhile(self, seq: int, fault: Fault) -> None:
        """Awaited after the last `after_call` of a call with a `meanwhile` fault. Never raises."""


@dataclass(frozen=True, slots=True)
class RelayContext:
    recorder: Recorder
    watcher: CallWatcher
    limits: Limits
    task: Task | None = None
    """The source of the tool policy and the faults."""
    seed: str = ""
    """The same seed gives the same `probability` faults."""
    identity: Identity = field(default_factory=Identity)
    propagate: str | None = None
    """Under `telemetry.propagate`, the trial's trace id."""
    conceal: Callable[[Iterable[str]], None] | None = None
    """Registers an agent's credentials for redaction before a server can echo them."""
    agent: str | None = field(default=None, kw_only=True)
    """The name of the trial's agent, for a request that has no `Stateward-Agent` header."""
    verifier: Verifier | None = field(default=None, kw_only=True)
    standing_bans: tuple[CallRule, ...] = field(default=(), kw_only=True)
    permits: Permits = field(default_factory=dict, kw_only=True)
    """The relays of one trial share it, so a roll-over forgets nothing."""
