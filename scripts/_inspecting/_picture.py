"""One batch of images, augmented as `headrace train --model resnet18` does it, as a PNG."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from headrace.stages import Loader

from .._fields import Data
from .._ranks import by_first_rank
from .._reading import Array, Reader
from .._terminal import printable, say
from .._training._models import find_recipe
from .._training._pictures import Pictures

_IMAGES = 24
_COLUMNS = 6
#: Smaller images are drawn with each pixel repeated.
_SMALLEST_TILE = 112
_GAP = 6
_CAPTION_HEIGHT = 16


def save_picture(options: argparse.Namespace, reader: Reader, labels: str | None) -> None:
    names = {"samples": _image_field(options.data, reader)}
    if labels is not None:
        names["labels"] = labels
    # A damaged image is named in the log, and need not cost the picture.
    data = Data(options.data, options.data, names, dict(options.option), skip_bad=len(reader))
    pictures = Pictures(
        data,
        np.ones(len(data.reader), bool),
        size=options.image_size,
        largest=find_recipe("resnet18").image_size,
        augment=options.responses is None,
        augment_small=True,
    )
    steps = pictures.geometry(data, training=True)
    with Loader(data.reader, _IMAGES, transforms=steps, store=None, skip_bad=data.skip_bad) as loader:
        batch = next(iter(loader))
    captions = [f"#{index}" for index in batch.indices]
    if "labels" in names and data.reader.fields["labels"].shape == ():
        classes = data.reader.fields["labels"].classes
        named = [classes[label] if classes else label for label in batch["labels"].tolist()]
        captions = [f"{caption}  {name}" for name, caption in zip(named, captions, strict=True)]
    by_first_rank(lambda: _draw(batch["samples"].numpy(), captions, options.picture))
    say()
    say(f"Saved {len(captions)} augmented images of shape {pictures.shape} to {options.picture}")


def _image_field(title: str, reader: Reader) -> Any:
    found = [name for name, x in reader.fields.items() if x.dtype == np.uint8 and len(x.shape) in (2, 3)]
    if not found:
        raise ValueError(f"{title} holds no image files or uint8 images to draw. Leave out --picture.")
    if len(found) > 1 and "samples" not in found:
        raise ValueError(f"{title} has images in {', '.join(map(repr, found))}. Choose one with --samples.")
    return "samples" if "samples" in found else found[0]


def _draw(images: Array, captions: Sequence[str], path: Path) -> None:
    try:
        from PIL import Image, ImageDraw
    except ModuleNotFoundError:
        raise ValueError(
            "--picture needs Pillow, which is not installed. In Headrace's folder, run: "
            'pip install ".[images]"'
        ) from None
    zoom = math.ceil(_SMALLEST_TILE / max(images.shape[2:]))
    height, width = (side * zoom for side in images.shape[2:])
    across, down = width + _GAP, height + _CAPTION_HEIGHT + _GAP
    size = (min(len(images), _COLUMNS) * across + _GAP, math.ceil(len(images) / _COLUMNS) * down + _GAP)
    sheet = Image.new("RGB", size, "white")
    for place, (image, caption) in enumerate(zip(images, captions, strict=True)):
        # Each is drawn on a tile of its own, which cuts a long caption short.
        tile = Image.new("RGB", (width, height + _CAPTION_HEIGHT), "white")
        pixels = image[:3].transpose(1, 2, 0) if len(image) >= 3 else image[0]
        tile.paste(Image.fromarray(pixels.repeat(zoom, 0).repeat(zoom, 1)))
        # Pillow's own font has only ASCII.
        text = printable(caption).encode("ascii", "backslashreplace").decode()
        ImageDraw.Draw(tile).text((0, height + 2), text, fill="black")
        sheet.paste(tile, (_GAP + place % _COLUMNS * across, _GAP + place // _COLUMNS * down))
    sheet.save(path, "PNG")
