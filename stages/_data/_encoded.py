"""Values that a reader leaves as the bytes of their files, so that the store keeps those and not pixels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from ._columns import Array, Column, Columns, stack


@dataclass(eq=False)
class Encoded(ABC):
    """One row of a list column. The transform stage decodes it, and so does a reader's public `read`."""

    data: bytes
    #: Where it came from, for messages: a path, or a member of an archive.
    place: str

    @property
    def nbytes(self) -> int:
        return len(self.data)

    def parts(self) -> Sequence["Encoded"]:
        """The files that it is made of."""
        return (self,)

    @abstractmethod
    def decode(self) -> Array:
        """A new array. Raises `Undecodable` if the bytes are at fault."""


class Undecodable(ValueError):
    """`reason` completes "it could not be decoded: …"."""

    def __init__(self, value: Encoded, reason: str) -> None:
        super().__init__(value, reason)
        self.value, self.reason = value, reason

    def __str__(self) -> str:
        return f"{self.value.place} could not be decoded: {self.reason}"


def is_encoded(column: object) -> bool:
    return isinstance(column, list) and any(isinstance(row, Encoded) for row in column)


def decoded(column: Column) -> Column:
    """`column` with its encoded rows decoded, and then stacked if they agree in shape."""
    if not is_encoded(column):
        return column
    return stack([row.decode() if isinstance(row, Encoded) else row for row in column])


def all_decoded(columns: Columns) -> Columns:
    return {name: decoded(column) for name, column in columns.items()}
