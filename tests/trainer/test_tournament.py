"""Tournaments on real ranks are tested in test_ranks.py."""

import math

import pytest
import torch
from torch.optim import lr_scheduler

from headrace.stages import Loader
from headrace.store import world
from headrace.trainer import Tournament, Trainer
from headrace.trainer._tournament._adoption import adopt, mutate, training_state
from headrace.trainer._tournament._contest import beats, draw_partners
from support.training import make_model, points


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
        (lambda: world().split(4), "Start it on 4 ranks"),
        (lambda: world().split(0), "count=0"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
