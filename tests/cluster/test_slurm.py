"""The manual's batch scripts, under a Slurm of two nodes."""

import re

import pytest

from cluster.jobs import (
    HOSTS,
    WITH_OPEN_MPI,
    crash,
    documented,
    environment,
    on,
    processes,
    statuses,
    unplugged,
    until,
)


def both_are_idle():
    return on("node1", "sinfo", "--noheader", "--format=%D %t").split() == ["2", "idle"]


@pytest.fixture(scope="module", autouse=True)
def slurm():
    on("node1", "slurmctld", cwd="/")
    for host in HOSTS:
        on(host, "slurmd", cwd="/")
    until(both_are_idle, 30)


@pytest.fixture(autouse=True)
def empty_queue(folder):
    yield
    on("node1", "scancel", "--full", "--signal=KILL", "--user=root")
    until(lambda: not on("node1", "squeue", "--noheader"))


class Job:
    """A documented script with other sizes, submitted. The variables stand for a site's defaults."""

    def __init__(self, folder, heading, sizes, **variables):
        script = re.sub(r" --gpus-per-node=\d+", "", documented(heading))
        for option, size in {"nodes": 2, **sizes}.items():
            script, count = re.subn(rf"--{option}=\d+", f"--{option}={size}", script)
            assert count == 1
        (folder.path / "job.sh").write_text(script)
        command = ["sbatch", "--parsable", "--output=output", "job.sh"]
        self.number = on("node1", *command, cwd=folder.path, env=environment() | variables).strip()

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(\S+)", on("node1", "scontrol", "show", "job", self.number))[1]

    def update(self, *settings):
        on("node1", "scontrol", "update", f"JobId={self.number}", *settings)

    def is_alive(self):
        return self["JobState"] in ("PENDING", "RUNNING")

    def next_state(self):
        return until(lambda: (state := self["JobState"]) not in ("RUNNING", "COMPLETING") and state)

    def finish_after_requeue(self):
        # Slurm would hold it back for two minutes. The last launch's daemons would remove this one's sockets.
        until(lambda: not processes(lambda process: process.name() == "slurmstepd"))
        self.update("TimeLimit=04:00:00", "StartTime=now+2")
        until(lambda: self["JobState"] != "PENDING")
        assert (self.next_state(), self["ExitCode"], self["Restarts"]) == ("COMPLETED", "0:0", "1")


TASKS = {"ntasks-per-node": 2, "cpus-per-task": 1}


@pytest.mark.parametrize(
    ("heading", "sizes", "mpi", "engine", "signal_name"),
    [
        ("The batch script", TASKS, "pmi2", "MPICH", "SIGUSR1"),
        ("The batch script", TASKS, "none", "gloo", "SIGUSR1"),
        ("torchrun", {"cpus-per-task": 2, "nproc-per-node": 2}, "pmi2", "gloo", "SIGTERM"),
    ],
    ids=["pmi2", "none", "torchrun"],
)
def test_a_job_saves_before_its_time_is_up_is_requeued_and_resumes(
    folder, heading, sizes, mpi, engine, signal_name
):
    folder.creep()
    job = Job(folder, heading, sizes, SLURM_MPI_TYPE=mpi)
    folder.wait_until_under_way(job.is_alive)
    assert folder.first_step(engine, 2) == 0
    job.update("TimeLimit=00:03:00")  # Slurm looks every 30 s, and signals up to a minute early
    assert job.next_state() == "PENDING"
    if heading != "torchrun":
        assert set(re.findall(r"srun: error: node.*: tasks? [\d,-]+: (.*)", folder.output)) == {
            "Exited with exit code 75"
        }
    folder.hurry()
    job.finish_after_requeue()
    assert folder.first_step(engine, 2) == folder.saved_step(signal_name) > 0
    assert folder.output.count("Stopped by") == 1
    folder.check_weights(exact=True)


def test_a_preempted_job_saves_and_resumes_with_all_its_cores_under_pmix(folder):
    folder.creep()
    sizes = {"ntasks-per-node": 1, "cpus-per-task": 2}
    job = Job(folder, "The batch script", sizes, SLURM_MPI_TYPE="pmix", **WITH_OPEN_MPI)
    folder.wait_until_under_way(job.is_alive)
    assert [rank["cores"] for rank in folder.reports("began")] == [2, 2]
    on("node1", "scontrol", "requeue", job.number)  # which is what preemption does
    assert job.next_state() == "PENDING"
    folder.hurry()
    job.finish_after_requeue()
    assert folder.first_step("Open MPI", 1) == folder.saved_step("SIGTERM") > 0
    folder.check_weights(exact=True)


def test_slurm_requeues_a_job_whose_node_has_gone(folder):
    folder.creep()
    job = Job(folder, "The batch script", {"ntasks-per-node": 1, "cpus-per-task": 2}, SLURM_MPI_TYPE="none")
    folder.wait_until_under_way(job.is_alive)
    assert folder.first_step("gloo", 1) == 0
    with unplugged("node2"):
        crash("node2")
        assert job.next_state() == "PENDING"
    folder.hurry()
    on("node2", "slurmd", "-c", cwd="/")
    until(both_are_idle)
    job.finish_after_requeue()
    assert folder.first_step("gloo", 1) > 0
    folder.check_weights(exact=True)


def test_mpiexec_in_an_interactive_shell_starts_one_job(folder):
    typed = "echo size $PMI_SIZE; mpiexec -n 2 --oversubscribe python train.py"
    shell = f"srun --mpi=pmi2 -n1 -c2 --pty bash -c '{typed}'"
    terminal = folder.start(
        "node1", "script", "--quiet", "--return", "-c", shell, "/dev/null", **WITH_OPEN_MPI
    )
    assert statuses([terminal]) == [0]
    assert "size 1" in folder.output
    assert sorted(rank["local"] for rank in folder.reports("began")) == [[0, 2], [1, 2]]
    folder.check_weights(exact=True)
