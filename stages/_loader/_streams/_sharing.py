"""Whether the ranks have one stream or one each, as the samples that they draw show."""

import logging
import weakref
from collections.abc import Awaitable, Callable, Sequence
from itertools import islice
from typing import Any

from ....store._internal import group_of
from .._options import Options
from .._schedule import Position
from ._hugging_face import chance_seed, is_hugging_faces, is_split, part_of
from ._kinds import is_torchs
from ._places import Shared
from ._prints import (
    COMPARED,
    Prints,
    are_equal,
    are_same,
    differing_fields,
    names_differ,
    prints_of,
    telling_fields,
)
from ._surroundings import Surroundings

_log = logging.getLogger("headrace.loader")

_MEETING = "making a Loader"

#: By `id`, the datasets whose workers the ranks have been. Reading may have made them differ since.
_with_workers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def chosen(source: Any, options: Options) -> tuple[Any, Shared | None]:
    """What this rank draws from, and how the ranks share it, if that is known yet. All call this."""
    ranks, option = options.ranks, options.same_stream
    if option == "workers" and not is_torchs(source):
        raise ValueError(
            f'same_stream="workers" is for a plain torch IterableDataset, which {type(source).__name__} is '
            'not, so every rank would get all of it. Pass same_stream="share".'
        )
    if option == "share":
        return source, "samples"
    if ranks.size == 1 or option == "accept":
        return source, "own"
    meet = group_of(ranks).meetings.meet
    facts = is_hugging_faces(source), chance_seed(source), _with_workers.get(id(source)) is source
    hubs, seeds, known = zip(*meet(_MEETING, facts), strict=True)
    if len(set(seeds)) > 1:
        raise ValueError(
            "the Hugging Face stream is shuffled or interleaved with no seed, so each rank has another order "
            "and their parts would overlap. Pass seed= to that call."
        )
    if not all(hubs):
        return source, "workers" if option == "workers" or all(known) else None
    if any(meet(_MEETING, is_split(source))):
        return source, "own"
    if option == "workers" or _hub_is_same(source, options):
        return part_of(source, ranks.rank, ranks.size), "own"
    return source, "own"


def _hub_is_same(stream: Any, options: Options) -> bool:
    """Hugging Face may run a `map` on threads, whose draws cannot repeat. The other fields then decide."""
    meet = group_of(options.ranks).meetings.meet
    if are_same(firsts := meet(_MEETING, first := _first_of(stream, options))):
        return True
    unsteady = set[str]().union(*meet(_MEETING, differing_fields([first, _first_of(stream, options)])))
    differs, telling = bool(differing_fields(firsts) - unsteady), bool(telling_fields(firsts))
    if differs == telling and all(firsts):
        raise _in_doubt(stream)
    return telling


def _first_of(stream: Any, options: Options) -> Prints:
    """Drawn from a copy."""
    surroundings = Surroundings(copy := part_of(stream, 0, 1), options.seed, options.ranks, "samples")
    with surroundings.entered():
        surroundings.seed_loop(Position(0, 0))
        return prints_of(list(islice(copy, COMPARED)))


async def found(
    source: Any,
    first: Prints,
    *,
    asks: bool,
    names_rank: bool,
    try_again: Callable[[], Awaitable[Prints]] | None,
    tell: Callable[[Any], Awaitable[list[Any] | None]],
) -> Shared | None:
    """How to share a torch dataset, given the `first` samples that it gave as no worker.

    `try_again` draws them anew with the same seeds on all ranks, if that loses nothing. `tell` gives what
    every rank has told, or None if one has left, in which case there is no answer.
    """
    if (told := await tell((first, asks, names_rank, try_again is not None))) is None:
        return None
    firsts, asking, naming, able = zip(*told, strict=True)
    if not any(asking) or (any(naming) and not are_same(firsts)):
        return "own"
    if try_again is None or not all(able):
        if not are_same(firsts):
            return "own"
        _log.warning("All ranks read all of %s and keep their share: it cannot start over.", _name(source))
        return "samples"
    if (trials := await tell(first := await try_again())) is None:
        return None
    if are_same(trials):
        _with_workers[id(source)] = source
        return "workers"
    if (repeats := await tell(not first or are_same([first, await try_again()]))) is None:
        return None
    if not all(repeats) or telling_fields(trials):
        raise _in_doubt(source)
    return "own"


def _in_doubt(source: object) -> ValueError:
    return ValueError(
        f"{_name(source)} can divide itself among workers, but its first samples do not show whether the "
        "ranks have the same data: they differ in each pass, or agree only in part. A wrong guess would "
        'repeat or lose samples. Pass same_stream="workers" if they have, or same_stream="accept" if each '
        "has its own."
    )


def refuse_duplicates(source: object, firsts: Sequence[Prints], options: Options, shared: Shared) -> None:
    """`firsts` are the first samples of each rank's own stream."""
    fewest = min(map(len, firsts))
    firsts = [each[:fewest] for each in firsts]
    if are_same(firsts):
        sign, otherwise = "samples", ""
    elif options.same_stream == "auto" and not names_differ(firsts) and (fields := telling_fields(firsts)):
        remedy = "workers" if shared == "workers" else "accept"
        sign = f"values of {fields[0]}"
        otherwise = f' If the streams differ all the same, pass same_stream="{remedy}".'
    else:
        return
    raise ValueError(
        f"on all {len(firsts)} ranks, {_name(source)} begins with the same {sign}, so they would train on "
        'duplicates. Give each rank its own stream, or pass same_stream="share" to share this one out among '
        f'them, or same_stream="accept" to let each have all of it.{otherwise}'
    )


def steady_fields(source: object, firsts: Sequence[Prints]) -> list[str]:
    """For a stream of which each rank keeps a share: the fields which show that all have the same order."""
    if not (fields := telling_fields(firsts)) and not are_equal(firsts):
        raise _out_of_step(source, "begins with other samples")
    return fields or [name for sample in firsts[0][:1] for name in sample]


def refuse_parting(source: object, samples: Sequence[Prints], fields: Sequence[str], step: int) -> None:
    """`samples` are the last of a whole batch, as each rank has it."""
    agreeing = (len({x[0].get(name) if x else None for x in samples}) == 1 for name in fields)
    if fields and not any(agreeing):
        raise _out_of_step(source, f"has other samples in batch {step}")


def _out_of_step(source: object, what: str) -> ValueError:
    return ValueError(
        f"{_name(source)} {what} on each rank, so sharing it out would repeat some and miss others. Seed "
        "what it draws from alike on all ranks, or move its randomness into transforms=. If each rank has "
        "its own stream, leave out same_stream=."
    )


def _name(source: object) -> str:
    return f"the stream {type(source).__name__}"
