"""Which arrays or columns make up the fields `samples` and either `labels` or `responses`."""

from bisect import bisect_right
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ._reading import Names, Reader, Source, readable
from ._terminal import say

_NAMES_SHOWN = 40
_FEWEST_COUNTED, _ROWS_COUNTED = 10, 100
_TARGETS = ("labels", "responses")


@dataclass(frozen=True)
class Data:
    """A data set, and the arrays or columns that make up each of its fields."""

    source: Source
    names: Names
    skip_bad: int = 0

    @property
    def title(self) -> str:
        return self.source.title

    @property
    def target(self) -> str:
        return "labels" if "labels" in self.names else "responses"

    @cached_property
    def reader(self) -> Reader:
        reader = self.source.open(self.names)
        if not len(reader):
            raise ValueError(f"{self.title} holds no samples. Check how it was written.")
        return reader

    def name(self, field: str) -> str:
        """A field as the user knows it, for messages."""
        names = self.names[field]
        if not isinstance(names, str) and len(names) > 3:
            return f"{len(names):,} columns from {names[0]!r} to {names[-1]!r} in {self.title}"
        return f"{names if isinstance(names, str) else ','.join(names)!r} in {self.title}"

    def column(self, field: str, place: int) -> str:
        """The array or column that gives the value at `place` in a flattened sample, for messages."""
        name = self.names[field]
        if not isinstance(name, str):
            name = name[bisect_right(self.reader.slice_points(field), place) - 1]
        return f"{name!r} in {self.title}"


def choose_data(
    source: Source, samples: str | None, labels: str | None, responses: str | None, skip_bad: int = 0
) -> Data:
    """The data, with the names that were not given filled in where there is only one choice."""
    title = source.title
    target, wanted = ("responses", responses) if responses is not None else ("labels", labels)
    survey = None
    if samples is None or wanted is None:
        try:
            # Kept until the data is open, so that the two share what is cached, such as a tar's index.
            survey = _survey(source)
        except ValueError:
            if samples is None or len(found := named_targets(source)) != 1:
                raise
            target = wanted = found[0]
    if survey is None:
        # The file's other arrays may be of any length, so they are left unopened.
        inputs, outputs = str(samples).split(","), str(wanted).split(",")
    else:
        fields = survey.fields
        if wanted is None:
            target = wanted = _obvious_target(title, fields)
        outputs = _known(title, fields, wanted)
        inputs = (
            _obvious_inputs(title, survey, outputs) if samples is None else _known(title, fields, samples)
        )
    if target == "labels" and len(outputs) > 1:
        raise ValueError(f"--labels names {len(outputs)} arrays, but a sample has one class. Name one.")
    if both := [name for name in inputs if name in outputs]:
        raise ValueError(
            f"{both[0]!r} is both an input and the target, so the model would be given the answer. "
            "Leave it out of --samples."
        )
    names = {"samples": inputs, target: outputs}
    chosen = {field: each if len(each) > 1 else each[0] for field, each in names.items()}
    data = Data(source, chosen, skip_bad)
    _ = data.reader
    return data


def named_targets(source: Source) -> list[str]:
    """Which of `labels` and `responses` the data has, whatever is wrong with its other arrays."""
    with suppress(ValueError):
        fields = source.open().fields
        return [name for name in _TARGETS if name in fields]
    found = []
    for name in _TARGETS:
        with suppress(ValueError):
            found += source.open({name: name}).fields
    return found


def _survey(source: Source) -> Reader:
    """All arrays or columns. One with a fault is not passed over, since it may be meant as an input."""
    try:
        return source.open()
    except ValueError as error:
        if ", column " not in str(error):
            raise
        raise ValueError(f"{error} To do without that column, name the inputs with --samples.") from error


def _known(title: str, fields: Mapping[str, Any], text: str) -> list[str]:
    names = [text] if text in fields else text.split(",")
    for name in names:
        if name not in fields:
            raise ValueError(f"{title} has no {name!r}. It holds {_listing(fields)}.")
    return names


def _obvious_target(title: str, fields: Mapping[str, Any]) -> str:
    found = [name for name in _TARGETS if name in fields]
    if len(found) == 1:
        return found[0]
    if len(fields) == 1:
        raise ValueError(
            f"{title} holds only {_listing(fields)}, so there is nothing to predict. "
            "Save the inputs and their targets together, as in an .npz file or a Zarr group."
        )
    raise ValueError(
        f"{title} holds {_listing(fields)}, and it is not clear which to predict. "
        "Name it with --labels (classes) or --responses (numbers)."
    )


def _obvious_inputs(title: str, survey: Reader, outputs: list[str]) -> list[str]:
    fields = survey.fields
    others = [name for name in fields if name not in outputs]
    if "samples" in others:
        return ["samples"]
    if len(others) == 1:
        return others
    numeric = [name for name in others if fields[name].dtype.kind in "biuf" and fields[name].classes is None]
    if len(numeric) == 1 or (numeric and all(fields[name].shape == () for name in numeric)):
        if text := [repr(name) for name in others if name not in numeric]:
            more = f" and {len(text) - _NAMES_SHOWN:,} more" if len(text) > _NAMES_SHOWN else ""
            say(f"Left out, because they do not hold numbers: {', '.join(text[:_NAMES_SHOWN])}{more}")
        counters = _counters(survey, numeric)
        if counters and counters != numeric:  # in a sorted table, they would give the answer away
            say(f"Left out, because it numbers the rows: {', '.join(map(repr, counters))}")
            return [name for name in numeric if name not in counters]
        return numeric
    raise ValueError(
        f"{title} holds {_listing(fields)}, and it is not clear which are the inputs. "
        "Name them with --samples, with commas between several."
    )


def _counters(survey: Reader, names: list[str]) -> list[str]:
    """The columns whose first rows count up from 0 or 1."""
    if len(names) > 1 and len(survey) >= _FEWEST_COUNTED:
        for rows, columns in readable(survey, np.arange(min(len(survey), _ROWS_COUNTED)), lambda *_: None):
            if len(rows) >= _FEWEST_COUNTED:
                return [x for x in names if any(np.array_equal(columns[x], rows + first) for first in (0, 1))]
    return []


def _listing(fields: Mapping[str, Any]) -> str:
    shown = [f"{name!r} ({field.dtype}, shape {field.shape})" for name, field in fields.items()]
    hidden = len(shown) - _NAMES_SHOWN
    return ", ".join(shown[:_NAMES_SHOWN]) + (f" and {hidden:,} more" if hidden > 0 else "")
