"""Hugging Face's `Trainer`: a loader in place of each `DataLoader` that it would make."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import RandomSampler, SequentialSampler

from ...stages import Loader
from ._accelerate import Prepared
from ._batches import Foreign
from ._gathering import everyones

_STATE_FILE = "headrace_loader.pt"
_ITEMS = "num_items_in_batch"
_GROUPED_EVALUATION = ("LengthGroupedSampler", False)


class _Training(Prepared):
    """The trainer takes all the batches of an optimizer step before it trains on the first."""

    #: Whether it stands where a checkpoint's state put it.
    resumed = False

    def done_with_batch(self) -> None:
        """`training_step` takes the receipts."""

    def resume(self, state: dict[str, Any]) -> None:
        try:
            self.load_state_dict(state)
        except ValueError as error:
            error.add_note("With ignore_data_skip=True, the trainer keeps the weights and begins an epoch.")
            raise
        self.resumed = True

    def set_epoch(self, epoch: int) -> None:
        # The trainer counts a stream's epochs from 0 again after a resume.
        if self.is_stream:
            return
        wanted, stands = (epoch, self.skips or 0), (self.loader.epoch, self.loader.step)
        if self.resumed and wanted != stands:
            raise ValueError(
                f"the checkpoint was saved at epoch and batch {stands}, but the trainer counts {wanted}, so "
                "samples would be repeated or missed. Restore gradient_accumulation_steps and the number of "
                "processes, or pass ignore_data_skip=True to begin the epoch anew."
            )
        self.resumed = False
        self.loader.set_epoch(epoch)


class AdaptedTrainer(Foreign):  # type: ignore[misc]
    """Mixed into a `transformers.Trainer`."""

    loader_options: dict[str, Any]
    #: The training batches that were made last.
    _training: _Training | None = None
    #: The folder whose loader's state training goes on from.
    _checkpoint: str | None = None
    #: Where the batch in hand is from, and in training its weight.
    _in_use: Prepared | None = None
    _weight = 1.0
    #: Whether the latest loss was divided by the items of all ranks, which weighs the ranks already.
    _weighed = False
    #: Whether the loss does that when it is given their count. None until it has been tried.
    _divides: bool | None = None

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[Any], Any] | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> Loader:
        if isinstance(dataset, Loader):
            return dataset
        args, collate, options = self.args, self.data_collator, self.loader_options if is_training else {}
        if "order" not in options and "shuffle" not in options:
            options = {"shuffle": _shuffles(sampler_fn and sampler_fn(dataset), is_training), **options}
        if any(kind.__module__ == "datasets.arrow_dataset" for kind in type(dataset).__mro__):
            dataset = self._remove_unused_columns(dataset, description=description)
        else:
            collate = self._get_collator_with_removed_columns(collate, description=description)
        seed = args.seed if args.data_seed is None else args.data_seed
        settings = {"collate_fn": collate, "seed": seed, "drop_last": args.dataloader_drop_last}
        return Loader(dataset, batch_size * self._replicas(), **settings | options)

    def _replicas(self) -> int:
        own = self._train_batch_size * self.args.gradient_accumulation_steps
        return int(self.get_total_train_batch_size(self.args) // own)

    def _prepared(self, kind: type[Prepared], loader: Any, per_device: int) -> Any:
        """A subclass may have made a `Loader` itself, or something else."""
        if not isinstance(loader, Loader):
            return loader
        batches = kind(loader, self.accelerator, self._replicas())
        if loader.batch_size != per_device * (ranks := batches.core.ranks.size):
            raise ValueError(
                f"the Loader's batch_size is {loader.batch_size}, over all ranks, and the trainer counts "
                f"{per_device} on each of {ranks}. Change one of them, or pass the dataset itself."
            )
        if kind is Prepared and batches.core.options.shuffle and not batches.in_order:
            raise ValueError("the Loader would give predictions in a random order. Pass it shuffle=False.")
        return batches

    def get_train_dataloader(self) -> Any:
        batches = self._prepared(_Training, super().get_train_dataloader(), self._train_batch_size)
        self._training = batches if isinstance(batches, _Training) else None
        return batches

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        return self._prepared(Prepared, super().get_eval_dataloader(eval_dataset), self.args.eval_batch_size)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._prepared(Prepared, super().get_test_dataloader(test_dataset), self.args.eval_batch_size)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, _Training):
            return super().get_resumed_dataloader(dataloader, num_batches)
        dataloader.skips = None if dataloader.is_stream and dataloader.resumed else num_batches
        return dataloader

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if isinstance(batches := self.callback_handler.train_dataloader, _Training) and self.args.should_save:
            torch.save(batches.state_dict(), Path(output_dir, _STATE_FILE))

    def _inner_training_loop(self, *arguments: Any, **named: Any) -> Any:
        self._checkpoint = None if self.args.ignore_data_skip else named.get("resume_from_checkpoint")
        return super()._inner_training_loop(*arguments, **named)

    # The trainer works out its place and its end from its count of steps, as if each epoch had as many.

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        epochs, per_epoch, *others, steps = super().set_initial_training_values(args, dataloader)
        if self._training and self._checkpoint and (file := Path(self._checkpoint, _STATE_FILE)).exists():
            self._training.resume(torch.load(file))
            if (batches := self._training).resized:
                done = json.loads(file.with_name("trainer_state.json").read_bytes())["global_step"]
                left = math.ceil((batches.core.steps_now - batches.step) / args.gradient_accumulation_steps)
                ahead = done + left - (batches.epoch + 1) * per_epoch
                if args.max_steps > 0:
                    epochs = math.ceil((steps - ahead) / per_epoch)
                else:
                    steps += ahead
        return epochs, per_epoch, *others, steps

    def _init_training_state(self, *arguments: Any, **named: Any) -> Any:
        counted, batches = super()._init_training_state(*arguments, **named), self._training
        if not (batches and batches.resumed and batches.resized):
            return counted
        # A place within an optimizer step is refused by `set_epoch`.
        return batches.epoch, batches.step - batches.step % self.args.gradient_accumulation_steps

    def _run_epoch(self, **named: Any) -> Any:
        if (batches := self._training) and batches.resized and batches.epoch == named["epoch"]:
            named["steps_in_epoch"] = steps = batches.core.steps_now
            named["num_update_steps_per_epoch"] = math.ceil(steps / self.args.gradient_accumulation_steps)
        return super()._run_epoch(**named)

    def training_step(self, *arguments: Any, **named: Any) -> Any:
        if isinstance(batches := self.callback_handler.train_dataloader, _Training):
            self._in_use, self._weight = batches, batches.receipts.popleft().weight
        try:
            return super().training_step(*arguments, **named)
        finally:
            self._in_use, self._weight = None, 1.0

    def compute_loss(self, model: Any, inputs: Any, *arguments: Any, **named: Any) -> Any:
        batches = self._in_use
        shared = batches is not None and batches.core.ranks.size > 1
        self._weighed = shared and self.args.average_tokens_across_devices and named.get(_ITEMS) is not None
        if batches and self._weighed and self._divides is None:
            self._divides = all(everyones(batches, _divides_by_items(super().compute_loss, model, inputs)))
        if self._weighed and not self._divides:  # the trainer would multiply its mean by the ranks
            self._weighed, named[_ITEMS] = False, None
        result = super().compute_loss(model, inputs, *arguments, **named)
        if self._weighed or self._weight == 1:
            return result
        return (result[0] * self._weight, *result[1:]) if isinstance(result, tuple) else result * self._weight

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **named: Any) -> Any:
        if isinstance(dataloader, Prepared):
            self._in_use, self.gather_function = dataloader, dataloader.gather
        try:
            return super().evaluation_loop(dataloader, *arguments, **named)
        finally:
            self._in_use = None

    def prediction_step(self, *arguments: Any, **named: Any) -> Any:
        self._weighed = False
        loss, *rest = super().prediction_step(*arguments, **named)
        if self._in_use and self._weighed:
            loss = torch.stack(everyones(self._in_use, loss)).mean()
        return loss, *rest


def _divides_by_items(compute_loss: Callable[..., Any], model: torch.nn.Module, inputs: Any) -> bool:
    """The trainer assumes it of any model that takes `**kwargs`, though many classifiers ignore the count."""
    training = model.training
    with torch.no_grad():
        loss = compute_loss(model.eval(), dict(inputs), **{_ITEMS: torch.tensor(torch.nan)})
    model.train(training)
    torch.clear_autocast_cache()  # it holds weights without gradients
    return bool(loss.isnan().any())


def _shuffles(sampler: Any, is_training: bool) -> bool:
    kind = type(sampler)
    if kind is RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source):
        return is_training
    # Grouping an evaluation by length changes only its speed, and the order of its predictions.
    if sampler is None or kind is SequentialSampler or (kind.__name__, is_training) == _GROUPED_EVALUATION:
        return False
    raise ValueError(
        f"the trainer would draw samples with a {kind.__name__}, and a Loader would ignore that. Pass adapt "
        "an order=, such as ByLength(...) or Weighted(...), or give the trainer a Loader as its dataset."
    )
