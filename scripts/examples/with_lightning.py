"""Loaders under Lightning. Start it with python, or with torchrun --nproc-per-node 2."""

import lightning
import torch
import torch.nn.functional as F

from headrace.stages import Loader, split
from headrace.trainer import adapt


class Sides(lightning.LightningModule):  # type: ignore[misc]
    """On which side of a plane a point lies."""

    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Linear(4, 2)

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        points, sides = batch
        return F.cross_entropy(self.net(points), sides)

    def validation_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> None:
        points, sides = batch
        self.log("accuracy", (self.net(points).argmax(1) == sides).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.05)


if __name__ == "__main__":
    points = torch.randn(1001, 4, generator=torch.Generator().manual_seed(0))
    parts = split((points, (points.sum(1) > 0).long()), validation=0.2)
    # The batch size is that of all processes together.
    train, validation = Loader(parts["train"], 32), Loader(parts["validation"], 32, shuffle=False)

    trainer = adapt(
        lightning.Trainer(accelerator="cpu", devices=2, max_epochs=2, default_root_dir="runs/sides")
    )
    trainer.fit(Sides(), train, validation)
    if trainer.is_global_zero:
        print(f"accuracy: {trainer.callback_metrics['accuracy']:.3f}")
