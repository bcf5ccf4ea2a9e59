"""A stdio MCP server that holds one connection to each kind of store for as long as it runs."""

import http.client
import json
import os
import smtplib
import sqlite3
import sys
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import notes_server


@cache
def database(store):
    url = os.environ[store.upper()]
    if url.startswith("postgres"):
        import psycopg

        return psycopg.connect(url, autocommit=True)
    if url.startswith("mysql"):
        import pymysql

        at = urlsplit(url)
        login = {"user": at.username, "password": at.password or "", "database": at.path[1:]}
        return pymysql.connect(host=at.hostname, port=at.port, autocommit=True, **login)
    return sqlite3.connect(url, isolation_level=None)


def sql(store, statement):
    cursor = database(store).cursor()
    cursor.execute(statement)
    return cursor.fetchall() if cursor.description else None


@cache
def clients():
    import redis

    pay = http.client.HTTPConnection(os.environ["PAY"].removeprefix("http://"))
    return redis.from_url(os.environ["CACHE"]), pay, smtplib.SMTP("127.0.0.1", int(os.environ["MAIL"]), "localhost")


def work(databases):
    """Write to every store, and return all that this shows of them."""
    seen = {}
    for store in databases:
        sql(store, "INSERT INTO items (name) VALUES ('new')")
        sql(store, "UPDATE items SET name = 'changed' WHERE id = 1 AND name = 'old'")
        seen[store] = sql(store, "SELECT * FROM items ORDER BY id"), sql(store, "SELECT count(*) FROM started")
    keys, pay, mail = clients()
    seen["cache"] = keys.incr("count"), keys.incr(f"key-{keys.dbsize()}"), keys.ttl("timed") > 0, keys.delete("timed")
    pay.request("POST", "/refunds", "{}")
    seen["pay"] = json.load(pay.getresponse())
    mail.sendmail("shop@example.com", ["sam@example.com"], "Subject: Done\r\n\r\nDone.")
    box = Path(os.environ["BOX"])
    seen["box"] = sorted((file.name, file.read_text()) for file in box.iterdir())
    (box / "old.txt").write_text("changed")
    (box / "started.txt").unlink()
    (box / "new.txt").touch()
    with Path(os.environ["PEOPLE"]).open("r+") as people:
        seen["people"] = people.read()
        people.write('{"id": 2}\n')
    return seen


if __name__ == "__main__":
    for name in sys.argv[1].split(","):
        sql(name, "CREATE TABLE started (id INTEGER PRIMARY KEY)")
        sql(name, "INSERT INTO started VALUES (1)")
        sql(name, "INSERT INTO items (name) VALUES ('at the start')")
    if "WAL" in os.environ:
        sql("wal", "PRAGMA journal_mode=WAL")
    if "BOX" in os.environ:
        Path(os.environ["BOX"], "started.txt").write_text("up")
        clients()[0].set("timed", 1, ex=600)
    notes_server.TOOLS = {
        "work": lambda: work(sys.argv[1].split(",")),
        "sql_backwards": lambda store, statement: sql(store, statement[::-1]),
    }
    for line in sys.stdin:
        if "id" in (message := json.loads(line)):
            notes_server.serve(message)
