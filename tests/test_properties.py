"""The order, the exchange and the checkpoint, for any size, batch size, rank count, seed and stop."""

import json

import numpy as np
import pytest
import tensorstore
import torch
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.stages import ByChunk, ByLength, Loader, Weighted
from headrace.stages._internal import core_of
from headrace.stages._loader._schedule import Position, Schedule
from headrace.store._checkpoints import _format, _snapshot
from headrace.store._checkpoints._encode import MAX_DEPTH, Encoded
from headrace.store._checkpoints._reader import read_checkpoint
from headrace.store._samples._ownership import Ownership, grouped
from support import ranks as jobs
from support.loading import ByBatch
from support.states import described

SIZES, BATCH_SIZES, RANKS = st.integers(1, 60), st.integers(1, 20), st.integers(1, 9)
SEEDS = st.integers(0, 2**64)


def chunk_starts(size):
    return st.sets(st.integers(0, size - 1)).map(lambda starts: np.array(sorted(starts | {0})))


def global_batches(schedule, ranks, start, epochs=2):
    """Put together from every rank's share, each at its own places."""
    shares = [
        Schedule(schedule.order, schedule.batch_size, schedule.drop_last, r, ranks) for r in range(ranks)
    ]
    batches = []
    while start.epoch < epochs:
        parcels = [share.parcel(start, 3) for share in shares]
        for number, size in enumerate(parcels[0].global_sizes):
            batch = np.full((size, 2), -1)
            for rank, parcel in enumerate(parcels[:size]):
                rows = slice(*parcel.bounds[number : number + 2])
                batch[rank::ranks] = np.stack([parcel.indices[rows], parcel.positions[rows]], 1)
            batches.append(batch.tolist())
            start = schedule.after(start)
    return batches


@pytest.mark.parametrize("kind", ["shuffled", "in order", "by chunk", "by length", "weighted"])
@given(size=SIZES, batch_size=BATCH_SIZES, before=RANKS, after=RANKS, seed=SEEDS, data=st.data())
def test_any_stop_resumes_on_any_ranks_with_the_same_batches(
    kind, size, batch_size, before, after, seed, data
):
    reader = ByBatch(size)
    reader.chunks = data.draw(chunk_starts(size))
    drop_last = batch_size <= size and data.draw(st.booleans())
    order = {
        "by chunk": ByChunk(2),
        "by length": ByLength(np.arange(size) % 7, pool=2),
        "weighted": Weighted(np.arange(size) + 1),
    }.get(kind)
    loader = Loader(
        reader, batch_size, shuffle=kind != "in order", seed=seed, order=order, drop_last=drop_last
    )
    schedule, steps = core_of(loader).source.schedule, len(loader)
    alone = global_batches(schedule, 1, Position(0, 0))
    stop = data.draw(st.integers(0, 2 * steps - 1))
    first = global_batches(schedule, before, Position(0, 0))[:stop]
    assert first + global_batches(schedule, after, Position(*divmod(stop, steps))) == alone
    for epoch in (alone[:steps], alone[steps:]):
        samples = [sample for batch in epoch for sample, _ in batch]
        assert len(samples) == size - drop_last * (size % batch_size)
        assert set(samples) <= set(range(size))
        assert kind == "weighted" or len(set(samples)) == len(samples)


@given(size=SIZES, ranks=RANKS, data=st.data())
def test_ownership_is_a_partition_and_a_request_has_each_row_once(size, ranks, data):
    chunks, samples = data.draw(st.none() | chunk_starts(size)), np.arange(size)
    views = [Ownership(size, chunks, rank, ranks) for rank in range(ranks)]
    owned = [view.indices_of(view.rank + ranks * np.arange(view.units)) for view in views]
    assert sorted(np.concatenate(owned)) == samples.tolist()
    for view, own in zip(views, owned, strict=True):
        assert all((other.owner_of(own) == view.rank).all() for other in views)
        assert view.slot_of(own).tolist() == list(range(view.samples))
        assert view.most_samples == max(map(len, owned))
    asked = np.array(data.draw(st.lists(st.integers(0, size - 1))), np.int64)
    arrived = [[] for _ in asked]
    for owner, rows in grouped(views[0].owner_of(asked)):
        for row, sample in zip(rows, owned[owner][views[owner].slot_of(asked[rows])], strict=True):
            arrived[row].append(sample)
    assert arrived == asked[:, None].tolist()


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from([torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]))
    rows, columns = draw(st.integers(0, 5)), draw(st.integers(1, 5))
    raw = np.random.default_rng(draw(SEEDS)).integers(0, 256, (5, columns * dtype.itemsize), np.uint8)
    tensor = torch.from_numpy(raw).view(dtype)[:rows]
    return draw(st.sampled_from([tensor, tensor.T, tensor[::2]]))


def write_as_ranks(group, state, ranks, chunk_bytes):
    """Each rank's share of the chunks, with no second writer for any."""
    for name, tree in {"replicated": state, "leading": None}.items():
        (group / name).mkdir()
        for rank in range(ranks):
            buffer = _snapshot.SnapshotBuffer(chunk_bytes)
            part = buffer.take(Encoded(name, tree), {"step": 1, "part": name}, rank, ranks)
            for index, chunk in part.chunks.items():
                _format.write_chunk(_format.chunk_path(group / name, index), chunk)
        _format.write_metadata(group / name, part.document)
    _format.write_metadata(group, _format.group_document(1, ranks))


@settings(max_examples=30)
@given(state=st.dictionaries(st.text(), tensors(), max_size=4), ranks=RANKS, chunk_bytes=st.integers(50, 500))
def test_a_checkpoint_of_any_ranks_comes_back_here_and_in_other_readers(
    tmp_path_factory, state, ranks, chunk_bytes
):
    write_as_ranks(group := tmp_path_factory.mktemp("group"), state, ranks, chunk_bytes)
    assert described(read_checkpoint(group, rank=0, ranks=ranks + 1).replicated) == described(state)
    array = zarr.open_group(group, mode="r")["replicated"]
    other = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{group}/replicated/"}).result()
    stored = array[:].tobytes()
    assert other.read().result().tobytes() == stored
    for name, entry in array.attrs["tensors"].items():
        values = bytes(byte for value in described(state[name])[-1] for byte in value)
        assert stored[entry["offset"] :][: entry["nbytes"]] == values


@pytest.mark.parametrize("wrap", [lambda x: (x,), lambda x: {0: x}, lambda x: [x]])
def test_the_deepest_state_that_is_saved_is_loaded(wrap, tmp_path):
    state = torch.eye(2).to_sparse()
    for _ in range(MAX_DEPTH + 1):
        state = wrap(state)
    write_as_ranks(tmp_path, state, 1, 100)
    assert described(read_checkpoint(tmp_path, rank=0, ranks=2).replicated) == described(state)
    with pytest.raises(TypeError, match="nested"):
        Encoded("state", wrap(state))


JOB = """
import torch
from headrace.stages import Loader
from headrace.store._checkpoints import CheckpointFolder
from support.format_1 import take
from support.loading import ByBatch

results = []
for number, case in enumerate(json.loads(Path("cases.json").read_text())):
    reader = ByBatch(case["size"])
    reader.chunks = case["chunks"]
    options = {"seed": case["seed"], "store": DataStore(case["mode"])}
    with Loader(reader, case["batch_size"], **options) as loader:
        before = take(loader, case["stop"])
        folder = CheckpointFolder(str(number), ranks=world(), chunk_bytes=100)
        folder.save(1, replicated=torch.arange(case["size"]), leading=loader.state_dict(), local=None)
        folder.wait()
    saved = CheckpointFolder(str(number)).load_newest()
    assert torch.equal(saved.replicated, torch.arange(case["size"]))
    with Loader(ByBatch(case["size"]), case["batch_size"], seed=case["seed"], ranks=world().alone) as loader:
        loader.load_state_dict(saved.leading)
        results.append([before, take(loader, 3), reader.asked])
report(results)
"""


def test_real_ranks_exchange_stop_and_resume_alone(tmp_path, long, engine):
    cases = []

    @settings(max_examples=300 if long else 12)
    @given(size=SIZES, batch_size=BATCH_SIZES, seed=SEEDS, stop=st.integers(0, 12), data=st.data())
    def collect(size, batch_size, seed, stop, data):
        chunks = data.draw(st.none() | chunk_starts(size).map(np.ndarray.tolist))
        mode = data.draw(st.sampled_from(["lazy", "preload"]))
        cases.append(dict(size=size, batch_size=batch_size, seed=seed, stop=stop, chunks=chunks, mode=mode))  # noqa: C408

    collect()
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    for case, *results in zip(cases, *jobs.reports(3, JOB, tmp_path, engine=engine), strict=True):
        schedule = core_of(
            Loader(ByBatch(case["size"]), case["batch_size"], seed=case["seed"])
        ).source.schedule
        batches = global_batches(schedule, 1, Position(0, 0), 1 + 15 // schedule.steps)
        expected = [[sample for sample, _ in batch] for batch in batches]
        for rank, (before, after, _) in enumerate(results):
            assert before == [batch[rank::3] for batch in expected[: case["stop"]]], case
            assert after == expected[case["stop"] :][:3], case
        read = [sample for *_, asked in results for sample in asked]
        assert len(read) == len(set(read)), case
