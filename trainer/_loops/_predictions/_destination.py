"""Where predictions go: a folder that appears whole, and replaces nothing but its own earlier output."""

import json
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ....store._internal import explained, sync_folder
from ..._resuming._lock import locked
from ..._team._team import Team

#: The group's attribute that says who wrote it.
_MARK = "headrace_predictions"


class Destination:
    """All ranks call its methods together, and rank 0 acts."""

    def __init__(self, path: Path, team: Team, owner: dict[str, str]) -> None:
        self.path = path
        self._team = team
        self._owner = owner
        self._work = path.with_name(f".{path.name}.partial")
        #: For the ranks' rows, and for the group until it is whole.
        self.scratch, self.draft = self._work / "rows", self._work / "new"

    def check(self) -> bool:
        """Whether its own earlier output is there. Raises if anything else is."""
        self._team.by_leader("checking where predictions go", self._refuse_foreign)
        return self._team.meet("looking for earlier predictions", (self.path / "zarr.json").exists())[0]

    def attributes(self, arrays: list[str], **facts: int) -> dict[str, Any]:
        return {_MARK: {**self._owner, "arrays": arrays, **facts}}

    def writing(self) -> AbstractContextManager[None]:
        return explained(f"writing the predictions for {self.path}", "Any earlier ones there are intact.")

    @contextmanager
    def staged(self) -> Iterator[None]:
        with ExitStack() as stack:
            self._team.by_leader("making room for predictions", lambda: self._prepare(stack))
            yield

    def publish(self) -> None:
        self._team.by_leader("finishing the predictions", self._move_into_place)

    def _prepare(self, stack: ExitStack) -> None:
        self._refuse_foreign()
        try:
            stack.enter_context(locked(self._work))
        except RuntimeError:
            raise RuntimeError(
                f"Another job is writing predictions to {self.path}, and the two would mix their rows. Wait "
                "for it, or choose another path."
            ) from None
        stack.callback(shutil.rmtree, self._work, ignore_errors=True)
        for left in filter(Path.is_dir, list(self._work.iterdir())):  # by a job that was killed
            shutil.rmtree(left)
        self.scratch.mkdir()

    def _move_into_place(self) -> None:
        for written in (*self.draft.rglob("*"), self.draft):
            sync_folder(written)
        self._refuse_foreign()
        if self.path.exists():
            self.path.rename(self._work / "old")
        self.draft.rename(self.path)
        sync_folder(self.path.parent)

    def _refuse_foreign(self) -> None:
        if not self.path.exists() or (self.path.is_dir() and not any(self.path.iterdir())):
            return
        try:
            mark = json.loads((self.path / "zarr.json").read_bytes())["attributes"][_MARK]
            owner, known = {key: mark[key] for key in self._owner}, {"zarr.json", *mark["arrays"]}
        except (OSError, ValueError, KeyError, TypeError):
            holds = "something other than predictions"
        else:
            if owner != self._owner:
                holds = f"the predictions of {owner['model']!r} on its {owner['mode']!r} loader"
            elif added := {each.name for each in self.path.iterdir()} - known:
                holds = f"{min(added)!r} besides earlier predictions"
            else:
                return
        raise FileExistsError(
            f"{self.path} holds {holds}, which predicting there would destroy. Remove it, or choose another "
            "path."
        )
