"""Whether anyone but Stateward has used a copy, as far as the server's statistics show."""

from datetime import datetime

from stateward_adapters.stores.postgres.server import Connection, Server

# PostgreSQL 13 does not count sessions. Another role's `query_start` is null without `pg_read_all_stats`.
_USAGE = """
    SELECT clock_timestamp(),
           (SELECT (to_jsonb(d) ->> 'sessions')::bigint FROM pg_stat_database d WHERE datname = current_database()),
           (SELECT max(query_start) FROM pg_stat_activity
            WHERE datname = current_database() AND backend_type = 'client backend'
              AND pid <> pg_backend_pid() AND application_name <> 'stateward')
"""


class Usage:
    def __init__(self, server: Server, database: str) -> None:
        self._counts, self._database = server.sessions, database
        self._asked_at: datetime | None = None
        self._most_other_sessions = 0

    def has_grown(self, connection: Connection) -> bool | None:
        """Whether someone has connected or sent a statement since this was last asked. None if that is unknown."""
        fewest_own = self._counts.at_least()[self._database]
        now, sessions, last_statement = next(connection.execute(_USAGE))
        most_own = self._counts.at_most()[self._database]
        since, others = self._asked_at, self._most_other_sessions
        self._asked_at, self._most_other_sessions = now, (sessions or 0) - fewest_own
        if since is None:
            return False
        if last_statement is not None and last_statement > since:
            return True
        return None if sessions is None else bool(sessions - most_own > others)
