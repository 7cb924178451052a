import gzip
import json
import random
import re
import signal
import subprocess
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer

from headrace.scripts import main
from headrace.stages import tokens
from support import warm
from support.tokens import assert_packs

TEXTS = ["The heron waits.\nThe wren sings.", "Ein Käuzchen ruft", "owl " * 30, "The end\u2028of it"]
LINES = "".join(json.dumps({"id": "x", "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")


def write_tokenizer(special=("<s>", "</s>", "<|endoftext|>"), style="bytes", **settings):
    """As JSON, which all versions of the library read. Its merges are pairs and triples of the texts."""
    space = "Ġ" if style == "bytes" else "▁"
    text = re.sub("[^A-z.]", space, "".join(TEXTS))
    # The letters that stand for the 256 bytes.
    letters = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])
    merges = list(
        dict.fromkeys((text[at : at + n], text[at + n]) for n in (1, 2) for at in range(len(text) - n))
    )
    words = dict.fromkeys([*special, *letters, *text, *map("".join, merges)])
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    whole = {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": x, "special": True, **flags} for n, x in enumerate(special)],
        "model": {"type": "BPE", "vocab": {word: n for n, word in enumerate(words)}, "merges": merges},
    }
    if style == "bytes":
        whole["pre_tokenizer"] = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}
    else:  # As Llama 2's, which marks the start of a text and merges across spaces.
        replace = {"type": "Replace", "pattern": {"String": " "}, "content": space}
        steps = [{"type": "Prepend", "prepend": space}, replace]
        whole["normalizer"] = {"type": "Sequence", "normalizers": steps}
    Path("tokenizer.json").write_text(json.dumps(whole | settings))
    tokenizer = Tokenizer.from_file("tokenizer.json")
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def convert(data, *options):
    return main(["convert", data, "out", "--tokenizer", "tokenizer.json", *options])


def assert_wrote(tokenizer, texts=TEXTS, end=(2,)):
    expected = [[*tokenizer.encode(text).ids, *end] for text in texts]
    for length in (1, sum(map(len, expected)) - 1):
        assert_packs(tokens("out", length), expected, length)


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.jsonl", LINES.encode(), []),
        ("a.jsonl", ("\ufeff" + LINES + "\n").replace("\n", "\r\n").encode(), []),
        ("a.jsonl", (LINES + '{"text": ""}\n{"text": null}').encode(), []),
        ("a.jsonl", LINES.encode("utf-16"), ["--option", "encoding=utf-16"]),
        ("a.jsonl", LINES.replace('"text"', '"body"').encode(), ["--samples", "body"]),
        ("a.json.gz", gzip.compress(LINES[:50].encode()) + gzip.compress(LINES[50:].encode()), []),
        ("a.jsonl.zst", pa.compress(LINES.encode(), "zstd", asbytes=True), []),
    ],
    ids=["plain", "windows", "empty", "utf-16", "named", "gzip", "zstd"],
)
def test_json_lines_as_they_are_saved(name, content, options):
    tokenizer = write_tokenizer()
    Path(name).write_bytes(content)
    assert convert(name, *options) == 0
    assert_wrote(tokenizer)


def test_a_folder_is_taken_in_natural_order_and_a_plain_file_is_one_document(capsys):
    tokenizer = write_tokenizer()
    Path("data/deep").mkdir(parents=True)
    Path("data/2.txt").write_bytes(TEXTS[0].replace("\n", "\r\n").encode("utf-8-sig"))
    pq.write_table(pa.table({"content": [*TEXTS[1:3], None]}), "data/10.parquet", row_group_size=1)
    Path("data/deep/a.txt").write_text(TEXTS[3], "utf-8")
    Path("data/README.md").write_text("Birds.")
    assert convert("data") == 0
    assert_wrote(tokenizer)
    assert "Leaving out 1 files such as 'data/README.md'" in capsys.readouterr().out


def test_a_tokenizers_truncation_and_padding_are_switched_off():
    tokenizer = write_tokenizer()
    truncation = {"max_length": 4, "strategy": "LongestFirst", "direction": "Right", "stride": 0}
    padding = {
        "strategy": {"Fixed": 64},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "<s>",
    }
    assert len(write_tokenizer(truncation=truncation, padding=padding).encode("owl").ids) == 64
    Path("a.jsonl").write_text(LINES, "utf-8")
    assert convert("a.jsonl") == 0
    assert_wrote(tokenizer)


@pytest.mark.parametrize(
    ("special", "template", "options", "end"),
    [
        (["<s>", "</s>"], "<s> $A", [], [1]),
        (["<s>", "</s>"], "<s> $A </s>", [], []),
        (["<s>", "</s>"], "$A", ["--end-token", "<s>"], [0]),
        (["<s>", "</s>"], "$A", ["--end-token", ""], []),
        (["<s>", "<pad>"], "$A", [], []),
    ],
)
def test_each_document_ends_with_one_end_token(special, template, options, end):
    single = [
        {"Sequence": {"id": "A", "type_id": 0}}
        if part == "$A"
        else {"SpecialToken": {"id": part, "type_id": 0}}
        for part in template.split()
    ]
    pair = [{"Sequence": {"id": name, "type_id": 0}} for name in "AB"]
    named = {x: {"id": x, "ids": [n], "tokens": [x]} for n, x in enumerate(special)}
    processor = {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": named}
    tokenizer = write_tokenizer(special, post_processor=processor)
    Path("a.jsonl").write_text(LINES, "utf-8")
    assert convert("a.jsonl", *options) == 0
    assert_wrote(tokenizer, end=end)


def test_a_large_vocabulary_keeps_its_numbers():
    model = {
        "type": "WordLevel",
        "vocab": {str(n): n for n in range(2**16)} | {"owl": 2**16},
        "unk_token": "0",
    }
    write_tokenizer((), model=model, pre_tokenizer={"type": "Whitespace"})
    Path("a.txt").write_text("owl emu owl")
    assert convert("a.txt") == 0
    assert_packs(tokens("out", 2), [[2**16, 0, 2**16]], 2)


@pytest.mark.parametrize(
    ("style", "gaps"), [("bytes", [" ", "  ", "\n\n", " \n"]), ("marks", [" "]), ("marks", [""])]
)
def test_a_long_document_has_the_tokens_that_it_has_whole(style, gaps):
    tokenizer, rng, words = write_tokenizer(style=style), random.Random(0), " ".join(TEXTS).split()
    text = "".join(rng.choice(words) + rng.choice(gaps) for _ in range(60_000))
    Path("a.txt").write_text(text, "utf-8")
    Path("b.jsonl").write_text(LINES + json.dumps({"text": text}), "utf-8")
    assert convert("[ab].*") == 0
    assert_wrote(tokenizer, [text, *TEXTS, text])


@pytest.mark.long
def test_memory_does_not_grow_with_a_file():
    write_tokenizer()
    Path("a.txt").write_text("The heron waits. " * 2_000_000)
    tracemalloc.start()
    try:
        assert convert("a.txt") == 0
        assert tracemalloc.get_traced_memory()[1] < Path("a.txt").stat().st_size / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.jsonl", LINES.encode()[:-5], [], "in line 4, "),
        ("a.json", b'[\n{"text": "owl"}\n]', [], "Write one on each line"),
        ("a.jsonl", b'{"id": "a", "body": "owl"}', [], "no 'text', only ['id', 'body']"),
        ("a.jsonl", b'{"text": "owl"}\n{"title": "emu"}', [], "in line 2, the keys are ['title']"),
        ("a.jsonl", b'{"id": "a"}\n{"id": "b", "text": "emu"}', [], "but the text was in 'id'"),
        ("a.jsonl", b'{"text": ["owl"]}', [], "which is not text"),
        ("a.jsonl", b'{"text": "\\ud83d"}', [], "half a character"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-12], [], "'a.jsonl.gz' cannot be read"),
        ("a.parquet", b"PAR1 and no more", [], "'a.parquet' cannot be read"),
        ("a.txt", "Käuzchen".encode("cp1252"), [], "--option encoding="),
        ("a.txt", "owl".encode("utf-16-le"), [], "--option encoding="),
        ("a.txt", b"", [], "holds no text"),
        ("a.txt", LINES.encode(), [], "begins as JSON Lines"),
        ("a.csv", b"id,text\n1,owl\n", [], "taken whole as plain text"),
        ("a.txt", b"owl", ["--end-token", "<stop>"], "has no token '<stop>'"),
        ("a.txt", b"owl", ["--labels", "kind"], "--labels has no meaning"),
        ("a.txt", b"owl", ["--tokenizer", "gone.json"], "'gone.json' cannot be loaded"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_leaves_nothing(name, content, options, message, capsys):
    write_tokenizer()
    Path(name).write_bytes(content)
    assert convert(name, *options) == 1
    assert message in capsys.readouterr().err
    assert not list(Path().glob("out*"))


def test_a_folder_does_not_mix_training_and_test_text(capsys):
    write_tokenizer()
    for name in ("train.txt", "test.txt"):
        Path(name).write_text("owl")
    assert convert(".") == 1
    assert "named for ['test', 'train']" in capsys.readouterr().err


KILLED_WHILE_WRITING = """
import os, signal, sys
from headrace.scripts import main

def die(event, arguments):
    if event == "open" and str(arguments[0]) == "b.jsonl":
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(die)
main(["convert", "*.jsonl", "out", "--tokenizer", "tokenizer.json"])
"""


def test_a_killed_conversion_leaves_nothing_that_opens_and_can_be_run_again():
    tokenizer = write_tokenizer()
    for name in ("a.jsonl", "b.jsonl"):
        Path(name).write_text(LINES, "utf-8")
    assert subprocess.run([*warm.python(), "-c", KILLED_WHILE_WRITING]).returncode == -signal.SIGKILL
    (left,) = Path().glob("out*")
    assert left.name.startswith("out.partial-")
    with pytest.raises(ValueError, match="not an index"):
        tokens(left, 1, dtype="uint16")
    assert convert("*.jsonl") == 0
    assert_wrote(tokenizer, TEXTS * 2)
