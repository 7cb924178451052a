"""Pre-train a small GPT on two files of uint16 tokens, mixed 70 to 30.

torchrun --nproc-per-node 2 pretrain_gpt.py web.bin code.bin

Kill it at any time, and start it again under any launcher, on any number of ranks, with any batch size.
"""

import sys
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import nn

from headrace.stages import Loader, Mixture, concat, split, tokens
from headrace.trainer import Callback, Checkpoint, ClipGradients, Model, Trainer


class GPT(nn.Module):
    def __init__(self, vocabulary: int = 50304, length: int = 128, width: int = 128, depth: int = 4) -> None:
        super().__init__()
        self.length = length
        self.words, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0, "gelu", batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False))

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        hidden = self.words(words) + self.places.weight
        future = nn.Transformer.generate_square_subsequent_mask(self.length, words.device)
        for block in self.blocks:
            hidden = block(hidden, future, is_causal=True)
        scores: torch.Tensor = self.head(hidden)
        return scores


def step(module: nn.Module, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    losses = F.cross_entropy(
        module(batch["samples"]).flatten(0, 1), batch["labels"].flatten(), reduction="none"
    )
    return {"loss": losses.view_as(batch["labels"]).mean(1)}


def pretrain(
    gpt: GPT,
    files: Sequence[str],
    run_dir: str,
    *,
    batch_size: int = 32,
    every: int = 200,
    batches: int | None = None,
    callbacks: Sequence[Callback] = (),
) -> None:
    # The end of each file is held out.
    parts = [
        split(tokens(file, gpt.length, dtype="uint16"), validation=0.02, shuffle=False) for file in files
    ]
    train, validation = (concat(*(part[name] for part in parts)) for name in ("train", "validation"))
    loaders = {
        "train": Loader(train, batch_size, order=Mixture([0.7, 0.3])),
        "validation": Loader(validation, batch_size, shuffle=False),
    }
    optimizer = torch.optim.AdamW(gpt.parameters(), lr=1e-3, betas=(0.9, 0.95))
    callbacks = [ClipGradients(norm=1), Checkpoint(steps=every), *callbacks]
    trainer = Trainer(loaders, run_dir=run_dir, validate_every=every, callbacks=callbacks)
    trainer.train(Model(gpt, step, optimizer=optimizer), epochs=1, batches=batches)


if __name__ == "__main__":
    torch.manual_seed(0)
    pretrain(GPT(), sys.argv[1:], "runs/gpt")
