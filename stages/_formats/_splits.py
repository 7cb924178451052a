"""What names tell of validation and test data: that it is held out, and where its training data is."""

import glob
import os
import re
from fnmatch import fnmatchcase
from pathlib import Path

from ._files import natural
from ._image_files import PART, SPLIT

#: Such as in `val`, `train2017`, `seg_test`, `y_valid`, `cifarTest` and `testset`.
_WORD = re.compile(rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z])){PART}(?=(?:set|data|images|list)?(?![a-z]))")
#: What tells one shard from the next, as in `-00002-of-00016-9f1c30aa`, or stands for that in a pattern.
_SERIAL = re.compile(r"-of-|(?<![a-z])[0-9a-f]{8,}|\[.*?\]|\{.*?\}|[-_. 0-9?]")
_WILD = re.compile(r"[*?\[{]")
#: How far up a path may say that it is held out, as in `val/tables/part-0.csv`.
_DEPTH = 3


def is_held_out(name: str) -> bool:
    return (word := _last_word(name)) is not None and not word["train"]


def training_name(name: str) -> str:
    """`y_train` for `y_test`."""
    return _WORD.sub(
        lambda word: "TRAIN" if word[0].isupper() else "Train" if word[0].istitle() else "train", name
    )


def training_folder(path: Path) -> list[Path]:
    """The one folder named for training beside `val`, `val.txt` or `val/labels.txt`, if there is one."""
    for place in [path] if path.is_dir() else [path.with_suffix(""), path.parent]:
        if (split := SPLIT.fullmatch(place.name)) and not split["train"]:
            named = [x for x in _names_in(place.parent) if (split := SPLIT.fullmatch(x)) and split["train"]]
            if len(found := [place.parent / x for x in named if (place.parent / x).is_dir()]) == 1:
                return found
    return []


def training_paths(patterns: list[Path]) -> list[Path]:
    """What is named as the patterns are, but for training, with all its shards. Each must have some."""
    # A list of a thousand shards needs one search.
    shapes = {(each.parent, is_held_out(each.name), *_around_word(each.name)): each for each in patterns}
    twins = [_twins(pattern) for pattern in shapes.values()]
    found = {twin for each in twins for twin in each} if all(twins) else set()
    return sorted(found, key=lambda path: natural(str(path)))


def _twins(pattern: Path) -> list[Path]:
    for above in pattern.parents[:_DEPTH]:
        names = pattern.relative_to(above).parts
        if (word := _last_word(names[0])) is None:
            continue
        if word["train"]:
            break
        found = [above] if above.exists() else list(map(Path, glob.glob(str(above))))  # noqa: PTH207
        for name in names:
            found = [folder / each for folder in found for each in _alike(folder, name)]
        if found:
            return found
    return []


def _alike(folder: Path, name: str) -> list[str]:
    """What in `folder` is named like `name`, with a word for training in place of its own."""
    held_out, wild = is_held_out(name), _WILD.search(name)
    if not held_out and not wild and not _numbers(name):  # The folder may hold a million images.
        return [name] if os.path.exists(folder / name) else []  # noqa: PTH110 (a Path's raises if forbidden)
    before, after = _around_word(name)
    before, ends = re.sub(r"\{.*?\}", "*", before), {}
    for each in _names_in(folder):
        word, (start, end) = _last_word(each), _around_word(each)
        fits = (word and word["train"]) if held_out else not is_held_out(each)
        if fits and (start == before or fnmatchcase(start, before)):
            ends[each] = end
    found = [each for each, end in ends.items() if fnmatchcase(end, after)]
    if held_out:
        # `test_public.csv` has `train.csv`, and `trainval.txt` counts only without a `train.txt`.
        found = found or [each for each, end in ends.items() if end == Path(name).suffix[1:].lower()]
        found = [each for each in found if "trainval" not in each.lower()] or found
    # Shards count up. `train_100` beside `train_10` is another data set.
    same = [each for each in found if _numbers(each) == _numbers(name)]
    series = any(_follows(_numbers(each), _numbers(name)) for each in found)
    return same if same and not series and not wild else found


def _around_word(name: str) -> tuple[str, str]:
    """What is before the word for a part, and the rest without its serial number."""
    word = _last_word(name)
    start, end = word.span() if word else (0, 0)
    return name[:start], _SERIAL.sub("", name[end:].lower())


def _last_word(name: str) -> re.Match[str] | None:
    return max(_WORD.finditer(name), key=re.Match.start, default=None)


def _numbers(name: str) -> list[int]:
    return list(map(int, re.findall("[0-9]+", name)))


def _follows(ours: list[int], theirs: list[int]) -> bool:
    return len(ours) == len(theirs) and sum(abs(a - b) for a, b in zip(ours, theirs, strict=True)) == 1


def _names_in(folder: Path) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if name[0] != "."]  # noqa: PTH208
    except (PermissionError, FileNotFoundError, NotADirectoryError):
        return []
