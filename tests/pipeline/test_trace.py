import threading

import pytest

from headrace.pipeline import Pipeline, Stage, trace
from headrace.pipeline._measuring import _trace
from support.traces import overlap, read_trace


def test_a_trace_shows_overlapping_items_and_reads_during_compute(tmp_path):
    together, computing, read_meanwhile = threading.Barrier(2), threading.Event(), threading.Event()

    def read(item):
        if item < 2:
            together.wait(30)
        elif item == 2:
            assert computing.wait(30)
            read_meanwhile.set()
        return item

    with trace(tmp_path / "trace.json"):
        for item in Pipeline(range(3), Stage(read, workers=2)):
            if item == 0:
                computing.set()
                assert read_meanwhile.wait(30)
    [lanes] = read_trace(tmp_path / "trace.json").values()
    assert len(lanes["read"]) == 3
    assert len({span.track for span in lanes["read"]}) == 2
    assert {span.name for span in lanes["compute"]} == {"compute", "waiting for data"}
    assert overlap(lanes["read"], [span for span in lanes["compute"] if span.name == "compute"]) > 0
    assert not _trace.active


def test_a_full_trace_stops_recording_and_says_so(tmp_path, caplog):
    with _trace.traced(tmp_path / "trace.json", limit=20):
        assert list(Pipeline(range(100), Stage(abs))) == list(range(100))
        assert not _trace.active
    [lanes] = read_trace(tmp_path / "trace.json").values()
    assert sum(map(len, lanes.values())) == 20
    assert "only the first 20 spans" in caplog.text


def test_a_trace_is_written_after_an_error(tmp_path):
    with pytest.raises(ZeroDivisionError), trace(tmp_path / "trace.json"):
        list(Pipeline([1, 0], Stage(lambda item: 1 / item, name='a "name"\n')))
    [lanes] = read_trace(tmp_path / "trace.json").values()
    assert lanes['a "name"\n']


@pytest.mark.parametrize("name", ["", "missing/trace.json"])
def test_a_path_that_cannot_be_written_is_refused_before_the_work(tmp_path, name):
    with pytest.raises(ValueError, match="writable folder"), trace(tmp_path / name):
        pytest.fail("the work began")
