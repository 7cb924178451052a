import enum
import inspect
import random
import re
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler, swa_utils

from headrace.store._internal import CheckpointFolder
from support.states import described

DTYPES = sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)}, key=str)
DTYPES = [dtype for dtype in DTYPES if not str(dtype).startswith("torch.q")]


def round_trip(path, state, **options):
    folder = CheckpointFolder(path, **options)
    folder.save(1, replicated=state, leading=None, local=None)
    loaded = folder.load_newest().replicated
    assert described(loaded) == described(state)
    return loaded


def tensors():
    grid = torch.arange(24.0).reshape(2, 3, 4)
    waves = torch.complex(grid, -grid)
    raw = torch.arange(96, dtype=torch.uint8)
    return {str(dtype): (raw % 2 if dtype is torch.bool else raw + 0).view(dtype) for dtype in DTYPES} | {
        "0-d": torch.tensor(1.5, dtype=torch.bfloat16),
        "empty": torch.empty(0, 3),
        "empty too": torch.empty(2, 0, dtype=torch.int64),
        "grid": grid,
        "start of grid": grid[0],
        "transposed": grid.transpose(0, 2),
        "strided": grid.bfloat16()[..., ::2],
        "expanded": torch.ones(1).expand(5),
        "waves": waves,
        "conjugate": waves.conj(),
        "negative": waves.conj().imag,
        "needs grad": torch.ones(2, requires_grad=True) * 2,
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "frozen": torch.nn.Parameter(torch.ones(2), requires_grad=False),
    }


@pytest.mark.parametrize("chunk_bytes", [100, 8 << 20])
def test_tensors(tmp_path, chunk_bytes):
    round_trip(tmp_path, tensors(), chunk_bytes=chunk_bytes)


def test_other_values(tmp_path):
    record = np.array([(1, (2.0, 3.0))], dtype=[("a", "i1"), ("b", ">f4", (2,))])
    state = [
        {0: b"a", "0": b"b", (1, ("x", None)): b"", "a/b": b"c", "a": {"b": b"d"}, "tensor": "x", b"k": 1},
        [10**5000, -(2**53), -0.0, float("inf"), float("-inf"), float("nan"), complex(1, float("inf"))],
        [Counter({3: 2}), defaultdict(list, a=[1]), defaultdict(None), OrderedDict(b=1, a=2)],
        [{1, "a"}, frozenset({b"x"}), deque([1], maxlen=3), (), "\x00\udc80é"],
        [torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3])],
        [np.float64(1), np.float32("nan"), np.bool_(True), np.str_("hé"), np.str_(""), np.array(3)],
        [np.zeros((0, 2)), np.arange(6, dtype=">i4").reshape(2, 3).T, np.array(["a", "bc"]), record],
        [np.datetime64("2020-01-02"), np.array([1], "m8[ms]")],
        [random.getstate(), np.random.get_state(), np.random.default_rng(0).bit_generator.state],
        [torch.get_rng_state(), torch.nn.BatchNorm1d(2).state_dict(), torch.eye(3).to_sparse()],
    ]
    round_trip(tmp_path, state)


KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary()
TREES = st.recursive(
    KEYS | st.floats() | st.lists(st.floats(width=32)).map(torch.tensor),
    lambda tree: st.lists(tree) | st.tuples(tree, tree) | st.dictionaries(KEYS | st.tuples(KEYS), tree),
    max_leaves=12,
)


@given(TREES)
def test_any_tree(tmp_path_factory, tree):
    round_trip(tmp_path_factory.mktemp("tree"), tree)


def test_tied_weights_are_stored_once_and_come_back_as_one(tmp_path):
    net = torch.nn.Sequential(torch.nn.Embedding(100, 50), torch.nn.Linear(50, 100, bias=False))
    net[1].weight = net[0].weight
    loaded = round_trip(tmp_path, net.state_dict())
    assert loaded["0.weight"] is loaded["1.weight"]
    assert sum(path.stat().st_size for path in tmp_path.rglob("c.*")) == 100 * 50 * 4 + 4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_tensors_come_back_on_the_cpu(tmp_path):
    grid = torch.randn(300, 400, device="cuda")
    loaded = round_trip(tmp_path, [grid, grid.T, grid.bfloat16()])
    assert all(tensor.is_cpu for tensor in loaded)


def subclasses(module, base):
    return sorted(
        name
        for name, kind in inspect.getmembers(module, inspect.isclass)
        if issubclass(kind, base) and kind is not base and not name.startswith("_")
    )


@pytest.mark.parametrize("name", subclasses(torch.optim, torch.optim.Optimizer))
def test_every_optimizer(tmp_path, name):
    net = torch.nn.Embedding(4, 3, sparse=name == "SparseAdam")
    optimizer = getattr(torch.optim, name)(net.parameters(), **({"momentum": 0.9} if name == "SGD" else {}))

    def closure():
        optimizer.zero_grad()
        loss = net(torch.tensor([0, 2])).pow(4).sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    optimizer.load_state_dict(round_trip(tmp_path, optimizer.state_dict()))
    optimizer.step(closure)


@pytest.mark.parametrize("name", [*subclasses(lr_scheduler, lr_scheduler.LRScheduler), "SWALR"])
def test_every_scheduler(tmp_path, name):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1, momentum=0.9)
    inner = [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [2])]
    arguments = {
        "CosineAnnealingLR": [5],
        "CosineAnnealingWarmRestarts": [5],
        "CyclicLR": [0.01, 0.1],
        "ExponentialLR": [0.9],
        "LambdaLR": [lambda epoch: 0.5],
        "MultiStepLR": [[1, 3]],
        "MultiplicativeLR": [lambda epoch: 0.5],
        "OneCycleLR": [0.1, 10],
        "SWALR": [0.05],
        "SequentialLR": [inner, [3]],
        "StepLR": [2],
    }.get(name, [])
    kind = getattr(swa_utils if name == "SWALR" else lr_scheduler, name)
    scheduler = kind(inner) if name == "ChainedScheduler" else kind(optimizer, *arguments)
    optimizer.step()
    scheduler.step(*([1.0] if name == "ReduceLROnPlateau" else []))
    scheduler.load_state_dict(round_trip(tmp_path, scheduler.state_dict()))


def loop():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    "make",
    [
        object,
        Path,
        loop,
        lambda: print,
        lambda: enum.IntEnum("Colour", "red").red,
        lambda: namedtuple("Point", "x")(1),
        lambda: defaultdict(lambda: 1),
        lambda: np.array([None]),
        lambda: np.ma.array([1]),
        lambda: torch.empty(1, device="meta"),
        torch.nn.UninitializedParameter,
    ],
)
def test_what_needs_pickle_is_refused_with_its_place(tmp_path, make):
    folder = CheckpointFolder(tmp_path / "checkpoints")
    with pytest.raises(TypeError, match=re.escape("leading['callbacks'][1]") + ".*not saved"):
        folder.save(1, replicated={}, leading={"callbacks": [0, make()]}, local={})
    assert not folder.path.exists()


def test_the_documented_lines_read_every_tensor(tmp_path):
    page = (Path(__file__).parents[3] / "docs/reference/checkpoints.md").read_text()
    [block] = [b for b in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "def read_tensor" in b]
    namespace = {}
    exec(block, namespace)
    state = {name: tensor.detach() for name, tensor in tensors().items()}
    state["tied/to.grid"] = state["grid"]
    round_trip(tmp_path, {"model": state}, chunk_bytes=500)
    for name, tensor in state.items():
        read = namespace["read_tensor"](max(tmp_path.glob("*.zarr")), f"model/{name}")
        assert described(read) == described(tensor)
