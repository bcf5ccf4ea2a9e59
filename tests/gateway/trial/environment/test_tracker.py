import asyncio
import json
import os
import sqlite3
from contextlib import AsyncExitStack, closing

import pytest

from stateward.record.format.entries import Changed, Message
from stateward.record.home import Home
from stateward.suite.reader import read_suite
from stateward.trial.environment.holds import Holds
from stateward.trial.environment.scratch import Scratch
from stateward.trial.environment.stores import Stores
from stateward_checks.model.errors import EvaluationError
from tests.support.suites import STAR, Notes

pytestmark = pytest.mark.anyio


class Sink:
    def __init__(self):
        self.changed, self.errors = [], []

    def record(self, entry):
        if isinstance(entry, Changed):
            self.changed.append(entry)

    def record_error(self, error):
        self.errors.append(str(error))

    @property
    def attributed(self):
        return [(entry.calls, change.table) for entry in self.changed for change in entry.changes]


@pytest.fixture
async def track(tmp_path):
    """Return a tracker on a real SQLite copy, and a sink that has joined it."""
    async with AsyncExitStack() as stack:

        async def start(store=None, graded=True, **limits):
            Notes(tmp_path, store, limits=limits)
            config = read_suite(tmp_path / "stateward.yaml", os.environ)
            scratch = stack.enter_context(closing(Scratch(tmp_path / "home", os.environ)))
            holds = Holds(config, Home(tmp_path / "home", {}), reach_servers=None)
            stores = Stores(config.stores, scratch.workspace, config.limits, holds)
            stack.push_async_callback(stores.close)
            tracker = await stores.open(config.stores["db"], None, graded=graded)
            stack.callback(tracker.session.close)
            tracker.session.hold(graded=graded)
            tracker.session.begin()
            sink = Sink()
            tracker.join(sink, "trial")
            return tracker, sink

        yield start


def write(tracker, script):
    with closing(sqlite3.connect(tracker.session.address["path"])) as connection:
        connection.executescript(script)


def log_lines(count):
    return "".join(f"INSERT INTO log VALUES ('{number}');" for number in range(count))


async def test_a_change_belongs_to_every_call_in_flight_and_to_no_other(track):
    tracker, sink = await track()
    write(tracker, log_lines(1))
    await tracker.before_call(sink, 1)
    await tracker.before_call(sink, 2)
    write(tracker, STAR)
    await tracker.after_call(sink, 1)
    write(tracker, STAR)
    await tracker.after_call(sink, 2)
    assert sink.attributed == [((), "log"), ((1, 2), "notes"), ((2,), "notes")]


def request(read_only=False, **arguments):
    text = json.dumps({"params": {"arguments": arguments}})
    return Message(server="notes", sender="agent", text=text, read_only=read_only)


async def call_by(actor, tracker, sink, script, **options):
    """Return the attribution of what is written while this actor's call is in flight."""
    await tracker.before_call(sink, 1, actor, **options)
    write(tracker, script)
    await tracker.after_call(sink, 1)
    return sink.changed[-1].attribution


@pytest.mark.parametrize(("store", "has_services"), [({"settle": 60}, False), ({}, True)])
async def test_where_late_writes_are_expected_no_call_after_another_actors_is_named(track, store, has_services):
    tracker, sink = await track(store, graded=False)
    actors = ("alice", "alice", "zoe", "zoe")
    of = {"alice": request(), "zoe": request(note=1)}
    seen = [await call_by(actor, tracker, sink, STAR, request=of[actor], has_services=has_services) for actor in actors]
    assert seen == ["call", "call", "during", "during"]


@pytest.mark.parametrize(
    ("earlier", "in_flight", "script", "attribution"),
    [
        (request(note=1), request(note=2), STAR, "during"),
        (request(note=1), request(note=1), STAR, "during"),
        (request(), request(), STAR, "during"),
        (request(note=2), request(note=1, read_only=True), STAR, "during"),
        (request(note=2, text="x" * 5000), request(note=1), STAR, "during"),
        (request(note=1), request(text="a b"), f"{STAR}; INSERT INTO log VALUES ('a b')", "during"),
        (request(note=2), request(note=1), STAR, "call"),
        (request(note=1, read_only=True), request(note=1), STAR, "call"),
    ],
)
async def test_after_another_actor_a_write_is_by_a_call_only_if_that_explains_it_best(
    track, earlier, in_flight, script, attribution
):
    tracker, sink = await track(graded=False)
    await tracker.before_call(sink, 2, "alice", earlier)
    await tracker.after_call(sink, 2)
    assert await call_by("zoe", tracker, sink, script, request=in_flight) == attribution


async def test_a_call_that_got_no_reply_may_still_write(track):
    tracker, sink = await track(graded=False)
    await tracker.before_call(sink, 2, "alice", request())
    await tracker.after_call(sink, 2, has_reply=False)
    assert await call_by("zoe", tracker, sink, STAR, request=request(note=1)) == "during"
    assert await call_by("alice", tracker, sink, log_lines(1), request=request(line=0)) == "call"


async def test_a_table_once_written_outside_a_call_is_in_doubt_from_then_on(track):
    tracker, sink = await track(graded=False)
    assert await call_by("alice", tracker, sink, log_lines(1), request=request()) == "call"
    write(tracker, log_lines(1))
    assert await call_by("zoe", tracker, sink, STAR, request=request(note=1)) == "call"
    assert await call_by("zoe", tracker, sink, log_lines(1), request=request(line=0)) == "during"


async def test_a_shared_tracker_tells_only_the_trial_that_was_calling(track):
    tracker, caller = await track(graded=False)
    old_journal, new_journal = Sink(), Sink()
    tracker.join(old_journal, "other trial")
    tracker.join(new_journal, "other trial")
    await tracker.before_call(caller, 7)
    write(tracker, STAR)
    await tracker.after_call(caller, 7)
    write(tracker, log_lines(1))
    await tracker.capture()
    assert caller.attributed == [((7,), "notes"), ((), "log")]
    assert (old_journal.attributed, new_journal.attributed) == ([], [((), "log")])


async def test_a_failed_capture_keeps_what_was_read_and_is_reported_once(track, monkeypatch):
    tracker, sink = await track()
    capture = tracker.session.capture

    def fail_midway(*, final):
        yield from capture(final=final)
        raise OSError("disk gone")

    await tracker.before_call(sink, 1)
    monkeypatch.setattr(tracker.session, "capture", fail_midway)
    write(tracker, STAR)
    await tracker.after_call(sink, 1)
    await tracker.wait_until_quiet()
    await tracker.capture(final=True)
    assert sink.attributed == [((1,), "notes")]
    assert sink.errors == ["store `db` failed: OSError: disk gone"]
    assert tracker.failure is not None


@pytest.mark.parametrize(("graded", "expected"), [(True, [(2, 0), (1, 1)]), (False, [(2, 0), (2, 0)])])
async def test_the_budget_covers_a_whole_graded_trial_but_one_capture_of_an_audit(track, graded, expected):
    tracker, sink = await track(graded=graded, diff_rows=3)
    for _ in range(2):
        write(tracker, "INSERT INTO notes (body) VALUES ('a'), ('b')")
        await tracker.capture()
    assert [(len(entry.changes), sum(each.count for each in entry.unlisted)) for entry in sink.changed] == expected


async def test_ignored_rows_cannot_use_up_the_budget(track):
    tracker, sink = await track({"ignore": ["log"]}, diff_rows=2)
    for script in (log_lines(5), STAR):
        write(tracker, script)
        await tracker.capture()
    assert [table for _, table in sink.attributed] == ["log", "log", "notes"]
    assert [(each.table, each.count) for entry in sink.changed for each in entry.unlisted] == [("log", 3)]


async def test_settle_waits_for_a_late_write(track):
    tracker, sink = await track({"settle": 0.3})
    asyncio.get_running_loop().call_later(0.1, write, tracker, STAR)
    await tracker.wait_until_quiet()
    await tracker.capture(final=True)
    assert sink.attributed == [((), "notes")]


async def test_a_store_that_is_never_quiet_is_an_error(track, monkeypatch):
    tracker, _ = await track({"settle": 0.05}, drain_seconds=0.1)
    capture = tracker.session.capture

    def write_first(*, final):
        write(tracker, STAR)
        return capture(final=final)

    monkeypatch.setattr(tracker.session, "capture", write_first)
    with pytest.raises(EvaluationError, match="store `db` was never quiet"):
        await tracker.wait_until_quiet()
