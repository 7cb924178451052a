"""Run folders with right checksums and hostile content, made from the stored examples."""

import os
import random
import resource
import shutil
import signal
from collections import Counter
from pathlib import Path

from headrace.store import world
from headrace.store._checkpoints import _format
from headrace.store._internal import group_of

from . import format_1
from .training import make_model, make_trainer

CHECKPOINT = "checkpoints/step-000000000006.zarr"
HOSTILE = [10**15, -(10**15), {"int": "0x" + "f" * 99}, "../../outside/new", {"float": "nan"}, [[]], None]


def rewrite(node, change):
    """Change a node's metadata and give it a right checksum."""
    document = _format.read_metadata(node)
    change(document)
    (node / "zarr.json").unlink()
    _format.write_metadata(node, document)


def contents(folder):
    return {str(path): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def leaves(node, path=()):
    if not isinstance(node, list | dict) or not node:
        yield path
        return
    for key in node if isinstance(node, dict) else range(len(node)):
        yield from leaves(node[key], (*path, key))


def all_changes():
    """Each hostile value in place of each value and name in the stored run's trees."""
    for part in ("replicated", "leading", "local-0"):
        tree = _format.read_metadata(format_1.STORED / "run" / CHECKPOINT / part)["attributes"]["tree"]
        yield from ((part, path, value) for path in leaves(tree) for value in HOSTILE)


def resume_changed(part, path, value):
    def change(document):
        node = document["attributes"]["tree"]
        for key in path[:-1]:
            node = node[key]
        node[path[-1]] = value

    shutil.rmtree("inside", ignore_errors=True)
    run = shutil.copytree(format_1.STORED / "run", Path("inside/run"))
    if part == "local-0":
        rewrite(run / CHECKPOINT, lambda group: group["attributes"].update(ranks=1))
    rewrite(run / CHECKPOINT / part, change)
    try:
        format_1.train(run, batches=8)
    except (MemoryError, RecursionError):
        raise
    except Exception as error:
        if "allocate" in str(error):
            raise
        return "refused"
    return "resumed"


class Stuck(BaseException):
    pass


def resume_many(count):
    """Counts the outcomes. A case that hangs or takes much memory is listed as a fault."""

    def give_up(*_):
        raise Stuck

    format_1.train("warm-up", batches=1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))  # spares the machine if this test fails
    signal.signal(signal.SIGALRM, give_up)
    changes, outcomes, faults = list(all_changes()), Counter(), []
    for change in random.Random(0).sample(changes, min(count, len(changes))):
        signal.alarm(60)
        try:
            outcomes[resume_changed(*change)] += 1
        except BaseException as error:
            faults.append(f"{change}: {error!r}")
        if os.listdir("inside") != ["run"]:  # noqa: PTH208
            faults.append(f"{change} wrote beside the run")
    signal.alarm(0)
    return {**outcomes, "faults": faults, "kB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak}


def plant(path, kind, outside):
    """Put something else at `path`. What stood there goes to `outside`, where a link leads."""
    path.parent.mkdir(parents=True, exist_ok=True)
    target = outside.absolute() / "-".join(path.parts[-4:])
    if path.exists():
        path.rename(target)
    if kind == "link":
        path.symlink_to(target)
    elif kind == "pipe":
        os.mkfifo(path)
    else:
        with path.open("wb") as file:
            file.truncate(1 << 40)


def refusals_on_ranks(cases):
    """Each rank's message for each planted file."""
    messages = []
    for number, (name, kind) in enumerate(cases):
        run = Path(f"run-{number}")
        if world().rank == 0:
            shutil.copytree(format_1.STORED / "run", run)
            plant(run / name, kind, Path("outside"))
        group_of(world()).meetings.meet("planting", None)
        before = contents("outside")
        try:
            make_trainer(run).train(make_model(), batches=8)
            messages.append("resumed")
        except Exception as error:
            messages.append(str(error))
        assert contents("outside") == before, name
        group_of(world()).meetings.meet("looking", None)
    return messages
