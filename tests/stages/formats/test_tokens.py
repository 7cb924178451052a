import os
import pickle
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view

from headrace.pipeline import Stage
from headrace.stages import ByChunk, Loader, concat, split, subset, tokens
from headrace.store import DataStore
from support.ranks import reports
from support.tokens import assert_packs, documents, write_megatron

DOCUMENTS = documents()
RUN = np.array([token for document in DOCUMENTS for token in document], np.uint16)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(lists=DOCUMENTS, **others):
    return pa.table({"input_ids": pa.array(lists, pa.list_(pa.int32())), **others})


def write_arrow(path, table, new=pa.ipc.new_stream):
    with new(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=17)


def write(name):
    """The documents, in the format that the name tells."""
    match name:
        case "a.bin":
            RUN.tofile(name)
        case "a.npy":
            np.save(name, RUN)
        case "llm.bin":
            Path(name).write_bytes(struct.pack("<3i1012x", 20240520, 1, len(RUN)) + RUN.tobytes())
        case "megatron.bin":
            write_megatron("megatron", DOCUMENTS)
        case "a.parquet":
            pq.write_table(table(), name, row_group_size=40)
        case "a.arrow":
            write_arrow(name, table())
    return name


FLAT, WITH_DOCUMENTS = ["a.bin", "a.npy", "llm.bin"], ["megatron.bin", "a.parquet", "a.arrow"]


@pytest.mark.parametrize("length", [1, 16, 256, len(RUN) - 1])
@pytest.mark.parametrize("name", FLAT + WITH_DOCUMENTS)
def test_rows_are_the_run_cut_up_with_labels_one_further(name, length):
    reader = tokens(write(name), length, dtype="uint16")
    for each in (reader, pickle.loads(pickle.dumps(reader))):
        assert_packs(each, DOCUMENTS, length, positions=name in WITH_DOCUMENTS)
    assert reader.read([])["labels"].shape == (0, length)


@pytest.mark.parametrize("name", ["a.bin", *WITH_DOCUMENTS])
def test_rows_are_the_same_where_the_kernel_does_not_copy_them(name, monkeypatch):
    monkeypatch.setattr("headrace.stages._formats._mapped._copy", None)
    assert_packs(tokens(write(name), 16, dtype="uint16"), DOCUMENTS, 16, positions=name != "a.bin")


def test_what_megatrons_own_writer_wrote():
    """By megatron-core 0.16.1: a document of two sequences, one of none, and two of one."""
    Path("m.bin").write_bytes(bytes.fromhex("0100020003000400050060ea0700080009000a00"))
    index = """4d4d49444944580000 0100000000000000 08 0400000000000000 0500000000000000
        02000000 03000000 02000000 03000000 0000000000000000 0400000000000000 0a00000000000000
        0e00000000000000 0000000000000000 0200000000000000 0200000000000000 0300000000000000
        0400000000000000"""
    Path("m.idx").write_bytes(bytes.fromhex(index))
    for name in ("m", "m.bin", "m.idx", "m.*", "."):
        assert_packs(tokens(name, 3), [[1, 2, 3, 4, 5], [60000, 7], [8, 9, 10]], 3)


@pytest.mark.parametrize("sentence", [3, 10**9])
def test_a_long_and_uneven_index_is_searched_exactly(sentence):
    uneven = [[7]] * 6000 + [[]] * 500 + [list(range(40_000))] + documents(2000)
    write_megatron("m", uneven, sentence)
    assert_packs(tokens("m", 11), uneven, 11)


def test_files_are_packed_end_to_end_in_natural_order():
    parts = [DOCUMENTS[:100], [[1]], [], [[2, 3]], DOCUMENTS[100:]]
    for number, part in zip([1, 2, 3, 10, 11], parts, strict=True):
        write_megatron(f"part{number}", part)
    Path("README.md").write_text("Tokens.")
    whole = [document for part in parts for document in part]
    for source in (".", "part*", [f"part{number}" for number in (1, 2, 3, 10, 11)]):
        assert_packs(tokens(source, 32), whole, 32)


def test_formats_and_types_can_be_joined(caplog):
    np.save("wide.npy", np.array([[2**31, 1], [2, 3]], ">u4"))
    assert_packs(tokens(list(map(write, WITH_DOCUMENTS)), 50), DOCUMENTS * 3, 50)
    reader = tokens(["megatron", "wide.npy", "a.parquet"], 50)
    assert_packs(reader, [RUN, [2**31, 1, 2, 3], RUN.astype(int)], 50, positions=False)
    assert "'wide.npy' tells of no documents" in caplog.text


@pytest.mark.parametrize("statistics", [True, False])
def test_null_lists_are_empty_and_a_row_may_end_in_the_next_group(statistics):
    lists = [*DOCUMENTS, None, *[[5]] * 2000, [], *DOCUMENTS]
    pq.write_table(table(lists), "a.parquet", row_group_size=1500, write_statistics=statistics)
    reader, whole = tokens("a.parquet", 70), [each or [] for each in lists]
    assert_packs(reader, whole, 70)
    before = int(reader.chunks[1]) - 1
    assert reader[before]["labels"].tolist() == reader.read(np.arange(len(reader)))["labels"][before].tolist()


def test_the_column_is_input_ids_or_the_only_one_or_named():
    ones = [[1] * len(document) for document in DOCUMENTS]
    write_arrow("a.arrow", table(attention_mask=ones), pa.ipc.new_file)
    assert_packs(tokens("a.arrow", 9), DOCUMENTS, 9)
    pq.write_table(pa.table({"text": ["x"] * len(ones), "ids": DOCUMENTS}), "b.parquet")
    assert_packs(tokens("b.parquet", 9), DOCUMENTS, 9)
    pq.write_table(pa.table({"one": ones, "two": DOCUMENTS}), "c.parquet")
    assert_packs(tokens("c.parquet", 9, column="two", positions=False), DOCUMENTS, 9, positions=False)
    with pytest.raises(ValueError, match="Choose one of 'one', 'two' with column="):
        tokens("c.parquet", 9)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (table([[4, 5, 0]], attention_mask=[[1, 1, 0]]), "is padded"),
        (table([[4, None, 6]]), "has nulls among its tokens"),
        (pa.table({"text": ["a b c"]}), "has no column of token lists.*--tokenizer"),
    ],
)
def test_lists_that_are_not_plain_tokens_are_refused(bad, message):
    pq.write_table(bad, "bad.parquet")
    write_arrow("bad.arrow", bad)
    for name in ("bad.parquet", "bad.arrow"):
        with pytest.raises(ValueError, match=f"'{name}' {message}"):
            tokens(name, 1).read([0])


@pytest.mark.parametrize(
    ("name", "cut"), [*((name, 1) for name in FLAT + WITH_DOCUMENTS), ("megatron.bin", 2), ("a.arrow", 8)]
)
def test_a_file_that_is_cut_off_is_refused_by_name(name, cut):
    os.truncate(write(name), Path(name).stat().st_size - cut)
    with pytest.raises(ValueError, match=f"'{name}'.*cut off"):
        tokens(name, 8, dtype="uint16")


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.bin", RUN, {}, "'a.bin' has no header.*dtype="),
        ("a.bin", RUN, {"dtype": float}, "tokens are whole numbers"),
        ("a.bin", RUN.astype("u4"), {"dtype": "u2"}, "'a.bin' begins with .* a wider type"),
        ("a.bin", RUN.astype("i8"), {"dtype": "i4"}, "a wider type"),
        ("a.bin", RUN.astype("u4") + 2**18, {"dtype": "u2"}, "a wider type"),
        ("a.bin", RUN.astype("u4") % 4, {"dtype": "u2"}, "a wider type"),
        ("a.bin", RUN % 65, {"dtype": "u1"}, "a wider type"),
        ("a.bin", RUN[:1000], {"dtype": "u4"}, "no vocabulary has .* another type"),
        ("a.bin", RUN[:1000] % 65, {"dtype": "i4"}, "no vocabulary has"),
        ("a.bin", RUN, {"dtype": "i2"}, "no vocabulary has -"),
        ("a.bin", np.frombuffer(b"version 1\noid sha256:" + b"f" * 65, "u1"), {"dtype": "u2"}, "holds text"),
        ("a.bin", np.frombuffer(b"PK\3\4" + RUN.tobytes(), "u1"), {"dtype": "u2"}, "a container"),
        ("a.bin", RUN[:8], {"dtype": "u2"}, "holds 8 tokens, and one row with its labels takes 9"),
        ("a.bin", RUN[:0], {"dtype": "u2"}, "'a.bin' is empty"),
        ("a.jsonl.gz", RUN, {"dtype": "u2"}, "is named as text"),
        ("a.bin.zst", RUN, {"dtype": "u2"}, "as a compressed file"),
        ("a.npy", RUN, {"dtype": "u4"}, "dtype is uint32, but 'a.npy' says that it holds uint16"),
        ("a.npy", RUN.astype("f4"), {}, "'a.npy' holds float32"),
        ("a.npy", RUN[:100].reshape(20, 5).T, {}, "column by column"),
    ],
)
def test_what_would_be_misread_is_refused(name, content, options, message):
    np.save(name, content) if name == "a.npy" else content.tofile(name)
    with pytest.raises(ValueError, match=message):
        tokens(name, 8, **options)


@pytest.mark.parametrize(
    ("dtype", "vocabulary"), [("u1", 4), ("u2", 2), ("u2", 65), ("u4", 2**20), ("i8", 99)]
)
def test_any_vocabulary_is_read_in_its_own_type(dtype, vocabulary):
    (run := np.random.default_rng(0).integers(vocabulary, size=2000)).astype(dtype).tofile("a.bin")
    assert_packs(tokens("a.bin", 8, dtype=dtype), [run], 8, positions=False)


@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize("name", ["a.npy", "a.parquet", "a.arrow"])
def test_padding_is_told_without_a_mask(name, side):
    def save(rows):
        if name == "a.npy":
            np.save(name, rows)
        elif name == "a.arrow":
            write_arrow(name, table(rows))
        else:
            pq.write_table(table(rows), name)

    save([[*each, *[50256] * 32][:32][::side] for each in DOCUMENTS])
    with pytest.raises(ValueError, match=f"'{name}' is padded .* the token 50256"):
        tokens(name, 8)
    for packed in (RUN[:3200] % 4, RUN[:3200] * 0):
        save(rows := packed.reshape(-1, 32).tolist())
        assert_packs(tokens(name, 8), rows, 8, positions=name != "a.npy")


def test_padding_far_from_the_start_is_refused():
    late = table([[4, 5, 0]] * 900, attention_mask=[[1, 1, 1]] * 800 + [[1, 1, 0]] * 100)
    pq.write_table(late, "a.parquet", row_group_size=300)
    write_arrow("a.arrow", late)
    for name in ("a.parquet", "a.arrow"):
        with pytest.raises(ValueError, match="is padded"):
            tokens(name, 8)


@pytest.mark.parametrize("source", [".", "m*"])
def test_an_order_that_megatron_saved_is_not_read_as_tokens(source):
    write_megatron("m", DOCUMENTS)
    np.save("m_train_indexmap_shuffle_idx.npy", np.arange(99))
    with pytest.raises(ValueError, match="several kinds"):
        tokens(source, 8)


def test_a_folder_does_not_mix_training_and_validation_tokens():
    RUN.tofile("train.bin")
    RUN.tofile("val.bin")
    with pytest.raises(ValueError, match="named for 'train', 'val'"):
        tokens(".", 8, dtype="uint16")


@pytest.mark.parametrize("count", [10, 10_000])
@pytest.mark.parametrize(("before", "width"), [(0, 4), (4, 8), (12, 8)], ids=["length", "offset", "document"])
def test_damage_in_the_middle_of_an_index_is_refused(before, width, count):
    write_megatron("m", [[1, 2, 3]] * count)
    with Path("m.idx").open("r+b") as index:
        index.seek(34 + before * count + width * (count // 2))
        index.write(struct.pack("<i", 1))
    with pytest.raises(ValueError, match=r"'m\.idx' disagrees with 'm\.bin'"):
        reader = tokens("m", 8)
        assert count > 10, "a small index is checked whole on opening"
        reader.read(np.arange(len(reader)))


def test_an_index_that_is_cut_off_foreign_or_alone_is_refused():
    os.truncate(Path(write("megatron.bin")).with_suffix(".idx"), 500)
    with pytest.raises(ValueError, match=r"'megatron\.idx' is cut off"):
        tokens("megatron", 8)
    Path("megatron.idx").write_text("0 100\n")
    with pytest.raises(ValueError, match="not an index of Megatron's"):
        tokens("megatron", 8, dtype="uint16")
    Path("megatron.bin").unlink()
    with pytest.raises(FileNotFoundError, match=r"megatron\.bin"):
        tokens(".", 8)


@pytest.mark.parametrize("shrinks", [False, True])
@pytest.mark.parametrize("name", [*FLAT, *WITH_DOCUMENTS, "megatron.idx"])
def test_a_source_that_is_rewritten_is_an_error(name, shrinks):
    reader = tokens(write(name.replace(".idx", ".bin")), 8, dtype="uint16")
    reader.read([0])
    if shrinks:
        os.truncate(name, 0)
    else:
        os.utime(name, ns=(0, 0))
    with pytest.raises(Exception, match=f"{name}.* changed"):
        reader.read([len(reader) - 1])


def test_parts_of_a_split_share_no_label_and_join_again():
    np.save("a.npy", np.arange(1001))
    for shuffle in (True, False):
        parts = split(tokens("a.npy", 10), validation=0.2, shuffle=shuffle)
        both = concat(parts["train"], subset(parts["validation"], first=20))
        labels = torch.cat([batch["labels"] for batch in Loader(both, 7)])
        assert sorted(labels.ravel().tolist()) == list(range(1, 1001))


def test_a_split_holds_out_stretches_from_all_over_so_that_documents_stay_in_one_part():
    pq.write_table(table(np.arange(50_000).reshape(-1, 50).tolist()), "a.parquet", row_group_size=70)
    reader = concat(tokens("a.parquet", 10))

    def rows(**options):
        parts = split(reader, validation=0.1, test=0.001, **options).values()
        return [pickle.loads(pickle.dumps(x)).read(range(len(x)))["samples"][:, 0] // 10 for x in parts]

    train, validation, test = found = rows()
    assert [*map(len, found)] == [4496, 499, 4] and sorted(np.concatenate(found)) == [*range(4999)]
    assert len(np.intersect1d(train // 5, validation // 5)) <= 32
    assert np.bincount(validation // 1250).tolist() == [124, 125, 125, 125]
    assert test.tolist() == [1059, 2361, 3735, 4980] != rows(seed=1)[2].tolist()
    chunks = split(reader, validation=0.1, test=0.001)["train"].chunks
    assert chunks.tolist() == np.unique(train // 350, return_index=True)[1].tolist()
    train, validation, _ = rows(gap=0)
    assert len(np.intersect1d(train // 5, validation // 5)) > 300


@pytest.mark.parametrize(
    ("name", "stored"), [("megatron.bin", False), ("a.arrow", False), ("a.parquet", True)]
)
def test_only_compressed_tokens_go_into_the_store(name, stored):
    reader = tokens(write(name), 16)
    with Loader(reader, 8, order=ByChunk() if stored else None) as loader:
        for batch in loader:
            for field, expected in reader.read(batch.indices).items():
                assert batch[field].is_contiguous() and batch[field].tolist() == expected.tolist()
        assert (loader.statistics().store is not None) == stored


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"workers": 0},
        {"skip_bad": 1},
        {"stages": [Stage(dict)]},
        {"store": DataStore},
        {"device": "meta"},
    ],
)
@pytest.mark.parametrize("length", [16, 2**15])
def test_a_loader_gives_wide_tensors_of_their_own_from_parts_of_any_type(length, options):
    size = 20 * length + 1
    runs = [np.arange(size).astype(kind) for kind in ("u1", "u8", ">i4", "u2")]
    runs[1] += 2**62
    for number, run in enumerate(runs):
        np.save(f"{number}.npy", run)
    parts = [tokens(f"{number}.npy", length) for number in range(4)]
    reader = concat(parts[0], subset(concat(*parts[1:]), first=59))
    rows = np.concatenate([sliding_window_view(x.astype(np.int64), length + 1)[::length] for x in runs])
    with Loader(reader, 6, **({"store": DataStore()} if "store" in options else options)) as loader:
        for batch in [loader.peek(), *loader]:
            assert list(batch) == ["samples", "labels"]
            for x in batch.values():
                assert (
                    x.dtype == torch.int64 and x.is_contiguous() and x.shape == (len(batch.indices), length)
                )
            if "device" not in options:
                assert np.array_equal(batch["samples"], rows[batch.indices, :-1])
                batch["samples"].fill_(-100)
                assert np.array_equal(batch["labels"], rows[batch.indices, 1:])


def test_tokens_join_with_rows_that_are_wide_already():
    np.save("a.npy", np.arange(41, dtype="u2"))
    rows = np.arange(40, 80).reshape(4, 10)
    reader = concat(tokens("a.npy", 10), {"samples": rows, "labels": rows + 1})
    assert next(iter(Loader(reader, 8, shuffle=False)))["labels"].ravel().tolist() == list(range(1, 81))


def test_ranks_read_each_row_once(tmp_path):
    program = """
        from headrace.stages import Loader, tokens
        loaders = [Loader(tokens(name, 16), 6) for name in ("megatron", "a.parquet")]
        report([[row for batch in loader for row in batch["labels"].tolist()] for loader in loaders])
    """
    write("megatron.bin"), write("a.parquet")
    expected = sorted(RUN[1 : (len(RUN) - 1) // 16 * 16 + 1].reshape(-1, 16).tolist())
    for first, second in zip(*reports(2, program, tmp_path), strict=True):
        assert sorted(first + second) == expected


def test_a_trillion_tokens_take_no_memory_for_each_row():
    for number in range(10):
        with Path(f"{number}.bin").open("wb") as file:
            file.seek(2 * 10**11 - 2048)
            file.write(np.arange(1024, dtype="<u2").tobytes())
    tracemalloc.start()
    try:
        reader = tokens(".", 1000, dtype="uint16")
        with Loader(split(concat(reader, reader), validation=0.1)["train"], 8) as loader:
            loader.seek(3, len(loader) - 2)
            assert next(iter(loader))["samples"].shape == (8, 1000)
        assert len(split(tokens(".", 10**5, dtype="uint16"), validation=0.1)["train"]) == 9 * 10**6
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    assert len(reader) == 10**9 - 1
    assert reader[9 * 10**8 - 1]["labels"].tolist() == [*range(25, 1024), 0]
