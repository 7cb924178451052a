"""What the workloads on unchanged datasets share.

A turn is a whole job: making the loader, two epochs, and its end. The dataset exists by then, and the process
has imported its libraries.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

from torch.utils.data import DataLoader

from headrace.stages import Loader

from ._workload import CORES, Contender, Epoch, Facts, Source, Tick, Workload

_EPOCHS, _MEMORY_TARGET = 2, 1.2
#: The sizes are chosen for two cores.
SCALE = max(1, CORES // 2)
_COUNTS = sorted({*range(1, min(CORES, 4)), CORES // 2 or 1, CORES, CORES + 1})
_SETTINGS = [{"workers": 0}, *({"workers": n, "persistent": kept} for n in _COUNTS for kept in (True, False))]

#: The arguments that both loaders get: the dataset, the batch size and `collate_fn`.
Arguments = tuple[Any, int, Any]
#: A batch's size, its labels' sum, and the sum of its rows' means.
Summary = Callable[[Any], tuple[int, int, float]]


def summary_of_pair(batch: Any) -> tuple[int, int, float]:
    images, labels = batch
    return len(labels), int(labels.sum()), float(images.flatten(1).mean(1).sum())


def _epochs(loader: Iterable[Any], summary: Summary | None) -> Facts:
    batches = (batch for _ in range(_EPOCHS) for batch in loader)
    if summary is None:
        return {"samples": sum(len(x["labels"] if isinstance(x, Mapping) else x[1]) for x in batches)}
    sizes, labels, values = zip(*map(summary, batches), strict=True)
    count = sum(sizes)
    return {
        "samples": count,
        "batches": len(sizes),
        "sum of labels": sum(labels),
        "mean": sum(values) / count,
    }


def _through_headrace(arguments: Arguments, summary: Summary | None) -> Facts:
    dataset, batch_size, collate_fn = arguments
    with Loader(dataset, batch_size, collate_fn=collate_fn) as loader:
        return _epochs(loader, summary)


def _through_dataloader(
    arguments: Arguments, summary: Summary | None, workers: int, persistent: bool = False
) -> Facts:
    """Persistent workers are ended and waited for when the loader goes, on return."""
    dataset, size, collate_fn = arguments
    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
    loader = DataLoader(
        dataset,
        size,
        shuffle=True,
        collate_fn=collate_fn,
        num_workers=workers,
        persistent_workers=persistent,
        multiprocessing_context="fork" if workers else None,  # its quickest start, on every Python
    )
    return _epochs(loader, summary)


def workload(
    title: str,
    set_up: Callable[[Source], None],
    arguments: Callable[[Source], Arguments],
    summary: Summary,
    *,
    target: float,
    tolerance: float,
) -> Workload:
    made = cache(arguments)

    def preparing(run: Callable[..., Facts]) -> Callable[..., Epoch]:
        def prepare(source: Source, **setting: Any) -> Epoch:
            given = made(source)

            def job(tick: Tick, *, inspect: bool) -> Facts:
                facts = run(given, summary if inspect else None, **setting)
                tick(int(facts["samples"]))
                return facts

            return job

        return prepare

    contenders = [
        Contender("Headrace", preparing(_through_headrace)),
        Contender("DataLoader", preparing(_through_dataloader), _SETTINGS, target),
    ]
    return Workload(
        title, contenders, {"mean": tolerance}, set_up=set_up, whole_jobs=True, memory_target=_MEMORY_TARGET
    )
