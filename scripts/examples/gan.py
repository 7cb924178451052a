"""A GAN that learns a cloud of points, with an algorithm that alternates two optimizers."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from headrace.stages import Loader
from headrace.trainer import Context, Model, Trainer

Tensors = Mapping[str, torch.Tensor]


def fakes(net: nn.ModuleDict, batch: Tensors) -> torch.Tensor:
    made: torch.Tensor = net["generator"](torch.randn_like(batch["samples"]))
    return made


def critic_step(net: nn.ModuleDict, batch: Tensors) -> torch.Tensor:
    return F.softplus(-net["critic"](batch["samples"])) + F.softplus(net["critic"](fakes(net, batch)))


def generator_step(net: nn.ModuleDict, batch: Tensors) -> torch.Tensor:
    return F.softplus(-net["critic"](fakes(net, batch)))


def alternate(context: Context, update: Callable[..., None]) -> None:
    """Each update changes only the weights of its optimizer, so nothing needs detaching."""
    update(critic_step, "critic")
    update(generator_step, "generator")


torch.manual_seed(0)
net = nn.ModuleDict(
    {"generator": nn.Linear(2, 2), "critic": nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))}
)
optimizers = {name: torch.optim.Adam(part.parameters(), 0.02, (0.5, 0.9)) for name, part in net.items()}
cloud = np.random.default_rng(0).normal([2, -1], 0.5, size=(6400, 2)).astype("float32")

trainer = Trainer({"train": Loader(cloud, 128)}, run_dir="runs/gan", algorithm=alternate)
trainer.train(Model(net, generator_step, optimizer=optimizers), epochs=8)
print(trainer)
x, y = fakes(net.cpu(), {"samples": torch.empty(1000, 2)}).mean(0).tolist()
print(f"The real points centre on (2, -1), and the generated ones on ({x:.2f}, {y:.2f}).")
