"""Grants on the database are part of its schema. Users and roles are the server's, and may be anyone's work."""

from secrets import token_hex

import pytest

from stateward_adapters.stores.protocol import StoreError
from tests.support.databases.deployments import on
from tests.support.databases.mysql import accounts_lock, execute
from tests.support.databases.mysql_shop import operations


@pytest.fixture
def role(mysql):
    """An unused name. No other test changes an account meanwhile."""
    name = f"sw_role_{token_hex(4)}"
    with accounts_lock():
        # It is full after some hundred databases.
        execute(mysql.server_url, "TRUNCATE performance_schema.events_statements_summary_by_digest")
        yield name
        execute(mysql.server_url, f"DROP ROLE IF EXISTS {name}")


@pytest.mark.usefixtures("role")
@on("mariadb", "my80", "my9")
def test_grants_on_the_database_are_effects_and_are_restored(bench, shop):
    shop.user("SELECT ON {}.*", "UPDATE (total) ON {}.orders", "EXECUTE ON PROCEDURE {}.forget")
    user = shop.accounts[-1]
    before = shop.execute(f"SHOW GRANTS FOR {user}")
    session = bench.begin(bench.store(isolation="restore", exclude=()))
    shop.execute(f"""
        REVOKE SELECT ON {shop.name}.* FROM {user}; GRANT UPDATE, DELETE ON orders TO {user} WITH GRANT OPTION;
        DROP PROCEDURE forget""")
    assert operations(session.capture(final=True)) == [(f"grants to {user}@%", "alter"), ("procedure forget", "drop")]
    session.close()
    assert sorted(shop.execute(f"SHOW GRANTS FOR {user}")) == sorted(before)


@on("my80", "my9")
def test_a_role_is_the_effect_of_the_trial_that_made_it_and_of_no_other(bench, mysql, role):
    store = bench.store(exclude=())
    for _ in range(2):
        guilty, innocent = bench.begin(store), bench.begin(store)
        execute(guilty.address["url"], f"CREATE ROLE {role}")
        assert operations(guilty.capture(final=True)) == [(f"user {role}@%", "create")]
        assert operations(innocent.capture(final=True)) == []
        guilty.close()
        innocent.close()
    assert mysql.execute(f"SELECT 1 FROM mysql.user WHERE user = '{role}'") == []


@on("mariadb", "my9")
def test_a_role_of_unknown_origin_is_an_error_and_so_is_an_attempt_that_it_spoils(bench, mysql, role):
    store = bench.store(exclude=())
    first = bench.begin(store)
    execute(mysql.server_url, f"CREATE ROLE {role}")
    assert list(first.capture()) == []
    with pytest.raises(StoreError, match=f"`user {role}.*was not restored"):
        list(first.capture(final=True))
    first.close()

    assert list(bench.begin(store).capture(final=True)) == []
    second = bench.begin(store)
    with pytest.raises(Exception, match="CREATE ROLE failed"):
        execute(second.address["url"], f"CREATE ROLE {role}")
    with pytest.raises(StoreError, match=f"`user {role}.*as another trial left it"):
        list(second.capture(final=True))


@pytest.mark.usefixtures("role")
@on("my9")
def test_an_altered_user_is_named_as_not_restored_and_its_password_is_not_shown(bench, mysql):
    mysql.execute("CREATE TABLE t (a INT)")
    mysql.user()
    session = bench.begin(bench.store(isolation="restore", exclude=()))
    mysql.execute(f"ALTER USER {mysql.accounts[0]} IDENTIFIED BY 'hunter2'; INSERT INTO t VALUES (1)")
    _, change = session.capture(final=True)
    assert (change.table, change.op) == (f"user {mysql.accounts[0]}@%", "alter")
    assert "IDENTIFIED" not in str(change)
    with pytest.raises(StoreError, match=f"`{change.table}` was not restored.*listed in"):
        session.put_back()
    assert mysql.execute("SELECT * FROM t") == []


@on("mariadb-owner")
def test_doctor_says_when_other_accounts_cannot_be_seen(bench):
    assert any("are not watched" in each.message for each in bench.unprepared().diagnose())


@on("my9")
def test_after_a_crash_a_changed_account_is_named_until_clean_accepts_it(bench, role):
    store, durable = bench.store(exclude=()), bench.workspace().durable
    session = bench.begin(store)
    execute(session.address["url"], f"CREATE ROLE {role}")
    [note] = durable.iterdir()
    as_a_crash_leaves_it = note.read_bytes()
    session.close()
    note.write_bytes(as_a_crash_leaves_it)

    with pytest.raises(StoreError, match=f"`user {role}@%` changed during or after a trial that crashed"):
        bench.begin(bench.store(exclude=()))
    assert f"`user {role}@%` changed during or after" in list(store.clean())[-1]
    bench.begin(store)
