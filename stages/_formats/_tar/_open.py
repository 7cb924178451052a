"""Which members of an archive become which fields."""

import logging
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ..._data._named import Fields, NamedReader, wanted_names
from ..._data._reader import Reader, listed, quoted
from .._files import RUN_BYTES
from ._index import Index, kind_of
from ._members import IMAGE_EXTENSIONS, Member, member
from ._shard import Shard, open_shard

_log = logging.getLogger("headrace.stages")
#: More come from file names with dots, such as `cat.4812.jpg`, which would all be members of one sample.
_MOST_MEMBERS = 100


class _TarReader(NamedReader):
    def __init__(
        self, source: str, shard: Shard, names: dict[str, list[str]], fields: Fields, named: object
    ) -> None:
        self._shard = shard
        members = {x: cache(partial(member, source, shard, each, x == named)) for x, each in names.items()}
        super().__init__(source, members, fields)
        self.sample_bytes = max(1, sum(members[name]().mean_bytes for name in wanted_names(fields)))
        # A compressed archive is unpacked whole for any one sample, so one rank should own all of it.
        rows = len(self) if shard.index.unpacked_bytes else max(1, RUN_BYTES // self.sample_bytes)
        self.chunks = np.arange(0, len(self), rows, dtype=np.int64)
        self.whole_chunks = self.keeps_copy = bool(shard.index.unpacked_bytes)
        if shard.index.has_dotted_keys:
            self.earlier_reading = ("first_dot=True ends each key at its first dot, as version 0.1 did",)

    def first_files(self, field: str, count: int) -> list[Any]:
        """A few of a field's values, without unpacking a compressed archive."""
        variable = self._variables[field]
        return variable.first(count) if isinstance(variable, Member) else []

    def locate(self, index: int) -> str:
        return f"{self._shard.key(index)!r} in {self.source}"


def open_tar(
    path: Path, fields: Fields | None, *, first_dot: bool = False, classes: Sequence[str] | None = None
) -> Reader:
    """With `first_dot`, a key ends at its first dot, even where the archive shows that keys hold dots."""
    source, shard = quoted(path), open_shard(path, bool(first_dot))
    index = shard.index
    if not len(index.keys):
        raise ValueError(
            f"{source} holds no samples: in WebDataset shards, files are named KEY.EXTENSION, as in 0001.jpg "
            "and 0001.cls. For other archives, unpack them with tar -xf and open what they hold."
        )
    roles = _roles(index)
    names = roles | {extension: [extension] for extension in index.members if extension not in roles}
    if fields is None:
        fields = {name: name for name in _default_names(source, index, roles)}
    return _TarReader(source, shard, names, fields, fields.get("labels") if classes else None)


def _roles(index: Index) -> dict[str, list[str]]:
    """The extensions that `samples` and `labels` stand for, where that is clear."""
    images = [name for name in index.members if kind_of(name) in IMAGE_EXTENSIONS]
    arrays = [name for name in index.members if kind_of(name) == "npy"]
    roles = {}
    if images:
        # Some samples may have a JPEG and others a PNG.
        holders = np.concatenate([index.members[name].samples for name in images])
        if len(np.unique(holders)) == len(holders):
            roles["samples"] = images
    elif len(arrays) == 1:
        roles["samples"] = arrays
    if classes := [name for name in index.members if name.removesuffix(".gz") == "cls"]:
        roles["labels"] = classes[:1]
    return roles


def _default_names(source: str, index: Index, roles: dict[str, list[str]]) -> list[str]:
    """The members that at least half of the samples have."""
    taken = {extension for extensions in roles.values() for extension in extensions}
    names = roles | {extension: [extension] for extension in index.members if extension not in taken}
    counts = {name: sum(len(index.members[x].samples) for x in each) for name, each in names.items()}
    common = [name for name, count in counts.items() if 2 * count >= len(index.keys)]
    if not 0 < len(common) <= _MOST_MEMBERS or _is_class_folders(index, names, common):
        raise ValueError(
            f"{source} looks like an archive of folders or other files, not of WebDataset samples such as "
            "0001.jpg with 0001.cls, so its labels would be lost. Unpack it with tar -xf and open what it "
            f"holds, or choose among its members ({listed(names)}) with fields=."
        )
    if rare := [name for name in names if name not in common]:
        _log.warning("%s: most samples have no %s, so that is left out", source, listed(rare))
    return common


def _is_class_folders(index: Index, names: dict[str, list[str]], common: list[str]) -> bool:
    """Whether the fields are only images, in several folders, as in `cat/1.jpg` or `cat/cat.1.jpg`."""
    extensions = [extension for name in common for extension in names[name]]
    if not all(kind_of(extension) in IMAGE_EXTENSIONS for extension in extensions):
        return False
    keys = index.keys[np.unique(np.concatenate([index.members[x].samples for x in extensions]))]
    folders = len({key.rpartition(b"/")[0] for key in keys.tolist()})
    return folders > 1 and ("samples" in common or folders == len(keys))
