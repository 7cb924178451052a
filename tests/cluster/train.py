"""The job that the hosts run. It reports in files, and creeps while the file `slow` exists."""

import atexit
import json
import os
import socket
import sys
import time
from pathlib import Path

import torch

from headrace.stages import Loader
from headrace.store import DataStore, world
from headrace.store._internal import group_of
from headrace.trainer import Checkpoint, Trainer
from support.training import hooks, make_model, points, weights

#: The run's length, and how often it is saved unasked.
STEPS, EVERY = 100, 4


def train(run_dir=None, *callbacks):
    model = make_model(plain=True, schedule_by="epoch")
    loaders = {"train": Loader(points(301), 16, store=DataStore())}
    Trainer(loaders, run_dir=run_dir, callbacks=callbacks, device="cpu", progress=False).train(
        model, batches=STEPS
    )
    return weights(model)


def place():
    mpi = sys.modules.get("mpi4py.MPI")
    return {
        "rank": world().rank,
        "host": socket.gethostname(),
        "local": [world().local_rank, world().local_size],
        "engine": mpi.get_vendor()[0] if mpi else "gloo",
        "cores": len(os.sched_getaffinity(0)),
        "threads": torch.get_num_threads(),
    }


def report(name, **facts):
    with Path(f"{name}.jsonl").open("a") as file:
        file.write(json.dumps(facts) + "\n")


def main():
    first_steps = []

    def begin(context):
        first_steps.append(context.step)
        if "WARN_AFTER" in os.environ:
            roll_call = group_of(world()).job.ending.roll_call
            roll_call.time_outs = roll_call.time_outs._replace(warn=float(os.environ["WARN_AFTER"]), answer=2)
        report("began", step=context.step, **place())

    def creep(context):
        if Path("slow").exists() and context.step >= first_steps[0] + 2 * EVERY + 2:
            Path("under-way").touch()
            time.sleep(1)

    if world().rank == 1:  # still there when the launcher reacts to the others' exits
        atexit.register(time.sleep, 1.5)
    resumed = train("run", Checkpoint(steps=EVERY), hooks(on_train_begin=begin, on_batch_begin=creep))
    report("ended", resumed=resumed, unbroken=train())


if __name__ == "__main__":
    main()
