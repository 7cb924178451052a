"""Apple's GPUs have no float64. Here the CPU stands in for one, and refuses what that would."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from headrace.stages import Loader
from headrace.trainer import ClipGradients, Evaluation, Mean, Model, StopOnNonFinite, TensorBoard
from support.training import classify, make_model, make_trainer


class NoDoubles(TorchFunctionMode):
    """Only what `cpu()` has returned is on the host, and may be widened or meet a double."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.Tensor.cpu:
            (result := result.clone()).on_host = True
        elif isinstance(result, torch.Tensor) and result.dtype == torch.float64:
            for given in tree_leaves((args, kwargs)):
                if isinstance(given, torch.Tensor) and given.dtype != torch.float64:
                    assert hasattr(given, "on_host"), f"{function.__name__} needs float64 on the device"
        return result


@pytest.fixture
def lose_doubles(monkeypatch):
    def lose(device="cpu"):
        monkeypatch.setattr("headrace.stages._data._devices._WITHOUT_DOUBLES", {device})
        return NoDoubles()

    return lose


def weighed_by_a_tensor(module, batch):
    chosen = batch["labels"] > 0
    return {"loss": Mean((classify(module, batch)["loss"] * chosen).sum(), chosen.sum()), "number": 0.1}


def weighed_by_a_number(module, batch):
    return Mean(classify(module, batch)["loss"].sum(), 3) if batch.step else Mean(0, 0)


def with_terms(module, batch):
    losses = classify(module, batch)["loss"]
    return {
        "a": Evaluation(deterministic=True)(losses),
        "b": Mean(losses.sum(), 2) if batch.step else Mean(0, 0),
    }


@pytest.mark.parametrize(
    ("step", "objective", "accumulate"),
    [
        (classify, None, 1),
        (weighed_by_a_tensor, None, 2),
        (weighed_by_a_number, None, 2),
        (with_terms, {"a": 1.0, "b": 0.5}, 1),
    ],
)
def test_training_gives_the_same_results(tmp_path, lose_doubles, step, objective, accumulate):
    def run(name):
        plain = make_model(plain=True)
        model = Model(plain.module, step, optimizer=plain.optimizer, objective=objective, l2=0.01)
        callbacks = TensorBoard(steps=1), StopOnNonFinite(), ClipGradients(norm=1.0)
        trainer = make_trainer(tmp_path / name, *callbacks, accumulate=accumulate)
        trainer.train(model, epochs=2)
        return trainer.evaluate(model)

    expected = run("with")
    with lose_doubles():
        assert run("without") == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("deterministic", [False, True])
def test_an_evaluation_in_a_loop_of_your_own(lose_doubles, deterministic):
    layer = Evaluation(deterministic=deterministic)
    with lose_doubles():
        assert layer(torch.arange(4.0)).item() == layer.value() == 1.5


def test_a_batch_is_rounded_only_for_such_a_device(lose_doubles):
    def types():
        data = {"real": np.ones(2), "complex": np.ones(2, complex), "whole": np.arange(2)}
        return [tensor.dtype for tensor in Loader(data, 2, device="meta").peek().values()]

    assert types() == [torch.float64, torch.complex128, torch.int64]
    lose_doubles("meta")
    assert types() == [torch.float32, torch.complex64, torch.int64]
