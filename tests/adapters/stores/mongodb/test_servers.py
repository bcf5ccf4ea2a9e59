"""Whole suites on MongoDB: MongoDB's own MCP server, and one that misses its copy."""

import json
import sys
import threading

import pytest

from stateward.trial.environment.source_names import names_database
from tests.support.adoption import Adoption
from tests.support.environments import node_environment

pytestmark = pytest.mark.parametrize("server_url", ["replica_set"], indirect=True)

SERVER = """
import json, os, sys
from pymongo import MongoClient

client = MongoClient(os.environ["MONGO_URL"])
copy, source = client.get_default_database(), client[sys.argv[1].removesuffix("!")]
for request in map(json.loads, sys.stdin):
    result = {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in ("read", "order", "miss")]}
    if request["method"] == "initialize":
        version, info = request["params"]["protocolVersion"], {"name": "shop", "version": "1"}
        result = {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": info}
    if request["method"] == "tools/call":
        tool, result = request["params"]["name"], {"content": []}
        database = source if tool == "miss" else copy
        customer = database.customers.find_one(request["params"]["arguments"]) or {"_id": None}
        if tool != "read":
            order = database.orders.insert_one({"customer": customer["_id"]}).inserted_id
            database.lines.insert_one({"order": order})
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""


@pytest.fixture
def shop(tmp_path, url, source):
    (tmp_path / "server.py").write_text(SERVER)
    source.create_collection("orders")
    source.create_collection("lines")
    server = {"command": sys.executable, "args": ["server.py", f"{source.name}!"], "env": {"MONGO_URL": url}}
    return Adoption(tmp_path, server, url)


def test_accept_frees_new_object_ids_and_names_old_ones_by_row(shop):
    setup = {"insert": "customers", "values": [{"name": "Ada"}, {"name": "Bo"}]}
    shop.set_store(setup=setup)
    assert shop.run(("order", {"name": "Ada"}))["status"] == "fail"
    assert shop.accept_and_prove() == [
        {"insert": "lines", "values": {"order": {"ref": "order._id"}}},
        {"insert": "orders", "as": "order", "values": {"customer": {"row": {"customers": {"name": "Ada"}}}}},
    ]


def test_a_write_to_the_source_is_an_error_though_the_copy_is_right(shop):
    trial = shop.run(("order", {}), ("miss", {}), expect=[{"insert": "orders"}, {"insert": "lines"}])
    assert trial["status"] == "error"
    assert "whatever database its URL names" in json.dumps(trial)


def test_on_a_busy_source_a_trial_passes_only_if_it_kept_to_its_copy(shop, source):
    with (shop.folder / "stateward.yaml").open("a") as suite:
        suite.write("\nlimits: {drain_seconds: 4}\n")
    source.customers.insert_one({})
    done = threading.Event()

    def keep_writing():
        while not done.wait(0.01):
            source.customers.update_one({}, {"$inc": {"visits": 1}})

    threading.Thread(target=keep_writing).start()
    try:
        assert shop.run(("read", {}))["status"] == "pass"
        assert shop.run(("miss", {}))["status"] == "error"
        both = shop.run(("order", {}), ("miss", {}), expect=[{"insert": "orders"}, {"insert": "lines"}])
        assert (both["status"], "calls (`lines`, `orders`)" in json.dumps(both)) == ("error", True)
    finally:
        done.set()


def test_where_a_call_names_a_database(server_url):
    def names(arguments):
        return names_database(json.dumps({"params": {"arguments": arguments}}), "shop")

    assert names({"dbName": "shop"})
    assert names({"pipeline": [{"$out": {"db": "shop", "coll": "a"}}]})
    assert names({"command": '{"ns": "shop.orders"}'})
    assert names({"script": 'db.getSiblingDB("shop").a.drop()'})
    assert names({"connectionString": "mongodb://db/shop"})
    assert not names({"collection": "shop", "filter": {"kind": "shop"}, "database": "shop2", "note": "use shop tools"})


def test_mongodbs_own_server(tmp_path, url, source):
    source.orders.insert_one({"_id": 1, "status": "open"})
    env = {"MDB_MCP_CONNECTION_STRING": url, "MDB_MCP_TELEMETRY": "disabled", "DO_NOT_TRACK": "1"}
    env |= {"MDB_MCP_DISABLED_TOOLS": "atlas", "MDB_MCP_LOGGERS": "stderr", "HOME": str(tmp_path)}
    program = node_environment("mongodb-mcp-server@1.2.0") / "mongodb-mcp-server"
    suite = Adoption(tmp_path, {"command": str(program), "env": env}, url)
    orders = {"database": source.name, "collection": "orders"}
    calls = [
        ("update-many", {**orders, "filter": {"_id": 1}, "update": {"$set": {"status": "paid"}}}),
        ("insert-many", {**orders, "documents": [{"status": "open"}]}),
    ]
    trial = suite.run(*calls)
    assert trial["status"] == "error"
    assert "use `isolation: restore`" in json.dumps(trial)
    suite.set_store(isolation="restore")
    # The server is too slow to start for `accept` and `prove`, which start it many times.
    expect = [
        {"update": "orders", "where": {"_id": 1}, "set": {"status": "paid"}},
        {"insert": "orders", "values": {"status": "open"}},
    ]
    assert suite.run(*calls, expect=expect)["status"] == "pass"
    assert list(source.orders.find()) == [{"_id": 1, "status": "open"}]
