"""The run folder's logs: strict JSON, one whole object per line."""

import json
import math
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from ...store._internal import explained, sync_folder


class JsonLines:
    """A file of JSON lines that stays readable when its writer is killed."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> list[bytes]:
        """The whole lines."""
        lines = self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else []
        return [line for line in lines if line.endswith(b"\n")]

    def append(self, line: bytes, *, durable: bool = False) -> None:
        with self._explained():
            with self.path.open("a+b", buffering=0) as file:
                end = file.tell()
                if end and os.pread(file.fileno(), 1, end - 1) != b"\n":
                    end = file.truncate(sum(map(len, self.read())))
                try:
                    while line:
                        line = line[file.write(line) :]
                except OSError:
                    with suppress(OSError):  # a full disk takes the start of a line
                        file.truncate(end)
                    raise
                if durable:
                    os.fsync(file.fileno())
            if durable:
                sync_folder(self.path.parent)  # for the name, which a killed launch may have made

    def replace(self, lines: list[bytes]) -> None:
        draft = self.path.with_name(f".{self.path.name}.partial")
        with self._explained():
            try:
                with draft.open("wb") as file:
                    file.writelines(lines)
                    file.flush()
                    os.fsync(file.fileno())
            except OSError:
                with suppress(OSError):
                    draft.unlink()
                raise
            draft.replace(self.path)
            sync_folder(self.path.parent)

    def _explained(self) -> AbstractContextManager[None]:
        return explained(f"writing {self.path}", "Its earlier lines and the checkpoints are intact.")


def encode(record: Mapping[str, Any]) -> bytes:
    return json.dumps(_finite(record), allow_nan=False).encode() + b"\n"


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
