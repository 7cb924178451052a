"""The mistakes that come with a script written for plain torch, or for another trainer."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset, random_split

from headrace.stages import Loader, subset
from headrace.trainer import Callback, EarlyStopping, Model, Trainer
from support.ranks import reports

DATA = TensorDataset(torch.ones(40, 2))


def squares(module, batch):
    return module(batch["samples"]).square().mean()


def make_model(step=squares):
    net = torch.nn.Linear(2, 1)
    return Model(net, step, optimizer=torch.optim.SGD(net.parameters()))


def make_trainer(data=DATA, **options):
    return Trainer({"train": Loader(data, 10)}, progress=False, **options)


def part(seed):
    return random_split(DATA, [30, 10], generator=torch.Generator().manual_seed(seed))[0]


class Wrapped(Subset):
    """A class of the user's own around a part."""

    def __init__(self, data):
        super().__init__(data, range(len(data)))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda data: data,
        Wrapped,
        lambda data: Subset(data, torch.arange(20)),
        lambda data: subset(data, count=20),
        lambda data: torch.utils.data.ConcatDataset([DATA, data]),
    ],
)
def test_a_resume_refuses_another_random_split(tmp_path, wrap):
    for batches in (1, 2):
        make_trainer(wrap(part(0)), run_dir=tmp_path).train(make_model(), batches=batches)
    with pytest.raises(ValueError, match=r"another choice.*random_split draws anew"):
        make_trainer(wrap(part(1)), run_dir=tmp_path).train(make_model(), batches=3)


def test_ranks_refuse_random_splits_that_differ(tmp_path, engine):
    program = """
        import torch
        from headrace.stages import Loader
        class Own:
            def __init__(self, part): self.part = part
            def __len__(self): return len(self.part)
            def __getitem__(self, index): return self.part[index]
        def make(seed, **options):
            generator = torch.Generator().manual_seed(seed)
            part = torch.utils.data.random_split(range(40), [30, 10], generator)[0]
            return Loader(Own(part), 10, **options)
        make(0), make(rank, ranks=world().alone)
        try:
            make(rank)
        except ValueError as error:
            report(str(error))
    """
    first, second = reports(2, program, tmp_path, engine=engine)
    assert first == second
    assert "other samples on rank 1 than on rank 0" in first


def test_another_loader_gets_one_remedy(tmp_path):
    make_trainer(run_dir=tmp_path).train(make_model(), batches=1)
    with pytest.raises(ValueError, match=r"differs \(seed was 0 and is now 5\)\. Undo"):
        Trainer({"train": Loader(DATA, 10, seed=5)}, run_dir=tmp_path).train(make_model(), batches=2)


def test_a_hook_that_does_not_exist_is_named(caplog):
    class Mine(Callback):
        on_gpu = False

        def on_epoch_end(self, context): ...

        def on_validation_end(self, context): ...

    make_trainer(callbacks=[Mine(), EarlyStopping()])
    (message,) = caplog.messages
    assert message.startswith("Mine has on_validation_end, which the trainer never calls.")
    assert "on_evaluate_end" in message


def test_a_step_that_calls_backward_is_told_not_to():
    def step(module, batch):
        (loss := squares(module, batch)).backward()
        return loss

    with pytest.raises(RuntimeError, match="step must only return the loss"):
        make_trainer().train(make_model(step), batches=1)


@pytest.mark.parametrize(
    ("mistake", "error", "remedy"),
    [
        (lambda: Loader(DataLoader(DATA), 4), TypeError, r"Pass its \.dataset"),
        (lambda: Loader(DATA, 4, transform=[]), TypeError, "Did you mean 'transforms'"),
        (lambda: Loader(DATA, 4, device="gpu"), ValueError, "'gpu' is unknown.*'cuda'"),
        (lambda: make_trainer(device="gpu"), ValueError, "'gpu' is unknown.*'cuda'"),
        (lambda: make_trainer(callbacks=EarlyStopping()), TypeError, "even for one"),
        (lambda: make_trainer().evaluate(make_model(), Loader(DATA, 4)), TypeError, "pass 'test'"),
        (lambda: make_model(torch.nn.CrossEntropyLoss()), TypeError, "calls the module"),
        (lambda: make_model(F.mse_loss), TypeError, "calls the module"),
    ],
)
def test_a_mistake_gets_its_remedy(mistake, error, remedy):
    with pytest.raises(error, match=remedy):
        mistake()
