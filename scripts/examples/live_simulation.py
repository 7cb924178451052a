"""Learn from simulations while they run. Each rank has its own, and it runs only as far ahead as training."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from headrace.stages import Loader
from headrace.store import world
from headrace.trainer import Model, Trainer


class Pendulum:
    """A damped pendulum, until it comes to rest. Nobody knows beforehand how many steps that takes."""

    def __init__(self, angle: float) -> None:
        self.state = np.array([angle, 0.0])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        while np.abs(self.state).max() > 0.05:
            before = self.state.astype("float32")
            self.state[1] -= 0.1 * (np.sin(self.state[0]) + 0.1 * self.state[1])
            self.state[0] += 0.1 * self.state[1]
            yield {"samples": before, "responses": self.state.astype("float32")}

    # With these two, a stopped run goes on from the very next sample.
    def state_dict(self) -> dict[str, Any]:
        return {"state": self.state.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = np.array(state["state"])


def step(module: nn.Module, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {"loss": (batch["samples"] + module(batch["samples"]) - batch["responses"]).square().mean(1)}


def train(run_dir: str, *, batches: int | None = None) -> nn.Module:
    # The ranks' pendulums stop at different times. The epoch ends when all have, and drops no sample.
    loader = Loader(Pendulum(angle=2 / (1 + world().rank)), 24, shuffle_buffer=200)
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2))
    model = Model(net, step, optimizer=torch.optim.Adam(net.parameters(), lr=0.01))
    Trainer({"train": loader}, run_dir=run_dir).train(model, epochs=1, batches=batches)
    return net


if __name__ == "__main__":
    train("runs/pendulum")
