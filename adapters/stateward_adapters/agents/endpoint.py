"""A deployed agent behind an OpenAI-compatible chat endpoint. It calls its tools by itself."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict, replace

from stateward_adapters.agents.protocol import AgentFailedError, Briefing, ChatMessage, EndpointAgentSpec, Speaker
from stateward_adapters.models.chat import ChatClient
from stateward_adapters.models.failures import Cause, Failure
from stateward_adapters.models.spec import ModelSpec

_NO_LIMIT_SECONDS = 7 * 24 * 3600.0


class EndpointAgent:
    converses = True

    def __init__(self, spec: EndpointAgentSpec) -> None:
        # The endpoint is the agent, so the time that it takes is limited by the agent's `timeout` alone.
        self._endpoint = replace(spec.endpoint, timeout=_NO_LIMIT_SECONDS)

    @asynccontextmanager
    async def start(self, briefing: Briefing) -> AsyncIterator[Speaker]:
        async with ChatClient(
            self._endpoint,
            lambda usage: briefing.spend("agent", usage),
            headers={"traceparent": briefing.traceparent},
            clock=briefing.clock,
        ) as client:
            yield _EndpointSpeaker(self._endpoint, client)


class _EndpointSpeaker:
    def __init__(self, endpoint: ModelSpec, client: ChatClient) -> None:
        self._endpoint = endpoint
        self._client = client

    async def respond(self, messages: Sequence[ChatMessage]) -> str:
        outcome = await self._client.attempt([asdict(message) for message in messages], may_retry=_was_turned_away)
        if not isinstance(outcome, Failure):
            return outcome.text
        if outcome.cause in (Cause.REJECTED, Cause.REQUEST) or _was_turned_away(outcome):
            raise outcome.error(self._endpoint)
        raise AgentFailedError(f"the agent's endpoint failed ({outcome.describe(self._endpoint)})")


def _was_turned_away(failure: Failure) -> bool:
    """Whether the agent did not begin. After any other failure it may have written, and a retry would write again."""
    return failure.cause is Cause.OUTAGE and (not failure.delivered or failure.status in (429, 503))
