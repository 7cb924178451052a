"""Work that rank 0 does for the whole job, such as listing a folder, without the ranks having to meet."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from typing import Any

import trio

from ...pipeline._internal import background
from ._collectives import Collectives
from ._post import Post

_SERVICE = -1

#: A function, its arguments, and how often the asker has made that call before.
_Call = tuple[Callable[..., Any], tuple[Hashable, ...], int]


class Once:
    def __init__(self, post: Post, everyone: Collectives) -> None:
        self._post, self._everyone = post, everyone
        self._rank, self._size = everyone.rank, everyone.size
        self._made: Counter[Hashable] = Counter()
        self._results: dict[_Call, Future[Any]] = {}
        self._taken: Counter[_Call] = Counter()
        self._lock = threading.Lock()
        if everyone.rank == 0:
            post.offer(_SERVICE, self._serve, urgent=False)

    def __call__(self, function: Callable[..., Any], arguments: tuple[Hashable, ...]) -> Any:
        self._made[function, arguments] += 1
        call = (function, arguments, self._made[function, arguments])
        if self._rank == 0:
            return self._result(call)
        # Each rank can name only the one before it.
        noted = self._everyone.noting("rank 0 looks at the data", 0, patient=True)
        with suppress(Exception), noted if self._rank == 1 else nullcontext():
            return background.run(self._post.ask, 0, _SERVICE, call)
        # It may work here, on a disk that rank 0 lacks. If not, the error is this rank's own.
        return function(*arguments)

    async def _serve(self, call: _Call) -> tuple[Any, tuple[()]]:
        return await trio.to_thread.run_sync(self._result, call, abandon_on_cancel=True), ()

    def _result(self, call: _Call) -> Any:
        with self._lock:
            first = call not in self._results
            result = self._results.setdefault(call, Future())
            self._taken[call] += 1
            if self._taken[call] == self._size:
                del self._results[call], self._taken[call]
        if first:
            try:
                result.set_result(call[0](*call[1]))
            except BaseException as error:
                result.set_exception(error)
        return result.result()
