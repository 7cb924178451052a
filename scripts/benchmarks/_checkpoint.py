"""Saving ResNet-50 and its optimizer: how long training stands still, and how long until the save is durable.

One trainer saves after each of its steps, and before the next step the peers save the same tensors in turn.
Nothing trains while a save is being written, so each has the disk and the cores to itself.
"""

import os
import shutil
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.nn import functional

from headrace.stages import Loader
from headrace.trainer import Callback, Checkpoint, Context, Model, Trainer

from ._results import Comparison, Result
from ._workload import Source

_HEADRACE, _TORCH_SAVE = "Headrace", "torch.save with fsync"
_DEFAULT, _KEPT = "dcp.async_save", "dcp.async_save, with a kept stager"
#: A first save makes the buffers that later ones reuse.
_WARM_UP_ROUNDS = 1
_SECONDS_PER_LOOK = 0.005

State = dict[str, Any]
#: Starts a save to a path, and gives the function that waits until it is durable.
Save = Callable[[State, Path], Callable[[], object]]


class _Times(NamedTuple):
    pause: float
    durable: float
    cpu: float


class _Stopwatch:
    def __init__(self) -> None:
        self._started, self._cpu = time.perf_counter(), time.process_time()

    def finish(self, wait: Callable[[], object]) -> _Times:
        """Call it when training could go on."""
        pause = time.perf_counter() - self._started
        wait()
        return _Times(pause, time.perf_counter() - self._started, time.process_time() - self._cpu)


def _torch_save(state: State, path: Path) -> Callable[[], object]:
    path.mkdir()
    with (path / "state.pt").open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    return lambda: None


def _async_save(stager: DefaultStager | None, state: State, path: Path) -> Callable[[], object]:
    """Its writer syncs each file by default."""
    upload = dcp.async_save(state, checkpoint_id=path, async_stager=stager, no_dist=True)  # type: ignore[attr-defined]
    assert isinstance(upload, Future)
    return upload.result


def _kept_stager() -> DefaultStager:
    """It reuses its buffers. Pinning needs a GPU, and a copy in the background would race with batch norm."""
    options = StagingOptions(
        use_pinned_memory=False, use_shared_memory=False, use_async_staging=False, use_non_blocking_copy=False
    )
    return DefaultStager(options)


class _Turns(Callback):
    """Headrace's pause is all that lies between one batch's end and the next one's beginning."""

    def __init__(self, folder: Path, peers: Mapping[str, Save]) -> None:
        self.times: defaultdict[str, list[_Times]] = defaultdict(list)
        self._folder = folder
        self._peers = peers
        self._stopwatch: _Stopwatch | None = None

    def on_batch_end(self, context: Context) -> None:
        self._stopwatch = _Stopwatch()

    def on_batch_begin(self, context: Context) -> None:
        if self._stopwatch is None:
            return
        newest = f"step-{context.step:012}.zarr"
        # The checkpoint before loses its name once this one is durable, and is then deleted.
        self.times[_HEADRACE].append(self._stopwatch.finish(partial(self._wait_for_only, newest, "*.zarr")))
        self._wait_for_only(newest, "*")
        for name, save in list(self._peers.items())[:: -1 if context.step % 2 else 1]:
            shutil.rmtree(self._folder / name, ignore_errors=True)
            stopwatch = _Stopwatch()
            self.times[name].append(stopwatch.finish(save(_state(context.model), self._folder / name)))
        if context.step == 1:
            _check_saves(context.model, self._folder)

    def _wait_for_only(self, name: str, pattern: str) -> None:
        deadline = time.monotonic() + 120
        while [path.name for path in (self._folder / "checkpoints").glob(pattern)] != [name]:
            if time.monotonic() > deadline:
                raise RuntimeError(f"{name} was not saved in {self._folder}. Check that its disk has room.")
            time.sleep(_SECONDS_PER_LOOK)


def _state(model: Model) -> State:
    assert model.optimizer is not None
    return {"module": model.module.state_dict(), "optimizer": model.optimizer.state_dict()}


def _check_saves(model: Model, folder: Path) -> None:
    """Each save must give the weights back, and be large enough to hold the optimizer's state too."""
    expected, loaded = model.module.state_dict(), _resnet50()
    least = 2 * sum(parameter.nbytes for parameter in model.module.parameters())
    for name in ("checkpoints", _TORCH_SAVE, _DEFAULT, _KEPT):
        for tensor in loaded.module.state_dict().values():
            tensor.zero_()
        if name == "checkpoints":
            loaded.weights.load(folder)
        elif name == _TORCH_SAVE:
            loaded.weights.load(folder / name / "state.pt")
        else:
            dcp.load({"module": loaded.module.state_dict()}, checkpoint_id=folder / name, no_dist=True)  # type: ignore[attr-defined]
        torch.testing.assert_close(loaded.module.state_dict(), expected, rtol=0, atol=0)
        if (size := sum(file.stat().st_size for file in (folder / name).rglob("*"))) < least:
            raise RuntimeError(f"{name} holds {size:,} bytes, but the weights and momenta take {least:,}")


def _step(module: torch.nn.Module, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    return functional.cross_entropy(module(batch["samples"]), batch["labels"])


def _resnet50() -> Model:
    from torchvision.models import resnet50

    network = resnet50()
    return Model(network, _step, optimizer=torch.optim.SGD(network.parameters(), lr=1e-5, momentum=0.9))


def measure(source: Source, rounds: int, seconds: float) -> list[Comparison]:
    folder, stager = Path(source.scratch), _kept_stager()
    peers = {_DEFAULT: partial(_async_save, None), _KEPT: partial(_async_save, stager)}
    turns = _Turns(folder, {**peers, _TORCH_SAVE: _torch_save})
    # The batches are tiny, since a save does not depend on them.
    steps = _WARM_UP_ROUNDS + rounds + 1
    images = np.random.default_rng(0).random((2 * steps, 3, 32, 32), np.float32)
    loader = Loader({"samples": images, "labels": np.arange(2 * steps)}, 2)
    callbacks = [turns, Checkpoint(steps=1, keep=1)]
    trainer = Trainer({"train": loader}, run_dir=folder, device="cpu", callbacks=callbacks, progress=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        trainer.train(_resnet50(), epochs=1)
    stager.close()

    def compare(title: str, figure: str, targets: Mapping[str, float | None]) -> Comparison:
        results = []
        for name, target in {_HEADRACE: None, **targets}.items():
            times = turns.times[name][_WARM_UP_ROUNDS:]
            milliseconds = [1000 * getattr(each, figure) for each in times]
            results.append(Result(name, {}, target, milliseconds, median(each.cpu for each in times)))
        return Comparison(title, results, "Milliseconds", less_is_better=True, work="save")

    subject = "a checkpoint of ResNet-50 and its momenta (205 MB)"
    return [
        compare(f"Training's pause for {subject}", "pause", {_DEFAULT: 4, _KEPT: 4, _TORCH_SAVE: None}),
        compare(f"Until {subject} is durable", "durable", {_TORCH_SAVE: 0.667, _DEFAULT: None, _KEPT: None}),
    ]
