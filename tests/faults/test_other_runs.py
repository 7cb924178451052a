"""Resuming a run with a script that has changed."""

import json
import shutil

import numpy as np
import pytest
import torch

from headrace.stages import Loader, open_data, split
from headrace.store import DataStore, world
from headrace.store._checkpoints import CheckpointFolder
from headrace.trainer import Model, Tournament, Trainer
from support.scenarios import check_scenarios, contents, on_leader, warnings_logged
from support.training import Rows, make_model, make_trainer, points, read_log, weights

DATA = points(21).columns


def train(folder, data=DATA, *, epochs=2, model=None, loader_seed=0, **options):
    model = model or make_model()
    loader = Loader(data, 8, seed=loader_seed)
    make_trainer(folder, train=loader, **options).train(model, epochs=epochs)
    return weights(model)


def each_difference_is_named_and_nothing_changes(folder):
    train(folder, epochs=1)
    samples, before = DATA["samples"], contents(folder) | contents(folder, "metrics.jsonl")
    for change, message in [
        ({"data": points(22).columns}, "samples was 21 and is now 22"),
        ({"data": points(21, seed=5).columns}, "its sample 0 has other values of 'samples'"),
        ({"data": DATA | {"samples": samples[:, ::-1]}}, "other values of 'samples'"),
        ({"data": DATA | {"samples": samples * 1.01}}, "other values of 'samples'"),
        ({"data": DATA | {"labels": (DATA["labels"] + 1) % 3}}, "other values of 'labels'"),
        ({"data": DATA | {"samples": samples[:, :3]}}, r"'samples' is float32 of shape \(3,\) here .*\(4,\)"),
        ({"data": DATA | {"samples": samples.astype("f8")}}, "'samples' is float64 .* here but float32"),
        ({"data": {"samples": samples}}, "'labels' is absent here"),
        ({"model": make_model(width=9)}, r"'0.bias' is float32 of shape \(9,\) here"),
        ({"seed": 4}, "seed is 4 here but 0"),
        ({"loader_seed": 4}, "seed was 0 and is now 4"),
        ({"accumulate": 2}, "accumulate is 2 here but 1"),
    ]:
        with pytest.raises(ValueError, match=f"Cannot resume from .*{message}"):
            train(folder, **change)
    assert contents(folder) | contents(folder, "metrics.jsonl") == before


def data_that_has_moved_goes_on_to_a_longer_limit_and_another_file_does_not(folder):
    def write():
        (folder / "moved").mkdir(parents=True)
        np.savez(folder / "data.npz", **DATA)
        np.savez(folder / "other.npz", **points(21, seed=5).columns)
        np.savez_compressed(folder / "moved/renamed.npz", **dict(reversed(DATA.items())))

    on_leader(write)
    train(folder / "run", open_data(folder / "data.npz"), epochs=1)
    with pytest.raises(ValueError, match="the training data differs"):
        train(folder / "run", open_data(folder / "other.npz"))
    with warnings_logged() as messages:
        train(folder / "run", open_data(folder / "moved/renamed.npz"))
        assert train(folder / "run", DATA, epochs=3) == train(None, epochs=3)
        train(folder / "run", DATA | {"samples": np.nextafter(DATA["samples"], 9)}, epochs=4)
    assert not messages


def another_split_is_told_also_of_a_reader_that_is_not_read(folder):
    for name, data in [("arrays", points(30).columns), ("own", points(30))]:
        train(folder / name, split(data, validation=0.3)["train"], epochs=1)
        with pytest.raises(ValueError, match="the training data"):
            train(folder / name, split(data, validation=0.3, seed=1)["train"])


def arrays_may_change_between_calls(folder):
    def script(*totals):
        data, model = {name: column.copy() for name, column in DATA.items()}, make_model()
        trainer = make_trainer(folder, train=Loader(data, 8))
        for total in totals:
            trainer.train(model, epochs=total)
            data["samples"] += 1

    script(1, 2)
    script(1, 3)
    assert (folder / "checkpoints/step-000000000009.zarr").exists()


def saved_settings_win_and_another_precision_is_named(folder):
    train(folder / "a", epochs=1)
    on_leader(shutil.copytree, folder / "a", folder / "b")
    model = make_model()
    model.optimizer.param_groups[0].update(initial_lr=0.5, momentum=0.5)
    with warnings_logged() as messages:
        assert train(folder / "a", model=model) == train(folder / "b")
        train(folder / "a", epochs=3, precision="bfloat16")
    assert messages == [
        "The resumed run keeps its momentum of 0.9, not 0.5; initial_lr of 0.1, not 0.5.",
        "The run was saved with precision='float32', and goes on with 'bfloat16'.",
    ]


def a_newer_format_is_named_and_left_in_place(folder):
    def raise_version():
        path = folder / "checkpoints/step-000000000006.zarr/zarr.json"
        document = json.loads(path.read_bytes())
        document["attributes"]["headrace_format"] = 2
        path.write_text(json.dumps(document))

    train(folder)
    on_leader(raise_version)
    before = contents(folder)
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade Headrace"):
        train(folder, epochs=3)
    assert contents(folder) == before


def a_tournaments_doing_is_no_difference(folder):
    ranks = world().split(2)

    def mutate(model, rng):
        model.optimizer.param_groups[0]["lr"] *= 1.5

    def script(epochs, **settings):
        modes = ("train", "tournament")
        loaders = {mode: Loader(DATA, 8, ranks=ranks) for mode in modes}
        model = make_model()
        model.optimizer.param_groups[0].update(settings)
        callbacks = [Tournament(steps=1, mutate=mutate)]
        with warnings_logged() as messages:
            Trainer(loaders, run_dir=folder, callbacks=callbacks, progress=False).train(model, epochs=epochs)
        return messages

    assert script(1) == script(2) == []
    assert any('"adopted": true' in x.read_text() for x in folder.glob("*/tournament.jsonl"))
    assert ["initial_lr" in message for message in script(3, initial_lr=0.7)] == [True, True]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_changed_script_is_told_what_differs(tmp_path, ranks):
    check_scenarios(
        ranks,
        tmp_path,
        each_difference_is_named_and_nothing_changes,
        data_that_has_moved_goes_on_to_a_longer_limit_and_another_file_does_not,
        another_split_is_told_also_of_a_reader_that_is_not_read,
        arrays_may_change_between_calls,
        saved_settings_win_and_another_precision_is_named,
        a_newer_format_is_named_and_left_in_place,
        *([a_tournaments_doing_is_no_difference] if ranks > 1 else []),
    )


def test_looking_at_the_data_reads_no_sample_again(tmp_path, monkeypatch):
    class Counted(Rows):
        def read(self, indices):
            asked.extend(indices.tolist())
            return super().read(indices)

    np.savez(tmp_path / "data.npz", **DATA)
    built_in, asked = open_data(tmp_path / "data.npz"), []
    read = built_in.read_stored
    monkeypatch.setattr(
        built_in, "read_stored", lambda indices: (asked.extend(indices.tolist()), read(indices))[1]
    )
    for name, reader in [("built-in", built_in), ("own", Counted(**DATA))]:
        asked.clear()
        make_trainer(tmp_path / name, train=Loader(reader, 8, store=DataStore())).train(
            make_model(), epochs=2
        )
        assert sorted(asked) == list(range(21))


def test_pictures_are_told_apart_and_a_broken_one_may_be_repaired(tmp_path):
    image = pytest.importorskip("PIL.Image")

    def paint(number, seed):
        pixels = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
        image.fromarray(pixels).save(tmp_path / f"data/cat/{number}.png")

    def script(epochs, **options):
        net = torch.nn.Linear(8, 1)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.0)
        model = Model(net, lambda net, batch: net(batch["samples"].float()).mean(), optimizer=optimizer)
        loader = Loader(open_data(tmp_path / "data"), 3, skip_bad=1, **options)
        Trainer({"train": loader}, run_dir=tmp_path / "run", progress=False).train(model, epochs=epochs)

    (tmp_path / "data/cat").mkdir(parents=True)
    for number in range(4):
        paint(number, number)
    (tmp_path / "data/cat/3.png").write_bytes(b"broken")
    script(1)
    paint(3, 3)
    script(2, store=DataStore(decoded=True))
    paint(1, 9)
    with pytest.raises(ValueError, match="its sample 1 has other values of 'samples'"):
        script(3, workers=0)


def test_a_checkpoint_of_something_else_is_named(tmp_path):
    checkpoints = CheckpointFolder(tmp_path / "checkpoints")
    checkpoints.save(1, replicated={}, leading=[], local={})
    checkpoints.wait()
    with pytest.raises(ValueError, match=r"step-0+1.zarr was not written by a Trainer"):
        train(tmp_path)


def test_an_evaluation_repeated_with_other_rounding_is_logged_once(tmp_path):
    for loss in (1.0, 1.0 + 2e-7, 1.01):
        make_trainer(tmp_path).evaluate(make_model(lambda module, batch, loss=loss: {"loss": loss}))
    assert [line["loss"] for line in read_log(tmp_path)] == pytest.approx([1.0, 1.01])
