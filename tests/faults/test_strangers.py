"""Files from a stranger run no code, write nowhere else, and are refused before they take memory."""

import json
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from headrace.stages import open_data
from headrace.store import world
from headrace.store._internal import CheckpointFolder, usable_memory
from headrace.trainer import Model
from headrace.trainer._team._team import Team
from headrace.trainer._tournament._journal import Journal
from support import format_1, ranks
from support.format_1 import STORED
from support.strangers import CHECKPOINT, contents, plant, rewrite


@pytest.fixture(autouse=True)
def outside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "outside").mkdir()
    return tmp_path / "outside"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED / "run", tmp_path / "run")


class Payload:
    def __reduce__(self):
        return os.mkdir, ("outside/ran",)


WORDS = {"link": "is a link", "pipe": "is a pipe", "holes": "has holes"}
PLANTED = [
    *((name, "link") for name in (".lock", "metrics.jsonl", "stages.jsonl", "trainers.json", "checkpoints")),
    *((name, "link") for name in (".status.json.0.partial", ".metrics.jsonl.partial", "best/model/loss")),
    *((name, "link") for name in ("tensorboard/model/.partial", "adoptions", "trainer-1", CHECKPOINT)),
    *((name, "pipe") for name in (".lock", "metrics.jsonl", "trainers.json", "tournament.jsonl")),
    *(
        (name, "holes")
        for name in ("metrics.jsonl", "metrics.earlier.jsonl", "trainers.json", "tournament.jsonl")
    ),
]


@pytest.mark.parametrize(("name", "kind"), PLANTED)
def test_what_is_planted_in_a_run_folder_is_refused(name, kind, run, outside):
    plant(run / name, kind, outside)
    before = contents(outside)
    with pytest.raises(ValueError, match=f"{name}' .*{WORDS[kind]}"):
        format_1.train(run, batches=8)
    assert contents(outside) == before


def test_the_users_own_links_are_left_alone(run, outside):
    (run / "data").symlink_to(outside)
    for name in ("latest", "latest.zarr"):
        (run / "checkpoints" / name).symlink_to(run / CHECKPOINT)
    Path("linked").symlink_to(run)
    assert len(format_1.train("linked", batches=7)["batches"]) == 1


def test_all_ranks_refuse_what_is_planted(tmp_path):
    cases = [("metrics.jsonl", "link"), (".lock", "pipe"), (f"{CHECKPOINT}/local-1/c.0", "link")]
    program = f"from support.strangers import refusals_on_ranks\nreport(refusals_on_ranks({cases}))"
    for messages in ranks.reports(2, program, tmp_path):
        assert all(WORDS[kind] in text for (_, kind), text in zip(cases, messages, strict=True)), messages


@pytest.mark.parametrize("name", ["zarr.json", "leading/zarr.json", "replicated/c.0"])
@pytest.mark.parametrize("kind", ["pipe", "holes"])
def test_a_pipe_or_a_terabyte_in_a_checkpoint_is_not_read(name, kind, run, outside):
    plant(run / CHECKPOINT / name, kind, outside)
    with pytest.raises(ValueError, match=r"every checkpoint .* is damaged"):
        format_1.train(run, batches=8)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def tree(value, **tensors):
    return lambda part: (part["attributes"].update(tree=value), part["attributes"]["tensors"].update(tensors))


def empty(*shape):
    return tree({"tensor": "x"}, x={"dtype": "uint8", "shape": list(shape), "offset": 0, "nbytes": 0})


def rename_a_metrics_state(part):
    text = json.dumps(part["attributes"]["tree"])
    part["attributes"]["tree"] = json.loads(text.replace('["sum_value"', '["update"'))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (tree(nested(400)), "nested over 64 levels"),
        (empty(2**40, 0), "has no values"),
        (empty(-1, 0), "in place of a shape"),
        (tree({"default": [], "factory": "eval"}), "KeyError"),
        (tree([1]), "Trainer"),
        (rename_a_metrics_state, "SumMetric the state 'update'"),
        (lambda part: part["codecs"].insert(1, {"name": "pickle"}), "as its 'codecs'"),
        (lambda part: part.update(shift={"name": "shift"}), "as its 'shift'"),
    ],
)
def test_hostile_trees_are_refused(change, message, run):
    rewrite(run / CHECKPOINT / "leading", change)
    with pytest.raises(ValueError, match=message):
        format_1.train(run, batches=8)


def test_parts_that_fill_the_memory_only_together_are_refused(run):
    for name in ("replicated", "leading"):
        rewrite(run / CHECKPOINT / name, lambda part: part.update(shape=[usable_memory() * 2 // 3]))
    with pytest.raises(ValueError, match="more than this machine"):
        format_1.train(run, batches=8)


def test_one_tensor_under_countless_names_is_neither_saved_nor_loaded(tmp_path):
    folder, tensor = CheckpointFolder(tmp_path / "tied"), torch.zeros(2**18)
    with pytest.raises(TypeError, match="over 1,024 times"):
        folder.save(1, replicated=[tensor] * 1025, leading=None, local=None)
    folder.save(1, replicated=[tensor] * 1024, leading=None, local=None)
    saved = folder.load_newest()
    rewrite(saved.path / "replicated", tree([{"tensor": "0"}] * 1025))
    with pytest.raises(ValueError, match="over 1,024 times"):
        folder.load_newest()


@pytest.mark.timeout(3600)
def test_no_value_in_a_checkpoint_hangs_a_resume_or_fills_the_memory(tmp_path, outside, long):
    program = f"from support.strangers import resume_many\nreport(resume_many({150 if long else 20}))"
    (counts,) = ranks.reports(1, program, tmp_path, timeout=3500)
    print(f"hostile values: {counts}")
    assert counts["faults"] == []
    assert counts["refused"] > 0 < counts["resumed"]
    assert counts["kB"] < 500_000
    assert not contents(outside)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("shuffled", {"step": 10**18}),
        ("shuffled", {"epoch": -1}),
        ("skip_bad", {"skipped": ["../x"]}),
        ("stream", {"sources": [{"state": {"done": 0}, "taken": 10**18, "began": [1, 0], "dry": False}]}),
        ("stream", {"sources": [None]}),
    ],
)
def test_absurd_loader_states_are_refused(name, change):
    state = json.loads((STORED / "loaders.json").read_text())[name]["state"]
    with pytest.raises((ValueError, TypeError), match=r"state|skipped|stream"):
        format_1.LOADERS[name]().load_state_dict(state | change)


ROUND = {"round": 1, "players": 2, "model": "model", "step": 2, "adopted": True}


@pytest.mark.parametrize(
    "line",
    ["[" * 100_000, *(json.dumps(ROUND | x) for x in ({"round": "../x"}, {"round": 10**30}, {"step": []}))],
    ids=["nested", "a path", "huge", "a list"],
)
def test_a_journal_with_a_line_that_is_no_round_is_refused(line, tmp_path):
    (tmp_path / "tournament.jsonl").write_text(f"{json.dumps(ROUND)}\n{line}\n")
    with pytest.raises(ValueError, match=r"Line 2 .* not a round"):
        Journal(tmp_path, Team(world())).read()


def zip_that_lies(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", b"")
        archive.filelist[0].file_size = 1 << 50


def endless(path):
    state = {}
    state["model"] = state
    torch.save(state, path)


def not_of_a_trainer(path):
    folder = CheckpointFolder(path)
    folder.save(1, replicated=[1], leading=None, local=None)
    folder.wait()


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (os.mkfifo, "is a pipe"),
        (lambda path: plant(path, "holes", Path("outside")), "more than this machine"),
        (zip_that_lies, "more than this machine"),
        (lambda path: torch.save({"1.bias": torch.zeros(1).expand(2**40)}, path), "does not hold"),
        (endless, "without end"),
        (not_of_a_trainer, "not a checkpoint of a trainer"),
        (lambda path: path.write_bytes(pickle.dumps(Payload(), 2)), "without running code"),
        (lambda path: torch.save({"1.bias": Payload()}, path), "no weights were loaded|Cannot tell"),
    ],
)
def test_hostile_weights_are_refused(write, message, tmp_path, outside):
    write(tmp_path / "weights.pt")
    with pytest.raises(ValueError, match=message):
        Model(format_1.network(), format_1.classify).weights.load(tmp_path / "weights.pt")
    assert not contents(outside)


def open_list(*lines):
    Path("list.txt").write_text("\n".join(lines))
    reader = open_data("list.txt")
    return reader.read([0])


@pytest.mark.parametrize(
    "lines",
    [
        ("MULTI-SAMPLE_INCLUSION_V2", f"{10**12} 1", ".", f"a.h5 {10**12} 0 ... {10**12 - 1}"),
        ("CONDUIT_HDF5_EXCLUSION", f"{10**12 - 1} 1 1", ".", f"a.h5 {10**12 - 1} 1 5"),
    ],
)
def test_a_short_list_of_countless_samples_is_refused(lines):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", (10**12,), "u1", chunks=(2**20,))
    with pytest.raises(ValueError, match="memory can list"):
        open_list(*lines)


@pytest.mark.parametrize(("kind", "message"), [("pipe", "a pipe"), ("holes", "parsed whole")])
def test_a_label_file_without_end_is_not_read(kind, message, outside):
    np.save("a.npy", np.arange(2))
    plant(Path("labels"), kind, outside)
    with pytest.raises(ValueError, match=message):
        open_list("MULTI-SAMPLE_INCLUSION", "1 1 1", ".", "labels", "a.npy 1 1 0")


def test_a_list_without_end_is_not_read():
    Path("list.txt").write_text("SINGLE-SAMPLE\n")
    os.truncate("list.txt", 1 << 40)
    with pytest.raises(ValueError, match="parsed whole"):
        open_data("list.txt")


def test_an_image_that_is_a_pipe_is_not_waited_for():
    os.mkfifo("a.png")
    Path("b.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    Path("labels").write_text("a.png 0\nb.png 1\n")
    with pytest.raises(ValueError, match="is a pipe"):
        open_list("SINGLE-SAMPLE", "2", ".", "labels", "a.png", "b.png")


def test_a_listed_pickle_is_not_run(outside):
    np.save("a.npy", np.array([Payload()]))
    with pytest.raises(ValueError, match="pickled"):
        open_list("MULTI-SAMPLE_INCLUSION_V2", "1 1", ".", "a.npy 1 0")
    assert not contents(outside)


@pytest.mark.parametrize("sample", ["0", "s0"])
@pytest.mark.parametrize("way", ["link", "storage", "virtual"])
def test_a_listed_hdf5_file_that_refers_to_a_pipe_is_not_waited_for(way, sample):
    with h5py.File("a.h5", "w") as file:
        group = file if sample == "0" else file.create_group(sample)
        if way == "link":
            group["x"] = h5py.ExternalLink("pipe", "/x")
        elif way == "storage":
            group.create_dataset("x", (1,), "u1", external=[("pipe", 0, 1)])
        else:
            layout = h5py.VirtualLayout((1,), "u1")
            layout[:] = h5py.VirtualSource("pipe", "x", (1,))
            group.create_virtual_dataset("x", layout)
    os.mkfifo("pipe")
    with pytest.raises(ValueError, match="is a pipe"):
        open_list("MULTI-SAMPLE_INCLUSION_V2", "1 1", ".", f"a.h5 1 {sample}")
