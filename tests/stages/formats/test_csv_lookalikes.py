"""Tables that look like something else: subtotals like samples, decimal commas and spaces like columns."""

import re

import numpy as np
import pytest

from headrace.stages import open_data


@pytest.fixture
def table(tmp_path):
    def read(text, **options):
        (tmp_path / "table.csv").write_text(text)
        reader = open_data(tmp_path / "table.csv", **options)
        return {name: list(column) for name, column in reader.read(range(len(reader))).items()}

    return read


SALES = "region,year,sales\nEast,2023,1.5\nEast,2024,2\n{},3.5\nWest,2023,4\nWest,2024,0.25\n{},4.25\n"
CLEAN = {"region": ["East", "East", "West", "West"], "year": [2023, 2024] * 2, "sales": [1.5, 2, 4, 0.25]}


@pytest.mark.parametrize("end", ["", "Grand Total,,7.75\n", "Total,,7.75\n\nSource: a survey\n"])
@pytest.mark.parametrize("labels", [("Subtotal,",) * 2, ("East Total,", "West Total,"), (",",) * 2])
@pytest.mark.parametrize("german", [False, True])
def test_subtotals_are_left_out(labels, end, german, table, caplog):
    text = SALES.format(*labels) + end
    assert table(text.replace(",", ";").replace(".", ",") if german else text) == CLEAN
    assert re.search(r"subtotals, starting with line 4", caplog.text)


def test_a_subtotal_of_subtotals_is_left_out(table):
    more = "North Total,,7.75\nSouth,2023,1\nSouth Total,,1\n"
    assert table(SALES.format("East Total,", "West Total,") + more)["sales"] == [1.5, 2, 4, 0.25, 1]


@pytest.mark.parametrize("label", ["Total,2024", "North,2024"])
def test_sums_that_may_be_samples_are_an_error_whose_options_work(label, table):
    text = SALES.format(label, label)
    with pytest.raises(ValueError, match=r"line 4 .* subtotal.*skip_lines=\[4, 7\].*skip_lines=\[\]"):
        table(text)
    assert table(text, skip_lines=[4, 7]) == CLEAN
    assert len(table(text, skip_lines=[])["sales"]) == 6


@pytest.mark.parametrize("name", ["Total", "Total Recall", "subtotal", ""])
def test_a_name_alone_makes_no_subtotal(name, table):
    assert table(f"a,b\nx,1\ny,2\n{name},7\nz,4\n{name},9\nw,5\n")["b"] == [1, 2, 7, 4, 9, 5]


@pytest.mark.parametrize(
    "numbers",
    [["1,5", "2,05", "3,25"], ["1,5", "-0,5"], ["1,5", "2", "3,5"], ["1,5", "2,7"], ["1,50"]],
)
def test_decimal_commas_in_a_lone_column_are_not_taken_for_two(numbers, table):
    with pytest.raises(ValueError, match="decimal=','"):
        table("\n".join(numbers))
    assert table("\n".join(numbers), decimal=",") == {"0": [float(x.replace(",", ".")) for x in numbers]}


def test_two_columns_of_whole_numbers_with_no_header_need_a_sign_that_they_are_two(table):
    with pytest.raises(ValueError, match="delimiter=','"):
        table("1,5\n2,7\n")
    assert table("1,5\n2,7\n", delimiter=",") == table("1, 5\n2, 7\n") == {"0": [1, 2], "1": [5, 7]}
    assert table("a,b\n1,5\n")["b"] == table("# a,b\n1,5\n")["b"] == table("1.5,5\n")["1"] == [5]


@pytest.mark.parametrize(
    "text",
    [
        "name kind mass\nowl bird 3.5\ncat mammal NA\nemu bird 40\n",
        'name kind mass\nowl "big bird" 3.5\ncat mammal 4\n',
        "a/1.jpg 0\nb/2.jpg 1\nb/3.jpg 2\n",
        "name  kind\nowl   bird\ncat   mammal\n",
    ],
)
def test_words_between_spaces_are_not_taken_for_one_column(text, table):
    with pytest.raises(ValueError, match=r"delimiter=' '|header=True"):
        table(text)
    with pytest.raises(ValueError, match="delimiter=' '"):
        table(text, header=True)
    assert len(table(text, header=True, delimiter=" ")) > 1
    assert len(table(text, header=True, delimiter=",")) == 1


@pytest.mark.parametrize(
    "lines",
    [
        ["room", "Room 12", "Hall 13"],
        ["room name", "Room 12", "Room 13"],
        ["full name", "Ada King", "Mary Ross"],
        ["the text", "it cost 5", "not at all good"],
    ],
)
def test_a_lone_column_of_text_stays_one(lines, table):
    assert table("\n".join(lines)) == {lines[0]: lines[1:]}


def test_the_option_for_doubtful_subtotals_leaves_out_the_grand_total_too(table):
    with pytest.raises(ValueError, match=r"skip_lines=\[4, 7, 8\]"):
        table(SALES.format("All,2024", "All,2024") + "Total,,7.75\n")


@pytest.mark.parametrize("seed", [1, 2])
def test_small_counts_beside_a_column_with_blanks_are_no_subtotals(seed, table):
    rng = np.random.default_rng(seed)
    lines = [
        ",".join([*map(str, counts), "" if rng.random() < 0.5 else rng.choice(["red", "blue"])])
        for counts in rng.poisson(0.3, (40, 15))
    ]
    assert len(table("\n".join([",".join("abcdefghijklmnop"), *lines]))["a"]) == 40


KINDS = {
    "counts": lambda rng, shape: rng.poisson(2, shape),
    "signs": lambda rng, shape: rng.choice([-1, 1], shape),
    "around zero": lambda rng, shape: rng.integers(-50, 50, shape),
    "round prices": lambda rng, shape: rng.integers(1, 9, shape) * 500,
    "measured": lambda rng, shape: rng.normal(size=shape).round(2),
    "steps": lambda rng, shape: np.outer(np.arange(shape[0]), rng.random(shape[1])).round(4),
    "constant": lambda rng, shape: np.full(shape, 7.5),
}


def as_text(rows):
    return "a,b,c,d\n" + "".join(f"{','.join(map(str, row))}\n" for row in rows)


@pytest.mark.parametrize("kind", KINDS)
def test_ordinary_numbers_lose_no_row(kind, table):
    rng = np.random.default_rng(0)
    for count in (5, 8, 13, 30, 100, 300):
        assert len(table(as_text(KINDS[kind](rng, (count, 4))), header=True)["a"]) == count


@pytest.mark.parametrize(("groups", "size"), [(1, 6), (1, 12_000), (3, 5), (30, 400)])
def test_sums_need_no_name(groups, size, table):
    data = np.random.default_rng(0).integers(1, 5000, (groups, size, 4))
    rows = [row for group in data for row in (*group, group.sum(0))] + [data.sum((0, 1))] * (groups > 1)
    assert table(as_text(rows))["c"] == data[..., 2].ravel().tolist()


@pytest.mark.parametrize("marks", [".,", ",."])
def test_subtotals_add_up_every_spelling(marks, table):
    text = (
        "name;sales\na;1,250\nb;2,000.5\nc;NA\nd;+1\ne;-2.5e1\nSubtotal;3,226.5\nf;1.5\ng;2\nSubtotal;3.5\n"
    )
    assert table(text.translate(str.maketrans(".,", marks)))["name"] == list("abcdefg")


@pytest.mark.parametrize(
    ("rows", "lines"),
    [
        ("E,1 E,3 E_Average,2 W,4 W,6 W_Average,5 N,4", [4, 7]),
        ("Total_East,3 a,1 b,2 Total_West,9 c,4 d,5", [2, 5]),
        ("E,7 E_Total,7 W,4 W_Total,4 N,3", [3, 5]),
        ("E,1 E,2 W,4 Total,9", [5]),
        ("E,1 E,2 Subtotal,4 W,4", [4]),
    ],
)
def test_summaries_that_cannot_be_checked_are_named_in_the_log(rows, lines, table, caplog):
    text = "\n".join(["region,sales", *rows.split()]).replace("_", " ")
    assert len(table(text, skip_lines=[])["sales"]) == len(rows.split())
    assert not caplog.text
    assert len(table(text)["sales"]) == len(rows.split())
    assert f"skip_lines={lines} to leave them out" in caplog.text


@pytest.mark.parametrize("top", ["450,532,650", "0.05,0.5,0.95", "10,20,50", "12.1,12.2,12.3"])
def test_a_header_of_numbers_unlike_the_data_is_not_taken_for_a_sample(top, table):
    body = "12,18,23\n17,13,21\n14,16,19\n15,20,18\n"
    with pytest.raises(ValueError, match="header=True"):
        table(f"{top}\n{body}")
    assert list(table(f"{top}\n{body}", header=True)) == top.split(",")
    assert table(f"11,19,25\n{body}")["0"] == [11, 12, 17, 14, 15]


def test_words_between_spaces_with_a_longer_row_are_named_in_the_log(table, caplog):
    assert len(table("name city age\nAnn Paris 3\nBob New York 4\nCy Oslo 5\nDi Rome 6\n")) == 1
    assert "delimiter=' '" in caplog.text


def test_the_sums_of_two_rows_in_every_column_may_be_a_total(tmp_path):
    (path := tmp_path / "two.csv").write_text("n,a,b\nx,1.5,2.25\ny,3.25,1.5\nz,4.75,3.75\n")
    with pytest.raises(ValueError, match="may be a total"):
        open_data(path)
