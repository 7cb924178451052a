"""Running a test file's own functions on every rank of a job."""

import logging
from contextlib import contextmanager
from logging.handlers import BufferingHandler

from headrace.store import world
from headrace.store._internal import group_of

from .ranks import run

_PROGRAM = """
import runpy
functions = runpy.run_path(sys.argv[1])
for name in sys.argv[2:]:
    functions[name](Path(name).absolute())
"""


def launch_scenarios(ranks, folder, *functions, engine="mpi"):
    """Each function is given a folder in `folder`, named after it and not made yet."""
    names = [function.__name__ for function in functions]
    return run(ranks, _PROGRAM, folder, functions[0].__code__.co_filename, *names, engine=engine)


def check_scenarios(ranks, folder, *functions, engine="mpi"):
    done = launch_scenarios(ranks, folder, *functions, engine=engine)
    assert done.returncode == 0, done.stdout + done.stderr
    print(done.stdout, end="")


def meet(value=None):
    return group_of(world()).meetings.meet("a test's step", value)


def on_leader(action, *arguments):
    """Rank 0 acts, while the others wait."""
    meet()
    result = action(*arguments) if world().rank == 0 else None
    return meet(result)[0]


@contextmanager
def warnings_logged():
    """Gives a list, which on leaving holds the warnings of all ranks."""
    handler, messages = BufferingHandler(10**6), []
    handler.setLevel(logging.WARNING)
    logging.getLogger("headrace").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("headrace").removeHandler(handler)
    for each in meet([record.getMessage() for record in handler.buffer]):
        messages += each


def contents(folder, pattern="checkpoints/*.zarr/**/*"):
    return {path: path.read_bytes() for path in folder.glob(pattern) if path.is_file()}
