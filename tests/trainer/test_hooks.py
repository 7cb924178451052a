"""Methods that a script sets on a callback itself count like those of its class."""

import pytest
import torch

from headrace.stages import Loader
from headrace.trainer import Callback, Model, Trainer


def train(callback, run_dir, batches):
    net = torch.nn.Linear(1, 1)
    model = Model(net, lambda net, batch: net(batch["samples"]), optimizer=torch.optim.SGD(net.parameters()))
    loaders = {"train": Loader({"samples": torch.ones(4, 1)}, 2)}
    Trainer(loaders, run_dir=run_dir, callbacks=[callback], progress=False).train(model, batches=batches)


def test_state_that_is_defined_on_the_instance_is_saved(tmp_path):
    callback, loaded = Callback(), []
    callback.state_dict = lambda: {"count": 7}
    with pytest.raises(TypeError, match="no load_state_dict"):
        train(callback, tmp_path, 1)
    callback.load_state_dict = loaded.append
    train(callback, tmp_path, 1)
    train(callback, tmp_path, 2)
    assert loaded == [{"count": 7}]
