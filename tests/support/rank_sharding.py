"""Scenarios that every rank of a job runs: sharded models, compared with those of one process."""

import os
import socket
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from headrace.stages import Loader
from headrace.store import world
from headrace.store._internal import CheckpointFolder, group_of
from headrace.trainer import Checkpoint, ClipGradients, Mean, Model, Trainer
from headrace.trainer._layouts import _sharded_passes
from headrace.trainer._model._model import model_core
from headrace.trainer._resuming import _run_folder
from headrace.trainer._team import _carriers
from support.rank_gradients import batch_mean, weighted
from support.scenarios import on_leader
from support.sharded_memory import measure
from support.training import at, classify, hooks, points

rank = world().rank
close = partial(torch.testing.assert_close, rtol=0, atol=1e-5)


def small_units():
    return patch.object(_sharded_passes, "_UNIT_BYTES", 100)


class Network(nn.Module):
    """Blocks 0 and 1 are units, and 2 and 3 are tied. No size divides by 2 or 3, and `gain` has one row."""

    def __init__(self, middle=nn.Identity):
        super().__init__()
        self.first = nn.Linear(4, 5)
        self.blocks = nn.ModuleList(nn.Linear(5, 5) for _ in range(4))
        self.blocks[3].weight = self.blocks[2].weight
        self.middle, self.head, self.unused = middle(5), nn.Linear(5, 3), nn.Linear(1, 1)
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, x):
        x = self.middle(self.first(x))[:, None]
        for block in self.blocks:
            x = x + block(x).tanh_()  # in place, on a view
        return self.head(x[:, 0]) * self.gain


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)


def adam(module):
    return torch.optim.Adam(module.parameters(), lr=0.01)


def new_model(step=classify, optimizer=sgd, *, seed=1, distribution="sharded", middle=nn.Identity, **options):
    torch.manual_seed(seed)
    module = Network(middle)
    return Model(module, step, optimizer=optimizer(module), distribution=distribution, **options)


def fit(model, *callbacks, ranks=None, epochs=1, validate=False, **options):
    """Batches of 7, 7 and 1 samples. Returns the whole state and each epoch's and validation's metrics."""
    metrics, ranks = [], ranks or world()
    note = dict.fromkeys(["on_epoch_end", "on_evaluate_end"], lambda context: metrics.append(context.metrics))
    loaders = {"train": Loader(points(15), 7, ranks=ranks)}
    if validate:
        loaders["validation"] = Loader(points(5), 4, ranks=ranks)
    trainer = Trainer(loaders, callbacks=[*callbacks, hooks(**note)], progress=False, device="cpu", **options)
    trainer.train(model, epochs=epochs)
    return state(model), metrics


def state(model):
    return dict(model_core(model).layout.module_state()), model_core(model).layout.optimizer_state()["state"]


def same_as_alone(make, *callbacks, atol=1e-5, ranks=None, **options):
    model = make()
    together, metrics = fit(model, *callbacks, ranks=ranks, **options)
    alone, expected = fit(make(), *callbacks, ranks=world().alone, **options)
    close(together, alone, atol=atol)
    assert metrics == [pytest.approx(each, abs=atol) for each in expected]
    return model


def gradients_are_those_of_the_global_batch():
    for step, accumulate in {2: [(batch_mean, 2), (weighted, 1)], 3: [(weighted, 3)]}[world().size]:
        same_as_alone(partial(new_model, step), accumulate=accumulate, validate=accumulate == 3)


def each_rank_holds_its_part():
    model, whole = new_model(optimizer=adam), []
    module = model.module

    def note(*_):
        whole.append([name for name, x in module.blocks.named_parameters() if not hasattr(x, "to_local")])

    module.blocks[1].register_forward_pre_hook(note)
    (values, _), _ = fit(model)
    assert whole and all(names == ["1.weight", "1.bias", "2.weight", "2.bias", "3.bias"] for names in whole)
    assert module.blocks[3].weight is module.blocks[2].weight
    for parameter in (module.first.weight, module.blocks[0].weight, module.gain):
        held = [parameter, parameter.grad, model.optimizer.state[parameter]["exp_avg"]]
        rows = group_of(world()).meetings.meet("counting", [len(each.to_local()) for each in held])
        assert [sum(counts) for counts in zip(*rows, strict=True)] == [len(parameter)] * 3
    plain = Network()
    plain.load_state_dict(values)
    close(module(torch.ones(2, 4)), plain(torch.ones(2, 4)))
    with model_core(model).layout.whole_module() as copied:
        if rank == 0:
            assert [type(part) for part in copied.modules()] == [type(part) for part in plain.modules()]
            assert copied.blocks[3].weight is copied.blocks[2].weight
            close(copied.state_dict(), values, atol=0)
            close(copied(torch.ones(2, 4)), plain(torch.ones(2, 4)), atol=0)


def the_optimizer_keeps_its_state_and_schedule():
    def make(seed):
        model = new_model(optimizer=adam, seed=seed)
        model.module(torch.ones(1, 4)).sum().backward()
        model.optimizer.step()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(model.optimizer, 0.5)
        return Model(
            model.module,
            classify,
            optimizer=model.optimizer,
            scheduler=scheduler,
            schedule_by="step",
            distribution="sharded",
        )

    model = make(seed=rank)
    group = model.optimizer.param_groups[0]
    close(fit(model)[0], fit(make(seed=0), ranks=world().alone)[0])
    assert group["lr"] == 0.01 / 8 and group["params"][0] is model.module.gain
    moment = model.optimizer.state[model.module.first.weight]["exp_avg"]
    assert moment.to_local().untyped_storage().nbytes() < 4 * moment.numel()


def steps_may_call_submodules():
    def direct(module, batch):
        x = checkpoint(module.blocks[0], module.first(batch["samples"]), use_reentrant=False)
        scores = module.head(module.blocks[0](x)) + module(batch["samples"]) * module.gain
        return F.cross_entropy(scores, batch["labels"])

    def two(module):
        others = [x for name, x in module.named_parameters() if not name.startswith("head")]
        return {"head": adam(module.head), "rest": torch.optim.SGD(others, lr=0.05, momentum=0.9)}

    def in_turn(context, update):
        update(classify, "head")
        update(direct, "rest")

    same_as_alone(partial(new_model, direct, two), algorithm=in_turn, accumulate=2)


def freezing_mid_run():
    def make():
        model = new_model()
        model.module.blocks[0].requires_grad_(False)
        return model

    def swap(context):
        context.model.module.blocks[0].requires_grad_(True)
        context.model.weights["first.weight"].freeze()

    same_as_alone(make, at("on_batch_end", swap, step=1, mode="train"), validate=True)


def norms_and_whole_values():
    norms = []

    def measure(context):
        layout, parameters = model_core(context.model).layout, list(context.model.module.parameters())
        found = [layout.gradient_norm(parameters, order) for order in (1.0, 2.0, torch.inf)]
        norms.append(
            [*found, layout.gradient_norm(parameters[:1], torch.inf), layout.squared_norm(parameters)]
        )

    model = same_as_alone(partial(new_model, l2=0.1), hooks(on_backward_end=measure), ClipGradients(norm=0.5))
    close(norms[:3], norms[3:])
    values = torch.arange(20.0).view(5, 4)
    model_core(model).layout.assign(model.module.first.weight, values)
    assert torch.equal(model_core(model).layout.whole(model.module.first.weight), values)


def bfloat16():
    def step(module, batch):
        assert module.head(torch.ones(5)).dtype == torch.bfloat16
        return classify(module, batch)["loss"]

    same_as_alone(partial(new_model, step), precision="bfloat16", atol=0.03)


def sharded_by_the_script():
    from torch.distributed.fsdp import fully_shard

    expected = fit(new_model(), ranks=world().alone)[0]
    for with_root in (True, False):
        module = new_model().module
        for part in [module.first, *[module] * with_root]:
            fully_shard(part)
        close(fit(Model(module, classify, optimizer=sgd(module)))[0], expected)


def resuming_is_exact():
    def noisy(width):
        norm = nn.InstanceNorm1d(1, track_running_stats=True)  # batch norm needs two samples
        return nn.Sequential(nn.Unflatten(1, (1, width)), nn.Dropout(0.2), norm, nn.Flatten())

    make = partial(new_model, optimizer=adam, middle=noisy)
    fit(make(), at("on_batch_end", lambda context: context.stop(), step=2), run_dir="resumed")
    began = []
    resumed = fit(
        make(), hooks(on_train_begin=lambda context: began.append(context.step)), run_dir="resumed", epochs=2
    )
    unbroken = fit(make(), epochs=2)
    close(resumed[0], unbroken[0], atol=0)
    assert began == [2] and resumed[1] == unbroken[1] and resumed[0][0]["middle.2.running_mean"] != 0


def tiny_chunks(size=37):
    """They end inside values, and a tensor takes several rounds to reach their ranks."""
    return patch.object(_run_folder, "CheckpointFolder", partial(CheckpointFolder, chunk_bytes=size))


def no_rank_holds_a_whole_weight_for_a_checkpoint():
    with tiny_chunks(2**19):
        added = measure(60, 1, "SGD")
    assert max(added.values()) < 45, added


def checkpoints_hold_whole_tensors_however_they_were_cut():
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard

    def by_columns_in_reverse(seed):
        module = new_model(seed=seed).module
        mesh = DeviceMesh.from_group(dist.new_group([1, 0], sort_ranks=False), "cpu")
        fully_shard(module, mesh=mesh, shard_placement_fn=lambda x: Shard(int(x.shape == (5, 4))))
        return Model(module, classify, optimizer=adam(module))

    def by_rows(seed):
        return new_model(optimizer=adam, seed=seed)

    for make in [by_rows, *[by_columns_in_reverse] * (world().size == 2)]:
        folder = Path(f"{make.__name__}-{world().size}")
        with tiny_chunks():
            values, moments = fit(make(1), run_dir=folder)[0]
        saved = CheckpointFolder(folder / "checkpoints").load_newest().replicated["models"]["model"]
        close([saved["parameters"], saved["optimizer"]["state"]], [values, moments], atol=0)
        assert saved["parameters"]["blocks.3.weight"] is saved["parameters"]["blocks.2.weight"]
        close(fit(other := make(2), run_dir=folder)[0], (values, moments), atol=0)
        fit(other)
        assert not other.weights.load(folder).missing
        close(state(other)[0], values, atol=0)


def damage_that_one_rank_sees_sends_all_back():
    with tiny_chunks():
        fit(new_model(), run_dir="damaged", epochs=2)
    chunk = Path("damaged/checkpoints/step-000000000006.zarr/replicated/c.1")
    on_leader(lambda: chunk.write_bytes(chunk.read_bytes()[::-1]))
    began = []
    fit(new_model(), hooks(on_train_begin=lambda x: began.append(x.step)), run_dir="damaged", epochs=2)
    assert began == [3] and Path("damaged/checkpoints/step-000000000006.damaged").exists()


def a_model_that_waits_outlasts_its_checkpoint():
    def launch(*epochs):
        loaders, keep = {"train": Loader(points(15), 7)}, [Checkpoint(keep=1)]
        trainer = Trainer(loaders, run_dir="waited", callbacks=keep, progress=False, device="cpu")
        models = [new_model(optimizer=adam, name=name, seed=len(epochs)) for name in "ab"]
        for model, count in zip(models, epochs, strict=False):
            trainer.train(model, epochs=count)
        return trainer, models[1]

    expected = state(launch(1, 1)[1])
    trainer, waiting = launch(3)
    trainer.train(waiting, epochs=1)
    close(state(waiting), expected, atol=0)


def distributed_checkpoints_move_between_layouts():
    own = Checkpoint(distributed="disks")
    for epochs, distribution in enumerate(["sharded", "replicated", "sharded"], 1):
        model = new_model(optimizer=adam, distribution=distribution, seed=epochs)
        found, _ = fit(model, own, run_dir="spread", epochs=epochs)
    close(found, fit(new_model(optimizer=adam), epochs=3)[0])


def travel(epochs, distribution):
    """One more epoch of a run that moves between rank counts and distributions."""
    began = []
    model = new_model(optimizer=adam, distribution=distribution, seed=1 if epochs == 1 else 9)
    note = hooks(on_train_begin=lambda context: began.append(context.epoch))
    found, _ = fit(model, note, run_dir="travelled", epochs=epochs)
    assert began == [epochs - 1]
    return found


def refusals():
    def by_rank(step):
        return lambda module, batch: step(module, module.first(batch["samples"])).sum(1)

    for step, message in [
        (by_rank(lambda module, x: module.blocks[rank % 2](x)), "call different blocks"),
        (by_rank(lambda module, x: module.blocks[0](x) if rank else x), "call different blocks"),
        (by_rank(lambda module, x: module.blocks[2 + rank % 2](x)), "depends on different weights"),
        (by_rank(lambda module, x: x @ module.blocks[0].weight), "outside a call of the block"),
        (lambda module, batch: module.blocks[0].weight.sum(), "outside a call of the block"),
        (lambda module, batch: classify(module, batch) if rank else Mean(0.0, 0), "call different blocks"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            fit(model := new_model(step))
    with pytest.raises(ValueError, match=r"needs a cpu mesh of shape \(1,\)"):
        fit(model, ranks=world().alone)
    for change, message in [
        (lambda m: m.module.register_parameter("x", nn.Parameter(torch.ones(()))), "'x' has no dimensions"),
        (lambda m: m.module.add_module("x", nn.Embedding(2, 2, sparse=True)), "'x' has sparse gradients"),
        (lambda m: m.optimizer.add_param_group({"params": nn.Parameter(torch.ones(7))}), r"shape \(7,\)"),
    ]:
        change(model := new_model())
        with pytest.raises(ValueError, match=message):
            fit(model)


def pair_and_single(last_alone):
    return group_of(world()).subgroup(int(rank == (2 if last_alone else 0)))


def groups_sum_among_themselves():
    with patch.object(_carriers, "_BACKENDS", {"cpu": "gloo"}):
        for last_alone in (True, False):
            make = partial(new_model, distribution="replicated", seed=1)
            same_as_alone(make, ranks=pair_and_single(last_alone))
    assert not dist.is_initialized()


def a_group_shards_before_the_job_does():
    same_as_alone(new_model, ranks=pair_and_single(True))
    with pytest.raises(RuntimeError, match="destroy_process_group"):
        fit(new_model())
    if dist.is_initialized():
        dist.destroy_process_group()


def a_group_shards_after_the_job_has():
    same_as_alone(new_model, ranks=pair_and_single(False))


def listening_sockets():
    """This process's own, by inode, with the address that each is bound to."""
    own = set()
    for link in Path("/proc/self/fd").iterdir():
        if link.is_symlink():
            own.add(str(link.readlink()))
    rows = [row.split() for name in ("tcp", "tcp6") if (table := Path("/proc/self/net", name)).exists()
            for row in table.read_text().splitlines()[1:]]  # fmt: skip
    return {row[9]: row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


_MPI_SOCKETS = listening_sockets()


def only_loopback_listens():
    added = {address for inode, address in listening_sockets().items() if inode not in _MPI_SOCKETS}
    assert added == {socket.inet_aton("127.0.0.1")[::-1].hex().upper()}
    assert "GLOO_SOCKET_IFNAME" not in os.environ


SCENARIOS = {
    2: [
        gradients_are_those_of_the_global_batch,
        the_optimizer_keeps_its_state_and_schedule,
        steps_may_call_submodules,
        each_rank_holds_its_part,
        norms_and_whole_values,
        freezing_mid_run,
        bfloat16,
        sharded_by_the_script,
        resuming_is_exact,
        checkpoints_hold_whole_tensors_however_they_were_cut,
        damage_that_one_rank_sees_sends_all_back,
        a_model_that_waits_outlasts_its_checkpoint,
        distributed_checkpoints_move_between_layouts,
        refusals,
    ],
    3: [
        groups_sum_among_themselves,
        a_group_shards_before_the_job_does,
        gradients_are_those_of_the_global_batch,
        checkpoints_hold_whole_tensors_however_they_were_cut,
        no_rank_holds_a_whole_weight_for_a_checkpoint,
        a_group_shards_after_the_job_has,
        only_loopback_listens,
    ],
}
