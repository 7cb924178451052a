"""One job of three ranks goes through every scenario, and the tests read what each rank saw."""

import pytest
import zarr

from headrace.store._internal import CheckpointFolder
from support import ranks

pytestmark = pytest.mark.long(engine="torch")

JOB = """
import errno, logging, os, shutil, threading, torch
from headrace.store._internal import CheckpointFolder, read_stored
from support.scenarios import meet as barrier
from support.states import described

seen, warnings, full, written = {}, [], [], []
disk_ready = threading.Event()
disk_ready.set()
handler = logging.Handler()
handler.emit = lambda record: "slower" in record.msg or warnings.append(record.getMessage())
logging.getLogger("headrace.checkpoint").addHandler(handler)

def disk(event, arguments):
    if event == "open" and ".partial/" in str(arguments[0]) and "x" in (arguments[1] or ""):
        disk_ready.wait()
        written.append(str(arguments[0]).split(".partial/")[1])
        event = "write"
    if event in full and ".partial" in str(arguments[0]):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

sys.addaudithook(disk)

def state():
    torch.manual_seed(0)
    tied = torch.randn(301, dtype=torch.float64)
    return {
        "tied": [tied, tied.view(-1)],
        "last": torch.randn(2, 3, 5, 7).to(memory_format=torch.channels_last),
        "narrow": torch.randn(33, 9).bfloat16().t(),
        "conjugate": torch.randn(40, dtype=torch.complex64).conj(),
        "parameter": torch.nn.Parameter(torch.randn(70)),
        "small": [torch.tensor(True), torch.arange(9)[3::9], torch.ones(0), np.float32(2), b"bytes" * 60],
        "numpy": [np.arange(200).reshape(10, 20).T, np.array(["text"] * 30), np.arange(50).astype("M8[s]")],
    }

def opened(name, distributed, keep=3, group=world()):
    path = f"{name}/{rank}" if distributed else name
    return CheckpointFolder(path, keep, group, distributed, chunk_bytes=250)

def save(folder, step, **trees):
    usual = {"replicated": state(), "leading": [torch.tensor(rank)], "local": [rank, b"x"]}
    folder.save(step, **usual | trees)

def saved(folder, *steps):
    for step in steps:
        save(folder, step)
    folder.wait()
    return folder

def loaded(folder):
    found = folder.load_newest(lazily=True)
    equal = described(read_stored(found.replicated)) == described(state())
    return [found.step, equal, found.leading[0].item(), found.local and found.local[0]]

def failure(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"

def names(folder):
    barrier()
    found = sorted(path.name[-6:] for path in folder.path.iterdir())
    barrier()
    return found

def scenarios(kind, distributed):
    folder = opened(f"{kind}-plain", distributed, keep=2)
    yield "empty", folder.load_newest()
    written.clear()
    saved(folder, 1)
    yield "chunks", sorted(int(name[13:]) for name in written if name.startswith("replicated/c."))
    yield "memory", len(folder._buffers["replicated"]._memory)
    yield "plain", [loaded(saved(folder, 2, 3, 3)), names(folder)]
    yield "behind", failure(saved, folder, 2)
    yield "steps", failure(save, folder, 4 + rank)
    yield "unsavable", failure(save, folder, 4, local=print if rank == 2 else 0)
    yield "layout", failure(save, folder, 4, replicated={"ab"[rank == 1]: torch.ones(3)})

    folder = saved(opened(f"{kind}-slow", distributed, keep=1), 1)
    if rank == 1:
        disk_ready.clear()
    save(folder, 2)
    yield "slow", [name for name in names(folder) if name.endswith(".zarr")]
    disk_ready.set()
    if rank == 2:
        folder.wait()
    yield "alone", names(folder).count("2.zarr")
    folder.wait()

    folder = saved(opened(f"{kind}-full", distributed, keep=1), 1)
    full[:] = ["write"] * (rank == 2)
    yield "full", failure(saved, folder, 2)
    full.clear()
    yield "after full", [names(folder), loaded(folder)]
    full[:] = ["os.rename"] * (rank == int(distributed))
    yield "rename", failure(saved, folder, 5)
    full.clear()
    yield "after rename", [loaded(saved(folder, 3)), names(folder)]

    for harm, file in {"local": "local-1/c.0", "group": "zarr.json", "group 0": "zarr.json"}.items():
        folder = saved(opened(f"{kind}-{harm}", distributed), 1, 2)
        if rank == (harm != "group 0"):
            (folder.path / "step-000000000002.zarr" / file).write_bytes(b"")
        barrier()
        warnings.clear()
        yield harm, [loaded(folder), list(warnings), loaded(saved(folder, 1, 2))]
    folder = saved(opened(f"{kind}-lost", distributed), 1)
    if rank == 1:
        (folder.path / "step-000000000001.zarr/local-1/c.0").unlink()
    barrier()
    yield "lost", [failure(folder.load_newest) for _ in range(2)]

for kind in ("shared", "distributed"):
    seen[kind] = dict(scenarios(kind, kind == "distributed"))

pair = group_of(world()).subgroup(rank // 2)
if rank < 2:
    for distributed in (False, True):
        saved(opened(f"pair-{distributed}", distributed, group=pair), 1)
barrier()
seen["grown shared"] = loaded(opened("pair-False", False))
seen["grown distributed"] = failure(opened("pair-True", True).load_newest)

# As NFS does, ranks 1 and 2 take a name for absent until they have opened the folder that it would be in.
exists, stale = Path.exists, set()
def cached(path):
    return stale.isdisjoint(path.parents) and exists(path)
def opening(event, arguments):
    if event == "os.scandir":
        stale.discard(Path(str(arguments[0])))
sys.addaudithook(opening)
Path.exists, folder, seen["cached"] = cached, opened("cached/run", False), []
for call in (lambda: saved(folder, 1).path.name, lambda: loaded(folder)):
    stale.update([Path.cwd()] * (rank > 0))
    seen["cached"].append(call())
Path.exists = exists

folder = opened("shared-plain" if rank < 2 else "elsewhere", False)
seen["unshared"] = [failure(folder.load_newest), failure(saved, folder, 9)]
seen["one folder"] = failure(saved, CheckpointFolder("one", 3, world(), True), 1)
seen["swapped"] = failure(CheckpointFolder(f"distributed-plain/{2 - rank}", 3, world(), True).load_newest)
for wiped in (0, 1):
    folder = saved(opened(f"wiped-{wiped}", True), 1)
    if rank == wiped:
        shutil.rmtree(folder.path)
    seen[f"wiped {wiped}"] = [failure(folder.load_newest), failure(saved, folder, 2)]
report(seen)
for name in ("exit-1", "exit-2"):
    save(opened(name, False), 1)
"""


@pytest.fixture(scope="module")
def run_folder(tmp_path_factory, engine):
    return tmp_path_factory.mktemp(engine)


@pytest.fixture(scope="module")
def job(run_folder, engine):
    return ranks.reports(3, JOB, run_folder, engine=engine)


@pytest.fixture(params=["shared", "distributed"])
def seen(request, job):
    return by_scenario([report[request.param] for report in job])


def by_scenario(reports):
    return {name: [report[name] for report in reports] for name in reports[0]}


def sound(step, rank):
    return [step, True, 0, rank]


def all_say(errors, *phrases):
    assert len(set(errors)) == 1
    for phrase in phrases:
        assert phrase in errors[0]


def test_each_rank_gets_the_state_with_rank_0s_leading_and_its_own_local(seen):
    assert seen["empty"] == [None] * 3
    assert seen["plain"] == [[sound(3, rank), ["2.zarr", "3.zarr"]] for rank in range(3)]


def test_a_rank_copies_and_writes_only_its_share(job):
    for rank, report in enumerate(job):
        shared, whole = report["shared"], report["distributed"]
        assert len(whole["chunks"]) > 20 and shared["chunks"] == whole["chunks"][rank::3]
        assert shared["memory"] <= whole["memory"] / 3 + 250


def test_a_save_that_cannot_be_right_is_refused_on_all(seen):
    all_say(seen["behind"], "ValueError", "step 2 was not saved")
    all_say(seen["steps"], "step 4 while rank 1", "step 5")
    all_say(seen["unsavable"], "TypeError: on rank 2, local is of type")
    all_say(seen["layout"], "ValueError", "has 'a' (float32, shape [3]", "rank 1 has 'b'")


def test_a_slow_disk_holds_up_the_checkpoint_but_no_save_and_one_rank_may_wait_alone(seen):
    assert seen["slow"] == [["1.zarr"]] * 3
    assert seen["alone"] == [1] * 3


def test_one_full_disk_is_raised_on_all_and_loses_nothing(seen):
    all_say(seen["full"], "OSError", "on rank 2", "step 2", "disk is full")
    assert seen["after full"] == [[["1.zarr"], sound(1, rank)] for rank in range(3)]
    all_say(seen["rename"], "OSError", "step 5")
    assert seen["after rename"] == [[sound(3, rank), ["3.zarr"]] for rank in range(3)]


@pytest.mark.parametrize("harm", ["local", "group", "group 0"])
def test_damage_sends_all_back_with_one_warning(seen, harm):
    before, warnings, after = zip(*seen[harm], strict=True)
    assert list(before) == [sound(1, rank) for rank in range(3)]
    assert list(after) == [sound(2, rank) for rank in range(3)]
    [[warning], [], []] = warnings
    assert "step-000000000002.zarr is damaged: on rank" in warning


def test_with_none_left_every_start_fails_on_all(seen):
    assert all("is damaged" in error for errors in seen["lost"] for error in errors)


def test_a_shared_checkpoint_loads_on_other_rank_counts_and_in_zarr(job, run_folder):
    assert by_scenario(job)["grown shared"] == [sound(1, None)] * 3
    saved = CheckpointFolder(run_folder / "shared-plain").load_newest()
    assert (saved.step, saved.ranks, saved.local) == (3, 3, None)
    group = zarr.open_group(saved.path, mode="r")
    assert sorted(group) == ["leading", "local-0", "local-1", "local-2", "replicated"]
    entry = group["replicated"].attrs["tensors"]["tied/0"]
    stored = group["replicated"][entry["offset"] : entry["offset"] + entry["nbytes"]]
    assert stored.tobytes() == saved.replicated["tied"][0].numpy().tobytes()


def test_a_failed_look_up_that_a_host_remembers_is_not_taken_for_another_folder(job):
    assert by_scenario(job)["cached"] == [["run", sound(1, rank)] for rank in range(3)]


def test_wrong_folders_are_named_with_the_remedy(job, run_folder):
    seen = by_scenario(job)
    for errors in zip(*seen["unshared"], strict=True):
        all_say(errors, "on rank 2", "do not share that folder", "distributed checkpoints")
    assert not list(run_folder.glob("shared-plain/*.damaged"))
    all_say(seen["one folder"], "a folder for each rank")
    all_say(seen["swapped"], "copy of rank 2, so rank 0 cannot use it")


def test_a_new_or_wiped_rank_never_starts_afresh(job, run_folder):
    seen = by_scenario(job)
    all_say(seen["grown distributed"], "rank count is fixed at 2, and this job has 3")
    for wiped in (0, 1):
        for errors in zip(*seen[f"wiped {wiped}"], strict=True):
            all_say(errors, f"on rank {wiped}", "has no copy", "fix the rank count at 3")
        assert len(list(run_folder.glob(f"wiped-{wiped}/*/*1.zarr"))) == 2


@pytest.mark.usefixtures("job")
def test_writes_are_finished_at_exit(run_folder):
    assert [CheckpointFolder(run_folder / name).load_newest().step for name in ("exit-1", "exit-2")] == [1, 1]
