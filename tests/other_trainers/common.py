"""What the jobs share. Each job makes many checks on every rank, since starting one takes seconds.

A job's first launch ends by SIGKILL in the middle of an epoch, and its second resumes.
"""

import os
import signal
from pathlib import Path

import torch
from torch import distributed

from headrace.stages import Loader
from headrace.store import world

SAMPLES = 19
#: Of 19 samples, 4 end in a batch of 3, 6 in a batch of 1, and 5 never divide between two ranks.
BATCH_SIZES = (4, 6, 5)
X = torch.randn(SAMPLES, 3, generator=torch.Generator().manual_seed(1))
Y = X.sum(1) + torch.arange(SAMPLES) / 5


class Rows(torch.utils.data.Dataset):
    """It notes each read in the file `log`, from whichever process."""

    def __init__(self, log=None):
        self.log = log and Path(log).resolve()

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        if index >= SAMPLES:
            raise IndexError(index)
        if self.log:
            with self.log.open("a") as file:
                file.write(f"{index}\n")
        return self.sample(index)

    def sample(self, index):
        return {"x": X[index], "y": Y[index], "id": index}


class Stream:
    """Each rank's own samples, with a state."""

    def __init__(self, rows):
        self.rows, self.place = rows, 0

    def __iter__(self):
        own = range(world().rank, SAMPLES, world().size)
        while self.place < len(own):
            self.place += 1
            yield self.rows[own[self.place - 1]]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def reads(log):
    everyones(None)
    return sorted(map(int, Path(log).read_text().split()))


def linear():
    torch.manual_seed(0)
    return torch.nn.Linear(3, 1)


def loss_of(net, batch):
    return (net(batch["x"])[:, 0] - batch["y"]).square().mean()


def planned(batch_size, epochs, seed=0):
    """The global batches of one process. A last one with fewer samples than ranks joins the one before."""
    loader, plan = Loader(torch.arange(SAMPLES), batch_size, seed=seed, ranks=world().alone), []
    for _ in range(epochs):
        batches = [batch["samples"].tolist() for batch in loader]
        if len(batches[-1]) < world().size:
            batches[-2:] = [batches[-2] + batches[-1]]
        assert sorted(flat(batches)) == list(range(SAMPLES))
        plan.append(batches)
    return plan


def flat(lists):
    return [item for part in lists for item in part]


def check_batches(seen, wanted):
    """`seen` are this rank's shares."""
    assert seen == [batch[world().rank :: world().size] for batch in wanted], (seen, wanted)


def whole_order(seen):
    """The samples of all ranks' shares, in the order's sequence."""
    batches = zip(*everyones(seen), strict=True)
    return [x[place] for shares in batches for place in range(len(shares[0])) for x in shares if x[place:]]


def check_weights(net, plan, accumulate=1):
    """They are those of a plain loop in one process."""
    plain = linear()
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.05)
    for batches in plan:
        for number, rows in enumerate(batches, 1):
            (loss_of(plain, {"x": X[rows], "y": Y[rows]}) / accumulate).backward()
            if number % accumulate == 0 or number == len(batches):
                optimizer.step()
                optimizer.zero_grad()
    torch.testing.assert_close(list(net.parameters()), list(plain.parameters()))


def everyones(value):
    if not distributed.is_initialized():
        return [value]
    distributed.all_gather_object(values := [None] * distributed.get_world_size(), value)
    return values


def passed(phase):
    Path(f"{phase}-{world().rank}.passed").touch()
    everyones(None)


def kill():
    passed("first")
    os.kill(os.getpid(), signal.SIGKILL)
