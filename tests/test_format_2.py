"""Loader states of format 2, which every later release must open. Mend the code, never the file."""

import json
from pathlib import Path

import numpy as np
import pytest

from headrace.stages import ByLength, Loader, Mixture, concat, split, tokens
from support.loading import ByBatch

#: Each run had 2 batches of 4 and 5 of 3. With its state are those, and the 6 that followed at the size 5.
RUNS = json.loads((Path(__file__).parent / "fixtures/format_2.json").read_text())


def mixed(size, **options):
    order = Mixture({0: [2, 1, 0], 4: [1, 1, 1], 9: [0, 1, 3]}, samples=17)
    return Loader(concat(ByBatch(5000), ByBatch(3), ByBatch(6)), size, order=order, seed=1, **options)


def held_out(size):
    np.save("tokens.npy", np.arange(201))
    return Loader(split(tokens("tokens.npy", 1), validation=0.1, seed=1)["validation"], size)


LOADERS = {
    "shuffled": lambda size: Loader(ByBatch(14), size, seed=1),
    "by length": lambda size: Loader(ByBatch(30), size, order=ByLength(np.arange(30) % 5, pool=2)),
    "mixture": mixed,
    "mixture with drop_last": lambda size: mixed(size, drop_last=True),
    "split of tokens": held_out,
}


def take(loader, count):
    batches = (batch for _ in range(count) for batch in loader)
    return [
        [x.indices.tolist(), x["samples"][:, 0].int().tolist()]
        for _, x in zip(range(count), batches, strict=False)
    ]


@pytest.mark.parametrize("name", RUNS)
def test_a_state_leads_to_the_same_batches_and_lists_the_past(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = RUNS[name]
    with LOADERS[name](5) as loader:
        loader.load_state_dict(run["state"])
        assert [loader.indices_at(0, step).tolist() for step in range(7)] == run["past"]
        assert take(loader, 6) == run["next"]
