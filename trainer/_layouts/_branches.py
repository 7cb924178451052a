"""A module for each piece of a sample."""

from collections.abc import Callable, Iterator, Sequence

import torch

Pieces = Sequence[torch.Tensor]
Results = tuple[torch.Tensor, ...]


class Branches(torch.nn.Module):
    """Gives piece j of a tuple to branch j, and returns the tuple of their results.

    Args:
        branches: Modules that each take a tensor and return one, with a row per sample.
        subgrids: Whether a trainer divides its ranks among the branches, so that each is held and run only
            by its own. It changes nothing on one rank.
    """

    def __init__(self, *branches: torch.nn.Module, subgrids: bool = False) -> None:
        super().__init__()
        if not branches:
            raise ValueError("Branches was given no module. Pass one for each piece: Branches(left, right).")
        for number, branch in enumerate(branches):
            if not isinstance(branch, torch.nn.Module):
                raise TypeError(
                    f"Branch {number} is a {type(branch).__name__}. Pass each module as an argument of its "
                    "own: Branches(left, right), or Branches(*modules)."
                )
            self.add_module(str(number), branch)
        self.subgrids = subgrids
        #: Runs the branches in this module's place, once they lie on sub-grids.
        self._spread: Callable[[Branches, Pieces], Results] | None = None

    def __len__(self) -> int:
        return len(self._modules)

    def __getitem__(self, number: int) -> torch.nn.Module:
        return self.get_submodule(str(range(len(self))[number]))

    def __iter__(self) -> Iterator[torch.nn.Module]:
        return (self[number] for number in range(len(self)))

    def forward(self, pieces: Pieces) -> Results:
        self._check_pieces(pieces)
        if self._spread is not None:
            return self._spread(self, pieces)
        return tuple(self._run(number, piece) for number, piece in enumerate(pieces))

    def extra_repr(self) -> str:
        return "subgrids=True" if self.subgrids else ""

    def _run(self, number: int, piece: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self._modules[str(number)](piece)  # type: ignore[misc]
        # One rank checks too, so that a script which works there works on many.
        if self.subgrids and not (_has_rows(result) and result.shape[0] == piece.shape[0]):
            raise ValueError(
                f"Branch {number} returned {_described(result)} for {piece.shape[0]} samples, which cannot "
                "be sent back to the samples' ranks. Return one tensor with a row per sample."
            )
        return result

    def _check_pieces(self, pieces: Pieces) -> None:
        if not isinstance(pieces, tuple | list):
            raise TypeError(
                f"Branches was given {_described(pieces)}, which is not in pieces. Pass a tuple with one for "
                "each branch, as Slice returns."
            )
        if len(pieces) != len(self):
            raise ValueError(
                f"There are {len(pieces)} pieces for {len(self)} branches. Pass one piece per branch: for "
                f"Slice, {len(self) + 1} points."
            )
        for number, piece in enumerate(pieces):
            if self.subgrids and not _has_rows(piece):
                raise TypeError(
                    f"Piece {number} is {_described(piece)}, which cannot be sent to a sub-grid. Pass a "
                    "tensor with a row per sample."
                )


def _has_rows(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0


def _described(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"
