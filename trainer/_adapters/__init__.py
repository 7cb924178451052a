"""Loaders under other projects' trainers. None of those is imported until one is passed in.

_batches        a loader as all three get it
_gathering      the ranks' results for a batch, in its samples' order
_lightning, _accelerate, _hugging_face   one trainer each
"""

from typing import Any, TypeVar

from ...stages._internal import adapted
from ._accelerate import AdaptedAccelerator
from ._hugging_face import AdaptedTrainer
from ._lightning import add_callback

T = TypeVar("T")


def adapt(trainer: T, /, **options: Any) -> T:
    """Make Lightning's or Hugging Face's `Trainer`, or an `Accelerator`, exact with loaders, and return it.

    Each sample then counts once in gradients and metrics, and a resume goes on at the next batch.

    Args:
        options: Arguments for the `Loader` that is made of a Hugging Face `Trainer`'s `train_dataset`.
    """
    kinds = {f"{kind.__module__}.{kind.__name__}" for kind in type(trainer).__mro__}
    if "transformers.trainer.Trainer" in kinds:
        _mix_in(AdaptedTrainer, trainer).loader_options = options
    elif options:
        raise TypeError(f"adapt takes {', '.join(options)} only for Hugging Face. Pass that to your Loader.")
    elif "accelerate.accelerator.Accelerator" in kinds:
        _mix_in(AdaptedAccelerator, trainer)
    elif packages := [x for x in ("lightning.pytorch", "pytorch_lightning") if _LIGHTNING.format(x) in kinds]:
        add_callback(trainer, packages[0])
    else:
        raise TypeError(
            f"adapt got a {type(trainer).__name__}. Pass an instance of Lightning's Trainer, Hugging Face's "
            "Trainer or Accelerator; any other loop takes a Loader as it is."
        )
    adapted.set()
    return trainer


_LIGHTNING = "{}.trainer.trainer.Trainer"


def _mix_in(methods: type, instance: Any) -> Any:
    """Put `methods` before the instance's own class, which may be anybody's subclass."""
    if not isinstance(instance, methods):
        kind = instance.__class__
        instance.__class__ = type(kind.__name__, (methods, kind), {"__module__": kind.__module__})
    return instance
