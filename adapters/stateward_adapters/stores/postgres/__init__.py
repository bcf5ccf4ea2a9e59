"""PostgreSQL as a store. Start reading at `session`. Each module imports only those listed below it.

A row is handled as one *line*: the text that the server prints for it, which is lossless and can be cast back. Changes
are read from a trigger log where that is reliable, and otherwise by comparing lines with a baseline on disk.

    store            prepares, diagnoses and cleans the source, and opens sessions
    source           the session for `restore` and `observe`, and its lock
    diagnosis        missing privileges and their remedies; a new check for `doctor` goes here
    clone/           the template, its copies, and the session for `clone`
    session          the base of both sessions
    roles            changes to roles, and whether a trial made them
    restore/         returns a database to its baseline, also after a crash
    capture/         finds what changed
    suite_sql        runs setup scripts and queries
    catalog/         reads relations, schema objects and cell values
    fingerprints     reads the catalog's fingerprints
    server           connections, quoting and error messages
    system_catalogs  which catalogs are watched, and the SQL of their fingerprints
    pooler           recognises a connection pooler, and whether it keeps sessions apart
    exclusion        SQL for the tables that `exclude` names
    fragments        SQL that tells our objects from the user's
"""

from stateward_adapters.stores.postgres.store import PostgresStore

__all__ = ["PostgresStore"]
