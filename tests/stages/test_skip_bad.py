"""Leaving out unreadable samples, in one process."""

import errno

import numpy as np
import pytest
import torch
from PIL import Image

from headrace.stages import Loader, concat, open_data, subset, transforms
from headrace.stages._data._encoded import Encoded, Undecodable
from headrace.stages._data._reader import Field, Reader
from headrace.store import DataStore
from headrace.trainer import Model, Trainer
from support.loading import AsyncBySample, ByBatch, HoledBase, check_resumes_everywhere

HOLES = {0, 7, 8, 9, 10, 11, 29}


class Holed(HoledBase, ByBatch):
    pass


class HoledBySample(AsyncBySample):
    async def __getitem__(self, index):
        if index in HOLES:
            raise OSError("a hole")
        return await super().__getitem__(index)


class Number(Encoded):
    def decode(self):
        if (index := self.data[0]) in HOLES:
            raise Undecodable(self, "it is a hole")
        return np.array([index, index + 0.5], "f4")


class HoledFiles(Reader):
    encodes = True

    def __init__(self):
        self.fields = {"samples": Field((2,), np.dtype("f4")), "labels": Field((), np.dtype("i8"))}

    def __len__(self):
        return 30

    def read_stored(self, indices):
        return {"samples": [Number(bytes([i]), f"{i}.bin") for i in indices.tolist()], "labels": indices % 3}


def noisy(reader, **options):
    noise = transforms.PerSample(lambda sample, rng: sample | {"noise": rng.random()})
    return Loader(reader, 4, transforms=[noise], **options)


def rows(batch):
    return list(zip(batch.indices.tolist(), batch["samples"].tolist(), batch["noise"].tolist(), strict=True))


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("store", [None, {}, {"mode": "preload"}, {"decoded": True}])
@pytest.mark.parametrize("make", [lambda: Holed(30, HOLES), lambda: HoledBySample(30), HoledFiles])
def test_other_samples_keep_their_batches_and_augmentations(make, store, shuffle, caplog):
    store = None if store is None else DataStore(**store)
    with (
        noisy(ByBatch(30), shuffle=shuffle) as whole,
        noisy(make(), shuffle=shuffle, store=store, skip_bad=7) as holed,
    ):
        for _ in range(2):
            for expected, batch in zip(whole, holed, strict=True):
                assert rows(batch) == [row for row in rows(expected) if row[0] not in HOLES]
                assert batch["samples"].shape == (batch.global_size, 2)
    assert sorted(int(record.message.split()[2]) for record in caplog.records) == sorted(HOLES)
    assert all("a hole" in record.message for record in caplog.records)


def test_a_skipped_sample_is_named_by_the_loaders_own_index():
    loader = Loader(concat(ByBatch(2), subset(Holed(30, HOLES), indices=[5, 7])), 4, skip_bad=1)
    assert sorted(next(iter(loader)).indices) == [0, 1, 2]
    assert loader.state_dict()["skipped"] == [3]


def test_the_limit_counts_distinct_samples_across_a_resume():
    loader = Loader(Holed(30, {1, 5, 21}), 4, shuffle=False, skip_bad=2)
    with pytest.raises(ValueError, match=r"more than skip_bad=2 .* sample 21 \(Holed\) could not be read"):
        list(loader)
    assert (loader.state_dict()["step"], loader.state_dict()["skipped"]) == (5, [1, 5])
    resumed = Loader(Holed(30, {21}), 4, shuffle=False, skip_bad=2)
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="more than skip_bad=2"):
        list(resumed)


def test_it_resumes_from_every_position():
    check_resumes_everywhere(lambda: noisy(Holed(12, {3, 4}), skip_bad=2))


@pytest.mark.parametrize(("limit", "message"), [(3, "more than skip_bad=3"), (100, "no sample can be read")])
def test_a_reader_that_always_fails_is_an_error(limit, message):
    with pytest.raises(ValueError, match=message):
        list(Loader(Holed(20, set(range(20))), 4, skip_bad=limit))


def test_what_is_no_samples_fault_is_not_skipped():
    with pytest.raises(ZeroDivisionError):
        list(Loader(ByBatch(8), 4, transforms=[lambda batch: 1 / 0], skip_bad=8))

    class Locked(ByBatch):
        def __enter__(self):
            raise PermissionError

        def __exit__(self, *error):
            pass

    with pytest.raises(PermissionError):
        list(Loader(Locked(8), 4, skip_bad=8))


@pytest.mark.parametrize("store", [None, DataStore(decoded=True)])
def test_without_skip_bad_the_error_names_the_file_the_sample_and_the_remedy(store):
    message = (
        r"sample 7 \(7.bin\) could not be decoded: it is a hole. Repair or remove it, or pass skip_bad=N"
    )
    with pytest.raises(ValueError, match=message):
        list(Loader(subset(HoledFiles(), indices=[*[1] * 7, 7]), 4, store=store))


def test_the_gradient_and_metrics_count_only_what_was_trained():
    def step(module, batch):
        return {"loss": module(batch["samples"]).square()[:, 0]}

    net, plain = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)
    plain.load_state_dict(net.state_dict())
    trainer = Trainer({"train": Loader(Holed(30, HOLES), 4, shuffle=False, skip_bad=7)}, progress=False)
    model = Model(net, step, optimizer=torch.optim.SGD(net.parameters(), lr=1e-4, momentum=0.5))
    trainer.train(model, epochs=1)
    optimizer = torch.optim.SGD(plain.parameters(), lr=1e-4, momentum=0.5)
    for start in range(0, 30, 4):
        if kept := [[i, i + 0.5] for i in range(start, min(30, start + 4)) if i not in HOLES]:
            optimizer.zero_grad()
            plain(torch.tensor(kept)).square().mean().backward()
            optimizer.step()
    assert torch.equal(net.weight, plain.weight)
    assert trainer.evaluate(model, "train")["samples"] == 23


@pytest.mark.parametrize("store", [None, {}, {"decoded": True}])
def test_image_files_are_skipped_and_mixed_sizes_named_with_any_store(tmp_path, store):
    for name, size in {"a": 4, "b": 6}.items():
        Image.new("RGB", (size, size)).save(tmp_path / f"{name}.png")
    (tmp_path / "c.png").write_bytes((tmp_path / "a.png").read_bytes()[:45])

    def first(**options):
        kept = None if store is None else DataStore(**store)
        return Loader(open_data(tmp_path), 3, shuffle=False, store=kept, skip_bad=1, **options).peek()

    assert first(transforms=[transforms.Resize(2)])["samples"].shape == (2, 3, 2, 2)
    assert first(collate_fn=lambda samples: [x["samples"].shape[-1] for x in samples]) == [4, 6]
    with pytest.raises(ValueError, match=r"a\.png.*b\.png"):
        first()


@pytest.mark.parametrize("error", [MemoryError(), ImportError("codec"), OSError(errno.EMFILE, "Too many")])
def test_what_the_process_lacks_costs_no_sample(error):
    class Starved:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            if index == 2:
                raise error
            return np.zeros(1)

    with pytest.raises(type(error)) as caught:
        list(Loader(Starved(), 4, skip_bad=3))
    assert "while reading sample 2 (Starved)" in caught.value.__notes__
