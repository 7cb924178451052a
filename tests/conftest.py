import signal
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

# The tests' models are tiny, and several tests run at once.
torch.set_num_threads(1)

# A shell starts background jobs with Ctrl-C ignored, and the jobs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared():
    """The folder of files written by other programs, which lies beside the project."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("../shared, which holds files written by other programs, is absent")
    return folder


def pytest_make_parametrize_id(val, argname):
    """Bytes are not spelt out: an archive holds its time, and all workers must collect the same names."""
    return argname if isinstance(val, bytes) else None


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the tests of faults at their full size")


@pytest.fixture(scope="session")
def long(request):
    return request.config.getoption("--long")


#: Slow tests, mostly variations of quicker ones. They wait for `--long`, to keep `make test` short.
ONLY_WHEN_LONG = (
    "test_leaks.py::*[[]two ranks*",
    "test_load.py::*[[]2]",
    "test_kills.py::*[[]tournament-*",
    "test_kills.py::*[[]changing-*",
    "test_interrupts.py::test_what_was_saved_resumes_bit_for_bit[[]2]",
    "test_strangers.py::test_all_ranks_refuse_what_is_planted",
    "test_unreliable_readers.py::*[[]2]",
    "test_slow_saves.py::*[[]2]",
    "test_other_runs.py::*[[]2]",
    "test_install.py::*[[]git_url]",
    "test_longer_examples.py::*under_torchrun*",
)


def pytest_collection_modifyitems(config, items):
    for item in () if config.getoption("--long") else items:
        if any(fnmatchcase(item.nodeid, f"*/{pattern}") for pattern in ONLY_WHEN_LONG):
            item.add_marker(pytest.mark.skip(reason="only with --long"))
