"""The rule, on simulated storage and processors whose measurements are noisy."""

import random
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf

import pytest

from headrace.pipeline._tuning._rule import Bounds, State, Window, decide

READS, TRANSFORMS = Bounds(4096, cores=4), Bounds(16, cores=4, computes=True)
SEEDS = range(6)


@dataclass
class System:
    """Calls that take `latency` alone, `cpu` of it on one of `cores`. Storage serves `capacity` a second."""

    latency: float
    cpu: float = 1e-6
    cores: float = 4
    capacity: float = inf
    demand: float = inf

    def rate(self, workers):
        return min(workers / self.latency, self.cores / self.cpu, self.capacity, self.demand)

    def window(self, workers, noise):
        rate = self.rate(workers)
        awaited = rate < self.demand
        in_use = workers if awaited else rate * self.latency
        seconds = max(0.15, max(6, 2 * in_use) / rate)
        samples = rate * seconds * noise
        return Window(seconds, samples, in_use * seconds, samples * self.cpu, awaited)


@dataclass
class Simulation:
    state: State
    seed: int
    bounds: Bounds = READS
    #: The seconds and the workers of each window of the latest `run`.
    history: list = field(default_factory=list)

    def __post_init__(self):
        self.rng = random.Random(self.seed)

    def run(self, system, seconds):
        self.history = []
        while seconds > 0:
            # One window in twenty meets a stall.
            noise = self.rng.gauss(1, 0.03) * (0.5 if self.rng.random() < 0.05 else 1)
            window = system.window(self.state.workers, noise)
            self.history.append((window.seconds, self.state.workers))
            self.state = decide(self.state, window, self.bounds)
            seconds -= window.seconds
        return self

    def mean(self, of=lambda workers: workers):
        return sum(seconds * of(n) for seconds, n in self.history) / sum(x for x, _ in self.history)

    @property
    def workers(self):
        return [workers for _, workers in self.history]


@pytest.mark.parametrize(
    ("system", "start", "bounds"),
    [
        (System(0.02, capacity=5_000), 8, READS),
        (System(0.02, capacity=40_000), 128, READS),
        (System(0.2, capacity=1_000), 8, READS),
        (System(0.02, cpu=0.001), 8, READS),
        (System(0.004, cpu=0.004), 1, TRANSFORMS),
        (System(0.001, demand=3_000), 8, READS),
    ],
    ids=["threads", "tasks", "far away", "waits and decodes", "decodes", "compute limits"],
)
def test_it_is_within_a_tenth_of_the_best_after_five_seconds(system, start, bounds):
    best = max(map(system.rate, range(1, bounds.most + 1)))
    for seed in SEEDS:
        simulation = Simulation(State(start), seed, bounds).run(system, 5).run(system, 20)
        assert simulation.mean(system.rate) > 0.9 * best


@pytest.mark.parametrize(("start", "knee"), [(8, 4), (8, 20), (128, 4), (128, 100)])
def test_it_backs_off_to_the_knee_of_storage_that_gains_nothing_from_more(start, knee):
    system = System(0.02, capacity=knee / 0.02)
    for seed in SEEDS:
        # The way down takes a while: with 256 calls queueing for 4 places, one window lasts 2.6 s.
        simulation = Simulation(State(start), seed).run(system, 30).run(system, 150)
        assert 0.9 * knee < simulation.mean() < 2.6 * knee
        assert simulation.mean(system.rate) > 0.95 * system.capacity


@pytest.mark.parametrize("start", [16, 128])
def test_coroutines_keep_their_loop_full_without_piling_up(start):
    bounds = READS._replace(on_loop=True)
    for seed in SEEDS:
        simulation = Simulation(State(start), seed, bounds)
        # The loop is slowed for a while, as by other work on the machine.
        for cpu in (50e-6, 500e-6, 50e-6):
            system = System(0.02, cpu=cpu, cores=1)
            simulation.run(system, 5).run(system, 20)
            assert simulation.mean(system.rate) > 0.95 / cpu
            assert max(simulation.workers) <= 4.2 * 0.02 / cpu


def test_calls_that_hold_the_gil_end_up_on_a_thread_or_two():
    system = System(0.002, cpu=0.002, cores=1)
    for seed in SEEDS:
        simulation = Simulation(State(8), seed).run(system, 10)
        assert max(simulation.workers) <= 32
        assert simulation.run(system, 150).mean() < 2.2


def test_it_comes_to_rest():
    system = System(0.02, capacity=2_500)
    for seed in SEEDS:
        workers = Simulation(State(8), seed).run(system, 150).run(system, 150).workers
        assert sum(before != after for before, after in pairwise(workers)) < len(workers) / 100


def test_work_on_the_cpu_gets_no_more_threads_than_cores_even_where_others_take_some():
    for cores_left in (4, 1.5):
        system = System(0.004, cpu=0.004, cores=cores_left)
        assert max(Simulation(State(4), 0, TRANSFORMS).run(system, 60).workers) == 4


def test_a_transform_that_waits_gets_more_threads_than_cores():
    assert Simulation(State(4), 0, TRANSFORMS).run(System(0.02), 5).state.workers == 16


def test_workers_are_given_back_while_compute_is_the_limit_and_taken_again_after():
    for seed in SEEDS:
        simulation = Simulation(State(4), seed, TRANSFORMS).run(System(0.004, cpu=0.004, demand=100), 5)
        assert simulation.state.workers == 1
        hungry = System(0.004, cpu=0.004)
        assert simulation.run(hungry, 5).run(hungry, 20).mean(hungry.rate) > 900


def test_storage_that_turns_slow_is_noticed_during_a_long_rest():
    fast, slow = System(0.005, capacity=2_000), System(0.05, capacity=2_000)
    for seed in SEEDS:
        simulation = Simulation(State(8), seed).run(fast, 150).run(slow, 5).run(slow, 20)
        assert simulation.mean(slow.rate) > 1_800


@pytest.mark.parametrize(
    ("system", "bounds", "ceiling"),
    [
        (System(0.02, capacity=500), READS, "no gain"),
        (System(0.002, cpu=0.002, cores=1), READS, "no gain"),
        (System(0.004, cpu=0.004), TRANSFORMS, "cores"),
        (System(0.02), Bounds(12, 4, "memory"), "memory"),
        (System(0.02), TRANSFORMS, "most"),
        (System(0.02, demand=10), READS, None),
    ],
)
def test_it_says_why_it_stopped(system, bounds, ceiling):
    state = State(4)
    for _ in range(25):
        state = decide(state, system.window(state.workers, noise=1), bounds)
        if state.resting:
            break
    assert state.ceiling == ceiling


def test_a_later_trial_keeps_the_reason_until_it_shows_another():
    def ceilings(system, windows):
        nonlocal state
        for _ in range(windows):
            state = decide(state, system.window(state.workers, noise=1), READS)
            yield state.ceiling

    state = State(25)
    assert set(list(ceilings(System(0.02, capacity=500), 300))[10:]) == {"no gain"}
    assert None in ceilings(System(0.02), 1000)
