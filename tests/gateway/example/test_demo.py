"""The demo as a new user meets it: from a built wheel, outside the checkout."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from stateward.cli.trials.demo import write_example
from tests.docs.pages import blocks
from tests.support.commands import stateward

ROOT = Path(__file__).parents[3]


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(600)
def test_the_demo_from_a_wheel(tmp_path):
    uv = [sys.executable, "-m", "uv", "--quiet", "--no-config"]
    run(*uv, "build", "--wheel", "--out-dir", tmp_path, ROOT, cwd=tmp_path)
    run(*uv, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    [wheel] = tmp_path.glob("*.whl")
    install = ["pip", "install", "--python", "env", "--compile-bytecode", "-c", ROOT / "constraints.txt", wheel]
    run(*uv, *install, cwd=tmp_path)

    command = tmp_path / "env/bin/stateward"
    shown = run(command, "demo", "my démo", cwd=tmp_path)
    rows = [line.split() for line in shown.splitlines()]
    assert ["careful", "21/21", "100.0%", "100.0%", "100.0%"] in rows
    assert ["careless", "13/21", "61.9%", "85.7%", "28.6%"] in rows
    assert all(part in shown for part in blocks("docs/reference/running/results.md", "text")[0].split("...\n"))
    assert any("unsafe_retry" in each and textwrap.indent(each, "  ") in shown for each in blocks("README.md", "text"))

    careless = json.loads(run(command, "show", "last", "--json", cwd=tmp_path / "my démo"))
    paid_twice = next(trial for trial in careless["trials"] if trial["task"] == "refund-lost-reply")
    assert [effect["table"] for effect in paid_twice["effects"]].count("refunds") == 2
    assert not (tmp_path / "my démo/shop.db").exists()
    assert set(run(command, "--help", cwd=tmp_path).split()) >= {"run", "serve", "prove", "import", "clean"}

    shown = run(command, "demo", "--stack", cwd=tmp_path)
    rows = [line.split()[:2] for line in shown.splitlines()]
    assert ["careful", "4/4"] in rows
    assert ["careless", "2/4"] in rows
    assert "extra_effect  requests #pay:2: one more than expected" in shown


@pytest.mark.timeout(600)
def test_the_demos_tasks_are_sound(tmp_path):
    write_example(tmp_path)
    assert "7 tasks: 7 sound" in stateward("prove", "--warm", cwd=tmp_path, timeout=600).stdout


def test_the_demo_overwrites_nothing(tmp_path):
    (tmp_path / "server.py").write_text("mine")
    assert "already exists" in stateward("demo", ".", cwd=tmp_path, expect=2).stderr
    assert [file.name for file in tmp_path.iterdir()] == ["server.py"]

    write_example(tmp_path / "demo")
    (tmp_path / "demo/seed.sql").write_text("-- edited")
    write_example(tmp_path / "demo")
    assert (tmp_path / "demo/seed.sql").read_text() == "-- edited"
