"""`isolation: clone`: a private template of the source, and a copy of it for each trial.

copies          builds the template, and hands out, reuses and drops copies. Start here.
template        copies the source, with CREATE DATABASE or through a dump
dump            loads a dump, without the objects that the role may not create
programs        finds and runs pg_dump and pg_restore
foreign         keeps a copy from writing to other databases
event_triggers  keeps the user's event triggers from recording our DDL
source_writes   shows a write that has missed the copy
databases       names, creates and drops our databases
"""
