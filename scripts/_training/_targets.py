"""What is predicted: classes or numbers."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from .._fields import Data
from .._reading import Array, BatchFunction, thread_safe, type_name
from ._passes import Scaling, blocks, check_finite, measure, numeric_shape


class Classification:
    """Numbers the distinct labels from 0, in sorted order."""

    def __init__(self, data: Data) -> None:
        self._data, self._labels = data, _stored_labels(data)
        self._classes = np.unique(self._labels[1])
        #: How many values the network gives for a sample.
        self.outputs = len(self._classes)
        if self.outputs < 2:
            raise ValueError(
                f"every label of {data.name('labels')} is {self._classes[0]}, so there is nothing to learn. "
                "Name another array with --labels."
            )

    def __str__(self) -> str:
        return f"{self.outputs:,} classes"

    def transform(self, data: Data) -> BatchFunction:
        """Turns the labels as `data` stores them into class numbers."""
        stored, meanings = self._labels if data is self._data else _stored_labels(data)
        known = {meaning: number for number, meaning in enumerate(self._classes.tolist())}
        if unknown := [meaning for meaning in meanings.tolist() if meaning not in known]:
            raise ValueError(
                f"{data.name('labels')} has the label {unknown[0]!r}, which DATA lacks, so the model cannot "
                "predict it. Label both data sets in the same way."
            )
        numbers = np.array([known[meaning] for meaning in meanings.tolist()], np.int64)

        @thread_safe
        def number_labels(batch: dict[str, Any]) -> dict[str, Any]:
            return {**batch, "labels": numbers[np.searchsorted(stored, np.ravel(batch["labels"]))]}

        return number_labels

    def step(self, module: nn.Module, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        scores, labels = module(batch["samples"]), batch["labels"]
        check_output(scores, len(labels), self.outputs)
        return {
            "loss": functional.cross_entropy(scores, labels, reduction="none"),
            "accuracy": scores.argmax(1) == labels,
        }

    def describe(self) -> dict[str, object]:
        return {"classes": self._classes.tolist()}


class Regression:
    """Learns standardised responses, so that their units do not matter, and reports errors in their own."""

    def __init__(self, data: Data, training: Array) -> None:
        self._shape = numeric_shape(data, "responses")
        self.scale_by(measure(data, "responses", training))
        self._data = data
        self.outputs = math.prod(self._shape)

    def scale_by(self, scaling: Scaling) -> None:
        self._scaling = scaling
        self._deviation = torch.tensor(scaling.deviation, dtype=torch.float32).flatten()

    def __str__(self) -> str:
        return f"{self.outputs:,} response{'s' * (self.outputs != 1)}"

    def transform(self, data: Data) -> BatchFunction:
        """Standardises the responses of `data` as those of the training samples are."""
        if (shape := numeric_shape(data, "responses")) != self._shape:
            raise ValueError(
                f"{data.name('responses')} has responses of shape {shape}, but the model is trained on "
                f"{self._shape}. Give --test data of that shape."
            )
        if data is not self._data:
            check_finite(data, "responses")
        return self._standardise

    def step(self, module: nn.Module, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        predicted, responses = module(batch["samples"]), batch["responses"]
        if isinstance(predicted, torch.Tensor) and predicted.shape[1:] == self._shape:
            predicted = predicted.reshape(-1, self.outputs)
        check_output(predicted, len(responses), self.outputs)
        error = predicted - responses
        self._deviation = self._deviation.to(error.device)  # kept there, since each copy waits for a GPU
        in_units = error.detach() * self._deviation
        return {
            "loss": error.square().mean(1),
            "mse": in_units.square().mean(1),
            "mae": in_units.abs().mean(1),
        }

    def describe(self) -> dict[str, object]:
        return self._scaling.describe()

    @thread_safe
    def _standardise(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {**batch, "responses": self._scaling.apply(batch["responses"]).reshape(-1, self.outputs)}


def _stored_labels(data: Data) -> tuple[Array, Array]:
    """The distinct stored labels, sorted, and what each stands for: its class name, or else itself."""
    field = data.reader.fields["labels"]
    if any(length != 1 for length in field.shape) or field.dtype.kind == "c":
        raise ValueError(
            f"{data.name('labels')} holds {type_name(field)} of shape {field.shape} for each sample, but a "
            "label is one class. Store one-hot labels as their argmax, or predict numbers with --responses. "
            "For masks, write a training script."
        )
    stored = np.unique(np.concatenate([np.unique(block) for _, block in blocks(data, "labels")]))
    if field.classes is not None:
        return stored, np.array(field.classes)[stored]
    if stored.dtype.kind == "f":
        whole = stored == np.floor(stored)
        if not whole.all():
            raise ValueError(
                f"{data.name('labels')} holds {stored[~whole][0]}, which is not a class. "
                "To predict numbers, use --responses."
            )
    return stored, stored


def check_output(output: object, samples: int, outputs: int) -> None:
    # Torch would broadcast some wrong shapes, and train on nonsense.
    if isinstance(output, torch.Tensor) and output.shape == (samples, outputs):
        return
    given = f"shape {tuple(output.shape)}" if isinstance(output, torch.Tensor) else type(output).__name__
    raise ValueError(
        f"the model returned {given} for {samples} samples, but the data needs a tensor of shape "
        f"{(samples, outputs)}. Give its last layer {outputs} outputs."
    )
