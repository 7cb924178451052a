"""`DataStore(cache=)`. Every miss is written, so a folder that stays as it is shows that nothing was read."""

import gc
import inspect
import json
import os
import pickle
import re
import resource
import shutil
import textwrap
import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import xarray as xr
import zarr

from headrace.stages import Loader, open_data, patches, subset
from headrace.store import DataStore
from support import formats, ranks, sources

VALUES = np.arange(1, 1601, dtype=np.int32).reshape(200, 8)
GROUPS = ["groups.h5", "list.txt"]


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def files(cache):
    return {file: file.read_bytes() for file in sorted(cache.glob("*/*.samples"))}


def size(cache):
    return sum(file.stat().st_size for file in cache.glob("*/*.samples"))


def launch(reader, cache, batch=16, seed=0, **settings):
    """A shuffled epoch's columns, in the order of the indices."""
    with Loader(reader, batch, seed=seed, store=DataStore(cache=cache, **settings)) as loader:
        batches = list(loader)
    order = np.argsort(np.concatenate([batch.indices for batch in batches]))
    columns = {name: [row for batch in batches for row in batch[name]] for name in batches[0]}
    return {name: [np.asarray(rows[at]).tolist() for at in order] for name, rows in columns.items()}


class Own:
    """Rows of different lengths, which are kept as pickles."""

    def __init__(self, key="a", length=200, width=0):
        self.key, self.length, self.width, self.asked, self.most = key, length, width, [], 0

    def __len__(self):
        return self.length

    def cache_key(self):
        return self.key

    def read(self, indices):
        self.asked += indices.tolist()
        self.most = max(self.most, len(indices))
        return {"index": indices, "text": [self.text(index) for index in indices]}

    def text(self, index):
        return f"{self.key}{index}" + "." * (self.width + index % 7)


def read_by(reader, cache, **options):
    """What a launch asked of the reader. Its batches must be right."""
    indices = range(len(reader))
    assert launch(reader, cache, **options) == {"index": [*indices], "text": [*map(reader.text, indices)]}
    return sorted(reader.asked)


def test_every_format_is_found_again_on_another_number_of_ranks(tmp_path, cache, long):
    formats.write_all(tmp_path)
    xr.Dataset(
        {"samples": (("time", "x"), formats.ROWS.astype("f4"))},
        {"time": np.arange(formats.SIZE).astype("M8[D]").astype("M8[ns]"), "x": np.arange(48)},
    ).to_netcdf(tmp_path / "a.nc")
    names = [name for name in [*formats.NAMES, "a.nc"] if name not in GROUPS]
    names = names if long else ["a.csv", "a.parquet", "v3.zarr", "gzip.h5", "images", "a.tar"]
    program = f"""
        from headrace.stages import Loader, open_data
        for name in {names}:
            with Loader(open_data(Path.cwd() / name), 6, store=DataStore(cache="cache")) as loader:
                list(loader)
        report(None)
    """
    ranks.reports(3, program, tmp_path)
    before = files(cache)
    stored = [name for name in names if open_data(tmp_path / name).on_storage]
    assert len({file.name[:32] for file in before}) == len(stored) > 4
    for name in names:
        reader = open_data(tmp_path / name)
        plain = launch(reader, None)
        assert launch(reader, cache, batch=5, seed=1) == plain, name
        assert files(cache) == before, name


@pytest.mark.parametrize("source", [x for x in sources.SOURCES if not re.search("groups|npz", x.__name__)])
def test_a_file_with_other_bytes_and_the_old_time_is_read_again(tmp_path, cache, source):
    path, holder = sources.written(tmp_path / "old", source, 1)
    _, other = sources.written(tmp_path / "new", source, 2)
    assert np.unique(launch(open_data(path), cache)["samples"][-1]) == [1]
    if "hdf5" in source.__name__:  # HDF5 shares what it knows of a file that is still open.
        gc.collect()
    times = holder.stat()
    holder.write_bytes(other.read_bytes())
    os.utime(holder, ns=(times.st_atime_ns, times.st_mtime_ns))
    sources.tick()
    assert np.unique(launch(open_data(path), cache)["samples"][-1]) == [2]


def test_a_chunk_that_is_removed_or_added_is_noticed(tmp_path, cache):
    array = zarr.create_array(path := tmp_path / "a.zarr", data=VALUES, chunks=(50, 8))
    for value in 1, 0, 2:
        array[150:] = value
        sources.tick()
        assert launch(open_data(path), cache)["samples"] == array[:].tolist()


def test_each_way_to_read_one_source_has_its_own_samples(tmp_path, cache):
    group = zarr.open_group(path := tmp_path / "a.zarr", mode="w")
    for name, values in {"a": VALUES[:8], "b": -VALUES[:8]}.items():
        group.create_array(name, data=values, chunks=(4, 4))
    group.create_array("kinds", shape=(8,), dtype=str)[:] = ["cat", "owl"] * 4
    sources.tick()
    ways = [
        *(partial(open_data, path, fields={"samples": x}) for x in ("a", "b", ["a", "b"], ["b", "a"])),
        partial(open_data, path, fields={"samples": ["a", "b"]}, stack=True),
        partial(open_data, path, fields={"samples": "a"}, dimension=1),
        *(
            partial(open_data, path, fields={"samples": "a", "labels": "kinds"}, classes=x)
            for x in (["cat", "owl"], ["owl", "cat"])
        ),
        *(partial(open_data, [path / x, path / y]) for x, y in ("ab", "ba")),
        *(lambda name=name: patches(open_data(path / name), (4,)) for name in "ab"),
    ]
    for way in ways:
        assert launch(way(), cache) == launch(way(), None)
    before = files(cache)
    for way in ways:
        assert launch(way(), cache) == launch(way(), None)
    assert files(cache) == before


def test_pixels_are_kept_apart_from_files(tmp_path, cache):
    path, _ = sources.written(tmp_path / "a", sources.image_folder)
    for _ in range(2):
        for images in "auto", "stored":
            for decoded in False, True:
                found = launch(open_data(path, images=images), cache, decoded=decoded)
                assert found == launch(open_data(path, images=images), None)
        assert len(files(cache)) == 4


def test_a_reader_of_your_own_is_known_by_its_key(cache):
    assert read_by(Own("a"), cache) == [*range(200)]
    assert read_by(Own("b"), cache) == [*range(200)]
    assert read_by(Own("a"), cache, batch=7, seed=1) == []


def test_a_bad_sample_that_nobody_wants_does_not_fail_its_chunk(cache):
    class Flawed(Own):
        chunks = range(0, 200, 50)

        def text(self, index):
            return str(1 // (index - 199))

    reader = Flawed()
    assert launch(subset(reader, indices=range(199)), cache)["text"] == ["-1"] * 199


def test_what_cannot_be_recognised_is_refused(tmp_path, cache):
    class Forwarding:
        def __len__(self):
            return 200

        def __getitem__(self, index):
            return index

        def __getattr__(self, name):
            return getattr(Own(), name)

    xr.Dataset({"samples": (("row", "x"), VALUES)}).to_netcdf(tmp_path / "a.nc")
    with xr.open_dataset(tmp_path / "a.nc") as lazy:
        for reader, why in [
            (Forwarding(), r"Forwarding.*cache_key\(\)"),
            (Own(None), r"Own.*cache_key\(\)"),
            (open_data(lazy), "xarray does not say"),
            (open_data(sources.hdf5_linked_groups(tmp_path, 1)[0]), "link.h5.*another file.*convert"),
        ]:
            with pytest.raises(TypeError, match=why):
                Loader(reader, 4, store=DataStore(cache=cache))


def test_settings_are_checked_and_copied(tmp_path):
    with pytest.raises(ValueError, match="Pass cache=folder"):
        DataStore(cache_size=10)
    for cache in True, "":
        with pytest.raises(TypeError, match="a folder's path"):
            DataStore(cache=cache)
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="file' cannot keep samples"):
        launch(Own(), tmp_path / "file")
    store = pickle.loads(pickle.dumps(DataStore(cache=tmp_path, cache_size=1e6)))
    assert f"cache={str(tmp_path)!r}, cache_size=1000000" in repr(store)


def test_a_folder_that_others_can_write_is_not_read(tmp_path, cache):
    read_by(Own(), cache)
    (own,) = cache.iterdir()
    cache.chmod(0o777)
    assert read_by(Own(), cache) == []
    own.chmod(0o770)
    with pytest.raises(PermissionError, match="others can write"):
        launch(Own(), cache)
    own.chmod(0o700)
    own.symlink_to(own.rename(tmp_path / "elsewhere"))
    with pytest.raises(OSError, match="cannot keep samples"):
        launch(Own(), cache)


def test_damage_anywhere_costs_only_a_second_reading(cache, long):
    read_by(Own(length=12), cache, batch=4)
    ((file, whole),) = files(cache).items()
    end = len(whole.rstrip(b"\0"))
    for at in range(0, end, 7 if long else end // 4):
        for damaged in whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]:
            for other in files(cache):
                other.unlink()
            file.write_bytes(damaged)
            assert read_by(Own(length=12), cache)
            assert not read_by(Own(length=12), cache)


def test_a_damaged_sample_spares_the_others(cache):
    read_by(Own(), cache, batch=1)
    ((file, whole),) = files(cache).items()
    file.write_bytes(whole.replace(b"a123", b"a124"))
    assert 123 in (asked := read_by(Own(), cache))
    assert len(asked) < 5


def test_a_killed_job_and_two_at_once_leave_what_they_read(tmp_path, cache):
    program = f"""
        import os
        from headrace.stages import Loader
        Own.__module__ = {__name__!r}
        alone = world().alone
        seen = []
        for batch in Loader(Own(length=4000), 10, seed=rank, ranks=alone, store=DataStore(cache="cache")):
            assert batch["text"] == [Own().text(index) for index in batch.indices]
            seen += batch.indices.tolist()
            if len(seen) == 100:
                report(seen)
                world().gather(None)
                os.kill(os.getpid(), 9)
    """
    done = ranks.run(2, inspect.getsource(Own) + textwrap.dedent(program), tmp_path)
    assert done.returncode
    seen = {index for file in tmp_path.glob("report-*") for index in json.loads(file.read_text())}
    assert len(seen) > 100, done.stderr
    assert seen.isdisjoint(read_by(Own(length=4000), cache, batch=500))


def test_data_larger_than_the_limit_keeps_one_part(cache, caplog):
    options = {"cache_size": 500_000, "batch": 4}
    read_by(first := Own(width=5000), cache, **options)
    assert "reached its limit" in caplog.text
    second, third = (read_by(Own(width=5000), cache, seed=seed, **options) for seed in (1, 2))
    assert 100 <= len(third) <= len(second) < min(200, 110 + first.most)  # a call's samples are kept together
    assert set(third) <= set(second)
    assert size(cache) <= 500_000
    read_by(Own(width=5000), cache, cache_size=100_000)
    assert size(cache) <= 100_000


def test_the_longest_unused_source_makes_room_and_other_files_stay(cache):
    def launched(key):
        gc.collect()
        sources.tick()
        return read_by(Own(key, width=5000), cache, cache_size=2_500_000)

    launched("a")
    (own,) = cache.iterdir()
    others = [cache / next(iter(files(cache))).name, own / "notes.txt", own / "mine.samples.bak"]
    for other in others:
        other.write_text("mine")
        os.utime(other, (0, 0))
    assert [bool(launched(key)) for key in "bacacb"] == [True, False, True, False, False, True]
    assert size(cache) <= 2_500_000
    assert all(other.exists() for other in others)


def test_the_run_goes_on_when_nothing_can_be_written(cache, caplog):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, before[1]))
    try:
        assert read_by(Own(), cache) == [*range(200)]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert caplog.text.count("cannot be written") == 1
    assert not files(cache)


def test_the_folder_may_be_removed_during_a_run(cache):
    read_by(Own(), cache)
    with Loader(reader := Own(), 16, store=DataStore(cache=cache)) as loader:
        shutil.rmtree(cache)
        assert sorted(x for batch in loader for x in batch["text"]) == sorted(map(reader.text, range(200)))


class Files(SimpleHTTPRequestHandler):
    def send_head(self):
        if self.command == "GET" and "/c/" in self.path:
            self.server.fetched.append(self.path)
        if self.headers["Authorization"] != "Basic bWU6c2VjcmV0" or not self.path.endswith("?token=1"):
            return self.send_error(403)
        return super().send_head()

    def send_header(self, name, value):
        if name == "Last-Modified" and self.server.tells == "ETag":
            with open(self.translate_path(self.path), "rb") as file:  # noqa: PTH123
                name, value = "ETag", f'"{hash(file.read())}"'
        if name != "Last-Modified" or self.server.tells:
            super().send_header(name, value)

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server(("127.0.0.1", 0), partial(Files, directory=tmp_path)) as server:
        server.array = zarr.create_array(tmp_path / "a.zarr", data=VALUES, chunks=(10, 8), compressors=None)
        server.fetched, server.url = [], f"http://me:secret@127.0.0.1:{server.server_port}/a.zarr?token=1"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.mark.parametrize(("tells", "spill"), [("ETag", "auto"), ("ETag", False), ("Last-Modified", "auto")])
def test_a_server_gives_each_chunk_once_until_one_changes(web, cache, tells, spill):
    def fetches():
        web.fetched.clear()
        found = launch(open_data(web.url), cache, memory=VALUES.nbytes // 10, spill=spill)
        assert found["samples"] == web.array[:].tolist()
        return list(Counter(web.fetched).values())

    web.tells = tells
    assert fetches() == [1] * 20
    assert fetches() == []
    web.array[195] = -1
    assert fetches()
    web.array[190:] = 0  # This removes the chunk.
    assert fetches()
    assert not any(b"secret" in data for data in files(cache).values())


def test_a_server_that_tells_no_versions_is_refused(web, cache):
    web.tells = None
    with pytest.raises(ValueError, match=r"a\.zarr.*neither a strong ETag nor Last-Modified") as caught:
        launch(open_data(web.url), cache)
    assert "secret" not in str(caught.value)
