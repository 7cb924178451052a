"""delay.py SECONDS: stands in for netem, which many kernels lack, for as long as this process lives.

It routes the hosts' packets through a TUN device on each, and passes each packet on after that time.
"""

import fcntl
import os
import select
import struct
import subprocess
import sys
import time
from collections import deque
from ctypes import CDLL
from pathlib import Path

TUNSETIFF, IFF_TUN, IFF_NO_PI, CLONE_NEWNET = 0x400454CA, 0x1, 0x1000, 0x40000000


def divert(number, other):
    """The file from which host `number`'s packets for host `other` are read, and to which replies are written."""
    with Path("/proc", Path(f"/run/hosts/node{number}").read_text().strip(), "ns/net").open() as network:
        assert CDLL(None).setns(network.fileno(), CLONE_NEWNET) == 0
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", b"slow0", IFF_TUN | IFF_NO_PI))
    for command in ["link set slow0 mtu 65000 up", f"route add 192.0.2.{other} dev slow0 src 192.0.2.{number}"]:
        subprocess.run(["ip", *command.split()], check=True)
    return device


def main(seconds):
    first, second = divert(1, 2), divert(2, 1)
    print("ready", flush=True)
    under_way = deque()
    while True:
        wait = max(0, under_way[0][0] - time.monotonic()) if under_way else None
        for device in select.select([first, second], [], [], wait)[0]:
            to = second if device == first else first
            under_way.append((time.monotonic() + seconds, to, os.read(device, 65536)))
        while under_way and under_way[0][0] <= time.monotonic():
            os.write(*under_way.popleft()[1:])


if __name__ == "__main__":
    main(float(sys.argv[1]))
