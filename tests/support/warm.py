"""A Python command that has torch imported already, since importing it takes most of a short job's time."""

import atexit
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
_ADDRESS = "WARM_PYTHON_ADDRESS"


def environment():
    """This process's, with the tests' support importable."""
    paths = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": paths}


def python():
    """Use it in place of `[sys.executable]`, before a script, `-m` or `-c`.

    Its own process id is not the job's.
    """
    return [sys.executable, "-I", "-S", str(HERE / "warm_python.py"), server_address()]


def server_address():
    """The first call starts the server, for this process and those that it starts later, until it exits."""
    if _ADDRESS not in os.environ:
        folder = tempfile.TemporaryDirectory()
        address = str(Path(folder.name, "socket"))
        # Callers queue here while the server is still importing.
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(address)
            listener.listen(64)
            server = subprocess.Popen(
                [sys.executable, HERE / "warm_server.py", str(listener.fileno())],
                env=environment(),
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        atexit.register(folder.cleanup)
        atexit.register(server.communicate)
        os.environ[_ADDRESS] = address
    return os.environ[_ADDRESS]
