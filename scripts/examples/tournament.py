"""A tournament that finds a learning rate. Each rank is a trainer: mpiexec -n 4 python tournament.py"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from headrace.stages import Loader, open_data, split, subset
from headrace.store import world
from headrace.trainer import Model, Tournament, Trainer

x = np.random.default_rng(0).uniform(-2, 2, (2000, 2)).astype("float32")
parts = split(open_data({"samples": x, "responses": np.sin(x[:, 0]) + x[:, 1] / 2}), tournament=0.1)

ranks = world().split(world().size)
share = subset(parts["train"], indices=range(ranks.group, len(parts["train"]), ranks.groups))
loaders = {
    "train": Loader(share, 32, ranks=ranks),
    "tournament": Loader(parts["tournament"], 200, shuffle=False, ranks=ranks),
}


def step(module: nn.Module, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {"loss": (module(batch["samples"])[:, 0] - batch["responses"]).square()}


def mutate(model: Model, rng: np.random.Generator) -> None:
    optimizer.param_groups[0]["lr"] *= float(rng.choice([0.8, 1.25]))


torch.manual_seed(ranks.group)
net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))
# The last of four trainers starts with a rate that ruins its weights.
optimizer = torch.optim.Adam(net.parameters(), lr=[0.03, 0.003, 0.0003, 300.0][ranks.group % 4])
tournament = Tournament(steps=15, mutate=mutate)
trainer = Trainer(loaders, run_dir="runs/tournament", callbacks=[tournament])
trainer.train(Model(net, step, optimizer=optimizer), batches=60)
if ranks.group == tournament.best:
    print(f"The best trainer ended with a learning rate of {optimizer.param_groups[0]['lr']:.2g}")
