"""The example of pre-training: killed on 2 ranks, and resumed on 3 under the other launcher."""

import json

import numpy as np
import pytest
import torch

from headrace.scripts.examples.pretrain_gpt import GPT, pretrain
from support.ranks import run
from support.training import read_log

JOB = """
import os, signal, torch
from headrace.scripts.examples.pretrain_gpt import GPT, pretrain
from headrace.trainer import Callback

class Witness(Callback):
    def on_batch_end(self, context):
        if context.mode == "train":
            with open(f"seen-{size}-{rank}", "a") as file:
                print([context.step, context.batch["labels"].flatten().tolist()], file=file)
            if (size, rank, context.step) == (2, 1, 5):
                os.kill(os.getpid(), signal.SIGKILL)

torch.manual_seed(0)
gpt = GPT(1100, 4, 8, 1).double()
pretrain(gpt, ["web.bin", "code.bin"], "run", batch_size=int(sys.argv[1]), every=2, callbacks=[Witness()])
"""


def seen(folder, ranks):
    return [
        json.loads(line) for file in folder.glob(f"seen-{ranks}-*") for line in file.read_text().splitlines()
    ]


@pytest.mark.parametrize(
    ("first", "second", "batch_size"),
    [("mpi", "torch", 31), pytest.param("torch", "mpi", 20, marks=pytest.mark.long)],
)
def test_no_token_is_repeated_or_missed(tmp_path, monkeypatch, first, second, batch_size):
    # Each token occurs once. Without the rows held out, there are 140 and 60.
    monkeypatch.chdir(tmp_path)
    np.arange(142 * 4 + 1, dtype="uint16").tofile("web.bin")
    np.arange(800, 800 + 61 * 4 + 1, dtype="uint16").tofile("code.bin")
    assert run(2, JOB, tmp_path, 20, engine=first).returncode != 0
    done = run(3, JOB, tmp_path, batch_size, engine=second)
    assert done.returncode == 0, done.stderr

    saved = min(seen(tmp_path, 3))[0] - 1
    assert saved in (2, 4) and max(seen(tmp_path, 2))[0] == 5
    kept = [line for line in seen(tmp_path, 2) if line[0] <= saved] + seen(tmp_path, 3)
    assert sorted(token for _, some in kept for token in some) == [*range(1, 561), *range(801, 1041)]

    for size, batches in [(20, saved), (batch_size, None)]:
        torch.manual_seed(0)
        gpt = GPT(1100, 4, 8, 1).double()
        pretrain(gpt, ["web.bin", "code.bin"], "alone", batch_size=size, every=2, batches=batches)
    found, expected = (
        [[x[key] for key in ("step", "samples", "loss")] for x in read_log(tmp_path / name)]
        for name in ("run", "alone")
    )
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    assert [line["step"] for line in read_log(tmp_path / "run") if line["mode"] == "validation"][:3] == [
        2,
        4,
        6,
    ]
