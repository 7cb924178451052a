"""`patches`, against NumPy's slices."""

import multiprocessing
import pickle
import shutil
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from threading import Thread

import h5py
import netCDF4
import numpy as np
import pytest
import torch
import xarray
import zarr
from numpy.testing import assert_array_equal
from PIL import Image

from headrace.stages import (
    ByChunk,
    Loader,
    concat,
    merge,
    open_data,
    patches,
    split,
    subset,
    transforms,
    windows,
)
from headrace.store import DataStore
from headrace.trainer import Model, Trainer
from support.ranks import reports


def sliced(rows, size, stride=None):
    """The origins and the tiles."""
    starts = [
        sorted({*range(0, length - side + 1, step), length - side})
        for length, side, step in zip(rows.shape[-len(size) :], size, stride or size, strict=True)
    ]
    origins = np.array(list(product(range(len(rows)), *starts)))
    return origins, np.stack([rows[row, ..., *map(slice, at, np.add(at, size))] for row, *at in origins])


def check(reader, rows, size, stride=None, field="samples"):
    origins, tiles = sliced(rows, size, stride)
    cut = pickle.loads(pickle.dumps(patches(reader, size, stride=stride)))
    assert len(cut) == len(tiles) and cut.fields[field].shape == tiles.shape[1:]
    rng = np.random.default_rng(0)
    for indices in (rng.permutation(len(cut)), rng.integers(0, len(cut), 3), [len(cut) - 1]):
        found = cut.read(indices)
        assert_array_equal(found[field], tiles[indices])
        assert_array_equal(found["origins"], origins[indices], strict=True)


def written(kind, path, values, chunks, axis=0):
    """A reader of `values`, whose `axis` counts the rows."""
    names = list("abcde"[: values.ndim])
    if kind == "memory":
        return open_data({"samples": values}, dimension=axis)
    if kind in ("npy", "fortran"):
        np.save(path := path.with_suffix(".npy"), np.asfortranarray(values) if kind == "fortran" else values)
    elif kind in ("zarr", "sharded", "zip", "xarray"):
        shards = tuple(2 * side for side in chunks) if kind == "sharded" else None
        group = zarr.create_group(path)
        group.create_array("samples", data=values, chunks=chunks, shards=shards, dimension_names=names)
        if kind == "xarray":
            return open_data(xarray.open_zarr(path, chunks=None, consolidated=False), dimension=axis)
        if kind == "zip":
            return open_data(shutil.make_archive(str(path), "zip", path), dimension=axis, strict=True)
    elif kind.startswith("h5"):
        options = {"h5": {}, "h5 chunks": {"chunks": chunks}}.get(
            kind, {"chunks": chunks, "compression": kind[3:]}
        )
        with h5py.File(path := path.with_suffix(".h5"), "w") as file:
            file.create_dataset("samples", data=values.astype(">f4"), **options)
    else:
        with netCDF4.Dataset(path := path.with_suffix(".nc"), "w", format=kind) as file:
            for name, length in zip(names, values.shape, strict=True):
                file.createDimension(name, None if name == "a" else length)
            options = {"chunksizes": chunks, "zlib": True} if kind == "NETCDF4" else {}
            packed = file.createVariable("samples", "i4", names, fill_value=-1, **options)
            packed.scale_factor = 0.5
            packed[:] = values
            file.createVariable("other", "i2", names[:1])[:] = 0
        return open_data(path, fields={"samples": "samples"}, dimension=axis)
    return open_data(path, dimension=axis)


def numbers(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype="float32").reshape(shape)


KINDS = "memory,npy,fortran,zarr,sharded,zip,xarray,h5,h5 chunks,h5 gzip,h5 lzf,NETCDF4,NETCDF3_CLASSIC"


@pytest.mark.parametrize("kind", KINDS.split(","))
def test_tiles_are_numpys_slices(kind, tmp_path):
    rng = np.random.default_rng(list(kind.encode()))
    for case, grid in enumerate([(2500,), (71, 45), (45, 83), (13, 25, 14)]):
        shape = (int(rng.integers(1, 4)), *[2] * int(rng.integers(2)), *grid)
        size = tuple(int(rng.integers(n // 5, n + 1)) for n in grid)
        stride = tuple(int(rng.integers(n // 2 + 1, n + 4)) for n in size) if case != 1 else None
        rows, axis = numbers(*shape), int(rng.integers(len(shape))) * (case % 2)
        values = np.ascontiguousarray(np.moveaxis(rows, 0, axis))
        chunks = tuple(int(rng.integers(n // 3 + 1, n + 1)) for n in values.shape)
        check(written(kind, tmp_path / str(case), values, chunks, axis), rows, size, stride)


def test_it_combines_with_the_other_views(tmp_path):
    rows, size, stride = numbers(7, 40, 37), (16, 20), (9, 20)
    reader = written("zarr", tmp_path / "a", rows, (3, 17, 11))
    check(subset(reader, indices=[5, 0, 5]), rows[[5, 0, 5]], size, stride)
    check(concat(reader, -rows), np.concatenate([rows, -rows]), size, stride)
    pairs = windows(split(reader, test=0.3, shuffle=False)["train"], {"samples": [-1, 0], "responses": [1]})
    check(pairs, np.stack([rows[:3], rows[1:4]], 1), size, stride)
    check(pairs, rows[2:5, None], size, stride, "responses")
    cut, tiles = patches(reader, size), sliced(rows, size)[1]
    assert_array_equal(concat(subset(cut, first=2), cut).read([1, 2])["samples"], tiles[[1, 0]])
    with pytest.raises(ValueError, match=r"patches\(windows"):
        windows(subset(cut, first=9), {"samples": [0, 1]})
    with pytest.raises(ValueError, match="their own axis"):
        patches(windows(reader, {"samples": [0, 1]}), (1, 8, 8))


def test_several_files_and_channels(tmp_path):
    wind, land = numbers(5, 40, 37), -numbers(40, 37)
    for name, part in {"a": slice(2), "b": slice(2, 5)}.items():
        arrays = {
            "u": (("time", "y", "x"), wind[part]),
            "land": (("y", "x"), land),
            "n": ("time", np.r_[part]),
        }
        encoding = {"u": {"chunksizes": (2, 9, 35), "zlib": True}}
        xarray.Dataset(arrays, {"time": np.r_[part]}).to_netcdf(tmp_path / f"{name}.nc", encoding=encoding)
    fields = {"samples": ["u", "land"], "land": "land", "step": "n"}
    for path, count in ((tmp_path / "*.nc", 5), (tmp_path / "a.nc", 2)):
        reader = open_data(str(path), fields=fields, stack=True)
        whole = reader.read(range(count))
        assert whole["samples"].shape == (count, 2, 40, 37)
        check(reader, whole["samples"], (16, 20), (9, 20))
        check(reader, whole["land"], (16, 20), (9, 20), "land")
        found = patches(reader, (20, 37)).read(range(2 * count))
        assert_array_equal(found["step"], found["origins"][:, 0])


def test_masks_move_with_tiles_and_origins_and_labels_do_not():
    rows = numbers(3, 2, 20, 20)
    data = merge({"samples": rows, "mask": rows[:, 0], "name": list("abc")}, {"labels": np.arange(3)})
    (batch,) = Loader(patches(data, (8, 8)), 27, transforms=[transforms.RandomCrop(5)])
    assert_array_equal(batch["mask"], batch["samples"][:, 0])
    assert_array_equal(batch["labels"], batch["origins"][:, 0])
    assert batch["name"] == ["abc"[row] for row in batch["labels"]]
    assert sorted(batch["origins"].tolist()) == sliced(rows, (8, 8))[0].tolist()


@pytest.mark.parametrize(("offsets", "stride"), [([0], (3, 2)), ([0], None), ([0, 1], (4, 5))])
def test_the_parts_of_a_split_share_no_value(offsets, stride):
    cut = patches(windows(numbers(9, 18, 15), {"samples": offsets}), (4, 5), stride=stride)
    with pytest.raises(ValueError, match="tiles up to"):
        split(cut, test=0.2)
    for fraction in (0.1, 0.23, 0.37, 0.5):
        train, test = (
            x.read(range(len(x)))["samples"] for x in split(cut, test=fraction, shuffle=False).values()
        )
        assert not np.intersect1d(train, test).size
    assert len(split(patches(numbers(2, 8, 10), (4, 5)), test=0.25)["test"]) == 2


def test_what_cannot_be_cut_is_refused(tmp_path):
    rows = numbers(2, 20, 20)
    for name in "ab":
        (tmp_path / name).mkdir()
        Image.new("RGB", (20, 20)).save(tmp_path / name / "0.png")
    for reader, name in (
        (open_data(tmp_path), tmp_path.name),
        (torch.utils.data.Subset(rows, [0]), "Subset"),
    ):
        with pytest.raises(TypeError, match=name):
            patches(reader, (8, 8))
    for data, size, message in [
        ({"samples": rows, "mask": rows[:, ::2, ::2]}, (8, 8), "same places"),
        ({"samples": rows, "mask": rows[..., None]}, (8, 8), "same places"),
        ({"samples": rows[..., None], "mask": rows}, (8, 8, 1), "same places"),
        (rows, (8, 21), "does not fit"),
        (rows[0], (8, 8), "first axis of length 1"),
        (patches(rows, (8, 8)), (4, 4), "only once"),
    ]:
        with pytest.raises(ValueError, match=message):
            patches(data, size)


@pytest.mark.parametrize("kind", ["zarr", "h5", "nc", "npy"])
def test_a_row_far_larger_than_memory(kind, tmp_path):
    path, shape, chunks, values = (
        tmp_path / f"a.{kind}",
        (1, 400_000, 400_000),
        (1, 500, 500),
        numbers(300, 300),
    )
    values, corner = values.astype("int32"), np.s_[0, -300:, -300:]
    if kind == "zarr":
        zarr.create_array(path, shape=shape, chunks=chunks, dtype="int32")[corner] = values
    elif kind == "h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("samples", shape, "int32", chunks=chunks, compression="gzip")[corner] = values
    elif kind == "nc":
        with netCDF4.Dataset(path, "w") as file:
            names = [file.createDimension(*each).name for each in zip("tab", shape, strict=True)]
            file.createVariable("samples", "i4", names, chunksizes=chunks, zlib=True)[corner] = values
    else:
        np.lib.format.open_memmap(path, "w+", "int32", shape)[corner] = values
    cut = patches(open_data(path), (300, 300))
    (batch,) = Loader(subset(cut, indices=[len(cut) - 1]), 1)
    assert_array_equal(batch["samples"][0], values)
    assert batch["origins"].tolist() == [[0, 399_700, 399_700]]


@pytest.fixture
def served(tmp_path):
    """The address of `tmp_path`, and how often each chunk was fetched."""
    fetched = Counter()

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if "/c/" in self.path and not self.headers["Range"]:
                fetched[self.path.partition("/c/")[2]] += 1
            super().do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        (thread := Thread(target=server.serve_forever, args=(0.01,))).start()
        yield f"http://127.0.0.1:{server.server_port}", fetched
        server.shutdown()
        thread.join()


def test_only_the_touched_chunks_of_a_huge_row_are_fetched_and_once(tmp_path, served):
    url, fetched = served
    array = zarr.create_array(
        tmp_path / "a.zarr", shape=(1, 100_000, 100_000), chunks=(1, 200, 200), dtype="f4"
    )
    array[0, :400, :800] = values = numbers(400, 800)
    cut = patches(open_data(f"{url}/a.zarr"), (64, 64), stride=48)
    loader = Loader(subset(cut, first=10), 3, store=DataStore())
    fetched.clear()
    for batch in [*loader, *loader]:
        for tile, (_, y, x) in zip(batch["samples"], batch["origins"], strict=True):
            assert_array_equal(tile, values[y : y + 64, x : x + 64])
    assert fetched == {"0/0/0": 1, "0/0/1": 1, "0/0/2": 1}


JOB = """
import torch
from headrace.stages import Loader, open_data, patches
from headrace.trainer import Model, Trainer
cut = patches(open_data(sys.argv[1]), (16, 20), stride=(9, 13))
def step(module, batch):
    shift = batch["origins"].sum(1)[:, None, None, None]
    return {"map": batch["samples"] + shift, "origins": batch["origins"]}
trainer = Trainer({"predict": Loader(cut, 14, shuffle=True)})
for _ in range(2):
    trainer.predict(Model(torch.nn.Linear(1, 1), step), "out.zarr", step=step, stitch=True)
report(None)
"""


def test_ranks_fetch_each_chunk_once_and_stitch_their_outputs(tmp_path, served):
    (url, fetched), rows = served, numbers(3, 2, 50, 90)
    zarr.create_array(tmp_path / "a.zarr", data=rows, chunks=(2, 1, 30, 70))
    reports(2, JOB, tmp_path, f"{url}/a.zarr")
    assert len(fetched) == 16 and set(fetched.values()) == {1}
    sums, counts = np.zeros((2, *rows.shape))
    origins, tiles = sliced(rows, (16, 20), (9, 13))
    for (row, y, x), tile in zip(origins, tiles, strict=True):
        sums[row, :, y : y + 16, x : x + 20] += tile + (row + y + x)
        counts[row, :, y : y + 16, x : x + 20] += 1
    out = zarr.open_group(tmp_path / "out.zarr", mode="r")
    assert_array_equal(out["map"][:], (sums / counts).astype("float32"), strict=True)
    assert_array_equal(out["origins"][:], origins)


def stitched(reader, path, step=None, **options):
    model = Model(torch.nn.Identity(), lambda module, batch: 0)
    Trainer({"predict": Loader(reader, 7, **options)}).predict(model, path, step=step, stitch=True)
    return zarr.open_group(path, mode="r")["predictions"]


def test_stitching_across_the_outputs_chunks_and_what_it_refuses(tmp_path):
    rows = numbers(1, 1300, 1100)
    found = stitched(patches(rows, (300, 200), stride=(250, 170)), tmp_path / "a")
    assert found.nchunks > 1
    assert_array_equal(found[:], rows, strict=True)
    classes = numbers(2, 8, 8).astype("int64")
    assert_array_equal(stitched(patches(classes, (4, 4)), tmp_path / "b")[:], classes, strict=True)
    for reader, step, message in [
        (patches(classes, (5, 5)), None, "no class"),
        (subset(patches(classes, (4, 4)), first=3), None, "patches last"),
        (patches(classes, (4, 4)), lambda _, batch: batch["samples"][:, ::2, ::2], "nothing to stitch"),
    ]:
        with pytest.raises(ValueError, match=message):
            stitched(reader, tmp_path / "c", step)
    with pytest.raises(ValueError, match="flips or turns its tiles at random"):
        stitched(patches(classes, (4, 4)), tmp_path / "c", transforms=[transforms.RandomHorizontalFlip()])


def test_a_lost_chunk_spoils_only_its_tiles(tmp_path):
    rows = numbers(1, 80, 80)
    zarr.create_array(tmp_path / "a", data=rows, chunks=(1, 40, 40))
    (tmp_path / "a/c/0/1/0").unlink()
    with pytest.raises(ValueError, match="c/0/1/0"):
        archive = shutil.make_archive(str(tmp_path / "a"), "zip", tmp_path / "a")
        patches(open_data(archive, strict=True), (5, 5))[15 * 16 + 6]
    rows[:, 40:, :40] = np.nan
    cut = patches(open_data(tmp_path / "a", strict=True), (20, 20))
    assert_array_equal(stitched(cut, tmp_path / "out", skip_bad=4)[:], rows)


@pytest.mark.parametrize("kind", ["npy", "zarr", "h5 gzip"])
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_by_chunk_in_a_forked_child_and_after_a_change(kind, tmp_path):
    rows = numbers(2, 70, 50)
    cut, tiles = (
        patches(written(kind, tmp_path / "a", rows, (1, 40, 30)), (16, 16)),
        sliced(rows, (16, 16))[1],
    )
    (batch,) = Loader(cut, len(cut), order=ByChunk(2))
    assert sorted(batch["samples"].flatten(1).tolist()) == sorted(tiles.reshape(len(cut), -1).tolist())
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_array_equal(cut[7]["samples"], tiles[7])
    )
    child.start()
    child.join()
    assert child.exitcode == 0
    (path,) = tmp_path.iterdir()
    shutil.rmtree(path / "samples/c") if path.is_dir() else path.write_bytes(path.read_bytes() + b"x")
    with pytest.raises(Exception, match=r"changed|removed"):
        cut.read([7])
