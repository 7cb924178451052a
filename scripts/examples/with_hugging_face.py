"""Loaders under Hugging Face's Trainer. Start it with python, or with torchrun --nproc-per-node 2."""

from typing import Any

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

from headrace.store import DataStore
from headrace.trainer import adapt


def texts(count: int, seed: int) -> list[dict[str, torch.Tensor]]:
    """Random tokens. The label is whether the first is odd."""
    tokens = torch.randint(1, 9, (count, 6), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row[0] % 2} for row in tokens]


def accuracy(found: Any) -> dict[str, float]:
    return {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()}


if __name__ == "__main__":
    set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = BertForSequenceClassification(BertConfig(vocab_size=9, **sizes))
    arguments = TrainingArguments(
        "runs/odd", per_device_train_batch_size=8, learning_rate=0.01, use_cpu=not torch.cuda.is_available()
    )
    trainer = Trainer(
        model, arguments, train_dataset=texts(301, 0), eval_dataset=texts(51, 1), compute_metrics=accuracy
    )
    trainer = adapt(trainer, store=DataStore())  # the one added line
    trainer.train()
    metrics = trainer.evaluate()
    if trainer.is_world_process_zero():
        print(f"accuracy: {metrics['eval_accuracy']:.3f}")
