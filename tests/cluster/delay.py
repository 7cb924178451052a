"""delay.py SECONDS: stands in for netem, which many kernels lack, for as long as this process lives.

It gives each host a TAP device with the address of its eth0, which must be down, and passes each frame on
after that time.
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

TUNSETIFF, IFF_TAP, IFF_NO_PI, CLONE_NEWNET = 0x400454CA, 0x2, 0x1000, 0x40000000


def plug_in(number):
    """The other end of that host's new device."""
    with Path("/proc", Path(f"/run/hosts/node{number}").read_text().strip(), "ns/net").open() as network:
        assert CDLL(None).setns(network.fileno(), CLONE_NEWNET) == 0
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", b"slow0", IFF_TAP | IFF_NO_PI))
    for command in ["link set slow0 mtu 65000 up", f"address add 198.51.100.{number}/24 dev slow0"]:
        subprocess.run(["ip", *command.split()], check=True)
    return device


def main(seconds):
    first, second = plug_in(1), plug_in(2)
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
