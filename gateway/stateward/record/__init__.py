"""The tamper-evident record. A trial's journal is the source of truth; all else is rebuilt from it.

The home's *chain* is a signed log that *pins* (copies the hash of) lines of the other files. A *seal*
is a journal's signed last line, and a *marker* file says that another is still being written.
Start at `home`; docs/reference/records/record-format.md is the specification. Each layer imports only those below it:

    export, telemetry   CSV, JSON Lines and ThinkingBox files; OpenTelemetry
    erasure             removing one person's values
    evidence_pack       the bundle for a span of time
    roll_over           having open recordings sealed
    index               listings and audit queries
    verify              integrity checks and bundles
    home, pruning       `Home`, the entry point for reading and writing; deleting old records
    rotation            changing the signing key
    reverted            the files of reverted rows that no journal holds
    results             from entries to grading evidence, `TrialResult` and `RunResult`
    storage             writing, sealing and crash recovery
    redaction           replacing secrets before an entry is stored
    format              the stored entries, lines, paths and keys
"""
