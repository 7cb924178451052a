"""Which calls a knob measures. Their times are made up, so nothing waits."""

import pytest

from headrace.pipeline._tuning import _knobs
from headrace.pipeline._tuning._rule import Bounds


@pytest.fixture
def latencies(monkeypatch):
    """Gives the mean latency in each window of a knob whose calls, one at a time, take these seconds."""
    windows = []
    monkeypatch.setattr(_knobs, "decide", lambda state, window, bounds: windows.append(window) or state)
    monkeypatch.setattr(_knobs, "_full_collections", lambda: 0)

    def measure(seconds):
        knob, now = _knobs.Knob("read", 1, Bounds(8, 2)), 0.0
        for each in seconds:
            knob.record(now, now := now + each, 1)
        return [round(window.busy / window.samples, 3) for window in windows]

    return measure


def test_a_suspended_process_does_not_look_like_slow_storage(latencies):
    assert latencies([*[0.04] * 9, 60, *[0.04] * 9, 60, *[0.04] * 7]) == [0.04] * 3


def test_storage_that_stays_slow_is_measured(latencies):
    assert latencies([0.04] * 9 + [5] * 14) == [0.04, 5, 5]
