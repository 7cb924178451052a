"""Which calls a knob measures. Their times are made up, so nothing waits."""

import gc

import pytest

from headrace.pipeline._internal import Bounds, Knob


@pytest.fixture
def latencies(monkeypatch):
    """Gives the mean latency in each window of a knob whose calls, one at a time, take these seconds."""
    windows = []

    def keep(state, window, bounds):
        windows.append(window)
        return state

    def measure(seconds):
        knob, now = Knob("read", 1, Bounds(8, 2)), 0.0
        for each in seconds:
            knob.record(now, now := now + each, 1)
        return [round(window.busy / window.samples, 3) for window in windows]

    monkeypatch.setattr("headrace.pipeline._tuning._knobs.decide", keep)
    gc.disable()  # a full collection would spoil a window
    yield measure
    gc.enable()


def test_a_suspended_process_does_not_look_like_slow_storage(latencies):
    assert latencies([*[0.04] * 9, 60, *[0.04] * 9, 60, *[0.04] * 7]) == [0.04] * 3


def test_storage_that_stays_slow_is_measured(latencies):
    assert latencies([0.04] * 9 + [5] * 14) == [0.04, 5, 5]
