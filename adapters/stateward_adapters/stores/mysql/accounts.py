"""Watches the server's users and roles, as far as the account can see them.

They belong to the whole server, so a change may be anyone's. It is a trial's effect only if the performance schema
shows that every statement about accounts ran in the trial's database. If it shows other trials' copies alone, the
change is theirs. In any other case the trial cannot be graded.
"""

import hashlib
import re
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import msgspec
from pymysql.constants import ER

from stateward_adapters.stores.mirror import schema_changes
from stateward_adapters.stores.mysql.server import COPY_NAME, Connection, Server, account, literal, suppress_codes
from stateward_adapters.stores.protocol import Diagnosis, StoreSpec
from stateward_adapters.stores.server.role_notes import Recovered, RoleNote, RoleNotes
from stateward_checks.model.evidence import Change
from stateward_checks.model.ignore import glob_matches

_PREFIX = "user "
_DENIED = (ER.TABLEACCESS_DENIED_ERROR, ER.DBACCESS_DENIED_ERROR, ER.SPECIFIC_ACCESS_DENIED_ERROR)
_NO_SUCH_USER = (ER.NONEXISTING_GRANT, ER.PASSWORD_NO_MATCH, ER.CANNOT_USER)
_COUNTERS = """
    SHOW GLOBAL STATUS
    WHERE Variable_name REGEXP '^Com_((create|alter|drop|rename)_(user|role)|grant|revoke|set_password)'
"""
_DIGESTS = "performance_schema.events_statements_summary_by_digest"
# Once the table is full, every new kind of statement is counted in one row, which has no text and no database.
_DATABASES_OF_STATEMENTS = f"""
    SELECT DISTINCT schema_name FROM {_DIGESTS}
    WHERE last_seen >= {{since}} AND (digest_text IS NULL OR digest_text REGEXP
        '^((CREATE|ALTER|DROP|RENAME) (OR REPLACE )?(SYSTEM_USER|USER|ROLE)|GRANT|REVOKE|SET (PASSWORD|DEFAULT ROLE))')
"""
_CREDENTIALS = re.compile(r" IDENTIFIED (BY|VIA) .*")
_GRANTED_ON = re.compile(r"^GRANT .*? ON (?:[A-Z ]+ )?`((?:[^`]|``)+)`\.")


class _Note(msgspec.Struct, frozen=True):
    key: bytes
    exclude: tuple[str, ...]
    database: str
    accounts: dict[str, str]


class Accounts:
    """One store's view of the accounts. Its trials share it."""

    def __init__(self, server: Server, spec: StoreSpec, durable: Path, key: bytes = b"") -> None:
        self.server, self._spec, self._durable = server, spec, durable
        self.notes = RoleNotes(spec.name, durable, server.address(server.database), _Note)
        self.originals: dict[str, str | None] = {}
        """Each account that changed during a trial, as it was before the first such trial."""
        self._exclude = [pattern for pattern in spec.exclude if pattern.startswith(_PREFIX)]
        self._key = key or secrets.token_bytes(16)

    def read(self, connection: Connection, database: str) -> dict[str, str]:
        """Describe each account by its label, without the grants that the catalog of a database or copy has."""
        described = {}
        for name in _all_accounts(connection) or [connection.text("SELECT CURRENT_USER()")]:
            label = _PREFIX + name.removesuffix("@")
            if not any(glob_matches(label, pattern) for pattern in self._exclude):
                with suppress_codes((*_NO_SUCH_USER, *_DENIED)):
                    described[label] = self._describe(connection, account(name), database)
        return described

    def save(self, note: RoleNote, database: str, accounts: dict[str, str]) -> None:
        note.save(_Note(self._key, tuple(self._exclude), database, accounts))

    def compare(self, connection: Connection, note: _Note) -> Recovered:
        """After a crash an account is only named: a colleague may be using it by now."""
        accounts = Accounts(self.server, replace(self._spec, exclude=note.exclude), self._durable, note.key)
        changes = schema_changes(note.accounts, accounts.read(connection, note.database))
        return Recovered((), [change.table for change in changes])

    def _describe(self, connection: Connection, name: str, database: str) -> str:
        lines = [line for (line,) in connection.texts(f"SHOW GRANTS FOR {name}") if not _is_on(line, database)]
        login: object = [found[0] for found in map(_CREDENTIALS.search, lines) if found]
        with suppress_codes((*_NO_SUCH_USER, *_DENIED)):  # A MariaDB role has no login.
            login = connection.texts(f"SHOW CREATE USER {name}")
        # Keyed, so that a record does not help to guess a password.
        digest = hashlib.blake2s(ascii(login).encode(), key=self._key, digest_size=4).hexdigest()
        return "\n".join([*sorted(_CREDENTIALS.sub("", line) for line in lines), f"-- login settings {digest}"])


class AccountWatch:
    """The accounts during one trial."""

    def __init__(self, accounts: Accounts, connection: Connection, database: str, note: RoleNote | None) -> None:
        """`note` is None for a trial that is not undone."""
        self._accounts, self._database = accounts, database
        if note:
            accounts.notes.require_recovered(lambda earlier: accounts.compare(connection, earlier))
        self._first_counters = self._counters = connection.texts(_COUNTERS)
        self._since = connection.text("SELECT NOW(6)")
        self._first = self._known = accounts.read(connection, database)
        self._own: set[str] = set()
        if note:
            accounts.save(note, database, self._first)

    def capture(self, connection: Connection, *, must_decide: bool) -> Iterator[Change]:
        """Yield the trial's own changes. With `must_decide`, one that may be its own is an error."""
        counters = connection.texts(_COUNTERS)
        if counters == self._counters and not must_decide:
            return
        now, found = connection.text("SELECT NOW(6)"), self._accounts.read(connection, self._database)
        changes = schema_changes(self._known, found)
        for change in changes:
            self._accounts.originals.setdefault(change.table, self._first.get(change.table))
        databases = _databases_of_statements(connection, self._since) if changes else set()
        if databases == {self._database}:
            self._own.update(change.table for change in changes)
            yield from changes
        elif changes and not self._are_other_copies(databases):
            if must_decide:
                raise self._accounts.server.error(
                    f"{_listed([change.table for change in changes])} changed during the trial and was not restored, "
                    "and the server does not show who changed it; undo that by hand if it was the agent, or else list "
                    "it under `exclude`"
                )
            return
        self._counters, self._since, self._known = counters, now, found
        if must_decide and counters != self._first_counters:
            self._require_original_accounts()

    def changed(self) -> list[str]:
        """Return the labels of the accounts that the trial has left different."""
        return sorted(label for label in self._own if self._first.get(label) != self._known.get(label))

    def drop_created(self, connection: Connection) -> None:
        for label in self.changed():
            if label not in self._first:
                name = label.removeprefix(_PREFIX)
                with suppress_codes(_DENIED):
                    connection.execute(f"DROP {'USER' if '@' in name else 'ROLE'} IF EXISTS {account(name)}")
                    self._own.discard(label)

    def _are_other_copies(self, databases: set[str]) -> bool:
        return bool(databases) and self._database not in databases and all(map(COPY_NAME.fullmatch, databases))

    def _require_original_accounts(self) -> None:
        """A statement about accounts ran, and may have failed only because of what another trial left."""
        originals: Mapping[str, str | None] = self._accounts.originals.copy()
        left = [label for label, original in originals.items() if self._first.get(label) != original]
        if left:
            raise self._accounts.server.error(
                f"{_listed(left)} was still as another trial left it, which may have decided this one; "
                "undo that change by hand"
            )


def diagnose_accounts(connection: Connection) -> Diagnosis:
    if not _all_accounts(connection):
        return Diagnosis("ok", "other users, roles and their grants are not watched: that needs SELECT on `mysql`")
    unattributed = "users, roles and grants are watched, but any change of a user or role is an `error`"
    if connection.text("SELECT @@performance_schema") == "1":
        with suppress_codes(_DENIED):
            if connection.texts(f"SELECT 1 FROM {_DIGESTS} WHERE digest IS NULL"):
                return Diagnosis("ok", f"{unattributed} until you run TRUNCATE {_DIGESTS}, which is full")
            return Diagnosis("ok", "users, roles and grants are watched")
    return Diagnosis("ok", f"{unattributed}: only the performance schema tells who made it")


def _all_accounts(connection: Connection) -> list[str]:
    with suppress_codes(_DENIED):
        return [f"{user}@{host}" for user, host in connection.texts("SELECT user, host FROM mysql.user")]
    return []


def _databases_of_statements(connection: Connection, since: str) -> set[str]:
    """Return the default databases of the connections that ran a statement about accounts."""
    with suppress_codes((*_DENIED, ER.NO_SUCH_TABLE)):
        return {name for (name,) in connection.texts(_DATABASES_OF_STATEMENTS.format(since=literal(since)))}
    return set()


def _is_on(grant: str, database: str) -> bool:
    found = _GRANTED_ON.match(grant)
    name = found[1].replace("``", "`").replace(r"\_", "_") if found else ""
    return name == database or COPY_NAME.fullmatch(name) is not None


def _listed(labels: list[str]) -> str:
    return ", ".join(f"`{label}`" for label in labels)
