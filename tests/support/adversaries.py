"""Two halves of a module that are trained against each other, with no random draws."""

import torch
import torch.nn.functional as F
from torch import nn

from headrace.trainer import Model


def critic_step(net, batch):
    real = batch["samples"]
    scores = net["critic"](real)
    loss = F.softplus(-scores) + F.softplus(net["critic"](net["generator"](real.flip(1))))
    return {"loss": loss, "recognised": scores > 0}


def generator_step(net, batch):
    return F.softplus(-net["critic"](net["generator"](batch["samples"].flip(1))))


def alternate(context, update):
    update(critic_step, "critic")
    if context.step % 2 == 0:
        update(generator_step, "generator")


def adversaries():
    torch.manual_seed(2)
    net = nn.ModuleDict({"generator": nn.Linear(4, 4), "critic": nn.Linear(4, 1)})
    optimizers = {name: torch.optim.Adam(part.parameters(), 0.05) for name, part in net.items()}
    return Model(net, generator_step, optimizer=optimizers)
