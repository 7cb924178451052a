"""SIGKILL at random moments: each run is killed again and again until it ends, and then compared."""

import json
import random
import time
from collections import Counter
from pathlib import Path

import pytest

from headrace.store._internal import read_checkpoint
from support.ranks import launch
from support.training import read_log

#: Which file operations are counted, and the highest count to kill at.
MOMENTS = [
    ("", 250),
    (r"\.partial/", 100),
    (r"os\.remove|os\.rmdir|os\.rename .*\.zarr", 40),
    (r"os\.remove|os\.rmdir|os\.rename .*\.zarr", 40),
    (r"best/|adoptions/", 80),
    (r"\.json(l|$|.*partial)", 60),
]


def start(folder, kind, ranks, kill=None):
    """Whether it was killed."""
    done = launch(ranks, "-m", "support.killed_job", json.dumps({"kind": kind, "kill": kill}), cwd=folder)
    for path in folder.glob("pid-*"):  # the launcher does not wait for the ranks that it ends
        while (pid := path.read_text()) and Path("/proc", pid).exists():
            time.sleep(0.01)
        path.unlink()
    output = done.stdout + done.stderr
    for complaint in ("Traceback", "damaged", "keeps its", "not ranked"):
        assert complaint not in output, output
    assert done.returncode == 0 or (kill and abs(done.returncode) == 9), output
    return done.returncode != 0


def draw_kill(rng, ranks, kind):
    if kind != "tournament" and ranks > 1 and rng.random() < 0.3:  # it only writes its share of a save
        return {"operations": "", "count": rng.randint(1, 25), "delay": rng.uniform(0, 0.003), "rank": 1}
    operations, most = rng.choice(MOMENTS)
    delay = rng.uniform(0, 0.05) if rng.random() < 0.3 else 0
    rank = rng.randrange(ranks) if kind == "tournament" else 0
    return {"operations": operations, "count": rng.randint(1, most), "delay": delay, "rank": rank}


def check_readable(run):
    for path in run.glob("**/*.jsonl"):
        lines = read_log(path.parent, path.name)
        if path.name == "metrics.jsonl":
            for mode in ("train", "validation"):
                epochs = [line["epoch"] for line in lines if line["mode"] == mode]
                assert epochs == list(range(1, len(epochs) + 1))
    for path in run.glob("**/*.json"):
        if path.name != "zarr.json":
            json.loads(path.read_bytes())
    for path in run.glob("**/*.zarr"):
        read_checkpoint(path, rank=0, ranks=0, distributed="local" in path.relative_to(run).parts)


def unfinished(run):
    return {(path, path.stat().st_mtime_ns) for path in run.glob("**/step-*") if path.suffix != ".zarr"}


def outcome(folder):
    run = folder / "run"
    logs = [*run.glob("**/metrics.jsonl"), *run.glob("**/tournament.jsonl")]
    return {
        "results": {x.name.split("-")[1]: json.loads(x.read_text()) for x in folder.glob("result-*")},
        "logs": {str(x.relative_to(run)): read_log(x.parent, x.name) for x in logs},
        "best": sorted(str(x.relative_to(run)) for x in run.glob("**/best/*/*/*")),
        "states": [json.loads(x.read_text())["state"] for x in run.glob("**/status.json")],
    }


def rounded(value):
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [rounded(item) for item in value]
    return pytest.approx(value, rel=1e-9) if isinstance(value, float) else value


@pytest.mark.timeout(3000)
@pytest.mark.parametrize(
    ("kind", "rank_counts", "quick", "full"),
    [
        ("shared", [1], 6, 120),
        ("shared", [2], 2, 30),
        # Each of these is also killed once in trainer/test_ranks.py or store/checkpoints/test_killed_rank.py.
        pytest.param("changing", [1, 2, 3], None, 20, marks=pytest.mark.long),
        pytest.param("distributed", [2], None, 15, marks=pytest.mark.long),
        pytest.param("tournament", [2], None, 15, marks=pytest.mark.long),
    ],
)
def test_a_run_killed_at_random_moments_ends_as_an_unbroken_one(
    tmp_path, long, kind, rank_counts, quick, full
):
    wanted = full if long else quick
    rng, counts = random.Random(f"{kind} {rank_counts}"), Counter()
    assert not start(tmp_path, kind, rank_counts[0])
    unbroken = outcome(tmp_path)
    assert unbroken["best"]
    while counts["kills"] < wanted:
        counts["runs"] += 1
        folder = tmp_path / str(counts["runs"])
        folder.mkdir()
        while True:
            ranks, before = rng.choice(rank_counts), unfinished(folder / "run")
            kill = draw_kill(rng, ranks, kind) if counts["kills"] < wanted else None
            if not start(folder, kind, ranks, kill):
                break
            left = {path.suffix for path, _ in unfinished(folder / "run") - before}
            counts.update(kills=1, in_a_save=".partial" in left, in_a_clean_up=left == {".removed"})
            check_readable(folder / "run")
        check_readable(folder / "run")
        assert outcome(folder) == (rounded(unbroken) if kind == "changing" else unbroken)
        assert not list(folder.glob("run/checkpoints/*.removed"))
    print(f"\nSIGKILL, {kind}, on {rank_counts} ranks: {dict(counts)}")
