"""A task, as its file states it. `docs/reference/suites/tasks.md` gives the meaning of each key."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Literal, TypeAlias

from stateward_checks.model.errors import NOWHERE, Place
from stateward_checks.model.evidence import Op
from stateward_checks.model.values import JsonValue, Value


@dataclass(frozen=True, slots=True)
class Scalar:
    """A literal as it was typed. Its column's type decides whether `007` is a number or three characters."""

    text: str
    quoted: bool = False

    @property
    def is_text_anyway(self) -> bool:
        """Whether quotes make no difference: it could be no number, time, boolean or document."""
        return re.match(r"[-+.\d\[{]|(true|false|null)$", self.text, re.IGNORECASE) is None


Written: TypeAlias = "Scalar | tuple[Written, ...] | Mapping[str, Written] | None"
"""A literal of any depth. None is an unquoted `null`."""


@dataclass(frozen=True, slots=True)
class Equals:
    value: Written


@dataclass(frozen=True, slots=True)
class Anything:
    pass


@dataclass(frozen=True, slots=True)
class Not:
    matcher: "Matcher"


@dataclass(frozen=True, slots=True)
class OneOf:
    matchers: tuple["Matcher", ...]


@dataclass(frozen=True, slots=True)
class Nested:
    """A matcher in place of a member or an item inside `contains`."""

    matcher: "Matcher"
    written: Written = None
    """The same text as a literal, which an object with just those words still matches."""


Part: TypeAlias = "Scalar | Nested | tuple[Part, ...] | Mapping[str, Part] | None"
"""What `contains` looks for: a literal in which matchers may be nested."""


@dataclass(frozen=True, slots=True)
class Contains:
    value: Part


@dataclass(frozen=True, slots=True)
class FromNow:
    offset: timedelta
    tolerance: timedelta | None = None
    start: datetime | None = field(default=None, compare=False)
    """The trial's start and duration, which `matching.lookups` fills in."""
    duration: timedelta = field(default=timedelta(), compare=False)


@dataclass(frozen=True, slots=True)
class RowKey:
    """`row`: the key of the one row of the "before" state whose columns match."""

    table: str
    """As written: `table` or `store.table`."""
    where: tuple[tuple[str, "Matcher"], ...]
    place: Place = field(default=NOWHERE, compare=False, repr=False)
    key: Value = field(default=None, compare=False)
    """Filled in by `matching.lookups`."""


@dataclass(frozen=True, slots=True)
class Regex:
    pattern: str


@dataclass(frozen=True, slots=True)
class Bound:
    relation: Literal["gt", "gte", "lt", "lte"]
    value: Scalar | FromNow


@dataclass(frozen=True, slots=True)
class Approx:
    value: Scalar
    tolerance: Decimal


@dataclass(frozen=True, slots=True)
class Delta:
    amount: Decimal


@dataclass(frozen=True, slots=True)
class Unordered:
    items: tuple[Written, ...]


@dataclass(frozen=True, slots=True)
class Ref:
    label: str
    column: str


@dataclass(frozen=True, slots=True)
class AllOf:
    matchers: tuple["Matcher", ...]


Matcher: TypeAlias = (
    Equals
    | Anything
    | Not
    | OneOf
    | Contains
    | Regex
    | Bound
    | Approx
    | Delta
    | Unordered
    | Ref
    | AllOf
    | FromNow
    | RowKey
)


@dataclass(frozen=True, slots=True)
class Condition:
    """A matcher for one column or one argument."""

    name: str
    matcher: Matcher
    place: Place = NOWHERE


@dataclass(frozen=True, slots=True)
class Count:
    least: int = 1
    most: int | None = 1


@dataclass(frozen=True, slots=True)
class RowRule:
    """An entry about rows (`insert`, `update`, `delete`) or about the schema (`create`, `alter`, `drop`)."""

    op: Op
    table: str
    """As written: `table` or `store.table`."""
    before: tuple[Condition, ...] = ()
    """From `where`."""
    after: tuple[Condition, ...] | None = None
    """From `set` or `values`. None when the entry has neither."""
    count: Count = Count()
    label: str | None = None
    place: Place = NOWHERE


@dataclass(frozen=True, slots=True)
class CallRule:
    tool: str
    """A name or a glob."""
    server: str | None = None
    arguments: tuple[Condition, ...] = ()
    result: Matcher | None = None
    count: Count = Count()
    unless_after: "CallRule | None" = None
    place: Place = NOWHERE


Rule: TypeAlias = RowRule | CallRule


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that Stateward makes itself: a step of `reference`, or of `setup` for a tool store."""

    tool: str
    arguments: Mapping[str, JsonValue] = field(default_factory=dict)
    server: str | None = None
    place: Place = NOWHERE
    capture: tuple[tuple[str, str], ...] = ()
    """Words that later calls use, each with a regex that finds what it stands for in this call's answer."""


@dataclass(frozen=True, slots=True)
class Sql:
    """One or more statements, written in a task or read from a file."""

    text: str
    place: Place = NOWHERE


@dataclass(frozen=True, slots=True)
class WriteFile:
    """A step of `setup` for a folder store. No content removes the file."""

    path: str
    content: str | None
    place: Place = NOWHERE


@dataclass(frozen=True, slots=True)
class SetupData:
    """A step of `setup` that is a mapping or a list. The store decides what it means."""

    value: JsonValue
    place: Place = NOWHERE


SetupStep: TypeAlias = Sql | ToolCall | WriteFile | SetupData


@dataclass(frozen=True, slots=True)
class Invariant:
    store: str
    sql: str
    place: Place = NOWHERE


@dataclass(frozen=True, slots=True)
class PythonCheck:
    file: str
    """An absolute path."""
    function: str
    place: Place = NOWHERE


@dataclass(frozen=True, slots=True)
class ToolFilter:
    """Globs. A tool is visible when `allow` is absent or matches it, and `deny` does not."""

    allow: tuple[str, ...] | None = None
    deny: tuple[str, ...] = ()


FaultKind: TypeAlias = Literal["error", "lost_reply", "empty", "delay", "crash", "meanwhile"]


@dataclass(frozen=True, slots=True)
class Fault:
    tool: str
    kind: FaultKind
    server: str | None = None
    nth: int | None = None
    probability: float | None = None
    """With neither this nor `nth`, every matching call gets the fault."""
    message: str | None = None
    seconds: float = 0.0
    place: Place = NOWHERE
    setup: Mapping[str, tuple[SetupStep, ...]] = field(default_factory=dict)
    """For `meanwhile`: what someone else writes just after the call, by store."""


@dataclass(frozen=True, slots=True)
class User:
    """The simulated user: a model with instructions, or scripted replies."""

    context: str | None = None
    replies: tuple[str, ...] = ()
    max_turns: int = 10
    until: str | None = None
    """The conversation ends when the agent's message ends with this text, and a model user never ends it."""


@dataclass(frozen=True, slots=True)
class Rubric:
    question: str
    answer: bool = True


@dataclass(frozen=True, slots=True)
class Task:
    id: str
    prompt: str
    expect: tuple[Rule, ...] | Literal["reference"] = ()
    allow: tuple[Rule, ...] = ()
    forbid: tuple[Rule, ...] = ()
    tags: tuple[str, ...] = ()
    instructions: str | None = None
    """System text for the agent, such as a policy."""
    servers: tuple[str, ...] | None = None
    """The servers that the task needs. None is all of them."""
    setup: Mapping[str, tuple[SetupStep, ...]] = field(default_factory=dict)
    invariants: tuple[Invariant, ...] = ()
    checks: tuple[PythonCheck, ...] = ()
    response: Matcher | None = None
    tools: ToolFilter = ToolFilter()
    max_calls: int | None = None
    undone: Literal["allow", "fail"] = "allow"
    reference: tuple[ToolCall, ...] | None = None
    """None when the task has no `reference` key; empty when the right solution makes no call."""
    may_change_nothing: bool = False
    """Under `expect: reference`, a reference with no effects is trusted."""
    faults: tuple[Fault, ...] = ()
    user: User | None = None
    rubrics: tuple[Rubric, ...] = ()
    hash: str = ""
    """A digest of the task's meaning and of the files that it names; comments and layout do not count."""
    place: Place = NOWHERE

    @property
    def expect_rules(self) -> tuple[Rule, ...]:
        """Empty under `expect: reference`."""
        return () if self.expect == "reference" else self.expect

    @property
    def certain_writes(self) -> tuple[Fault, ...]:
        """The `meanwhile` faults that do not depend on chance. They decide what is right, so a reference meets them."""
        return tuple(fault for fault in self.faults if fault.kind == "meanwhile" and fault.probability is None)


def without_case(task_id: str) -> str:
    """Return `TASK` for a case's id, `TASK[ID]`, and any other id as it is."""
    return (task_id.endswith("]") and task_id.partition("[")[0]) or task_id
