import numpy as np
import pytest
import torch
from torch import nn

from headrace.stages import Loader
from headrace.trainer import Model, Trainer
from headrace.trainer import initializers as init
from support.training import classify, points, weights
from support.weights import network, sgd, small_model, train

SEVENS = {"*": init.Constant(7)}


def started(model, seed=0):
    """The model once a trainer has seen it."""
    model.step = lambda module, batch: torch.zeros(())
    Trainer({"test": Loader(points(1), 1, workers=0)}, seed=seed, progress=False).evaluate(model)
    return model


def drawn(module, initializer, seed=0):
    model = Model(module, classify, initializers={"weight": initializer})
    return started(model, seed).weights["weight"].values


INPUTS, OUTPUTS = 40 * 9, 120 * 9


@pytest.mark.parametrize(
    ("initializer", "mean", "variance"),
    [
        (init.Normal(2, 0.5), 2, 0.25),
        (init.Uniform(1, 4), 2.5, 0.75),
        *[(kind(), 0, 2 / (INPUTS + OUTPUTS)) for kind in (init.GlorotNormal, init.GlorotUniform)],
        *[(kind(), 0, 2 / INPUTS) for kind in (init.HeNormal, init.HeUniform)],
        *[(kind(), 0, 1 / INPUTS) for kind in (init.LeCunNormal, init.LeCunUniform)],
    ],
    ids=str,
)
def test_the_distributions(initializer, mean, variance):
    standard = (drawn(nn.Conv2d(40, 120, 3), initializer) - mean) / variance**0.5
    kurtosis = 1.8 if "Uniform" in repr(initializer) else 3
    assert [standard.mean(), standard.var()] == pytest.approx([0, 1], abs=0.03)
    assert standard.pow(4).mean() == pytest.approx(kurtosis, rel=0.06)


def test_given_values_files_and_functions(tmp_path):
    values = np.asfortranarray([[1, 2], [3, 4], [5, 6]], ">f8")
    np.save(tmp_path / "w.npy", values)
    for each in (init.Values(values.tolist()), init.NumpyFile(tmp_path / "w.npy"), lambda _: values):
        assert drawn(nn.Linear(2, 3), each).tolist() == values.tolist()
    assert drawn(nn.Linear(2, 2), nn.init.eye_).tolist() == [[1, 0], [0, 1]]


def test_what_cannot_be_initialized_is_named(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    for module, initializer, message in [
        (nn.Linear(2, 3), init.Values(np.ones((2, 3))), r"shape \(2, 3\), but the weight"),
        (nn.Linear(1, 1), init.NumpyFile(tmp_path / "objects.npy"), "not an array of numbers"),
        (nn.LayerNorm(3), init.HeNormal(), "no inputs and outputs"),
        (nn.LazyLinear(3), init.HeNormal(), "no shape yet"),
    ]:
        with pytest.raises(ValueError, match=f"cannot initialize 'weight'.*{message}"):
            drawn(module, initializer)
    with pytest.raises(ValueError, match=r"'\*\.wieght' matches no weight"):
        small_model(initializers={"*.wieght": init.HeNormal()})
    with pytest.raises(TypeError, match=r"HeNormal\(\)"):
        small_model(initializers={"*.weight": init.HeNormal})


def test_values_follow_only_the_seed_and_the_name():
    def draw(seed, *patterns):
        module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        before = torch.get_rng_state()
        model = started(Model(module, classify, initializers=dict.fromkeys(patterns, nn.init.normal_)), seed)
        assert torch.equal(torch.get_rng_state(), before)
        return weights(model)

    first = draw(1, "*")
    assert first["1.weight"] == draw(1, "1.weight")["1.weight"]
    assert first["1.weight"] not in (first["0.weight"], draw(2, "*")["1.weight"])


def test_the_later_choice_holds_through_changes_that_give_no_values():
    module = nn.Sequential(nn.Linear(4, 1), nn.LazyLinear(1))
    model = Model(module, classify, initializers={"*": init.Constant(1), "*.bias": init.Constant(2)})
    model.weights["1.bias"].initializer = init.Constant(3)
    module(torch.ones(4))
    module.double()
    model.weights.reconcile()
    assert list(weights(started(model)).values()) == [[[1] * 4], [2], [[1]], [3]]


def test_loaded_and_assigned_values_are_kept(tmp_path):
    torch.save({"0.bias": torch.ones(5)}, tmp_path / "part.pt")
    model = small_model(initializers=SEVENS)
    model.module.load_state_dict({"0.weight": torch.ones(5, 4)}, strict=False)
    model.weights.load(tmp_path / "part.pt")
    model.weights["2.bias"].values = torch.ones(3)
    assert [x.values.unique().item() for x in started(model).weights.values()] == [1, 1, 7, 1]


def test_trained_and_resumed_values_are_kept(tmp_path):
    trained = train(small_model(initializers=SEVENS), run_dir=tmp_path)
    expected = weights(trained)
    assert weights(train(small_model(initializers=SEVENS), run_dir=tmp_path)) == expected
    trained.weights.initializer = init.Constant(0)
    assert weights(started(trained)) == expected
    assert weights(started(Model(trained.module, classify, initializers=SEVENS))) == expected


def test_a_new_layer_of_a_trained_module_is_initialized():
    module = network()
    body = weights(train(Model(module, classify, optimizer=sgd(module.parameters()))))["0.bias"]
    module[2] = nn.Linear(5, 2)
    after = weights(started(Model(module, classify, initializers=SEVENS)))
    assert (after["0.bias"], after["2.bias"]) == (body, [7, 7])
