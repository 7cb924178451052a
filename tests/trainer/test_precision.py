"""Mixed precision and compiled modules, on the CPU."""

import pytest
import torch

from headrace.stages import Loader
from headrace.trainer import Model
from support.training import classify, hooks, make_model, make_trainer, points, weights


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_equals_a_plain_loop(precision):
    model, plain, kinds = make_model(plain=True), make_model(plain=True), set()
    model.module.register_forward_hook(lambda module, inputs, output: kinds.add(output.dtype))
    make_trainer(precision=precision).train(model, epochs=2)
    loader, scaler = Loader(points(21), 8), torch.amp.GradScaler("cpu", enabled=precision == "float16")
    plain.optimizer._opt_called = True
    for batch in [*loader, *loader]:
        plain.optimizer.zero_grad()
        with torch.autocast("cpu", getattr(torch, precision)):
            loss = classify(plain.module, batch)["loss"].mean()
        scaler.scale(loss).backward()
        scaler.step(plain.optimizer)
        scaler.update()
        plain.scheduler.step()
    assert weights(model) == weights(plain) != weights(make_model(plain=True))
    assert kinds == {getattr(torch, precision)}


def test_callbacks_see_unscaled_gradients():
    def first_gradient(precision):
        seen = []
        watch = hooks(on_backward_end=lambda c: seen.append(c.model.module[0].weight.grad.clone()))
        make_trainer(None, watch, precision=precision, accumulate=3).train(make_model(plain=True), batches=1)
        return seen[0]

    torch.testing.assert_close(first_gradient("float16"), first_gradient("float32"), atol=1e-3, rtol=0)


def test_a_loss_scale_that_has_shrunk_resumes(tmp_path):
    def overflowing(module, batch):
        return classify(module, batch)["loss"] * 30

    unbroken, stopped, resumed = (make_model(overflowing, plain=True) for _ in range(3))
    make_trainer(precision="float16").train(unbroken, batches=8)
    make_trainer(tmp_path, precision="float16").train(stopped, batches=2)
    make_trainer(tmp_path, precision="float16").train(resumed, batches=8)
    assert weights(stopped) == weights(make_model(plain=True)), "both steps overflowed, and were skipped"
    assert weights(resumed) == weights(unbroken) != weights(stopped)


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match=r"'bf16' is unknown.*bfloat16"):
        make_trainer(precision="bf16")


def test_a_compiled_module_runs_compiled_and_shares_checkpoints_with_the_plain_one(tmp_path):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    first, resumed, unbroken = (make_model(plain=True) for _ in range(3))
    compiled = torch.compile(first.module, backend=backend)
    model = Model(
        compiled, classify, optimizer=first.optimizer, scheduler=first.scheduler, schedule_by="step"
    )
    make_trainer(tmp_path).train(model, epochs=1)
    make_trainer(tmp_path).train(resumed, epochs=2)
    make_trainer().train(unbroken, epochs=2)
    assert graphs
    assert weights(resumed) == weights(unbroken)
