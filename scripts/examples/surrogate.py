"""A surrogate for a simulation: from its parameters and a quick, coarse run, predict what a fine run gives.

mpiexec -n 2 python surrogate.py      (or on any other number of ranks, or as one process)
"""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import zarr
from numpy.typing import NDArray
from torch import nn

from headrace.stages import Loader, open_data, split
from headrace.store import world
from headrace.trainer import Branches, Model, Slice, Trainer

INPUTS = ["parameters", "coarse_image"]
OUTPUTS = ["energy", "trace", "image"]


def simulate(runs: int) -> dict[str, NDArray[np.float64]]:
    """A hot spot that rings and fades. Its place is not among the parameters, and shows only in images."""
    rng = np.random.default_rng(0)
    parameters = rng.uniform(-1, 1, (runs, 3))
    strength, damping, pitch = 1 + parameters.T[:, :, None] / 2
    time = np.linspace(0, 1, 16)
    x, y = rng.uniform(-0.5, 0.5, (2, runs, 1, 1))
    across = np.linspace(-1, 1, 8)
    image = strength[:, None] * np.exp(-2 * ((across - x) ** 2 + (across[:, None] - y) ** 2))
    return {
        "parameters": parameters,
        "coarse_image": image[:, ::2, ::2] + rng.normal(0, 0.02, (runs, 4, 4)),
        "energy": (strength**2 / damping)[:, 0],
        "trace": strength * np.exp(-damping * time) * np.cos(5 * pitch * time),
        "image": image,
    }


def write(path: Path, runs: int = 1024) -> None:
    group = zarr.create_group(path)
    for name, values in simulate(runs).items():
        group.create_array(name, data=values.astype(np.float32))


class Surrogate(nn.Module):
    """An encoder for each input and a decoder for each output, each on ranks of its own."""

    def __init__(self, inputs: list[int], outputs: list[int]) -> None:
        super().__init__()
        self.inputs, self.outputs = Slice(0, inputs), Slice(0, outputs)
        self.encoders = Branches(*(dense(b - a, 32) for a, b in pairwise(inputs)), subgrids=True)
        self.decoders = Branches(*(dense(64, b - a) for a, b in pairwise(outputs)), subgrids=True)

    def forward(self, samples: torch.Tensor) -> tuple[torch.Tensor, ...]:
        code = torch.cat(self.encoders(self.inputs(samples)), dim=1)
        predictions: tuple[torch.Tensor, ...] = self.decoders([code] * len(OUTPUTS))
        return predictions


def dense(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.GELU(), nn.Linear(64, outputs))


def step(module: Surrogate, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    pairs = zip(OUTPUTS, module(batch["samples"]), module.outputs(batch["responses"]), strict=True)
    errors = {name: (predicted - true).square().mean(1) for name, predicted, true in pairs}
    return {"loss": torch.stack(list(errors.values())).sum(0), **errors}


def train(path: Path, run_dir: Path, epochs: int = 10) -> dict[str, float]:
    """The mean squared error of each output, on runs that training has not seen."""
    runs = open_data(path, fields={"samples": INPUTS, "responses": OUTPUTS})
    loaders = {
        mode: Loader(part, 128, shuffle=mode == "train") for mode, part in split(runs, test=0.1).items()
    }
    torch.manual_seed(0)
    net = Surrogate(runs.slice_points("samples"), runs.slice_points("responses"))
    model = Model(net, step, optimizer=torch.optim.Adam(net.parameters(), lr=0.01))
    trainer = Trainer(loaders, run_dir=run_dir)
    trainer.train(model, epochs=epochs)
    return trainer.evaluate(model)


if __name__ == "__main__":
    # The runs are always the same, so each rank can write a copy and need not wait for another's.
    with TemporaryDirectory() as folder:
        write(data := Path(folder, "runs.zarr"))
        errors = train(data, Path("runs/surrogate"))
    if world().rank == 0:
        print(", ".join(f"{name}: {errors[name]:.4f}" for name in OUTPUTS))
