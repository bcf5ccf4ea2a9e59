import re
from dataclasses import replace
from decimal import Decimal

import pytest

from stateward.suite.document import read_text
from stateward_adapters.stores.mysql.parsing import retargeted
from stateward_adapters.stores.protocol import StoreError
from stateward_checks.model.errors import Place, SuiteError
from stateward_checks.model.task import Sql
from tests.support.commands import wait_until
from tests.support.databases.deployments import on
from tests.support.databases.mysql import connect, execute, fresh_database
from tests.support.databases.mysql_shop import fill, operations

WORK = """
    INSERT INTO orders (customer, total) VALUES (2, 1); INSERT INTO customers (name) VALUES ('Kim');
    DELETE FROM orders WHERE id = 3; CALL forget(1); UPDATE names SET name = 'Zoe' WHERE id = 2
"""
WORKED = [
    *[("audit", "insert")] * 2,
    ("customers", "delete", 1),
    ("customers", "insert", 50),
    ("customers", "update", 2),
    *[("orders", "delete", number) for number in (1, 2, 3)],
    ("orders", "insert", 4),
]


@on("mariadb", "my80", "my9-owner")
def test_a_copy_behaves_as_its_source_and_nothing_in_it_leads_back(bench, deployment, shop):
    before = shop.dump()
    store = bench.store()
    session = bench.begin(store)
    url, copy = session.address["url"], replace(shop, name=session.address["database"])
    assert shop.name not in copy.dump().replace(f"DEFINER=`{deployment.user}`", "")
    rows = ("--compact", "--no-create-info", "--skip-triggers", "--skip-routines")
    assert copy.dump(*rows) == shop.dump(*rows)

    execute(url, WORK)
    assert operations(session.capture()) == WORKED
    assert execute(url, "SELECT name, spent FROM big_spenders") == [("Zoe", Decimal(20))]
    assert session.query(f"SELECT id FROM {shop.name}.orders", timeout=60, max_rows=9) == [{"id": 4}]
    if shop.is_mariadb:
        execute(url, "INSERT INTO tickets (title) VALUES ('second')")
        assert operations(session.capture()) == [("tickets", "insert", 1100)]
    store.close()
    assert shop.dump() == before
    assert shop.copies() == []


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT shop.orders.id FROM Shop . orders -- shop.x", "SELECT `c`.orders.id FROM `c` . orders -- shop.x"),
        ("SELECT shop.id, 'shop.orders' FROM shop.shop", "SELECT shop.id, 'shop.orders' FROM `c`.shop"),
        ("UPDATE a shop, shop.orders SET shop.x = 1", "UPDATE a shop, `c`.orders SET shop.x = 1"),
        ('DELETE FROM "shop"."orders"', 'DELETE FROM `c`."orders"'),
        ("/*!50003 CALL shop.p(@shop.a) */", "/*!50003 CALL `c`.p(@shop.a) */"),
        ("SELECT `shop`.`shop`.`id` FROM `shop`.`shop`", "SELECT `c`.`shop`.`id` FROM `c`.`shop`"),
    ],
)
def test_a_database_is_told_from_a_table_of_the_same_name(sql, expected):
    assert retargeted(sql, "shop", "c", ["orders", "shop"]) == expected


@pytest.mark.parametrize(
    ("definition", "words"),
    [
        ("CREATE TRIGGER leak AFTER INSERT ON t FOR EACH ROW INSERT INTO mysql.t VALUES (1)", "write to the database"),
        ("CREATE PROCEDURE leak() BEGIN PREPARE s FROM 'DELETE FROM {}.t'; EXECUTE s; END", "builds SQL from text"),
    ],
)
def test_a_source_whose_copy_could_write_elsewhere_is_refused(bench, mysql, definition, words):
    with fresh_database() as other:
        mysql.execute("CREATE TABLE t (a INT); " + definition.format(mysql.name).replace("mysql.", f"{other.name}."))
        with pytest.raises(StoreError, match=f"`leak` .*{words}"):
            bench.store()
    assert mysql.copies() == []


def test_a_real_dump_builds_the_baseline(bench, mysql):
    with fresh_database() as original:
        dump = fill(original).dump().replace(original.name, mysql.name)
    assert "DELIMITER" in dump
    session = bench.begin(bench.store(setup=(Sql(re.sub(r"DEFINER=`\w+`", "DEFINER=`gone`", dump)),)))
    execute(session.address["url"], WORK)
    assert operations(session.capture()) == WORKED
    assert mysql.execute("SHOW TABLES") == []


def test_a_dump_with_raw_binary_values_keeps_every_byte(bench, tmp_path):
    with fresh_database() as original:
        original.execute(f"CREATE TABLE t (b BLOB, s TEXT); INSERT INTO t VALUES (x'{bytes(range(256)).hex()}', 'é')")
        (tmp_path / "dump.sql").write_bytes(original.dump("--skip-hex-blob").encode(errors="surrogateescape"))
    session = bench.begin(bench.store(setup=(Sql(read_text(tmp_path / "dump.sql")),)))
    assert session.query("SELECT * FROM t", timeout=30, max_rows=1) == [{"b": bytes(range(256)), "s": "é"}]


def test_setup_that_reaches_beyond_its_database_is_refused_at_its_line(bench, mysql):
    store = bench.store()
    with fresh_database() as other:
        other.execute("CREATE TABLE t (a INT); INSERT INTO t VALUES (1)")
        before, session = other.dump(), bench.open(store)
        for statement in (
            "DROP DATABASE IF EXISTS `{}`",
            "/*!40000 DROP DATABASE IF EXISTS `{}`*/",
            "create schema {}",
            "USE {}",
            "ALTER DATABASE {} CHARACTER SET latin1",
            "INSERT INTO {}.t VALUES (2)",
            "INSERT INTO `{}` /* */ . t VALUES (2)",
            "UPDATE (SELECT 1) x, {}.t SET a = 2",
            "DELETE FROM {}.t",
            "DROP TABLE IF EXISTS x, {}.t",
            "RENAME TABLE {}.t TO t",
            "PREPARE s FROM 'DROP TABLE {}.t'",
            "SET @@GLOBAL.max_connections = @@GLOBAL.max_connections",
            "DROP USER IF EXISTS {}",
        ):
            script = Sql(f"-- it's a comment;\nDO ';\n';\n{statement.format(other.name)};", Place("seed.sql", 1))
            with pytest.raises(SuiteError, match=r"seed\.sql:4: setup may only change its own database"):
                session.apply(script)
        session.apply(Sql(f"CREATE TABLE {mysql.name}.seen AS SELECT a FROM {other.name}.t # the copy's own"))
        assert execute(session.address["url"], "SELECT * FROM seen") == [(1,)]
        assert other.dump() == before
    assert mysql.execute("SHOW TABLES") == []


def test_a_script_is_split_as_the_client_would(bench, mysql):
    script = """SET sql_mode = 'NO_BACKSLASH_ESCAPES'; CREATE TABLE `a;b` (t TEXT);; INSERT INTO `a;b` VALUES ('\\');
        delimiter $$
        CREATE PROCEDURE p() BEGIN INSERT INTO `a;b` VALUES ('$$'); INSERT INTO `a;b` VALUES (2--1); END$$
        DELIMITER ;
        START TRANSACTION; CALL p() /* ; */"""
    session = bench.begin(bench.store(), Sql(script))
    assert execute(session.address["url"], "SELECT * FROM `a;b`") == [("\\",), ("$$",), ("3",)]
    with pytest.raises(SuiteError, match=r"task\.yaml:6: .*DELIMITER"):
        session.apply(Sql("DO 0;\nCREATE PROCEDURE q() BEGIN DO 1; END", Place("task.yaml", 5)))


def test_clean_drops_only_marked_copies_whose_creator_is_gone(bench, mysql):
    living, dead = bench.store(), bench.store(home="other")
    kept = bench.open(living).address["database"]
    lookalike = kept[:-8].replace(kept.split("_")[2], "00000000") + "00000000"
    execute(mysql.server_url, f"CREATE DATABASE {lookalike}")
    dead._copies._databases._liveness.execute("DO RELEASE_ALL_LOCKS()")
    assert len(mysql.copies()) == 4

    assert len(list(bench.unprepared().clean())) == 1
    assert len(mysql.copies()) == 3
    assert {kept, lookalike} < set(mysql.copies())


def test_a_connection_left_open_in_a_copy_is_not_ended(bench, mysql):
    mysql.execute("CREATE TABLE t (a INT)")
    store = bench.store()
    session = bench.begin(store)
    with connect(session.address["url"]) as stranger:
        stranger.cursor().execute("INSERT INTO t VALUES (1)")
        session.close()
        stranger.commit()
    store.close()
    assert mysql.copies() == []


def test_a_setup_that_uses_the_time_keeps_its_recipe_until_the_source_changes(mysql, bench):
    mysql.execute("CREATE TABLE t (at DATETIME(6) DEFAULT CURRENT_TIMESTAMP(6))")
    stores = [bench.unprepared(setup=(Sql("INSERT INTO t VALUES ()"),)) for _ in range(3)]
    assert stores[0].prepare() != stores[1].prepare()
    mysql.execute("INSERT INTO t VALUES ()")
    stores[2].prepare()
    assert stores[0].recipe == stores[1].recipe != stores[2].recipe


@on("mariadb-owner", "my9-owner")
def test_a_copy_shows_a_client_that_used_it_and_none_of_our_connections(bench, shop):
    session = bench.begin(bench.store())
    session.was_read()
    list(session.capture(final=True))
    session.query("SELECT * FROM tags", timeout=10, max_rows=10)
    assert not session.was_read()
    with connect(session.address["url"], autocommit=True) as server:
        server.cursor().execute("SELECT * FROM tags")
        assert session.was_read()
        assert not session.was_read()
        if shop.is_mariadb:
            server.cursor().execute("SELECT * FROM tags")
            assert session.was_read()


@on("mariadb-owner", "my9", "my9-owner")
def test_a_client_that_has_left_shows_where_the_server_counts_reads(deployment, bench, shop):
    session = bench.begin(bench.store())

    def is_seen():
        session.was_read()
        list(session.capture())  # As before a call.
        with connect(session.address["url"], autocommit=True) as server:
            server.cursor().execute("SELECT * FROM tags")
            client = server.thread_id()
        wait_until(lambda: not shop.execute(f"SELECT 1 FROM information_schema.processlist WHERE id = {client}"))
        list(session.capture())
        answer = session.was_read()
        list(session.capture())
        list(session.capture(final=True))
        assert not session.was_read()
        session.query("SELECT * FROM tags", timeout=10, max_rows=10)
        assert not session.was_read()
        return answer

    assert is_seen() is (True if deployment.url == shop.url else None)
    if shop.is_mariadb:
        shop.execute("SET GLOBAL userstat = 1")
        try:
            assert is_seen()
        finally:
            shop.execute("SET GLOBAL userstat = 0")


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ("WITH SYSTEM VERSIONING", "a history"),
        ("ENGINE = MERGE UNION = (a) INSERT_METHOD = LAST", "its rows elsewhere"),
    ],
)
def test_a_reset_is_refused_where_rows_lie_beyond_the_table(bench, mysql, options, kept):
    mysql.execute(f"CREATE TABLE a (id INT) ENGINE = MyISAM; CREATE TABLE t (id INT) {options}")
    session = bench.begin(bench.store(exclude=(), foreign_writes=True))
    session.mark()
    execute(session.address["url"], "INSERT INTO t VALUES (1)")
    with pytest.raises(StoreError, match=f"the table `t` keeps {kept}"):
        session.reset()
    assert execute(session.address["url"], "SELECT * FROM t") == [(1,)]
