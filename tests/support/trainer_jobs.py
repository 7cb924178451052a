"""What the ranks run in each launch of tests/trainer/test_ranks.py. Each suite has a folder of its own."""

import json
import logging
import runpy
import signal
import sys
import traceback
import warnings
from contextlib import chdir, contextmanager
from pathlib import Path

import torch.distributed as dist

from headrace.scripts import main
from headrace.store import world
from headrace.store._internal import group_of
from headrace.trainer import Checkpoint
from support import rank_control, rank_gradients, rank_reruns, rank_sharding, rank_subgrids, tournaments
from support.rank_control import noisy_model, on_rank_1
from support.training import make_trainer, weights

rank, size = world().rank, world().size

#: By the number of ranks and the suite. Each asserts for itself, on every rank.
SCENARIOS = {
    2: {
        "replicas": rank_gradients.ON_ANY_COUNT + rank_control.ON_TWO + rank_reruns.SCENARIOS,
        "subgrids": rank_subgrids.ON_ANY_COUNT + rank_subgrids.ON_TWO,
        "sharding": rank_sharding.SCENARIOS[2],
    },
    3: {
        "sharding": rank_sharding.SCENARIOS[3],
        "replicas": rank_gradients.ON_ANY_COUNT + rank_gradients.ON_THREE,
    },
    4: {
        "replicas": rank_gradients.ON_ANY_COUNT,
        "subgrids": rank_subgrids.ON_ANY_COUNT,
        "tournaments": tournaments.COMBINATIONS,
    },
}


@contextmanager
def within(suite):
    """Also gives torch.distributed back as it was, since suites start it among different ranks."""
    Path(suite).mkdir(exist_ok=True)
    with chdir(suite), rank_sharding.small_units(), warnings.catch_warnings():
        if suite == "sharding":  # FSDP warns where it may lose a gradient
            warnings.simplefilter("error")
        yield
    if dist.is_initialized():
        group_of(world()).meetings.meet("leaving torch.distributed", None)
        dist.destroy_process_group()


def run_scenarios(**afterwards):
    """Each scenario's outcome. `afterwards` has what else to run in a suite's folder."""
    outcomes = {}
    for suite, scenarios in SCENARIOS[size].items():
        with within(suite):
            for scenario in scenarios:
                try:
                    scenario()
                    outcomes[f"{suite}.{scenario.__name__}"] = "passed"
                except AssertionError:
                    outcomes[f"{suite}.{scenario.__name__}"] = traceback.format_exc()
                    traceback.print_exc()
            afterwards.get(suite, lambda: None)()
    return outcomes


def report(job, results):
    """Returns once all ranks have, since the job may be killed next."""
    sys.stdout.flush()
    Path(f"{job}-{rank}.json").write_text(json.dumps(results))
    group_of(world()).meetings.meet("reporting", None)


def train(folder, *callbacks):
    model = noisy_model()
    make_trainer(folder, Checkpoint(steps=1), *callbacks).train(model, epochs=3)
    return weights(model)


def sending(number, step):
    return on_rank_1("on_batch_end", lambda _: signal.raise_signal(number), step=step)


def two():
    """Ends by SIGKILL."""

    def sharding():
        for epochs, distribution in ((2, "sharded"), (3, "replicated"), (4, "sharded")):
            rank_sharding.travel(epochs, distribution)

    report("two", run_scenarios(replicas=lambda: rank_control.travel("travelled", 2), sharding=sharding))
    train("killed", sending(signal.SIGKILL, 6))


def three():
    """Ends by SIGTERM to one of three trainers."""
    outcomes = run_scenarios(
        replicas=lambda: rank_control.travel("travelled", 7),
        sharding=lambda: rank_sharding.travel(5, "sharded"),
    )
    report("three", outcomes)
    tournaments.until_a_signal_in_an_evaluation()


def four():
    """Ends by SIGKILL, in a tournament."""
    results = run_scenarios()
    with within("tournaments"):
        for scenarios in (tournaments.selection, tournaments.endings, tournaments.resumes):
            scenarios(results)
        results["example"] = runpy.run_module("headrace.scripts.examples.tournament")["tournament"].scores
    report("four", results)
    with within("tournaments"):
        tournaments.until_killed()


def again():
    """Two ranks resume what was killed, and end by SIGTERM to one."""
    began = []
    resumed = train("killed", on_rank_1("on_train_begin", lambda context: began.append(context.step)))
    results = {"weights": [resumed, train("unbroken")], "began": began}
    with within("tournaments"):
        results["killed"] = tournaments.play(world().split(2), "killed")
        held = ["train", "--epochs", "1", "--run-dir", "command", "--trainers", "2", "--round-steps", "4"]
        results["command"] = [main(held), main(held)]
    report("again", results)
    logging.basicConfig(level=logging.INFO)
    train("signalled", sending(signal.SIGTERM, 2))


def failing():
    """One rank raises in the middle of a sharded backward pass, while a checkpoint may be under way."""

    def step(module, batch):
        scores = module(batch["samples"])
        if (rank, batch.step) == (1, 1):
            scores.register_hook(lambda gradient: 1 / 0)
        return scores.sum(1)

    rank_sharding.fit(rank_sharding.new_model(step), Checkpoint(steps=1), run_dir="failing")
