"""Readers and streams whose coroutines are written for asyncio."""

import asyncio
import itertools
from collections import Counter

import numpy as np
import pytest
import trio
import zarr
import zarr.api.asynchronous

from headrace.stages import Loader, concat, split
from headrace.store import DataStore
from support.loading import BySample, plain, worker_threads

NAMED = 'async_library = "asyncio"'


class Samples(BySample):
    async_library = "asyncio"

    async def __getitem__(self, index):
        await asyncio.sleep(0)
        return super().__getitem__(index)


class Batches(Samples):
    async def read(self, indices):
        samples = [await self.__getitem__(index) for index in indices.tolist()]
        return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}


class Client(Samples):
    """It asks a server of its own, which it starts when it is entered."""

    def __init__(self, size):
        super().__init__(size)
        self.events = []

    async def __aenter__(self):
        self.server, self.task = await asyncio.start_server(self.echo, "127.0.0.1", 0), asyncio.current_task()
        self.events.append("enter")

    async def __aexit__(self, *error):
        self.server.close()
        await self.server.wait_closed()
        self.events.append("exit" if asyncio.current_task() is self.task else "exit in another task")

    async def echo(self, reader, writer):
        try:
            writer.write(await reader.readline())
        finally:
            writer.close()

    async def __getitem__(self, index):
        reader, writer = await asyncio.open_connection(*self.server.sockets[0].getsockname())
        try:
            writer.write(b"%d\n" % index)
            return await super().__getitem__(int(await reader.read()))
        finally:
            writer.close()


def epochs(reader, count=1, **options):
    with Loader(reader, 8, **options) as loader:
        return [plain(batch) for _ in range(count) for batch in loader]


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = worker_threads()
    yield
    assert worker_threads() <= before


@pytest.mark.parametrize("kind", [Samples, Batches, Client])
@pytest.mark.parametrize(
    "options",
    [dict, lambda: {"store": DataStore("preload")}, lambda: {"workers": 0}, lambda: {"timeout": 60}],
)
def test_batches_are_those_of_a_plain_reader(kind, options):
    assert epochs(kind(40), 2, **options()) == epochs(BySample(40), 2, processes=0)


async def test_views_share_one_entered_reader_also_with_a_trio_loop():
    parts = split(concat(reader := Client(40), Samples(10)), validation=0.2)
    async with Loader(parts["train"], 8).open() as batches:
        seen = [x async for batch in batches for x in batch["samples"][:, 0].tolist()]
        seen += [row[0] for batch in epochs(parts["validation"]) for row in batch[3]["samples"]]
    assert sorted(seen) == sorted([*range(40), *range(10)])
    assert reader.events == ["enter", "exit"]


def test_what_is_bound_to_the_loop_serves_later_loaders_and_other_readers():
    class Limited(Samples):
        limit = asyncio.Semaphore(1)

        async def __getitem__(self, index):
            async with self.limit:
                return await super().__getitem__(index)

    assert epochs(Limited(16)) == epochs(Limited(16))


def test_zarrs_async_interface(tmp_path):
    class Rows(Samples):
        async def __aenter__(self):
            self.array = await zarr.api.asynchronous.open_array(store=tmp_path / "rows.zarr")

        async def __aexit__(self, *error):
            pass

        async def __getitem__(self, index):
            return await self.array.getitem(index)

    zarr.create_array(tmp_path / "rows.zarr", data=np.arange(32).reshape(16, 2), chunks=(4, 2))
    assert all(values["samples"] == [[2 * i, 2 * i + 1] for i in at] for *_, at, values in epochs(Rows(16)))


class Faulty(Samples):
    """Sample 5 fails and sample 22 hangs, each the first `times` that it is asked for."""

    def __init__(self, times):
        super().__init__(32)
        self.times, self.counts, self.hanging = times, Counter(), 0

    async def __getitem__(self, index):
        self.counts[index] += 1
        if self.counts[index] <= self.times and index == 5:
            raise TimeoutError("the reader's own")
        if self.counts[index] <= self.times and index == 22:
            self.hanging += 1
            try:
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0)
                self.hanging -= 1
        return await super().__getitem__(index)


def test_timeouts_retries_and_skipping(caplog):
    assert epochs(Faulty(1), timeout=0.3, retries=3) == epochs(Samples(32))
    assert "the reader's own" in caplog.text and "did not return sample 22 within" in caplog.text
    with pytest.raises(TimeoutError):
        epochs(Faulty(10**9), timeout=0.3, skip_bad=2)


@pytest.mark.parametrize("kind", [KeyError, SystemExit, asyncio.CancelledError])
def test_an_error_comes_as_itself_and_names_the_sample(kind):
    class Failing(Samples):
        async def __getitem__(self, index):
            if index == 7:
                raise kind
            return await super().__getitem__(index)

    with pytest.raises(kind, match="while reading sample 7"):
        epochs(Failing(16))


def test_calls_are_cancelled_before_the_reader_is_left():
    class Closing(Faulty):
        async def __aenter__(self):
            pass

        async def __aexit__(self, *error):
            self.hanging_at_exit = self.hanging

    async def main():
        async with Loader(reader, 8, order=np.arange(8, 32)).open() as batches:
            await anext(aiter(batches))
            while not reader.hanging:
                await trio.sleep(0.01)

    reader = Closing(10**9)
    trio.run(main)
    assert reader.hanging_at_exit == 0


@pytest.mark.parametrize("method", ["__aenter__", "__aexit__"])
def test_a_failure_to_enter_or_leave_is_raised(method):
    async def nothing(*_):
        pass

    async def fail(*_):
        raise PermissionError

    kind = type("Locked", (Samples,), {"__aenter__": nothing, "__aexit__": nothing, method: fail})
    with pytest.raises(PermissionError, match="opening or closing the reader Locked"):
        epochs(kind(8))


@pytest.mark.parametrize("workers", [50, "auto"])
def test_the_calls_under_way_are_as_set_or_are_tuned(workers):
    class Waiting(Samples):
        now = most = 0

        async def __getitem__(self, index):
            self.now += 1
            self.most = max(self.most, self.now)
            await asyncio.sleep(0.05)
            self.now -= 1
            return index

    with Loader(reader := Waiting(10**5), 64, workers=workers) as loader:
        for _ in itertools.islice(loader, None if workers == "auto" else 4):
            if reader.most > 128:
                break
    assert reader.most > 128 if workers == "auto" else reader.most == 50


@pytest.mark.parametrize("kind", [Samples, Batches, Client])
def test_without_the_attribute_the_error_names_it_and_no_sample_is_skipped(kind):
    reader = kind(16)
    reader.async_library = "trio"
    with pytest.raises((RuntimeError, TypeError), match=NAMED):
        epochs(reader, skip_bad=16)
    reader.async_library = "curio"
    with pytest.raises(ValueError, match="async_library is 'curio'"):
        epochs(reader)


def test_a_stream():
    class Counting:
        async_library, closed = "asyncio", 0

        async def __aiter__(self):
            try:
                for number in range(1000):
                    yield await asyncio.sleep(0, number)
            finally:
                self.closed += await asyncio.sleep(0, 1)

    with Loader(stream := Counting(), 8) as loader:
        assert [x for batch in loader for x in batch["samples"].tolist()] == list(range(1000))
        next(iter(loader))
    assert stream.closed == 2
    stream.async_library = "trio"
    with pytest.raises(TypeError, match=NAMED):
        epochs(stream)
