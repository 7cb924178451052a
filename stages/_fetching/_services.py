"""What a loader answers other ranks about. That goes on until the loader has gone on every rank."""

import weakref
from abc import ABC, abstractmethod
from functools import cache, partial
from typing import Any

from ...pipeline._internal import background
from ...store import Ranks
from ...store._internal import group_of


class Service(ABC):
    """All ranks make one together. It runs on the background loop, and must not refer to its `user`."""

    def __init__(self, ranks: Ranks, user: object, doing: str) -> None:
        post = group_of(ranks).post
        assert post is not None
        self._rank, self._size, self._post = ranks.rank, ranks.size, post
        self.user = weakref.ref(user)
        self._number = self._post.new_number()
        _offered(ranks)[self._number] = self
        self._post.offer(self._number, self._serve)
        group_of(ranks).meetings.meet(doing, None)

    async def ask(self, rank: int, request: Any) -> Any:
        if rank == self._rank:
            return await self.answer(request)
        return await self._post.ask(rank, self._number, request)

    @abstractmethod
    async def answer(self, request: Any) -> Any: ...

    async def before_exit(self) -> None:  # noqa: B027
        """This rank is ending. It answers until all have."""

    async def close(self) -> None:  # noqa: B027
        """No rank wants an answer any more, so none must be left waiting."""

    async def _serve(self, request: Any) -> tuple[Any, tuple[()]]:
        return await self.answer(request), ()

    async def withdraw(self) -> None:
        self._post.withdraw(self._number)
        await self.close()


def sweep(ranks: Ranks) -> None:
    """End the services that no rank uses any more. All ranks call this together."""
    if ranks.size > 1 and (services := _offered(ranks)):
        unused = {number for number, service in services.items() if service.user() is None}
        for number in set.intersection(*group_of(ranks).meetings.meet("freeing unused loaders", unused)):
            background.run(services.pop(number).withdraw)


@cache
def _offered(ranks: Ranks) -> dict[int, Service]:
    services: dict[int, Service] = {}
    background.before_exit(partial(_before_exit, services))
    return services


def _before_exit(services: dict[int, Service]) -> None:
    for service in list(services.values()):
        background.run(service.before_exit)
