import asyncio
import math
import threading
from collections import Counter
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal

import psycopg
import pytest

from stateward_adapters.stores.postgres.capture import baseline, row_diff
from stateward_adapters.stores.protocol import StoreError
from stateward_checks.model.schema import ForeignKey
from stateward_checks.model.values import Json, identity
from tests.support.commands import wait_until
from tests.support.databases.postgres import execute
from tests.support.databases.postgres_shop import SHOP, summary

pytestmark = pytest.mark.usefixtures("as_if_large")

CELLS = [
    ("bool", "'t'", True),
    ("int8", "9223372036854775807", 9223372036854775807),
    ("numeric", "49.900000000000000000000000000000010", Decimal("49.900000000000000000000000000000010")),
    ("numeric", "'NaN'", Decimal("NaN")),
    ("float8", "0.1::float8 + 0.2", 0.1 + 0.2),
    ("float4", "'-Infinity'", -math.inf),
    ("price", "1.50", Decimal("1.50")),
    ("text", "''", ""),
    ("text", "NULL", None),
    ("text", r"""E' a,"b"\\(c)\t\n\r\b\f\013é☃\\N'""", ' a,"b"\\(c)\t\n\r\b\f\vé☃\\N'),
    ("char(3)", "'a'", "a  "),
    ("bytea", r"'\x00ff5c'", b"\x00\xff\\"),
    ("date", "'2024-02-03'", date(2024, 2, 3)),
    ("date", "'0044-03-15 BC'", "0044-03-15 BC"),
    ("time", "'24:00'", "24:00:00"),
    ("timetz", "'01:02:03.5+05:30'", time(1, 2, 3, 500000, timezone(timedelta(minutes=330)))),
    ("timestamp", "'2024-02-03 04:05:06.000007'", datetime.fromisoformat("2024-02-03T04:05:06.000007")),
    ("timestamptz", "'2024-02-03 04:05+02'", datetime(2024, 2, 3, 2, 5, tzinfo=UTC)),
    ("timestamptz", "'infinity'", "infinity"),
    ("interval", "'1 month -2 days 3 seconds'", "1 mon -2 days +00:00:03"),
    ("jsonb", "'null'", Json("null")),
    ("json", """'{"b": 1.10,  "a": "\\n"}'""", Json('{"b": 1.10,  "a": "\\n"}')),
    ("numeric[]", "'{{1.50,NULL},{NaN,-4}}'", Json('[[1.50, null], ["NaN", -4]]')),
    ("text[]", r"""ARRAY['NULL', NULL, 'a,"\}', '']""", Json(r'["NULL", null, "a,\"\\}", ""]')),
    ("bool[]", "'{t,f}'", Json("[true, false]")),
    ("int[]", "'[0:1]={7,8}'", "[0:1]={7,8}"),
    ("box[]", "'{(1,1),(0,0);(2,2),(0,0)}'", "{(1,1),(0,0);(2,2),(0,0)}"),
    ("pair", "ROW(1, 'a b')", '(1,"a b")'),
    ("uuid", "'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
    ("inet", "'10.0.0.1/8'", "10.0.0.1/8"),
    ("int4range", "'[1,3]'", "[1,4)"),
    ("varbit", "'0101'", "0101"),
    ("tsvector", "'b a'", "'a' 'b'"),
    ("point", "'(1.5,2)'", "(1.5,2)"),
]
ODD_SETTINGS = """
    SET TimeZone = 'Asia/Tokyo'; SET DateStyle = 'German'; SET IntervalStyle = 'iso_8601';
    SET extra_float_digits = -5; SET bytea_output = 'escape';
"""


@pytest.fixture
def shop(postgres, bench):
    postgres.execute(SHOP)
    return bench.begin(bench.store())


def changes_after(session, sql):
    execute(session.address["url"], sql)
    return summary(session.capture())


@pytest.mark.parametrize("isolation", ["restore", "observe"])
def test_every_type_arrives_whole_whatever_the_writer_has_set(postgres, bench, isolation):
    columns = ", ".join(f"c{number} {name}" for number, (name, _, _) in enumerate(CELLS))
    insert = f"INSERT INTO cells VALUES ({', '.join(sql for _, sql, _ in CELLS)})"
    postgres.execute(
        f"CREATE DOMAIN price AS numeric; CREATE TYPE pair AS (a int, b text); CREATE TABLE cells ({columns})"
    )
    postgres.execute(insert)
    before, expected = postgres.dump(), [identity(cell) for _, _, cell in CELLS]
    session = bench.begin(bench.store(isolation=isolation))

    [queried] = session.query("SELECT * FROM cells", timeout=30, max_rows=1)
    assert list(queried.values())[4:] == [cell for _, _, cell in CELLS][4:]
    for sql, op in [(insert, "insert"), ("DELETE FROM cells", "delete")]:
        postgres.execute(ODD_SETTINGS + sql)
        change, *_ = session.capture()
        assert change.op == op
        assert [identity(cell) for cell in (change.after or change.before).values()] == expected
    session.close()
    assert (postgres.dump() == before) == (isolation == "restore")


def test_each_way_of_writing_is_seen_by_the_log(shop):
    assert set(shop.schema) == {
        *("customers", "orders", "billing.invoices", "events", "notes", "old_notes", "audit", "takings")
    }
    assert shop.schema["orders"].foreign_keys == (ForeignKey(("customer",), "customers", ("id",)),)
    assert [column.name for column in shop.schema["orders"].columns if column.generated] == ["id"]

    assert changes_after(shop, "DELETE FROM customers WHERE id = 1") == [
        ("audit", "insert", 5),
        ("audit", "insert", 6),
        ("billing.invoices", "delete", 1),
        ("customers", "delete", 1),
        ("customers", "update", 2),
        ("orders", "delete", 1),
    ]
    assert changes_after(shop, "UPDATE events SET region = 'us' WHERE id = 1") == [
        ("events", "delete", 1, "eu"),
        ("events", "insert", 1, "us"),
    ]
    assert changes_after(shop, "TRUNCATE events") == [("events", "delete", 1, "us"), ("events", "delete", 2, "us")]
    assert changes_after(shop, "TRUNCATE notes") == [("notes", "delete")] * 3 + [("old_notes", "delete")]
    replica = "SET session_replication_role = replica; UPDATE orders SET total = 6 WHERE id = 2"
    assert changes_after(shop, replica) == [("orders", "update", 2)]
    refresh = "REFRESH MATERIALIZED VIEW CONCURRENTLY takings"
    assert changes_after(shop, refresh) == [("takings", "delete"), ("takings", "insert")]
    with psycopg.connect(shop.address["url"], autocommit=True) as server:
        server.execute("CREATE TEMP TABLE scratch (id serial PRIMARY KEY, t text); INSERT INTO scratch DEFAULT VALUES")
        server.execute("VACUUM ANALYZE orders")
        assert list(shop.capture()) == []
    assert (shop.method, shop.pace) == ("trigger log, comparing 1 without triggers", "around_calls")


def test_truncate_under_an_old_snapshot_loses_no_row(shop):
    with psycopg.connect(shop.address["url"]) as server:
        server.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        assert changes_after(shop, "INSERT INTO events VALUES (3, 'eu')") == [("events", "insert", 3, "eu")]
        server.execute("TRUNCATE events_eu")
    assert summary(shop.capture()) == [("events", "delete", 1, "eu"), ("events", "delete", 3, "eu")]


def test_after_ddl_everything_is_compared_and_nothing_is_reported_twice(shop):
    assert changes_after(shop, "UPDATE events SET note = 'x' WHERE id = 1") == [("events", "update", 1, "eu")]
    unseen = (
        "ALTER TABLE events_us DISABLE TRIGGER USER; DELETE FROM events_us; ALTER TABLE events_us ENABLE TRIGGER USER"
    )
    assert changes_after(shop, unseen) == [("events", "delete", 2, "us")]
    assert "comparing everything" in shop.method
    for sql, expected in [
        (
            "SET session_replication_role = replica; INSERT INTO events VALUES (5, 'us')",
            [("events", "insert", 5, "us")],
        ),
        ("CREATE TABLE extra (id serial PRIMARY KEY)", [("extra", "create")]),
        ("INSERT INTO extra DEFAULT VALUES", [("extra", "insert", 1)]),
        ("ALTER TABLE extra ADD price int DEFAULT 3", [("extra", "alter"), ("extra", "update", 1)]),
        (
            "ALTER TABLE extra RENAME TO spare",
            [("extra", "delete", 1), ("extra", "drop"), ("spare", "create"), ("spare", "insert", 1)],
        ),
        ("ALTER TABLE notes DISABLE TRIGGER ALL", [("notes", "alter")]),
        ("DELETE FROM ONLY notes WHERE n IS NULL", [("notes", "delete")]),
        (
            "ALTER TYPE mood RENAME VALUE 'calm' TO 'glad'",
            [("customers", "alter"), *(("customers", "update", n) for n in (1, 2, 3)), ("mood", "alter")],
        ),
        (
            "DROP INDEX orders_by_customer; DROP VIEW big_orders",
            [("big_orders", "drop"), ("orders_by_customer", "drop")],
        ),
        ("GRANT DELETE ON audit TO PUBLIC", [("audit", "alter")]),
        ("VACUUM FULL orders", []),
    ]:
        assert changes_after(shop, sql) == expected, sql


@pytest.mark.parametrize(
    "attack",
    [
        "DELETE FROM {log}",
        "INSERT INTO {log} (relation, gone, came) SELECT relation, came, gone FROM {log}",
        "ALTER TABLE {log} DISABLE TRIGGER ALL; TRUNCATE {log}; ALTER TABLE {log} ENABLE ALWAYS TRIGGER append_only",
        "CREATE OR REPLACE FUNCTION _stateward._stateward_record() RETURNS trigger "
        "LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'",
        "DROP TRIGGER _stateward_rows ON items",
        "DROP SCHEMA _stateward CASCADE",
    ],
)
def test_tampering_is_an_error_and_hides_nothing(postgres, bench, attack):
    postgres.execute("CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1), (2)")
    before, session = postgres.dump(), bench.begin(bench.store(isolation="restore"))
    postgres.execute("DELETE FROM items WHERE id = 1")
    with psycopg.connect(postgres.url, autocommit=True) as agent:
        agent.pgconn.exec_(attack.format(log="_stateward._stateward_log").encode())
    postgres.execute("DELETE FROM items WHERE id = 2")

    seen = []
    with pytest.raises(StoreError, match="change log or its triggers"):
        seen.extend(session.capture())
    assert summary(seen) == [("items", "delete", 1), ("items", "delete", 2)]
    with pytest.raises(StoreError, match="change log or its triggers"):
        list(session.capture(final=True))
    session.close()
    assert postgres.dump() == before


def test_no_row_is_lost_among_concurrent_writers(postgres, bench):
    postgres.execute("CREATE TABLE hits (id serial PRIMARY KEY)")
    session = bench.begin(bench.store())

    def write():
        with psycopg.connect(session.address["url"]) as server:
            for _ in range(100):
                server.execute("SET synchronous_commit = off; INSERT INTO hits DEFAULT VALUES")
                server.commit()

    writers, seen = [threading.Thread(target=write) for _ in range(4)], Counter()
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        seen.update(change.key["id"] for change in session.capture())
    seen.update(change.key["id"] for change in session.capture())
    assert seen == Counter(range(1, 401))
    assert session.method == "trigger log"


@pytest.mark.parametrize("isolation", ["clone", "observe"])
def test_a_capture_without_changes_is_one_round_trip(postgres, bench, isolation, monkeypatch):
    postgres.execute(SHOP)
    session = bench.begin(bench.store(isolation=isolation))
    assert changes_after(session, "DELETE FROM events_eu") == [("events", "delete", 1, "eu")]
    waits, wait = [], psycopg.Connection.wait
    monkeypatch.setattr(psycopg.Connection, "wait", lambda *given, **named: waits.append(1) or wait(*given, **named))
    assert list(session.capture()) == []
    assert len(waits) == 1


@pytest.mark.parametrize("isolation", ["clone", "restore"])
def test_changes_too_many_for_memory_go_through_the_disk(postgres, bench, isolation, monkeypatch):
    monkeypatch.setattr(row_diff, "MEMORY_BYTES", 5000)
    postgres.execute(
        "CREATE TABLE many AS SELECT id, 0 AS n FROM generate_series(1, 300) id; ALTER TABLE many ADD PRIMARY KEY (id)"
    )
    session = bench.begin(bench.store(isolation=isolation))
    updates = sorted((("many", "update", n) for n in range(1, 301)), key=str)
    assert changes_after(session, "UPDATE many SET n = 1") == updates
    assert changes_after(session, "UPDATE many SET n = 2; CREATE INDEX many_n ON many (n)") == [
        *updates,
        ("many_n", "create"),
    ]
    session.close()
    assert postgres.execute("SELECT sum(n) FROM many") == [(0,)]
    assert not list(bench.workspace().scratch.glob("*.db"))


def test_an_open_transaction_is_seen_and_waited_for_only_briefly(postgres, bench):
    postgres.execute(SHOP)
    session = bench.begin(bench.store(isolation="observe"))
    with postgres.connect(autocommit=False) as server:
        server.execute("SELECT FROM orders")
        assert not session.writing()
        server.execute("TRUNCATE old_notes")
        assert session.writing()
        assert list(session.capture()) == []
        with pytest.raises(StoreError, match="another connection holds a lock"):
            list(session.capture(final=True))
    assert summary(session.capture(final=True)) == [("old_notes", "delete")]
    assert "deferred" in session.method


def test_observers_share_one_log_and_the_last_removes_it(postgres, bench):
    postgres.execute(SHOP)
    before = postgres.dump()
    first, second = (
        bench.begin(bench.store(isolation="observe", triggers=True, home=home), graded=False) for home in "ab"
    )
    postgres.execute("INSERT INTO events VALUES (9, 'eu')")
    assert summary(first.capture()) == summary(second.capture()) == [("events", "insert", 9, "eu")]
    first.close()
    assert changes_after(second, "DELETE FROM events WHERE id = 9") == [("events", "delete", 9, "eu")]
    assert second.method == "trigger log, comparing 1 without triggers"
    second.close()
    assert postgres.dump() == before


def test_ddl_in_a_database_too_large_to_read_is_an_error(postgres, bench, monkeypatch):
    monkeypatch.setattr(baseline, "MAX_READ_BYTES", -1)
    postgres.execute(SHOP)
    session = bench.begin(bench.store(isolation="observe", triggers=True))
    assert changes_after(session, "DELETE FROM events_eu") == [("events", "delete", 1, "eu")]
    with pytest.raises(StoreError, match="too large"):
        changes_after(session, "ALTER TABLE notes DISABLE TRIGGER ALL")


def test_a_query_can_only_read(shop):
    assert shop.query("-- all\nSELECT count(*) AS n FROM orders WHERE '%s' <> '';", timeout=30, max_rows=1) == [
        {"n": 3}
    ]
    for sql in [
        "SELECT 1; COMMIT; DELETE FROM notes",
        "WITH gone AS (DELETE FROM notes RETURNING 1) SELECT * FROM gone",
        "SELECT nextval('audit_id_seq')",
    ]:
        with pytest.raises(StoreError, match="only reads"):
            shop.query(sql, timeout=30, max_rows=9)
    with pytest.raises(StoreError, match=r"more than 0\.1 seconds"):
        shop.query("SELECT pg_sleep(60)", timeout=0.1, max_rows=1)
    assert list(shop.capture(final=True)) == []


@pytest.mark.parametrize("isolation", ["clone", "restore", "observe"])
def test_the_final_capture_reports_the_large_objects_that_changed(postgres, bench, isolation):
    postgres.execute("SELECT lo_from_bytea(number, 'old') FROM generate_series(70001, 70003) AS number")
    session = bench.begin(bench.store(isolation=isolation))
    execute(session.address["url"], "SELECT lo_put(70001, 0, 'new'), lo_unlink(70002), lo_create(70004)")
    assert summary(session.capture(final=True)) == [
        ("pg_largeobject", "delete", 70002),
        ("pg_largeobject", "insert", 70004),
        ("pg_largeobject", "update", 70001),
    ]
    assert list(session.capture(final=True)) == []
    if isolation == "restore":
        session.close()
        contents = postgres.execute("SELECT oid, lo_get(oid) FROM pg_largeobject_metadata ORDER BY 1")
        assert contents == [(oid, b"old") for oid in (70001, 70002, 70003)]


def test_a_large_object_that_cannot_be_read_is_an_error_unless_it_is_ignored(postgres, bench):
    postgres.execute("SELECT lo_create(70001)")
    _, url = postgres.role()
    with pytest.raises(StoreError, match=r"large object 70001.*add `pg_largeobject` to `ignore`"):
        bench.begin(bench.store(isolation="observe", url=url), graded=False)
    session = bench.begin(bench.store(isolation="observe", url=url, ignore=("pg_largeobject",)), graded=False)
    assert list(session.capture(final=True)) == []


def test_only_a_store_that_is_surely_unchanged_says_so_on_the_event_loop(postgres, bench):
    def answers():
        """Before a capture, and after one. Any commit on the server, such as autovacuum's, makes it a no."""
        before, changes = asyncio.run(session.is_unchanged()), summary(session.capture())
        wait_until(lambda: not list(session.capture()) and asyncio.run(session.is_unchanged()))
        return before, changes

    postgres.execute("CREATE TABLE t (id int PRIMARY KEY)")
    session = bench.begin(bench.store())
    execute(session.address["url"], "INSERT INTO t VALUES (1)")
    assert answers() == (False, [("t", "insert", 1)])
    others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    execute(session.address["url"], f"SELECT pg_terminate_backend(pid, 5000) {others}")
    assert not asyncio.run(session.is_unchanged())
