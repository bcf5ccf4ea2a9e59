"""The examples of the pages on running, `serve` and OpenEnv. Only their addresses are changed."""

import json
import os
import subprocess
import sys
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml

from stateward.cli.trials.demo import write_example
from tests.docs.pages import blocks
from tests.support.environments import require
from tests.support.openenv_python import run_with_openenv
from tests.support.plan_agent import Client
from tests.support.suites import AGENT, HERE, STAR, TOKEN, Notes, serving, sql

GATEWAY, CHAT = "http://127.0.0.1:8765", "http://127.0.0.1:9000"
ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "STATEWARD_TOKEN": TOKEN,
    "no_proxy": "127.0.0.1",
}


def run(command, folder, stdin=""):
    environment = {**os.environ, **ENVIRONMENT}
    done = subprocess.run(
        command, cwd=folder, env=environment, input=stdin, capture_output=True, text=True, timeout=180, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def shell(script, folder):
    return run(["bash", "-eo", "pipefail", "-c", script], folder)


def example(page, language, words):
    [block] = [block for block in blocks(f"docs/reference/{page}.md", language) if words in block]
    return block


def moved(text, old, new):
    assert old in text
    return text.replace(old, new)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    write_example(folder)
    task = folder / "tasks/refund-damaged.yaml"
    task.write_text(moved(task.read_text(), "tags: [", "tags: [train, "))
    return folder


@pytest.fixture(scope="module")
def gateway(demo):
    with serving(demo) as gateway:
        yield gateway


def test_the_openenv_page(gateway):
    generic, typed = (
        moved(block, GATEWAY, gateway.url) for block in blocks("docs/reference/agents/openenv.md", "python")
    )
    body = textwrap.indent(f"{typed}print(order['id'], last.done, last.reward)\n", "    ")
    first, second = run_with_openenv("-c", f"{generic}import asyncio\nasync def main():\n{body}asyncio.run(main())")
    assert first.startswith("True 0.0 {")
    assert "'kind': 'missing_effect'" in first
    assert second == "1001 True 0.0"


def test_a_trial_through_curl(demo, gateway):
    require("curl")
    require("jq")
    script = moved(example("serving/serve", "sh", "api()"), GATEWAY, gateway.url)
    prompt = yaml.safe_load((demo / "tasks/refund-damaged.yaml").read_text())["prompt"]
    agent = f"from stateward.example.agent import *; careful(Client('{gateway.url}/mcp/desk'), '{prompt}')"
    assert shell(moved(script, "# ... send", f'python -c "{agent}" #'), demo) == '"pass"\n'


class Chat(BaseHTTPRequestHandler):
    def do_POST(self):
        [(tool, arguments)] = json.loads(self.rfile.read(int(self.headers["content-length"])))
        Client(self.server.fixed_url).call(tool, **arguments)
        self.send_response(200)
        self.end_headers()


def test_repeating_against_a_deployed_agent(tmp_path):
    require("curl")
    with ThreadingHTTPServer(("127.0.0.1", 0), Chat) as agent:
        entry = moved(example("serving/serve", "yaml", "deployed"), CHAT, f"http://127.0.0.1:{agent.server_port}")
        suite = Notes(tmp_path, **yaml.safe_load(entry)).task(plan=[sql(STAR)])
        with suite.serve() as gateway:
            agent.fixed_url = f"{gateway.url}/mcp/notes"
            threading.Thread(target=agent.serve_forever, daemon=True).start()
            shell(moved(example("serving/serve", "sh", "--gateway"), GATEWAY, gateway.url), tmp_path)
            agent.shutdown()
    assert suite.show("last")["summary"]["passed"] == 20


def test_wrap_in_a_clients_config(tmp_path):
    entry = json.loads(example("serving/serve", "json", "wrap"))["mcpServers"]["shop"]
    suite = Notes(tmp_path)
    server = (HERE / "notes_server.py").read_text()
    (tmp_path / "server.py").write_text(moved(server, "sys.argv[1]", "'notes.db'"))
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "notify"}}
    assert "sent" in run([entry["command"], *entry["args"]], tmp_path, stdin=json.dumps(call) + "\n")
    assert [(call["server"], call["tool"]) for call in suite.show("last")["calls"]] == [("shop", "notify")]


def test_running_and_resuming(tmp_path):
    suite = Notes(tmp_path, agents={"support": AGENT}).task(plan=[sql(STAR)])
    shell(example("running/running", "sh", "--junit") + example("running/running", "sh", "--resume"), tmp_path)
    made = json.loads((tmp_path / "run.json").read_text())
    assert (made["summary"]["passed"], (tmp_path / "run.xml").exists()) == (20, True)
    assert suite.show("last")["trials"] == made["trials"]
