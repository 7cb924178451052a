"""The built-in callbacks and export on two ranks. Each scenario runs on both."""

from pathlib import Path

import pytest
import torch

from headrace.stages import Loader
from headrace.store import world
from headrace.trainer import (
    Branches,
    Checkpoint,
    ClipGradients,
    EarlyStopping,
    KeepBest,
    Model,
    Slice,
    StopOnNonFinite,
    TensorBoard,
    Trainer,
)
from support.callbacks import (
    Killed,
    bad_gradient_on,
    clipped_steps,
    killed,
    last_epoch,
    saved_steps,
    scalars,
    scripted,
    with_nan,
)
from support.exported import run_onnx
from support.training import classify, make_model, make_trainer, points


def a_resumed_run_stops_early_and_keeps_its_best():
    run_dir = Path("early")
    for others in ([killed("on_epoch_end", epoch=3)], [], []):
        model, script = scripted([3, 1, 2, 4, 0])
        best = KeepBest("score", keep=2, direction="min")
        stopping = EarlyStopping("score", patience=2, direction="min")
        trainer = make_trainer(run_dir, script, stopping, best, TensorBoard(steps=2), *others)
        try:
            trainer.train(model, epochs=5)
        except Killed:
            trainer._run.folder.wait()
    assert last_epoch(run_dir) == 4
    assert saved_steps(run_dir / "best/model/score") == [6, 9]
    assert best.path(model).name == "step-000000000006.zarr"
    assert scalars(run_dir)["validation/score"] == [(3, 3), (6, 1), (9, 2), (12, 4)]
    assert [step for step, _ in scalars(run_dir)["step/loss"]] == [2, 4, 6, 8, 10, 12]


def a_steps_loss_is_over_all_ranks():
    for name, ranks in (("together", world()), (f"alone-{world().rank}", world().alone)):
        loaders = {
            "train": Loader(points(11), 5, ranks=ranks)
        }  # the last batch leaves rank 1 without samples
        trainer = Trainer(loaders, run_dir=name, callbacks=[TensorBoard(steps=1)], progress=False)
        trainer.train(make_model(plain=True), epochs=1)
    expected = list(map(pytest.approx, scalars(Path(name))["step/loss"]))
    assert len(expected) == 3 and scalars(Path("together"))["step/loss"] == expected


def all_ranks_name_the_one_with_the_nan():
    trainer = make_trainer("nan", StopOnNonFinite(), Checkpoint(steps=1, keep=1), train=with_nan(13, 4))
    with pytest.raises(FloatingPointError, match=r"step 3, after 3 .*, on rank 1, samples \[13\]\."):
        trainer.train(make_model(plain=True), epochs=1)
    assert saved_steps(Path("nan/checkpoints")) == [3]
    trainer = make_trainer(None, StopOnNonFinite(), train=Loader(points(21), 4, shuffle=False))
    with pytest.raises(FloatingPointError, match=r"gradient.*0, samples \[8, 10\];.*1, samples \[9, 11\]"):
        trainer.train(make_model(bad_gradient_on(9), plain=True), epochs=1)


def a_bad_shard_of_a_gradient_names_the_batch_of_every_rank():
    def step(module, batch):
        first = module.weight[0, 0] * 0
        return classify(module, batch)["loss"] + (first if 9 in batch.indices else first + 1).sqrt()

    net = torch.nn.Linear(4, 3)
    model = Model(net, step, optimizer=torch.optim.SGD(net.parameters(), lr=0.1), distribution="sharded")
    with pytest.raises(FloatingPointError, match=r"gradient.*0, samples \[8, 10\];.*1, samples \[9, 11\]"):
        make_trainer(None, train=Loader(points(21), 4, shuffle=False)).train(model, epochs=1)


def clipping_sees_the_global_gradient():
    for limit in ({"norm": 0.1}, {"value": 0.02}):
        torch.testing.assert_close(*clipped_steps(limit, 3, accumulate=3))


class TwoBranches(torch.nn.Module):
    def __init__(self, subgrids):
        super().__init__()
        self.slice = Slice(0, [0, 1, 4])
        self.branches = Branches(torch.nn.Linear(1, 2), torch.nn.Linear(3, 2), subgrids=subgrids)
        self.head = torch.nn.Linear(4, 3)

    def forward(self, x):
        return self.head(torch.cat(self.branches(self.slice(x)), 1))


def _trained(layout):
    torch.manual_seed(0)
    module = TwoBranches(subgrids=layout == "subgrids")
    optimizer = torch.optim.SGD(module.parameters(), lr=0.5)
    distribution = "sharded" if layout == "sharded" else "replicated"
    model, best = Model(module, classify, optimizer=optimizer, distribution=distribution), KeepBest()
    make_trainer(layout, StopOnNonFinite(), ClipGradients(norm=0.1), best).train(model, epochs=2)
    model.weights.load(best.path(model))
    return model


def _exports_whole(layout, reference):
    model, x = _trained(layout), torch.ones(5, 4).cumsum(0)
    model.export(f"{layout}.pt")
    torch.testing.assert_close(torch.load(f"{layout}.pt"), reference.state_dict())
    model.export(f"{layout}.onnx", (torch.ones(2, 4),))
    torch.testing.assert_close(run_onnx(f"{layout}.onnx", x=x), {"output": reference(x)})
    with pytest.raises(OSError):
        model.export(f"{layout}.pt/model.pt")


def models_on_subgrids_or_in_shards_are_clipped_kept_and_exported_whole():
    reference = _trained("replicated").module
    for layout in ("subgrids", "sharded"):
        _exports_whole(layout, reference)


ON_SEVERAL = [
    a_resumed_run_stops_early_and_keeps_its_best,
    a_steps_loss_is_over_all_ranks,
    all_ranks_name_the_one_with_the_nan,
    a_bad_shard_of_a_gradient_names_the_batch_of_every_rank,
    clipping_sees_the_global_gradient,
    models_on_subgrids_or_in_shards_are_clipped_kept_and_exported_whole,
]
