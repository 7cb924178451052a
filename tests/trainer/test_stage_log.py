import json
from collections import Counter
from pathlib import Path

import pytest

from headrace.trainer._reporting._merging import merge
from headrace.trainer._reporting._stage_log import MOST_BYTES, MOST_RANKS, StageLog
from headrace.trainer._reporting._stragglers import pace_of, ranks_to_keep
from support.stage_lines import line
from support.training import read_log

START, WEEK = 1_800_000_000, 7 * 24 * 3600


def write(folder, intervals, bound):
    """Each interval is written by a new launch."""
    path = folder / "stages.jsonl"
    for lines in intervals:
        StageLog(path, bound).append(lines)
        assert path.stat().st_size <= bound
    return read_log(folder, "stages.jsonl")


def total(lines, stage, key):
    return sum(each["stages"][stage][key] for each in lines)


def test_a_week_stays_within_the_bound_with_its_totals_and_its_whole_history(tmp_path):
    steps = range(WEEK // 600)
    written = [
        line(
            time=START + 600 * n,
            step=n,
            seconds=600.0,
            samples=100 + n % 7,
            data=n % 5 / 10,
            values={"loss": n / 10},
        )
        for n in steps
    ]
    kept = write(tmp_path, ([each] for each in written), MOST_BYTES // 16)
    assert 50 < len(kept) < len(written)
    assert [each["step"] for each in kept] == sorted({each["step"] for each in kept})
    assert kept[0]["time"] < START + WEEK / 20
    assert [each["step"] for each in kept[-30:]] == list(steps[-30:])
    assert total(kept, "read", "samples") == total(written, "read", "samples")
    assert total(kept, "compute", "seconds") == WEEK
    for amount in (
        lambda x: x["waits"]["data"] * x["stages"]["compute"]["seconds"],
        lambda x: x["stages"]["read"]["bytes_per_second"] * x["stages"]["read"]["seconds"],
        lambda x: x["values"]["loss"] * x["stages"]["compute"]["samples"],
        lambda x: x["store"]["bytes_exchanged"],
    ):
        assert sum(map(amount, kept)) == pytest.approx(sum(map(amount, written)), rel=1e-4)


def test_thousands_of_short_epochs_and_validations_stay_apart(tmp_path):
    intervals = (
        [line(time=START + n / 20, mode=mode, samples=samples, seconds=0.025)]
        for n in range(1000)
        for mode, samples in (("train", 21), ("validation", 11))
    )
    kept = write(tmp_path, intervals, 2**18)
    for mode, samples in (("train", 21), ("validation", 11)):
        assert total([each for each in kept if each["mode"] == mode], "compute", "samples") == 1000 * samples


def test_of_a_thousand_ranks_rank_0_and_the_straggler_are_kept(tmp_path):
    usual = pace_of(line(ranks=0.5))

    def interval(n):
        paces = [usual] * 1000
        for rank in range(1 + n * 20 % 970, 21 + n * 20 % 970):
            paces[rank] = usual._replace(needed=6.0)
        paces[999] = usual._replace(needed=10.0)
        time = START + WEEK * n / 60
        return [
            line(time=time, rank=rank, straggler=999) for rank in sorted(ranks_to_keep(paces, MOST_RANKS))
        ]

    kept = write(tmp_path, map(interval, range(60)), 2**18)
    assert max(Counter(each["time"] for each in kept).values()) == MOST_RANKS
    for rank in (0, 999):
        assert total([each for each in kept if each["rank"] == rank], "compute", "samples") == 60 * 100


def test_lines_that_cannot_be_merged_give_way_to_newer_ones(tmp_path):
    kept = write(tmp_path, ([line(time=START + n, model=f"model-{n}")] for n in range(100)), 2**16)
    assert [each["model"] for each in kept] == [f"model-{n}" for n in range(100 - len(kept), 100)]


def test_damaged_lines_do_not_stop_the_merging(tmp_path):
    damaged = [
        b"\0\0\0",
        b"[]",
        b'{"time": "x"}',
        json.dumps(line(time=START, stages={"compute": {"seconds": 1}})).encode(),
    ]
    (tmp_path / "stages.jsonl").write_bytes(b"\n".join(damaged) + b'\n{"torn')
    kept = write(tmp_path, ([line(time=START + n)] for n in range(100)), 2**16)
    assert kept[-1]["time"] == START + 99


def test_a_writer_that_dies_while_merging_leaves_the_file_as_it_was(tmp_path, monkeypatch):
    before = write(tmp_path, ([line(time=START + n)] for n in range(20)), 2**16)

    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", die)
        write(tmp_path, [[line(time=START + 20)]], 2**14)
    assert read_log(tmp_path, "stages.jsonl") == before
    assert total(write(tmp_path, [[line(time=START + 20)]], 2**14), "read", "samples") == 2100


def test_a_merged_line_has_the_verdict_that_held_longest_and_skips_unknown_values():
    merged = merge(
        [
            line(seconds=4.0, bottleneck="read", advice="longer", values={"loss": 2.0, "nan": None}),
            line(seconds=3.0, bottleneck="read", advice="shorter", values={}),
            line(seconds=5.0, step=9, samples=300, values={"loss": 6.0}, store=None),
        ]
    )
    assert (merged["bottleneck"], merged["advice"], merged["step"]) == ("read", "longer", 9)
    assert merged["values"] == {"loss": 5.0, "nan": None}
    assert merged["stages"]["read"]["samples_per_second"] == pytest.approx(500 / 12)
    assert merged["store"] == {"hit_rate": 0.5, "memory": 7, "bytes_exchanged": 2000}
