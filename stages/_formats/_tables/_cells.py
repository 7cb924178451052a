"""From a column of cells to numbers, booleans or text. Every cell is held to the column's type."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._data._columns import Array, Column, Indices
from ..._data._variable import ArrayVariable
from ._reader import TableColumn, first_true, row_name
from ._text import SAMPLE_ROWS, Grid, Options, Text, shown, side_by_side

#: Missing in any column. A dash is not here: accountants write it for zero.
_MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NULL", "null", "\\N", "?")
#: Missing only among numbers, since they make good names for classes.
_ALSO_NAMES = ("None", "na")
#: Spaces of several widths, and apostrophes: these can only separate thousands.
_GAPS = " \u00a0\u202f\u2009'\u2019"
_MINUS = "\u2212"
_SIGN = f"[-+{_MINUS}]?"
#: For each decimal mark, the other mark, which then separates thousands.
_OTHER = {".": ",", ",": "."}
#: The patterns suit both `re` and pyarrow's RE2.
_NUMBER = {
    mark: rf"{_SIGN}(([0-9]+([{mark}][0-9]*)?|[{mark}][0-9]+)([eE][-+]?[0-9]+)?"
    rf"|[1-9][0-9]{{0,2}}(([{other}][0-9]{{3}})+|([{_GAPS}][0-9]{{3}})+)([{mark}][0-9]*)?|(?i:inf|infinity))"
    for mark, other in _OTHER.items()
}
_ANY_NUMBER = f"({_NUMBER['.']}|{_NUMBER[',']})"
_A_NUMBER = re.compile(_ANY_NUMBER)
_UNIT = f"([{_GAPS}]?[-%$€£¥]|[{_GAPS}][A-Za-z°µ/]{{1,4}})"
#: A number with a currency, a unit or an accountant's minus.
_DRESSED = rf"{_SIGN}[$€£¥] ?{_ANY_NUMBER}|\({_ANY_NUMBER}\)|{_ANY_NUMBER}{_UNIT}"
#: What Arrow casts as it stands, or with its marks swapped.
_PLAIN = "-?[0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?"
_SWAP_MARKS = bytes.maketrans(b".,", b",.")
_EXACT_IN_FLOAT = 2**53
#: How many cells of a long column tell whether its texts repeat.
_SPREAD = 10_000


def missing_marks(options: Options) -> set[str]:
    return {"", *((*_MISSING, *_ALSO_NAMES) if options.missing is None else options.missing)}


def is_number(cell: str) -> bool:
    return _A_NUMBER.fullmatch(cell) is not None


def value_of(cell: str) -> float:
    """A cell that `is_number`, with a decimal point if that fits."""
    mark = "." if re.fullmatch(_NUMBER["."], cell) else ","
    return float(re.sub(f"[{_GAPS}{_OTHER[mark]}]", "", cell).replace(mark, ".").replace(_MINUS, "-"))


class _Numbers(ArrayVariable, TableColumn):
    def first_missing(self) -> int | None:
        return first_true(np.isnan(self._array))


class _Words(TableColumn):
    """Text in Arrow's buffers: each row's own, or a few `names` and each row's place among them."""

    on_storage = False

    def __init__(self, names: Any, codes: Array | None, missing: Collection[str]) -> None:
        self.shape, self.dtype = (len(names if codes is None else codes),), np.dtype(str)
        self._names, self._codes, self._missing = names, codes, missing

    def take(self, indices: Indices) -> Column:
        words: list[str] = self._names.take(
            indices if self._codes is None else self._codes[indices]
        ).to_pylist()
        return words

    def coded(self) -> tuple[list[str], Array]:
        if self._codes is not None:
            return self._names.to_pylist(), self._codes
        encoded = self._names.dictionary_encode()
        return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()

    def first_missing(self) -> int | None:
        gaps = np.asarray(_among(self._names, self._missing))
        return first_true(gaps if self._codes is None else gaps[self._codes]) if gaps.any() else None


def _among(cells: Any, marks: Collection[str]) -> Any:
    return pc.is_in(cells, pa.array(list(marks), cells.type))


def _trimmed(cells: Any) -> Any:
    """Exports from fixed-width records pad text with NUL."""
    return pc.utf8_trim_whitespace(pc.ascii_rtrim(cells, "\0")).cast(pa.large_string())


def _cast(values: Array, mark: str | None, whole: bool, cells: Any) -> None:
    """Fill `values`, or raise `ArrowInvalid`. With no decimal `mark`, only whole numbers will do."""
    if whole:  # Arrow would read `0x7` as 7.
        zeros = pc.and_(pc.starts_with(cells, "0"), pc.greater(pc.binary_length(cells), 2))
        if zeros.true_count and pc.match_substring_regex(cells, "^0[xX]").true_count:
            raise pa.ArrowInvalid("a hexadecimal number")
    kind = pa.int64() if values.dtype.kind == "i" or not mark else pa.float64()
    if kind == pa.float64() and mark == "," and len(cells):
        valid, offsets, data = cells.buffers()
        swapped = pa.py_buffer(data.to_pybytes().translate(_SWAP_MARKS))
        cells = pa.Array.from_buffers(cells.type, len(cells), [valid, offsets, swapped], -1, cells.offset)
    if cells.null_count and values.dtype.kind == "i":
        raise pa.ArrowInvalid("a gap")
    cells[:SAMPLE_ROWS].cast(kind)  # A cast that fails is slow, so a few cells go first.
    values[:] = cells.cast(kind).to_numpy(zero_copy_only=False)


class _Cells:
    """A column as its distinct values, so that each is matched and parsed once. Masks are over those."""

    def __init__(self, column: Any, missing: Collection[str]) -> None:
        chunks = side_by_side(lambda chunk: chunk.cast(pa.large_string()).dictionary_encode(), column.chunks)
        encoded = pa.chunked_array(chunks, pa.dictionary(pa.int32(), pa.large_string())).combine_chunks()
        self.values, self.codes = _trimmed(encoded.dictionary), encoded.indices.to_numpy()
        self.present: Array = ~np.asarray(_among(self.values, missing))

    def matching(self, pattern: str) -> Array:
        matches: Array = np.asarray(pc.match_substring_regex(self.values, f"^({pattern})$")) & self.present
        return matches

    def mostly(self, mask: Array) -> bool:
        """By cells or by distinct values: an unknown mark for gaps may fill most of a column of numbers."""
        return bool(mask.any()) and any(
            2 * mask[rows].sum() >= self.present[rows].sum() for rows in (slice(None), self.codes)
        )

    @cached_property
    def fits(self) -> dict[str, Array]:
        """For each decimal mark, the values that are numbers under it."""
        return {mark: self.matching(pattern) for mark, pattern in _NUMBER.items()}

    @property
    def numbers(self) -> Array:
        mask: Array = self.fits["."] | self.fits[","]
        return mask

    @cached_property
    def needing(self) -> dict[str, Array]:
        """For each decimal mark that some values need, those values."""
        masks = {mark: self.fits[mark] & ~self.fits[other] for mark, other in _OTHER.items()}
        return {mark: mask for mark, mask in masks.items() if mask.any()}

    def as_arrow_spells(self, mark: str) -> Any:
        """The values that are numbers under `mark`."""
        text = pc.replace_substring_regex(
            self.values.filter(self.fits[mark]), f"^[+]|[{_GAPS}{_OTHER[mark]}]", ""
        )
        return pc.replace_substring(pc.replace_substring(text, mark, "."), _MINUS, "-")

    def floats(self, mark: str) -> Array:
        """NaN for what is no number under `mark`."""
        values = np.full(len(self.values), np.nan)
        values[self.fits[mark]] = self.as_arrow_spells(mark).cast(pa.float64())
        return values

    def first(self, mask: Array) -> tuple[int, str]:
        index = int(np.argmax(mask[self.codes]))
        return index, self.values[self.codes[index]].as_py()


class Converter:
    """Gives each column its type. It sees all of them, since one may settle another's decimal mark."""

    def __init__(self, text: Text, grid: Grid, places: Mapping[str, int]) -> None:
        self._text, self._grid, self._places, self._options = text, grid, places, text.options
        self._missing = missing_marks(text.options)
        self._no_word = self._missing.difference(_ALSO_NAMES if self._options.missing is None else ())

    def column(self, name: str) -> TableColumn:
        column, as_text = self._grid.cells.column(self._places[name]), name in self._options.text
        if not as_text and (plain := self._plain_numbers(column)) is not None:
            return _Numbers(plain)
        if len(column) > _SPREAD:
            # Coding would take long and save nothing, where cells from all over the column hardly repeat.
            every = np.zeros(len(column), bool)
            every[:: len(column) // _SPREAD] = True
            some = _Cells(column.filter(every), self._missing)
            if 2 * len(some.values) > len(some.codes) and (
                as_text or not some.matching(f"{_ANY_NUMBER}|{_DRESSED}").any()
            ):
                return _Words(pa.concat_arrays(side_by_side(_trimmed, column.chunks)), None, self._no_word)
        cells = _Cells(column, self._missing)
        if as_text or (values := self._typed(name, cells)) is None:
            return _Words(cells.values, cells.codes, self._no_word)
        return _Numbers(values[cells.codes])

    def any_numbers(self, column: Any) -> Array:
        """The likeliest reading, with NaN for anything but a finite number. Nothing is refused."""
        if (values := self._plain_numbers(column)) is None:
            cells = _Cells(column, self._missing)
            mark = self._options.decimal or next(iter(cells.needing), self._usual_mark or ".")
            values = cells.floats(mark)[cells.codes]
        return np.where(np.isfinite(values), values, np.nan)

    def _plain_numbers(self, column: Any) -> Array | None:
        """A short cut for numbers that Arrow can cast. Anything else is left to `_typed`."""
        top = _Cells(column[:SAMPLE_ROWS], self._missing)
        if (top.matching(_PLAIN) != top.present).any():
            return None
        whole = bool((top.matching("-?[0-9]+") == top.present).all())
        mark = self._options.decimal or next(iter(top.needing), None) or self._usual_mark
        starts = np.cumsum([0, *map(len, column.chunks)])

        def fill(values: Array, number: int) -> None:
            cells = column.chunk(number)
            cast = partial(_cast, values[starts[number] : starts[number + 1]], mark, whole)
            # The user's marks for gaps may be numbers.
            if self._options.missing is None:
                with suppress(pa.ArrowInvalid):
                    return cast(cells)
            cells = pc.utf8_trim_whitespace(cells)
            return cast(pc.if_else(_among(cells, self._missing), None, cells))

        for kind in ["int64"] * whole + ["float64"] * (bool(mark) or whole):
            with suppress(pa.ArrowInvalid):
                values = np.frombuffer(pa.allocate_buffer(8 * len(column)), kind)
                side_by_side(partial(fill, values), range(column.num_chunks))
                # Whole numbers that lose digits as floats must be refused.
                exact = kind == "int64" or not whole or not (abs(values) >= _EXACT_IN_FLOAT).any()
                return values if exact else None
        return None

    def _typed(self, name: str, cells: _Cells) -> Array | None:
        """The number or truth of each distinct value, unless they are text."""
        numbers = cells.numbers
        codes = cells.matching("0[0-9]+").any() and (cells.matching("[0-9]+") == numbers).all()
        if codes and 2 * numbers.sum() <= cells.present.sum():  # Among as many words, `007` is a word.
            return None
        if cells.mostly(numbers) or not cells.present.any():
            self._refuse_words(name, cells, numbers, "numbers")
            return self._numbers(name, cells, self._decimal_mark(name, cells))
        if cells.mostly(truths := cells.matching("(?i:true|false)")):
            self._refuse_words(name, cells, truths, "true or false")
            values = cells.matching("(?i:true)")
            return values if cells.present.all() else np.where(cells.present, values, np.nan)
        if cells.mostly((dressed := cells.matching(_DRESSED)) | numbers):
            raise ValueError(
                f"{self._describe(name, cells, dressed)}, a number with a unit or sign that cannot be read, "
                f"so the column would be text. Save it as plain numbers, or pass {self._as_text(name)}."
            )
        return None

    def _numbers(self, name: str, cells: _Cells, mark: str) -> Array:
        text = cells.as_arrow_spells(mark)
        whole = pc.all(pc.match_substring_regex(text, "^-?[0-9]+$")).as_py()
        if whole and cells.present.all():
            for integer in (pa.int64(), pa.uint64()):
                with suppress(pa.ArrowInvalid):
                    return np.asarray(text.cast(integer))
        values = cells.floats(mark)
        if whole and (large := np.abs(values) >= _EXACT_IN_FLOAT).any():
            cause = (
                "no 64-bit integer type holds the column" if cells.present.all() else "the column has gaps"
            )
            raise ValueError(
                f"{self._describe(name, cells, large)}, which would lose digits as a float, and {cause}. "
                f"Leave it out of fields, or pass {self._as_text(name)}."
            )
        return values

    def _decimal_mark(self, name: str, cells: _Cells) -> str:
        if (mark := self._options.decimal) is not None:
            if (bad := cells.present & ~cells.fits[mark]).any():
                raise ValueError(
                    f"{self._describe(name, cells, bad)}, which is no number under decimal={mark!r}. "
                    "Correct the cell or the option."
                )
            return mark
        if len(cells.needing) > 1:
            rare, common = sorted(cells.needing.values(), key=lambda mask: int(mask[cells.codes].sum()))
            raise ValueError(
                f"{self._describe(name, cells, rare)}, but the column also holds "
                f"{shown(cells.first(common)[1])}, so it mixes decimal points and commas. "
                f"Write them one way, or pass {self._as_text(name)}."
            )
        mark = next(iter(cells.needing), None) or self._usual_mark
        # `1,234` and `1.234` fit both marks. Reading either as thousands takes a reason.
        unclear = (
            cells.fits["."] & cells.fits[","] & cells.matching(f".*[{_OTHER[mark] if mark else '.,'}].*")
        )
        if unclear.any() and not (mark and self._groups_thousands(mark)):
            value = cells.first(unclear)[1]
            used = "." if "." in value else ","
            raise ValueError(
                f"{self._describe(name, cells, unclear)}, which may mean {value.replace(used, '.')} or "
                f"{value.replace(used, '')}. Pass decimal={used!r} for the first, or "
                f"decimal={_OTHER[used]!r} for the second."
            )
        return mark or "."

    @cached_property
    def _numeric_tops(self) -> list[_Cells]:
        """The first rows of the columns of numbers, which tell the file's habits."""
        places = [place for name, place in self._places.items() if name not in self._options.text]
        tops = (_Cells(self._grid.cells.column(place)[: 10 * SAMPLE_ROWS], self._missing) for place in places)
        return [top for top in tops if top.mostly(top.numbers)]

    @cached_property
    def _usual_mark(self) -> str | None:
        """The one decimal mark that the file needs. If it needs none, a point, except beside semicolons."""
        needed = {mark for top in self._numeric_tops for mark in top.needing}
        if not needed:
            return None if self._text.delimiter == ";" else "."
        return needed.pop() if len(needed) == 1 else None

    def _groups_thousands(self, mark: str) -> bool:
        needing = [(top, top.needing[mark]) for top in self._numeric_tops if mark in top.needing]
        # Where commas separate cells and points mark decimals, "1,234" was quoted on purpose.
        if needing and mark == self._usual_mark == "." and self._text.delimiter == ",":
            return True
        return any(
            (mask & top.matching(f".*[{_OTHER[mark]}][0-9]{{3}}[.,].*")).any() for top, mask in needing
        )

    def _refuse_words(self, name: str, cells: _Cells, good: Array, kind: str) -> None:
        if not (bad := cells.present & ~good).any():
            return
        index, value = cells.first(bad)
        every = map(self._grid.column, self._places.values())
        used = {
            mark for each in every for mark in each.filter(_among(each, self._missing)).unique().to_pylist()
        }
        raise ValueError(
            f"{self._describe(name, cells, bad)}, but the column's other values are mostly {kind}. Correct "
            f"it, or pass missing={sorted({*(self._options.missing or used), value[:60]} - {''})} if it "
            f"marks a missing value, {self._text.skip_option(self._grid.lines[index])} if the row is no "
            f"sample, or {self._as_text(name)}."
        )

    def _describe(self, name: str, cells: _Cells, mask: Array) -> str:
        index, value = cells.first(mask)
        place = f"{row_name(index, self._grid.lines)}, column {name!r} of {self._text.source}"
        return f"{place} holds {shown(value)}"

    def _as_text(self, name: str) -> str:
        return f"text={[*self._options.text, name]} to read the column as text"
