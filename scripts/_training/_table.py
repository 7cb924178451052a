"""A table's columns as the network's inputs: numbers, flags for their gaps, and categories."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import compress
from typing import Any

import numpy as np

from .._columns import categories, say_by_column, some, spelling_among, words
from .._fields import Data
from .._reading import Array, thread_safe
from ._passes import Scaling, all_blocks, measure, numeric_shape, refuse_gaps

_VALUES_SHOWN = 5


def measure_table(data: Data, training: Array) -> dict[str, Any]:
    """What `Table` needs, from the rows marked in `training`."""
    gaps, counts = _tally(data, training)
    shares = []
    for name, count in zip(data.text, counts, strict=True):
        if not (known := categories(count)):
            raise ValueError(
                f"the text of {name!r} in {data.title} hardly repeats, so there is nothing to learn from it. "
                "Name the inputs with --samples, without that one."
            )
        shares.append({word: count[word] / count.total() for word in [""] * ("" in count) + known})
    scaling = Scaling(np.zeros(0), np.ones(0))
    if data.numbers:
        scaling = measure(data, "samples", training, gaps=True)
    return {
        "shape": (len(gaps) + int(np.count_nonzero(gaps)) + sum(map(len, shares)),),
        **scaling.describe(),
        "constant": scaling.constant,
        "flagged": np.flatnonzero(gaps).tolist(),
        "categories": shares,
    }


class Table:
    """Each input is 0 at its training mean, which so stands in for what is missing or unknown."""

    def __init__(self, saved: Mapping[str, Any]) -> None:
        #: The shape of one sample as the network gets it.
        self.shape = tuple(saved["shape"])
        self._scaling = Scaling.saved(saved)
        self._constant, self._flagged = saved.get("constant", []), saved.get("flagged", [])
        self._shares: list[dict[str, float]] = saved.get("categories", [])

    def check(self, data: Data) -> None:
        """Refuse other data that is unlike the training data, and say what is filled in."""
        count = int(np.prod(numeric_shape(data, "samples"))) if data.numbers else 0
        if (count, len(data.text)) != (self._scaling.mean.size, len(self._shares)):
            raise ValueError(
                f"{data.name('samples')} gives {count:,} numbers and {len(data.text):,} texts for a sample, "
                f"but the model is trained on {self._scaling.mean.size:,} and {len(self._shares):,}. "
                "Give data with the training data's columns."
            )
        say_by_column({name: f"In {data.title}, {'; '.join(x)}" for name, x in self._fills(data).items()})

    def explain(self, data: Data) -> None:
        """Say what is done with each column of the training data."""
        notes = dict.fromkeys(data.numbers, "Numbers, standardised")
        if len(data.numbers) == self._scaling.mean.size:
            notes |= {data.numbers[place]: "Ignored, because it does not vary" for place in self._constant}
        for name, shares in zip(data.text, self._shares, strict=True):
            notes[name] = f"Categories ({some(filter(None, shares), _VALUES_SHOWN)})"
        fills = self._fills(data)
        say_by_column({name: "; ".join([note, *fills.get(name, [])]) for name, note in notes.items()})

    def geometry(self, data: Data, *, training: bool) -> list[Any]:
        fields = {key: data.reader.fields[key] for key in data.text_fields}
        marks, spellings = data.marks, self._spellings(data)
        places = [{word: place for place, word in enumerate(shares)} for shares in self._shares]
        means = [np.array([*shares.values()], np.float32) for shares in self._shares]

        @thread_safe
        def encode(batch: dict[str, Any]) -> dict[str, Any]:
            parts = self._numbers(_unmarked(batch["samples"], marks)) if "samples" in batch else []
            for key, spell, known, mean in zip(fields, spellings, places, means, strict=True):
                codes = np.array([known.get(spell(x), -1) for x in words(fields[key], batch[key])])[:, None]
                parts.append(((codes == np.arange(len(mean))) - mean) * (codes >= 0))
            rest = {key: column for key, column in batch.items() if key not in fields}
            return {**rest, "samples": np.concatenate(parts, axis=1, dtype=np.float32)}

        return [encode]

    def arithmetic(self) -> list[Any]:
        return []

    def _spellings(self, data: Data) -> list[Callable[[str], str]]:
        marks = {**data.source.hints, **data.source.options}.get("missing") or ()
        return [spelling_among(shares, marks) for shares in self._shares]

    def _numbers(self, stored: Array) -> list[Array]:
        values = self._scaling.apply(stored.reshape(len(stored), -1))
        gaps = np.isnan(values)
        # The weights for an input that never varied are still those that were drawn at random.
        values[gaps] = values[:, self._constant] = 0
        return [values, gaps[:, self._flagged]]

    def _fills(self, data: Data) -> dict[str, list[str]]:
        """For each column that has them, its missing and unknown values in words."""
        gaps, counts = _tally(data, np.ones(len(data.reader), bool))
        missing: Counter[tuple[str, bool]] = Counter()
        for place in np.flatnonzero(gaps).tolist():
            missing[data.column("samples", place), place in self._flagged] += int(gaps[place])
        fills: dict[str, list[str]] = {}
        for (name, flagged), number in missing.items():
            flag = " and flagged" if flagged else " (no training row lacks it, so there is no flag)"
            fills.setdefault(name, []).append(f"{number:,} missing, filled with the training mean{flag}")
        spellings = self._spellings(data)
        for name, found, spell, shares in zip(data.text, counts, spellings, self._shares, strict=True):
            count: Counter[str] = Counter()
            for word, number in found.items():
                count[spell(word)] += number
            if count[""]:
                outcome = "flagged" if "" in shares else "taken as the average category"
                fills.setdefault(name, []).append(f"{count['']:,} missing, {outcome}")
            if unknown := [word for word, _ in count.most_common() if word and word not in shares]:
                fills.setdefault(name, []).append(
                    f"{sum(map(count.__getitem__, unknown)):,} unseen or rare in training "
                    f"({some(unknown, _VALUES_SHOWN)}), taken as the average category"
                )
        return fills


def _unmarked(values: Array, marks: list[str]) -> Array:
    for mark in marks:
        with suppress(ValueError), np.errstate(over="ignore"):
            values = np.where(values == float(mark), np.nan, values)
    return values


def _tally(data: Data, chosen: Array) -> tuple[Array, list[Counter[str]]]:
    """In the chosen rows: the gaps at each place among the numbers, and each text column's values."""
    gaps = np.zeros(int(np.prod(numeric_shape(data, "samples"))) if data.numbers else 0, np.int64)
    counts: list[Counter[str]] = [Counter() for _ in data.text]
    for rows, columns in all_blocks(data, data.reader):
        if data.numbers:
            values = _unmarked(columns["samples"], data.marks).reshape(len(rows), -1)
            refuse_gaps(data, "samples", rows, values, np.isinf(values))
            gaps += np.isnan(values[chosen[rows]]).sum(0)
        for key, count in zip(data.text_fields, counts, strict=True):
            count.update(compress(words(data.reader.fields[key], columns[key]), chosen[rows]))
    return gaps, counts
