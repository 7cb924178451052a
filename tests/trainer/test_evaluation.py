import math
import random

import numpy as np
import pytest
import torch

from headrace.stages import Loader
from headrace.trainer import Mean, Model, Trainer
from support.training import Rows, at, classify, make_model, make_trainer, weights


def evaluate(step, count, batch_size, **options):
    trainer = Trainer({"test": Loader(Rows(samples=np.arange(count)), batch_size, shuffle=False)})
    return trainer.evaluate(Model(torch.nn.Identity(), lambda _, batch: step(batch["samples"])), **options)


@pytest.mark.parametrize("batch_size", [3, 1000])
def test_means_are_exact(batch_size):
    def step(numbers):
        odd = numbers % 2 == 1
        return {
            "integer": numbers,
            "column": numbers[:, None],
            "bool": odd,
            "half": torch.full((len(numbers),), 60_000, dtype=torch.float16),
            "byte": torch.full((len(numbers),), 255, dtype=torch.uint8),
            "tensor mean": numbers.double().mean(),
            "number mean": numbers.double().mean().item(),
            "weighted": Mean((numbers * odd).sum(), odd.sum()),
            "sometimes": Mean(7.0, 1) if numbers[0] == 0 else Mean(math.nan, 0),
            "never": Mean(0, 0),
        }

    result = evaluate(step, 1001, batch_size)
    assert math.isnan(result.pop("never"))
    assert result == {
        **dict.fromkeys(["integer", "column", "tensor mean", "number mean", "weighted"], 500),
        "samples": 1001,
        "bool": 500 / 1001,
        "half": 60_000,
        "byte": 255,
        "sometimes": 7,
    }


def test_a_value_that_changes_later_counts_as_it_was():
    counter = torch.zeros((), dtype=torch.float64)
    assert evaluate(lambda _: {"count": counter.add_(1)}, 3, 1)["count"] == 2


def test_batches_takes_the_first_ones():
    assert evaluate(lambda numbers: {"mean": numbers}, 10, 2, batches=2) == {"samples": 4, "mean": 1.5}


def noisy(module, batch):
    return {**classify(module, batch), "noise": torch.rand(len(batch["labels"]))}


def test_each_evaluation_starts_from_the_beginning():
    trainer, model = make_trainer(), make_model(noisy)
    first = trainer.evaluate(model, "validation", batches=1)
    torch.rand(1)
    assert trainer.evaluate(model, "validation")["samples"] == 11
    assert trainer.evaluate(model, "validation", batches=1) == first


def test_flags_and_random_states_are_put_back_even_after_an_error():
    def step(module, batch):
        assert not torch.is_grad_enabled() and not any(part.training for part in module.modules())
        raise LookupError(draw())

    def draw():
        return torch.rand(1).item(), np.random.rand(), random.random()

    def seed():
        for function in (torch.manual_seed, np.random.seed, random.seed):
            function(3)

    model = make_model(step)
    model.module[1].eval()
    seed()
    with pytest.raises(LookupError):
        make_trainer().evaluate(model)
    drawn = draw()
    seed()
    assert drawn == draw()
    assert [part.training for part in model.module.modules()] == [True, True, False, True, True]


def test_evaluating_from_a_callback_does_not_disturb_training(tmp_path):
    quiet, busy, results = make_model(noisy), make_model(noisy), []
    make_trainer().train(quiet, epochs=2)
    test = at("on_batch_end", lambda context: results.append(trainer.evaluate(busy)), mode="train")
    trainer = make_trainer(tmp_path, test)
    trainer.train(busy, epochs=2)
    assert len(results) == 6
    assert weights(busy) == weights(quiet)


def test_evaluating_on_a_loader_in_use_is_refused():
    trainer = make_trainer(None, at("on_batch_end", lambda context: trainer.evaluate(context.model, "train")))
    with pytest.raises(RuntimeError, match="middle of a pass"):
        trainer.train(make_model(), epochs=1)


def test_an_assigned_module_takes_the_place_of_a_compiled_one():
    def step(module, batch):
        given.append(module)
        return torch.zeros(())

    given, trainer = [], Trainer({"test": Loader(Rows(samples=np.arange(2)), 2)})
    first, last = (torch.compile(torch.nn.Linear(1, 1), backend="eager") for _ in range(2))
    model, plain = Model(first, step), torch.nn.Linear(1, 1)
    for module in (model.module, plain, last):
        model.module = module
        trainer.evaluate(model)
        assert list(model.weights) == ["weight", "bias"]
    assert given == [first, plain, last]
