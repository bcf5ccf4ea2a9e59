"""`warm`: servers and services are kept from trial to trial, and nothing of one trial reaches the next."""

import json
import signal
import socket

import pytest

import stateward
from stateward_adapters.stores.sqlite.sessions import CopySession
from tests.gateway.probe.planted import Planted, call, verdicts
from tests.gateway.server.test_openenv import connected, record
from tests.gateway.trial.test_network import closed, send
from tests.support.commands import wait_until
from tests.support.plan_agent import Client
from tests.support.suites import HERE, SERVER, STAR, Notes, sql, url_of

PID = ["pid", {}]
INSERT = "INSERT INTO notes (body) VALUES ('new')"
STACK = ["${python}", "-S", str(HERE / "stack.py")]


def run(notes, *arguments):
    done = notes.command("run", "-j", 1, "--json", "-", *arguments, expect=None)
    assert done.stdout, done.stderr
    assert notes.leftovers() == []
    return sorted(json.loads(done.stdout)["trials"], key=lambda trial: trial["started_at"]), done.stderr


def answer(trial, index=0):
    return json.loads(trial["calls"][index]["result"]["content"][0]["text"])


def column(trials, name):
    return [trial[name] for trial in trials]


def reference(*steps):
    return [{"call": tool, "arguments": arguments} for tool, arguments in steps]


def test_one_server_serves_tasks_with_other_setups_and_keeps_its_startup_writes(tmp_path):
    server = {**SERVER, "env": {"AT_START": "INSERT INTO log VALUES ('started')"}}
    notes = Notes(tmp_path, servers={"notes": server})
    plan = [PID, sql("SELECT (SELECT count(*) FROM log), count(*) FROM notes"), sql(INSERT)]
    notes.task("a", plan, [{"insert": "notes", "values": {"id": 3}}])
    notes.task("b", plan, [{"insert": "notes", "values": {"id": 4}}], setup={"db": [INSERT]})
    notes.task("c", plan, [{"insert": "notes", "values": {"id": 2}}], setup={"db": ["DELETE FROM notes WHERE id = 2"]})

    trials, _ = run(notes, "--warm", "-n", 2)

    assert column(trials, "status") == ["pass"] * 6
    assert column(trials, "warm") == [False] + [True] * 5
    assert len(set(map(answer, trials))) == 1
    assert [answer(trial, 1) for trial in trials] == [[[1, 2]], [[1, 3]], [[1, 1]]] * 2
    assert notes.show(trials[1]["id"])["warm"]


def test_no_warm_overrides_the_suite_and_each_set_of_servers_has_its_own_processes(tmp_path):
    notes = Notes(tmp_path, warm=True, servers={"notes": SERVER, "other": SERVER})
    notes.task("a", [PID, sql(STAR)], servers=["notes"]).task("b", [PID, sql(STAR)], servers=["other"])
    assert len(set(map(answer, run(notes, "-n", 2)[0]))) == 2
    assert column(run(notes, "-n", 2, "--no-warm")[0], "warm") == [False] * 4


def test_servers_start_afresh_after_an_error_a_crash_fault_a_change_of_schema_or_an_open_transaction(tmp_path):
    notes = Notes(tmp_path, warm=True, limits={"drain_seconds": 1})
    notes.task("a", [sql(STAR), ["crash", {}]])
    notes.task("b", [sql(STAR)], faults=[{"call": "sql", "nth": 1, "kind": "crash"}])
    notes.task("c", [sql(STAR), sql("CREATE TABLE more (id)")])
    notes.task("d", [sql(STAR)], setup={"db": ["CREATE TABLE more (id)"]})
    notes.task("e", [sql(STAR), ["sql_uncommitted", {"statement": INSERT}]])
    notes.task("f", [sql(STAR)]).task("g", [sql(STAR)])

    trials, _ = run(notes)

    assert column(trials, "status") == ["error", "pass", "fail", "pass", "pass", "pass", "pass"]
    assert column(trials, "warm") == [False] * 6 + [True]


@pytest.mark.parametrize(("in_time", "status"), [([], "fail"), ([sql(STAR)], "pass")])
def test_a_late_write_does_not_satisfy_the_next_trial_even_during_its_call(tmp_path, in_time, status):
    plan = {"1": [*in_time, ["sql_later", {"statement": STAR, "wait": 1.5}]], "*": [sql("SELECT 1", wait=2)]}
    trials, said = run(Notes(tmp_path, warm=True).task(plan=plan), "-n", 2)
    assert column(trials, "status") == [status, "fail"]
    assert said.count("was written to (notes) after a trial had ended") == 1


@pytest.mark.parametrize(("store", "earlier_calls"), [({}, 0), ({"settle": 0.01}, 0), ({}, 1)])
def test_a_write_that_no_call_explains_is_an_error_and_ends_warm(tmp_path, monkeypatch, store, earlier_calls):
    monkeypatch.setattr(CopySession, "pace", "after_calls")  # As for a large database.
    go = tmp_path / "go"
    server = tmp_path / "late.py"
    notes = Notes(tmp_path, store, warm=True, servers={"notes": {**SERVER, "args": [str(server), "${stores.db.path}"]}})
    server.write_text(
        f"import os, runpy, sys, threading, time\nsys.path.insert(0, {str(HERE)!r})\nfrom notes_server import sql\n"
        f"def late():\n while not os.path.exists({str(go)!r}): time.sleep(0.01)\n"
        f" sql({STAR!r}); os.remove({str(go)!r})\n"
        "threading.Thread(target=late, daemon=True).start()\nrunpy.run_module('notes_server', run_name='__main__')"
    )
    notes.task()
    with stateward.Suite.load(tmp_path / "stateward.yaml") as suite:
        results = []
        for number in range(3):
            with suite.trial("star") as trial:
                client = Client(trial.mcp_servers["notes"]["url"])
                if number == 1:
                    for _ in range(earlier_calls):
                        client.call("pid")
                    go.touch()
                    wait_until(lambda: not go.exists())
                client.call("sql", statement="SELECT 1" if number == 1 else STAR)
                results.append(trial.finish())
    assert [(each.status, each.warm) for each in results] == [("pass", False), ("error", True), ("pass", False)]
    assert "with no call in flight" in results[1].findings[0].message


def test_services_are_kept_and_each_record_has_only_its_own_log(tmp_path):
    api = {"command": [*STACK, "api", "${stores.db.path}", "${port}"], "ready": {"http": "/health"}}
    api["stop"] = ["sh", "-c", "echo ${instance} >> stopped"]
    thin = {"command": [*STACK, "server", "${services.api.url}"]}
    notes = Notes(tmp_path, warm=True, services={"api": api}, servers={"notes": thin})
    notes.task(plan=[sql("SELECT count(*) FROM migrations"), sql(f"{STAR} -- attempt ATTEMPT")])

    trials, _ = run(notes, "-n", 3)

    assert [(trial["status"], answer(trial)) for trial in trials] == [("pass", [[1]])] * 3
    assert len((tmp_path / "stopped").read_text().split()) == 2  # The preflight check has its own.
    [journal] = (tmp_path / ".stateward").rglob(f"{trials[1]['id']}.jsonl")
    [log] = [line for line in journal.read_text().splitlines() if '"source":"service"' in line]
    assert "attempt 2" in log
    assert "attempt 1" not in log


def test_ctrl_c_stops_the_kept_servers_and_the_command_to_go_on_has_the_flag(tmp_path):
    notes = Notes(tmp_path).task(plan={"1": [sql(STAR)], "*": [["touch", str(tmp_path / "second")], ["sleep", 600]]})
    with notes.start("run", "--warm", "-n", 2, "-j", 1) as process:
        wait_until((tmp_path / "second").exists)
        process.send_signal(signal.SIGINT)
        _, said = process.communicate(timeout=60)
    [hint] = [line for line in said.splitlines() if "--resume" in line]
    assert hint.endswith(" --warm")
    assert notes.leftovers() == []


def test_a_source_is_never_left_to_a_kept_server_and_that_is_said_once(tmp_path):
    trials, said = run(Notes(tmp_path, {"isolation": "restore"}, warm=True).task(plan=[sql(STAR)]), "-n", 2)
    assert [(trial["status"], trial["warm"]) for trial in trials] == [("pass", False)] * 2
    assert said.count("store `db` is under `restore`") == 1


def test_a_store_that_cannot_be_reset_makes_every_trial_cold_and_that_is_said_once(tmp_path, monkeypatch, caplog):
    class WithoutReset(CopySession):
        reset = None

    monkeypatch.setattr("stateward_adapters.stores.sqlite.store.CopySession", WithoutReset)
    Notes(tmp_path, warm=True).task(expect=[])
    with stateward.Suite.load(tmp_path / "stateward.yaml") as suite:
        for _ in range(2):
            with suite.trial("star") as trial:
                Client(trial.mcp_servers["notes"]["url"])
                result = trial.finish()
            assert (result.status, result.warm) == ("pass", False)
    assert caplog.text.count("store `db` cannot be reset in place") == 1


def test_a_write_meanwhile_is_no_late_write_and_is_reset(tmp_path):
    fault = {"call": "sql", "nth": 1, "kind": "meanwhile", "setup": {"db": [INSERT]}}
    notes = Notes(tmp_path, warm=True).task(plan=[sql(STAR), sql("SELECT count(*) FROM notes")], faults=[fault])
    trials, _ = run(notes, "-n", 2)
    assert [(each["status"], each["warm"], answer(each, 1)) for each in trials] == [
        ("pass", False, [[3]]),
        ("pass", True, [[3]]),
    ]


def test_probe_finds_the_same_warm_and_cold(tmp_path):
    def probe(warm):
        (folder := tmp_path / str(warm)).mkdir()
        suite = Planted(folder, warm=warm).task("a", call("refund", order=1, amount=5), call("mark_then_pay", order=2))
        return verdicts(suite.probe(expect=1)), suite.shown.count("afresh")

    assert probe(True) == probe(False)


def test_a_closed_network_is_kept_and_a_refusal_is_charged_to_its_own_trial(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as outside:
        port = outside.getsockname()[1]
        plan = {"2": [send("127.0.0.1", port), sql(STAR)], "*": [sql(STAR)]}
        trials, _ = run(closed(tmp_path, warm=True).task(plan=plan), "-n", 4)
    assert column(trials, "status") == ["pass", "error", "pass", "pass"]
    assert column(trials, "warm") == [False, True, False, True]


def test_serve_and_openenv_keep_their_servers(tmp_path):
    notes, seen = Notes(tmp_path, warm=True).task(), []
    with notes.serve() as served:
        for _ in range(2):
            client = Client(url_of(trial := served.open(task="star")))
            client.call("sql", statement=STAR)
            seen.append((client.value("pid"), served.finish(trial)["status"]))
        with connected(served) as env:
            episode = env.reset(task="star")
            env.call("sql", statement=STAR)
            assert env.respond()["reward"] == 1
        assert record(served, episode)["warm"]
    assert seen == [(seen[0][0], "pass")] * 2
    assert notes.leftovers() == []


def test_doctor_and_prove_name_the_server_that_remembers_and_not_one_that_varies(tmp_path):
    notes = Notes(tmp_path, warm=True, servers={"notes": SERVER, "cache": SERVER})
    recall, remember = reference(["recall", {}], ["remember", {"order": 7}])
    star = {**reference(sql(STAR))[0], "server": "notes"}
    varies = {**reference(sql("SELECT hex(randomblob(8))"))[0], "server": "notes"}
    notes.task("a", reference=[varies, {**recall, "server": "cache"}, star])
    notes.task("b", reference=[{**remember, "server": "cache"}, star])
    # The servers start afresh after it, and forget `b`.
    notes.task("a2", reference=[{**reference(sql("BEGIN"))[0], "server": "notes"}, star])

    said = notes.command("doctor", expect=3).stdout
    proofs = json.loads(notes.command("prove", "--json", "-", expect=1).stdout)["tasks"]

    assert "server cache: under `warm`, the reference of `a` gives other results than cold: call 2 (recall)" in said
    assert "server notes: under" not in said
    assert [[problem[:14] for problem in each["problems"]] for each in proofs] == [["server `cache`"], [], []]


def test_prove_gives_the_same_proof_warm_and_cold(tmp_path):
    notes = Notes(tmp_path).task(reference=reference(sql(STAR)))
    cold, warm = (notes.command("prove", flag, "--json", "-").stdout for flag in ("--no-warm", "--warm"))
    assert warm == cold
