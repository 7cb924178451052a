"""Token files, and what rows of them must be."""

import struct
from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal


def documents(count=300, seed=0):
    """Some are empty, and a few are far longer than the rest."""
    rng = np.random.default_rng(seed)
    return [rng.integers(0, 50_000, int(size)).tolist() for size in rng.pareto(1.5, count) * 8]


def write_megatron(prefix, documents, sentence=10**9):
    """Each document is cut into sequences of `sentence` tokens."""
    lengths = [[len(x[at : at + sentence]) for at in range(0, len(x), sentence)] for x in documents]
    firsts, lengths = np.cumsum([0, *map(len, lengths)]), np.array(sum(lengths, []), "<i4")  # noqa: RUF017
    np.array([token for document in documents for token in document], "<u2").tofile(f"{prefix}.bin")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(firsts))
    offsets = 2 * (lengths.cumsum(dtype="<i8") - lengths)
    Path(f"{prefix}.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + firsts.tobytes())


def assert_packs(reader, documents, length, *, positions=True):
    run = np.array([token for document in documents for token in document])
    assert len(reader) == (len(run) - 1) // length
    rows = np.append(np.random.default_rng(0).permutation(len(reader)), [0, 0])
    places = rows[:, None] * length + np.arange(length)
    expected = {"samples": run[places], "labels": run[places + 1]}
    if positions:
        within = np.array([place for document in documents for place in range(len(document))])
        expected["positions"] = np.minimum(within[places], np.arange(length))
    found = reader.read(rows)
    assert list(found) == list(reader.fields) == list(expected)
    for name, values in expected.items():
        assert_array_equal(found[name], values, strict=True)
