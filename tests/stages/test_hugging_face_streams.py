"""Hugging Face's own streams. These tests run where `datasets` is installed."""

import itertools
import json

import pytest

from headrace.stages import Loader
from support.loading import plain
from support.ranks import reports

pytest.importorskip("datasets")

from support.hugging_face import COUNT, RESUMABLE, generated, ids


@pytest.mark.parametrize("buffer", [0, 8])
@pytest.mark.parametrize("make", RESUMABLE.values(), ids=RESUMABLE)
def test_it_resumes_from_every_position(make, buffer):
    loader, batches, states = Loader(make(), 4, shuffle_buffer=buffer), [], []
    for batch in itertools.chain(loader, loader):
        batches.append(plain(batch))
        states.append(json.dumps(loader.state_dict()))
    for done, state in enumerate(map(json.loads, states), 1):
        (resumed := Loader(make(), 4, shuffle_buffer=buffer)).load_state_dict(state)
        assert [plain(batch) for _ in range(state["epoch"], 2) for batch in resumed] == batches[done:]


@pytest.mark.parametrize(("name", "warns"), [("buffered", True), ("shards only", False)])
def test_only_a_shuffle_buffer_makes_it_read_the_epoch_again(name, warns, caplog):
    first = ids(itertools.islice(loader := Loader(RESUMABLE[name](), 4), 3))
    loader.load_state_dict(loader.state_dict())
    assert sorted(first + ids(loader)) == sorted(ids(loader)) == list(range(COUNT))
    assert ("Reading 3 batches of the stream again" in caplog.text) == warns


def test_a_place_in_an_order_with_no_seed_is_refused():
    next(iter(loader := Loader(generated().shuffle(), 4)))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="with no seed"):
        Loader(generated().shuffle(), 4).load_state_dict(loader.state_dict())


def test_ranks_get_each_sample_once_across_a_resume(tmp_path, engine):
    program = "from support.hugging_face import on_ranks; report(on_ranks())"
    first, second = reports(2, program, tmp_path, engine=engine)
    assert "with no seed" in first.pop("no seed") == second.pop("no seed")
    assert {name: sorted(first[name] + second[name]) for name in first} == {
        name: list(range(COUNT)) for name in first
    }
