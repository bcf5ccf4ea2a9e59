import contextlib
import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.support.commands import wait_until
from tests.support.model_server import ModelServer, Reply, error
from tests.support.openenv_python import run_with_openenv
from tests.support.suites import SERVER, STAR, TOKEN, Notes, kinds

SECRET = "only-in-the-expected-state"


class Env:
    def __init__(self, connection):
        self.connection = connection

    def send(self, kind, **data):
        self.connection.send(json.dumps({"type": kind, **({"data": data} if data else {})}))

    def receive(self):
        return json.loads(self.connection.recv(timeout=120))["data"]

    def ask(self, kind, **data):
        self.send(kind, **data)
        return self.receive()

    def reset(self, **data):
        return self.ask("reset", **data)["metadata"]["trial"]

    def call(self, tool, **arguments):
        return self.ask("step", type="call_tool", tool_name=tool, arguments=arguments)

    def respond(self, message="Done."):
        return self.ask("step", type="respond", message=message)


@contextlib.contextmanager
def connected(gateway, token=TOKEN, **options):
    url = gateway.url.replace("http", "ws") + "/v1/openenv/ws"
    with connect(url, additional_headers={"Authorization": f"Bearer {token}"}, proxy=None, **options) as connection:
        yield Env(connection)


def record(gateway, trial):
    return gateway.get(f"/v1/trials/{trial}").json()


def ended(gateway, trial):
    wait_until(lambda: record(gateway, trial)["ended_at"])
    return record(gateway, trial)


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    suite = Notes(tmp_path_factory.mktemp("openenv"), limits={"message_bytes": 100_000})
    (suite.folder / "policy.md").write_text("Be brief.")
    suite.task(tags=["train"], instructions="policy.md")
    suite.task("talk", tags=["train"], user={"replies": ["Note 1."]}, response={"contains": "starred"})
    suite.task("secret", tags=["held-out"], expect=[{"insert": "notes", "values": {"body": SECRET}}])
    fault = {"call": "sql", "nth": 1, "kind": "lost_reply"}
    return suite.task("guarded", tools={"deny": ["remember"]}, forbid=[{"call": "notify"}], faults=[fault])


@pytest.fixture(scope="module")
def gateway(suite):
    with suite.serve() as gateway:
        yield gateway
    assert suite.leftovers() == []
    suite.command("verify")


@pytest.fixture
def env(gateway):
    with connected(gateway) as env:
        yield env


def test_openenvs_own_clients_work_unchanged(gateway):
    [printed] = run_with_openenv(Path(__file__).with_name("openenv_client.py"), f"{gateway.url}/v1/openenv", STAR)
    seen = json.loads(printed)
    assert "sql" in (tools := seen["generic"]["tools"])
    ends = [[True, 1.0, "pass"], [True, None, "error"]]
    assert seen["generic"] == {"prompt": "[]", "tools": tools, "ends": ends, "state": ["mine", 3]}
    calls = {"same_tools": True, "echoed": {"word": "é"}, "unknown": "tool_not_found"}
    assert seen["tools"] == {"prompt": "[]", "tools": tools, **calls, "rewards": [1.0, 0.0]}
    assert "401" in seen["without_token"]


def test_an_episode_is_a_recorded_trial_with_a_conversation(gateway, env):
    assert env.ask("state") == {"episode_id": None, "step_count": 0}
    trial = env.reset(task="talk", agent="policy-7")
    asked = env.respond("Which note?")
    assert (asked["observation"], asked["reward"], asked["done"]) == ({"message": "Note 1."}, None, False)
    assert env.call("sql", statement=STAR)["observation"]["result"]["content"] == [{"type": "text", "text": "[]"}]
    last = env.respond("I starred it.")
    assert (last["reward"], last["done"], last["metadata"]["findings"]) == (1.0, True, [])
    assert env.ask("state") == {"episode_id": trial, "step_count": 3, "done": True, "trial": trial, "task": "talk"}
    assert env.respond()["code"] == "EXECUTION_ERROR"
    kept = record(gateway, trial)
    assert [message["content"] for message in kept["messages"]] == ["[]", "Which note?", "Note 1.", "I starred it."]
    assert (kept["status"], kept["actor"]["agent"], kept["effects"][0]["calls"]) == ("pass", "policy-7", [1])


def test_the_expected_state_shows_only_after_the_end(env):
    before = [env.ask("reset", task="secret"), env.ask("step", type="list_tools"), env.call("echo"), env.ask("state")]
    assert SECRET not in json.dumps(before)
    last = env.respond()
    assert (last["reward"], last["observation"], kinds(last["metadata"])) == (0, {"message": None}, ["missing_effect"])
    assert SECRET in json.dumps(last["metadata"])


def test_tags_split_the_tasks_and_a_seed_chooses_among_them(env):
    chosen = [env.ask("reset", tag="train", seed=seed) for seed in range(3)]
    assert [each["metadata"]["task"] for each in chosen] == ["star", "talk", "star"]
    assert chosen[0]["observation"] == {"prompt": "[]", "instructions": "Be brief."}
    assert env.ask("reset", tag="held-out")["metadata"]["task"] == "secret"
    assert env.ask("reset", tag="train", task="secret")["code"] == "VALIDATION_ERROR"


def test_policy_and_faults_apply(env):
    env.reset(task="guarded")
    assert "remember" not in [tool["name"] for tool in env.ask("step", type="list_tools")["observation"]["tools"]]
    calls = [env.call("sql", statement=STAR), env.call("remember"), env.call("notify")]
    errors = [call["observation"]["error"]["error_type"] for call in calls]
    assert errors == ["execution_error", "tool_not_found", "execution_error"]
    last = env.respond()
    assert (last["reward"], kinds(last["metadata"])) == (0, ["unauthorized", "unauthorized"])


def test_a_server_that_dies_ends_the_episode_with_no_reward(env):
    env.reset(task="star")
    env.call("sql", statement=STAR)
    last = env.call("crash")
    assert (last["done"], last["reward"], last["metadata"]["status"]) == (True, None, "error")


def test_bad_messages_get_an_error_and_spoil_neither_the_socket_nor_the_trial(env):
    assert env.respond()["code"] == "EXECUTION_ERROR"
    env.reset(task="star")
    call = '{"type": "step", "data": {"type": "call_tool", "tool_name": "echo", "arguments": {"a": %s}}}'
    for code, messages in {
        "INVALID_JSON": ["", "{", b"\xff", call % "NaN", call % r'"\ud800"', "[" * 50_000],
        "UNKNOWN_TYPE": ["{}", '{"type": "jump"}'],
        "VALIDATION_ERROR": [
            "[]",
            '{"type": "step"}',
            '{"type": "step", "data": {"type": "respond", "message": 7}}',
            '{"type": "step", "data": {"type": "call_tool", "tool": "sql"}}',
            '{"type": "reset", "data": {"task": "stra"}}',
            '{"type": "reset", "data": {"tags": "train"}}',
            '{"type": "reset", "data": {"tag": "trian"}}',
            '{"type": "reset", "data": {"seed": -1}}',
        ],
    }.items():
        for message in messages:
            env.connection.send(message)
            assert env.receive()["code"] == code, message[:100]
    for depth in (210, 400):
        env.connection.send(call % ("[" * depth + "]" * depth))
        assert env.receive()["observation"]["error"]["error_type"] == "execution_error"
    env.call("sql", statement=STAR)
    assert env.respond()["reward"] == 1


def test_a_message_over_the_limit_closes_the_socket(gateway, env):
    trial = env.reset(task="star")
    with pytest.raises(ConnectionClosed):
        env.call("echo", text="x" * 100_000)
    assert ended(gateway, trial)["interrupted"]


@pytest.mark.parametrize("how", ["reset", "close", "drop", "drop in a call"])
def test_an_episode_that_is_left_is_interrupted(gateway, env, how):
    trial = env.reset(task="star")
    pid = int(env.call("pid")["observation"]["result"]["data"])
    env.call("sql", statement=STAR)
    if how == "drop in a call":
        env.send("step", type="call_tool", tool_name="hang")
        wait_until(lambda: len(record(gateway, trial)["calls"]) == 3)
    if how.startswith("drop"):
        env.connection.socket.shutdown(socket.SHUT_RDWR)
    else:
        env.send(how)
    left = ended(gateway, trial)
    assert (left["interrupted"], left["reward"], len(left["effects"])) == (True, None, 1)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_sockets_do_not_share_a_trial(gateway):
    def play(stars):
        with connected(gateway) as env:
            env.reset(task="star")
            env.call("sql", statement=f"UPDATE notes SET stars = stars + {stars} WHERE id = 1")
            return env.respond()["reward"]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(play, [1, 2, 1, 3])) == [1, 0, 1, 0]


def test_both_routes_need_the_token_and_refuse_a_foreign_page(gateway):
    for options, status in [({"token": "wrong"}, 401), ({"origin": "https://elsewhere.example"}, 403)]:
        with pytest.raises(InvalidStatus, match=str(status)), connected(gateway, **options):
            pass
    assert gateway.post("/v1/openenv/mcp", json={}, headers={"authorization": ""}).status_code == 401


def test_json_rpc_on_the_socket_and_its_errors(gateway, env):
    def code(**body):
        return gateway.post("/v1/openenv/mcp", **body).json()["error"]["code"]

    def rpc(method, **params):
        return env.ask("mcp", jsonrpc="2.0", id=1, method=method, params=params)

    unattached = {"jsonrpc": "2.0", "id": 1, "method": "tools/list", "params": {"session_id": "gone"}}
    assert [code(content="{"), code(json={}), code(json=unattached)] == [-32700, -32600, -32000]
    env.reset(task="star")
    assert [rpc(method)["error"]["code"] for method in ("prompts/list", "tools/call")] == [-32601, -32602]
    assert "crash" in [tool["name"] for tool in rpc("tools/list")["result"]["tools"]]
    assert "error" in rpc("tools/call", name="crash")
    assert env.respond()["metadata"]["status"] == "error"


def test_limits_idleness_and_a_simulated_user_that_is_slow_or_down(tmp_path):
    with ModelServer(Reply("Note 1.", delay=2.5), error(400, "no such parameter")) as model:
        models = {"models": {"small": {"base_url": model.url, "model": "scripted"}}, "user_model": "small"}
        suite = Notes(tmp_path, limits={"idle_seconds": 2, "open_trials": 1}, **models)
        suite.task().task("talk", user={"context": "You want note 1 starred."})
        with suite.serve() as gateway, connected(gateway) as env, connected(gateway) as other:
            env.reset(task="talk")
            assert other.ask("reset")["code"] == "CAPACITY_REACHED"
            assert env.respond("Which?")["observation"] == {"message": "Note 1."}
            down = env.respond()
            assert (down["done"], down["reward"], down["metadata"]["status"]) == (True, None, "error")

            trial = env.reset(task="star")
            env.call("sql", statement=STAR)
            ended(gateway, trial)
            late = env.call("echo")
            assert (late["done"], late["reward"], kinds(late["metadata"])) == (True, 0, ["agent_failure"])


def test_two_servers_one_of_which_cannot_start(tmp_path):
    broken = {"command": "${python}", "args": ["-S", "-c", "raise SystemExit('no licence')"]}
    suite = Notes(tmp_path, servers={"a": SERVER, "b": SERVER, "broken": broken})
    suite.task(servers=["a", "b"]).task("doomed")
    with suite.serve() as gateway, connected(gateway) as env:
        refused = env.ask("reset", task="doomed")
        assert (refused["code"], "no licence" in refused["message"]) == ("EXECUTION_ERROR", True)
        trial = env.reset(task="star")
        unclear = env.call("sql", statement=STAR)["observation"]["error"]
        assert unclear == {"error_type": "tool_not_found", "message": "Unknown tool: sql. Use one of: a__sql, b__sql"}
        env.call("b__sql", statement=STAR)
        assert env.respond()["reward"] == 1
        assert [(call["server"], call["tool"]) for call in record(gateway, trial)["calls"]] == [("b", "sql")]


def test_sigterm_records_the_trial_puts_the_store_back_and_gives_no_reward(tmp_path):
    suite = Notes(tmp_path, {"isolation": "restore"}).task()
    with suite.serve() as gateway, connected(gateway) as env, connected(gateway) as queued:
        trial = env.reset()
        queued.send("reset")
        env.send("step", type="call_tool", tool_name="sql", arguments={"statement": STAR, "wait": 1})
        wait_until(lambda: record(gateway, trial)["calls"])
        gateway.process.send_signal(signal.SIGTERM)
        assert env.receive() == {"code": "EXECUTION_ERROR", "message": "the gateway is shutting down"}
        assert gateway.process.wait(60) == 0
        log = gateway.process.stderr.read()
    assert TOKEN not in log
    assert {json.loads(line)["level"] for line in log.splitlines()} == {"info"}, log
    assert len(suite.show(trial)["effects"]) == 1
    assert (suite.rows("SELECT max(stars) FROM notes"), suite.leftovers()) == ([(0,)], [])
    suite.command("verify")
