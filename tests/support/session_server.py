"""The notes server, with what a server holds for its client. With a port after the database, it serves HTTP."""

import json
import os
import secrets
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import notes_server

HELD = {"capabilities": None, "subscriptions": [], "sessions": []}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def handle(message):
    method, params = message.get("method"), message.get("params", {})
    if method == "initialize":
        if HELD["capabilities"] is not None and os.environ.get("ONE_HANDSHAKE"):
            return send(id=message["id"], error={"code": -32600, "message": "already initialized"})
        HELD["capabilities"] = params["capabilities"]
    if method == "server/discover":
        return send(id=message["id"], error={"code": -32600, "message": "this connection began with `initialize`"})
    if method == "resources/subscribe":
        HELD["subscriptions"].append(params["uri"])
        return send(id=message["id"], result={})
    if method == "subscriptions/listen":
        HELD["subscriptions"].append(message["id"])
        meta = {"io.modelcontextprotocol/subscriptionId": message["id"]}
        return send(method="notifications/subscriptions/acknowledged", params={"_meta": meta})
    if method == "notifications/cancelled" and params["requestId"] in HELD["subscriptions"]:
        HELD["subscriptions"].remove(params["requestId"])
    return notes_server.serve(message) if method and "id" in message else None


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200 if "id" in message else 202)
        if message["method"] == "initialize":
            HELD["sessions"].append(secrets.token_hex())
            self.send_header("mcp-session-id", HELD["sessions"][-1])
        self.send_header("content-type", "application/json")
        self.end_headers()
        if "id" in message:
            reply = {"jsonrpc": "2.0", "id": message["id"], **notes_server.answer(message)}
            self.wfile.write(json.dumps(reply).encode())

    def do_DELETE(self):
        HELD["sessions"].remove(self.headers["mcp-session-id"])
        self.send_response(200)
        self.end_headers()


if __name__ == "__main__":
    notes_server.TOOLS |= {"held": lambda: HELD, "add_tools": lambda: send(method="notifications/tools/list_changed")}
    if len(sys.argv) > 2:
        ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
    for line in sys.stdin:
        handle(json.loads(line))
