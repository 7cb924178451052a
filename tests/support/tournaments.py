"""Tournaments for the jobs of tests/trainer/test_ranks.py."""

import json
import os
import shutil
import signal
from pathlib import Path

import torch

from headrace.stages import Loader
from headrace.store import DataStore, world
from headrace.store._internal import group_of
from headrace.trainer import (
    Callback,
    Checkpoint,
    EarlyStopping,
    KeepBest,
    Model,
    StopOnNonFinite,
    Tournament,
    Trainer,
)
from support import rank_sharding, rank_subgrids
from support.training import Rows, classify, make_model, points, weights


class At(Callback):
    """Acts after each training step, before its round."""

    def __init__(self, action):
        self.action = action

    def on_batch_end(self, context):
        if context.mode == "train":
            self.action(context)


def learnable(count, seed):
    samples = points(count, seed).columns["samples"]
    return Rows(samples=samples, labels=samples[:, :3].argmax(1))


def jitter(model, rng):
    model.optimizer.param_groups[0]["lr"] *= float(rng.uniform(0.8, 1.25))
    model.module[-1].bias.add_(torch.randn(3) / 100)


def ruin(model, rng):
    model.optimizer.param_groups[0]["lr"] = 1e30


def play(ranks, folder, *callbacks, lr=None, rows=24, mutate=jitter, steps=3, **limits):
    """Trainers save at different intervals. With `steps=None` there is no tournament."""
    torch.manual_seed(ranks.group)
    layers = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 3)
    module = torch.nn.Sequential(*layers)
    optimizer = torch.optim.SGD(module.parameters(), lr=lr or 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.99**step)
    model = Model(module, classify, optimizer=optimizer, scheduler=scheduler, schedule_by="step")
    loaders = {
        "train": Loader(learnable(rows, ranks.group), 8, ranks=ranks, workers=0),
        "tournament": Loader(learnable(16, 99), 16, shuffle=False, ranks=ranks, workers=0),
    }
    tournament = Tournament(steps=steps or 1, mutate=mutate)
    every = [*([Checkpoint(steps=2 + 3 * ranks.group)] if folder else []), *([tournament] if steps else [])]
    trainer = Trainer(loaders, run_dir=folder, callbacks=[*every, *callbacks], progress=False, device="cpu")
    try:
        trainer.train(model, **(limits or {"batches": 12}))
    except SystemExit as exit:
        return exit.code
    own = Path(folder or "none", f"trainer-{ranks.group}")
    return {
        "weights": weights(model),
        "momentum": [state["momentum_buffer"].tolist() for state in optimizer.state.values()],
        "lr": optimizer.param_groups[0]["lr"],
        "best": tournament.best,
        "scores": tournament.scores,
        "rounds": lines(own / "tournament.jsonl"),
        "epochs": lines(own / "metrics.jsonl"),
    }


def lines(path):
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def by_first_rank(action):
    group_of(world()).meetings.meet("stopping", None)
    if world().rank == 0:
        action()
    group_of(world()).meetings.meet("going on", None)


def copying(folder, steps):
    """Copies the run folder as a kill at each of those steps would leave it."""

    def copy(context):
        if context.step in steps:
            context.trainer._run.folder.wait()
            by_first_rank(lambda: shutil.copytree(folder, f"{folder}-at-{context.step}"))

    return At(copy)


def sending(number, rank, step):
    return At(lambda context: (world().rank, context.step) == (rank, step) and os.kill(os.getpid(), number))


def lose_newest_checkpoints(folder):
    for checkpoints in Path(folder).glob("trainer-*/checkpoints"):
        for newest in sorted(checkpoints.glob("*.zarr"))[-1:]:
            shutil.rmtree(newest)


def record_a_round_on_some(folder, finished, number):
    """As a kill leaves it when two trainers have recorded the round, and a third is in the middle of that."""
    for trainer, length in ((0, None), (1, None), (2, 20)):
        log = f"trainer-{trainer}/tournament.jsonl"
        with Path(folder, log).open("a") as file:
            file.write(Path(finished, log).read_text().splitlines(keepends=True)[number - 1][:length])


def refusal(action):
    try:
        action()
    except ValueError as error:
        return str(error)


def selection(results):
    four, two = world().split(4), world().split(2)
    ruinous = 1e30 if four.group == 3 else None
    results["ruinous"] = play(four, "ruinous", lr=ruinous, mutate=None)
    late = At(lambda context: context.step == 3 and context.model.weights.reconcile(blocking=False))
    results["pairs"] = play(two, "pairs", late, lr=1e30 if two.group else None, mutate=None, batches=3)
    results["winner"] = play(two, None, lr=1e30 if two.group else None, batches=3)
    doomed = {"lr": 1e30 if two.group else None, "mutate": ruin}
    results["untouched"] = play(two, "untouched", copying("untouched", [10]), **doomed)
    by_first_rank(lambda: lose_newest_checkpoints("untouched-at-10"))
    results["replayed"] = play(two, "untouched-at-10", **doomed)
    results["apart"] = play(two, None, steps=None)
    three = group_of(world()).subgroup(world().rank // 3)
    results["three"] = play(three.split(3), "three") if three.size == 3 else None
    results["seeds"] = [
        [
            Trainer({"train": Loader(points(4), 2, seed=5, ranks=ranks)}, seed=5).seeds[x]
            for x in ("model", "data")
        ]
        for ranks in (four, world().split(4, alike=True))
    ]


def uneven(ranks, folder, *callbacks):
    """Shares of 2 to 5 batches, and trainer 2 is stopped at its fourth step."""
    stop = At(lambda context: (ranks.group, context.step) == (2, 4) and context.stop())
    return play(ranks, folder, stop, *callbacks, rows=16 + 8 * ranks.group, epochs=3)


def endings(results):
    four, two = world().split(4), world().split(2)
    results["uneven"] = uneven(four, "uneven")
    results["statuses"] = [uneven(four, "signalled", sending(signal.SIGTERM, 3, step)) for step in (3, 10)]
    results["signalled"] = uneven(four, "signalled")
    results["seconds"] = play(four, None, seconds=0.01 + 0.1 * four.group)["best"]
    # No round is ever due, so only the signal itself can stop the other trainer.
    results["statuses"].append(play(two, "endless", sending(signal.SIGUSR1, 3, 2), steps=10**9, epochs=10**9))
    results["refusals"] = [
        refusal(lambda: play(two, "uneven")),
        refusal(lambda: play(world(), "uneven", steps=None)),
        refusal(lambda: world().split(3)),
    ]


def resumes(results):
    four = world().split(4)
    results["unbroken"] = play(four, "run", copying("run", (4, 9, 10)))
    by_first_rank(lambda: record_a_round_on_some("run-at-9", "run", 3))
    by_first_rank(lambda: lose_newest_checkpoints("run-at-10"))
    results["resumed"] = [play(four, f"run{copy}") for copy in ("-at-4", "-at-9", "-at-10", "")]
    two = first_two()
    results["unkilled"] = two and play(two, "unkilled")


def first_two():
    """Two trainers of one rank, as the next job has."""
    two = group_of(world()).subgroup(world().rank // 2).split(2)
    return two if world().rank < 2 else None


def until_killed():
    """The first adopter from step 6 on dies between the round and its checkpoint."""
    late = []

    def die(model, rng):
        if late:
            os.kill(os.getpid(), signal.SIGKILL)
        jitter(model, rng)

    if two := first_two():
        play(two, "killed", At(lambda context: context.step == 6 and late.append(True)), mutate=die)


def until_a_signal_in_an_evaluation():
    """Trainer 0 is signalled while it evaluates, 1 trains apart, and 2 waits for them in a tournament."""
    ranks = world().split(3)

    def step(module, batch):
        if (ranks.group, batch.step) == (0, 1):
            signal.raise_signal(signal.SIGTERM)
        return classify(module, batch)

    loaders = {mode: Loader(points(16), 4, ranks=ranks) for mode in ("train", "test", "tournament")}
    callbacks = [Checkpoint(steps=10**9), *[Tournament(steps=1)] * (ranks.group == 2)]
    trainer = Trainer(loaders, run_dir="apart", callbacks=callbacks, progress=False)
    if ranks.group == 0:
        trainer.evaluate(make_model(step))
    trainer.train(make_model(), epochs=10**9)


def same_for_any_layout(name, make, reader):
    """Two trainers of two ranks, stopped and resumed, against two trainers of one rank."""

    def hold(ranks, folder, batches):
        model = make(seed=ranks.group)
        loaders = {mode: Loader(reader, 7, ranks=ranks) for mode in ("train", "tournament")}
        tournament = Tournament(steps=2)
        trainer = Trainer(loaders, run_dir=folder, callbacks=[tournament], progress=False)
        trainer.train(model, batches=batches)
        return [*rank_sharding.state(model), tournament.scores, trainer.evaluate(model, "tournament")]

    hold(world().split(2), name, 3)
    found = hold(world().split(2), name, 5)
    # Ranks 0 and 2 form one such tournament, and 1 and 3 another.
    expected = hold(group_of(world()).subgroup(world().rank % 2).split(2), None, 5)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    logs = [lines(Path(name, f"trainer-{trainer}/tournament.jsonl")) for trainer in (0, 1)]
    assert sum(line["adopted"] for log in logs for line in log) == 2


def on_sub_grids():
    reader = Rows(samples=torch.randn(15, 7, generator=torch.manual_seed(0)).double().numpy())
    same_for_any_layout("on-subgrids", rank_subgrids.make_model, reader)


def of_sharded_models():
    same_for_any_layout("sharded", rank_sharding.new_model, points(15))


def a_whole_script_run_twice():
    """With a store, distributed checkpoints, the built-in callbacks, and two calls with evaluations after."""
    ranks = world().split(2)

    def script():
        model, tournament, best = make_model(plain=True), Tournament(steps=2, mutate=jitter), KeepBest()
        loaders = {
            mode: Loader(learnable(24, seed), 8, ranks=ranks, store=DataStore())
            for seed, mode in enumerate(("train", "validation", "tournament"))
        }
        # Trainer 1 finds no improvement large enough, and stops after its second epoch.
        early = EarlyStopping(patience=1 if ranks.group else 9, min_change=9)
        saves = Checkpoint(distributed=f"disk-{world().rank}")
        callbacks = [tournament, early, best, StopOnNonFinite(), saves]
        trainer = Trainer(loaders, run_dir="script", callbacks=callbacks, progress=False)
        results = []
        for epochs in (1, 3):
            trainer.train(model, epochs=epochs)
            results.append(trainer.evaluate(model, "validation"))
        rounds = lines(Path("script", f"trainer-{ranks.group}/tournament.jsonl"))
        return (
            [line["players"] for line in rounds],
            results,
            weights(model),
            tournament.scores,
            best.path(model),
        )

    first = script()
    assert first[0] == [[2, 2, 2, 1], [2, 2, 2]][ranks.group]
    assert first[-1].is_relative_to(Path(f"script/trainer-{ranks.group}/best").resolve())
    assert script() == first


COMBINATIONS = [on_sub_grids, a_whole_script_run_twice, of_sharded_models]
