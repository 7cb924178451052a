"""Which parts of a module are gathered together, and what cannot be sharded."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

#: A smaller block is left to the one around it, since gathering it would cost more time than it saves memory.
_UNIT_BYTES = 2**20
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def choose_units(module: nn.Module) -> list[nn.Module]:
    """The large members of containers, inner ones first. The weights in none of them are the root's."""
    uses = _uses(module)
    places = Counter(part for _, part in module.named_modules(remove_duplicate=False))
    taken: set[int] = set()
    units = []
    for block in dict.fromkeys(_members(module)):
        size = sum(each.nbytes for each in block.parameters() if id(each) not in taken)
        # A weight that is tied to one outside the block has to be there while either place runs.
        closed = all(count * places[block] == uses[key] for key, count in _uses(block).items())
        if size >= _UNIT_BYTES and closed and type(block).forward is not nn.Module.forward:
            units.append(block)
            taken.update(map(id, block.parameters()))
    return units


def _members(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _members(child)
        if isinstance(module, _CONTAINERS):
            yield child


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(each) for _, each in module.named_parameters(remove_duplicate=False))


def check_shardable(module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if parameter.ndim == 0:
            raise ValueError(
                f"{name!r} has no dimensions, so it cannot be sharded. Give it the shape (1,), or pass "
                "distribution='replicated'."
            )
    for name, part in module.named_modules():
        if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.sparse:
            raise ValueError(
                f"{name or 'The module'!r} has sparse gradients, which cannot be sharded. Pass it "
                "sparse=False, or pass the model distribution='replicated'."
            )
