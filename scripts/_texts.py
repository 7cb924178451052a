"""The documents in Parquet, JSON Lines and plain files, read a little at a time."""

import codecs
import glob
import io
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ._terminal import say

#: A document's text, in parts that must be taken before the next document is.
Document = Iterable[str]

_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
#: A folder's plain `.json` and `.md` files mostly describe its data.
_IN_FOLDERS = re.compile(r"\.(parquet|(jsonl|ndjson|txt)(\.(gz|zstd?|bz2))?|json\.(gz|zstd?|bz2))$", re.I)
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(?![a-z])")
_BLOCK, _ROWS = 2**16, 64


class Texts:
    def __init__(self, data: str, column: str | None, encoding: str) -> None:
        self._files, self._column = _files(data), column
        try:
            self._encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        except LookupError:
            raise ValueError(f"there is no encoding {encoding!r}. Name one such as cp1252.") from None
        #: The files' bytes, and how many of them have been read.
        self.size, self.done = sum(path.stat().st_size for path in self._files), 0

    def __iter__(self) -> Iterator[Document]:
        for path in self._files:
            before = self.done
            with path.open("rb") as file:
                is_parquet = file.read(4) == b"PAR1"
            name = (path.with_suffix("") if path.suffix.lower() in _CODECS else path).name.lower()
            if is_parquet or name.endswith(".parquet"):
                yield from ([text] for text in _named(path, self._rows(path)))
            elif name.endswith((".jsonl", ".ndjson", ".json")):
                yield from ([text] for text in _named(path, self._records(path)))
            elif name.endswith((".csv", ".tsv", ".arrow")) or self._column:
                raise ValueError(
                    f"{str(path)!r} would be taken whole as plain text, but columns are read only from files "
                    "named .parquet or .jsonl. Save it as one of those, or as .txt without --samples."
                )
            else:
                yield _named(path, self._blocks(path))
            self.done = before + path.stat().st_size

    def _rows(self, path: Path) -> Iterator[str]:
        with pq.ParquetFile(
            path, buffer_size=_BLOCK, pre_buffer=False, page_checksum_verification=True
        ) as file:
            name, share = (
                self._choose(file.schema_arrow.names),
                path.stat().st_size / max(1, file.metadata.num_rows),
            )
            for batch in file.iter_batches(_ROWS, columns=[name], use_threads=False):
                self.done += int(share * len(batch))
                yield from (_checked(text, name) for text in batch[name].to_pylist())

    def _records(self, path: Path) -> Iterator[str]:
        name = None
        for number, line in enumerate(self._decoded(path, lines=True), 1):
            if line.isspace():
                continue
            try:
                record = json.loads(line, strict=False)
            except ValueError:
                record = None
            try:
                if not isinstance(record, dict):
                    raise ValueError(f"{line[:40]!r} is no whole JSON object. Write one on each line.")
                name = self._choose(list(record), name)
                yield _checked(record[name], name)
            except ValueError as error:
                raise ValueError(f"in line {number:,}, {error}") from None

    def _blocks(self, path: Path) -> Iterator[str]:
        for number, block in enumerate(self._decoded(path, lines=False)):
            if not number and re.match(r'\{ *"[^"]*" *:', block):
                raise ValueError("it begins as JSON Lines, but is named as plain text. Name it .jsonl.")
            if "\0" in block:
                raise UnicodeError("it has zero bytes")
            yield block

    def _decoded(self, path: Path, *, lines: bool) -> Iterator[str]:
        before, codec = self.done, _CODECS.get(path.suffix.lower())
        with path.open("rb") as file:
            stream = pa.input_stream(file, codec) if codec else file
            with io.TextIOWrapper(stream, self._encoding) as text:
                for part in text if lines else iter(partial(text.read, _BLOCK), ""):
                    self.done = before + file.tell()
                    yield part

    def _choose(self, names: list[str], before: str | None = None) -> str:
        name = self._column or (names[0] if len(names) == 1 else "text")
        if before not in (None, name):
            raise ValueError(
                f"the keys are {names[:30]}, but the text was in {before!r}. Give each line its text."
            )
        if name not in names:
            raise ValueError(f"there is no {name!r}, only {names[:30]}. Name the text with --samples.")
        return name


def _checked(text: Any, name: str) -> str:
    if not isinstance(text, str | None):
        raise ValueError(f"{name!r} holds {text!r:.40}, which is not text. Name the text with --samples.")
    try:
        (text := text or "").encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{name!r} has {text[error.start]!r}, which is half a character. Remove it."
        ) from None
    return str(text)


def _named(path: Path, texts: Iterator[str]) -> Iterator[str]:
    try:
        yield from texts
    except UnicodeError as error:
        raise ValueError(
            f"{str(path)!r} is not text in this encoding ({error}). Give its own, as in "
            "--option encoding=utf-16 or --option encoding=cp1252."
        ) from None
    except (ValueError, OSError, pa.ArrowException) as error:
        raise ValueError(f"{str(path)!r} cannot be read, so nothing was written: {error}") from None


def _files(data: str) -> list[Path]:
    path = Path(data).expanduser()
    if path.is_file():
        return [path]
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    files = [Path(x) for x in glob.glob(pattern, recursive=True) if not Path(x).is_dir()]  # noqa: PTH207
    files.sort(key=lambda file: (re.sub("[0-9]+", lambda digits: digits[0].zfill(20), str(file)), file))
    if path.is_dir():
        if others := [file for file in files if not _IN_FOLDERS.search(file.name)]:
            say(f"Leaving out {len(others):,} files such as {str(others[0])!r}. A glob takes any name.")
        files = [file for file in files if _IN_FOLDERS.search(file.name)]
        splits = sorted({x for file in files for x in _SPLIT.findall(str(file.relative_to(path)).lower())})
        if len(splits) > 1:
            raise ValueError(
                f"{data!r} holds files named for {splits}, which would be mixed. Choose some with a glob."
            )
    if not files:
        raise FileNotFoundError(f"{data!r} is no file, and has or matches no file of text. Check the path.")
    return files
