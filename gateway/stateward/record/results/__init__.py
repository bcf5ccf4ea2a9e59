"""Pure functions from stored entries to results. A new field goes in `models`, with a default.

models       the public result classes; start here
evidence     the `Evidence` that grading reads
actors       who made each call, and each change's attribution
hints        which changes came during a call of a read-only tool
model_calls  the agent's calls to its model, and their messages
trials       builds a `TrialResult`
runs         a run's plan and state; builds a `RunResult`
"""
