"""What the script's thread is doing, as another thread sees it."""

import sys
import threading
import traceback
from types import FrameType

_LIBRARIES = {"headrace", "torch", "numpy", "trio", *sys.stdlib_module_names}
#: A wait in gloo or NCCL has no frame of its own, so it shows as one of these modules standing still.
_CALLERS_OF_TORCH = ("torch.distributed", "headrace.trainer._layouts._gradients")
_WAITS = {
    "headrace.pipeline._handoff": "waits for a batch",
    "headrace.store._checkpoints": "saves or loads a checkpoint",
    "headrace.store._samples._preload": "preloads samples",
}


def whereabouts() -> str:
    """A phrase to follow "it", with the innermost line of the user's own."""
    frames = _frames()
    doing = next((text for name, _ in frames for part, text in _WAITS.items() if name.startswith(part)), "is")
    own = (frame for name, frame in frames if name.partition(".")[0] not in _LIBRARIES)
    if (frame := next(own, frames[0][1] if frames else None)) is None:
        return "is exiting"
    return f"{doing} in {frame.f_code.co_name}, at line {frame.f_lineno} of {frame.f_code.co_filename!r}"


def in_torch_distributed() -> bool:
    return any(name.startswith(_CALLERS_OF_TORCH) for name, _ in _frames()[:2])


def _frames() -> list[tuple[str, FrameType]]:
    """The innermost first, each with its module's name."""
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    stack = traceback.walk_stack(innermost) if innermost else ()
    return [(str(frame.f_globals.get("__name__")), frame) for frame, _ in stack]
