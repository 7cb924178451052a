"""A model in forms that are used without Headrace."""

import copy
import logging
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from ...stages._internal import require
from ...store._internal import sync_folder
from .._layouts._layout import Layout
from ._onnx import write_onnx


def export(layout: Layout, path: Path, example: Any, *, is_ahead: bool) -> None:
    """All ranks call this together. It returns on each once the file is there, or raises on each."""
    suffix = path.suffix.lower()
    _check_request(path, example)
    if lazy := [name for name, tensor in layout.outline().items() if is_lazy(tensor)]:
        raise ValueError(f"{lazy[0]!r} is lazy and has no values to export yet. Call the module once first.")
    if is_ahead:
        kept = layout.team.by_leader("looking for an earlier export", path.exists)
        outcome = "is kept as it is; remove it to export" if kept else "is written with"
        message = "%s %s weights that may be from after the call of train that was skipped."
        layout.team.log(logging.WARNING, message, path, outcome)
        if kept:
            return

    def publish(write: Callable[[Path], None]) -> None:
        layout.team.by_leader(f"exporting {layout.parts.name!r}", lambda: _write_whole(path, write))

    if suffix == ".onnx":
        for library in ("onnx", "onnxscript"):
            if find_spec(library) is None:  # importing takes seconds, and only rank 0 needs to
                require(library, extra="onnx", needed_by="ONNX export")
        with layout.whole_module() as module:
            publish(lambda draft: write_onnx(module, example, draft))
    else:
        state = layout.module_state()
        publish(lambda draft: _STATE_WRITERS[suffix](state, draft))


def _check_request(path: Path, example: Any) -> None:
    suffix = path.suffix.lower()
    if suffix != ".onnx" and suffix not in _STATE_WRITERS:
        raise ValueError(
            f"{str(path)!r} does not end in a suffix that names a format, so nothing was exported. "
            "Use .onnx, .safetensors or .pt."
        )
    if suffix == ".onnx" and example is None:
        raise ValueError(
            "ONNX records what the module does with an input, and none was given. Pass "
            "example=loader.peek(), or the module's arguments as a tensor, a tuple or a dict."
        )


def _write_whole(path: Path, write: Callable[[Path], None]) -> None:
    """Write aside and rename, so that a failure or a kill leaves an earlier file as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".export-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        write(draft)
        # A large ONNX model has its weights in a second file, which must be there before the first.
        for file in sorted(draft.parent.iterdir(), key=lambda file: file == draft):
            sync_folder(file)
            file.replace(path.with_name(file.name))


def _write_torch(state: dict[str, Any], path: Path) -> None:
    plain = copy.copy(state)  # with the modules' version numbers, which torch attaches to it
    copies: dict[object, torch.Tensor] = {}
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            # Tied weights stay one tensor, and a view does not bring the rest of its storage along.
            same = name if value.is_sparse else (value.data_ptr(), value.dtype, value.shape, value.stride())
            if same not in copies:
                copies[same] = value.detach().to("cpu", copy=True)
            plain[name] = copies[same]
    with path.open("wb") as file:
        torch.save(plain, file)


def _write_safetensors(state: dict[str, Any], path: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    for name, value in state.items():
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            raise TypeError(f"{name!r} is not a dense tensor, so safetensors cannot hold it. Export to .pt.")
    # The format has no shared tensors, and `load_state_dict` wants a tied weight under each of its names.
    copies = {name: x.detach().to("cpu", copy=True).contiguous() for name, x in state.items()}
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(copies, path, metadata={"format": "pt"})
    except (SafetensorError, KeyError) as error:
        raise RuntimeError(f"safetensors could not write {path.name}: {error}. Try .pt.") from error
    path.chmod(mode)  # the library's own temporary file is for its owner only


_STATE_WRITERS = {".pt": _write_torch, ".pth": _write_torch, ".safetensors": _write_safetensors}
