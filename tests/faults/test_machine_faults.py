"""What fails in the machine is never blamed on a sample."""

import errno
import os
import resource
import socket
from contextlib import contextmanager, suppress
from urllib.error import HTTPError

import h5py
import numpy as np
import psutil
import pytest
from PIL import Image

from headrace.stages import Loader, open_data
from headrace.store import DataStore
from support import sources
from support.scenarios import check_scenarios, meet


def system(number):
    return OSError(number, os.strerror(number))


def wrapped(inner, link):
    outer = ValueError("cannot load it")
    setattr(outer, link, inner)
    return outer


class ReadTimeout(Exception):
    pass


FAULTS = [
    *map(system, [errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.EACCES, errno.ETIMEDOUT, errno.EHOSTDOWN]),
    wrapped(system(errno.EIO), "__cause__"),
    wrapped(wrapped(MemoryError(), "__cause__"), "__context__"),
    ExceptionGroup("several", [KeyError(), system(errno.ESTALE)]),
    KeyError("Unable to open object (file read failed: errno = 112, error message = 'Host is down')"),
    RuntimeError("can't start new thread"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    ReadTimeout(),
    socket.gaierror(socket.EAI_NONAME, "Name or service not known"),
    HTTPError("", 503, "busy", None, None),
]
BAD_DATA = [
    OSError(-51, "NetCDF: Unknown file format"),
    ValueError("[Errno 1094995529] Invalid data found when processing input: '5.mp4'"),
    OSError("image file is truncated"),
    wrapped(EOFError(), "__cause__"),
    FileNotFoundError(errno.ENOENT, "No such file", f"{__file__}.jpg"),
    HTTPError("", 404, "not found", None, None),
]


class Failing:
    def __init__(self, error):
        self.error = error

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == 5:
            self.error.__notes__ = []
            raise self.error
        return np.float32([index])


def count(loader):
    return sum(batch.global_size for batch in loader)


@pytest.mark.parametrize("processes", [0, 1])
@pytest.mark.parametrize("error", FAULTS, ids=repr)
def test_a_fault_in_a_users_reader_is_raised(error, processes):
    with (
        Loader(Failing(error), 4, skip_bad=8, processes=processes) as loader,
        pytest.raises(Exception) as caught,
    ):
        count(loader)
    assert "while reading sample 5 (Failing)" in caught.value.__notes__


@pytest.mark.parametrize("error", BAD_DATA, ids=repr)
def test_bad_data_is_still_skipped(error):
    assert count(Loader(Failing(error), 4, skip_bad=8)) == 7


def test_the_empty_folder_of_a_lost_mount_is_no_missing_sample(tmp_path):
    (tmp_path := tmp_path / "mount").mkdir()  # the tests' own folders are many, as samples' would be
    error = FileNotFoundError(errno.ENOENT, "No such file", str(tmp_path / "cats" / "5.jpg"))
    with pytest.raises(FileNotFoundError):
        count(Loader(Failing(error), 4, skip_bad=8))


def test_a_sample_whose_own_folder_is_empty_is_skipped(tmp_path):
    for number in range(200):
        (tmp_path / str(number)).mkdir()
    error = FileNotFoundError(errno.ENOENT, "No such file", str(tmp_path / "5" / "scan.npy"))
    assert count(Loader(Failing(error), 4, skip_bad=8)) == 7


@contextmanager
def limited(kind, most):
    limits = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, limits)


def no_descriptors_cost_no_sample(folder):
    folder.mkdir()
    count(Loader(np.ones(4), 2, skip_bad=1))
    for source in sources.SOURCES:
        reader = open_data(sources.written(folder / source.__name__, source)[0])
        loader, values = Loader(reader, 4, skip_bad=8, store=None), []
        with limited(resource.RLIMIT_NOFILE, 3), suppress(OSError):
            values += [batch["samples"] for batch in loader]
        assert all((each == 1).all() for each in values), source
        assert count(loader) == sources.ROWS, source


def no_descriptors_give_no_fill_values(folder):
    folder.mkdir()
    layout = h5py.VirtualLayout((2, sources.ROWS, 4), "u1")
    for row in range(2):
        path, _ = sources.written(folder / str(row), sources.hdf5)
        layout[row] = h5py.VirtualSource(path, "samples", (sources.ROWS, 4))
    with h5py.File(folder / "both.h5", "w") as file:
        file.create_virtual_dataset("samples", layout)
    reader = open_data(folder / "both.h5")
    assert reader[0]["samples"].all()
    with limited(resource.RLIMIT_NOFILE, 3), pytest.raises(OSError, match="Too many open files"):
        reader[1]
    assert reader[1]["samples"].all()


def a_library_that_hides_the_cause(folder):
    class Silent(Failing):
        def __getitem__(self, index):
            with suppress(OSError), open(__file__):  # noqa: PTH123
                return np.float32([index])
            raise ValueError("no image")

    loader = Loader(Silent(None), 4, skip_bad=8, processes=0)
    assert count(loader) == 8
    with limited(resource.RLIMIT_NOFILE, 3), pytest.raises(ValueError, match=r"^no image"):
        count(loader)
    assert count(loader) == 8


def no_memory_damages_no_image(folder):
    folder.mkdir()
    for name, options in [("a.jpg", {"progressive": True}), ("a.webp", {"method": 0}), ("a.tif", {})]:
        Image.new("RGB", (3000, 3000)).save(folder / name, **options)
        reader = open_data(folder / name)
        for room in (10, 35, 60):
            most = psutil.Process().memory_info().vms + room * 2**20
            with limited(resource.RLIMIT_AS, most), suppress(OSError, MemoryError):
                reader[0]  # Bad data would be a ValueError.


def test_real_shortages(tmp_path):
    check_scenarios(
        1,
        tmp_path,
        no_memory_damages_no_image,
        no_descriptors_cost_no_sample,
        no_descriptors_give_no_fill_values,
        a_library_that_hides_the_cause,
    )


def the_owners_fault_is_raised_where_it_is_needed(_folder):
    reader = Failing(wrapped(system(errno.ESTALE), "__cause__"))
    with pytest.raises(ValueError, match="cannot load it"):
        count(Loader(reader, 4, skip_bad=8, store=DataStore()))
    meet()


def test_on_several_ranks(tmp_path):
    check_scenarios(2, tmp_path, the_owners_fault_is_raised_where_it_is_needed)
