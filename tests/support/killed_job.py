"""A training script with all that a run can keep, which kills itself at a given moment.

Its argument is JSON: the `kind` of run, and perhaps a `kill`. That falls on one `rank`, `delay` seconds after
the file operation whose number is `count`, among those in the run folder that match `operations`.
"""

import itertools
import json
import os
import re
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import torch

from headrace.stages import Loader
from headrace.store import world
from headrace.trainer import Checkpoint, EarlyStopping, KeepBest, Tournament, Trainer
from support.training import Average, classify, make_model, points, weights


def arm(operations, count, delay, rank):
    numbers = itertools.count(1)

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def watch(event, arguments):
        # `rmtree` names a file relative to its folder's descriptor.
        if event in ("os.remove", "os.rmdir") or (
            event in ("open", "os.mkdir", "os.rename") and "/run/" in str(arguments[0])
        ):
            place = str(arguments[0]).rpartition("/run/")[2]
            if re.search(operations, f"{event} {place}") and next(numbers) == count:
                threading.Timer(delay, die).start() if delay else die()

    if rank == world().rank:
        sys.addaudithook(watch)


def mutate(model, rng):
    model.optimizer.param_groups[0]["lr"] *= rng.uniform(0.8, 1.25)


def in_float64(module, batch):
    return classify(module, {**batch, "samples": batch["samples"].double()})


def main(kind, kill=None):
    Path(f"pid-{world().rank}").write_text(str(os.getpid()))
    torch.set_num_threads(1)
    ranks = world().split(2) if kind == "tournament" else world()
    sizes = {"train": 21, "validation": 11, "test": 7, "tournament": 5}
    loaders = {
        mode: Loader({name: np.array(x) for name, x in points(size, size).columns.items()}, 8, ranks=ranks)
        for mode, size in sizes.items()
    }
    average = Average()
    callbacks = [
        average,
        KeepBest(keep=2),
        EarlyStopping(patience=9),
        Checkpoint(steps=1, keep=2, distributed="run/local" if kind == "distributed" else None),
        *([Tournament(steps=2, mutate=mutate)] if kind == "tournament" else []),
    ]
    # Dropout, batch norm and rounding depend on the number of ranks.
    model = make_model(in_float64, plain=True) if kind == "changing" else make_model()
    if kind == "changing":
        model.module.double()
    trainer = Trainer(loaders, run_dir="run", callbacks=callbacks, progress=False, trace=True)
    if kill:
        arm(**kill)
    trainer.train(model, epochs=2)
    model.optimizer.param_groups[0]["momentum"] /= 2
    trainer.train(model, epochs=4)
    result = {"test": trainer.evaluate(model), "weights": weights(model), "batches": average.state["batches"]}
    Path(f"result-{ranks.group}-{world().rank}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
