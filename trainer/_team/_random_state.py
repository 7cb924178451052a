"""The global random generators that a step function or a callback may draw from."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def capture_random_state(device: torch.device) -> dict[str, Any]:
    version, words, spare_normal = random.getstate()
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "numpy": np.random.get_state(legacy=False),
        "python": {"version": version, "words": np.array(words, np.uint32), "spare_normal": spare_normal},
    }


def restore_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"], device)
    np.random.set_state(state["numpy"])
    python = state["python"]
    random.setstate((python["version"], tuple(python["words"].tolist()), python["spare_normal"]))


def derived_seed(seed: int, *place: int) -> int:
    """A seed for each place, such as a rank. The place of all zeros has `seed` itself."""
    if not any(place):
        return seed
    return int(np.random.SeedSequence(seed, spawn_key=place).generate_state(1, np.uint64)[0])


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed the generators that `capture_random_state` covers, and not those of other devices."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


@contextmanager
def preserved_random_state(device: torch.device) -> Iterator[None]:
    state = capture_random_state(device)
    try:
        yield
    finally:
        restore_random_state(state, device)
