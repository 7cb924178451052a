"""What `print(trainer)` shows."""

from collections.abc import Mapping

from ..stages import Loader
from ..stages._internal import core_of
from ._loops._setup import Setup
from ._state._course import Course


def describe_trainer(setup: Setup, seeds: Mapping[str, int], algorithm: object) -> str:
    ranks = setup.team.ranks
    title = f"Trainer {setup.trainer.name!r}" + (
        f", {ranks.group} of {ranks.groups}" if ranks.groups > 1 else ""
    )
    facts = {
        "ranks": f"{ranks.size}, on {setup.device.type}, in {setup.precision.name}",
        "algorithm": "gradient descent" if algorithm is None else _name(algorithm),
        "accumulate": setup.accumulate,
        "seeds": ", ".join(f"{name} {seed}" for name, seed in seeds.items()),
        "run folder": setup.run.folder.path and repr(str(setup.run.folder.path)),
        "callbacks": ", ".join(map(_name, setup.callbacks)),
        **{f"{mode} loader": _loader(loader) for mode, loader in setup.loaders.items()},
        **{f"model {course.model.name!r}": _place(course) for course in setup.run.courses},
    }
    return "\n".join([title, *(f"  {name}: {fact}" for name, fact in facts.items() if fact)])


def _name(thing: object) -> str:
    return str(getattr(thing, "__name__", type(thing).__name__))


def _loader(loader: Loader) -> str:
    batches = "a stream in" if core_of(loader).steps is None else f"{core_of(loader).steps:,}"
    return f"{batches} batches of {loader.batch_size:,}"


def _place(course: Course) -> str:
    return (
        f"{type(course.model.module).__name__}, at epoch {course.context.epoch}, step {course.context.step}"
    )
