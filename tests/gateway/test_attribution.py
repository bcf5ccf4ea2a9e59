"""Who is named for a change on a shared database, through `serve` and the commands that read its record."""

import csv
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import psycopg

from tests.benchmarks.attribution import OTHER, audit, complaints, exercise, write_suite
from tests.gateway.server.test_viewer import words
from tests.support.commands import stateward, wait_until
from tests.support.databases.postgres import postgres  # noqa: F401
from tests.support.plan_agent import Client
from tests.support.suites import Notes, serving


def client(gateway, agent, user, server="crm", **headers):
    return Client(f"{gateway.url}/mcp/{server}", {"X-User": user, **headers}, name=agent)


def named(changes):
    return [(each["attribution"], each["agent"], each["subject"]) for each in changes]


def test_the_audit_agrees_with_a_ledger(tmp_path):
    ledger, changes = exercise(tmp_path, 280, pause=0.02)
    assert complaints(ledger, changes) == []
    assert {"call", "other"} <= {change["attribution"] for change in changes}
    wrong = dict.fromkeys(ledger, ("support", "nobody"))
    assert len(complaints(wrong, changes)) == len(changes)
    assert len(complaints(ledger | {"lost": OTHER}, changes + changes[:1])) == 2


def test_each_agent_and_user_on_one_url_is_named_for_their_own_call(tmp_path):
    suite = Notes(tmp_path, identity={"header": "X-User"})
    with suite.serve() as gateway:
        alice = client(gateway, "sdk", "alice", "notes", **{"Stateward-Agent": "support"})
        bob, zoe = client(gateway, "billing", "bob", "notes"), client(gateway, "", "zoe", "notes")
        alice.call("sql", statement="UPDATE notes SET stars = 1 WHERE id = 1")
        bob.call("sql", statement="UPDATE notes SET stars = 1 WHERE id = 2")
        zoe.call("sql", statement="SELECT body FROM notes")
    with suite.serve() as gateway:
        page = words(gateway.get(f"/view/trials/{suite.show('last')['id']}").text)
    assert re.findall(r"notes #(\d) db, call \d, by (\w+ for \w+)", page) == [
        ("1", "support for alice"),
        ("2", "billing for bob"),
    ]
    assert re.findall(r"Call (\d) sql .*? for (\w+)", page) == [("1", "alice"), ("2", "bob"), ("3", "zoe")]
    assert page.count("zoe") == 1
    actors = [("support", "alice"), ("billing", "bob"), (None, "zoe")]
    trial = suite.show("last")
    assert trial["actor"] == {"agent": None, "subject": None, "source": None, "verified": False}
    for listed in (trial["calls"], trial["actors"]):
        assert [(each["agent"], each["subject"]) for each in listed] == actors
    rows = csv.DictReader(io.StringIO(suite.command("export", trial["id"], "--format", "csv", "-o", "-").stdout))
    assert named(rows) == named(audit(tmp_path)["changes"])[::-1] == [("call", *each) for each in actors[:2]]
    assert "update, call 2, by billing for bob (not verified)" in suite.command("show", "last").stdout
    assert [each["subject"] for each in audit(tmp_path, "--mentions", "Second")["calls"]] == ["zoe"]
    traces = json.loads(suite.command("export", trial["id"], "--format", "otlp", "-o", "-").stdout)
    spans = {}
    for span in traces["resourceSpans"][0]["scopeSpans"][0]["spans"]:
        values = {each["key"]: each["value"].get("stringValue") for each in span["attributes"]}
        spans.setdefault(span["name"], []).append((values.get("gen_ai.agent.name"), values.get("enduser.id")))
    assert (spans["tools/call sql"], spans["trial"]) == (actors, [(None, None)])


def test_a_write_after_its_reply_is_not_by_the_next_user(tmp_path):
    suite = Notes(tmp_path, {"settle": 1}, identity={"header": "X-User"})
    with suite.serve() as gateway:
        alice, zoe = (client(gateway, "support", user, "notes") for user in ("alice", "zoe"))
        alice.call("sql_later", statement="UPDATE notes SET stars = 1 WHERE id = 1", wait=0.4)
        zoe.call("sql", statement="SELECT 1", wait=0.8)
    [change] = audit(tmp_path)["changes"]
    assert change["attribution"] in ("during", "none")


def test_two_gateways_and_two_trials_list_each_change_once(tmp_path, postgres):  # noqa: F811
    write_suite(tmp_path, postgres)
    with serving(tmp_path) as first, serving(tmp_path) as second:
        alice, bob = client(first, "support", "alice"), client(second, "billing", "bob")
        erin = client(first, "support", "erin", **{"Stateward-Key": "own"})
        for each in (alice, bob, erin):
            each.call("read", account=1)
        alice.call("update", account=1, stamp="alice")
        postgres.execute("UPDATE accounts SET stamp = 'nightly' WHERE id = 1")
        erin.call("read", account=2)
        bob.call("update", account=1, stamp="bob")
    changes = sorted(audit(tmp_path)["changes"], key=lambda change: change["writer"]["time"])
    assert named(changes) == [("call", "support", "alice"), ("other", None, None), ("call", "billing", "bob")]
    assert named(audit(tmp_path, "--subject", "bob")["changes"]) == [("call", "billing", "bob")]
    stateward("export", "--since", "1d", "-o", "pack.bundle", cwd=tmp_path)
    assert sorted(audit(tmp_path, "pack.bundle")["changes"], key=lambda change: change["writer"]["time"]) == changes


def test_a_transaction_that_was_open_before_a_call_is_not_by_it(tmp_path, postgres):  # noqa: F811
    url = write_suite(tmp_path, postgres)
    with serving(tmp_path) as gateway, psycopg.connect(url) as worker, ThreadPoolExecutor() as pool:
        alice, zoe = (client(gateway, "support", user) for user in ("alice", "zoe"))
        alice.call("read", account=1)
        worker.execute("LOCK accounts")
        reading = pool.submit(zoe.call, "read", account=2)
        wait_until(lambda: worker.execute("SELECT count(*) FROM pg_locks WHERE NOT granted").fetchone()[0])
        # Zoe's call is alone in flight, the role is the server's, and her arguments hold the key.
        worker.execute("UPDATE accounts SET stamp = 'late' WHERE id = 2")
        worker.commit()
        reading.result()
    [change] = audit(tmp_path)["changes"]
    assert (change["attribution"], len(change["calls"])) == ("during", 1)


def test_a_late_write_is_not_by_the_next_user_of_another_gateway(tmp_path, postgres):  # noqa: F811
    write_suite(tmp_path, postgres, settle={"until": {"sql": "SELECT WHERE false"}})
    with serving(tmp_path) as first, serving(tmp_path) as second:
        alice, zoe = client(first, "support", "alice"), client(second, "support", "zoe")
        alice.call("read", account=1)
        zoe.call("update", account=2, stamp="either")
    assert [each["attribution"] for each in audit(tmp_path)["changes"]] == ["during"]


def test_a_store_too_large_to_compare_is_not_yet_captured(tmp_path, postgres):  # noqa: F811
    write_suite(tmp_path, postgres, triggers=False)
    postgres.execute("CREATE TABLE bulk AS SELECT repeat('x', 1000) AS filler FROM generate_series(1, 9000)")
    advice = stateward("doctor", cwd=tmp_path).stdout
    assert ("too large to compare after each call" in advice, "`triggers: true`" in advice) == (True, True)
    with serving(tmp_path) as gateway:
        client(gateway, "support", "alice").call("update", account=1, stamp="alice")
        client(gateway, "support", "erin").call("read", account=2)
        said = stateward("audit", "--tool", "update", cwd=tmp_path).stdout
        assert ("not yet captured" in said, "no row" in said) == (True, False)
    said = stateward("audit", cwd=tmp_path).stdout
    assert ("during 2 calls" in said, " by " in said) == (True, False)
