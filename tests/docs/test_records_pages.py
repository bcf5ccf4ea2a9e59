"""The commands of the audit trail's page, run in a shell, and the names on the OpenTelemetry page."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.docs.pages import ROOT, blocks
from tests.support.commands import stateward
from tests.support.environments import require
from tests.support.records import make_home, write_run, write_trial

PAGE = "docs/reference/records/records.md"


def shell(script, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "STATEWARD_HOME": "home"}
    done = subprocess.run(["sh", "-ec", script], cwd=folder, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def without_ids_and_times(text):
    return re.sub(r"[0-9a-f]{16,}|[\d-]+ [\d:]+ UTC", "", text)


def test_a_review_with_a_key_that_is_kept_elsewhere(tmp_path):
    require("openssl")
    review, make_key = blocks(PAGE, "sh")
    [prune] = blocks("docs/reference/records/privacy.md", "sh")
    key = shell(f'{make_key}echo "$STATEWARD_SIGNING_KEY"', tmp_path).strip()
    write_run(make_home(tmp_path / "home", {"STATEWARD_SIGNING_KEY": key}), {"a": "pf"})
    said = shell(make_key.splitlines(keepends=True)[-1] + review + prune, tmp_path)
    assert (said.count("intact: 2 trials and 1 run"), "\npruned 0 trials" in said) == (2, True)
    assert not (tmp_path / "home/signing.key").exists()


def test_the_answer_that_audit_gives(tmp_path):
    write_trial(make_home(tmp_path / "home"), task=None)
    said = stateward("audit", "--table", "orders", "--home", "home", cwd=tmp_path).stdout
    assert without_ids_and_times(said) == without_ids_and_times(blocks(PAGE, "text")[0])


def test_the_telemetry_page_names_every_attribute_and_no_other():
    pattern = r"(?:stateward|gen_ai|mcp|db|rpc|jsonrpc|network|enduser|error|otel)\.[a-z_.]+"
    source = "".join(file.read_text() for file in (ROOT / "gateway/stateward/record/telemetry").glob("*.py"))
    named = set(re.findall(f"`({pattern})`", (ROOT / "docs/reference/records/telemetry.md").read_text()))
    histograms = {f"mcp.{side}.operation.duration" for side in ("client", "server")}
    assert named == set(re.findall(f'"({pattern})"', source)) | histograms
