"""Runs whose validations, faults and kills are scripted, and readers of what they leave."""

import numpy as np
import torch

from headrace.stages import Loader
from headrace.store._checkpoints._reader import read_checkpoint
from headrace.trainer import ClipGradients
from headrace.trainer._model._model import model_core
from support.training import at, classify, hooks, make_model, make_trainer, points, read_log


class Killed(Exception):
    """Leaves the run folder as a kill would, since nothing is saved after an error."""


def killed(hook, **place):
    def kill(_):
        raise Killed

    return at(hook, kill, **place)


def scripted(scores, **options):
    """A model whose `score` in the validation after each epoch is given, and the callback that it needs."""
    now = {"epoch": 0}

    def step(module, batch):
        return classify(module, batch) | {"score": scores[now["epoch"] - 1]}

    return make_model(step, **options), hooks(on_batch_begin=lambda context: now.update(epoch=context.epoch))


def with_nan(sample, batch_size, **options):
    data = points(21)
    data.columns["samples"][sample] = np.nan
    return Loader(data, batch_size, shuffle=False, **options)


def bad_gradient_on(sample):
    def step(module, batch):
        loss = classify(module, batch)["loss"]
        return loss + (loss * 0).sqrt() if sample in batch.indices and module.training else loss

    return step


def clipped_steps(limit, batch_size, *, accumulate, model=None):
    """The weights after three clipped steps on 9, 9 and 4 samples, by the trainer and by a plain loop."""
    data, model, plain = points(22), model or make_model(plain=True), make_model(plain=True)
    loader = Loader(data, batch_size, shuffle=False)
    make_trainer(None, ClipGradients(**limit), train=loader, accumulate=accumulate).train(model, epochs=1)
    clip = torch.nn.utils.clip_grad_norm_ if "norm" in limit else torch.nn.utils.clip_grad_value_
    for start in (0, 9, 18):
        batch = {name: torch.from_numpy(column[start : start + 9]) for name, column in data.columns.items()}
        plain.optimizer.zero_grad()
        classify(plain.module, batch)["loss"].mean().backward()
        clip(plain.module.parameters(), *limit.values())
        plain.optimizer.step()
        plain.scheduler.step()
    return model_core(model).layout.module_state(), plain.module.state_dict()


def last_epoch(run_dir):
    return read_log(run_dir)[-1]["epoch"]


def saved_steps(folder):
    return [int(path.name.removeprefix("step-").removesuffix(".zarr")) for path in sorted(folder.iterdir())]


def saved_weights(path):
    parameters = read_checkpoint(path, rank=0, ranks=1).replicated["models"]["model"]["parameters"]
    return {name: tensor.tolist() for name, tensor in parameters.items()}


def scalars(run_dir, name="model"):
    """Each tag's steps and values as TensorBoard reads them, without its hiding of repeated steps."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run_dir / "tensorboard" / name), purge_orphaned_data=False).Reload()
    return {
        tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }
