import sys

import accelerate
import common
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from common import BATCH_SIZES, SAMPLES, Rows, Stream, X, Y, check_batches, check_weights, flat, planned

from headrace.stages import Loader
from headrace.store import DataStore
from headrace.trainer import adapt

PHASE, RANKS = sys.argv[1], int(sys.argv[2])


class Run:
    def __init__(self, train, accumulate=1):
        config = DataLoaderConfiguration(split_batches=True)
        self.accelerator = adapt(
            Accelerator(cpu=True, gradient_accumulation_steps=accumulate, dataloader_config=config)
        )
        optimizer = torch.optim.SGD((net := common.linear()).parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
        validation = Loader(Rows(), train.batch_size, shuffle=False)
        parts = self.accelerator.prepare(net, optimizer, scheduler, train, validation)
        self.net, self.optimizer, self.scheduler, self.train, self.validation = parts
        self.seen = []

    def epoch(self, batches=None, after=lambda done: None):
        for batch in batches or self.train:
            with self.accelerator.accumulate(self.net):
                self.accelerator.backward(common.loss_of(self.net, batch) * batch.loss_scale)
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
            self.seen.append(batch["id"].tolist())
            after(len(self.seen))

    @torch.no_grad()
    def check_evaluation(self):
        gather, scores, losses, names, own = self.accelerator.gather_for_metrics, [], [], [], []
        for batch in self.validation:
            score, y = gather((self.net(batch["x"]), batch["y"]))
            scores.append(torch.cat([score, y[:, None]], 1))
            losses.append(
                gather(common.loss_of(self.net, batch).repeat(-(-self.validation.batch_size // RANKS)))
            )
            names += gather([f"row {i}" for i in batch.indices], use_gather_object=True)
            own.append(batch["id"])
        torch.testing.assert_close(torch.cat(scores), torch.cat([self.net(X), Y[:, None]], 1))
        torch.testing.assert_close(torch.cat(losses).mean(), common.loss_of(self.net, {"x": X, "y": Y}))
        assert names == [f"row {i}" for i in range(SAMPLES)]
        assert sorted(gather(torch.cat(own)).tolist()) == list(range(SAMPLES))


def exact_numbers():
    loaders = [Loader(Rows(f"stored-{size}"), size, store=DataStore()) for size in BATCH_SIZES]
    for train in loaders:
        run, plan = Run(train, accumulate=2), planned(train.batch_size, 2)
        for _ in plan:
            run.epoch()
            run.check_evaluation()
        check_batches(run.seen, flat(plan))
        check_weights(run.net, plan, 2)
        assert run.scheduler.scheduler.last_epoch == 2 * -(-len(plan[0]) // 2)
        assert common.reads(f"stored-{train.batch_size}") == list(range(SAMPLES))


def resumes_from_every_batch():
    def save(done):
        next(iter(first.validation))  # an evaluation that is cut short
        first.accelerator.save_state(f"batch-{done}")

    first, plan = Run(Loader(Rows(), 6, processes=0)), planned(6, 2)
    later = first.accelerator.prepare(
        Loader(Rows(), 6)
    )  # as an evaluation may, which a resume has not come to
    first.epoch(after=save)
    del later
    first.accelerator.wait_for_everyone()
    for done in range(1, len(plan[0]) + 1):
        for skipping in (False, True):
            run = Run(Loader(Rows(), 6, processes=0))
            run.accelerator.load_state(f"batch-{done}")
            run.check_evaluation()
            if skipping:  # as Accelerate's own examples do
                rest = run.accelerator.skip_first_batches(run.train, done)
                rest.set_epoch(0)
                run.epoch(rest)
            while run.train.epoch < 2:
                run.epoch()
            check_batches(run.seen, flat(plan)[done:])
            check_weights(run.net, plan)


def resumes_with_another_batch_size():
    run = Run(Loader(Rows(), 4, processes=0), accumulate=2)
    run.accelerator.load_state("batch-1")
    with pytest.raises(ValueError, match="the batch size has changed"):
        run.epoch(run.accelerator.skip_first_batches(run.train, 2))
    while run.train.epoch < 2:
        run.epoch()
    assert common.whole_order(run.seen) == flat(flat(planned(6, 2)))[6:]


def streams():
    first, run = (Run(Loader(Stream(Rows()), 4, drop_last=True)) for _ in range(2))
    first.epoch(after=lambda done: done == 2 and first.accelerator.save_state("stream"))
    first.accelerator.wait_for_everyone()
    run.accelerator.load_state("stream")
    run.epoch(run.accelerator.skip_first_batches(run.train, 2))
    check_batches(run.seen, [[8, 9, 10, 11], [12, 13, 14, 15]])


class Damaged(Rows):
    def __getitem__(self, index):
        if index == 2:
            raise OSError("damaged")
        return super().__getitem__(index)


def skipped_samples():
    accelerator = adapt(Accelerator(cpu=True))
    loader = accelerator.prepare(Loader(Damaged(), 6, shuffle=False, skip_bad=1))
    found = torch.cat([accelerator.gather_for_metrics(batch["id"]) for batch in loader])
    assert found.tolist() == [0, 1, *range(3, SAMPLES)]
    loader = accelerator.prepare(Loader(Damaged(), RANKS, shuffle=False, skip_bad=1))
    if accelerator.is_main_process:
        with pytest.raises(RuntimeError, match=r"no sample in step .* \[2\]"):
            list(loader)
    accelerator.wait_for_everyone()


def refusals():
    with pytest.raises(TypeError, match=r"accelerator\.skip_first_batches"):
        next(iter(accelerate.skip_first_batches(Loader(Rows(), 4), 2)))
    if RANKS == 1:
        return
    accelerator = adapt(Accelerator(cpu=True))
    with pytest.raises(ValueError, match="a batch of 1 leaves some of the 2 ranks no sample"):
        accelerator.prepare(Loader(Rows(), 1))
    with pytest.raises(ValueError, match="drop_last=True"):
        accelerator.prepare(Loader(Stream(Rows()), 4))
    (alone := Loader(Rows(), 6)).seek(0, 3)
    with pytest.raises(ValueError, match="as many ranks as before"):
        accelerator.prepare(alone)
    optimizer = torch.optim.SGD(common.linear().parameters(), lr=1)
    with pytest.raises(ValueError, match="step the scheduler 2 times"):
        accelerator.prepare(optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1), Loader(Rows(), 4))


def without_the_adapter():
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(Loader(Rows(), 4))
    if RANKS > 1:
        with pytest.raises(RuntimeError, match=r"accelerator = adapt\(accelerator\)"):
            list(loader)
        adapt(accelerator)  # after which a loader that is not prepared is the script's own affair
    assert sum(batch.global_size for batch in loader) == SAMPLES


if PHASE == "first":
    without_the_adapter()
    exact_numbers()
    resumes_from_every_batch()
    resumes_with_another_batch_size()
    streams()
    skipped_samples()
    refusals()
    run = Run(Loader(Rows(), 4), accumulate=2)
    run.epoch()
    run.epoch(
        after=lambda done: run.accelerator.save_state("killed") if done == 7 else done == 8 and common.kill()
    )
else:
    run = Run(Loader(Rows("resumed"), 4), accumulate=2)
    run.accelerator.load_state("killed")
    run.epoch()
    check_batches(run.seen, rest := planned(4, 2)[1][2:])
    assert common.reads("resumed") == sorted(flat(rest))
    check_weights(run.net, planned(4, 2), 2)
    common.passed(PHASE)
