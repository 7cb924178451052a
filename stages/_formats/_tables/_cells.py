"""From a column of cells to numbers, booleans or text. Every cell is held to the column's type."""

import re
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._data._columns import Array, Column, Indices
from ._reader import TableColumn, first_true, row_name
from ._rows import SAMPLE_ROWS, Options, Rows
from ._spelling import ALSO_NAMES, ANY_NUMBER, DRESSED_NUMBER, GAPS, MINUS, NUMBER, OTHER_MARK, shown

_EXACT_IN_FLOAT = 2**53
_GROUPED = {
    ".": r".*,[0-9]{3}[.,].*",  # 1,234.5 or 1,234,567
    ",": r".*\.[0-9]{3}[.,].*",
}


class _Numbers(TableColumn):
    on_storage = False

    def __init__(self, values: Array) -> None:
        self.shape, self.dtype, self._values = values.shape, values.dtype, values

    def take(self, indices: Indices) -> Array:
        return self._values.take(indices)

    def first_missing(self) -> int | None:
        return first_true(np.isnan(self._values))


class _Text(TableColumn):
    on_storage = False

    def __init__(self, names: list[str], codes: Array, missing: Collection[str]) -> None:
        self.shape, self.dtype = codes.shape, np.dtype(str)
        self._names, self._codes, self._missing = names, codes, missing

    def take(self, indices: Indices) -> Column:
        return [self._names[code] for code in self._codes[indices].tolist()]

    def first_missing(self) -> int | None:
        return first_true(np.array([name in self._missing for name in self._names])[self._codes])


class _Cells:
    """A column as its distinct values, so that each is matched and parsed once. Masks are over those."""

    def __init__(self, rows: Rows, name: str, place: int, missing: Collection[str]) -> None:
        encoded = rows.column(place).dictionary_encode()
        self.rows, self.name = rows, name
        self.values, self.codes = encoded.dictionary, encoded.indices.to_numpy()
        self.present = ~_mask(pc.is_in(self.values, pa.array(list(missing), self.values.type)))

    def matching(self, pattern: str) -> Array:
        matches: Array = _mask(pc.match_substring_regex(self.values, f"^({pattern})$")) & self.present
        return matches

    def mostly(self, mask: Array) -> bool:
        """By cells or by distinct values: an unknown mark for gaps may fill most of a column of numbers."""
        counts = [(mask, self.present), (mask[self.codes], self.present[self.codes])]
        return bool(mask.any()) and any(2 * some.sum() >= every.sum() for some, every in counts)

    @cached_property
    def numbers(self) -> Array:
        return self.matching(ANY_NUMBER)

    @cached_property
    def fits(self) -> dict[str, Array]:
        """For each decimal mark, the values that are numbers under it."""
        return {mark: self.matching(pattern) for mark, pattern in NUMBER.items()}

    def needing(self, mark: str) -> Array:
        """The values that are numbers only under this decimal mark."""
        mask: Array = self.fits[mark] & ~self.fits[OTHER_MARK[mark]]
        return mask

    def first(self, mask: Array) -> tuple[int, str]:
        index = int(np.argmax(mask[self.codes]))
        return index, self.values[self.codes[index]].as_py()

    def describe(self, mask: Array) -> str:
        index, value = self.first(mask)
        place = f"{row_name(index, self.rows.lines)}, column {self.name!r} of {self.rows.source}"
        return f"{place} holds {shown(value)}"


class Converter:
    """Gives each column its type. It sees all of them, since one may settle another's decimal mark."""

    def __init__(self, rows: Rows, places: Mapping[str, int], options: Options, missing: set[str]) -> None:
        self._rows, self._places, self._options, self._missing = rows, places, options, missing

    def column(self, name: str) -> TableColumn:
        cells = self._cells(name)
        if name not in self._options.text:
            if (plain := self._plain_numbers(cells)) is not None:
                return _Numbers(plain[cells.codes])
            if cells.mostly(cells.numbers) or not cells.present.any():
                return _Numbers(self._numbers(cells)[cells.codes])
            if cells.mostly(truths := cells.matching("(?i:true|false)")):
                self._refuse_words(cells, truths, "true or false")
                values = cells.matching("(?i:true)")
                values = values if cells.present.all() else np.where(cells.present, values, np.nan)
                return _Numbers(values[cells.codes])
            if cells.mostly((dressed := cells.matching(DRESSED_NUMBER)) | cells.numbers):
                raise ValueError(
                    f"{cells.describe(dressed)}, a number with a unit or sign that cannot be read, so the "
                    f"column would be text. Save it as plain numbers, or pass {self._as_text(name)}."
                )
        given = self._options.missing is not None
        missing = self._missing if given else self._missing.difference(ALSO_NAMES)
        return _Text(cells.values.to_pylist(), cells.codes, missing)

    def _plain_numbers(self, cells: _Cells) -> Array | None:
        """A short cut for the commonest columns: small integers, or floats that need their points."""
        if not cells.present.all():
            return None
        if cells.matching("-?[0-9]{1,18}").all():
            return np.asarray(cells.values.cast(pa.int64()))
        if self._options.decimal == "," or not cells.matching(r"-?[0-9]+(\.[0-9]+)?(e[-+]?[0-9]+)?").all():
            return None
        needs_point = re.compile(r".*\.([0-9]{1,2}|[0-9]{4,})")
        if any(map(needs_point.fullmatch, cells.values[:SAMPLE_ROWS].to_pylist())):
            return np.asarray(cells.values.cast(pa.float64()))
        return None

    def _cells(self, name: str) -> _Cells:
        return _Cells(self._rows, name, self._places[name], self._missing)

    def _as_text(self, name: str) -> str:
        return f"text={[*self._options.text, name]} to read the column as text"

    def _refuse_words(self, cells: _Cells, good: Array, kind: str) -> None:
        if not (bad := cells.present & ~good).any():
            return
        index, value = cells.first(bad)
        used = [] if self._options.missing is None else self._options.missing
        if self._options.missing is None:
            for name in self._places:
                other = self._cells(name)
                used += other.values.filter(~other.present).to_pylist()
        raise ValueError(
            f"{cells.describe(bad)}, but the column's other values are mostly {kind}. Correct it, or pass "
            f"missing={sorted({*used, value[:60]} - {''})} if it marks a missing value, "
            f"{self._rows.skip_option(index)} if the row is no sample, or {self._as_text(cells.name)}."
        )

    def _numbers(self, cells: _Cells) -> Array:
        """The number for each distinct value."""
        self._refuse_words(cells, cells.numbers, "numbers")
        text = cells.values.filter(cells.present)
        whole = (cells.matching("-?[0-9]+") == cells.present).all()
        if not whole:
            mark = self._decimal_mark(cells)
            text = pc.replace_substring_regex(text, f"^[+]|[{GAPS}{OTHER_MARK[mark]}]", "")
            text = pc.replace_substring(pc.replace_substring(text, mark, "."), MINUS, "-")
            whole = pc.all(pc.match_substring_regex(text, "^-?[0-9]+$")).as_py()
        if whole and cells.present.all():
            for integer in (pa.int64(), pa.uint64()):
                try:
                    return np.asarray(text.cast(integer))
                except pa.ArrowInvalid:
                    continue
        values = np.full(len(cells.values), np.nan)
        values[cells.present] = text.cast(pa.float64())
        if whole and (large := np.abs(values) >= _EXACT_IN_FLOAT).any():
            cause = (
                "no 64-bit integer type holds the column" if cells.present.all() else "the column has gaps"
            )
            raise ValueError(
                f"{cells.describe(large)}, which would lose digits as a float, and {cause}. "
                f"Leave it out of fields, or pass {self._as_text(cells.name)}."
            )
        return values

    def _decimal_mark(self, cells: _Cells) -> str:
        if (mark := self._options.decimal) is not None:
            if (bad := cells.present & ~cells.fits[mark]).any():
                raise ValueError(
                    f"{cells.describe(bad)}, which is no number under decimal={mark!r}. "
                    "Correct the cell or the option."
                )
            return mark
        own = [mark for mark in NUMBER if cells.needing(mark).any()]
        if len(own) > 1:
            rare, common = sorted(own, key=lambda mark: int(cells.needing(mark)[cells.codes].sum()))
            raise ValueError(
                f"{cells.describe(cells.needing(rare))}, but the column also holds "
                f"{shown(cells.first(cells.needing(common))[1])}, so it mixes decimal points and commas. "
                f"Write them one way, or pass {self._as_text(cells.name)}."
            )
        either = cells.fits["."] & cells.fits[","]
        unclear = {mark: either & cells.matching(f".*[{mark}].*") for mark in NUMBER}
        if not any(mask.any() for mask in unclear.values()):
            return own[0] if own else "."
        marks = own or sorted(self._file_marks[0]) or ["."] * (self._rows.delimiter != ";")
        if len(marks) != 1:
            raise _ambiguous(cells, unclear["."] | unclear[","])
        (mark,) = marks
        if (groups := unclear[OTHER_MARK[mark]]).any():
            # Where commas separate cells and points mark decimals, "1,234" was quoted on purpose.
            usual = mark == "." == OTHER_MARK.get(self._rows.delimiter) and self._file_marks[0] == {"."}
            if not usual and mark not in self._file_marks[1]:
                raise _ambiguous(cells, groups)
        return mark

    @cached_property
    def _file_marks(self) -> tuple[set[str], set[str]]:
        """The decimal marks that some number in the file needs, and those seen with grouped thousands."""
        needed, grouped = set(), set()
        for name in self._places:
            cells = self._cells(name)
            if name in self._options.text or not cells.mostly(cells.numbers):
                continue
            for mark in NUMBER:
                if (mask := cells.needing(mark)).any():
                    needed.add(mark)
                    if (mask & cells.matching(_GROUPED[mark])).any():
                        grouped.add(mark)
        return needed, grouped


def _ambiguous(cells: _Cells, mask: Array) -> ValueError:
    value = cells.first(mask)[1]
    mark = "." if "." in value else ","
    return ValueError(
        f"{cells.describe(mask)}, which may mean {value.replace(mark, '.')} or {value.replace(mark, '')}. "
        f"Pass decimal={mark!r} for the first, or decimal={OTHER_MARK[mark]!r} for the second."
    )


def _mask(array: Any) -> Array:
    return np.asarray(array.to_numpy(zero_copy_only=False), bool)
