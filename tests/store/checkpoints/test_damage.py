import json
import shutil

import pytest
import torch

from headrace.store._checkpoints import _format
from headrace.store._internal import CheckpointFolder, read_checkpoint
from support.strangers import rewrite


@pytest.fixture
def folder(tmp_path):
    folder = CheckpointFolder(tmp_path / "checkpoints", chunk_bytes=64)
    for step in (1, 2):
        folder.save(step, replicated={"w": torch.zeros(40)}, leading={"rate": 0.25}, local=b"seed")
    folder.wait()
    return folder


@pytest.fixture
def newest(folder):
    return folder.path / "step-000000000002.zarr"


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def cut(path):
    path.write_bytes(path.read_bytes()[:-3])


def remove(path):
    path.unlink()


@pytest.mark.parametrize("harm", [flip, cut, remove])
@pytest.mark.parametrize("file", ["zarr.json", "leading/zarr.json", "replicated/c.2", "local-0/c.0"])
def test_a_damaged_checkpoint_is_named_and_set_aside(folder, newest, caplog, harm, file):
    harm(newest / file)
    assert folder.load_newest().step == 1
    assert str(newest) in caplog.text and file in caplog.text
    assert newest.with_suffix(".damaged").is_dir() and not newest.exists()


def test_every_flipped_bit_of_the_groups_metadata_is_damage(newest):
    original = (newest / "zarr.json").read_bytes()
    with (newest / "zarr.json").open("r+b", buffering=0) as file:
        for bit in range(8 * len(original)):
            data = bytearray(original)
            data[bit // 8] ^= 1 << bit % 8
            file.seek(0)
            file.write(data)
            with pytest.raises(_format.Damage):
                read_checkpoint(newest, rank=0, ranks=1)


def test_a_part_of_another_checkpoint_is_damage(folder, newest):
    shutil.copytree(folder.path / "step-000000000001.zarr/leading", newest / "leading", dirs_exist_ok=True)
    assert folder.load_newest().step == 1


def test_a_step_can_be_damaged_twice(folder, newest):
    for _ in range(2):
        cut(newest / "zarr.json")
        assert folder.load_newest().step == 1
        folder.save(2, replicated=0, leading=0, local=0)
        folder.wait()
    assert len(list(folder.path.glob("*.damaged*"))) == 2


def test_with_none_left_every_start_fails(folder):
    for path in folder.path.glob("*.zarr/replicated/c.0"):
        path.unlink()
    for _ in range(2):
        with pytest.raises(ValueError, match=r"every checkpoint .* is damaged"):
            CheckpointFolder(folder.path).load_newest()


@pytest.mark.parametrize("version", [2, 99])
def test_a_newer_format_is_not_damage(folder, newest, version):
    document = json.loads((newest / "zarr.json").read_text())
    document["attributes"]["headrace_format"] = version
    (newest / "zarr.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match=f"format version {version}, .* up to version 1"):
        folder.load_newest()
    assert newest.exists()


def test_local_state_of_another_rank_count_is_left_out(folder, newest):
    rewrite(newest, lambda group: group["attributes"].update(ranks=4))
    saved = folder.load_newest()
    assert (saved.ranks, saved.local, saved.leading) == (4, None, {"rate": 0.25})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: a.update(shape=[2**60]), "more than this machine"),
        (lambda a: a["chunk_grid"]["configuration"].update(chunk_shape=[2**50]), "claims chunks"),
        (lambda a: a["attributes"]["tensors"]["w"].update(nbytes=2**60), "not its own"),
        (lambda a: a["attributes"]["tensors"].update(v={"offset": 4, "nbytes": 100}), "not its own"),
        (lambda a: a["attributes"]["tensors"]["w"].update(offset=-1), "in place of a count"),
        (lambda a: a["attributes"]["tensors"]["w"].update(shape=[2**40]), "invalid for input"),
        (lambda a: a["attributes"]["tensors"]["w"].update(dtype="load"), "KeyError"),
        (lambda a: a["attributes"].update(tree={"array": "w", "descr": "|O"}), "Python objects"),
        (lambda a: a["attributes"].update(tree={"call": "print"}), "unknown kind"),
    ],
)
def test_absurd_metadata_is_refused(folder, newest, change, message):
    rewrite(newest / "replicated", change)
    with pytest.raises(ValueError, match=message):
        folder.load_newest()
    assert newest.exists()


@pytest.mark.parametrize("name", ["replicated", "replicated/c.0"])
def test_links_are_not_followed(folder, newest, tmp_path, name):
    (newest / name).symlink_to((newest / name).rename(tmp_path / "elsewhere"))
    with pytest.raises(ValueError, match="is a link"):
        folder.load_newest()


@pytest.mark.parametrize("harm", [flip, cut, remove])
def test_a_lazy_load_finds_damage_at_once_and_also_if_it_comes_later(folder, newest, harm):
    saved = folder.load_newest(lazily=True)
    harm(newest / "replicated/c.2")
    with pytest.raises(ValueError, match=r"was sound when it was opened, .*replicated/c\.2"):
        saved.replicated["w"].whole()
    assert folder.load_newest(lazily=True).step == 1


def test_a_lazy_load_refuses_a_shape_that_reaches_into_other_bytes(folder, newest):
    rewrite(newest / "replicated", lambda a: a["attributes"]["tensors"]["w"].update(shape=[41]))
    with pytest.raises(ValueError, match="does not fit its bytes"):
        folder.load_newest(lazily=True)
