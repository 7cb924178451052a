"""Lightning: a callback that wraps the loaders which its trainer is given, and follows their batches."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from statistics import fmean
from typing import Any

import torch

from ...stages import Loader
from ...stages._internal import Batch
from ._batches import Batches, Receipt
from ._gathering import gathered


class _Batches(Batches):
    """Lightning takes a stream's batches one ahead, and the first before it has set the epoch."""

    def __init__(self, loader: Loader, replicas: int, device: torch.device, *, trains: bool) -> None:
        super().__init__(loader, replicas, device)
        self.keeps_states = trains
        #: The state after the last batch that was trained on.
        self.state = loader.state_dict()
        #: How many epochs Lightning has counted twice.
        self.lag = 0
        #: For a stream, the epoch of the next loop.
        self._epoch: int | None = None

    @property
    def sampler(self) -> "_Batches":
        return self

    batch_sampler = None

    def set_epoch(self, epoch: int) -> None:
        if self.is_stream:
            self._epoch = epoch - self.lag
        else:
            self.loader.set_epoch(epoch - self.lag)

    def __iter__(self) -> Iterator[Any]:
        loader, epoch, self._epoch = self.loader, self._epoch, None
        if self.is_stream and self.keeps_states:
            if self.receipts and self.core.source.rewinds:  # a batch was taken ahead, and not trained on
                loader.load_state_dict(self.state)
            if epoch is not None:
                loader.set_epoch(epoch)
        elif self.is_stream:  # it would go on from where a sanity check left it
            loader.seek(loader.epoch if epoch is None else epoch, 0)
        self.receipts.clear()
        yield from super().__iter__()

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.state = dict(state)


class _Hooks:
    """The methods of a Lightning `Callback`, whose class is not known until there is a trainer."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._training: list[_Batches] = []
        #: The epochs that Lightning has counted twice, and whether it has counted the latest.
        self._lag, self._ended = 0, False
        self._to_load: list[dict[str, Any]] = []
        #: How many receipts each training loader has beyond the batch in use.
        self._ahead: list[int] = []
        #: For each loader of a prediction, the batches that are done.
        self._predicted: dict[int, list[Receipt]] = {}
        self._strategy: Any = None
        self._fits = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _callback, (self._package,)

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        strategy, self._fits = trainer.strategy, stage == "fit"
        if strategy is not self._strategy:
            self._strategy = strategy
            strategy.process_dataloader = partial(self._wrap, trainer, strategy.process_dataloader)
            strategy.reduce = _Reduce(strategy.reduce)

    def _wrap(self, trainer: Any, process: Callable[[Any], Any], loader: Any) -> Any:
        if isinstance(loader, _Batches):  # in a CombinedLoader that is used again
            loader = loader.loader
        if isinstance(loader, Loader):
            replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
            loader = _Batches(loader, replicas, trainer.strategy.root_device, trains=trainer.training)
            if trainer.predicting and loader.core.options.shuffle and not loader.in_order:
                raise ValueError(
                    "the Loader would give predictions in a random order. Pass it shuffle=False."
                )
            loader.lag = self._lag * trainer.training
            if trainer.training and self._to_load:
                _resume(trainer, loader, self._to_load.pop(0))
        return process(loader)

    # Lightning restores no loader at an epoch's end, nor once `estimated_stepping_batches` has been read.

    def state_dict(self) -> dict[str, Any]:
        states = [batches.state for batches in self._training]
        return {"loaders": states, "lag": self._lag, "ended": self._ended} if states else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._fits:  # Lightning also restores callbacks for an evaluation of a checkpoint
            self._to_load, self._lag, self._ended = list(state["loaders"]), state["lag"], state["ended"]

    def on_train_start(self, trainer: Any, module: Any) -> None:
        # Under max_steps, it goes on with the epoch whose end it saved, and gives that the next number.
        self._lag += self._ended and trainer.fit_loop.restarting
        self.on_train_epoch_start(trainer, module)
        for batches, state in zip(self._training, self._to_load, strict=False):  # if they were made earlier
            _resume(trainer, batches, state)
        self._to_load = []
        _recount(trainer, self._training)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._training = [x for x in _flattened(trainer.train_dataloader) if isinstance(x, _Batches)]
        for batches in self._training:
            batches.lag = self._lag
        self._ended = False

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._ended = True

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        self._ahead = [max(0, len(batches.receipts) - 1) for batches in self._training]
        if isinstance(batches := trainer.train_dataloader, _Batches) and batches.receipts:
            _label(batch, batches.receipts[0])

    def on_before_backward(self, trainer: Any, module: Any, loss: torch.Tensor) -> None:
        weights = [batches.receipts[0].weight for batches in self._training if batches.receipts]
        if weights and (weight := fmean(weights)) != 1:
            # A loss may be sent backward twice.
            def weigh(gradient: torch.Tensor) -> torch.Tensor:
                handle.remove()
                return gradient * weight

            handle = loss.register_hook(weigh)  # type: ignore[no-untyped-call]

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        for batches, ahead in zip(self._training, self._ahead, strict=True):
            while len(batches.receipts) > ahead:
                batches.state = batches.receipts.popleft().state or batches.state

    def on_validation_batch_start(
        self, trainer: Any, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        _take(trainer.val_dataloaders, dataloader_idx, batch)

    def on_test_batch_start(
        self, trainer: Any, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        _take(trainer.test_dataloaders, dataloader_idx, batch)

    def on_predict_start(self, trainer: Any, module: Any) -> None:
        self._predicted = {}

    def on_predict_batch_start(
        self, trainer: Any, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if receipt := _take(trainer.predict_dataloaders, dataloader_idx, batch):
            self._predicted.setdefault(dataloader_idx, []).append(receipt)

    def on_predict_end(self, trainer: Any, module: Any) -> None:
        """Writers have had this rank's own. What `predict` is about to return becomes that of all ranks."""
        loaders, loop = _flattened(trainer.predict_dataloaders), trainer.predict_loop
        for number, receipts in self._predicted.items():
            if loop.return_predictions and (batches := loaders[number]).core.ranks.size > 1:
                own = loop.predictions if len(loaders) == 1 else loop.predictions[number]
                own[:] = [gathered(batches, *pair) for pair in zip(receipts, own, strict=True)]


def add_callback(trainer: Any, package: str) -> None:
    # It comes first, so that a batch counts as finished in any checkpoint that another callback saves.
    if not any(isinstance(callback, _Hooks) for callback in trainer.callbacks):
        trainer.callbacks.insert(0, _callback(package))


def _callback(package: str) -> Any:
    return type("Headrace", (_Hooks, import_module(package).Callback), {})(package)


class _Reduce:
    """`log(sync_dist=True)` divides by the ranks' mean count of samples, which Lightning rounds down.

    It is no `partial`, since Lightning would take that apart and make a deep copy of the strategy.
    """

    def __init__(self, reduce: Callable[..., Any]) -> None:
        self._reduce = reduce

    def __call__(self, tensor: Any, *arguments: Any, **named: Any) -> Any:
        if named.get("reduce_op") == "mean" and getattr(tensor, "dtype", None) == torch.int64:
            tensor = tensor.float()
        return self._reduce(tensor, *arguments, **named)


def _resume(trainer: Any, batches: _Batches, state: Mapping[str, Any]) -> None:
    # Between two epochs, a run may go on with another order or dataset, but not with a split drawn anew.
    same_length = state["samples"] == batches.state["samples"]
    if "subsets" in state and same_length and not trainer.reload_dataloaders_every_n_epochs:
        batches.load_state_dict(batches.state | {"subsets": state["subsets"]})
    same_mixture = "mixture" in state and state["order"] == batches.state["order"]  # it spans the epochs
    with suppress(*[ValueError] * (not (state["step"] or batches.is_stream or same_mixture))):
        batches.load_state_dict(state)


def _recount(trainer: Any, loaders: list[_Batches]) -> None:
    """Lightning ends an epoch by its own count. After a change of batch size, move that to what is left."""
    counts, total = trainer.fit_loop.epoch_loop.batch_progress.current, trainer.num_training_batches
    for batches in loaders:
        if batches.resized and len(batches) == total and counts.processed:
            left = batches.step and batches.core.steps_now - batches.step
            shift = total - left - counts.processed
            for name in ("ready", "started", "processed", "completed"):
                setattr(counts, name, getattr(counts, name) + shift)


def _flattened(loaders: Any) -> list[Any]:
    if isinstance(loaders, Mapping):
        loaders = list(loaders.values())
    return (
        [x for part in loaders for x in _flattened(part)] if isinstance(loaders, list | tuple) else [loaders]
    )


def _take(loaders: Any, number: int, batch: Any) -> Receipt | None:
    """The receipt of a batch of an evaluation."""
    batches = _flattened(loaders)[number]
    if not (isinstance(batches, _Batches) and batches.receipts):
        return None
    _label(batch, receipt := batches.receipts.popleft())
    return receipt


def _label(batch: Any, receipt: Receipt) -> None:
    """Give a batch that Lightning has rebuilt its attributes again. Its weight is applied for it."""
    if isinstance(batch, Batch) and not hasattr(batch, "global_size"):
        batch.indices, batch.epoch, batch.step, batch.global_size = receipt[:4]
    if hasattr(batch, "global_size"):
        batch.loss_scale = 1.0
