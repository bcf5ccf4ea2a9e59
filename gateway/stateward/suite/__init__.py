"""Read and validate a suite, so that each mistake is reported with its line before any agent starts.

YAML is parsed into untyped nodes that know their line; each reader then asks for the type it needs.
Nothing is started, connected to or imported. Start at `reader.read_suite`.

reader, config              the suite file, and the `SuiteConfig` that it becomes
sections/                   the reader of each section of the suite file
tasks/                      task files and their cases
stack                       which stores a call can lead to, through services
wiring                      validates that each server and service is pointed at its stores' copies
rules, matchers             the entries and calls of tasks and standing bans, and their matchers
document, nodes             bytes to text to nodes; nodes to typed values
variables, credentials      `${...}`; finding the secrets to redact
addresses, files            commands, URLs and folders; the files that a suite names
starter/                    `stateward init`

A new task key touches:
1. `stateward_checks/model/task.py`: a field of `Task`. Give it a default, so old hashes hold.
2. `tasks/task_file.py`: `TASK_KEYS` and `_task`; and `stateward/schemas/task.schema.json`.
3. `_STORED_FORMS` in `tasks/task_file.py`, if the value is of a new class. In every case, add a sample to
   `tests/compatibility/test_task_hashes.py`.
4. What acts on it: `stateward_checks/grading/grade.py` for a verdict (and `validation.py`, if it
   names tables), `grading/policy.py` to refuse a call, or `stateward/trial/` for the rest.
5. `tasks/task_writer.py`: `_KEPT_KEYS`, if `accept` should copy it to a task drafted from this one.
6. `docs/reference/suites/tasks.md`, and `tests/gateway/suite/test_task_file.py`.
"""
