"""Resident memory under large samples, slow consumers and long runs, against docs/concepts/resources.md."""

import pytest

from support.ranks import reports
from support.weighing import FULL_SIZE, cases

pytestmark = pytest.mark.timeout(3000)
on_one_rank_and_two = pytest.mark.parametrize("ranks", [1, 2])


@on_one_rank_and_two
def test_large_samples_stay_under_the_stated_bound(ranks, tmp_path, long):
    names = list(cases(1000))
    if ranks > 1 and not long:
        names = ["skip_bad", "lazy store", "preloaded store", "node store", "stream"]
    size, steps, pause = (FULL_SIZE, 30, 1.0) if long else (2_000_000, 20, 0.05)
    program = (
        f"from support.weighing import everything\nreport(everything({size}, {steps}, {pause}, {names}))"
    )
    found = reports(ranks, program, tmp_path, timeout=2900)
    peaks = {name: round(max(each[name]["peaks"][-1] for each in found), 1) for name in names}
    if long:
        print(f"\nPeak memory in samples of 100 MB, {ranks} rank(s): {peaks}")
    assert {name: peak for name, peak in peaks.items() if peak > found[0][name]["bound"]} == {}


def spent(readings, clock, first, last):
    return sum(readings[n + 1][clock] - readings[n][f"{clock} after"] for n in range(first, last))


@on_one_rank_and_two
def test_long_runs_are_flat_in_memory_and_linear_in_time(ranks, tmp_path, long):
    usual_steps, slow_steps = (2000, 3000) if long else (40, 100)
    program = f"from support.long_runs import everything\nreport(everything({usual_steps}, {slow_steps}))"
    for rank, found in enumerate(reports(ranks, program, tmp_path, timeout=2900)):
        slow = found.pop("slow consumer")
        assert 0 < slow["bytes ahead"] <= 4 * 2**20
        for name, readings in (found | {"slow consumer": slow["readings"]}).items():
            early, late = readings[1:5], readings[6:]
            growth = {key: min(x[key] for x in late) - max(x[key] for x in early) for key in readings[0]}
            ratios = {x: spent(readings, x, 6, 9) / spent(readings, x, 1, 4) for x in ("cpu", "wall")}
            if long and rank == 0:
                print(
                    f"\n{name}, {ranks} rank(s): memory {growth['memory'] / 1e6:+.1f} MB, objects "
                    f"{growth['objects']:+}; late over early time: CPU {ratios['cpu']:.2f}, wall "
                    f"{ratios['wall']:.2f}",
                    end="",
                )
            assert growth["memory"] < 8e6, name
            assert growth["objects"] < 1000, name
            assert max(growth[key] for key in ("descriptors", "children")) <= 0, name
            assert growth["threads"] <= 8, name
            # Were a step's cost to grow with the steps so far, this would be 2.4.
            assert max(ratios.values()) < 2 or not long, name  # a short run's times are mostly noise
