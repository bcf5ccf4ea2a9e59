"""Building the evidence that grading reads from a journal's entries."""

import base64
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime, timedelta

from stateward.record.format import json
from stateward.record.format.entries import (
    Answered,
    Changed,
    Judged,
    LookedUp,
    Message,
    Queried,
    Referenced,
    Stamped,
    Troubled,
    Watching,
    load_row,
)
from stateward.record.results.hints import LIST_CHANGED, is_marked_read_only
from stateward.suite.sections.ignore import recorded_parts
from stateward_checks.model.evidence import Call, Evidence, Lookup, Step, StoreShape
from stateward_checks.model.values import JsonValue
from stateward_checks.reference.compare import Reference


def evidence_from(entries: Iterable[Stamped], *, redacted: bool) -> Evidence:
    stores: dict[str, StoreShape] = {}
    calls: dict[int, Call] = {}
    steps, judgements, problems = [], [], []
    queries = {}
    lookups = {}
    call_reader = _CallReader(calls)
    response = None
    other_writes = latest_writer = 0
    started_at: datetime | None = None
    duration = timedelta()
    for stamped in entries:
        entry = stamped.entry
        started_at = started_at or stamped.time
        if isinstance(entry, Message | Changed):
            duration = stamped.time - started_at
        match entry:
            case LookedUp():
                lookups[entry.id] = Lookup(entry.store, entry.table, entry.count, list(map(load_row, entry.keys)))
            case Message():
                call_reader.read(stamped.number, entry, stamped.time)
            case Changed() if entry.meanwhile is not None:
                other_writes += 1
            case Changed():
                changes = [change.load() for change in entry.changes]
                latest_writer = max((*entry.calls, latest_writer))
                after_call = None if entry.calls else latest_writer or next(reversed(calls), None)
                steps.append(Step(entry.store, entry.calls, changes, entry.unlisted, other_writes, after_call))
            case Watching():
                stores[entry.store] = _merge_shape(stores.get(entry.store), entry)
            case Answered():
                response = entry.response
            case Queried():
                queries[entry.store, entry.sql] = [load_row(row) for row in entry.rows]
            case Judged():
                judgements.append(entry.judgement)
            case Troubled() if entry.finding not in problems:
                problems.append(entry.finding)
    in_order = [calls[seq] for seq in sorted(calls)]
    evidence = Evidence(stores, steps, in_order, response, queries, judgements, problems, redacted)
    return replace(evidence, started_at=started_at, duration=duration, lookups=lookups)


class _CallReader:
    """Fills `calls`. Their hints may be in a list of tools that comes only after them."""

    def __init__(self, calls: dict[int, Call]) -> None:
        self._calls = calls
        self._listed: set[str] = set()
        """The servers whose list has been read to its last page. Each later call's entry has its hint."""
        self._outdated: dict[str, int] = {}
        """By server, the last call before it changed its list. A later list says nothing about calls up to there."""
        self._requests: set[int] = set()

    def read(self, number: int, message: Message, time: datetime) -> None:
        if message.call is not None:
            _update_call(self._calls, message.call, message, time)
        elif message.method == "tools/list":
            self._requests.add(number)
        elif message.method == LIST_CHANGED and message.sender == "server":
            self._outdated[message.server] = next(reversed(self._calls), 0)
        elif message.answers in self._requests and message.server not in self._listed:
            self._read_page(message.server, body_of(message).get("result"))

    def _read_page(self, server: str, page: JsonValue) -> None:
        marked = [tool.get("name") for tool in _tools_in(page) if is_marked_read_only(tool)]
        for seq, call in self._calls.items():
            if call.server == server and seq > self._outdated.get(server, 0) and call.tool in marked:
                self._calls[seq] = replace(call, read_only=True)
        if isinstance(page, dict) and not page.get("nextCursor"):
            self._listed.add(server)


def reference_from(entries: Iterable[Stamped]) -> Reference | None:
    """Return what the reference calls did, if the trial recorded it."""
    found = [stamped.entry for stamped in entries if isinstance(stamped.entry, Referenced)]
    if not found:
        return None
    changes = {store: [change.load() for change in stored] for store, stored in found[-1].changes.items()}
    return Reference(changes, found[-1].arguments, found[-1].first_calls)


def replaced_answers(entries: Iterable[Stamped]) -> dict[int, tuple[JsonValue, JsonValue]]:
    """Return, by call, the result and the error that a fault gave the agent in place of the server's."""
    messages = (stamped.entry for stamped in entries if isinstance(stamped.entry, Message))
    return {
        each.call: _result_and_error(body_of(each))
        for each in messages
        if each.call is not None and each.sender == "gateway" and each.fault and not each.outcome
    }


def tool_lists(entries: Iterable[Stamped]) -> Iterator[tuple[str, list[dict[str, JsonValue]]]]:
    """Yield the server and the tools of each response to an agent's `tools/list`."""
    requests: set[int] = set()
    for stamped in entries:
        message = stamped.entry
        if not isinstance(message, Message):
            continue
        if message.method == "tools/list" and message.sender == "agent":
            requests.add(stamped.number)
        elif message.answers in requests and isinstance(result := body_of(message).get("result"), dict):
            yield message.server, _tools_in(result)


def _tools_in(result: JsonValue) -> list[dict[str, JsonValue]]:
    listed = _object(result).get("tools")
    return [tool for tool in listed if isinstance(tool, dict)] if isinstance(listed, list) else []


def body_of(message: Message) -> dict[str, JsonValue]:
    """Return the message as a JSON object, or an empty one if it is not an object."""
    text = base64.b64decode(message.text).decode(errors="replace") if message.base64 else message.text
    return _object(json.parse(text))


def client_name(message: Message) -> str | None:
    """Return the agent's own name, from `initialize` or, without a handshake, from any request."""
    if message.sender != "agent" or "clientInfo" not in message.text:
        return None
    params = _object(body_of(message).get("params"))
    info = params.get("clientInfo") or _object(params.get("_meta")).get("io.modelcontextprotocol/clientInfo")
    name = _object(info).get("name")
    return name if isinstance(name, str) else None


def _update_call(calls: dict[int, Call], seq: int, message: Message, time: datetime) -> None:
    call = calls.get(seq)
    if call is None:
        params = _object(body_of(message).get("params")) if message.sender == "agent" else {}
        tool = params.get("name")
        arguments = {} if params.get("arguments") is None else params["arguments"]
        call = Call(seq, message.server, tool if isinstance(tool, str) else "", arguments, time)
        call = replace(call, read_only=message.read_only)
    if message.fault or message.refused:
        call = replace(call, fault=message.fault or call.fault, refused=message.refused or call.refused)
    if message.outcome and call.ended_at is None:
        result, error = _result_and_error(body_of(message)) if message.sender != "agent" else (None, None)
        call = replace(
            call,
            ended_at=time,
            succeeded=message.outcome == "succeeded",
            result=result,
            error=error,
            ended_before=max(seq, next(reversed(calls), 0)) + 1,
        )
    calls[seq] = call


def _result_and_error(body: dict[str, JsonValue]) -> tuple[JsonValue, JsonValue]:
    """Return the result and the error. An MCP task nests them in its state."""
    if "method" in body:
        state = _object(body.get("params"))
        return state.get("result"), state.get("error")
    state = _object(body.get("result"))
    if "taskId" in state and "status" in state and "content" not in state:
        return state.get("result"), state.get("error")
    return body.get("result"), body.get("error")


def _merge_shape(shape: StoreShape | None, watching: Watching) -> StoreShape:
    """Merge schemas, keeping every table and column that existed at any capture."""
    schema = dict(shape.schema) if shape else {}
    for table in watching.tables:
        names = {column.name for column in table.columns}
        earlier = schema[table.name].columns if table.name in schema else ()
        gone = tuple(column for column in earlier if column.name not in names)
        schema[table.name] = replace(table, columns=table.columns + gone) if gone else table
    ignore = (*watching.ignore, *recorded_parts(watching.ignore_parts))
    return StoreShape(schema, ignore, watching.unordered_lists, exclude=watching.exclude)


def _object(value: JsonValue) -> dict[str, JsonValue]:
    return value if isinstance(value, dict) else {}
