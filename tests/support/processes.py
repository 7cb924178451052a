"""What worker processes leave in this one."""

from contextlib import suppress
from pathlib import Path


def children():
    return {int(x) for file in Path("/proc/self/task").glob("*/children") for x in read(file).split()}


def read(file):
    with suppress(FileNotFoundError, ProcessLookupError):
        return file.read_text()
    return ""


def shared_memory():
    found = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            found.append(str(link.readlink()))
    return sorted(name for name in found if name.startswith(("/memfd:headrace", "socket:")))
