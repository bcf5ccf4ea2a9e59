"""Random schemas, writes and DDL on MySQL and MariaDB, with `mysqldump` as the oracle.

    python -m tests.benchmarks.stores.mysql_properties N [--seed S] [--on DEPLOYMENT ...]

An example is one trial under `restore`. If the dump changed, the trial must have seen an effect. Afterwards the dump
must be as before, unless the trial was refused beforehand or the error names each difference. A schema serves up to
five examples, and its copy under `clone` must dump as it does, also after a reset, or be refused. `--seed` with N = 5
repeats a schema.

A trial either keeps its session for the next, as in a run, or ends it, as under `serve`. Then someone else may write,
and that must stay. Most schemas have ranges of one to three rows, so that their tables count as large.
"""

import argparse
import contextlib
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pymysql

from stateward_adapters.stores.contract import Bench
from stateward_adapters.stores.mysql import ranges
from stateward_adapters.stores.protocol import StoreError, StoreSpec
from stateward_checks.model.evidence import SCHEMA_OPS
from tests.support.databases.deployments import deploy
from tests.support.databases.mysql import OTHER_ACCOUNTS, connect

DEPLOYMENTS = ("mariadb", "my9-owner", "my80", "mariadb-owner", "my9", "my80-owner")
TRIALS_PER_SCHEMA = 5
TABLES = ("t0", "t1", "t2")

# Each type with values for it. A statement that a server rejects is skipped, so one list serves them all.
COLUMNS = {
    "VARCHAR(9)": ("''", "'A'", "'a '", "'😀'", r"'\\\''"),
    "VARCHAR(9) CHARACTER SET latin1 DEFAULT 'é'": ("'é'", "'E'"),
    "VARCHAR(9) COLLATE utf8mb4_bin DEFAULT '😀' COMMENT 'why?'": ("'x'", "DEFAULT"),
    "ENUM('😀', '?', 'a') COLLATE utf8mb4_bin": ("'😀'", "'?'", "'none'"),
    "SET('😀', 'b')": ("'😀,b'", "''"),
    "DECIMAL(9, 3) CHECK (c >= 0)": ("0.001", "7"),
    "FLOAT": ("0.1", "1.2345678", "-0e0"),
    "DOUBLE": ("-1.2345678901234567e-15", "-1.2345678901234e-15"),
    "BIT(9)": ("b'101'", "92"),
    "VARBINARY(4) DEFAULT x'ff00'": ("x'00ff5c'", "DEFAULT"),
    "TEXT DEFAULT ('😎')": ("'text'", "DEFAULT"),
    "JSON": ("""'{"a": [1, 2.5]}'""", "'null'"),
    "DATE": ("'0000-00-00'", "'2026-02-28'"),
    "TIMESTAMP(6) NULL DEFAULT CURRENT_TIMESTAMP(6) ON UPDATE CURRENT_TIMESTAMP(6)": ("'2020-01-01'", "DEFAULT"),
    "POINT": ("POINT(1, 2)", "POINT(0.1, 3)"),
    "INT INVISIBLE": ("1", "2"),
    "INT AS (n * 2) STORED": ("DEFAULT",),
    "VARCHAR(20) AS (concat(n, '😀')) VIRTUAL": ("DEFAULT",),
}
KEYS = (
    "INT AUTO_INCREMENT PRIMARY KEY",
    "INT AUTO_INCREMENT PRIMARY KEY",
    "INT PRIMARY KEY",
    "INT, PRIMARY KEY (n, id)",
    "VARCHAR(9) PRIMARY KEY",
    "INT NOT NULL UNIQUE",
    "INT",
)
OPTIONS = (
    *[""] * 4,
    "ENGINE = MyISAM",
    "ENGINE = MEMORY",
    "COLLATE utf8mb4_unicode_ci COMMENT 'it''s'",
    "AUTO_INCREMENT = 40 ROW_FORMAT = COMPRESSED",
    "PARTITION BY HASH (id) PARTITIONS 2",
    "PARTITION BY RANGE (id) (PARTITION low VALUES LESS THAN (3), PARTITION high VALUES LESS THAN MAXVALUE)",
)
OBJECTS = (
    "ALTER TABLE {t} ADD FOREIGN KEY (n) REFERENCES {u} (id) ON DELETE CASCADE ON UPDATE SET NULL",
    "ALTER TABLE {t} ADD CONSTRAINT check{k} CHECK (n < 90)",
    "CREATE INDEX index{k} ON {t} (n DESC)",
    "CREATE UNIQUE INDEX index{k} ON {t} (id, n)",
    "CREATE INDEX index{k} ON {t} ((n + 1))",
    "CREATE FULLTEXT INDEX index{k} ON {t} (c)",
    "CREATE TRIGGER trigger{k} BEFORE INSERT ON {t} FOR EACH ROW SET NEW.n = NEW.n + 1",
    "CREATE TRIGGER trigger{k} BEFORE INSERT ON {t} FOR EACH ROW PRECEDES trigger{j} SET NEW.n = NEW.n * 2",
    "CREATE TRIGGER trigger{k} AFTER DELETE ON {t} FOR EACH ROW INSERT INTO log (line) VALUES ('gone é')",
    "CREATE TRIGGER trigger{k} AFTER UPDATE ON {t} FOR EACH ROW INSERT INTO log (line) VALUES (function0(NEW.n))",
    "CREATE FUNCTION function{k}(a INT) RETURNS VARCHAR(9) DETERMINISTIC RETURN concat(a, '😀')",
    "CREATE PROCEDURE procedure{k}() COMMENT 'tidy' BEGIN DELETE FROM {t} WHERE id = 1; DO 0; END",
    "CREATE OR REPLACE VIEW view{k} AS SELECT id, n FROM {t} WHERE n > 0 WITH CHECK OPTION",
    "CREATE OR REPLACE SQL SECURITY INVOKER VIEW view{k} AS SELECT id, 'é' AS n FROM view{j}",
    "CREATE EVENT event{k} ON SCHEDULE EVERY 1 DAY STARTS '2037-01-01' DO DELETE FROM {t}",
    "CREATE SEQUENCE sequence{k} START WITH 5 CACHE 3",
    "ALTER DATABASE COLLATE utf8mb4_unicode_ci",
    "ALTER DATABASE COMMENT 'staging {k}'",
    "SET sql_mode = 'ANSI_QUOTES,NO_AUTO_VALUE_ON_ZERO'",
)
WRITES = (
    "INSERT INTO {t} (id, n, c) VALUES ({id}, {k}, {value})",
    "INSERT INTO {t} (n, c) VALUES ({k}, {value})",
    "REPLACE INTO {t} (id, n, c) VALUES ({id}, {k}, {value})",
    "UPDATE {t} SET c = {value} WHERE id >= {id}",
    "UPDATE {t} SET n = {k} LIMIT 1",
    "UPDATE {t} SET id = id + 10",
    "UPDATE view{k} SET n = n + 1",
    "UPDATE {t} SET n = 1 - n WHERE n < 2",
    "DELETE FROM {t} WHERE id = {id}",
    "BEGIN; INSERT INTO {t} (n) VALUES (1); ROLLBACK",
    "CALL procedure{k}()",
    "DO NEXTVAL(sequence{k})",
)
DDL = (
    "TRUNCATE {t}",
    "DROP TABLE {t}",
    "SET foreign_key_checks = 0; DROP TABLE {t}",
    "RENAME TABLE {t} TO other{k}",
    "RENAME TABLE {t} TO other9, {u} TO {t}, other9 TO {u}",
    "CREATE TABLE other{k} AS SELECT * FROM {t}",
    "ALTER TABLE {t} ADD extra INT DEFAULT 1 FIRST",
    "ALTER TABLE {t} DROP COLUMN c",
    "ALTER TABLE {t} MODIFY n BIGINT",
    "ALTER TABLE {t} ALTER n SET DEFAULT {k}",
    "ALTER TABLE {t} COMMENT 'changed'",
    "ALTER TABLE {t} ENGINE = MyISAM",
    "ALTER TABLE {t} CONVERT TO CHARACTER SET latin1",
    "ALTER TABLE {t} AUTO_INCREMENT = 99",
    "ALTER TABLE {t} ADD SYSTEM VERSIONING",
    "ALTER TABLE {t} DROP PARTITION low",
    "ALTER TABLE {t} ALTER INDEX index{k} INVISIBLE",
    "ALTER TABLE {t} DROP CONSTRAINT check{k}",
    "DROP INDEX index{k} ON {t}",
    "DROP TRIGGER trigger{k}",
    "DROP VIEW view{k}",
    "DROP FUNCTION function{k}",
    "ALTER PROCEDURE procedure{k} SQL SECURITY INVOKER",
    "ALTER EVENT event{k} DISABLE",
    "DROP EVENT event{k}",
    "DROP SEQUENCE sequence{k}",
    "ALTER DATABASE CHARACTER SET latin1",
    "DROP DATABASE {database}",
)
_COUNTERS = re.compile(r" AUTO_INCREMENT=\d+|^(?:SELECT|DO) SETVAL.*\n", re.MULTILINE)
_MARKER = re.compile(
    r"^(?:.*SET (?:@saved_)?sql_mode += (?!@saved).*\n){0,2}.*DROP PROCEDURE IF EXISTS `stateward_undo_owed`"
    r"(?s:.*?)= @saved_col_connection \*/ ;\n",
    re.MULTILINE,
)
_SECTION = re.compile(r"^-- (?:.* (?:table|view|sequence) `(\w+)`|Dumping (\w+) for database.*)$", re.MULTILINE)


class Schema:
    """One random schema, and the statements to try on it."""

    def __init__(self, deployment, seed):
        self._deployment, self._random = deployment, random.Random(seed)
        self._types = {table: self._random.choice(list(COLUMNS)) for table in TABLES}
        self.history = []
        self.rows_per_range = self._random.choice([1, 1, 2, 3, ranges.ROWS_PER_RANGE])

    def happens(self, probability):
        return self._random.random() < probability

    def create(self):
        choice = self._random.choice
        tables = [f"CREATE TABLE {t} (id {choice(KEYS)}, n INT, c {self._types[t]}) {choice(OPTIONS)}" for t in TABLES]
        log = f"CREATE TABLE log (id INT AUTO_INCREMENT PRIMARY KEY, line TEXT) {choice(['', 'ENGINE = MyISAM'])}"
        more = ", ".join(f"({row}, {row % 2})" for row in range(6, 12))
        rows = [*self._some(WRITES[:1], 10), *(f"INSERT INTO {t} (id, n) VALUES {more}" for t in TABLES[1:])]
        self._run([*tables, log, *rows, *self._some(OBJECTS, self._random.randint(2, 9))])

    def write(self, *first):
        self._run([*first, *self._some(WRITES, self._random.randint(1, 3))])

    def change(self):
        count = self._random.randint
        statements = [
            *self._some(WRITES, count(0, 4)),
            *self._some(DDL, count(0, 2)),
            *self._some(OBJECTS, count(0, 1)),
        ]
        self._run(self._random.sample(statements, len(statements)))

    def _some(self, templates, count):
        for template in self._random.choices(templates, k=count):
            t, u = self._random.sample(TABLES, 2)
            k, j = self._random.sample(range(2), 2)
            value = self._random.choice(["NULL", *COLUMNS[self._types[t]] * 2])
            row = self._random.randint(0, 5)
            yield template.format(t=t, u=u, k=k, j=j, id=row, value=value, database=self._deployment.database.name)

    def _run(self, statements):
        self.history.append("-- a new connection")
        with connect(self._deployment.url, autocommit=True) as connection:
            for statement in ("SET sql_mode = 'NO_AUTO_VALUE_ON_ZERO'", *statements):
                try:
                    with connection.cursor() as cursor:
                        cursor.execute(statement)
                    self.history.append(statement)
                except pymysql.DatabaseError:
                    connection.rollback()


def dump(database, *options):
    """The dump without the marker of a running trial, or None if the database is too broken for one."""
    lean = [] if database.is_mariadb else ["--column-statistics=0"]
    with contextlib.suppress(subprocess.CalledProcessError):
        return _MARKER.sub("", database.dump("--no-tablespaces", "--skip-extended-insert", *lean, *options))
    return None


def as_state(text):
    """Counters and the order of rows are restored, but a change of them alone is no effect."""
    lines = _COUNTERS.sub("", text or "").splitlines()
    rows = [line for line in lines if line.startswith(("INSERT INTO", "("))]
    return sorted(row.rstrip(",;") for row in rows), [line for line in lines if line not in rows]


def differing_parts(before, after):
    """The tables and views whose parts of two dumps differ, and "routines" or "events"."""
    parts = [Counter(), Counter()]
    for found, text in zip(parts, (before, after or ""), strict=True):
        pieces = _SECTION.split(text)
        found.update(zip(map(lambda a, b: a or b, pieces[1::3], pieces[2::3]), pieces[3::3], strict=True))
    return {name for name, _ in (parts[0] - parts[1]) + (parts[1] - parts[0])}


def check_copy(bench, schema, database):
    try:
        store = bench.store(exclude=())
    except StoreError:
        return "copy refused"
    with contextlib.closing(store):
        session = bench.begin(store)
        copy = replace(database, name=session.address["database"])
        if schema.happens(0.3):
            session.mark()
            schema.write(f"USE {copy.name}")
            assert session.reset(), "the copy was not reset"
        dumps = [dump(each, "--skip-comments", "--skip-events") for each in (database, copy)]
    source, copied = (re.sub(rf"{database.name}|{copy.name}|DEFINER=\S+@[`\"][^`\"]+.", "", each) for each in dumps)
    assert as_state(copied) == as_state(source), _difference("the copy differs", source, copied)
    return "copied"


def check_trial(session, schema, database, before):
    """Return the outcome, and whether the session is kept for the next trial."""
    seen = []
    for call in (schema.write, schema.change)[schema.happens(0.5) :]:
        call()
        seen += session.capture() if schema.happens(0.5) else ()
        assert schema.happens(0.5) or not session.writing(), "an open write was seen"
    seen += session.capture(final=True)
    if not seen:
        changed = dump(database, "--databases")
        assert as_state(changed) == as_state(before), _difference("no effect was seen", before, changed)
    is_kept = not any(change.op in SCHEMA_OPS for change in seen) and schema.happens(0.6)
    schema.history.append("-- rewind" if is_kept else "-- put back")
    try:
        list(session.rewind() if is_kept else session.put_back())
    except StoreError as error:
        message = str(error)
    else:
        after = dump(database, "--databases")
        assert after == before, _difference("the restore left a difference", before, after)
        return "restored", is_kept
    with contextlib.suppress(StoreError):
        session.close()
    schema.history.append(f"-- {message}")
    kinds = {"routines": "`(function|procedure) ", "events": "`event "}
    for part in differing_parts(before, dump(database, "--databases")):
        assert re.search(kinds.get(part, f"`{part}`|`trigger "), message), f"`{part}` differs, and is not named"
    return "named as not restored", False


def check_trials(bench, schema, database, before, trials):
    """Yield the outcome of each trial."""
    store, session = bench.unprepared(isolation="restore"), None
    for _ in range(trials):
        try:
            if session:
                session.begin()
            else:
                session = bench.begin(store)
        except StoreError as error:
            schema.history.append(f"-- {error}")
            assert dump(database, "--databases") == before, "a refusal left a trace"
            yield "refused"
            return
        outcome, is_kept = check_trial(session, schema, database, before)
        yield outcome
        if outcome != "restored":
            return
        if not is_kept:
            session.close()
            session = None
            if schema.happens(0.4):
                schema.history.append("-- outside any trial")
                schema.write()
                before = dump(database, "--databases")


def check_schema(name, seed, trials=TRIALS_PER_SCHEMA):
    """Count the outcomes of one schema's examples. A broken property raises, with the statements that led to it."""
    outcomes = Counter()
    with deploy(name) as deployment, tempfile.TemporaryDirectory() as folder:
        schema, database = Schema(deployment, seed), deployment.database
        spec = StoreSpec("shop", Path(folder), url=deployment.url, exclude=OTHER_ACCOUNTS)
        try:
            with mock.patch.object(ranges, "ROWS_PER_RANGE", schema.rows_per_range), Bench(spec, Path(folder)) as bench:
                schema.create()
                before = dump(database, "--databases")
                if before is None:
                    return outcomes
                outcomes[check_copy(bench, schema, database)] += 1
                outcomes.update(check_trials(bench, schema, database, before, trials))
        except Exception as error:
            error.add_note(f"--seed {seed} --on {name}\n" + ";\n".join(schema.history))
            raise
    if outcomes.keys() - {"restored", "copied"}:
        print(f"--seed {seed} --on {name}: {dict(outcomes)} {schema.history[-1]}", flush=True)
    return outcomes


def _difference(what, before, after):
    first, second = (set((each or "").splitlines()) for each in (before, after))
    return "\n".join([what, *(f"- {line}" for line in first - second), *(f"+ {line}" for line in second - first)])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("examples", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--on", nargs="+", default=DEPLOYMENTS)
    arguments = parser.parse_args()
    outcomes, seed, started = Counter(), arguments.seed, time.monotonic()
    while outcomes.total() - outcomes["copied"] - outcomes["copy refused"] < arguments.examples:
        try:
            outcomes += check_schema(arguments.on[seed % len(arguments.on)], seed)
        except Exception as error:
            outcomes["FAILED"] += 1
            print(f"FAILED: {type(error).__name__}: {error}", *getattr(error, "__notes__", ()), sep="\n", flush=True)
        seed += 1
    print(f"{dict(outcomes)} from {seed - arguments.seed} schemas in {time.monotonic() - started:.0f} s")
    return 1 if outcomes["FAILED"] else 0


if __name__ == "__main__":
    sys.exit(main())
