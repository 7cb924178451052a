"""Tells tables from other files, and checks their options, without importing pyarrow."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from ..._data._extras import require
from ..._data._named import Fields
from ..._data._reader import Reader, quoted
from .._files import head_of
from ._image_paths import with_image_files
from ._list_lines import is_image_list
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
    if (folder / "_delta_log").exists():
        raise ValueError(
            f"{quoted(folder)} is a Delta table, whose files may hold deleted rows. "
            "Export it as plain Parquet."
        )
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
    root: str | Path | None = None,
    classes: Sequence[str] | None = None,
) -> Reader:
    """A table or an image list. Relative paths start from `root`, or else from the file's folder."""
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
    from ._image_list import read_image_list
    from ._text import Options

    options = Options(
        delimiter=delimiter,
        decimal=decimal,
        header=None if header == "auto" else header,
        quotes=quotes,
        skip_lines=_list_of(int, "skip_lines", skip_lines),
        missing=_list_of(str, "missing", missing),
        text=_list_of(str, "text", text) or (),
    )
    start = _start(path, root)
    # With `classes`, the labels are text even if they look like numbers.
    if classes and (labels := labels_column(fields)):
        options = replace(options, text=(*options.text, labels))
    if is_image_list(path, head_of(path)):
        return read_image_list(path, fields, encoding, options, start, named=bool(classes))
    return with_image_files(read_csv(path, fields, encoding, options), start, options.text).checked(classes)


def open_annotations(path: Path, fields: Fields | None, root: Path) -> Reader:
    """A text file as an image list, whatever its name."""
    from ._image_list import read_image_list
    from ._text import Options

    options = Options(None, None, None, quotes=True, skip_lines=None, missing=None, text=())
    return read_image_list(path, fields, "utf-8", options, root, named=False)


def open_parquet(
    path: Path,
    fields: Fields | None,
    *,
    text: Iterable[str] = (),
    root: str | Path | None = None,
    classes: Sequence[str] | None = None,
) -> Reader:
    require("pyarrow", extra="tables")
    from ._parquet import read_parquet

    kept = _list_of(str, "text", text) or ()
    return with_image_files(read_parquet(path, fields, kept), _start(path, root), kept).checked(classes)


def _start(path: Path, root: str | Path | None) -> Path:
    return (path.parent if root is None else Path(root).expanduser()).absolute()


def _list_of(kind: type, option: str, given: Any) -> tuple[Any, ...] | None:
    if given is None:
        return None
    if isinstance(given, Iterable) and not isinstance(given, str):
        values = tuple(given)
        if all(isinstance(value, kind) for value in values):
            return values
    example = "line numbers, such as [1, 2]" if kind is int else "strings, such as ['a', 'b']"
    raise TypeError(f"{option} is {given!r}, but it must be a list of {example}")
