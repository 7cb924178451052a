"""The labels of validation and test data, which take the numbering of the training data beside them."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from ...store._internal import once_per_job
from .._data._named import Fields
from .._data._reader import Reader, listed, name_of, quoted
from ._files import head_of
from ._image_files import ImageReader, class_folders
from ._many import with_classes
from ._splits import is_held_out, training_folder, training_name, training_paths
from ._tables import lists_images, open_annotations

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
    if not (ours := _classes(reader)) or len(paths) < len(matches):
        return reader
    places = list(map(_absolute, patterns))
    folder = training_folder(places[0]) if len(places) == 1 else []
    of_folders, twins = _is_folders(paths[0], first), training_paths(places)
    if of_folders:
        training = folder or twins
        theirs = _folder_classes(training, reader)
    else:
        training = [twin for twin in twins if twin.is_dir() == paths[0].is_dir()]
        theirs = _stored_classes(paths, training, str((fields or {}).get("labels", "labels")), open_)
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


def _stored_classes(paths: list[Path], training: list[Path], name: str, open_: Opener) -> tuple[str, ...]:
    """Those of the array `name` in the training files, or of `y_train` for `y_test`, there or in `paths`."""
    names = [training_name(name)] * is_held_out(name) + [name] * bool(training)
    for each in names:
        try:
            return _classes(open_(training or paths, {"labels": each}))
        except (ValueError, TypeError, OSError) as error:
            if training and "has no array named" not in str(error):
                raise ValueError(
                    f"{quoted(paths[0])} takes its numbering of classes from {quoted(training[0])}, which "
                    f"does not open in the same way: {error} Or give the numbering, as in "
                    "classes=train.fields['labels'].classes."
                ) from error
    return ()


def _folder_classes(folders: list[Path], like: Reader) -> tuple[str, ...]:
    found = (once_per_job(class_folders, folder, not like.encodes) for folder in folders)
    return tuple(sorted(set().union(*found)))


def _is_folders(path: Path, reader: Reader) -> bool:
    return isinstance(reader, ImageReader) and path.is_dir()


def _classes(reader: Reader) -> tuple[str, ...]:
    return (reader.fields["labels"].classes or ()) if "labels" in reader.fields else ()


def _absolute(pattern: Any) -> Path:
    return Path(os.path.abspath(Path(os.fsdecode(pattern)).expanduser()))  # noqa: PTH100 (links keep their names)
