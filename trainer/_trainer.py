"""The entry points."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

import torch

from ..stages import Loader
from ._checks import check_name, optional_count
from ._layouts._optimizers import parameters_of
from ._layouts._schedulers import check_schedule, follows_loss
from ._loops._descent import Algorithm, Descent
from ._loops._evaluation import Evaluator
from ._loops._intake import Intake
from ._loops._predictions._pass import predict
from ._loops._training import Training
from ._model._model import Model, Step, model_core
from ._reporting import Reporter
from ._resuming._checkpoint import Checkpoint, Schedule
from ._resuming._finite import StopOnNonFinite
from ._resuming._run_folder import RunFolder
from ._resuming._run_state import RunState
from ._state._callback import Callback, Hooks
from ._state._course import Course, Limits
from ._state._settings import Settings
from ._team._signals import Signals
from ._tournament import Tournament, among_trainers


class Trainer:
    """Trains and evaluates models on loaders.

    Its ranks are those of its loaders. Each of them makes the same calls of `train` and `evaluate`.

    Args:
        loaders: A `Loader` for each mode in use: `train`, `validation`, `test`, `tournament` or `predict`.
        run_dir: The folder for checkpoints and logs. If it holds a checkpoint, the run resumes from there.
        seed: Seeds the initializers, and torch at the first `train`, unless the run resumes.
        device: Where modules and batches go. `"auto"` is CUDA if there is one, and otherwise the CPU.
        precision: `"bfloat16"` or `"float16"` runs the step function under autocast.
        accumulate: How many batches make one optimizer step.
        validate_every: The optimizer steps between validations. By default, one follows each epoch.
        algorithm: `algorithm(context, update)` trains on one batch, in place of a single `update()`.
            `update(step, optimizer)` runs a step function, and minimises its loss with the named optimizer.
        callbacks: `Callback` objects. A `Checkpoint` among them says when to save.
        progress: Whether to show progress on standard error.
        trace: Whether to write `trace.json`, which Perfetto opens, to the run folder.
        name: What its description calls it.
    """

    def __init__(
        self,
        loaders: Mapping[str, Loader],
        *,
        run_dir: str | os.PathLike[str] | None = None,
        seed: int = 0,
        device: str | torch.device = "auto",
        precision: Literal["float32", "bfloat16", "float16"] = "float32",
        accumulate: int = 1,
        validate_every: int | None = None,
        algorithm: Algorithm | None = None,
        callbacks: Iterable[Callback] = (),
        progress: bool = True,
        trace: bool = False,
        name: str = "trainer",
    ) -> None:
        check_name(name, "trainer")
        if not (algorithm is None or callable(algorithm)):
            raise TypeError(f"algorithm is {algorithm!r}. Pass a function algorithm(context, update).")
        self.name = name
        self._algorithm = algorithm
        settings = Settings(
            loaders,
            seed=seed,
            device=device,
            precision=precision,
            accumulate=accumulate,
            validate_every=validate_every,
        )
        self._settings, self._team = settings, settings.team
        hooks = Hooks(self, callbacks)
        path = None if run_dir is None else Path(run_dir).expanduser().resolve()
        folder = RunFolder(path, Schedule(hooks.callbacks), self._team)
        in_tournament = any(isinstance(each, Tournament) for each in hooks.callbacks)
        self._run = RunState(settings, hooks, folder, in_tournament=in_tournament)
        device = settings.device
        self._reporter = Reporter(folder.path, self._team, progress=progress, device=device, trace=trace)
        intakes = {loader: Intake(loader, device) for loader in loaders.values()}  # modes may share one
        self._intakes = {mode: intakes[loader] for mode, loader in loaders.items()}
        self._evaluator = Evaluator(settings, self._intakes, hooks, self._reporter)
        hooks.join(folder.path)

    @property
    def seeds(self) -> dict[str, int]:
        """`root` is the given seed, `model` seeds the initializers and torch, and `data` orders training."""
        data = {"data": self._intakes["train"].core.seed} if "train" in self._intakes else {}
        return {"root": self._settings.seed, "model": self._settings.model_seed, **data}

    def __str__(self) -> str:
        settings, run, ranks = self._settings, self._run, self._team.ranks
        title = f"Trainer {self.name!r}" + (f", {ranks.group} of {ranks.groups}" if ranks.groups > 1 else "")
        facts = {
            "ranks": f"{ranks.size}, on {settings.device.type}, in {settings.precision.name}",
            "algorithm": "gradient descent" if self._algorithm is None else _name(self._algorithm),
            "accumulate": settings.accumulate,
            "validate every": settings.validate_every,
            "seeds": ", ".join(f"{name} {seed}" for name, seed in self.seeds.items()),
            "run folder": run.folder.path and repr(str(run.folder.path)),
            "callbacks": ", ".join(map(_name, run.hooks.callbacks)),
            **{f"{mode} loader": _size(intake) for mode, intake in self._intakes.items()},
            **{f"model {course.model.name!r}": _place(course) for course in run.courses},
        }
        return "\n".join([title, *(f"  {name}: {fact}" for name, fact in facts.items() if fact)])

    def train(
        self,
        model: Model,
        *,
        epochs: int | None = None,
        batches: int | None = None,
        seconds: float | None = None,
    ) -> None:
        """Train until a limit is reached or a callback stops it, and validate on the way and at the end.

        `epochs` and `batches` (optimizer steps) are totals over all calls and launches: a finished run does
        nothing, and a larger total goes on from where the last call ended. `seconds` count from this call.
        A script that is run again skips the calls before the one that saved the checkpoint.

        On SIGTERM, SIGUSR1 or SIGINT it finishes the optimizer step, saves, and raises `SystemExit` with
        status 75, or 130 for SIGINT. At a prompt or in a notebook, SIGINT raises `KeyboardInterrupt` instead.
        """
        run, reporter, evaluator = self._run, self._reporter, self._evaluator
        limits, intake = Limits(epochs, batches, seconds), self._intake("train")
        _check_trainable(model, self._settings.loaders)
        _check_ends(limits, run.hooks.callbacks)
        reporter.announce(intake.loader, self._settings.device)
        steps = intake.core.steps and -(-intake.core.steps // self._settings.accumulate)
        plan = {"limits": limits.numbers, "steps_per_epoch": steps}
        with (
            Signals(self._team) as signals,
            self._prepared("starting to train", "train", limits.common),
            reporter.call(model, "train", signals, run.folder.wait, **plan),
            among_trainers(run, evaluator, model, limits, signals, aloud=reporter.shows_progress) as rounds,
        ):
            own_arguments = ", ".join([repr(model.name), *limits.arguments])
            arguments = self._team.meet("naming the call", own_arguments)[0]  # the ranks' seconds may differ
            resumes = run.resumes(model)
            skipped = run.skip_training(model, limits, arguments)
            course = skipped or run.course_to_train(model)
            if resumes:
                reporter.resumed(course.context, run.folder.path)
            if skipped is None:
                model_core(model).layout.equalise(training=True)
                descent = Descent(course, run, self._algorithm)
                Training(run, course, descent, evaluator, reporter, limits, signals, rounds).run()
            recorded = run.folder.held_by_script
        if run.folder.path is None:
            outcome = "Nothing was saved, since the trainer has no run_dir."
        else:
            outcome = f"The run is saved in {run.folder.path}; start it again to go on."
        signals.exit_if_received(self._team, f"at step {course.context.step}. {outcome}")
        if recorded:
            run.calls.trained(arguments)

    def evaluate(self, model: Model, mode: str = "test", *, batches: int | None = None) -> dict[str, Any]:
        """The exact mean of each value over the mode's loader, or its first `batches`, and `samples`.

        It runs in eval mode without gradients, and changes nothing that training depends on. A model that
        this trainer has not seen first gets its weights from the newest checkpoint, if there is one.
        After a skipped call of `train`, it returns what it returned in the earlier launch. A signal ends it
        as it ends `train`.
        """
        run, limit = self._run, optional_count("batches", batches, 1)
        with self._one_pass("evaluating", model, mode, {"batches": limit}) as signals:
            arguments = f"{model.name!r}, {mode!r}, batches={batches}"
            result = run.repeated_result(model, arguments)
            if result is None:
                course = self._course_to_evaluate(model, mode)
                context = course.evaluation_context(mode, model)
                # The script may have changed the checkpoint's weights, which are then of no step.
                logged = not run.catching_up
                result = self._evaluator.evaluate(context, course.buffers, signals, limit, logged=logged)
            if result is not None and run.folder.held_by_script:
                run.calls.evaluated(arguments, result)
        assert result is not None
        return result

    def predict(
        self,
        model: Model,
        path: str | os.PathLike[str],
        *,
        step: Step | None = None,
        mode: str = "predict",
        stitch: bool = False,
    ) -> None:
        """Write the model's outputs for the mode's loader to a new Zarr group, in the reader's order.

        `step(module, batch)` returns named tensors with a row per sample; by default, `predictions` is the
        module's output for `batch["samples"]`. Weights, eval mode and signals are as for `evaluate`.
        With `stitch`, outputs for the tiles of `patches` are put back together, and overlaps averaged.
        """
        target = Path(path).expanduser().absolute()
        with self._one_pass(
            "predicting", model, mode, {"the path": str(target), "stitch": stitch}
        ) as signals:
            course, behind = self._course_to_evaluate(model, mode), self._run.catching_up
            predict(
                self._evaluator, course, model, mode, target, step, signals, catching_up=behind, stitch=stitch
            )

    def _course_to_evaluate(self, model: Model, mode: str) -> Course:
        course = self._run.course_to_evaluate(model, mode)
        model_core(model).layout.equalise(training=False)
        return course

    @contextmanager
    def _one_pass(self, doing: str, model: Model, mode: str, facts: dict[str, Any]) -> Iterator[Signals]:
        _check_model(model)
        if self._intake(mode).in_use:
            raise RuntimeError(
                f"The {mode!r} loader is in the middle of a pass, and {doing} on it now would lose its "
                "place. Do that from on_epoch_end, or give this mode a Loader of its own."
            )
        # Within a call of `train`, that call's handlers stay in place and this pass finishes.
        signals, nested = Signals(self._team), Signals.in_use
        with (
            nullcontext() if nested else signals,
            self._prepared(f"about to start {doing}", mode, facts),
            self._reporter.call(model, mode, signals, self._run.folder.wait),
        ):
            yield signals
        if not nested:
            signals.exit_if_received(self._team, f"while {doing}. Start the script again to go on.")

    @contextmanager
    def _prepared(self, doing: str, mode: str, limits: dict[str, Any]) -> Iterator[None]:
        """Check that the ranks have been given the same, and hold the run folder and this rank's GPU."""
        settings = self._settings
        settings.check_ranks()
        if self._team.several:
            facts = {
                "the mode": mode,
                "the batches per mode": {key: intake.core.steps for key, intake in self._intakes.items()},
                "the precision": settings.precision.name,
                "the kind of device": settings.device.type,
                "the list of callbacks' hooks": self._run.hooks.in_use(),
            }
            self._team.agree(doing, facts | limits | self._run.describe())
        with (
            torch.cuda.device(settings.device) if settings.device.type == "cuda" else nullcontext(),
            self._run.held(),
        ):
            yield

    def _intake(self, mode: str) -> Intake:
        if not isinstance(mode, str):
            raise TypeError(
                f"mode is a {type(mode).__name__}, not the name of one of the trainer's loaders. Give the "
                "Trainer a loader as in {'test': loader}, and pass 'test'."
            )
        if mode not in self._intakes:
            raise ValueError(
                f"The trainer has no {mode!r} loader, only {list(self._intakes)}. Add one to its loaders, "
                "or use a mode that it has."
            )
        return self._intakes[mode]


def _check_model(model: Model) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"model is a {type(model).__name__}. Wrap a module as Model(module, step).")


def _check_trainable(model: Model, loaders: Mapping[str, Loader]) -> None:
    _check_model(model)
    if model.optimizer is None:
        raise ValueError(f"{model.name!r} has no optimizer, so it cannot train. Pass Model an optimizer.")
    optimized = set(map(id, parameters_of(model.optimizer)))
    if optimized.isdisjoint(map(id, model.module.parameters())):
        raise ValueError(
            f"The optimizer of {model.name!r} holds none of its module's parameters, so training would "
            "not change the module. Make it from module.parameters(), after copying or replacing layers."
        )
    check_schedule(model.scheduler, model.schedule_by)
    if follows_loss(model.scheduler) and "validation" not in loaders:
        raise ValueError(
            "ReduceLROnPlateau follows the validation loss, but the trainer has no 'validation' loader. "
            "Add one, or choose another scheduler."
        )


def _check_ends(limits: Limits, callbacks: Iterable[Callback]) -> None:
    if not limits.arguments and all(
        isinstance(each, Checkpoint | StopOnNonFinite | Tournament) for each in callbacks
    ):
        raise ValueError("train was given no limit, so it would never end. Pass epochs, batches or seconds.")


def _name(thing: object) -> str:
    return str(getattr(thing, "__name__", type(thing).__name__))


def _size(intake: Intake) -> str:
    batches = "a stream in" if intake.core.steps is None else f"{intake.core.steps:,}"
    return f"{batches} batches of {intake.loader.batch_size:,}"


def _place(course: Course) -> str:
    context = course.context
    return f"{type(course.model.module).__name__}, at epoch {context.epoch}, step {context.step}"
