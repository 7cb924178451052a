"""The labels of validation and test data, which take the numbering of the training data beside them."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ...store._internal import once_per_job
from .._data._columns import Columns, Indices
from .._data._named import Fields
from .._data._reader import Field, Reader, listed, name_of, quoted
from ._class_numbers import class_number
from ._files import head_of
from ._image_files import ImageReader, class_folders
from ._many import Wrapper, with_classes
from ._splits import is_held_out, training_folder, training_name, training_paths
from ._tables import is_csv, is_image_list, lists_images, open_annotations
from ._tar import is_tar

_log = logging.getLogger("headrace.stages")

_NO_CLASS = re.compile(r"(jpe?g_?)?(images?|imgs?)|data|files|photos|all|unknown|unlabell?ed", re.I)

#: Opens files with the options of the held-out data.
Opener: TypeAlias = Callable[[Sequence[Path], Fields], Reader]


def with_real_labels(path: Path | str, reader: Reader, fields: Fields | None) -> Reader:
    """A held-out folder whose one folder is no class, as in `val/images`, has its labels in a list."""
    if isinstance(path, str) or not _is_folders(path, reader) or len(ours := _classes(reader)) != 1:
        return reader
    folder, (only,) = _absolute(path), ours
    if not is_held_out(folder.name):
        return reader
    theirs = _folder_classes(training_folder(folder), reader)
    if only in theirs or not (theirs or _NO_CLASS.fullmatch(only) or is_held_out(only)):
        return reader
    files = [file for file in folder.iterdir() if file.name[0] != "." and file.is_file()]
    tables = [file for file in files if lists_images(file, head_of(file))]
    if len(tables) == 1:
        annotated = open_annotations(tables[0], fields, folder / only)
        if "labels" in annotated.fields and len(annotated) == len(reader):
            return annotated
    raise ValueError(
        f"all the images of {quoted(path)} are in the folder {only!r}, which is no class of the training "
        "data, so each would get the same wrong label. Open a list of their labels with "
        f"open_data(..., root={quoted(path / only)}), or confirm the class by listing it in classes=. "
        "For the images without labels, pass fields={'samples': 'samples'}."
    )


def with_training_classes(
    reader: Reader,
    patterns: Sequence[Any],
    matches: Sequence[Path | str],
    first: Reader,
    fields: Fields | None,
    open_: Opener,
) -> Reader:
    """`reader` joins the `matches` of `patterns`, from `first` on. Its own classes are numbered last."""
    paths = [path for path in matches if isinstance(path, Path)]
    if len(paths) < len(matches) or not ((ours := _classes(reader)) or _has_numerals(paths[0], reader)):
        return reader
    places = list(map(_absolute, patterns))
    folder = training_folder(places[0]) if len(places) == 1 else []
    of_folders, twins = _is_folders(paths[0], first), training_paths(places)
    if of_folders:
        training = folder or twins
        theirs = _folder_classes(training, reader)
    else:
        training = [twin for twin in twins if twin.is_dir() == paths[0].is_dir()]
        name = str((fields or {}).get("labels", "labels"))
        if not ours:
            return _as_names(reader, paths, training, folder, name, open_)
        stored = _stored_labels(paths, training, name, open_)
        theirs = (stored and stored.classes) or ()
        if _is_numbers(stored) and _numerals(ours) and (words := {*ours} - {*_numerals(ours).values()}):
            raise ValueError(
                f"{name_of(reader)} has names among its numbers, such as {min(words)!r}, so all its labels "
                "would be numbered anew, unlike the training data's. Correct them, or give both one classes=."
            )
        # The folders in `train` may be anything.
        if not training and not theirs and not set(ours).isdisjoint(found := _folder_classes(folder, reader)):
            training, theirs = folder, found
    own = sorted(set(ours).difference(theirs))
    related = len(own) < len(ours)
    if own and theirs:
        _log.warning(
            "%s has the classes %s, which the training data in %s lacks. %s",
            *(name_of(reader), listed(own), quoted((training or paths)[0])),
            "They are numbered after its classes." if related else "The two are numbered separately.",
        )
    if not related or (*theirs, *own) == ours:
        return reader
    numbered = with_classes(reader, (*theirs, *own))
    earlier = (
        () if of_folders and folder else (f"classes=[{listed(ours)}] numbers labels as version 0.1 did",)
    )
    numbered.earlier_reading = (*reader.earlier_reading, *earlier)
    return numbered


def _as_names(
    reader: Reader, paths: list[Path], training: list[Path], folder: list[Path], name: str, open_: Opener
) -> Reader:
    """Numbers in text are names, if the training data's classes have those names."""
    theirs = () if training else _folder_classes(folder, reader)
    with suppress(ValueError):  # Numbers need no training data. One file tells whether it has names.
        if (stored := _stored_labels(paths, training[:1], name, open_)) and stored.classes:
            theirs = _classes(open_(training, {"labels": name})) if training[1:] else stored.classes
    if not (numerals := _numerals(theirs)):
        return reader
    labels = open_(paths, {"labels": name})
    ours = set(np.unique(labels.read(np.arange(len(labels)))["labels"]).tolist())
    places = {number: theirs.index(numerals[number]) for number in ours.intersection(numerals)}
    changed = any(number != place for number, place in places.items())
    if not (places and (training or changed)):
        return reader
    width = max((len(name) for name in numerals.values() if name.startswith("0")), default=1)
    padding = f".zfill({width})" * (width > 1 and is_tar(paths[0], head_of(paths[0])))
    keeping = f"classes=[str(n){padding} for n in range({max(ours) + 1})]"
    if len(places) < len(ours) or not training:  # The folders in `train` may be anything.
        raise ValueError(
            f"the labels of {name_of(reader)} ({listed(map(str, sorted(ours)))}) may be names of the "
            f"training data's classes ({listed(theirs)}) or their numbers, which differ. If they are names, "
            f"list those classes and any others in classes=. To keep the numbers, pass {keeping}."
        )
    named = _Named(reader, places, theirs)
    named.earlier_reading += (f"{keeping} numbers labels as version 0.1 did",) * changed
    return named


class _Named(Wrapper):
    def __init__(self, reader: Reader, places: dict[int, int], classes: tuple[str, ...]) -> None:
        super().__init__(reader)
        self.fields = {**reader.fields, "labels": Field((), np.dtype(np.int64), classes)}
        self._places = places

    def read_stored(self, indices: Indices) -> Columns:
        columns = self._reader.read_stored(indices)
        return columns | {"labels": np.array([self._places[x] for x in columns["labels"]], np.int64)}


def _has_numerals(path: Path, reader: Reader) -> bool:
    """Whether its labels are numbers only by their looks."""
    if not (_is_numbers(reader.fields.get("labels")) and path.is_file()):
        return False
    return is_csv(path, head := head_of(path)) or is_image_list(path, head) or is_tar(path, head)


def _is_numbers(labels: Field | None) -> bool:
    return labels is not None and labels.dtype.kind in "iu" and not (labels.shape or labels.classes)


def _numerals(classes: Sequence[str]) -> dict[int, str]:
    return {number: name for name in classes if (number := class_number(name)) is not None}


def _stored_labels(paths: list[Path], training: list[Path], name: str, open_: Opener) -> Field | None:
    """The array `name` in the training files, or `y_train` for `y_test`, there or in `paths`."""
    names = [training_name(name)] * is_held_out(name) + [name] * bool(training)
    for each in names:
        try:
            return open_(training or paths, {"labels": each}).fields.get("labels")
        except (ValueError, TypeError, OSError) as error:
            if training and "has no array named" not in str(error):
                raise ValueError(
                    f"{quoted(paths[0])} takes its numbering of classes from {quoted(training[0])}, which "
                    f"does not open in the same way: {error} Or give the numbering, as in "
                    "classes=train.fields['labels'].classes."
                ) from error
    return None


def _folder_classes(folders: list[Path], like: Reader) -> tuple[str, ...]:
    found = (once_per_job(class_folders, folder, not like.encodes) for folder in folders)
    return tuple(sorted(set().union(*found)))


def _is_folders(path: Path, reader: Reader) -> bool:
    return isinstance(reader, ImageReader) and path.is_dir()


def _classes(reader: Reader) -> tuple[str, ...]:
    return (reader.fields["labels"].classes or ()) if "labels" in reader.fields else ()


def _absolute(pattern: Any) -> Path:
    return Path(os.path.abspath(Path(os.fsdecode(pattern)).expanduser()))  # noqa: PTH100 (links keep their names)
