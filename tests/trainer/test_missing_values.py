import math

import numpy as np
import pytest
import torch

from headrace.stages import Loader, open_data, subset
from headrace.trainer import Mean, Model, Trainer

PLACE = r"row 2 \(line 3\), column 'b' of .*gaps\.csv.*Fill them in"


@pytest.fixture
def gaps(tmp_path):
    (tmp_path / "gaps.csv").write_text("a,b,y\n1,2,3\n4,NA,6\n7,8,9\n")
    return open_data(tmp_path / "gaps.csv", fields={"samples": ["a", "b"], "responses": "y"})


def squared_error(module, batch):
    return {"loss": (module(batch["samples"].float())[:, 0] - batch["responses"].float()) ** 2}


def model(step=squared_error):
    net = torch.nn.Linear(2, 1)
    return Model(net, step, optimizer=torch.optim.SGD(net.parameters(), lr=1e-4))


def test_training_on_a_missing_value_names_it_and_saves_nothing(gaps, tmp_path):
    trainer = Trainer({"train": Loader(subset(gaps, first=2), 2)}, run_dir=tmp_path / "run")
    with pytest.raises(FloatingPointError, match=rf"samples \[1\].*{PLACE}"):
        trainer.train(model(), epochs=3)
    assert not list(tmp_path.glob("run/checkpoints/*.zarr"))


def test_evaluating_on_a_missing_value_names_it(gaps):
    with pytest.raises(ValueError, match=f"test loss is NaN.*{PLACE}"):
        Trainer({"test": Loader(gaps, 2)}).evaluate(model())


def test_the_file_is_named_among_several(tmp_path):
    (tmp_path / "full.csv").write_text("a,b,y,kind\n1,2,3,owl\n")
    (tmp_path / "gaps.csv").write_text("a,b,y,kind\n1,2,3,emu\n4,,6,emu\n")
    reader = open_data(tmp_path / "*.csv", fields={"samples": ["a", "b"], "responses": "y", "labels": "kind"})
    with pytest.raises(ValueError, match=PLACE):
        Trainer({"test": Loader(reader, 2)}).evaluate(model())


def test_missing_values_that_are_filled_in_pass(gaps):
    def fill(batch):
        return batch | {"samples": np.nan_to_num(batch["samples"])}

    trainer = Trainer({mode: Loader(gaps, 2, transforms=[fill]) for mode in ("train", "test")})
    trainer.train(trained := model(), epochs=1)
    assert math.isfinite(trainer.evaluate(trained)["loss"])


def test_a_loss_that_is_masked_everywhere_passes(gaps):
    masked = model(lambda module, batch: {"loss": Mean(torch.zeros(()), 0)})
    assert math.isnan(Trainer({"test": Loader(gaps, 2)}).evaluate(masked)["loss"])
