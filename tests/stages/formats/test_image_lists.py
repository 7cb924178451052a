"""Image lists, and tables whose columns hold images' paths or lists of images."""

import csv
import pickle
import random
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace.stages import Loader, open_data
from headrace.stages import transforms as T
from headrace.store import DataStore
from support.pictures import file_of

PAIRS = {"samples": "image", "labels": "kind"}


def png(value, size=(6, 8)):
    return file_of(np.full((*size, 3), value, np.uint8))


def write(root, *names):
    """Each image is filled with its place among `names`."""
    for value, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(png(value))


def contents(reader):
    columns = reader.read(np.arange(len(reader)))
    labels = columns["labels"].tolist() if "labels" in columns else None
    return columns["samples"][:, 0, 0, 0].tolist(), labels, labels and reader.fields["labels"].classes


@pytest.fixture(params=["t.csv", "t.parquet"])
def table(request, tmp_path):
    def write_table(**columns):
        path = tmp_path / request.param
        if path.suffix == ".parquet":
            pq.write_table(pa.table(columns), path, row_group_size=2)
        else:
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
        return path

    return write_table


@pytest.mark.parametrize(
    ("text", "labels", "classes"),
    [
        ("d/a 1.png 7\nd/b 2\n", [7, 2], None),
        ("\ufeffd/a 1.png\t7 \r\n\r\nd\\b\t2", [7, 2], None),
        (
            '# made by hand\npath label\n"d/a 1.png"  snowy owl\n{root}/d/b cat\n',
            [1, 0],
            ("cat", "snowy owl"),
        ),
        ("d/a 1.png \uff17\nd/b 12\n", [7, 12], None),
        ("d/a 1.png \u00e9mu\nd/b e\u0301mu\n", [0, 0], ("\u00e9mu",)),
        ("d/a 1.png\nd/b\n", None, None),
        ("d/a 1.png 1.000000000000000000e+01\nd/b 2.0\n", [10, 2], None),
        ("d/a 1.png x\u200dy\nd/b z\n", [0, 1], ("x\u200dy", "z")),
        ("d/a 1.png NA\nd/b EU\n", [1, 0], ("EU", "NA")),
        ("d/a 1.png 7\nd/b x\n", [0, 1], ("7", "x")),
        ("d/a 1.png\n\n# d/c.png\n\nd/b\n", None, None),
        ("'d/a 1.png'\t\t7\n#d/c.png 5\n\ufeffd/b 2\t\n", [7, 2], None),
        ('d/a 1.png tench, Tinca\nd/b 5"\n', [1, 0], ('5"', "tench, Tinca")),
        ("d/a 1.png,owl\nd/b,cat\n", [1, 0], ("cat", "owl")),
        ("d/a 1.png ; 7 ;\n# a remark\nd/b ; 2 ;\n;;\n", [7, 2], None),
        ('"path"\t"label"\n"d/a 1.png"\t"owl"\n"d/b"\t"cat"\n', [1, 0], ("cat", "owl")),
        ("label\tpath\n7\td/a 1.png\n2\td/b\n", [7, 2], None),
        ('class file\n7 "d/a 1.png"\n2 d/b\n', [7, 2], None),
        ("#f00|d/a 1.png\n#00f|d/b\n", [1, 0], ("#00f", "#f00")),
        ("path\tlabel\tremarks\nd/a 1.png\t7\t\nd/b\t2\tchecked\n", [7, 2], None),
        ('My pets\n\n,image,class_name,label\n0,d/a 1.png,"a, b",7\n1,d/b,c,2\n', [7, 2], None),
        ("d/a 1.png\tn2\t0\t1\t6\t7\nd/b\tn1\t2\t0\t7\t5\n", [1, 0], ("n1", "n2")),
        ("d/a 1.png 26-40\nd/b 18-25\n", [1, 0], ("18-25", "26-40")),
    ],
)
def test_lists(tmp_path, text, labels, classes):
    write(tmp_path, "d/a 1.png", "d/b")
    (tmp_path / "list.txt").write_bytes(text.format(root=tmp_path).encode())
    assert contents(open_data(tmp_path / "list.txt")) == ([0, 1], labels, classes)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a.png 0\nb.png\n", r"line 2 .* has 1 cell"),
        (b"a.png 0.5\n", "fraction or several"),
        (b"a.png 0 1 0\n", "fraction or several"),
        (b"a.png [1, 2]\n", "fraction or several"),
        (b"a.png 10\nb.png nan\n", r"'nan' in row 2 \(line 2\).* is no number"),
        (b"a.png 10\nb.png 2 # blurred\n", "'2 # blurred' .* is no number"),
        (b"a.png 10\nb.png #DIV/0!\n", "'#DIV/0!' .* is no number"),
        (b"a.png 10\nb.png about 2\n", "'about 2' .* is no number"),
        (b"a.png b.png\n", "line 1 .* no header says which"),
        (b"a.png 0\na.png b.png\n", r"'b.png' .*line 2.* a second image"),
        (b"a.png\na.png b.png\n", "line 2 .* has 2 cell"),
        (b"a.png\nb.png 0\n", "line 2 .* has 2 cell"),
        (b"a.png,\nb.png,0\n", "line 1.* is missing"),
        (b"a.png\t3\tchecked\n", "no header says which"),
        (b"1 a.png\n2 b.png\n", "no header says which"),
        (b"label,path,x\n1,cat,a.png,5\n2,owl,b.png,6\n", "line [12]"),
        (b"a.png cat 0 1 6 7\n", "fraction or several"),
        (b"path label\na.png 0\npath label\nb.png 1\n", "line 3.* names no file"),
        (b"My pets\na.png 0\n", "line 1 .* names no file"),
        ("a.png 0\n".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_doubtful_lists_are_refused(tmp_path, data, message):
    write(tmp_path, "a.png", "b.png")
    (tmp_path / "list.txt").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        open_data(tmp_path / "list.txt")


def test_a_path_with_its_accents_apart_finds_its_file(tmp_path):
    write(tmp_path, "\u00e9.png")
    (tmp_path / "list.txt").write_bytes("e\u0301.png 3\n".encode())
    assert contents(open_data(tmp_path / "list.txt")) == ([0], [3], None)


def test_a_list_elsewhere_needs_its_root(tmp_path):
    write(tmp_path, "images/a.png")
    (tmp_path / "list.txt").write_text("a.png 3\n")
    with pytest.raises(FileNotFoundError, match="root="):
        open_data(tmp_path / "list.txt")
    assert contents(open_data(tmp_path / "list.txt", root=tmp_path / "images")) == ([0], [3], None)


def test_paths_below_the_root_may_start_with_a_slash(tmp_path):
    write(tmp_path, "images/a/abbey/1.png", "images/b/barn/1.png")
    (tmp_path / "list.txt").write_text("/a/abbey/1.png 3\n/b/barn/1.png 4\n")
    assert contents(open_data(tmp_path / "list.txt", root=tmp_path / "images")) == ([0, 1], [3, 4], None)


@pytest.mark.parametrize(
    "name", ["e\u0301/e\u0301.png", "\u00e9/e\u0301.png", "a.png 2.png", "a,b.png", "#1.png"]
)
def test_odd_names_find_their_files(tmp_path, name):
    write(tmp_path, name)
    (tmp_path / "list.txt").write_bytes(f"{name} 3\n".encode())
    assert contents(open_data(tmp_path / "list.txt")) == ([0], [3], None)


def test_lists_read_as_the_csv_module_wrote_them(tmp_path):
    rng, names = random.Random(0), ["a.png", "b c.png", "d,e.png", 'f"g.png', "h;i/j.PNG", "k|l.png"]
    write(tmp_path, *names)
    for _ in range(40):
        kinds = rng.choice([["3", "10", "0"], ["owl", "sea gull", "tench, Tinca", "o'possum"]])
        rows = [
            {
                "path": name,
                "label": rng.choice(kinds),
                "remarks": rng.choice(["", "fine", "so; so"]),
                "id": at,
            }
            for at, name in enumerate(rng.choices(names, k=5))
        ]
        header = rng.sample(["path", "label", *rng.sample(["remarks", "id"], rng.randrange(3))], 2)
        header += [name for name in ("path", "label") if name not in header]
        style = {"delimiter": rng.choice("\t,;|"), "quoting": rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])}
        with (tmp_path / "list.txt").open("w", newline="") as file:
            writer = csv.DictWriter(file, header, extrasaction="ignore", **style)
            writer.writeheader()
            writer.writerows(rows)
        images, labels, classes = contents(open_data(tmp_path / "list.txt"))
        assert [names[image] for image in images] == [row["path"] for row in rows]
        assert [classes[x] if classes else str(x) for x in labels] == [row["label"] for row in rows]


def test_a_list_has_the_columns_and_options_of_a_table(tmp_path):
    write(tmp_path, "a.png", "b.png")
    path = tmp_path / "list.txt"
    path.write_text("file;label;mass\na.png;owl;1,5\n# a remark\nb.png;cat;2,5\n", "utf-16")
    reader = open_data(path, fields={"samples": "samples", "labels": "label", "w": "mass"}, encoding="utf-16")
    assert (contents(reader), reader[1]["w"]) == (([0, 1], [1, 0], ("cat", "owl")), 2.5)
    path.write_text("a.png 0.5\nb.png 2\n")
    assert open_data(path, fields={"samples": "0", "responses": "1"}).read([0, 1])["responses"].tolist() == [
        0.5,
        2,
    ]
    assert open_data(path, text=["0"])[1] == {"0": "b.png", "1": 2}
    path.write_text("a.png 7\nb.png 2\n")
    for fields in (None, {"samples": "0", "labels": "1"}, {"samples": "0", "labels": "labels"}):
        assert contents(open_data(path, fields=fields, classes=["x", "2", "7"]))[1] == [2, 1]
    path.write_text("id,file\n5,a.png\n6,b.png\n")
    assert {name: x.shape for name, x in open_data(path).fields.items()} == {
        "id": (),
        "file": (3, None, None),
    }


def test_a_table_that_mentions_a_file_is_no_list(tmp_path):
    (tmp_path / "notes.txt").write_text("id,note\n1,see a.png again\n2,fine\n")
    assert open_data(tmp_path / "notes.txt")[0] == {"id": 1, "note": "see a.png again"}


def test_a_long_list_keeps_little_more_than_its_bytes(tmp_path):
    write(tmp_path, "n01/00000.png")
    (tmp_path / "short.txt").write_text("n01/00000.png 0\n")
    (tmp_path / "list.txt").write_text("".join(f"n01/{row:05}.png {row % 9}\n" for row in range(10_000)))
    open_data(tmp_path / "short.txt")
    in_arrow = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        reader = open_data(tmp_path / "list.txt")
        kept = tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - in_arrow
    finally:
        tracemalloc.stop()
    assert kept < len(reader) * 45


def test_a_column_of_paths_gives_images(tmp_path, table):
    write(tmp_path, "d/a.png", "d/b.JPG", "d/c")
    path = table(image=["d/c", "d\\a.png", "d/b.JPG"], kind=["owl", "cat", "owl"], mass=[1.5, 2, 3])
    reader = pickle.loads(pickle.dumps(open_data(path, fields=PAIRS | {"responses": "mass"})))
    assert contents(reader) == ([2, 0, 1], [1, 0, 1], ("cat", "owl"))
    (batch,) = Loader(reader, 3, shuffle=False, store=DataStore(), transforms=[T.Resize((4, 4))])
    assert (batch["samples"][:, 0, 3, 3].tolist(), batch["responses"].tolist()) == ([2, 0, 1], [1.5, 2, 3])
    assert open_data(path)[0]["image"].shape == (3, 6, 8)
    assert reader.chunks is None and "text=['image']" in reader.earlier_reading[0]
    assert open_data(path, fields=PAIRS, text=["image"])[0]["samples"] == "d/c"


def test_paths_elsewhere_need_their_root(tmp_path, table):
    write(tmp_path, "images/a.png", "images/b.png")
    path = table(image=["a.png", "b.png"], kind=["owl", "cat"], url=["https://example.invalid/a.png"] * 2)
    assert open_data(path)[1]["image"] == "b.png"
    assert open_data(path, fields={"samples": "url"})[1]["samples"].startswith("https")
    for field in ("samples", "labels"):
        with pytest.raises(FileNotFoundError, match=r"column 'image' .* root=.* text=\['image'\]"):
            open_data(path, fields={field: "image"})
    assert contents(open_data(path, fields=PAIRS, root=tmp_path / "images"))[:2] == ([0, 1], [1, 0])


def test_a_row_without_its_image_is_named(tmp_path, table):
    write(tmp_path, "a.png")
    with pytest.raises(ValueError, match=r"'' in row 3 .*column 'image' .* names no file"):
        open_data(table(image=["a.png", "a.png", None], kind=["a", "b", "c"]), fields=PAIRS)
    reader = open_data(table(image=["a.png", "gone.png", "a.png"], kind=["a", "b", "c"]), fields=PAIRS)
    with pytest.raises(OSError, match=r"gone\.png"):
        reader[1]
    (batch,) = Loader(reader, 3, shuffle=False, skip_bad=1)
    assert batch.indices.tolist() == [0, 2]


def test_a_first_row_of_paths_is_no_header(tmp_path):
    write(tmp_path, "a.JPEG", "b.JPEG")
    (tmp_path / "t.csv").write_text("a.JPEG,cat\nb.JPEG,owl\n")
    with pytest.raises(ValueError, match="header=False"):
        open_data(tmp_path / "t.csv")


def test_a_column_of_mask_paths_gives_class_numbers(tmp_path, table):
    write(tmp_path, "a.png")
    mask = np.random.default_rng(0).integers(0, 5, (6, 8), np.uint8)
    (tmp_path / "m.png").write_bytes(file_of(mask))
    path = table(image=["a.png"], mask=["m.png"])
    (tmp_path / "list.txt").write_text("a.png m.png\n")
    for found in (
        open_data(path)[0]["mask"],
        open_data(path, fields={"samples": "image", "labels": "mask"})[0]["labels"],
        open_data(tmp_path / "list.txt", fields={"samples": "0", "labels": "1"})[0]["labels"],
    ):
        np.testing.assert_array_equal(found, mask)


@pytest.mark.parametrize("kind", ["bytes", "struct", "path", "struct of a path"])
def test_a_cell_of_several_images(tmp_path, kind):
    def cell(value, size=(6, 8)):
        (tmp_path / (name := f"{value}.png")).write_bytes(data := png(value, size))
        struct = {"bytes": data if kind == "struct" else None, "path": name}
        return {"bytes": data, "path": name}.get(kind, struct)

    rows = [[], [cell(1)], None, [cell(2), cell(3)], [cell(4), cell(5, (2, 2))], [cell(6), cell(7)]]
    pq.write_table(pa.table({"images": rows}), path := tmp_path / "t.parquet", row_group_size=2)
    reader = pickle.loads(pickle.dumps(open_data(path)))
    assert reader.fields["images"].shape == (None, 3, None, None)
    (batch,) = Loader(reader, 6, shuffle=False, store=DataStore(), collate_fn=lambda rows: rows)
    for found in (reader.read(range(6))["images"], [row["images"] for row in batch]):
        assert [[int(image[0, 0, 0]) for image in row] for row in found] == [
            [],
            [1],
            [],
            [2, 3],
            [4, 5],
            [6, 7],
        ]
    assert reader.read([5, 3])["images"].shape == (2, 2, 3, 6, 8)
    assert "text=['images']" in reader.earlier_reading[0]
    assert open_data(path, text=["images"]).read([3])["images"] == [rows[3]]


def test_a_broken_image_in_a_cell_can_be_skipped(tmp_path):
    rows = [[png(1), png(2)], [png(3), png(4)[:40]], [png(5), png(6)]]
    pq.write_table(pa.table({"samples": rows}), tmp_path / "t.parquet")
    reader = open_data(tmp_path / "t.parquet")
    (batch,) = Loader(reader, 3, shuffle=False, skip_bad=1, transforms=[T.Resize((4, 4))])
    assert (batch.indices.tolist(), batch["samples"][:, :, 0, 3, 3].tolist()) == ([0, 2], [[1, 2], [5, 6]])
