"""Predict the next step of some gridded variables from the last two.

python weather.py "era5_*.nc" VARIABLE...      (netCDF files, or an xarray-style Zarr store)

The files may have gaps in time. At least one variable must have no levels. Beside it, a variable with levels
gives a channel for each, and a static map gives one.
"""

import sys
from collections.abc import Mapping

import torch
from torch import nn

from headrace.stages import Loader, moments, open_data, split, windows
from headrace.stages import transforms as T
from headrace.store import DataStore
from headrace.trainer import Mean, Model, Trainer

OFFSETS = {"samples": [-1, 0], "responses": [1]}


def step(module: nn.Module, batch: Mapping[str, torch.Tensor]) -> dict[str, Mean]:
    # A sample is (steps, channels, latitude, longitude). Cloud or land leaves NaN, which is not scored.
    past, truth = batch["samples"].nan_to_num(), batch["responses"][:, 0]
    known = truth.isfinite()
    errors = (past[:, -1] + module(past.flatten(1, 2)) - truth.nan_to_num()).square()
    return {"loss": Mean(errors[known].sum(), known.sum())}


def train(
    path: str,
    variables: list[str],
    run_dir: str,
    *,
    validation: float = 0.2,
    batches: int | None = None,
    across: bool = False,
) -> nn.Module:
    frames = open_data(path, fields={"samples": variables}, stack=True)
    # Windows are taken within each part, so none has frames of both. `gap` also parts their neighbours.
    parts = split(frames, shuffle=False, validation=validation, gap=2) if validation else {"train": frames}
    store = DataStore()
    found = moments(parts["train"], store=store)
    both = list(OFFSETS)
    normalise = [T.ToFloat(fields=both), T.Normalize(found.mean, found.std, axis=1, fields=both)]
    # No window spans a gap in time, unless `across` allows it, as a satellite's irregular passes need.
    steps = {mode: windows(part, OFFSETS, across=across) for mode, part in parts.items()}
    loaders = {
        mode: Loader(part, 8, shuffle=mode == "train", transforms=normalise, store=store)
        for mode, part in steps.items()
    }

    torch.manual_seed(0)
    count = len(found.mean)
    net = nn.Sequential(nn.Conv2d(2 * count, 16, 3, padding=1), nn.GELU(), nn.Conv2d(16, count, 3, padding=1))
    model = Model(net, step, optimizer=torch.optim.Adam(net.parameters(), lr=0.005))
    Trainer(loaders, run_dir=run_dir).train(model, epochs=5, batches=batches)
    return net


if __name__ == "__main__":
    train(sys.argv[1], sys.argv[2:], "runs/weather")
