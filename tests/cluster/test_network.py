"""The store's exchange over TCP, and a host that disappears."""

import subprocess
import sys
from contextlib import contextmanager, nullcontext

import pytest

from cluster.jobs import ENGINES, HERE, HOSTS, crash, kill, on, processes, running, statuses, unplugged, until

ECHO = """
import socket, time
def round_trip():
    start = time.perf_counter()
    socket.socket().connect_ex(("node2", 9))
    return time.perf_counter() - start
print(min(round_trip() for _ in range(20)))
"""


@contextmanager
def delayed(seconds):
    command = [sys.executable, HERE / "delay.py", str(seconds)]
    with unplugged(*HOSTS), subprocess.Popen(command, stdout=subprocess.PIPE) as delay:
        try:
            assert delay.stdout.readline()
            assert float(on("node1", sys.executable, "-c", ECHO)) > 2 * seconds
            yield
        finally:
            delay.kill()


@pytest.mark.parametrize("latency", [0, 0.001])
@pytest.mark.parametrize("launcher", ENGINES)
def test_the_store_exchanges_samples_over_tcp(folder, capsys, launcher, latency):
    with delayed(latency) if latency else nullcontext():
        assert set(statuses(folder.launch(launcher, 1, "exchange.py"))) == {0}
    reports = folder.reports("rates")
    for size in sorted({report["size"] for report in reports}):
        one, other = [report for report in reports if report["size"] == size]
        assert one["engine"] == ENGINES[launcher]
        assert sorted(one["seen"] + other["seen"]) == list(range(4096))
        assert min(one["sent"], other["sent"]) > 0.2  # a rank owns half of what the other needs
        with capsys.disabled():
            rate = min(one["rate"], other["rate"])
            print(f"\n{launcher}, {latency * 1000:g} ms each way, {size:,} B: {rate:,.0f} samples/s", end=" ")


@pytest.mark.parametrize("launcher", ENGINES)
def test_a_run_outlives_a_host_whose_processes_die_and_then_its_link(folder, monkeypatch, launcher):
    folder.creep()
    launchers = folder.launch(launcher, 1)
    folder.wait_until_under_way(running(launchers))
    assert folder.first_step(ENGINES[launcher], 1) == 0
    crash("node2")
    assert not {0, 75} & set(statuses(launchers, 60))
    until(lambda: not processes(folder.holds), 60)

    monkeypatch.setenv("WARN_AFTER", "5")
    folder.creep()
    launchers = folder.launch(launcher, 1)
    folder.wait_until_under_way(running(launchers))
    step = folder.first_step(ENGINES[launcher], 1)
    assert step > 0
    with unplugged("node2"):
        until(lambda: "Rank 1 does not answer: it has been stopped, its host is down" in folder.output, 60)
        assert running(launchers[:1])()
        kill(folder.holds)

    folder.hurry()
    assert set(statuses(folder.launch(launcher, 1))) == {0}
    assert folder.first_step(ENGINES[launcher], 1) > step
    folder.check_weights(exact=True)
