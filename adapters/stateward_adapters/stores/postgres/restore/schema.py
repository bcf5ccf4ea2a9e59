"""Restores schema objects, by the statements that `catalog.objects` gives for each."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import psycopg

from stateward_adapters.stores.postgres.catalog.names import Names
from stateward_adapters.stores.postgres.catalog.objects import SchemaObjects, columns_of
from stateward_adapters.stores.postgres.catalog.search_path import execute_with_path
from stateward_adapters.stores.postgres.server import Connection, cause, identifier


def is_fatal(connection: Connection, error: psycopg.Error) -> bool:
    """Whether an error ends the whole restore, and not only that of one object."""
    return connection.closed or isinstance(error, psycopg.errors.DiskFull | psycopg.errors.QueryCanceled)


class SchemaRestorer:
    """Use it inside a transaction. `read` returns the objects as they are now."""

    def __init__(self, connection: Connection, search_path: str, read: Callable[[], SchemaObjects]) -> None:
        self.read = read
        self.failures: dict[str, str] = {}
        """The server's last reason for refusing a statement, by subject."""
        self._connection, self._search_path = connection, search_path
        self._locked: set[str] = set()
        """The statements that timed out on a lock. Each further attempt would wait as long."""
        self._spared: set[str] = set()
        self.not_rebuilt: set[str] = set()
        """The keys of the objects that may only be changed in place."""

    def restore(self, wanted: SchemaObjects, *, below_rank: int | None = None) -> SchemaObjects:
        """Restore as much of `wanted` as possible, and return the resulting schema.

        Nothing is dropped with CASCADE, so a correct object is never lost. A statement that fails may only
        have come too early, and is tried again as long as others succeed.
        """
        done: set[str] = set()
        found = self.read()
        for in_place in (True, False):
            while True:
                steps = _steps(found, wanted, below_rank, in_place, self.not_rebuilt)
                succeeded = {statement for subject, statement in steps if self.attempt(statement, subject)}
                if succeeded:
                    found = self.read()
                if succeeded <= done:  # A repeat is no progress.
                    break
                done |= succeeded
        return found

    def attempt(self, statement: str, subject: str = "") -> bool:
        """Run a statement, and return whether it succeeded."""
        if statement in self._locked or subject in self._spared:
            return False
        try:
            with self._connection.transaction():
                execute_with_path(self._connection, self._search_path, statement)
        except psycopg.Error as error:
            if is_fatal(self._connection, error):
                raise
            if isinstance(error, psycopg.errors.LockNotAvailable):
                self._locked.add(statement)
            if "already exists" not in cause(error):  # That only follows from a failure to drop.
                self.failures[subject] = cause(error)
            return False
        return True

    def undo_schema_renames(self, before: Mapping[int, str], now: Mapping[int, str]) -> None:
        """Otherwise all that is in the schema would be rebuilt, and not all of it can be."""
        for oid in before.keys() & now.keys():
            if now[oid] != before[oid]:
                self.attempt(f"ALTER SCHEMA {identifier(now[oid])} RENAME TO {identifier(before[oid])}")

    def undo_renames(self, before: Mapping[int, Names], now: Mapping[int, Names]) -> None:
        """Undo renames, which keeps positions and dependent objects that a rebuild might lose."""
        for oid in before.keys() & now.keys():
            old, new = before[oid], now[oid]
            for number, name in new.columns.items():
                old_name = old.columns.get(number, name)
                if old_name != name:
                    self.attempt(f"ALTER TABLE {new.sql} RENAME {identifier(name)} TO {identifier(old_name)}")
            if new.table != old.table and self.attempt(f"ALTER TABLE {new.sql} RENAME TO {identifier(old.table)}"):
                new = replace(new, table=old.table)
            if new.schema != old.schema:
                self.attempt(f"ALTER TABLE {new.sql} SET SCHEMA {identifier(old.schema)}")

    def spare(self, subject: str, reason: str) -> None:
        """Leave a subject as it is from now on."""
        self._spared.add(subject)
        self.failures[subject] = reason


def misplaced_columns(found: SchemaObjects, wanted: SchemaObjects) -> Iterator[str]:
    """Yield the keys of the columns to drop and add again, since a column can only be added last."""
    now = columns_of(found)
    for subject, keys in columns_of(wanted).items():
        present = [key for key in now.get(subject, ()) if key in wanted]
        first = next((index for index, key in enumerate(present) if key != keys[index]), len(present))
        yield from present[first:]


def relaxed(objects: SchemaObjects, *, foreign_keys: bool) -> SchemaObjects:
    """Omit the constraints that can reject baseline rows: any that is NOT VALID, and perhaps foreign keys."""
    pattern = " NOT VALID$| FOREIGN KEY " if foreign_keys else " NOT VALID$"
    return {
        key: item
        for key, item in objects.items()
        if not (key.startswith(("constraint ", "not null ")) and re.search(pattern, item.definition))
    }


def differing_keys(found: SchemaObjects, wanted: SchemaObjects) -> set[str]:
    changed = {key for key in found.keys() & wanted.keys() if found[key].definition != wanted[key].definition}
    return changed | (found.keys() ^ wanted.keys())


def differing_storage(found: SchemaObjects, wanted: SchemaObjects) -> set[str]:
    """Return the keys of the wanted tables and columns that are missing or differ."""
    return {key for key in differing_keys(found, wanted) & wanted.keys() if key.startswith(("table ", "column "))}


def _steps(
    found: SchemaObjects, wanted: SchemaObjects, below_rank: int | None, in_place: bool, not_rebuilt: set[str]
) -> list[tuple[str, str]]:
    """Return each statement to try, with its subject."""
    different = differing_keys(found, wanted)
    changed = different & found.keys() & wanted.keys()
    replaced = {key for key in changed if in_place and wanted[key].replace}
    rebuilt = {key for key in changed - replaced - not_rebuilt if wanted[key].create}
    drops = sorted(((found.keys() - wanted.keys()) | rebuilt), key=lambda key: (-found[key].rank, key))
    steps = [(found[key].subject, found[key].drop) for key in drops]
    # The sort is stable, which keeps columns in their order.
    for key, item in sorted(wanted.items(), key=lambda entry: entry[1].rank):
        if key in different and (below_rank is None or item.rank < below_rank):
            steps.append((item.subject, item.replace if key in replaced else item.create))
    return [(subject, statement) for subject, statement in steps if statement]
