"""Libraries that only some formats need."""

import importlib
from types import ModuleType


def require(module: str, *, extra: str) -> ModuleType:
    """The module, or an error that gives the command to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this data needs {error.name or module}, which is not installed. In Headrace's folder, run: "
            f'pip install ".[{extra}]"',
            name=error.name,
        ) from None
