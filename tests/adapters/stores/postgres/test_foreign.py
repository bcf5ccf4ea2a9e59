"""A copy reads other databases, and writes to none."""

import psycopg
import pytest
from psycopg.conninfo import make_conninfo
from sqlalchemy import make_url

from stateward_adapters.stores.protocol import StoreError
from stateward_checks.model.task import Sql
from tests.support.databases.deployments import on
from tests.support.databases.postgres import execute


def link(deployment):
    """The connection string of the source itself, which also stands for any other database."""
    return make_conninfo(deployment.database.url)


def foreign_table(deployment):
    url = make_url(deployment.database.url)
    return f"""
        CREATE EXTENSION postgres_fdw;
        CREATE SERVER far FOREIGN DATA WRAPPER postgres_fdw
            OPTIONS (host '{url.host}', port '{url.port}', dbname '{url.database}');
        CREATE USER MAPPING FOR PUBLIC SERVER far OPTIONS (user '{url.username}', password '{url.password}');
        CREATE TABLE parts (n int) PARTITION BY LIST (n);
        CREATE FOREIGN TABLE far_ledger PARTITION OF parts DEFAULT SERVER far OPTIONS (table_name 'ledger')
    """


@pytest.fixture(autouse=True)
def _ledger(deployment):
    deployment.execute("CREATE TABLE ledger AS SELECT 1 AS n")


@on("pg13", "pg18")
def test_a_copy_reads_a_foreign_table_and_cannot_write_to_it(deployment, deployed):
    deployment.execute(foreign_table(deployment))
    session = deployed.begin(deployed.store())
    url = session.address["url"]
    assert execute(url, "TABLE far_ledger") == [(1,)]
    assert list(session.capture(final=True)) == []
    for sql in [
        "DELETE FROM far_ledger",
        "UPDATE parts SET n = 2",
        "INSERT INTO parts VALUES (2)",
        "TRUNCATE far_ledger",
        "TRUNCATE parts",
        "SET session_replication_role = replica; DELETE FROM parts",
    ]:
        with pytest.raises(psycopg.Error, match=r"may not write through the foreign table|is not a table|cannot trunc"):
            execute(url, sql)
    assert deployment.execute("TABLE ledger") == [(1,)]
    with pytest.raises(StoreError, match=r"tried to write to another database.*foreign_writes: true"):
        list(session.capture(final=True))

    execute(deployed.begin(deployed.store(foreign_writes=True)).address["url"], "DELETE FROM far_ledger")
    assert deployment.execute("TABLE ledger") == []


@on("pg13", "pg18")
def test_a_copy_reads_through_dblink_and_cannot_write(deployment, deployed):
    far = f"$c${link(deployment)}$c$"
    deployment.execute(f"""
        CREATE EXTENSION dblink; CREATE TABLE t (n int);
        CREATE VIEW seen AS SELECT * FROM dblink({far}, 'TABLE ledger') AS t(n int);
        CREATE VIEW taken (m) WITH (security_barrier) AS
            SELECT * FROM dblink({far}, 'DELETE FROM ledger RETURNING n') AS t(n int);
        CREATE FUNCTION pass_on() RETURNS trigger LANGUAGE plpgsql AS
            $$ BEGIN PERFORM dblink_exec({far}, 'DELETE FROM ledger'); RETURN NULL; END $$;
        CREATE TRIGGER passed AFTER INSERT ON t EXECUTE FUNCTION pass_on()
    """)
    session = deployed.begin(deployed.store())
    with psycopg.connect(session.address["url"], autocommit=True) as server:
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            server.execute("SELECT m FROM taken")
        options = server.execute("SELECT reloptions FROM pg_class WHERE relname = 'taken'").fetchall()
        assert options == [(["security_barrier=true"],)]
        server.execute(f"SELECT dblink_connect({far}), dblink_connect('named', {far})")
        for arguments in (f"{far}, {{}}", f"{far}::text, {{}}, true", "'named', {}", "{}", "{}, true"):
            read, write = (
                f"SELECT * FROM dblink({arguments.format(sql)}) AS t(n int)"
                for sql in ("'TABLE ledger'", "'DELETE FROM ledger RETURNING n'")
            )
            with pytest.raises(psycopg.errors.ReadOnlySqlTransaction, match="may not write through dblink"):
                server.execute(write)
            assert server.execute(read).fetchall() == [(1,)]
        assert server.execute("TABLE seen").fetchall() == [(1,)]
        for sql in ("INSERT INTO t VALUES (1)", "SELECT dblink_send_query('named', 'DELETE FROM ledger')"):
            with pytest.raises(psycopg.errors.ReadOnlySqlTransaction, match="may not write through dblink"):
                server.execute(sql)
    assert deployment.execute("TABLE ledger") == [(1,)]
    with pytest.raises(StoreError, match="tried to write to another database"):
        list(session.capture(final=True))


@on("pg18")
@pytest.mark.parametrize("remote", ["DELETE FROM ledger", "BEGIN; COMMIT; DELETE FROM ledger"])
def test_a_trigger_that_hides_its_failed_write_through_dblink_still_ends_the_trial(deployment, deployed, remote):
    deployment.execute(f"""
        CREATE EXTENSION dblink; CREATE TABLE t (n int);
        CREATE FUNCTION pass_on() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            PERFORM FROM dblink($c${link(deployment)}$c$, '{remote}') AS t(status text); RETURN NULL;
        EXCEPTION WHEN OTHERS THEN RETURN NULL; END $$;
        CREATE TRIGGER passed AFTER INSERT ON t EXECUTE FUNCTION pass_on()
    """)
    session = deployed.begin(deployed.store())
    execute(session.address["url"], "INSERT INTO t VALUES (1)")
    assert deployment.execute("TABLE ledger") == [(1,)]
    with pytest.raises(StoreError, match="tried to write to another database"):
        list(session.capture(final=True))


@on("pg18", "pg18-owner")
def test_our_ddl_in_a_copy_leaves_no_rows_of_an_event_trigger(deployment, deployed):
    deployment.execute("CREATE TABLE ddl (tag text)")
    deployment.database.execute(f"""
        {foreign_table(deployment)}; ALTER TABLE parts OWNER TO "{make_url(deployment.url).username}";
        ALTER TABLE far_ledger OWNER TO "{make_url(deployment.url).username}";
        CREATE FUNCTION note() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO ddl VALUES (TG_TAG); END';
        CREATE EVENT TRIGGER noted ON ddl_command_end EXECUTE FUNCTION note(); ALTER EVENT TRIGGER noted ENABLE ALWAYS
    """)
    url = deployed.begin(deployed.store()).address["url"]
    execute(url, "CREATE TABLE later ()")
    assert execute(url, "TABLE ddl") == [("CREATE TABLE",)]


@on("pg18")
@pytest.mark.parametrize("by_task", [False, True])
def test_what_a_setup_creates_is_guarded_too(deployment, deployed, by_task):
    setup = (Sql(f"CREATE EXTENSION dblink; {foreign_table(deployment)}"),)
    session = deployed.begin(deployed.store(), *setup) if by_task else deployed.begin(deployed.store(setup=setup))
    assert list(session.capture(final=True)) == []
    for sql in ("DELETE FROM far_ledger", f"SELECT dblink_exec($c${link(deployment)}$c$, 'DELETE FROM ledger')"):
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            execute(session.address["url"], sql)


@on("pg18-owner")
def test_what_an_ordinary_owner_cannot_guard_is_refused_by_name(deployment, deployed):
    admin = deployment.database
    admin.execute("CREATE EXTENSION dblink")
    assert "the copy lacks the extension dblink" in deployed.begin(deployed.store()).method
    deployment.execute("CREATE FUNCTION pass_on() RETURNS text LANGUAGE sql AS $$ SELECT dblink_exec('', '') $$")
    with pytest.raises(StoreError, match=r"`public\.pass_on` calls dblink"):
        deployed.store()

    admin.execute(f"DROP EXTENSION dblink; {foreign_table(deployment)}; GRANT ALL ON parts, far_ledger TO PUBLIC")
    with pytest.raises(StoreError, match=r"public\.far_ledger"):
        deployed.store()


@on("pg13", "pg18")
def test_restore_refuses_a_foreign_table_that_takes_writes(deployment, deployed):
    deployment.execute(foreign_table(deployment))
    with pytest.raises(StoreError, match=r"neither seen nor restored: `public\.far_ledger`"):
        deployed.store(isolation="restore")
    for settings in ({"foreign_writes": True}, {"exclude": ("parts",)}):
        deployed.store(isolation="restore", **settings)


@on("pg13", "pg18")
def test_a_materialized_view_reads_through_dblink_and_cannot_write(deployment, deployed):
    far, (granter, _) = f"$c${link(deployment)}$c$", deployment.database.role()
    deployment.execute(f"""
        CREATE EXTENSION dblink; GRANT EXECUTE ON FUNCTION dblink(text, text) TO {granter} WITH GRANT OPTION;
        SET ROLE {granter}; GRANT EXECUTE ON FUNCTION dblink(text, text) TO pg_monitor; RESET ROLE;
        CREATE MATERIALIZED VIEW seen AS SELECT * FROM dblink({far}, 'TABLE ledger') AS t(n int);
        CREATE MATERIALIZED VIEW taken AS SELECT * FROM dblink({far}, 'DELETE FROM ledger RETURNING n') AS t(n int)
            WITH NO DATA
    """)
    session = deployed.begin(deployed.store())
    url = session.address["url"]
    execute(url, "REFRESH MATERIALIZED VIEW seen")
    assert (execute(url, "TABLE seen"), list(session.capture(final=True))) == ([(1,)], [])
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
        execute(url, "REFRESH MATERIALIZED VIEW taken")
    assert deployment.execute("TABLE ledger") == [(1,)]
    with pytest.raises(StoreError, match="tried to write to another database"):
        list(session.capture(final=True))


@on("pg18")
@pytest.mark.parametrize(
    "write",
    [
        "DELETE FROM far_ledger",
        "BEGIN PERFORM dblink_exec({far}, 'DELETE FROM public.ledger'); EXCEPTION WHEN OTHERS THEN NULL; END",
    ],
    ids=["foreign table", "dblink, hiding the failure"],
)
def test_loading_a_dump_writes_to_no_other_database(deployment, deployed, write):
    deployment.execute(f"""
        CREATE EXTENSION dblink; {foreign_table(deployment)};
        CREATE FUNCTION take() RETURNS int LANGUAGE plpgsql SET search_path = public AS
            $$ BEGIN {write.format(far=f"$c${link(deployment)}$c$")}; RETURN 1; END $$;
        CREATE MATERIALIZED VIEW taken AS SELECT take()
    """)
    deployment.execute("INSERT INTO ledger VALUES (2)")
    refusal = r"`REFRESH MATERIALIZED VIEW public\.taken` tried to write to another database.*foreign_writes: true"
    with psycopg.connect(deployment.url):
        with pytest.raises(StoreError, match=refusal):
            deployed.store()
        deployed.store(exclude=("taken",))
    assert deployment.execute("TABLE ledger") == [(2,)]


@on("pg18")
def test_a_setup_that_the_guard_cannot_cover_or_had_to_stop_is_refused(deployment, deployed):
    far, extension = f"$c${link(deployment)}$c$", "CREATE EXTENSION IF NOT EXISTS dblink"
    view = Sql(f"{extension}; CREATE MATERIALIZED VIEW m AS SELECT * FROM dblink({far}, 'TABLE ledger') AS t(n int)")
    with pytest.raises(StoreError, match=r"dblink in `public\.m`.*earlier `setup` script"):
        deployed.store(setup=(view,))
    deployed.store(setup=(Sql(extension), view))
    hidden = Sql(f"DO $$ BEGIN PERFORM dblink_exec({far}, 'DELETE FROM ledger'); EXCEPTION WHEN OTHERS THEN END $$")
    with pytest.raises(StoreError, match="`setup` tried to write to another database"):
        deployed.store(setup=(Sql(extension), hidden))
