"""Services, `settle.until` and snapshots of a trial's own copy, through the command and the Python API."""

import json
import socket
import subprocess

import pytest
import yaml

import stateward
from stateward_checks.model.errors import EvaluationError
from tests.docs.pages import blocks
from tests.support.commands import wait_until
from tests.support.plan_agent import Client
from tests.support.suites import HERE, STAR, Notes, kinds, sql, url_of

STACK = ["${python}", "-S", str(HERE / "stack.py")]
API = {"command": [*STACK, "api", "${stores.db.path}", "${port}"], "ready": {"http": "/health"}}
WORKER = {"command": [*STACK, "worker", "${stores.db.path}"], "after": ["api"], "ready": {"log": "^waiting for jobs$"}}
THIN = {"command": [*STACK, "server", "${services.api.url}"]}
QUEUE = {"settle": {"until": {"sql": "SELECT id FROM jobs"}}, "ignore": ["jobs"]}
SECRET = "an-api-key-that-must-not-be-kept"


def stack(folder, services=(), store=QUEUE, **settings):
    services = {"worker": WORKER, "api": API, **dict(services)}
    return Notes(folder, store, services=services, servers={"notes": THIN}, **settings)


def job(statement, wait=0):
    return sql(f"INSERT INTO jobs (statement, wait) VALUES ('{statement}', {wait})")


def shell(script, **keys):
    return {"command": ["sh", "-c", script], **keys}


def messages(trial):
    return "\n".join(finding["message"] for finding in trial["findings"])


def records(notes):
    return "".join(file.read_text() for file in (notes.folder / ".stateward").rglob("*.jsonl"))


def test_a_workers_late_writes_are_graded_in_every_store_and_migrations_are_not(tmp_path):
    (tmp_path / "outbox").mkdir()
    stores = {"outbox": {"path": "outbox"}, "db": {"url": "sqlite:///notes.db", **QUEUE}}
    services = {
        "api": {**API, "env": {"API_KEY": SECRET}},
        "worker": {**WORKER, "env": {"OUTBOX": "${stores.outbox.path}"}},
    }
    notes = stack(tmp_path, services, stores=stores)
    notes.task("late", [job(STAR, 0.5)], forbid=[{"delete": "migrations"}])
    notes.task("unasked", [job("write mail.txt", 0.5)], expect=[])
    notes.task("dies", [sql(STAR), job("die")])
    before = notes.database.read_bytes()

    trials = notes.trials("-j", 3, expect=None)

    assert trials["late"]["status"] == "pass", messages(trials["late"])
    assert trials["unasked"]["status"] == "fail"
    assert "mail.txt" in messages(trials["unasked"])
    assert trials["dies"]["status"] == "error"
    assert messages(trials["dies"]).startswith("service `worker` exited with status 1; its log ends:")
    assert messages(trials["dies"]).endswith("the worker is on fire")
    kept = records(notes)
    assert "ran INSERT INTO jobs" in kept
    assert "changed as the services started" in kept
    assert SECRET not in kept
    assert (notes.database.read_bytes(), notes.leftovers()) == (before, [])


def test_a_restored_source_loses_the_services_writes_too(tmp_path):
    notes = stack(tmp_path, store={**QUEUE, "isolation": "restore"}).task(plan=[job(STAR, 0.2)])
    done = notes.command("run", "-n", 2, "--json", "-")
    assert [trial["status"] for trial in json.loads(done.stdout)["trials"]] == ["pass", "pass"]
    assert "no-trial" not in done.stderr
    assert notes.rows("SELECT name FROM sqlite_master") == [("notes",), ("log",)]


def test_a_queue_that_never_drains_is_an_error(tmp_path):
    notes = stack(tmp_path, store={**QUEUE, "settle": {**QUEUE["settle"], "timeout": 0.3}})
    trial = notes.task(plan=[sql(STAR), job("SELECT 1", 600)]).trials(expect=None)["star"]
    assert (trial["status"], kinds(trial)) == ("error", ["evaluation_error"])
    assert "`settle.until` of store `db` did not hold within 0.3 s" in messages(trial)
    assert "returned 1 row" in messages(trial)


def test_prove_and_doctor_start_the_services(tmp_path):
    reference = [{"call": "sql", "arguments": job(STAR, 0.1)[1]}]
    notes = stack(tmp_path).task(reference=reference)
    assert "service worker" in notes.command("doctor").stdout
    notes.command("prove")


def test_serve_gives_each_trial_its_own_stack(tmp_path):
    notes = stack(tmp_path).task()
    with notes.serve() as served:
        first, second = served.open(task="star"), served.open(task="star")
        Client(url_of(first)).call("sql", **job(STAR, 0.2)[1])
        Client(url_of(second))
        assert [served.finish(each)["status"] for each in (first, second)] == ["pass", "fail"]
        assert notes.processes() == []


def outcome(notes):
    """The result of a trial in which the right call is made. The API raises for one that cannot start."""
    try:
        with stateward.Suite.load(notes.task().folder / "stateward.yaml") as suite, suite.trial("star") as trial:
            Client(trial.mcp_servers["notes"]["url"]).call("sql", statement=STAR)
            result = trial.finish()
    except EvaluationError as error:
        return "error", str(error)
    finally:
        assert notes.leftovers() == []
    return result.status, "\n".join(finding.message for finding in result.findings)


def test_services_start_in_order_and_stop_in_reverse(tmp_path):
    def step(name, **keys):
        script = f"sleep 0.1; echo start {name} >> steps; touch {name}; exec sleep 600"
        ready = {"command": ["test", "-e", name]}
        return shell(script, ready=ready, stop=["sh", "-c", f"echo stop {name} >> steps"], **keys)

    services = {"c": step("c", after="b"), "b": step("b", after=["a"]), "a": step("a")}
    assert outcome(Notes(tmp_path, services=services)) == ("pass", "")
    steps = (tmp_path / "steps").read_text().splitlines()
    assert steps[-6:] == ["start a", "start b", "start c", "stop c", "stop b", "stop a"]


WAITS = "echo warming up; exec sleep 600"
BAD_SERVICES = {
    "no line of its log matched `^up`; its log ends:\nwarming up": shell(WAITS, ready={"log": "^up", "timeout": 0.5}),
    "nothing listened on port": shell(f"{WAITS} ${{port}}", ready={"timeout": 0.3}),
    "its `ready` command exited with status 1": shell(WAITS, ready={"command": "false", "timeout": 0.5}),
    "service `bad` exited with status 0, and a service must run": shell("true", ready={"log": "up"}),
    "service `bad`: cannot run `no-such-program`": {"command": "no-such-program"},
    "service `good` was killed by signal 9": shell(
        "kill -9 $(cat good.pid); exec sleep 600", after="good", ready={"log": "never"}
    ),
    "the `stop` command of service `bad` exited with status 1": shell(WAITS, stop="false"),
}


@pytest.mark.parametrize("words", BAD_SERVICES)
def test_a_bad_service_is_an_error_that_names_it(tmp_path, words):
    good = shell(f"echo $$ > good.pid; {WAITS}", ready={"log": "warming"})
    status, said = outcome(Notes(tmp_path, services={"bad": BAD_SERVICES[words], "good": good}))
    assert status == "error"
    assert words in said


def test_a_listener_on_a_fixed_port_is_not_taken_for_the_service(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        status, said = outcome(Notes(tmp_path, services={"api": shell(WAITS, ready={"port": port})}))
    assert status == "error"
    assert f"port {port}, which is in use before it starts" in said


def test_trials_with_a_fixed_port_take_turns(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    api = {"command": [*API["command"][:-1], str(port)], "ready": {"http": f"http://127.0.0.1:{port}/health"}}
    notes = stack(tmp_path, {"api": api}).task(plan=[sql(STAR)])
    assert [trial["status"] for trial in notes.run("-n", 2, "-j", 2)["trials"]] == ["pass", "pass"]


def test_no_service_or_until_command_inherits_a_source(tmp_path, monkeypatch):
    monkeypatch.setenv("DB_FILE", str(tmp_path / "notes.db"))
    is_copy = ["sh", "-c", 'test "$DB_FILE" = "$0"', "${stores.db.path}"]
    services = {
        "user": shell(WAITS, env={"DB": "${stores.db.url}"}, ready={"command": is_copy, "timeout": 20}),
        "other": shell('echo "got [$DB_FILE]"; exec sleep 600', ready={"log": r"got \[\]", "timeout": 20}),
    }
    assert outcome(Notes(tmp_path, {"settle": {"until": {"command": is_copy}}}, services=services)) == ("pass", "")


def test_clean_stops_what_a_killed_run_left(tmp_path):
    script = "touch container-${instance}; echo up ${instance}; setsid sleep 600 & wait"
    services = {"containers": shell(script, stop=["rm", "container-${instance}"], ready={"log": "up ${instance}"})}
    notes = Notes(tmp_path, services=services).task(plan=[["touch", str(tmp_path / "running")], ["sleep", 600]])
    with notes.start("run") as run:
        wait_until((tmp_path / "running").exists)
        run.kill()
    assert list(tmp_path.glob("container-*"))

    assert "ran the `stop` command of service `containers`" in notes.command("clean").stdout
    assert list(tmp_path.glob("container-*")) == []
    wait_until(lambda: notes.leftovers() == [])


def test_the_recipe_for_a_git_repository(tmp_path):
    def git(*words):
        command = ["git", "-C", tmp_path / "repo", "-c", "user.name=T", "-c", "user.email=t@shop.example", *words]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    [recipe] = (
        yaml.safe_load(each) for each in blocks("docs/reference/suites/stacks.md", "yaml") if "git_state" in each
    )
    [script] = (each for each in blocks("docs/reference/suites/stacks.md", "python") if "git_state" in each)
    (tmp_path / "git_state.py").write_text(script)
    (tmp_path / "repo").mkdir()
    git("init", "-b", "main")
    git("commit", "--allow-empty", "-m", "First")
    servers = {"git": {"command": [*STACK, "git", "${stores.repo.path}"]}}
    notes = Notes(tmp_path, stores=recipe["stores"], servers=servers)
    commit = ["git", {"words": ["commit", "--allow-empty", "-m", "Fix the typo"]}]
    expect = [
        {"insert": "git.commits", "values": {"subject": "Fix the typo"}},
        {"update": "git.refs", "where": {"name": "refs/heads/main"}, "set": {"commit": {"any": True}}},
    ]
    notes.task("right", [commit], expect).task("extra", [commit, ["git", {"words": ["branch", "stray"]}]], expect)

    trials = notes.trials("-j", 2, expect=1)

    assert (trials["right"]["status"], trials["extra"]["status"]) == ("pass", "fail"), json.dumps(trials["right"])
    assert "refs/heads/stray" in messages(trials["extra"])
    assert git("log", "--all", "--format=%s") == "First\n"
