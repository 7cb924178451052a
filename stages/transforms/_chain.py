"""A loader's list of transforms, run on each parcel."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import product, takewhile
from typing import Any

import numpy as np
import torch

from .._data._columns import Column, stack
from .._data._encoded import Encoded, Undecodable, decoded, is_encoded
from .._data._global_random import Seeder, keys_of
from .._data._images import pictures_to_arrays
from .._data._parcel import Parcel
from .._data._turn import turn
from ._alike import Shape
from ._beside import measured, with_sizes
from ._each_image import EachImage, Intake
from ._elementwise import Elementwise
from ._geometry import Geometric
from ._image_path import ImagePath, holds_images
from ._steps import Step, checked, plan
from ._torchvision import moves_by_chance
from ._transform import Transform


class Chain:
    """Runs `transforms` in order. It keeps no state, so several threads may call it at once.
    The user's functions take the turn, until their results have been copied.

    Unless `ragged`, the fields that arrive encoded must come out at one size in each batch.

    With a `seeder`, the user's generators are seeded before each call of one of their functions. Then only
    one thread may call it.
    """

    def __init__(
        self,
        transforms: Iterable[Any],
        seed: int,
        *,
        ragged: bool = False,
        seeder: Seeder | None = None,
        pil: bool = True,
    ) -> None:
        self.transforms = checked(transforms)
        self._steps = plan(self.transforms, pil=pil)
        kinds = [step.transform for step in self._steps]
        #: Whether torchvision's steps would draw from the global generators.
        self.needs_seeder = any(isinstance(x, EachImage) for x in kinds)
        self.runs_users_code = not all(isinstance(x, Transform) or getattr(x, "known", False) for x in kinds)
        #: Whether they crop, flip or turn samples by chance.
        self.moves_at_random = any(isinstance(x, Geometric) and x._draws for x in kinds) or any(
            moves_by_chance(step) for x in kinds if isinstance(x, EachImage) for step in x.fn
        )
        #: For a dataset that returns tensors, which torchvision's steps must not get as PIL images.
        self._of_tensors: Chain | None = None
        if pil and any(isinstance(x, Intake) for x in kinds):
            self._of_tensors = Chain(self.transforms, seed, ragged=ragged, seeder=seeder, pil=False)
        #: It leaves files undecoded, so the image path can follow it.
        self._intake = self._steps.pop(0) if kinds and isinstance(kinds[0], Intake) else None
        self._image_path = _path_of(self._steps)
        closing = list(takewhile(lambda step: isinstance(step.transform, Elementwise), self._steps[::-1]))
        #: The last steps, which a device can do, and those before them.
        self._tail, self._head = closing[::-1], self._steps[: len(self._steps) - len(closing)]
        self._head_path = _path_of(self._head)
        self._seed, self._ragged, self._seeder = seed, ragged, seeder

    def __len__(self) -> int:
        return len(self.transforms)

    def __call__(self, parcel: Parcel, *, defer: bool = False) -> list[Parcel]:
        """One transformed parcel per batch, in order.

        `parcel`'s arrays may be changed, but not before all its rows are decoded: after `Undecodable`, it can
        be given again without the row at fault.

        With `defer`, fields that reach the closing elementwise steps as uint8 stay so, and the batch's `owed`
        says what is left to do.
        """
        if self._of_tensors and isinstance(next(iter(parcel.columns.get("samples", ())), None), torch.Tensor):
            return self._of_tensors(parcel, defer=defer)
        if not (defer and self._tail) or any(map(_mixes_types, parcel.columns.values())):
            return self._transform(parcel, self._steps, self._image_path)
        batches = self._transform(parcel, self._head, self._head_path)
        for batch, step in product(batches, self._tail):
            with _noted(batch, step):
                step.transform._defer(batch, step.draws(self._seed, batch))
        return batches

    def _transform(self, parcel: Parcel, steps: list[Step], path: ImagePath) -> list[Parcel]:
        own = replace(parcel, columns=dict(parcel.columns))
        if not any(isinstance(column, list) for column in parcel.columns.values()):
            if self._intake:
                self._run(self._intake, own)
            if not path.shifts:
                return self._run_steps(steps, own)
            sizes = measured(own, path.steps)
            count = path.shift(own, self._seed)
            self._move_others(steps[:count], own, sizes)
            return self._run_steps(steps[count:], own)
        # Whether rows stack, and to what type, must depend on their batch alone.
        batches = own.split()
        taken = [self._decode(batch, path) for batch in batches]
        for given, batch, (count, sizes) in zip(parcel.split(), batches, taken, strict=True):
            self._move_others(steps[:count], batch, sizes)
            self._run_steps(steps[count:], batch)
            if not self._ragged:
                _refuse_mixed_sizes(given, batch)
        return batches

    def _decode(self, batch: Parcel, path: ImagePath) -> tuple[int, list[Shape]]:
        """Leave no row encoded, and stack what can be.

        Returns how many steps were done on the way, and what `measured` gave before them.
        """
        if self._intake:
            self._run(self._intake, batch)
        for name, column in batch.columns.items():
            if not (name in path.fields and holds_images(column)):
                batch.columns[name] = _plain(column)
        sizes = measured(batch, path.steps)
        if not path.takes(batch):
            batch.columns |= {name: _plain(x) for name, x in batch.columns.items() if name in path.fields}
            return path.shifts and path.shift(batch, self._seed), sizes
        with _noted(batch, *path.steps):
            path.run(batch, self._seed)
        return len(path.steps), sizes

    def _move_others(self, done: list[Step], batch: Parcel, sizes: list[Shape]) -> None:
        """Do to masks and the like what the image path has done to images that had these `sizes`."""
        for step, images in with_sizes(done, sizes):
            with _noted(batch, step):
                if others := step.transform._others(batch, images):
                    step.transform._run(batch, step.draws(self._seed, batch), others)

    def _run_steps(self, steps: list[Step], parcel: Parcel) -> list[Parcel]:
        """Change `parcel`, and return its batches. They stay together up to the first user's function."""
        parts = [parcel]
        for step in steps:
            if not isinstance(step.transform, Transform):
                parts = _batches(parts)
            for part in parts:
                self._run(step, part)
        for part in parts:
            part.columns = {name: pictures_to_arrays(column) for name, column in part.columns.items()}
        return _batches(parts)

    def _run(self, step: Step, part: Parcel) -> None:
        with _noted(part, step):
            draws = step.draws(self._seed, part)
            if isinstance(step.transform, Transform):
                step.transform._run(part, draws)
            else:
                keys = keys_of(self._seed, part.epoch, step.place, part.positions)
                with turn(step.transform.fn):
                    step.transform._run(part, draws, self._seeder, keys)


def _path_of(steps: list[Step]) -> ImagePath:
    """It ends before the first step on volumes."""
    return ImagePath(list(takewhile(lambda step: getattr(step.transform, "_axes", 2) == 2, steps)))


@contextmanager
def _noted(part: Parcel, *steps: Step) -> Iterator[None]:
    try:
        yield
    except Undecodable:  # The file is at fault, not the transforms.
        raise
    except Exception as error:
        error.add_note(f"in {' and '.join(step.name for step in steps)}, on {part.describe()}")
        raise


def _batches(parts: list[Parcel]) -> list[Parcel]:
    return [batch for part in parts for batch in part.split()]


def _mixes_types(column: Column) -> bool:
    """Such rows may each be scaled by their own type's range, which stacking them first would lose."""
    return isinstance(column, list) and len({x.dtype for x in column if isinstance(x, np.ndarray)}) > 1


def _plain(column: Column) -> Column:
    return decoded(column) if is_encoded(column) else stack(column)


def _refuse_mixed_sizes(given: Parcel, result: Parcel) -> None:
    """Raise if a field that was encoded in `given` does not stack in `result`."""
    for name, column in result.columns.items():
        if not (isinstance(column, list) and is_encoded(given.columns.get(name))):
            continue
        shapes = [row.shape for row in column if isinstance(row, np.ndarray)]
        if not len(shapes) == len(column) == len(result.indices) or len(set(shapes)) < 2:
            continue
        odd = next(row for row, shape in enumerate(shapes) if shape != shapes[0])
        raise ValueError(
            f"{_describe(given, name, 0)} has shape {shapes[0]} and "
            f"{_describe(given, name, odd)} has shape {shapes[odd]} in field {name!r}, so they make "
            "no batch. Bring them to one size with transforms such as [Resize(256), CenterCrop(224)] or "
            "[RandomResizedCrop(224)], or pass a collate_fn that takes images of several sizes."
        )


def _describe(given: Parcel, name: str, row: int) -> str:
    sample, value = f"sample {given.indices[row]}", given.columns[name][row]
    if not isinstance(value, Encoded):
        return sample
    return f"{sample} ({value.place if value.place.isprintable() else repr(value.place)})"
