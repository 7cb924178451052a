"""MATLAB's files. scipy reads those up to version 7 and h5py those of 7.3, and both get one meaning here.

Shapes and axes are in MATLAB's order, which is the reverse of HDF5's. Every array has at least two axes.
"""

import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...store._internal import usable_memory
from .._data._axes import Dimension, Turned, axis_of
from .._data._columns import Array, Indices, native
from .._data._extras import require
from .._data._memory import ListVariable
from .._data._named import Fields, NamedReader, check_present, wanted_names
from .._data._reader import Reader, listed, quoted
from .._data._variable import ArrayVariable, Derived, Variable
from ._files import as_damage, head_of
from ._hdf5 import File, catalog, is_hdf5, open_hdf5, stored_rows

Shape: TypeAlias = tuple[int, ...]

_HEADER = re.compile(rb"MATLAB \d\.\d MAT-file|.{124}(\0[\1\2]IM|[\1\2]\0MI)", re.DOTALL)
_NUMBERS = re.compile(r"double|single|u?int\d+|logical")
_CHOOSE = "Give the axis that counts them, as dimension=0 for the rows or dimension=-1 for the last."


class _OnDisk(NamedTuple):
    """Numbers that stay in a file of version 7.3."""

    shape: Shape
    #: Given the axis that counts samples.
    rows: Callable[[int], Variable]


class _Unread(NamedTuple):
    kind: str
    remedy: str = "Save it as numbers or text, as with table2array, cellstr or double"


_SPARSE = _Unread("a sparse matrix", "Save it with full()")
_NESTED = _Unread(
    "a cell or struct array other than one of texts, or a vector of arrays of one class",
    "Save each part as a variable of its own",
)
#: An array holds numbers or text. One of objects is a vector of cells, each with an array of numbers.
_Value: TypeAlias = Array | _OnDisk | _Unread


def is_matlab(path: Path, head: bytes) -> bool:
    is_version_4 = path.suffix.lower() == ".mat" and 0 in head[:4] and not is_hdf5(path, head)
    return is_version_4 or bool(_HEADER.match(head))


def open_matlab(
    path: Path,
    fields: Fields | None,
    *,
    dimension: Dimension = None,
    group: str = "/",
    as_hdf5: bool = False,
    samples: str | None = None,
) -> Reader:
    is_hdf = is_hdf5(path, head_of(path))
    if is_hdf and (as_hdf5 or not _has_classes(File.of(path))):
        return open_hdf5(path, fields, group=group, samples=samples, dimension=dimension)
    if as_hdf5 and not is_hdf:
        raise ValueError(f"{quoted(path)} is older than MATLAB's version 7.3, so no HDF5. Leave out as_hdf5.")
    if samples is not None:
        raise ValueError(
            f"samples={samples!r} is for HDF5, and needs as_hdf5=True in a MATLAB file. {_CHOOSE}"
        )
    if not is_hdf:
        return _reader(quoted(path), _within(dict(_loaded(path, fields, group)), group), fields, dimension)
    with (file := File.of(path)).opened() as root:
        return _reader(file.source, _within(dict(_listed(file, root)), group), fields, dimension, True)


def _within(values: Mapping[str, Callable[[], _Value]], group: str) -> Mapping[str, Callable[[], _Value]]:
    prefix = f"{group.strip('/')}/".lstrip("/")
    inside = {name[len(prefix) :]: x for name, x in values.items() if name.startswith(prefix)}
    if prefix and not inside:
        raise ValueError(f"group={group!r} names no struct in this file, which holds {listed(values)}.")
    return inside


def _reader(
    source: str,
    values: Mapping[str, Callable[[], _Value]],
    fields: Fields | None,
    dimension: Dimension,
    is_hdf: bool = False,
) -> Reader:
    wanted = [] if fields is None else wanted_names(fields)
    paths = {name: name.strip("/").replace(".", "/") for name in wanted}
    check_present(source, [name for name, path in paths.items() if path not in values], values)
    used: dict[str, Array | _OnDisk] = {}
    for name in paths or values:
        value = values[paths.get(name, name)]()
        if isinstance(value, _Unread):
            raise TypeError(
                f"{name!r} in {source} is {value.kind}, which cannot be a field. {value.remedy}, "
                "or leave it out with open_data(..., fields=...)."
            )
        used[name] = value
    if fields is None:  # Single values describe the whole file.
        used = {name: value for name, value in used.items() if math.prod(value.shape) > 1} or used
    axes = _sample_axes(source, {name: value.shape for name, value in used.items()}, dimension)
    reader = NamedReader(source, {name: partial(_rows, used[name], axes[name]) for name in used}, fields)
    is_as_stored = all(
        isinstance(value, _OnDisk) and len(value.shape) == 2 and 1 not in value.shape and axes[name] == 1
        for name, value in used.items()
    )
    if is_hdf and not (is_as_stored and all(x.dtype.kind in "iuf" for x in reader.fields.values())):
        reader.earlier_reading = ("as_hdf5=True reads MATLAB's files as version 0.1 did",)
    return reader


# Which axis counts samples.


def _sample_axes(source: str, shapes: Mapping[str, Shape], dimension: Dimension) -> dict[str, int]:
    sizes = ", ".join(f"{name!r} is {'x'.join(map(str, shape))}" for name, shape in shapes.items())
    if empty := [name for name, shape in shapes.items() if 0 in shape]:
        raise ValueError(
            f"{empty[0]!r} in {source} is empty, so it has no samples. Leave it out with fields=."
        )
    if not shapes:
        return {}
    choices = {name: _ends(shape, (1, 1) in shapes.values()) for name, shape in shapes.items()}
    counts = set.intersection(*({shapes[name][axis] for axis in axes} for name, axes in choices.items()))
    given: dict[str, int] = {}
    if dimension is not None:
        matrices = {name: shape for name, shape in shapes.items() if not _is_vector(shape)} or shapes
        given = {name: axis_of(f"{name!r} in {source}", dimension, len(x)) for name, x in matrices.items()}
        counts = {shapes[name][axis] for name, axis in list(given.items())[:1]}
    elif len(counts) > 1:
        usual = {_usual_count(shape) for shape in shapes.values()}
        counts = counts & usual if len(usual) == 1 and None not in usual else counts
    found = {}
    for name, shape in shapes.items():
        found[name] = [axis for axis in choices[name] if shape[axis] in counts]
        if name in given and shape[given[name]] in counts:
            found[name] = [given[name]]
    if not all(found.values()):
        raise ValueError(
            f"the arrays in {source} differ in length ({sizes}), so they are not the same samples. Choose "
            "among them with fields=, and give any other axis that counts samples as dimension=, from 0."
        )
    if any(len(axes) > 1 for axes in found.values()):
        raise ValueError(f"the samples in {source} could lie along more than one axis: {sizes}. {_CHOOSE}")
    return {name: axes[0] for name, axes in found.items()}


def _is_vector(shape: Shape) -> bool:
    return len(shape) == 2 and 1 in shape


def _ends(shape: Shape, may_be_one_sample: bool) -> list[int]:
    """The axes that may count samples."""
    if _is_vector(shape) and (shape == (1, 1) or not may_be_one_sample):
        return [shape.index(max(shape))]
    return [0, len(shape) - 1]


def _usual_count(shape: Shape) -> int | None:
    """For what is evidently a table with a sample in each row, or images along the last axis."""
    if len(shape) == 2:
        return shape[0] if shape[0] > shape[1] else None
    is_images = shape[0] == shape[1] != shape[2] or (len(shape) == 4 and shape[2] in (1, 3) and shape[3] > 4)
    return shape[-1] if is_images else None


# Rows.


def _rows(value: Array | _OnDisk, axis: int) -> Variable:
    if isinstance(value, _OnDisk):
        return value.rows(axis)
    if value.dtype.hasobject:
        cells = _Cells(list(value.flat))
        return cells if None in cells.shape else ArrayVariable(np.stack(list(value.flat)))
    rows = np.moveaxis(value, axis, 0)
    return ArrayVariable(np.ascontiguousarray(rows[:, 0] if rows.shape[1:] == (1,) else rows))


class _Cells(ListVariable):
    def take(self, indices: Indices) -> list[Array]:
        return [cell.copy() for cell in super().take(indices)]


def _joined(cells: list[_Value], shape: Shape) -> _Value:
    """A cell array, or one field of a struct array, from its values in C order."""
    arrays = [cell for cell in cells if isinstance(cell, np.ndarray) and not cell.dtype.hasobject]
    if len(arrays) < len(cells):
        return _NESTED
    if all(cell.dtype.kind == "U" and cell.size == 1 for cell in arrays):
        return np.array([cell.item() for cell in arrays], str).reshape(shape)
    types = {cell.dtype for cell in arrays if cell.size} or {arrays[0].dtype}
    if len(types) > 1 or (dtype := types.pop()).kind == "U":
        return _NESTED
    if all(cell.size == 1 for cell in arrays):
        return np.array([cell.item() for cell in arrays], dtype).reshape(shape)
    if not _is_vector(shape):
        return _NESTED
    count, vector = max(cell.ndim for cell in arrays), np.empty(len(arrays), object)
    for place, cell in enumerate(arrays):  # MATLAB drops last axes of length 1.
        vector[place] = np.ascontiguousarray(cell.reshape(cell.shape + (1,) * (count - cell.ndim)), dtype)
    return vector.reshape(shape)


def _lines(texts: list[str]) -> Array:
    """The rows of a char array, without the spaces that make them equally long."""
    return np.array([text.rstrip(" ") for text in texts] if len(texts) > 1 else texts or [""], str)[:, None]


# Up to version 7.


def _loaded(path: Path, fields: Fields | None, group: str) -> Iterator[tuple[str, Callable[[], _Value]]]:
    scipy_io = require("scipy.io", extra="matlab")
    names = [] if fields is None else [f"{group}/{name}" for name in wanted_names(fields)]
    wanted = {re.split("[/.]", name.lstrip("/"))[0] for name in names}
    with as_damage(quoted(path), Exception):  # scipy gives damaged files many types of error.
        variables = _load(scipy_io, path, list(wanted) or None)
        if not wanted <= set(variables):  # The error lists them all.
            variables = _load(scipy_io, path, None)
    for name, value in variables.items():
        if isinstance(value, scipy_io.matlab.MatlabOpaque):  # scipy calls it "None".
            yield from _members(value.flat[0][0].decode(errors="replace"), value)
        elif not name.startswith("__"):
            yield from _members(name, value)


def _load(scipy_io: Any, path: Path, names: list[str] | None) -> dict[str, Any]:
    """MATLAB stores whole doubles as small integers. `mat_dtype` undoes that, but drops imaginary parts."""
    load = partial(scipy_io.loadmat, str(path), appendmat=False, variable_names=names)
    with warnings.catch_warnings(record=True, action="always") as said:
        variables: dict[str, Any] = load(mat_dtype=True)
        if any(warning.category is np.exceptions.ComplexWarning for warning in said):
            variables = {name: _with_complex(variables[name], stored) for name, stored in load().items()}
    if unread := [value for value in variables.values() if isinstance(value, str) and "Read error" in value]:
        raise ValueError(unread[0])
    return variables


def _with_complex(typed: Any, stored: Any) -> Any:
    if type(stored) is not np.ndarray:
        return typed
    for name in stored.dtype.names or ():
        _with_complex(typed[name], stored[name])
    for place in np.ndindex(stored.shape) if stored.dtype == object else ():
        typed[place] = _with_complex(typed[place], stored[place])
    return stored.astype(np.result_type(typed, np.complex64)) if stored.dtype.kind == "c" else typed


def _members(name: str, value: Any) -> Iterator[tuple[str, Callable[[], _Value]]]:
    if type(value) is not np.ndarray or not value.dtype.names:
        yield name, partial(_from_scipy, value)
        return
    for member in value.dtype.names:
        yield from _members(f"{name}/{member}", value[member].item() if value.size == 1 else value[member])


def _from_scipy(value: Any) -> _Value:
    if type(value) is not np.ndarray:
        return (
            _SPARSE if hasattr(value, "toarray") else _Unread("an object, such as a table or a string array")
        )
    if value.dtype.names:
        return _NESTED
    if value.dtype.hasobject:
        return _joined(list(map(_from_scipy, value.flat)), value.shape)
    if value.dtype.kind == "U":
        return _lines(value.tolist()) if value.ndim == 1 else _Unread("a char array of more than two axes")
    return native(value)


# Version 7.3.


def _has_classes(file: File) -> bool:
    """MATLAB gives each variable one. Without them, the header is only the note of another program."""
    with file.opened() as root:
        paths = (entry.path for entry in catalog(root, file.source)[0].values())
        return any(_class_of(root[path]) or _class_of(root[path].parent) for path in paths)


def _class_of(node: Any) -> str:
    name = node.attrs.get("MATLAB_class", "")
    return name.decode(errors="replace") if isinstance(name, bytes) else str(name)


def _listed(file: File, root: Any) -> Iterator[tuple[str, Callable[[], _Value]]]:
    for path in dict.fromkeys(entry.path for entry in catalog(root, file.source)[0].values()):
        # The parts of a sparse matrix or of an object are no variables.
        groups = map(str, PurePosixPath(path).parents[-2::-1])
        name = next((group for group in groups if _class_of(root[group]) not in ("struct", "")), path)
        yield name, partial(_from_hdf5, file, root[name])


def _from_hdf5(file: File, node: Any, *, in_cell: bool = False) -> _Value:
    kind, attributes = _class_of(node), node.attrs
    if "MATLAB_sparse" in attributes:
        return _SPARSE
    if "MATLAB_object_decode" in attributes or not hasattr(node, "shape"):
        return _Unread(f"an object of the class {kind!r}")
    if attributes.get("MATLAB_empty"):  # It holds its size in place of values.
        return _lines([]) if kind == "char" else np.zeros(node[()] if 0 in node[()] else (0, 0))
    shape = (*node.shape[::-1], 1, 1)[: max(node.ndim, 2)]
    if node.dtype.hasobject and kind in ("cell", ""):  # Without a class, it is a field of a struct array.
        return _NESTED if in_cell else _from_cells(file, node, shape)
    if kind == "char":
        if len(shape) > 2:
            return _Unread("a char array of more than two axes")
        code = f"utf-{8 * node.dtype.itemsize}-le".replace("8-le", "8")
        letters = node[()].T.reshape(shape).astype(node.dtype.newbyteorder("<"))
        return _lines([line.tobytes().decode(code, "replace") for line in letters])
    if not _NUMBERS.fullmatch(kind or "double") or (node.dtype.names or ("real", "imag")) != ("real", "imag"):
        return _Unread(f"an object of the class {kind!r}")
    if in_cell or node.ndim < 2:
        return _meant(np.asarray(node[()]), kind).T.reshape(shape)
    return _OnDisk(shape, partial(_Numbers, file, node))


def _from_cells(file: File, node: Any, shape: Shape) -> _Value:
    root = node.file
    cells = [root[reference] for reference in np.asarray(node[()]).T.flat]
    if (size := sum(getattr(cell, "nbytes", 0) for cell in cells)) > usable_memory():
        remedy = "Join its cells into one array, which is read in place"
        return _Unread(f"a cell or struct array of {size:,} bytes, more than this machine's memory", remedy)
    return _joined([_from_hdf5(file, cell, in_cell=True) for cell in cells], shape)


def _meant(stored: Array, kind: str) -> Array:
    if not stored.dtype.names:
        return stored != 0 if kind == "logical" else native(stored)
    values = stored["real"].astype(np.result_type(stored.dtype["real"], np.complex64))
    values.imag = stored["imag"]
    return values


class _Numbers(Derived):
    def __init__(self, file: File, node: Any, axis: int) -> None:
        last = node.ndim - 1
        super().__init__(Turned(stored_rows(file, node.name, node, last - axis), (0, *range(last, 0, -1))))
        self._kind = _class_of(node)
        self.dtype = _meant(np.empty(0, node.dtype), self._kind).dtype
        self.shape = self.shape[:1] if self.shape[1:] == (1,) else self.shape

    def take(self, indices: Indices) -> Array:
        rows = _meant(np.asarray(self._stored.take(indices)), self._kind)
        return rows[:, 0] if len(self.shape) == 1 else rows
