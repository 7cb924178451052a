"""Files of tokens that tell of no documents: bare ones, `.npy`, and llm.c's, which have a header."""

import math
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np

from .._files import Layout
from .._numpy import is_npy, read_header
from .._versions import FileVersion
from ._runs import Run, Stored

#: The first two numbers in llm.c's header. The third counts the tokens.
_LLM_C = {struct.pack("<ii", 20240520, 1): "<u2", struct.pack("<ii", 20240801, 7): "<u4"}
_LLM_C_BYTES = 1024
#: Tokens may begin with any bytes, so only a name can tell that a file holds something else.
_TEXT = re.compile(r"\.(txt|md|jsonl?|ndjson|csv|tsv)(\.\w+)?$", re.I)
_WRAPPED = re.compile(r"\.(gz|bz2|xz|zstd?|lz4|zip|tar|npz|pth?|pkl|h5|hdf5|safetensors|mds|parquet)$", re.I)


def open_flat(path: Path, head: bytes, dtype: np.dtype[Any] | None) -> Run:
    file = FileVersion.of(path)
    if is_npy(path, head):
        with path.open("rb") as stream:
            layout = read_header(file.source, stream, file.size)
        if layout.order == "F" and len(layout.shape) > 1:
            raise ValueError(
                f"{file.source} is stored column by column, so its tokens do not follow each other. "
                "Save np.ascontiguousarray of it."
            )
    elif stated := _LLM_C.get(head[:8]):
        layout = Layout((int.from_bytes(head[8:12], "little"),), np.dtype(stated))
        if file.size != _LLM_C_BYTES + layout.nbytes:
            raise layout.mismatch(file.source, f"it holds {max(0, file.size - _LLM_C_BYTES):,}")
    else:
        layout = _bare(file, head, dtype)
    check_type(file.source, layout.dtype, dtype)
    return Stored(file, file.size - layout.nbytes, math.prod(layout.shape), layout.dtype)


def _bare(file: FileVersion, head: bytes, dtype: np.dtype[Any] | None) -> Layout:
    if _TEXT.search(file.path.name):
        raise ValueError(
            f"{file.source} is named as text, not as tokens. Tokenize it once with "
            "`headrace convert DATA OUT --tokenizer NAME_OR_FILE`, and open OUT."
        )
    if _WRAPPED.search(file.path.name):
        raise ValueError(
            f"{file.source} is named as a compressed file or a container, whose bytes are not tokens. "
            "Unpack it, or save its tokens with np.save."
        )
    if dtype is None:
        raise ValueError(
            f"{file.source} has no header and no .idx beside it, so nothing tells how many bytes a token "
            "takes. Give the type that it was written with, as in dtype='uint16' or dtype='uint32'."
        )
    if file.size % dtype.itemsize:
        raise ValueError(
            f"{file.source} has {file.size:,} bytes, which is no whole number of {dtype.name} tokens. "
            "It is cut off, or has another dtype."
        )
    if dtype.itemsize > 1 and len(head) >= 64 * dtype.itemsize:
        first = np.frombuffer(head, dtype)
        # The upper halves of tokens from a vocabulary of up to 2**18.
        if 0 <= first[1::2].min() <= first[1::2].max() < 4 and len(np.unique(first[::2])) > 16:
            raise ValueError(
                f"read as {dtype.name}, {file.source} begins with {first[:6].tolist()}, and every second "
                "token stays that small. It was written with a wider type: give that as dtype."
            )
    return Layout((file.size // dtype.itemsize,), dtype)


def check_type(source: str, stated: np.dtype[Any], given: np.dtype[Any] | None) -> None:
    if stated.kind not in "iu":
        raise ValueError(f"{source} holds {stated.name}, but tokens are whole numbers. Save them as such.")
    if given is not None and given.name != stated.name:
        raise ValueError(
            f"dtype is {given.name}, but {source} says that it holds {stated.name}. Leave it out."
        )
