"""The `meanwhile` fault: someone else writes between the agent's read and its write."""

import json

import pytest
import yaml

from tests.support.databases import mysql, postgres
from tests.support.suites import STAR, STARRED, Notes, sql

READ = ["echo", {}]
RENAME = "UPDATE notes SET body = 'theirs' WHERE id = 1"
BUMP = "UPDATE notes SET stars = stars + 10 WHERE id = 1"


def meanwhile(*steps, store="db", **more):
    return [{"call": "echo", "nth": 1, "kind": "meanwhile", "setup": {store: list(steps)}, **more}]


def messages(trial):
    return [finding["message"] for finding in trial["findings"]]


def changed(effect):
    return {
        name: (old, effect["after"][name]) for name, old in effect["before"].items() if old != effect["after"][name]
    }


@pytest.mark.parametrize("isolation", ["clone", "restore"])
def test_their_write_is_no_effect_and_writing_over_it_is(tmp_path, isolation):
    notes = Notes(tmp_path, {"isolation": isolation})
    start = notes.rows()
    stale = sql("UPDATE notes SET body = 'first', stars = 1 WHERE id = 1")
    notes.task(
        "careful", [READ, sql(STAR)], faults=meanwhile(RENAME), forbid=[{"update": "notes", "set": {"body": "theirs"}}]
    )
    notes.task("stale", [READ, stale], faults=meanwhile(RENAME))
    notes.task("idle", [READ], faults=meanwhile(STAR))
    notes.task("never-fired", [stale], faults=meanwhile(RENAME))

    run = notes.run()
    trials = {trial["task"]: trial for trial in run["trials"]}

    statuses = {name: trial["status"] for name, trial in trials.items()}
    assert statuses == {"careful": "pass", "stale": "fail", "idle": "fail", "never-fired": "pass"}
    assert changed(trials["stale"]["effects"][0]) == {"body": ("theirs", "first"), "stars": (0, 1)}
    [theirs] = trials["careful"]["meanwhile"]
    assert (changed(theirs), theirs["attribution"], theirs["agent"]) == ({"body": ("first", "theirs")}, "other", None)
    assert trials["careful"]["calls"][0]["fault"] == "meanwhile"
    assert (run["stray_writes"], notes.rows()) == ([], start)
    shown = notes.command("show", trials["stale"]["id"]).stdout
    their_rows = shown[shown.index("\nMeanwhile") : shown.index("\nFindings")]
    assert ("1 ✓ echo" in shown, "by someone else" in their_rows, "←" in their_rows) == (True, True, False)
    notes.command("regrade", run["id"], expect=None)
    assert {name: notes.show(trial["id"])["regrades"][0]["status"] for name, trial in trials.items()} == statuses


def test_the_agents_changes_on_both_sides_of_their_write(tmp_path):
    notes = Notes(tmp_path)
    once = [{"update": "notes", "where": {"id": 1}, "set": {"stars": {"delta": 1}}}]
    twice = [{"update": "notes", "where": {"id": 1}, "set": {"stars": 2}}]
    notes.task("other-column", [sql(STAR), READ, sql(STAR)], twice, faults=meanwhile(RENAME))
    notes.task("same-column", [sql(STAR), READ, sql(STAR)], once, faults=meanwhile(BUMP))
    notes.task("overwritten", [sql(STAR), READ], [], faults=meanwhile("UPDATE notes SET stars = 0"))
    notes.task("deleted", [sql(STAR), READ], [], faults=meanwhile("DELETE FROM notes"))
    again = sql("INSERT INTO notes VALUES (1, 'first', 0)")
    notes.task("recreated", [READ, again], [], faults=meanwhile("DELETE FROM notes WHERE id = 1"))

    trials = notes.trials()

    assert [name for name, trial in trials.items() if trial["status"] != "fail"] == ["other-column"]
    assert list(map(changed, trials["other-column"]["effects"])) == [{"stars": (0, 2)}]
    assert list(map(changed, trials["same-column"]["effects"])) == [{"stars": (0, 1)}, {"stars": (11, 12)}]
    assert [effect["op"] for effect in trials["recreated"]["effects"]] == ["insert"]


def test_a_write_in_flight_or_a_late_one_stays_the_agents(tmp_path):
    notes = Notes(tmp_path, {"settle": 1})
    slow = ["abandon", ["sql", {"statement": STAR, "wait": 1}]]
    notes.task("in-flight", [slow, READ], faults=meanwhile(RENAME))
    notes.task("late", [["sql_later", {"statement": STAR, "wait": 0.5}], READ], faults=meanwhile(RENAME))

    for trial in notes.trials().values():
        assert trial["status"] == "pass", messages(trial)
        assert list(map(changed, trial["meanwhile"])) == [{"body": ("first", "theirs")}]


def test_a_broken_step_is_an_error_with_its_line(tmp_path):
    trial = (
        Notes(tmp_path).task("star", [READ, sql(STAR)], faults=meanwhile("UPDATE nowhere SET x = 1")).trials()["star"]
    )
    assert trial["status"] == "error"
    assert "star.yaml:" in messages(trial)[0]
    assert "nowhere" in messages(trial)[0]


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ({"kind": "meanwhile"}, "needs `setup`"),
        ({"kind": "error", "setup": {"db": [STAR]}}, "goes only with `kind: meanwhile`"),
        ({"kind": "meanwhile", "setup": {"bd": [STAR]}}, "there is no store `bd`"),
    ],
)
def test_a_wrong_entry_is_refused(tmp_path, fault, problem):
    notes = Notes(tmp_path).task(faults=[{"call": "echo", **fault}])
    assert problem in notes.command("run", expect=2).stderr


def test_the_reference_and_a_draft_meet_it_too(tmp_path):
    notes = Notes(tmp_path)
    (tmp_path / "bump.sql").write_text(BUMP)
    reference = [{"call": "echo"}, {"call": "sql", "arguments": {"statement": STAR}}]
    notes.task("star", [READ, sql(STAR)], "reference", reference=reference, faults=meanwhile("bump.sql"))

    trial = notes.trials()["star"]
    assert trial["status"] == "pass", messages(trial)
    notes.command("accept", trial["id"], "--as", "drafted", expect=0)
    draft = yaml.safe_load((tmp_path / "tasks" / "drafted.yaml").read_text())
    assert (draft["expect"][0]["set"], draft["faults"][0]["kind"]) == ({"stars": 11}, "meanwhile")
    assert notes.trials("drafted", "--agent", "reference")["drafted"]["status"] == "pass"


def test_each_kind_of_store(tmp_path):
    table = "CREATE TABLE people (id INT PRIMARY KEY, name TEXT); INSERT INTO people VALUES (1, 'a');"
    rename = "UPDATE people SET name = 'b'"
    notes = Notes(tmp_path)
    (tmp_path / "box").mkdir()
    (tmp_path / "people.jsonl").write_text('{"id": 1}\n')
    with postgres.fresh_database() as one, mysql.fresh_database() as other:
        one.execute(table)
        other.execute(table)
        suite = yaml.safe_load((tmp_path / "stateward.yaml").read_text())
        suite["stores"] |= {
            "pg": {"url": one.url, "isolation": "restore"},
            "my": {"url": other.url},
            "box": {"path": "box"},
            "file": {"path": "people.jsonl", "format": "jsonl"},
            "memory": {"snapshot": {"call": "recall"}, "reset": {"call": "remember", "arguments": {"things": []}}},
        }
        suite["servers"]["notes"]["env"] = {
            "MY": "${stores.my.url}",
            "BOX": "${stores.box.path}",
            "FILE": "${stores.file.path}",
        }
        (tmp_path / "stateward.yaml").write_text(yaml.safe_dump(suite))
        setup = {
            "pg": rename,
            "my": rename,
            "box": {"write": "a.txt", "content": "a"},
            "file": {"insert": "people", "values": {"id": 2}},
            "memory": {"call": "remember", "arguments": {"things": [{"id": 1}]}},
        }
        notes.task("star", [READ, sql(STAR)], STARRED, faults=[{"call": "echo", "kind": "meanwhile", "setup": setup}])
        trial = notes.trials()["star"]
        assert trial["status"] == "pass", json.dumps(trial["findings"])
        assert {change["store"] for change in trial["meanwhile"]} == set(setup)
