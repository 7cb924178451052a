"""Accelerate: `prepare` takes a loader, and the calls that depend on a prepared one know of it."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch

from ...stages import Loader
from ...stages._internal import map_tensors
from ._batches import Batches, Foreign
from ._gathering import gathered

_STATES_FILE = "headrace_loaders.pt"


class Prepared(Batches):
    """Tells the accelerator of its loops, as a prepared `DataLoader` does. No batch is taken ahead."""

    #: No samples were added to the last batch.
    remainder = -1

    def __init__(self, loader: Loader, accelerator: Any, replicas: int, *, placed: bool = True) -> None:
        super().__init__(loader, replicas, accelerator.device if placed else None)
        self._loops = accelerator.gradient_state
        self.end_of_dataloader = False
        #: Whether its position is saved. An evaluation that was cut short must begin anew after a resume.
        self.trains = False
        #: The batches that the next loop leaves out.
        self.skips: int | None = None

    def __iter__(self) -> Iterator[Any]:
        loader, skips, self.skips = self.loader, self.skips, None
        if skips is not None and skips != loader.step:
            if self.resized:
                raise ValueError(
                    f"skip_first_batches was given {skips}, but the batch size has changed and the loader "
                    f"stands at batch {loader.step}, so samples would be repeated or missed. Leave that call "
                    "out, and take the epoch from loader.epoch."
                )
            whole = not self.is_stream and skips >= len(loader)
            loader.seek(loader.epoch, 0 if whole else skips)
            if whole:
                return
        if not self.is_stream and hasattr(loader.dataset, "set_epoch"):
            loader.dataset.set_epoch(loader.epoch)
        self.receipts.clear()
        self._loops.dataloader_references += [self]
        try:
            for batch in super().__iter__():
                self.end_of_dataloader, weight = self.receipts[-1].last, self.receipts[-1].weight
                if weight != 1 and isinstance(getattr(batch, "loss_scale", None), float):
                    batch.loss_scale = 1.0  # it is applied for the script, which may apply it too
                yield batch
                self.done_with_batch()
        finally:
            references = self._loops.dataloader_references
            references.remove(self)
            self._loops.dataloader_references = references

    def done_with_batch(self) -> None:
        self.receipts.clear()

    def gather(self, value: Any) -> Any:
        whole = gathered(self, self.receipts[-1] if self.receipts else None, value)
        return map_tensors(lambda tensor: tensor.to(self.device), whole) if self.device else whole


class _Positions:
    """What `save_state` holds of the loaders that train, by the order in which they were prepared."""

    def __init__(self, accelerator: Any) -> None:
        self._prepared: WeakValueDictionary[int, Prepared] = WeakValueDictionary()
        self._numbers = count()
        config = accelerator.project_configuration
        self._writes = (
            accelerator.is_local_main_process if config.save_on_each_node else accelerator.is_main_process
        )
        accelerator.register_save_state_pre_hook(self._save)
        accelerator.register_load_state_pre_hook(self._load)

    def add(self, batches: Prepared) -> None:
        self._prepared[next(self._numbers)] = batches

    def _save(self, models: object, weights: object, folder: str) -> None:
        if self._writes:
            states = {number: x.state_dict() for number, x in self._prepared.items() if x.trains}
            torch.save(states, Path(folder, _STATES_FILE))

    def _load(self, models: object, folder: str) -> None:
        file = Path(folder, _STATES_FILE)
        for number, state in (torch.load(file) if file.exists() else {}).items():
            if (batches := self._prepared.get(number)) is None:
                raise ValueError(
                    f"{folder} has the position of loader {number + 1} of those prepared, and there is none "
                    "such now, so its epoch would begin anew. Prepare the loaders as before, then load."
                )
            batches.load_state_dict(state)
            batches.trains = True


class AdaptedAccelerator(Foreign):  # type: ignore[misc]
    """Mixed into an `Accelerator`."""

    #: The loader that was prepared last.
    _prepared: Prepared | None = None
    _positions: _Positions | None = None
    _has_scheduler = False

    def prepare(self, *objects: Any, device_placement: list[bool] | None = None) -> Any:
        results = super().prepare(*objects, device_placement=device_placement)
        results = list(results) if len(objects) > 1 else [results]
        for place, result in enumerate(results):
            if isinstance(result, Loader):
                results[place] = self.prepare_data_loader(
                    result, device_placement[place] if device_placement else None
                )
            self._has_scheduler |= getattr(result, "step_with_optimizer", False)
        if self._prepared and self._has_scheduler and self.num_processes > 1 and not self.split_batches:
            raise ValueError(
                f"Accelerate would step the scheduler {self.num_processes} times in each step, as if it had "
                "divided the loader's length, and end the schedule early. Count the schedule in optimizer "
                "steps, and give Accelerator dataloader_config=DataLoaderConfiguration(split_batches=True)."
            )
        return tuple(results) if len(objects) > 1 else results[0]

    def prepare_data_loader(
        self, data_loader: Any, device_placement: bool | None = None, *more: Any, **named: Any
    ) -> Any:
        if not isinstance(data_loader, Loader):
            return super().prepare_data_loader(data_loader, device_placement, *more, **named)
        parallelism = getattr(self, "parallelism_config", None)
        replicas = parallelism.data_parallel_size if parallelism else self.num_processes
        placed = self.device_placement if device_placement is None else device_placement
        self._prepared = batches = Prepared(data_loader, self, replicas, placed=placed)
        self._positions = self._positions or _Positions(self)
        self._positions.add(batches)
        return batches

    def backward(self, loss: Any, **options: Any) -> None:
        if isinstance(batches := self.gradient_state.active_dataloader, Prepared) and batches.receipts:
            batches.trains, weight = True, batches.receipts[-1].weight
            loss = loss if weight == 1 else loss * weight
        super().backward(loss, **options)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        batches = self.gradient_state.active_dataloader
        if isinstance(batches, Prepared):
            return batches.gather(input_data)
        if batches is None and self._prepared:  # after a loop, with results of any lengths
            return map_tensors(lambda x: x.to(self.device), gathered(self._prepared, None, input_data))
        return super().gather_for_metrics(input_data, use_gather_object)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        if not isinstance(dataloader, Prepared):
            return super().skip_first_batches(dataloader, num_batches)
        dataloader.skips = num_batches
        return dataloader
