import json
import math
import signal

import pytest
import torch
from torch.optim import lr_scheduler

from headrace.stages import Loader
from headrace.store import world
from headrace.trainer import Tournament, Trainer
from headrace.trainer._tournament._adoption import adopt, mutate, training_state
from headrace.trainer._tournament._selection import beats, draw_partners
from support.ranks import run
from support.training import make_model, points, read_log

FIRST = """
import runpy
from support import tournaments
results = {}
for scenarios in (tournaments.selection, tournaments.endings, tournaments.resumes):
    scenarios(results)
results["example"] = runpy.run_module("headrace.scripts.examples.tournament")["tournament"].scores
sys.stdout.flush()
report(results)
tournaments.by_first_rank(lambda: None)
tournaments.until_killed()
"""

SECOND = """
import signal
from headrace.scripts import main
from support import tournaments
results = {"killed": tournaments.play(world().split(2), "killed")}
command = ["train", "--epochs", "1", "--run-dir", "command"]
results["command"] = [main([*command, *more]) for more in (["--trainers", "2", "--round-steps", "4"], [])]
report(results)
sys.exit(tournaments.play(world().split(2), "ended", tournaments.sending(signal.SIGTERM, 1, 5)))
"""


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """A launch of four ranks that ends by SIGKILL, and one of two that ends by SIGTERM to one rank."""
    folder, results = tmp_path_factory.mktemp("tournaments"), {}
    for name, ranks, program in (("first", 4, FIRST), ("second", 2, SECOND)):
        done = results[name] = run(ranks, program, folder)
        files = sorted(folder.glob("report-*.json"))
        assert len(files) == ranks and done.returncode, done.stdout + done.stderr
        reports = [json.loads(file.read_text()) for file in files]
        results |= {name: [report[name] for report in reports] for name in reports[0]}
        for file in files:
            file.unlink()
    return results | {"folder": folder}


def test_a_ruinous_trainer_ends_with_a_winners_weights(jobs):
    trainers = jobs["ruinous"]
    first, *_, last = trainers[3]["rounds"]
    assert first["own_scores"] == {"loss": None} and first["adopted"]
    assert trainers[3]["lr"] == pytest.approx(0.1 * 0.99**12)
    # The last round follows the last step, so both of a pair end with its winner's state.
    for name in ("weights", "momentum"):
        assert trainers[3][name] == trainers[last["partner"]][name]
    losses = [scores["loss"] for scores in trainers[0]["scores"]]
    assert losses[3] == min(last["own_scores"]["loss"], last["partner_scores"]["loss"]) < math.log(3)
    [standings] = read_log(jobs["folder"] / "ruinous", "standings.json")
    assert {standings["best"], *(each["best"] for each in trainers)} == {losses.index(min(losses))}


def test_partners_agree_on_each_round(jobs):
    logs = [each["rounds"] for each in jobs["ruinous"]]
    for trainer, log in enumerate(logs):
        assert [(line["round"], line["step"]) for line in log] == [(1, 3), (2, 6), (3, 9), (4, 12)]
        for number, line in enumerate(log):
            other = logs[line["partner"]][number]
            assert (other["partner"], other["own_scores"]) == (trainer, line["partner_scores"])
            assert line["adopted"] != other["adopted"]


def test_trainers_of_two_ranks_adopt_on_both(jobs):
    assert jobs["pairs"][2]["rounds"][0]["adopted"]
    assert all(each["weights"] == jobs["pairs"][0]["weights"] for each in jobs["pairs"])


def test_a_mutation_is_the_same_on_a_trainers_ranks(jobs):
    winner, _, adopter, its_second = jobs["winner"]
    assert adopter == its_second
    assert [name for name, x in winner["weights"].items() if x != adopter["weights"][name]] == ["3.bias"]
    assert 0.8 < adopter["lr"] / winner["lr"] < 1.25 and adopter["lr"] != winner["lr"]


def test_scoring_leaves_a_trainer_that_does_not_adopt_as_it_was(jobs):
    for played, apart in zip(jobs["untouched"][:2], jobs["apart"][:2], strict=True):
        assert [line["adopted"] for line in played["rounds"]] == [False] * 4
        assert (played["weights"], played["momentum"]) == (apart["weights"], apart["momentum"])
        assert {line["mode"] for line in played["epochs"]} == {"train"}


def test_one_of_three_sits_out(jobs):
    rounds = list(zip(*(each["rounds"] for each in jobs["three"][:3]), strict=True))
    assert [[line["partner"] for line in lines].count(None) for lines in rounds] == [1] * 4
    assert [sum(line["adopted"] for line in lines) for lines in rounds] == [1] * 4


def test_trainers_have_their_own_seeds_unless_alike(jobs):
    mixed, alike = zip(*jobs["seeds"], strict=True)
    assert [len(set(seeds)) for seeds in zip(*mixed, strict=True)] == [4, 4]
    assert alike == ([5, 5],) * 4


def test_the_rest_go_on_when_a_trainer_has_finished(jobs):
    assert [len(each["rounds"]) for each in jobs["uneven"]] == [2, 3, 1, 5]
    assert [line["players"] for line in jobs["uneven"][3]["rounds"]] == [4, 3, 2, 1, 1]
    assert len(set(jobs["seconds"])) == 1 and None not in jobs["seconds"]


def test_a_signal_to_one_rank_stops_all_and_changes_nothing(jobs):
    assert jobs["statuses"] == [[75, 75, 75]] * 4
    assert jobs["signalled"] == jobs["uneven"]
    assert jobs["second"].returncode == 75
    assert jobs["second"].stderr.count("Stopped by SIGTERM") == 1
    assert len(list(jobs["folder"].glob("ended/trainer-*/checkpoints"))) == 2


def test_a_resume_from_any_moment_misses_and_doubles_no_round(jobs):
    for unbroken, resumed in zip(jobs["unbroken"], jobs["resumed"], strict=True):
        assert resumed == [unbroken] * 4
    assert jobs["killed"] == jobs["unkilled"][:2]
    assert jobs["first"].returncode == signal.SIGKILL
    # Trainers of two ranks. One has NaN among its weights, which equals nothing.
    assert repr(jobs["replayed"]) == repr(jobs["untouched"])


def test_another_number_of_trainers_is_refused(jobs):
    for two, one, three in jobs["refusals"]:
        assert "number of trainers is 4, but this job has 2" in two
        assert "number of trainers is 4, but this job has 1" in one
        assert "4 ranks, which cannot form 3 equal groups" in three


def test_the_example_rescues_its_ruinous_trainer(jobs):
    assert max(scores["loss"] for scores in jobs["example"][0]) < 0.1
    assert jobs["first"].stdout.count("The best trainer ended") == 1


def test_the_command_holds_a_tournament(jobs):
    output, errors = jobs["second"].stdout, jobs["second"].stderr
    assert jobs["command"] == [[0, 1]] * 2
    [standings] = read_log(jobs["folder"] / "command", "standings.json")
    assert f"Best of 2 trainers: command/trainer-{standings['best']}\n" in output
    validation = read_log(jobs["folder"] / "command" / f"trainer-{standings['best']}")[-1]
    assert f"Final validation: loss {validation['loss']:.4f}" in output
    assert standings["rounds"] == 3
    assert "number of trainers is 2, but this job has 1" in errors
    assert errors.count("epoch 1, validation") == 1


@pytest.mark.parametrize(
    ("challenger", "holder", "wins"),
    [
        ((1, 2), (2, 1), True),
        ((1, 1), (2, 1), False),
        ((1, 0), (2, 1), False),
        ((9, 2), (math.nan, 1), True),
        ((1, 0), (2, math.nan), True),
        ((math.nan, 2), (math.nan, 1), False),
        ((-math.inf, 2), (1, 1), False),
    ],
)
def test_a_challenger_must_be_strictly_better_on_all(challenger, holder, wins):
    metrics = {"loss": "min", "accuracy": "max"}
    assert beats(*(dict(zip(metrics, x, strict=True)) for x in (challenger, holder)), metrics) is wins


@pytest.mark.parametrize("count", range(1, 9))
def test_each_trainer_meets_all_others_before_any_again(count):
    players = range(0, 2 * count, 2)
    draws = [draw_partners(players, 0, number) for number in range(1, count + count % 2)]
    for player in players:
        met = [partners[player] for partners in draws if player in partners]
        assert sorted([player, *met]) == list(players)


SCHEDULES = [
    lambda x, steps: lr_scheduler.OneCycleLR(x, x.param_groups[0]["lr"], total_steps=steps),
    lambda x, steps: lr_scheduler.CosineAnnealingWarmRestarts(x, steps),
    lambda x, steps: lr_scheduler.ExponentialLR(x, 0.9),
    lambda x, steps: lr_scheduler.SequentialLR(
        x, [lr_scheduler.LinearLR(x), lr_scheduler.CosineAnnealingLR(x, steps)], [2]
    ),
]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_schedule_follows_an_adopted_and_a_mutated_rate(schedule):
    def scheduled(lr, steps):
        model = make_model()
        model.optimizer = torch.optim.SGD(model.module.parameters(), lr=lr, momentum=0.9)
        model.scheduler = schedule(model.optimizer, steps)
        return model

    def rates(model):
        for _ in range(8):
            model.optimizer.step()
            model.scheduler.step()
            yield model.optimizer.param_groups[0]["lr"]

    def double(model, rng):
        model.optimizer.param_groups[0]["lr"] *= 2

    adopter, winner = scheduled(100, steps=10), scheduled(0.1, steps=5)
    adopt(adopter, {"module": winner.module.state_dict(), **training_state(winner)})
    mutate(adopter, double, [0], torch.device("cpu"))
    assert list(rates(adopter)) == pytest.approx(list(rates(scheduled(0.2, steps=10))))


def alone(ranks, modes=("train", "tournament"), **options):
    loaders = {mode: Loader(points(8), 4, ranks=ranks) for mode in modes}
    tournament = Tournament(**{"steps": 2, **options})
    Trainer(loaders, callbacks=[tournament], progress=False).train(make_model(), epochs=2)
    return tournament


def test_one_process_is_a_tournament_of_one():
    assert alone(world().split(1)).best == 0


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: alone(world()), r"ranks=world\(\).split\(n\)"),
        (lambda: alone(world().split(1), ["train"]), "under 'tournament'"),
        (lambda: alone(world().split(1), metrics={"auc": "max"}), "goes by 'auc'.*'loss', 'accuracy'"),
        (lambda: Tournament(steps=1, metrics={"loss": "low"}), "'min' or 'max'"),
        (lambda: Tournament(steps=0), "steps"),
        (lambda: world().split(4), "mpiexec -n 4"),
        (lambda: world().split(0), "count=0"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
