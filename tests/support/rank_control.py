"""Scenarios that both ranks of a job run: metrics, stops, signals and the run folder."""

import io
import json
import signal
from contextlib import nullcontext, redirect_stderr
from pathlib import Path

import numpy as np
import pytest
import torch

from headrace.stages import Loader
from headrace.store import world
from headrace.store._internal import group_of
from headrace.trainer import Checkpoint, Model, Trainer
from headrace.trainer._resuming._lock import locked
from support.stage_lines import reporting_by
from support.training import Rows, at, classify, hooks, make_model, make_trainer, points, read_log, weights

rank = world().rank


def everyones(value):
    return group_of(world()).meetings.meet("comparing", value)


def on_rank_1(hook, action, **place):
    return at(hook, lambda context: action(context) if rank == 1 else None, **place)


def noisy_model():
    """Has dropout, batch norm, and a buffer that differs between ranks and affects training."""

    def step(module, batch):
        module.level.lerp_(batch["samples"].mean(0), 0.5 * module.training)
        return classify(module, {**batch, "samples": batch["samples"] - module.level})

    model = make_model(step)
    model.module.register_buffer("level", torch.zeros(4))
    return model


def numbers(count, batch_size, *callbacks):
    loader = Loader(Rows(samples=np.arange(float(count))), batch_size, shuffle=False)
    model = Model(torch.nn.Identity(), lambda _, batch: {"value": batch["samples"]})
    return Trainer({"test": loader}, callbacks=callbacks, progress=False).evaluate(model)


def three_samples_count_as_three():
    assert [numbers(3, size) for size in (1, 2, 3, 4)] == [{"samples": 3, "value": 1.0}] * 4
    assert numbers(101, 2) == {"samples": 101, "value": 50.0}


def one_rank_reads_metrics():
    read = []
    numbers(3, 1, on_rank_1("on_batch_end", lambda context: read.append(context.metrics)))
    counts = []
    reader = on_rank_1("on_batch_end", lambda context: counts.append(context.metrics["samples"]))
    make_trainer(None, reader, accumulate=2).train(make_model(), epochs=1)
    if rank == 1:
        assert read == [{"samples": count + 1, "value": count / 2} for count in range(3)]
        assert counts == [8, 16, 21, 4, 8, 11]


def one_rank_stops_all():
    ends = []
    note = hooks(on_train_end=lambda context: ends.append(context.step))
    for hook, place in [
        ("on_train_begin", {}),
        ("on_epoch_begin", {"epoch": 1}),
        ("on_batch_end", {"step": 2}),
        ("on_evaluate_end", {"epoch": 2}),
    ]:
        stopper = on_rank_1(hook, lambda context: context.stop(), **place)
        make_trainer(None, stopper, note).train(make_model(), epochs=5)
    late = on_rank_1("on_batch_end", lambda context: context.stop())
    assert (ends, numbers(9, 2, late)["samples"]) == ([0, 3, 2, 6], 2)


def one_ranks_clock_decides():
    model = make_model()
    make_trainer().train(model, seconds=0 if rank == 1 else 1000)
    make_trainer("clock", Checkpoint(seconds=0 if rank == 1 else 1000)).train(make_model(), batches=3)
    assert weights(model) == weights(make_model())
    assert len(list(Path("clock/checkpoints").glob("*.zarr"))) == 3


def signals_stop_all_and_lose_nothing():
    unbroken, statuses, resumed = noisy_model(), [], []
    make_trainer("unbroken").train(unbroken, epochs=3)
    for number, mode, step in [("SIGTERM", "train", 2), ("SIGINT", "train", 4), ("SIGUSR1", "validation", 6)]:
        send = on_rank_1(
            "on_batch_end",
            lambda _, name=number: signal.raise_signal(signal.Signals[name]),
            mode=mode,
            step=step,
        )
        begin = hooks(on_train_begin=lambda context: resumed.append(context.step))
        with pytest.raises(SystemExit) as stopped:
            make_trainer("signalled", send, begin).train(noisy_model(), epochs=3)
        statuses.append(stopped.value.code)
    model = noisy_model()
    make_trainer("signalled").train(model, epochs=3)
    assert everyones(weights(model)) == [weights(unbroken)] * 2
    assert (statuses, resumed) == ([75, 130, 75], [0, 2, 4])
    assert read_log(Path("signalled")) == read_log(Path("unbroken"))


def long_passes_report_and_heed_signals():
    validated = []

    def step(module, batch):
        if not module.training:
            validated.append(batch.step)
            if rank == 1 and batch.step == 20:
                signal.raise_signal(signal.SIGTERM)
        return classify(module, batch)

    loaders = {mode: Loader(points(80), 2) for mode in ("train", "validation")}
    with (
        reporting_by(longest_interval=0, between_lines=0),
        redirect_stderr(io.StringIO()) as shown,
        pytest.raises(SystemExit),
    ):
        Trainer(loaders, run_dir="long").train(make_model(step, plain=True), epochs=1)
    assert everyones(validated[-1]) == [23, 23]
    assert ("(64 samples)" in shown.getvalue()) if rank == 0 else not shown.getvalue()
    lines = read_log(Path("long"), "stages.jsonl")
    assert [(line["step"], line["rank"]) for line in lines[:4]] == [(1, 0), (1, 1), (2, 0), (2, 1)]


def evaluating_and_pausing_change_nothing():
    unbroken, paused, validated = noisy_model(), noisy_model(), []
    Trainer({"train": Loader(points(21), 8)}, progress=False).train(unbroken, epochs=2)
    trainer = make_trainer(None, hooks(on_evaluate_begin=lambda _: validated.append(weights(paused))))
    trainer.train(paused, batches=2)
    trainer.evaluate(paused)
    trainer.train(paused, epochs=2)
    assert everyones(validated) == [validated] * 2
    assert weights(paused) == weights(unbroken)


def distributed_checkpoints():
    unbroken = noisy_model()
    make_trainer().train(unbroken, epochs=2)
    for batches in (2, 6):
        model = noisy_model()
        make_trainer("spread", Checkpoint(distributed=f"disk-{rank}")).train(model, batches=batches)
    assert weights(model) == weights(unbroken)
    assert len(list(Path(f"disk-{rank}/rank-{rank}").glob("*.zarr"))) == 3
    assert not Path("spread/checkpoints").exists()
    assert [line["samples"] for line in read_log(Path("spread"))] == [11, 21, 11, 21, 11]
    lines = read_log(Path("spread"), "stages.jsonl")
    assert {(line["rank"], line["mode"]) for line in lines} == {
        (each, mode) for each in (0, 1) for mode in ("train", "validation")
    }


def disagreements_are_refused():
    for named, attempt in {
        "parameter '0.weight'": lambda: make_trainer().train(make_model(width=8 + rank), epochs=1),
        "parameter '0.bias'": lambda: make_trainer().evaluate(make_model(width=8 + rank)),
        "epochs is 1 on rank 0 but 2": lambda: make_trainer().train(make_model(), epochs=1 + rank),
        "seed": lambda: make_trainer(seed=rank).train(make_model(), epochs=1),
        "accumulate": lambda: make_trainer(accumulate=1 + rank).train(make_model(), epochs=1),
        "run_dir": lambda: make_trainer(f"own-{rank}").train(make_model(), epochs=1),
        "hooks": lambda: make_trainer(None, *[hooks(on_batch_end=id)] * rank).train(make_model(), epochs=1),
        "different ranks": lambda: make_trainer(train=Loader(points(3), 1, ranks=world().alone)),
        "no shape yet": lambda: make_trainer().evaluate(Model(torch.nn.LazyLinear(3), classify)),
        "no gradient": lambda: make_trainer().train(make_model(lambda *_: {"loss": 1.0}), epochs=1),
    }.items():
        with pytest.raises(ValueError, match=named):
            attempt()


def freezing_on_one_rank_is_refused():
    for hook in ("on_batch_end", "on_epoch_end"):
        freeze = on_rank_1(hook, lambda context: context.model.module[0].requires_grad_(False))
        with pytest.raises(ValueError, match=r"frozen ones is \[\] on rank 0 but \[0, 1\] on rank 1"):
            make_trainer(None, freeze).train(make_model(), epochs=2)


def a_folder_in_use_is_refused_on_all():
    Path("taken").mkdir(exist_ok=True)
    with locked(Path("taken")) if rank == 0 else nullcontext(), pytest.raises(RuntimeError, match="in use"):
        make_trainer("taken").train(make_model(), epochs=1)


def travel(folder, batches):
    """A leg of a run, on however many ranks there are. Each rank notes its samples in a file of its own."""
    seen, model = [], make_model(plain=True)
    note = at(
        "on_batch_end",
        lambda context: seen.append((context.step, context.batch.indices.tolist())),
        mode="train",
    )
    make_trainer(folder, note).train(model, batches=batches)
    Path(folder, f"seen-{world().size}-{rank}.json").write_text(json.dumps(seen))
    return model


ON_TWO = [
    three_samples_count_as_three,
    one_rank_reads_metrics,
    one_rank_stops_all,
    one_ranks_clock_decides,
    signals_stop_all_and_lose_nothing,
    evaluating_and_pausing_change_nothing,
    long_passes_report_and_heed_signals,
    distributed_checkpoints,
    disagreements_are_refused,
    freezing_on_one_rank_is_refused,
    a_folder_in_use_is_refused_on_all,
]
