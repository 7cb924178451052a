"""Fine-tune a language model on the paragraphs of a text file. It needs `pip install transformers`.

python fine_tune_text.py TEXT_FILE
"""

import sys
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from headrace.stages import ByLength, Loader
from headrace.trainer import Mean, Model, Trainer


def pad(sequences: list[list[int]]) -> dict[str, torch.Tensor]:
    """Each rank pads its own share of the batch, and no further than that needs."""
    rows = [torch.tensor(sequence) for sequence in sequences]
    return {
        "input_ids": pad_sequence(rows, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], batch_first=True),
    }


def step(module: nn.Module, batch: Mapping[str, torch.Tensor]) -> dict[str, Mean]:
    scores, real = module(**batch).logits[:, :-1], batch["attention_mask"][:, 1:].bool()
    total = F.cross_entropy(scores[real], batch["input_ids"][:, 1:][real], reduction="sum")
    # Every token weighs the same, whichever rank or accumulated batch it is in.
    return {"loss": Mean(total, real.sum())}


def fine_tune(
    module: nn.Module, sequences: list[list[int]], run_dir: str, *, lr: float, batches: int | None = None
) -> None:
    order = ByLength([len(sequence) for sequence in sequences])
    trainer = Trainer(
        {"train": Loader(sequences, 8, order=order, collate_fn=pad)}, run_dir=run_dir, accumulate=2
    )
    model = Model(module, step, optimizer=torch.optim.AdamW(module.parameters(), lr=lr))
    trainer.train(model, epochs=2, batches=batches)


if __name__ == "__main__":
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    paragraphs = Path(sys.argv[1]).read_text(encoding="utf-8-sig").split("\n\n")
    tokens = AutoTokenizer.from_pretrained(name)(paragraphs, truncation=True, max_length=128)["input_ids"]
    fine_tune(
        AutoModelForCausalLM.from_pretrained(name), [x for x in tokens if len(x) > 1], "runs/text", lr=5e-5
    )
