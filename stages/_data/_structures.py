"""The containers that a sample is made of: taking them apart, and making others like them."""

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from operator import itemgetter
from types import MemberDescriptorType, NoneType
from typing import Any

import numpy as np

NUMBERS = (bool, int, float, complex, np.number, np.bool_)
#: The attribute in which a batch's class lists its slots for `indices` and the like.
LABELS = "_batch_labels"


@lru_cache(maxsize=256)
def role_of(kind: type) -> str:
    for role, kinds in (
        ("number", NUMBERS),
        ("text", (str, bytes)),
        ("mapping", Mapping),
        ("tuple", tuple),
        ("list", list),
    ):
        if issubclass(kind, kinds):
            return role
    if hasattr(kind, "__array__") or hasattr(kind, "__array_interface__"):
        return "array"
    return "dataclass" if dataclasses.is_dataclass(kind) else "other"


def roles_in(values: Sequence[Any]) -> set[str]:
    return set(map(role_of, set(map(type, values))))


def is_views(value: Any) -> bool:
    """Whether it is a list that is batched by place. One of numbers or of words, however nested, is a row."""
    if not isinstance(value, list):
        return False
    while (kinds := set(map(type, value)) - {NoneType}) and kinds <= {list, tuple}:
        value = [item for part in value for item in part or ()]
    roles = set(map(role_of, kinds))
    return len(roles) > 1 or not roles <= {"number", "text", "other"}


def are_arrays_of_one_type(views: list[Any]) -> bool:
    types = {getattr(view, "dtype", None) for view in views}
    return roles_in(views) == {"array"} and len(types) == 1 and types.pop() is not None


def first_views(rows: Sequence[Any]) -> list[Any] | None:
    """The first row that is not empty, if the rows are lists of views."""
    if not isinstance(rows[0], list):
        return None
    first = next((row for row in rows if isinstance(row, list) and row), None)
    return first if is_views(first) else None


def attributes_of(instance: Any) -> dict[str, Any]:
    """A dataclass's fields, and whatever else its `__post_init__` has set."""
    kind = type(instance)
    names = [field.name for field in dataclasses.fields(instance) if hasattr(instance, field.name)]
    names += [name for name in getattr(instance, "__dict__", ()) if not hasattr(kind, name)]
    return {name: getattr(instance, name) for name in names}


def transposed(rows: Sequence[Any]) -> dict[Any, list[Any]] | None:
    """A list for each key, place or attribute, if the rows are containers that agree in those."""
    roles = roles_in(rows)
    if roles <= {"tuple", "list"}:
        try:
            return dict(enumerate(map(list, zip(*rows, strict=True))))
        except ValueError:
            return None
    if roles == {"dataclass"}:
        rows = list(map(attributes_of, rows))
    elif roles != {"mapping"}:
        return None
    if len(set(map(len, rows))) > 1:
        return None
    # Any other mapping might make up a value for a key that it lacks.
    if set(map(type, rows)) != {dict} and not all(row.keys() == rows[0].keys() for row in rows):
        return None
    try:
        return {key: list(map(itemgetter(key), rows)) for key in rows[0]}
    except KeyError:
        return None


def rebuilt(example: Any, parts: dict[Any, Any]) -> Any:
    """A container like `example` that holds `parts`. A dataclass's constructor might refuse a batch."""
    kind = type(example)
    if isinstance(example, tuple):
        return tuple.__new__(kind if hasattr(kind, "_fields") else tuple, parts.values())
    if isinstance(example, list):
        return list(parts.values())
    if kind is dict:
        return parts
    if isinstance(example, Mapping):
        try:
            result = _refilled(example, parts) if hasattr(kind, "__setitem__") else kind(parts)
        except Exception:  # as in torch, a mapping that cannot be made gives a dict
            return parts
    else:
        result = object.__new__(kind)
        set_attributes(result, parts)
    set_attributes(result, labels_of(example))
    return result


def _refilled(example: Any, parts: dict[Any, Any]) -> Any:
    result = from_contents(type(example), *contents_of(example))
    mirror = _own_dict(result)
    for key in [key for key in example if key not in parts]:
        del result[key]
    for key, part in parts.items():
        if key in mirror and key in example and mirror[key] is example[key]:  # an item that is an attribute
            mirror[key] = part
        result[key] = part
    return result


def contents_of(value: Any) -> tuple[dict[Any, Any], dict[str, Any]]:
    """The items and the attributes of a mapping or a dataclass, found without running its code."""
    kind: type = type(value)
    base, state = _built_in_base(kind), dict(_own_dict(value))
    for name in _slots_of(kind):
        with suppress(AttributeError):
            state[name] = object.__getattribute__(value, name)
    if base is not object:
        return dict(base.items(value)), state
    if isinstance(value, Mapping):  # the dict that holds its items must not be shared
        state = {name: x.copy() if isinstance(x, dict) else x for name, x in state.items()}
    return {}, state


def from_contents(kind: type, items: dict[Any, Any], state: dict[str, Any]) -> Any:
    base, slots = _built_in_base(kind), _slots_of(kind)
    result = base.__new__(kind)
    for key, item in items.items():
        base.__setitem__(result, key, item)
    set_attributes(result, {name: x for name, x in state.items() if name in slots})
    _own_dict(result).update({name: x for name, x in state.items() if name not in slots})
    return result


def _built_in_base(kind: type) -> Any:
    return next(base for base in (OrderedDict, defaultdict, dict, object) if issubclass(kind, base))


def labels_of(batch: Any) -> dict[str, Any]:
    """The attributes that a loader has given a batch of the user's own class."""
    labels = {}
    for name in getattr(type(batch), LABELS, ()):
        with suppress(AttributeError):  # the user has made another of its class
            labels[name] = object.__getattribute__(batch, name)
    return labels


def set_attributes(instance: Any, values: Mapping[str, Any]) -> None:
    """Also on a frozen dataclass, and on a mapping that would take them for items."""
    for name, value in values.items():
        object.__setattr__(instance, name, value)


def _own_dict(instance: Any) -> dict[str, Any]:
    return vars(instance) if type(instance).__dictoffset__ else {}


@lru_cache(maxsize=256)
def _slots_of(kind: type) -> frozenset[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return frozenset(name for name, x in members if isinstance(x, MemberDescriptorType))
