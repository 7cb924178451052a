"""Object stores and web servers, through TensorStore, which finds the credentials and retries."""

import json
import os
import re
import ssl
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit
from urllib.request import HTTPSHandler, build_opener

from ..._data._machine import MachineFault, SourceChanged
from ..._data._reader import listed
from .._stamps import LOOKS_AT_ONCE, Stamp
from ._dates import dated
from ._forks import Handle, tensorstore_is_barred
from ._storage import METADATA, Storage, Witness

_DRIVERS = {"s3": "s3", "gs": "gcs", "http": "http", "https": "http"}
#: TensorStore's own 32 retries would take a quarter of an hour to report a mistyped host.
_RETRIES = {"max_retries": 6, "initial_delay": "0.5s", "max_delay": "16s"}
#: What other S3 tools read from the environment, by precedence.
_S3_VARIABLES = {
    "endpoint": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
    "aws_region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
}
#: TensorStore's version of a value that has no strong ETag.
_NO_TAG = b"\x10"
_ASKED_AT_ONCE = 4096


class Remote(Storage):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        import tensorstore

        parts = urlsplit(url)
        # Messages leave out the password and the query, which may hold a token.
        self._url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        if parts.scheme not in _DRIVERS:
            raise ValueError(
                f"{self.name()} is a URL of a kind that cannot be read. Use s3://, gs://, https:// or "
                "http://, or copy the data to a disk."
            )
        self._driver = _DRIVERS[parts.scheme]
        self.check_readable()
        try:
            self._opened_with = {**self._spec(url), **options}
            self._store = Handle(tensorstore.KvStore.open(self._opened_with).result())
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"{self.name()} cannot be opened with the storage_options [{listed(options)}] "
                f"({reason(error)!r}). They are those of TensorStore's {self._driver!r} driver."
            ) from None
        self._nodes: list[str] | None = None

    def _spec(self, url: str) -> dict[str, Any]:
        spec: dict[str, Any] = {"driver": self._driver, f"{self._driver}_request_retries": _RETRIES}
        if self._driver == "http":
            parts = urlsplit(url)
            return spec | {"base_url": parts._replace(path=f"{parts.path.rstrip('/')}/").geturl()}
        bucket, _, path = url.partition("://")[2].partition("/")
        spec |= {"bucket": bucket, "path": f"{path.rstrip('/')}/".lstrip("/")}
        if self._driver == "s3":
            for option, variables in _S3_VARIABLES.items():
                if value := next(filter(None, map(os.environ.get, variables)), None):
                    spec[option] = value.rstrip("/")
        return spec

    def name(self, prefix: str = "") -> str:
        return repr(f"{self._url}/{prefix}".rstrip("/"))

    def get(self, key: str, part: slice = slice(None)) -> bytes | None:
        return self.versioned(key, part)[0]

    def versioned(self, key: str, part: slice = slice(None)) -> tuple[bytes | None, bytes]:
        """The value, and the server's tag for this version of it."""
        with self._reaching(key):
            found = self._store.get().read(key, byte_range=part).result()
        return bytes(found.value) if found.state == "value" else None, found.stamp.generation

    def witness(self, key: str, source: str) -> Witness:
        return _Tagged(self, key, source)

    def absent(self, keys: Iterable[str], source: str) -> list[str]:
        return [key for key, tag in self._tags(keys).items() if tag is None]

    def _tags(self, keys: Iterable[str]) -> dict[str, bytes | None]:
        with self._reaching(""):
            heads = {key: self._store.get().read(key, byte_range=slice(0, 0)) for key in keys}
            found = {key: head.result() for key, head in heads.items()}
        return {key: None if x.state == "missing" else x.stamp.generation for key, x in found.items()}

    def cache_facts(self) -> object:
        return self._opened_with

    def stamps(self, keys: Sequence[str]) -> Iterator[Stamp]:
        has_tags = self.versioned(keys[0])[1] != _NO_TAG
        for first in range(0, len(keys), _ASKED_AT_ONCE):
            some = keys[first : first + _ASKED_AT_ONCE]
            tags = self._tags(some) if has_tags else dict.fromkeys(some, _NO_TAG)
            yield from (Stamp(f"{key} {tag!r}") for key, tag in tags.items() if tag != _NO_TAG)
            if untagged := [key for key, tag in tags.items() if tag == _NO_TAG]:
                yield from self._dates(untagged)

    def _dates(self, keys: list[str]) -> list[Stamp]:
        stamps: list[Stamp | None] = [None]
        if self._driver == "http":
            opener = build_opener(HTTPSHandler(context=ssl.create_default_context()))
            with self._reaching(""), ThreadPoolExecutor(LOOKS_AT_ONCE) as threads:
                stamps = list(threads.map(partial(dated, opener, self._opened_with), keys))
        if None in stamps:
            raise ValueError(
                f"cache= cannot tell whether {self.name(keys[stamps.index(None)])} has changed between "
                "launches: its server sends neither a strong ETag nor Last-Modified. Leave cache out, or "
                "copy the store to a disk."
            )
        return list(filter(None, stamps))

    def keys(self, prefix: str) -> list[str] | None:
        with suppress(LookupError, MachineFault):  # Leave to read is not leave to list.
            return self._listing(prefix)
        return None

    def children(self, prefix: str) -> list[str]:
        if self._nodes is None:
            keys = self._consolidated() or self._listing()
            self._nodes = [key.rpartition("/")[0] for key in keys if key.rpartition("/")[2] in METADATA]
        return [
            node.rpartition("/")[2] for node in self._nodes if node and node[: node.rfind("/") + 1] == prefix
        ]

    def kvstore(self, prefix: str) -> Any:
        return self._store.get() + prefix

    def check_readable(self) -> None:
        if tensorstore_is_barred():
            raise RuntimeError(
                f"{self.name()} is fetched by TensorStore, which cannot run after a fork. Give the reader "
                "itself to Headrace's Loader, or give torch's DataLoader multiprocessing_context='spawn', or "
                "copy the store to a disk."
            )

    def _consolidated(self) -> list[str]:
        """The metadata keys that the root lists. This spares a listing, which would name every chunk."""
        try:
            if (root := self.get("zarr.json")) is not None:
                return [f"{name}/zarr.json" for name in json.loads(root)["consolidated_metadata"]["metadata"]]
            return list(json.loads(self.get(".zmetadata") or b"")["metadata"])
        except (ValueError, KeyError, TypeError):
            return []

    def _listing(self, prefix: str = "") -> list[str]:
        if self._driver == "http":
            raise LookupError(
                f"the arrays in {self.name()} cannot be listed: it is on a web server and has no "
                "consolidated metadata. Name them with fields=, or run zarr.consolidate_metadata on it."
            )
        with self._reaching(""):
            return [key.decode() for key in self.kvstore(prefix).list().result()]

    @contextmanager
    def _reaching(self, key: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError) as error:
            raise MachineFault(
                f"{self.name(key)} could not be fetched ({reason(error)!r}). Check the address, the "
                "credentials, storage_options and, for shards, that the server supports range requests."
            ) from None


class _Tagged:
    def __init__(self, remote: Remote, key: str, source: str) -> None:
        self._remote, self._key, self._source = remote, key, source
        self._version = remote.versioned(key)

    def check_unchanged(self) -> None:
        if (now := self._remote.versioned(self._key)) != self._version:
            raise SourceChanged.of(self._source, "was removed" if now[0] is None else "changed")


def reason(error: Exception) -> str:
    """A library's message, without TensorStore's attachments and without the secrets of a URL."""
    text = re.split(r" \[[a-z_ ]+=", str(error))[0]
    return re.sub(r"(?<=://)[^/\s]*@|\?[^\s\"']+", "", text)[:400]
