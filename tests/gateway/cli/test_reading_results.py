"""`list`, `show`, `compare` and `report`, as commands."""

import json
import os
import subprocess
from types import SimpleNamespace

import pytest

from tests.support.commands import STATEWARD, stateward
from tests.support.hostile_records import write_hostile_run
from tests.support.records import make_home, write_run, write_trial


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    home = make_home(tmp_path_factory.mktemp("results") / "home")
    return SimpleNamespace(
        home=home,
        hostile=write_hostile_run(home)[0],
        loose=write_trial(home, task=None),
        good=write_run(home, {"refund": "p" * 6, "cancel": "p" * 6}, agent_version="v1"),
        broken=write_run(home, {"refund": "e" * 6, "cancel": "p" * 6}),
        bad=write_run(home, {"refund": "f" * 6, "cancel": "p" * 6}, agent_version="v2"),
    )


@pytest.fixture
def ask(records, tmp_path):
    return lambda *arguments, **options: stateward(*arguments, "--home", records.home.folder, cwd=tmp_path, **options)


def test_list_gives_runs_newest_first_and_the_trials_outside_them(records, ask):
    text = ask("list", env={"COLUMNS": "40"}).stdout
    assert text.replace("\n", "").isprintable()
    firsts = [line.split()[0] for line in text.splitlines() if line]
    assert firsts == ["run", records.bad, records.broken, records.good, records.hostile, "trial", records.loose]


def test_list_of_a_run_gives_its_trials_and_says_when_there_are_more(records, ask):
    listed = json.loads(ask("list", "last", "-n", 2, "--json").stdout)
    assert [(trial["run"], trial["attempt"]) for trial in listed["trials"]] == [(records.bad, 6), (records.bad, 5)]
    assert listed["more"]


def test_list_of_an_empty_home_says_so_and_creates_nothing(tmp_path):
    done = stateward("list", "--home", "home", cwd=tmp_path)
    assert (done.stdout, "no records" in done.stderr, list(tmp_path.iterdir())) == ("", True, [])


def test_show_takes_last_or_a_prefix_and_gives_json(records, ask):
    run = json.loads(ask("show", "last", "--json").stdout)
    assert (run["id"], run["summary"]["pass_at_1"]) == (records.bad, 0.5)
    text = ask("show", run["trials"][-1]["id"][:8], env={"COLUMNS": "30"}).stdout
    assert "refunds #9: amount is 4.99, expected 49.90 (call 2, refund_order)" in text
    assert "\x1b" not in text


def test_a_run_of_one_trial_is_shown_whole_even_on_an_ascii_terminal(records, ask):
    text = ask("show", records.hostile, env={"PYTHONIOENCODING": "ascii"}).stdout
    assert all(part in text for part in ("0 of 1 trial passed", "The agent said", "[bold red]"))


def test_compare_exits_1_for_a_regression_and_writes_json(records, ask, tmp_path):
    done = ask("compare", records.good, "last", "--json", "out/comparison.json", expect=1)
    assert all(part in done.stdout for part in ("Regression", "refund  6/6  →  0/6", "agent version: v1 → v2"))
    summary = json.loads((tmp_path / "out/comparison.json").read_text())["summary"]
    assert (summary["difference"], [each["task"] for each in summary["broke"]]) == (-0.5, ["refund"])


def test_compare_exits_0_for_an_improvement_and_3_when_errors_leave_it_open(records, ask):
    assert json.loads(ask("compare", "last", records.good, "--json", "-").stdout)["summary"]["outcome"] == "improved"
    assert "Inconclusive" in ask("compare", records.good, records.broken, expect=3).stdout


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("compare {good} {bad}", 1),
        ("compare {good} {broken} --json -", 3),
        ("verify", 0),
        ("export {good} -o -", 0),
    ],
)
def test_a_reader_that_leaves_early_does_not_change_the_exit_status(records, line, status):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*STATEWARD, *line.format(**vars(records)).split(), "--home", records.home.folder]
    done = subprocess.run(command, stdout=writer, stderr=writer, check=False)
    os.close(writer)
    assert done.returncode == status


def test_a_closed_stdout_does_not_change_the_exit_status(records):
    command = ["sh", "-c", '"$@" >&-', "sh", *STATEWARD, "verify", "--home", records.home.folder]
    done = subprocess.run(command, stderr=subprocess.PIPE, check=False)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_full_disk_behind_stdout_is_one_plain_error(records):
    command = ["sh", "-c", '"$@" >/dev/full', "sh", *STATEWARD, "verify", "--home", records.home.folder]
    done = subprocess.run(command, stderr=subprocess.PIPE, check=False)
    assert (done.returncode, done.stderr) == (2, b"error: [Errno 28] No space left on device\n")


def test_bad_references_and_files_are_usage_errors(records, ask):
    assert "no run or trial `nothing`" in ask("show", "nothing", expect=2).stderr
    assert "is a trial" in ask("compare", records.good, records.loose, expect=2).stderr
    assert "cannot be written" in ask("report", "last", "--html", ".", expect=2).stderr


@pytest.mark.parametrize("line", ["audit -c typo/stateward.yaml", "prune --older-than 1d -c .", "wrap -c . -- cat"])
def test_a_suite_that_is_not_there_does_not_lead_to_another_home(tmp_path, line):
    done = stateward(*line.split(), cwd=tmp_path, env={"XDG_DATA_HOME": str(tmp_path)}, expect=2)
    assert ("there is no" in done.stderr, list(tmp_path.iterdir())) == (True, [])


@pytest.mark.parametrize("suite", ["gone", "gone/stateward.yaml"])
def test_records_stay_readable_when_their_suite_is_gone(tmp_path, suite):
    trial = write_trial(make_home(tmp_path / "gone/.stateward"))
    assert trial in stateward("list", "-c", suite, cwd=tmp_path, env={"XDG_DATA_HOME": str(tmp_path)}).stdout
