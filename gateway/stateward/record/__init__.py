"""The record. The journal is the one source of truth; results, spans and the index are rebuilt from it.

Start at `home`, and read docs/record-format.md for the words: a *pin* is the chain's copy of a line's hash, a *seal* is
a journal's signed last line, and a *marker* is a file that says that another is still being written.

    stored formats    entries (in a journal), marks (signed), lines, serial, layout, ids
    writing           journal, annex, chain, keys, recovery, pruning
    hiding secrets    redaction (what of each entry), masking (how), known_values, named_values
    reading           evidence (for grading), trials and runs (which build `results`), audit
    searching         index, indexing, index_database, index_tables, summaries
    proving           verify, bundle, inspection
    exporting         tabular, thinkingbox, telemetry
"""
