"""Refusing another project's trainer where it would go silently wrong without `headrace.trainer.adapt`.

No trainer announces itself to an iterable, so it is known by the module that begins the loop. Under
Accelerate that is the user's, so it is known by the state that all accelerators share.
"""

import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

from ._core import Core
from ._indexed import IndexedSource

_LIGHTNING = ("lightning.pytorch.utilities.combined_loader", "pytorch_lightning.utilities.combined_loader")
_HUGGING_FACE = "transformers.trainer"
#: Set by `adapt`. From then on, a loader that a script has not prepared is its own affair.
adapted = threading.Event()


def refusal(core: Core, caller: FrameType) -> Iterator[Any] | None:
    """A loop that raises, if one is called for. Lightning's teardown would hide an error from `iter`."""
    if (module := caller.f_globals.get("__name__")) in _LIGHTNING:
        name, fault = "Lightning", _under_lightning(core, caller) or _uneven(core)
    elif module == _HUGGING_FACE:
        name, fault = "Hugging Face's Trainer", _under_hugging_face(core, caller) or _uneven(core)
    else:
        name, fault = "Accelerate", _under_accelerate(core)

    def refuse() -> NoReturn:
        it = "accelerator" if name == "Accelerate" else "trainer"
        raise RuntimeError(
            f"{name} {fault}. Add `{it} = adapt({it})` before its first call, with adapt from "
            "headrace.trainer."
        )

    return iter(refuse, None) if fault else None


def _under_accelerate(core: Core) -> str | None:
    state = sys.modules.get("accelerate.state")
    if state and core.ranks.size > 1 and state.is_initialized() and not adapted.is_set():
        return (
            f"does not prepare a Loader, so on {core.ranks.size} ranks its schedulers would run too fast, "
            "and its gradients and gathered metrics would be wrong"
        )
    return None


def _under_lightning(core: Core, caller: FrameType | None) -> str | None:
    if core.steps is None:
        return "reads a stream one batch ahead, so a resume would miss that batch"
    if core.steps_now != core.steps:
        return "miscounts an epoch in which the batch size has changed, and would miss samples"
    while caller:
        name = caller.f_code.co_name
        owner: Any = name in ("estimated_stepping_batches", "setup_data") and caller.f_locals.get("self")
        if name == "estimated_stepping_batches" and getattr(owner, "ckpt_path", None):
            return "restores no loader once estimated_stepping_batches is read, so samples would be repeated"
        epochs = name == "setup_data" and getattr(owner, "epoch_progress", None)
        if epochs and owner.restarting and epochs.total.processed >= epochs.total.started:
            return "miscounts epochs when it resumes at one's end under max_steps, and would miss samples"
        if epochs and _saves_at_any_moment(owner.trainer):
            return (
                "may save in the middle of a batch, at an exception or at Slurm's signal, and a resume would "
                "miss that batch"
            )
        caller = caller.f_back
    return None


def _saves_at_any_moment(trainer: Any) -> bool:
    kinds = {kind.__name__ for callback in trainer.callbacks for kind in type(callback).__mro__}
    return (
        "OnExceptionCheckpoint" in kinds
        or any(getattr(callback, "save_on_exception", False) for callback in trainer.callbacks)
        or getattr(trainer._accelerator_connector.cluster_environment, "auto_requeue", False)
    )


def _under_hugging_face(core: Core, caller: FrameType) -> str | None:
    if core.ranks.size > 1 and caller.f_code.co_name == "evaluation_loop":
        return f"would gather the predictions of {core.ranks.size} ranks out of order"
    return None


def _uneven(core: Core) -> str | None:
    source, ranks = core.source, core.ranks.size
    if ranks == 1:
        return None
    if not isinstance(source, IndexedSource) or core.options.skip_bad:
        batch = "a stream or skip_bad may give them unequal shares"
    elif uneven := [x for x in map(source.schedule.size, (0, source.schedule.steps - 1)) if x % ranks]:
        batch = f"a batch of {uneven[0]} does not divide among them"
    else:
        return None
    return f"weighs its {ranks} ranks alike, and {batch}, so gradients and metrics would be wrong"
