"""What `predict` refuses, keeps and replaces."""

import pytest
import torch
import zarr
from torch.testing import assert_close

from headrace.stages import ByLength, Loader
from headrace.trainer import Trainer
from support.evaluation_scenarios import DATA, X, collecting, model_of, network, predictor, trainer_of
from support.training import at


def written(path):
    return torch.from_numpy(zarr.open_group(path, mode="r")["predictions"][:])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_replaces_only_its_own_output(tmp_path):
    model = model_of(collecting)
    (tmp_path / "file").write_text("mine")
    zarr.create_group(tmp_path / "data")
    predictor().predict(model_of(collecting, name="rival"), tmp_path / "rival")
    predictor().predict(model, tmp_path / "extended")
    zarr.open_group(tmp_path / "extended").create_array("notes", shape=(1,), dtype="int8")
    before = contents(tmp_path)
    for name, holds in {"file": "other", "data": "other", "rival": "'rival'", "extended": "'notes'"}.items():
        with pytest.raises(FileExistsError, match=f"holds .*{holds}"):
            predictor().predict(model, tmp_path / name)
    assert contents(tmp_path) == before


def test_it_clears_what_a_killed_job_left_and_follows_any_permutation(tmp_path):
    (tmp_path / ".out.partial/new/stale").mkdir(parents=True)
    predictor(order=ByLength(DATA.columns["labels"] + 1)).predict(model_of(collecting), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert_close(written(tmp_path / "out"), network()(X).detach())


def test_two_jobs_cannot_write_one_path(tmp_path):
    rival = at("on_batch_end", lambda _: predictor().predict(model_of(collecting), tmp_path / "out"))
    with pytest.raises(RuntimeError, match="Another job"):
        predictor(rival).predict(model_of(collecting), tmp_path / "out")


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda _, batch: batch["samples"].sum(), "one row of values per sample"),
        (lambda _, batch: {"a": batch["samples"] @ batch["samples"].T}, r"float32 \(5,\) in one batch"),
        (lambda _, batch: {"../a": batch["samples"]}, "cannot name its array"),
        (lambda _, batch: (batch["samples"], batch["labels"]), "dict of tensors"),
        (lambda *_: {}, "no outputs"),
    ],
)
def test_a_bad_step_leaves_the_earlier_output(tmp_path, step, message):
    predictor().predict(model_of(collecting), tmp_path / "out")
    before = contents(tmp_path)
    with pytest.raises((TypeError, ValueError), match=message):
        predictor().predict(model_of(collecting), tmp_path / "out", step=step)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("reader", "options", "message"),
    [(DATA, {"drop_last": True}, "drops"), (DATA, {"order": [1, 1]}, "order"), (iter(X), {}, "stream")],
)
def test_a_loader_that_does_not_cover_its_reader_is_refused(tmp_path, reader, options, message):
    trainer = Trainer({"test": Loader(reader, 5, **options)})
    with pytest.raises(ValueError, match=message):
        trainer.predict(model_of(collecting), tmp_path / "out", mode="test")


def test_a_script_run_again_keeps_predictions_whose_weights_are_gone(tmp_path):
    def script():
        trainer, model = trainer_of(run_dir=tmp_path / "run"), model_of(collecting)
        for epochs in (1, 2):
            trainer.train(model, epochs=epochs)
            trainer.predict(model, tmp_path / f"after{epochs}", mode="test")
        return [written(tmp_path / f"after{epochs}") for epochs in (1, 2)]

    first = script()
    assert not torch.equal(*first)
    assert_close(script(), first, rtol=0, atol=0)
