import os
import sys
from pathlib import Path
from unittest.mock import patch

import common
import lightning
import pytest
import torch
from common import BATCH_SIZES, SAMPLES, Rows, Stream, X, Y, check_batches, check_weights, flat, planned
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torchmetrics import MeanMetric

from headrace.stages import Loader, Mixture, concat
from headrace.store import DataStore
from headrace.trainer import adapt

PHASE, RANKS = sys.argv[1], int(sys.argv[2])


class Module(lightning.LightningModule):
    def __init__(self, *, estimates=False, at_batch=None):
        super().__init__()
        self.net, self.mean = common.linear(), MeanMetric()
        self.estimates, self.at_batch = estimates, at_batch
        self.seen, self.validated = [], []

    def training_step(self, batch):
        if self.at_batch:
            self.at_batch(len(self.seen))
        self.seen.append(batch["id"].tolist())
        self.log("trained", batch["id"].float().mean(), on_step=False, on_epoch=True, sync_dist=True)
        return common.loss_of(self.net, batch)

    def on_validation_epoch_start(self):
        self.validated = []

    def validation_step(self, batch):
        self.validated += batch["id"].tolist()
        self.mean.update(batch["y"])
        self.log_dict({"loss": common.loss_of(self.net, batch), "mean": self.mean}, sync_dist=True)

    def predict_step(self, batch):
        assert batch.indices.tolist() == batch["id"].tolist()
        return {"scores": self.net(batch["x"]), "names": [f"row {i}" for i in batch.indices]}

    def configure_optimizers(self):
        if self.estimates:
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), lr=0.05)


def trainer_with(*callbacks, adapted=True, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        callbacks=list(callbacks),
        enable_checkpointing=any(isinstance(x, Checkpoint) for x in callbacks),
        **quiet | {"max_epochs": 2} | options,
    )
    return adapt(trainer) if adapted else trainer


def saving(folder, **when):
    return ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)


def check_metrics(module, metrics):
    assert sorted(flat(common.everyones(module.validated))) == list(range(SAMPLES))
    assert float(metrics["loss"]) == pytest.approx(common.loss_of(module.net, {"x": X, "y": Y}).item(), 1e-5)
    assert float(metrics["mean"]) == pytest.approx(Y.mean().item(), 1e-5)


def exact_numbers():
    # All are made before Lightning's own launcher has started the other ranks.
    loaders = [
        (Loader(Rows(f"stored-{size}"), size, store=DataStore()), Loader(Rows(), size, shuffle=False))
        for size in BATCH_SIZES
    ]
    for train, validation in loaders:
        trainer, module, size = trainer_with(), Module(), train.batch_size
        trainer.fit(module, train, validation)
        check_batches(module.seen, flat(planned(size, 2)))
        check_weights(module.net, planned(size, 2))
        assert common.reads(f"stored-{size}") == list(range(SAMPLES))
        assert float(trainer.callback_metrics["trained"]) == pytest.approx(9)
        check_metrics(module, trainer.callback_metrics)
        check_metrics(module, trainer.validate(module, validation, verbose=False)[0])
        predictions = trainer.predict(module, validation)
        torch.testing.assert_close(torch.cat([x["scores"] for x in predictions]), module.net(X))
        assert flat(x["names"] for x in predictions) == [f"row {i}" for i in range(SAMPLES)]
    with pytest.raises(ValueError, match="shuffle=False"):
        trainer.predict(module, train)


def resumes_from_every_checkpoint(name, when, *, accumulate=1, estimates=False, adapted=True, **options):
    """It takes each checkpoint of the first epoch, and the one at its end."""
    plan = planned(6, 2)

    def fit(*callbacks, path=None):
        module = Module(estimates=estimates)
        trainer = trainer_with(*callbacks, accumulate_grad_batches=accumulate, adapted=adapted, **options)
        loaders = Loader(Rows(), 6, processes=0), Loader(Rows(), 6, shuffle=False, processes=0)
        trainer.fit(module, *loaders, ckpt_path=path)
        check_weights(module.net, plan, accumulate)
        check_metrics(module, trainer.callback_metrics)
        return module.seen

    fit(saving(name, **when))
    steps = range(1, -(-len(plan[0]) // accumulate) + 1)
    saved = [step for step in steps if Path(f"{name}/step={step}.ckpt").exists()]
    assert saved
    for step in saved:
        done = min(step * accumulate, len(plan[0]))
        check_batches(fit(path=f"{name}/step={step}.ckpt"), flat(plan)[done:])


def resumes_with_other_batch_sizes():
    def seen(size, path=None, adapted=True, drop_last=False):
        trainer = trainer_with(saving(f"size-{size}", every_n_train_steps=1), adapted=adapted)
        loaders = (
            Loader(Rows(), size, processes=0, drop_last=drop_last),
            Loader(Rows(), 6, processes=0, drop_last=not adapted),
        )
        trainer.fit(module := Module(), *loaders, ckpt_path=path)
        assert module.validated
        return common.whole_order(module.seen)

    wanted = flat(flat(planned(4, 2)))
    assert seen(4) == wanted
    assert seen(8, "size-4/step=2.ckpt") == wanted[8:]
    assert seen(2, "size-8/step=3.ckpt") == wanted[16:]
    assert seen(8, "size-8/step=3.ckpt") == wanted[16:]
    assert seen(10, "size-4/step=4.ckpt") == wanted[16:]
    for size in (2, 6):
        assert seen(size, "size-4/step=5.ckpt") == wanted[SAMPLES:]
    seen(3, drop_last=True)
    assert seen(12, "size-3/step=3.ckpt", drop_last=True) == wanted[SAMPLES:][:12]
    with pytest.raises(RuntimeError, match=r"batch size has changed.*adapt\(trainer\)"):
        seen(10, "size-4/step=4.ckpt", adapted=False)


def evaluating_a_checkpoint_does_not_move_a_later_fit():
    trainer, path = trainer_with(), "steps/step=2.ckpt"
    trainer.validate(Module(), Loader(Rows(), 6, shuffle=False), ckpt_path=path, verbose=False)
    trainer.fit(module := Module(), Loader(Rows(), 6, processes=0))
    check_batches(module.seen, flat(planned(6, 2)))


def goes_on_with_more_steps():
    """Lightning saves an epoch's end wherever max_steps stops it. There is no validation here."""
    wanted, path, done = flat(planned(4, 3)), None, 0
    for steps in (2, 5, 7, 12):
        trainer = trainer_with(saving("more"), max_epochs=-1, max_steps=steps)
        trainer.fit(module := Module(), Loader(Rows(), 4, processes=0), ckpt_path=path)
        check_batches(module.seen, wanted[done:steps])
        path, done = f"more/step={steps}.ckpt", steps


def resumes_after_an_exception():
    def fail(done):
        if done == 2:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        trainer_with(OnExceptionCheckpoint("failed")).fit(Module(at_batch=fail), Loader(Rows(), 4))
    trainer_with().fit(module := Module(), Loader(Rows(), 4), ckpt_path="failed/on_exception.ckpt")
    check_batches(module.seen, flat(planned(4, 2))[2:])


def refuses_another_random_split():
    def fit(seed, size, path=None):
        part = torch.utils.data.random_split(Rows(), [16, 3], torch.Generator().manual_seed(seed))[0]
        trainer = trainer_with(saving("split"), max_epochs=2 if path else 1)
        trainer.fit(module := Module(), Loader(part, size, processes=0), ckpt_path=path)
        return len(module.seen)

    assert (fit(0, 4), fit(0, 8, "split/step=4.ckpt")) == (4, 2)
    with pytest.raises(ValueError, match="random_split draws anew"):
        fit(1, 4, "split/step=4.ckpt")


def refuses_a_mixture_with_another_past():
    def fit(weights, path=None):
        loader = Loader(concat(Rows(), Rows()), 19, order=Mixture(weights), processes=0)
        trainer_with(saving("mixed"), max_epochs=2 if path else 1).fit(Module(), loader, ckpt_path=path)

    fit([1, 1])
    with pytest.raises(ValueError, match="the mixture's shares at step 0"):
        fit([1, 2], "mixed/step=2.ckpt")


def streams():
    def fit(*callbacks, path=None):
        loaders = [Loader(Stream(Rows()), 4, drop_last=True) for _ in range(2)]
        trainer_with(*callbacks).fit(module := Module(), *loaders, ckpt_path=path)
        assert sorted(flat(common.everyones(module.validated))) == list(range(16))
        return module.seen

    wanted = [list(range(first, first + 4)) for first in range(0, 16, 4)] * 2
    check_batches(fit(saving("stream", every_n_train_steps=1)), wanted)
    for step in (1, 3, 4, 5):
        check_batches(fit(path=f"stream/step={step}.ckpt"), wanted[step:])
    fit(saving("stream-epochs"))
    check_batches(fit(path="stream-epochs/step=4.ckpt"), wanted[4:])
    fit(saving("stream-validations", save_on_train_epoch_end=False))
    check_batches(fit(path="stream-validations/step=4.ckpt"), wanted[4:])


def without_the_adapter():
    with pytest.raises(RuntimeError, match=r"one batch ahead.*adapt\(trainer\)"):
        trainer_with(adapted=False).fit(Module(), Loader(Stream(Rows()), 4))
    trainer_with(adapted=False).fit(module := Module(), Loader(Rows(), 6, drop_last=True))
    check_batches(module.seen, flat([x[:6] for x in epoch[:3]] for epoch in planned(6, 2)))
    with pytest.raises(RuntimeError, match="miscounts epochs"):
        trainer = trainer_with(adapted=False, max_steps=9)
        trainer.fit(Module(), Loader(Rows(), 4), ckpt_path="more/step=2.ckpt")
    with pytest.raises(RuntimeError, match=r"in the middle of a batch.*adapt\(trainer\)"):
        trainer = trainer_with(OnExceptionCheckpoint("unadapted"), adapted=False)
        trainer.fit(Module(), Loader(Rows(), 6, drop_last=True))
    if RANKS > 1:
        with pytest.raises(RuntimeError, match=r"a batch of 3 does not divide.*adapt\(trainer\)"):
            trainer_with(adapted=False).validate(Module(), Loader(Rows(), 4))
        return
    slurm = {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "1"}
    with patch.dict(os.environ, slurm), pytest.raises(RuntimeError, match="in the middle of a batch"):
        trainer_with(adapted=False, plugins=SLURMEnvironment()).fit(Module(), Loader(Rows(), 6))
    resumes_from_every_checkpoint("plain-steps", {"every_n_train_steps": 1}, adapted=False)
    resumes_from_every_checkpoint("plain-epochs", {}, adapted=False)
    with pytest.raises(RuntimeError, match="estimated_stepping_batches"):
        path = "plain-steps/step=1.ckpt"
        trainer_with(adapted=False).fit(Module(estimates=True), Loader(Rows(), 6), ckpt_path=path)


def killed(module, log, path=None):
    trainer = trainer_with(saving("killed", every_n_train_steps=1), accumulate_grad_batches=2)
    trainer.fit(module, Loader(Rows(log), 4), Loader(Rows(), 4, shuffle=False), ckpt_path=path)


if PHASE == "first":
    exact_numbers()
    resumes_from_every_checkpoint("steps", {"every_n_train_steps": 1})
    resumes_from_every_checkpoint("estimated", {"every_n_train_steps": 1}, accumulate=2, estimates=True)
    resumes_from_every_checkpoint("epochs", {})
    resumes_from_every_checkpoint("validated", {"save_on_train_epoch_end": False})
    resumes_from_every_checkpoint("by-steps", {}, max_epochs=-1, max_steps=len(flat(planned(6, 2))))
    resumes_from_every_checkpoint("validations", {}, val_check_interval=1)
    evaluating_a_checkpoint_does_not_move_a_later_fit()
    goes_on_with_more_steps()
    resumes_with_other_batch_sizes()
    streams()
    without_the_adapter()
    if RANKS == 1:
        resumes_after_an_exception()
        refuses_another_random_split()
        refuses_a_mixture_with_another_past()
    killed(Module(at_batch=lambda done: done == 8 and common.kill()), None)
else:
    killed(module := Module(), "resumed", "killed/step=4.ckpt")
    check_batches(module.seen, rest := planned(4, 2)[1][2:])
    assert common.reads("resumed") == sorted(flat(rest))
    check_weights(module.net, planned(4, 2), 2)
    common.passed(PHASE)
