"""A shuffled epoch of Zarr on a slow web server, with a cache: what a first and a second launch fetch."""

import multiprocessing
import tempfile
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import zarr

from headrace.stages import Loader, open_data
from headrace.store import DataStore

from ._results import markdown, number, outcome
from ._workload import Source

_ROWS, _WIDTH, _CHUNKS, _BATCH = 51_200, 1024, 200, 256
_LATENCY = 0.02
_MOST_ROUNDS = 5
_SPAWN = multiprocessing.get_context("spawn")


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


def _serve(folder: str, fetches: Any, parent: Connection) -> None:
    class Slow(SimpleHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def send_head(self) -> Any:
            time.sleep(_LATENCY)
            if self.command == "GET" and "/c/" in self.path:
                with fetches.get_lock():
                    fetches.value += 1
            return super().send_head()

        def log_message(self, *arguments: Any) -> None:
            return

    with _Server(("127.0.0.1", 0), partial(Slow, directory=folder)) as server:
        parent.send(server.server_port)
        server.serve_forever()


def _launch(url: str, cache: str, rows: int) -> float:
    """The seconds from opening the data to the end of an epoch."""
    started, seen = time.perf_counter(), np.zeros(rows, np.int64)
    store = DataStore(memory=rows * _WIDTH * 4 // 10, cache=cache)
    with Loader(open_data(url), _BATCH, store=store) as loader:
        for batch in loader:
            if not np.array_equal(batch["samples"][:, 0], batch.indices):
                raise ValueError("a batch holds other rows than its indices name")
            np.add.at(seen, batch.indices, 1)
    if (seen != 1).any():
        raise ValueError("an epoch did not hold each row once")
    return time.perf_counter() - started


def measure(source: Source, rounds: int, seconds: float) -> list[str]:
    step = max(1, (source.samples or _ROWS) // _CHUNKS)
    values = np.random.default_rng(0).random((rows := step * _CHUNKS, _WIDTH), np.float32)
    values[:, 0] = np.arange(rows)
    zarr.create_array(Path(source.scratch, "rows.zarr"), data=values, chunks=(step, _WIDTH))
    fetches, (ours, theirs) = _SPAWN.Value("q"), _SPAWN.Pipe()
    server = _SPAWN.Process(target=_serve, args=(source.scratch, fetches, theirs), daemon=True)
    server.start()
    theirs.close()
    found: dict[tuple[str, int], list[tuple[float, float]]] = {("First", 1): [], ("Second", 0): []}
    try:
        url = f"http://127.0.0.1:{ours.recv()}/rows.zarr"
        for _ in range(min(rounds, _MOST_ROUNDS)):
            with tempfile.TemporaryDirectory(dir=source.scratch) as cache:
                for figures in found.values():
                    fetches.value = 0
                    with _SPAWN.Pool(1) as fresh:
                        figures.append((fresh.apply(_launch, (url, cache, rows)), fetches.value / _CHUNKS))
    finally:
        server.kill()
        server.join()
    table = [["Launch", "Seconds", "Fetches per chunk, at most", "Target"]]
    for (name, target), figures in found.items():
        times, counts = zip(*figures, strict=True)
        table += [
            [name, number(median(times)), f"{max(counts):g}", outcome(str(target), max(counts) <= target)]
        ]
    title = (
        f"A shuffled epoch of {values.nbytes / 1e6:.0f} MB of Zarr in {_CHUNKS} chunks, on a web server with "
        f"{1000 * _LATENCY:g} ms of latency, through a store with a tenth of that memory and a cache"
    )
    return [title, markdown(table)]
