"""Two groups of ranks trade state trees: as JSON and plain bytes, like a checkpoint, and of any size."""

import json
from typing import Any

import numpy as np
import torch

from .._ranks._peers import Peers
from ._decode import Decoder
from ._encode import Encoded
from ._reader import new_bytes
from ._snapshot import flat_bytes


def swap_states(peers: Peers, group: int, state: object, doing: str) -> Any:
    """Give `state` to the rank at this one's place in `group`, and return its, with tensors on the CPU."""
    own = Encoded("the state", state)
    own_head = np.frombuffer(json.dumps([own.index, own.tree]).encode(), np.uint8)
    length = np.zeros(1, np.int64)
    peers.swap(group, [np.array([len(own_head)], np.int64).view(np.uint8)], [length.view(np.uint8)], doing)
    head = np.empty(length[0], np.uint8)
    peers.swap(group, [own_head], [head], doing)
    index, tree = json.loads(head.tobytes())
    spans = sorted({(entry["offset"], entry["nbytes"]) for entry in index.values()})
    data = {span: new_bytes(span[1]) for span in spans}
    flat = (flat_bytes(array) for _, array in own.arrays)
    outgoing = [each.cpu().numpy() if isinstance(each, torch.Tensor) else each for each in flat]
    peers.swap(group, outgoing, [each.numpy() for each in data.values()], doing)
    return Decoder(index, data).decode(tree)
