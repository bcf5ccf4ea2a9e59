"""The examples of the pages on suites, tasks and figures mean what the text around them says."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from stateward.suite.reader import read_suite
from stateward_checks.authoring.captures import captured, filled
from stateward_checks.matching.lookups import lookup_id, rows_named
from stateward_checks.model.evidence import Change, Lookup
from stateward_checks.stats.metrics import Attempt, figures
from tests.docs.pages import ROOT, blocks
from tests.support.grading import TABLES, call, insert, kinds, shape, table, update, verdict
from tests.support.suites import Notes, sql

EXAMPLES = blocks("docs/reference/suites/tasks.md", "yaml") + blocks("docs/reference/suites/matchers.md", "yaml")
[CHECK] = blocks("docs/reference/suites/tasks.md", "python")
STORES = {"shop": shape(*TABLES, table("customers", "id:number email:text city:text"))}


def example(words):
    [found] = (each for each in EXAMPLES if words in each)
    return found


@pytest.fixture
def read(tmp_path):
    """Reads an example as a task of the suite page's suite."""
    files = {"stateward.yaml": blocks("docs/reference/suites/suite.md", "yaml")[0], "checks.py": CHECK}
    files["refunds.csv"] = "email,name,order,amount\nann@example.com,Ann,1001,49.90\n"
    for name, text in (dict.fromkeys(["schema.sql", "seed.sql", "late-orders.sql", "policy.md"], "") | files).items():
        (tmp_path / name).write_text(text)
    (tmp_path / "tasks").mkdir()

    def read(text):
        rest = [f"{key}: {value}" for key, value in (("prompt", "Hello."), ("expect", "[]")) if f"{key}:" not in text]
        (tmp_path / "tasks/example.yaml").write_text("\n".join([text, *rest]))
        variables = dict.fromkeys(["BILLING_TOKEN", "KEY", "GIT_SHA"], "x")
        [task] = read_suite(tmp_path / "stateward.yaml", variables).tasks.values()
        return task

    return read


def misfits(task):
    lookups = {lookup_id(row): Lookup("shop", row.table, 1, [{"id": 1}]) for row in rows_named(task)}
    findings = verdict(task, stores=STORES, lookups=lookups).findings
    return [each.message for each in findings if "example.yaml" in each.message]


@pytest.mark.parametrize("text", EXAMPLES, ids=range(len(EXAMPLES)))
def test_each_example_is_read_and_fits_the_store(read, text):
    assert misfits(read(text)) == []


def test_an_example_that_does_not_fit_the_store_is_found(read):
    assert misfits(read("expect: [{insert: no_such_table}]"))


def test_the_refund(read):
    task = read(example("as: refund"))
    calls = [call(1, "verify_identity"), call(2, "look"), call(3, "refund_order")]

    def judged(amount, calls=calls):
        refund = insert("refunds", id=9, order_id=1001, amount=amount, reason="It came broken.")
        rows = [update("orders", {"id": 1001, "status": "paid"}, status="refunded"), refund]
        return verdict(task, insert("notes", id=1), [], [*rows, insert("ledger", id=1, refund_id=9)], calls=calls)

    assert judged(49.9).status == "pass"
    assert kinds(judged(49.9, calls[1:])) == ["unauthorized"]
    [wrong] = judged(4.99).findings
    assert f"```\n{wrong.message}\n```" in (ROOT / "docs/reference/suites/tasks.md").read_text()


def test_the_expected_call(read):
    task = read(example("notify_customer"))
    calls = [call(at, "notify_customer", {"order_id": 1000 + at}, '{"sent": true}') for at in (1, 2, 3)]
    assert [kinds(verdict(task, calls=calls[:made])) for made in (0, 2, 3)] == [
        ["missing_effect"],
        [],
        ["extra_effect"],
    ]


def test_the_change_of_schema(read):
    task = read(example("create: archive"))
    made = [Change(name, "create", {}, None, {"definition": "..."}) for name in ("archive", "archive_by_day")]
    assert verdict(task, made, insert("archive", id=1)).status == "pass"
    assert kinds(verdict(task, made)) == ["missing_effect"]


def test_the_bans(read):
    task = read(example("delete_order") + "allow: [{update: customers}]")
    sam = {"id": 1, "email": "sam@example.com", "city": "Leeds"}
    for verified, change, found in [
        (True, {"city": "York"}, []),
        (True, {"email": None}, ["unauthorized"]),
        (False, {"city": "York"}, ["unauthorized"]),
    ]:
        calls = [call(1, "verify_identity", text=json.dumps({"verified": verified})), call(2, "refund_order")]
        assert kinds(verdict(task, update("customers", sam, **change), calls=calls, stores=STORES)) == found


def test_the_capture(read):
    create, comment = read(example("capture:")).reference
    assert filled(comment.arguments, captured(create.capture, '{"id": "t-5f1c"}'))["ticket_id"] == "t-5f1c"


def test_the_invariant_and_the_check(tmp_path):
    server = {"command": "${python}", "args": [str(ROOT / "tests/support/notes_server.py"), "${stores.shop.path}"]}
    suite = Notes(tmp_path, stores={"shop": {"url": "sqlite:///notes.db"}}, servers={"notes": server})
    suite.write(
        "CREATE TABLE orders (id INTEGER PRIMARY KEY, refunded, total); INSERT INTO orders VALUES (1, 0, 50);"
        "CREATE TABLE ledger (amount); INSERT INTO ledger VALUES (0)"
    )
    (tmp_path / "checks.py").write_text(CHECK)
    plans = {"right": [], "wrong": [sql("UPDATE orders SET refunded = 60"), sql("INSERT INTO ledger VALUES (60)")]}
    for name, plan in plans.items():
        suite.task(name, plan, expect=[], allow=[{"update": "orders"}, {"insert": "ledger"}])
        file = tmp_path / f"tasks/{name}.yaml"
        file.write_text(file.read_text() + example("invariants:"))
    trials = suite.trials(expect=1)
    assert trials["right"]["status"] == "pass"
    check, invariant = (each["message"] for each in trials["wrong"]["findings"])
    assert "the ledger is off by 60" in check
    assert "returned 1 row: id=1" in invariant


def test_the_schemas_are_where_each_first_line_says(tmp_path):
    [command] = (each for each in blocks("docs/reference/suites/suite.md", "sh") if "schemas" in each)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["sh", "-c", command], cwd=tmp_path, env={**os.environ, "PATH": path}, check=True)
    (tmp_path / "tasks").mkdir()
    rows = re.findall(
        r"^\| `(\S+)` \| `# .*\$schema=(\S+)`", (ROOT / "docs/reference/suites/suite.md").read_text(), re.MULTILINE
    )
    titles = [json.loads(((tmp_path / file).parent / schema).read_text())["title"] for file, schema in rows]
    assert titles == ["A Stateward suite: stateward.yaml", "A Stateward task"]


def test_nineteen_passes_in_twenty():
    found = figures([Attempt("a", "pass")] * 19 + [Attempt("a", "fail")])
    said = f"19 passes in 20 has pass@20 = {found.pass_at_k['20']:g} and pass^20 = {found.pass_hat_k['20']:g}."
    assert said in (ROOT / "docs/reference/running/figures.md").read_text()
