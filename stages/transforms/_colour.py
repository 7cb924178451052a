"""Brightness, contrast, saturation and hue, and conversion to grey."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from .._data._columns import Array
from ._arguments import Fields, between, spread
from ._geometry import as_planes
from ._transform import RowWise, blocks, put_rounded, white_of

Jitter: TypeAlias = float | Sequence[float] | None

#: How far floats may lie outside 0..1, as after a resize that overshoots, and still count as pixels.
_OVERSHOOT = 0.25


class ColorJitter(RowWise):
    """Change brightness, contrast, saturation and hue by random amounts, in a random order for each sample.

    `brightness`, `contrast` and `saturation` are factors: (least, most), or a number x for 1 - x to 1 + x.
    `hue` is a part of the colour circle, up to 0.5 either way. Images are uint8, uint16, or floats of 0 to 1.
    """

    _draws = 8

    def __init__(
        self,
        brightness: Jitter = 0,
        contrast: Jitter = 0,
        saturation: Jitter = 0,
        hue: Jitter = 0,
        *,
        fields: Fields = "samples",
    ) -> None:
        self.brightness = spread("brightness", 0 if brightness is None else brightness, 1, 0)
        self.contrast = spread("contrast", 0 if contrast is None else contrast, 1, 0)
        self.saturation = spread("saturation", 0 if saturation is None else saturation, 1, 0)
        self.hue = spread("hue", 0 if hue is None else hue, 0, -0.5, 0.5)
        super().__init__(fields=fields)

    def _compute(self, field: str, rows: Array, uniform: Array) -> Array:
        images = _as_colours(field, rows)
        white = _white(field, rows)
        changes = [(_brighten, self.brightness, 1), (_stretch, self.contrast, 1)]
        if images.shape[2] == 3:
            changes += [(_saturate, self.saturation, 1), (_turn_hue, self.hue, 0)]
        active = [place for place, (_, ends, neutral) in enumerate(changes) if ends != (neutral, neutral)]
        orders = np.array(active, np.intp)[uniform[4:][active].argsort(axis=0)]
        precision = np.promote_types(rows.dtype, np.float32)
        for block in blocks(images):
            values = images[block].astype(precision)
            for turn in orders[:, block]:
                for place in set(turn.tolist()):
                    change, ends, _ = changes[place]
                    chosen = turn == place
                    amounts = between(ends, uniform[place, block][chosen]).astype(precision)
                    part = values if chosen.all() else values[chosen]
                    change(part, amounts.reshape(-1, 1, 1, 1))
                    part.clip(0, white, out=part)
                    if part is not values:
                        values[chosen] = part
            put_rounded(images[block], values)
        return rows


class Grayscale(RowWise):
    """Replace red, green and blue by their luma, in 1 channel or in 3 equal ones."""

    def __init__(self, num_output_channels: int = 1, *, fields: Fields = "samples") -> None:
        if num_output_channels not in (1, 3):
            raise ValueError(f"num_output_channels={num_output_channels!r} makes no grey image. Use 1 or 3.")
        self.num_output_channels = int(num_output_channels)
        super().__init__(fields=fields)

    def _compute(self, field: str, rows: Array, uniform: Array) -> Array:
        images = _as_colours(field, rows)
        grey = np.empty((*images.shape[:2], self.num_output_channels, images.shape[3]), rows.dtype)
        precision = np.promote_types(rows.dtype, np.float32)
        for block in blocks(images):
            put_rounded(grey[block], _luma(images[block].astype(precision)))
        return grey.reshape(len(rows), *rows.shape[1:-3], self.num_output_channels, *rows.shape[-2:])


def _as_colours(field: str, rows: Array) -> Array:
    """A view as (samples, frames, channels, pixels). An image with no channel axis is grey."""
    height, width = as_planes(field, rows).shape[2:]
    channels = rows.shape[-3] if rows.ndim > 3 else 1
    if channels not in (1, 3):
        raise ValueError(
            f"field {field!r} has samples of shape {rows.shape[1:]}, with {channels} channels, so its "
            "colours are unknown. Keep red, green and blue, or one grey channel, in an earlier transform."
        )
    return rows.reshape(len(rows), -1, channels, height * width)


def _white(field: str, rows: Array) -> int:
    if white := white_of(rows.dtype):
        return white
    if rows.dtype.kind != "f":
        raise TypeError(
            f"field {field!r} is {rows.dtype}, whose white is unknown. ColorJitter needs uint8, uint16, or "
            "floats from 0 to 1: put Scale(1 / white) before it."
        )
    outside = (rows < -_OVERSHOOT) | (rows > 1 + _OVERSHOOT)
    if outside.any():
        raise ValueError(
            f"field {field!r} holds {rows[outside][0]:g}, and ColorJitter would clip it: floats must lie "
            "from 0 to 1. Put ColorJitter before Normalize, or bring the values into range with Scale."
        )
    return 1


def _luma(images: Array) -> Array:
    if images.shape[2] == 1:
        return images
    # ITU-R BT.601. The weights sum to 1, so grey stays as it is.
    luma: Array = images[:, :, :1] * 0.299
    luma += images[:, :, 1:2] * 0.587
    luma += images[:, :, 2:] * 0.114
    return luma


def _brighten(images: Array, amount: Array) -> None:
    images *= amount


def _stretch(images: Array, amount: Array) -> None:
    _move_from(_luma(images).mean(axis=3, keepdims=True), images, amount)


def _saturate(images: Array, amount: Array) -> None:
    _move_from(_luma(images), images, amount)


def _move_from(grey: Array, images: Array, amount: Array) -> None:
    images *= amount
    images += grey * (1 - amount)


def _turn_hue(images: Array, amount: Array) -> None:
    """Turn the hue of HSV, which leaves each pixel's largest and smallest value as they are."""
    red, green, blue = images[:, :, :1], images[:, :, 1:2], images[:, :, 2:]
    least = images.min(axis=2, keepdims=True)
    chroma = images.max(axis=2, keepdims=True) - least
    # In sixths of the circle, the distance from red grows as the stronger of green and blue gains on red, and
    # then as the weaker rises. Its side is that of the stronger.
    hue = (green + blue - red - least) / np.maximum(chroma, np.finfo(images.dtype).tiny) + 1
    np.copysign(hue, green - blue, out=hue)
    hue += 6 * amount
    for channel, own_hue in ((red, 0), (green, 2), (blue, 4)):
        # A channel is full within one sixth of its own hue, and falls to the least over the next.
        distance = hue - own_hue
        distance -= 6 * np.rint(distance / 6)
        channel[...] = least + chroma * (2 - np.abs(distance)).clip(0, 1)
