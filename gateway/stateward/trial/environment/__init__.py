"""A trial's stores, services and servers: set-up, change capture and teardown.

Store methods block, so a `ChangeTracker` runs them in a worker thread, one at a time.
Start reading at `Environment`. Anything else that a trial must start belongs in its
`_set_up`, and is stopped in `_tear_down`.

environment    sets up and tears down one trial's stack; also holds what trials share
teardown       what a teardown reverted, and how its steps failed
warm           a stack that is kept from trial to trial, and one trial's use of it
warm_pool      which kept stack a trial gets, and when `warm` is given up
lasting_state  the messages after which a server cannot be kept
stores         each store's baseline and redacted values, and who holds each source
counters       what `/metrics` reports
tracker        captures one store's changes
attribution    which calls may have made a change, and how sure that is
meanwhile      writes as someone else, for the fault of that name
hold           one `restore` source, from a trial's start to its restore, or through a run
holds          when a run's holds start, are polled, make way for ungraded calls and end
strays         tells stray writes from a trial's own, and keeps reverted rows
baseline_check notices a write between two sessions of a held source
bypass         notices writes that miss a trial's copy and land on the source
source_names   finds the name of a source database in a call's arguments
launches       fills in the suite's templates for one trial
network        opens the closed network in which they run
services       starts, probes, watches and stops services
settling       waits for each store's `settle` before the "after" state
pending_stops  services' `stop` commands, also after a crash
scratch        temporary folders, and their removal after a crash
"""
