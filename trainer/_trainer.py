"""The entry points."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

import torch

from ..stages import Loader
from ..stages._internal import core_of
from ..store._internal import group_of
from ._arguments import check_ends, check_loaders, check_model, check_optimizer, choose_device, common_ranks
from ._checks import check_count, check_name
from ._description import describe_trainer
from ._loops._descent import Algorithm
from ._loops._evaluation import evaluate
from ._loops._forward import Step
from ._loops._predictions._pass import predict
from ._loops._setup import Setup
from ._loops._training import Training
from ._model._model import Model
from ._reporting import Reporter
from ._resuming._checkpoint import Checkpoint
from ._resuming._run_folder import RunFolder, own_folder
from ._resuming._run_state import Run
from ._state._callback import Callback, checked_callbacks, hooks_in_use
from ._state._course import Limits
from ._state._precision import Precision
from ._team._signals import Signals
from ._team._team import Team
from ._tournament import among_trainers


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
        algorithm: Algorithm | None = None,
        callbacks: Iterable[Callback] = (),
        progress: bool = True,
        trace: bool = False,
        name: str = "trainer",
    ) -> None:
        check_name(name, "trainer")
        self.name = name
        check_loaders(loaders)
        callbacks = checked_callbacks(callbacks)
        check_count("seed", seed, least=0)
        check_count("accumulate", accumulate, least=1)
        if run_dir is None and any(isinstance(callback, Checkpoint) for callback in callbacks):
            raise ValueError(
                "A Checkpoint was given but no run_dir, so nothing could be saved. Pass run_dir."
            )
        if not (algorithm is None or callable(algorithm)):
            raise TypeError(f"algorithm is {algorithm!r}. Pass a function algorithm(context, update).")
        team = Team(common_ranks(loaders))
        folder = None if run_dir is None else own_folder(Path(run_dir).expanduser().resolve(), team.ranks)
        chosen = group_of(team.ranks).own_device(choose_device(device))
        seed, accumulate = int(seed), int(accumulate)
        run = Run(
            RunFolder(folder, callbacks, team),
            callbacks,
            chosen,
            team,
            seed=seed,
            accumulate=accumulate,
            precision=precision,
            loader=loaders.get("train"),
        )
        reporter = Reporter(folder, team, progress=progress, device=chosen, trace=trace)
        mixed = Precision(precision, chosen)
        self._algorithm = algorithm
        self._setup = Setup(
            self, dict(loaders), callbacks, chosen, mixed, seed, accumulate, run, reporter, team
        )
        for callback in callbacks:
            callback._join_trainer(self._setup)

    @property
    def seeds(self) -> dict[str, int]:
        """`root` is the given seed, `model` seeds the initializers and torch, and `data` orders training."""
        setup = self._setup
        data = {"data": core_of(setup.loaders["train"]).seed} if "train" in setup.loaders else {}
        return {"root": setup.seed, "model": setup.run.model_seed, **data}

    def __str__(self) -> str:
        return describe_trainer(self._setup, self.seeds, self._algorithm)

    def train(
        self,
        model: Model,
        *,
        epochs: int | None = None,
        batches: int | None = None,
        seconds: float | None = None,
    ) -> None:
        """Train until the first limit is reached or a callback stops it, and validate after each epoch.

        `epochs` and `batches` (optimizer steps) are totals over all calls and launches: a finished run does
        nothing, and a larger total goes on from where the last call ended. `seconds` count from this call.
        A script that is run again skips the calls before the one that saved the checkpoint.

        On SIGTERM, SIGUSR1 or SIGINT it finishes the optimizer step, saves, and raises `SystemExit` with
        status 75, or 130 for SIGINT. At a prompt or in a notebook, SIGINT raises `KeyboardInterrupt` instead.
        """
        setup, limits = self._setup, Limits(epochs, batches, seconds)
        loader = self._loader("train")
        check_optimizer(model, setup.loaders)
        check_ends(limits, setup.callbacks)
        setup.reporter.announce(loader, setup.device)
        batches = core_of(loader).steps
        steps = batches and -(-batches // setup.accumulate)
        plan = {"limits": limits.numbers, "steps_per_epoch": steps}
        with (
            Signals(setup.team) as signals,
            self._prepared("starting to train", "train", limits.common),
            setup.reporter.call(model, "train", signals, setup.run.folder.wait, **plan),
            among_trainers(setup, model, limits, signals),
        ):
            own_arguments = ", ".join([repr(model.name), *limits.arguments])
            arguments = setup.team.meet("naming the call", own_arguments)[0]  # the ranks' seconds may differ
            resumes = setup.run.resumes(model)
            skipped = setup.run.skip_training(model, limits, arguments)
            course = skipped or setup.run.course_to_train(model, loader)
            if resumes:
                setup.reporter.resumed(course.context, setup.run.folder.path)
            if skipped is None:
                model._layout.equalise(training=True)
                Training(setup, course, self._algorithm, limits, signals).run()
            recorded = setup.run.folder.held_by_script
        if setup.run.folder.path is None:
            outcome = "Nothing was saved, since the trainer has no run_dir."
        else:
            outcome = f"The run is saved in {setup.run.folder.path}; start it again to go on."
        signals.exit_if_received(setup.team, f"at step {course.context.step}. {outcome}")
        if recorded:
            setup.run.calls.trained(arguments)

    def evaluate(self, model: Model, mode: str = "test", *, batches: int | None = None) -> dict[str, Any]:
        """The exact mean of each value over the mode's loader, or its first `batches`, and `samples`.

        It runs in eval mode without gradients, and changes nothing that training depends on. A model that
        this trainer has not seen first gets its weights from the newest checkpoint, if there is one.
        After a skipped call of `train`, it returns what it returned in the earlier launch. A signal ends it
        as it ends `train`.
        """
        setup = self._setup
        if batches is not None:
            check_count("batches", batches, least=1)
        with self._one_pass("evaluating", model, mode, {"batches": batches}) as signals:
            arguments = f"{model.name!r}, {mode!r}, batches={batches}"
            result = setup.run.repeated_result(model, arguments)
            if result is None:
                course = setup.run.course_to_evaluate(model)
                model._layout.equalise(training=False)
                result = evaluate(
                    setup, course.evaluation_context(mode, model), course.buffers, batches, signals
                )
            if result is not None and setup.run.folder.held_by_script:
                setup.run.calls.evaluated(arguments, result)
        assert result is not None
        return result

    def predict(
        self, model: Model, path: str | os.PathLike[str], *, step: Step | None = None, mode: str = "predict"
    ) -> None:
        """Write the model's outputs for the mode's loader to a new Zarr group, in the reader's order.

        `step(module, batch)` returns named tensors with a row per sample; by default, `predictions` is the
        module's output for `batch["samples"]`. Weights, eval mode and signals are as for `evaluate`.
        """
        target = Path(path).expanduser().absolute()
        with self._one_pass("predicting", model, mode, {"the path": str(target)}) as signals:
            course = self._setup.run.course_to_evaluate(model)
            model._layout.equalise(training=False)
            predict(self._setup, course, model, mode, target, step, signals)

    @contextmanager
    def _one_pass(self, doing: str, model: Model, mode: str, facts: dict[str, Any]) -> Iterator[Signals]:
        check_model(model)
        if self._loader(mode) in self._setup.in_use:
            raise RuntimeError(
                f"The {mode!r} loader is in the middle of a pass, and {doing} on it now would lose its "
                "place. Do that from on_epoch_end, or give this mode a Loader of its own."
            )
        # Within a call of `train`, that call's handlers stay in place and this pass finishes.
        signals, nested = Signals(self._setup.team), Signals.in_use
        with (
            nullcontext() if nested else signals,
            self._prepared(f"about to start {doing}", mode, facts),
            self._setup.reporter.call(model, mode, signals, self._setup.run.folder.wait),
        ):
            yield signals
        if not nested:
            signals.exit_if_received(self._setup.team, f"while {doing}. Start the script again to go on.")

    @contextmanager
    def _prepared(self, doing: str, mode: str, limits: dict[str, Any]) -> Iterator[None]:
        """Check that the ranks have been given the same, and hold the run folder and this rank's GPU."""
        setup = self._setup
        if setup.team.several:
            facts = {
                "the mode": mode,
                "the batches per mode": {key: core_of(loader).steps for key, loader in setup.loaders.items()},
                "the precision": setup.precision.name,
                "the kind of device": setup.device.type,
                "the list of callbacks' hooks": hooks_in_use(setup.callbacks),
            }
            setup.team.agree(doing, facts | limits | setup.run.describe())
        with (
            torch.cuda.device(setup.device) if setup.device.type == "cuda" else nullcontext(),
            setup.run.held(),
        ):
            yield

    def _loader(self, mode: str) -> Loader:
        loaders = self._setup.loaders
        if not isinstance(mode, str):
            raise TypeError(
                f"mode is a {type(mode).__name__}, not the name of one of the trainer's loaders. Give the "
                "Trainer a loader as in {'test': loader}, and pass 'test'."
            )
        if mode not in loaders:
            raise ValueError(
                f"The trainer has no {mode!r} loader, only {list(loaders)}. Add one to its loaders, or use "
                "a mode that it has."
            )
        return loaders[mode]
