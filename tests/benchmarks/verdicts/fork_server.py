"""Starts a stdio server by forking a parent that has already imported it. It needs only the standard library.

`fork_server.py SOCKET MODULE` is the parent. `fork_server.py SOCKET` stands in for the server's command: it hands its
standard streams to a new child, and lasts as long as that child does.
"""

import importlib
import os
import signal
import socket
import sys


def serve(path, module):
    server = importlib.import_module(module).mcp
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen(16)
        os.write(1, b"ready\n")
        while True:
            with listener.accept()[0] as client:
                _, streams, _, _ = socket.recv_fds(client, 1, 3)
                if os.fork() == 0:
                    run_child(server, streams)
                for stream in streams:
                    os.close(stream)


def run_child(server, streams):
    try:
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        server.run(transport="stdio", show_banner=False)
    finally:
        os._exit(0)


def stand_in(path):
    with socket.socket(socket.AF_UNIX) as parent:
        parent.connect(path)
        socket.send_fds(parent, [b"."], [0, 1, 2])
        parent.recv(1)


if __name__ == "__main__":
    (serve if len(sys.argv) == 3 else stand_in)(*sys.argv[1:])
