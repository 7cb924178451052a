"""A job ends, whatever one of its ranks does. The others here would otherwise wait for an hour."""

import subprocess
import sys

from support.ranks import reports, run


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


def test_a_failing_exit_on_one_rank_ends_the_job_with_that_status(tmp_path):
    done = run(2, "import time; sys.exit(3) if rank else time.sleep(3600)", tmp_path, cold=True)
    assert done.returncode == 3
    assert "Rank 1 exited with status 3" in done.stderr


def test_a_rank_that_waits_for_one_that_has_ended_says_so(tmp_path):
    done = run(2, "from headrace.stages import Loader; rank or Loader(np.arange(9), 3)", tmp_path)
    assert done.returncode != 0
    assert "rank 1 has ended, so rank 0 would wait for ever while making a Loader" in done.stderr


def test_a_rank_that_has_ended_still_serves_its_samples(tmp_path):
    program = """
    import time
    from headrace.stages import Loader
    from support.loading import ByBatch
    loader = Loader(ByBatch(500), 10, store=DataStore())
    if rank == 1:
        try:
            sys.exit(9)
        except SystemExit:
            sys.exit()
    time.sleep(6)  # longer than a failed rank waits before it ends the job
    print(sum(batch["samples"][:, 0].tolist() == batch.indices.tolist() for batch in loader))
    """
    done = run(2, program, tmp_path, cold=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "50\n", "")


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


def test_an_exit_in_a_stored_reader_ends_the_job(tmp_path):
    program = """
    from headrace.stages import Loader
    from support.loading import ByBatch
    class Leaving(ByBatch):
        def read(self, indices):
            return sys.exit(3) if 1 in indices else super().read(indices)
    list(Loader(Leaving(8), 1, shuffle=False, store=DataStore()))
    """
    assert run(2, program, tmp_path).returncode == 3


def test_a_launcher_that_mpi_does_not_know_is_an_error():
    command = [
        sys.executable,
        "-c",
        "import os; os.environ['OMPI_COMM_WORLD_SIZE'] = '4'; import headrace.store",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert "the launcher started 4 ranks, but MPICH sees only this one" in done.stderr
