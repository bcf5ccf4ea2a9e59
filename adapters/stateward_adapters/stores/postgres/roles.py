"""Watches roles, and the other objects that belong to the whole server.

PostgreSQL does not record who changed a role. A change is a trial's effect only if there is evidence for that, and only
then is it reverted. Otherwise the trial is an error. So are later ones while the change stays: it could fail them.
Colleagues make databases all day, so a change to another database without such evidence is only a warning.
"""

import logging
import re
import secrets
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Self

import msgspec

from stateward_adapters.stores.mirror import schema_changes
from stateward_adapters.stores.postgres import fingerprints
from stateward_adapters.stores.postgres.catalog.objects import (
    SETTING_VALUE,
    SchemaObject,
    SchemaObjects,
    definitions_of,
    read_sql,
)
from stateward_adapters.stores.postgres.restore.schema import SchemaRestorer
from stateward_adapters.stores.postgres.server import Connection, Server, literal, value
from stateward_adapters.stores.postgres.system_catalogs import DATABASES, list_catalogs
from stateward_adapters.stores.protocol import StoreSpec
from stateward_adapters.stores.server.role_notes import Recovered, RoleNote, RoleNotes
from stateward_checks.model.evidence import Change
from stateward_checks.model.ignore import is_ignored

STATISTICS_DELAY = 0.6
"""Before PostgreSQL 15, the server's statistics are up to half a second old."""

_OTHER_DATABASE = "other database "
"""How the subject of a database begins."""

# Another role's state and query are hidden from an ordinary role.
_CLIENTS = """
    SELECT pid, datname, datname = current_database(), CASE state WHEN 'idle' THEN state_change END, query, query_start
    FROM pg_stat_activity WHERE datname IS NOT NULL AND usesysid IS NOT NULL AND application_name <> 'stateward'
"""
# Before PostgreSQL 14 sessions are not counted, and transactions must do.
_USE_OF_OTHER_DATABASES = """
    SELECT datname, used FROM pg_stat_database d,
         coalesce((to_jsonb(d) ->> 'sessions')::bigint, xact_commit) AS used
    WHERE datname <> current_database() AND used > 0
"""
_COMMENTS_ON_OTHERS = """
    SELECT d::text FROM pg_shdescription d WHERE classoid NOT IN ('pg_database'::regclass, 'pg_authid'::regclass)
"""

logger = logging.getLogger(__name__)


class _Note(msgspec.Struct, frozen=True):
    secret: str
    ignore: tuple[str, ...]
    definitions: dict[str, str]
    """As the trial began, without other databases unless the trial changed them."""
    original: dict[str, SchemaObject]
    """The objects that the trial is known to have changed, and that may be reverted."""
    left: dict[str, SchemaObject]
    """The same, as the trial left them."""
    changed: frozenset[str]


class ServerRoles:
    """What the trials of one store know together."""

    def __init__(self, server: Server, spec: StoreSpec, durable: Path, secret: str = "") -> None:
        self.server, self.spec, self._durable = server, spec, durable
        self.notes = RoleNotes(spec.name, durable, server.address(server.database), _Note)
        self.lock = threading.Lock()
        self.unrestored: dict[str, str | None] = {}
        """The earlier definition of each subject that changed during a trial, and may not be restored yet."""
        self.from_setup: dict[str, str | None] = {}
        """The definitions that a task's setup gave. They are nobody's effect, and they stay."""
        self.secret = secret or secrets.token_hex(16)
        self._latest: tuple[str, SchemaObjects] = ("", {})

    def read(self, connection: Connection) -> tuple[str, SchemaObjects]:
        """Return the fingerprint and the objects, except those that the suite ignores."""
        latest, fingerprint = self._latest, fingerprints.server_fingerprint(connection)
        if fingerprint != latest[0]:
            found = {key: SchemaObject(*parts) for key, *parts in connection.execute(self._query(connection))}
            watched = {key: item for key, item in found.items() if not is_ignored(item.subject, self.spec.ignore)}
            latest = self._latest = (fingerprint, watched)
        return latest

    def accept_setup(self, before: SchemaObjects, after: SchemaObjects) -> None:
        new = definitions_of(after)
        self.from_setup |= {each.table: new.get(each.table) for each in schema_changes(definitions_of(before), new)}

    def revert(self, connection: Connection, subjects: Collection[str], original: SchemaObjects) -> dict[str, str]:
        """Return the server's reason for each subject that resists."""
        restorer = SchemaRestorer(connection, "pg_catalog", lambda: _about(subjects, self.read(connection)[1]))
        with connection.transaction():
            restorer.restore(_about(subjects, original))
        return restorer.failures

    def recover(self, connection: Connection, note: _Note) -> Recovered:
        """Revert only what is still as the trial left it. Anyone may have made the other changes."""
        roles = ServerRoles(self.server, replace(self.spec, ignore=note.ignore), self._durable, note.secret)
        found = roles.read(connection)[1]
        subjects = {item.subject for item in note.left.values()}
        subjects = {each for each in subjects if _about([each], found) == _about([each], note.left)}
        if subjects:
            roles.revert(connection, subjects, note.original)
        now = _noted(definitions_of(roles.read(connection)[1]), note.changed)
        different = {change.table for change in schema_changes(note.definitions, now)}
        return Recovered(subjects - different, different)

    def _query(self, connection: Connection) -> str:
        catalogs = list_catalogs(connection)
        others = {each.name: each.shared_rows() for each in catalogs if each.shared and each.is_watched}
        others["pg_shdescription"] = _COMMENTS_ON_OTHERS
        may_read_passwords = any(each.name == "pg_authid" for each in catalogs)
        return read_sql("roles.sql").format(
            secret=literal(self.secret),
            setting_value=SETTING_VALUE,
            databases=DATABASES,
            own_database=literal("" if self.spec.isolation == "clone" else self.server.database),
            passwords="SELECT oid, rolpassword FROM pg_authid" if may_read_passwords else "SELECT 0::oid, NULL",
            other_rows=" UNION ALL ".join(f"SELECT '{name}', * FROM ({rows}) AS r" for name, rows in others.items()),
        )


@dataclass(frozen=True, slots=True)
class _Activity:
    """Who is using the server at one moment."""

    time: datetime
    idle_since: dict[tuple[int, str], datetime | None]
    """For each client of another database, by process and database. None if it is busy, or if we may not know."""
    most_use: Counter[str]
    """For each other database, bounds on the sessions so far that were not ours."""
    least_use: Counter[str]
    statements: list[tuple[bool, str, datetime | None]]
    """For each client: whether it is in this database, its last statement, and when that began."""

    @classmethod
    def read(cls, server: Server, connection: Connection) -> Self:
        clients = connection.execute(_CLIENTS).fetchall()
        ours = server.sessions.at_least()
        most = Counter({name: used for name, used in connection.execute(_USE_OF_OTHER_DATABASES)})  # noqa: C416
        least, ours_at_most = most.copy(), server.sessions.at_most()
        most.subtract({name: ours[name] for name in most})
        least.subtract(ours_at_most)
        return cls(
            value(connection, "SELECT clock_timestamp()"),
            {(pid, name): since for pid, name, is_here, since, _, _ in clients if not is_here},
            most,
            least,
            [(is_here, query, began) for _, _, is_here, _, query, began in clients],
        )

    def was_alone_since(self, start: Self, made: Collection[str]) -> bool:
        """Whether no other database of the server has been used, except by us. Those just `made` do not count."""
        idle_since = {client: since for client, since in self.idle_since.items() if client[1] not in made}
        all_idle = idle_since == start.idle_since and all(idle_since.values())
        return all_idle and all(used <= start.least_use[name] or name in made for name, used in self.most_use.items())

    def shows_author(self, subject: str, start: Self) -> bool:
        """Whether the last statement of a client of this database, and of no other, changed this role or database."""
        is_database = subject.startswith(_OTHER_DATABASE)
        kind = "database" if is_database else "(role|user|group)"
        name = re.escape(subject.removeprefix(_OTHER_DATABASE if is_database else "role "))
        pattern = rf'(^|;)\s*(create|alter|drop)\s+{kind}\s+(if\s+exists\s+)?"?{name}"?(\s|;|$)'
        recent = [(is_here, query) for is_here, query, began in self.statements if began and began >= start.time]
        return {is_here for is_here, query in recent if re.search(pattern, query, re.IGNORECASE)} == {True}


class RoleWatch:
    """The roles as one trial sees them."""

    def __init__(self, roles: ServerRoles, connection: Connection, note: RoleNote, *, graded: bool) -> None:
        self._roles, self._note, self._graded = roles, note, graded
        self._restores = graded and roles.spec.isolation != "observe"
        self._start = _Activity.read(roles.server, connection)
        self.fingerprint, self._original = roles.read(connection)
        self._definitions = self._original_definitions = definitions_of(self._original)
        self._changed: set[str] = set()
        """The subjects that this trial changed."""
        self._uncertain: set[str] = set()
        """The subjects that changed during this trial, by an unknown hand."""
        if self._restores:
            self._save_note(set(), self._original)
            with roles.lock:
                for subject in [name for name, old in roles.unrestored.items() if self._definitions.get(name) == old]:
                    del roles.unrestored[subject]

    @property
    def needs_restore(self) -> bool:
        return self._restores and bool(self._changed - self._uncertain)

    def changes(self, connection: Connection) -> list[Change]:
        """Return the trial's changes since the last call. Call `require_certainty` next."""
        roles = self._roles
        self.fingerprint, objects = roles.read(connection)
        before, self._definitions = self._definitions, definitions_of(objects)
        changes = [
            change
            for change in schema_changes(before, self._definitions)
            if roles.from_setup.get(change.table, "") != self._definitions.get(change.table)
        ]
        if not changes or not (self._graded or roles.spec.isolation == "clone"):
            # An audit of a source does not claim that its calls made the changes, and is about that database alone.
            return [change for change in changes if not change.table.startswith(_OTHER_DATABASE)]
        if connection.info.server_version < 150000:
            time.sleep(STATISTICS_DELAY)
        now = _Activity.read(roles.server, connection)
        databases = {change.table for change in changes if change.table.startswith(_OTHER_DATABASE)}
        made = {subject.removeprefix(_OTHER_DATABASE) for subject in databases - before.keys()}
        effects = []
        for change in changes:
            is_ours = now.was_alone_since(self._start, made) or now.shows_author(change.table, self._start)
            if not is_ours and change.table in databases:
                message = "`%s` changed during a trial, and nothing shows that the trial did it, so it is no effect"
                logger.warning(message, change.table, extra={"store": roles.spec.name})
                continue
            (self._changed if is_ours else self._uncertain).add(change.table)
            if change.table not in self._uncertain:
                effects.append(change)
            if self._restores:
                with roles.lock:
                    roles.unrestored.setdefault(change.table, before.get(change.table))
        if self._restores:
            self._save_note(self._changed - self._uncertain, objects)
        return effects

    def require_certainty(self) -> None:
        """Raise unless the trial can be judged as far as roles go."""
        roles = self._roles
        if self._graded and self._uncertain:
            raise roles.server.error(
                f"{_listed(self._uncertain)} changed during the trial while other databases of the server were in "
                "use, so it is unknown whether the trial did it, and it was left as it is; run one trial at a time "
                'on a server of its own, or stop watching roles with `ignore: ["role *"]`'
            )
        with roles.lock:
            earlier = [name for name, old in roles.unrestored.items() if self._original_definitions.get(name) != old]
        earlier = [name for name in earlier if name not in self._changed]
        if self._restores and earlier:
            raise roles.server.error(
                f"{_listed(earlier)} changed during another trial and is not restored, so this one does not start "
                "from the same state; change it back, or start Stateward again to accept it"
            )

    def restore(self, connection: Connection) -> None:
        """Revert the trial's changes. What the roles own in its database must be gone."""
        roles = self._roles
        changed, self._changed = self._changed - self._uncertain, set()
        failures = roles.revert(connection, self._revertible(changed, roles.read(connection)[1]), self._original)
        self.fingerprint, objects = roles.read(connection)
        now = self._definitions = definitions_of(objects)
        remaining = {name for name in changed if now.get(name) != self._original_definitions.get(name)}
        self._save_note(remaining, objects)
        with roles.lock:
            for name in changed - remaining:
                roles.unrestored.pop(name, None)
        if remaining:
            reasons = "".join(f" ({failures[name]})" for name in sorted(remaining & failures.keys()))
            raise roles.server.error(f"cannot restore {_listed(remaining)}{reasons}; change it back by hand")

    def _revertible(self, changed: set[str], found: SchemaObjects) -> set[str]:
        """Leave a renamed role alone: dropping it would lose it."""
        renamed = {item.subject for key, item in found.items() if self._original.get(key, item).subject != item.subject}
        return (changed - renamed) & {item.subject for item in found.values()}

    def _save_note(self, changed: set[str], found: SchemaObjects) -> None:
        roles, subjects = self._roles, self._revertible(changed, found)
        definitions = _noted(self._original_definitions, changed)
        original, left = _about(subjects, self._original), _about(subjects, found)
        note = _Note(roles.secret, tuple(roles.spec.ignore), definitions, original, left, frozenset(changed))
        self._note.save(note, has_changes=bool(changed))


def _noted(definitions: dict[str, str], changed: Collection[str]) -> dict[str, str]:
    return {name: each for name, each in definitions.items() if name in changed or not name.startswith(_OTHER_DATABASE)}


def _about(subjects: Collection[str], objects: SchemaObjects) -> dict[str, SchemaObject]:
    return {key: item for key, item in objects.items() if item.subject in subjects}


def _listed(subjects: Iterable[str]) -> str:
    return ", ".join(f"`{subject}`" for subject in sorted(subjects))
