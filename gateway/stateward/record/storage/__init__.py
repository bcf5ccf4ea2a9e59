"""Append-only files that survive a crash: write a marker, write the file, pin it, remove the marker.

journal       writes, seals and reads one trial's entries; start here
chain         the home's signed log of pins, and the lock that all writers share
sidecar       run files and later additions to a trial; a new kind of signed entry goes through it
recovery      completes what a dead process left, and imports a worker's journal
pins          refuses a file that is not the one that the chain pins
erased_lines  refuses an erased line that the chain does not list
"""
