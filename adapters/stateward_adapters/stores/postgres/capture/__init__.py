"""Finds what changed. Baselines are stored in undo data, so stored field names must not change.

reader        chooses between the log and a comparison. Start here.
baseline      every row at the start, on disk
change_log    the triggers and their log, which live in `own_schema`
transactions  the log by transaction, with each one's writer
row_diff      added and removed lines, paired into changes
event_loop    asks a question without a worker thread
large_objects are compared by their digests
"""
