"""A tokenised Hugging Face dataset on disk, unchanged, with the padding collator of `transformers`."""

import os
import random
import string
from pathlib import Path
from typing import Any

from . import _unchanged
from ._workload import Source

_SAMPLES, _BATCH, _LONGEST = 16_000 * _unchanged.SCALE, 32, 256


def _texts(count: int) -> list[str]:
    """Made-up words, whose frequencies follow Zipf's law."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(10_000)]
    running = rng.choices(words, [1 / place for place in range(1, len(words) + 1)], k=200_000)
    starts = (rng.randrange(len(running) - _LONGEST) for _ in range(count))
    return [" ".join(running[start : start + rng.randint(10, 180)]) for start in starts]


def _write_dataset(source: Source) -> None:
    # This process forks later, and the tokenizer would warn of its threads each time.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    import datasets
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    texts = _texts(source.samples or _SAMPLES)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    trainer = trainers.BpeTrainer(vocab_size=8_000, special_tokens=["[PAD]"], show_progress=False)
    tokenizer.train_from_iterator(texts[:2_000], trainer)
    tokenizer.save(str(Path(source.scratch, "tokenizer.json")))
    tokenised = _tokenizer(source)(texts, truncation=True, max_length=_LONGEST)
    datasets.disable_progress_bars()
    dataset = datasets.Dataset.from_dict({**tokenised, "label": [len(text) % 2 for text in texts]})
    dataset.save_to_disk(str(Path(source.scratch, "dataset")))


def _tokenizer(source: Source) -> Any:
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(
        tokenizer_file=str(Path(source.scratch, "tokenizer.json")), pad_token="[PAD]"
    )


def _arguments(source: Source) -> _unchanged.Arguments:
    from datasets import load_from_disk
    from transformers import DataCollatorWithPadding

    dataset = load_from_disk(str(Path(source.scratch, "dataset")))
    return dataset, _BATCH, DataCollatorWithPadding(_tokenizer(source))


def _summary(batch: Any) -> tuple[int, int, float]:
    tokens, real = batch["input_ids"], batch["attention_mask"]
    means = (tokens * real).sum(1).double() / real.sum(1)
    return len(tokens), int(batch["labels"].sum()), float(means.sum())


WORKLOAD = _unchanged.workload(
    "Unchanged Hugging Face dataset: tokenised text with DataCollatorWithPadding, in batches of 32, for two "
    "epochs with the start",
    _write_dataset,
    _arguments,
    _summary,
    target=1,
    tolerance=1e-6,
)
