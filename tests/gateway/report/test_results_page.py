import dataclasses
import re
from pathlib import Path

import pytest

from stateward.record.results import models
from stateward.report import run_comparison
from stateward_checks.model.findings import Finding
from stateward_checks.stats import significance

PAGE = Path(__file__).parents[3] / "docs/reference/running/results.md"


@pytest.mark.parametrize(
    "shape",
    [
        models.RunResult,
        models.TrialResult,
        models.CallResult,
        models.EffectResult,
        models.Provenance,
        models.StoreCoverage,
        Finding,
        run_comparison.RunComparison,
        run_comparison.Side,
        significance.Comparison,
    ],
)
def test_the_manual_names_every_field_of_the_json(shape):
    named = set(re.findall(r"`(?:summary\.)?(\w+)`", PAGE.read_text(encoding="utf-8")))
    assert {field.name for field in dataclasses.fields(shape)} <= named
