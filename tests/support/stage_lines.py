"""Constructed lines of stages.jsonl."""


def stage(samples, seconds, busy):
    return {
        "workers": 2,
        "samples": samples,
        "seconds": seconds,
        "samples_per_second": samples / seconds,
        "bytes_per_second": 3072.5 * samples / seconds,
        "busy": busy,
        "starved": 1 - busy,
        "blocked": 0.0,
        "queue_fill": 0.31234567,
        "cores": 0.71234567,
        "latency": {"p50": 0.0123456, "p90": 0.0234567, "p99": None},
    }


def line(*, samples=100, seconds=10.0, data=0.0, ranks=0.0, checkpoints=0.0, read=0.1, transform=0.1, **rest):
    """`data`, `ranks` and `checkpoints` are compute's waits, and `read` and `transform` their busy shares."""
    busy = {"order": 0.0, "read": read, "transform": transform, "compute": 1 - data}
    return {
        "time": 0.0,
        "rank": 0,
        "mode": "train",
        "model": "model",
        "step": 1,
        "stages": {name: stage(samples, seconds, share) for name, share in busy.items()},
        "waits": {"data": data, "ranks": ranks, "checkpoints": checkpoints},
        "store": {"hit_rate": 0.5, "memory": 7, "bytes_exchanged": 10 * samples},
        "bottleneck": "compute",
        "gain": 1.5,
        "advice": "compute limits this run: it waits for data 0% of the time; make the model faster.",
        "straggler": None,
        "values": {"loss": 1.0},
        **rest,
    }
