import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies

from support import warm

#: The folders with the slowest files. Started late, one of those would leave the other workers idle.
STARTED_FIRST = ("tests/store/", "tests/trainer/", "tests/faults/", "tests/scripts/")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

# Several jobs run at once, so idle threads of torch and NumPy must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# A shell starts background jobs with Ctrl-C ignored, and the jobs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared():
    """The folder of files written by other programs, which lies beside the project."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("../shared, which holds files written by other programs, is absent")
    return folder


@pytest.fixture(scope="module", params=["mpi", "torch"])
def engine(request):
    """What joins the ranks: MPI under mpiexec, or torch.distributed under torchrun."""
    return request.param


def pytest_make_parametrize_id(val, argname):
    """Bytes are not spelt out: an archive holds its time, and all workers must collect the same names."""
    return argname if isinstance(val, bytes) else None


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run every test, and those of faults at full size")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "long(**parameters): runs only with --long, or its cases with those do"
    )


@pytest.fixture(scope="session")
def long(request):
    return request.config.getoption("--long")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    warm.server_address()  # one for all the workers


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the imports make stays to the end, so the collector need never go through it."""
    # Its first run asks the collector who holds its generator, and the collector leaves out what is frozen.
    given(strategies.none())(lambda _: None)()
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def _applies(mark, item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return all(parameters.get(name) == value for name, value in mark.kwargs.items())


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: not item.nodeid.startswith(STARTED_FIRST))
    for item in items:
        if any(_applies(mark, item) for mark in item.iter_markers("long")) and not config.getoption("--long"):
            item.add_marker(pytest.mark.skip(reason="only with --long"))


def pytest_collection_finish():
    import torch  # here, since the process that hands tests to workers has no use for it

    torch.set_num_threads(1)  # the tests' models are tiny, and several tests run at once
