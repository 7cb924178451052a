import csv
import gzip
import pickle
import re
import sys

import numpy as np
import pyarrow.csv
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy import nan
from numpy.testing import assert_equal

from headrace.stages import open_data

CLEAN = "kind,mass,count\nowl,1234.5,3\nemu,0.25,4\nowl,-7,5\n"
VALUES = {"kind": ["owl", "emu", "owl"], "mass": [1234.5, 0.25, -7], "count": [3, 4, 5]}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def table(tmp_path):
    def write_and_open(content, name="birds.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return open_data(tmp_path / name, **options)

    return write_and_open


def values(reader):
    columns = reader.read(range(len(reader)))
    return {name: column if isinstance(column, list) else column.tolist() for name, column in columns.items()}


SAME = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": GERMAN,
    "quoted decimal commas": CLEAN.replace("1234.5", '"1234,5"').replace("0.25", '"0,25"'),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "thousands points": GERMAN.replace("1234", "1.234"),
    "thousands spaces": GERMAN.replace("1234", "1\u00a0234"),
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "byte-order mark": "\ufeff" + CLEAN,
    "sep line": "\ufeffsep=;\r\n" + GERMAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "CR CR LF": CLEAN.replace("\n", "\r\r\n"),
    "no last newline": CLEAN.rstrip(),
    "blank rows": "\n" + GERMAN.replace("\nemu", "\n;;\n  \nemu") + ";;\n;;\n",
    "title": "Birds of 2024\n" + CLEAN,
    "title with a comma": "Birds, by mass\n\n" + GERMAN,
    "padded title": "Birds,,\nExported,2024-05-01,\n,,\n" + CLEAN,
    "comments": "# from the survey\n# second line\n" + CLEAN,
    "commented header": "# " + CLEAN,
    "totals": CLEAN + "Total,1227.75,12\n",
    "totals with no name": CLEAN + ",1227.75,12\n",
    "rounded totals in any language": CLEAN + "合計,1228,12\n",
    "totals and a note": GERMAN + ";;\nSumme;1.227,75;12\nSource: survey;;\n",
    "note set apart": CLEAN + "\nWeighed in May\nby two people\n",
    "empty columns after": CLEAN.replace("\n", ",,\n"),
    "empty columns after the data only": CLEAN.replace("\n", ",\n").replace("count,", "count"),
    "empty column before": re.sub("(?m)^(?=.)", ",", CLEAN),
    "spaces": CLEAN.replace(",", " , "),
    "padded with NUL": CLEAN.replace("emu", "emu\0\0"),
    "all quoted": re.sub("[^,\n]+", r'"\g<0>"', CLEAN).replace(",", ", "),
    "pandas' index": ",kind,mass,count\n0,owl,1234.5,3\n1,emu,0.25,4\n7,owl,-7,5\n",
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("variant", SAME)
def test_spreadsheet_variants_read_alike(table, variant):
    reader = table(SAME[variant], "birds.CSV.gz" if variant == "gzip" else "birds.csv")
    assert values(reader) == VALUES
    assert [reader.fields[name].dtype for name in ("mass", "count")] == [np.float64, np.int64]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("5,1;3\n4,9;2\n", {"0": [5.1, 4.9], "1": [3, 2]}),
        ("a;b;c\n" + "x.png;owl;2,5\n" * 6, {"a": ["x.png"] * 6, "b": ["owl"] * 6, "c": [2.5] * 6}),
        ("owl,3\nemu,1\n", {"0": ["owl", "emu"], "1": [3, 1]}),
        ("1,2,3\n4,5,6\n", {"0": [1, 4], "1": [2, 5], "2": [3, 6]}),
        ("9,,\n4,2,3\n7,1,5\n", {"0": [9, 4, 7], "1": [nan, 2, 1], "2": [nan, 3, 5]}),
        (",0,1\n0,2.5,3\n1,4.5,1\n", {"0": [2.5, 4.5], "1": [3, 1]}),
        ("a,a,,b\n1,2,3,4\n", {"a": [1], "a.1": [2], "2": [3], "b": [4]}),
        ("a,b,\n1,2,3\n6,5,4\n", {"a": [1, 6], "b": [2, 5], "2": [3, 4]}),
        ("Title,\na,b\nx,1\ny,\nz,\nw,\n", {"a": ["x", "y", "z", "w"], "b": [1, nan, nan, nan]}),
        ("\x85\na,b\n1,2\n\x1c,\v\n", {"a": [1], "b": [2]}),
        ("#,Na\n1,2\n", {"#": [1], "Na": [2]}),
        ("a,b\nNA,x\n1,NA\n,y\n?,z\n", {"a": [nan, 1, nan, nan], "b": ["x", "NA", "y", "z"]}),
        ("a,b\n1,TRUE\n2,false\n", {"a": [1, 2], "b": [True, False]}),
        ("a,b\n1e3,-Inf\n+2,.5\n", {"a": [1000, 2], "b": [-np.inf, 0.5]}),
        ("a,b\n9007199254740993,18446744073709551615\n", {"a": [2**53 + 1], "b": [2**64 - 1]}),
        ('a,b\n"1,234",0.5\n', {"a": [1234], "b": [0.5]}),
        ("a;b\n1,234;0,5\n", {"a": [1.234], "b": [0.5]}),
        ("a;b\n1.234;2.000,5\n", {"a": [1234], "b": [2000.5]}),
        ('a,b\n"x\n\n""y""",1\nz;w,2\n', {"a": ['x\n\n"y"', "z;w"], "b": [1, 2]}),
        ('a\n"x\n\ny"\nz\n', {"a": ["x\n\ny", "z"]}),
        ("a,b\ncafe\u0301,1\n", {"a": ["caf\u00e9"], "b": [1]}),
        ("a,b\nnull,1\nNA,2\n007,3\nhi,4\n", {"a": ["null", "NA", "007", "hi"], "b": [1, 2, 3, 4]}),
        ("a,b\nadd,0\ncut,1\nmax,0\nmean,1\n", {"a": ["add", "cut", "max", "mean"], "b": [0, 1, 0, 1]}),
        ("a,b\nUp,8.2\nHeat,8.3\nMean Girls,7\n", {"a": ["Up", "Heat", "Mean Girls"], "b": [8.2, 8.3, 7]}),
        ("a,b\ntotal,1\npart,5\ntotal,2\n", {"a": ["total", "part", "total"], "b": [1, 5, 2]}),
    ],
)
def test_small_tables(table, content, expected):
    assert_equal(values(table(content)), expected)


@pytest.mark.parametrize(
    ("content", "message", "option", "expected"),
    [
        ('a,b\n"1,234",5\n', "line 2.*'a'.*'1,234'.*1.234 or 1234", {"decimal": "."}, {"a": [1234]}),
        ("a\tb\n1,234\t5\n", "'1,234'", {"decimal": ","}, {"a": [1.234]}),
        ("a;b\n1.234;0,5\n", "line 2.*'1.234'", {"decimal": ","}, {"a": [1234]}),
        ("a;b\n0,5;1\n1.234;2\n", "line 3.*'1.234'", {"decimal": ","}, {"a": [0.5, 1234]}),
        ("a;b\n1.234;5\n", "'1.234'", {"decimal": "."}, {"a": [1.234]}),
        ("a\n1,5\n2,5\n", "line 1.*one cell", {"decimal": ","}, {"a": [1.5, 2.5]}),
        ("land,2019,2020\nx,5,3\ny,7,1\n", "line 1.*header or data", {"header": True}, {"2019": [5, 7]}),
        ("land,2019\nx,5\ny,7\n", "header or data", {"header": True}, {"2019": [5, 7]}),
        ("0,1,2\n.5,.1,.7\n", "header or data", {"header": True}, {"1": [0.1]}),
        ("400,450\n.5,.7\n", "header or data", {"header": True}, {"450": [0.7]}),
        (
            "good,pos\nbad,neg\nfine,pos\n",
            "header or data",
            {"header": False},
            {"0": ["good", "bad", "fine"]},
        ),
        ("Birds\n5,1,2\n9,4,4\n", "line 1.*title", {"skip_lines": [1]}, {"0": [5, 9]}),
        ("T\na,b\ng,cm\n1,2\n3,4\n", "line 3.*'g'", {"skip_lines": [1, 3]}, {"a": [1, 3]}),
        ("a,b\n1,2\nabout 3,4\n5,6\n", r"row 2 \(line 3\), column 'a'", {"text": ["a"]}, {"b": [2, 4, 6]}),
        ("a,b\n-,1\n-,2\n-,3\n7,NA\n", "'-'", {"missing": ["-", "NA"]}, {"a": [nan, nan, nan, 7]}),
        ("a,b\n5%,1\n6%,2\n", "'5%'.*unit", {"text": ["a"]}, {"a": ["5%", "6%"]}),
        ("a,b\n9007199254740993,1\n,2\n", "lose digits", {"text": ["a"]}, {"a": ["9007199254740993", ""]}),
        ("a,b\n" + "9" * 30 + ",1\n", "lose digits", {"text": ["a"]}, {"a": ["9" * 30]}),
        (CLEAN + "Average,409.25,4\n", "line 5.*summary", {"skip_lines": [5]}, VALUES),
        (CLEAN + "tit,409.25,4\n", "line 5.*means", {"skip_lines": []}, {"count": [3, 4, 5, 4]}),
        (CLEAN + "Total,,12\n", "line 5.*sums", {"skip_lines": [5]}, VALUES),
        (CLEAN + "Total,1227.75,4\n", "line 5.*sums", {"skip_lines": [5]}, VALUES),
        (CLEAN + "Source: survey\n", "line 5.*note", {"skip_lines": [5]}, VALUES),
        ("a,b\nx,2\ny,3\nz,4\n合計,9\n", "line 5.*sums", {"skip_lines": [5]}, {"b": [2, 3, 4]}),
        (CLEAN + "Weighed in May,,\n", "line 5.*note", {"skip_lines": [5]}, VALUES),
        (CLEAN + "emu,1", "line 5.*2 cell", {"skip_lines": [5]}, VALUES),
        (CLEAN + "emu,1,5,6\n", "line 5.*4 cell", {"skip_lines": [5]}, VALUES),
        ("a\n1\n\n2\n", "line 3.*blank", {"skip_lines": [3]}, {"a": [1, 2]}),
        ('a\tb\n"x\t1\ny\t2\n', "line 2.*quoted", {"quotes": False}, {"a": ['"x', "y"]}),
        ("a,b\n1,2\nx,4\n", "line 3.*mostly numbers", {"text": ["a"]}, {"a": ["1", "x"]}),
        ("a b\n63 24\n522 151\n", "spaces", {"delimiter": " "}, {"b": [24, 151]}),
        ("a b\n1.5  2\n", "spaces", {"delimiter": " "}, {"a": [1.5], "b": [2]}),
        ("a,b\né,1\n".encode("cp1252"), "line 2.*not utf-8", {"encoding": "cp1252"}, {"a": ["é"]}),
        (CLEAN.encode("utf-16"), "not utf-8", {"encoding": "utf-16"}, VALUES),
        (CLEAN.encode("utf-16-le"), "NUL", {"encoding": "utf-16-le"}, VALUES),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(table, content, message, option, expected):
    with pytest.raises(ValueError, match=message) as caught:
        table(content)
    ((name, value),) = option.items()
    assert f"{name}={value!r}" in str(caught.value)
    found = values(table(content, **option))
    assert_equal({name: found[name] for name in expected}, expected)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,b\n", {}, "no rows of data"),
        ("\n,,\n", {}, "no rows of data"),
        ("a;b\n1.5;1\n2,5;2\n3,5;2\n", {}, "line 2.*mixes decimal"),
        ("a;b\n1.5;1\n", {"decimal": ","}, "no number under"),
        ("a,b\n" + "1,2\n" * 500 + "\x1b[0m,2\n1,2\n", {}, r"row 501 \(line 502\).*\\x1b"),
        ("a,b\n" + "1,2\n" * 500 + "500,1000\n", {}, "line 502.*sums"),
        ("a,b\n1,2\n\nx,y,z\n3,4,5\n6,7,8\n", {}, "line 4.*another table"),
        ("a,b\n" + '1,"x"\n' * 500 + '2,"y\n3,z\n', {}, "line 502.*quoted"),
        (CLEAN + CLEAN, {}, "line 5.*'mass'"),
        (gzip.compress(CLEAN.encode())[:-9], {}, "cut off"),
        (b"PK\x03\x04\xff", {}, "workbook"),
        (CLEAN, {"header": 0}, "True.*or False"),
        (CLEAN, {"skip_lines": 2}, "list of line numbers"),
        (CLEAN, {"skip_lines": [0]}, "run from 1"),
        (CLEAN, {"skip_lines": [9]}, "run from 1 to 4"),
        (CLEAN, {"missing": "NA"}, "list of strings"),
        (CLEAN, {"text": ["weight"]}, "'weight'.*'mass'"),
        (CLEAN, {"delimiter": "tab"}, "one character"),
        (CLEAN, {"classes": ["owl"]}, "nothing to number"),
        (CLEAN, {"fields": {"labels": "kind"}, "classes": ["owl"]}, r"'emu' in row 2 \(line 3\)"),
        (CLEAN.replace("emu", "NA"), {"fields": {"labels": "kind"}}, r"label in row 2 \(line 3\)"),
        (CLEAN.replace(",4", ","), {"fields": {"labels": "count"}}, r"label in row 2 \(line 3\)"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else None,
)
def test_refusals(table, content, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        table(content, **options)


@pytest.mark.parametrize(
    ("late", "expected"),
    [
        ("2.5,0.5,x", [2.5, 0.5, "x"]),
        (" 2 , NA , x ", [2, nan, "x"]),
        ('2,"1,234.5","x\n""y"', [2, 1234.5, 'x\n"y']),
        ("2,0.5,x,,\n\n , ,", [2, 0.5, "x"]),
        ("18446744073709551615,0.5,x", [2**64 - 1, 0.5, "x"]),
    ],
)
def test_a_row_that_differs_far_down_a_large_file(table, late, expected):
    body = f"1,0.25,{'w' * 100}\n" * 25_000
    reader = table(f"a,b,c\n{body}{late}\n{body}1,,w\n")
    assert_equal(list(reader[25_000].values()), expected)
    assert (len(reader), reader[25_001]["b"]) == (50_002, 0.25)
    if "NA" not in late:
        line = 50_003 + late.count("\n")
        assert reader.first_missing().startswith(f"row 50002 (line {line})")


@pytest.mark.parametrize("before", [0, 25_000])
@pytest.mark.parametrize("cell", ["007", " 007 ", '"007"'])
def test_leading_zeros_are_those_of_a_number_unless_text_is_asked_for(table, before, cell):
    text = "zip,n,note\n" + f"12,1,{'w' * 100}\n" * before + f"{cell},2,x\n90210,1,y\n"
    assert table(text).read([before, before + 1])["zip"].tolist() == [7, 90210]
    assert table(text, text=["zip"]).read([before, before + 1])["zip"] == ["007", "90210"]


def test_a_hexadecimal_number_far_down_is_a_word(table):
    with pytest.raises(ValueError, match=r"line 502.*'0x1F'"):
        table("a,b\n" + "1,x\n" * 500 + "0x1F,x\n")


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_many_blocks_read_as_pyarrow_reads_them(table, tmp_path, end):
    rng, count = np.random.default_rng(0), 30_000
    rows = [
        [
            f"img/{n}é.png",
            rng.integers(-99, 99),
            round(rng.normal(), 3),
            rng.choice(["owl", "a, b"]),
            "w" * 200,
        ]
        for n in range(count)
    ]
    # This cell spans the end of the first block.
    rows[8500][4] = "a,bc\n" * 25_000
    with (tmp_path / "all.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator=end).writerows([["path", "n", "x", "kind", "note"], *rows])
    whole = pyarrow.csv.ParseOptions(newlines_in_values=True)
    expected = pyarrow.csv.read_csv(tmp_path / "all.csv", parse_options=whole).to_pydict()
    expected["note"] = [note.strip() for note in expected["note"]]
    reader = open_data(tmp_path / "all.csv")
    assert values(pickle.loads(pickle.dumps(reader))) == expected
    assert reader.locate(count - 1).startswith(f"row {count} (line {count + 25_001})")
    del expected["path"][-2]
    assert values(open_data(tmp_path / "all.csv", skip_lines=[count + 25_000]))["path"] == expected["path"]


@pytest.mark.parametrize("form", ["item_{}", "n{:06}"])
def test_distinct_texts_are_kept_in_one_buffer_and_may_be_labels(table, form):
    names = [form.format(n) for n in range(50_000)]
    text = "name,n\n" + "".join(f" {name},1\n" for name in names)
    table(CLEAN)  # for the imports
    before = sys.getallocatedblocks()
    reader = table(text)
    assert sys.getallocatedblocks() - before < len(names) / 5
    assert values(reader)["name"] == names
    assert table(text, fields={"labels": "name"}, text=["name"]).fields["labels"].classes == tuple(
        sorted(names)
    )
    with pytest.raises(ValueError, match="label in row 50001"):
        table(text + ",1\n", fields={"labels": "name"})


def test_a_number_may_mark_gaps(table):
    assert_equal(values(table("a,b\n1,0.5\n-999,-999\n", missing=["-999"])), {"a": [1, nan], "b": [0.5, nan]})


def test_packing_and_classes(table):
    reader = table(CLEAN, fields={"samples": ["count", "mass"], "labels": "kind"})
    assert reader.slice_points("samples") == [0, 1, 2]
    assert reader.fields["labels"].classes == ("emu", "owl")
    expected = {"samples": [[3, 1234.5], [4, 0.25], [5, -7]], "labels": [1, 0, 1]}
    assert values(reader) == values(pickle.loads(pickle.dumps(reader))) == expected


def test_given_classes_number_the_labels_even_if_they_look_like_numbers(table):
    reader = table("x,y\n1,2\n5,4\n", fields={"labels": "y"}, classes=["more", "4", "2"])
    assert values(reader) == {"labels": [2, 1]}
    assert reader.fields["labels"].classes == ("more", "4", "2")


def test_a_class_may_be_called_na(table):
    reader = table("x,y\n1,NA\n5,EU\n", fields={"labels": "y"}, missing=[])
    assert reader.fields["labels"].classes == ("EU", "NA")


def test_the_log_names_dropped_rows_and_classes_that_look_alike(table, caplog):
    table(CLEAN.replace("owl,-", "Owl,-") + "Total,1227.75,12\n", fields={"labels": "kind"})
    assert "line 5" in caplog.text
    assert "'Owl' and 'owl'" in caplog.text


def test_unused_columns_are_not_judged(table):
    assert values(table("a,b\n1,2\nx,4\n5,6\n", fields={"y": "b"})) == {"y": [2, 4, 6]}


def test_the_place_of_a_missing_value_counts_lines_as_an_editor_does(table):
    reader = table(
        'Title\na,b,c\n"x\ny",1,2\n\nz,3,\nw,NA,4\n', fields={"samples": ["b", "c"], "b": "b", "a": "a"}
    )
    assert reader.first_missing().startswith("row 2 (line 6), column 'c' of")
    assert reader.first_missing("b").startswith("row 3 (line 7), column 'b' of")
    assert reader.first_missing("a") is None


@given(
    st.lists(st.tuples(st.floats(allow_nan=False), st.integers(-(2**63), 2**63 - 1)), min_size=1, max_size=3),
    st.sampled_from([",.", ";,", "\t.", "\t,", ",,"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_numbers_come_back_exactly(tmp_path_factory, rows, marks, quoting):
    path = tmp_path_factory.getbasetemp() / "numbers.csv"
    rows = [(0.5, 0), *rows]
    with path.open("w", newline="") as file:
        cells = [(repr(real).replace(".", marks[1]), whole) for real, whole in rows]
        csv.writer(file, delimiter=marks[0], quoting=quoting).writerows([("x", "n"), *cells])
    assert list(zip(*values(open_data(path, skip_lines=[])).values(), strict=True)) == rows


def test_files_from_other_programs_read_as_pyarrow_reads_them(shared):
    paths = sorted((shared / "formats").rglob("*.csv"))
    assert len(paths) >= 5
    for path in paths:
        parsing = pyarrow.csv.ParseOptions(delimiter=";" if "wine" in path.name else ",")
        dates_as_text = pyarrow.csv.ConvertOptions(column_types={"Date Egg": "string"})
        expected = pyarrow.csv.read_csv(
            path, parse_options=parsing, convert_options=dates_as_text
        ).to_pydict()
        assert_equal(
            values(open_data(path)),
            {name: [nan if cell is None else cell for cell in cells] for name, cells in expected.items()},
        )


def test_without_pyarrow_the_error_gives_the_install_command(table, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install.*\[tables\]"):
        table(CLEAN)


def test_a_file_that_is_open_is_parsed_again_only_if_something_differs(table, caplog):
    text = "a,b,b\n1,2,3\n4,5,9\n"  # Each parse warns of the repeated name.
    readers = [table(text), table(text, fields={"x": ["b", "a"]}), table(text, fields={"x": "a"})]
    assert [values(reader)["x"] for reader in readers[1:]] == [[[2, 1], [5, 4]], [1, 4]]
    assert caplog.text.count("repeats the name") == 1
    assert values(table(text, fields={"x": "b.1"})) == {"x": [3, 9]}
    assert values(table(text, fields={"x": "a"}, text=["a"])) == {"x": ["1", "4"]}
    readers.append(table(text, fields={"x": "a"}))
    assert values(table(text, fields={"labels": "a"}, classes=["4", "1"])) == {"labels": [1, 0]}
    assert values(table(text.replace("1", "7"), fields={"x": "a"})) == {"x": [7, 4]}


@pytest.mark.parametrize("name", ["numbers.txt", "numbers.dat", "numbers.txt.gz"])
def test_numpys_own_text_files_are_read_with_spaces(name, tmp_path):
    np.savetxt(tmp_path / name, [[1.5, -2], [0.25, 7]], header="x y")
    with pytest.raises(ValueError, match="delimiter=' '"):
        open_data(tmp_path / name)
    assert values(open_data(tmp_path / name, delimiter=" ")) == {"x": [1.5, 0.25], "y": [-2, 7]}


def test_spaces_between_numbers_and_a_label_do_not_make_one_column_of_text(table):
    with pytest.raises(ValueError, match="delimiter=' '"):
        table("x y kind\n1.5 2 owl\n3.5 7 emu\n", "birds.txt")


def test_row_names_without_a_place_in_the_header_are_named_as_the_cause(table):
    text = '"a"\t"b"\n"1"\t5.1\t3\n"2"\t4.2\t7\n"3"\t1.2\t9\n'
    with pytest.raises(ValueError, match=r"one cell more than the header.*write\.table.*at the start"):
        table(text)
    assert values(table(f"\t{text}")) == {"a": [5.1, 4.2, 1.2], "b": [3, 7, 9]}


@pytest.mark.parametrize("names", ["012", "pqr"])
def test_numbers_as_names_beside_an_unnamed_index_are_not_taken_for_a_sample(names, table):
    text = ",0.5,1.5,4.0\n{},0.1,2.5,0.7\n{},0.3,0.2,0.9\n{},1.7,0.4,0.6\n".format(*names)
    with pytest.raises(ValueError, match=r"first cell is empty.*header=True"):
        table(text)
    assert values(table(text, header=True))["1.5"] == [2.5, 0.2, 0.4]


def test_the_index_of_concatenated_frames_is_no_field(table):
    assert values(table(",a\n0,5\n1,7\n0,9\n1,2\n")) == {"a": [5, 7, 9, 2]}
