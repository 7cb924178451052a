"""`headrace train`, from its options to its last line."""

import argparse
import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from importlib import resources

import numpy as np
import torch

from headrace.stages import Loader, split, subset
from headrace.store import Ranks, world
from headrace.trainer import Callback, Context, Model, Tournament, Trainer

from .._fields import Data, as_list, choose_data
from .._ranks import by_first_rank, leads
from .._reading import Array, Reader, Source
from .._terminal import say
from ._inputs import Inputs, measure_inputs, saved_inputs
from ._models import Recipe, find_recipe, layers_of
from ._passes import Scaling, fingerprint, split_off, training_rows
from ._run_dir import Recording, check_same, new_run_dir, read_record
from ._table import Table
from ._targets import Classification, Regression

#: Below this many weights times samples, a dense network's step takes about a millisecond.
_SMALL_STEP = 2**23
_TOURNAMENT_FRACTION = 0.1
_ROUND_STEPS = 100
#: The options that say what values mean, and so hold for new data too. Others are about one file, or secret.
_LASTING_OPTIONS = ("missing", "decimal", "images", "dimension")


def train(options: argparse.Namespace) -> None:
    if options.trainers == 1 and options.round_steps is not None:
        raise ValueError("--round-steps is for a tournament, so it would have no effect. Add --trainers N.")
    ranks = world() if options.trainers == 1 else world().split(options.trainers)
    # A user's model file may draw weights as it is imported.
    torch.manual_seed(options.seed + ranks.group)
    recipe = find_recipe(options.model)
    title, arrays = ("digits", _digits()) if options.data is None else (options.data, None)
    source = Source(title, dict(options.option), arrays)
    recorded = by_first_rank(lambda: options.run_dir and read_record(options.run_dir)) or {}
    earlier = as_list(recorded["settings"]["fields"]["samples"]) if recorded else []
    names = options.samples, options.labels, options.responses
    data = choose_data(source, *names, options.skip_bad, earlier=earlier, codes=recorded.get("codes", ()))
    training = training_rows(len(data.reader), options.validation)
    measured = measure_inputs(data, training, recipe, options.image_size)
    task = Classification(data) if data.target == "labels" else Regression(data, training)
    settings = {
        "data": fingerprint(data),
        "fields": data.names,
        "--validation": options.validation,
        "--model": recipe.name,
        "--image-size": options.image_size,
        "--batch-size": options.batch_size,
        "--seed": options.seed,
        "--lr": options.lr or recipe.lr,
    }
    record: dict[str, object] = {"settings": settings, "samples": measured, data.target: task.describe()}
    if recorded:
        rereading, any_rate = data.reader.earlier_reading, options.lr is None
        check_same(options.run_dir, recorded, record, any_rate=any_rate, earlier_reading=rereading)
        # Version 0.1 did not record how images are moved.
        measured = {"moves": measured.get("moves"), **recorded["samples"]}
        if isinstance(task, Regression):
            task.scale_by(Scaling.saved(recorded["responses"]))
    inputs = saved_inputs(measured, data, recipe)
    if isinstance(inputs, Table):
        inputs.explain(data)
    loaders = _loaders(options, data, inputs, task, ranks)

    network = recipe.build(inputs.shape, task.outputs)
    optimizer = recipe.optimizer(network.parameters(), lr=options.lr or recipe.lr)
    model = Model(network, task.step, optimizer=optimizer)

    run_dir = options.run_dir or by_first_rank(lambda: new_run_dir(data.title, recipe.name))
    record |= {
        "text": data.text,
        "codes": data.codes,
        "left_out": data.left_out,
        "options": {name: value for name, value in source.options.items() if name in _LASTING_OPTIONS},
        "layers": layers_of(network),
    }
    say(f"Data: {data.name('samples')}, {len(data.reader):,} samples of shape {inputs.shape}, {task}")
    say(f"Run folder: {run_dir} (to resume, repeat the command with --run-dir {shlex.quote(str(run_dir))})")
    recording = Recording(run_dir, record)
    _report(_fit(options, recipe, model, loaders, recording, ranks), loaders["train"])


def _fit(
    options: argparse.Namespace,
    recipe: Recipe,
    model: Model,
    loaders: dict[str, Loader],
    recording: Recording,
    ranks: Ranks,
) -> dict[str, dict[str, float]]:
    """Train and evaluate. Returns the last metrics of each mode: in a tournament, the best trainer's."""
    results, run_dir, tournament = _Results(), recording.folder, None
    if options.trainers > 1:
        tournament = Tournament(steps=options.round_steps or _ROUND_STEPS, mutate=_vary_rate)
    callbacks = [each for each in (tournament, results, recording) if each is not None]
    trainer = Trainer(loaders, run_dir=run_dir, seed=options.seed, callbacks=callbacks, trace=options.trace)
    with _threads_for(recipe, model.module, options.batch_size):
        try:
            trainer.train(model, epochs=options.epochs or recipe.epochs)
        except FloatingPointError as error:
            fault = str(error).partition(". ")[0]
            raise ValueError(f"{fault}. Start a new run with a lower --lr.") from None
    for mode in loaders:
        if mode not in ("train", "tournament", *results.by_mode):
            trainer.evaluate(model, mode)
    final = {mode: results.by_mode[mode] for mode in loaders if mode in results.by_mode}
    if tournament is not None and (best := tournament.best) is not None:
        final = world().gather(final)[best * ranks.size]
        say(f"Best of {ranks.groups} trainers: {run_dir / f'trainer-{best}'}")
    return final


class _Results(Callback):
    """Keeps the latest metrics of each mode, so that the last validation is not repeated."""

    def __init__(self) -> None:
        self.by_mode: dict[str, dict[str, float]] = {}

    def on_epoch_end(self, context: Context) -> None:
        self.by_mode[context.mode] = context.metrics

    on_evaluate_end = on_epoch_end


@contextmanager
def _threads_for(recipe: Recipe, network: torch.nn.Module, batch_size: int) -> Iterator[None]:
    """One thread for small steps. On a busy machine, several would mostly wait for each other."""
    before = torch.get_num_threads()
    small = recipe.dense and batch_size * sum(x.numel() for x in network.parameters()) < _SMALL_STEP
    if small and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _vary_rate(model: Model, rng: np.random.Generator) -> None:
    assert model.optimizer is not None
    factor = float(rng.choice([0.8, 1.25]))
    for group in model.optimizer.param_groups:
        group["lr"] *= factor


def _loaders(
    options: argparse.Namespace,
    data: Data,
    inputs: Inputs,
    task: Classification | Regression,
    ranks: Ranks,
) -> dict[str, Loader]:
    prepare_target = task.transform(data)
    parts = {
        mode: (data, part, prepare_target)
        for mode, part in _own_parts(split_off(data.reader, options.validation), ranks).items()
    }
    if options.test is not None:
        test = replace(data, source=Source(options.test, data.source.options)).with_text_kept()
        inputs.check(test)
        parts["test"] = test, test.reader, task.transform(test)
    return {
        mode: Loader(
            part,
            options.batch_size,
            shuffle=mode == "train",
            seed=options.seed,
            # Crops come first, where they steer the decoding, and arithmetic last, where a GPU can do it.
            transforms=[*inputs.geometry(whole, training=mode == "train"), target, *inputs.arithmetic()],
            skip_bad=options.skip_bad,
            ranks=ranks,
        )
        for mode, (whole, part, target) in parts.items()
    }


def _own_parts(parts: dict[str, Reader], ranks: Ranks) -> dict[str, Reader]:
    """`parts`, with the training data dealt out, less what all trainers score models on."""
    if ranks.groups == 1:
        return parts
    count = len(parts["train"])
    held_out = int(_TOURNAMENT_FRACTION * count)
    if not held_out or count - held_out < ranks.groups:
        raise ValueError(
            f"{count:,} training samples are too few to share among {ranks.groups} trainers after a tenth is "
            "held out for their tournament. Use fewer --trainers, or more data."
        )
    pieces = split(parts["train"], tournament=_TOURNAMENT_FRACTION)
    share = subset(pieces["train"], indices=range(ranks.group, len(pieces["train"]), ranks.groups))
    return parts | {"train": share, "tournament": pieces["tournament"]}


def _digits() -> dict[str, Array]:
    with (resources.files(__package__) / "digits.npz").open("rb") as file, np.load(file) as arrays:
        pixels = np.rint(arrays["samples"] * (255 / 16)).astype(np.uint8)
        return {"samples": pixels, "labels": arrays["labels"]}


def _report(results: Mapping[str, Mapping[str, float]], loader: Loader) -> None:
    say()
    for mode, metrics in results.items():
        values = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items() if name != "samples")
        say(f"Final {mode}: {values} ({metrics['samples']:,.0f} samples)")
    # A finished run trains no further when run again, and then there is nothing to judge.
    if "train" in results and leads():
        # The trainer has given the verdict, which also knows of ranks and checkpoints.
        table, _, _ = str(loader.statistics()).rpartition("\n")
        print(f"\n{table}")
