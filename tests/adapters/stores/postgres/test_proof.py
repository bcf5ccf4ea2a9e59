"""The undo is tried before it is needed, restores what it can, and is checked afterwards."""

import pytest

from stateward_adapters.stores.postgres.restore import proof, restorer
from stateward_adapters.stores.protocol import StoreError
from tests.support.databases.deployments import deployment as deployment
from tests.support.databases.deployments import on
from tests.support.databases.postgres import execute
from tests.support.databases.postgres_examples import outcomes
from tests.support.databases.postgres_shop import summary

FUNCTIONS = """
    CREATE SCHEMA rules;
    CREATE FUNCTION rules.is_small(int) RETURNS bool IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN $1 < 50; END';
    CREATE FUNCTION is_fine(int) RETURNS bool IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN is_small($1); END';
    SET search_path = public, rules;
"""
DDL_LOG = """
    CREATE TABLE ddl_log (id serial PRIMARY KEY, tag text);
    CREATE FUNCTION log_ddl() RETURNS event_trigger LANGUAGE plpgsql AS
        'BEGIN INSERT INTO ddl_log (tag) VALUES (tg_tag); END';
    CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
    CREATE TABLE t AS SELECT 1 AS n; CREATE TRIGGER noted AFTER DELETE ON t EXECUTE FUNCTION nothing();
"""
LOG_DDL = "CREATE EVENT TRIGGER logged ON ddl_command_end EXECUTE FUNCTION log_ddl()"


def restore_store(bench, deployment):
    return bench.store(url=deployment.url, isolation="restore")


def problems(bench, deployment):
    found = bench.unprepared(url=deployment.url, isolation="restore").diagnose()
    return {each.message: each.cure for each in found if each.level == "problem"}


def assert_restored(bench, deployment, writes):
    before = deployment.database.dump()
    assert problems(bench, deployment) == {}
    assert deployment.database.dump() == before
    session = bench.begin(restore_store(bench, deployment))
    assert list(session.capture()) == []
    deployment.execute(writes)
    assert list(session.capture(final=True))
    session.close()
    assert deployment.database.dump() == before


@on("pg13", "pg18-owner")
def test_checks_and_domains_find_the_functions_that_they_call(deployment, bench):
    deployment.execute(f"""
        {FUNCTIONS} CREATE DOMAIN fine AS int CHECK (is_fine(VALUE));
        CREATE TABLE t (id int PRIMARY KEY CHECK (is_fine(id)), n fine); INSERT INTO t VALUES (1, 1)
    """)
    assert_restored(bench, deployment, "DELETE FROM t")


@on("pg13-owner")
@pytest.mark.parametrize("isolation", ["clone", "restore", "observe"])
def test_an_index_on_a_wrapper_of_unaccent_is_no_obstacle(deployment, bench, isolation):
    deployment.execute("""
        CREATE EXTENSION unaccent; CREATE FUNCTION plain(text) RETURNS text IMMUTABLE
            LANGUAGE sql AS 'SELECT unaccent($1)';
        CREATE TABLE t (name text, kind regclass); CREATE INDEX ON t (plain(name)); INSERT INTO t VALUES ('é', 't')
    """)
    store = bench.store(url=deployment.url, isolation=isolation)
    before, session = deployment.database.dump(), bench.begin(store)
    assert store.source_fingerprint()
    execute(session.address["url"], "TRUNCATE t")
    assert [change.before for change in session.capture()] == [{"name": "é", "kind": "public.t"}]
    assert list(session.capture(final=True)) == []
    session.close()
    assert (deployment.database.dump() == before) == (isolation != "observe")


@on("pg13-owner", "pg18")
def test_what_could_not_be_restored_is_refused_by_name_with_a_remedy(deployment, bench):
    deployment.execute(f"""
        {FUNCTIONS} CREATE TABLE fine (id serial PRIMARY KEY); INSERT INTO fine DEFAULT VALUES;
        CREATE TABLE keyless (n int); CREATE PUBLICATION feed FOR TABLE keyless;
        CREATE TABLE outgrown (n int CHECK (is_fine(n))); INSERT INTO outgrown SELECT generate_series(1, 49);
        CREATE OR REPLACE FUNCTION rules.is_small(int) RETURNS bool LANGUAGE sql AS 'SELECT $1 < 49'
    """)
    before, found = deployment.database.dump(), problems(bench, deployment)
    keyless, outgrown = sorted(found)
    assert outgrown == "`outgrown` could not be restored: a row breaks the constraint `outgrown_n_check`"
    with pytest.raises(StoreError, match=r"(?s)`keyless` could not.*REPLICA IDENTITY FULL.*`outgrown` could not"):
        bench.begin(restore_store(bench, deployment))
    assert deployment.database.dump() == before

    deployment.execute(f"DELETE FROM outgrown WHERE n = 49; {found[keyless]}")
    assert_restored(bench, deployment, "INSERT INTO keyless VALUES (1)")


@on("pg13-owner", "pg18")
def test_an_event_trigger_that_logs_our_ddl_leaves_no_trace(deployment, bench):
    deployment.execute(f"{DDL_LOG} ALTER TABLE t ENABLE ALWAYS TRIGGER noted")
    deployment.database.execute(f"{LOG_DDL}; ALTER EVENT TRIGGER logged ENABLE ALWAYS")
    assert_restored(bench, deployment, "DELETE FROM t; CREATE TABLE extra ()")
    assert list(bench.begin(bench.store(url=deployment.url)).capture(final=True)) == []

    deployment.execute("""
        CREATE TRIGGER noted AFTER DELETE ON ddl_log EXECUTE FUNCTION nothing();
        ALTER TABLE ddl_log ENABLE ALWAYS TRIGGER noted
    """)
    [problem] = problems(bench, deployment)
    assert problem.startswith("`ddl_log` could not be restored: an event trigger writes to it")


@on("pg18", "pg18-owner")
def test_an_old_null_returns_past_a_not_null_that_is_not_valid(deployment, bench):
    deployment.execute("""
        CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, NULL);
        ALTER TABLE t ADD CONSTRAINT filled NOT NULL n NOT VALID
    """)
    assert_restored(bench, deployment, "UPDATE t SET n = 1")


def test_the_proof_fires_no_trigger_and_waits_for_no_writer(postgres, bench):
    postgres.execute("""
        CREATE SEQUENCE fired; CREATE TABLE t AS SELECT generate_series(1, 3) AS n; CREATE TABLE busy ();
        CREATE FUNCTION count_firing() RETURNS trigger SET search_path = public LANGUAGE plpgsql AS
            $$ BEGIN PERFORM setval('fired', 9); RAISE 'fired'; END $$;
        CREATE TRIGGER always AFTER INSERT OR DELETE ON t EXECUTE FUNCTION count_firing();
        ALTER TABLE t ENABLE ALWAYS TRIGGER always
    """)
    with postgres.connect(autocommit=False) as colleague:
        colleague.execute("LOCK TABLE busy IN SHARE MODE")
        found = [(each.level, each.message) for each in bench.unprepared(isolation="restore").diagnose()]
    assert found[1:] == [("warning", "the undo was not tried on locked tables: busy")]
    assert postgres.execute("SELECT is_called FROM fired") == [(False,)]


@on("pg13-owner", "pg18")
def test_one_table_that_resists_is_named_and_blocks_no_other(deployment, bench):
    deployment.execute("""
        CREATE TABLE parent (id serial PRIMARY KEY); CREATE TABLE child (parent int REFERENCES parent);
        CREATE TABLE deadline (id serial PRIMARY KEY CHECK (id > 1 OR pg_try_advisory_xact_lock_shared(7)));
        INSERT INTO parent DEFAULT VALUES; INSERT INTO child VALUES (1); INSERT INTO deadline DEFAULT VALUES
    """)
    before, session = deployment.database.dump(), bench.begin(restore_store(bench, deployment))
    deployment.execute("""
        DELETE FROM child; DELETE FROM parent; INSERT INTO parent DEFAULT VALUES; INSERT INTO child VALUES (2);
        DELETE FROM deadline; INSERT INTO deadline DEFAULT VALUES
    """)
    with deployment.database.connect() as outside:
        outside.execute("SELECT pg_advisory_lock(7)")
        with pytest.raises(StoreError, match=r"except for `deadline` \(its rows differ; .*deadline_id_check\"\);"):
            session.close()
        outside.execute("SELECT pg_advisory_unlock(7)")
    state = "SELECT (TABLE parent), (TABLE child), (TABLE deadline), (SELECT last_value FROM deadline_id_seq)"
    assert deployment.execute(state) == [(1, 1, 2, 2)]
    [record] = bench.workspace().durable.glob("*.jsonl")
    assert '"table":"child","op":"insert"' in record.read_text()

    list(bench.unprepared(url=deployment.url, isolation="restore").clean())
    assert deployment.database.dump() == before


@pytest.mark.usefixtures("as_if_large")
def test_a_write_that_the_log_missed_is_found_by_the_comparison_afterwards(postgres, bench, monkeypatch):
    postgres.execute("CREATE TABLE t AS SELECT 1 AS n")
    before, session = postgres.dump(), bench.begin(bench.store(isolation="restore"))
    postgres.execute("UPDATE t SET n = 2")
    with monkeypatch.context() as patch:
        patch.setattr("stateward_adapters.stores.postgres.capture.change_log.ChangeLog.read", lambda *_: set())
        with pytest.raises(StoreError, match=r"restored except for `t` \(its rows differ\)"):
            session.close()
    assert list(bench.workspace().durable.glob("*/origin.json"))
    bench.begin(bench.store(isolation="restore")).close()
    assert postgres.dump() == before


@pytest.mark.parametrize("comment", ["'Made by Stateward. `stateward clean` removes it.{\"later\": 1}'", "NULL"])
def test_a_note_that_cannot_be_read_stops_trials(postgres, bench, monkeypatch, comment):
    postgres.execute("CREATE TABLE t AS SELECT 1 AS n")
    session = bench.begin(bench.store(isolation="restore"))
    postgres.execute("DELETE FROM t")
    with monkeypatch.context() as patch:
        patch.setattr(restorer.Restorer, "diff", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            session.close()
    postgres.execute(f"COMMENT ON SCHEMA _stateward IS {comment}")
    for home in ("home", "another machine"):
        with pytest.raises(StoreError, match=r"whether a trial is unfinished.*DROP SCHEMA _stateward CASCADE"):
            bench.begin(bench.store(isolation="restore", home=home))
    assert list(bench.workspace().durable.glob("*/origin.json"))


def test_a_dropped_column_returns_to_its_place(postgres, bench):
    postgres.execute("""
        CREATE TABLE t (a text, id serial PRIMARY KEY); INSERT INTO t VALUES ('x');
        CREATE TABLE u (t int REFERENCES t); INSERT INTO u VALUES (1); CREATE VIEW v AS SELECT id FROM t
    """)
    before, session = postgres.dump(), bench.begin(bench.store(isolation="restore"))
    postgres.execute("ALTER TABLE t DROP a")
    assert ("t", "alter") in summary(session.put_back())
    session.close()
    assert postgres.dump() == before


@pytest.mark.parametrize(("name", "seed", "mode"), [("pg13", 0, "serve"), ("pg18-owner", 7, "alone")])
def test_random_trials_on_a_random_schema_agree_with_pg_dump(postgres, name, seed, mode):
    assert "restored" in list(outcomes(name, seed, mode))


@on("pg13-owner", "pg18")
def test_the_proof_takes_back_every_sequence_that_it_drew_from(deployment, deployed):
    deployment.execute("""
        CREATE SEQUENCE a; CREATE SEQUENCE "b%" INCREMENT -3 CACHE 2; CREATE SEQUENCE unused;
        CREATE TABLE t (n int CHECK (nextval('a') > 0 AND nextval('"b%"') < 0));
        INSERT INTO t SELECT generate_series(1, 5); SELECT setval('a', 7, false)
    """)
    before = deployment.database.dump()
    assert "problem" not in {each.level for each in deployed.unprepared(isolation="restore").diagnose()}
    assert deployment.database.dump() == before


@pytest.mark.parametrize("draw", ["INSERT INTO orders DEFAULT VALUES RETURNING id", "SELECT nextval('orders_id_seq')"])
def test_the_proof_never_takes_back_an_id_that_a_colleague_drew(postgres, bench, monkeypatch, draw):
    postgres.execute("""
        CREATE TABLE t (n int); INSERT INTO t VALUES (1); CREATE TABLE orders (id serial PRIMARY KEY);
        ALTER TABLE t ADD CHECK (nextval('orders_id_seq') > 0)
    """)
    attempt_write, drawn = proof.attempt_write, []

    def after_a_colleague(*arguments):
        drawn.extend(colleague.execute(draw).fetchone())
        return attempt_write(*arguments)

    monkeypatch.setattr(proof, "attempt_write", after_a_colleague)
    with postgres.connect() as colleague:
        list(bench.unprepared(isolation="restore").diagnose())
    assert postgres.execute("SELECT nextval('orders_id_seq')")[0][0] > max(drawn)
