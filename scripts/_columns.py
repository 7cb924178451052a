"""Which of a table's columns are of no use as inputs, and its text as categories."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from decimal import Decimal
from typing import Any
from unicodedata import normalize

import numpy as np

from ._reading import Array, Reader, Source, in_blocks, readable
from ._terminal import say

NAMES_SHOWN = 40
_MOST_CATEGORIES, _MOST_DATES = 1000, 31
_FEWEST_COUNTED = 10
#: A sweep of smaller whole numbers, such as wavelengths, looks just like serial numbers.
_LEAST_SERIAL = 10_000
DOUBTFUL = "it may be an id or a measurement"
#: An id with so few values, such as a shop's, may tell something about its rows.
_MOST_GROUPS = 100
_THING = "row|record|sample|serial|case|subject|patient|customer|client|user|member|account|order|invoice"
#: `number` and `index` need one of those before them: a Reynolds number is an input.
_ID_NAME = re.compile(
    rf"(.* )?(id|uuid|guid|key)|id .*|({_THING})? ?(id|no|nr|num|number|code|index|idx)?|unnamed 0"
)
#: Whole numbers under these names have no order.
_CODE_NAME = re.compile(
    r"(.* )?(id|key|(?<!of )code|zip|zipcode|postcode|postal|plz|fips|sku|naics|mcc|ssn|phone( number)?)"
)
#: These may well run from 1 to the number of rows.
_MEASURE_NAME = re.compile(r"(.* )?(t|time|step|second|minute|hour|day|week|month|year|age|rank)s?( .*)?")
_DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}\b")
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d{1,3})?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,\s'\u2019]\d{3})+")
#: What a text file's column of numbers may have for a gap.
_GAP = re.compile(r"(?i)#?n/?a|<na>|nan|null|none|\\n|\?")


def is_text(field: Any) -> bool:
    return field.shape == () and (field.dtype.kind == "U" or field.classes is not None)


def named_as_id(name: str) -> bool:
    return bool(_spaced(name) and _ID_NAME.fullmatch(_spaced(name)))


def _spaced(name: str) -> str:
    """`CustomerID` and `customer_id` as `customer id`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def words(field: Any, column: Any) -> list[str]:
    """A column as text. A missing value is empty."""
    if field.dtype.kind == "M":
        column = np.where(np.isnat(column), "", np.datetime_as_string(column, "auto"))
    values = column.tolist() if isinstance(column, np.ndarray) else column
    return [_word(value if field.classes is None else field.classes[value]) for value in values]


def _word(value: object) -> str:
    if isinstance(value, str):
        return normalize("NFC", value.strip())
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def spelling_among(known: Collection[str], marks: Container[str]) -> Callable[[str], str]:
    """Gives a word as `known` spells it, since a file may hold as a number what another holds as text.

    A word that is known stays, and so does one whose number several share, such as `07` and `007`.
    """
    by_number: dict[Decimal, list[str]] = {}
    for each in known:
        for number in _as_numbers(each):
            by_number.setdefault(number, []).append(each)

    def spell(word: str) -> str:
        if word in known:
            return word
        if word in marks or _GAP.fullmatch(word):
            return ""
        alike = [each for number in _as_numbers(word) for each in by_number.get(number, [])]
        return alike[0] if len(set(alike)) == 1 else word

    return spell


def _as_numbers(word: str) -> list[Decimal]:
    word = {"true": "1", "false": "0"}.get(word.lower(), word.lower())
    plain = [Decimal(word.replace(",", "."))] if _NUMBER.fullmatch(word) else []
    return plain + ([Decimal(re.sub(r"\D", "", word))] if _THOUSANDS.fullmatch(word) else [])


def categories(counts: Counter[str]) -> list[str]:
    """The values that come often enough to learn from, sorted."""
    least = min(5, max(2, counts.total() // 50))
    return sorted(word for word, count in counts.most_common(_MOST_CATEGORIES) if word and count >= least)


def judged(source: Source, names: list[str]) -> tuple[dict[str, str], list[str]]:
    """Of columns of numbers or text, those to leave out and why, and the numbers that are codes.

    Rows from all over the table tell.
    """
    reader = source.open({f"column {name}": name for name in names})
    if not len(reader):
        return {}, []
    spread = np.linspace(0, len(reader) - 1, len(next(in_blocks(reader)))).round().astype(np.int64)
    blocks = [columns for _, columns in readable(reader, spread, lambda *_: None)]
    reasons, codes = {}, []
    for name, (key, field) in zip(names if blocks else [], reader.fields.items(), strict=False):
        if is_text(field):
            reason = _fault_of_text(Counter(x for block in blocks for x in words(field, block[key]) if x))
        else:
            values = np.concatenate([x[key] for x in blocks])
            if values.dtype.kind == "b" or ((values := values[np.isfinite(values)]) % 1).any():
                continue
            reason = _fault_of_whole_numbers(source, name, values, len(reader))
            if not reason and _CODE_NAME.fullmatch(_spaced(name)):
                codes.append(name)
                reason = _fault_of_text(Counter(words(field, values))) and "its codes hardly repeat"
        if reason:
            reasons[name] = reason
    return reasons, codes


def _fault_of_text(counts: Counter[str]) -> str | None:
    if len(counts) > _MOST_DATES and all(_DATE.match(word) for word, _ in counts.most_common(_MOST_DATES)):
        return "it holds dates"
    if 2 * sum(counts[word] for word in categories(counts)) <= counts.total():
        return "its text hardly repeats"
    return None


def _fault_of_whole_numbers(source: Source, name: str, values: Array, rows: int) -> str | None:
    """Being distinct or sorted is not enough, since measurements are too."""
    distinct = np.unique(values)
    # Measurements in so narrow a range would have ten coincidences.
    crowded = len(distinct) > 1 and distinct[0] >= 0 and np.ptp(distinct) <= max(rows, rows**2 // 20)
    if (
        crowded
        and len(distinct) == len(values) >= _FEWEST_COUNTED
        and not _MEASURE_NAME.fullmatch(_spaced(name))
    ):
        whole = np.sort(_whole_column(source.open({"values": name})))
        if whole[0] in (0, 1) and np.array_equal(whole, np.arange(rows) + int(whole[0])):
            return "it numbers the rows"
        if np.diff(whole).min() == 1:
            is_id = whole[0] >= _LEAST_SERIAL or named_as_id(name) or _CODE_NAME.fullmatch(_spaced(name))
            return "it identifies rows" if is_id else DOUBTFUL
    many = len(distinct) > min(len(values) / 2, _MOST_GROUPS)
    return "it identifies rows" if many and named_as_id(name) else None


def _whole_column(reader: Reader) -> Array:
    blocks = (block for rows in in_blocks(reader) for block in readable(reader, rows, lambda *_: None))
    return np.concatenate([columns["values"] for _, columns in blocks])


def say_by_column(notes: Mapping[str, str]) -> None:
    """A line for each note, with the columns that have it."""
    for note in dict.fromkeys(notes.values()):
        say(f"{note}: {some(name for name in notes if notes[name] == note)}")


def some(names: Iterable[str], most: int = NAMES_SHOWN) -> str:
    shown = list(map(repr, names))
    return ", ".join(shown[:most]) + (f" and {len(shown) - most:,} more" if len(shown) > most else "")
