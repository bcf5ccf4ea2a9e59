"""An MCP server whose one tool changes one row, and logs when it did: by the clock, and by the CPU time used so far."""

import json
import sys
import time
from pathlib import Path

import psutil
import pymysql

login, log = json.loads(sys.argv[1]), sys.argv[2]
TOOL = {"name": "pay", "description": "Marks an order as paid.", "inputSchema": {"type": "object"}}


def pay():
    with pymysql.connect(**login, autocommit=True, ssl_disabled=True) as connection, connection.cursor() as cursor:
        cursor.execute("UPDATE orders SET status = 'paid' WHERE id = 7")
        cursor.execute("SELECT @@pid_file")
        database = psutil.Process(int(Path(cursor.fetchone()[0]).read_text()))
    gateway = next(each for each in psutil.Process().parents() if "stateward" in " ".join(each.cmdline()[1:4]))
    with Path(log).open("a") as lines:
        print(time.time(), sum(database.cpu_times()[:2]) + sum(gateway.cpu_times()[:4]), file=lines)
    return {"content": [{"type": "text", "text": "paid"}]}


for line in sys.stdin:
    request = json.loads(line)
    if request["method"] == "initialize":
        version, me = request["params"]["protocolVersion"], {"name": "orders", "version": "1"}
        answer = {"result": {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": me}}
    elif request["method"] == "tools/list":
        answer = {"result": {"tools": [TOOL]}}
    elif request["method"] == "tools/call":
        answer = {"result": pay()}
    else:
        answer = {"error": {"code": -32601, "message": "no such method"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
