"""Memory with a million image paths: a folder of 1,000 classes, cropped to 224 px in batches of 64.

Each class folder is a link to the same 1,000 photos, so the paths are distinct and cost no disk.
Contenders run one at a time, each in a new process.
"""

import importlib
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ._contest import check_same_work
from ._results import Comparison, Result
from ._usage import memory
from ._workload import Facts, Source

_PATHS, _PER_CLASS = 1_000_000, 1000
_BATCH, _SIDE, _WORKERS = 64, 224, 2
_MEAN, _DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
#: By then Headrace's prefetch has stopped growing.
_BATCHES = 200
#: The loop then waits for this many turns' time, as it would for a slow model, so that the queues fill.
_TURNS_WAITED = 4
_MOST_ROUNDS = 2
_LOOK_EVERY = 0.1
_ONLY_TORCH = "importing torch"

#: The count of paths, and the batches of images.
_Loading = tuple[int, Iterable[Any]]


def _headrace(root: str) -> _Loading:
    from headrace.stages import Loader, open_data
    from headrace.stages import transforms as T

    reader = open_data(root)
    augment = [T.RandomResizedCrop(_SIDE), T.RandomHorizontalFlip()]
    loader = Loader(reader, _BATCH, transforms=[*augment, T.ToFloat(), T.Normalize(_MEAN, _DEVIATION)])
    return len(reader), (batch["samples"] for batch in loader)


def _dataloader(root: str, *, late: bool = False, packed: bool = False) -> _Loading:
    import torch
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import v2

    augment = [v2.PILToTensor(), v2.RandomResizedCrop(_SIDE), v2.RandomHorizontalFlip()]
    transform = v2.Compose([*augment, v2.ToDtype(torch.float32, scale=True), v2.Normalize(_MEAN, _DEVIATION)])

    class Packed(ImageFolder):  # type: ignore[misc]
        """Paths in a NumPy array, as torch's documentation advises against the workers' copies."""

        def make_dataset(self, directory: str, class_to_idx: dict[str, int], **_: Any) -> Any:
            def samples() -> Iterator[tuple[bytes, int]]:
                for name, number in class_to_idx.items():
                    folder = os.fsencode(Path(directory, name))
                    yield from ((folder + b"/" + file, number) for file in sorted(os.listdir(folder)))  # noqa: PTH208

            width = max(len(path) for path, _ in samples())
            return np.fromiter(samples(), [("path", f"S{width}"), ("label", np.int64)])

    folder = (Packed if packed else ImageFolder)(root, transform)
    if packed:
        del folder.targets

    def look_up_share(worker: int) -> None:
        """A look-up changes an object's reference count, so the worker copies its page from the parent."""
        for index in range(worker, len(folder), _WORKERS):
            _path, _label = folder.samples[index]

    start = look_up_share if late else None
    loader = DataLoader(folder, _BATCH, shuffle=True, num_workers=_WORKERS, worker_init_fn=start)
    return len(folder), (images for images, _ in loader)


#: How each loads, and the target. An epoch takes an hour, so its end is reached by looking the paths up.
_CONTENDERS: dict[str, tuple[Callable[[str], _Loading], float | None]] = {
    "Headrace": (_headrace, None),
    "DataLoader, ImageFolder, every path looked up": (partial(_dataloader, late=True), 2),
    "DataLoader, ImageFolder, start of the epoch": (_dataloader, 2),
    "DataLoader, paths packed by hand": (partial(_dataloader, packed=True), None),
}


def measure(source: Source, rounds: int, seconds: float) -> list[Comparison]:
    root, count = _link_photos(source)
    peaks: dict[str, list[float]] = {name: [] for name in _CONTENDERS}
    expected = {"paths": count, "values": min(count, _BATCHES * _BATCH) * 3 * _SIDE**2}
    for _ in range(min(rounds, _MOST_ROUNDS)):
        for name, own in peaks.items():
            peak, facts = _watch(name, root, _TURNS_WAITED * seconds)
            check_same_work(name, facts, dict(expected), {})
            own.append(peak / 1e6)
    imported = _watch(_ONLY_TORCH, root, 3 * _LOOK_EVERY)[0] / 1e6

    def compare(title: str, less: float) -> Comparison:
        results = [
            Result(name, {}, None if less else target, [peak - less for peak in peaks[name]])
            for name, (_, target) in _CONTENDERS.items()
        ]
        return Comparison(title, results, "Peak MB (PSS)", less_is_better=True)

    work = f"cropped to {_SIDE} px in batches of {_BATCH}; DataLoader has {_WORKERS} workers"
    work += f" ({len(peaks['Headrace'])} rounds)"
    return [
        compare(f"Memory with {count:,} image paths: {work}", 0),
        compare(f"The same, less the {imported:.0f} MB that importing torch takes", imported),
    ]


def _link_photos(source: Source) -> tuple[Path, int]:
    """A folder with names like ImageNet's, and the count of its paths."""
    photos = sorted(Path(source.photos or "").resolve().rglob("*.[jJ][pP]*[gG]"))
    if not photos:
        raise ValueError(f"there is no JPEG file under {source.photos}")
    root, files = Path(source.scratch, "train"), Path(source.scratch, "files")
    root.mkdir()
    files.mkdir()
    for number in range(_PER_CLASS):
        file = files / f"n01440764_{number:05}.JPEG"
        if number < len(photos):
            shutil.copyfile(photos[number], file)
        else:
            file.hardlink_to(files / f"n01440764_{number % len(photos):05}.JPEG")
    classes = max(2, (source.samples or _PATHS) // _PER_CLASS)
    for number in range(classes):
        (root / f"n{number:08}").symlink_to(files)
    return root, classes * _PER_CLASS


def _watch(name: str, root: Path, wait: float) -> tuple[int, Facts]:
    """Run a contender, and return its peak and its facts."""
    command, peak = [sys.executable, "-m", __name__, name, str(root), str(wait)], 0
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as child:
        while child.poll() is None:
            peak = max(peak, memory(child.pid))
            time.sleep(_LOOK_EVERY)
        output = child.communicate()[0]
    if child.returncode:
        raise ChildProcessError(f"{name} failed with the error above")
    return peak, json.loads(output)


def _load(name: str, root: str, wait: str) -> None:
    importlib.import_module("torch")
    paths, batches = (0, ()) if name == _ONLY_TORCH else _CONTENDERS[name][0](root)
    values = sum(images.numel() for images in islice(batches, _BATCHES))
    time.sleep(float(wait))
    print(json.dumps({"paths": paths, "values": values}))


if __name__ == "__main__":
    _load(*sys.argv[1:])
