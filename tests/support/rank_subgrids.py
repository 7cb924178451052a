"""Scenarios for slices and sub-grids. Each runs on all ranks, and compares them with one process."""

import copy
import io
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr
from torch import nn

from headrace.stages import Loader
from headrace.store import world
from headrace.store._internal import group_of
from headrace.store._ranks import _comm
from headrace.trainer import Branches, Callback, Checkpoint, ClipGradients, Mean, Model, Slice, Trainer
from headrace.trainer._model._model import model_core
from support.scenarios import on_leader
from support.training import Rows

REFERENCE = [(0, [2, 3, 6, 7], 29.7472191513), (1, [0, 2, 3, 4], 65.7593945831)]
EXAMPLE = Path(__file__).parents[2] / "scripts" / "examples" / "surrogate.py"
CLOSE = {"rtol": 1e-9, "atol": 1e-11}


class Join(nn.Module):
    def forward(self, results):
        return torch.cat(results, 1)


def dense(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 4), nn.Tanh(), nn.Linear(4, outputs))


def two_branches():
    return nn.Sequential(
        Slice(0, [0, 2, 7]), Branches(dense(2, 3), dense(5, 2), subgrids=True), Join(), nn.Linear(5, 1)
    )


def two_in_a_row():
    """With weights before, between and after, and three branches, which 2 and 4 ranks do not divide into."""
    second = Branches(dense(1, 2), nn.Tanh(), dense(2, 2), subgrids=True)
    start = [nn.Linear(7, 7), *two_branches()[:3]]
    return nn.Sequential(*start, Slice(-1, [0, 1, 3, 5]), second, Join(), nn.Linear(6, 1))


def with_norms():
    left, right = (nn.Sequential(nn.BatchNorm1d(size), dense(size, 2)) for size in (2, 5))
    return nn.Sequential(Slice(0, [0, 2, 7]), Branches(left, right, subgrids=True), Join(), nn.Linear(4, 1))


def error(module, batch):
    return (module(batch["samples"])[:, 0] - batch["samples"].prod(1).tanh()).square()


def make_model(build=two_branches, step=error, *, seed=0):
    torch.manual_seed(seed)
    module = build().double()
    optimizer = torch.optim.SGD(module.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)
    return Model(module, step, optimizer=optimizer)


def make_trainer(ranks=None, *callbacks, rows=15, **options):
    """By default the batches have 7, 7 and 1 samples: uneven shares, and then ranks with none."""
    reader = Rows(samples=np.random.default_rng(0).normal(size=(rows, 7)))
    loaders = {mode: Loader(reader, 7, ranks=ranks) for mode in ("train", "test")}
    return Trainer(loaders, callbacks=callbacks, progress=False, **options)


def state(model):
    return [model_core(model).layout.module_state(), model_core(model).layout.optimizer_state()["state"]]


def same_as_alone(build=two_branches, step=error, *, callbacks=list, **options):
    """Ranks other than 0 start with other weights, as they do in a script that sets no seed."""

    def trained(ranks):
        model = make_model(build, step, seed=ranks.rank)
        trainer = make_trainer(ranks, *callbacks(), **options)
        trainer.train(model, epochs=2)
        return [*state(model), trainer.evaluate(model)]

    together = trained(world())
    torch.testing.assert_close(together, on_leader(trained, world().alone), **CLOSE)
    return together


def reference_values():
    values = np.random.RandomState(20190708).normal(size=(29, 105)).astype(np.float32).reshape(29, 7, 5, 3)
    for axis, points, expected in REFERENCE:

        def step(module, batch):
            pieces = module[1](batch["samples"] + module[0].weight.view(7, 5, 3))
            return sum(pieces[number].square().flatten(1).sum(1) for number in (0, 2))

        module = nn.Sequential(nn.Embedding.from_pretrained(torch.zeros(1, 105), False), Slice(axis, points))
        model = Model(module, step, optimizer=torch.optim.SGD(module.parameters(), lr=1))
        loaders = {mode: Loader(Rows(samples=values), 14) for mode in ("train", "test")}
        trainer = Trainer(loaders, accumulate=3, progress=False)
        assert trainer.evaluate(model) == {"loss": pytest.approx(expected, rel=1e-6), "samples": 29}
        trainer.train(model, epochs=1)
        used = [*range(*points[:2]), *range(*points[2:])]
        gradient = 2 * values.mean(0)
        np.moveaxis(gradient, axis, 0)[np.setdiff1d(range(gradient.shape[axis]), used)] = 0
        np.testing.assert_allclose(-module[0].weight.detach().view(7, 5, 3), gradient, atol=1e-6)


def uneven_and_empty_shares():
    same_as_alone()


def accumulation_with_a_weighted_mean():
    def step(module, batch):
        counted = batch["samples"][:, 0] > 0
        return Mean(error(module, batch)[counted].sum(), counted.sum())

    same_as_alone(two_in_a_row, step, accumulate=2)


def two_in_a_row_in_small_messages():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_comm, "LARGEST_MESSAGE", 48)
        same_as_alone(two_in_a_row)


def gradients_pass_a_numerical_check():
    model = make_model(two_in_a_row)
    make_trainer().evaluate(model)
    # All ranks nudge the same value at the same time, and a rank's results depend on its own rows only.
    rows = torch.randn(1, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(world().rank))
    assert torch.autograd.gradcheck(model.module, rows.requires_grad_())


def freezing_mid_run():
    class Freeze(Callback):
        def on_batch_end(self, context):
            branches = context.model.module[1]
            branches[1].requires_grad_(context.step not in (1, 2, 3))
            branches[0].requires_grad_(context.step not in (2, 5))

    same_as_alone(callbacks=lambda: [Freeze()])


def an_unused_result_leaves_its_branch_alone():
    def step(module, batch):
        return module[:2](batch["samples"])[0].square().sum(1)

    weights, *_ = same_as_alone(step=step)
    assert torch.equal(weights["1.1.0.weight"], make_model().module[1][1][0].weight)


def a_loss_without_gradient_on_some_ranks():
    def step(module, batch):
        errors, counted = error(module, batch), batch["samples"][:, 0] > 0.5
        return errors * counted if counted.any() else torch.zeros_like(errors)

    class OneCounts(Callback):
        def on_batch_begin(self, context):
            # One sample of each batch counts, so one process always has a gradient.
            first = context.batch["samples"][:, 0]
            first.zero_()
            first[:1] = float(context.trainer._team.leads)

    same_as_alone(two_in_a_row, step, callbacks=lambda: [OneCounts()])


def a_loss_without_any_gradient_is_refused():
    with pytest.raises(ValueError, match="no gradient"):
        make_trainer().train(make_model(step=lambda *given: error(*given).detach()), epochs=1)


def batch_norm_sees_each_row_once():
    """With a rank per branch, a branch sees the whole batch, as one process does."""
    same_as_alone(with_norms, rows=16)
    seen, model = [], make_model()
    model.module[1][1].register_forward_hook(lambda _, given, __: seen.append(len(given[0])))
    make_trainer().train(model, epochs=1)
    assert sum(group_of(world()).meetings.meet("testing", sum(seen))) == 15


def a_rank_holds_and_runs_only_its_branch():
    model, ran = make_model(), set()
    branches = model.module[1]
    for number, branch in enumerate(branches):
        branch.register_forward_hook(lambda *_, number=number: ran.add(number))
    make_trainer().train(model, epochs=1)
    own = 2 * world().rank // world().size
    assert ran == {own}
    for each in branches[1 - own].parameters():
        assert (each.untyped_storage().nbytes(), each.grad, each in model.optimizer.state) == (0, None, False)
    assert all(model.optimizer.state[each]["momentum_buffer"].any() for each in branches[own].parameters())
    make_trainer().evaluate(model := make_model())
    with pytest.raises(TypeError, match=r"model\.export"):
        torch.save(model.module, io.BytesIO())
    with pytest.raises(ValueError, match="sub-grids of other ranks"):
        make_trainer(world().alone).evaluate(model)


def whole_values_and_norms():
    found = []
    for ranks in (world(), world().alone):
        model = make_model(two_in_a_row)
        make_trainer(ranks).train(model, batches=1)
        make_trainer(ranks).train(model := Model(model.module, error, optimizer=model.optimizer), batches=2)
        layout, parameters = model_core(model).layout, list(model.module.parameters())
        for each in parameters:
            layout.assign(each, layout.whole(each) + 1)
        rows = torch.full((2, 7), 0.1, dtype=torch.float64)
        with layout.whole_module() as whole:
            # It needs no other rank, or these calls would not match.
            outputs = [whole(rows) for _ in range(1 + ranks.rank)][-1]
        norms = [layout.gradient_norm(parameters, order) for order in (1.0, 2.0, torch.inf)]
        shapes = [list(each.shape) for each in layout.outline().values()]
        copied = copy.deepcopy(model.module)(rows)
        found.append([*state(model), outputs, copied, norms, layout.squared_norm(parameters), shapes])
    torch.testing.assert_close(*found, **CLOSE)


def with_the_rest_of_the_trainer():
    """An objective, L2, clipping, two optimizers, reading weights, and export, with a recurrent branch."""

    class Recurrent(nn.GRU):
        def forward(self, rows):
            return super().forward(rows.T[..., None])[1][0]

    def build():
        return nn.Sequential(Slice(0, [0, 2, 7]), Branches(dense(2, 1), Recurrent(1, 1), subgrids=True))

    def step(module, batch):
        return dict(zip("ab", ((each[:, 0] - 1).square() for each in module(batch["samples"])), strict=True))

    found = []
    for ranks in (world(), world().alone):
        module = make_model(build).module
        left, right = (branch.parameters() for branch in module[1])
        optimizers = {"left": torch.optim.Adagrad(left), "right": torch.optim.Adam(right)}
        model = Model(module, step, optimizer=optimizers, objective={"a": 1, "b": 0.5}, l2=0.01)
        trainer = make_trainer(ranks, ClipGradients(norm=0.1))
        trainer.train(model, epochs=1)
        path = f"exported-{world().size}-{world().rank if ranks.size == 1 else 'all'}.pt"
        model.export(path)
        values = {name: model.weights[name].values for name, _ in module.named_parameters()}
        torch.testing.assert_close(torch.load(path), values, rtol=0, atol=0)
        found.append([*state(model), values, trainer.evaluate(model)])
    torch.testing.assert_close(*found, **CLOSE)


def predictions_keep_the_readers_order():
    trainer, expected = make_trainer(), make_model().module
    trainer.predict(make_model(), "predicted.zarr", mode="test")
    rows = torch.from_numpy(np.random.default_rng(0).normal(size=(15, 7)))
    found = zarr.open_group("predicted.zarr")["predictions"][:]
    torch.testing.assert_close(torch.from_numpy(found), expected(rows), **CLOSE)


def a_new_model_finds_the_branches_where_they_are():
    make_trainer().evaluate(model := make_model())
    values = Model(model.module, error).weights["1.1.0.weight"].values
    assert torch.equal(values, make_model().module[1][1][0].weight)


def pieces_of_other_types_and_lengths():
    """Tokens, padded to a length that differs between the ranks, and a branch that returns bfloat16."""

    class Text(nn.Embedding):
        def forward(self, tokens):
            return super().forward(tokens).sum(1)

    class Rounded(nn.Module):
        def forward(self, rows):
            return rows.bfloat16()

    def step(module, batch):
        tokens = nn.functional.pad(1 + (batch["samples"] > 0).long(), (0, world().rank))
        text, rounded = module([tokens, batch["samples"]])
        return (text.sum(1) - rounded.double().sum(1)).square() / 100

    same_as_alone(lambda: Branches(Text(3, 2, padding_idx=0), Rounded(), subgrids=True), step)


def resuming_is_exact():
    def train(folder, **limit):
        model = make_model(lambda: nn.Sequential(nn.Dropout(0.2), *with_norms()))
        make_trainer(None, Checkpoint(steps=2), rows=28, run_dir=folder).train(model, **limit)
        return [*state(model), dict(model.module.named_buffers())]

    folder = f"exact-{world().size}"
    train(folder, batches=3)
    torch.testing.assert_close(train(folder, epochs=2), train(f"{folder}-whole", epochs=2), rtol=0, atol=0)


def mistakes_are_named():
    def shared():
        branch = dense(2, 2)
        return Branches(branch, branch, subgrids=True)

    with pytest.raises(ValueError, match=r"'0\.0\.weight' and '1\.0\.weight' are one weight"):
        make_trainer().train(make_model(shared), epochs=1)

    def skipping(module, batch):
        return error(module, batch) if world().rank else batch["samples"].sum(1)

    with pytest.raises(RuntimeError, match="returning from step while rank 1 is sending the pieces for '1'"):
        make_trainer().train(make_model(step=skipping), epochs=1)


def compiled():
    found = []
    for wrap in (lambda module: torch.compile(module, backend="eager"), lambda module: module):
        model = make_model(lambda wrap=wrap: wrap(two_branches()))
        make_trainer(rows=14).train(model, epochs=1)
        found.append(state(model))
    torch.testing.assert_close(*found, **CLOSE)


def the_surrogate_example():
    runpy.run_path(str(EXAMPLE), run_name="__main__")


def travel(batches, folder="travelled", ranks=None):
    """Go on with one run, whatever the number of ranks that left it."""
    model = make_model(two_in_a_row)
    make_trainer(ranks, run_dir=folder).train(model, batches=batches)
    return state(model)


def resuming_on_another_count():
    """One process has made 1 step. Then 2 ranks go to 4 steps, and 4 ranks to 8."""
    batches = 2 * world().size
    torch.testing.assert_close(travel(batches), travel(batches, None, world().alone), **CLOSE)


ON_ANY_COUNT = [
    uneven_and_empty_shares,
    accumulation_with_a_weighted_mean,
    a_rank_holds_and_runs_only_its_branch,
    whole_values_and_norms,
    resuming_is_exact,
    resuming_on_another_count,
]
ON_TWO = [
    freezing_mid_run,
    a_loss_without_gradient_on_some_ranks,
    batch_norm_sees_each_row_once,
    pieces_of_other_types_and_lengths,
    reference_values,
    an_unused_result_leaves_its_branch_alone,
    with_the_rest_of_the_trainer,
    two_in_a_row_in_small_messages,
    gradients_pass_a_numerical_check,
    a_loss_without_any_gradient_is_refused,
    mistakes_are_named,
    compiled,
    predictions_keep_the_readers_order,
    the_surrogate_example,
    a_new_model_finds_the_branches_where_they_are,
]
