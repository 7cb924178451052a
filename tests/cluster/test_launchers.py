"""MPICH, Open MPI and torchrun, each across the two hosts."""

import os
import re
import signal
from pathlib import Path

import pytest

from cluster.jobs import ENGINES, HOSTS, documented, running, statuses


def test_a_run_passes_from_launcher_to_launcher(folder):
    step = 0
    for launcher, number, expected in [
        ("mpich", signal.SIGTERM, [75]),
        ("openmpi", signal.SIGUSR1, [75]),
        ("torchrun", signal.SIGTERM, [1, 1]),
    ]:
        folder.creep()
        launchers = folder.launch(launcher, 2)
        folder.wait_until_under_way(running(launchers))
        assert folder.first_step(ENGINES[launcher], 2) == step
        launchers[-1].send_signal(number)
        assert statuses(launchers) == expected
        assert step < (step := folder.saved_step(number.name))
    folder.hurry()
    assert statuses(folder.launch("mpich", 1)) == [0]
    assert folder.first_step("MPICH", 1) == step
    folder.check_weights(exact=False)


def test_torchrun_works_where_a_hosts_own_name_means_loopback(folder):
    """As Debian's installer sets it up."""
    files = {host: Path(f"/run/hosts/{host}.names") for host in HOSTS}
    usual = files["node1"].read_text()
    try:
        for host, file in files.items():
            file.write_text(re.sub(rf".* {host}", f"127.0.1.1 {host}", usual))
        assert statuses(folder.launch("torchrun", 1)) == [0, 0]
    finally:
        for file in files.values():
            file.write_text(usual)
    assert folder.first_step("gloo", 1) == 0
    folder.check_weights(exact=True)


def test_the_wrapper_gives_open_mpi_time_to_save_after_ctrl_c(folder):
    wrapper = folder.path / "wrapper"
    wrapper.write_text(documented("Open MPI"))
    wrapper.chmod(0o755)
    folder.creep()
    (launcher,) = folder.launch("openmpi", 1, mpiexec=wrapper)
    folder.wait_until_under_way(running([launcher]))
    os.killpg(launcher.pid, signal.SIGINT)
    assert statuses([launcher]) == [75]
    assert folder.saved_step("SIGUSR1") > 0


@pytest.mark.parametrize(
    ("options", "cores"), [((), None), (("--bind-to", "core"), 1)], ids=["default", "asked"]
)
def test_open_mpi_holds_a_rank_to_one_core_only_when_asked(folder, options, cores):
    assert statuses(folder.launch("openmpi", 1, options=options)) == [0]
    began = folder.reports("began")
    assert [rank["cores"] for rank in began] == [cores or len(os.sched_getaffinity(0))] * 2
    assert [rank["threads"] > 1 for rank in began] == [cores is None] * 2
