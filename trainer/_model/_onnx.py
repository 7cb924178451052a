"""A module as an ONNX graph that takes batches of any size."""

import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ...stages import Batch
from ...stages._internal import fields_by_name
from .._layouts._parts import eval_mode

#: Positional and keyword arguments.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

#: Fields that a module may accept, to compute its loss, but that its later users will not have.
_TARGETS = ("labels", "responses")
_TALKATIVE_LOGGERS = ("torch.onnx", "onnxscript", "onnx_ir")


def write_onnx(module: torch.nn.Module, example: Any, path: Path) -> None:
    (args, kwargs), size = _prepared(module, _arguments(module, example))
    shapes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for value in tree_leaves((args, kwargs)):
        if _rows(value) == size:
            shapes[value] = {0: "batch"}
    with eval_mode(module), _quiet():
        try:
            program = torch.onnx.export(
                module,
                args,
                kwargs=kwargs,
                dynamic_shapes=shapes.dynamic_shapes(module, args, kwargs),  # type: ignore[no-untyped-call]
                optimize=False,  # it would fold and rename the weights, and runtimes optimize on loading
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            reason = " ".join(str(error.__cause__ or error).strip().splitlines()[:2]).rstrip(" .")
            raise RuntimeError(
                f"torch could not export the module to ONNX: {reason}. Check that the example is what its "
                "forward takes, and that it neither branches on values nor fixes the batch size (use "
                "x.shape[0], not len(x) or a number). Or export its weights to .safetensors."
            ) from error
        assert program is not None
        _name_outputs(program.model.graph)
        program.save(path)


def _arguments(module: torch.nn.Module, example: Any) -> Arguments:
    if isinstance(example, Batch):
        return _from_batch(module, example)
    if isinstance(example, Mapping):
        return (), dict(example)
    return (tuple(example) if isinstance(example, tuple) else (example,)), {}


def _from_batch(module: torch.nn.Module, batch: Any) -> Arguments:
    """The fields that `forward` names, or else the samples."""
    fields = fields_by_name(batch)
    parameters = inspect.signature(module.forward).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    required = [each.name for each in named if each.default is each.empty]
    optional = [each.name for each in named if each.name in fields and each.name not in _TARGETS]
    if (required or optional) and all(name in fields for name in required):
        return (), {name: fields[name] for name in required + optional}
    if "samples" in fields and len(required) <= 1:
        return (fields["samples"],), {}
    raise ValueError(
        f"The example is a batch with the fields {list(fields)}, and the module's forward needs {required}, "
        "so it is unclear what to give it. Pass its arguments as a tensor, a tuple or a dict."
    )


def _prepared(module: torch.nn.Module, arguments: Arguments) -> tuple[Arguments, int]:
    """Copies on the module's device, and their batch size, which is that of the first tensor."""
    size = next(filter(None, map(_rows, tree_leaves(arguments))), None)
    if size is None:
        raise ValueError("The example holds no tensor with samples along its first axis. Pass one that does.")
    device = next((each.device for each in chain(module.parameters(), module.buffers())), None)

    def prepare(tensor: torch.Tensor) -> torch.Tensor:
        # The exporter takes a length of 1 for a constant, and one tensor that is given twice for one input.
        tensor = torch.cat([tensor, tensor]) if _rows(tensor) == size == 1 else tensor
        return tensor.detach().to(device, copy=True).contiguous()

    return tree_map_only(torch.Tensor, prepare, arguments), max(size, 2)


def _rows(value: Any) -> int | None:
    return len(value) if isinstance(value, torch.Tensor) and value.ndim else None


def _name_outputs(graph: Any) -> None:
    """They are named after their last operation, which changes with the module."""
    taken = {value.name for value in graph.inputs} | set(graph.initializers)
    for number, value in enumerate(graph.outputs):
        name = "output" if len(graph.outputs) == 1 else f"output_{number}"
        if name not in taken and value.name not in taken:
            value.name = name


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports each library that it lacks, and warns of its own deprecated calls."""
    loggers = {each: each.level for each in map(logging.getLogger, _TALKATIVE_LOGGERS)}
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
