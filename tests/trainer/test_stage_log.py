"""stages.jsonl: its bound, and reading it back."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from headrace.pipeline import Interval
from headrace.scripts import main
from headrace.trainer._reporting._run_files import MOST_BYTES, append_intervals
from support.stage_lines import line, statistics
from support.training import make_model, make_trainer, read_log

START, BOUND = 1_800_000_000, 2**16
NAMES = ("stages.1.jsonl", "stages.jsonl")


def size(folder):
    return sum(path.stat().st_size for path in folder.glob("stages*"))


def kept(folder):
    return [Interval(**each) for name in NAMES if (folder / name).exists() for each in read_log(folder, name)]


def write(folder, steps, bound=BOUND, ranks=1):
    """Each interval is written by a new launch. Returns the steps of rank 0's lines that are left."""
    usual = line(values={"loss": 1.0})
    for step in steps:
        lines = [replace(usual, time=START + step, step=step, rank=rank) for rank in range(ranks)]
        append_intervals(folder, lines, bound)
        assert size(folder) <= bound
    return [each.step for each in kept(folder) if each.rank == 0]


@pytest.mark.parametrize("ranks", [1, 5])
def test_a_long_run_stays_within_the_bound_and_keeps_its_latest_intervals_whole(tmp_path, ranks):
    steps = write(tmp_path, range(300), ranks=ranks)
    assert steps == list(range(steps[0], 300)) and steps[0] > 0
    assert size(tmp_path) > BOUND / 2
    for name in NAMES:
        ranks_in_file = [each["rank"] for each in read_log(tmp_path, name)]
        assert ranks_in_file == [*range(ranks)] * (len(ranks_in_file) // ranks)


def test_a_log_that_has_most_of_the_bound_to_itself_is_kept_while_it_fits(tmp_path):
    before = write(tmp_path, range(30), 2 * BOUND)
    assert BOUND / 2 < size(tmp_path) == (tmp_path / "stages.jsonl").stat().st_size
    assert write(tmp_path, [30]) == [*before, 30]
    assert write(tmp_path, range(31, 100))[-1] == 99


def test_damaged_lines_do_not_stop_the_rotation_and_a_torn_one_is_not_handed_on(tmp_path):
    damaged = b'\0\0\0\n[]\n{"time": "x"}\n' * 2000
    (tmp_path / "stages.jsonl").write_bytes(damaged + b'{"torn')
    append_intervals(tmp_path, [line()], BOUND)
    assert (tmp_path / "stages.1.jsonl").read_bytes() == damaged
    assert len(read_log(tmp_path, "stages.jsonl")) == 1


@pytest.mark.parametrize("renamed", [False, True])
def test_a_writer_that_dies_while_rotating_loses_no_line(tmp_path, monkeypatch, renamed):
    before, rename = write(tmp_path, range(30), 2 * BOUND), Path.replace

    def die(*paths):
        if renamed:
            rename(*paths)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", die)
        write(tmp_path, [30])
    assert write(tmp_path, []) == before
    assert write(tmp_path, [30]) == [*before, 30]


def test_a_trainer_rotates_a_full_log_and_the_viewers_read_both_files(tmp_path, capsys):
    make_trainer(tmp_path).train(make_model(), batches=1)
    with (tmp_path / "stages.jsonl").open("a") as file:
        file.write((" " * 1023 + "\n") * (MOST_BYTES // 2048))
    make_trainer(tmp_path).train(make_model(), batches=2)
    assert [each["step"] for each in read_log(tmp_path, "stages.jsonl")] == [2, 2]  # with its validation
    assert main(["report", str(tmp_path)]) == 0
    assert "the intervals that are shown begin at step 1." in capsys.readouterr().err


def test_a_link_in_place_of_the_older_file_is_refused(tmp_path):
    (tmp_path / "stages.1.jsonl").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(ValueError, match=r"stages\.1\.jsonl' is a link"):
        make_trainer(tmp_path).train(make_model(), batches=1)


def test_a_line_has_the_keys_of_format_1_and_reads_back(tmp_path):
    written = line(statistics(data=0.25), values={"loss": 0.123456789})
    append_intervals(tmp_path, [written])
    stored = Path(__file__).parents[1] / "fixtures/format_1/run/stages.jsonl"
    [new], old = read_log(tmp_path, "stages.jsonl"), json.loads(stored.read_text().splitlines()[0])
    assert (list(new), list(new["stages"]["read"])) == (list(old), list(old["stages"]["read"]))
    assert kept(tmp_path) == [replace(written, gain=pytest.approx(written.gain, rel=1e-4))]


def test_a_total_keeps_the_amounts():
    parts = [
        line(statistics(samples=100 + n % 7, seconds=600.0 + n, data=n % 5 / 10), values={"loss": n / 10})
        for n in range(50)
    ]
    total = Interval.total([Interval.total(parts[:20]), Interval.total(parts[20:])])
    for amount in (
        lambda x: x.seconds,
        lambda x: x.stages["read"]["samples"],
        lambda x: x.waits["data"] * x.seconds,
        lambda x: x.stages["read"]["bytes_per_second"] * x.seconds,
        lambda x: x.values["loss"] * x.stages["compute"]["samples"],
        lambda x: x.store["bytes_exchanged"],
    ):
        assert amount(total) == pytest.approx(sum(map(amount, parts)))


def test_a_total_has_the_verdict_that_held_longest_and_skips_unknown_values():
    total = Interval.total(
        [
            line(
                statistics(seconds=4.0), bottleneck="read", advice="longer", values={"loss": 2, "nan": None}
            ),
            line(statistics(seconds=3.0), bottleneck="read", advice="shorter"),
            line(statistics(seconds=5.0, samples=300), step=9, values={"loss": 6.0}, store=None),
        ]
    )
    assert (total.bottleneck, total.advice, total.step) == ("read", "longer", 9)
    assert total.values == {"loss": 5.0, "nan": None}
    assert total.stages["read"]["samples_per_second"] == pytest.approx(500 / 12)
    assert total.store == {"hit_rate": pytest.approx(0.5), "memory": 7, "bytes_exchanged": 2000}
    with pytest.raises(ValueError, match="at least one"):
        Interval.total([])
