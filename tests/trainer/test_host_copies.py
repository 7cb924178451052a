"""What would cross the bus to a GPU. The meta device stands in for one where it can."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from headrace.scripts._fields import choose_data
from headrace.scripts._reading import Source
from headrace.scripts._training._targets import Regression
from headrace.stages._loader._stages import _Work
from headrace.stages._transfer import Route
from headrace.stages._transfer._sender import Sender
from headrace.trainer._layouts._buckets import Bucket
from support.command import train


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


def test_an_unused_parameter_is_packed_without_making_a_tensor_on_the_host():
    bucket = Bucket([torch.nn.Parameter(torch.ones(2))], lambda flat: flat.clone(), torch.device("cpu"))
    with Operations() as seen:
        packed = bucket.start(1, 3)
    assert packed.tolist() == [0, 0, 3, 0, 0]
    assert "lift_fresh" not in seen.names


def test_the_commands_regression_copies_its_scale_once(tmp_path):
    np.savez(tmp_path / "data.npz", samples=np.eye(4), responses=np.arange(4.0))
    data = choose_data(Source(str(tmp_path / "data.npz"), {}), None, None, None)
    task = Regression(data, np.ones(4, bool))
    batch = dict.fromkeys(["samples", "responses"], torch.ones(4, 1, device="meta"))
    with Operations() as seen:
        for _ in range(3):
            task.step(torch.nn.Identity(), batch)
    assert seen.names.count("_to_copy") == 1


@pytest.mark.parametrize("options", ["", "--image-size 6"])
def test_the_command_sends_pixels_as_uint8(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    pixels = np.random.default_rng(0).integers(0, 256, (20, 8, 8, 3), np.uint8)
    np.savez("data.npz", samples=pixels, labels=np.arange(20) % 2 + 5)
    sent, send, defers = set(), Sender.send, _Work._defers

    def note(self, delivery):
        sent.add(delivery.batch["samples"].dtype)
        send(self, delivery)

    def as_on_a_gpu(self, route):
        return defers(self, Route(torch.device("meta"), 0))

    monkeypatch.setattr(Sender, "send", note)
    monkeypatch.setattr(_Work, "_defers", as_on_a_gpu)
    train(f"data.npz --epochs 1 {options}")
    assert sent == {torch.uint8}
