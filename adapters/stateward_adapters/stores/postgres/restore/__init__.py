"""Returns a database to its baseline, for `isolation: restore` and for `reuse`.

undo_log           saves the baseline durably, and recovers after a crash. Start here.
kept               keeps a baseline between sessions, and brings it up to date from the log
proof              tries the undo beforehand, and refuses what could not be restored
draws              takes back the sequence values that the proof drew
restorer           restores the schema, rows and sequences, then compares with the baseline; a new step goes here
rows               the statement that rewrites rows
schema             drops and creates schema objects
large_objects      saves and restores them
first_fingerprint  for notes of format 1
"""
