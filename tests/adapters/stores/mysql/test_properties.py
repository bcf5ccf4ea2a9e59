"""Under random writes, looking by buckets gives what comparing everything does, and `restore` leaves no trace."""

import contextlib
from collections import Counter

import pymysql
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stateward_adapters.stores.mirror import Mirror
from stateward_adapters.stores.mysql import capture
from stateward_checks.model.values import row_identity
from tests.benchmarks.stores.mysql_properties import DEPLOYMENTS, check_schema
from tests.support.databases.mysql import connect

SCHEMA = """
    CREATE TABLE parents (id INT AUTO_INCREMENT PRIMARY KEY, label VARCHAR(9) UNIQUE);
    CREATE TABLE children (id INT PRIMARY KEY, parent INT, label VARCHAR(9),
        FOREIGN KEY (parent) REFERENCES parents (id) ON DELETE CASCADE ON UPDATE CASCADE);
    CREATE TABLE loose (id INT, label VARCHAR(9));
    CREATE TABLE declared (id INT, label VARCHAR(9));
    INSERT INTO parents VALUES (1, 'p'), (2, 'q'), (3, NULL);
    INSERT INTO children VALUES (1, 1, 'a'), (2, 1, NULL), (3, 2, '');
    INSERT INTO loose VALUES (1, 'a'), (1, 'a'), (NULL, NULL);
    INSERT INTO declared VALUES (1, 'a'), (2, 'a'), (2, 'b');
    CREATE TRIGGER noted AFTER DELETE ON children FOR EACH ROW INSERT INTO loose VALUES (OLD.id, OLD.label)
"""
STATEMENTS = [
    "INSERT INTO {table} (id, label) VALUES ({id}, {label})",
    "REPLACE INTO {table} (id, label) VALUES ({id}, {label})",
    "UPDATE {table} SET label = {label} WHERE id = {id}",
    "UPDATE {table} SET label = {label} WHERE id >= {id} LIMIT 1",
    "UPDATE {table} SET id = id + {id}",
    "DELETE FROM {table} WHERE id = {id} LIMIT 1",
    "DELETE FROM {table} WHERE id > {id}",
    "TRUNCATE {table}",
    "ROLLBACK",
]
writes = st.builds(
    str.format,
    st.sampled_from(STATEMENTS),
    table=st.sampled_from(["parents", "children", "loose", "declared"]),
    id=st.integers(0, 5),
    label=st.sampled_from(["NULL", "''", "'a'", "'A'", "'a '", "'N'", "'\\\\\\''"]),
)


def everything(server, table):
    with server.cursor(pymysql.cursors.DictCursor) as cursor:
        cursor.execute(f"SELECT * FROM {table.name}")
        return list(cursor)


def counted(changes):
    return Counter(
        (each.table, each.op, *(row and row_identity(row) for row in (each.key or None, each.before, each.after)))
        for each in changes
    )


@pytest.mark.parametrize("small_table", [0, 200], ids=["by buckets", "by tables"])
def test_capture_equals_comparing_everything_and_all_is_restored(bench, mysql, monkeypatch, tmp_path, small_table):
    monkeypatch.setattr(capture, "_SMALL_TABLE", small_table)
    mysql.execute(SCHEMA)
    before, store = mysql.dump(), bench.store(isolation="restore", keys={"declared": ("id",)})

    @settings(max_examples=12)
    @given(st.lists(st.lists(writes, min_size=1, max_size=5), min_size=2, max_size=5))
    def trial(calls):
        with contextlib.closing(bench.begin(store)) as session, contextlib.closing(Mirror(tmp_path)) as oracle:
            with connect(mysql.url) as server:
                tables = session.schema.values()
                for table in tables:
                    oracle.load(table, everything(server, table))
                for call in calls:
                    for statement in call:
                        with contextlib.suppress(pymysql.IntegrityError, pymysql.OperationalError):
                            server.cursor().execute(statement)
                    server.commit()
                    plain = [each for table in tables for each in oracle.refresh(table, everything(server, table))]
                    assert counted(session.capture()) == counted(plain)
            assert list(session.capture(final=True)) == []
        assert mysql.dump() == before

    trial()


@pytest.mark.parametrize(("seed", "name"), list(enumerate(DEPLOYMENTS)))
def test_mysqldump_agrees_on_random_schemas_writes_and_ddl(seed, name):
    assert check_schema(name, seed) == {"copied": 1, "restored": 5}
