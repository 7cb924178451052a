"""`headrace predict`: a run's preparation and weights, applied to new data."""

import argparse
import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from headrace.stages import Loader, open_data
from headrace.store import world
from headrace.trainer import Model, Trainer

from ._columns import named_as_id, some
from ._fields import Data, as_list
from ._new_store import check_free, write_store
from ._reading import Array, Reader, Source, in_blocks
from ._terminal import say
from ._training import BUILT_IN, check_output, find_recipe, layers_of, read_record, saved_inputs

_TEXT = np.dtypes.StringDType()
#: The inputs in a batch of a dense network, for which a larger one than in training is cheap.
_DENSE_BATCH_VALUES = 2**16


def predict(options: argparse.Namespace) -> None:
    out, as_zarr = options.out, options.out.suffix.lower() == ".zarr"
    if world().size > 1:
        raise ValueError("predict runs in one process. Start it without mpiexec or torchrun.")
    if not as_zarr and find_spec("pyarrow") is None:
        raise ModuleNotFoundError(f"writing {out} needs pyarrow. Install the extra 'tables', or write .zarr.")
    check_free(out)
    if (record := read_record(options.run_dir)) is None:
        raise ValueError(
            f"{options.run_dir} lacks experiment.json or a checkpoint, so it holds no run of headrace train. "
            "Name the folder that train printed. For a script's run, call Trainer.predict."
        )
    name = record["settings"]["--model"]
    # The record names no file, so that a stranger's run folder cannot have code run.
    if options.model is None and name not in BUILT_IN:
        raise ValueError(f"{options.run_dir} trained a network of your own. Add --model FILE.py:{name}.")
    recipe = find_recipe(options.model or name)
    data = _open(options, record)
    inputs = saved_inputs(record["samples"], data, recipe)
    outputs = len(record["labels"]["classes"]) if "labels" in record else np.size(record["responses"]["mean"])
    model = _trained(options.run_dir, record, recipe.build(inputs.shape, outputs), outputs)
    inputs.check(data)
    identifiers = _identifiers(data, record)

    size = max(
        record["settings"]["--batch-size"], recipe.dense * _DENSE_BATCH_VALUES // math.prod(inputs.shape)
    )
    steps = [*inputs.geometry(data, training=False), *inputs.arithmetic()]
    out.parent.mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory(prefix=f".{out.name}.partial-", dir=out.parent) as scratch,
        Loader(data.reader, size, shuffle=False, transforms=steps, skip_bad=data.skip_bad) as loader,
    ):
        Trainer({"predict": loader}).predict(model, Path(scratch, "outputs.zarr"), step=model.step)
        raw = open_data(Path(scratch, "outputs.zarr"))
        blocks = (_block(record, raw, identifiers, rows) for rows in in_blocks(raw))
        first = _block(record, raw, identifiers, np.arange(1))
        if as_zarr:
            like = {name: np.broadcast_to(x, (len(raw), *x.shape[1:])) for name, x in first.items()}
            write_store(out, open_data(like), blocks)
        else:
            from ._new_table import write_table

            write_table(out, Path(scratch, "table"), blocks, verbatim=options.verbatim)
    say(f"Wrote {len(data.reader):,} rows to {out}: {some(first, 8)}")


def _targets(record: Mapping[str, Any]) -> list[str]:
    return as_list(record["settings"]["fields"]["labels" if "labels" in record else "responses"])


def _open(options: argparse.Namespace, record: Mapping[str, Any]) -> Data:
    """DATA, with the run's inputs in the run's order. Its other columns are not read, labels among them."""
    theirs, targets = as_list(record["settings"]["fields"]["samples"]), _targets(record)
    by_place = all(map(str.isdecimal, theirs + targets))
    if by_place and options.samples is None and min(map(int, targets)) < max(map(int, theirs)):
        raise ValueError(
            f"the run knows its columns only by their places, which move if {options.data} lacks column "
            f"{targets[0]}. Say where the inputs are, from 0: with that column, --samples {','.join(theirs)}."
        )
    names = theirs if options.samples is None else options.samples.split(",")
    text = tuple(name for name, was in zip(names, theirs, strict=False) if was in record.get("text", []))
    if record.get("text") and len(names) != len(theirs):
        raise ValueError(f"--samples names {len(names):,} columns. Name one for each of {some(theirs)}.")
    source = Source(options.data, dict(options.option), hints=record.get("options", {}))
    if kept := [f"{name}={json.dumps(x)}" for name, x in source.hints.items() if name not in source.options]:
        say(f"Options as in training: {', '.join(kept)}")
    # A folder of images or a .npy file has no names of its own.
    choices = [names, ["samples"]] if options.samples is None and len(names) == 1 else [names]
    errors = []
    for each in choices:
        fields = {"samples": each if each[1:] else each[0]}
        data = Data(source, fields, options.skip_bad, text).with_text_kept()
        try:
            _ = data.reader
        except ValueError as error:
            errors.append(error)
        else:
            return data
    fault = str(errors[0]).replace(", which an option names", "")
    if not re.search("has no (array|column)|cannot be packed", fault):
        raise errors[0]
    fault = re.sub("cannot be packed.*", "does not hold numbers, as it did in training", fault)
    fault = re.split("; give fields| On the command line", fault)[0]
    raise ValueError(
        f"{fault.rstrip('.')}. The run's inputs are {some(theirs)}. If they have other names here, give "
        "those with --samples, in that order."
    ) from errors[0]


def _trained(folder: Path, record: Mapping[str, Any], network: torch.nn.Module, outputs: int) -> Model:
    """The network with the run's newest weights: in a tournament, the best trainer's."""
    shape = np.shape(record.get("responses", {}).get("mean"))

    def step(module: torch.nn.Module, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        scores = module(batch["samples"])
        if "responses" in record and isinstance(scores, torch.Tensor) and scores.shape[1:] == shape:
            scores = scores.reshape(-1, outputs)
        check_output(scores, len(batch["samples"]), outputs)
        return {"scores": scores}

    if not (folder / "checkpoints").exists():
        if (best := _json(folder / "standings.json").get("best")) is None:
            raise ValueError(f"the tournament in {folder} has no best trainer yet. Resume it to its end.")
        folder /= f"trainer-{best}"
    model, layers = Model(network, step), layers_of(network)
    report = model.weights.load(folder)
    if report.missing or report.unused or report.mismatched or record.get("layers", layers) != layers:
        raise ValueError(
            f"the network has other layers than the one that {folder} trained, so its outputs would be "
            "wrong. Give --model as it was then."
        )
    unfinished = _json(folder / "status.json").get("state", "finished") != "finished"
    say(f"Weights: {report.path}, the newest" + (" of a run that has not finished" if unfinished else ""))
    return model


def _json(file: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(file.read_bytes()) if file.is_file() else {})
    return {}


def _identifiers(data: Data, record: Mapping[str, Any]) -> dict[str, Callable[[Array], Any]]:
    """What tells the samples apart: each column's name, and how to get its values for some rows."""
    source, names = data.source, list(record.get("left_out", []))
    with suppress(ValueError, OSError, ImportError):  # a fault in a column that is not needed
        names += filter(named_as_id, source.open().fields)
    if not data.is_table:
        names += data.numbers * (None in data.reader.fields["samples"].shape)  # perhaps paths in a table
    found: dict[str, Callable[[Array], Any]] = {}
    for name in dict.fromkeys(names or ["index"]):
        with suppress(ValueError):
            reader = source.with_text([name]).open({"values": name})
            field = reader.fields["values"]
            fits = field.shape == () and field.dtype.kind in "biufUM" and len(reader) == len(data.reader)
            if fits and name not in _targets(record):
                found[name] = _column_of(reader)
    if not re.match(r"row \d", data.reader.locate(0) or "row 0"):
        found.setdefault("source", lambda rows: [data.reader.locate(row) for row in rows.tolist()])
    return found or {"row": lambda rows: rows + 1}


def _column_of(reader: Reader) -> Callable[[Array], Any]:
    return lambda rows: reader.read(rows)["values"]


def _block(
    record: Mapping[str, Any], raw: Reader, identifiers: Mapping[str, Callable[[Array], Any]], rows: Array
) -> dict[str, Array]:
    """Some rows of the output, from the network's `raw` outputs."""
    columns = raw.read(rows)
    scores, predicted = columns["scores"].astype(np.float64), columns.get("predicted", True)
    if (bad := predicted & ~np.isfinite(scores).all(1)).any():
        raise ValueError(
            f"the network's output for row {rows[bad][0] + 1:,} (counted from 1) is not finite, so nothing "
            "was written. Look for a huge value there, or train again with a lower --lr."
        )
    if "labels" in record:
        results = _classes(record["labels"]["classes"], scores, columns.get("predicted"))
    else:
        results = _responses(record["responses"], _targets(record), scores)
    given = {"input_" * (name in results) + name: read(rows) for name, read in identifiers.items()}
    return {name: np.array(x, _TEXT) if isinstance(x, list) else x for name, x in given.items()} | results


def _classes(classes: list[Any], scores: Array, predicted: Array | None) -> dict[str, Array]:
    classes = [int(x) if isinstance(x, float) else x for x in classes]
    as_text = isinstance(classes[0], str) or predicted is not None
    best = np.array(classes, _TEXT if as_text else None)[scores.argmax(1)]
    if predicted is not None:
        best[~predicted] = ""
    chances = torch.from_numpy(scores).softmax(1).numpy().astype(np.float32)
    return {"prediction": best} | {f"probability_{x}": p for x, p in zip(classes, chances.T, strict=True)}


def _responses(saved: Mapping[str, Any], names: list[str], scores: Array) -> dict[str, Array]:
    values = scores.reshape(len(scores), *np.shape(saved["mean"])) * saved["deviation"] + saved["mean"]
    if len(names) > 1 and len(names) == scores.shape[1]:
        return {f"predicted_{name}": column for name, column in zip(names, values.T, strict=True)}
    return {f"predicted_{'_'.join(names)}": values}
