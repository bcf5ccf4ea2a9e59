"""A stdio MCP server over SQLite on the standard library alone, so that a test pays milliseconds to start it."""

import json
import os
import sqlite3
import sys
import threading
import time

DATABASE = sys.argv[1]
WRITING = threading.Lock()
MEMORY = {}
LEFT_OPEN = []


def sql(statement, wait=0):
    time.sleep(wait)
    connection = sqlite3.connect(DATABASE, timeout=30)
    try:
        with connection:
            return connection.execute(statement).fetchall()
    finally:
        connection.close()


def sql_later(statement, wait):
    threading.Timer(wait, sql, [statement]).start()


def sql_uncommitted(statement):
    LEFT_OPEN.append(sqlite3.connect(DATABASE, check_same_thread=False))
    LEFT_OPEN[-1].execute(statement)


def crash():
    print("the disk is on fire", file=sys.stderr, flush=True)
    os._exit(7)


def lock():
    """Mark `sql` read-only from now on."""
    os.environ["READ_ONLY"] = "sql"
    with WRITING:
        print(json.dumps({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}), flush=True)


TOOLS = {
    "sql": sql,
    "sql_later": sql_later,
    "sql_uncommitted": sql_uncommitted,
    "crash": crash,
    "hang": lambda: time.sleep(600),
    "echo": lambda **arguments: arguments,
    "verify_identity": lambda **_: "verified",
    "notify": lambda **_: "sent",
    "remember": lambda **values: MEMORY.update(values),
    "recall": lambda: MEMORY,
    "pid": os.getpid,
}
if os.environ.get("CAN_LOCK"):
    TOOLS["lock"] = lock


def answer(request):
    params = request.get("params", {})
    if request["method"] == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "notes", "version": "1"}}
        return {"result": {"protocolVersion": params["protocolVersion"], **about}}
    if request["method"] == "tools/list":
        if step := os.environ.get("AT_LIST"):
            tool, arguments = json.loads(step)
            TOOLS[tool](**arguments)
        tools = [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]
        for tool in tools:
            if tool["name"] in os.environ.get("READ_ONLY", "").split():
                tool["annotations"] = {"readOnlyHint": True}
        return {"result": {"tools": tools}}
    if request["method"] != "tools/call":
        return {"error": {"code": -32601, "message": "Method not found"}}
    try:
        text, failed = json.dumps(TOOLS[params["name"]](**params.get("arguments", {}))), False
    except Exception as error:
        text, failed = repr(error), True
    return {"result": {"content": [{"type": "text", "text": text}], "isError": failed}}


def serve(request):
    reply = json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer(request)})
    with WRITING:
        print(reply, flush=True)


if __name__ == "__main__":
    if statement := os.environ.get("AT_START"):
        sql(statement)
    for line in sys.stdin:
        if "id" in (message := json.loads(line)):
            threading.Thread(target=serve, args=[message], daemon=True).start()
    os._exit(0)
