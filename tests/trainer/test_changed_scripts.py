"""What a resume makes of another schedule, other layers and other settings."""

import math
from argparse import Namespace
from functools import partial

import netCDF4
import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as S
from torch.utils.data import Subset

from headrace.stages import Loader, open_data, windows
from headrace.stages import transforms as T
from headrace.trainer import ClipGradients, Model, Trainer
from headrace.trainer._resuming import _run_state
from support.scenarios import warnings_logged
from support.training import classify, hooks, make_model, make_trainer, points, weights


def decay(step, *, total):
    return 1 - step / total


def warm_then_cosine(optimizer, total):
    parts = [S.LinearLR(optimizer, 0.1, total_iters=2), S.CosineAnnealingLR(optimizer, total - 2)]
    return S.SequentialLR(optimizer, parts, [2])


def with_arguments(optimizer, args):
    return S.LambdaLR(optimizer, lambda step: 1 - step / args.total)


def with_a_helper(optimizer, config):
    def share(step):
        return step / config["total"]

    return S.LambdaLR(optimizer, lambda step: 1 - share(step))


SCHEDULES = {
    "T_max": S.CosineAnnealingLR,
    "total_steps": lambda x, total: S.OneCycleLR(x, 0.1, total_steps=total),
    "milestones": lambda x, total: S.MultiStepLR(x, [total // 2]),
    "T_0": S.CosineAnnealingWarmRestarts,
    "total_size": lambda x, total: S.CyclicLR(x, 0.01, 0.1, total),
    "part 1's T_max": warm_then_cosine,
    "part 0's total_iters": lambda x, n: S.ChainedScheduler([S.PolynomialLR(x, n), S.StepLR(x, 2)]),
    "partial.total": lambda x, total: S.LambdaLR(x, partial(decay, total=total)),
    "max_lrs.": lambda x, total: S.CyclicLR(x, 0.01, total / 100, 3),
    "part 1.": lambda x, n: S.SequentialLR(
        x, [S.LinearLR(x), (S.StepLR if n > 4 else S.PolynomialLR)(x, 4)], [2]
    ),
    "args.total": lambda x, total: with_arguments(x, Namespace(total=total)),
    "config.total": lambda x, total: with_a_helper(x, {"total": total}),
    "<lambda>.total": lambda x, total: S.LambdaLR(x, lambda step: 1 - step / total),
}


def run_schedule(folder, make, total, steps=None):
    """The optimizer's settings in each step, and the warnings."""
    model, seen = make_model(plain=True), []
    del model.optimizer.param_groups[0]["initial_lr"]
    model.scheduler = make(model.optimizer, total)
    note = hooks(on_backward_end=lambda x: seen.append([x.optimizer.param_groups[0][y] for y in NOTED]))
    with warnings_logged() as messages:
        make_trainer(folder, note).train(model, batches=steps or total)
    return seen, messages


NOTED = ("lr", "momentum")


@pytest.mark.parametrize("setting", SCHEDULES)
def test_a_changed_schedule_gives_the_rates_of_a_run_that_always_had_it(tmp_path, setting):
    make = SCHEDULES[setting]
    run_schedule(tmp_path, make, 4, steps=2)
    assert run_schedule(tmp_path, make, 4) == (run_schedule(None, make, 4)[0][2:], [])
    seen, [message] = run_schedule(tmp_path, make, 10)
    assert seen == run_schedule(None, make, 10)[0][4:]
    assert "new schedule from step 4 on" in message and f"{setting.rstrip('.')} is" in message


@pytest.fixture
def as_version_0_1(monkeypatch):
    """Its checkpoints describe no script."""
    capture = _run_state.capture_model

    def without_script(*arguments):
        del (state := capture(*arguments)).leading["script"]
        return state

    monkeypatch.setattr(_run_state, "capture_model", without_script)


@pytest.mark.usefixtures("as_version_0_1")
def test_a_run_on_data_that_is_read_otherwise_now_is_told_the_option(tmp_path):
    def script(epochs, across=False, **options):
        data = windows(
            open_data(tmp_path / "*.nc", fields={"samples": "heat"}, **options),
            {"samples": [0, 1]},
            across=across,
        )
        net = nn.Linear(2, 1)
        model = Model(
            net, lambda net, x: net(x["samples"]).mean(), optimizer=torch.optim.SGD(net.parameters())
        )
        Trainer({"train": Loader(data, 4)}, run_dir=tmp_path / "run", progress=False).train(
            model, epochs=epochs
        )

    for name, first in (("april", 9), ("march", 0)):
        with netCDF4.Dataset(tmp_path / f"{name}.nc", "w") as file:
            file.createDimension("time", 5)
            file.createVariable("heat", "f4", ["time"])[:] = np.arange(5) + first
            file.createVariable("time", "i4", ["time"])[:] = np.arange(5) + first
            file["time"].units = "days since 2000-03-23"
    script(1, across=True, coordinates=False)
    with pytest.raises(ValueError, match=r"samples was 9 and is now 8.*across=True.*coordinates=False"):
        script(2)
    with warnings_logged() as messages:
        script(2, across=True, coordinates=False)
    assert not messages


@pytest.mark.usefixtures("as_version_0_1")
@pytest.mark.parametrize("setting", SCHEDULES)
def test_a_checkpoint_that_describes_no_script_shows_its_schedulers_settings(tmp_path, setting):
    make = SCHEDULES[setting]
    run_schedule(tmp_path, make, 4, steps=2)
    assert not run_schedule(tmp_path, make, 4)[1]
    if "." not in setting:  # a state does not show the others
        seen, [message] = run_schedule(tmp_path, make, 10)
        assert seen == run_schedule(None, make, 10)[0][4:] and f"{setting} is" in message


def test_a_plateau_scheduler_takes_new_settings_and_keeps_its_count(tmp_path):
    def script(epochs, patience):
        model = make_model(lambda net, batch: classify(net, batch) if net.training else {"loss": 1.0})
        model.scheduler = S.ReduceLROnPlateau(model.optimizer, factor=0.5, patience=patience)
        with warnings_logged() as messages:
            make_trainer(tmp_path).train(model, epochs=epochs)
        return model.optimizer.param_groups[0]["lr"], "patience is 2 here but 9" in str(messages)

    assert script(3, patience=9) == (0.1, False)
    assert script(4, patience=2) == (0.05, True)


def test_a_schedule_that_began_later_is_refused_by_name_only_if_it_has_changed(tmp_path):
    def script(epochs, length):
        model, trainer = make_model(schedule_by="epoch"), make_trainer(tmp_path)
        trainer.train(model, epochs=1)
        model.scheduler = S.CosineAnnealingLR(model.optimizer, length)
        trainer.train(model, epochs=epochs)

    script(2, 3)
    script(3, 3)
    with pytest.raises(ValueError, match=r"T_max is 5 here but 3 .* has not counted the run's 3 epochs"):
        script(4, 5)


def test_a_schedule_that_is_set_between_calls_is_followed_and_one_made_from_the_rate_is_kept(tmp_path):
    def script(folder, epochs, change):
        model, trainer = make_model(schedule_by="epoch"), make_trainer(folder)
        model.scheduler = S.CosineAnnealingLR(model.optimizer, 2)
        with warnings_logged() as messages:
            trainer.train(model, epochs=1)
            change(model, epochs)
            trainer.train(model, epochs=epochs)
        return model.optimizer.param_groups[0]["lr"], str(messages)

    def lengthen(model, epochs):
        model.scheduler.T_max = epochs

    def restart(model, _):
        model.scheduler = S.CosineAnnealingLR(model.optimizer, 5, model.optimizer.param_groups[0]["lr"] / 100)

    script(tmp_path / "a", 3, lengthen)
    rate, messages = script(tmp_path / "a", 5, lengthen)
    assert rate == pytest.approx(0) and "T_max is 5 here but 3" in messages
    script(tmp_path / "b", 3, restart)
    assert script(tmp_path / "b", 4, restart)[0] == script(None, 4, restart)[0]


def test_a_new_rate_that_comes_with_a_new_schedule_is_named(tmp_path):
    def make(optimizer, total):
        optimizer.param_groups[0]["lr"] = 1 / total
        return S.CosineAnnealingLR(optimizer, total)

    run_schedule(tmp_path, make, 4)
    seen, [message] = run_schedule(tmp_path, make, 10)
    assert seen == run_schedule(None, make, 10)[0][4:] and "has initial_lr of 0.25, not 0.1" in message


def test_a_script_that_swaps_a_layer_on_its_way_can_run_again(tmp_path):
    def swap(context):
        context.model.module[2] = nn.Identity()

    def script(epochs):
        model, trainer = make_model(), make_trainer(tmp_path, hooks(on_epoch_end=swap))
        trainer.evaluate(model)
        trainer.train(model, epochs=1)
        trainer.train(model, epochs=epochs)
        return model

    make_trainer(tmp_path).evaluate(script(2))
    with warnings_logged() as messages:
        script(3)
    assert len(messages) == 1 and "layer '2' is 'Dropout' here but 'Identity'" in messages[0]


def test_an_evaluation_names_only_what_bears_on_it_and_a_plateaus_cut_is_no_change(tmp_path):
    def script(epochs, *callbacks, **settings):
        model = make_model(lambda net, batch: classify(net, batch) if net.training else {"loss": 1.0})
        del model.optimizer.param_groups[0]["initial_lr"]
        model.scheduler = S.ReduceLROnPlateau(model.optimizer, patience=0)
        vars(model.module).update({"act": torch.relu, "kind": "sum"} | settings)
        trainer = make_trainer(tmp_path, *callbacks)
        with warnings_logged() as messages:
            trainer.train(model, epochs=epochs) if epochs else trainer.evaluate(model)
        return messages

    assert script(2, ClipGradients(norm=1)) == script(3, ClipGradients(norm=1)) == script(None) == []
    [message] = script(None, act=torch.tanh, kind="mean")
    assert "act of the module is 'tanh' here but 'relu'" in message and "'mean' here but 'sum'" in message


def through(inner):
    return lambda batch: batch | {"samples": inner(torch.as_tensor(batch["samples"]))}


def with_criterion(criterion):
    return lambda net, batch: criterion(net(batch["samples"]), torch.zeros(len(batch["samples"]), 3))


@pytest.mark.parametrize(
    ("argument", "one", "other", "named"),
    [
        ("transforms", [through(torch.tanh)], [through(torch.sigmoid)], "inner is 'sigmoid' here but 'tanh'"),
        ("transforms", [through(nn.ELU(1))], [through(nn.ELU(2))], "ELU.alpha is 2 here but 1"),
        ("step", with_criterion(nn.MSELoss()), with_criterion(nn.L1Loss()), "criterion is 'L1Loss' here"),
    ],
)
def test_what_a_function_calls_is_compared_too(tmp_path, argument, one, other, named):
    assert edited(tmp_path, **{argument: one}) == edited(tmp_path, **{argument: one}) == []
    assert named in edited(tmp_path, **{argument: other})[0]


def test_what_a_callback_changes_is_no_change_of_the_script(tmp_path):
    def anneal(context):
        context.model.scheduler.gamma = 0.5 / context.epoch

    def script(folder, epochs):
        model = make_model()
        make_trainer(folder, hooks(on_epoch_end=anneal)).train(model, epochs=epochs)
        return weights(model)

    with warnings_logged() as messages:
        script(tmp_path, 1)
        assert script(tmp_path, 3) == script(None, 3)
    assert not messages


@pytest.mark.parametrize(
    ("make", "unit"),
    [
        (partial(S.StepLR, step_size=3), None),
        (partial(S.CosineAnnealingLR, T_max=3), None),
        (partial(S.LambdaLR, lr_lambda=lambda _: 1), None),
        (lambda x: [S.CyclicLR(x, 0.1, 1), S.StepLR(x, 1)], None),
        (partial(S.OneCycleLR, max_lr=1, total_steps=9), "step"),
        (lambda x: [S.CyclicLR(x, 0.1, 1), S.ReduceLROnPlateau(x)], "step"),
        (S.ReduceLROnPlateau, "epoch"),
    ],
)
def test_only_a_schedulers_kind_can_stand_in_for_schedule_by(make, unit):
    net = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.5)
    build = partial(Model, net, classify, optimizer=optimizer, scheduler=make(optimizer))
    if unit:
        assert build().schedule_by == unit
    else:
        with pytest.raises(ValueError, match="Pass schedule_by='step' or schedule_by='epoch'"):
            build()


def test_a_scheduler_that_is_assigned_later_needs_it_too():
    model = make_model(schedule_by="step")
    model.schedule_by = None
    with pytest.raises(ValueError, match=r"\(ExponentialLR\) may count optimizer steps or epochs"):
        Trainer({"train": Loader(points(8), 8)}).train(model, epochs=1)


class Shifted(torch.utils.data.Dataset):
    thread_safe = True

    def __init__(self, transform):
        self.transform, self.password = transform, "hunter2"

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {"samples": self.transform(np.ones(4, "f4")), "labels": 0}


class Shift:
    def __init__(self, by):
        self.by, self.password = by, "hunter2"

    def __call__(self, x):
        return x + self.by


def network(activation):
    return eval(f"type('Net', (nn.Linear,), dict(forward=lambda net, x: x[:, :3].{activation}() + net.bias))")


def scaled(factor):
    return lambda batch: batch | {"samples": batch["samples"] * factor}


def edited(folder, *, act="relu", by=1.0, transforms=(), step=classify, clip=1, held_out=5, **options):
    net = network(act)(4, 3)
    model = Model(net, step, optimizer=torch.optim.SGD(net.parameters(), lr=0.1), **options)
    train = Loader(Subset(Shifted(Shift(by)), range(8)), 8, transforms=transforms, processes=0)
    trainer = make_trainer(
        folder, ClipGradients(norm=clip), train=train, validation=Loader(points(held_out), 8)
    )
    with warnings_logged() as messages:
        trainer.train(model, epochs=1)
    return messages


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"act": "tanh"}, "the code of Net has changed"),
        ({"by": 2.5}, "transform of the train dataset Shift.by is 2.5 here but 1"),
        ({"transforms": [scaled(3)]}, "transforms[0] <lambda>.factor is 3 here but 2"),
        ({"transforms": [T.Scale(2)]}, "transforms is ['Scale'] here but ['<lambda>']"),
        ({"transforms": []}, "transforms is [] here but ['<lambda>']"),
        ({"step": lambda net, batch: classify(net, batch)}, "step is '<lambda>' here but 'classify'"),
        ({"clip": 5}, "['ClipGradients(norm=5)'] here but ['ClipGradients(norm=1)']"),
        ({"held_out": 6}, "the number of validation samples is 6 here but 5"),
        ({"l2": 0.5}, "l2 is 0.5 here but 0.0"),
    ],
)
def test_a_changed_setting_is_named(tmp_path, change, named):
    edited(tmp_path, transforms=[scaled(2)])
    assert not edited(tmp_path, transforms=[scaled(2.0)], by=math.nextafter(1, 2))
    [message] = edited(tmp_path, **{"transforms": [scaled(2)]} | change)
    assert named in message and message.count(" here but ") <= 1
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_wrapped_and_lazy_layers_are_of_the_same_kind_but_an_added_one_is_not(tmp_path):
    def script(epochs, *layers):
        net = nn.Sequential(*layers)
        model = Model(net, classify, optimizer=torch.optim.SGD(net.parameters(), lr=0.1))
        make_trainer(tmp_path).train(model, epochs=epochs)

    with warnings_logged() as messages:
        script(1, nn.LazyLinear(3), nn.LazyBatchNorm1d())
        script(2, nn.Linear(4, 3), nn.SyncBatchNorm(3))
        script(3, nn.LazyLinear(3), nn.BatchNorm1d(3))
    assert not messages
    with pytest.raises(ValueError, match="layer '2' is 'Softmax' here but absent in the checkpoint"):
        script(4, nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Softmax(1))


def test_a_rerun_keeps_what_was_exported_between_two_calls(tmp_path):
    def script():
        model, trainer = make_model(), make_trainer(tmp_path)
        for epochs in (1, 2):
            trainer.train(model, epochs=epochs)
            model.export(tmp_path / f"{epochs}.pt")
        return [torch.load(tmp_path / f"{epochs}.pt")["0.weight"].tolist() for epochs in (1, 2)]

    first, last = script()
    (tmp_path / "2.pt").unlink()
    with warnings_logged() as messages:
        assert script() == [first, last] and first != last
    assert "1.pt is kept as it is" in messages[0]
