import signal
import subprocess
import sys
from pathlib import Path

import pytest

from stateward_adapters.stores.mysql.restore.restorer import Restorer
from stateward_adapters.stores.protocol import StoreError
from tests.support.databases.deployments import on
from tests.support.databases.mysql import connect, execute
from tests.support.databases.mysql_shop import operations

ROWS = """
    UPDATE orders SET total = 1 WHERE id = 3; DELETE FROM customers WHERE id < 2;
    INSERT INTO customers (name) VALUES ('Sam'); INSERT INTO orders (customer, total) VALUES (50, 1);
    DELETE FROM audit WHERE line = 'z' LIMIT 1; UPDATE tags SET name = 'NEW' WHERE name = 'new'
"""
DDL = """
    RENAME TABLE customers TO people; ALTER TABLE orders DROP COLUMN doubled, ADD note TEXT; TRUNCATE audit;
    DROP TRIGGER second_in_name; DROP FUNCTION spent; DROP VIEW names; CREATE TABLE names (a INT);
    DROP TABLE tags; CREATE VIEW tags AS SELECT 1; CREATE PROCEDURE stray() DO 0; ALTER DATABASE CHARACTER SET latin1
"""

# A trial that kills itself as it is about to send a certain statement, or to call a certain function.
DYING = """
import os, signal, sys
from pathlib import Path
from stateward_adapters.stores.mysql import MysqlStore
from stateward_adapters.stores.mysql import server
from stateward_adapters.stores.mysql.restore import undo_log
from stateward_adapters.stores.protocol import StoreSpec, Workspace
from stateward_checks.model.task import Sql

url, scratch, durable, work, *stages = sys.argv[1:]

def dying(function, stage, describe):
    def wrapped(*arguments):
        if describe(*arguments).startswith(stage):
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments)
    return wrapped

for stage in stages:
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        input()
        continue
    store = MysqlStore(StoreSpec("shop", Path(), url=url, isolation="restore"), Workspace(Path(scratch), Path(durable)))
    session = store.open(None)
    undo_log.sync = dying(undo_log.sync, stage, lambda path: "sync " + ("file" if path.is_file() else "folder"))
    session.hold(graded=True)
    session.apply(Sql(work))
    session.begin()
    text = lambda _, sql: sql if isinstance(sql, str) else sql.decode(errors="replace")
    server.Connection.execute = dying(server.Connection.execute, stage, text)
    session.put_back()
    os._exit(0)
"""
STAGES = [
    "sync file",
    "sync folder",
    "DO 0",
    "CREATE TABLE",
    "DROP TRIGGER",
    "DELETE FROM",
    "INSERT INTO `orders`",
    "INSERT INTO `tags`",
    "CREATE DEFINER",
    "ALTER TABLE",
    "DROP PROCEDURE `",
]


@on("mariadb", "my80-owner", "my9")
def test_rows_counters_and_timestamps_are_restored_and_no_trigger_fires(bench, shop):
    before = shop.dump()
    session = bench.begin(bench.store(isolation="restore"))
    shop.execute(ROWS + ("; INSERT INTO tickets (title) VALUES ('x'); DO SETVAL(numbers, 9999)" * shop.is_mariadb))
    seen = operations(session.capture())
    assert operations(session.put_back()) == seen
    assert ("orders", "delete", 1) in seen
    assert shop.dump() == before


@pytest.mark.parametrize("damage", [DDL, "DROP DATABASE {}"], ids=["objects", "database"])
@on("mariadb", "my9-owner")
def test_changes_of_schema_are_restored(bench, deployment, shop, damage):
    before = shop.dump()
    session = bench.begin(bench.store(isolation="restore"))
    deployment.execute(damage.format(shop.name))
    assert ("tags", "delete", "new") in operations(session.put_back())
    assert shop.dump() == before


def test_after_a_kill_at_any_stage_clean_restores_everything(bench, shop):
    before, workspace = shop.dump(), bench.workspace()
    work = ROWS + "; ALTER TABLE tags ADD extra INT"
    command = [sys.executable, "-c", DYING, shop.url, workspace.scratch, workspace.durable, work, *STAGES]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as trials:
        for stage in STAGES:
            assert int(trials.stdout.readline()) == -signal.SIGKILL, stage
            list(bench.unprepared(isolation="restore").clean())
            assert shop.dump() == before, stage
            assert {file.suffix for file in workspace.durable.iterdir()} <= {".jsonl"}, stage
            print(file=trials.stdin, flush=True)


def crash(session):
    session._undo_file = None
    session.close()


def test_another_home_undoes_a_crashed_trial_or_refuses_to_go_on(bench, shop):
    before = shop.dump()
    session = bench.begin(bench.store(isolation="restore"))
    shop.execute(ROWS)
    crash(session)
    other, [file] = bench.store(isolation="restore", home="other"), bench.workspace().durable.glob("mysql-*")

    hidden = file.rename(file.with_name("on another machine"))
    with pytest.raises(StoreError, match=r"out of reach.*stateward clean"):
        bench.begin(other)
    hidden.rename(file)
    bench.begin(other, graded=False).close()
    assert shop.dump() == before


def test_what_is_undone_after_a_crash_is_written_down(bench, shop):
    crash(bench.begin(bench.store(isolation="restore")))
    shop.execute("INSERT INTO customers (name) VALUES ('by a colleague')")
    [said] = bench.unprepared(isolation="restore").clean()
    assert "by a colleague" in Path(said.partition("listed in ")[2]).read_text()


def test_undo_data_is_not_applied_to_a_database_that_was_made_anew(bench, shop):
    crash(bench.begin(bench.store(isolation="restore")))
    shop.execute(f"DROP DATABASE {shop.name}; CREATE DATABASE {shop.name}; CREATE TABLE {shop.name}.fresh (a INT)")
    before = shop.dump()
    [said] = bench.unprepared(isolation="restore").clean()
    assert Path(said.partition("kept in ")[2]).exists()
    bench.begin(bench.store(isolation="restore")).close()
    assert shop.dump() == before


def test_a_trial_that_dropped_the_marker_is_still_pending_when_the_restore_fails(bench, shop, monkeypatch):
    before = shop.dump()
    session = bench.begin(bench.store(isolation="restore"))
    shop.execute(f"{ROWS}; DROP PROCEDURE stateward_undo_owed")
    with monkeypatch.context() as patch:
        patch.setattr(Restorer, "run", lambda *_: Path("/no such file").read_bytes())
        with pytest.raises(StoreError):
            session.close()
    list(bench.unprepared(isolation="restore").clean())
    assert shop.dump() == before


def test_an_open_transaction_fails_the_restore_and_keeps_the_undo_data(bench, shop):
    before = shop.dump()
    session = bench.begin(bench.store(isolation="restore"))
    with connect(shop.url) as server:
        server.cursor().execute("UPDATE customers SET name = 'late' WHERE id = 1")
        with pytest.raises(StoreError, match="`customers` could not be restored"):
            session.close()
        server.commit()
    assert len(list(bench.unprepared(isolation="restore").clean())) == 1
    assert shop.dump() == before


def test_an_idle_reader_does_not_keep_rows_from_being_restored(bench, shop):
    before = shop.dump()
    session = bench.begin(bench.store(isolation="restore"))
    with connect(shop.url) as server:
        server.cursor().execute("UPDATE customers SET name = 'Kim' WHERE id = 1")
        server.commit()
        server.cursor().execute("SELECT * FROM customers")
        session.close()
    assert shop.dump() == before


def test_a_lost_connection_is_an_error_and_the_store_is_still_restored(bench, mysql):
    mysql.execute("CREATE TABLE t (a INT)")
    session = bench.begin(bench.store(isolation="restore", url=mysql.user("ALL ON {}.*")))
    mysql.execute("INSERT INTO t VALUES (1)")
    ours = f"SELECT max(id) FROM information_schema.processlist WHERE user = '{mysql.accounts[0]}'"
    execute(mysql.server_url, f"KILL {execute(mysql.server_url, ours)[0][0]}")
    with pytest.raises(StoreError, match="connection was lost"):
        list(session.capture())
    assert operations(session.put_back()) == [("t", "insert")]
    assert mysql.execute("SELECT * FROM t") == []


def test_ungraded_trials_share_a_source(bench, mysql):
    sessions = [bench.begin(bench.store(isolation="restore", home=home), graded=False) for home in ("a", "b")]
    mysql.execute("CREATE TABLE t (a INT)")
    assert [operations(session.capture()) for session in sessions] == [[("t", "create")]] * 2
    with pytest.raises(StoreError, match="held by another trial"):
        bench.begin(bench.store(isolation="restore"))


def test_the_baseline_has_a_digest_that_outlasts_a_trial_and_follows_the_source(bench, shop):
    store = bench.unprepared(isolation="restore")
    digest, session = store.prepare(), bench.begin(store)
    shop.execute(ROWS)
    assert bench.unprepared(isolation="restore").prepare() is None
    session.close()
    assert bench.unprepared(isolation="restore").prepare() == digest
    shop.execute(ROWS)
    assert bench.unprepared(isolation="restore").prepare() not in (digest, None)


@pytest.mark.parametrize(
    ("deployment", "holding"),
    [("mariadb-owner", "LOCK TABLES a WRITE"), ("my80", "SELECT * FROM a FOR UPDATE")],
    indirect=["deployment"],
)
def test_a_table_that_resists_is_named_and_the_others_are_restored(bench, mysql, holding):
    mysql.execute("CREATE TABLE a (x INT PRIMARY KEY); CREATE TABLE b (id INT AUTO_INCREMENT PRIMARY KEY, x TEXT)")
    before, table_b = mysql.dump(), mysql.execute("SHOW CREATE TABLE b")
    session = bench.begin(bench.store(isolation="restore"))
    mysql.execute("INSERT INTO a VALUES (1); INSERT INTO b (x) VALUES ('reverted')")
    with connect(mysql.url) as other:
        other.cursor().execute(holding)
        with pytest.raises(StoreError, match=r": `a` could not be restored \(another connection holds") as raised:
            session.close()
    assert (mysql.execute("SELECT * FROM b"), mysql.execute("SHOW CREATE TABLE b")) == ([], table_b)
    assert "reverted" in Path(str(raised.value).partition("listed in ")[2].partition(";")[0]).read_text()
    list(bench.unprepared(isolation="restore").clean())
    assert mysql.dump() == before


def test_a_write_that_lands_during_the_restore_is_undone_and_listed(bench, mysql, monkeypatch):
    mysql.execute("CREATE TABLE t (a INT PRIMARY KEY)")
    session = bench.begin(bench.store(isolation="restore"))
    mysql.execute("INSERT INTO t VALUES (1)")
    late, restore = iter(["INSERT INTO t VALUES (2)"]), Restorer._restore
    monkeypatch.setattr(Restorer, "_restore", lambda *args: (mysql.execute(next(late, "DO 0")), restore(*args)))
    assert operations(session.put_back()) == [("t", "insert", 1), ("t", "insert", 2)]
    assert mysql.execute("SELECT * FROM t") == []


@pytest.mark.parametrize(
    ("engine", "trial"), [("InnoDB", "DO 0"), ("MyISAM", "DO 0"), ("InnoDB", "ALTER TABLE t COMMENT 'altered'")]
)
def test_a_write_just_before_a_whole_table_is_rewritten_is_listed(bench, mysql, monkeypatch, engine, trial):
    mysql.execute(f"CREATE TABLE t (a INT) ENGINE = {engine}")
    session = bench.begin(bench.store(isolation="restore"))
    mysql.execute(f"INSERT INTO t VALUES (1); {trial}")
    late, restore = iter(["INSERT INTO t VALUES (2)"]), Restorer._restore
    monkeypatch.setattr(Restorer, "_restore", lambda *args: (mysql.execute(next(late, "DO 0")), restore(*args)))
    assert [change.after for change in session.put_back() if change.op == "insert"] == [{"a": 1}, {"a": 2}]
    assert mysql.execute("SELECT * FROM t") == []


def test_an_excluded_table_is_left_alone_also_by_a_suite_that_does_not_exclude_it(bench, shop):
    session = bench.begin(bench.store(isolation="restore", exclude=("aud*", *bench.spec.exclude)))
    shop.execute("DELETE FROM orders WHERE id = 1")
    assert operations(session.capture(final=True)) == [("orders", "delete", 1)]
    crash(session)
    list(bench.unprepared(isolation="restore").clean())
    assert shop.execute("SELECT (SELECT count(*) FROM orders), (SELECT count(*) FROM audit)") == [(3, 4)]


def test_an_excluded_table_is_not_dropped_under_a_new_name(bench, mysql):
    mysql.execute("CREATE TABLE kept (a INT); INSERT INTO kept VALUES (1)")
    session = bench.begin(bench.store(isolation="restore", exclude=("kept", *bench.spec.exclude)))
    mysql.execute("RENAME TABLE kept TO renamed")
    with pytest.raises(StoreError, match=r"`renamed` could not be restored.*`kept` under a new name"):
        session.close()
    assert mysql.execute("SELECT * FROM renamed") == [(1,)]


@pytest.mark.parametrize(
    ("deployment", "statements", "labels"),
    [
        (
            "mariadb-owner",
            "ALTER DATABASE COMMENT 'new'; SET sql_mode = ORACLE; CREATE PACKAGE p AS PROCEDURE a; END",
            ["(database)", "package p"],
        ),
        (
            "my9-owner",
            "CREATE LIBRARY l LANGUAGE JAVASCRIPT AS $$ export const a = 1 $$; ALTER DATABASE READ ONLY = 1",
            ["(database)", "library l"],
        ),
        (
            "my80-owner",
            "DROP TRIGGER second_in_name; "
            "CREATE TRIGGER second_in_name BEFORE INSERT ON orders FOR EACH ROW SET NEW.total = NEW.total + 1",
            ["order of insert triggers on orders"],
        ),
    ],
    ids=["package", "library", "trigger order"],
    indirect=["deployment"],
)
def test_options_rare_objects_and_trigger_order_are_seen_and_restored(bench, deployment, shop, statements, labels):
    before = shop.dump("--databases")
    session = bench.begin(bench.store(isolation="restore"))
    deployment.execute(statements)
    assert [change.table for change in session.capture(final=True)] == labels
    session.close()
    assert shop.dump("--databases") == before
