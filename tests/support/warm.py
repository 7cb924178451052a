"""A Python command that has torch imported already, since importing it takes most of a short job's time."""

import atexit
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent


def environment():
    """This process's, with the tests' support importable."""
    paths = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": paths}


@cache
def python():
    """Use it in place of `[sys.executable]`, before a script, `-m` or `-c`.

    Its own process id is not the job's.
    """
    folder = tempfile.TemporaryDirectory()
    address = str(Path(folder.name, "socket"))
    server = subprocess.Popen(
        [sys.executable, HERE / "warm_server.py", address],
        env=environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    atexit.register(folder.cleanup)
    atexit.register(server.communicate)
    assert server.stdout.readline() == b"ready\n"
    return [sys.executable, "-I", "-S", str(HERE / "warm_python.py"), address]
