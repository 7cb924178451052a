"""Tells tables from other files, and checks their options, without importing pyarrow."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from ..._data._extras import require
from ..._data._named import Fields
from ..._data._reader import Reader
from ._reader import labels_column

_SUFFIXES = (".csv", ".tsv", ".tab")
#: Other things go by these names too, so the first bytes must hold a delimiter, or two numbers in a row.
_LOOSE_SUFFIXES = (".txt", ".data", ".dat")
_LIKE_A_TABLE = re.compile(rb"^\x1f\x8b|[,;\t|]|(^|\s)[-+.]?[0-9][-+.0-9eE]*\s+[-+.]?[0-9]")


def is_csv(path: Path, head: bytes) -> bool:
    name = path.name.lower().removesuffix(".gz")
    if name.endswith(_LOOSE_SUFFIXES):
        return _LIKE_A_TABLE.search(head) is not None
    return bool(head) and name.endswith(_SUFFIXES)


def is_parquet(path: Path, head: bytes) -> bool:
    return head.startswith(b"PAR1") if head else any(parquet_parts(path))


def parquet_parts(folder: Path) -> Iterator[Path]:
    """The Parquet files in a folder and in its `key=value` folders, less writers' own, such as `_SUCCESS`."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(("_", ".")):
                continue
            if "=" in entry.name and entry.is_dir():
                yield from parquet_parts(Path(entry))
            elif entry.name.lower().endswith((".parquet", ".parq", ".pq")) and not entry.is_dir():
                yield Path(entry)


def open_csv(
    path: Path,
    fields: Fields | None,
    *,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: bool | Literal["auto"] = "auto",
    encoding: str = "utf-8",
    quotes: bool = True,
    skip_lines: Iterable[int] | None = None,
    missing: Iterable[str] | None = None,
    text: Iterable[str] = (),
    numbers: Iterable[str] = (),
    classes: Sequence[str] | None = None,
) -> Reader:
    if delimiter is not None and (
        not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n'
    ):
        raise ValueError(f"delimiter is {delimiter!r}, but it must be one character, such as ';' or '\\t'")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal is {decimal!r}, but it must be '.' or ','")
    if header != "auto" and not isinstance(header, bool):
        raise TypeError(
            f"header is {header!r}, but it must be True (the first row names the columns) or False (it is "
            "data). To pass over lines above it, give skip_lines."
        )
    require("pyarrow", extra="tables")
    from ._csv import read_csv
    from ._text import Options

    # With `classes`, the labels are text even if they look like numbers.
    labels = labels_column(fields) if classes else None
    options = Options(
        delimiter=delimiter,
        decimal=decimal,
        header=None if header == "auto" else header,
        quotes=quotes,
        skip_lines=_list_of(int, "skip_lines", skip_lines),
        missing=_list_of(str, "missing", missing),
        text=[*(_list_of(str, "text", text) or []), *([labels] if labels else [])],
        numbers=_list_of(str, "numbers", numbers) or [],
    )
    return read_csv(path, fields, encoding, options).checked(classes)


def open_parquet(path: Path, fields: Fields | None, *, classes: Sequence[str] | None = None) -> Reader:
    require("pyarrow", extra="tables")
    from ._parquet import read_parquet

    return read_parquet(path, fields).checked(classes)


def _list_of(kind: type, option: str, given: Any) -> list[Any] | None:
    if given is None:
        return None
    if isinstance(given, Iterable) and not isinstance(given, str):
        values = list(given)
        if all(isinstance(value, kind) for value in values):
            return values
    example = "line numbers, such as [1, 2]" if kind is int else "strings, such as ['a', 'b']"
    raise TypeError(f"{option} is {given!r}, but it must be a list of {example}")
