"""JPEG files to training crops, with nothing cached. All resize with an antialiased bilinear filter."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.dlpack import from_dlpack

from . import _photos
from ._fashion import Pair
from ._photos import BATCH, DEVIATION, MEAN, SIDE, draining, epoch_files, shuffled_batches
from ._workload import CORES, Contender, Epoch, Source, Workload


class _Kernels:
    """The fastest calls that Python's libraries offer for each image, a batch at a time."""

    def __init__(self, files: list[Path]) -> None:
        self._files = files
        self._centre = 255 * np.array(MEAN, np.float32)[:, None, None]
        self._scale = 1 / (255 * np.array(DEVIATION, np.float32)[:, None, None])

    def __call__(self, indices: Any) -> Pair:
        import simplejpeg

        rng = np.random.default_rng(indices)
        batch = np.empty((len(indices), 3, SIDE, SIDE), np.float32)
        for floats, index in zip(batch, indices, strict=True):
            crop = _random_crop(simplejpeg.decode_jpeg(self._files[index].read_bytes()), rng)
            planes = torch.from_numpy(crop[None].copy()).permute(0, 3, 1, 2)
            pixels = torch.nn.functional.interpolate(planes, SIDE, mode="bilinear", antialias=True).numpy()[0]
            floats[...] = pixels[..., ::-1] if rng.random() < 0.5 else pixels
            floats -= self._centre
            floats *= self._scale
        return torch.from_numpy(batch), torch.tensor(indices)


def _random_crop(pixels: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.uint8]:
    rows, columns = pixels.shape[:2]
    for _ in range(10):
        area, ratio = rows * columns * rng.uniform(0.08, 1), (4 / 3) ** rng.uniform(-1, 1)
        height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < height <= rows and 0 < width <= columns:
            top, left = rng.integers(rows - height + 1), rng.integers(columns - width + 1)
            return pixels[top : top + height, left : left + width]
    return pixels


def _headrace(source: Source) -> Epoch:
    return _photos.headrace(source, store=None)


def dali(source: Source, threads: int) -> Epoch:
    from nvidia.dali import Pipeline, fn, types

    files = epoch_files(source)
    with Pipeline(BATCH, threads, device_id=None, seed=0, exec_dynamic=True) as pipeline:
        jpegs, labels = fn.readers.file(
            files=list(map(str, files)), labels=list(range(len(files))), shuffle_after_epoch=True
        )
        # This decodes only the crop, and so does not see damage elsewhere in a file.
        crops = fn.decoders.image_random_crop(jpegs, device="cpu")
        resized = fn.resize(crops, size=[SIDE, SIDE], interp_type=types.INTERP_LINEAR, antialias=True)
        samples = fn.crop_mirror_normalize(
            resized,
            mirror=fn.random.coin_flip(),
            mean=[255 * value for value in MEAN],
            std=[255 * value for value in DEVIATION],
        )
        pipeline.set_outputs(samples, labels)

    def batches() -> Iterator[Pair]:
        while True:
            samples, labels = (from_dlpack(output.as_tensor()) for output in pipeline.run())
            yield samples, labels

    return draining(batches(), files)


def _spdl(source: Source, threads: int) -> Epoch:
    from spdl.pipeline import PipelineBuilder

    files = epoch_files(source)
    pipeline = (
        PipelineBuilder()
        .add_source(shuffled_batches(len(files)))
        .pipe(_Kernels(files), concurrency=threads, output_order="input")
        .add_sink(4)
        .build(num_threads=threads)
    )
    pipeline.start()
    return draining((pipeline.get_item() for _ in itertools.count()), files)


def _grain(source: Source, threads: int) -> Epoch:
    import grain

    files = epoch_files(source)
    indices = grain.MapDataset.range(len(files)).shuffle(seed=0).repeat().batch(BATCH)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    return draining(iter(indices.map(_Kernels(files)).to_iter_dataset(options)), files)


THREADS = [{"threads": CORES}, {"threads": CORES + 1}]

WORKLOAD = Workload(
    "JPEG to 224 px: random resized crop, flip and normalisation, in batches of 32, with nothing cached",
    [
        Contender("Headrace", _headrace),
        _photos.torchvision_from_files(target=2),
        Contender("DALI on the CPU", dali, THREADS, 1.5),
        Contender("SPDL, simplejpeg and torch", _spdl, THREADS, 1.3),
        Contender("Grain, simplejpeg and torch", _grain, THREADS, 1.3),
    ],
    _photos.TOLERANCES,
)
