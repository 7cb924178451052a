"""Starting jobs on the hosts of hosts.sh, and reading what train.py reports."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np
import psutil

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
HOSTS = ["node1", "node2"]
BIN = Path(sys.executable).parent
OPEN_MPI = ROOT / "build/openmpi"
WITH_OPEN_MPI = {
    "PATH": f"{OPEN_MPI}/bin:{BIN}:{os.environ['PATH']}",
    "MPI4PY_LIBMPI": f"{OPEN_MPI}/lib/libmpi.so.40",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_plm_ssh_agent": "rsh",
}
ENGINES = {"mpich": "MPICH", "openmpi": "Open MPI", "torchrun": "gloo"}


def environment():
    """Without what would point Slurm's commands at the machine's own cluster."""
    own = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "SBATCH_"))}
    return own | {
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "PYTHONPATH": str(HERE.parent),
        "SLURM_CONF": str(HERE / "slurm.conf"),
    }


def on(host, *command, **options):
    """The command's output. It must succeed."""
    options = {"env": environment(), "stdin": subprocess.DEVNULL, **options}
    done = subprocess.run(["on", host, *command], capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextmanager
def unplugged(*hosts):
    for host in hosts:
        on(host, "ip", "link", "set", "eth0", "down")
    try:
        yield
    finally:
        for host in hosts:
            on(host, "ip", "link", "set", "eth0", "up")


def documented(heading):
    """The first shell script under that heading of the manual."""
    section = (ROOT / "docs/guides/clusters.md").read_text().split(f"\n## {heading}\n")[1]
    return re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]


def until(condition, seconds=150):
    """Polls, since Slurm and processes on other hosts have no event to wait for."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.1)
    return result


@cache
def weights_of_one_process():
    from cluster.train import train

    return train()


class Folder:
    """Where a run's launches take place, one after another."""

    def __init__(self, path):
        self.path, self.launchers = path, []
        for script in ("train.py", "exchange.py"):
            shutil.copy(HERE / script, path)
        (path / "output").touch()

    @property
    def output(self):
        return (self.path / "output").read_text(errors="replace")

    def start(self, host, *command, **variables):
        with (self.path / "output").open("a") as output:
            launcher = subprocess.Popen(
                ["on", host, *command],
                env=environment() | variables,
                cwd=self.path,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.launchers.append(launcher)
        return launcher

    def launch(self, launcher, per_host, script="train.py", *, options=(), mpiexec="mpiexec"):
        """Start the script on both hosts, and return the launcher's processes."""
        ranks = ["-n", str(2 * per_host), *options, sys.executable, script]
        slots = ",".join(f"{host}:{per_host}" for host in HOSTS)
        if launcher == "mpich":
            remote = ["-launcher", "rsh", "-launcher-exec", shutil.which("rsh")]
            return [self.start("node1", mpiexec, *remote, "-hosts", slots, *ranks)]
        if launcher == "openmpi":
            return [self.start("node1", mpiexec, "--host", slots, *ranks, **WITH_OPEN_MPI)]
        common = ["torchrun", "--nnodes=2", f"--nproc-per-node={per_host}", "--master-addr=node1"]
        return [self.start(host, *common, f"--node-rank={n}", script) for n, host in enumerate(HOSTS)]

    def creep(self):
        """The next launch is slow enough to be interrupted."""
        (self.path / "under-way").unlink(missing_ok=True)
        (self.path / "slow").touch()

    def hurry(self):
        (self.path / "slow").unlink()

    def wait_until_under_way(self, alive):
        """Returns once the launch has trained for long enough to have a checkpoint."""
        until(lambda: (self.path / "under-way").exists() or not alive())
        assert alive()

    def reports(self, name):
        """Those since the last call."""
        file = self.path / f"{name}.jsonl"
        lines = file.read_text().splitlines()
        file.unlink()
        return [json.loads(line) for line in lines]

    def first_step(self, engine, per_host):
        """Where the last launch began. Its ranks must have known their places."""
        began = sorted(self.reports("began"), key=lambda rank: (rank["host"], rank["rank"]))
        places = [(engine, host, [local, per_host]) for host in HOSTS for local in range(per_host)]
        assert [(rank["engine"], rank["host"], rank["local"]) for rank in began] == places
        assert sorted(rank["rank"] for rank in began) == list(range(2 * per_host))
        (step,) = {rank["step"] for rank in began}
        return step

    def saved_step(self, signal_name):
        """The step in the newest message of a stop."""
        name, step = re.findall(r"Stopped by (\w+) at step (\d+)\. The run is saved", self.output)[-1]
        assert name == signal_name
        return int(step)

    def check_weights(self, *, exact):
        """They are near those of one process, and if `exact`, equal to those of an unbroken run."""
        first, *others = self.reports("ended")
        assert others and all(other == first for other in others)
        assert not exact or first["resumed"] == first["unbroken"]
        for name, expected in weights_of_one_process().items():
            np.testing.assert_allclose(first["resumed"][name], expected, atol=1e-5)

    def holds(self, process):
        return process.cwd() == str(self.path)


def processes(chosen):
    """The namespace holds none but those that these tests have started."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if chosen(process):
                found.append(process)
    return found


def kill(chosen):
    while left := processes(chosen):
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)


def crash(host):
    """Kill all that runs there, but for the process that keeps the host in being."""
    keeper = int(Path("/run/hosts", host).read_text())
    namespace = Path(f"/proc/{keeper}/ns/uts").readlink()
    kill(lambda each: each.pid != keeper and Path(f"/proc/{each.pid}/ns/uts").readlink() == namespace)


def running(launchers):
    return lambda: all(launcher.poll() is None for launcher in launchers)


def statuses(launchers, seconds=150):
    return [launcher.wait(seconds) for launcher in launchers]
