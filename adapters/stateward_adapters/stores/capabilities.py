"""What a store or a session may offer beyond `protocol`. The gateway looks for each with `isinstance`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol, runtime_checkable

from stateward_adapters.network.spec import Network
from stateward_adapters.stores.protocol import Session, StoreSpec, Transaction
from stateward_checks.model.evidence import Change
from stateward_checks.model.values import Row


@runtime_checkable
class BuiltBySetup(Protocol):
    """Optional, for a store whose `setup` may build other rows each time (dates, random ids)."""

    @property
    def recipe(self) -> str | None:
        """After `prepare`: a digest of the source and the setup, if there is one."""


@runtime_checkable
class ReadsColumns(Protocol):
    """Optional, for a session whose `query` may not accept `SELECT "column" FROM "table" LIMIT n`."""

    def read_columns(self, table: str, columns: Sequence[str], *, timeout: float, max_rows: int) -> Sequence[Row]:
        """Return these columns of any `max_rows` rows of the table. It is used to learn the values to redact."""


@runtime_checkable
class NamesWriters(Protocol):
    """Optional, for a session that can tell who made a change."""

    def capture_transactions(self, *, final: bool = False) -> Iterator[tuple[Transaction | None, Change]]:
        """Like `capture`, in the order of writing, and with each change's transaction where that is known."""


@runtime_checkable
class TakesPlaceholders(Protocol):
    """Optional, for a session whose commands name a trial's other stores or its services."""

    def fill(self, values: Mapping[str, str], network: Network | None = None) -> None:
        """Take the values of the placeholders, and the network in which they hold. It is called once, before `hold`."""


@runtime_checkable
class Defers(Protocol):
    """Optional, for a session whose capture may leave changes for a later one."""

    is_behind: bool
    """Whether the latest capture did so."""


@runtime_checkable
class ChecksOnLoop(Protocol):
    """Optional. Most captures find nothing, and a worker thread then costs more than the question."""

    async def is_unchanged(self) -> bool:
        """Return True only if a `capture` would yield nothing. It runs on the event loop, and must not block it."""


@runtime_checkable
class Rewinds(Protocol):
    """Optional, for a session under `restore`. Without it, a run closes the session and holds a new one."""

    def rewind(self) -> Iterable[Change]:
        """Do as `put_back`, but keep the lock and the undo data, so that no write can slip in between.

        The caller reads all the changes. `begin`, `apply`, `capture` and `rewind` may then come again.
        """


@runtime_checkable
class Resets(Protocol):
    """Optional, for a session under `clone`. Without it, `warm` cannot keep servers running on the copy."""

    def mark(self) -> None:
        """Remember the copy as it is now. It is called once, after `begin`, and `begin` follows."""

    def reset(self) -> bool:
        """Put the copy back to the mark, counters included, while servers keep their connections to it.

        `hold`, `apply` and `begin` follow. Return False if that would not be exact; the session is then closed.
        """


@runtime_checkable
class KeepsBaseline(Protocol):
    """Optional, for a store under `restore` whose undo data is costly to make."""

    def keep_baseline(self) -> None:
        """Allow it to leave its triggers and files between sessions, until `close`. No restore is pending then."""


@runtime_checkable
class FingerprintsSource(Protocol):
    """Optional, for a store under `clone`: it shows writes that went to the source instead of a copy."""

    def source_fingerprint(self) -> str:
        """Return a text that changes when the source is written to. It must be cheap, and write nothing."""


@runtime_checkable
class FingerprintsTables(Protocol):
    """Optional, beside `FingerprintsSource`: a table that others write to then excuses no write to another."""

    def table_fingerprints(self) -> Mapping[str, str]:
        """Like `source_fingerprint`, for each table that is not ignored."""


@runtime_checkable
class SharesConnections(Protocol):
    """Optional, for a store under `clone` where a connection to a copy reaches the source too, by its name."""

    @property
    def source_name(self) -> str: ...


@runtime_checkable
class TracksReads(Protocol):
    """Optional, for a session under `clone`."""

    def was_read(self) -> bool | None:
        """Whether a server has read the copy since this was last asked. None if it may have, unseen."""


def read_columns(
    session: Session, spec: StoreSpec, table: str, columns: Sequence[str], *, timeout: float, max_rows: int
) -> Sequence[Row]:
    """Read some columns of a table from any session, so that the gateway writes no SQL."""
    if isinstance(session, ReadsColumns):
        return session.read_columns(table, columns, timeout=timeout, max_rows=max_rows)
    # A third-party store for a variant of MySQL may rely on getting that engine's quotes.
    quote = "`" if (spec.url or "").startswith(("mysql", "mariadb")) else '"'
    return session.query(select_sql(table, columns, max_rows, quote), timeout=timeout, max_rows=max_rows)


def select_sql(table: str, columns: Sequence[str], limit: int, quote: str, *, has_schemas: bool = True) -> str:
    """Build the SELECT. With `has_schemas`, a dot in `table` separates the schema's name from the table's."""

    def quoted(name: str) -> str:
        return quote + name.replace(quote, quote * 2) + quote

    source = ".".join(map(quoted, table.split(".", 1) if has_schemas else [table]))
    return f"SELECT {', '.join(map(quoted, columns))} FROM {source} LIMIT {limit}"
