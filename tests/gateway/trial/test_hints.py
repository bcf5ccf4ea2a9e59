"""A tool that is marked read-only and writes is pointed out, and changes no verdict."""

import json

import pytest

from tests.support.commands import wait_until
from tests.support.plan_agent import Client
from tests.support.suites import HERE, SERVER, STAR, Notes, sql, url_of


def marked(tmp_path, at_list=None, **store):
    """`sql` is marked read-only and may write. `echo` is its sound twin."""
    env = {"READ_ONLY": "sql echo", "AT_LIST": json.dumps(at_list) if at_list else ""}
    return Notes(tmp_path, store, servers={"notes": {**SERVER, "env": env}})


def flags(events):
    return ["certain" if each["false_read_only"] else each["maybe_false_read_only"] and "maybe" for each in events]


def audited(notes):
    return flags(json.loads(notes.command("audit", "--json").stdout)["changes"])


def test_a_run_show_and_audit_point_it_out(tmp_path):
    notes = marked(tmp_path, ignore=["log"])
    notes.task(plan=[sql("SELECT 1"), sql("INSERT INTO log VALUES ('ignored')"), sql(STAR)])

    assert "`notes.sql` is marked read-only, yet rows changed during 1 call" in notes.command("run", expect=0).stdout

    changes = json.loads(notes.command("audit", "--json").stdout)["changes"]
    assert {change["table"]: change["false_read_only"] for change in changes} == {"notes": True, "log": False}
    assert notes.command("audit").stdout.count("marked read-only") == 1
    trial = changes[0]["trial"]
    assert [call["false_read_only"] for call in notes.show(trial)["calls"]] == [False, False, True]
    assert notes.command("show", trial).stdout.count("marked read-only") == 1


def test_it_is_not_accused_of_a_write_that_another_call_may_have_made(tmp_path):
    notes = marked(tmp_path)
    notes.task(plan=[["abandon", ["sql", {"statement": "SELECT 1", "wait": 2}]], sql(STAR)])
    assert "read-only" not in notes.command("run", expect=0).stdout


def test_the_hint_is_known_from_an_earlier_trial(tmp_path):
    notes = marked(tmp_path).task()
    with notes.serve() as served:
        for lists_tools in (True, False):
            trial = served.open(task="star")
            client = Client(url_of(trial))
            if lists_tools:
                client.request("tools/list")
            client.call("sql", statement=STAR)
            result = served.finish(trial)
            assert (result["status"], result["calls"][0]["false_read_only"]) == ("pass", True)


def test_a_later_list_gives_the_hint(tmp_path):
    with marked(tmp_path).task().serve() as served:
        trial = served.open(task="star")
        client = Client(url_of(trial))
        client.call("sql", statement=STAR)
        client.request("tools/list")
        assert flags(served.finish(trial)["calls"]) == ["certain"]


@pytest.mark.parametrize(
    ("at_list", "isolation", "flag"),
    [
        (sql("INSERT INTO log VALUES ('listed')"), "restore", "certain"),
        (["crash", {}], "clone", False),
        (["hang", {}], "clone", False),
    ],
)
def test_stateward_lists_the_tools_itself_and_no_verdict_depends_on_that(tmp_path, at_list, isolation, flag):
    notes = marked(tmp_path, at_list, isolation=isolation).task()
    with notes.serve() as served:
        trial = served.open(task="star")
        client = Client(url_of(trial))
        client.call("echo")
        client.call("sql", statement=STAR)
        result = served.finish(trial)
    assert (result["status"], flags(result["calls"])) == ("pass", [False, flag])
    assert result["provenance"]["tools_hash"] is None, "the agent was shown no tool"
    assert notes.rows("SELECT * FROM log") == []


def test_a_list_that_changed_after_a_call_accuses_nobody(tmp_path):
    notes = Notes(tmp_path, servers={"notes": {**SERVER, "env": {"CAN_LOCK": "1"}}}).task()
    with notes.serve() as served:
        for lists_tools in (False, True):
            trial = served.open(task="star")
            client = Client(url_of(trial))
            client.call("sql", statement=STAR)
            client.call("lock")
            if lists_tools:
                assert "readOnlyHint" in json.dumps(client.request("tools/list"))
            assert flags(served.finish(trial)["calls"]) == [False, False]


@pytest.mark.parametrize("way", ["graded", "leaves", "stays"])
def test_every_page_is_asked_for_with_the_agents_token(tmp_path, way):
    arguments = [str(HERE / "guarded_notes_server.py"), "${stores.db.path}", "${port}"]
    server = {"command": "${python}", "args": arguments, "url": "http://127.0.0.1:${port}/mcp", "auth": "forward"}
    notes = Notes(tmp_path, servers={"notes": server}).task()
    with notes.serve() as served:
        trial = served.open(task="star") if way == "graded" else None
        url = url_of(trial) if trial else f"{served.url}/mcp/notes"
        client = Client(url, {"authorization": "Bearer the-callers-own-token"})
        client.call("sql", statement=STAR)
        if way != "stays":
            assert served.delete(client.url, headers=client.headers).is_success
        if trial:
            assert flags(served.finish(trial)["calls"]) == ["certain"]
        else:
            wait_until(lambda: audited(notes) == ["certain"], timeout=30)


def test_under_settle_it_is_certain_only_if_no_work_can_be_queued(tmp_path):
    notes = marked(tmp_path, settle=0.5)
    late = ["sql_later", {"statement": STAR, "wait": 0.2}]
    notes.task("queued", [late, sql("SELECT 1", wait=1)])
    notes.task("settled", [["notify", {}], ["sleep", 0.6], sql(STAR)])
    notes.task("refused", [["notify", {}], sql(STAR)], faults=[{"call": "notify", "kind": "error"}])
    found = {task: flags(trial["calls"]) for task, trial in notes.trials().items()}
    assert found == {"queued": [False, "maybe"], "settled": [False, "certain"], "refused": [False, "certain"]}
    assert sorted(audited(notes)) == ["certain", "certain", "maybe"]


def test_a_queue_with_no_known_end_leaves_it_uncertain(tmp_path):
    notes = marked(tmp_path, settle={"quiet": 0.01, "until": {"sql": "SELECT 1 FROM log"}})
    notes.task(plan=[["notify", {}], ["sleep", 0.1], sql(STAR)])
    assert "may be work that an earlier call queued" in notes.command("run").stdout
    assert "may be work that an earlier call queued" in notes.command("audit").stdout
