"""Under `warm`, nothing that a server holds for one trial's agent applies to the next one."""

import contextlib
import json

import httpx
import pytest

import stateward
from stateward.record.format.entries import Message
from stateward.relay.upstream.process import Log
from stateward.trial.environment.lasting_state import lasting_state
from tests.gateway.relay.agents import ACCEPT, MODERN
from tests.support.plan_agent import Client
from tests.support.suites import HERE, Notes

COMMAND = ["${python}", "-S", str(HERE / "session_server.py"), "${stores.db.path}"]
ASKS = {"elicitation": {}}


@pytest.fixture(autouse=True)
def no_wait_for_late_writes(monkeypatch):
    monkeypatch.setattr("stateward.trial.environment.warm_pool.QUIET_SECONDS", 0)


def load(folder, **server):
    Notes(folder, warm=True, servers={"notes": {"command": COMMAND, **server}}).task(expect=[])
    return stateward.Suite.load(folder / "stateward.yaml")


def attempt(suite, act):
    with suite.trial("star") as trial:
        seen = act(trial.mcp_servers["notes"]["url"])
        return trial.finish(), seen


def stateless(url, method, capabilities, **params):
    meta = {**MODERN, "io.modelcontextprotocol/clientCapabilities": capabilities}
    message = {"jsonrpc": "2.0", "id": 7, "method": method, "params": {**params, "_meta": meta}}
    return httpx.stream("POST", url, json=message, headers=ACCEPT, trust_env=False, verify=False, timeout=60)


def held_for_stateless(url, capabilities=None):
    with stateless(url, "tools/call", capabilities or {}, name="held") as reply:
        return json.loads(json.loads(reply.read())["result"]["content"][0]["text"])


def held_after_handshake(url):
    client = Client(url)
    client.request("initialize", protocolVersion="2025-11-25", capabilities=ASKS)
    return client.value("held")


def test_a_stdio_server_has_neither_the_capabilities_nor_the_subscriptions_of_the_last_agent(tmp_path):
    def listen(url):
        streams.enter_context(stateless(url, "subscriptions/listen", {}))
        return held_after_handshake(url)

    with load(tmp_path) as suite, contextlib.ExitStack() as streams:
        _, first = attempt(suite, listen)
        result, second = attempt(suite, held_for_stateless)
    assert (first["capabilities"], first["subscriptions"]) == (ASKS, [7])
    assert (second["capabilities"], second["subscriptions"], result.warm) == ({}, [], True)


def test_servers_start_afresh_after_a_message_whose_effect_would_last(tmp_path, caplog):
    acts = [
        lambda url: Client(url).request("resources/subscribe", uri="note://one"),
        lambda url: Client(url).call("add_tools"),
        lambda url: Client(url).call("sql", statement="PRAGMA query_only = 1"),
        Client,
        Client,
    ]
    with load(tmp_path) as suite:
        assert [attempt(suite, act)[0].warm for act in acts] == [False] * 4 + [True]
    assert caplog.text.count("servers start afresh despite `warm`") == 3


def test_a_server_that_takes_one_handshake_gets_the_agents(tmp_path, caplog):
    def greet(url):
        hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize"}
        params = {"protocolVersion": "2025-11-25", "capabilities": ASKS}
        httpx.post(url, json={**hello, "params": params}, headers=ACCEPT, trust_env=False, verify=False)
        return Client(url).value("held")["capabilities"]

    with load(tmp_path, env={"ONE_HANDSHAKE": "1"}) as suite:
        assert attempt(suite, greet)[1] == ASKS
    assert "server `notes` takes one handshake only" in caplog.text


def test_a_trial_is_an_error_if_the_server_did_not_learn_that_it_may_ask_the_agent(tmp_path):
    with load(tmp_path) as suite:
        result, held = attempt(suite, lambda url: held_for_stateless(url, ASKS))
    assert (held["capabilities"], result.status) == ({}, "error")
    assert "did not learn that the agent takes its requests" in result.findings[0].message


def test_a_session_over_http_ends_with_its_trial(tmp_path):
    with load(tmp_path, command=[*COMMAND, "${port}"], url="http://127.0.0.1:${port}/mcp") as suite:
        attempt(suite, Client)
        result, held = attempt(suite, lambda url: Client(url).value("held"))
    assert (len(held["sessions"]), result.warm) == (1, True)


def test_no_part_of_a_log_line_that_one_trial_began_is_in_the_next_ones_record():
    log = Log(echo=False)
    log.add(b"first trial\nits token is abc")
    log.clear()
    log.add(b"def")
    log.clear()
    log.add(b"ghi\nsecond trial\n")
    assert log.take() == "second trial\n"


@pytest.mark.parametrize(
    ("text", "lasts"),
    [
        ("begin", True),
        ("SELECT 1; /* then */ START TRANSACTION", True),
        ("-- first\nSET search_path TO other", True),
        ("SET @a := 1", True),
        ("SET SESSION TRANSACTION READ ONLY", True),
        ("CREATE TEMPORARY TABLE items (id int)", True),
        ("SELECT set_config('role', 'guest', false)", True),
        ("ATTACH 'other.db' AS other", True),
        ("USE other;", True),
        ("PRAGMA table_info(items)", False),
        ("UPDATE items\nSET name = 'begin'", False),
        ("Set up a meeting; use the large room; begin at nine", False),
    ],
)
def test_sql_that_stays_with_a_connection(text, lasts):
    request = json.dumps({"params": {"arguments": {"statements": [text]}}})
    message = Message(server="notes", sender="agent", method="tools/call", text=request)
    assert bool(lasting_state(message, has_sql=True)) == lasts
    assert lasting_state(message, has_sql=False) is None
