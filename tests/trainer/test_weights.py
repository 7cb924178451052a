import copy

import numpy as np
import pytest
import torch
from torch import nn

from headrace.trainer import Model
from headrace.trainer import initializers as init
from support.training import at, classify, weights
from support.weights import small_model, train, two_optimizers


def test_a_weight_knows_its_dimensions_and_is_a_matrix():
    module = nn.Conv2d(2, 3, (4, 5), dtype=torch.float64)
    module.gain = nn.Parameter(torch.tensor(2.0))
    weight, bias, gain = Model(module, classify).weights.values()
    assert (weight.name, weight.dimensions, weight.dtype) == ("weight", (3, 2, 4, 5), torch.float64)
    assert [(x.height, x.width) for x in (weight, bias, gain)] == [(3, 40), (3, 1), (1, 1)]
    weight.matrix[1, 39] = 7
    assert module.weight[1, 1, 3, 4] == 7


def test_a_mistyped_name_or_attribute_is_refused():
    model = small_model()
    with pytest.raises(KeyError, match=r"Did you mean '0\.weight'"):
        model.weights["0.wieght"]
    with pytest.raises(ValueError, match=r"'\*\.gain' matches no weight"):
        model.weights.matching("*.bias", "*.gain")
    with pytest.raises(AttributeError):
        model.weights["0.bias"].value = torch.zeros(5)
    assert model.weights.get("none") is None


def test_a_tied_parameter_is_one_weight_under_both_names():
    module = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 5))
    module[1].weight = module[0].weight
    all_weights = Model(module, classify).weights
    assert list(all_weights) == ["0.weight", "1.bias"]
    assert all_weights["1.weight"] == all_weights["0.weight"]
    assert list(all_weights.matching("1")) == ["0.weight", "1.bias"]


def test_values_are_copied_in_and_never_broadcast():
    model = Model(nn.Linear(2, 2), classify)
    weight = model.weights["weight"]
    weight.values = np.array([[4, 3], [2, 1]], ">f8")[::-1, ::-1]
    weight.values = weight.values.t()
    for wrong in (torch.zeros(2), 0.0, np.ones((2, 2), complex), [["a", "b"], ["c", "d"]]):
        with pytest.raises(ValueError, match="Cannot assign to 'weight'"):
            weight.values = wrong
    assert model.module.weight.tolist() == [[1, 3], [2, 4]]


def test_stealing_trades_memory_and_both_train_on():
    one, other = small_model(1), small_model(2)
    thief, victim = one.weights["0.weight"], other.weights["0.weight"]
    before = [(x.values.data_ptr(), x.values.tolist()) for x in (victim, thief)]
    thief.steal(victim)
    assert [(x.values.data_ptr(), x.values.tolist()) for x in (thief, victim)] == before
    train(one)
    assert thief.values.tolist() != before[0][1]
    assert victim.values.tolist() == before[1][1]


def test_stealing_converts_types_but_not_shapes():
    one, other = small_model(1), small_model(2)
    other.module.double()
    own, others = weights(one), weights(other)
    one.weights["0.bias"].steal(other.weights["0.bias"])
    assert (weights(one)["0.bias"], weights(other)["0.bias"]) == (others["0.bias"], own["0.bias"])
    assert one.weights["0.bias"].dtype == torch.float32
    with pytest.raises(ValueError, match=r"\(5,\), so it cannot steal.*\(3,\)"):
        one.weights["0.bias"].steal(other.weights["2.bias"])


def test_a_freeze_through_torch_also_holds_after_a_restart(tmp_path):
    freeze = at("on_batch_end", lambda context: context.model.module[0].requires_grad_(False), step=1)
    before = weights(train(small_model(), freeze, run_dir=tmp_path, batches=2))
    assert weights(train(small_model(), run_dir=tmp_path))["0.bias"] == before["0.bias"]


def test_a_script_may_freeze_more_when_it_resumes(tmp_path):
    before, model = weights(train(small_model(), run_dir=tmp_path, batches=2)), small_model()
    model.weights["0.bias"].freeze()
    after = weights(train(model, run_dir=tmp_path))
    assert [name for name in after if after[name] == before[name]] == ["0.bias"]


def test_a_copy_of_a_model_has_weights_of_its_own():
    model = two_optimizers()
    before, twin = weights(model), copy.deepcopy(model)
    twin.weights["0.bias"].values = torch.zeros(5)
    assert twin.weights["0.bias"].optimizer is twin.optimizer["body"]
    assert weights(model) == before


def test_a_model_describes_itself():
    model = two_optimizers(initializers={"0.weight": init.HeNormal()})
    model.weights["2.bias"].freeze()
    assert str(model).splitlines() == [
        "Model 'model'",
        "  module: Sequential",
        "  optimizer 'body': SGD of 2 weights, lr 0.1",
        "  optimizer 'head': Adam of 2 weights, lr 0.05",
        "  scheduler: body: ExponentialLR, head: ExponentialLR, by step",
        "  weights: 4",
        "    '0.weight': float32 of shape (5, 4), replicated, from HeNormal(), SGD",
        "    '0.bias': float32 of shape (5,), replicated, SGD",
        "    '2.weight': float32 of shape (3, 5), replicated, Adam",
        "    '2.bias': float32 of shape (3,), replicated, Adam, frozen",
    ]
