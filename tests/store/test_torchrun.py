"""What is particular to ranks without MPI. What both engines do is tested with the fixture `engine`."""

import json
import re
import textwrap

import numpy as np
import pytest

from headrace.stages import Loader
from support import stuck
from support.ranks import launch, reports, run

PLAIN = """
import os, signal, threading, time, torch
from torch import distributed
from headrace.stages import Loader
from headrace.store._ranks._roll_call import TimeOuts
"""


def torchrun(ranks, program, folder, *arguments, **options):
    return run(ranks, PLAIN + textwrap.dedent(program), folder, *arguments, engine="torch", **options)


def found_by(ranks, program, folder, **options):
    return reports(ranks, PLAIN + textwrap.dedent(program), folder, engine="torch", **options)


def test_a_loader_that_only_shares_batches_leaves_the_ranks_exits_alone(tmp_path):
    program = """
    hook, loader = sys.excepthook, Loader(np.arange(9), 3)
    seen = [batch.indices.tolist() for batch in loader]
    pids = group_of(world()).meetings.meet("a test", os.getpid())
    while rank == 0 and Path(f"/proc/{pids[1]}").exists():
        time.sleep(0.01)
    report([sum(seen, []), sys.excepthook is hook, "mpi4py" in sys.modules])
    """
    (first, *effects), (second, *_) = found_by(2, program, tmp_path, timeout=100)
    assert sorted(first + second) == list(range(9)) and effects == [True, False]


def test_work_on_one_rank_needs_no_other(tmp_path):
    program = """
    from headrace.trainer import Trainer
    from support.training import make_model, points
    if rank == 1:
        Trainer({"train": Loader(points(8), 4, ranks=world().alone)}).train(make_model(plain=True), epochs=1)
    report([world().size, len(Loader(np.arange(9), 9, ranks=world().alone).peek().indices) if rank else 0])
    """
    assert found_by(2, program, tmp_path, timeout=100) == [[2, 0], [2, 9]]


def test_different_random_splits_are_refused_and_a_late_rank_is_named(tmp_path):
    program = """
    import logging
    from headrace.store._ranks import _rendezvous
    _rendezvous.WARN_AFTER_SECONDS = 0.1
    logging.getLogger("headrace.ranks").addFilter(lambda _: Path("named").touch() or True)
    while rank and not Path("named").exists():
        time.sleep(0.01)
    torch.manual_seed(rank)
    Loader(torch.utils.data.random_split(range(100), [80, 20])[0], 4)
    """
    done = torchrun(2, program, tmp_path, timeout=100)
    assert done.returncode == 1 and "a Subset with other samples on rank 1" in done.stderr
    assert re.search(r"Rank 0 has waited \d+ s for rank 1 to make a first loader", done.stderr)


def test_a_later_loader_that_only_one_rank_makes_is_named(tmp_path):
    program = """
    import logging
    from headrace.store._ranks import _collectives
    Loader(np.arange(9), 3)
    _collectives.WARN_AFTER_SECONDS = 0.1
    logging.getLogger("headrace.ranks").addFilter(lambda _: Path("named").touch() or True)
    while rank and not Path("named").exists():
        time.sleep(0.01)
    rank or Loader(np.arange(9), 3)
    """
    done = torchrun(2, program, tmp_path, timeout=100)
    assert re.search(r"Rank 0 has waited \d+ s while making a Loader.*ranks=world\(\).alone", done.stderr)
    assert done.returncode == 1 and "another rank has gone while rank 0 was making a Loader" in done.stderr


@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo"])
def test_rank_0_may_take_its_time_to_save_when_the_others_have_ended(tmp_path, backend):
    program = """
    loader = Loader(np.arange(9), 3, store=DataStore())
    group_of(world()).job.ending.roll_call.time_outs = TimeOuts(answer=0.1)
    distributed.init_process_group(sys.argv[1])
    distributed.barrier()
    class Slow:
        def write(self, data, waits=[1.5]):
            time.sleep(waits.pop() if waits else 0)
        def flush(self): ...
    rank or torch.save(torch.ones(1), Slow())
    distributed.destroy_process_group()
    """
    done = torchrun(2, program, tmp_path, backend, timeout=100)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("leaving", "status", "news"),
    [
        ("sys.exit(0)", 1, "rank 1 has ended, so rank 0 would wait for ever while making a Loader"),
        ("os._exit(0)", 1, "another rank has gone while rank 0 was making a Loader"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 9, ""),
    ],
)
def test_a_rank_that_leaves_while_it_is_needed_ends_the_job(tmp_path, leaving, status, news):
    program = """
    loader = Loader(np.arange(9), 3, store=DataStore())
    world().gather(None)
    exec(sys.argv[1]) if rank else Loader(np.arange(9), 3)
    """
    done = torchrun(2, program, tmp_path, leaving, timeout=100)
    assert done.returncode == status and news in done.stderr, done.stderr
    stuck.assert_nothing_is_left(tmp_path, [])


def test_a_rank_that_waits_for_the_samples_of_one_that_has_vanished_ends_the_job(tmp_path):
    program = """
    loader = Loader(np.arange(90), 30, store=DataStore(), skip_bad=90)
    group_of(world()).job.ending.roll_call.time_outs = TimeOuts(lost=0.5)
    pids = world().gather(os.getpid())
    if rank:
        os._exit(0)
    while Path(f"/proc/{pids[1]}").exists():
        time.sleep(0.01)
    print(list(loader))
    """
    done = torchrun(2, program, tmp_path, timeout=100)
    assert (done.returncode, done.stdout) == (1, "")
    assert "Rank 0 has lost another rank, which ends the job." in done.stderr


def test_a_rank_that_raises_runs_its_exit_hooks(tmp_path):
    program = """
    import atexit
    loader = Loader(np.arange(9), 3, store=DataStore())
    atexit.register(Path(f"hook-{rank}").touch)
    1 / 0 if rank else time.sleep(3600)
    """
    done = torchrun(2, program, tmp_path, timeout=100)
    assert done.returncode == 1 and "on rank 1 of 2, which ends the job" in done.stderr
    assert (tmp_path / "hook-1").exists()


def test_an_exit_ends_a_wait_in_ddps_backward_pass(tmp_path, engine):
    program = """
    loader = Loader(np.arange(9), 3, store=DataStore())
    group_of(world()).job.ending.roll_call.time_outs = TimeOuts(answer=0.5)
    distributed.init_process_group("gloo", Path("meeting").resolve().as_uri(), rank=rank, world_size=size)
    net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    sys.exit(3) if rank else net(torch.ones(1)).backward()
    """
    done = run(2, PLAIN + textwrap.dedent(program), tmp_path, engine=engine, timeout=100)
    assert done.returncode == 1
    assert "Rank 0 would wait for ever in an operation of torch.distributed. Rank 1 has ended" in done.stderr


def test_the_data_parallel_ranks_of_a_mesh_share_the_batches(tmp_path, engine):
    program = r"""
    import pytest
    from torch.distributed.device_mesh import init_device_mesh
    from support.loading import ByBatch
    distributed.init_process_group("gloo", Path("meeting").resolve().as_uri(), rank=rank, world_size=size)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    with pytest.raises(ValueError, match=r'mesh\["dp"\]'):
        Loader(np.arange(9), 3, ranks=mesh)
    def epoch(ranks):
        batches = list(Loader(ByBatch(19), 4, store=DataStore(), ranks=ranks))
        assert all(batch["samples"][:, 0].tolist() == batch.indices.tolist() for batch in batches)
        return [index for batch in batches for index in batch.indices.tolist()]
    # As a pipeline's first stage does, two ranks load without the others.
    first_stage = epoch(mesh.get_group("dp")) if rank % 2 == 0 else None
    report([epoch(mesh["dp"]), first_stage, epoch(distributed.group.WORLD)])
    distributed.destroy_process_group()
    """
    found = reports(4, PLAIN + textwrap.dedent(program), tmp_path, engine=engine, timeout=200)
    shares, first_stage, of_all = zip(*found, strict=True)
    assert shares[0] == shares[1] == first_stage[0] and shares[2] == shares[3] == first_stage[2]
    assert sorted(shares[0] + shares[2]) == sorted(x for share in of_all for x in share) == list(range(19))


def test_a_process_group_in_another_order_is_not_taken_for_a_split(tmp_path):
    program = """
    distributed.init_process_group("gloo")
    Loader(np.arange(8), 4, ranks=distributed.new_group([1, 0], sort_ranks=False))
    report(world().split(1).rank)
    distributed.destroy_process_group()
    """
    assert found_by(2, program, tmp_path) == [0, 1]


FORKED = """
import json, sys
import numpy as np, pytest, torch
from pathlib import Path
from torch import distributed
from headrace.stages import Loader
from headrace.store import DataStore, world
from headrace.trainer import Trainer
from support.training import make_model, points

def start(rank):
    distributed.init_process_group("gloo", Path("meeting").resolve().as_uri(), rank=rank, world_size=2)

def late(rank):
    data = np.arange(20)
    loader, alone = Loader(data, 4, store=DataStore("preload")), Loader(data, 4, ranks=world().alone)
    stream, peeked = (Loader(iter(range(rank, 8, 2)), 4) for _ in range(2))
    trainer = Trainer({"train": Loader(points(8), 4)}, progress=False)
    looked_at = Loader(data, 4)
    loader.seek(1, 2), peeked.peek(), next(iter(looked_at))
    start(rank)
    with pytest.raises(RuntimeError, match="stream was read before torch.distributed started"):
        iter(peeked)
    with pytest.raises(RuntimeError, match="started or ended since this Trainer was made"):
        trainer.train(make_model(plain=True), epochs=1)
    found = [[batch["samples"].tolist() for batch in each] for each in (loader, stream, alone)]
    looked_at.peek(), looked_at.set_epoch(0)
    assert [batch.epoch for batch in looked_at] == [0] * 5
    Path(f"{rank}.json").write_text(json.dumps([*found, world().local_rank, world().local_size]))
    distributed.destroy_process_group()
    assert sum(len(batch.indices) for batch in loader) == 20

def failing(rank):
    start(rank)
    loader = Loader(np.arange(9), 3, store=DataStore())
    1 / 0 if rank else __import__("time").sleep(3600)

torch.multiprocessing.start_processes(globals()[sys.argv[1]], nprocs=2, start_method="fork")
"""


def test_a_loader_made_before_torch_distributed_takes_its_ranks_when_it_loops(tmp_path):
    done = launch(1, "-c", FORKED, "late", cwd=tmp_path, timeout=100)
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    whole = Loader(np.arange(20), 4)
    whole.seek(1, 2)
    expected = [batch["samples"].tolist() for batch in whole]
    assert [first[0], second[0]] == [[batch[rank::2] for batch in expected] for rank in range(2)]
    assert [first[1], second[1]] == [[[0, 2], [4, 6]], [[1, 3], [5, 7]]]
    assert first[2] == second[2] and sorted(x for batch in first[2] for x in batch) == list(range(20))
    assert [first[3:], second[3:]] == [[0, 2], [1, 2]]


def test_a_spawned_rank_that_raises_ends_the_job_with_its_error(tmp_path):
    done = launch(1, "-c", FORKED, "failing", cwd=tmp_path, timeout=100)
    assert done.returncode == 1 and "ZeroDivisionError" in done.stderr


def test_a_job_that_torchrun_restarts_finds_its_new_ranks_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("PET_MAX_RESTARTS", "1")
    program = """
    from headrace.trainer import Checkpoint
    from support.training import at, make_model, make_trainer, weights
    first_try = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    dying = at("on_batch_end", lambda _: first_try and rank and os.kill(os.getpid(), signal.SIGKILL), step=5)
    began, resumed, unbroken = [], make_model(), make_model()
    noting = at("on_train_begin", lambda context: began.append(context.step))
    make_trainer("run", Checkpoint(steps=2), dying, noting).train(resumed, batches=7)
    make_trainer().train(unbroken, batches=7)
    report([first_try, began[0] > 0, weights(resumed) == weights(unbroken)])
    """
    assert found_by(2, program, tmp_path, timeout=200) == [[False, True, True]] * 2
