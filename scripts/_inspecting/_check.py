"""Reads and decodes every sample."""

import os
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from tqdm import tqdm

from .._reading import Array, Reader, in_blocks, readable
from .._terminal import say

_MOST_THREADS = 8


@dataclass
class _Findings:
    samples: int
    failures: dict[int, str] = field(default_factory=dict)
    #: For each field, the samples with NaN or infinity.
    not_finite: dict[str, list[int]] = field(default_factory=dict)


def check(reader: Reader) -> None:
    """Print a line for each sample that fails, and raise at the end if any did."""
    failed, first = 0, dict[str, int]()
    counts: Counter[str] = Counter()
    say()
    with tqdm(total=len(reader), desc="Checking", unit=" samples", leave=False, disable=None) as bar:
        for findings in _examine_all(reader):
            for row, reason in findings.failures.items():
                bar.clear()
                say(f"sample {row}: {reason}")
            failed += len(findings.failures)
            for name, rows in findings.not_finite.items():
                first.setdefault(name, rows[0])
                counts[name] += len(rows)
            bar.update(findings.samples)
    for name, count in counts.items():
        say(f"Samples with NaN or infinity in {name!r}: {count:,}, the first being sample {first[name]}")
    if failed:
        raise ValueError(
            f"{failed:,} of {len(reader):,} samples cannot be read. "
            f"Repair or remove them, or train with --skip-bad {failed}."
        )
    say(f"All {len(reader):,} samples can be read.")


def _examine_all(reader: Reader) -> Iterator[_Findings]:
    """In order, and only a few blocks ahead, so that an interrupt ends it soon."""
    count = min(_MOST_THREADS, os.cpu_count() or 1)
    with ThreadPoolExecutor(count) as threads:
        pending: deque[Future[_Findings]] = deque()
        for block in in_blocks(reader):
            pending.append(threads.submit(_examine, reader, block))
            if len(pending) > count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _examine(reader: Reader, block: Array) -> _Findings:
    findings = _Findings(len(block))

    def failed(row: int, error: Exception) -> None:
        findings.failures[row] = str(error)

    for rows, columns in readable(reader, block, failed):
        for name, column in columns.items():
            if reader.fields[name].dtype.kind in "fc" and (bad := rows[~_finite(column)].tolist()):
                findings.not_finite.setdefault(name, []).extend(bad)
    return findings


def _finite(column: Array | list[Array]) -> Array:
    if isinstance(column, list):
        return np.array([row is not None and np.isfinite(row).all() for row in column])
    return np.asarray(np.isfinite(column).all(axis=tuple(range(1, column.ndim))))
