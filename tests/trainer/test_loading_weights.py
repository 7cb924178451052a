import argparse
import collections
import functools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from headrace.trainer import Checkpoint, Model
from support.training import classify, make_model, make_trainer, weights
from support.weights import network, small_model


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"state_dict": state, "epoch": 3, "loss": torch.ones(())},
        lambda state: {"model": prefixed("module.", state), "optimizer": {"state": {}}},
        lambda state: {"model_state_dict": prefixed("_orig_mod.module.", state)},
        lambda state: {name.replace(".", "._orig_mod."): x.double() for name, x in state.items()},
    ],
)
def test_a_torch_file_as_people_save_it(wrap, tmp_path):
    source, model = small_model(2), small_model()
    torch.save(wrap(source.module.state_dict()), tmp_path / "saved.pt")
    report = model.weights.load(tmp_path / "saved.pt")
    assert weights(model) == weights(source)
    assert (report.missing, report.unused, report.mismatched) == ((), (), {})


class Options(dict):
    pass


class Marking:
    """Leaves a file behind when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return shutil.copy, (__file__, str(self.path))


def test_a_training_scripts_checkpoint_loads_and_none_of_its_code_runs(tmp_path):
    source, model, allowed = small_model(2), small_model(), set(torch.serialization.get_safe_globals())
    checkpoint = {
        "model": source.module.state_dict(),
        "optimizer": source.optimizer.state_dict(),
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(source.optimizer, [3]),
        "epoch": 3,
        "args": argparse.Namespace(data=tmp_path, rate=0.1, device=torch.device("cpu")),
        "config": Options(depth=2, activation=functools.partial(torch.softmax, dim=1)),
        "best": np.float64(0.9),
        "random": np.random.default_rng(0),
        "history": collections.defaultdict(list, loss=[np.float32(1), np.ones(3)], seen={1, 2}),
        "mark": Marking(tmp_path / "ran"),
    }
    torch.save(checkpoint, tmp_path / "saved.pth.tar")
    assert model.weights.load(tmp_path / "saved.pth.tar").unused == ()
    assert weights(model) == weights(source)
    assert not (tmp_path / "ran").exists()
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_the_report_tells_what_did_not_fit(tmp_path, caplog):
    state = {"0.weight": torch.ones(5, 4), "2.weight": torch.ones(5, 3), "\x1b[2J": torch.ones(1)}
    save_file(state, tmp_path / "part.safetensors")
    model = small_model()
    before = weights(model)
    report = model.weights.load(tmp_path / "part.safetensors")
    assert (report.loaded, report.missing) == (("0.weight",), ("0.bias", "2.bias"))
    assert report.unused == ("\x1b[2J",)
    assert report.mismatched == {"2.weight": "float32 of shape (3, 5) here but float32 of shape (5, 3) there"}
    assert weights(model) == before | {"0.weight": [[1] * 4] * 5}
    assert caplog.messages == [str(report)]
    assert str(report).isprintable()


def test_keys_and_renaming_choose_from_a_file(tmp_path):
    source, model = small_model(2), small_model()
    state = prefixed("backbone.", source.module.state_dict())
    torch.save({"critic": network().state_dict(), "generator": state}, tmp_path / "both.pt")
    with pytest.raises(ValueError, match=r"'critic', 'generator'\. Pass key="):
        model.weights.load(tmp_path / "both.pt")
    model.weights.load(tmp_path / "both.pt", key="generator", rename=lambda x: x.removeprefix("backbone."))
    assert weights(model) == weights(source)


def test_tied_lazy_and_oddly_named_layers(tmp_path):
    def tied():
        module = nn.ModuleDict({"module": nn.Embedding(3, 2), "out": nn.Linear(2, 3, bias=False)})
        module["out"].weight = module["module"].weight
        return Model(module, classify)

    source, model = tied(), tied()
    save_model(source.module, tmp_path / "tied.safetensors")  # keeps only one of the names
    assert model.weights.load(tmp_path / "tied.safetensors", "out").missing == ()
    assert weights(model) == weights(source)
    torch.save({"module.weight": torch.ones(3, 2), "out.weight": torch.zeros(3, 2)}, tmp_path / "untied.pt")
    with pytest.raises(ValueError, match="differ"):
        model.weights.load(tmp_path / "untied.pt")
    torch.save({"0.weight": torch.ones(2, 3)}, tmp_path / "lazy.pt")
    lazy = Model(nn.Sequential(nn.LazyLinear(2, bias=False), nn.LazyLinear(1)), classify)
    assert lazy.weights.load(tmp_path / "lazy.pt").missing == ("1.weight", "1.bias")
    assert lazy.weights["0.weight"].values.tolist() == [[1] * 3] * 2


def test_a_failed_load_changes_nothing(tmp_path):
    model, state = small_model(), network(2).state_dict()
    before = weights(model)
    torch.save(network(2), tmp_path / "object.pt")
    torch.save({"model": network(2), "optimizer": {}}, tmp_path / "nested.pt")
    torch.save({"model": state, "at": Path()}, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    torch.save(prefixed("other.", state), tmp_path / "other.pt")
    torch.save(torch.ones(1), tmp_path / "tensor.pt")
    save_file(state, tmp_path / "whole.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "whole.safetensors").read_bytes()[:-4])
    (tmp_path / "empty.pt").touch()
    for name, message in {
        "object.pt": "a whole module.*If you trust the file",
        "nested.pt": "a whole module",
        "old.pt": "without running code.*If you trust the file",
        "other.pt": r"Loaded 0 .*Unused: 'other\.0\.weight'.*rename=",
        "tensor.pt": "no names",
        "cut.safetensors": "damaged",
        "empty.pt": "damaged",
        "absent.pt": "does not exist",
        ".": "holds no checkpoint",
    }.items():
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            model.weights.load(tmp_path / name)
    assert weights(model) == before


def test_a_run_folder_gives_its_newest_sound_weights_and_buffers(tmp_path, caplog):
    trainer, source = make_trainer(tmp_path, Checkpoint()), make_model(name="source")
    trainer.train(source, epochs=1)
    older = weights(source)
    trainer.train(source, epochs=2)
    first, second = sorted((tmp_path / "checkpoints").glob("*.zarr"))

    model = make_model()
    before = weights(model)
    assert "1.running_mean" in model.weights.load(tmp_path, "1").loaded
    assert weights(model) == before | {name: x for name, x in weights(source).items() if name[0] == "1"}
    model.weights.load(first)
    assert weights(model) == older
    with pytest.raises(ValueError, match="no model named 'critic', only 'source'"):
        model.weights.load(tmp_path, key="critic")

    shutil.rmtree(second / "replicated")
    assert model.weights.load(tmp_path).path == first
    assert f"{second} is damaged" in caplog.text
    assert second.exists()


def test_an_older_checkpoint_is_evaluated_as_loaded_but_training_resumes_from_the_newest(tmp_path, caplog):
    trainer, first, model, unbroken = make_trainer(tmp_path), make_model(), make_model(), make_model()
    trainer.train(first, epochs=1)
    older, result = weights(first), trainer.evaluate(first)
    first.export(tmp_path / "older.pt")
    trainer.train(first, epochs=2)

    model.weights.load(tmp_path / "older.pt")
    make_trainer(tmp_path).evaluate(model)
    assert weights(model) == weights(first)
    assert "older.pt' are replaced by the newest checkpoint" in caplog.text

    trainer, model = make_trainer(tmp_path), make_model()
    model.weights.load(min((tmp_path / "checkpoints").glob("*.zarr")))
    assert (trainer.evaluate(model), weights(model)) == (result, older)
    trainer.train(model, epochs=3)
    make_trainer().train(unbroken, epochs=3)
    assert weights(model) == weights(unbroken)
