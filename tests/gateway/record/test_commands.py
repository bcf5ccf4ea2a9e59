import csv
import json
import shlex
import stat
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner

from stateward.cli.options import Time
from stateward.cli.records import audit, export, prune, verify
from stateward.record import pruning
from stateward.record.format.layout import Name
from stateward.record.verify.inspector import Inspector
from stateward.suite.config import Redaction
from stateward_checks.model.evidence import Change
from tests.support.commands import stateward
from tests.support.records import Clock, Draft, insert, make_home, write_run, write_trial


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_home(tmp_path / "home", clock=Clock(datetime(2025, 3, 2, 9, tzinfo=UTC)))


@pytest.fixture
def invoke(home):
    """In this process, which spares a start. The result's `return_value` is the exit status."""

    def invoke(module, *arguments):
        return CliRunner().invoke(module.command, [*arguments, "--home", str(home.folder)], standalone_mode=False)

    return invoke


def test_a_review_from_export_to_a_caught_edit(home, tmp_path):
    run = write_run(home, {"a": "pf"})
    stateward("export", "last", "-o", "out/run.bundle", "--home", home.folder, cwd=tmp_path)
    said = stateward("verify", "--home", home.folder, cwd=tmp_path).stdout.splitlines()
    assert (said[0], said[-1]) == ("intact: 2 trials and 1 run", f"public key: {home.layout.public_keys}")
    bundle = tmp_path / "out" / "run.bundle"
    assert stat.S_IMODE(bundle.stat().st_mode) == 0o600
    offline = ("verify", bundle, "--key", home.layout.public_keys, "--head", said[1].split()[1])
    stateward(*offline, cwd=tmp_path)
    bundle.write_bytes(bundle.read_bytes().replace(b'"4.99"', b'"9.99"'))
    assert (
        f"trial {home.trial_ids(run)[1]}, entry 10: it was edited" in stateward(*offline, cwd=tmp_path, expect=1).stdout
    )


def test_verify_says_when_a_bundle_is_checked_only_by_its_own_keys(home, invoke):
    invoke(export, write_trial(home), "-o", "b")
    assert "named by the bundle itself" in invoke(verify, "b").stdout
    assert invoke(verify, "b", "--head", "0" * 64).return_value == 1


def test_audit_for_a_person_and_for_a_program(home, invoke):
    trial = write_trial(home, subject="sam\x1b[2J")
    said = invoke(
        audit, "--table", "orders", "--key", "id=1001", "--since", "2025-03-02", "--until", "2025-03-02"
    ).stdout
    for part in [
        "update shop.orders #1001",
        "status: delivered → refunded",
        "by support for sam",
        trial,
        "shop.refund_order",
        "are intact",
    ]:
        assert part in said
    assert "\x1b" not in said
    assert "No recorded change" in invoke(audit, "--since", "1h").stdout
    answer = json.loads(invoke(audit, "--tool", "refund_order", "--agent", "support", "--limit", "1", "--json").stdout)
    assert (answer["intact"], answer["more"], answer["changes"][0]["calls"][0]["arguments"]["order_id"]) == (
        True,
        True,
        1001,
    )
    home.journal_file(trial).unlink()
    assert "may be incomplete" in invoke(audit, "--reindex").stdout


@pytest.mark.parametrize("what", [["last"], ["--since", "2025-03-01"]])
def test_a_bundle_answers_an_audit_as_its_home_does(home, invoke, tmp_path, what):
    write_run(home, {"a": "pf"})
    invoke(export, *what, "-o", "b")

    def answer(*arguments):
        return json.loads(invoke(audit, "--json", *arguments).stdout) | {"hints": None}

    for query in (["--calls"], ["--key", "id=1001"], ["--key", "refunded"], ["--mentions", "1001", "--limit", "2"]):
        assert answer("b", *query) == answer(*query)
        assert answer("b", *query)["changes"] + answer("b", *query)["calls"]
    bundle = tmp_path / "b"
    bundle.write_bytes(bundle.read_bytes().rpartition(b'{"file":"journal"')[0])
    assert "the bundle does not hold it" in invoke(audit, "b").stdout
    assert "is not a bundle" in str(invoke(audit, str(home.layout.chain)).exception)


def test_an_audit_of_a_bundle_says_that_it_cannot_find_redacted_values(home, invoke):
    draft = Draft(home, redaction=Redaction(("ssn",)))
    draft.call("read", {"ssn": "078-05-1120"})
    draft.finish()
    invoke(export, "last", "-o", "b")
    assert "are redacted" in invoke(audit, "b", "--mentions", "078-05-1120").stdout


@pytest.mark.parametrize("key", [["--key", "a=x,y, b-c=2=3"], ["--key", "a=x,y", "--key", "b-c=2=3"]])
def test_a_composite_key(home, invoke, key):
    draft = Draft(home)
    rows = [{"a": "x,y", "b-c": "2=3"}, {"a": "x,y", "b-c": "2"}]
    draft.change([Change("t", "insert", row, None, row) for row in rows])
    draft.finish()
    assert [each["key"] for each in json.loads(invoke(audit, *key, "--json").stdout)["changes"]] == rows[:1]


@pytest.mark.parametrize(
    ("text", "time"),
    [
        ("30d", "2026-03-01T12:00Z"),
        ("1.5 hours ago", "2026-03-31T10:30Z"),
        ("yesterday", "2026-03-30T00:00Z"),
        ("2026-03-01", "2026-03-01T00:00Z"),
        ("2026-03-01 14:30", "2026-03-01T14:30Z"),
        ("2026-03-01T14:30:00+01:00", "2026-03-01T13:30Z"),
    ],
)
def test_times(text, time):
    assert Time().read(text, datetime(2026, 3, 31, 12, tzinfo=UTC)) == datetime.fromisoformat(time)


@pytest.mark.parametrize(
    ("module", "arguments", "said"),
    [
        (audit, ["--key", "=42"], "id=42"),
        (audit, ["--key", "id=1,id=2"], "given twice"),
        (audit, ["--since", "soon"], "not a time"),
        (audit, ["--since", "99999y"], "not a time"),
        (audit, ["--since", "1d", "--until", "2d"], "later than"),
        (prune, ["--older-than", "6m"], "minutes or months"),
        (prune, ["--older-than", "30"], "not a time"),
        (prune, ["--older-than", "2999-01-01"], "in the future"),
        (export, ["last"], "name a file"),
        (export, ["last", "-o", "home/chain.jsonl"], "part of the records"),
        (export, ["nothing", "-o", "x"], "no run or trial"),
    ],
)
def test_bad_input(home, invoke, module, arguments, said):
    write_trial(home)
    assert said in str(invoke(module, *arguments).exception)
    assert invoke(verify).stdout.startswith("intact: 1 trial ")


def test_formulas_and_escapes_stay_text_in_csv(home, invoke, tmp_path):
    draft = Draft(home, agent="=1+1", task=" @SUM(A1)")
    draft.identify("-2+3")
    draft.call("+cmd", changes=[insert("\t=x", id=1, note='a,"b"\r\n=c'), insert("refunds", id=2)])
    invoke(export, draft.finish("fail", response="\r=A1\x1b[2J\ud800", cost=0.5), "-o", "out.csv")
    with (tmp_path / "out.csv").open(newline="") as stream:
        first, second = csv.DictReader(stream)
    assert [first[each] for each in ("agent", "task", "subject", "tools", "table")] == [
        "'=1+1",
        "' @SUM(A1)",
        "'-2+3",
        "'+cmd",
        "'\t=x",
    ]
    assert (first["response"], json.loads(first["after"])["note"]) == (r"\r=A1\x1b[2J\ud800", 'a,"b"\r\n=c')
    assert (first["cost"], second["cost"]) == ("0.5", "")


def test_jsonl_and_otlp(home, invoke):
    run = write_run(home, {"a": "pi"})
    trials = map(json.loads, invoke(export, run, "-o", "-", "--format", "jsonl").stdout.splitlines())
    assert [(each["status"], each["interrupted"]) for each in trials] == [("pass", False), ("error", True)]
    traces = json.loads(invoke(export, run, "-o", "-", "--format", "otlp").stdout)
    assert "tools/call refund_order" in [span["name"] for span in traces["resourceSpans"][0]["scopeSpans"][0]["spans"]]


@pytest.mark.parametrize("format_", ["bundle", "csv", "otlp"])
def test_a_damaged_record_is_exported_with_a_warning(home, invoke, format_):
    file = home.journal_file(write_trial(home))
    file.write_bytes(file.read_bytes().replace(b"sam", b"kim"))
    result = invoke(export, "last", "-o", "out", "--format", format_)
    assert (result.return_value, "entry 3: it was edited" in result.stderr) == (1, True)


@pytest.mark.parametrize("kept", [[0, 1, 2, 5], [0, 1, 2], []], ids=["lines-removed", "tail-cut", "emptied"])
def test_an_export_says_when_the_chain_has_lost_a_trial_of_the_run(home, invoke, kept):
    run = write_run(home, {"a": "pf"})
    links = home.layout.chain.read_bytes().splitlines(keepends=True)
    home.layout.chain.write_bytes(b"".join(links[number] for number in kept))
    result = invoke(export, run, "-o", "out.csv")
    assert (result.return_value, "the chain" in result.stderr) == (1, True)


def test_a_run_that_goes_on_during_an_export_is_not_damaged(home, invoke, monkeypatch):
    run = write_run(home, {"a": "p"}, close=False)
    draft, read_links = Draft(home, run=run), Inspector.links

    def links_and_then_the_end(inspector, raw_lines):
        yield from read_links(inspector, raw_lines)
        monkeypatch.setattr(Inspector, "links", read_links)
        draft.finish()
        home.close_run(run)

    monkeypatch.setattr(Inspector, "links", links_and_then_the_end)
    assert invoke(export, run, "-o", "out.csv").return_value == 0
    assert home.run(run).ended_at is not None


def test_the_trace_of_a_killed_trial_has_its_root_before_recovery(home, invoke):
    trial = write_trial(home)
    file = home.journal_file(trial)
    file.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:-2]))
    home.layout.chain.write_bytes(home.layout.chain.read_bytes().splitlines(keepends=True)[0])
    home.layout.marker(Name("journal", trial)).write_bytes(b"0")
    result = invoke(export, trial, "-o", "-", "--format", "otlp")
    spans = json.loads(result.stdout)["resourceSpans"][0]["scopeSpans"][0]["spans"]
    root = spans[-1]
    assert (result.return_value, root["name"], root["status"]["message"]) == (0, "trial refund-damaged", "interrupted")


def test_the_advice_after_an_export_can_be_pasted_into_a_shell(home, invoke):
    advice = invoke(export, write_trial(home), "-o", "my run.bundle").stderr.split("`")[1]
    assert invoke(verify, *shlex.split(advice)[2:]).return_value == 0


def test_audit_does_not_call_a_home_without_its_chain_intact(home, invoke):
    write_trial(home)
    home.layout.chain.unlink()
    answer = json.loads(invoke(audit, "--json").stdout)
    assert (answer["intact"], "missing or empty" in answer["problems"][0]) == (False, True)


def test_prune_keeps_a_run_that_is_between_two_trials(home):
    run = write_run(home, {"a": "p"}, close=False)
    with home.lock_run(run):
        assert pruning.prune(home, datetime.now(UTC)).runs == []
    assert pruning.prune(home, datetime.now(UTC)).runs == [run]


def test_prune(home, invoke):
    write_run(home, {"a": "pp"})
    write_trial(make_home(home.folder))
    assert invoke(prune, "--older-than", "90d", "--dry-run").stdout.startswith("would prune 2 trials and 1 run")
    assert invoke(prune, "--older-than", "90d").stdout.startswith("pruned 2 trials and 1 run")
    assert invoke(verify).stdout.startswith("intact: 1 trial and 0 runs; 2 trials pruned")
    assert "were pruned" in invoke(audit).stdout


def test_verify_as_json(home, invoke):
    trial = write_trial(home)
    said = json.loads(invoke(verify, "--json").stdout)
    assert (said["intact"], said["trials"], said["keys"]) == (True, 1, [home.keys.signer.public.decode()])
    home.journal_file(trial).unlink()
    done = invoke(verify, "--json", "--head", said["head"])
    said = json.loads(done.stdout)
    assert (done.return_value, said["intact"], len(said["problems"])) == (1, False, 1)
