import subprocess
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from stateward_adapters.stores.postgres.clone import copies, template
from stateward_adapters.stores.protocol import StoreError
from stateward_checks.model.errors import Place, SuiteError
from stateward_checks.model.task import Sql
from tests.support.commands import wait_until
from tests.support.databases.postgres import execute, fresh_database
from tests.support.databases.postgres_shop import SHOP, summary

ABOUT_THE_DATABASE = """
    SELECT pg_encoding_to_char(encoding), datcollate, datdba, ARRAY(SELECT unnest(datacl)::text ORDER BY 1),
           current_setting('search_path'), current_setting('TimeZone'), current_setting('work_mem')
    FROM pg_database WHERE datname = current_database()
"""


@pytest.mark.parametrize("busy", [False, True], ids=["template", "dump"])
def test_a_copy_keeps_settings_grants_and_encoding_and_ends_no_connection(bench, busy):
    with fresh_database("TEMPLATE template0 ENCODING 'LATIN1' LOCALE 'C'") as source:
        role, _ = source.role()
        source.execute(f"""
            {SHOP}; INSERT INTO notes VALUES ('café'); GRANT INSERT ON notes TO {role};
            ALTER DATABASE {source.name} SET search_path = public, "Odd, schema", "$user";
            ALTER DATABASE {source.name} SET TimeZone = 'Asia/Tokyo';
            ALTER ROLE CURRENT_USER IN DATABASE {source.name} SET work_mem = '5MB';
            REVOKE CONNECT ON DATABASE {source.name} FROM PUBLIC; GRANT CONNECT ON DATABASE {source.name} TO {role}
        """)
        before = source.dump()
        with source.connect(autocommit=False) as colleague:
            colleague.execute("TABLE orders") if busy else colleague.close()
            session = bench.begin(bench.store(url=source.url))
            assert not busy or colleague.execute("SELECT 1").fetchall() == [(1,)]

        assert execute(session.address["url"], ABOUT_THE_DATABASE) == source.execute(ABOUT_THE_DATABASE)
        assert {"t": "café"} in session.query("SELECT t FROM notes", timeout=30, max_rows=9)
        execute(session.address["url"], f"SET ROLE {role}; INSERT INTO notes VALUES ('by a lowly server, é')")
        assert [change.after["t"] for change in session.capture()] == ["by a lowly server, é"]
        assert source.dump() == before
        bench.close()


def test_a_source_with_a_locked_table_is_an_error_that_names_the_lock(postgres, bench, monkeypatch):
    monkeypatch.setattr(template, "_LOCK_WAIT", "500ms")
    postgres.execute("CREATE TABLE t ()")
    with postgres.connect(autocommit=False) as colleague:
        colleague.execute("LOCK TABLE t")
        with pytest.raises(StoreError, match=r"LOCK TABLE public\.t.*end the transaction"):
            bench.store()


def test_our_objects_are_not_in_the_usual_lists(postgres, bench):
    postgres.execute(SHOP)
    session = bench.begin(bench.store())
    for sql in [
        "SELECT nspname FROM pg_namespace WHERE nspname !~ '^pg_'",
        "SELECT table_name FROM information_schema.tables WHERE table_schema !~ 'pg_catalog|information_schema'",
    ]:
        assert sorted(execute(session.address["url"], sql)) == sorted(postgres.execute(sql))


def test_a_real_dump_is_a_setup(postgres, bench):
    with fresh_database() as other:
        other.execute(
            SHOP
            + r"""
            INSERT INTO notes VALUES (E'semi;colon\n\\.\n-- not a comment', 5);
            CREATE FUNCTION sign_of(n int) RETURNS int BEGIN ATOMIC SELECT 1; SELECT CASE WHEN n > 0 THEN 1 END; END;
            CREATE RULE quiet AS ON UPDATE TO audit DO ALSO (NOTIFY a; NOTIFY b)
        """
        )
        dump = subprocess.run(["pg_dump", other.url], capture_output=True, text=True, check=True).stdout
        digest = bench.unprepared(url=other.url).prepare()
        assert bench.unprepared(setup=(Sql(dump),)).prepare() == digest
        bench.close()
    assert postgres.execute("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'") == [(0,)]


def test_a_dump_from_another_server_loads_without_its_roles(postgres, bench):
    with fresh_database() as other:
        gone, _ = other.role()
        other.execute(
            f"CREATE TABLE a (n int); CREATE TABLE b (); ALTER TABLE b OWNER TO {gone}; GRANT ALL ON a TO {gone}"
        )
        dump = subprocess.run(["pg_dump", other.url], capture_output=True, text=True, check=True).stdout
    role, url = postgres.role("CREATEDB")
    postgres.execute(f"ALTER DATABASE {postgres.name} OWNER TO {role}")
    session = bench.begin(bench.store(url=url, setup=(Sql(dump),)))
    assert set(session.schema) == {"a", "b"}
    with pytest.raises(SuiteError, match="does not exist"):
        session.apply(Sql(f"GRANT ALL ON a TO {gone}"))


def test_bad_setup_is_refused_at_its_line(postgres, bench):
    session = bench.begin(bench.store())
    for text, line, message in [
        (
            f"/* a /* b */ ; */\nCREATE TABLE t ();\ndrop /**/ database IF EXISTS {postgres.name};",
            3,
            "would reach beyond",
        ),
        ("CREATE TABLE t ();\n\n\\c other;\n", 3, "would reach beyond"),
        ('GRANT ALL ON DATABASE "other" TO PUBLIC', 1, "would reach beyond"),
        ("SELECT $a$ $$; $a$, E'\\';';\n\\! date", 2, "is a psql command"),
        ("SELECT 1;\nSELECT 'a\nb',\n  nothing", 4, 'column "nothing" does not exist'),
        ("CREATE TEMP TABLE n (n int);\nCOPY n FROM stdin;\n1\nx\n\\.\n", 4, "invalid input syntax"),
        ("COPY n FROM stdin;\n1\n", 1, "do not end"),
        ("SELECT 'unclosed", 1, "unterminated"),
        ("SELECT 1;\n/* unclosed; DELETE FROM t", 2, "unterminated"),
        ("BEGIN;\nCREATE TABLE t ();", 2, "add COMMIT"),
    ]:
        with pytest.raises(SuiteError, match=f"^dump.sql:{line}: .*{message}"):
            session.apply(Sql(text, Place("dump.sql")))
    assert list(session.capture(final=True)) == []


def test_reuse_ends_leftover_connections_and_gives_up_a_copy_after_ddl_or_many_changes(postgres, bench, monkeypatch):
    monkeypatch.setattr(copies, "ALWAYS_RESTORED_BYTES", 1000)
    postgres.execute(SHOP)
    store, names = bench.store(reuse=True), []
    for sql in [
        "DELETE FROM notes",
        "CREATE TABLE extra ()",
        "INSERT INTO notes SELECT 'x', generate_series(1, 999)",
        "",
    ]:
        session = bench.begin(store)
        names.append(session.address["database"])
        assert session.query("SELECT count(*) FROM notes", timeout=30, max_rows=1) == [{"count": 4}]
        execute(session.address["url"], sql)
        left_open = psycopg.connect(session.address["url"])
        left_open.execute("TRUNCATE audit")
        session.close()
        with pytest.raises(psycopg.OperationalError):
            left_open.commit()
    assert names[0] == names[1]
    assert len(set(names)) == 3
    store.close()
    assert postgres.execute(f"SELECT datname FROM pg_database WHERE datname ^@ '{names[0][:19]}'") == []


def test_reuse_gives_up_a_copy_whose_last_large_object_was_deleted(postgres, bench):
    postgres.execute("SELECT lo_from_bytea(70001, 'kept')")
    store = bench.store(reuse=True)
    for _ in range(2):
        session = bench.begin(store)
        assert execute(session.address["url"], "SELECT lo_unlink(70001)") == [(1,)]
        session.close()


def test_many_sessions_share_few_connections(postgres, bench):
    postgres.execute("CREATE TABLE hits (id int PRIMARY KEY)")
    role, url = postgres.role("CREATEDB CONNECTION LIMIT 3")
    postgres.execute(f"ALTER DATABASE {postgres.name} OWNER TO {role}; ALTER TABLE hits OWNER TO {role}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(copies, "CONNECTION_SHARE", 0)
        store = bench.store(url=url)

    def trial(number):
        session = bench.begin(store)
        execute(postgres.url_with(database=session.address["database"]), f"INSERT INTO hits VALUES ({number})")
        return summary(session.capture())

    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(trial, range(5))) == [[("hits", "insert", number)] for number in range(5)]


def test_a_copy_that_vanishes_is_an_error(postgres, bench):
    session = bench.begin(bench.store())
    postgres.execute(f"DROP DATABASE {session.address['database']} WITH (FORCE)")
    for message in ("connection was lost", "does not exist"):
        with pytest.raises(StoreError, match=message):
            list(session.capture())


def test_a_setup_that_uses_the_time_keeps_its_recipe_until_the_source_changes(postgres, bench):
    postgres.execute("CREATE TABLE t (at timestamptz DEFAULT clock_timestamp())")
    stores = [bench.unprepared(setup=(Sql("INSERT INTO t DEFAULT VALUES"),)) for _ in range(3)]
    assert stores[0].prepare() != stores[1].prepare()
    postgres.execute("INSERT INTO t DEFAULT VALUES")
    stores[2].prepare()
    assert stores[0].recipe == stores[1].recipe != stores[2].recipe


def test_the_connection_that_watches_the_source_is_replaced_when_lost_and_closed_when_idle(postgres, bench):
    ours = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'stateward'"
    postgres.execute(SHOP)
    store = bench.store()
    before = store.source_fingerprint()
    postgres.execute(f"SELECT pg_terminate_backend(pid, 5000) {ours}")
    assert store.source_fingerprint() == before
    wait_until(lambda: not postgres.execute(f"SELECT 1 {ours}"))
