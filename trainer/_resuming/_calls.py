"""Recognising the calls that a script repeats when it is run again."""

from collections.abc import Mapping

#: Each call that has returned, by its place and arguments, with an evaluation's result.
Record = dict[str, dict[str, float] | None]


class Calls:
    """The calls of `train` and `evaluate` that the script itself has made, and not its callbacks.

    A call is recorded when it returns. So a checkpoint lists those before the one that saved it, and a call
    that is tried again after an error keeps its place.
    """

    def __init__(self) -> None:
        self.record: Record = {}
        self._earlier: Mapping[str, dict[str, float] | None] = {}
        self._trainings = self._evaluations = 0

    def follow(self, earlier: Record) -> None:
        """Compare the coming calls with those of an earlier launch."""
        self._earlier = earlier

    def name_training(self, arguments: str) -> str:
        """A name for the call of `train` that is under way, which it has in each launch."""
        return f"{self._trainings + 1} train({arguments})"

    def repeats_training(self, arguments: str) -> bool:
        return self.name_training(arguments) in self._earlier

    def earlier_result(self, arguments: str) -> dict[str, float] | None:
        """What the evaluation that comes next returned in the earlier launch, if that made it too."""
        result = self._earlier.get(self._evaluation(arguments))
        return None if result is None else dict(result)

    def trained(self, arguments: str) -> None:
        if not self.repeats_training(arguments):
            self._earlier = {}
        self.record[self.name_training(arguments)] = None
        self._trainings, self._evaluations = self._trainings + 1, 0

    def evaluated(self, arguments: str, result: dict[str, float]) -> None:
        self.record[self._evaluation(arguments)] = dict(result)
        self._evaluations += 1

    def _evaluation(self, arguments: str) -> str:
        return f"{self._trainings}.{self._evaluations + 1} evaluate({arguments})"
