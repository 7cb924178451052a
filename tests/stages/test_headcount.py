"""How many worker processes a loader has, from costs that are passed in."""

import pytest

from headrace.stages._processes import Headcount

GIB = 2**30


def after(seconds_per_sample, *, fixed=None, cores=16, memory=64 * GIB, at_least=0, epoch=10**6, count=None):
    count = count or Headcount(fixed, cores, memory, at_least=at_least)
    for _ in range(40):
        count.observe(64, 64 * 100, 64 * seconds_per_sample, epoch)
    return count


def test_what_is_cheaper_than_the_trip_gets_no_workers_until_it_becomes_dear():
    assert (count := after(3e-6)).count == 0
    assert after(1e-3, count=count).count == 4


def test_an_epoch_that_is_over_before_workers_have_started_gets_none():
    assert (after(1e-4, epoch=100).count, after(1e-4).count) == (0, 4)


def test_a_few_cheap_samples_prove_nothing():
    (count := Headcount(None, 2, GIB, at_least=0)).observe(64, 0, 0.0, 10**6)
    assert count.count == 2


def test_a_set_count_stays_and_so_does_a_worker_that_a_time_out_needs():
    (fixed := after(3e-6, fixed=3)).keep_up_with(1.0)
    assert (fixed.count, after(3e-6, at_least=1).count) == (3, 4)


@pytest.mark.parametrize(
    ("loop_seconds", "worker_bytes", "wanted"),
    [(1e-2, GIB, 1), (2e-4, GIB, 8), (1e-6, GIB, 16), (1e-6, 20 * GIB, 3), (1e-6, 100 * GIB, 1)],
)
def test_there_are_as_many_as_keep_up_with_the_loop_within_cores_and_memory(
    loop_seconds, worker_bytes, wanted
):
    count = after(1e-3)
    count.worker_bytes = worker_bytes
    count.keep_up_with(loop_seconds)
    assert count.count == wanted
