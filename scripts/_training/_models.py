"""The networks that `--model` names, each with the recipe that trains it."""

import importlib.util
import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from .._options import USER_MODULE

_LENET_SMALLEST_SIDE = 16
#: Up to this size, ResNet's usual stem would throw away most of the picture before the first block.
_SMALL_SIDE = 64


@dataclass(frozen=True)
class Recipe:
    name: str
    #: Takes the shape of one sample and the number of outputs.
    build: Callable[[tuple[int, ...], int], nn.Module]
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW
    lr: float = 0.001
    epochs: int = 20
    wants_images: bool = False
    #: The side to which larger images are cropped.
    image_size: int = 224
    #: Whether the network is large enough to gain from augmenting any image, small ones and arrays too.
    always_augments: bool = False
    #: Whether a sample meets each weight once, so that their number tells the cost of a step.
    dense: bool = False


def mlp(shape: tuple[int, ...], outputs: int) -> nn.Module:
    return _with_he_weights(nn.Sequential(nn.Flatten(), *_dense(math.prod(shape), 256, 128, outputs)))


def lenet(shape: tuple[int, ...], outputs: int) -> nn.Module:
    if len(shape) != 3 or min(shape[1:]) < _LENET_SMALLEST_SIDE:
        raise ValueError(
            f"lenet's convolutions need images of at least {_LENET_SMALLEST_SIDE} by {_LENET_SMALLEST_SIDE} "
            f"pixels, but these samples have shape {shape}. Use --model mlp."
        )
    height, width = (((side - 4) // 2 - 4) // 2 for side in shape[1:])
    network = nn.Sequential(
        *(nn.Conv2d(shape[0], 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Flatten(),
        *_dense(16 * height * width, 120, 84, outputs),
    )
    return _with_he_weights(network)


def _dense(inputs: int, first: int, second: int, outputs: int) -> list[nn.Module]:
    return [
        nn.Linear(inputs, first),
        nn.ReLU(),
        nn.Linear(first, second),
        nn.ReLU(),
        nn.Linear(second, outputs),
    ]


def _with_he_weights(network: nn.Sequential) -> nn.Module:
    for name, parameter in network.named_parameters():
        if name.endswith("bias"):
            nn.init.zeros_(parameter)
        else:
            nn.init.kaiming_normal_(parameter, nonlinearity="relu")
    return network


def resnet18(shape: tuple[int, ...], outputs: int) -> nn.Module:
    """He et al., arXiv:1512.03385."""
    if len(shape) != 3 or max(shape[1:]) < 2:
        raise ValueError(f"resnet18 needs images, but these samples have shape {shape}. Use --model mlp.")
    side = max(shape[1:])
    layers: list[nn.Module] = [_convolution(shape[0], 64, 3, 1), nn.ReLU(inplace=True)]
    if side > _SMALL_SIDE:
        layers = [_convolution(shape[0], 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, padding=1)]
    layers += [_Block(64, 64, 1), _Block(64, 64, 1)]
    for halvings, width in enumerate((128, 256, 512), 1):
        # Batch norm cannot train on a single value, which is what one sample of 1 by 1 would give it.
        stride = 2 if side > 2**halvings else 1
        layers += [_Block(width // 2, width, stride), _Block(width, width, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, outputs))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        last = _convolution(outputs, outputs, 3, 1)
        # Each block starts as its shortcut alone, which steadies the first steps.
        nn.init.zeros_(last.get_parameter("1.weight"))
        self.residual = nn.Sequential(_convolution(inputs, outputs, 3, stride), nn.ReLU(inplace=True), last)
        self.shortcut = nn.Identity() if inputs == outputs else _convolution(inputs, outputs, 1, stride)

    def forward(self, images: Tensor) -> Tensor:
        total: Tensor = self.residual(images) + self.shortcut(images)
        return total.relu_()


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


BUILT_IN = {
    "mlp": Recipe("mlp", mlp, image_size=32, dense=True),
    "lenet": Recipe(
        "lenet", lenet, partial(torch.optim.SGD, momentum=0.9), 0.01, 5, wants_images=True, image_size=32
    ),
    "resnet18": Recipe("resnet18", resnet18, wants_images=True, always_augments=True),
}


def find_recipe(model: str) -> Recipe:
    """The recipe for a value of `--model`."""
    if model in BUILT_IN:
        return BUILT_IN[model]
    file, _, name = model.rpartition(":")
    if not file.endswith(".py"):
        raise ValueError(f"there is no model {model!r}. Use {', '.join(BUILT_IN)} or FILE.py:FUNCTION.")
    function = getattr(_import_file(Path(file)), name, None)
    if not callable(function):
        raise ValueError(f"{file} has no function {name!r}. Define {name}(shape, outputs) there.")
    return Recipe(name, partial(_build_users_network, model, function))


def layers_of(network: nn.Module) -> list[str]:
    """Weights alone would fit a network with other activations too."""
    return [type(layer).__name__ for layer in network.modules()]


def _import_file(file: Path) -> object:
    if not file.is_file():
        raise FileNotFoundError(f"the model file {file} does not exist. Check the path given to --model.")
    specification = importlib.util.spec_from_file_location(USER_MODULE, file)
    assert specification is not None and specification.loader is not None  # true of any .py file
    module = sys.modules[USER_MODULE] = importlib.util.module_from_spec(specification)
    # As when Python runs the file, it can import its neighbours.
    sys.path.insert(0, str(file.resolve().parent))
    specification.loader.exec_module(module)
    return module


def _build_users_network(
    model: str, function: Callable[..., object], shape: tuple[int, ...], outputs: int
) -> nn.Module:
    signature = inspect.signature(function)
    named = [
        parameter
        for parameter in signature.parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    arguments = (shape, outputs) if named else ()
    try:
        signature.bind(*arguments)
    except TypeError:
        raise ValueError(f"{model} takes {signature}. Make it take (shape, outputs), or nothing.") from None
    network = function(*arguments)
    if not isinstance(network, nn.Module):
        raise ValueError(f"{model} returned {type(network).__name__}. Make it return a torch.nn.Module.")
    return network
