"""The manual's suite and a task that uses every key: what they are read as, and that the JSON Schemas agree."""

import codecs
import dataclasses
import json
import re
from decimal import Decimal
from pathlib import Path

import jsonschema
import pytest
import yaml

from stateward.suite import matchers, reader, rules
from stateward.suite.config import Identity, Limits, Redaction
from stateward.suite.sections import agents, network, outbound, servers, services, settle, stores
from stateward.suite.tasks import faults, task_file
from stateward_checks.model.task import CallRule, Contains, Count, Delta, Equals, Ref, Scalar, WriteFile

ROOT = Path(__file__).parents[3]
MANUAL = (ROOT / "docs/reference/suites/suite.md").read_text(encoding="utf-8")
SUITE = re.search(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[1]
TASK = (Path(__file__).parent / "samples/refund-damaged.yaml").read_text(encoding="utf-8")
ENV = {"BILLING_TOKEN": "tok-5f1c9a", "KEY": "key-77aa01", "GIT_SHA": "abc"}
SCHEMAS = {
    name: json.loads((ROOT / f"gateway/stateward/schemas/{name}.schema.json").read_text()) for name in ("suite", "task")
}


def load(folder, save=str.encode):
    files = {
        "tasks/refund-damaged.yaml": TASK,
        "schema.sql": "CREATE TABLE orders (\n  id integer\n);\n",
        "seed.sql": "INSERT INTO notes VALUES ('é\nè');\n",
        "policy.md": "Be kind.\n",
        "checks.py": "raise SystemExit\ndef ledger_balances(trial): ...\n",
    }
    for name, text in files.items():
        folder.write(name, text.encode() if name.endswith(".py") else save(text))
    return folder.suite(save(SUITE), ENV)


def test_the_suite(folder):
    suite = load(folder)
    assert {name: store.isolation for name, store in suite.stores.items()} == {
        "shop": "clone",
        "outbox": "clone",
        "saas": "restore",
        "memory": "clone",
    }
    assert [str(step.place) for step in suite.stores["shop"].setup] == ["schema.sql:1", "seed.sql:1"]
    shop, crm, billing = suite.servers.values()
    assert (shop.transport, shop.stores, shop.root_stores) == ("stdio", ("shop", "outbox"), ("outbox",))
    assert (crm.transport, crm.stores, crm.tools.deny) == ("http", ("memory",), ("dump_state",))
    assert crm.url.render({"port": "81"}) == "http://127.0.0.1:81/mcp"
    assert billing.headers["Authorization"].render({}) == "Bearer tok-5f1c9a"
    assert suite.agents["support"].kind.command[1].render({}) == f"{folder.path}/agent.py"
    assert suite.agents["baseline"].kind.instructions == "Be kind.\n"
    assert suite.judge_model.price.output == 0.6
    assert (suite.repeats, suite.identity) == (20, Identity(header="X-User"))
    assert suite.redact == Redaction(("password", "*_token", "customers.ssn"), (r"\d{3}-\d{2}-\d{4}",))
    assert suite.private_variables == {"BILLING_TOKEN", "KEY"}
    assert suite.credentials == {"tok-5f1c9a", "key-77aa01"}


def test_the_task(folder):
    task = load(folder).tasks["refund-damaged"]
    orders, stock, refunds, ledger, holds, archive, notify = task.expect
    assert (orders.op, orders.before[0].matcher, orders.place.line) == ("update", Equals(Scalar("1001")), 9)
    assert stock.after[0].matcher == Delta(Decimal(1))
    assert [each.matcher for each in refunds.after[1:]] == [Equals(Scalar("49.90")), Contains(Scalar("broken"))]
    assert (refunds.label, ledger.after[0].matcher) == ("refund", Ref("refund", "id"))
    assert (holds.count, holds.after, archive.op) == (Count(1, 3), None, "create")
    assert isinstance(notify, CallRule)
    assert task.forbid[2].unless_after.tool == "verify_identity"
    assert task.setup["shop"][1].text == "INSERT INTO notes VALUES ('é\nè');\n"
    assert [dataclasses.astuple(step)[:2] for step in task.setup["outbox"] if isinstance(step, WriteFile)] == [
        ("drafts/a.txt", "Déjà vu"),
        ("old.txt", None),
    ]
    assert task.setup["memory"][0].server == "crm"
    assert task.checks[0].file == str(folder.path / "checks.py")
    assert task.reference[1].arguments == {"order_id": 1001, "amount": 49.9, "reason": "arrived broken"}
    assert (task.faults[0].kind, task.user.max_turns, task.max_calls) == ("lost_reply", 4, 50)


SAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "notepad": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32 with no mark": lambda text: text.encode("utf-32-le"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "ctrl-z": lambda text: text.encode() + b"\x1a",
}


@pytest.mark.parametrize("way", SAVED)
def test_files_read_the_same_however_they_were_saved(folder, way):
    assert load(folder, SAVED[way]) == load(folder)


@pytest.mark.parametrize(("name", "text"), [("suite", SUITE), ("task", TASK)], ids=["suite", "task"])
def test_the_schema_takes_the_example_and_refuses_each_misspelt_key(name, text):
    jsonschema.Draft7Validator.check_schema(SCHEMAS[name])
    validator = jsonschema.Draft7Validator(SCHEMAS[name])
    validator.validate(yaml.safe_load(text))
    for key in {"suite": ["ignore", "args", "price", "call"], "task": ["where", "delta", "kind", "expect"]}[name]:
        assert not validator.is_valid(yaml.safe_load(text.replace(f"{key}:", f"{key}x:", 1))), key


KEYS = {
    "suite": {
        None: reader.SUITE_KEYS,
        "gate": reader.GATE_KEYS,
        "limits": reader.LIMIT_KEYS,
        "identity": reader.IDENTITY_KEYS,
        "telemetry": reader.TELEMETRY_KEYS,
        "anchor": reader.ANCHOR_KEYS,
        "network": network.NETWORK_KEYS,
        "ban": set(rules.rule_keys("call", "forbid")) - {"result"},
        "store": stores.STORE_KEYS,
        "snapshot": stores.SNAPSHOT_KEYS,
        "reset": stores.RESET_KEYS,
        "http": outbound.HTTP_KEYS,
        "smtp": outbound.SMTP_KEYS,
        "route": outbound.ROUTE_KEYS,
        "reply": outbound.REPLY_KEYS,
        "settle": settle.SETTLE_KEYS,
        "until": settle.UNTIL_KEYS,
        "service": services.SERVICE_KEYS,
        "ready": services.READY_KEYS,
        "server": servers.SERVER_KEYS,
        "tools": rules.TOOL_FILTER_KEYS,
        "agent": agents.AGENT_KEYS,
        "response": agents.RESPONSE_KEYS,
        "model": agents.MODEL_KEYS,
        "price": agents.PRICE_KEYS,
    },
    "task": {
        None: task_file.TASK_KEYS,
        "tools": rules.TOOL_FILTER_KEYS,
        "call": rules.CALL_KEYS,
        "reference_call": rules.REFERENCE_CALL_KEYS,
        "matchers": matchers.MATCHER_KEYS,
        "count": rules.COUNT_KEYS,
        "unless_after": rules.UNLESS_AFTER_KEYS,
        "file_step": task_file.FILE_STEP_KEYS,
        "invariant": task_file.INVARIANT_KEYS,
        "fault": faults.FAULT_KEYS,
        "user": task_file.USER_KEYS,
        "rubric": task_file.RUBRIC_KEYS,
    },
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_the_schema_has_exactly_the_readers_keys(name):
    parts = {None: SCHEMAS[name], **SCHEMAS[name]["definitions"]}
    in_schema = {title: set(part["properties"]) for title, part in parts.items() if "properties" in part}
    assert in_schema == {title: set(keys) for title, keys in KEYS[name].items()}


def test_the_schema_has_the_readers_entries_and_choices():
    task, suite = SCHEMAS["task"]["definitions"], SCHEMAS["suite"]["definitions"]
    for section, title in {"expect": "expected", "allow": "allowed", "forbid": "forbidden"}.items():
        in_schema = [tuple(entry["properties"]) for entry in task[title]["oneOf"]]
        assert in_schema == [rules.rule_keys(kind, section) for kind in rules.RULE_KINDS]
    assert task["fault"]["properties"]["kind"]["enum"] == list(faults.FAULT_KINDS)
    assert suite["server"]["properties"]["type"]["enum"] == list(servers.TRANSPORTS)


def test_the_manual_and_the_schema_give_the_real_limits():
    real = dataclasses.asdict(Limits())
    assert {key: int(value) for key, value in re.findall(r"^\| `(\w+)` \| (\d+) \|", MANUAL, re.MULTILINE)} == real
    assert {
        key: each["default"] for key, each in SCHEMAS["suite"]["definitions"]["limits"]["properties"].items()
    } == real
