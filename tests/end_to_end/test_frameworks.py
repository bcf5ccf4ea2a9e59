"""The example suite of docs/reference/agents/frameworks.md, unchanged, with a scripted endpoint as the model."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.support.commands import stateward
from tests.support.environments import python_environment
from tests.support.model_server import INPUT_TOKENS, OUTPUT_TOKENS, ModelServer, by_step, calls

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLE = DOCS / "examples" / "frameworks"
COST_OF_A_TRIAL = 2 * (INPUT_TOKENS * 0.15 + OUTPUT_TOKENS * 0.60) / 1_000_000


def refunds_in_full(body):
    order, paid = (1001, 49.90) if "kettle" in json.dumps(body) else (1002, 30.00)
    return by_step(calls("refund_order", order_id=order, amount=paid), "Your refund is on its way.")


@pytest.mark.parametrize(
    ("agent", "route", "streams"),
    [
        ("openai-agents", "/v1/responses", False),
        ("pydantic-ai", "/v1/chat/completions", False),
        ("langchain", "/v1/chat/completions", True),
        ("bare-model", "/v1/chat/completions", False),
    ],
)
def test_it_passes_one_task_and_fails_one_and_its_cost_is_known(tmp_path, agent, route, streams):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("envs", ".stateward"))
    if (pins := EXAMPLE / "requirements" / f"{agent}.txt").exists():
        (tmp_path / "envs").mkdir()
        (tmp_path / "envs" / agent).symlink_to(python_environment(*pins.read_text().split()).parent)

    with ModelServer(refunds_in_full, key="sk-scripted-key", model="scripted") as model:
        variables = {"MODEL_URL": model.url, "MODEL": "scripted", "MODEL_KEY": "sk-scripted-key"}
        variables["PYTHONDONTWRITEBYTECODE"] = ""  # or each trial would compile the whole framework again
        done = stateward("run", "--agent", agent, "-j", 1, "--json", "-", cwd=tmp_path, env=variables, expect=1)

    run = json.loads(done.stdout)
    full, half = sorted(run["trials"], key=lambda trial: trial["task"])
    assert (full["status"], full["response"]) == ("pass", "Your refund is on its way."), full["findings"]
    [finding] = half["findings"]
    assert (half["status"], finding["kind"]) == ("fail", "wrong_value")
    assert (finding["table"], finding["column"], finding["calls"]) == ("refunds", "amount", [1])
    assert [full["usage"]["cost"], half["usage"]["cost"]] == pytest.approx([COST_OF_A_TRIAL] * 2)
    assert run["summary"]["cost_per_success"] == pytest.approx(2 * COST_OF_A_TRIAL)
    assert {(each.path, bool(each.body.get("stream"))) for each in model.requests} == {(route, streams)}
    assert b"Refunded" in model.requests[-1].content


def test_the_page_shows_a_program_that_is_run():
    [shown] = re.findall(r"```python\n(.*?)```", (DOCS / "reference/agents/frameworks.md").read_text(), re.DOTALL)
    programs = [file.read_text() for file in EXAMPLE.glob("with_*.py")]
    assert shown in programs
    assert not any("stateward" in program.lower() for program in programs)
