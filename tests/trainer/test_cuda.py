"""Training on a real GPU."""

from contextlib import ExitStack

import pytest
import torch

from headrace.stages import Loader
from headrace.trainer import Model
from support.gpu import needs_gpu, no_host_sync
from support.training import at, classify, make_model, make_trainer, points, weights

pytestmark = needs_gpu

DEVICE = "cuda"


def trained(model, run_dir=None, *, batches=6, device=DEVICE, **options):
    make_trainer(run_dir, device=device, **options).train(model, batches=batches)
    return torch.cat([parameter.detach().flatten().cpu() for parameter in model.module.parameters()])


def test_the_gpu_learns_what_the_cpu_does():
    torch.testing.assert_close(trained(make_model(plain=True)), trained(make_model(plain=True), device="cpu"))


@pytest.mark.parametrize("options", [{}, {"precision": "bfloat16"}, {"accumulate": 2}])
def test_steps_never_wait_for_the_gpu(options):
    steps = []
    with ExitStack() as watching:
        start = at("on_batch_end", lambda _: watching.enter_context(no_host_sync()), mode="train", step=2)
        stop = at("on_batch_end", lambda x: (watching.close(), steps.append(x.step)), mode="train", step=9)
        trainer = make_trainer(None, start, stop, train=Loader(points(200), 8), device=DEVICE, **options)
        trainer.train(make_model(), batches=20)
    assert 9 in steps


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_computes_in_half_and_keeps_full_weights(precision):
    model, types = make_model(plain=True), set()
    model.module.register_forward_hook(lambda module, inputs, output: types.add(output.dtype))
    mixed = trained(model, precision=precision)
    assert types == {getattr(torch, precision)}
    # A scaler may skip its first steps, so the weights need only be nearer to the goal than they began.
    start = torch.nn.utils.parameters_to_vector(make_model(plain=True).module.parameters()).detach()
    goal = trained(make_model(plain=True))
    assert mixed.dtype == torch.float32
    assert torch.dist(mixed, goal) < 0.7 * torch.dist(start, goal)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_a_resumed_run_ends_with_the_same_weights(tmp_path, precision):
    whole, resumed = make_model(), make_model()
    trained(whole, batches=8, precision=precision)
    trained(make_model(), tmp_path, batches=4, precision=precision)
    trained(resumed, tmp_path, batches=8, precision=precision)
    assert weights(resumed) == weights(whole)


# Torch's compiler warns of its own deprecations, and advises TensorFloat32.
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:::torch")
@pytest.mark.filterwarnings("ignore:TensorFloat32")
def test_a_compiled_module_leaves_a_checkpoint_for_the_plain_one(tmp_path):
    plain = make_model(plain=True)
    parts = {"optimizer": plain.optimizer, "scheduler": plain.scheduler}
    trained(Model(torch.compile(plain.module), classify, **parts), tmp_path, batches=2)
    torch.testing.assert_close(trained(make_model(plain=True), tmp_path), trained(make_model(plain=True)))
