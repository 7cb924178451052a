"""NaN and infinity in losses, gradients and weights."""

import math
from contextlib import nullcontext

import pytest
import torch

from headrace.stages import Loader
from headrace.trainer import Checkpoint, ClipGradients, KeepBest, Mean, StopOnNonFinite
from headrace.trainer._resuming import _finite
from support.callbacks import bad_gradient_on, saved_steps, saved_weights, with_nan
from support.late_device import Event, Stream
from support.training import at, classify, hooks, make_model, make_trainer, points, weights


@pytest.fixture
def late(monkeypatch):
    """A simulated GPU's stream, which is three steps behind the host."""
    stream = Stream()

    def arrival(_):
        stream.queue(lambda: None)
        stream.run_to(stream.queued - 3)
        return Event(stream)

    monkeypatch.setattr(_finite, "_arrival", arrival)
    return stream


def test_steps_never_wait_for_the_device(late):
    waits = []
    note = hooks(on_train_end=lambda _: waits.append(late.host_waits))
    make_trainer(None, note, train=Loader(points(40), 2)).train(make_model(), epochs=1)
    assert waits == [0] and late.done == late.queued == 20


@pytest.mark.parametrize(("batch_size", "accumulate", "place"), [(4, 1, "3, after 3"), (2, 2, "6, after 3")])
def test_a_nan_loss_names_its_sample_before_the_weights_change(tmp_path, batch_size, accumulate, place):
    model, callbacks = make_model(plain=True), [Checkpoint(steps=1, keep=1)]
    trainer = make_trainer(tmp_path, *callbacks, train=with_nan(13, batch_size), accumulate=accumulate)
    with pytest.raises(FloatingPointError, match=rf"epoch 0, batch.step {place} .* rank 0, samples \[13\]\."):
        trainer.train(model, epochs=1)
    assert saved_weights(tmp_path / "checkpoints/step-000000000003.zarr") == weights(model)


def test_a_collated_batch_is_named_whole():
    def backwards(samples):
        return torch.utils.data.default_collate(samples[::-1])

    trainer = make_trainer(None, train=with_nan(13, 4, collate_fn=backwards))
    with pytest.raises(FloatingPointError, match=r"samples \[12, 13, 14, 15\]"):
        trainer.train(make_model(plain=True), epochs=1)


@pytest.mark.parametrize("lags", [False, True])
@pytest.mark.parametrize("steps", [1, 100])
def test_a_nan_gradient_reaches_no_checkpoint_however_late_it_is_seen(tmp_path, request, lags, steps):
    if lags:
        request.getfixturevalue("late")
    callbacks = [ClipGradients(norm=1), KeepBest(), Checkpoint(steps=steps)]
    trainer = make_trainer(tmp_path, *callbacks, train=Loader(points(21), 4, shuffle=False))
    with pytest.raises(FloatingPointError, match=r"its gradient is not at .*step 2, .* \[8, 9, 10, 11\]"):
        trainer.train(make_model(bad_gradient_on(9), plain=True), epochs=2)
    assert [path.stem[-1] for path in sorted(tmp_path.rglob("*.zarr"))] == (["1", "2"] if steps == 1 else [])


def test_weights_that_overflow_are_not_saved_but_a_mask_of_infinities_is(tmp_path):
    def ruin(context):
        context.model.optimizer.param_groups[0]["lr"] = math.inf

    model = make_model()
    model.module.register_buffer("mask", torch.tensor(-math.inf))
    trainer = make_trainer(tmp_path, at("on_batch_begin", ruin, step=1), Checkpoint(steps=1))
    with pytest.raises(FloatingPointError, match=r"'0\.weight' of 'model' holds NaN or infinity after 2"):
        trainer.train(model, epochs=1)
    with pytest.raises(FloatingPointError, match=r"'0\.weight' of 'model'"):
        trainer.train(make_model(name="healthy"), epochs=1)
    assert saved_steps(tmp_path / "checkpoints") == [1]


def test_float16_may_skip_steps_and_a_batch_may_weigh_nothing():
    def step(module, batch):
        loss = classify(module, batch)["loss"].sum()
        return Mean(loss * 100, 1) if batch.step else Mean(torch.tensor(math.nan), 0)

    finite, model = [], make_model(step, plain=True)
    note = hooks(on_backward_end=lambda _: finite.append(model.module[0].weight.grad))
    make_trainer(None, note, precision="float16").train(model, epochs=1)
    assert not finite[-1].isfinite().all()
    assert all(each.isfinite().all() for each in model.module.parameters())


def test_a_float16_gradient_that_no_scale_mends_is_a_fault():
    trainer = make_trainer(precision="float16", train=Loader(points(8), 8))
    with pytest.raises(FloatingPointError, match=r"its gradient is not .* after 41 optimizer steps"):
        trainer.train(make_model(bad_gradient_on(0), plain=True), epochs=50)


def test_a_callback_may_mend_gradients_and_with_each_step_off_losses_go_unchecked(tmp_path):
    def mend(context):
        for parameter in context.model.module.parameters():
            parameter.grad.nan_to_num_(0, 0, 0)

    mending, lenient = hooks(on_backward_end=mend), StopOnNonFinite(each_step=False)
    make_trainer(tmp_path / "a", mending).train(make_model(bad_gradient_on(9)), epochs=1)
    make_trainer(tmp_path / "b", mending, lenient, train=with_nan(3, 8)).train(
        make_model(plain=True), epochs=1
    )
    assert saved_steps(tmp_path / "a/checkpoints") == saved_steps(tmp_path / "b/checkpoints") == [3]
    with pytest.raises(FloatingPointError, match="holds NaN or infinity"):
        make_trainer(tmp_path / "c", lenient, train=with_nan(3, 8)).train(make_model(plain=True), epochs=1)


def test_a_mask_that_the_first_batch_builds_is_saved(tmp_path):
    def step(module, batch):
        module.mask, module.cache = torch.full((2,), -math.inf), torch.full((2,), math.inf)
        return classify(module, batch)

    model = make_model(step)
    model.module.register_buffer("mask", torch.zeros(2))
    model.module.register_buffer("cache", torch.zeros(2), persistent=False)
    make_trainer(tmp_path).train(model, epochs=1)
    assert saved_steps(tmp_path / "checkpoints") == [3]


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_compressed_sparse_buffer_is_no_obstacle():
    model = make_model()
    model.module.register_buffer("graph", torch.eye(2).to_sparse_csr())
    make_trainer().train(model, epochs=1)
    assert model.module[1].num_batches_tracked == 3


@pytest.mark.parametrize("factor", [math.inf, math.nan])
def test_in_float16_an_infinite_loss_is_skipped_and_nan_is_a_fault(factor):
    model = make_model(lambda net, batch: classify(net, batch)["loss"] * (factor if batch.step == 1 else 1))
    trainer = make_trainer(precision="float16")
    with pytest.raises(FloatingPointError) if math.isnan(factor) else nullcontext():
        trainer.train(model, epochs=1)
    assert all(each.isfinite().all() for each in model.module.parameters())
