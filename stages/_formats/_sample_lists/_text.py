"""A sample list and its label file: which is a trainer's own, and their lines, held to their counts."""

import codecs
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ....pipeline._internal import whole_number
from ....store._internal import usable_memory
from ..._data._reader import quoted
from .._files import head_of


class Kind(NamedTuple):
    #: What the numbers on the second line count.
    counts: tuple[str, ...]
    labelled: bool
    #: Whether a line's ids are the samples to drop.
    drops: bool = False


_ALL = ("included", "excluded", "files")
_KINDS = {
    "SINGLE-SAMPLE": Kind(("files",), labelled=True),
    "MULTI-SAMPLE_INCLUSION": Kind(_ALL, labelled=True),
    "MULTI-SAMPLE_EXCLUSION": Kind(_ALL, labelled=True, drops=True),
    "MULTI-SAMPLE_INCLUSION_V2": Kind(("included", "files"), labelled=False),
    "CONDUIT_HDF5_INCLUSION": Kind(_ALL, labelled=False),
    "CONDUIT_HDF5_EXCLUSION": Kind(_ALL, labelled=False, drops=True),
}
#: Wider than the six types, so that a misspelt one is named as such.
_FIRST_LINE = re.compile(rb"\s*(SINGLE.SAMPLE|MULTI.SAMPLE|CONDUIT.HDF5)[-\w]*[ \t]*(\r|\n|$)", re.IGNORECASE)
_COUNT = re.compile("[0-9]{1,18}")
_LABEL = re.compile("[-+]?[0-9]{1,18}")
#: Parsing takes many times the text's size.
_MEMORY_SHARE = 32


class Span(NamedTuple):
    """The ids `3 ... 6`, which are not spelt out until the file is known to hold so many."""

    numbers: range
    #: The digits to pad each to, as in `008 ... 012`.
    width: int


class Line(NamedTuple):
    #: The list and the line's number, for messages.
    place: str
    file: str
    included: int = 1
    #: `None` if the list's type does not say.
    excluded: int | None = None
    written: tuple[str | Span, ...] = ()

    def ids(self) -> Iterator[str]:
        for item in self.written:
            if isinstance(item, str):
                yield item
            else:
                yield from (str(number).zfill(item.width) for number in item.numbers)


@dataclass(frozen=True)
class SampleList:
    kind: Kind
    folder: str
    label_file: str | None
    #: The file lines as they are written, by their numbers. Those of a million images need no more.
    texts: list[tuple[int, str]]
    #: Parsed, for the types whose files hold several samples.
    lines: list[Line]


def is_sample_list(path: Path, head: bytes) -> bool:
    return _FIRST_LINE.match(head.removeprefix(codecs.BOM_UTF8)) is not None


def is_number(word: str) -> bool:
    return _COUNT.fullmatch(word) is not None


def parse_list(path: Path) -> SampleList:
    source = quoted(path)
    (_, name), *rest = _lines(path)
    if (kind := _KINDS.get(name.upper())) is None:
        raise ValueError(f"{source} has the type {name!r}, which is none of {', '.join(_KINDS)}. Correct it.")
    header = ["counts", "base folder", *(["label file"] if kind.labelled else [])]
    if len(rest) < len(header):
        raise ValueError(f"{source} ends before the line with its {header[len(rest)]}. Write it again.")
    number, text = rest[0]
    if len(words := text.split()) != len(kind.counts) or not all(map(is_number, words)):
        raise ValueError(
            f"line {number} of {source} is {text!r:.80}, but a {name} list has these counts there: "
            f"{', '.join(kind.counts)}. Correct the line, or the type."
        )
    stated = dict(zip(kind.counts, map(int, words), strict=True))
    texts = rest[len(header) :]
    if len(texts) != stated["files"]:
        raise ValueError(
            f"{source} says it has {stated['files']:,} files, but {len(texts):,} lines follow its "
            f"{', '.join(header[:-1])} and {header[-1]}. Add the lines, or correct the count."
        )
    counts = kind.counts[:-1]
    lines = (
        [_parse_line(f"line {number} of {source}", text, kind) for number, text in texts] if counts else []
    )
    for count in counts:
        if (total := sum(getattr(line, count) for line in lines)) != stated[count]:
            raise ValueError(
                f"{source} says it has {stated[count]:,} {count} samples, but its lines add up to {total:,}. "
                "Correct the counts."
            )
    return SampleList(kind, rest[1][1], rest[2][1] if kind.labelled else None, texts, lines)


def _parse_line(place: str, text: str, kind: Kind) -> Line:
    names = kind.counts[:-1]
    file, *words = text.split()
    counts, ids = words[: len(names)], words[len(names) :]
    if len(counts) < len(names) or not all(map(is_number, counts)):
        raise ValueError(
            f"{place} is {text!r:.80}, but must be: file, {', '.join(names)}, ids. "
            "Correct it; a file's name cannot hold spaces."
        )
    if kind.drops and "..." in ids:
        raise ValueError(f"{place} has a range, which only inclusion lists may. Write out the ids.")
    included, *excluded = map(int, counts)
    written = _with_spans(place, ids)
    found = sum(1 if isinstance(item, str) else len(item.numbers) for item in written)
    stated, role = (excluded[0], "excludes") if kind.drops else (included, "includes")
    if found != stated:
        raise ValueError(f"{place} says it {role} {stated:,} samples, but has {found:,} ids. Correct either.")
    return Line(place, file, included, excluded[0] if excluded else None, written)


def _with_spans(place: str, ids: list[str]) -> tuple[str | Span, ...]:
    written: list[str | Span] = []
    for at, word in enumerate(ids):
        if word != "...":
            written.append(word)
            continue
        first, last = ids[at - 1] if at else "", "".join(ids[at + 1 : at + 2])
        if not (is_number(first) and is_number(last) and int(first) < int(last)):
            raise ValueError(
                f"{place} has the range {f'{first} ... {last}'!r:.80}, but a range goes from a whole number "
                "to a greater one. Correct it."
            )
        written.append(Span(range(int(first) + 1, int(last)), len(first)))
    return tuple(written)


def parse_labels(path: Path) -> dict[str, int]:
    labels: dict[str, int] = {}
    for number, text in _lines(path):
        *name, label = text.rsplit(None, 1)
        if not name or not _LABEL.fullmatch(label):
            raise ValueError(
                f"line {number} of {quoted(path)} is {text!r:.80}, but a label file has a name and a whole "
                "number on each line. Correct it."
            )
        if labels.setdefault(name[0], int(label)) != int(label):
            raise ValueError(
                f"line {number} of {quoted(path)} gives {name[0]!r} the label {label}, and an earlier line "
                f"gives it {labels[name[0]]}. Remove one."
            )
    return labels


def _lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers. Bytes that are not UTF-8 still name their files."""
    if not path.is_file():
        raise ValueError(f"{quoted(path)} is a folder, a pipe or a device, and not text. Name a file.")
    if (size := path.stat().st_size) > (most := usable_memory() // _MEMORY_SHARE):
        raise ValueError(
            f"{quoted(path)} has {size:,} bytes, over {most:,} (1/{_MEMORY_SHARE} of this machine's memory), "
            "and it is parsed whole. Split it, or write its ids as ranges."
        )
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        return [(number, text) for number, line in enumerate(file, 1) if (text := line.strip())]


def first_trainers_list(path: Path) -> Path | None:
    """The list that stands for `path`, which does not exist."""
    first = _numbered(path, 0)
    if not os.path.isfile(first):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
        return None
    return first if is_sample_list(first, head_of(first)) else None


def list_for(path: Path, trainer: int | None) -> Path:
    if trainer is None:
        return path
    common = path.parent / re.sub("^t[0-9]+_", "", path.name)
    own = _numbered(common, whole_number("trainer", trainer, 0))
    if own.exists():
        return own
    if path == common and not _numbered(common, 0).exists():
        return path  # All trainers share it.
    raise FileNotFoundError(
        f"trainer {trainer} has no list {quoted(own)}, though others have their own. "
        "Write one for each trainer."
    )


def _numbered(path: Path, trainer: int) -> Path:
    return path.parent / f"t{trainer}_{path.name}"
