import signal

import pytest
import torch

from headrace.stages import Loader
from headrace.trainer import Model, Trainer


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 75), (signal.SIGINT, 130)])
def test_a_signal_ends_an_evaluation_and_logs_no_partial_result(tmp_path, number, status):
    steps = []

    def step(module, batch):
        steps.append(batch.step)
        signal.raise_signal(number)
        return {"loss": batch["samples"]}

    trainer = Trainer({"test": Loader(torch.ones(40), 2)}, run_dir=tmp_path)
    with pytest.raises(SystemExit) as caught:
        trainer.evaluate(Model(torch.nn.Identity(), step))
    assert (caught.value.code, steps) == (status, [0])
    assert not (tmp_path / "metrics.jsonl").exists()
