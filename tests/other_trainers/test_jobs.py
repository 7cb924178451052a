"""Loaders under the real Lightning, Accelerate and Hugging Face Trainer. `make trainers` runs these."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
TRAINERS = ("lightning", "accelerate", "hugging_face")


def launch(folder, *command):
    """Its status and output. No process of it is left."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    with (log := folder / "output").open("w") as output:
        job = subprocess.Popen(
            [sys.executable, *command],
            cwd=folder,
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            job.wait(400)
        finally:
            job.terminate()  # torchrun passes that on to its ranks, which have sessions of their own
            with suppress(subprocess.TimeoutExpired):
                job.wait(10)
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    return job.returncode, log.read_text()[-12_000:]


@pytest.mark.parametrize(
    ("trainer", "ranks", "launcher"),
    [
        *[pytest.param(name, 1, [], id=f"{name}-alone") for name in TRAINERS],
        *[pytest.param(name, 2, TORCHRUN, id=f"{name}-torchrun") for name in TRAINERS],
        pytest.param("lightning", 2, [], id="lightning-own-launcher"),
    ],
)
def test_numbers_are_exact_and_a_killed_job_resumes(trainer, ranks, launcher, tmp_path):
    for phase in ("first", "second"):
        status, output = launch(tmp_path, *launcher, HERE / f"{trainer}_job.py", phase, str(ranks))
        assert len(list(tmp_path.glob(f"{phase}-*.passed"))) == ranks, output
        assert (status == 0) == (phase == "second"), output


@pytest.mark.parametrize("trainer", TRAINERS)
def test_the_page_runs(trainer, tmp_path):
    page = (ROOT / "docs/guides/other-trainers.md").read_text()
    section = page.split(f"\n## {trainer.replace('_', ' ').title()}\n")[1].partition("\n## ")[0]
    blocks = re.findall(r"^```python\n(.*?)^```", section, re.MULTILINE | re.DOTALL)
    assert blocks
    status, output = launch(tmp_path, "-c", "\n".join(blocks))
    assert status == 0, output


@pytest.mark.parametrize("trainer", TRAINERS)
def test_the_example_learns(trainer, tmp_path):
    status, output = launch(tmp_path, *TORCHRUN, ROOT / "scripts" / "examples" / f"with_{trainer}.py")
    assert status == 0, output
    assert float(re.findall(r"accuracy: ([\d.]+)", output)[-1]) > 0.9
