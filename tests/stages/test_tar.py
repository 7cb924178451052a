import gc
import gzip
import io
import os
import pickle
import tarfile
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from headrace.stages import Loader, open_data
from headrace.stages._formats._tar import _members, _shard


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, members, compression="", **options):
    with tarfile.open(name, f"w:{compression}", **options) as archive:
        for member, data in members.items() if isinstance(members, dict) else members:
            header = tarfile.TarInfo(member)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return name


def image(grey, kind="PNG"):
    Image.new("L", (6, 4), grey).save(file := io.BytesIO(), kind)
    return file.getvalue()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def numbered(numbers):
    return {f"{n}.{x}": data for n in numbers for x, data in [("png", image(n)), ("cls", b"%d\n" % n)]}


def everything(reader):
    return reader.read(np.arange(len(reader)))


def test_the_shared_archives_read_as_tarfile_and_pillow_read_them(shared):
    folder = shared / "formats/tar"
    assert sorted(path.name for path in folder.iterdir()) == ["compressed.tar", "sample.tgz"]
    assert everything(open_data(folder / "compressed.tar")) == {"txt.gz": ["hello\n", "world\n", "gzip\n"]}
    with tarfile.open(folder / "sample.tgz") as archive:
        files = [archive.extractfile(member).read() for member in archive]
    read = everything(open_data(folder / "sample.tgz"))
    assert read["labels"].tolist() == [int(text) for text in files[::2]]
    pixels = np.array([Image.open(io.BytesIO(data)).convert("RGB") for data in files[1::2]])
    np.testing.assert_array_equal(read["samples"], pixels.transpose(0, 3, 1, 2))


@pytest.mark.parametrize("compression", ["", "gz", "bz2", "xz"])
def test_shards_are_read_at_random_from_many_threads(compression):
    for shard in range(3):
        write(f"{shard}.tar", numbered(range(10 * shard, 10 * shard + 10)), compression)
    reader = open_data("*.tar")
    orders = np.random.default_rng(0).integers(0, 30, (8, 12))
    with ThreadPoolExecutor(4) as threads:
        answers = [*threads.map(reader.read, orders), pickle.loads(pickle.dumps(reader)).read(orders[0])]
    for order, read in zip([*orders, orders[0]], answers, strict=True):
        assert read["labels"].tolist() == read["samples"][:, 0, 0, 0].tolist() == order.tolist()


@pytest.mark.parametrize("store", ["auto", None])
def test_a_loader_shuffles_across_shards_and_skips_a_sample_that_lacks_a_member(store):
    write("0.tar", numbered(range(8)))
    write("1.tgz", {**numbered(range(8, 16)), "16.png": image(16)}, "gz")
    reader = open_data(["0.tar", "1.tgz"])
    with pytest.raises(ValueError, match=r"'16' in '1.tgz' has no '.cls' member"):
        reader.read([16])
    batches = list(Loader(reader, 6, store=store, skip_bad=1))
    labels = [label for batch in batches for label in batch["labels"].tolist()]
    assert sorted(labels) == list(range(16)) != labels
    assert [grey for batch in batches for grey in batch["samples"][:, 0, 0, 0].tolist()] == labels


def test_unpacked_copies_have_no_name_and_take_one_descriptor_until_their_readers_go(tmp_path, monkeypatch):
    def copies():
        links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
        return [link for link in links if link.readlink().parent == tmp_path / "scratch"]

    monkeypatch.setattr(_shard, "_scratches", weakref.WeakValueDictionary())
    Path("scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    reader = open_data([write(f"{shard}.tgz", numbered([shard]), "gz") for shard in range(5)])
    assert not copies()
    everything(reader)
    assert len(copies()) == 1
    assert not list(Path("scratch").iterdir())
    del reader
    gc.collect()
    assert not copies()


def test_each_kind_of_member():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("loaded",)

    members = {
        "txt": "\ufeffné\r\n".encode(),
        "JSON": b'{"a": [1]}',
        "box.npy": npy(np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3))),
        "depth.npy.gz": gzip.compress(npy(np.float32([1.5]))),
        "pkl": pickle.dumps(Trap()),
        "jpg": image(9, "JPEG"),
        "seg.png": image(1),
        "objects.npy": npy(np.array([Trap()])),
    }
    write("a.tar", {f"v1.0/{key}.{x}": data for key in "ab" for x, data in members.items()})
    with pytest.raises(ValueError, match=r"'v1.0/b.objects.npy' in 'a.tar'.*pickled"):
        open_data("a.tar")[1]
    reader = open_data("a.tar", fields={x.lower(): x.lower() for x in members if x != "objects.npy"})
    sample = reader[1]
    assert (sample["txt"], sample["json"], sample["pkl"]) == ("né\r\n", {"a": [1]}, members["pkl"])
    assert sample["box.npy"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert (reader.fields["box.npy"].shape, reader.fields["box.npy"].dtype) == ((2, 3), np.int16)
    assert (reader.fields["depth.npy.gz"].shape, sample["depth.npy.gz"].tolist()) == ((1,), [1.5])
    assert (sample["jpg"].max(), sample["seg.png"].max()) == (9, 1)
    assert not Path("loaded").exists()


def test_arrays_of_several_lengths_and_classes_by_name():
    write("a.tar", {"a.npy": npy([1]), "a.cls": b"owl\n", "b.npy": npy([2.5, 3]), "b.cls": b"emu"})
    reader = open_data("a.tar")
    assert (reader.fields["samples"].shape, reader.fields["labels"].classes) == ((None,), ("emu", "owl"))
    read = everything(reader)
    assert ([row.tolist() for row in read["samples"]], read["labels"].tolist()) == ([[1], [2.5, 3]], [1, 0])


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_an_archive_as_tar_makes_it_from_a_desktops_folder(form):
    long = "é" * 120
    strays = ["./._1.png", "./.DS_Store", "__MACOSX/1.png", "./README.md", "LICENSE", "__meta__/a.json"]
    members = {"./2.cls": b"2", "./1.PNG": image(1), f"./{long}.cls": b"3", "./1.cls": b"1"}
    members |= {"./2.jpg": image(2, "JPEG"), f"./{long}.png": image(3), **dict.fromkeys(strays, b"x")}
    write("data", members, "gz", format=form)
    read = everything(open_data("data"))
    assert read["labels"].tolist() == read["samples"][:, 0, 0, 0].tolist() == [2, 1, 3]


def test_a_hard_link_reads_as_its_file_and_a_symbolic_one_is_refused():
    Path("1.txt").write_text("same")
    os.link("1.txt", "2.txt")
    Path("3.txt").symlink_to("1.txt")
    for count in (2, 3):
        with tarfile.open(f"{count}.tar", "w") as archive:
            for number in range(1, count + 1):
                archive.add(f"{number}.txt")
    assert everything(open_data("2.tar")) == {"txt": ["same", "same"]}
    with pytest.raises(ValueError, match="--dereference"):
        open_data("3.tar")


def test_a_key_may_come_again_later_but_not_twice_in_a_sample():
    write("a.tar", [("1.cls", b"1"), ("2.cls", b"2"), ("1.cls", b"3")])
    assert everything(open_data("a.tar"))["labels"].tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match=r"'1.cls' twice"):
        open_data(write("b.tar", [("1.cls", b"1"), ("1.cls", b"2")]))


def test_a_rare_member_is_left_out_aloud(caplog):
    reader = open_data(write("a.tar", {**numbered(range(3)), "1.txt": b"note"}))
    assert list(reader.fields) == ["samples", "labels"]
    assert "most samples have no 'txt'" in caplog.text


@pytest.mark.parametrize(
    ("extension", "good", "bad", "message"),
    [
        ("cls", b"1", b"1.5", "'1.5', which is not a class"),
        ("cls", b"1", b"", "'', which is not a class"),
        ("txt", b"a", b"\xff", "utf-8"),
        ("json", b"1", b"{", "Expecting"),
        ("npy", npy([1, 2]), npy([1, 2])[:-1], "cut off"),
        ("png", image(1), image(1)[:40], "could not be decoded"),
        ("txt.gz", gzip.compress(b"a"), gzip.compress(b"a")[:-3], "ended before"),
        ("txt.gz", gzip.compress(b"a"), gzip.compress(bytes(2**21)), "limit of 1,048,576"),
    ],
    ids=range(8),
)
def test_a_bad_member_is_named_and_spoils_no_other(extension, good, bad, message, monkeypatch):
    monkeypatch.setattr(_members, "_MOST_GUNZIPPED_BYTES", 2**20)
    reader = open_data(write("a.tar", {f"a.{extension}": good, f"b.{extension}": bad}))
    assert len(reader[0]) == 1
    with pytest.raises(ValueError, match=f"'b.{extension}' in 'a.tar'.*{message}"):
        reader[1]


@pytest.mark.parametrize("compression", ["", "gz", "bz2", "xz"])
def test_a_cut_off_archive_is_refused_wherever_it_ends(compression):
    whole = Path(write("a.tar", numbered(range(3)), compression)).read_bytes()
    for end in range(10, len(whole), 13) if compression else range(256, 6 * 1024 + 512, 256):
        Path("a.tar").write_bytes(whole[:end])
        with pytest.raises(ValueError, match=r"a\.tar' is cut off or damaged"):
            open_data("a.tar")


def test_damage_that_tarfile_passes_over_is_refused():
    whole = Path(write("a.tar", numbered(range(3)))).read_bytes()
    zipped = gzip.compress(whole)
    for data, message in [
        (whole[:2048] + b"X" + whole[2049:], "damaged"),
        (whole[:2048] + bytes(512) + whole[2560:], "after its end marker"),
        (whole + whole, "joined with cat"),
        (zipped[:-8] + bytes(4) + zipped[-4:], "CRC"),
        (b"\x28\xb5\x2f\xfd" + whole[4:], "unzstd"),
    ]:
        Path("a.tar").write_bytes(data)
        with pytest.raises(ValueError, match=message):
            open_data("a.tar")


@pytest.mark.parametrize(
    ("size", "message"), [(2**29, "200 times its size"), (2**40, "past the limit of 1,")]
)
def test_a_bomb_is_refused_by_its_header(size, message):
    header = tarfile.TarInfo("a.bin")
    header.size = size
    Path("a.tgz").write_bytes(gzip.compress(header.tobuf() + bytes(2**16)))
    with pytest.raises(ValueError, match=message):
        open_data("a.tgz")


def test_a_shard_that_changes_is_not_misread():
    reader = open_data(write("a.tar", numbered(range(3))))
    write("a.tar", numbered(range(30, 60)))
    with pytest.raises(OSError, match="changed after it was opened"):
        reader[0]
    assert open_data("a.tar")[0]["labels"] == 30


@pytest.mark.parametrize(
    "names",
    [["cat/1.png", "dog/1.png"], [f"{kind}/{kind}.{n}.png" for kind in ("cat", "dog") for n in (1, 2)]],
)
def test_a_tar_of_class_folders_is_refused_with_the_remedy(names):
    with pytest.raises(ValueError, match="tar -xf"):
        open_data(write("a.tar", dict.fromkeys(names, image(1))))


def test_brace_patterns_name_every_shard():
    for shard in (8, 9, 10, 11):
        write(f"shard-{shard:03}.tar", numbered([shard]))
    assert everything(open_data("shard-{008..010}.tar"))["labels"].tolist() == [8, 9, 10]
    assert everything(open_data("shard-0{11,08}.tar"))["labels"].tolist() == [11, 8]
    with pytest.raises(FileNotFoundError, match=r"shard-012\.tar"):
        open_data("shard-{008..999}.tar")
    with pytest.raises(FileNotFoundError, match=r"shard-0\.tar"):
        open_data("shard-{0..999999999999}.tar")


def test_numbers_are_never_taken_for_class_names():
    def classes(*texts):
        return open_data(write(f"{len(texts)}.tar", {f"{n}.cls": text for n, text in enumerate(texts)}))

    assert everything(classes(b"1.0", b"1.0e+01", b"2.0"))["labels"].tolist() == [1, 10, 2]
    reader = classes(b"1 2", b"0.5")
    for row in range(2):
        with pytest.raises(ValueError, match="not a class: one whole number"):
            reader.read([row])


def test_every_image_ending_is_decoded():
    reader = open_data(write("a.tar", {"0.gif": image(5, "GIF"), "1.jfif": image(9, "JPEG")}))
    assert everything(reader)["samples"][:, 0, 0, 0].tolist() == [5, 9]


def test_notes_neither_hide_nor_make_class_folders():
    files = {"pets/cat/1.png": image(1), "pets/cat/2.png": image(2), "pets/notes.txt": b"from the shelter"}
    assert list(open_data(write("cats.tar", files)).fields) == ["samples"]
    with pytest.raises(ValueError, match="labels would be lost"):
        open_data(write("pets.tar", {**files, "pets/owl/3.png": image(3)}))


def test_the_size_of_a_sample_is_the_mean_over_all_shards():
    """The store decides by it whether they fit."""
    write("0.tar", {"a.txt": b"x" * 10})
    write("1.tar", {f"{n}.txt": b"x" * 1010 for n in range(9)})
    assert open_data("*.tar").sample_bytes == 910


@pytest.mark.parametrize(
    "keys",
    [
        ["a", "b", "c", "d", "take_1.5", "take_1.6", "St.Louis"],
        ["7", "7.1", "7.1.1", "8"],
        ["v1.0_001", "v1.0_002"],
        ["a_jpg.rf.0c9f", "b_jpg.rf.beef", "b_jpg.rf.Beef"],
        ["1.5", "2.5", "3.5"],
        [f"{kind}.{number}" for kind in ("cat", "dog") for number in range(60)],
    ],
    ids=range(6),
)
@pytest.mark.parametrize("endings", [["png"], ["png", "seg.png"]])
def test_keys_may_hold_dots(keys, endings):
    members = {}
    for number, key in enumerate(keys):
        members |= {f"v1.0/{key}.{x}": image(number) for x in endings} | {f"v1.0/{key}.cls": b"%d" % number}
    reader = open_data(write("a.tar", members), fields={"labels": "cls", **{x: x for x in endings}})
    for column in everything(reader).values():
        assert column.reshape(len(keys), -1)[:, 0].tolist() == list(range(len(keys)))
    assert "first_dot=True" in reader.earlier_reading[0]


def test_numbered_and_rare_members_stay_members():
    views = {f"{key}.{x}": image(1) for key in "abc" for x in ("0.png", "1.png")}
    assert list(open_data(write("a.tar", views)).fields) == ["0.png", "1.png"]
    assert (
        len(
            open_data(
                write("b.tar", {**numbered(range(3)), "1.seg.png": image(1), "2.5.png": image(1)}),
                fields={"labels": "cls"},
            )
        )
        == 3
    )
    halves = write(
        "c.tar", numbered([1]) | {f"1.5.{x}": data for x, data in [("png", image(2)), ("cls", b"2")]}
    )
    assert (len(open_data(halves)), len(open_data(halves, first_dot=True))) == (2, 1)
