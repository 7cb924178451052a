"""Eval mode for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def eval_mode(module: torch.nn.Module) -> Iterator[None]:
    """Afterwards each submodule has its own flag back."""
    flags = [(part, part.training) for part in module.modules()]
    try:
        module.eval()
        yield
    finally:
        # Parents come before their children, and `train` may be overridden to do more than set the flag.
        for part, training in flags:
            if part.training != training:
                part.train(training)
        for part, training in flags:  # a part that two parents share may have been switched twice
            part.training = training
