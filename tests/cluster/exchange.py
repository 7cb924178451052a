"""A job that loops over a preloaded store, checks each batch, and reports its rates."""

import statistics
import time
from pathlib import Path

import numpy as np

from cluster.train import place, report
from headrace.stages import Loader
from headrace.store import DataStore
from support.training import Rows

SAMPLES, BATCH, EPOCHS = 4096, 64, 5


def sent_bytes():
    return sum(int(file.read_text()) for file in Path("/sys/class/net").glob("[es]*0/statistics/tx_bytes"))


for size in (1_000, 100_000):
    rows = np.broadcast_to(np.arange(SAMPLES).astype(np.uint8)[:, None], (SAMPLES, size))
    loader = Loader(Rows(samples=rows), BATCH, store=DataStore("preload"))
    rates, before = [], sent_bytes()
    for _ in range(EPOCHS):
        start, seen = time.perf_counter(), []
        for batch in loader:
            assert (batch.indices.astype(np.uint8) == batch["samples"][:, [0, -1]].numpy().T).all()
            seen += batch.indices.tolist()
        rates.append(SAMPLES / (time.perf_counter() - start))
    sent = (sent_bytes() - before) / (EPOCHS * SAMPLES * size)
    report("rates", size=size, rate=statistics.median(rates), sent=sent, seen=seen, **place())
