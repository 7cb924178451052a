"""Libraries that only some formats and features need."""

import importlib
from types import ModuleType


def require(module: str, *, extra: str, needed_by: str = "this data") -> ModuleType:
    """The module, or an error that gives the command to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{needed_by} needs {error.name or module}, which is not installed. In Headrace's folder, run: "
            f'pip install ".[{extra}]"',
            name=error.name,
        ) from None
