"""The CSV and Parquet files that `headrace predict` writes."""

import math
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from ._new_store import check_free
from ._reading import Array
from ._terminal import say

#: What a spreadsheet would run, or alter as a number or a date, even in quotes.
_ALTERED = r"^(\s*[-+=@]|[\t\r]|(0\d+|\d{16,}|\d+[eE]\d+|\d\d?[-/]\d\d?)$)"
_NEGATIVE = r"^-(0|[1-9]\d{0,14})(\.\d+)?$"


def write_table(out: Path, draft: Path, blocks: Iterable[Mapping[str, Array]], *, verbatim: bool) -> None:
    """`draft` is on the same disk, and becomes `out` once it is whole."""
    is_csv = out.suffix.lower() == ".csv"
    guard = _Guard(on=is_csv and not verbatim)
    with draft.open("wb") as file:
        with ExitStack() as stack:
            writer = None
            for block in blocks:
                names, columns = zip(*_flattened(block), strict=True)
                table = pa.table([*map(guard, columns)], guard(pa.array(names)).to_pylist())
                kind = csv.CSVWriter if is_csv else parquet.ParquetWriter
                writer = writer or stack.enter_context(kind(file, table.schema))
                writer.write_table(table)
        file.flush()
        os.fsync(file.fileno())
    check_free(out)
    draft.rename(out)
    if guard.example is not None:
        say(
            f"Text such as {guard.example!r} is written after an apostrophe, since a spreadsheet would run "
            "or alter it. For a program, pass --verbatim or write Parquet."
        )


def _flattened(block: Mapping[str, Array]) -> Iterable[tuple[str, Any]]:
    for name, values in block.items():
        if values.dtype.kind == "T":
            yield name, pa.array(values.tolist(), pa.string())
        elif values.ndim == 1:
            yield name, pa.array(values, from_pandas=True)  # NaN becomes an empty cell
        else:
            flat = values.reshape(len(values), math.prod(values.shape[1:]))
            yield from _flattened({f"{name}_{place}": x for place, x in enumerate(np.transpose(flat))})


class _Guard:
    """Marks text as text, as one does when typing into a spreadsheet."""

    def __init__(self, *, on: bool) -> None:
        self._on = on
        self.example: str | None = None

    def __call__(self, column: Any) -> Any:
        if not self._on or column.type != pa.string():
            return column
        risky = pc.and_not(*(pc.match_substring_regex(column, x) for x in (_ALTERED, _NEGATIVE)))
        if self.example is None and risky.true_count:
            self.example = column.filter(risky)[0].as_py()[:40]
        return pc.if_else(risky, pc.binary_join_element_wise("'", column, ""), column)
