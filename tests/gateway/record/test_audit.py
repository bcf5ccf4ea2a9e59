"""Reads, mentions and attribution, as `audit` answers from journals."""

import json
import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import Pool, event

from stateward.record.format import entries
from stateward.record.index.audit import Query
from stateward.record.index.index import Index
from stateward.record.storage import journal
from stateward.suite.config import Redaction
from stateward_checks.model.findings import Finding
from tests.support.records import Draft, insert, write_trial


@pytest.fixture
def index(home):
    with Index(home) as index:
        yield index


def mentioning(index, value):
    audit = index.audit(Query(mentions=value))
    return [each.call.tool for each in audit.calls] + [each.table for each in audit.changes]


@pytest.mark.parametrize("is_sealed", [False, True])
def test_mentions_are_whole_words_in_arguments_results_and_rows(home, index, is_sealed):
    draft = Draft(home, redaction=Redaction(("ssn",)))
    draft.call("find", {"order": "ORD-1001"})
    draft.call("read", text=json.dumps({"name": "Zoë\nSmith", "ssn": "078-05-1120", "to": "田中さんへ"}))
    draft.call("write", {"n": 10012}, changes=[insert("customers", id=7, name="sam@example.com", ssn="078-05-1120")])
    if is_sealed:
        draft.finish()
    expected = {
        "1001": ["find"],
        "ZOË": ["read"],
        "smith": ["read"],
        "田中": ["read"],
        "078-05-1120": ["read", "customers"],
        "Sam@Example.com": ["customers"],
        "example@sam.com": [],
        "100": [],
        "text": [],
        "%": [],
    }
    assert {value: mentioning(index, value) for value in expected} == expected


def test_a_mention_reads_only_the_journals_that_have_it(home, index, monkeypatch):
    trials = [write_trial(home, order=order) for order in range(500, 505)]
    index.refresh()
    read, real = set(), journal.read
    monkeypatch.setattr(journal, "read", lambda file, name: read.add(name.id) or real(file, name))
    assert sorted(mentioning(index, "503")) == ["get_order", "orders", "refund_order", "refunds"]
    assert read == {trials[3]}


@pytest.mark.parametrize(("value", "limit", "count"), [("503", None, 4), ("delivered", 2, 2)])
def test_the_work_of_finding_a_mention_does_not_grow_with_the_home(home, index, value, limit, count):
    home.keys.redaction_key()  # A word is then looked for as its digest too.

    def steps_after(orders):
        for order in orders:
            write_trial(home, order=order, response=None)
        steps = []

        def count_steps(connection, *_):
            connection.set_progress_handler(lambda: steps.append(1), 1)

        index.refresh()
        event.listen(Pool, "checkout", count_steps)
        try:
            audit = index.audit(Query(mentions=value), limit=limit)
            assert len(audit.calls + audit.changes) == count
        finally:
            event.remove(Pool, "checkout", count_steps)
            index.close()
        return len(steps)

    assert 0 < steps_after(range(500, 508)) == steps_after(range(508, 530))


def test_every_call_is_listed_on_request(home, index):
    write_trial(home)
    calls = index.audit(Query(calls=True, subject="sam")).calls
    assert [(each.call.tool, each.rows) for each in calls] == [("refund_order", 2), ("get_order", 0)]
    assert [each.call.tool for each in index.audit(Query("refunds", calls=True)).calls] == ["refund_order"]


def test_an_older_record_gives_what_it_holds_and_no_more(home, index):
    draft = Draft(home, agent="support", isolation="observe")
    for name in ("support", "billing"):
        draft.request("initialize", {"clientInfo": {"name": name}})
    draft.identify("erin")
    draft.call("read", changes=[insert("refunds", id=1)])
    draft.change([insert("refunds", id=2)])
    trial = home.trial(draft.finish())
    changes = index.audit(Query()).changes
    assert [(each.attribution, each.agent, each.subject, each.writer) for each in changes] == [
        ("none", None, None, None),
        ("during", None, "erin", None),
    ]
    assert [(each.attribution, each.subject) for each in trial.effects] == [("during", "erin"), ("none", None)]


def test_a_call_that_two_users_sent_rounds_of_is_given_to_neither(home):
    draft = Draft(home)
    for user in ("alice", "bob"):
        draft.identify(user)
        draft.request("tools/call", {"name": "refund"}, call=1)
    trial = home.trial(draft.finish())
    assert (trial.calls[0].subject, [each.subject for each in trial.actors]) == (None, ["alice", "bob"])


def test_a_call_that_holds_the_key_is_ranked_first_and_not_accused(home, index):
    draft = Draft(home)
    calls = (draft.call("refund", {"order": 70}), draft.call("refund", {"order": 7}))
    draft.change([insert("orders", id=7)], calls=calls)
    draft.finish()
    [change] = index.audit(Query()).changes
    assert (change.attribution, [call.seq for call in change.calls]) == ("during", [2, 1])


@pytest.mark.parametrize("failure", ["crash", "store"])
def test_a_call_whose_capture_never_came_is_not_said_to_change_nothing(home, index, failure):
    draft = Draft(home)
    draft.call("first")
    draft.call("last")
    if failure == "store":
        draft.append(entries.Troubled(finding=Finding("evaluation_error", "store `shop` failed")))
    draft.finish("interrupted" if failure == "crash" else None)
    assert [each.captured for each in index.audit(Query(calls=True)).calls] == [False, True]


def test_copies_without_a_transaction_are_merged_only_if_their_captures_overlap(home, index):
    def capture(draft, tracker, number, since, calls=()):
        draft.change([insert("log", id=1)], calls=calls, sighting=entries.Sighting(tracker, number, since))

    def now(draft):
        return list(home.entries(draft.id))[-1].time

    first, second = (Draft(home, isolation="observe", agent=name) for name in ("support", "billing"))
    start = now(first)
    capture(first, "a", 1, start, (first.call("write"),))
    capture(second, "b", 1, start)
    second.call("read")
    capture(second, "b", 2, now(second))
    first.finish(), second.finish()
    assert [(each.attribution, each.agent) for each in index.audit(Query()).changes] == [
        ("none", None),
        ("during", "support"),
    ]


@pytest.mark.parametrize("rebuild", [False, True])
def test_an_index_of_an_earlier_release_is_rebuilt(home, index, rebuild):
    write_trial(home)
    index.refresh()
    with closing(sqlite3.connect(home.folder / "index.sqlite")) as database, database:
        state = json.loads(database.execute("SELECT state FROM stateward1_home_progress").fetchone()[0])
        del state["version"], state["names"]
        database.execute("UPDATE stateward1_home_progress SET state = ?", [json.dumps(state).encode()])
        database.execute("DROP TABLE stateward1_home_terms")
        database.execute("CREATE TABLE stateward1_home_terms (term, position, PRIMARY KEY (term, position))")
    index.refresh(rebuild=rebuild)
    assert "get_order" in mentioning(index, "1001")
