"""The order in which people expect numbered names."""

import re


def natural(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts `part2` before `part10`."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], name
