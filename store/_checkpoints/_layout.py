"""Checking that every rank's `replicated` tree has the same tensors in the same places."""

import hashlib
import json
from itertools import zip_longest

from ._encode import Encoded
from ._team import Team


def check_same_layout(state: Encoded, team: Team) -> None:
    """Raise on all ranks if not: their chunks would add up to a checkpoint that none of them had."""
    if team.size == 1:
        return
    digests = team.gather(hashlib.sha256(json.dumps(state.index).encode()).digest())
    odd = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    if odd is None:
        return
    layout = [
        f"{name!r} ({entry['dtype']}, shape {entry['shape']}, at byte {entry['offset']:,})"
        for name, entry in state.index.items()
    ]
    layouts = team.gather(layout if team.rank in (0, odd) else [])
    pairs = zip_longest(layouts[0], layouts[odd], fillvalue="nothing")
    first, other = next(pair for pair in pairs if pair[0] != pair[1])
    raise ValueError(
        f"the replicated state has {first} on rank 0 where rank {odd} has {other}, so the checkpoint was "
        "not saved. Build the same model and optimizer on every rank."
    )
