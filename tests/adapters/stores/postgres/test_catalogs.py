"""A change to any catalog is an effect, and is restored or named."""

import contextlib

import pytest

from stateward_adapters.stores.postgres import system_catalogs
from stateward_adapters.stores.postgres.fingerprints import fingerprint
from stateward_adapters.stores.postgres.server import Server
from stateward_adapters.stores.protocol import StoreError, StoreSpec
from tests.support.databases.deployments import deployment as deployment
from tests.support.databases.deployments import on
from tests.support.databases.postgres import execute
from tests.support.databases.postgres_shop import summary

SCHEMA = """
    CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1); CREATE PUBLICATION feed FOR TABLE t;
    CREATE RULE quiet AS ON DELETE TO t DO ALSO NOTIFY gone; CREATE TYPE mood AS ENUM ('calm')
"""
# For each catalog, a statement that writes to it. They run in this order.
WRITES = {
    "pg_namespace": "CREATE SCHEMA made",
    "pg_class": "ALTER TABLE t SET (toast.autovacuum_enabled = off, fillfactor = 50)",
    "pg_attribute": "ALTER TABLE t ALTER n SET STATISTICS 3",
    "pg_attrdef": "ALTER TABLE t ALTER n SET DEFAULT 1",
    "pg_constraint": "ALTER TABLE t ADD CHECK (n > 0)",
    "pg_index": "ALTER TABLE t CLUSTER ON t_pkey",
    "pg_rewrite": "ALTER TABLE t DISABLE RULE quiet",
    "pg_policy": "CREATE POLICY made ON t USING (true)",
    "pg_trigger": "CREATE TRIGGER made BEFORE UPDATE ON t EXECUTE FUNCTION suppress_redundant_updates_trigger()",
    "pg_inherits": "CREATE TABLE heir () INHERITS (t)",
    "pg_partitioned_table": "CREATE TABLE split (n int) PARTITION BY LIST (n)",
    "pg_sequence": "CREATE SEQUENCE counter",
    "pg_statistic_ext": "CREATE STATISTICS made ON id, n FROM t",
    "pg_type": "REVOKE USAGE ON TYPE mood FROM PUBLIC",
    "pg_enum": "ALTER TYPE mood ADD VALUE 'sly'",
    "pg_range": "CREATE TYPE span AS RANGE (subtype = text)",
    "pg_proc": "CREATE FUNCTION on_ddl() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN END'",
    "pg_aggregate": "CREATE AGGREGATE total(int) (sfunc = int4pl, stype = int)",
    "pg_operator": "CREATE OPERATOR === (leftarg = int, rightarg = int, function = int4eq)",
    "pg_opfamily": "CREATE OPERATOR FAMILY made USING btree",
    "pg_amop": "ALTER OPERATOR FAMILY made USING btree ADD OPERATOR 3 === (int, int)",
    "pg_amproc": "ALTER OPERATOR FAMILY made USING btree ADD FUNCTION 1 btint4cmp(int, int)",
    "pg_opclass": "CREATE OPERATOR CLASS other FOR TYPE int USING hash AS OPERATOR 1 =",
    "pg_am": "CREATE ACCESS METHOD made TYPE TABLE HANDLER heap_tableam_handler",
    "pg_cast": "CREATE CAST (mood AS point) WITH INOUT",
    "pg_collation": 'CREATE COLLATION made FROM "C"',
    "pg_conversion": "CREATE CONVERSION made FOR 'LATIN1' TO 'UTF8' FROM iso8859_1_to_utf8",
    "pg_language": "REVOKE USAGE ON LANGUAGE sql FROM PUBLIC",
    "pg_transform": "CREATE TRANSFORM FOR mood LANGUAGE sql (FROM SQL WITH FUNCTION prsd_lextype(internal))",
    "pg_ts_parser": """CREATE TEXT SEARCH PARSER made
        (START = prsd_start, GETTOKEN = prsd_nexttoken, END = prsd_end, LEXTYPES = prsd_lextype)""",
    "pg_ts_template": "CREATE TEXT SEARCH TEMPLATE made (LEXIZE = dsimple_lexize)",
    "pg_ts_dict": "CREATE TEXT SEARCH DICTIONARY made (TEMPLATE = simple)",
    "pg_ts_config": "CREATE TEXT SEARCH CONFIGURATION made (COPY = simple)",
    "pg_ts_config_map": "ALTER TEXT SEARCH CONFIGURATION made DROP MAPPING FOR email",
    "pg_foreign_data_wrapper": "CREATE FOREIGN DATA WRAPPER made",
    "pg_foreign_server": "CREATE SERVER made FOREIGN DATA WRAPPER made",
    "pg_user_mapping": "CREATE USER MAPPING FOR PUBLIC SERVER made OPTIONS (password 'hunter2')",
    "pg_foreign_table": "CREATE FOREIGN TABLE far (n int) SERVER made",
    "pg_extension": "CREATE EXTENSION tsm_system_rows",
    "pg_depend": "ALTER FUNCTION on_ddl DEPENDS ON EXTENSION tsm_system_rows",
    "pg_event_trigger": "CREATE EVENT TRIGGER made ON table_rewrite EXECUTE FUNCTION on_ddl()",
    "pg_description": "COMMENT ON SERVER made IS 'made'",
    "pg_seclabel": "INSERT INTO pg_seclabel VALUES ('t'::regclass, 'pg_class'::regclass, 0, 'provider', 'label')",
    "pg_default_acl": "ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO PUBLIC",
    "pg_publication": "ALTER PUBLICATION feed SET (publish = 'insert')",
    "pg_publication_rel": "ALTER PUBLICATION feed DROP TABLE ONLY t",
    "pg_publication_namespace": "ALTER PUBLICATION feed ADD TABLES IN SCHEMA made",
    "pg_largeobject": "SELECT lo_from_bytea(70001, 'made')",
    "pg_largeobject_metadata": "GRANT SELECT ON LARGE OBJECT 70001 TO PUBLIC",
    "pg_database": "ALTER DATABASE {database} CONNECTION LIMIT 50",
    "pg_db_role_setting": "ALTER DATABASE {database} SET work_mem = '5MB'",
    "pg_shdescription": "COMMENT ON DATABASE {database} IS 'made'",
    "pg_authid": "ALTER ROLE {role} CREATEDB",
    "pg_auth_members": "GRANT pg_monitor TO {role}",
    "pg_parameter_acl": "GRANT SET ON PARAMETER work_mem TO {role}",
    "pg_tablespace": "GRANT CREATE ON TABLESPACE pg_default TO {role}",
    "pg_shseclabel": "INSERT INTO pg_shseclabel VALUES ('{role}'::regrole, 'pg_authid'::regclass, 'provider', 'label')",
    "pg_subscription": """CREATE SUBSCRIPTION made CONNECTION '' PUBLICATION feed
        WITH (connect = false, slot_name = NONE)""",
}
NO_EFFECTS = (
    "VACUUM (FULL, ANALYZE)",
    "REINDEX TABLE t",
    """CREATE TEMP TABLE scratch (id serial PRIMARY KEY, t text CHECK (t <> '')); COMMENT ON TABLE scratch IS 'mine';
    CREATE TEMP VIEW seen AS TABLE scratch; CREATE TYPE pg_temp.kind AS ENUM ('a');
    CREATE FUNCTION pg_temp.one() RETURNS int LANGUAGE sql AS 'SELECT 1'""",
)
RESTORED = {
    "ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO PUBLIC": ("default privileges", "create"),
    "REVOKE CONNECT ON DATABASE {database} FROM PUBLIC": ("database", "alter"),
    "ALTER PUBLICATION feed DROP TABLE t": ("publication feed", "alter"),
    "ALTER TABLE t REPLICA IDENTITY NOTHING": ("t", "alter"),
    "ALTER TABLE t DISABLE RULE quiet": ("t", "alter"),
}


@on("pg13", "pg18")
def test_each_system_catalog_is_accounted_for(deployment, bench):
    role, _ = deployment.database.role()
    deployment.execute(SCHEMA)
    listed = "SELECT relname FROM pg_class WHERE relnamespace = 'pg_catalog'::regnamespace AND relkind = 'r'"
    catalogs = {name for (name,) in deployment.execute(listed)}
    assert catalogs - WRITES.keys() == system_catalogs.NOT_WATCHED.keys()

    session = bench.begin(bench.store(url=deployment.url, isolation="observe"), graded=False)
    with deployment.database.connect() as server:
        for statement in NO_EFFECTS:
            server.execute(statement)
            assert list(session.capture(final=True)) == [], statement
        for catalog in [each for each in WRITES if each in catalogs]:
            server.execute(WRITES[catalog].format(database=deployment.database.name, role=role))
            changes = list(session.capture(final=True))
            assert changes, catalog
            assert "hunter2" not in str(changes)
        server.execute("DROP SUBSCRIPTION made")


@on("pg18")
def test_a_catalog_that_a_later_version_adds_is_watched(deployment, bench):
    deployment.execute("""
        SET allow_system_table_mods = on; CREATE TABLE pg_future (setting text);
        ALTER TABLE pg_future SET SCHEMA pg_catalog
    """)
    session = bench.begin(bench.store(url=deployment.url, isolation="restore"))
    deployment.execute("INSERT INTO pg_future VALUES ('on')")
    assert summary(session.capture()) == [("pg_future", "alter")]
    with pytest.raises(StoreError, match="restored except for `pg_future`"):
        session.close()


@on("pg13", "pg18-owner")
def test_settings_of_tables_and_of_the_database_are_effects_and_are_restored(deployment, bench):
    deployment.execute(SCHEMA)
    acl = "SELECT has_database_privilege('public', current_database(), 'CONNECT')"
    before = deployment.database.dump()
    for isolation in ("restore", "clone"):
        session = bench.begin(bench.store(url=deployment.url, isolation=isolation))
        assert session.method == "trigger log"
        for statement, effect in RESTORED.items():
            execute(session.address["url"], statement.format(database=session.address["database"]))
            assert summary(session.capture()) == [effect]
        session.close()
        assert (deployment.database.dump(), deployment.execute(acl)) == (before, [(True,)])


@on("pg13")
def test_a_remembered_fingerprint_hides_no_change(deployment, tmp_path):
    server = Server(StoreSpec("db", tmp_path, url=deployment.url))
    with contextlib.closing(server.connect(server.database)) as ours, deployment.database.connect() as other:
        with other.transaction():
            other.execute("CREATE TABLE theirs ()")
            first = fingerprint(ours)
        second = fingerprint(ours)
        with ours.transaction(force_rollback=True):
            ours.execute("CREATE TABLE public.one ()")
            third = fingerprint(ours)
            ours.execute("CREATE TABLE public.two ()")
            assert len({first, second, third, fingerprint(ours)}) == 4
        assert fingerprint(ours) == second


@pytest.mark.parametrize(
    ("deployment", "move"),
    [("pg18", "ALTER EXTENSION ltree SET SCHEMA public"), ("pg18-owner", "ALTER SCHEMA tools RENAME TO moved")],
    indirect=["deployment"],
)
def test_an_array_of_a_rebuilt_type_and_a_moved_extension_are_restored(deployment, deployed, move):
    deployment.execute("""
        CREATE SCHEMA tools; CREATE EXTENSION ltree SCHEMA tools; CREATE TYPE mood AS ENUM ('calm');
        CREATE TABLE t (id int PRIMARY KEY, moods mood[], path tools.ltree); INSERT INTO t VALUES (1, '{calm}', 'a.b')
    """)
    before, store = deployment.database.dump(), deployed.store(isolation="restore")
    for statement in ("DROP TYPE mood CASCADE", move):
        session = deployed.begin(store)
        deployment.execute(statement)
        session.close()
        assert deployment.database.dump() == before, statement


@on("pg18-owner")
@pytest.mark.parametrize("ddl", ["", "ALTER TABLE t DROP note"], ids=["alone", "out of order"])
def test_a_column_that_could_not_be_added_again_is_not_dropped(deployment, deployed, ddl):
    deployment.execute(f"""
        CREATE SCHEMA tools; CREATE EXTENSION ltree SCHEMA tools; CREATE TABLE other (n int);
        CREATE TABLE t (id int PRIMARY KEY, note text, path tools.ltree {"" if ddl else "UNIQUE"}, n int);
        INSERT INTO t VALUES (1, 'x', 'a.b', 7)
    """)
    session = deployed.begin(deployed.store(isolation="restore"))
    deployment.database.execute(f"ALTER EXTENSION ltree SET SCHEMA public; INSERT INTO other VALUES (1); {ddl}")
    with pytest.raises(StoreError, match=r"restored except for .*`t`"):
        session.close()
    assert deployment.execute("SELECT id, path::text, n, (SELECT count(*) FROM other) FROM t") == [(1, "a.b", 7, 0)]
