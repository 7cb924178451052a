"""Scripts of several calls that are broken off and run again, and errors that a script catches.

Each scenario works in the current folder, alone or on every rank of a job.
"""

from pathlib import Path

import pytest
import torch

from headrace.stages import Loader
from headrace.trainer import Checkpoint, Model
from support.training import Average, at, classify, make_model, make_trainer, points, read_log, weights


class Crash(Exception):
    pass


def crash(_context):
    raise Crash


def check_reruns(script, *steps, callbacks=tuple):
    """Broken off at each of `steps` in turn, and run again when finished, it does what it does unbroken."""

    def launch(kind, *more):
        folder, model, own = Path(f"{script.__name__}-{kind}"), make_model(), callbacks()
        returned = script(make_trainer(folder, Checkpoint(steps=2), *own, *more), model, *own)
        return returned, weights(model), model.optimizer.param_groups[0]["lr"], read_log(folder)

    whole = launch("whole")
    for step in steps:
        with pytest.raises(Crash):
            launch("broken", at("on_backward_end", crash, step=step))
    assert launch("broken") == whole
    assert launch("broken", at("on_train_begin", crash)) == whole


def changes_between_calls_apply_once():
    def changing(trainer, model, average):
        group = model.optimizer.param_groups[0]
        for epochs in (1, 2, 3):
            group["lr"] *= 0.5
            if epochs > 1:
                torch.nn.init.normal_(model.module[-1].weight)
                model.module[1].running_mean.zero_()
                average.state["batches"] = 0
            trainer.train(model, epochs=epochs)
        return average.state["batches"]

    check_reruns(changing, 3, 5, 8, callbacks=lambda: [Average()])


def a_later_call_may_have_another_head_and_optimizer():
    def staged(trainer, model):
        module = model.module
        trainer.train(Model(module, classify, optimizer=torch.optim.Adam(module[-1].parameters())), epochs=1)
        module[-1] = torch.nn.Linear(8, 5)
        trainer.train(Model(module, classify, optimizer=torch.optim.AdamW(module.parameters())), epochs=2)

    check_reruns(staged, 5)


def evaluations_between_calls_return_what_they_did():
    def steered(trainer, model):
        results = []
        for epoch in range(3):
            trainer.train(model, epochs=epoch + 1)
            results.append(trainer.evaluate(model))
            model.optimizer.param_groups[0]["lr"] /= results[-1]["loss"]
        return results

    check_reruns(steered, 5, 6, 7)


def calls_that_ended_early_are_not_repeated():
    def timed(trainer, model, _stopper):
        trainer.train(model, seconds=0)
        trainer.train(model, seconds=1000)
        model.optimizer.param_groups[0]["lr"] *= 0.1
        trainer.train(model, epochs=2, seconds=1000)

    check_reruns(timed, 5, callbacks=lambda: [at("on_epoch_end", lambda context: context.stop(), epoch=1)])


def a_retried_step_counts_once():
    def launch(folder, fail_at, *callbacks):
        calls = []

        def step(module, batch):
            calls.append(batch.step)
            if len(calls) == fail_at:
                raise Crash
            return classify(module, batch)

        model = make_model(step, plain=True)
        trainer = make_trainer(folder, *callbacks, train=Loader(points(80), 2), accumulate=3)
        if fail_at:
            with pytest.raises(Crash):
                trainer.train(model, epochs=1)
        trainer.train(model, epochs=1)
        return weights(model), read_log(folder)

    whole = launch(Path("retried"), None)
    assert whole[1][0]["samples"] == 80
    # Ranks sum 16 batches at a time, unless a callback may read the metrics.
    for fail_at in (6, 18):
        assert launch(Path(f"retried-{fail_at}"), fail_at) == whole
    assert launch(Path("retried-read"), 6, at("on_batch_end", lambda context: context.metrics)) == whole


def state_that_cannot_be_saved_is_refused_at_the_start():
    model, average = make_model(), Average()
    model.scheduler.rule = lambda epoch: 0.1
    average.state["odd"] = object()
    never = at("on_batch_begin", crash)
    with pytest.raises(TypeError, match=r"\['scheduler'\]\['rule'\] is of type builtins.function"):
        make_trainer("unsaved", never).train(model, epochs=1)
    with pytest.raises(TypeError, match=r"Average.state_dict\(\)\['odd'\]"):
        make_trainer("unsaved", average, never).train(make_model(), epochs=1)
    make_trainer().train(model, batches=1)


SCENARIOS = [
    changes_between_calls_apply_once,
    a_later_call_may_have_another_head_and_optimizer,
    evaluations_between_calls_return_what_they_did,
    calls_that_ended_early_are_not_repeated,
    a_retried_step_counts_once,
    state_that_cannot_be_saved_is_refused_at_the_start,
]
