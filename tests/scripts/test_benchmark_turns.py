"""The turns of the verdict and tuning benchmarks, on a clock that only the steps move."""

import pytest

from headrace.scripts.benchmarks import _turns


def test_turns_alternate_and_a_speed_depends_neither_on_the_start_nor_on_bursts(monkeypatch):
    now, order = [0.0], []
    monkeypatch.setattr(_turns.time, "perf_counter", lambda: now[0])

    class Bursts:
        """Batches in groups, of which the first few are slow."""

        def __init__(self, size):
            self.size = size

        def __iter__(self):
            order.append(self.size)
            for seconds in [0.15] * 3 + [0.07] * 100:
                now[0] += seconds
                yield from range(self.size)

    slow, fast = _turns.take_turns([Bursts(7), Bursts(21)], lambda batch: None, rounds=2, seconds=1.0)
    assert order == [7, 21, 21, 7]
    assert slow == pytest.approx([100, 100], rel=0.03)
    assert _turns.ratios(fast, slow)[0] == pytest.approx(3, rel=0.01)
