"""A decoded store lends its pixels to the transforms. No user's code may reach them, or outlive them."""

import copy
import gc
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from headrace.stages import Loader, open_data
from headrace.stages import transforms as T
from headrace.stages._data._images import as_raw_images
from headrace.stages._data._parcel import Form
from headrace.stages._data._rows import Rows
from headrace.stages._fetching._packing import layout_of, pack, unpack
from headrace.stages._processes import _pickling
from headrace.store import DataStore
from support.pictures import encoded, file_of, planes_of, scene

PICTURES = [scene(16, 24, seed) for seed in range(6)]
PLANES = np.stack([planes_of(picture) for picture in PICTURES])


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    (folder / "kind").mkdir()
    for number, picture in enumerate(PICTURES):
        (folder / "kind" / f"{number}.png").write_bytes(file_of(picture))
    return open_data(folder)


def spoil(array):
    """A copy of the array, which is then changed in place."""
    kept = np.array(np.asarray(array))
    array[...] = 0
    return kept


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"transforms": [T.Resize((16, 24)), T.CenterCrop((16, 24))]},
        {"transforms": [lambda batch: batch | {"samples": spoil(batch["samples"])}]},
        {"transforms": [T.PerSample(lambda sample, rng: sample | {"samples": spoil(sample["samples"])})]},
        {"collate_fn": lambda samples: {"samples": np.stack([spoil(x["samples"]) for x in samples])}},
    ],
)
def test_changing_images_in_place_leaves_the_store_alone(reader, options):
    with Loader(reader, 1, shuffle=False, store=DataStore(decoded=True), **options) as loader:
        for _ in range(3):
            assert_array_equal(np.concatenate([spoil(batch["samples"]) for batch in loader]), PLANES)


@pytest.mark.parametrize("spills", [False, True])
def test_crops_are_those_of_the_files_and_outlive_the_store(reader, tmp_path, spills):
    def epochs(store):
        steps = [T.RandomResizedCrop(8), T.RandomHorizontalFlip(), T.ToFloat()]
        with Loader(reader, 4, transforms=steps, store=store) as loader:
            return [batch["samples"] for _ in range(2) for batch in loader]

    found = epochs(DataStore(decoded=True, memory=3000 if spills else None, spill=tmp_path))
    gc.collect()
    assert [x.tolist() for x in found] == [x.tolist() for x in epochs(None)]


def through_records(columns):
    layout = layout_of(rows := Rows(columns, Form.MAPPING))
    records = pack(rows, layout, len(next(iter(columns.values()))))
    return records, unpack([records], {layout.number: layout}, None).columns


def test_lent_pixels_are_read_only_and_keep_their_memory_from_being_used_again():
    large = scene(300, 400)  # enough to come from the pool of buffers
    records, columns = through_records({"samples": as_raw_images([encoded(large, "BMP", "a.bmp")])})
    (image,) = columns["samples"]
    assert np.shares_memory(image.values(), records.data) and not image.values().flags.writeable
    del records, columns
    through_records({"samples": as_raw_images([encoded(255 - large, "BMP")])})
    for same in (
        image,
        copy.deepcopy(image),
        pickle.loads(pickle.dumps(image, 4)),
        _pickling.unpack([bytearray(piece) for piece in _pickling.pack(image)]),  # to a worker process
        through_records({"samples": [image]})[1]["samples"][0],
    ):
        assert (same.place, same.nbytes) == ("a.bmp", large.size)
        assert_array_equal(same.decode(), planes_of(large))


def test_only_images_are_lent_and_each_finds_its_own_pixels():
    arrays = [np.frombuffer(b"abc", "u1"), np.arange(6).reshape(2, 3).T]
    first, second = (as_raw_images([encoded(x) for x in pair]) for pair in (PICTURES[:2], PICTURES[2:4]))
    records, found = through_records({"a": first, "arrays": arrays, "n": np.arange(2), "b": second})
    assert_array_equal([image.decode() for image in found["a"] + found["b"]], PLANES[:4])
    assert found["n"].tolist() == [0, 1]
    for array, expected in zip(found["arrays"], arrays, strict=True):
        assert_array_equal(array, expected, strict=True)
        assert not np.shares_memory(array, records.data)
