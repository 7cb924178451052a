"""Images and their masks, matched by name: `images/7.jpg` with `masks/7.png` or `masks/7_mask.png`."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ..._data._reader import listed, quoted
from ._arrays import axes_of
from ._reader import Listing, Paths, Sources
from ._walk import SPLIT, by_name, files_in, files_under, has_samples, is_array_file, is_image_file

_log = logging.getLogger("headrace.stages")

_IMAGES = r"jpegimages|leftimg8bit|images?|imgs?|rgb|photos?|pictures?|inputs?|frames?|scans?|volumes?"
_MASKS = (
    r"segmentationclass|segmentations?|segs?|masks?|labels?|annotations?|annot?s?|anns?|gtfine|gt|"
    r"ground[-_ ]?truths?|targets?|trimaps?|depths?"
)
#: A folder's name, such as `masks`, `train_masks`, `trainannot`, `ann_dir` or `labelsTr`.
_FOLDER = re.compile(
    rf"(|.*[-_ ]|train|val|test)(?:(?P<images>{_IMAGES})|{_MASKS})(?:[-_ ]?dir)?(|[-_ ].*|tr|ts)",
    re.IGNORECASE,
)
_WORD = rf"(?:{_IMAGES}|{_MASKS}|sat|labelids)"
#: What the names of partners differ by. nnU-Net ends an image's with `_0000`, and CamVid a mask's with `_L`.
_AFFIXES = re.compile(
    rf"(?:(?<=/)|^)(?:{_WORD}(?![a-z])[-_. ]*)+|(?:[-_. ]*(?<![a-z]){_WORD}|_l|(?<=[0-9])_0000)+$"
)
_MARK = "(?:mask|seg|segmentation|label|gt|anno|annotation)"
_MASK_FILE = re.compile(rf"^{_MARK}(?![a-z])|[-_.]{_MARK}\.", re.IGNORECASE)
#: Classes such as `target` and `clutter`, or `mask` and `unmasked`.
_CLASS = re.compile(r"target|(?:no[nt]?|un|without)[-_ ]?(?:mask|label)", re.IGNORECASE)
_OF_SEQUENCE = re.compile(rf"([0-9]+)[-_ ](?:{_MASKS})", re.IGNORECASE)
_EXTENSION = re.compile(r"(?:\.nii)?\.\w+$", re.IGNORECASE)
#: Among more folders than this, `photos` and `masks` are classes.
_MOST_FOLDERS = 8
_NAMES_SEEN = 300
_OTHER_LAYOUTS = (
    "To choose the pairs yourself, list their paths in a CSV file with the columns samples and labels. "
    "If the folders are classes, list them in classes=."
)


class Pair(NamedTuple):
    images: Path
    #: One or more, such as `masks` and `depth`.
    targets: tuple[Path, ...]


def _role(name: str) -> tuple[bool, str] | None:
    """Whether a folder of this name holds images and not targets, and the part of the data that it holds."""
    if match := _FOLDER.fullmatch(name):
        return bool(match["images"]), re.sub("[-_ ]", "", match[1] + match[3]).lower()
    return (True, re.sub("[-_ ]", "", name).lower()) if SPLIT.fullmatch(name) else None


def pairs_in(root: Path, below: str = "") -> list[Pair]:
    """The folders of images in `root` that have folders of targets beside them, or their parts `below`."""
    names = [entry.name for entry in by_name(root) if entry.is_dir()]
    roles = {name: role for name in names if (role := _role(name))}
    if len(names) - len(roles) > _MOST_FOLDERS or all(is_images for is_images, _ in roles.values()):
        return []
    roles = {
        name: role
        for name, role in roles.items()
        if (root / name / below).is_dir() and has_samples(root / name / below)
    }
    pairs = [
        Pair(root / name / below, tuple(root / x / below for x, y in roles.items() if y == (False, part)))
        for name, (is_images, part) in roles.items()
        if is_images
    ]
    return [pair for pair in pairs if pair.targets]


def _pairs_by_files(root: Path) -> list[Pair]:
    """Where only the targets' folder has a usual name, as in `Original` and `Ground Truth`."""
    folders = [root / entry.name for entry in by_name(root) if entry.is_dir()]
    _refuse_sequences(folders)
    targets = [x for x in folders if (role := _role(x.name)) and not role[0]]
    if not targets or len(folders) > _MOST_FOLDERS or any(_CLASS.search(x.name) for x in folders):
        return []
    others = {x: _first_keys(x) for x in folders if x not in targets}
    # The classes `mask` and `hat` may number their photographs alike.
    masks = {x: _first_keys(x, without=(".jpg", ".jpeg")) for x in targets}
    found = {x: tuple(y for y in masks if 2 * len(others[x] & masks[y]) > len(masks[y])) for x in others}
    if len(pairs := [Pair(*each) for each in found.items() if each[1]]) > 1:
        raise ValueError(
            f"{listed(pair.images.name for pair in pairs)} in {quoted(root)} each have masks in "
            f"{listed(sorted({x.name for pair in pairs for x in pair.targets}))}, which would be taken for "
            f"images of a class. {_OTHER_LAYOUTS}"
        )
    return pairs


def _refuse_sequences(folders: list[Path]) -> None:
    """As in the Cell Tracking Challenge, where `01_GT` has several kinds of mask, for some frames of `01`."""
    for masks in folders:
        if (
            not (own := _OF_SEQUENCE.fullmatch(masks.name))
            or (images := masks.parent / own[1]) not in folders
        ):
            continue
        if len(folders) > 2 or _first_keys(images).isdisjoint(_first_keys(masks)):
            raise ValueError(
                f"{quoted(masks)} holds masks for {images.name!r}, and both would be taken for classes. For "
                f"the images alone, open {quoted(images)}. {_OTHER_LAYOUTS}"
            )


def _first_keys(folder: Path, without: tuple[str, ...] = ()) -> set[str]:
    files = islice(files_under(folder, ordered=True), _NAMES_SEEN)
    names = (x.name for x in files if is_array_file(x) or is_image_file(x))
    return {_key(name) for name in names if not name.lower().endswith(without)}


def find_pair(root: Path) -> Pair | None:
    """The folders that opening `root` stands for: it holds them, or it is one part of a data set's images."""
    if pairs := pairs_in(root) or _pairs_by_files(root):
        inside = [entry.name for entry in by_name(pairs[0].images) if entry.is_dir()]
        splits = [pairs[0].images / name for name in inside if SPLIT.fullmatch(name)]
        if len(parts := [pair.images for pair in pairs] if len(pairs) > 1 else splits) > 1:
            raise ValueError(
                f"{quoted(root)} holds images and masks in several parts "
                f"({listed(str(part.relative_to(root)) for part in parts)}), which would be mixed. Open one "
                f"part's images, such as {quoted(parts[0])}; their masks are found with them."
            )
        used = {folder.name for folder in (pairs[0].images, *pairs[0].targets)}
        if rest := [
            x.name for x in by_name(root) if x.is_dir() and x.name not in used and has_samples(x.path)
        ]:
            _log.warning(
                "%s: only %s are read, and %s left out", quoted(root), listed(sorted(used)), listed(rest)
            )
        return pairs[0]
    role, is_split = _role(root.name), SPLIT.fullmatch(root.name)
    if role is None or not (role[0] and role[1]):
        return None
    try:
        if is_split and _FOLDER.fullmatch(root.parent.name):
            pairs = pairs_in(root.parent.parent, root.name)
        # A `train` with folders in it has classes, whatever lies beside it.
        if _FOLDER.fullmatch(root.name) or not any(entry.is_dir() for entry in by_name(root)):
            pairs += pairs_in(root.parent)
    except PermissionError:
        return None
    return next((pair for pair in pairs if pair.images == root), None)


def list_pair(sources: Sources, pair: Pair, wanted: frozenset[str] | None) -> Listing:
    """Each folder of targets is a variable of its name, and `labels` or `responses` if it alone could be."""
    images = files_in(pair.images, sources)
    named = {os.path.relpath(x, os.path.commonpath([x, pair.images])).split("/")[0]: x for x in pair.targets}
    roles = {name: "responses" if "depth" in name.lower() else "labels" for name in named}
    counts = Counter(roles.values())
    usual = dict(sorted((role if counts[role] == 1 else name, named[name]) for name, role in roles.items()))
    chosen = usual if wanted is None else {x: y for x, y in (named | usual).items() if x in wanted}
    if wanted and (unknown := sorted(wanted - {"samples", *chosen})):
        raise ValueError(
            f"{quoted(pair.images)} has no {listed(unknown)} beside it. Choose among "
            f"{listed(['samples', *usual | named])} with fields=."
        )
    targets = {name: _matched(images, files_in(folder, sources)) for name, folder in chosen.items()}
    return Listing(images, targets=targets)


def side_by_side(paths: Paths) -> Listing | None:
    """The pairs, if masks lie among the images, as `7_mask.png` or `mask_7.png` beside `7.png`."""
    ends = [paths[at].name for at in {*range(len(paths))[:_NAMES_SEEN], *range(len(paths))[-_NAMES_SEEN:]}]
    if 3 * sum(bool(_MASK_FILE.search(name)) for name in ends) < len(ends):
        return None
    names = list(paths.relative())
    masks = [name for name in names if _MASK_FILE.search(name.rpartition("/")[2])]
    images = sorted(set(names).difference(masks))
    # A class may be named `with_mask`, and its files after it.
    if 2 * len({*map(_key, masks)} & {*map(_key, images)}) <= len(masks):
        return None
    own = Paths(paths.root, images)
    return Listing(own, targets={"labels": _matched(own, Paths(paths.root, masks))})


def _stem(name: str) -> str:
    return _EXTENSION.sub("", name)


def _key(name: str) -> str:
    return _AFFIXES.sub("", _stem(name).lower())


def _matched(images: Paths, targets: Paths) -> Listing:
    """The targets in the order of their images."""
    ours, theirs = list(images.relative()), list(targets.relative())
    inner = {name.rpartition("/")[0] for name in theirs}
    if len(inner) == 1 and not any("/" in name for name in ours):  # as in `annotations/trimaps`
        theirs = [name.rpartition("/")[2] for name in theirs]
        targets = Paths(targets.root / inner.pop(), theirs)
    key = _stem if {*map(_stem, ours)} == {*map(_stem, theirs)} else _key
    by_image, by_target = _by_key(images, ours, map(key, ours)), _by_key(targets, theirs, map(key, theirs))
    for paths, own, others, elsewhere in [
        (images, by_image, by_target, targets.root),
        (targets, by_target, by_image, images.root),
    ]:
        if alone := [name for each, name in own.items() if each not in others]:
            raise ValueError(
                f"{quoted(paths.root / alone[0])} has no partner of its name in {quoted(elsewhere)} "
                f"({len(alone):,} of {len(own):,} files have none), so images and masks do not make pairs. "
                f"Add the partner or remove the file. {_OTHER_LAYOUTS}"
            )
    matched = Paths(targets.root, (by_target[each] for each in by_image))
    for image, target in zip(images, matched, strict=True) if axes_of(images[0]) else ():
        if len(axes := {axes_of(image), axes_of(target)} - {None}) > 1:
            raise ValueError(
                f"the axes of {quoted(image)} and {quoted(target)} point different ways "
                f"({listed(sorted(map(str, axes)))}), so the mask would not lie on its image. Save both "
                "through nibabel.as_closest_canonical."
            )
    return Listing(matched)


def _by_key(paths: Paths, names: Sequence[str], keys: Iterable[str]) -> Mapping[str, str]:
    found: dict[str, str] = {}
    for name, key in zip(names, keys, strict=True):
        if found.setdefault(key, name) != name:
            raise ValueError(
                f"{found[key]!r} and {name!r} in {quoted(paths.root)} would have the same partner among the "
                "images and masks. Rename or remove one."
            )
    return found
