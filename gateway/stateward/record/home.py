"""`Home`: the folder that holds the records, and the entry point for reading and writing them."""

import contextlib
import fcntl
import os
import string
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, TypeAlias

import msgspec

from stateward.record.format.entries import Graded, JournalError, Opened, Stamped
from stateward.record.format.keys import SIGNING_VARIABLE, Keys
from stateward.record.format.layout import Layout, Name, is_id, open_private
from stateward.record.format.lines import DamageError
from stateward.record.format.signed_entries import (
    Addition,
    Closed,
    Gated,
    Noted,
    Pinned,
    Planned,
    Pruned,
    Reopened,
    RunEvent,
    Strayed,
)
from stateward.record.redaction.masker import digest_placeholder
from stateward.record.redaction.redactor import Redactor, redaction_of
from stateward.record.results.models import GateResult, RunResult, TrialResult
from stateward.record.results.runs import RunPlan, RunState, run_result, run_state
from stateward.record.results.trials import opening, trial_result
from stateward.record.storage import journal, recovery, sidecar
from stateward.record.storage.chain import Chain
from stateward.record.storage.erased_lines import ErasedLines
from stateward.record.storage.journal import Journal
from stateward.record.storage.pins import Pins
from stateward.suite.config import Redaction
from stateward_checks.model.errors import SuiteError
from stateward_checks.model.values import REDACTED

Kind: TypeAlias = Literal["run", "trial"]

_OWN_SECRETS = (SIGNING_VARIABLE, "STATEWARD_TOKEN", "STATEWARD_AGENT_TOKEN")


def main_file(kind: Kind, id_: str) -> Name:
    return Name("run" if kind == "run" else "journal", id_)


class Home:
    """Safe to share between threads and processes. Nothing is created until the first write."""

    def __init__(
        self,
        folder: Path,
        environ: Mapping[str, str],
        *,
        redaction_key: bytes | None = None,
        clock: Callable[[], datetime] = lambda: datetime.now(UTC),
    ) -> None:
        self.folder = folder
        self.layout = Layout(folder)
        self.keys = Keys(self.layout, environ, redaction_key)
        self.chain = Chain(self.layout, self.keys, clock)
        self._erased_lines = ErasedLines(self.chain)
        self._own_secrets = [environ[name] for name in _OWN_SECRETS if environ.get(name)]

    @property
    def redaction_key(self) -> bytes:
        return self.keys.redaction_key()

    def recover(self) -> list[str]:
        """Seal as interrupted the trials that dead processes left open, and return their ids."""
        with self._writing():
            return recovery.recover(self.chain)

    def redactor(self, redaction: Redaction, credentials: Iterable[str]) -> Redactor:
        """Create a redactor. Use one per trial, since it remembers the values that it has hidden."""
        return Redactor(redaction, [*credentials, *self._own_secrets], self.keys.redaction_key)

    def placeholder_for(self, value: str) -> str | None:
        """Return the placeholder that replaces this value wherever this home redacted it."""
        return digest_placeholder(self.redaction_key, value) if self.keys.has_redacted() else None

    def open_trial(self, opened: Opened, redactor: Redactor) -> Journal:
        with self._writing():
            self.keys.generate_if_missing()
        return Journal(self.chain, msgspec.structs.replace(opened, redact=opened.redact or redactor.rules), redactor)

    def adopt(self, journal_file: Path) -> str:
        """Import and seal a journal that another home wrote, and return its trial's id."""
        with self._writing():
            return recovery.adopt(self.chain, journal_file)

    def add_verdict(self, trial_id: str, graded: Graded, redactor: Redactor) -> None:
        """Record a regrade. The trial's original verdict is kept."""
        self._add(trial_id, redactor.graded(graded))

    def add_note(self, trial_id: str, author: str, text: str, credentials: Iterable[str] = ()) -> None:
        """Add a note, redacted by the trial's rules, since it cannot be removed later."""
        entries = journal.load(self.layout, self._existing("trial", trial_id).id).entries
        redactor = self.redactor(redaction_of(opening(trial_id, entries).redact), credentials)
        if redactor.hides_columns:
            # The trial's secrets are not kept, but a word that is one of them has its digest in the journal.
            placeholders = set(REDACTED.findall(self.journal_file(trial_id).read_text(errors="replace")))
            words = {each for word in text.split() for each in (word, word.strip(string.punctuation))}
            redactor.learn(word for word in words if self.placeholder_for(word) in placeholders)
        self._add(trial_id, Noted(author, redactor.text(text)))

    def open_run(self, plan: RunPlan) -> None:
        if self.layout.file(Name("run", plan.id)).exists():
            raise SuiteError(f"there is already a run {plan.id}")
        planned = Planned(plan.agent, plan.tasks, plan.repeats, plan.seed, plan.baseline_hashes, plan.recipe_hashes)
        with self._writing():
            self.keys.generate_if_missing()
        self._append(Name("run", plan.id), planned)

    def close_run(self, run_id: str, stopped: str | None = None, changed_sources: Iterable[str] = ()) -> None:
        self._append(self._existing("run", run_id), Closed(stopped, tuple(changed_sources)))

    def add_gate(self, run_id: str, gate: GateResult) -> None:
        self._append(self._existing("run", run_id), Gated(gate.met, gate.reasons))

    def add_stray_writes(self, run_id: str, strayed: Strayed) -> None:
        """The rows must be redacted already."""
        self._append(self._existing("run", run_id), strayed)

    @contextlib.contextmanager
    def lock_run(self, run_id: str) -> Iterator[None]:
        """Lock a run so that no other process executes it. A run of another home is not locked."""
        file = self.layout.file(Name("run", run_id))
        with contextlib.ExitStack() as stack:
            if file.exists():
                try:
                    fcntl.flock(stack.enter_context(file.open("rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise SuiteError(f"run {run_id} is still going on in another process; stop that first") from None
            yield

    @contextlib.contextmanager
    def running(self, run_id: str) -> Iterator[None]:
        """Let other processes tell this open run from one whose process was killed."""
        file = self.layout.run_lock(run_id)
        with self._writing():
            descriptor = open_private(file, os.O_RDWR)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            yield
        finally:
            file.unlink(missing_ok=True)
            os.close(descriptor)

    def is_running(self, run_id: str) -> bool:
        try:
            with self.layout.run_lock(run_id).open("rb") as stream:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def reopen_run(self, run_id: str) -> None:
        self._append(self._existing("run", run_id), Reopened())

    def resolve(self, reference: str, kind: Kind | None = None) -> tuple[Kind, str]:
        """Return the kind and id of the record that an id, a unique prefix or `last` refers to."""
        if reference == "last":
            return self._last(kind)
        names = self.layout.names(reference) if is_id(reference) else ()
        found: list[tuple[Kind, str]] = [
            ("run" if name.part == "run" else "trial", name.id) for name in names if name.part != "added"
        ]
        matches = [each for each in found if kind in (None, each[0])]
        matches = [each for each in matches if each[1] == reference] or matches
        if len(matches) == 1:
            return matches[0]
        if matches:
            some = ", ".join(" ".join(each) for each in matches[:5]) + (", ..." if len(matches) > 5 else "")
            raise SuiteError(f"`{reference}` could be {some}; give more of the id")
        if found:
            raise SuiteError(f"`{reference}` is a {found[0][0]}, and a {kind} is needed here")
        raise self._not_found(kind, reference)

    def journal_file(self, trial_id: str) -> Path:
        return self.layout.file(Name("journal", trial_id))

    def entries(self, trial_id: str) -> Iterator[Stamped]:
        """Return a trial's entries as stored, that is, redacted. Raises `DamageError`."""
        contents = self._load(self._existing("trial", trial_id).id)
        if contents.damage is not None:
            raise contents.damage
        return iter(contents.entries)

    def trial(self, trial_id: str) -> TrialResult:
        """Return a trial's result. A damaged one has the status `error`, and stops at the damage."""
        return self._pinned_trial(self._existing("trial", trial_id).id, Pins(self.chain, [trial_id]))

    def read_trial(self, trial_id: str) -> TrialResult:
        """Like `trial`, but the caller compares it with the chain. A missing journal counts as damage."""
        return trial_result(trial_id, *self.read_files(trial_id))

    def read_files(self, trial_id: str) -> tuple[journal.Contents, list[tuple[datetime, Addition]]]:
        """Return a trial's journal and what was added to it. Damage to either is the journal's `damage`."""
        contents = self._load(trial_id)
        additions: list[tuple[datetime, Addition]] = []
        try:
            additions.extend(sidecar.read(self.layout, Name("added", trial_id), sidecar.ADDITIONS))
        except DamageError as damage:
            contents.damage = contents.damage or damage
        return contents, additions

    def run_state(self, run_id: str) -> RunState:
        name = self._existing("run", run_id)
        state = run_state(run_id, list(sidecar.read(self.layout, name, sidecar.RUN_EVENTS)))
        if state is None:
            raise DamageError(name, 0, "its plan is gone")
        return state

    def run_plan(self, run_id: str) -> RunPlan:
        return self.run_state(run_id).plan

    def trial_ids(self, run_id: str) -> list[str]:
        """Return the ids of a run's trials, in the order in which they were opened."""
        links = (link for _, link in self.chain.mentions(run_id))
        return list(dict.fromkeys(link.id for link in links if isinstance(link, Pinned) and link.run == run_id))

    def run(self, run_id: str) -> RunResult:
        state = self.run_state(run_id)
        trial_ids = self.trial_ids(run_id)
        pins = Pins(self.chain, [run_id, *trial_ids])
        pins.check(Name("run", run_id))
        return run_result(state, [self._pinned_trial(trial_id, pins) for trial_id in trial_ids])

    def _pinned_trial(self, trial_id: str, pins: Pins) -> TrialResult:
        contents, additions = self.read_files(trial_id)
        try:
            if contents.damage is None:
                pins.check(Name("journal", trial_id))
                pins.check(Name("added", trial_id))
        except DamageError as damage:
            contents.damage, additions = damage, []
        return trial_result(trial_id, contents, additions)

    def _load(self, trial_id: str) -> journal.Contents:
        contents = journal.load(self.layout, trial_id)
        first_erased = next((each.number for each in contents.entries if each.is_erased), None)
        if first_erased is not None:
            try:
                self._erased_lines.check(Name("journal", trial_id))
            except DamageError as damage:
                return journal.Contents(contents.entries[:first_erased], damage=damage)
        return contents

    def _add(self, trial_id: str, addition: Addition) -> None:
        if self.layout.marker(self._existing("trial", trial_id)).exists():
            raise SuiteError(f"trial {trial_id} is not sealed yet, so nothing can be added to it")
        self._append(Name("added", trial_id), addition)

    def _append(self, name: Name, entry: Addition | RunEvent) -> None:
        with self._writing():
            sidecar.append(self.chain, name, entry)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise JournalError(f"the records in {self.folder} cannot be written: {error}") from error

    def _existing(self, kind: Kind, id_: str) -> Name:
        name = main_file(kind, id_)
        if not is_id(id_) or not self.layout.file(name).exists():
            raise self._not_found(kind, id_)
        return name

    def _last(self, kind: Kind | None) -> tuple[Kind, str]:
        """Find the newest record. With no `kind`, a trial of a run resolves to its run."""
        for link in self.chain.newest_first():
            if not isinstance(link, Pinned) or link.part == "added" or link.of in ("sealed", "closed", "gated"):
                continue
            run = link.id if link.part == "run" else link.run
            if kind != "trial" and run and self.layout.file(Name("run", run)).exists():
                return "run", run
            if kind != "run" and link.part == "journal" and self.layout.file(link.name).exists():
                return "trial", link.id
        raise SuiteError(f"there is no {kind or 'run or trial'} in {self.folder} yet")

    def _not_found(self, kind: Kind | None, reference: str) -> SuiteError:
        why = "; `stateward list` shows what there is"
        for time, link in self.chain.mentions(reference) if is_id(reference) else ():
            if isinstance(link, Pruned):
                why = f": it was pruned on {time:%Y-%m-%d}"
            elif isinstance(link, Pinned) and link.id == reference and not self.layout.file(link.name).exists():
                why = ", though the chain lists it; run `stateward verify`"
        return SuiteError(f"there is no {kind or 'run or trial'} `{reference}` in {self.folder}{why}")
