"""Which arrays or columns make up the fields `samples` and either `labels` or `responses`."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ._columns import DOUBTFUL, NAMES_SHOWN, is_text, judged, say_by_column
from ._reading import Names, Reader, Source, type_name

_TARGETS = ("labels", "responses")


@dataclass(frozen=True)
class Data:
    """A data set, and the arrays or columns that make up each of its fields."""

    source: Source
    names: Names
    skip_bad: int = 0
    #: The inputs that are text or codes. Each is a field of its own, and `samples` holds the others.
    text: tuple[str, ...] = ()
    #: Those of them that are read as numbers, so that 7, 07 and 7.0 are one.
    codes: tuple[str, ...] = ()
    #: The columns that were found to be of no use as inputs.
    left_out: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        return self.source.title

    @property
    def target(self) -> str:
        return "labels" if "labels" in self.names else "responses"

    @property
    def numbers(self) -> list[str]:
        return [name for name in as_list(self.names["samples"]) if name not in self.text]

    @property
    def text_fields(self) -> dict[str, str]:
        return {f"column {name}": name for name in self.text}

    @property
    def is_table(self) -> bool:
        """Whether the inputs are columns, as opposed to one array. `convert` may have packed them."""
        if self.text or not isinstance(self.names["samples"], str):
            return True
        shape = self.reader.fields["samples"].shape
        return not shape or (None not in shape and len(self.reader.slice_points("samples")) > 2)

    @cached_property
    def reader(self) -> Reader:
        fields = dict(self.names)
        if self.text:
            del fields["samples"]
            fields |= ({"samples": self.numbers} if self.numbers else {}) | self.text_fields
        reader = self.source.open(fields)
        if not len(reader):
            raise ValueError(f"{self.title} holds no samples. Check how it was written.")
        return reader

    @cached_property
    def marks(self) -> list[str]:
        """The run's marks for missing values, if this format has no option for them and so leaves them in."""
        marks = self.source.hints.get("missing")
        if not marks or "missing" in self.source.options:
            return []
        with suppress(ValueError):
            source = self.source._replace(options={**self.source.options, "missing": marks})
            source.open({"values": as_list(self.names["samples"])[0]})
            return []
        return list(marks)

    def with_text_kept(self) -> "Data":
        """For other data than the training data, whose text may happen to be all digits."""
        return replace(self, source=self.source.with_text(self.text))

    def name(self, field: str) -> str:
        """A field as the user knows it, for messages."""
        names = self.names[field]
        if not isinstance(names, str) and len(names) > 3:
            return f"{len(names):,} columns from {names[0]!r} to {names[-1]!r} in {self.title}"
        return f"{names if isinstance(names, str) else ','.join(names)!r} in {self.title}"

    def column(self, field: str, place: int) -> str:
        """The array or column that gives the value at `place` in a flattened sample."""
        name = self.names[field]
        if not isinstance(name, str):
            packed = self.numbers if field == "samples" else name
            name = packed[bisect_right(self.reader.slice_points(field), place) - 1]
        return name


def as_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def choose_data(
    source: Source,
    samples: str | None,
    labels: str | None,
    responses: str | None,
    skip_bad: int = 0,
    *,
    earlier: Sequence[str] = (),
    codes: Sequence[str] = (),
) -> Data:
    """The data, with the names that were not given filled in where there is only one choice.

    A run that is resumed has its `earlier` inputs and `codes`.
    """
    title = source.title
    target, wanted = ("responses", responses) if responses is not None else ("labels", labels)
    survey = None
    left_out: dict[str, str] = {}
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
        if samples is not None:
            inputs = _known(title, fields, samples)
        elif earlier and all(name in fields and name not in outputs for name in earlier):
            inputs = list(earlier)
        else:
            inputs, left_out, codes = _obvious_inputs(source, fields, outputs)
            say_by_column({name: f"Left out, because {reason}" for name, reason in left_out.items()})
    if target == "labels" and len(outputs) > 1:
        raise ValueError(f"--labels names {len(outputs)} arrays, but a sample has one class. Name one.")
    if both := [name for name in inputs if name in outputs]:
        raise ValueError(
            f"{both[0]!r} is both an input and the target, so the model would be given the answer. "
            "Leave it out of --samples."
        )
    names = {"samples": inputs, target: outputs}
    chosen = {field: each if len(each) > 1 else each[0] for field, each in names.items()}
    data = Data(source, chosen, skip_bad, left_out=tuple(left_out))
    opened = data.reader if len(inputs) == 1 else source.open({f"column {x}": x for x in inputs})
    described = zip(inputs, opened.fields.values(), strict=False)
    if text := tuple(x for x, field in described if is_text(field) or x in codes):
        data = replace(data, text=text, codes=tuple(x for x in text if x in codes))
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


def _obvious_inputs(
    source: Source, fields: Mapping[str, Any], outputs: list[str]
) -> tuple[list[str], dict[str, str], list[str]]:
    """The inputs, why each other column is left out, and which are codes."""
    others = [name for name in fields if name not in outputs]
    if "samples" in others:
        return ["samples"], {}, []
    if len(others) == 1:
        is_number = fields[others[0]].shape == () and fields[others[0]].dtype.kind in "iuf"
        useless, codes = judged(source, others) if is_number else ({}, [])
        return others, {}, [] if useless else codes
    usable = [name for name in others if fields[name].dtype.kind in "biuf" and fields[name].classes is None]
    is_table = all(fields[name].shape == () for name in usable)
    if is_table:
        usable = [name for name in others if name in usable or is_text(fields[name])]
    if not usable or (len(usable) > 1 and not is_table):
        raise ValueError(
            f"{source.title} holds {_listing(fields)}, and it is not clear which are the inputs. "
            "Name them with --samples, with commas between several."
        )
    left_out = dict.fromkeys((name for name in others if name not in usable), "they do not hold numbers")
    useless, codes = judged(source, usable) if len(usable) > 1 else ({}, [])
    if doubtful := [name for name, reason in useless.items() if reason == DOUBTFUL]:
        raise ValueError(
            f"{doubtful[0]!r} in {source.title} has a different whole number in each row, close together, so "
            f"{DOUBTFUL}, and an id can give the answer away. End its name with _id or _step to tell which, "
            "or name the inputs with --samples, which takes all numbers for measurements."
        )
    left_out |= useless
    if not (inputs := [name for name in usable if name not in left_out]):
        reasons = "; ".join(f"{name!r}: {reason}" for name, reason in left_out.items())
        raise ValueError(
            f"no column of {source.title} looks like an input ({reasons:.500}). Name them with --samples."
        )
    return inputs, left_out, codes


def _listing(fields: Mapping[str, Any]) -> str:
    shown = [f"{name!r} ({type_name(field)}, shape {field.shape})" for name, field in fields.items()]
    hidden = len(shown) - NAMES_SHOWN
    return ", ".join(shown[:NAMES_SHOWN]) + (f" and {hidden:,} more" if hidden > 0 else "")
