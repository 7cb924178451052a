import pytest
import torch
import torch.nn.functional as F

from headrace.stages import Loader
from headrace.trainer import Callback, Checkpoint, Mean, Model, Trainer
from support.training import Rows, at, classify, hooks, make_model, make_trainer, points, weights


def per_sample(module, batch):
    return classify(module, batch)["loss"]


def batch_mean(module, batch):
    return F.cross_entropy(module(batch["samples"]), batch["labels"])


def token_mean(module, batch):
    kept = batch["labels"] > 0
    return Mean((per_sample(module, batch) * kept).sum(), kept.sum())


@pytest.mark.parametrize("schedule_by", ["step", "epoch"])
@pytest.mark.parametrize("step", [per_sample, batch_mean, token_mean])
def test_weights_equal_those_of_a_plain_loop(step, schedule_by):
    # In float32, 1 / 41 * 41 is not 1.
    model = make_model(step, schedule_by=schedule_by)
    make_trainer(train=Loader(points(129), 41), seed=5).train(model, epochs=2)

    plain, loader = make_model(), Loader(points(129), 41)
    torch.manual_seed(5)
    for _ in range(2):
        for batch in loader:
            plain.optimizer.zero_grad()
            loss = step(plain.module, batch)
            (loss.total / loss.weight if step is token_mean else loss.mean()).backward()
            plain.optimizer.step()
            if schedule_by == "step":
                plain.scheduler.step()
        if schedule_by == "epoch":
            plain.scheduler.step()
    loader.close()
    assert weights(model) == weights(plain)


@pytest.mark.parametrize("step", [per_sample, batch_mean, token_mean])
def test_accumulated_batches_give_the_gradient_of_one_large_batch(step):
    def gradients(batch_size, accumulate):
        data, seen = points(22), []
        data.columns["labels"][:3] = 0  # for token_mean, the first small batch weighs nothing
        note = hooks(on_backward_end=lambda context: seen.append(context.model.module[0].weight.grad.clone()))
        loader = Loader(data, batch_size, shuffle=False)
        make_trainer(None, note, train=loader, accumulate=accumulate).train(
            make_model(step, plain=True), epochs=2
        )
        return torch.stack(seen)

    small, large = gradients(3, accumulate=3), gradients(9, accumulate=1)
    assert len(small) == 6
    torch.testing.assert_close(small, large)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_batches_of_zero_weight_change_nothing(accumulate):
    model = make_model(lambda module, batch: Mean(per_sample(module, batch).sum(), 0), plain=True)
    before = weights(model)
    make_trainer(accumulate=accumulate).train(model, epochs=1)
    assert weights(model) == before


def test_hooks_come_in_order_with_finished_counts():
    seen = []
    names = [name for name in vars(Callback) if name.startswith("on_")]
    record = hooks(
        **{
            name: lambda c, name=name: seen.append(f"{name[3:]} {c.mode} {c.epoch} {c.step}")
            for name in names
        }
    )
    make_trainer(None, record, accumulate=2).train(make_model(), batches=2)
    assert seen == [
        *["train_begin train 0 0", "epoch_begin train 0 0"],
        *["batch_begin train 0 0", "batch_end train 0 0"],
        *["batch_begin train 0 0", "backward_end train 0 0", "batch_end train 0 1"],
        *["batch_begin train 0 1", "backward_end train 0 1", "batch_end train 0 2"],
        "evaluate_begin validation 1 2",
        *["batch_begin validation 1 2", "batch_end validation 1 2"] * 3,
        *["evaluate_end validation 1 2", "epoch_end train 1 2", "train_end train 1 2"],
    ]


def test_a_batch_with_no_samples_runs_callbacks_and_skips_the_step():
    class WithABadBatch(Rows):
        def read(self, indices):
            if {2, 3} & set(indices.tolist()):
                raise ValueError("unreadable")
            return super().read(indices)

    stepped, samples = [], []

    def step(module, batch):
        stepped.append(batch.step)
        return classify(module, batch)

    count = at("on_batch_end", lambda context: samples.append(context.metrics["samples"]), mode="train")
    loaders = {"train": Loader(WithABadBatch(**points(6).columns), 2, shuffle=False, skip_bad=2)}
    Trainer(loaders, callbacks=[count], device="cpu").train(make_model(step, plain=True), epochs=1)
    assert (stepped, samples) == ([0, 2], [2, 2, 4])


def test_limits_are_totals_and_models_keep_their_own_place():
    whole = make_model(plain=True)
    make_trainer().train(whole, epochs=2)
    trainer, pair = make_trainer(), [make_model(name=name, plain=True) for name in "ab"]
    for total in (1, 2, 2, 3, 5, 6, 4):
        for model in pair:
            trainer.train(model, batches=total)
            trainer.evaluate(model, "train", batches=1)
    assert weights(pair[0]) == weights(pair[1]) == weights(whole)


def test_seconds_end_training():
    ends = []
    make_trainer(None, hooks(on_train_end=ends.append)).train(make_model(), seconds=0.2)
    assert len(ends) == 1


@pytest.mark.parametrize(
    ("hook", "place", "last_step"),
    [("on_batch_begin", {"step": 0}, 1), ("on_epoch_begin", {"epoch": 1}, 2), ("on_evaluate_end", {}, 2)],
)
def test_stop_waits_for_the_end_of_the_window(hook, place, last_step):
    ends = []
    stop = at(hook, lambda context: context.stop(), **place)
    trainer = make_trainer(None, stop, hooks(on_train_end=ends.append), accumulate=2)
    trainer.train(make_model())
    assert [(context.step, context.batch) for context in ends] == [(last_step, None)]


def test_one_loader_can_serve_training_and_validation():
    apart, shared, loader = make_model(), make_model(), Loader(points(21), 8)
    make_trainer().train(apart, epochs=3)
    Trainer({"train": loader, "validation": loader}, device="cpu").train(shared, epochs=3)
    assert weights(shared) == weights(apart)


def test_plateau_scheduler_follows_the_validation_loss():
    model, losses = make_model(), []
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(model.optimizer)
    model = Model(model.module, classify, optimizer=model.optimizer, scheduler=scheduler, schedule_by="epoch")
    note = hooks(on_evaluate_end=lambda context: losses.append(context.metrics["loss"]))
    make_trainer(None, note).train(model, epochs=1)
    assert [scheduler.best] == losses
    with pytest.raises(ValueError, match="no 'validation' loader"):
        Trainer({"train": Loader(points(4), 2)}).train(model, epochs=1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(model.optimizer, mode="max")
    with pytest.raises(ValueError, match="mode='max' it would lower the rate while training improves"):
        Model(model.module, classify, optimizer=model.optimizer, scheduler=scheduler)


def test_steps_do_not_read_tensors(monkeypatch):
    def refuse(*_):
        raise AssertionError("a step read a tensor, which would wait for the device")

    model = make_model(token_mean, plain=True)
    trainer = Trainer({"train": Loader(points(21), 8)}, device="cpu", accumulate=2, progress=False)
    with monkeypatch.context() as patch:
        for method in ("item", "tolist", "__float__", "__bool__"):
            patch.setattr(torch.Tensor, method, refuse)
        trainer.train(model, batches=1)
    assert weights(model) != weights(make_model(plain=True))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_auto_moves_the_module_and_its_optimizer_state_to_the_gpu():
    model = make_model()
    make_trainer().train(model, batches=1)
    make_trainer(device="auto").train(model, epochs=1)
    assert all(parameter.is_cuda for parameter in model.module.parameters())
    assert all(state["momentum_buffer"].is_cuda for state in model.optimizer.state.values())


@pytest.mark.parametrize(
    ("returned", "error", "message"),
    [
        (lambda loss: (loss, loss), TypeError, "returned a tuple"),
        (lambda loss: {"cost": loss}, ValueError, r"\['cost'\] but no 'loss'"),
        (lambda loss: {"loss": loss[:3]}, ValueError, r"shape \(3,\) for a batch of 8"),
        (lambda loss: {"loss": loss.view(2, 4)}, ValueError, r"shape \(2, 4\)"),
        (lambda loss: {"loss": loss.detach()}, ValueError, "no gradient"),
        (lambda loss: {"loss": Mean(loss, 3)}, ValueError, "must be one number"),
        (lambda loss: {"loss": Mean(loss.sum(), -1)}, ValueError, "weight -1"),
        (lambda loss: {"loss": loss, "note": "fine"}, TypeError, "'note' as a str"),
        (lambda loss: {"loss": loss, "epoch": 1}, ValueError, "named 'epoch'"),
        (lambda loss: {"loss": loss, "\x1b[2J": 1}, TypeError, "printable"),
    ],
)
def test_bad_values_are_explained(returned, error, message):
    model = make_model(lambda module, batch: returned(per_sample(module, batch)))
    with pytest.raises(error, match=message):
        make_trainer().train(model, epochs=1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: make_trainer(None, Checkpoint()), ValueError, "no run_dir"),
        (lambda: make_trainer(None, print), TypeError, "not a callback"),
        (lambda: make_trainer(None, hooks(state_dict=dict)), TypeError, "no load_state_dict"),
        (lambda: make_trainer(accumulate=0), ValueError, "accumulate must be at least 1, not 0"),
        (lambda: make_trainer(train=[1]), TypeError, "'train' loader is a list"),
        (lambda: Trainer({"val": Loader(points(4), 2)}), ValueError, "'val' is not a mode"),
        (lambda: Checkpoint(steps=0), ValueError, "steps must be at least 1, not 0"),
        (lambda: make_trainer().train(make_model()), ValueError, "no limit"),
        (
            lambda: make_trainer().train(make_model(), epochs=1.5),
            TypeError,
            "epochs must be a whole number, not 1.5",
        ),
        (lambda: make_trainer().train(make_model().module, epochs=1), TypeError, "Wrap a module"),
        (
            lambda: make_trainer().train(Model(torch.nn.ReLU(), classify), epochs=1),
            ValueError,
            "no optimizer",
        ),
        (lambda: make_trainer().evaluate(make_model(), "predict"), ValueError, "no 'predict' loader"),
    ],
)
def test_bad_arguments_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
