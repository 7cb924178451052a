"""The verdict on all of a call's time. On several ranks, only the last is slow."""

import io
import json
import re
import time
from contextlib import redirect_stderr, redirect_stdout

import pytest

from headrace.pipeline import Interval
from headrace.scripts import main
from headrace.stages import Loader
from headrace.store import world
from headrace.trainer import Callback, Checkpoint, KeepBest, Tournament, Trainer
from headrace.trainer._reporting._stragglers import pace_of
from headrace.trainer._reporting._whole_call import Account, Part, WholeCall
from support.scenarios import check_scenarios, meet, on_leader
from support.stage_lines import reporting_by, statistics
from support.training import Rows, at, classify, make_model, make_trainer, points, read_log

#: The seconds that the slow part of each case takes in all.
SLOW = LEAST_SLOW = 0.9


def dawdle(times=1):
    if world().rank == world().size - 1:
        time.sleep(SLOW / times)


class SlowRows(Rows):
    is_slow = True

    def read(self, indices):
        if self.is_slow:
            dawdle(3)
        return super().read(indices)


def slow_loader():
    return Loader(SlowRows(**points(12).columns), 4, shuffle=False, workers=1)


def slow_in_eval(times):
    def step(module, batch):
        if not module.training:
            dawdle(times)
        return classify(module, batch)

    return step


class SlowToSave(Callback):
    def __init__(self, times):
        self.times, self.begun = times, False

    def on_backward_end(self, context):
        self.begun = True

    def state_dict(self):
        if self.begun:
            dawdle(self.times)
        return {}

    def load_state_dict(self, state):
        pass


def model(step=classify):
    return make_model(step, plain=True)


def status(folder):
    return on_leader(lambda: json.loads((folder / "status.json").read_text()))


def trained(folder, *callbacks, step=classify, limits=None, **options):
    """The verdict in the status, which must be the one on the terminal."""
    with redirect_stderr(io.StringIO()) as shown:
        trainer = make_trainer(folder, *callbacks, progress=True, **options)
        trainer.train(model(step), **limits or {"epochs": 1})
    verdict = status(folder)["verdict"]
    assert world().rank or shown.getvalue().endswith(verdict["advice"] + "\n"), shown.getvalue()
    return verdict


def check(verdict, part, bottleneck, *words, during=None):
    assert (verdict["bottleneck"], verdict["during"]) == (bottleneck, during), verdict
    assert all(word in verdict["advice"] for word in words), verdict
    assert next(iter(verdict["seconds"])) == part and verdict["seconds"][part] > 0.9 * SLOW, verdict


def check_stage(verdict, part, stage, *words, during):
    """On several ranks, the last is the straggler."""
    if world().size == 1:
        check(verdict, part, stage, f"{stage} limits", *words, during=during)
    else:
        check(verdict, part, "ranks", f"because its {stage} is slow", during=during)
        assert verdict["straggler"] == world().size - 1


def viewed(folder):
    """What the monitor and the report show."""

    def view():
        with redirect_stdout(io.StringIO()) as shown:
            assert main(["monitor", str(folder), "--once"]) == main(["report", str(folder)]) == 0
        return " ".join(shown.getvalue().split()), (folder / "report.html").read_text()

    return on_leader(view)


def find_what_is_slow(_):
    """On a busy machine, the slow part must take longer to outweigh the rest."""
    global SLOW
    started = time.monotonic()
    make_trainer().train(model(), epochs=2)
    SLOW = max(meet(max(LEAST_SLOW, min(4 * (time.monotonic() - started), 5))))


def validations_reader(folder):
    verdict = trained(folder, validation=slow_loader())
    check_stage(verdict, "validation", "read", "thread_safe = True", during="validation")
    assert "validation, which takes" in verdict["advice"] and verdict["mode"] == "train"
    screen, page = viewed(folder)
    assert all(text in screen for text in (verdict["advice"][:40], "Time: validation", "Stages (validation"))
    assert all(text in page for text in (verdict["advice"][:40], "Time: validation", "Stages (validation)"))


def validations_compute(folder):
    verdict = trained(folder, step=slow_in_eval(3))
    if world().size == 1:
        check(verdict, "validation", "compute", "validation limits this run", during="validation")
    else:
        check_stage(verdict, "validation", "compute", during="validation")
    assert "validate_every" in verdict["advice"] and "fewer samples" in verdict["advice"]


def slow_hook(folder, hook, times=1, **place):
    verdict = trained(folder, at(hook, lambda _: dawdle(times), **place))
    check(verdict, "callbacks", "callbacks", f"the callback Hooks.{hook} limits this run")
    assert verdict["straggler"] == (world().size - 1 or None)


def a_hook_of_each_batch(folder):
    slow_hook(folder, "on_batch_end", 3, mode="train")
    lines = [Interval(**line) for line in on_leader(read_log, folder, "stages.jsonl")]
    own = [line for line in lines if (line.mode, line.rank) == ("train", world().size - 1)]
    assert (total := Interval.total(own)).bottleneck == "callbacks" and "Hooks.on_batch_end" in total.advice
    assert total.waits["callbacks"] * total.seconds > 0.9 * SLOW
    for compute in (line.stages["compute"] for line in own):
        assert compute["samples_per_second"] * compute["seconds"] * (
            compute["busy"] + compute["starved"]
        ) == pytest.approx(compute["samples"], rel=1e-3)
    assert total.stages["compute"]["blocked"] * total.seconds > 0.9 * SLOW


def a_hook_before_validation(folder):
    slow_hook(folder, "on_evaluate_begin")


def a_hook_before_the_last_save(folder):
    slow_hook(folder, "on_train_end")


def saves(folder):
    verdict = trained(folder, SlowToSave(4), Checkpoint(steps=1), limits={"batches": 5})
    check(verdict, "checkpoints", "checkpoints", "Checkpoint(seconds=N)")


def the_last_save(folder):
    verdict = trained(folder, SlowToSave(1), limits={"batches": 2})
    check(verdict, "checkpoints", "checkpoints", "the save at its end")


def saves_of_the_best(folder):
    class Once(SlowToSave):
        def on_epoch_end(self, context):
            self.begun = False

    check(trained(folder, Once(1), KeepBest()), "checkpoints", "checkpoints", "of KeepBest", "validate_every")


def a_validation_within_a_pass(folder):
    """The run is shorter than an epoch."""
    seen, rows = [], SlowRows(**points(12).columns)

    def validate(context):
        before = context.seconds
        context.trainer.evaluate(context.model, "validation")
        seen.append((status(folder), before))
        rows.is_slow = False

    with reporting_by(longest_interval=0):
        callbacks = at("on_batch_end", validate, mode="train", step=2), at("on_train_end", seen.append)
        train, validation = Loader(points(80), 8), Loader(rows, 4, workers=1)
        verdict = trained(folder, *callbacks, train=train, validation=validation, limits={"batches": 4})
    check_stage(verdict, "validation", "read", during="validation")
    assert "have Hooks.on_batch_end evaluate less often" in verdict["advice"]
    (meanwhile, before), context = seen
    assert (meanwhile["state"], meanwhile["mode"], meanwhile["step"]) == ("running", "train", 2)
    assert meanwhile["verdict"]["during"] == "validation"
    lines = [x for x in on_leader(read_log, folder, "stages.jsonl") if (x["mode"], x["rank"]) == ("train", 0)]
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    assert Interval(**lines[1]).seconds < SLOW and context.seconds - before < SLOW


def an_evaluation_after_training(folder):
    trainer, own = make_trainer(folder, validation=slow_loader()), model()
    trainer.evaluate(own, "test")
    assert status(folder)["verdict"]["mode"] == "test"
    trainer = Trainer({"train": Loader(points(16), 8), "test": slow_loader()}, run_dir=folder, progress=False)
    trainer.train(own, epochs=1)
    trainer.evaluate(own)
    assert status(folder)["verdict"]["mode"] == "train"
    check_stage(later := status(folder)["later_verdict"], "evaluation on test", "read", during="test")
    assert all(f"Afterwards, in test: {later['advice'][:16]}" in text for text in viewed(folder))


def a_hook_of_a_prediction(folder):
    slow = at("on_batch_end", lambda _: dawdle(2))
    make_trainer(folder, slow).predict(model(), folder.with_suffix(".zarr"), mode="test")
    check(verdict := status(folder)["verdict"], "callbacks", "callbacks", "Hooks.on_batch_end")
    assert verdict["mode"] == "predict" and {"prediction", "writing"} < set(verdict["seconds"])


def a_tournament(folder):
    ranks = world().split(2)
    loaders = {mode: Loader(points(24), 8, ranks=ranks) for mode in ("train", "tournament")}
    trainer = Trainer(loaders, run_dir=folder, callbacks=[Tournament(steps=2)], progress=False)
    trainer.train(model(slow_in_eval(9)), batches=3)
    waiting, scoring = (status(folder / f"trainer-{number}")["verdict"] for number in (0, 1))
    check(waiting, "tournament", "tournament", "Tournament(steps=N)", "the slowest trainer")
    check(scoring, "tournament", "tournament", "Tournament(steps=N)")
    assert "the slowest trainer" not in scoring["advice"]


CASES = [
    validations_reader,
    validations_compute,
    a_hook_of_each_batch,
    a_hook_before_validation,
    a_hook_before_the_last_save,
    saves,
    the_last_save,
    saves_of_the_best,
    a_validation_within_a_pass,
    an_evaluation_after_training,
    a_hook_of_a_prediction,
]


@pytest.mark.parametrize("case", CASES)
def test_on_one_rank(case, tmp_path):
    find_what_is_slow(None)
    case(tmp_path / "run")


@pytest.mark.parametrize("launcher", ["mpi", pytest.param("torch", marks=pytest.mark.long)])
def test_on_two_ranks(tmp_path, launcher):
    steps = [step for case in (*CASES, a_tournament) for step in (find_what_is_slow, case)]
    check_scenarios(2, tmp_path, find_what_is_slow, *steps, engine=launcher)


def test_a_validation_that_is_slow_only_to_start_is_not_taken_for_compute(tmp_path):
    class SlowToOpen(Rows):
        def __enter__(self):
            dawdle()
            return self

        def __exit__(self, *_):
            pass

    verdict = trained(tmp_path, validation=Loader(SlowToOpen(**points(40).columns), 4, processes=0))
    check(verdict, "validation", "read", "The first batch", during="validation")


def test_a_validation_within_an_epoch_is_titled_with_its_step(capsys):
    validate = at("on_batch_end", lambda x: x.trainer.evaluate(x.model, "validation"), mode="train", step=4)
    make_trainer(None, validate, progress=True).train(make_model(), epochs=2)
    assert re.findall(r"(?m)^epoch (.*?):", capsys.readouterr().err) == [
        "1, train",
        "1, validation",
        "2, step 4, validation",
        "2, train",
        "2, validation",
    ]


def judged(measured, *ranks):
    """Each rank gives its parts' seconds, or a pair of those without and with its waits for the others."""
    paces, accounts = {activity: pace_of(each) for activity, each in measured.items()}, []
    for parts in ranks:
        pairs = {Part(*key.split("/")): x if isinstance(x, tuple) else (x, x) for key, x in parts.items()}
        accounts.append(Account("host", *({key: x[i] for key, x in pairs.items()} for i in (0, 1)), paces))
    return WholeCall(accounts, measured, "training").judge()


def starved(seconds):
    """More reads at once would make it four times as fast."""
    return statistics(seconds=seconds, data=0.75, read=1.0)


@pytest.mark.parametrize(
    ("training", "validation", "activity", "bottleneck", "left"),
    [
        (starved(85), statistics(seconds=15), "training", "read", 85 / 4 + 15),
        (starved(60), statistics(seconds=40), "training", "read", 60 / 4 + 40),
        (starved(40), statistics(seconds=60), "validation", "compute", 40),
        (statistics(seconds=20), starved(80), "validation", "read", 20 + 80 / 4),
        (statistics(seconds=70), starved(30), "validation", "read", 70 + 30 / 4),
    ],
)
def test_the_largest_loss_is_named_with_the_whole_runs_gain(training, validation, activity, bottleneck, left):
    measured = {"training": training, "validation": validation}
    whole = judged(measured, {name: each.stages["compute"].seconds for name, each in measured.items()})
    assert (whole.activity, whole.bottleneck, whole.gain) == (activity, bottleneck, pytest.approx(100 / left))
    assert f"up to {100 / left:.1f}" in whole.advice


def test_a_validation_that_mostly_waits_is_limited_by_a_stage_although_that_has_workers_to_spare():
    measured = {"training": statistics(seconds=20), "validation": statistics(seconds=80, data=0.6, read=0.3)}
    whole = judged(measured, {"training": 20, "validation": 80})
    assert (whole.activity, whole.bottleneck) == ("validation", "read")


def test_a_little_beside_busy_training_is_not_named():
    measured = {"training": statistics(seconds=85), "validation": starved(15)}
    whole = judged(measured, {"training": 85, "validation": 15})
    assert (whole.activity, whole.bottleneck, whole.lost) == ("training", "compute", 0)


def test_callbacks_count_together_and_the_gain_ends_where_the_loader_would_not_keep_up():
    parts = {
        "training": 55,
        "callbacks/A.on_batch_end": 14,
        "callbacks/B.on_batch_end": 16,
        "callbacks/C": 15,
    }
    whole = judged({"training": statistics(seconds=100, read=0.9)}, parts)
    assert (
        "B.on_batch_end limits this run: it takes 16% of the run's time, and all callbacks 45%"
        in whole.advice
    )
    assert whole.gain == pytest.approx(1 / 0.9)


def test_a_wait_for_another_ranks_callback_is_not_blamed_on_where_it_happens():
    waiting = {"training": 20, "checkpoints": (1, 80)}
    slow = {"training": 20, "checkpoints": 1, "callbacks/Plot.on_epoch_end": 79}
    whole = judged({"training": statistics(seconds=20)}, waiting, slow)
    assert (whole.bottleneck, whole.straggler, whole.gain) == ("callbacks", 1, pytest.approx(100 / 21))
