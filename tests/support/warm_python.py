"""Stands in for `python`, while a process forked by `warm_server.py` does the work."""

import json
import os
import signal
import socket
import sys


def is_open(file):
    try:
        os.fstat(file)
    except OSError:
        return False
    return True


address, *arguments = sys.argv[1:]
files = list(filter(is_open, range(512)))
server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
server.connect(address)
call = {"arguments": arguments, "files": files, "folder": os.getcwd(), "environment": dict(os.environ)}  # noqa: PTH109
socket.send_fds(server, [json.dumps(call).encode()], files)
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: server.send(bytes([number])))
status = int(server.recv(16))
if status < 0:
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
os._exit(status)
