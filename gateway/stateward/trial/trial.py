"""What every trial has: an environment, a journal, URLs for its agent, and an orderly end."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime
from urllib.parse import quote

from stateward.concurrency import blocking, uninterrupted
from stateward.record.format.entries import (
    FORMAT_VERSION,
    Answered,
    Entry,
    Exchanged,
    Graded,
    Logged,
    Opened,
    Recorder,
    Said,
    Spent,
    Stamped,
    Troubled,
)
from stateward.record.format.layout import new_id
from stateward.record.results.models import TrialResult
from stateward.relay.downstream.endpoint import Endpoint
from stateward.relay.protocol.types import CallWatcher, Permits, RelayContext, UnavailableError
from stateward.relay.relay import Relay
from stateward.suite.config import Identity
from stateward.trial.environment.environment import Environment, GatewayContext
from stateward.trial.recorder import TrialRecorder
from stateward.trial.request import TrialRequest
from stateward.version import VERSION
from stateward_adapters.agents.protocol import ChatMessage, UsageSource
from stateward_adapters.models.exchange import Exchange
from stateward_adapters.models.spec import ModelRejectedError, Usage
from stateward_checks.matching.lookups import Beginning
from stateward_checks.model.errors import EvaluationError, StatewardError
from stateward_checks.model.findings import Finding, Status

_log = logging.getLogger(__name__)

_ABORT_DRAIN_SECONDS = 0.5


class Trial:
    """The base of `GradedTrial` and `AuditTrial`. Create one with `Gateway.open`."""

    _recorder_class = TrialRecorder

    def __init__(self, request: TrialRequest, environment: Environment, context: GatewayContext) -> None:
        self.request = request
        self.environment = environment
        self.token = secrets.token_urlsafe(24)
        self.rejection: ModelRejectedError | None = None
        """Set when the judge's provider refused our key or model."""
        self._context = context
        self._config = context.config
        self._permits: Permits = {}
        self._recorder, self._opened = self._open_journal()
        environment.link.id, environment.link.redact = self.id, self._recorder.journal.redact
        self.first_id = self._recorder.id
        """The id that the caller was given. An `AuditTrial` gets a new `id` at each roll-over."""
        self.endpoints = {
            spec.name: Endpoint(
                spec.name, lambda _: self.relay(), self._config.limits, current=lambda: self.current_relay
            )
            for spec in environment.server_specs
        }
        self._ending: asyncio.Future[None] | None = None
        self._status: Status = "error"
        self._agent_failed = False
        self._last_message: ChatMessage | None = None
        self._touched = time.monotonic()
        self._expiry: asyncio.TimerHandle | None = None
        if environment.failure is not None:
            self.record_error(environment.failure)
        self._recorder.absorb_startup_writes()
        if request.expires:
            self._expire_if_idle()

    @property
    def id(self) -> str:
        return self._recorder.id

    @property
    def urls(self) -> dict[str, str]:
        return {name: server["url"] for name, server in self.mcp_servers().items()}

    def mcp_servers(self, base_url: str | None = None) -> dict[str, dict[str, str]]:
        """Return the `mcpServers` block of a client's config."""
        prefix = f"{base_url or self._context.base_url}/t/{self.token}/mcp/"
        return {name: {"type": "http", "url": prefix + quote(name, safe="")} for name in self.endpoints}

    @property
    def traceparent(self) -> str:
        return f"00-{self._opened.trace_id}-{self._opened.span_id}-01"

    @property
    def ending(self) -> bool:
        return self._ending is not None

    @property
    def has_error(self) -> bool:
        return self._recorder.has_error

    @property
    def current_relay(self) -> Relay | None:
        return self._recorder.relay

    async def relay(self) -> Relay:
        """Return the relay for the agent's next message."""
        recorder = self._recorder
        if recorder.relay is None:
            raise UnavailableError(f"the trial could not start: {self.environment.failure}")
        if recorder.starting:
            await recorder.before_message()
        return recorder.relay

    def touch(self) -> None:
        """Restart the idle clock."""
        self._touched = time.monotonic()

    def record(self, entry: Entry) -> None:
        self._recorder.record(entry)

    def record_message(self, message: ChatMessage) -> None:
        self._last_message = message
        self.record(Said(role=message.role, text=message.content))

    def record_usage(self, spender: UsageSource, usage: Usage) -> None:
        self.record(Spent(spender=spender, usage=usage))

    def record_exchange(self, exchange: Exchange) -> None:
        self.record(Exchanged(exchange=exchange))

    def log(self, text: str) -> None:
        self.record(Logged(source="agent", text=text))

    def record_agent_failure(self, reason: str) -> None:
        self._agent_failed = True
        self.record(Troubled(finding=Finding("agent_failure", reason)))

    def record_error(self, error: StatewardError) -> None:
        self._recorder.record_error(error)

    async def finish(self, response: str | None = None, usage: Usage | None = None) -> TrialResult:
        """Wait for calls in flight, grade and clean up. Later calls return the same result."""
        await self.end(response, usage)
        return await blocking(lambda: self._context.home.trial(self.id))

    async def end(self, response: str | None = None, usage: Usage | None = None) -> None:
        """`finish`, for a caller that does not need the result."""
        if self._ending is None:
            if usage is not None:
                self.record_usage("agent", usage)
            self._record_answer(response)
        await self._end_once(lambda: self._finish(response))

    async def abort(self, reason: str) -> None:
        """Seal the trial as interrupted. It stays in the audit trail, and counts as no attempt."""
        await self._end_once(lambda: self._abort(reason))

    def entries(self) -> Iterator[Stamped]:
        """Return the journal as it was before redaction, for a trial with a task."""
        return self._recorder.journal.entries()

    def redact(self, entry: Entry) -> Entry:
        """Redact an entry as this trial's journal would."""
        return self._recorder.journal.redact(entry)

    def _record_answer(self, response: str | None) -> None:
        if response and (self._last_message is None or self._last_message.role != "assistant"):
            self.record_message(ChatMessage("assistant", response))
        self.record(Answered(response=response))

    def _on_idle(self, seconds: float) -> None:
        """Hook: the trial is about to end because nobody used it."""

    async def _before_end(self) -> None:
        """Hook: runs first, whether the trial is finished or aborted."""

    async def _inspect_stores(self) -> None:
        """Hook: the "after" state is captured, and the stores are not yet torn down."""

    async def _outcome(self, response: str | None) -> Graded:
        """Hook: return the journal's last entry. The environment is already torn down."""
        return self._recorder.ungraded_outcome()

    async def _end_once(self, steps: Callable[[], Awaitable[None]]) -> None:
        if self._ending is None:
            self._ending = asyncio.ensure_future(self._close(steps))
        await uninterrupted(self._ending)

    async def _close(self, steps: Callable[[], Awaitable[None]]) -> None:
        if self._expiry is not None:
            self._expiry.cancel()
        try:
            await self._before_end()
            await steps()
        finally:
            self._context.on_trial_ended(self.token)
            for endpoint in self.endpoints.values():
                await endpoint.close(ends_server_sessions=self.environment.keeps_servers)
            relay = None if self.request.watched else self.current_relay
            await self.environment.release(self._status, relay.answered if relay else ())

    async def _finish(self, response: str | None) -> None:
        """The order matters: drain, capture, query, restore, and only then grade."""
        try:
            await self._recorder.drain(self._config.limits.drain_seconds)
            await self._recorder.linger(self.request.linger)
            await self._recorder.capture_after_state()
            await self._inspect_stores()
        except Exception as error:
            self._record_exception(error)
        finally:
            await self._tear_down()
        try:
            outcome = await self._outcome(response)
        except Exception as error:
            self._record_exception(error)
            outcome = self._recorder.ungraded_outcome()
        await self._recorder.seal(outcome)
        self._status = "error" if self.has_error else outcome.status

    async def _abort(self, reason: str) -> None:
        self.record_error(EvaluationError(reason))
        # A late write would land after the restore, so only `restore` is worth the whole wait.
        restores = any(spec.isolation == "restore" for spec in self.environment.specs)
        seconds = self._config.limits.drain_seconds if restores else _ABORT_DRAIN_SECONDS
        try:
            await self._recorder.drain(seconds)
            await self._recorder.capture()
        finally:
            await self._tear_down()
            await blocking(lambda: self._recorder.journal.seal(interrupted=True))

    async def _tear_down(self) -> None:
        try:
            await self._recorder.stop()
        finally:
            result = await self.environment.end_trial(has_error=self.has_error)
        self._recorder.record_service_logs()
        await self._recorder.record_refusals()
        for reverted in result.reverted:
            self.record(reverted)
        for error in result.errors:
            self.record_error(error)

    def _record_exception(self, error: Exception) -> None:
        if not isinstance(error, StatewardError):
            _log.exception("a trial could not be graded", extra={"trial": self.id})
            error = EvaluationError(f"Stateward failed while grading: {type(error).__name__}: {error}")
        self.record_error(error)

    def _open_journal(self, continues: str | None = None) -> tuple[TrialRecorder, Opened]:
        request = self.request
        task = request.task
        config = self._config
        opened = Opened(
            format=FORMAT_VERSION,
            trial=new_id(),
            trace_id=secrets.token_hex(16),
            span_id=secrets.token_hex(8),
            agent=request.agent,
            run=request.run,
            task=task.id if task else None,
            attempt=request.attempt,
            tags=task.tags if task else (),
            prompt=task.prompt if task else None,
            task_hash=task.hash if task else None,
            baseline_hash=self._context.stores.baseline_hash(self.environment.specs),
            agent_version=request.agent_version,
            stateward_version=VERSION,
            credentials=config.credential_origins,
            seed=request.seed,
            continues=continues,
            warm=self.environment.is_warm,
        )

        def relay_context(recorder: Recorder, watcher: CallWatcher) -> RelayContext:
            run_seed = opened.trial if request.seed is None else request.seed
            seed = f"{run_seed}:{opened.task}:{request.attempt}"
            propagate = opened.trace_id if config.telemetry.propagate else None
            resolved = task and Beginning(datetime.now(UTC), self.environment.lookups).resolve(task)
            # Stateward's own calls have no user, and so no token.
            identity = Identity() if request.experiment else config.identity
            return RelayContext(
                recorder,
                watcher,
                config.limits,
                resolved,
                seed,
                identity,
                propagate,
                journal.learn,
                agent=request.agent,
                verifier=self._context.verifier,
                standing_bans=config.forbid,
                permits=self._permits,
            )

        redactor = self._context.home.redactor(config.redact, config.credentials | {self.token})
        if task is not None and task.reference and redactor.rules:
            # The prompt is written first, and its values have no keys. The reference names them.
            redactor.text(json.dumps([dict(call.arguments) for call in task.reference]))
        try:
            journal = self._context.home.open_trial(opened, redactor)
        except (EvaluationError, OSError):
            self._context.counters.journal_failures += 1
            raise
        self._context.on_journal_opened(opened.trial)
        return self._recorder_class(opened.trial, journal, self.environment, relay_context), opened

    def _expire_if_idle(self) -> None:
        limit = self._config.limits.idle_seconds
        now = time.monotonic()
        relay = self.current_relay
        if relay is not None:
            self._touched = max(self._touched, now if relay.open_calls else relay.last_activity)
        remaining = self._touched + limit - now
        if remaining > 0:
            self._expiry = asyncio.get_running_loop().call_later(remaining, self._expire_if_idle)
        else:
            self._on_idle(limit)
            self._context.background.start(self.end())
