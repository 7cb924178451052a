"""`headrace report`, on folders with known figures."""

import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from headrace.scripts import main
from support import run_folders as folders
from support.run_folders import ADVICE, interval, results, stage, write_run


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = ElementTree.TreeBuilder()
        self.handle_data, self.handle_endtag = self.tree.data, self.tree.end

    def handle_starttag(self, tag, attrs):
        if tag != "meta":
            self.tree.start(tag, dict(attrs))


def report(folder):
    assert main(["report", str(folder)]) == 0
    parser = Parser()
    parser.feed((folder / "report.html").read_text(encoding="utf-8"))
    return parser.tree.close()


def words(element):
    return " ".join(" ".join(element.itertext()).split())


def chart(page, caption):
    (figure,) = [figure for figure in page.iter("figure") if figure.findtext("figcaption") == caption]
    return figure


def shape(figure, label):
    return next(path.get("d") for path in figure.iter("path") if path.findtext("title") == label)


def values(figure, label):
    """A line's stretches, read back against the labels of the vertical axis."""
    ticks = [(float(t.get("y")), float(t.text)) for t in figure.iter("text") if t.get("text-anchor") == "end"]
    (y0, low), (y1, high) = ticks[0], ticks[-1]
    return [
        [round(low + (float(at.split()[1]) - y0) / (y1 - y0) * (high - low), 1) for at in stretch.split("L")]
        for stretch in shape(figure, label).split("M")[1:]
    ]


def test_the_verdict_is_on_top_and_the_figures_follow(tmp_path, capsys):
    page = report(write_run(tmp_path))
    assert capsys.readouterr().out == f"Wrote {tmp_path / 'report.html'}\n"
    assert [heading.text for heading in page.iter("h2")] == ["Verdict", "Loss and metrics", "Stages"]
    assert ADVICE in words(page)
    assert "read (limit) 640 90% 0% 10% 4 2.5 MB 50% 20 ms 50 ms" in words(page)
    assert values(chart(page, "loss"), "train: 0.5") == [[2.0, 1.0, 0.5]]
    assert values(chart(page, "loss"), "validation: 0.75")[0][:2] == [3.0, 1.5]
    assert values(chart(page, "Samples per second"), "read")[0] == pytest.approx([640] * 4, abs=1)


def test_shares_are_stacked_over_time(tmp_path):
    lines = [interval(stages={"read": stage(*shares)}) for shares in [(1, 0, 0), (0.5, 0.5, 0)]]
    figure = chart(report(write_run(tmp_path, stages=lines)), "read: use of time")
    assert shape(figure, "busy") == "M48 164V10H187V164zM187 164V87H326V164z"
    assert shape(figure, "starved") == "M187 87V10H326V87z"


def test_null_is_a_gap(tmp_path):
    page = report(write_run(tmp_path, results([4.0, 3.0, None, 2.0, 1.0], never=None)))
    assert values(chart(page, "loss"), "train: 1") == [[4.0, 3.0], [2.0, 1.0]]
    assert "No finite values." in words(chart(page, "never"))


def test_steps_that_a_resumed_job_repeats_are_drawn_once(tmp_path):
    lines = [
        interval(step, values={"loss": loss}) for step, loss in [(10, 4), (20, 9), (30, 9), (20, 3), (30, 2)]
    ]
    assert values(chart(report(write_run(tmp_path, [], lines)), "loss"), "train, by interval: 2") == [
        [4, 3, 2]
    ]


@pytest.mark.parametrize(
    "losses", [[0.0], [5e-324, 0.0], [1.0, 1.0 + 1e-15], [-1e289, 1e289], [1e-9, 1e38], [-3.0]]
)
def test_extreme_values_stay_inside_the_chart(tmp_path, losses):
    svg = next(report(write_run(tmp_path, results(losses))).iter("figure")).find("svg")
    heights = [
        float(y) for path in svg.iter("path") for y in re.findall(r"[ML]\S+ ([^A-Za-z]+)", path.get("d"))
    ]
    assert heights and all(10 <= y <= 164 for y in heights)


def test_each_model_has_its_own_curves_and_stages(tmp_path):
    metrics = results([2.0, 1.0], model="critic") + results([4.0, 3.0], model="artist")
    page = report(write_run(tmp_path, metrics, [interval(model="critic"), interval(model="artist")]))
    assert values(chart(page, "critic: loss"), "train: 1") == [[2.0, 1.0]]
    assert values(chart(page, "artist: loss"), "train: 3") == [[4.0, 3.0]]
    assert "Stages (critic)" in words(page) and "Stages (artist)" in words(page)


def test_a_tournament_has_a_line_per_trainer(tmp_path):
    figure = chart(report(folders.write_tournament(tmp_path, 9, best=8)), "loss, train")
    assert values(figure, "trainer 8 (best)") == [[3.0, 0.1]]
    assert values(figure, "trainer 0") == values(figure, "others") == [[3.0, 1.0]]


def test_a_thousand_ranks_show_their_straggler(tmp_path):
    page = report(folders.write_ranks(tmp_path, 1000, slow=617))
    assert "limited by 617 (straggler) 640 70% 1%" in words(page)
    assert "V56.2H" in shape(chart(page, "What each rank waits for"), "data")
    assert (tmp_path / "report.html").stat().st_size < 50_000


def test_a_long_run_gives_a_small_page_that_keeps_spikes_and_gaps(tmp_path):
    losses = [1.0] * 5000
    losses[1234], losses[4321] = 9.0, None
    page = report(write_run(tmp_path, results(losses), [interval(step) for step in range(2000)]))
    before, after = values(chart(page, "loss"), "train: 1")
    assert (max(before), max(after)) == (9.0, 1.0)
    assert (tmp_path / "report.html").stat().st_size < 80_000


def test_a_rotated_log_is_shown_from_its_oldest_line_and_the_epochs_from_the_start(tmp_path):
    old, new = (
        [interval(step, values={"loss": 1.0}) for step in steps] for steps in ([250, 260], [270, 280])
    )
    folders.write_lines(write_run(tmp_path, stages=new) / "stages.1.jsonl", old)
    page = report(tmp_path)
    assert "Over 40 s" in words(page)
    assert "stages.jsonl is rotated: the intervals that are shown begin at step 250." in words(page)
    assert values(chart(page, "loss"), "train: 0.5") == [[2.0, 1.0, 0.5]]
    assert values(chart(page, "loss"), "train, by interval: 1") == [[1.0] * 4]


def test_names_stay_text_and_the_page_needs_nothing_else(tmp_path):
    name = '"></title><script src=x>&lt;'
    page = report(folders.write_named(tmp_path / "<img src=x>", name + "\x1b\ud800"))
    assert page.findtext("body/main/h1") == "<img src=x>"
    assert page.findtext(".//pre") == name + r"\x1b\ud800"
    assert not {"script", "img", "link"} & {element.tag for element in page.iter()}
    assert not {"src", "href"} & {key for element in page.iter() for key in element.attrib}


def test_damage_is_told_on_the_page_and_in_the_terminal(tmp_path, capsys):
    (write_run(tmp_path) / "stages.jsonl").write_text("time,rank\n1,0\n")
    note = "stages.jsonl line 1 and 1 more are left out"
    assert note in words(report(tmp_path))
    assert note in capsys.readouterr().err


def test_a_folder_without_logs_is_refused(tmp_path, capsys):
    write_run(tmp_path / "sky")
    assert main(["report", str(tmp_path)]) == 1
    assert re.search("no readable logs.*Did you mean .*sky", capsys.readouterr().err)
    assert not (tmp_path / "report.html").exists()


def test_the_output_may_go_elsewhere_but_not_over_a_log(tmp_path, capsys):
    run = str(write_run(tmp_path / "run"))
    assert main(["report", run, "--output", str(tmp_path / "a.html")]) == 0
    (tmp_path / "folder.html").mkdir()
    for place in ("absent/a.html", "folder.html"):
        assert main(["report", run, "--output", str(tmp_path / place)]) == 1
        assert "cannot be written" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["report", run, "--output", f"{run}/metrics.jsonl"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.html", "folder.html", "run"]
