"""Loaders under Accelerate. Start it with python, accelerate launch, or torchrun --nproc-per-node 2."""

from pathlib import Path

import torch
import torch.nn.functional as F
from accelerate import Accelerator

from headrace.stages import Loader, split
from headrace.trainer import adapt

CHECKPOINT = Path("runs/sides")

if __name__ == "__main__":
    accelerator = adapt(Accelerator(cpu=not torch.cuda.is_available()))
    points = torch.randn(1001, 4, generator=torch.Generator().manual_seed(0))
    parts = split((points, (points.sum(1) > 0).long()), validation=0.2)
    # The batch size is that of all processes together.
    train, validation = Loader(parts["train"], 32), Loader(parts["validation"], 32, shuffle=False)
    net = torch.nn.Linear(4, 2)
    optimizer = torch.optim.Adam(net.parameters(), lr=0.05)
    net, optimizer, train, validation = accelerator.prepare(net, optimizer, train, validation)
    if CHECKPOINT.exists():
        accelerator.load_state(CHECKPOINT)  # the loader goes on at the next batch

    while train.epoch < 2:
        for batch in train:
            optimizer.zero_grad()
            accelerator.backward(F.cross_entropy(net(batch[0]), batch[1]))
            optimizer.step()
            if batch.step % 10 == 9:
                accelerator.save_state(CHECKPOINT)

    with torch.no_grad():
        right = torch.cat([accelerator.gather_for_metrics(net(x).argmax(1) == y) for x, y in validation])
    accelerator.print(f"accuracy: {right.float().mean():.3f}")
    accelerator.end_training()
