"""A damaged newest checkpoint, as the user of a Trainer sees it."""

import random
import shutil

import pytest

from headrace.store import world
from headrace.trainer import Checkpoint, KeepBest
from support.scenarios import check_scenarios, contents, on_leader, warnings_logged
from support.training import Average, make_model, make_trainer, read_log, weights


def train(folder, epochs, keep=3):
    model = make_model()
    make_trainer(folder, Average(), KeepBest(), Checkpoint(keep=keep)).train(model, epochs=epochs)
    return weights(model), on_leader(read_log, folder)


def flip(path):
    data, rng = bytearray(path.read_bytes()), random.Random(path.parent.name)
    data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    path.write_bytes(data)


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


def remove(path):
    path.unlink()


def the_one_before_is_used(folder):
    unbroken, last = train(folder / "unbroken", 2), f"local-{world().size - 1}"
    harms = [
        *[(flip, "replicated/c.0"), (flip, f"{last}/c.0"), (flip, "leading/zarr.json")],
        *[
            (remove, "replicated/c.0"),
            (remove, "leading/c.0"),
            (cut, "zarr.json"),
            (cut, f"{last}/zarr.json"),
        ],
    ]
    for number, (harm, name) in enumerate(harms):
        run = folder / str(number)
        on_leader(shutil.copytree, folder / "unbroken", run)
        newest = run / "checkpoints/step-000000000006.zarr"
        on_leader(harm, newest / name)
        with warnings_logged() as messages:
            assert train(run, 2) == unbroken
        [message] = messages
        assert f"{newest} is damaged" in message
        assert name in message
        assert newest.with_suffix(".damaged").is_dir()


def with_none_left_no_call_starts_afresh(folder):
    train(folder, 2, keep=1)
    on_leader(flip, folder / "checkpoints/step-000000000006.zarr/replicated/c.0")
    log, model = contents(folder, "metrics.jsonl"), make_model()
    for call in (
        lambda: train(folder, 3),
        lambda: train(folder, 3),
        lambda: make_trainer(folder).evaluate(model),
        lambda: make_trainer(folder).predict(model, folder / "out.zarr", mode="test"),
    ):
        with pytest.raises(ValueError, match=r"every checkpoint in .* is damaged \(step-0+6"):
            call()
    assert contents(folder, "metrics.jsonl") == log


def a_run_whose_checkpoints_are_gone_says_that_it_starts_again(folder):
    first = train(folder, 1)
    on_leader(shutil.rmtree, folder / "checkpoints")
    with warnings_logged() as messages:
        assert train(folder, 1) == first
    assert "starts again from step 0" in messages[0]


@pytest.mark.parametrize("ranks", [1, 2])
def test_damage_is_named_and_never_used(tmp_path, ranks):
    check_scenarios(
        ranks,
        tmp_path,
        the_one_before_is_used,
        with_none_left_no_call_starts_afresh,
        a_run_whose_checkpoints_are_gone_says_that_it_starts_again,
    )
