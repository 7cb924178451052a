"""Saves that are slower than their interval."""

import os
import time
from pathlib import Path

import pytest
import torch

from headrace.store import world
from headrace.trainer import Checkpoint
from support.scenarios import check_scenarios, meet, warnings_logged
from support.training import hooks, make_model, make_trainer

STATE_BYTES = 16 << 20


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def slow_disk(folder, steps=12):
    """No one save is slow enough to be noticed, but training spends most of its time waiting for them."""
    rename, model, sizes = os.rename, make_model(), []

    def slow_rename(source, target):
        time.sleep(0.15 if Path(target).suffix == ".zarr" else 0)
        rename(source, target)

    os.rename = slow_rename
    model.module.ballast = torch.nn.Parameter(torch.ones(STATE_BYTES // 4), requires_grad=False)
    watch = hooks(on_backward_end=lambda context: sizes.append(resident()))
    with warnings_logged() as messages:
        make_trainer(folder, watch, Checkpoint(steps=1, keep=1)).train(model, batches=steps)
    [message] = messages
    assert "Saves are slower than their interval" in message
    assert [path.name for path in (folder / "checkpoints").iterdir()] == [f"step-{steps:012}.zarr"]
    # One snapshot, and the chunks that the writer's threads have in hand.
    growth = max(meet(max(sizes) - sizes[0]))
    assert growth < STATE_BYTES + (64 << 20)
    if world().rank == 0:
        print(f"\n{steps} slow saves of 16 MiB on {world().size} ranks: memory grew by {growth >> 20} MiB")


def slow_disk_for_long(folder):
    slow_disk(folder, 40)


@pytest.mark.parametrize("ranks", [1, 2])
def test_training_waits_in_bounded_memory_and_says_so_once(tmp_path, ranks, long):
    check_scenarios(ranks, tmp_path, slow_disk_for_long if long else slow_disk)
