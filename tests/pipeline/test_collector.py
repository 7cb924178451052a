import gc

import pytest

from headrace.pipeline._tuning._collector import expect_calls
from headrace.stages import Loader


@pytest.fixture(autouse=True)
def thresholds(monkeypatch):
    # An earlier test's loader may still be waiting for its next epoch.
    monkeypatch.setattr("headrace.pipeline._tuning._collector._calls", {})
    found = gc.get_threshold()
    gc.set_threshold(700, 11, 12)
    yield
    gc.set_threshold(*found)


@pytest.mark.parametrize(("calls", "during"), [(255, 700), (300, 9600)])
async def test_the_threshold_is_raised_only_while_many_calls_may_be_under_way(calls, during):
    class Remote:
        def __len__(self):
            return 1000

        async def __getitem__(self, index):
            return index

    async with Loader(Remote(), 10, workers={"read": calls}).open() as batches:
        await anext(aiter(batches))
        assert gc.get_threshold() == (during, 11, 12)
    assert gc.get_threshold() == (700, 11, 12)


def test_the_calls_of_stages_add_up_in_any_order_of_ending():
    seen = []
    for owner, calls in [("a", 256), ("b", 512), ("a", 0), ("b", 0)]:
        expect_calls(owner, calls)
        seen.append(gc.get_threshold()[0])
    assert seen == [32 * 256, 32 * 768, 32 * 512, 700]


@pytest.mark.parametrize("own", [0, 50_000])
def test_what_the_user_sets_meanwhile_is_kept(own):
    expect_calls("a", 256)
    gc.set_threshold(own)
    expect_calls("a", 512)
    during = gc.get_threshold()[0]
    expect_calls("a", 0)
    assert during == gc.get_threshold()[0] == own
