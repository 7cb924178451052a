"""ResNet-18 (He et al., arXiv:1512.03385)."""

from torch import Tensor, nn

#: Up to this size, the usual stem would throw away most of the picture before the first block.
_SMALL_SIDE = 64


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


def resnet18(shape: tuple[int, ...], outputs: int) -> nn.Module:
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


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))
