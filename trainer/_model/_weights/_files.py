"""Reading named tensors from a checkpoint, a safetensors file or a torch file. Nothing is written or run."""

import logging
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ....store._internal import Damage, Saved, Stored, checkpoint_names, read_checkpoint, usable_memory
from ..._checks import some

logger = logging.getLogger("headrace.trainer")

#: Where training scripts keep the module's state in a larger dict.
_NESTS = ("state_dict", "model", "model_state_dict", "model_state", "module", "net")

#: Where the objects come from whose state is a tuple.
_ODD_STATES = ("numpy.", "functools.", "random.", "torch._C.")

#: A tensor with a stride of 0 may be this much larger than its bytes in the file.
_MOST_EXPANDED_BYTES = 1 << 28
_MOST_NESTS = 16

#: A checkpoint's parameters stay on disk until the layout asks for its parts of them.
Values = torch.Tensor | Stored

_SAVE_AGAIN = (
    "If you trust the file, read it with torch.load(path, weights_only=False), and save the module's "
    "state_dict() alone with torch.save."
)


def read_tensors(path: Path, key: str | None, own_name: str) -> tuple[Path, dict[str, Values]]:
    """What was read, and its tensors. `key` picks a checkpoint's model, or an entry of a torch file."""
    if not path.exists():
        raise FileNotFoundError(f"{str(path)!r} does not exist, so no weights were loaded. Check the path.")
    if path.is_dir():
        saved = _read_folder(path)
        try:
            path, state = saved.path, _model_state(saved, key, own_name)
        except (LookupError, TypeError) as error:
            raise ValueError(
                f"{str(saved.path)!r} is not a checkpoint of a trainer's models, so no weights were loaded. "
                "Pass one from a run folder's checkpoints/ or best/."
            ) from error
    else:
        _check_file(path)
        state = _unnested(path, _read_file(path), key)
    tensors = {name: x for name, x in state.items() if isinstance(name, str) and isinstance(x, Values)}
    for name, x in tensors.items():
        if isinstance(x, Stored) or x.layout is not torch.strided:
            continue
        if x.nbytes > x.untyped_storage().nbytes() + _MOST_EXPANDED_BYTES:
            raise ValueError(
                f"{name!r:.80} in {str(path)!r} claims {x.nbytes:,} bytes that the file does not hold, so no "
                "weights were loaded. Save it again from contiguous tensors."
            )
    return path, tensors


def _check_file(path: Path) -> None:
    if not path.is_file():
        raise ValueError(f"{str(path)!r} is a pipe or a device, so no weights were loaded. Pass a file.")
    size = path.stat().st_size
    with suppress(zipfile.BadZipFile, ValueError, NotImplementedError), zipfile.ZipFile(path) as archive:
        size = max(size, sum(member.file_size for member in archive.infolist()))
    if size > (memory := usable_memory()):
        raise ValueError(
            f"{str(path)!r} claims {size:,} bytes, more than this machine gives the job ({memory:,}), so no "
            "weights were loaded. Save only the tensors that you need, or ask for more memory."
        )


def _read_file(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_stand_ins(path)), path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # a damaged pickle can raise almost anything
        raise ValueError(
            f"{str(path)!r} is damaged, is neither a torch file nor a .safetensors file, or cannot be read "
            f"without running code, so no weights were loaded. {_SAVE_AGAIN}"
        ) from error


class _AsDict:
    """Stands in for a class whose code must not run. Many are dicts, and torch fills only plain ones."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


class _Skipped:
    """Stands in for one whose state is not a dict."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _stand_ins(path: Path) -> list[Any]:
    """One for each class and function that the file names and torch does not know to be harmless."""
    if not zipfile.is_zipfile(path):  # torch cannot list those of its old format
        return []
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    return [(_Skipped if name.startswith(_ODD_STATES) else _AsDict, name) for name in names]


def _unnested(path: Path, state: Any, key: str | None, depth: int = 0) -> Mapping[Any, Any]:
    if depth > _MOST_NESTS:
        raise ValueError(f"{str(path)!r} holds dicts nested without end, and no weights. Pass another file.")
    if hasattr(state, "_modules"):
        raise ValueError(
            f"{str(path)!r} holds a whole module, which cannot be read without running code, so no weights "
            f"were loaded. {_SAVE_AGAIN}"
        )
    if not isinstance(state, Mapping):
        raise ValueError(
            f"{str(path)!r} holds a {type(state).__name__}, which has no names. Save a dict of tensors, such "
            "as module.state_dict()."
        )
    nested = [name for name, value in state.items() if isinstance(value, Mapping)]
    usual = [name for name in nested if name in _NESTS]
    if key is None and not usual and any(isinstance(x, torch.Tensor) for x in state.values()):
        return state
    if key is None and len(usual) == 1:
        return _unnested(path, state[usual[0]], None, depth + 1)
    if key not in nested:
        raise ValueError(
            f"Cannot tell where the weights are in {str(path)!r}{'' if key is None else f' from key={key!r}'}"
            f", whose dicts are: {some(nested)}. Pass key= to choose, or none for a bare state dict."
        )
    return _unnested(path, state[key], None, depth + 1)


def _read_folder(path: Path) -> Saved:
    """A checkpoint, or the newest sound one of a run folder or a folder of checkpoints."""
    inner = path / "checkpoints"
    if (path / "zarr.json").exists():
        candidates = [path]
    else:
        candidates = [entry.path for entry in checkpoint_names.complete(inner if inner.is_dir() else path)]
    if not candidates:
        raise FileNotFoundError(
            f"{str(path)!r} holds no checkpoint, so no weights were loaded. Pass a run folder (of a "
            "tournament, one trainer's), a checkpoint, or a file."
        )
    while True:
        newest = candidates.pop()
        try:
            return read_checkpoint(newest, rank=0, ranks=0, lazily=True)  # no rank's own part is needed
        except Damage as damage:
            if not candidates:
                raise ValueError(
                    f"{str(newest)!r} is damaged or not a checkpoint ({damage}), so no weights were loaded. "
                    "Pass another."
                ) from None
            logger.warning("%s is damaged (%s), so the one before is loaded.", newest, damage)


def _model_state(saved: Saved, key: str | None, own_name: str) -> Mapping[str, Any]:
    models = saved.replicated["models"]
    name = key or (next(iter(models)) if len(models) == 1 else own_name)
    if name not in models:
        raise ValueError(
            f"{str(saved.path)!r} has no model named {name!r}, only {some(models)}. Choose with key=."
        )
    return {**models[name]["parameters"], **saved.leading["models"][name]["buffers"]}
