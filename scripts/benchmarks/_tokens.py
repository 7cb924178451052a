"""Shuffled rows of a token file in the page cache, as int64 tensors of samples and of labels."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from headrace.stages import Loader, tokens

from ._workload import CORES, Contender, Epoch, Facts, Source, Tick, Workload

_ROWS, _LENGTH, _BATCH = 2**16, 1024, 32
Pair = tuple[torch.Tensor, torch.Tensor]


def _write(source: Source) -> None:
    rows = (source.samples or _ROWS) // _BATCH * _BATCH
    run = np.random.default_rng(0).integers(0, 50_257, rows * _LENGTH + 1, np.uint16)
    run.tofile(Path(source.scratch, "tokens.bin"))


def _rows(source: Source) -> Any:
    """Each row with the token after it, as a view of the map."""
    run = np.memmap(Path(source.scratch, "tokens.bin"), np.uint16, "r")
    return sliding_window_view(run, _LENGTH + 1)[::_LENGTH]


def _pair(rows: Any) -> Pair:
    return torch.from_numpy(rows[:, :-1].astype(np.int64)), torch.from_numpy(rows[:, 1:].astype(np.int64))


def _draining(batches: Callable[[], Iterable[Pair]]) -> Epoch:
    def epoch(tick: Tick, *, inspect: bool) -> Facts:
        facts: Facts = {"samples": 0, "sum of samples": 0, "sum of labels": 0}
        for samples, labels in batches():
            facts["samples"] += (size := len(samples))
            tick(size)
            if inspect:
                for name, x in {"samples": samples, "labels": labels}.items():
                    if x.dtype != torch.int64 or x.shape != (_BATCH, _LENGTH) or not x.is_contiguous():
                        raise ValueError(f"a batch holds {x.dtype} of shape {tuple(x.shape)}, or is strided")
                    facts[f"sum of {name}"] += int(x.numpy().sum())
        return facts

    return epoch


def _headrace(source: Source) -> Epoch:
    loader = Loader(tokens(Path(source.scratch, "tokens.bin"), _LENGTH, dtype="uint16"), _BATCH)
    return _draining(lambda: ((batch["samples"], batch["labels"]) for batch in loader))


def _memmap(source: Source, vectorised: bool = False) -> Epoch:
    run = np.memmap(Path(source.scratch, "tokens.bin"), np.uint16, "r")
    rows, rng = _rows(source), np.random.default_rng(0)

    def batches() -> Iterator[Pair]:
        for chosen in rng.permutation(len(rows)).reshape(-1, _BATCH):
            if vectorised:
                yield _pair(rows[chosen])
            else:
                yield _pair(np.stack([run[at : at + _LENGTH + 1] for at in (chosen * _LENGTH).tolist()]))

    return _draining(batches)


def _grain(source: Source, threads: int) -> Epoch:
    import grain

    rows = _rows(source)
    # Batching the indices lets it gather all rows in one call.
    indices = grain.MapDataset.range(len(rows)).shuffle(seed=0).repeat().batch(_BATCH)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=16 * threads)
    batches = iter(indices.map(lambda chosen: _pair(rows[chosen])).to_iter_dataset(options))
    return _draining(lambda: islice(batches, len(rows) // _BATCH))


def _litdata(source: Source, workers: int) -> Epoch:
    """From its own format, whose blocks do not overlap, so each row is stored with its last label."""
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
    from litdata.streaming import Cache

    if not (folder := Path(source.scratch, "litdata")).exists():
        folder.mkdir()
        cache = Cache(str(folder), chunk_bytes="32MB", item_loader=TokensLoader())
        for number, block in enumerate(_rows(source).reshape(-1, _BATCH * (_LENGTH + 1))):
            cache[number] = block
        cache.done()
        cache.merge()
    dataset = StreamingDataset(str(folder), item_loader=TokensLoader(_LENGTH + 1), shuffle=True)
    # Workers send the narrow rows, which are an eighth of the bytes.
    loader = StreamingDataLoader(
        dataset, batch_size=_BATCH, num_workers=workers, persistent_workers=workers > 0, collate_fn=np.stack
    )
    return _draining(lambda: map(_pair, loader))


WORKLOAD = Workload(
    "Tokens: shuffled rows of 1,024 from a uint16 file, in batches of 32. A sample is 1,024 tokens",
    [
        Contender("Headrace", _headrace),
        Contender("np.memmap loop, a slice for each row", _memmap, target=1.5),
        Contender("np.memmap loop, vectorised", _memmap, [{"vectorised": True}], 1.5),
        Contender("Grain, vectorised", _grain, [{"threads": 0}, {"threads": CORES}], 1),
        Contender("LitData", _litdata, [{"workers": 0}, {"workers": CORES}], 1),
    ],
    tolerances={},
    set_up=_write,
)
