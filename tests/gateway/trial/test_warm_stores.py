"""Under `warm`, each store is reset in place while a server holds its connection. A cold trial is the oracle."""

import json

import pytest

from tests.support.databases import mysql, postgres
from tests.support.databases.redis_server import redis_server
from tests.support.suites import HERE, Notes

ITEMS = "CREATE TABLE items (id {}, name VARCHAR(20)); INSERT INTO items (name) VALUES ('old');"
PARTS = {"lite": "path", "wal": "path", "box": "path", "people": "path", "mail": "port"}


@pytest.fixture(scope="module")
def databases():
    with postgres.fresh_database() as one, mysql.fresh_database() as other:
        one.execute(ITEMS.format("SERIAL PRIMARY KEY"))
        other.execute(ITEMS.format("INT AUTO_INCREMENT PRIMARY KEY"))
        files = {name: {"url": "sqlite:///notes.db"} for name in ("lite", "wal")}
        yield {"pg": {"url": one.url}, "my": {"url": other.url}, **files}


def suite(folder, databases, others):
    stores = databases | others
    env = {name.upper(): f"${{stores.{name}.{PARTS.get(name, 'url')}}}" for name in stores}
    server = {"command": ["${python}", str(HERE / "kept_server.py"), ",".join(databases)], "env": env}
    notes = Notes(folder, stores=stores, servers={"notes": server})
    notes.write(ITEMS.format("INTEGER PRIMARY KEY AUTOINCREMENT"))
    return notes


def outcome(trial):
    effects = [(each["store"], each["table"], each["op"], each["key"], each["before"]) for each in trial["effects"]]
    return trial["status"], [call["result"] for call in trial["calls"]], sorted(effects, key=json.dumps)


def test_a_warm_trial_sees_and_leaves_what_a_cold_one_does(tmp_path, databases):
    (tmp_path / "box").mkdir()
    (tmp_path / "box" / "old.txt").write_text("old")
    (tmp_path / "people.jsonl").write_text('{"id": 1}\n')
    with redis_server(tmp_path) as url:
        others = {
            "cache": {"url": f"{url}/0"},
            "box": {"path": "box"},
            "people": {"path": "people.jsonl", "format": "jsonl"},
            "pay": {"http": {"routes": [{"match": {"path": "/refunds"}, "reply": {"json": {"id": "re_${n}"}}}]}},
            "mail": {"smtp": {}},
        }
        notes = suite(tmp_path, databases, others).task(plan=[["work", {}]], expect=[])
        [cold] = notes.run(expect=1)["trials"]
        trials = notes.run("--warm", "-n", 3, "-j", 1, expect=1)["trials"]

    assert {each["store"] for each in cold["effects"]} == {*databases, *others}
    assert [trial["warm"] for trial in trials] == [False, True, True]
    assert list(map(outcome, trials)) == [outcome(cold)] * 3


@pytest.mark.parametrize(
    ("store", "statements"),
    [
        ("pg", ["BEGIN"]),
        ("pg", ["CREATE TEMPORARY TABLE items (id int)"]),
        ("my", ["BEGIN", "SELECT * FROM items"]),
        ("wal", ["BEGIN", "SELECT * FROM items"]),
    ],
)
def test_a_server_whose_connection_holds_something_of_the_ended_trial_is_not_kept(
    tmp_path, databases, store, statements
):
    # Backwards, so that the store must notice what the call's arguments do not show.
    steps = ("DELETE FROM items WHERE id = 1", *statements)
    plan = [["sql_backwards", {"store": store, "statement": each[::-1]}] for each in steps]
    notes = suite(tmp_path, {store: databases[store]}, {}).task(plan=plan, expect=[{"delete": "items"}])
    trials = notes.run("--warm", "-n", 2, "-j", 1, expect=0)["trials"]
    assert [trial["warm"] for trial in trials] == [False, False]
