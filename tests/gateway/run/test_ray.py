"""`run --ray`, on real clusters."""

import contextlib
import json
import secrets
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.docs.pages import blocks
from tests.gateway.record.test_telemetry import collector  # noqa: F401
from tests.gateway.trial.test_services import job, stack
from tests.support.commands import wait_until
from tests.support.model_server import ModelServer
from tests.support.ray_nodes import Cluster, free_port
from tests.support.suites import HERE, STAR, Notes, sql

# Before it follows its plan, the agent says what it sees. On the node named by STALL_ON it then writes, and hangs.
AGENT = """
import json, os, pathlib, sys, time
sys.path.insert(0, sys.argv[1])
import plan_agent

node, suite = os.environ.get("NODE"), pathlib.Path(__file__).parent
seen = {"node": node, "suite": str(suite), "files": sorted(os.listdir(suite)), "environment": dict(os.environ)}
pathlib.Path(sys.argv[2], f"{os.getpid()}.new").write_text(json.dumps(seen))
os.rename(f"{sys.argv[2]}/{os.getpid()}.new", f"{sys.argv[2]}/{os.getpid()}.json")
if os.environ["STALL_ON"] == node:
    plan_agent.Client(os.environ["STATEWARD_MCP_URL"]).call("sql", statement="UPDATE notes SET stars = 9")
    pathlib.Path(sys.argv[2], "stalled").touch()
    time.sleep(600)
plan_agent.main()
"""


class Watched(Notes):
    def __init__(self, folder, store=None, **settings):
        self.reports = folder / "reports"
        self.reports.mkdir()
        command = ["${python}", "-S", "${suite}/agent.py", str(HERE), str(self.reports)]
        agent = {"command": command, "env": {"STALL_ON": "${env.STALL_ON:-nowhere}"}}
        super().__init__(folder / "suite", store, **{"agents": {"plan": agent}, **settings})
        (self.folder / "agent.py").write_text(AGENT)

    def seen(self):
        return [json.loads(file.read_text()) for file in self.reports.glob("*.json")]

    def wait_for_stall(self, process):
        wait_until(lambda: (self.reports / "stalled").exists() or process.poll() is not None, 180)
        assert process.poll() is None, process.communicate()


@pytest.fixture(scope="module")
def cluster():
    with contextlib.closing(Cluster()) as cluster:
        cluster.start_head()
        yield cluster


@contextlib.contextmanager
def started(suite, *arguments, env):
    with suite.start("run", *arguments, env=env) as process:
        try:
            yield process
        finally:
            process.kill()


def outcomes(run):
    return [(each["task"], each["attempt"], each["status"], each["effects"]) for each in run["trials"]]


@pytest.mark.timeout(600)
def test_a_node_that_dies_midway_changes_no_total(cluster, tmp_path, collector):  # noqa: F811
    suite = Watched(tmp_path, redact=["password"])
    suite.task(plan={"2": [sql(STAR), sql(STAR)], "*": [["echo", {"password": "open-sesame"}], sql(STAR)]})
    reference = [{"call": "sql", "arguments": {"statement": STAR}}]
    suite.task("like-the-reference", plan=[sql(STAR)], expect="reference", reference=reference)
    (suite.folder / ".git").mkdir()
    (suite.folder / ".gitignore").write_text("*.db\n")
    doomed = cluster.join("doomed")
    environment = {
        **cluster.environment,
        "STALL_ON": "doomed",
        "STATEWARD_SIGNING_KEY": secrets.token_hex(32),
        "UNRELATED": "stays here",
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
    }
    with started(suite, "--ray", cluster.address, "-n", 3, "-j", 2, "--json", "-", env=environment) as process:
        suite.wait_for_stall(process)
        assert doomed.leftovers()
        doomed.kill_ray()
        output, errors = process.communicate(timeout=480)
    assert process.returncode == 1, errors
    run, seen = json.loads(output), suite.seen()

    local = suite.run("-n", 3, expect=1)
    assert (run["summary"]["trials"], run["summary"]["passed"]) == (6, 5)
    assert (run["summary"], outcomes(run)) == (local["summary"], outcomes(local))
    assert sorted(each["node"] for each in seen) == ["doomed"] + ["head"] * 6
    assert "a worker was lost" in errors
    suite.command("verify")
    wait_until(lambda: not doomed.leftovers() and not cluster.nodes[0].leftovers())

    for each in seen:
        assert Path(each["suite"]).is_relative_to(cluster.folder / each["node"])
        assert each["files"] == [".gitignore", "agent.py", "notes.db", "stateward.yaml", "tasks"]
        assert not {"UNRELATED", "RAY_AUTH_TOKEN"} & each["environment"].keys()
    here, there = (next(t for t in each["trials"] if t["task"] == "star")["calls"][0] for each in (local, run))
    assert here["arguments"] == there["arguments"] != {"password": "open-sesame"}
    assert len([span for span in collector.spans if not span.parent_span_id]) == 6


def test_an_interrupted_run_keeps_its_trial_and_goes_on_up_to_a_spending_cap(cluster, tmp_path):
    suite = Watched(tmp_path).task(plan=[sql(STAR), ["usage", {"cost": 0.4}]])
    on_ray = ("--ray", cluster.address, "-j", 1)
    with started(suite, *on_ray, "-n", 5, env={**cluster.environment, "STALL_ON": "head"}) as process:
        suite.wait_for_stall(process)
        process.send_signal(signal.SIGTERM)
        _, errors = process.communicate(timeout=240)
    assert (process.returncode, "run --resume" in errors) == (130, True), errors
    assert cluster.nodes[0].leftovers() == suite.leftovers() == []

    run = suite.run(*on_ray, "--resume", "last", "--max-cost", 1, env=cluster.environment, expect=3)
    assert ([trial["attempt"] for trial in run["trials"]], "spending cap" in run["stopped"]) == ([1, 2, 3], True)
    [interrupted] = run["interrupted"]
    assert suite.show(interrupted)["effects"][0]["table"] == "notes"
    suite.command("verify")


def test_the_ray_pages_example(cluster, tmp_path):
    [example] = [block for block in blocks("docs/reference/running/ray.md", "sh") if "--ray" in block]
    _, _, *options, _ = example.split()
    suite = Notes(tmp_path).task(plan=[sql(STAR)])
    run = suite.run(*options, cluster.address, env=cluster.environment, expect=0)
    assert [trial["attempt"] for trial in run["trials"]] == list(range(1, 21))


def test_a_worker_starts_the_services_in_a_closed_network(cluster, tmp_path):
    suite = stack(tmp_path, network="closed").task(plan=[job(STAR, 0.2)])
    run = suite.run("--ray", cluster.address, "-j", 1, env=cluster.environment, expect=0)
    assert [trial["status"] for trial in run["trials"]] == ["pass"]
    assert cluster.nodes[0].leftovers() == []


def test_a_rejected_key_stops_the_run(cluster, tmp_path):
    with ModelServer("Done.", key="the-right-key") as model:
        models = {"judge": {"base_url": model.url, "model": "scripted", "api_key": "${env.JUDGE_KEY}"}}
        suite = Watched(tmp_path, models=models, judge_model="judge").task(plan=[sql(STAR)], rubrics=["It is polite."])
        environment = {**cluster.environment, "JUDGE_KEY": "a-wrong-key"}
        done = suite.command("run", "--ray", cluster.address, "-n", 5, "-j", 1, env=environment, expect=3)
    assert [request.headers["authorization"] for request in model.requests] == ["Bearer a-wrong-key"]
    assert ("401" in done.stderr, "a-wrong-key" in done.stderr) == (True, False)


def test_a_worker_with_another_baseline_makes_no_attempt(cluster, tmp_path):
    # A worker gets the suite's folder at a path of its own.
    suite = Watched(tmp_path, {"setup": ["INSERT INTO log VALUES ('${suite}')"]}).task(plan=[sql(STAR)])
    as_in_a_ray_job = {**cluster.environment, "RAY_ADDRESS": cluster.address}
    done = suite.command("run", "--ray", "auto", env=as_in_a_ray_job, expect=3)
    assert "store `db` starts from another state on a worker" in done.stderr
    assert suite.seen() == cluster.nodes[0].leftovers() == []


def test_a_local_cluster_keeps_to_loopback_and_never_has_the_signing_key(tmp_path):
    suite, key = Watched(tmp_path).task(plan=[sql(STAR)]), secrets.token_hex(32)
    environment = {"NODE": "here", "STALL_ON": "here", "STATEWARD_SIGNING_KEY": key}
    with started(suite, "--ray", "local", "--json", "-", env=environment) as process:
        suite.wait_for_stall(process)
        family = psutil.Process(process.pid).children(recursive=True)
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                assert key.encode() not in Path(f"/proc/{member.pid}/environ").read_bytes()
                assert "dashboard.py" not in " ".join(member.cmdline())
                assert all(each.laddr.ip.endswith("127.0.0.1") for each in member.net_connections("tcp"))
        assert {"raylet", "gcs_server"} <= {member.name() for member in family}
        [agent] = suite.reports.glob("*.json")
        psutil.Process(int(agent.stem)).kill()
        output, errors = process.communicate(timeout=240)
    assert process.returncode == 1, errors
    assert "agent_failure" in [finding["kind"] for finding in json.loads(output)["trials"][0]["findings"]]
    assert suite.seen()[0]["suite"] == str(suite.folder)
    wait_until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in family))
    suite.command("verify")


def test_trials_on_a_source_stay_with_the_driver(tmp_path):
    suite = Watched(tmp_path, {"isolation": "restore"}).task(plan=[sql(STAR)])
    before = suite.rows()
    done = suite.command("run", "--ray", "local", "-n", 3, "-j", 3)
    assert "one at a time, and not on Ray" in done.stderr
    assert (len(suite.seen()), suite.rows()) == (3, before)


def test_a_bad_address_is_named(tmp_path):
    suite, unused = Notes(tmp_path).task(), f"127.0.0.1:{free_port()}"
    assert "HOST:PORT, not `ray://x:1`" in suite.command("run", "--ray", "ray://x:1", expect=2).stderr
    assert f"no Ray cluster answers at {unused}" in suite.command("run", "--ray", unused, expect=3).stderr


def test_a_missing_extra_is_named(monkeypatch):
    from stateward.run.ray.runner import check_address
    from stateward_checks.model.errors import SuiteError

    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(SuiteError, match="`ray` extra"):
        check_address("local")
