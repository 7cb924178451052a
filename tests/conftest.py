import signal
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
