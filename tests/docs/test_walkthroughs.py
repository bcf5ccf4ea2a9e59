"""The first-verdict page and the Python page, followed with their own blocks on the demo's server and agent."""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from stateward.example import agent as demo_agent
from tests.docs.pages import ROOT, blocks
from tests.support.commands import stateward, wait_until
from tests.support.databases.postgres import postgres  # noqa: F401
from tests.support.plan_agent import Client
from tests.support.suites import STAR, TOKEN, Notes, serving

EXAMPLE = Path(demo_agent.__file__).parent
STARTED, TASK, DEPLOYED = blocks("docs/guides/first-verdict.md", "yaml")


@pytest.fixture
def shop(postgres):  # noqa: F811
    for script in (EXAMPLE / "schema.sql", ROOT / "deploy/example/identities.sql", EXAMPLE / "seed.sql"):
        postgres.execute(script.read_text())
    before = postgres.dump()
    yield postgres
    assert postgres.dump() == before


def test_a_server_that_stateward_starts(tmp_path, shop):
    (tmp_path / "stateward.yaml").write_text(STARTED)
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/refund.yaml").write_text(TASK.replace("prompt: ", "prompt: I am sam@example.com. "))
    (tmp_path / "server.py").write_text(
        "import os\nfrom stateward.example.server import main\nmain(os.environ['DATABASE_URL'])"
    )
    (tmp_path / "agent.py").write_text("from stateward.example.agent import main\nmain('careful')")
    env = {"SHOP_URL": shop.url, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def command(*arguments, expect=0):
        return stateward(*arguments, cwd=tmp_path, env=env, expect=expect).stdout

    assert "✓ server shop" in command("doctor")
    assert "amount=49.90" in command("run", expect=1)
    assert "+ amount: 49.90" in command("show", "last")
    command("accept", "last", "--as", "refund-damaged")
    (tmp_path / "tasks/refund.yaml").unlink()
    assert json.loads(command("run", "--json", "-"))["summary"]["passed"] == 1


class DeployedAgent(BaseHTTPRequestHandler):
    """It keeps one MCP session for its whole life, as a production agent does."""

    def do_POST(self):
        prompt = self.rfile.read(int(self.headers["content-length"])).decode()
        answer = demo_agent.careful(self.server.desk, prompt).encode()
        self.send_response(200)
        self.send_header("content-length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def deployed_desk(database_url):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([sys.executable, EXAMPLE / "server.py", database_url, f"127.0.0.1:{port}"]) as server:
        try:
            wait_until(listens)
            yield f"http://127.0.0.1:{port}/mcp"
        finally:
            server.kill()


def test_a_deployed_server_and_agent_and_then_a_review(tmp_path, shop):
    (tmp_path / "stateward.yaml").write_text(DEPLOYED.replace("restore}", "restore, ignore: [access_log]}"))
    (tmp_path / "tasks").mkdir()
    shutil.copy(EXAMPLE / "tasks/refund-damaged.yaml", tmp_path / "tasks")
    shutil.copy(EXAMPLE / "checks.py", tmp_path)
    with deployed_desk(shop.url) as desk, ThreadingHTTPServer(("127.0.0.1", 0), DeployedAgent) as agent:
        env = {"SHOP_URL": shop.url, "SHOP_MCP_URL": desk, "AGENT_URL": f"http://127.0.0.1:{agent.server_port}"}
        with serving(tmp_path, env=env) as gateway:
            agent.desk = demo_agent.Client(f"{gateway.url}/mcp/shop")
            threading.Thread(target=agent.serve_forever, daemon=True).start()
            gate = ["--gateway", gateway.url, "-n", 20, "--min-pass-rate", 0.95, "--json", "-"]
            run = json.loads(stateward("run", *gate, cwd=tmp_path, env={**env, "STATEWARD_TOKEN": TOKEN}).stdout)
            agent.shutdown()
    assert run["summary"]["passed"] == 20
    audit = stateward("audit", "--table", "orders", "--key", "id=1001", "--since", "30d", "--json", cwd=tmp_path)
    assert [change["agent"] for change in json.loads(audit.stdout)["changes"]] == ["deployed"] * 20
    stateward("verify", cwd=tmp_path)


def star(_prompt, servers):
    Client(servers["notes"]["url"]).call("sql", statement=STAR)
    return "Done."


def test_the_python_page(tmp_path, monkeypatch):
    monkeypatch.chdir(Notes(tmp_path).task("refund-damaged").folder)
    library, plugin = blocks("docs/reference/agents/python.md", "python")

    names = {"my_agent": lambda *given: asyncio.to_thread(star, *given)}
    exec("async def main():\n" + "".join(f"    {line}\n" for line in [*library.splitlines(), "return result"]), names)
    assert asyncio.run(names["main"]()).passed

    (tmp_path / "test_page.py").write_text(f"from tests.docs.test_walkthroughs import star as my_agent\n{plugin}")
    command = [sys.executable, "-m", "pytest", "-o", f"pythonpath={ROOT}", "--stateward-repeats", "2"]
    assert "2 passed" in subprocess.run(command, capture_output=True, text=True, check=False).stdout
