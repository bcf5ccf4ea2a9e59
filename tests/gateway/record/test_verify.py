import base64
import json
import random
import shutil
from datetime import datetime

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from stateward.record.format import lines
from stateward.record.format.keys import read_public_keys
from stateward.record.format.layout import Name
from stateward.record.verify.bundle import verify_bundle, write_bundle
from stateward.record.verify.verify import verify_home, verify_trial
from stateward_checks.model.errors import SuiteError
from tests.support.records import Draft, make_home, write_run, write_trial


@pytest.fixture
def run(home):
    write_trial(home)
    run = write_run(home, {"a": "pf"})
    home.add_note(home.trial_ids(run)[0], "kim", "seen")
    return run


@pytest.fixture
def trial(home, run):
    return home.trial_ids(run)[1]


def bundle_of(home, kind, id_):
    file = home.folder.parent / "out.bundle"
    with file.open("wb") as out:
        write_bundle(home, kind, id_, out)
    return file


def edit(file, change):
    raw_lines = file.read_bytes().splitlines(keepends=True)
    file.write_bytes(b"".join(change(raw_lines)))


def changed_bytes(file, times, chance):
    original = file.read_bytes()
    for position in [0, len(original) - 1, *(chance.randrange(len(original)) for _ in range(times))]:
        byte = original[position] ^ chance.choice([1, 0x20, chance.randrange(1, 256)])
        file.write_bytes(original[:position] + bytes([byte]) + original[position + 1 :])
        yield position
    file.write_bytes(original)


def test_any_changed_byte_of_a_home_is_caught(home, run):
    chance = random.Random(1)
    for file in sorted(home.folder.rglob("*.jsonl")):
        for position in changed_bytes(file, 60, chance):
            assert not verify_home(home).intact, (file, position)
    assert verify_home(home).intact


def test_any_changed_byte_of_a_bundle_is_caught(home, run):
    file = bundle_of(home, "run", run)
    for position in changed_bytes(file, 250, random.Random(2)):
        assert not verify_bundle(file).intact, position
    report = verify_bundle(file, home.keys.published(), verify_home(home).head)
    assert (report.problems, report.trials, report.runs, report.notes) == ([], 2, 1, [])


def test_any_line_of_a_bundle_that_is_removed_repeated_or_moved_is_caught(home, run):
    file = bundle_of(home, "run", run)
    raw_lines = file.read_bytes().splitlines(keepends=True)
    for at in range(len(raw_lines)):
        before, line, after = raw_lines[:at], raw_lines[at], raw_lines[at + 1 :]
        for spoilt in (before, before + after, [*before, line, line, *after], [*before, *after[:1], line, *after[1:]]):
            file.write_bytes(b"".join(spoilt))
            assert verify_bundle(file).intact == (spoilt == raw_lines), at


def test_a_trial_left_out_of_a_bundle_is_named(home, run, trial):
    file = bundle_of(home, "run", run)
    section = b'{"file":"journal","id":"%b"}\n' % trial.encode() + home.journal_file(trial).read_bytes()
    file.write_bytes(file.read_bytes().replace(section, b""))
    assert [problem.split(":")[:2] for problem in verify_bundle(file).problems] == [
        [f"trial {trial}", " it was deleted"]
    ]


def test_a_bundle_of_one_trial_holds_nothing_of_the_others(home, run):
    secret = write_trial(home, task="secret-task", agent="secret-agent")
    file = bundle_of(home, "trial", home.trial_ids(run)[0])
    assert b"secret" not in file.read_bytes()
    assert secret.encode() in file.read_bytes()
    shutil.rmtree(home.folder)
    assert (verify_bundle(file).problems, verify_bundle(file).trials) == ([], 1)


def test_bundles_of_what_has_not_ended(home):
    run = write_run(home, {"a": "p"}, close=False)
    assert "had not ended" in verify_bundle(bundle_of(home, "run", run)).notes[0]
    draft = Draft(home, run=run)
    with pytest.raises(SuiteError, match="still open"):
        bundle_of(home, "run", run)
    draft.finish()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda raw_lines: [raw.replace(b"sam", b"kim") for raw in raw_lines], "entry 3: it was edited"),
        (lambda raw_lines: raw_lines[:5] + raw_lines[6:], "entry 5: it was removed"),
        (
            lambda raw_lines: [*raw_lines[:6], raw_lines[7], raw_lines[6], *raw_lines[8:]],
            "entry 6: it was removed, moved",
        ),
        (lambda raw_lines: raw_lines[:9], "entry 9: the tail is cut off"),
        (lambda raw_lines: [], "entry 0: the tail is cut off"),
        (lambda raw_lines: [*raw_lines, b"\n"], "entry 16: it was edited"),
    ],
)
def test_damage_is_named_by_trial_and_entry(home, trial, change, named):
    edit(home.journal_file(trial), change)
    [problem] = verify_home(home).problems
    assert problem.startswith(f"trial {trial}, {named}")
    assert verify_trial(home, trial).problem.startswith(f"trial {trial}, {named}")


def test_each_deleted_file_is_named(home, run):
    names = list(home.layout.names())
    assert len(names) > 2
    for name in names:
        file = home.layout.file(name)
        file.rename(home.folder / "aside")
        assert [problem.split(": ")[:2] for problem in verify_home(home).problems] == [[str(name), "it was deleted"]]
        (home.folder / "aside").rename(file)


def test_any_line_or_tail_taken_from_the_chain_is_caught(home, run):
    raw_lines = home.layout.chain.read_bytes().splitlines(keepends=True)
    for at in range(len(raw_lines)):
        for spoilt in (raw_lines[:at], raw_lines[:at] + raw_lines[at + 1 :]):
            home.layout.chain.write_bytes(b"".join(spoilt))
            assert not verify_home(home).intact


def test_one_journal_cannot_replace_another(home, run, trial):
    shutil.copy(home.journal_file(home.trial_ids(run)[0]), home.journal_file(trial))
    assert trial in verify_home(home).problems[0]


def rewrite(home, name, signer, old, new):
    def change(raw_lines):
        tip = lines.Tip(0, name.origin)
        for line in map(json.loads, raw_lines):
            entry = json.dumps(line["entry"], separators=(",", ":")).replace(old, new).encode()
            raw, tip = lines.compose(
                tip, datetime.fromisoformat(line["time"]), entry, signer if "key" in line else None
            )
            yield raw

    edit(home.layout.file(name), change)


@pytest.mark.parametrize("how", ["the home's key", "another key", "another key and its pin", "left open"])
def test_a_rewrite_with_right_hashes_is_caught_and_is_no_pass(home, run, trial, how):
    name, file = Name("journal", trial), home.journal_file(trial)
    seal = lines.split(file.read_bytes().splitlines(keepends=True)[-1])
    rewrite(home, name, home.keys.successor() if "another" in how else home.keys.signer, '"fail"', '"pass"')
    assert "the chain has another hash" in str(verify_home(home).problems)
    if how == "another key and its pin":
        forged = lines.split(file.read_bytes().splitlines(keepends=True)[-1])
        edit(home.layout.chain, lambda raw_lines: [raw.replace(seal.hash, forged.hash) for raw in raw_lines])
    if how == "left open":
        edit(file, lambda raw_lines: raw_lines[:-1])
        home.layout.marker(name).touch()
    assert "the record is damaged" in home.trial(trial).findings[0].message
    assert (home.run(run).summary.passed, home.run(run).summary.errors) == (1, 1)


def test_a_rewritten_note_or_run_is_not_believed(home, run):
    noted = home.trial_ids(run)[0]
    rewrite(home, Name("added", noted), home.keys.signer, "seen", "fine")
    assert (home.trial(noted).status, home.trial(noted).notes) == ("error", ())
    rewrite(home, Name("run", run), home.keys.signer, '"a"', '"b"')
    with pytest.raises(lines.DamageError, match="the chain has another hash"):
        home.run(run)


def test_only_an_outside_head_shows_a_home_that_was_rolled_back(home, run, tmp_path):
    early = verify_home(home).head
    shutil.copytree(home.folder, tmp_path / "old")
    write_trial(home)
    late = verify_home(home).head
    assert verify_home(home, head=early.upper()).intact
    old = make_home(tmp_path / "old")
    assert verify_home(old).intact
    assert late in verify_home(old, head=late).problems[0]
    assert not verify_home(make_home(tmp_path / "gone"), head=late).intact
    with pytest.raises(SuiteError, match="no records"):
        verify_home(make_home(tmp_path / "gone"))


def test_another_key_is_not_trusted(home, run, tmp_path):
    other = make_home(tmp_path / "other")
    write_trial(other)
    for report in (
        verify_home(home, other.keys.published()),
        verify_bundle(bundle_of(home, "run", run), other.keys.published()),
    ):
        [problem] = report.problems
        assert "not trusted" in problem


@pytest.mark.parametrize("form", ["pem", "escaped", "file", "hex", "base64", "der", "ssh"])
def test_a_signing_key_from_the_environment(tmp_path, form):
    key = Ed25519PrivateKey.generate()
    encoding, private, plain = serialization.Encoding, serialization.PrivateFormat, serialization.NoEncryption()
    pem = key.private_bytes(encoding.PEM, private.PKCS8, plain).decode()
    (tmp_path / "key.pem").write_text(pem)
    given = {
        "pem": pem,
        "escaped": pem.replace("\n", "\\n"),
        "file": str(tmp_path / "key.pem"),
        "hex": key.private_bytes_raw().hex(),
        "base64": base64.b64encode(key.private_bytes_raw()).decode(),
        "der": base64.b64encode(key.private_bytes(encoding.DER, private.PKCS8, plain)).decode(),
        "ssh": key.private_bytes(encoding.PEM, private.OpenSSH, plain).decode(),
    }[form]
    home = make_home(tmp_path / "home", {"STATEWARD_SIGNING_KEY": given})
    write_trial(home)
    assert not (home.folder / "signing.key").exists()
    assert serialization.load_pem_public_key(home.layout.public_keys.read_bytes()) == key.public_key()
    ssh = key.public_key().public_bytes(encoding.OpenSSH, serialization.PublicFormat.OpenSSH).decode()
    der = key.public_key().public_bytes(encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    raw = key.public_key().public_bytes_raw()
    in_base64 = [base64.b64encode(each).decode() for each in (der, raw)]
    for public in (str(home.layout.public_keys), raw.hex(), ssh, *in_base64):
        assert verify_home(make_home(home.folder), read_public_keys([public])).intact


def test_a_key_can_be_changed(home):
    write_trial(home)
    write_trial(make_home(home.folder, {"STATEWARD_SIGNING_KEY": "ab" * 32}))
    report = verify_home(home)
    assert (report.problems, len(report.keys)) == ([], 2)


def test_a_bad_key_is_refused_and_not_shown(tmp_path):
    home = make_home(tmp_path / "home", {"STATEWARD_SIGNING_KEY": "hunter2"})
    with pytest.raises(SuiteError, match="STATEWARD_SIGNING_KEY is not") as caught:
        write_trial(home)
    assert "hunter2" not in str(caught.value)
    assert not home.folder.exists()
    with pytest.raises(SuiteError, match=r"missing\.pem is neither"):
        read_public_keys(["missing.pem"])
