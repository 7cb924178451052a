"""A crop from the middle."""

from collections.abc import Sequence

from ._arguments import pixel_counts
from ._resample import Size
from ._window import Window, Windowed


class CenterCrop(Windowed):
    """Cut out the middle `size` pixels: a square's side, or (height, width). Zeros pad a smaller image."""

    def __init__(self, size: int | Sequence[int], *, fields: str | Sequence[str] = "samples") -> None:
        self.size = pixel_counts("size", size, count=2, least=1)
        super().__init__(fields)

    def _window(self, size: Size, uniform: list[float]) -> Window:
        height, width = self.size
        return Window(_start(size[0], height), _start(size[1], width), height, width, (height, width))


def _start(length: int, wanted: int) -> int:
    # An odd excess is shared out as in torchvision, so that published accuracies carry over.
    return round((length - wanted) / 2) if wanted <= length else -((wanted - length) // 2)
