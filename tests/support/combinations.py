"""Weights, objectives, algorithms, precision and callbacks together. Each holds on any number of ranks."""

from pathlib import Path

import pytest
import torch
import zarr
from safetensors.torch import load_file
from torch.testing import assert_close

from headrace.stages import Loader
from headrace.trainer import (
    Checkpoint,
    ClipGradients,
    EarlyStopping,
    KeepBest,
    Mean,
    Model,
    StopOnNonFinite,
    TensorBoard,
)
from headrace.trainer._model._model import model_core
from support.adversaries import adversaries, alternate, critic_step, generator_step
from support.callbacks import saved_weights, scalars, scripted
from support.training import at, classify, hooks, make_model, make_trainer, points, read_log, weights

DATA = points(21)


def whole(start, stop):
    return {name: torch.from_numpy(column[start:stop]) for name, column in DATA.columns.items()}


def in_order(batch_size):
    return Loader(DATA, batch_size, shuffle=False)


def rebuilt(model, **options):
    return Model(model.module, model.step, optimizer=model.optimizer, **options)


def clipped_step(loss, optimizer, norm):
    parameters = optimizer.param_groups[0]["params"]
    optimizer.zero_grad()
    (loss.mean() + 0.3 / 2 * sum(each.square().sum() for each in parameters)).backward()
    torch.nn.utils.clip_grad_norm_(parameters, norm)
    optimizer.step()


def float16_accumulates_penalises_and_clips_in_that_order():
    def step(module, batch):
        return classify(module, batch)["loss"] / 4  # so that no step overflows at the first scale

    model, plain = rebuilt(make_model(step, plain=True), l2=0.3), make_model(plain=True)
    callbacks = ClipGradients(norm=0.5), StopOnNonFinite()
    trainer = make_trainer(None, *callbacks, train=in_order(5), precision="float16", accumulate=2)
    trainer.train(model, epochs=1)
    for start in (0, 10, 20):
        clipped_step(step(plain.module, whole(start, start + 10)), plain.optimizer, 0.5)
    assert_close(model.module.state_dict(), plain.module.state_dict(), rtol=0, atol=2e-4)


def float16_takes_a_step_with_only_the_penalty():
    model = rebuilt(make_model(lambda *_: Mean(0.0, 0), plain=True), l2=0.3)
    before = model.weights["0.weight"].values.clone()
    make_trainer(precision="float16").train(model, batches=1)
    assert_close(model.weights["0.weight"].values, before * (1 - 0.1 * 0.3))


def each_optimizer_has_its_own_penalty_clipping_and_chart(**options):
    def generator_first(context, update):
        if context.step % 2:
            update(generator_step, "generator")
        update(critic_step, "critic")

    model, plain = rebuilt(adversaries(), l2=0.3, **options), adversaries()
    run_dir = Path(f"charted{len(options)}")
    callbacks = ClipGradients(norm=0.2), StopOnNonFinite(), TensorBoard(steps=1), KeepBest()
    make_trainer(run_dir, *callbacks, train=in_order(10), algorithm=generator_first).train(model, epochs=1)
    losses = {"step/generator_loss": [], "step/critic_loss": []}
    for number in range(3):
        turns = {"generator": generator_step, "critic": lambda *given: critic_step(*given)["loss"]}
        for name, step in list(turns.items())[1 - number % 2 :]:
            loss = step(plain.module, whole(10 * number, 10 * number + 10))
            clipped_step(loss, plain.optimizer[name], 0.2)
            losses[f"step/{name}_loss"].append((number + 1, pytest.approx(loss.mean().item(), rel=1e-5)))
    assert_close(model_core(model).layout.module_state(), plain.module.state_dict())
    assert {tag: scalars(run_dir)[tag] for tag in losses} == losses


def an_algorithm_passes_over_a_frozen_optimizer_and_resumes():
    def freeze(context):
        critic = context.model.weights.matching("critic")
        {1: critic.freeze, 3: critic.unfreeze}.get(context.step, list)()
        seen[context.step] = weights(context.model)

    def run(name, batches, **options):
        model = rebuilt(adversaries(), l2=0.3)
        trainer = make_trainer(name, hooks(on_batch_end=freeze), algorithm=alternate, **options)
        trainer.train(model, batches=batches)
        return weights(model)

    for number, options in enumerate([{}, {"precision": "float16", "accumulate": 2}]):
        seen = {}
        run(f"thawed{number}", 2, **options)
        resumed = run(f"thawed{number}", 5, **options)
        assert seen[1]["critic.weight"] == seen[3]["critic.weight"] != seen[5]["critic.weight"]
        assert seen[2]["generator.weight"] != seen[3]["generator.weight"]
        assert resumed == run(None, 5, **options)


def all_weights_may_be_frozen_for_a_while_but_not_from_the_start():
    model, plain = make_model(plain=True), make_model(plain=True)
    freeze = at("on_batch_end", lambda _: model.weights.freeze(), step=1)
    trainer = make_trainer(None, freeze)
    trainer.train(model, batches=3)
    make_trainer().train(plain, batches=1)
    assert weights(model) == weights(plain)
    with pytest.raises(ValueError, match=r"are frozen.*Unfreeze some"):
        make_trainer().train(model, batches=1)
    model.weights.unfreeze()
    trainer.train(model, batches=4)
    assert weights(model) != weights(plain)


def a_finished_script_gives_the_same_again():
    def script(*, trains=True):
        model, scores = scripted([3, 1, 2, 4])
        best, stopping = (
            KeepBest("score", direction="min"),
            EarlyStopping("score", patience=2, direction="min"),
        )
        trainer = make_trainer("finished", scores, best, stopping, TensorBoard(), Checkpoint(keep=1))
        if trains:
            model.weights.load("start.safetensors", "0")
            trainer.train(model, epochs=9)
        model.weights.load(best.path(model))
        result = trainer.evaluate(model)
        trainer.predict(model, "finished.zarr", mode="test")
        model.export("finished.safetensors")
        assert saved_weights(best.path(model)).items() <= weights(model).items()
        return (
            result,
            zarr.open_group("finished.zarr", mode="r")["predictions"][:].tolist(),
            {name: tensor.tolist() for name, tensor in load_file("finished.safetensors").items()},
            read_log(Path("finished")),
            scalars(Path("finished")),
        )

    make_model().export("start.safetensors")
    assert script() == script() == script(trains=False)


def a_stop_in_an_algorithm_finishes_the_batchs_updates():
    stop = at("on_backward_end", lambda context: context.stop(), step=2)
    stopped, limited = adversaries(), adversaries()
    make_trainer(None, stop, algorithm=alternate).train(stopped, epochs=9)
    make_trainer(algorithm=alternate).train(limited, batches=3)
    assert weights(stopped) == weights(limited)


def an_algorithm_on_sharded_weights():
    each_optimizer_has_its_own_penalty_clipping_and_chart(distribution="sharded")


ON_ANY_COUNT = [
    float16_accumulates_penalises_and_clips_in_that_order,
    float16_takes_a_step_with_only_the_penalty,
    each_optimizer_has_its_own_penalty_clipping_and_chart,
    an_algorithm_passes_over_a_frozen_optimizer_and_resumes,
    all_weights_may_be_frozen_for_a_while_but_not_from_the_start,
    a_finished_script_gives_the_same_again,
    a_stop_in_an_algorithm_finishes_the_batchs_updates,
]
ON_SEVERAL = [*ON_ANY_COUNT, an_algorithm_on_sharded_weights]
