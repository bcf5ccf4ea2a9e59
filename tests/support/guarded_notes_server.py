"""The notes server over HTTP. It needs a token and a session, and lists one tool on each page."""

import json
import os
import secrets
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import notes_server

SESSIONS = set()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        session = self.headers["mcp-session-id"]
        if self.headers["authorization"] != "Bearer the-callers-own-token":
            return self.reply(401)
        if request["method"] == "initialize":
            SESSIONS.add(session := secrets.token_hex())
        if session not in SESSIONS:
            return self.reply(404)
        if "id" not in request:
            return self.reply(202)
        answer = notes_server.answer(request)
        if request["method"] == "tools/list":
            tools, page = answer["result"]["tools"][::-1], int(request["params"].get("cursor", 0))
            answer["result"] = {"tools": [tools[page]]} | ({"nextCursor": str(page + 1)} if tools[page + 1 :] else {})
        return self.reply(200, json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), session)

    def do_DELETE(self):
        SESSIONS.discard(self.headers["mcp-session-id"])
        self.reply(200)

    def reply(self, status, body="", session=None):
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        if session:
            self.send_header("mcp-session-id", session)
        self.end_headers()
        self.wfile.write(body.encode())


if __name__ == "__main__":
    os.environ["READ_ONLY"] = "sql"
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
