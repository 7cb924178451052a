"""Files of tokens that tell of no documents: bare ones, `.npy`, and llm.c's, which have a header."""

import math
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np

from ..._data._columns import Array
from .._files import Layout
from .._numpy import is_npy, read_header
from .._versions import FileVersion
from ._runs import Run, Stored

#: The first two numbers in llm.c's header. The third counts the tokens.
_LLM_C = {struct.pack("<ii", 20240520, 1): "<u2", struct.pack("<ii", 20240801, 7): "<u4"}
_LLM_C_BYTES = 1024
#: Twice the largest in use.
_VOCABULARY = 2**21
#: So many rows at the start of a source are looked at for padding, and so many tokens at their ends.
FIRST_ROWS, _PADS = 256, 4
_LONGEST_PADDED = 2**15
#: Tokens may begin with any bytes, so a short signature tells nothing. These are zip's (as from
#: `torch.save`), Zstandard's, LitGPT's and that of Megatron's index.
_SIGNATURES = (b"PK\3\4", b"\x28\xb5\x2f\xfd", b"LITPKDS", b"MMIDIDX")
_ASCII = re.compile(rb"[\t\n\r -~]{32,}")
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
    run = Stored(file, file.size - layout.nbytes, math.prod(layout.shape), layout.dtype)
    if len(layout.shape) > 1 and 0 < (width := layout.shape[-1]) <= _LONGEST_PADDED and run.size:
        rows = run.read(np.array([0]), np.array([min(run.size, FIRST_ROWS * width)]))
        check_unpadded(file.source, rows.reshape(-1, width))
    return run


def _bare(file: FileVersion, head: bytes, dtype: np.dtype[Any] | None) -> Layout:
    if _TEXT.search(file.path.name):
        raise ValueError(
            f"{file.source} is named as text, not as tokens. Tokenize it once with "
            "`headrace convert DATA OUT --tokenizer NAME_OR_FILE`, and open OUT."
        )
    if _WRAPPED.search(file.path.name) or head.startswith(_SIGNATURES):
        raise ValueError(
            f"{file.source} is named or begins as a compressed file or a container, whose bytes are not "
            "tokens. Unpack it, or save its tokens with np.save."
        )
    if (dtype is None or dtype.itemsize > 1) and _ASCII.fullmatch(head):
        raise ValueError(
            f"{file.source} holds text, not tokens: it begins with {head[:40].decode()!r}. Leave it out, or "
            "if it stands for a file in Git LFS, fetch that."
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
    if fault := _misread(np.frombuffer(head, dtype)):
        raise ValueError(
            f"read as {dtype.name}, {file.source} begins with {np.frombuffer(head, dtype)[:6].tolist()}, "
            f"{fault}: give that as dtype. If these are its tokens, save them with np.save."
        )
    return Layout((file.size // dtype.itemsize,), dtype)


def _misread(first: Array) -> str | None:
    if not 0 <= (least := int(first.min())) <= (most := int(first.max())) < _VOCABULARY:
        return f"and no vocabulary has {least if least < 0 else most:,}. It was written with another type"
    # Read in halves, every second number is an upper half.
    upper = int(first[1::2].max()) + 1 if len(first) >= 64 else _VOCABULARY
    if upper <= _VOCABULARY >> 16 and len(np.unique(first[::2])) > 2 * upper:
        return "and every second token stays that small. It was written with a wider type"
    return None


def check_unpadded(source: str, rows: Array) -> None:
    """Of rows of one length, too many end or begin with a run of one token that is not all they have."""
    if rows.shape[1] <= _PADS:
        return
    for edge in (rows[:, -_PADS:], rows[:, :_PADS]):
        is_run = (edge == edge[:, :1]).all(1) & (rows != edge[:, :1]).any(1)
        pads, counts = np.unique(edge[is_run, 0], return_counts=True)
        if counts.max(initial=0) > max(2, len(rows) // 4):
            raise padded(source, f"its rows are filled up with the token {pads[counts.argmax()]}")


def padded(source: str, sign: str) -> ValueError:
    return ValueError(
        f"{source} is padded ({sign}), and the padding would be packed as if it were text. Tokenize it "
        "without padding, or read its rows as they are with open_data."
    )


def check_type(source: str, stated: np.dtype[Any], given: np.dtype[Any] | None) -> None:
    if stated.kind not in "iu":
        raise ValueError(f"{source} holds {stated.name}, but tokens are whole numbers. Save them as such.")
    if given is not None and given.name != stated.name:
        raise ValueError(
            f"dtype is {given.name}, but {source} says that it holds {stated.name}. Leave it out."
        )
