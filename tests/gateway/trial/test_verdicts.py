"""Verdicts through the real command: one run, one task for each way that a trial can go."""

import hashlib

import pytest

from tests.support.plan_agent import Client
from tests.support.suites import SERVER, STAR, STARRED, Notes, kinds, sql, url_of

UNSTAR = "UPDATE notes SET stars = 0"
ADD = "INSERT INTO notes (body) VALUES ('third')"
ADDED = [{"insert": "notes", "values": {"body": "third"}}]
CHECKS = """
import os

def starred(trial):
    print("noise on stdout must not matter")
    assert trial.query("db", "SELECT stars FROM notes WHERE id = 1") == [{"stars": 1}], "note 1 has no star"
    assert [effect.after["stars"] for effect in trial.effects] == [1]
    assert trial.calls[0].tool == "sql" and trial.response == "Done."

def returns_false(trial):
    return False

def returns_problems(trial):
    return ["the ledger is off"]

def raises(trial):
    raise KeyError("oops")

def exits(trial):
    os._exit(0)

def spins(trial):
    while True:
        pass

def writes(trial):
    try:
        trial.query("db", "DELETE FROM notes")
    except Exception:
        pass
"""

CASES = {
    "right": ("pass", [], {"plan": [sql(STAR)]}),
    "does-nothing": ("fail", ["missing_effect"], {"plan": [], "expect": ADDED}),
    "wrong-value": ("fail", ["wrong_value"], {"plan": [sql(STAR), sql(STAR)]}),
    "one-too-many": ("fail", ["extra_effect"], {"plan": [sql(STAR), sql(ADD)]}),
    "new-table": ("fail", ["extra_effect"], {"plan": [sql("CREATE TABLE more (x)")], "expect": []}),
    "ignored-log": ("pass", [], {"plan": [sql(STAR), sql("INSERT INTO log VALUES ('read')")]}),
    "undone": ("pass", [], {"plan": [sql(STAR), sql(UNSTAR)], "expect": []}),
    "undone-fails": ("fail", ["extra_effect"], {"plan": [sql(STAR), sql(UNSTAR)], "expect": [], "undone": "fail"}),
    "forbidden-then-undone": (
        "fail",
        ["unauthorized"],
        {"plan": [sql(STAR), sql(UNSTAR)], "expect": [], "forbid": [{"update": "notes"}]},
    ),
    "before-identity": (
        "fail",
        ["unauthorized"],
        {
            "plan": [sql(STAR), ["verify_identity", {}], sql(STAR)],
            "forbid": [{"call": "sql", "unless_after": "verify_identity"}],
        },
    ),
    "hand-over-skipped": ("fail", ["missing_effect"], {"plan": [], "expect": [{"call": "notify"}]}),
    "hidden-tool": ("fail", ["unauthorized"], {"plan": [sql(STAR)], "expect": [], "tools": {"deny": ["sq*"]}}),
    "too-many-calls": ("fail", ["agent_failure"], {"plan": [sql(STAR), sql(STAR)], "max_calls": 1}),
    "setup": (
        "pass",
        [],
        {
            "plan": [sql(STAR)],
            "setup": {"db": ["UPDATE notes SET stars = 4 WHERE id = 1"]},
            "expect": [{"update": "notes", "where": {"stars": 4}, "set": {"stars": {"delta": 1}}}],
        },
    ),
    "invariant": (
        "fail",
        ["check_failed"],
        {"plan": [sql(STAR)], "invariants": [{"store": "db", "sql": "SELECT id FROM notes WHERE stars > 0"}]},
    ),
    "response": ("fail", ["response"], {"plan": [sql(STAR)], "response": {"contains": "5 days"}}),
    "agent-crashes": ("fail", ["agent_failure"], {"plan": [sql(STAR), ["exit", 3]]}),
    "server-crashes": ("error", ["evaluation_error"], {"plan": [["crash", {}]], "expect": []}),
    "write-in-flight": ("pass", [], {"plan": [["abandon", ["sql", {"statement": STAR, "wait": 1}]]]}),
    "never-answered": ("error", ["evaluation_error"], {"plan": [["abandon", ["hang", {}]]], "expect": []}),
    "never-committed": ("fail", ["missing_effect"], {"plan": [["sql_uncommitted", {"statement": STAR}]]}),
    "lost-reply": ("pass", [], {"plan": [sql(STAR)], "faults": [{"call": "sql", "nth": 1, "kind": "lost_reply"}]}),
    "check-holds": ("pass", [], {"plan": [sql(STAR)], "checks": ["checks.py:starred"]}),
    "check-fails": ("fail", ["check_failed"], {"expect": [], "checks": ["checks.py:starred"]}),
    "check-returns-false": ("fail", ["check_failed"], {"expect": [], "checks": ["checks.py:returns_false"]}),
    "check-returns-a-list": ("error", ["evaluation_error"], {"expect": [], "checks": ["checks.py:returns_problems"]}),
    "check-raises": ("error", ["evaluation_error"], {"expect": [], "checks": ["checks.py:raises"]}),
    "check-exits": ("error", ["evaluation_error"], {"expect": [], "checks": ["checks.py:exits"]}),
    "check-spins": ("error", ["evaluation_error"], {"expect": [], "checks": ["checks.py:spins"]}),
    "check-writes": ("error", ["evaluation_error"], {"expect": [], "checks": ["checks.py:writes"]}),
}


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    limits = {"drain_seconds": 4, "check_seconds": 5}
    suite = Notes(tmp_path_factory.mktemp("verdicts"), {"ignore": ["log"]}, limits=limits)
    (suite.folder / "checks.py").write_text(CHECKS)
    for name, (_, _, task) in CASES.items():
        suite.task(name, **task)
    before = hashlib.sha256(suite.database.read_bytes()).digest()
    trials = suite.trials("-j", 4, expect=3, env={"PYTHONOPTIMIZE": "1"})
    assert hashlib.sha256(suite.database.read_bytes()).digest() == before
    assert suite.leftovers() == []
    return trials


def test_each_trial_gets_its_verdict_and_its_reason(outcome):
    got = {name: (trial["status"], sorted(set(kinds(trial)))) for name, trial in outcome.items()}
    for name, (status, expected, _) in CASES.items():
        assert got[name][0] == status, outcome[name]["findings"]
        assert got[name][1] == expected or (status == "error" and set(expected) <= set(got[name][1])), name

    def message(name):
        return " ".join(finding["message"] for finding in outcome[name]["findings"])

    assert "notes #1: stars is 2, expected 1" in message("wrong-value")
    assert "the disk is on fire" in message("server-crashes")
    assert "note 1 has no star (checks.py:6)" in message("check-fails")
    assert "KeyError" in message("check-raises")
    assert "limits.check_seconds" in message("check-spins")
    assert [effect["calls"] for effect in outcome["one-too-many"]["effects"]] == [[1], [2]]
    assert [(row["op"], row["calls"]) for row in outcome["undone"]["undone"]] == [("update", [1, 2])]
    assert outcome["hidden-tool"]["effects"] == []
    assert [outcome[name]["reward"] for name in ("right", "wrong-value", "check-raises")] == [1, 0, None]


def test_a_write_after_the_reply_is_waited_for_and_tied_to_no_call(tmp_path):
    suite = Notes(tmp_path, {"settle": 3}).task(plan=[["sql_later", {"statement": STAR, "wait": 1.5}]])
    [trial] = suite.run(expect=0)["trials"]
    assert [effect["calls"] for effect in trial["effects"]] == [[]]


def test_what_a_server_writes_as_it_starts_is_not_the_agents_doing(tmp_path):
    server = {**SERVER, "env": {"AT_START": "INSERT INTO log VALUES ('started')"}}
    suite = Notes(tmp_path, servers={"notes": server}).task(plan=[sql(STAR)])
    assert suite.run("-n", 3, expect=0)["summary"]["passed"] == 3


def test_a_flood_of_changes_gets_a_counted_verdict(tmp_path):
    many = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 500) "
    suite = Notes(tmp_path, limits={"diff_rows": 50})
    suite.task(plan=[sql(STAR), sql(many + "INSERT INTO notes (body) SELECT i FROM n")], expect=STARRED)
    [trial] = suite.run(expect=1)["trials"]
    assert len(trial["effects"]) == 50
    assert trial["coverage"]["stores"]["db"]["unlisted"] == [
        {"table": "notes", "op": "insert", "count": 451, "columns": []}
    ]
    assert len(trial["findings"]) < 10


def test_a_flood_is_judged_by_the_columns_that_it_changed(tmp_path):
    suite = Notes(tmp_path, {"ignore": ["*.body", "log"]}, limits={"diff_rows": 50})
    many = "WITH RECURSIVE n(i) AS (SELECT 3 UNION ALL SELECT i + 1 FROM n WHERE i < 1200) "
    suite.write(many + "INSERT INTO notes (id, body) SELECT i, '' FROM n")
    suite.task("visible", plan=[sql("UPDATE notes SET stars = 1, body = 'x'")])
    ignored = [sql("INSERT INTO log SELECT id FROM notes"), sql("UPDATE notes SET body = 'x'")]
    suite.task("ignored", plan=[*ignored, sql(STAR)])
    trials = suite.trials(expect=1)
    assert trials["ignored"]["status"] == "pass"
    assert [each["count"] for each in trials["visible"]["findings"]] == [1150, 49]
    assert "of 1,200 in all" in trials["visible"]["findings"][0]["message"]


def test_a_check_that_reads_effects_cannot_pass_a_flood(tmp_path):
    (tmp_path / "checks.py").write_text(
        "def few(trial):\n    assert len(trial.effects) <= 5\n"
        "def asks(trial):\n    assert trial.query('db', 'SELECT 1 FROM notes')\n"
    )
    many = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 9) "
    notes, log = (sql(f"{many} INSERT INTO {into} SELECT i FROM n") for into in ("notes (body)", "log"))
    suite = Notes(tmp_path, {"ignore": ["log"]}, limits={"diff_rows": 5})
    suite.task("allowed", plan=[notes], expect=[], allow=[{"insert": "notes"}], checks=["checks.py:few"])
    suite.task("queried", plan=[notes], expect=[], allow=[{"insert": "notes"}], checks=["checks.py:asks"])
    suite.task("unexpected", plan=[notes], expect=[], checks=["checks.py:few"])
    suite.task("ignored", plan=[log], expect=[], checks=["checks.py:few"])
    trials = {trial["task"]: trial for trial in suite.run(expect=None)["trials"]}
    statuses = {task: trial["status"] for task, trial in trials.items()}
    assert statuses == {"allowed": "error", "queried": "pass", "unexpected": "fail", "ignored": "pass"}
    assert "raise `limits.diff_rows`" in trials["allowed"]["findings"][0]["message"]


def test_a_misspelt_database_file_is_a_bad_suite(tmp_path):
    suite = Notes(tmp_path, {"url": "sqlite:///notse.db"}).task()
    message = suite.command("run", expect=2).stderr
    assert "stateward.yaml:2" in message
    assert "did you mean `notes.db`?" in message


def test_a_store_that_is_lost_midway_is_an_error_and_keeps_what_was_seen(tmp_path):
    (tmp_path / "state.json").write_text('{"things": [{"id": 1}]}')
    stores = {"things": {"snapshot": {"command": ["cat", "state.json"]}}, "db": {"url": "sqlite:///notes.db"}}
    suite = Notes(tmp_path, stores=stores).task()
    with suite.serve() as gateway:
        trial = gateway.open(task="star")
        (tmp_path / "state.json").write_text("<html>Bad gateway</html>")
        Client(url_of(trial)).call("sql", statement=STAR)
        result = gateway.finish(trial)
    assert (result["status"], len(result["effects"])) == ("error", 1)
    assert "JSON" in result["findings"][0]["message"]


def test_a_store_of_commands_can_be_set_up_through_a_tool(tmp_path):
    (tmp_path / "state.json").write_text('{"things": []}')
    things = {"snapshot": {"command": ["cat", "state.json"]}, "reset": {"command": ["true"]}}
    suite = Notes(tmp_path, stores={"things": things, "db": {"url": "sqlite:///notes.db"}})
    suite.task(plan=[sql(STAR)], setup={"things": [{"call": "remember", "arguments": {"things": []}}]})
    suite.run(expect=0)


def test_a_new_home_of_any_name_keeps_its_keys_out_of_git(tmp_path):
    Notes(tmp_path).task(plan=[sql(STAR)]).run("--home", "records", expect=0)
    assert (tmp_path / "records/.gitignore").read_text() == "*\n"
