"""A resume with another batch size, in a loop of one's own."""

import copy
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.stages import ByChunk, ByLength, Loader, Mixture, Weighted, concat
from headrace.stages import transforms as T
from headrace.store import DataStore
from support.loading import ByBatch
from support.ranks import reports

ORDERS = {
    "shuffled": None,
    "chunks": ByChunk(2),
    "lengths": ByLength(np.arange(23) % 7, pool=2),
    "weighted": Weighted(np.arange(23)),
    "mixture": Mixture([1, 2]),
    "listed": list(range(22, -1, -1)),
}


def make(batch_size, order=None, **options):
    parts = [ByBatch(15), ByBatch(8)]
    for part in parts if isinstance(order, ByChunk) else ():
        part.chunks = range(0, len(part), 3)
    return Loader(concat(*parts), batch_size, order=order, **{"workers": 0} | options)


def resumed(state, *arguments, **options):
    (loader := make(*arguments, **options)).load_state_dict(json.loads(json.dumps(state)))
    return loader


def state_after(steps, *arguments, **options):
    (loader := make(*arguments, **options)).seek(0, steps)
    return loader.state_dict()


def places(batches):
    return [(batch.epoch, batch.step, batch.global_size) for batch in batches]


@pytest.mark.parametrize("kind", ORDERS)
@settings(max_examples=12)
@given(
    launches=st.lists(st.tuples(st.integers(1, 23), st.integers(0, 5)), min_size=2, max_size=5),
    drop_last=st.booleans(),
)
def test_any_launches_go_on_at_the_next_sample_and_the_past_can_be_listed(kind, launches, drop_last):
    state, batches, began = None, [], {}
    for size, steps in launches:
        loader = make(size, ORDERS[kind], drop_last=drop_last)
        loader.load_state_dict(state or loader.state_dict())
        end = len(batches) + steps
        while len(batches) < end:
            for _, batch in zip(range(end - len(batches)), loader, strict=False):
                batches.append(batch)
                began.setdefault(batch.epoch, size)
                assert batch.global_size == size or not (drop_last or loader.state_dict()["step"])
        state = json.loads(json.dumps(loader.state_dict()))
    if kind == "mixture" and drop_last and batches:  # its epochs go on from each other
        found, whole = np.concatenate([x.indices for x in batches]), make(1, ORDERS[kind])
        assert found.tolist() == [whole.indices_at(0, step)[0] for step in range(len(found))]
        began = {}
    for epoch, size in began.items():
        own = [batch for batch in batches if batch.epoch == epoch]
        (unbroken := make(size, ORDERS[kind])).set_epoch(epoch)
        found, whole = (np.concatenate([x.indices for x in some]).tolist() for some in (own, unbroken))
        assert found == whole[: 23 if epoch < state["epoch"] and not drop_last else len(found)]
        assert [batch.step for batch in own] == list(range(len(own)))
    for number, batch in enumerate(batches):
        assert loader.indices_at(batch.epoch, batch.step).tolist() == batch.indices.tolist()
        assert loader.indices_at(0, number).tolist() == batch.indices.tolist()


@pytest.mark.parametrize("workers", [0, 2])
def test_steps_count_on_and_augmentations_stay(workers, caplog):
    noise = [T.PerSample(lambda x, rng: x | {"samples": x["samples"] + rng.random()})]
    whole = np.concatenate([batch["samples"] for batch in make(4, transforms=noise)])
    with resumed(state_after(3, 4), 5, transforms=noise, workers=workers) as loader:
        assert (
            "was 4 and is now 5. Epoch 0 goes on at step 3 with its next sample, after 12 of 23"
            in caplog.text
        )
        assert places(rest := list(loader)) == [(0, 3, 5), (0, 4, 5), (0, 5, 1)]
        assert np.array_equal(np.concatenate([batch["samples"] for batch in rest]), whole[12:])
        assert (len(loader), [x.global_size for x in loader]) == (5, [5, 5, 5, 5, 3])
        loader.seek(0, 1)
        assert places(copy.copy(loader)) == places(loader) == [(0, 1, 4), (0, 2, 4), *places(rest)]
        loader.set_epoch(0)
        assert [x.global_size for x in loader] == [5, 5, 5, 5, 3]


async def test_inside_trio_a_run_that_waits_is_not_taken_for_the_new_one():
    loader = resumed(state_after(3, 4), 9, workers=2)
    async with loader.open() as batches:
        assert places([x async for x in batches]) == [(0, 3, 9), (0, 4, 2)]
        assert places([x async for x in batches]) == [(1, 0, 9), (1, 1, 9), (1, 2, 5)]


@pytest.mark.parametrize(("before", "after"), [(10, 70), (70, 10)])
def test_a_store_that_gathers_rows_follows_both_sizes(before, after):
    class Wide(ByBatch):
        chunks = range(0, 1000, 50)

        def read(self, indices):
            return {"samples": np.repeat(indices[:, None], 512, 1)}

    with Loader(Wide(1000), after, store=DataStore(memory=2**20, spill=False)) as loader:
        loader.load_state_dict(loader.state_dict() | {"batch_size": before, "step": 9})
        loader.seek(0, 1)
        found = np.concatenate([batch["samples"][:, 0] for batch in loader])
    assert found.tolist() == Loader(Wide(1000), 1000).indices_at(0, 0)[before:].tolist()


def test_skipped_samples_stay_out():
    loader = resumed(
        state_after(2, 4, shuffle=False, skip_bad=2) | {"skipped": [3, 9]}, 6, shuffle=False, skip_bad=2
    )
    assert [(x.indices[0], x.global_size) for x in loader] == [(8, 5), (14, 6), (20, 3)]


def test_places_in_a_batch_count_from_its_start():
    loader = resumed(state_after(1, 3), 4, transforms=[T.GANLabels(0)])
    assert [batch["labels"].tolist() for batch in loader] == [[1, 1, 0, 0]] * 5


def test_only_a_state_that_needs_it_has_format_2():
    assert resumed(state_after(2, 4), 4).state_dict() == state_after(2, 4)
    assert resumed(state_after(0, 4), 5).state_dict() == state_after(0, 5)
    state = resumed(state_after(2, 4), 5).state_dict()
    assert (state["version"], state["batch_sizes"]) == (2, [[0, 0, 4], [0, 2, 5]])
    assert resumed(state, 4).state_dict() == state_after(2, 4)
    for sizes in ([], [[0, 0, 4]], [[0, 1, 5]], [[0, 0, 4], [0, 6, 5]], [[0, 0, 0], [0, 2, 5]], "4"):
        with pytest.raises(ValueError, match="is damaged"):
            resumed(state | {"batch_sizes": sizes}, 5)


def test_a_function_of_the_step_and_a_stream_refuse_it():
    with pytest.raises(ValueError, match=r"batch_size was 4 and is now 2, and an order that is a function"):
        resumed(state_after(2, 4, lambda *_: range(4)), 2, lambda *_: range(2))
    with pytest.raises(ValueError, match="batch_size was 4 and is now 2"):
        Loader(iter(range(9)), 2).load_state_dict(Loader(iter(range(9)), 4).state_dict())
    with pytest.raises(TypeError, match="a stream's samples have no indices"):
        Loader(iter(range(9)), 2).indices_at(0, 0)


def test_a_rank_that_has_not_loaded_the_state_tells_what_it_would_skip(tmp_path):
    program = """
        from headrace.stages import Loader
        class Damaged:
            def __len__(self):
                return 14
            def read(self, indices):
                if 4 in indices:
                    raise ValueError("damaged")
                return {"samples": indices}
        loader = Loader(Damaged(), 4, shuffle=False, skip_bad=1)
        for turn in range(size):
            if turn == rank:
                loader.load_state_dict(loader.state_dict() | {"batch_size": 1, "step": 1})
                report([(batch.indices.tolist(), batch.global_size) for batch in loader])
            group_of(world()).meetings.meet("testing", None)
    """
    assert reports(2, program, tmp_path) == [
        [[[1, 3], 3], [[5, 7], 4], [[9, 11], 4], [[13], 1]],
        [[[2], 3], [[6, 8], 4], [[10, 12], 4], [[], 1]],
    ]
