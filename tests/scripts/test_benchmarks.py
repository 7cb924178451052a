import gzip
import runpy
import struct
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from headrace.scripts.benchmarks import _contest, _csv, _gpu, _measuring, _remote, _unchanged
from headrace.scripts.benchmarks._contest import check_same_work
from headrace.scripts.benchmarks._process import Process
from headrace.scripts.benchmarks._results import Comparison, Result
from headrace.scripts.benchmarks._workload import Contender, Source, load


@pytest.fixture
def source(tmp_path):
    """Images that are bright on the right, so that a missing crop or flip shows."""
    images = np.zeros((2000, 28, 28), np.uint8)
    images[:, :, 14:] = 40
    labels = np.arange(2000, dtype=np.uint8) % 10
    for name, array in {"images-idx3": images, "labels-idx1": labels}.items():
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        (tmp_path / f"train-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    return Source(str(tmp_path), None)


@pytest.mark.parametrize("name", ["loading", "training"])
def test_contenders_that_need_no_peer_do_the_same_work(name, source):
    workload = load(name)
    ours, *others = [
        each for each in workload.contenders if each.name.startswith(("Headrace", "Bare", "Plain"))
    ]
    expected = ours.prepare(source, **ours.settings[0])(lambda size: None, inspect=True)
    assert expected["samples"] == 2000
    assert others
    for other in others:
        facts = other.prepare(source, **other.settings[0])(lambda size: None, inspect=True)
        check_same_work(other.name, facts, expected, workload.tolerances)


def test_the_loops_over_tokens_do_the_same_work(tmp_path):
    workload, source = load("tokens"), Source("", 64, scratch=str(tmp_path))
    workload.set_up(source)
    ours, *others = [
        each.prepare(source, **each.settings[0])(lambda size: None, inspect=True)
        for each in workload.contenders[:3]
    ]
    assert ours["samples"] == 64 and ours["sum of samples"] != ours["sum of labels"]
    assert others == [ours, ours]


@pytest.mark.long
def test_both_readers_of_a_csv_file_find_what_was_written(tmp_path):
    (comparison,) = _csv.measure(Source("", 2000, scratch=str(tmp_path)), 1, 0)
    assert [result.name for result in comparison.results] == ["Headrace", "pyarrow.csv"]
    assert "2,000 rows" in str(comparison)


@pytest.mark.long
def test_a_second_launch_fetches_nothing_from_the_slow_server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    _, table = _remote.measure(Source("", 2000, scratch=str(tmp_path)), 1, 0)
    assert "1, met" in table
    assert "0, met" in table


def test_a_contender_takes_turns_in_its_own_process(source):
    with Process("loading", "DataLoader, vectorised, with workers", {"workers": 1}, source, 0) as process:
        assert (process.facts["samples"], process.facts["batches"]) == (2000, 32)
        assert process.turn() > 0
        assert process.turn() > 0
        assert process.peak_memory() > 50e6  # torch alone is larger


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_whole_job_is_two_epochs_and_one_tick_and_leaves_no_process(source):
    def arguments(source):
        return [(np.full((1, 2), index, "f4"), index % 3) for index in range(10)], 4, None

    summary, before = _unchanged.summary_of_pair, psutil.Process().children()
    workload = _unchanged.workload("Toy", print, arguments, summary, target=1, tolerance=0)
    for contender in workload.contenders:
        for setting in contender.settings[:3]:
            job, ticks = contender.prepare(source, **setting), []
            facts = {"samples": 20, "batches": 6, "sum of labels": 18, "mean": 4.5}
            assert job(ticks.append, inspect=True) == facts
            assert job(ticks.append, inspect=False) == {"samples": 20}
            assert ticks == [20, 20]
            assert set(psutil.Process().children()) <= set(before)


def test_the_fastest_setting_of_a_whole_job_competes(source, monkeypatch):
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)

    def prepare(source, seconds):
        def job(tick, *, inspect):
            clock.now += seconds
            return {"samples": 1}

        return job

    monkeypatch.setattr(_contest, "time", clock)
    contender = Contender("peer", prepare, [{"seconds": each} for each in (5, 3, 4, 2, 6)])
    assert _contest._best_setting(contender, source) == {"seconds": 2}


def test_memory_is_compared_with_its_target():
    results = [Result("Headrace", {}, None, [1], memory=130e6), Result("peer", {}, 1, [1], memory=100e6)]
    assert "1.30 times that of peer (target 1.2, missed)" in str(
        Comparison("Job", results, memory_target=1.2)
    )


@pytest.mark.parametrize("facts", [{"samples": 9, "loss": 1}, {"samples": 10, "loss": float("nan")}])
def test_other_work_is_refused(facts):
    with pytest.raises(ValueError, match="peer does other work"):
        check_same_work("peer", facts, {"samples": 10, "loss": 1}, {"loss": 0.5})


def last_row(comparison):
    return [cell.strip() for cell in str(comparison).splitlines()[-1].strip("|").split("|")]


def test_ratios_are_taken_within_rounds():
    ours = Result("Headrace", {}, None, [100, 400, 90])
    peer = Result("peer", {"workers": 2}, 2.5, [50, 100, 60], 1.234, 1234e6)
    cells = ["peer", "workers=2", "60.0", "2.00", "1.75 to 3.00", "2.5, missed", "1.23", "1,230"]
    assert last_row(Comparison("Speed", [ours, peer])) == cells


def test_a_shorter_time_is_a_ratio_above_one():
    results = [Result("Headrace", {}, None, [10, 20]), Result("peer", {}, 4, [50, 100])]
    cells = last_row(Comparison("Pause", results, "ms", less_is_better=True))
    assert cells == ["peer", "75.0", "5.00", "5.00 to 5.00", "4, met"]


def test_the_cost_of_measuring_finds_the_meters():
    found = {(owner.__name__, name) for owner, name in _measuring._methods()}
    assert {("Meter", "record"), ("ComputeMeter", "count"), ("ThreadUse", "charge")} <= found


def test_a_workload_without_its_data_is_skipped_with_the_remedy(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["benchmarks", "zarr", "--data", str(tmp_path)])
    with pytest.raises(SystemExit):
        runpy.run_module("headrace.scripts.benchmarks", run_name="__main__")
    assert "apt install dataset-fashion-mnist" in capsys.readouterr().out


def test_the_gpu_workload_says_what_it_lacks(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["benchmarks", "gpu", "--photos", str(tmp_path)])
    with pytest.raises(SystemExit) as ended:
        runpy.run_module("headrace.scripts.benchmarks", run_name="__main__")
    assert (ended.value.code, capsys.readouterr().out) == (None, "gpu is skipped: torch finds no GPU.\n")
    assert "needs --photos" in _gpu.why_not(None, on_cpu=True)
    with pytest.raises(ValueError, match="no JPEG file under"):
        _gpu.choose_source(str(tmp_path), None, on_cpu=True)
