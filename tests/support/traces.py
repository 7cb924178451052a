"""Reading a trace back, with the checks that a viewer makes."""

import json
from collections import defaultdict, namedtuple

Span = namedtuple("Span", "name start end track")


def read_trace(path):
    """The spans of each process and lane, by name."""
    events = json.loads(path.read_bytes())["traceEvents"]
    names = {(x["pid"], x.get("tid")): x["args"]["name"] for x in events if x["ph"] == "M"}
    processes, free_from = defaultdict(lambda: defaultdict(list)), defaultdict(int)
    for event in sorted((x for x in events if x["ph"] == "X"), key=lambda x: (x["ts"], x["dur"])):
        pid, tid, start = event["pid"], event["tid"], event["ts"]
        assert event["dur"] >= 0 and start >= free_from[tid], "spans of one track overlap"
        free_from[tid] = start + event["dur"]
        processes[names[pid, None]][names[pid, tid]].append(Span(event["name"], start, free_from[tid], tid))
    return processes


def overlap(some, others):
    return sum(max(0, min(a.end, b.end) - max(a.start, b.start)) for a in some for b in others)
