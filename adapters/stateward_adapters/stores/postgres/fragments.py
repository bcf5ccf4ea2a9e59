"""SQL fragments that tell the user's objects from ours, and that fingerprint the catalog."""

OWN_SCHEMA = "_stateward"
HIDDEN_SCHEMA = "information_schema"
"""Where a superuser's copy keeps our objects, since tools leave this schema out of their lists."""

ROW_TRIGGER = "_stateward_rows"
TRUNCATE_TRIGGER = "_stateward_truncate"
OUR_TRIGGERS = f"('{ROW_TRIGGER}', '{TRUNCATE_TRIGGER}')"

ENABLED = "('A', CASE current_setting('session_replication_role') WHEN 'replica' THEN 'R' ELSE 'O' END)"
"""The states in which a trigger or rule fires on this connection."""

COLUMN_VERSION = "pg_attver"
"""Some servers keep this option on each column. It cannot be set, and `pg_dump` omits it."""

USER_SCHEMAS = f"""(
    SELECT oid FROM pg_namespace WHERE nspname !~ '^pg_' AND nspname NOT IN ('{HIDDEN_SCHEMA}', '{OWN_SCHEMA}')
)"""
