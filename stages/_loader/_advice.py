"""The verdict's causes and remedies that are particular to a loader."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from ...pipeline import StageStatistics
from ...pipeline._internal import Advisor, Load, Remedy, StoreStatistics, clues_of, enough, plus
from ...store._internal import group_of
from .._data._reader import Reader, is_decoded_whole
from .._data._rows import reads_async
from .._views._view import leaves
from ._indexed import IndexedSource
from ._options import Options
from ._streams import StreamSource

#: A chunk that is decoded this often per epoch is worth keeping.
_REPEATED = 3
#: The user's calls are the limit if they have the process's turn for this share of the time.
_TURN_FULL = 0.6
_IF_SAFE = "if threads may call {} at once, set thread_safe = True on {}"
_CHEAPER = {
    "read": "use faster storage or smaller samples",
    "transform": "make the transforms or collate_fn cheaper",
    "transfer": "send smaller values, such as uint8, and end the transforms with ToFloat() and Normalize()",
}


def advisor_for(source: IndexedSource | StreamSource, options: Options) -> Callable[[], Advisor]:
    """What a loader's statistics call at each snapshot."""
    own_transforms = options.batching.runs_users_code
    fixed = LoaderAdvisor(group_of(options.ranks).cores, stream=True, own_transforms=own_transforms)
    if isinstance(source, StreamSource):
        return partial(replace, fixed, on_demand=source.on_demand)
    sources, caches = leaves(source.reader), [lease.cache for lease in source.leases.values()]
    fixed = replace(
        fixed,
        stream=False,
        no_processes=options.processes == 0,
        own_order=options.order is not None,
        own_reader=not all(isinstance(leaf, Reader) for leaf in sources),
        async_reader=any(map(reads_async, sources)),
        all_stored=len(caches) == len(sources),
        too_large=options.store == "auto"
        and not options.workers.inline
        and any(isinstance(x, Reader) and x.on_storage and id(x) not in source.leases for x in sources),
        in_memory=all(isinstance(leaf, Reader) and not leaf.on_storage for leaf in sources),
        part=source.schedule.order.size / max(1, sum(len(x) for x in sources if is_decoded_whole(x))),
    )

    def snapshot() -> Advisor:
        store = None
        for counts in (cache.statistics() for cache in caches):
            store = replace(plus(counts, store), memory=counts.memory + store.memory) if store else counts
        return replace(fixed, store=store, store_full=any(cache.shelves.full for cache in caches))

    return snapshot


@dataclass(frozen=True)
class LoaderAdvisor(Advisor):
    stream: bool = False
    #: Whether reading runs the user's code.
    own_reader: bool = False
    #: Coroutines stay in this process, so worker processes cannot help with reading.
    async_reader: bool = False
    own_transforms: bool = False
    own_order: bool = False
    no_processes: bool = False
    all_stored: bool = False
    store_full: bool = False
    #: Whether `store="auto"` found nothing to gain from keeping data that does not fit in memory.
    too_large: bool = False
    in_memory: bool = False
    #: An epoch's samples, for each one in the chunks whose decoding is counted.
    part: float = 1.0

    def chunk_decodes(self, stages: Mapping[str, StageStatistics]) -> float | None:
        read = stages["read"]
        decoded = sum(clues_of(stage).decoded for stage in stages.values())  # `order` may read a first chunk
        return self.part * decoded / read.samples if decoded and read.samples else None

    def blamed(self, load: Load, name: str) -> str:
        if name == "order":  # which sample to read is part of reading it
            return "read"
        name = _turn_holder(load, name) or name
        # Worker processes read and transform in one trip.
        return "transform" if (load.fact(name, "transform_share") or 0) > 0.5 else name

    def has_workers(self, load: Load, name: str) -> bool:
        fixed = name in ("exchange", "transfer") or (name == "read" and self.stream)
        return not fixed and super().has_workers(load, name)

    def more_workers(self, load: Load, name: str, count: int) -> str:
        if name not in ("read", "transform"):
            return super().more_workers(load, name, count)
        stored = name == "read" and not (self.in_memory or self.computes(load, name))
        condition = "if the storage can serve more, " if stored else ""
        return f"{condition}pass workers={{{name!r}: {count}}}"

    def on_processes(self, name: str, count: int) -> str:
        if name == "read" and self.stream:
            return f"move the stream's Python work into transforms= and pass processes={count}"
        moved = "" if name in ("read", "transform") else "move its work into transforms= and "
        return f"{moved}pass processes={count}"

    def cheaper(self, load: Load, name: str) -> str:
        if name == "order":
            return "make your order cheaper to compute" if self.own_order else "use larger batches or epochs"
        if name == "read" and self.stream:
            return "make the stream yield faster"
        if name == "read" and (self.in_memory or self.computes(load, name)):
            name = self.blamed(load, name)
            return "make reading cheaper" if name == "read" else _CHEAPER[name]
        return _CHEAPER.get(self.blamed(load, name)) or super().cheaper(load, name)

    def remedy(self, load: Load, name: str) -> Remedy:
        if name == "exchange":
            return self._for_exchange(load)
        if self.on_demand:
            cause = "The stream is drawn only when your loop asks for a batch, so nothing is prefetched"
            change = "if it starts over in each loop and may run on any thread, give it thread_safe = True"
            return Remedy(cause, change, 1 / max(0.1, *(stage.busy for stage in load.stages.values())))
        if name in ("order", "transfer"):
            subject = "Working out the order of samples takes" if name == "order" else "It is busy"
            cause = f"{subject} {load.stages[name].busy:.0%} of the time"
            return self.for_loop(load, name) or Remedy(
                cause, self.cheaper(load, name), self.without(load, name)
            )
        name = _turn_holder(load, name) or name
        own = self._for_chunks(load) if name == "read" else None
        return own or self._for_processes(load, name) or super().remedy(load, name)

    def for_blocking(self, load: Load, name: str) -> Remedy | None:
        remedy = super().for_blocking(load, name)
        if remedy is None or name != "read":
            return remedy
        return remedy._replace(change=f"{remedy.change}, with thread_safe = True on the reader")

    def for_gil(self, load: Load, name: str) -> Remedy | None:
        # Built-in code lets go of the GIL for all but moments, so processes would only add their hops.
        movable = (self.own_reader and not self.async_reader) or self.stream
        if not {"read": movable, "transform": self.own_transforms}.get(name, True):
            return None
        return super().for_gil(load, name)

    def for_loop(self, load: Load, name: str) -> Remedy | None:
        remedy = super().for_loop(load, name)
        if remedy is None or name != "read" or not load.fact(name, "fills_loop"):
            return remedy
        change = "fetch many samples in one call, with read(indices), or compute in transforms= instead"
        return Remedy(remedy.cause, change, min(remedy.gain, self.cores))

    def for_cpu(self, load: Load, name: str) -> Remedy | None:
        remedy = super().for_cpu(load, name)
        if remedy is None or name != "read" or load.crowded:
            return remedy
        return self._by_store(load, remedy.cause) or remedy

    def for_stall(self, load: Load, name: str) -> Remedy | None:
        return None if _turn_holder(load, name) else super().for_stall(load, name)

    def for_concurrency(self, load: Load, name: str) -> Remedy | None:
        """More workers would only wait for the turn."""
        return self._for_turn(load, name) or super().for_concurrency(load, name)

    def _for_turn(self, load: Load, name: str) -> Remedy | None:
        if name == "read" and load.fact(name, "ceiling") == "not thread-safe":
            cause, change = "The reader makes one call at a time", _IF_SAFE.format("it", "it")
            if stored := self._by_store(load, cause):
                return stored._replace(change=f"{stored.change}; or, {change}")
        elif name == "transform" and _turn_holder(load, name):
            cause, change = "Your functions make one call at a time", _IF_SAFE.format("them", "each")
            if not load.fact(name, "automatic") and load.stages[name].workers == 1:
                change += " and leave out workers="
        else:
            return None
        # The other stage looks busy while it waits for the turn.
        other = load.fact("transform" if name == "read" else "read", "turn_share")
        rest = max(other or 0, load.of("compute"), load.used_cores / load.free_cores, 0.01)
        return Remedy(cause, change, 1 / (load.next_limit(name) if other is None else min(1.0, rest)))

    def for_the_rest(self, load: Load, name: str) -> Remedy:
        remedy = super().for_the_rest(load, name)
        if name != "read" or self.stream:
            return remedy
        ceiling = load.fact(name, "ceiling")
        if not load.still_tuning(name) and not self.in_memory:
            calls = load.stages[name].workers
            tried = (
                "more reads at once did not help" if ceiling == "no gain" else f"{calls} reads are under way"
            )
            remedy = remedy._replace(cause=f"The storage is slow: {tried}")
        return self._by_store(load, remedy.cause) or remedy

    def _for_chunks(self, load: Load) -> Remedy | None:
        if (decodes := self.chunk_decodes(load.stages) or 0) < _REPEATED or self._filling(load):
            return None
        return self._by_store(load, f"Each chunk is decoded {decodes:,.0f} times per epoch", chunked=True)

    def _filling(self, load: Load) -> bool:
        return self.all_stored and not self.store_full and (load.store or StoreStatistics()).misses > 0

    def _by_store(self, load: Load, cause: str, *, chunked: bool = False) -> Remedy | None:
        """The remedy of reading each sample once, unless that is so already."""
        if self.stream or self.in_memory or self.blamed(load, "read") != "read":
            return None
        # Built-in readers decode on their libraries' threads too.
        saved = load.stages["read"].cores + (0 if self.own_reader else load.used_cores - load.counted_cores)
        gain = 1 / load.next_limit("read", cores_saved=saved)
        if self._filling(load):
            return Remedy(cause, "the store is still filling, so wait for the next epoch", gain)
        by_chunk = "pass order=ByChunk() or " if chunked else ""
        if self.store_full:
            return Remedy(
                cause, f"{by_chunk}give the full DataStore more memory= or a larger spill= folder", gain
            )
        if self.all_stored or self.too_large:
            return None
        condition = "if a sample depends on its index alone, " if self.own_reader else ""
        return Remedy(cause, f"{condition}pass store=DataStore()", gain)

    def _for_processes(self, load: Load, name: str) -> Remedy | None:
        if (now := load.fact(name, "processes")) is None:
            return None
        if not now:
            return self._for_loops_thread(load, name)
        stage, floor = load.stages[name], load.next_limit(name)
        computes = stage.cores > 0.6 * min(now, load.free_cores)
        if computes and (now >= self.cores or load.crowded):
            return self.for_cpu(load, name) or self.for_the_rest(load, name)
        # The processes' own time in the queue is not sampled, but with no idle core more cannot help.
        if now >= self.cores and load.idle_cores is not None and load.idle_cores < 0.1 * self.cores:
            gain = min(1 / floor, self.cores / max(load.used_cores, floor))
            return Remedy("The CPU is full with other processes", "give this job cores of its own", gain)
        count = min(max(now + 1, enough(now / floor)), self.cores if computes else 4 * now)
        cause = f"All that processes={now} allows is busy"
        change = f"pass processes={count}"
        if not computes and name == "read" and self.blamed(load, name) == name:
            change += f"; or, {_IF_SAFE.format('the reader', 'it')}"
        return Remedy(cause, change, 1 / max(floor, now / count))

    def _for_loops_thread(self, load: Load, name: str) -> Remedy:
        cause, gain = "It runs on your loop's own thread", self.without(load, name)
        if obstacle := load.fact(name, "obstacle"):
            change = "open or start that in the dataset's __enter__, or return only what can be pickled"
            return Remedy(f"{cause} and not in worker processes, since {obstacle}", change, gain)
        if self.stream:
            return Remedy(cause, f"pass processes={max(2, self.cores)}", gain)
        if self.no_processes:
            return Remedy(cause, "leave out processes=0", gain)
        change = "give the dataset a read(indices) that returns a whole batch"
        return Remedy(f"{cause}, which costs less than a trip to a worker process", change, gain)

    def _for_exchange(self, load: Load) -> Remedy:
        gain = self.without(load, "exchange")
        if self.stream or self.store is None:
            return Remedy("It waits for another rank's samples", "speed up the slowest rank's reading", gain)
        rate = load.stages["exchange"].bytes_per_second / 1e6
        cause = f"It waits for the ranks that own the samples, and delivers {rate:,.1f} MB/s"
        if self._filling(load):
            return Remedy(cause, "they are still reading, so wait for the next epoch", gain)
        return Remedy(cause, "if one host has room for the data, pass store=DataStore('node')", gain)


def _turn_holder(load: Load, name: str) -> str | None:
    """If the stage `name` is held up by calls that go one at a time, the stage that makes most of them."""
    shares = {stage: load.fact(stage, "turn_share") or 0.0 for stage in ("read", "transform")}
    if not shares.get(name) or sum(shares.values()) < _TURN_FULL:
        return None
    return max(shares, key=shares.__getitem__)
