"""Training on real ranks. A launch is slow, so there are five, whose programs are in support/trainer_jobs.py.

They share a folder, so that runs can move from one number of ranks to another, and between launchers.
"""

import json
import math
import re
import signal
from contextlib import chdir

import pytest
import torch

from headrace.scripts import main
from headrace.scripts.examples import surrogate
from support import rank_control, rank_sharding, rank_subgrids
from support.ranks import run
from support.trainer_jobs import SCENARIOS
from support.training import read_log

# The first test that needs a launch waits for it, and for those that it goes on from.
# The runs that begin under MPI go on under torchrun, so a short run has both.
pytestmark = [pytest.mark.timeout(900), pytest.mark.long(engine="torch")]


def launch(job, ranks, folder):
    """The jobs that go on from others have the engine that the folder is not named for."""
    first, other = ("mpi", "torch") if folder.name.startswith("mpi") else ("torch", "mpi")
    program = f"from support import trainer_jobs; trainer_jobs.{job}()"
    return run(ranks, program, folder, engine=first if job in ("two", "four", "failing") else other)


def results_of(job, ranks, folder):
    """Under each name that the ranks reported, a list with each one's value."""
    done = launch(job, ranks, folder)
    reports = [json.loads(file.read_text()) for file in sorted(folder.glob(f"{job}-?.json"))]
    assert len(reports) == ranks, done.stdout + done.stderr
    return {name: [report[name] for report in reports] for name in reports[0]} | {"job": done}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, engine):
    return tmp_path_factory.mktemp(engine)


@pytest.fixture(scope="module")
def two(folder):
    rank_subgrids.travel(1, folder / "subgrids/travelled")
    (folder / "sharding").mkdir()
    with chdir(folder / "sharding"):
        rank_sharding.travel(1, "replicated")
    return results_of("two", 2, folder)


@pytest.fixture(scope="module")
def three(folder, two):
    return results_of("three", 3, folder)


@pytest.fixture(scope="module")
def four(folder, two):
    return results_of("four", 4, folder)


@pytest.fixture(scope="module")
def again(folder, four):
    return results_of("again", 2, folder)


@pytest.mark.parametrize(
    ("ranks", "name"),
    [
        (ranks, f"{suite}.{each.__name__}")
        for ranks, suites in SCENARIOS.items()
        for suite, scenarios in suites.items()
        for each in scenarios
    ],
)
@pytest.mark.usefixtures("folder")
def test_scenario(request, ranks, name):
    for outcome in request.getfixturevalue({2: "two", 3: "three", 4: "four"}[ranks])[name]:
        assert outcome == "passed", outcome


def global_batches(run_dir):
    batches = {}
    for file in sorted(run_dir.glob("seen-*.json")):
        for step, indices in json.loads(file.read_text()):
            batches.setdefault(step, []).append(indices)
    return {
        step: [shares[place % len(shares)][place // len(shares)] for place in range(sum(map(len, shares)))]
        for step, shares in batches.items()
    }


@pytest.mark.usefixtures("three")
def test_a_run_moves_from_two_ranks_to_three_to_one(folder):
    folder = folder / "replicas"
    travelled, unbroken = (rank_control.travel(folder / name, 9) for name in ("travelled", "stayed"))
    assert len(list(folder.glob("travelled/seen-*.json"))) == 2 + 3 + 1
    assert global_batches(folder / "travelled") == global_batches(folder / "stayed")
    torch.testing.assert_close(travelled.module.state_dict(), unbroken.module.state_dict(), rtol=0, atol=1e-4)
    regular = [line for line in read_log(folder / "travelled") if line["step"] % 3 == 0]
    assert regular == [pytest.approx(x, abs=1e-4) for x in read_log(folder / "stayed")]


def test_a_killed_job_resumes_bit_for_bit(folder, two, again):
    resumed, unbroken = again["weights"][1]
    assert two["job"].returncode == signal.SIGKILL and again["began"][1] in ([4], [5])
    assert resumed == unbroken
    assert read_log(folder / "killed") == read_log(folder / "unbroken")


def test_a_signal_on_one_rank_ends_the_job_with_one_message(again):
    done = again["job"]
    assert done.returncode == 75, done.stderr
    assert done.stderr.count("Stopped by SIGTERM at step 2") == 1
    assert done.stderr.count("Global batch size 8, local batch size 4") == 1


def test_an_error_on_one_rank_ends_the_job_and_is_shown_despite_torchs_hook(tmp_path_factory, engine):
    done = launch("failing", 2, tmp_path_factory.mktemp(engine))
    assert done.returncode == 1
    assert "ZeroDivisionError" in done.stderr and "on rank 1 of 2" in done.stderr


# Sub-grids and sharding


@pytest.mark.usefixtures("four")
def test_one_process_finishes_what_sub_grids_left(folder):
    travelled = folder / "subgrids/travelled"
    assert [line["step"] for line in read_log(travelled)] == [3, 6]
    resumed, unbroken = rank_subgrids.travel(9, travelled), rank_subgrids.travel(9, None)
    torch.testing.assert_close(resumed, unbroken, **rank_subgrids.CLOSE)


def test_the_surrogate_explains_most_of_each_output(two):
    errors = dict(re.findall(r"(\w+): (\d[\d.e+-]*)", two["job"].stdout))
    runs = surrogate.simulate(1024)
    for name in surrogate.OUTPUTS:
        assert float(errors[name]) < 0.1 * runs[name].var(0).mean()


@pytest.mark.usefixtures("three")
def test_a_run_moves_between_sharded_and_replicated_on_any_ranks(folder, monkeypatch):
    monkeypatch.chdir(folder / "sharding")
    unbroken, _ = rank_sharding.fit(rank_sharding.new_model(optimizer=rank_sharding.adam), epochs=6)
    rank_sharding.close(rank_sharding.travel(6, "replicated"), unbroken, atol=1e-4)


# Tournaments


def test_a_ruinous_trainer_ends_with_a_winners_weights(folder, four):
    trainers = four["ruinous"]
    first, *_, last = trainers[3]["rounds"]
    assert first["own_scores"] == {"loss": None} and first["adopted"]
    assert trainers[3]["lr"] == pytest.approx(0.1 * 0.99**12)
    # The last round follows the last step, so both of a pair end with its winner's state.
    for name in ("weights", "momentum"):
        assert trainers[3][name] == trainers[last["partner"]][name]
    losses = [scores["loss"] for scores in trainers[0]["scores"]]
    assert losses[3] == min(last["own_scores"]["loss"], last["partner_scores"]["loss"]) < math.log(3)
    [standings] = read_log(folder / "tournaments/ruinous", "standings.json")
    assert {standings["best"], *(each["best"] for each in trainers)} == {losses.index(min(losses))}


def test_partners_agree_on_each_round(four):
    logs = [each["rounds"] for each in four["ruinous"]]
    for trainer, log in enumerate(logs):
        assert [(line["round"], line["step"]) for line in log] == [(1, 3), (2, 6), (3, 9), (4, 12)]
        for number, line in enumerate(log):
            other = logs[line["partner"]][number]
            assert (other["partner"], other["own_scores"]) == (trainer, line["partner_scores"])
            assert line["adopted"] != other["adopted"]


def test_trainers_of_two_ranks_adopt_on_both(four):
    assert four["pairs"][2]["rounds"][0]["adopted"]
    assert all(each["weights"] == four["pairs"][0]["weights"] for each in four["pairs"])


def test_a_mutation_is_the_same_on_a_trainers_ranks(four):
    winner, _, adopter, its_second = four["winner"]
    assert adopter == its_second
    assert [name for name, x in winner["weights"].items() if x != adopter["weights"][name]] == ["3.bias"]
    assert 0.8 < adopter["lr"] / winner["lr"] < 1.25 and adopter["lr"] != winner["lr"]


def test_scoring_leaves_a_trainer_that_does_not_adopt_as_it_was(four):
    for played, apart in zip(four["untouched"][:2], four["apart"][:2], strict=True):
        assert [line["adopted"] for line in played["rounds"]] == [False] * 4
        assert (played["weights"], played["momentum"]) == (apart["weights"], apart["momentum"])
        assert {line["mode"] for line in played["epochs"]} == {"train"}


def test_one_of_three_sits_out(four):
    rounds = list(zip(*(each["rounds"] for each in four["three"][:3]), strict=True))
    assert [[line["partner"] for line in lines].count(None) for lines in rounds] == [1] * 4
    assert [sum(line["adopted"] for line in lines) for lines in rounds] == [1] * 4


def test_trainers_have_their_own_seeds_unless_alike(four):
    mixed, alike = zip(*four["seeds"], strict=True)
    assert [len(set(seeds)) for seeds in zip(*mixed, strict=True)] == [4, 4]
    assert alike == ([5, 5],) * 4


def test_the_rest_go_on_when_a_trainer_has_finished(four):
    assert [len(each["rounds"]) for each in four["uneven"]] == [2, 3, 1, 5]
    assert [line["players"] for line in four["uneven"][3]["rounds"]] == [4, 3, 2, 1, 1]
    assert len(set(four["seconds"])) == 1 and None not in four["seconds"]


def test_a_signal_to_one_rank_stops_all_and_changes_nothing(four):
    assert four["statuses"] == [[75, 75, 75]] * 4
    assert four["signalled"] == four["uneven"]
    assert four["job"].stderr.count("Stopped by SIGTERM in a tournament") == 2


def test_a_signal_outside_a_tournament_stops_the_other_trainers_too(folder, three):
    assert three["job"].returncode == 75, three["job"].stderr
    training, evaluating = sorted(three["job"].stderr.splitlines())
    assert training.startswith("Stopped by SIGTERM at step") and "while evaluating" in evaluating
    assert list(folder.glob("apart/trainer-1/checkpoints/*.zarr"))


def test_a_resume_from_any_moment_misses_and_doubles_no_round(four, again):
    for unbroken, resumed in zip(four["unbroken"], four["resumed"], strict=True):
        assert resumed == [unbroken] * 4
    assert again["killed"] == four["unkilled"][:2]
    assert four["job"].returncode == signal.SIGKILL
    # Trainers of two ranks. One has NaN among its weights, which equals nothing.
    assert repr(four["replayed"]) == repr(four["untouched"])


def test_another_number_of_trainers_is_refused(four):
    for two, one, three in four["refusals"]:
        assert "number of trainers is 4, but this job has 2" in two
        assert "number of trainers is 4, but this job has 1" in one
        assert "4 ranks, which cannot form 3 equal groups" in three


def test_the_example_rescues_its_ruinous_trainer(four):
    assert max(scores["loss"] for scores in four["example"][0]) < 0.1
    assert four["job"].stdout.count("The best trainer ended") == 1


def test_the_command_holds_a_tournament_and_repeats_its_result(folder, again, capsys):
    output, errors, run_dir = again["job"].stdout, again["job"].stderr, folder / "tournaments/command"
    assert again["command"] == [[0, 0]] * 2
    [standings] = read_log(run_dir, "standings.json")
    assert output.count(f"Best of 2 trainers: command/trainer-{standings['best']}\n") == 2
    validation = read_log(run_dir / f"trainer-{standings['best']}")[-1]
    assert output.count(f"Final validation: loss {validation['loss']:.4f}") == 2
    assert standings["rounds"] == 3
    assert main(["train", "--epochs", "1", "--run-dir", str(run_dir)]) == 1
    assert "number of trainers is 2, but this job has 1" in capsys.readouterr().err
    assert errors.count("epoch 1, train") == 1
