"""From what a user names to rows of tokens."""

import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ....pipeline._internal import whole_number
from ..._data._extras import require
from ..._data._reader import Reader, listed, quoted
from .._files import check_one_split, head_of, natural
from .._open import expand
from .._tables import is_parquet, parquet_parts
from .._versions import FileVersion
from ._flat import open_flat
from ._megatron import Megatron
from ._rows import TokenRows
from ._runs import Joined, Run

_log = logging.getLogger("headrace.stages")
_SUFFIXES = (".bin", ".idx", ".npy", ".arrow")


def tokens(
    source: Any,
    length: int,
    *,
    dtype: DTypeLike | None = None,
    column: str | None = None,
    positions: bool = True,
) -> Reader:
    """A reader that takes all of `source` as one run of tokens, and cuts it into rows of `length`.

    Row i has `samples`, the tokens from i·length on, and `labels`, which begin one token later. A row that
    would pass the end is left out. Where the source knows its documents, `positions` counts from 0 at the
    start of each row and of each document. All are int64.

    Args:
        source: A file, folder or glob, a Hugging Face dataset, or a list of those.
        dtype: The type of the tokens in files that do not state it.
        column: The column of token lists, if there are several and it is not `input_ids`.
        positions: False leaves that field out.
    """
    length, kind = whole_number("length", length, 1), None if dtype is None else np.dtype(dtype)
    if kind is not None and kind.kind not in "iu":
        raise ValueError(f"dtype is {kind}, but tokens are whole numbers, such as 'uint16' or 'uint32'")
    if not (given := source if isinstance(source, list | tuple) else [source]):
        raise ValueError("tokens was given an empty list, so there is nothing to read. Give it a path.")
    names: list[str] = []
    runs: list[Run] = []
    for each in given:
        if isinstance(each, getattr(sys.modules.get("datasets"), "Dataset", ())):
            names.append("the dataset")
            from ._lists import Dataset

            runs.append(Dataset(each, column))
            continue
        for path in _files(each):
            names.append(quoted(path))
            with FileVersion.of(path):
                runs += _open_file(path, kind, column)
    run = Joined(names[0] + f" and {len(names) - 1:,} more files" * (len(names) > 1), runs)
    if run.size <= length:
        raise ValueError(
            f"{run.source} holds {run.size:,} tokens, and one row with its labels takes {length + 1:,}. "
            "Use a smaller length or more data."
        )
    if positions and not run.has_documents and any(each.has_documents for each in run.runs):
        bare = next(each for each in run.runs if not each.has_documents)
        _log.warning("%s tells of no documents, so no row has the field 'positions'.", bare.source)
    reader = TokenRows(run, length, bool(positions) and run.has_documents)
    reader.cuts_documents = True
    return reader


def _files(pattern: object) -> list[Path]:
    """Megatron's pair is named by either file or by their prefix, and counts once."""
    if not isinstance(pattern, str | os.PathLike) or "://" in os.fsdecode(pattern):
        kind = "a URL" if isinstance(pattern, str) else type(pattern).__name__
        raise TypeError(
            f"tokens takes paths on a disk or a Hugging Face Dataset, not {kind}. Of a DatasetDict give one "
            "split, and save an array with np.save."
        )
    index = Path(f"{os.fsdecode(pattern)}.idx").expanduser()
    is_prefix = index.is_file() and not index.with_suffix("").exists()
    found = [file for match in ([index] if is_prefix else expand(pattern)) for file in _within(Path(match))]
    files = list(dict.fromkeys(x.with_suffix(".bin") if x.suffix == ".idx" else x for x in found))
    # Such as the orders that Megatron saves as .npy beside its tokens.
    if len(kinds := {re.sub("[^a-z]", "", x.suffix.lower()): x.name for x in files[::-1]}) > 1:
        raise ValueError(
            f"{os.fsdecode(pattern)!r} gives files of several kinds ({listed(sorted(kinds.values()))}), and "
            "all would be read as tokens. Choose one kind with a glob, or give a list of globs."
        )
    return files


def _within(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif (path / "dataset_info.json").is_file() and (state := path / "state.json").is_file():
        # The other Arrow files there are what `map` has cached.
        yield from (path / each["filename"] for each in json.loads(state.read_bytes())["_data_files"])
    else:
        files = [x for x in path.iterdir() if x.suffix.lower() in _SUFFIXES and not x.name.startswith(".")]
        if not (files := sorted([*files, *parquet_parts(path)], key=lambda file: natural(str(file)))):
            raise ValueError(
                f"the folder {quoted(path)} has no .bin, .npy, .arrow or .parquet file. Name the folder that "
                f"has, or the files, with a glob such as {quoted(path / 'train' / '*')}."
            )
        check_one_split(path, files)
        yield from files


def _open_file(path: Path, dtype: np.dtype[Any] | None, column: str | None) -> list[Run]:
    if path.suffix == ".bin" and (index := path.with_suffix(".idx")).exists():
        return [Megatron(path, index, dtype)]
    if not path.is_file() or not (head := head_of(path)):
        raise ValueError(f"{quoted(path)} is empty or no file, so it has no tokens. Copy or write it again.")
    if not is_parquet(path, head) and path.suffix.lower() != ".arrow":
        return [open_flat(path, head, dtype)]
    require("pyarrow", extra="tables")
    from ._lists import ArrowFile, open_parquet

    return open_parquet(path, column) if is_parquet(path, head) else [ArrowFile(FileVersion.of(path), column)]
