"""A loader is copied by its arguments, so each kind of argument must copy too."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from headrace.pipeline import Stage
from headrace.stages import (
    ByChunk,
    ByLength,
    Loader,
    Weighted,
    concat,
    merge,
    open_data,
    split,
    subset,
    synthetic,
    windows,
)
from headrace.stages import transforms as T
from headrace.store import DataStore, world
from support import formats, ranks
from support.formats import NAMES, ROWS, SIZE, opened
from support.loading import READERS
from support.streams import Counter

COPIERS = copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return formats.write_all(tmp_path_factory.mktemp("formats"))


def values(thing):
    if isinstance(thing, dict):
        return {name: values(part) for name, part in thing.items()}
    if isinstance(thing, list | tuple):
        return list(map(values, thing))
    return thing.tolist() if isinstance(thing, torch.Tensor | np.ndarray) else thing


def next_loops(loader):
    with loader:
        return [(loader.epoch, values(list(loader))) for _ in range(2)]


def check_copies(reader, **options):
    """Of a loader that is new, and of one that has read and stands in its second epoch."""
    with Loader(reader, 5, seed=3, **options) as loader:
        for _ in range(2):
            copies = [copier(loader) for copier in COPIERS]
            expected = next_loops(loader)
            assert expected[0][1]
            assert list(map(next_loops, copies)) == [expected] * len(copies)
            loader.seek(1, 2)


@pytest.mark.parametrize("name", NAMES)
def test_formats(folder, name):
    check_copies(opened(folder, name))


DATA = {
    "array": lambda _: ROWS,
    "tensors": lambda _: TensorDataset(torch.tensor(ROWS), torch.arange(SIZE)),
    "dict": lambda _: open_data({"samples": ROWS, "labels": list("ab" * (SIZE // 2))}),
    "packed": lambda folder: open_data(folder / "a.csv", fields={"samples": ["samples", "other"]}),
    "classes": lambda folder: open_data(folder / "a.parquet", fields={"samples": "ids", "labels": "names"}),
    "files": lambda folder: open_data([folder / "v2.zarr", folder / "gzip.h5"]),
    "images": lambda folder: open_data(folder / "images/grey/*"),
    "synthetic": lambda _: synthetic(SIZE, (3,), classes=2, responses=2),
    "first": lambda _: subset(ROWS, first=20),
    "count": lambda folder: subset(opened(folder, "v3.zarr"), count=20),
    "count of many": lambda _: subset(synthetic(2**25, (3,)), count=20),
    "indices": lambda _: subset(ROWS, indices=range(20, 0, -1)),
    "split": lambda folder: split(opened(folder, "gzip.h5"), validation=0.2)["train"],
    "concat": lambda folder: concat(ROWS, opened(folder, "a.npy")),
    "merge": lambda _: merge(ROWS, {"labels": np.arange(SIZE)}),
    "windows": lambda folder: windows(opened(folder, "v2.zarr"), {"samples": [-1, 0], "responses": [1]}),
    **{kind.__name__: lambda _, kind=kind: kind(SIZE) for kind in READERS},
}


@pytest.mark.parametrize("name", DATA)
def test_other_readers_and_views(folder, name):
    check_copies(DATA[name](folder))


def test_a_stream():
    with Loader(Counter(SIZE), 5, shuffle_buffer=4) as loader:
        next(iter(loader))
        copies = [copier(loader) for copier in COPIERS]
        assert list(map(next_loops, copies)) == [next_loops(loader)] * len(copies)


def shifted(batch, by=1):
    return {**batch, "samples": batch["samples"] + by}


def noisy(sample, rng):
    return {**sample, "noise": rng.random()}


OPTIONS = {
    "chunks": {"order": ByChunk(2)},
    "lengths": {"order": ByLength(np.arange(SIZE) % 7, pool=2)},
    "weights": {"order": Weighted(np.arange(SIZE), samples=30)},
    "list": {"order": range(SIZE - 1, 2, -1)},
    "functions": {"transforms": [shifted, T.PerSample(noisy)], "collate_fn": tuple},
    "stages": {"stages": [shifted, Stage(partial(shifted, by=2), workers=2, retries=1)]},
    "store": {"store": DataStore("preload", memory=10**6), "ranks": world()},
    "settings": {
        "shuffle": False,
        "device": torch.device("cpu"),
        "drop_last": True,
        "skip_bad": 1,
        "timeout": 60,
        "retries": 1,
        "workers": {"read": 1, "transform": 2},
        "memory": 10**6,
        "ranks": world().alone,
    },
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(folder, name):
    check_copies(opened(folder, "v3.zarr"), **OPTIONS[name])


def test_every_transform():
    steps = [T.Resize(12), T.Pad(1), T.RandomCrop(12), T.RandomResizedCrop(10), T.CenterCrop(8)]
    steps += [T.RandomHorizontalFlip(), T.RandomVerticalFlip(), T.RandomAffine(20), T.ColorJitter(0.3, 0.3)]
    steps += [T.RandomFlip(-3)]
    steps += [T.Grayscale(), T.Cutout(2), T.ToFloat(), T.RandomErasing(), T.Scale(2), T.Normalize(0.5, 2)]
    steps += [T.SampleNormalize(), T.GANLabels(0), T.MixUp(num_classes=2), T.PerSample(noisy)]
    assert {type(step).__name__ for step in steps} == set(T.__all__)
    check_copies(synthetic(SIZE, (3, 9, 9), dtype="uint8"), transforms=iter(steps))


@pytest.mark.parametrize("copier", [copy.copy, *COPIERS])
def test_a_stores_copy_has_its_settings_and_no_samples(tmp_path, copier):
    store, reader = DataStore(memory=10**6, spill=tmp_path, decoded=True), READERS[0](SIZE)
    size = len(pickle.dumps(store))
    next_loops(Loader(reader, 5, store=store))
    assert repr(copier(store)) == repr(store)
    assert len(pickle.dumps(store)) == size


def test_ranks_are_found_again_without_the_others(tmp_path, engine):
    program = """
        import copy, pickle
        from headrace.stages import Loader
        from support.loading import plain

        groups = [world(), world().alone, world().split(2), world().split(2, alike=True), world().split(1)]
        loaders = [Loader(np.arange(12), 4, ranks=group, store=DataStore()) for group in groups]
        if rank == 0:  # Alone, so a collective would hang.
            for group in groups:
                assert copy.copy(group) is copy.deepcopy(group) is pickle.loads(pickle.dumps(group)) is group
            copy.deepcopy(loaders), pickle.loads(pickle.dumps(loaders))
            for name, group in zip(["world", "alone", "half"], groups):
                Path(name).write_bytes(pickle.dumps(group))
        for loader in loaders:
            copies = copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))
            first, second, expected = (list(map(plain, each)) for each in (*copies, loader))
            assert first == second == expected
        report(True)
    """
    assert ranks.reports(2, program, tmp_path, engine=engine) == [True, True]
    assert pickle.loads((tmp_path / "alone").read_bytes()) is world().alone
    for name in "world", "half":
        with pytest.raises(ValueError, match=r"is in no such group.*without ranks="):
            pickle.loads((tmp_path / name).read_bytes())
