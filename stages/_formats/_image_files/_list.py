"""A text file of `path label` lines."""

import logging
import os
import re
from array import array
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from unicodedata import is_normalized, normalize

import numpy as np

from ..._data._columns import Indices
from ..._data._images import SUFFIXES
from ..._data._named import Fields
from ..._data._reader import quoted
from ._reader import ImageReader, Listing, Paths, Sources, listing_of, starts_as_image

_log = logging.getLogger("headrace.stages")

_SUFFIX = "|".join(map(re.escape, SUFFIXES))
#: The path ends at its last image suffix, so both it and the label may hold spaces.
_LINE = re.compile(rf"""(["']?)(.+(?:{_SUFFIX}))\1(?:\s+(.+))?""", re.IGNORECASE)
_TWO_IMAGES = re.compile(rf"(?:{_SUFFIX})[\"']?\s.*(?:{_SUFFIX})[\"']?$", re.IGNORECASE)
_HEADER = re.compile(r"\w*(?:path|file|image|img|name)\w*(?:\s+\w*(?:label|class|category|target)\w*)?", re.I)
#: Among numbers, these are no names: marks of a gap or a spreadsheet's error, and a number with a remark.
_NO_NAME = re.compile(
    r"nan|none|null|n/?a|<na>|\?|-?inf(inity)?|#\w\S*|[-+]?[0-9]+\s*(?:#.*|[\x00-\x1f]+)|.*\s[0-9]+", re.I
)
_LINES_PROBED = 8
_TABLES = (".csv", ".tsv")
_NUMBER = re.compile(r"[-+]?[0-9]{1,18}(?:\.[0-9]*)?(?:[eE][-+]?[0-9]{1,2})?")
_ANY = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?"
#: A range or a date, such as `18-25`, is a name.
_NUMBERS = re.compile(rf"\[?{_ANY}(?:[,\s]++{_ANY})*+,?\]?")


def is_image_list(path: Path, head: bytes) -> bool:
    if path.suffix.lower() in _TABLES:
        return False
    # Without its zeros UTF-16 is recognised too, so that the message can name the encoding.
    text = head.replace(b"\0", b"").decode("utf-8-sig", "replace")
    lines = [line for line in map(str.strip, text.splitlines()) if line and line[0] != "#"]
    for line in lines[:_LINES_PROBED]:
        if not line.replace("\t", "").isprintable():
            return False
        name, _ = _split(line)
        if name.lower().endswith(SUFFIXES) and not any(mark in lines[0] for mark in ",;|"):
            return True
        if _exists(path.parent, name) and starts_as_image(path.parent / name):
            return True
    return False


def open_image_list(path: Path, fields: Fields | None, *, root: str | Path | None = None) -> ImageReader:
    """Relative paths start from `root`, or else from the list's folder."""
    start = path.parent if root is None else Path(root).expanduser()
    return ImageReader(path, listing_of(_read_list, path.absolute(), start.absolute()), fields)


def _split(line: str) -> tuple[str, str]:
    """The path, and the label or an empty string."""
    if match := _LINE.fullmatch(line):
        name, label = match[2], match[3] or ""
    else:
        name, label, *_ = (*line.rsplit("\t" if "\t" in line else None, 1), "")
    label = _unquoted(label.strip())
    # Full-width digits, and the two spellings of an accented letter, would make classes of their own.
    return _unquoted(name.strip()), normalize("NFKC" if label.isdecimal() else "NFC", label)


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, raw in enumerate(file, 1):
                if "\0" in raw:
                    raise UnicodeError
                # Lists that were joined keep their byte-order marks.
                if line := raw.lstrip("\ufeff").strip():
                    yield number, line
    except UnicodeError:
        raise ValueError(
            f"{quoted(path)} is not UTF-8 text, so its paths would be misread. Save it as UTF-8."
        ) from None


def _read_list(sources: Sources, path: Path, root: Path) -> Listing:
    sources.note(path)
    paths, codes = Paths(root), array("q")
    #: Each label's code, in the order of their first lines.
    seen: dict[str, int] = {}
    rooted: bool | None = None
    for number, line in _lines(path):
        name, label = _split(line)
        if "\\" in name and not _exists(root, name):  # Written on Windows.
            name = name.replace("\\", "/")
        if not is_normalized("NFC", name) and not _exists(root, name):  # Written on macOS.
            name = normalize("NFC", name)
        is_remark = line[0] == "#" or (not paths and _HEADER.fullmatch(line))
        if is_remark and not _exists(root, name):
            continue
        if fault := _path_fault(root, line, name) or (label not in seen and _label_fault(label, seen)):
            raise ValueError(
                f"line {number:,} of {quoted(path)}, {line[:200]!r}, {fault}. Each line needs an image's "
                "path, a space or a tab, and one whole number or class name. Start a remark with #."
            )
        if rooted is None and name.startswith("/"):
            # Places365 and others write the paths below their root as `/a/abbey/1.jpg`.
            rooted = not _exists(root, name) and _exists(root, name.lstrip("/"))
        paths.append(name.lstrip("/") if rooted else name)
        codes.append(seen.setdefault(label, len(seen)))
    _check_root(path, paths)
    if "" in seen:
        return Listing(paths, absent=paths.not_in_root())
    numbers, classes = _numbered(path, list(seen))
    return Listing(paths, numbers[np.asarray(codes)], classes, absent=paths.not_in_root())


def _exists(root: Path, name: str) -> bool:
    return os.path.isfile(root / name)  # noqa: PTH113 (Path.is_file raises on a name that is too long)


def _path_fault(root: Path, line: str, name: str) -> str | None:
    """Only a path that does not look like one image's is looked up: a million look-ups are slow."""
    if not name.lower().endswith(SUFFIXES):
        return None if _exists(root, name) else f"names no file in {quoted(root)}"
    if line.count(".") > 1 and _TWO_IMAGES.search(line) and not _exists(root, name):
        return "names two images (give each column a list of its own, and merge the readers)"
    return None


def _label_fault(label: str, seen: dict[str, int]) -> str | None:
    if seen and "" in (label, next(iter(seen))):
        return f"has {'a' if label else 'no'} label, unlike the lines before it"
    if "\t" in label or (is_numeric(label) and class_number(label) is None):
        return f"has {label!r} for a label, which is a fraction or several values"
    return None


def _check_root(path: Path, paths: Paths) -> None:
    if not paths:
        raise ValueError(f"{quoted(path)} lists no images, so it has no samples. Check the file.")
    spread = range(0, len(paths), -(-len(paths) // _LINES_PROBED))
    if not any(_exists(paths.root, str(paths[index])) for index in spread):
        raise FileNotFoundError(
            f"{quoted(path)} lists files that are not there, such as {quoted(paths[0])}. Relative paths "
            f"start from {quoted(paths.root)}; give another folder with open_data(..., root=...)."
        )


def _numbered(path: Path, labels: list[str]) -> tuple[Indices, list[str] | None]:
    """The class number of each label, and the classes' names unless the labels are numbers already."""
    words = [label for label in labels if class_number(label) is None]
    if not words:
        return np.array([class_number(label) for label in labels], np.int64), None
    if len(words) < len(labels):
        if all(map(_NO_NAME.fullmatch, words)):
            raise ValueError(
                f"{quoted(path)} has numbers for labels, and also {words[0]!r}, so they would all be "
                "numbered anew, as names. Give those lines one whole number each, or remove them."
            )
        _log.warning(
            "%s has both numbers and names, such as %r, for labels. All are numbered anew, as names.",
            quoted(path),
            words[0],
        )
    numbers = {name: number for number, name in enumerate(sorted(labels))}
    return np.array([numbers[label] for label in labels], np.int64), list(numbers)


def is_numeric(label: str) -> bool:
    """Whether it is a number of any kind, or several."""
    return _NUMBERS.fullmatch(label) is not None


def class_number(label: str) -> int | None:
    """The whole number in `7`, `7.0` or `7.000e+00`, as `numpy.savetxt` writes it."""
    if not _NUMBER.fullmatch(label):
        return None
    number = Decimal(label)
    return int(number) if number == int(number) and abs(number) < 2**63 else None
