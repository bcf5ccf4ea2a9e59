"""Roles belong to the whole server: a trial's changes are effects, and nobody else's are."""

import json

import psycopg
import pytest
import yaml

from stateward_adapters.stores.protocol import StoreError
from stateward_checks.model.task import Sql
from tests.adapters.stores.postgres.test_restore import crash
from tests.support import postgres_server
from tests.support.commands import stateward
from tests.support.databases.deployments import deployment as deployment
from tests.support.databases.deployments import on
from tests.support.databases.postgres import execute, fresh_database
from tests.support.databases.postgres_shop import summary
from tests.support.suites import AGENT


@pytest.fixture
def role(deployment):
    """The name of a role that does not exist yet."""
    name = f"{deployment.database.name}_made"
    yield name
    deployment.database.execute(f"DROP ROLE IF EXISTS {name}")


def exists(deployment, role):
    return bool(deployment.execute(f"SELECT 1 FROM pg_roles WHERE rolname = '{role}'"))


@on("pg18")
def test_each_attempt_that_makes_a_role_finds_it_absent(deployment, role, tmp_path):
    server = {"command": "${python}", "args": [postgres_server.__file__, "${stores.db.url}"]}
    suite = {"stores": {"db": {"url": deployment.url}}, "servers": {"db": server}, "agents": {"plan": AGENT}}
    plan = [["sql", {"statement": f"CREATE ROLE {role}"}]]
    (tmp_path / "stateward.yaml").write_text(yaml.safe_dump(suite))
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks" / "make.yaml").write_text(yaml.safe_dump({"prompt": json.dumps(plan), "expect": []}))
    done = stateward("run", "-n", "2", "-j", "1", "--json", "-", cwd=tmp_path, expect=None)
    trials = json.loads(done.stdout)["trials"]
    assert [[finding["kind"] for finding in each["findings"]] for each in trials] == [["extra_effect"]] * 2, trials
    assert not exists(deployment, role)


@on("pg18")
@pytest.mark.parametrize("isolation", ["clone", "restore"])
def test_a_role_made_altered_or_granted_is_an_effect_and_is_restored(deployment, role, bench, isolation):
    old, old_url = deployment.database.role()
    state = f"SELECT a, (SELECT count(*) FROM pg_auth_members) FROM pg_authid a WHERE rolname IN ('{old}', '{role}')"
    before, session = deployment.execute(state), bench.begin(bench.store(url=deployment.url, isolation=isolation))
    for statement, effects in [
        (
            f"CREATE ROLE {role}; CREATE SCHEMA s AUTHORIZATION {role}",
            [(f"role {role}", "create"), ("schema s", "create")],
        ),
        (f"ALTER ROLE {old} CREATEDB; ALTER ROLE {old} SET work_mem = '5MB'", [(f"role {old}", "alter")]),
        (f"ALTER ROLE {old} PASSWORD 'other'", [(f"role {old}", "alter")]),
        ("ALTER ROLE ALL SET work_mem = '5MB'", [("role ALL", "alter")]),
        (f"GRANT pg_monitor TO {old}", [(f"role {old}", "alter")]),
    ]:
        execute(session.address["url"], statement)
        changes = list(session.capture())
        assert summary(changes) == effects
        assert "SCRAM" not in str(changes)
    session.close()
    assert deployment.execute(state) == before
    assert execute(old_url, "SHOW work_mem") != [("5MB",)]


@on("pg13-owner", "pg18")
def test_a_colleagues_role_is_neither_blamed_on_a_trial_nor_dropped(deployment, role, bench):
    store = bench.store(url=deployment.url)
    ignoring = bench.begin(bench.store(url=deployment.url, ignore=("role *",)))
    session, seen = bench.begin(store), []
    deployment.database.execute(f"CREATE ROLE {role}")
    with pytest.raises(StoreError, match=f"`role {role}` changed during the trial.*unknown whether"):
        seen.extend(session.capture())
    session.close()
    assert (seen, list(ignoring.capture()), exists(deployment, role)) == ([], [], True)

    with pytest.raises(StoreError, match="changed during another trial and is not restored"):
        bench.begin(store)
    deployment.database.execute(f"DROP ROLE {role}")
    assert list(bench.begin(store).capture(final=True)) == []


@on("pg18")
def test_of_parallel_trials_only_the_one_shown_to_have_made_a_role_is_blamed(deployment, role, bench):
    store = bench.store(url=deployment.url)
    maker, innocent = bench.begin(store), bench.begin(store)
    with psycopg.connect(maker.address["url"], autocommit=True) as server:
        server.execute(f"CREATE ROLE {role}")
        assert summary(maker.capture()) == [(f"role {role}", "create")]
    with pytest.raises(StoreError, match="unknown whether the trial did it"):
        next(innocent.capture())
    maker.close()
    assert not exists(deployment, role)

    first = bench.begin(store)
    second = bench.begin(store, Sql(f"CREATE ROLE {role}"))
    assert list(first.capture()) == list(second.capture()) == []


@on("pg18")
@pytest.mark.parametrize("isolation", ["clone", "restore"])
def test_a_database_is_an_effect_only_if_the_trial_made_it_and_is_never_dropped(deployment, bench, isolation):
    name, store = f"{deployment.database.name}_made", bench.store(url=deployment.url, isolation=isolation)
    session = bench.begin(store)
    bench.begin(bench.store(url=deployment.url)).close()
    with fresh_database(bin_folder=deployment.database.bin_folder):
        assert list(session.capture()) == []
    assert list(session.capture(final=True)) == []

    with psycopg.connect(session.address["url"], autocommit=True) as server:
        server.execute(f"CREATE DATABASE {name}")
        assert summary(session.capture()) == [(f"other database {name}", "create")]
    with pytest.raises(StoreError, match=f"cannot restore `other database {name}`"):
        session.close()
    deployment.database.execute(f"DROP DATABASE {name}")
    assert list(bench.begin(store).capture(final=True)) == []


@on("pg18")
@pytest.mark.parametrize("isolation", ["clone", "restore"])
def test_after_a_crash_the_trials_roles_are_restored_and_any_other_is_named(deployment, deployed, role, isolation):
    (altered, _), (altered_again, _) = deployment.database.role(), deployment.database.role()
    state = f"SELECT a FROM pg_authid a WHERE rolname IN ('{altered}', '{role}')"
    before = deployment.execute(state)
    writes = f"""
        CREATE ROLE {role}; CREATE SCHEMA s AUTHORIZATION {role};
        ALTER ROLE {altered} CREATEDB PASSWORD 'other'; ALTER ROLE {altered_again} CREATEDB
    """
    crash(deployed, "after roles:RoleWatch.changes", isolation=isolation, writes=writes)
    deployment.execute(f"ALTER ROLE {altered_again} CONNECTION LIMIT 5")

    store = deployed.store(isolation=isolation)
    session = deployed.open(store)
    session.hold(graded=True)
    with pytest.raises(StoreError, match=f"`role {altered_again}`.* changed during or after a trial that crashed"):
        session.begin()
    session.close()
    assert f"`role {altered_again}` changed during or after" in list(store.clean())[-1]
    assert deployment.execute(state) == before
    assert deployment.execute(f"SELECT rolconnlimit FROM pg_roles WHERE rolname = '{altered_again}'") == [(5,)]
    deployed.begin(store).close()
    assert not list(deployed.workspace().durable.glob("roles-*"))
