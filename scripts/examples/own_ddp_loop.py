"""An ordinary PyTorch script in which only the loader has changed.

torchrun --nproc-per-node 3 own_ddp_loop.py
"""

import os
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import distributed, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from headrace.stages import Loader

Pair = tuple[torch.Tensor, torch.Tensor]


class Sums(Dataset[Pair]):
    """A few numbers, and their sum."""

    def __len__(self) -> int:
        return 100

    def __getitem__(self, index: int) -> Pair:
        numbers = torch.rand(1 + index % 5, 1, generator=torch.Generator().manual_seed(index))
        return numbers, numbers.sum()


def collate(samples: list[Pair]) -> Pair:
    return pad_sequence([x for x, _ in samples], batch_first=True), torch.stack([y for _, y in samples])


def train(checkpoint: Path, *, steps: int = 21) -> nn.Module:
    torch.manual_seed(0)
    net = nn.Linear(1, 1, bias=False)
    module = nn.parallel.DistributedDataParallel(net) if distributed.is_initialized() else net
    optimizer, done = torch.optim.SGD(net.parameters(), lr=0.05), 0
    # This was a DataLoader with a DistributedSampler. The batch size is now that of all ranks together.
    loader = Loader(Sums(), 16, collate_fn=collate)
    if checkpoint.exists():
        weights, position, done = torch.load(checkpoint)
        net.load_state_dict(weights)
        loader.load_state_dict(position)

    while done < steps:
        for batch in loader:
            numbers, sums = batch
            optimizer.zero_grad()
            # 16 does not divide by 3. The scale gives each sample the same weight all the same.
            torch.autograd.backward(F.mse_loss(module(numbers).sum((1, 2)), sums) * batch.loss_scale)
            optimizer.step()
            if (done := done + 1) == steps:
                break
    if os.environ.get("RANK", "0") == "0":
        torch.save((net.state_dict(), loader.state_dict(), done), checkpoint)
    return net


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    print(train(Path("sums.pt")).state_dict())
    distributed.destroy_process_group()
