import multiprocessing
import os

import pytest
import torch

from headrace.trainer import Model
from headrace.trainer._resuming._lock import locked
from support.rank_reruns import SCENARIOS, Crash, crash
from support.training import at, classify, make_model, make_trainer, read_log, weights


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(scenario, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scenario()


def test_other_scripts_go_on_from_a_script_of_several_calls(tmp_path):
    trainer, model = make_trainer(tmp_path), make_model()
    trainer.evaluate(model)
    trainer.train(model, epochs=1)
    trainer.train(model, epochs=2)
    assert make_trainer(tmp_path).evaluate(make_model()) == make_trainer().evaluate(model)
    assert (read_log(tmp_path)[-1]["mode"], read_log(tmp_path)[-1]["step"]) == ("test", 6)

    log, trainer, shorter = read_log(tmp_path), make_trainer(tmp_path), make_model()
    trainer.train(shorter, batches=2)
    assert weights(shorter) == weights(model)
    shorter.module[0].weight.data.zero_()
    trainer.evaluate(shorter)
    assert read_log(tmp_path) == log

    longer, whole = make_model(), make_model()
    make_trainer(tmp_path).train(longer, epochs=3)
    make_trainer().train(whole, epochs=3)
    assert weights(longer) == weights(whole)


def test_a_change_after_a_first_evaluation_applies_once(tmp_path):
    def script():
        trainer, model = make_trainer(tmp_path), make_model()
        trainer.evaluate(model)
        model.module[-1].weight.data.zero_()
        trainer.train(model, epochs=1)
        return weights(model)

    assert script() == script()


def test_a_call_that_failed_is_not_skipped(tmp_path):
    trainer, model = make_trainer(tmp_path, at("on_backward_end", crash, step=4)), make_model(plain=True)
    for _ in range(2):
        with pytest.raises(Crash):
            trainer.train(model, epochs=2)
    make_trainer(tmp_path).train(make_model(plain=True), epochs=2)
    assert read_log(tmp_path)[-1]["epoch"] == 2


def test_saved_settings_that_win_are_named(tmp_path, caplog):
    for epochs in (1, 2):
        make_trainer(tmp_path).train(make_model(), epochs=epochs)
    assert not caplog.messages
    model = make_model()
    model.optimizer.param_groups[0].update(initial_lr=0.5, weight_decay=0.25)
    make_trainer(tmp_path).train(model, epochs=3)
    assert caplog.messages == [
        "The resumed run keeps its weight_decay of 0, not 0.25; initial_lr of 0.1, not 0.5."
    ]


def test_an_optimizer_of_another_module_is_refused():
    model = Model(make_model().module, classify, optimizer=make_model().optimizer)
    with pytest.raises(ValueError, match="holds none of its module's parameters"):
        make_trainer().train(model, epochs=1)


def test_a_lazy_module_can_be_saved(tmp_path):
    module = torch.nn.LazyLinear(3)
    model = Model(module, classify, optimizer=torch.optim.SGD(module.parameters(), lr=0.1))
    make_trainer(tmp_path).train(model, batches=1)
    assert list(tmp_path.glob("checkpoints/*.zarr"))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_neither_keeps_nor_frees_the_lock(tmp_path):
    fork = multiprocessing.get_context("fork")
    started, finished = fork.Event(), fork.Event()

    def wait():
        started.set()
        finished.wait()
        os._exit(0)

    child = fork.Process(target=wait, daemon=True)
    try:
        with locked(tmp_path):
            child.start()
            started.wait()
            with pytest.raises(RuntimeError, match="in use"), locked(tmp_path):
                pass
        make_trainer(tmp_path).train(make_model(), batches=1)
    finally:
        finished.set()
        child.join()
