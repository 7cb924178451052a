"""Users' own readers and torch datasets, and the batches that they give."""

import pickle
import sqlite3
import threading
from collections import OrderedDict, UserDict, namedtuple

import numpy as np
import pytest
import torch
import trio
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from headrace.stages import Batch, Loader, split
from headrace.stages._data._columns import stack
from headrace.stages.transforms import ToFloat
from support.loading import READERS, AsyncBySample, ByBatch, BySample


def first_batch(reader, size=3, **options):
    return Loader(reader, size, shuffle=False, **options).peek()


@pytest.mark.parametrize(
    "sample",
    [
        lambda i: (torch.full((2, 3), i / 2), i),
        lambda i: (np.arange(3, dtype="i2") + i, i / 2, i > 0, np.float32(i)),
        lambda i: [torch.full((2,), i), i],
        lambda i: {"x": torch.full((2,), i, dtype=torch.bfloat16), "y": torch.tensor(i)},
        lambda i: {"pair": (np.ones(2) * i, i), "meta": {"id": i, "size": np.array([i, 2])}},
    ],
)
def test_batches_equal_torchs_own(sample):
    dataset = [sample(i) for i in range(3)]
    batch = first_batch(dataset)
    assert isinstance(batch, Batch)
    torch.testing.assert_close(batch, next(iter(DataLoader(dataset, 3))), rtol=0, atol=0)


def test_a_tuple_batch_unpacks_and_has_names():
    batch = first_batch(TensorDataset(torch.arange(5.0), torch.arange(5) * 2))
    samples, labels = batch
    assert batch["samples"] is samples
    assert batch["labels"] is labels
    copy = pickle.loads(pickle.dumps(batch))
    assert (copy["labels"].tolist(), copy.indices.tolist(), copy.loss_scale) == ([0, 2, 4], [0, 1, 2], 1)


def test_a_lone_array_is_the_field_samples():
    batch = first_batch([np.array([i, i], ">i4") for i in range(3)])
    assert (lambda samples: samples.tolist())(**batch) == [[0, 0], [1, 1], [2, 2]]


@pytest.mark.parametrize("dtype", ["?", "u1", ">i2", "f2", ">c16"])
@pytest.mark.parametrize(
    "cut", [np.s_[0, 0, ...], np.s_[:0], np.s_[:2], np.s_[:2, ::-1], np.s_[:2, :1], np.s_[:]], ids=str
)
def test_rows_of_any_type_and_layout_are_stacked_into_a_new_array(dtype, cut):
    whole = (np.arange(3 * 40 * 70).reshape(3, 40, 70) % 11).astype(dtype)
    whole.flags.writeable = False
    rows = [each[cut] for each in whole]
    stacked = stack(rows)
    assert stacked.tolist() == [row.tolist() for row in rows]
    assert stacked.dtype == whole.dtype.newbyteorder("=") and stacked.flags.carray


def test_text_and_ragged_values_are_lists():
    batch = first_batch([{"text": "ab" * i, "tokens": list(range(i))} for i in range(3)])
    assert batch["text"] == ["", "ab", "abab"]
    assert [(x.dtype, x.tolist()) for x in batch["tokens"]] == [(torch.int64, [*range(i)]) for i in range(3)]


def test_a_list_from_read_stays_a_list_unless_it_holds_numbers():
    class Lists(ByBatch):
        def read(self, indices):
            return {"rows": [np.ones(2) for _ in indices], "n": indices.tolist(), "s": indices.astype(str)}

    batch = first_batch(Lists(3))
    assert [row.tolist() for row in batch["rows"]] == [[1, 1]] * 3
    assert isinstance(batch["rows"], list)
    assert (batch["n"].tolist(), batch["s"]) == ([0, 1, 2], ["0", "1", "2"])


def test_collate_fn_gets_the_very_samples():
    dataset = [namedtuple("Pair", "x y")(1, 2), {"other": "keys"}, object()]
    assert first_batch(dataset, collate_fn=lambda samples: list(map(id, samples))) == list(map(id, dataset))


def test_collate_fn_after_a_transform_gets_tensors():
    def collate(samples):
        return pad_sequence([tokens for tokens, _ in samples], batch_first=True)

    def double(batch):
        return batch | {"samples": [row * 2 for row in batch["samples"]]}

    dataset = [(torch.arange(1, i + 2), i) for i in range(3)]
    batch = first_batch(dataset, transforms=[double], collate_fn=collate)
    assert batch.tolist() == [[2, 0, 0], [2, 4, 0], [2, 4, 6]]


def test_kept_batches_survive_a_reader_that_reuses_its_buffer():
    class Reusing(ByBatch):
        buffer = np.zeros(1000)

        def read(self, indices):
            self.buffer[: len(indices)] = indices
            return {"samples": self.buffer[: len(indices)]}

    for batch in list(Loader(Reusing(200), 4)):
        assert batch["samples"].tolist() == batch.indices.tolist()


def test_changing_a_batch_leaves_the_data_alone():
    dataset = [{"same": np.zeros(2), "ragged": np.zeros(i + 1)} for i in range(3)]
    batch = first_batch(dataset)
    for tensor in [batch["same"], *batch["ragged"]]:
        tensor += 1
    assert not any(array.any() for sample in dataset for array in sample.values())


def test_samples_of_one_batch_are_read_on_several_threads():
    barrier = threading.Barrier(4, timeout=30)

    class Meeting(BySample):
        thread_safe = True

        def __getitem__(self, index):
            barrier.wait()
            return index

    assert first_batch(Meeting(4), 4, workers=4)["samples"].tolist() == [0, 1, 2, 3]


async def test_an_async_reader_has_exactly_its_workers_in_flight():
    full = trio.Event()

    class Waiting(AsyncBySample):
        flying = most = 0

        async def __getitem__(self, index):
            self.flying += 1
            self.most = max(self.most, self.flying)
            if self.flying == 50:
                full.set()
            await full.wait()
            self.flying -= 1
            return index

    async with Loader(reader := Waiting(400), 8, workers=50).open() as batches:
        assert sum([len(batch["samples"]) async for batch in batches]) == 400
    assert reader.most == 50


def test_two_loaders_share_one_open_reader_on_one_thread():
    class Database:
        entered = left = 0

        def __len__(self):
            return 400

        def __enter__(self):
            self.entered += 1
            self.connection = sqlite3.connect(":memory:")

        def read(self, indices):
            return {
                "samples": [self.connection.execute("select ?", [i]).fetchone()[0] for i in indices.tolist()]
            }

        def __exit__(self, *error):
            self.connection.close()
            self.left += 1

    parts = split(reader := Database(), validation=0.1)
    seen = []
    with Loader(parts["train"], 4) as train:
        for batch in train:
            seen += batch["samples"].tolist()
            if batch.step == 1:
                with Loader(parts["validation"], 4) as validation:
                    seen += [value for batch in validation for value in batch["samples"].tolist()]
    assert sorted(seen) == list(range(400))
    assert (reader.entered, reader.left) == (1, 1)


@pytest.mark.parametrize("kind", READERS)
def test_a_readers_error_names_the_stage_and_the_sample(kind):
    class Fussy(list):
        def append(self, index):
            if index == 37:
                raise KeyError("gone")

        def extend(self, indices):
            for index in indices:
                self.append(index)

    reader = kind(100)
    reader.asked, reader.thread_safe = Fussy(), True
    loader = Loader(reader, 8, shuffle=False)
    with pytest.raises(KeyError) as caught:
        list(loader)
    assert caught.value.args == ("gone",)
    assert caught.value.__notes__[0].startswith(
        f"while reading sample 37 ({kind.__name__}). Repair or remove"
    )
    assert caught.value.__notes__[1].startswith("in the stage 'read', on epoch 0, step 4")
    assert loader.state_dict()["step"] == 4


def test_a_reader_that_cannot_open_says_so():
    class Locked(ByBatch):
        async def __aenter__(self):
            raise PermissionError("locked")

        async def __aexit__(self, *error):
            pass

    with pytest.raises(PermissionError, match="opening or closing the reader Locked"):
        list(Loader(Locked(9), 3))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (np.zeros(3), "returned ndarray; it must return a dict"),
        ({"x": np.zeros(7)}, "returned 7 rows for the field 'x' when given 3 indices"),
        ({"x": 1.5}, "returned a single float for the field 'x'"),
    ],
)
def test_a_wrong_result_from_read_is_explained(result, message):
    class Wrong(ByBatch):
        def read(self, indices):
            return result

    with pytest.raises((TypeError, ValueError), match=message):
        first_batch(Wrong(9))


def test_samples_with_other_fields_are_refused():
    with pytest.raises(ValueError, match=r"fields \['a'\] and another \['a', 'b'\]"):
        first_batch([{"a": 1}, {"a": 1, "b": 2}])


def test_batches_go_to_the_device():
    assert first_batch(ByBatch(3), device="meta")["samples"].device.type == "meta"
    collated = first_batch(BySample(3), device="meta", collate_fn=lambda samples: {"x": [torch.ones(1)]})
    assert collated["x"][0].device.type == "meta"


@pytest.mark.parametrize("transforms", [[], [ToFloat()]])
def test_read_is_called_once_per_batch_however_batches_travel(transforms):
    class Padding(ByBatch):
        def read(self, indices):
            return {"samples": np.ones((len(indices), indices.max() % 3 + 1))}

    for batch in Loader(Padding(2000), 4, transforms=transforms):
        assert batch["samples"].shape == (4, batch.indices.max() % 3 + 1)


def test_a_tuple_keeps_its_order_when_a_transform_rebuilds_the_dict():
    def rebuild(batch):
        return {"extra": batch["labels"] * 0, "labels": batch["labels"], "samples": batch["samples"]}

    batch = first_batch((np.arange(3) + 10, np.arange(3)), transforms=[rebuild])
    assert [x.tolist() for x in batch] == [[10, 11, 12], [0, 1, 2], [0, 0, 0]]


def test_a_dict_with_attribute_access_is_a_sample():
    class Sample(dict):
        __getattr__ = dict.__getitem__

    assert first_batch([Sample(x=1)])["x"].tolist() == [1]


def test_an_async_reader_behind_a_plain_wrapper_is_refused():
    with pytest.raises(TypeError, match="returned a coroutine"):
        first_batch(torch.utils.data.Subset(AsyncBySample(5), [1]))


def test_a_torch_dataset_may_use_the_names_read_and_chunks_for_its_own_things():
    class Texts(torch.utils.data.Dataset):
        chunks = ("ab", "cd", "ef")

        def __len__(self):
            return 3

        def read(self, text):
            return text.upper()

        def __getitem__(self, index):
            return self.read(self.chunks[index])

    assert first_batch(Texts())["samples"] == ["AB", "CD", "EF"]


@pytest.mark.parametrize("make", [dict, list, tuple, lambda pairs: torch.ones(2), UserDict, OrderedDict])
def test_what_collate_fn_makes_carries_the_batchs_attributes(make):
    expected = make([("a", 1)])
    batch = first_batch(BySample(2), collate_fn=lambda samples: make([("a", 1)]))
    assert isinstance(batch, type(expected))
    assert repr(batch) == repr(expected)
    assert (batch.loss_scale, batch.global_size, batch.step) == (1, 2, 0)
