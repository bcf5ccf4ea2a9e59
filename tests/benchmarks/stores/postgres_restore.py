"""What `isolation: restore` costs on PostgreSQL: `python -m tests.benchmarks.stores.postgres_restore [ROWS...]`.

First a call that writes nothing, through `serve`, beside no store. Then at each size a trial after the first that
changes 10 rows, beside `CREATE DATABASE ... TEMPLATE`: on a server with PostgreSQL's default settings, and on the
tests' server, which has `fsync` off. Exit status 1 says that a target was missed.
"""

import contextlib
import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path

import psycopg
import uvloop

from stateward_adapters.stores.contract import Bench
from stateward_adapters.stores.protocol import StoreSpec
from tests.benchmarks.relay import STDIO, target
from tests.benchmarks.relay_load import Caller
from tests.benchmarks.stores.postgres_capture import TABLE, TEN_ROWS, count, timed
from tests.gateway.relay.serving import TOKEN, listening
from tests.support.commands import STATEWARD
from tests.support.databases.postgres import PostgresRecipe, fresh_database, installed_bin, server_url
from tests.support.databases.throwaway import throwaway_url

TRIALS, COPIES, CALL_ROUNDS = 15, 3, 8
OUTSIDE_WRITE = "UPDATE orders SET status = status || '.' WHERE id = 2"


def serving(folder, stores):
    folder.mkdir()
    suite = {"servers": {"echo": {"command": STDIO[0], "args": STDIO[1:]}}, "stores": stores}
    (folder / "stateward.yaml").write_text(json.dumps(suite))
    return listening(*STATEWARD, "serve", "--port", "{port}", cwd=folder, env={"STATEWARD_TOKEN": TOKEN})


async def call_latencies(servers, other_database):
    """Medians in ms: with no store, with the store, and with the store while another database commits before each."""
    bare, stored = (Caller(each.url("/mcp/echo")) for each in servers)
    for caller in (bare, stored):
        await caller.greet()
        await caller.run(1, 30, calls=20)
    samples = [], [], []
    for _ in range(CALL_ROUNDS):
        samples[0].extend((await bare.run(1, 1, calls=200))[0])
        samples[1].extend((await stored.run(1, 1, calls=200))[0])
        for _ in range(5):
            other_database.execute("SELECT pg_current_xact_id()")
            samples[2].extend((await stored.run(1, 1, calls=1))[0])
    return [statistics.median(each) * 1000 for each in samples]


def calls(folder):
    with fresh_database() as database, psycopg.connect(database.server_url, autocommit=True) as other:
        database.execute(TABLE.format(rows=10_000))
        stores = {"shop": {"url": database.url, "isolation": "restore"}}
        with serving(folder / "bare", {}) as bare, serving(folder / "stored", stores) as stored:
            without, quiet, busy = uvloop.run(call_latencies((bare, stored), other))
    print(f"a call that writes nothing: no store {without:.2f} ms, PostgreSQL {quiet:.2f} ms")
    print(f"  after a commit elsewhere on the server: {busy:.2f} ms, {busy / without:.1f} times no store")
    return target("PostgreSQL / no store", quiet / without, at_most=3)


def trial(session, server):
    """The store's share of a trial up to its restore, in ms."""
    begin, _ = timed(session.begin)
    server.execute(TEN_ROWS)
    capture, changes = timed(lambda: (count(session), count(session), count(session, final=True)))
    assert changes == (10, 0, 0)
    return begin + capture


def between_trials(session):
    """A run watches the source after a restore, and reverts any stray write before the next trial."""
    session.begin()
    return [*session.capture(), *session.rewind()]


def trials_of_a_run(bench, server):
    session = bench.open(bench.unprepared())
    session.hold(graded=True)
    for _ in range(TRIALS + 1):
        elapsed = trial(session, server)
        restore, reverted = timed(lambda: list(session.rewind()))
        assert len(reverted) == 10
        between, strays = timed(lambda: between_trials(session))
        assert not strays
        yield elapsed + restore + between
    session.close()


def trials_under_serve(bench, server):
    store = bench.unprepared()
    store.keep_baseline()
    for _ in range(TRIALS + 1):
        session = bench.open(store)
        hold, _ = timed(lambda session=session: session.hold(graded=True))
        elapsed = trial(session, server)
        restore, (reverted, _) = timed(lambda session=session: (list(session.put_back()), session.close()))
        assert len(reverted) == 10
        yield hold + elapsed + restore
        server.execute(OUTSIDE_WRITE)
    store.close()


def template_copies(database):
    with psycopg.connect(database.server_url, autocommit=True) as admin:
        for _ in range(COPIES):
            yield timed(lambda: admin.execute(f"CREATE DATABASE {database.name}_copy TEMPLATE {database.name}"))[0]
            admin.execute(f"DROP DATABASE {database.name}_copy")


def trials(databases, folder):
    """For each database, in ms: each trial of a run, and each under `serve`. They take turns, to share any noise."""
    with contextlib.ExitStack() as stack:
        specs = [StoreSpec("shop", folder, url=each.url, isolation="restore") for each in databases]
        benches = [stack.enter_context(Bench(spec, folder)) for spec in specs]
        servers = [stack.enter_context(each.connect()) for each in databases]
        rounds = [
            list(zip(*map(kind, benches, servers), strict=True)) for kind in (trials_of_a_run, trials_under_serve)
        ]
    return [[[each[index] for each in of_kind] for of_kind in rounds] for index in range(len(databases))]


def medians_by_size(server, sizes, folder):
    """In ms: a later trial of a run, a later one under `serve`, and a copy from a template."""
    with contextlib.ExitStack() as stack:
        databases, medians = [stack.enter_context(fresh_database(server=server)) for _ in sizes], {}
        for rows, database in zip(sizes, databases, strict=True):
            database.execute(TABLE.format(rows=rows))
        totals = [each.execute("SELECT sum(total) FROM orders") for each in databases]
        for rows, database, total, (run, served) in zip(
            sizes, databases, totals, trials(databases, folder), strict=True
        ):
            assert database.execute("SELECT sum(total) FROM orders") == total
            assert database.execute("SELECT status FROM orders WHERE id = 2") == [("open" + "." * len(served),)]
            medians[rows] = [statistics.median(each) for each in (run[1:], served[1:], template_copies(database))]
            print(rows, *(f"{figure:.1f}" for figure in (served[0], *medians[rows])), sep=", ", flush=True)
    return medians


def restores(server, sizes, folder):
    """Whether each target is met."""
    print("rows, first trial ms, later trial of a run ms, later trial under serve ms, CREATE DATABASE ms")
    medians, met = medians_by_size(server, sorted(sizes), folder), []
    smallest, *larger = medians
    for rows, (column, kind) in itertools.product(larger, enumerate(["of a run", "under serve"])):
        ours, growth = medians[rows][column], 1.5 if rows <= 1_000_000 else 2
        met.append(
            target(f"a trial {kind}, {rows} / {smallest} rows", ours / medians[smallest][column], at_most=growth)
        )
        if rows >= 1_000_000:
            met.append(target(f"CREATE DATABASE / a trial {kind}, {rows} rows", medians[rows][2] / ours, at_least=5))
    return met


def main(sizes):
    servers = {
        "default settings": throwaway_url(PostgresRecipe(installed_bin(), settings=())),
        "fsync off": server_url(),
    }
    with tempfile.TemporaryDirectory() as folder:
        met = [calls(Path(folder))]
        for name, server in servers.items():
            print(f"a server with {name}")
            met += restores(server, sizes, Path(folder))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main([int(each) for each in sys.argv[1:]] or [10_000, 1_000_000]))
