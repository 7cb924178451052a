"""Run folders written by hand, with known figures, for the viewers."""

import json
import time

ADVICE = "read limits this run: compute waits 60% of the time; pass workers=8 for up to 2.5\u00d7."


def status(**changes):
    return {
        "format": 1,
        "state": "finished",
        "time": time.time(),
        "interval": 10,
        "ranks": 1,
        "device": "cpu",
        "model": "model",
        "epoch": 3,
        "step": 300,
        "steps_per_epoch": 100,
        "limits": {"epochs": 10, "batches": None, "seconds": None},
        "verdict": {"bottleneck": "read", "gain": 2.5, "advice": ADVICE},
        "error": None,
        **changes,
    }


def stage(busy, starved, blocked, rate=640, seconds=10):
    shares = {"busy": busy, "starved": starved, "blocked": blocked, "queue_fill": 0.5}
    rates = {"samples_per_second": rate, "bytes_per_second": 2.5e6}
    return {"workers": 4, "seconds": seconds, **rates, **shares, "latency": {"p50": 0.02, "p99": 0.05}}


def interval(step=100, **changes):
    return {
        "time": time.time() - (400 - step) / 10,
        "rank": 0,
        "mode": "train",
        "model": "model",
        "step": step,
        "stages": {"read": stage(0.9, 0.0, 0.1), "compute": stage(0.4, 0.6, 0.0)},
        "waits": {"data": 0.6, "ranks": 0.2, "checkpoints": 0.01},
        "store": {"hit_rate": 0.75, "memory": 2e9, "bytes_exchanged": 5e7},
        "bottleneck": "read",
        "advice": "An interval's advice.",
        "straggler": None,
        "values": {},
        **changes,
    }


def results(losses, **changes):
    return [
        {"mode": mode, "epoch": n, "step": 100 * n, "samples": 9, "loss": loss and loss * k, **changes}
        for n, loss in enumerate(losses, 1)
        for mode, k in (("train", 1), ("validation", 1.5))
    ]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_status(folder, **changes):
    (folder / "draft").write_text(json.dumps(status(**changes)))
    (folder / "draft").replace(folder / "status.json")


def write_run(folder, metrics=None, stages=None, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    write_lines(folder / "metrics.jsonl", results([2.0, 1.0, 0.5]) if metrics is None else metrics)
    write_lines(folder / "stages.jsonl", [interval(100), interval(200)] if stages is None else stages)
    write_status(folder, **changes)
    return folder


def write_ranks(folder, count, slow):
    def line(rank):
        waits = {"data": 0.7, "ranks": 0.01} if rank == slow else {"data": 0.1, "ranks": 0.6}
        return interval(rank=rank, waits=waits, straggler=slow)

    return write_run(folder, stages=[line(rank) for rank in range(count)], ranks=count)


def write_tournament(folder, count, best):
    for number in range(count):
        own = write_run(folder / f"trainer-{number}", results([3.0, 0.1 if number == best else 1.0]))
        write_lines(own / "tournament.jsonl", [{"adopted": number != best}, {"adopted": False}])
    (folder / "standings.json").write_text(json.dumps({"best": best}))
    return folder


def write_named(folder, name):
    """A run in which everything that a user can name has this name."""
    stages = [interval(model=name, stages={name: stage(1, 0, 0)}, bottleneck=name, rank=r) for r in (0, 1)]
    metrics = results([1.0], model=name, **{name: 0.5})
    verdict = {"advice": name}
    return write_run(folder, metrics, stages, model=name, device=name, verdict=verdict, error=name)
