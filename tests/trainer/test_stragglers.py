import socket

import pytest

from headrace.trainer._reporting._stragglers import MOST_RANKS, find_straggler, pace_of, ranks_to_keep
from headrace.trainer._reporting._tracing import clock_shift
from support.ranks import reports
from support.stage_lines import statistics
from support.traces import overlap, read_trace
from support.training import read_log

HELD_UP = statistics(ranks=0.75)


def judge(*ranks):
    return find_straggler([pace_of(each) for each in ranks])


@pytest.mark.parametrize(
    ("cause", "slow"),
    [
        ("compute", statistics()),
        ("read", statistics(data=0.75, read=1.0)),
        ("transform", statistics(data=0.75, transform=1.0)),
    ],
)
def test_a_straggler_is_named_with_its_cause_host_and_gain(cause, slow):
    found = judge(HELD_UP, HELD_UP, slow, HELD_UP)
    assert (found.rank, found.cause, found.gain) == (2, cause, pytest.approx(4))
    assert f"rank 2 on {socket.gethostname()} " in found.advice
    assert f"75% of the time, because its {cause} is slow." in found.advice


def test_the_gain_ends_at_the_others_next_limit():
    assert judge(statistics(ranks=0.9, read=0.5), statistics(data=0.9, read=1.0)).gain == pytest.approx(2)


def test_the_wait_is_the_share_that_the_others_own_lines_show():
    assert "86% of the time" in judge(statistics(seconds=11.0, ranks=0.86), statistics()).advice


def test_further_slow_ranks_are_counted():
    assert "1 more is nearly as slow" in judge(*[HELD_UP] * 5, statistics(ranks=0.02), statistics()).advice


@pytest.mark.parametrize(
    "ranks",
    [
        pytest.param([statistics()], id="alone"),
        pytest.param([statistics(data=0.8, read=1.0)] * 3, id="all wait for data"),
        pytest.param([statistics(ranks=0.5)] * 3, id="a slow network"),
        pytest.param([statistics(ranks=0.66, read=0.6), statistics(ranks=0.68)], id="the slowest waits too"),
        pytest.param(
            [statistics(ranks=0.9, read=0.95), statistics(data=0.9, read=1.0)], id="reads nearly as slow"
        ),
        pytest.param([statistics(samples=200), statistics(ranks=0.5)], id="uneven shares"),
        pytest.param([statistics(), statistics(samples=0, ranks=0.99)], id="an empty share"),
        pytest.param([statistics(checkpoints=0.7), statistics(ranks=0.7)], id="rank 0 saves"),
        pytest.param([statistics(), statistics(), statistics(), HELD_UP], id="one fast rank"),
        pytest.param([statistics(seconds=0.1), statistics(seconds=0.1, ranks=0.9)], id="a hiccup"),
    ],
)
def test_no_straggler(ranks):
    assert judge(*ranks) is None


def test_of_a_thousand_ranks_rank_0_and_the_slowest_are_kept():
    paces = [pace_of(HELD_UP)] * 1000
    paces[500:520] = [pace_of(statistics(ranks=0.4))] * 20
    paces[999] = pace_of(statistics())
    kept = ranks_to_keep(paces)
    assert len(kept) == MOST_RANKS
    assert {0, 999} < kept < {0, 999, *range(500, 520)}


def test_clocks_are_aligned_by_the_tightest_round():
    leaders = [(0.0, 1.0), (1.0, 1.002), (2.0, 3.0)]
    elsewhere = [(500.9, 501.0), (501.0, 501.002), (501.002, 503.0)]
    assert clock_shift(leaders, elsewhere) == pytest.approx(-500, abs=0.002)
    assert clock_shift(leaders, [(0.9, 1.0), (1.0, 1.001), (1.5, 3.0)]) == 0


JOB = """
import contextlib, io, time
import torch
from headrace.stages import Loader
from headrace.trainer import Trainer
from headrace.trainer._team import _carriers
from support.training import Rows, classify, make_model, points, weights

def dawdle(place, where):
    if place == where and rank == (0 if place == "transform" else 1):
        time.sleep(0.25)

def train(place, **options):
    class Reader(Rows):
        def read(self, indices):
            dawdle(place, "read")
            return super().read(indices)

    def transform(batch):
        dawdle(place, "transform")
        return batch

    def step(module, batch):
        dawdle(place, "compute")
        return classify(module, batch)

    loader = Loader(Reader(**points(64).columns), 8, transforms=[transform], workers=1)
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        Trainer({"train": loader}, run_dir=place, **options).train(make_model(step, plain=True), epochs=1)
    return [shown.getvalue(), rank == 0 and json.loads(Path(place, "status.json").read_text())]

def weights_with(processes):
    model, double = make_model(), lambda batch: batch | {"samples": batch["samples"] * 2}
    with Loader(points(21), 8, transforms=[double], store=DataStore(), processes=processes) as loader:
        Trainer({"train": loader, "validation": loader}, progress=False).train(model, epochs=2)
    return weights(model)

train("warm")
results = {"read": train("read"), "transform": train("transform")}
results["weights"] = [weights_with(processes=0), weights_with(processes=1)]
if rank == 1:  # as on another host
    clock = time.perf_counter
    time.perf_counter = lambda: clock() + 1000
_carriers._BACKENDS["cpu"] = "gloo"
train("warm gloo")
results["compute"] = train("compute", trace=True)
report(results)
"""


@pytest.mark.long(engine="mpi")
def test_a_slow_rank_among_real_ranks_is_named_and_traced(tmp_path, engine):
    leaders, others = reports(2, JOB, tmp_path, engine=engine)
    on_threads, on_processes = leaders["weights"]
    assert on_threads == on_processes
    for cause, slow in (("read", 1), ("transform", 0), ("compute", 1)):
        shown, status = leaders[cause]
        verdict = status["verdict"]
        assert (verdict["bottleneck"], verdict["straggler"], status["ranks"]) == ("ranks", slow, 2)
        assert f"rank {slow} on " in verdict["advice"] and f"its {cause} is slow" in verdict["advice"]
        assert verdict["gain"] > 1.25
        assert shown.splitlines()[-1] == verdict["advice"] and not others[cause][0]
        named = [x for x in read_log(tmp_path / cause, "stages.jsonl") if x["straggler"] == slow]
        assert {(x["rank"], x["bottleneck"]) for x in named} == {(slow, cause), (1 - slow, "ranks")}

    traced = read_trace(tmp_path / "compute/trace.json")
    first, second = (traced[f"rank {rank} ({socket.gethostname()})"] for rank in (0, 1))
    assert all(lanes["read"] and lanes["checkpoint"] for lanes in (first, second))
    waiting = [span for span in first["compute"] if span.name == "waiting for ranks"]
    computing = [span for span in second["compute"] if span.name == "compute"]
    assert overlap(waiting, computing) > 1e6
