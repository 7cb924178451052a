"""The five longer examples, as they run in one process and in an MPI job."""

import json
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from headrace.scripts.examples import fine_tune_text, imbalanced, live_simulation, weather
from headrace.stages import ByLength, Loader, Weighted, moments, windows
from headrace.store import DataStore, world
from headrace.store._internal import group_of
from headrace.store._ranks._comm import poll_until
from headrace.trainer import Callback, Model, Trainer
from support.loading import ByBatch
from support.streams import AsyncCounter, Counter, numbers

SEQUENCES = [[(start + k) % 11 for k in range(2 + start * 7 % 13)] for start in range(41)]


def write_weather():
    """Two travelling waves on scales far apart, with holes and levels, in yearly files that lack a year."""
    import xarray

    for year, days in {
        2001: np.arange(345, 365),
        2002: np.arange(365, 385),
        2004: np.arange(1095, 1115),
    }.items():
        latitude, time, longitude = np.meshgrid(np.arange(6), days, np.arange(8), indexing="ij")
        wave, grid = np.sin(0.7 * (longitude - time) + latitude), ("lat", "time", "lon")
        variables = {
            "pressure": (("level", *grid), [1e5 + 500 * wave, 5e4 - 300 * wave]),
            "rain": (grid, np.where(wave > 0.95, np.nan, 1e-3 * wave)),
            "land": (("lat", "lon"), np.eye(6, 8)),
        }
        xarray.Dataset(
            variables, {"time": np.datetime64("2001-01-01", "ns") + days.astype("m8[D]")}
        ).to_netcdf(f"weather_{year}.nc")


class TinyLanguageModel(torch.nn.Embedding):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(11, 11, dtype=torch.float64)

    def forward(self, input_ids, attention_mask):
        return SimpleNamespace(logits=super().forward(input_ids))


def flat(values):
    tensors = values.parameters() if isinstance(values, torch.nn.Module) else values.values()
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).tolist()


def metrics(run_dir, mode="train"):
    lines = map(json.loads, Path(run_dir, "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["mode"] == mode]


def run_weather(run_dir, batches=None):
    return flat(weather.train("weather_*.nc", ["pressure", "rain", "land"], run_dir, batches=batches))


def run_text(run_dir, batches=None):
    fine_tune_text.fine_tune(module := TinyLanguageModel(), SEQUENCES, run_dir, lr=0.1, batches=batches)
    return flat(module)


def run_simulation(run_dir, batches=None):
    return flat(live_simulation.train(run_dir, batches=batches))


class Kill(Callback):
    def on_batch_end(self, context):
        if context.step == 27 and world().rank == world().size - 1:
            os.kill(os.getpid(), signal.SIGKILL)


def accumulated_gradient():
    """Of 16 sequences, as two batches over all ranks."""
    module = TinyLanguageModel()
    loader = Loader(SEQUENCES[:16], 8, collate_fn=fine_tune_text.pad)
    before = module.weight.detach().clone()
    model = Model(module, fine_tune_text.step, optimizer=torch.optim.SGD(module.parameters(), lr=1))
    Trainer({"train": loader}, accumulate=2, progress=False).train(model, epochs=1)
    return (before - module.weight.detach()).tolist()


def orders():
    chosen = [
        Weighted(np.arange(20)),
        ByLength(np.arange(20) % 7, 2),
        [5, 5, 1, 19],
        imbalanced.in_equal_numbers,
    ]
    sizes = [(20, 7), (20, 7), (20, 7), (400, 30)]
    return [
        [x.indices.tolist() for x in Loader(ByBatch(n), size, order=order)]
        for order, (n, size) in zip(chosen, sizes, strict=True)
    ]


def frames_read():
    reader, store = ByBatch(30), DataStore()
    found = moments(reader, store=store)
    with Loader(windows(reader, weather.OFFSETS), 4, store=store) as loader:
        list(loader), list(loader)
    group_of(world()).meetings.meet("testing", None)
    return {"asked": reader.asked, "moments": [found.mean, found.std, found.count]}


def streams():
    """Rank 0's stream is long, rank 1's is short and rank 2's is empty."""
    rank = world().rank

    def make(**options):
        return Loader((Counter, AsyncCounter, Counter)[rank]((11, 3, 0)[rank], 100 * rank), 6, **options)

    loader, whole, states = make(), [], []
    for batch in loader:
        whole.append([batch.global_size, numbers(batch)])
        states.append(loader.state_dict())
    rests = []
    for state in states:
        (resumed := make()).load_state_dict(state)
        rests.append([[batch.global_size, numbers(batch)] for batch in resumed])
    endless = Loader(Counter(10**9 if rank == 1 else 40), 6, same_stream="accept")
    left = [batch.step for batch, _ in zip(endless, range(1 if rank == 1 else 99), strict=False)]
    return {"whole": whole, "states": states, "rests": rests, "left": len(left)}


def failing_stream():
    """Rank 1's stream fails while its batches before that still wait for the other ranks."""
    rank, failed = world().rank, Path("failed")
    if world().size == 1:
        return None

    def samples():
        if rank != 1:
            poll_until(failed.exists, 0, lambda waited: None)
        yield from range(5)
        if rank == 1:
            failed.touch()
            raise OSError("the sensor is gone")

    loader, found = Loader(samples(), world().size, same_stream="accept"), []
    try:
        found.extend(batch["samples"].tolist() for batch in loader)
    except OSError as error:
        found.append(str(error))
    return found


def dropping_stream():
    """The ranks' streams differ in length, with drop_last."""

    def make():
        return Loader(
            Counter((4, 7, 99)[world().rank]), 2 * world().size, drop_last=True, same_stream="accept"
        )

    loader, resumed = make(), make()
    first = list(map(numbers, loader))
    resumed.load_state_dict(loader.state_dict())
    return [first, list(map(numbers, loader)), list(map(numbers, resumed))]


def everything(name):
    """Unbroken runs; runs stopped and continued; and runs stopped, for another number of ranks to finish."""
    found = {}
    for run in (run_weather, run_text, run_simulation):
        folder = f"{name}/{run.__name__}"
        run(f"{folder}-again", batches=2), run(f"{folder}-elsewhere", batches=2)
        found[run.__name__] = {"whole": run(folder), "again": run(f"{folder}-again")}
    found["imbalanced"] = {
        order: flat(imbalanced.run(f"{name}/{order}", order)) for order in imbalanced.ORDERS
    }
    checks = (accumulated_gradient, orders, frames_read, streams, failing_stream, dropping_stream)
    return found | {run.__name__: run() for run in checks}
