"""Notes of what a server's roles were as a trial began, so that a crash does not hide what the trial did to them.

Roles belong to the whole server, and so are in no undo data. Each graded session locks a file in the home.
A file that nobody has locked is from a session that crashed, or that could not restore a role.
"""

import contextlib
import logging
import os
import secrets
import threading
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import msgspec

from stateward_adapters.disk import sync
from stateward_adapters.stores.locks import short_name, try_lock, unlock
from stateward_adapters.stores.protocol import StoreError

_Content = TypeVar("_Content", bound=msgspec.Struct)

logger = logging.getLogger(__name__)


class Recovered(NamedTuple):
    restored: Collection[str]
    different: Collection[str]
    """What is still not as the note says it was."""


class RoleNote:
    """The note of one session."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._lock: int | None = None
        self._has_changes = False

    def save(self, content: msgspec.Struct, *, has_changes: bool = False) -> None:
        """Only a note of changes is synced: every trial writes one of the other kind."""
        draft = self._file.with_suffix(".draft")
        with contextlib.ExitStack() as on_exit:
            lock = os.open(draft, os.O_RDONLY | os.O_CREAT, 0o600)
            earlier, self._lock = self._lock, lock
            if earlier is not None:
                on_exit.callback(unlock, earlier)
            try_lock(lock, exclusive=True)  # Before it has its name, so that it is never taken for abandoned.
            draft.write_bytes(msgspec.json.encode(content))
            if has_changes:
                sync(draft)
            draft.replace(self._file)
        self._has_changes = has_changes
        if has_changes:
            sync(self._file.parent)

    def close(self) -> None:
        """A note of changes that are not restored stays."""
        lock, self._lock = self._lock, None
        if lock is not None:
            if not self._has_changes:
                self._file.unlink(missing_ok=True)
            unlock(lock)


class RoleNotes(Generic[_Content]):
    """The notes about one source, as one user sees its server."""

    def __init__(self, store: str, durable: Path, address: Mapping[str, str], content: type[_Content]) -> None:
        self._store, self._durable, self._content = store, durable, content
        self._prefix = "roles-" + short_name(ascii([address[part] for part in ("host", "port", "database", "user")]))
        self._recovering = threading.Lock()

    def new(self) -> RoleNote:
        return RoleNote(self._durable / f"{self._prefix}-{secrets.token_hex(8)}.json")

    def require_recovered(self, recover: Callable[[_Content], Recovered]) -> None:
        """Before a trial: it could fail only because of a role that an earlier one left."""
        with self._recovering, contextlib.closing(self._recover_each(recover)) as notes:
            for file, found in notes:
                if found.restored:
                    logger.warning(_restored(found), extra={"store": self._store})
                if found.different:
                    raise StoreError(
                        f"store `{self._store}`: {_different(found)}; change that back by hand, or run "
                        "`stateward clean`, which restores what it can and accepts the rest"
                    )
                file.unlink()

    def clean(self, recover: Callable[[_Content], Recovered]) -> Iterator[str]:
        for file, found in self._recover_each(recover):
            if found.restored:
                yield _restored(found)
            if found.different:
                yield f"{_different(found)}; that was left as it is, so change it back by hand if the trial did it"
            file.unlink()

    def _recover_each(self, recover: Callable[[_Content], Recovered]) -> Generator[tuple[Path, Recovered], None, None]:
        for file in sorted(self._durable.glob(f"{self._prefix}-*.json")):
            with contextlib.suppress(FileNotFoundError), file.open("rb") as opened:
                # Its session may have replaced or removed the file since we opened it.
                if try_lock(opened.fileno(), exclusive=True) and os.fstat(opened.fileno()).st_nlink:
                    try:
                        content = msgspec.json.decode(opened.read(), type=self._content)
                    except msgspec.DecodeError:
                        yield file, Recovered((), [f"any role (the note {file} is damaged)"])
                    else:
                        yield file, recover(content)


def _restored(found: Recovered) -> str:
    return f"restored {_listed(found.restored)}, which an unfinished trial had changed"


def _different(found: Recovered) -> str:
    return f"{_listed(found.different)} changed during or after a trial that crashed or was not fully restored"


def _listed(subjects: Collection[str]) -> str:
    return ", ".join(f"`{subject}`" for subject in sorted(subjects))
