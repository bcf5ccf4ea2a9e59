"""A finished trial, read back so that its calls can be made again."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stateward.record.format.entries import Opened
from stateward.record.home import Home
from stateward.record.results.evidence import evidence_from
from stateward.record.results.models import TrialResult
from stateward.record.results.trials import damage_of, opening
from stateward.suite.config import SuiteConfig
from stateward_checks.authoring.captures import captures_for, result_text, words_of
from stateward_checks.authoring.keys import looks_random
from stateward_checks.model.errors import EvaluationError, SuiteError
from stateward_checks.model.evidence import Call, Evidence
from stateward_checks.model.task import Task, ToolCall
from stateward_checks.model.values import REDACTED

_ERROR_TEXT = re.compile(r"(\w+ )?error:", re.IGNORECASE)


@dataclass(frozen=True)
class Recorded:
    result: TrialResult
    opened: Opened
    evidence: Evidence

    @classmethod
    def read(cls, home: Home, reference: str) -> "Recorded":
        trial_id = home.resolve(reference, "trial")[1]
        entries, result = list(home.entries(trial_id)), home.trial(trial_id)
        if damage := damage_of(result):
            raise EvaluationError(damage)
        if result.ended_at is None:
            raise SuiteError(f"trial {trial_id} is still open; finish it first")
        if result.erased:
            raise SuiteError(f"values were erased from trial {trial_id}, so its calls are incomplete; record a new one")
        return cls(result, opening(trial_id, entries), evidence_from(entries, redacted=True))

    @property
    def calls(self) -> list[Call]:
        """The calls that reached a server."""
        return [call for call in self.evidence.calls if not call.refused and call.fault != "error"]

    def script(self, calls: Sequence[Call], config: SuiteConfig) -> list[ToolCall]:
        """Return the calls as a script. An id that one call created and a later one used is captured anew."""
        first_given: dict[str, int] = {}
        for call in calls:
            first_given = dict.fromkeys(words_of(call.arguments), call.seq) | first_given
        script = []
        for call in calls:
            passed_on = {word for word, seq in first_given.items() if seq > call.seq}
            made = passed_on & self._words_written_by(call) if passed_on and self.evidence.stores else passed_on
            # A row that was only read has another key too, if the starting state makes random ones.
            read = set(filter(looks_random, passed_on - made))
            # The server is named only where there is a choice. A wrapped one may be unknown to the suite by that name.
            server = call.server if len(config.servers) > 1 and call.server in config.servers else None
            arguments = call.arguments if isinstance(call.arguments, dict) else {}
            answer = result_text(call.result)
            capture = captures_for(answer, made) + captures_for(answer, read, only_match=True)
            script.append(ToolCall(call.tool, arguments, server, capture=capture))
        return script

    def _words_written_by(self, call: Call) -> set[str]:
        changes = (change for step in self.evidence.steps if call.seq in step.calls for change in step.changes)
        return {word for each in changes for word in words_of(each.after) - words_of(each.before)}

    def starting_state(self, config: SuiteConfig) -> Task:
        """Return a task that sets the stores up as they were for this trial, and asks for nothing."""
        if self.opened.task is None:
            return Task("replay", self.opened.prompt or "")
        task = config.task(self.opened.task)
        start = Task(task.id, task.prompt, servers=task.servers, setup=task.setup, place=task.place)
        return replace(start, faults=task.certain_writes)


def answer_of(call: Call) -> str:
    """Return the server's answer, without the parts that depend on the client's protocol revision."""
    result = call.result if isinstance(call.result, dict) else {}
    content = result.get("content")
    if content and isinstance(content, list):
        return "\n".join(
            str(each["text"]) if isinstance(each, dict) and "text" in each else json.dumps(each) for each in content
        )
    return json.dumps(call.error or result.get("structuredContent"), sort_keys=True)


def reads_like_an_error(call: Call) -> bool:
    """Some servers answer `Database error: ...` as a success. But such text may also be data that was read."""
    return _ERROR_TEXT.match(answer_of(call)) is not None


def has_redacted_arguments(call: Call) -> bool:
    return REDACTED.search(repr(call.arguments)) is not None
