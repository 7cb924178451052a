"""A job ends, whatever one of its ranks does, and Headrace takes over nothing of the process for that."""

import re
import textwrap
import time

import pytest

from support import stuck
from support.ranks import launch, reports, run

LEAVING = """
import ctypes, os, signal, time
from mpi4py import MPI
from headrace.stages import Loader
Path(f"maps-{rank}").write_text(Path("/proc/self/maps").read_text())
loader = Loader(np.arange(9), 3, store=DataStore())
if rank == 1:
    Path("left").write_text(str(time.time()))
    exec(sys.argv[1])
else:
    Loader(np.arange(9), 3)
"""
NEEDED = "rank 1 has ended, so rank 0 would wait for ever while making a Loader"


@pytest.mark.parametrize(
    ("leaving", "status", "news"),
    [
        ("pass", 1, NEEDED),
        ("sys.exit(0)", 1, NEEDED),
        ("sys.exit(3)", 1, NEEDED),
        ("raise SystemExit", 1, NEEDED),
        ("MPI.Finalize(); time.sleep(3600)", 1, NEEDED),
        ("os._exit(3)", 3, None),
        # MPICH's launcher ends the others, but reports the status that it was given.
        ("os._exit(0)", None, None),
        ("os.kill(os.getpid(), signal.SIGKILL)", 9, "Killed (signal 9)"),
        ("ctypes.string_at(0)", 11, "Segmentation fault (signal 11)"),
    ],
)
def test_a_rank_that_leaves_while_it_is_needed_ends_the_job(tmp_path, leaving, status, news):
    done = run(2, LEAVING, tmp_path, leaving, cold=True)
    assert time.time() - float((tmp_path / "left").read_text()) < 20
    assert status is None or done.returncode % 128 == status, done.stderr
    assert news is None or (done.stdout + done.stderr).count(news) == 1, done.stdout + done.stderr
    files = set(re.findall(r"/dev/shm/\S+", (tmp_path / "maps-1").read_text()))
    assert any("mpich" in file for file in files)
    stuck.assert_nothing_is_left(tmp_path, files)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        ("MPI.COMM_WORLD.Barrier()", "MPI.COMM_WORLD.Barrier"),
        ("(lambda comm: print(comm, comm.allreduce(len(sys.argv))))(MPI.COMM_WORLD)", "comm.allreduce"),
        (
            "job = type('Job', (), {'comm': property(lambda _: own)})(); job.comm.bcast(0, 1)",
            "job.comm.bcast",
        ),
        ("dist.all_reduce(torch.ones(1))", "torch.distributed.all_reduce"),
    ],
)
def test_so_does_one_that_exits_while_the_script_waits_for_it_in_a_call_of_its_own(tmp_path, call, named):
    program = f"""
    import torch, torch.distributed as dist
    from mpi4py import MPI
    from headrace.store._ranks._roll_call import TimeOuts
    group_of(world()).job.ending.roll_call.time_outs, own = TimeOuts(answer=0.5), MPI.COMM_WORLD.Dup()
    dist.init_process_group("gloo", Path("meeting").resolve().as_uri(), rank=rank, world_size=size)
    if rank == 1:
        sys.exit(3)
    {call}
    """
    done = run(3, program, tmp_path, timeout=100)
    assert done.returncode == 1
    assert re.search(rf"Rank [02] would wait for ever in {named}. Rank 1 has ended", done.stderr)


def test_a_rank_may_end_after_its_part_of_a_gather_that_waits_for_a_third(tmp_path):
    program = """
    import time
    from mpi4py import MPI
    from headrace.store._ranks._roll_call import TimeOuts
    group_of(world()).job.ending.roll_call.time_outs = TimeOuts(answer=0.2)
    time.sleep(2 * (rank == 1))
    total = np.zeros(size, int)
    MPI.COMM_WORLD.Gather(np.array([rank]), total)
    report(total.tolist())
    """
    assert reports(3, program, tmp_path)[0] == [0, 1, 2]


def test_a_rank_whose_thread_is_still_at_work_may_be_waited_for(tmp_path):
    program = """
    import threading
    from mpi4py import MPI
    from headrace.store._ranks._roll_call import TimeOuts
    group_of(world()).job.ending.roll_call.time_outs = TimeOuts(answer=0.2)
    if rank == 1:
        threading.Timer(2, MPI.COMM_WORLD.send, ["late", 0]).start()
    report(rank or MPI.COMM_WORLD.recv(source=1))
    """
    assert reports(2, program, tmp_path) == ["late", 1]


def test_importing_replaces_no_function_and_starts_no_process(tmp_path):
    program = """
    import os, sys
    from pathlib import Path
    import psutil
    from mpi4py import MPI
    originals = sys.exit, os._exit, MPI.Finalize
    sys.excepthook = lambda kind, *_: print("the earlier hook has", kind.__name__)
    import headrace.stages, headrace.store, headrace.trainer
    from support.stuck import processes_in
    assert headrace.store.world().size == 2
    assert (sys.exit, os._exit, MPI.Finalize) == originals
    expected = {*MPI.COMM_WORLD.allgather(os.getpid()), *(each.pid for each in psutil.Process().parents())}
    assert set(map(int, processes_in(Path.cwd()))) <= expected
    MPI.COMM_WORLD.Barrier()
    1 / MPI.COMM_WORLD.rank
    """
    done = launch(2, "-c", textwrap.dedent(program), cwd=tmp_path, cold=True)
    assert (done.returncode, done.stdout) == (1, "the earlier hook has ZeroDivisionError\n")


def test_an_exception_on_one_rank_ends_the_job_with_that_error(tmp_path):
    program = """
    import time
    if rank == 1:
        print("last words")
        raise KeyError("gone")
    time.sleep(3600)
    """
    done = run(2, program, tmp_path, cold=True)
    assert done.returncode != 0
    assert "last words" in done.stdout
    assert "KeyError: 'gone'\non rank 1 of 2, which ends the job" in done.stderr


def test_so_it_does_when_a_library_has_replaced_the_exception_hook(tmp_path):
    program = "import time; sys.excepthook = sys.__excepthook__; 1 / 0 if rank else time.sleep(3600)"
    done = run(2, program, tmp_path, cold=True)
    assert done.returncode != 0
    assert "ZeroDivisionError" in done.stderr


def test_the_exit_of_a_rank_that_is_not_needed_is_named_and_gives_the_job_its_status(tmp_path):
    program = """
    import logging, time
    from headrace.store._ranks._roll_call import TimeOuts
    group_of(world()).job.ending.roll_call.time_outs, named = TimeOuts(warn=0.3), Path("named")
    logging.getLogger("headrace.ranks").addFilter(lambda _: named.touch() or True)
    if rank == 1:
        sys.exit(3)
    while not named.exists():
        time.sleep(0.01)
    print("finished")
    """
    done = run(2, program, tmp_path, cold=True)
    assert (done.returncode, done.stdout) == (3, "finished\n")
    assert len(re.findall(r"Rank 1 ended \d+ s ago, but rank 0 has not", done.stderr)) == 1


def test_ranks_that_end_well_at_different_times_serve_their_samples_until_all_have(tmp_path):
    program = """
    import time
    from mpi4py import MPI
    from headrace.stages import Loader
    from support.loading import ByBatch
    loader = Loader(ByBatch(500), 10, store=DataStore())
    if rank == 1:
        try:
            sys.exit(9)
        except SystemExit:
            sys.exit()
    elif rank == 2:
        MPI.Finalize()
    elif rank == 0:
        time.sleep(6)  # so that the others have long since ended
        print(sum(batch["samples"][:, 0].tolist() == batch.indices.tolist() for batch in loader))
    """
    done = run(4, program, tmp_path, cold=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "50\n", "")


def test_a_script_may_finalize_mpi_in_an_exit_hook_or_raise_afterwards(tmp_path):
    program = """
    import atexit
    from mpi4py import MPI
    if rank == 0:
        atexit.register(MPI.Finalize)
    else:
        MPI.Finalize()
        raise KeyError("late")
    """
    done = run(2, program, tmp_path)
    assert done.returncode == 1
    assert done.stderr.count("Traceback") == 1 and done.stderr.endswith("KeyError: 'late'\n")


def test_a_script_may_use_mpi4py_itself_while_another_rank_needs_its_samples(tmp_path):
    program = """
    import time
    from mpi4py import MPI
    from headrace.stages import Loader
    from support.loading import ByBatch
    loader = Loader(ByBatch(500), 10, store=DataStore())
    def count():
        time.sleep(rank)  # so that rank 0 is in the next call while rank 1 loops
        return sum(len(batch.indices) for batch in loader)
    total, own = MPI.COMM_WORLD.allreduce(count()), count()
    MPI.Finalize()
    report([total, own])
    """
    assert reports(2, program, tmp_path) == [[500, 250]] * 2


def test_an_exit_in_a_stored_reader_ends_the_job(tmp_path, engine):
    program = """
    from headrace.stages import Loader
    from support.loading import ByBatch
    class Leaving(ByBatch):
        def read(self, indices):
            return sys.exit(3) if 1 in indices else super().read(indices)
    list(Loader(Leaving(8), 1, shuffle=False, store=DataStore()))
    """
    assert run(2, program, tmp_path, engine=engine).returncode == 3
