"""Loaders of every kind, made, left half-read and dropped, on however many ranks the job has."""

import asyncio
import gc
import itertools
import logging
import time
import weakref
from pathlib import Path

import numpy as np
import trio

from headrace.stages import Loader, open_data
from headrace.stages._loader._feeds import MOST_PARKED
from headrace.store import DataStore, world
from headrace.store._internal import group_of

from . import census

SAMPLES, BATCH = 24, 4
PATIENCE = 30
alive = weakref.WeakSet()


class Rows:
    def __init__(self):
        self.rows = np.arange(SAMPLES * 256.0).reshape(SAMPLES, -1)
        alive.add(self)

    def __len__(self):
        return SAMPLES


class Plain(Rows):
    def __enter__(self):
        self.file = Path(__file__).open()

    def __exit__(self, *error):
        self.file.close()

    def __getitem__(self, index):
        return self.rows[index]


class Awaited(Rows):
    async def __getitem__(self, index):
        await trio.lowlevel.checkpoint()
        return self.rows[index]


class Spoilt(Plain):
    def __getitem__(self, index):
        if index % 16 == 1:
            raise ValueError("spoilt")
        return self.rows[index]


class Stream:
    def __init__(self):
        alive.add(self)

    def __iter__(self):
        with Path(__file__).open():
            yield from map(np.float32, itertools.count())


class Connected:
    """An async stream with a task of its own, as a connection has."""

    def __init__(self):
        alive.add(self)

    async def __aiter__(self):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            for number in itertools.count():
                yield np.float32(number)


def from_file(**options):
    alive.add(reader := open_data("rows.npy"))
    return Loader(reader, BATCH, **options)


KINDS = {
    "plain": lambda: Loader(Plain(), BATCH),
    "async": lambda: Loader(Awaited(), BATCH),
    "file": from_file,
    "stream": lambda: Loader(Stream(), BATCH, same_stream="accept"),
    "async stream": lambda: Loader(Connected(), BATCH, same_stream="accept"),
    "lazy": lambda: Loader(Plain(), BATCH, store=DataStore()),
    "spilling": lambda: Loader(Plain(), BATCH, store=DataStore(memory=5000, spill="spill")),
    "preload": lambda: Loader(Plain(), BATCH, store=DataStore("preload")),
    "node": lambda: Loader(Plain(), BATCH, store=DataStore("node")),
    "skip_bad": lambda: Loader(Spoilt(), BATCH, skip_bad=4),
    "skip_bad, stored": lambda: Loader(Spoilt(), BATCH, skip_bad=4, store=DataStore()),
    "groups": lambda: Loader(Plain(), BATCH, ranks=group_of(world().split(world().size)).subgroup(0)),
}
#: Between them, these use all that a loader holds only on several ranks.
ACROSS_RANKS = ["stream", "lazy", "node", "skip_bad, stored", "groups"]


def leave(loader, turn):
    """Each of the ways to be done with a loader. The ranks stop at different batches."""
    count = 1 + (turn + world().rank) % 3
    match turn % 5:
        case 0:
            for _ in itertools.islice(loader, count):
                pass
        case 1:
            loader.peek()
        case 2:  # a loop in a reference cycle, which the collector ends on whatever thread
            cycle = [iter(loader)]
            cycle.append(cycle)
            next(cycle[0])
        case 3:  # after a whole epoch, the next one is being prefetched
            list(itertools.islice(loader, SAMPLES // BATCH + 1))
        case 4:
            trio.run(_inside_trio, loader, count)


async def _inside_trio(loader, count):
    async with loader.open() as batches:
        async for batch in batches:
            if batch.step == count:
                break


def _settled(wanted, readers=0):
    """What is held once runs have had time to stop, and later loaders have freed what no rank uses."""
    deadline = time.monotonic() + PATIENCE
    while True:
        gc.collect()
        Loader(np.zeros(1), 1)
        found = census.held() | {"readers": max(0, len(alive) - readers)}
        good = all(found[name] <= most for name, most in wanted.items())
        verdicts = census.everyones((good, time.monotonic() > deadline))
        if all(good for good, _ in verdicts) or any(late for _, late in verdicts):
            return found
        time.sleep(0.01)


def churn(make, rounds):
    """How much more is held after `rounds` loaders than after a first few."""
    for turn in range(5):
        leave(make(), turn)
    before = _settled({"threads": 1, "readers": 0} | ({"requests": 0} if world().size > 1 else {}))
    objects, memory = census.objects(), census.status("VmRSS")
    for turn in range(rounds):
        leave(make(), turn)
    after = _settled(before | {"readers": 0})
    growth = {name: max(0, count - before[name]) for name, count in after.items()}
    return {
        "left": {name: count for name, count in (growth | {"readers": after["readers"]}).items() if count},
        "objects": census.objects() - objects,
        "memory": census.status("VmRSS") - memory,
    }


def with_processes(rounds):
    before = _settled({"threads": 1, "readers": 0})
    for turn in range(rounds):
        leave(Loader(Plain(), BATCH, processes=1), turn + 2)
    after = _settled(before)
    return {name: count - before[name] for name, count in after.items() if count > before[name]}


def freed_at_once(names):
    """The kinds whose reader outlives its closed loader, when the collector does not run."""
    kept = []
    gc.disable()
    # An exception and its frames are a cycle of their own, so here no read fails.
    kinds = KINDS | {
        "skip_bad": lambda: Loader(Plain(), BATCH, skip_bad=4),
        "skip_bad, stored": lambda: Loader(Plain(), BATCH, skip_bad=4, store=DataStore()),
    }
    for name in names:
        others = set(alive)
        with kinds[name]() as loader:
            next(iter(loader))
        del loader
        for _ in range(500):
            Loader(np.zeros(1), 1)
            if all(census.everyones(set(alive) <= others)):
                break
            time.sleep(0.01)
        else:
            kept.append(name)
    gc.enable()
    return kept


def owning_their_loaders(rounds):
    """Readers that refer to their loader, whose runs wait with the next epoch. How many stay."""
    for _ in range(MOST_PARKED + rounds):
        reader = Plain()
        reader.loader = Loader(reader, SAMPLES // 2, store=DataStore(), ranks=world().alone)
        list(reader.loader)
    del reader
    surplus = _settled({"readers": 0}, readers=MOST_PARKED)["readers"]
    for reader in list(alive):
        reader.loader.close()
    return surplus


def indices(batches):
    return [batch.indices.tolist() for batch in batches]


def zipped(make):
    """Whether two loaders side by side, and one beside itself, give what they give in turn."""
    alone = make()
    first, second = indices(alone), indices(alone)
    one, other = zip(*zip(make(), make(), strict=True), strict=True)
    loader = make()
    early, late = zip(*zip(loader, loader, strict=True), strict=True)
    return [indices(one), indices(other), indices(early), indices(late)] == [first, first, first, second]


async def in_a_notebook(make):
    """A cell runs inside asyncio's loop, and may hand a loader to that loop's threads."""
    expected = indices(itertools.islice(make(), 3))
    here, there = make(), make()
    found = indices(itertools.islice(here, 3))
    return found == expected == await asyncio.to_thread(lambda: indices(itertools.islice(there, 3)))


def everything(names, rounds, process_rounds):
    logging.getLogger("headrace.loader").setLevel(logging.ERROR)  # the skipped samples
    if world().rank == 0:
        np.save("rows.npy", np.zeros((SAMPLES, 256)))
    census.everyones(None)
    gc.freeze()  # or each collection would go through all of torch
    kinds = {name: KINDS[name] for name in names}
    found = {"churn": {name: churn(make, rounds) for name, make in kinds.items()}}
    found["kept"] = freed_at_once(names)
    found["zipped"] = {name: zipped(make) for name, make in kinds.items() if "stream" not in name}
    found["asyncio"] = {name: asyncio.run(in_a_notebook(make)) for name, make in kinds.items()}
    found["processes"] = with_processes(process_rounds)
    found["surplus"] = owning_their_loaders(rounds)
    return found
