"""Writing a model's outputs to Zarr, in the reader's order."""

import logging
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ....stages import ByChunk, ByLength
from ....stages._internal import Delivery
from ....store._internal import waiting
from ..._model._model import Model, Step
from ..._state._context import record_of
from ..._state._course import Course
from ..._team._signals import Signals
from ..._team._team import Team
from .._evaluation import Evaluator
from .._forward import Forward, Share
from .._intake import Intake
from ._destination import Destination
from ._rows import MASK, Rows, write_group
from ._stitching import check_outputs, tiling_of


def predict(
    evaluator: Evaluator,
    course: Course,
    model: Model,
    mode: str,
    path: Path,
    step: Step | None,
    signals: Signals,
    *,
    catching_up: bool,
    stitch: bool,
) -> None:
    """On a signal, it returns with nothing written."""
    intake, team = evaluator.intakes[mode], evaluator.team
    if not (step is None or callable(step)):
        raise TypeError(f"step is a {type(step).__name__}. Pass a function step(module, batch).")
    _check_covers_reader(intake, mode)
    tiling = tiling_of(intake.loader, mode) if stitch else None
    # Callbacks are told "predict" whichever loader it is, so that none takes this for a validation.
    context = course.evaluation_context("predict", model)
    destination = Destination(path.resolve(), team, {"model": model.name, "mode": mode})
    if catching_up and _keeps_earlier(team, destination, context.step):
        return
    rows = Rows(destination.scratch, team.ranks.rank)

    def work(forward: Forward, share: Share, delivery: Delivery) -> None:
        returned = forward.outputs(share, step or _default_step)
        if delivery.size:
            with waiting("writing"), destination.writing():
                outputs = _as_arrays(returned, delivery.size)
                if tiling is not None and not rows.count:
                    check_outputs(tiling, outputs)
                rows.append(delivery.indices, outputs)
        record_of(context).metrics.add({}, delivery.size)

    with destination.staged(), course.buffers.as_leaders(team), evaluator.evaluating(context):
        with closing(rows):
            whole = evaluator.run(context, intake, work, signals, "predicting")
        with waiting("writing"):
            whole = whole and write_group(
                rows, destination, team, len(intake.core.reader), context.step, signals, tiling
            )
        if whole:
            evaluator.finish(context, logged=False)


def _keeps_earlier(team: Team, destination: Destination, step: int) -> bool:
    """After a skipped call of `train`, the weights are later ones than the script means."""
    kept = destination.check()
    outcome = "is kept as it is; remove it to predict with" if kept else "is written with"
    message = "%s %s the weights of step %d, which are from after the call of train that was skipped."
    team.log(logging.WARNING, message, destination.path, outcome, step)
    return kept


def _check_covers_reader(intake: Intake, mode: str) -> None:
    core = intake.core
    if core.steps is None:
        fault, remedy = "reads a stream, whose samples have no place", "Give it a reader with a length"
    elif not (core.order is None or isinstance(core.order, ByChunk | ByLength)):
        fault = "has an order that may repeat or omit samples"
        remedy = "Leave out order=, and choose by subset"
    elif core.drop_last and len(core.reader) % intake.loader.batch_size:
        fault, remedy = "drops its last batch", "Leave out drop_last"
    else:
        return
    raise ValueError(f"The {mode!r} loader {fault}, so row i could not be that of sample i. {remedy}.")


def _default_step(module: torch.nn.Module, batch: Any) -> Any:
    try:
        samples = batch[0] if isinstance(batch, list) else batch["samples"]
    except (KeyError, TypeError, IndexError):
        raise ValueError(
            "The batch has no field 'samples' to give to the module. Pass predict a step(module, batch) that "
            "returns the outputs by name."
        ) from None
    return module(samples)


def _as_arrays(returned: Any, size: int) -> dict[str, NDArray[Any]]:
    named = returned if isinstance(returned, Mapping) else {"predictions": returned}
    if not named:
        raise ValueError("step returned no outputs, so there is nothing to write. Return tensors by name.")
    return {_array_name(name): _as_array(name, value, size) for name, value in named.items()}


def _array_name(name: object) -> str:
    if (
        not (isinstance(name, str) and name.isprintable() and name.strip("."))
        or name.startswith("__")
        or name in ("zarr.json", MASK)
        or not set(name).isdisjoint("/\\")
    ):
        raise ValueError(
            f"step returned an output named {name!r}, which cannot name its array. Use a plain word other "
            f"than {MASK!r}."
        )
    return name


def _as_array(name: str, value: Any, size: int) -> NDArray[Any]:
    if isinstance(value, torch.Tensor):
        # Zarr has no bfloat16, and float32 holds each of its values exactly.
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if not (isinstance(value, np.ndarray) and value.dtype.kind in "biufc"):
        raise TypeError(
            f"The output {name!r} is a {type(value).__name__} that is not an array of numbers, so it cannot "
            "be written. Pass predict a step(module, batch) that returns a dict of tensors."
        )
    if value.shape[:1] != (size,) or not value.size:
        raise ValueError(
            f"The output {name!r} has shape {value.shape} for a batch of {size} samples, so it cannot be "
            "matched to them. Return one row of values per sample."
        )
    return np.ascontiguousarray(value, value.dtype.newbyteorder("="))
