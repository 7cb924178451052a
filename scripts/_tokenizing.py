"""`headrace convert --tokenizer`: from text to a folder with Megatron's `.bin` and `.idx`."""

import argparse
import os
import re
import shutil
import struct
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from ._new_store import staged
from ._reading import Array
from ._terminal import say

#: What tokenizers call the end of a document. The first that one has is taken.
_ENDS = ("end.?of.?text", "end.?of.?(doc|document|sentence)", "eod", "eos", "/s", "sep")
#: In characters: the text for one call, the most of one document in it, and what is looked at around a cut.
_BATCH, _PIECE, _CONTEXT = 2**17, 2**16, 256
#: A sequence's length is an int32, so a longer document is several.
_LONGEST = 2**30


class _Piece(NamedTuple):
    text: str
    #: How many of its tokens are only context, and belong to the piece before.
    repeated: int
    is_last: bool


def write_tokens(options: argparse.Namespace) -> None:
    settings = dict(options.option)
    encoding = str(settings.pop("encoding", "utf-8"))
    if unused := [*settings, *(f"--{x}" for x in ("labels", "responses", "size") if getattr(options, x))]:
        raise ValueError(f"{unused[0]} has no meaning with --tokenizer. Leave it out.")
    try:
        import tokenizers

        from ._texts import Texts
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'--tokenizer needs {error.name}. In Headrace\'s folder, run: pip install ".[text]"'
        ) from None
    texts = Texts(options.data, options.samples, encoding)
    encoder = _Encoder(_load(tokenizers.Tokenizer, options.tokenizer), options.end_token)
    bar = tqdm(total=texts.size, desc="tokenizing", unit="B", unit_scale=True, disable=None)
    with bar, staged(options.out) as folder:

        def pieces() -> Iterator[tuple[Array, bool]]:
            for batch in encoder.encode(texts):
                bar.update(texts.done - bar.n)
                yield from batch

        count, documents = _write(folder, encoder.framed(pieces()), encoder.dtype)
        if not count:
            raise ValueError(f"{options.data} holds no text that gives a token, so nothing was written.")
    say(f"Wrote {count:,} tokens of {documents:,} documents to {options.out}, as {encoder.dtype.name}")


def _load(kind: Any, name: str) -> Any:
    """Without the truncation and padding that a file keeps from whatever its tokenizer did last."""
    # Before version 1, the library's own threads would idle between calls. It releases the GIL for ours.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    path = Path(name).expanduser()
    try:
        if path.exists() or path.suffix == ".json" or path.is_absolute():
            tokenizer = kind.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
        else:
            tokenizer = kind.from_pretrained(name)
        if hasattr(tokenizer, "compile"):  # since version 1
            tokenizer.truncation = tokenizer.padding = None
            return tokenizer.compile()
    except Exception as error:  # The library has no narrower type.
        raise ValueError(
            f"the tokenizer {name!r} cannot be loaded ({str(error)[:200]}). Give a tokenizer.json, its "
            "folder, or the name of a model on Hugging Face that has one."
        ) from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _end_token(tokenizer: Any) -> str:
    added = (
        tokenizer.added_tokens if hasattr(tokenizer, "added_tokens") else tokenizer.get_added_tokens_decoder()
    )
    names = [added[number].content for number in sorted(added)]
    return next((x for end in _ENDS for x in names if re.fullmatch(rf"\W+{end}\W+", x, re.I)), "")


class _Encoder:
    def __init__(self, tokenizer: Any, end: str | None) -> None:
        self._encode_batch = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)
        vocabulary, end = tokenizer.get_vocab(), _end_token(tokenizer) if end is None else end
        if end and end not in vocabulary:
            raise ValueError(f"the tokenizer has no token {end!r}. Give --end-token one as it spells it.")
        say(f"Documents end with {end!r}" if end else "Documents end with no token. --end-token names one.")
        # What the tokenizer puts around any text, such as a token for the beginning, shows around one word.
        words = sorted(vocabulary, key=lambda word: (not word.isalpha(), len(word), word))
        if (word := next((word for word in words if self._ids([word])[0]), None)) is None:
            raise ValueError("the tokenizer gives no token for any word. Train it, or name another.")
        (own,), whole = self._ids([word]), tokenizer.encode(word).ids
        at = next(at for at in range(len(whole)) if whole[at : at + len(own)] == own)
        self.dtype = np.dtype("<u2" if max(*vocabulary.values(), *whole) < 2**16 else "<i4")
        self._before, self._after = (np.array(x, self.dtype) for x in (whole[:at], whole[at + len(own) :]))
        self._end = np.array([vocabulary[end]] if end else [], self.dtype)

    def encode(self, documents: Iterable[Iterable[str]]) -> Iterator[list[tuple[Array, bool]]]:
        """Batches of pieces in order, each piece with whether it ends its document."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        waiting: deque[Future[list[tuple[Array, bool]]]] = deque()
        batch, size = [], 0
        with ThreadPoolExecutor(cores) as pool:
            for piece in (piece for document in documents for piece in self._pieces(document)):
                batch.append(piece)
                if (size := size + len(piece.text) + 16) >= _BATCH:
                    waiting.append(pool.submit(self._encode, batch))
                    batch, size = [], 0
                if len(waiting) > 2 * cores:
                    yield waiting.popleft().result()
            waiting.append(pool.submit(self._encode, batch))
            yield from (each.result() for each in waiting)

    def _encode(self, batch: list[_Piece]) -> list[tuple[Array, bool]]:
        found = self._ids([piece.text for piece in batch])
        return [
            (np.array(ids[x.repeated :], self.dtype), x.is_last) for x, ids in zip(batch, found, strict=True)
        ]

    def _ids(self, texts: list[str]) -> list[list[int]]:
        try:
            return [each.ids for each in self._encode_batch(texts, add_special_tokens=False)]
        except Exception as error:
            raise ValueError(f"the tokenizer fails on this text, so nothing was written: {error}") from None

    def _pieces(self, document: Iterable[str]) -> Iterator[_Piece]:
        """A tokenizer takes a hundred times a text's size, and one core, so a long document is cut."""
        text, repeated = "", 0
        for block in (part[at : at + _PIECE] for part in document for at in range(0, len(part), _PIECE)):
            text += block
            if len(text) > _PIECE and (found := self._cut(text)):
                yield _Piece(text[: found[0]], repeated, is_last=False)
                text, repeated = text[found[0] - _CONTEXT :], found[1]
        yield _Piece(text, repeated, is_last=True)

    def _cut(self, text: str) -> tuple[int, int] | None:
        """A place near the end at which the tokens before do not depend on what follows, and their count.

        The next piece begins with that context, since many tokenizers mark the start of a text.
        """
        last = len(text) - _CONTEXT
        ends = [x.start() for x in re.compile(r"(?<=\S)\s").finditer(text, last - 8 * _CONTEXT, last)]
        for at in (*ends[:-17:-1], *range(last, last - 16, -1)):
            before, both = self._ids([text[at - _CONTEXT : at], text[at - _CONTEXT : at + _CONTEXT]])
            if both[: len(before)] == before:
                return at, len(before)
        return None

    def framed(self, pieces: Iterable[tuple[Array, bool]]) -> Iterator[tuple[Array, bool]]:
        """With the tokens around each document. Documents without tokens are left out."""
        last = None
        for tokens, is_last in pieces:
            if len(tokens):
                tokens, last = np.append(self._before, tokens) if last is None else tokens, tokens[-1]
                yield tokens, False
            if is_last and last is not None:
                ends = len(self._end) and np.append(last, self._after)[-1] == self._end[0]
                yield self._after if ends else np.append(self._after, self._end), True
                last = None


def _write(folder: Path, pieces: Iterable[tuple[Array, bool]], dtype: np.dtype[Any]) -> tuple[int, int]:
    """Gives the counts of tokens and documents."""
    count = length = sequences = documents = 0
    with (
        (folder / "tokens.bin").open("wb") as data,
        (folder / "tokens.idx").open("wb") as index,
        tempfile.TemporaryFile(dir=folder) as offsets,
        tempfile.TemporaryFile(dir=folder) as firsts,
    ):
        header = struct.Struct("<9sQBQQ")
        index.seek(header.size)
        firsts.write(bytes(8))
        for tokens, is_last in pieces:
            data.write(tokens.data)
            length += len(tokens)
            if is_last or length >= _LONGEST:
                index.write(struct.pack("<i", length))
                offsets.write(struct.pack("<q", count * dtype.itemsize))
                count, length, sequences = count + length, 0, sequences + 1
            if is_last:
                firsts.write(struct.pack("<q", sequences))
                documents += 1
        for part in (offsets, firsts):
            part.seek(0)
            shutil.copyfileobj(part, index)
        index.seek(0)
        index.write(header.pack(b"MMIDIDX", 1, 8 if dtype.itemsize == 2 else 4, sequences, documents + 1))
    return count, documents
