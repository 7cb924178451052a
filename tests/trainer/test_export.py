"""Files for use without Headrace."""

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file

from headrace.stages import Loader
from headrace.trainer import Evaluation, Model, Slice
from support.exported import run_onnx
from support.training import Rows, classify, make_model, make_trainer, points, weights


class Surrogate(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slice, self.evaluation = Slice(0, [0, 1, 4]), Evaluation(0.5)
        self.left = torch.nn.Linear(1, 3)
        self.right = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout())

    def forward(self, x):
        left, right = self.slice(x)
        scores = self.left(left) + self.right(right)
        return scores, self.evaluation(scores.square().sum(1))


class Scaled(torch.nn.Linear):
    def forward(self, tokens, mask=None, gain=None, labels=None):
        assert labels is None
        return super().forward(tokens * mask) * (1 if gain is None else gain)


def test_onnxruntime_gives_the_modules_results_at_any_batch_size(tmp_path, capfd):
    module, path = Surrogate(), tmp_path / "new/model.onnx"
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    model = Model(module, lambda net, batch: net(batch["samples"])[1], optimizer=optimizer)
    make_trainer().train(model, epochs=1)
    module.left.eval()
    before = weights(model), [part.training for part in module.modules()], torch.get_rng_state().tolist()
    model.export(path, Loader(points(3), 1).peek())
    assert before == (weights(model), [x.training for x in module.modules()], torch.get_rng_state().tolist())
    assert capfd.readouterr() == ("", "")
    assert list(path.parent.iterdir()) == [path]
    onnx.checker.check_model(path, full_check=True)
    stored = {
        each.name: onnx.numpy_helper.to_array(each).tolist() for each in onnx.load(path).graph.initializer
    }
    assert {name: stored[name] for name in dict(module.named_parameters())}.items() <= weights(model).items()
    module.eval()
    for size in (1, 2, 7):
        x = torch.randn(size, 4)
        expected = dict(zip(["output_0", "output_1"], module(x), strict=True))
        torch.testing.assert_close(run_onnx(path, x=x), expected)


@pytest.mark.parametrize("form", ["dict", "batch"])
def test_an_example_may_have_several_inputs(tmp_path, form):
    module, ones = Scaled(4, 2), np.ones((3, 4), "float32")
    inputs = {"tokens": torch.randn(5, 4), "mask": torch.randn(5, 4), "gain": torch.randn(2)}
    if form == "batch":
        example = Loader(Rows(mask=ones, other=ones, tokens=ones, labels=ones), 3).peek()
        del inputs["gain"]
    else:
        same = torch.ones(3, 4)
        example = {"tokens": same, "mask": same, "gain": torch.ones(2)}
    path = tmp_path / "model.onnx"
    Model(module, classify).export(path, example)
    torch.testing.assert_close(run_onnx(path, **inputs), {"output": module(**inputs)})


def test_a_failed_export_leaves_the_earlier_file(tmp_path):
    def forward(self, x):
        return x.reshape(3, 2, 2)

    module, path = type("Awkward", (torch.nn.Module,), {"forward": forward})(), tmp_path / "model.onnx"
    path.write_text("earlier")
    with pytest.raises(RuntimeError, match=r"could not export.*conflicts.*fixes the batch size"):
        Model(module, classify).export(path, torch.ones(3, 4))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
    assert module.training


def test_requests_that_cannot_be_met_are_refused(tmp_path):
    for model, name, example, message in [
        (make_model(), "model.h5", None, "Use .onnx, .safetensors or .pt"),
        (make_model(), "model.onnx", None, "none was given"),
        (make_model(), "model.onnx", np.ones((2, 4)), "holds no tensor"),
        (make_model(), "model.onnx", Loader(Rows(a=np.ones(2)), 2).peek(), r"\['a'\].*needs \['input'\]"),
        (Model(torch.nn.LazyLinear(2), classify), "model.pt", None, "'weight' is lazy"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.export(tmp_path / name, example)
    assert list(tmp_path.iterdir()) == []


def tied():
    module = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 5))
    module[2].weight = module[0].weight
    return Model(module, classify)


def test_state_dicts_with_tied_weights_load_without_headrace(tmp_path):
    model = tied()
    for name, read in (("model.pt", torch.load), ("model.safetensors", load_file)):
        model.export(tmp_path / name)
        (other := tied()).module.load_state_dict(read(tmp_path / name))
        assert weights(other) == weights(model)
    assert torch.serialization.get_unsafe_globals_in_checkpoint(tmp_path / "model.pt") == []
    state = torch.load(tmp_path / "model.pt")
    assert state["0.weight"].data_ptr() == state["2.weight"].data_ptr()
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1


def test_only_torchs_format_holds_extra_state(tmp_path):
    module = torch.nn.Conv2d(2, 2, 2).to(torch.bfloat16, memory_format=torch.channels_last)
    Model(module, classify).export(tmp_path / "model.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(module.state_dict()))
    model = Model(type("Noted", (torch.nn.Module,), {"get_extra_state": lambda _: {"a": 1}})(), classify)
    model.export(tmp_path / "model.pt")
    assert torch.load(tmp_path / "model.pt") == {"_extra_state": {"a": 1}}
    with pytest.raises(TypeError, match="'_extra_state' is not a dense tensor"):
        model.export(tmp_path / "model.safetensors")
