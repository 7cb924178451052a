"""Label each pixel of some pictures, from a folder `images` beside a folder `masks`."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from headrace.stages import Loader, open_data, split
from headrace.stages import transforms as T
from headrace.trainer import Model, Trainer

# Photographs of a red roof and a blue pond in a field. Each mask is a palette PNG of the classes 0 to 2.
COLOURS = np.array([[60, 140, 60], [190, 60, 50], [50, 80, 190]], np.uint8)
rng = np.random.default_rng(0)
for folder in ("images", "masks"):
    Path("fields", folder).mkdir(parents=True, exist_ok=True)
for number in range(80):
    classes = np.zeros((40, 48), np.uint8)
    for kind, (top, left) in enumerate(rng.integers(0, 26, (2, 2)), 1):
        classes[top : top + 14, left : left + 18] = kind
    noise = rng.integers(0, 60, (40, 48, 3), np.uint8)
    Image.fromarray(COLOURS[classes] + noise).save(f"fields/images/{number}.jpg")
    mask = Image.fromarray(classes)
    mask.putpalette(COLOURS.tobytes())
    mask.save(f"fields/masks/{number}_mask.png")

parts = split(open_data("fields"), validation=0.2)


def step(module: nn.Module, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    scores, truth = module(batch["samples"]), batch["labels"].long()
    return {
        "loss": F.cross_entropy(scores, truth, reduction="none").mean((1, 2)),
        "accuracy": (scores.argmax(1) == truth).float().mean((1, 2)),
    }


torch.manual_seed(0)
net = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 3, 1))
model = Model(net, step, optimizer=torch.optim.AdamW(net.parameters(), lr=0.03))

# A mask is cropped and flipped with its image, and scaled without blending its classes.
augment = [T.RandomResizedCrop(32, scale=(0.4, 1)), T.RandomHorizontalFlip()]
loaders = {
    "train": Loader(parts["train"], 8, transforms=[*augment, T.ToFloat()]),
    "validation": Loader(parts["validation"], 8, shuffle=False, transforms=[T.ToFloat()]),
}
trainer = Trainer(loaders, run_dir="runs/fields")
trainer.train(model, epochs=5)
print(f"accuracy: {trainer.evaluate(model, 'validation')['accuracy']:.3f}")
