"""Reads the fingerprints that `system_catalogs` prepares. Each is computed once for one state of the server."""

from stateward_adapters.stores.postgres.server import Connection, first_rows, known_fingerprints, value

# A transaction that ends, in any database, changes the snapshot. Our own writes do not, and neither does a standby's.
_STATE = """
    SELECT pg_current_snapshot()::text WHERE pg_current_xact_id_if_assigned() IS NULL AND NOT pg_is_in_recovery()
"""


def fingerprint(connection: Connection) -> str:
    """It changes with any permanent DDL, even a trigger disabled and re-enabled. A copy has its template's."""
    return " ".join(_read(connection, "quick_fingerprint", "built_in_fingerprint"))


def quick_fingerprint(connection: Connection) -> str:
    """The first word of `fingerprint`. It leaves out the server's built-in objects, which are most of the work."""
    return _read(connection, "quick_fingerprint")[0]


def server_fingerprint(connection: Connection) -> str:
    """It changes with the objects of the whole server."""
    return _read(connection, "server_fingerprint")[0]


def quick_and_server_fingerprints(connection: Connection) -> list[str]:
    return _read(connection, "quick_fingerprint", "server_fingerprint")


def roles_fingerprint(connection: Connection) -> str:
    """The first word of `server_fingerprint`. It leaves out the databases."""
    return server_fingerprint(connection).partition(" ")[0]


def _read(connection: Connection, *statements: str) -> list[str]:
    # The state is read first, so a fingerprint is never older than the state that it is kept for.
    known = known_fingerprints(connection, value(connection, _STATE))
    missing = [name for name in statements if name not in known]
    if missing:
        rows = first_rows(connection, *(f"EXECUTE {name}" for name in missing))
        known.update({name: text for name, (text,) in zip(missing, rows, strict=True)})
    return [known[name] for name in statements]
