"""`headrace train`, from its options to its last line."""

import argparse
import math
import os
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch

from headrace.stages import Loader
from headrace.store import Ranks
from headrace.trainer import Callback, Context, Model, Trainer

from .._fields import Data, choose_data
from .._ranks import by_first_rank, from_rank, leads, stopping_together
from .._reading import Array
from .._terminal import say
from ._data import digits, fingerprint, split_off, training_rows
from ._inputs import Inputs, is_pixels
from ._models import Recipe, find_recipe
from ._pictures import Pictures
from ._run_dir import check_resumable, new_run_dir, record_experiment
from ._targets import Classification, Regression
from ._trainers import new_tournament, own_parts, own_ranks

#: Below this many weights times samples, a dense network's step takes about a millisecond.
_SMALL_STEP = 2**23


class _Results(Callback):
    """Keeps the latest metrics of each mode, so that the last validation is not repeated."""

    def __init__(self) -> None:
        self.by_mode: dict[str, dict[str, float]] = {}

    def on_epoch_end(self, context: Context) -> None:
        self.by_mode[context.mode] = context.metrics

    on_evaluate_end = on_epoch_end


class _Recording(Callback):
    """Writes only while the trainer has locked the folder, which another job may be using."""

    def __init__(self, write: Callable[[], None]) -> None:
        self._write = write

    def on_train_begin(self, context: Context) -> None:
        if leads():
            self._write()


class _Divergence(Callback):
    """Ends a run that has diverged."""

    def on_epoch_end(self, context: Context) -> None:
        if not math.isfinite(loss := context.metrics["loss"]):
            raise ValueError(
                f"the loss of epoch {context.epoch} is {loss}, so training has diverged. "
                "Start a new run with a lower --lr."
            )


def train(options: argparse.Namespace) -> None:
    ranks, tournament = own_ranks(options), new_tournament(options)
    # A user's model file may draw weights as it is imported.
    torch.manual_seed(options.seed + ranks.group)
    recipe = find_recipe(options.model)
    names = (options.samples, options.labels, options.responses)
    title, source = ("digits", digits()) if options.data is None else (options.data, options.data)
    data = choose_data(title, source, *names, dict(options.option), options.skip_bad)
    training = training_rows(len(data.reader), options.validation)
    inputs = _inputs(data, training, recipe, options.image_size)
    task = Classification(data) if data.target == "labels" else Regression(data, training)
    loaders = _loaders(options, data, inputs, task, ranks)

    network = recipe.build(inputs.shape, task.outputs)
    optimizer = recipe.optimizer(network.parameters(), lr=options.lr or recipe.lr)
    model = Model(network, task.step, optimizer=optimizer)

    run_dir = options.run_dir or by_first_rank(lambda: new_run_dir(data.title, recipe.name))
    settings = {
        "data": fingerprint(data),
        "fields": data.names,
        "--validation": options.validation,
        "--model": recipe.name,
        "--image-size": options.image_size,
        "--batch-size": options.batch_size,
        "--seed": options.seed,
    }
    preparation = {"samples": inputs.describe(), data.target: task.describe()}
    by_first_rank(lambda: check_resumable(run_dir, settings))
    say(f"Data: {data.name('samples')}, {len(data.reader):,} samples of shape {inputs.shape}, {task}")
    say(f"Run folder: {run_dir} (to resume, repeat the command with --run-dir {shlex.quote(str(run_dir))})")

    results = _Results()
    # In a tournament, a trainer that has diverged takes over another's model.
    callbacks = [
        tournament or _Divergence(),
        results,
        _Recording(partial(record_experiment, run_dir, settings, preparation)),
    ]
    trainer = Trainer(loaders, run_dir=run_dir, seed=options.seed, callbacks=callbacks, trace=options.trace)
    with _threads_for(recipe, network, options.batch_size):
        trainer.train(model, epochs=options.epochs or recipe.epochs)
    with nullcontext() if tournament is None else stopping_together():
        for mode in loaders:
            if mode not in ("train", "tournament", *results.by_mode):
                trainer.evaluate(model, mode)
    final = {mode: results.by_mode[mode] for mode in loaders if mode in results.by_mode}
    if tournament is not None and (best := tournament.best) is not None:
        if not math.isfinite(tournament.scores[best]["loss"]):
            raise ValueError("all the trainers have diverged. Start a new run with a lower --lr.")
        final = from_rank(best * ranks.size, final)
        say(f"Best of {ranks.groups} trainers: {run_dir / f'trainer-{best}'}")
    _report(final, loaders["train"])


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


def _inputs(data: Data, training: Array, recipe: Recipe, size: int | None) -> Inputs | Pictures:
    field = data.reader.fields["samples"]
    if is_pixels(data) and (None in field.shape or size or recipe.always_augments):
        # A response, such as a position or an area, might not survive a crop or a flip.
        augment = data.target == "labels"
        return Pictures(
            data,
            training,
            size=size,
            largest=recipe.image_size,
            augment=augment,
            augment_small=recipe.always_augments,
        )
    if size:
        raise ValueError(
            f"--image-size resizes image files and uint8 images, but {data.name('samples')} holds "
            f"{field.dtype} of shape {field.shape}. Leave it out."
        )
    return Inputs(data, training, wants_images=recipe.wants_images)


def _loaders(
    options: argparse.Namespace,
    data: Data,
    inputs: Inputs | Pictures,
    task: Classification | Regression,
    ranks: Ranks,
) -> dict[str, Loader]:
    prepare_target = task.transform(data)
    parts = {
        mode: (data, part, prepare_target)
        for mode, part in own_parts(split_off(data.reader, options.validation), ranks).items()
    }
    if options.test is not None:
        test = replace(data, title=options.test, source=options.test)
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
