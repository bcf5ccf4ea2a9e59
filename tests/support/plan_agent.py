"""An MCP client on the standard library. As a command, it makes the calls that its prompt lists as JSON."""

import itertools
import json
import os
import re
import sys
import threading
import time
import urllib.error
import urllib.request


class Client:
    def __init__(self, url, headers=None, name="plan-agent"):
        self.url = url
        self.headers = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
        self.headers.update(headers or {})
        self._ids = itertools.count(1)
        me = {"name": name, "version": "1"}
        self.hello = self.request("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=me)
        self._post({"method": "notifications/initialized"})

    def request(self, method, **params):
        """The whole JSON-RPC reply."""
        body = self._post({"id": next(self._ids), "method": method, "params": params})
        events = re.findall(r"^data: ?(.+)$", body, re.MULTILINE)
        return json.loads(events[-1] if events else body)

    def call(self, tool, **arguments):
        return self.request("tools/call", name=tool, arguments=arguments)

    def value(self, tool, **arguments):
        return json.loads(self.call(tool, **arguments)["result"]["content"][0]["text"])

    def _post(self, message):
        request = urllib.request.Request(self.url, json.dumps({"jsonrpc": "2.0", **message}).encode(), self.headers)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
                if session := response.headers["mcp-session-id"]:
                    self.headers["mcp-session-id"] = session
                return response.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return error.read().decode()


def main():
    """Steps are `[tool, arguments]`, or one of `sleep`, `exit`, `say`, `touch`, `usage`, `abandon` with a value."""
    client = Client(os.environ.get("URL") or os.environ["STATEWARD_MCP_URL"])
    client.request("tools/list")
    attempt = os.environ["STATEWARD_ATTEMPT"]
    plan, words = json.loads(os.environ["STATEWARD_PROMPT"].replace("ATTEMPT", attempt)), "Done."
    for name, value in plan.get(attempt, plan.get("*", [])) if isinstance(plan, dict) else plan:
        if name == "sleep":
            time.sleep(value)
        elif name == "exit":
            sys.exit(value)
        elif name == "say":
            words = value
        elif name == "touch":
            os.close(os.open(value, os.O_CREAT | os.O_WRONLY))
        elif name == "usage":
            os.write(os.open(os.environ["STATEWARD_USAGE"], os.O_CREAT | os.O_WRONLY), json.dumps(value).encode())
        elif name == "abandon":
            threading.Thread(target=client.call, args=value[:1], kwargs=value[1], daemon=True).start()
            client.call("sql", statement="SELECT 1", wait=0.3)
        else:
            client.call(name, **value)
    print(words)


if __name__ == "__main__":
    main()
