"""Streams on two ranks."""

import copy
import io
import itertools
import os
import random
import sqlite3
from contextlib import closing

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from headrace.stages import Loader
from headrace.store import world

from .streams import AsyncCounter, Counter, Divided, Hub, numbers

VALUES = list(range(21))


class ByCall(Divided):
    def chosen(self):
        return self.values[world().rank :: 2]


class ByAttribute(Divided):
    def chosen(self):
        return self.values[self.part :: 2]


class ByConnection(Divided):
    """Nothing in its code or its values shows that each rank has other rows."""

    def chosen(self):
        return [value for (value,) in self.values.execute("SELECT * FROM numbers")]


class Shuffled(Divided):
    def chosen(self):
        return np.random.permutation(self.values)


class ShuffledInPlace(Divided):
    passes = 0

    def chosen(self):
        self.passes += 1
        random.Random(self.passes).shuffle(self.values)
        return self.values


class Safe(Divided):
    thread_safe = True


class Unseeded(Divided):
    def __iter__(self):
        return ({"samples": x["samples"] + [0, np.random.default_rng().random()]} for x in super().__iter__())


class Tagged(Divided):
    def __iter__(self):
        return ({"id": x["samples"][0], "process": os.getpid()} for x in super().__iter__())


class Lines(Divided):
    """Reads on from wherever its file or iterator stands."""

    def __iter__(self):
        worker = get_worker_info()
        for line in itertools.islice(
            self.values, *((worker.id, None, worker.num_workers) if worker else [None])
        ):
            yield {"samples": np.float32([line, random.random()])}


class Library(IterableDataset):
    """Asks in a way that its code does not show, as through a library's function."""

    read = 0

    def __iter__(self):
        worker = vars(torch.utils.data)["get_worker_info"]()
        for value in VALUES[worker.id :: worker.num_workers] if worker else VALUES:
            self.read += 1
            yield {"samples": np.float32([value, random.random()])}


class Plain(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return self.make()


class Queue:
    def __init__(self, values):
        self.left = list(rows(values))

    def __iter__(self):
        while self.left:
            yield self.left.pop()


def rows(values=VALUES):
    return ({"samples": np.float32([value, 0])} for value in values)


def augmented():
    return (row | {"image": np.random.default_rng().random(20)} for row in rows())


def flat(batches):
    return [number for batch in batches for number in numbers(batch)]


def outcome(work, *arguments):
    try:
        return work(*arguments)
    except ValueError as error:
        return str(error)


def divided():
    """Epochs, also of a copy, of a second loader, and in short loops."""
    own = VALUES[world().rank :: 2]
    (by_attribute := ByAttribute(VALUES)).part = world().rank

    def epochs(dataset):
        first = flat(loader := Loader(dataset, 12))
        again = (
            [copy.deepcopy(loader), Loader(dataset, 12)] if type(dataset) in (Hub, ShuffledInPlace) else []
        )
        return [first, *map(flat, again)]

    def in_short_loops(stream, **options):
        loader = Loader(stream, 4, **options)
        return [[number for _ in range(4) for number in flat(itertools.islice(loader, 2))]]

    datasets = {"list": Divided(own), "array": Divided(np.array(own)), "attribute": by_attribute}
    datasets |= {
        kind.__name__: kind(VALUES[:]) for kind in (Divided, ByCall, Shuffled, ShuffledInPlace, Safe)
    }
    datasets |= {"own, in place": ShuffledInPlace(own[:]), "Hub": Hub(21), "Library": Library()}
    found = {name: outcome(epochs, dataset) for name, dataset in datasets.items()}
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("CREATE TABLE numbers (x)")
        connection.executemany("INSERT INTO numbers VALUES (?)", zip(own))
        found["connection"] = [flat(Loader(ByConnection(connection), 12))]
    for name, values in {"same": VALUES, "own": own}.items():
        found[f"{name} file"] = [flat(Loader(Lines(io.StringIO("\n".join(map(str, values)))), 12))]
        found[f"{name} iterator"] = [flat(Loader(Lines(iter(values)), 12))]
    return found | {
        "told": [flat(Loader(Unseeded(VALUES), 12, same_stream="workers"))],
        "generator": in_short_loops(rows(own)),
        "queue": in_short_loops(Queue(own)),
        "queue with a buffer": in_short_loops(Queue(own), shuffle_buffer=6),
        "shared queue": in_short_loops(Queue(VALUES), shuffle_buffer=12, same_stream="share"),
    }


def as_workers():
    list(Loader(library := Library(), 4))
    return {
        "draws": [x for batch in Loader(Divided(VALUES), 4) for x in batch["samples"][:, 1].tolist()],
        "outside": list({get_worker_info() for _ in Loader(Safe(VALUES), 4)}),
        "read": library.read,
    }


def refused():
    def asking():
        get_worker_info()
        return rows()

    def first(stream, size, options):
        return next(iter(Loader(stream, size, **options))) and "a batch was handed out"

    cases = {
        "generator": (rows(), 2, {}),
        "uneven shares": (Counter(21), 5, {}),
        "async": (AsyncCounter(21), 4, {}),
        "shuffle buffer": (rows(), 4, {"shuffle_buffer": 8}),
        "tensors": (((torch.full((3,), x / 2), str(x)) for x in VALUES), 4, {}),
        "augmented": (augmented(), 8, {}),
        "torch": (Plain(rows), 4, {}),
        "asks and does not divide": (Plain(asking), 4, {}),
    }
    return {name: outcome(first, *case) for name, case in cases.items()}


def passed():
    """How many samples this rank got."""
    rank, rng = world().rank, np.random.default_rng()
    loaders = {
        "accepted": Loader(rows(), 24, same_stream="accept"),
        "accepted dataset": Loader(Divided(VALUES), 24, same_stream="accept"),
        "classes in turn": Loader(({"samples": rng.random(2), "labels": x % 3} for x in VALUES), 64),
        "counted": Loader(({"samples": np.float32([rank, x]), "place": x} for x in VALUES), 16),
        "synthetic": Loader(Plain(lambda: ({"samples": torch.rand(2)} for _ in VALUES)), 2),
    }
    return {name: sum(len(batch["samples"]) for batch in loader) for name, loader in loaders.items()}


def shared():
    def noisy():
        return ({"samples": np.float32([x, random.random()])} for x in VALUES)

    streams = {
        "generator": rows(),
        "async": AsyncCounter(21),
        "augmented": augmented(),
        "torch": Plain(noisy),
    }
    return {
        name: list(map(numbers, Loader(stream, 5, shuffle_buffer=8, same_stream="share")))
        for name, stream in streams.items()
    }


def resumed():
    def two_epochs(make):
        loader, batches, states, rests = make(), [], [], []
        for batch in itertools.chain(loader, loader):
            batches.append(numbers(batch))
            states.append(loader.state_dict())
        for state in states:
            (other := make()).load_state_dict(state)
            rests.append([numbers(batch) for _ in range(state["epoch"], 2) for batch in other])
        return {"batches": batches, "rests": rests, "state": states[0]}

    return {
        "share": two_epochs(lambda: Loader(Counter(21), 5, shuffle_buffer=8, same_stream="share")),
        "workers": two_epochs(lambda: Loader(Hub(19), 4, shuffle_buffer=4)),
    }


def unsafe():
    rank = world().rank
    return {
        "differing": outcome(flat, Loader(rows(VALUES[rank::2]), 4, same_stream="share")),
        "parting": outcome(flat, Loader(rows(VALUES[:9] + VALUES[9 + rank :]), 4, same_stream="share")),
        "tagged": outcome(list, Loader(Tagged(VALUES), 4)),
        "unseeded": outcome(flat, Loader(Unseeded(VALUES), 4)),
    }


def everything():
    return {
        check.__name__: check() for check in (divided, as_workers, refused, passed, shared, resumed, unsafe)
    }
