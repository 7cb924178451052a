"""Train a small network to tell upright bars from flat ones. Run it again, and it resumes."""

from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from headrace.stages import Loader, open_data, split
from headrace.stages import transforms as T
from headrace.trainer import Model, Trainer

# Noisy 12 x 12 images with one bar each. For data in a file, give open_data its path.
rng = np.random.default_rng(0)
images = rng.integers(0, 100, (2000, 1, 12, 12), dtype=np.uint8)
images[np.arange(2000), :, rng.integers(2, 10, 2000)] = 255
upright = rng.random(2000) < 0.5
images[upright] = images[upright].swapaxes(2, 3)
parts = split(open_data({"samples": images, "labels": upright.astype(np.int64)}), validation=0.1)


def step(module: nn.Module, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    scores = module(batch["samples"])
    return {
        "loss": F.cross_entropy(scores, batch["labels"], reduction="none"),
        "accuracy": scores.argmax(1) == batch["labels"],
    }


torch.manual_seed(0)
net = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(8, 2))
model = Model(net, step, optimizer=torch.optim.AdamW(net.parameters(), lr=0.02))

loaders = {
    "train": Loader(parts["train"], 64, transforms=[T.RandomCrop(12, padding=1), T.ToFloat()]),
    "validation": Loader(parts["validation"], 64, shuffle=False, transforms=[T.ToFloat()]),
}
trainer = Trainer(loaders, run_dir="runs/bars")
trainer.train(model, epochs=3)
print(f"accuracy: {trainer.evaluate(model, 'validation')['accuracy']:.3f}")
