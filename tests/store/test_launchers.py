"""What is made of a launcher's variables. tests/cluster runs Slurm and Open MPI themselves."""

import os
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from support import warm

WITHOUT_MPI = "import sys; sys.modules['mpi4py'] = None\n"
SIZE = "from headrace.store import world; print(world().size)"
ONE_TASK = {"SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_TASKS_PER_NODE": "1", "SLURM_STEP_NODELIST": "n[01-04]"}


def started(program, **variables):
    step = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "0"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = warm.environment() | step | variables
    return subprocess.Popen([*warm.python(), "-c", program], env=environment, text=True, **pipes)


@pytest.mark.parametrize(
    ("variables", "program", "news"),
    [
        ({"OMPI_COMM_WORLD_SIZE": "4"}, SIZE, "the launcher started 4 ranks, but MPICH sees only this one"),
        # An interactive shell of srun's has left its own size.
        ({"OMPI_COMM_WORLD_SIZE": "4", "PMI_SIZE": "1", **ONE_TASK}, WITHOUT_MPI + SIZE, "its 'mpi' extra"),
        ({"PMI_SIZE": "2"}, WITHOUT_MPI + SIZE, "its 'mpi' extra"),
    ],
)
def test_ranks_that_mpi_cannot_join_are_an_error(variables, program, news):
    assert news in started(program, **variables).communicate(timeout=100)[1]


@pytest.mark.parametrize(
    "variables",
    [
        {"PALS_RANKID": "0", **ONE_TASK},
        {"PMIX_RANK": "0", **ONE_TASK},
        {**ONE_TASK, "SLURM_STEP_NUM_TASKS": "2", "HEADRACE_MPI": "0"},
    ],
)
def test_one_task_needs_no_mpi(variables):
    assert started(WITHOUT_MPI + SIZE, **variables).communicate(timeout=100) == ("1\n", "")


@pytest.mark.parametrize("site_default", [{}, {"PMIX_RANK": "0"}])
def test_the_tasks_of_srun_find_each_other_without_mpi(site_default):
    program = WITHOUT_MPI + "from headrace.store import world; print(world().gather(world().local_rank))"
    step = ONE_TASK | site_default | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2"}
    tasks = [started(program, **step, SLURM_PROCID=rank, SLURM_LOCALID=rank) for rank in "10"]
    try:
        assert [task.communicate(timeout=100) for task in tasks] == [("[0, 1]\n", "")] * 2
    finally:
        for task in tasks:
            task.kill()


def test_the_script_may_start_torch_distributed_again_on_the_port_where_they_met():
    program = """
import os, time
from torch import distributed
from headrace.store import world
for turn in range(2):
    distributed.init_process_group("gloo", rank=world().rank, world_size=2)
    world().gather(None), distributed.barrier(), distributed.destroy_process_group(), world().gather(None)
    time.sleep(0.5 * world().rank)
"""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    step = ONE_TASK | address | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2"}
    tasks = [started(program, **step, SLURM_PROCID=rank, SLURM_LOCALID=rank) for rank in "10"]
    try:
        assert [(task.communicate(timeout=100), task.returncode)[1] for task in tasks] == [0, 0]
    finally:
        for task in tasks:
            task.kill()


def test_on_windows_the_import_says_what_to_do():
    program = """
import importlib, os, sys, torch, trio, headrace.pipeline
sys.platform, sys.modules["fcntl"] = "win32", None
del os.register_at_fork
for package in ("store", "stages", "trainer"):
    try:
        importlib.import_module(f"headrace.{package}")
    except ImportError as error:
        print(error)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).count("Run it under WSL") == 3


def test_only_an_extra_that_is_named_for_mpi_brings_mpi4py():
    """Lightning imports it wherever it is installed, which raises if there is no MPI library."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    lists = {"": project["dependencies"], **project["optional-dependencies"]}
    assert {name for name, packages in lists.items() if "mpi4py" in str(packages)} == {"mpi", "mpich"}
