from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from headrace.scripts.benchmarks import _bounds, _passes, _spill
from headrace.scripts.benchmarks._jobs import Job, check_epoch, run
from headrace.scripts.benchmarks._large import MAPS, VECTORS, stored_bytes
from headrace.scripts.benchmarks._mixing import mixing
from headrace.scripts.benchmarks._workload import Source

DATA = VECTORS._replace(chunk=1000, chunks=20)


@pytest.fixture
def source(tmp_path):
    return Source("", 960, scratch=str(tmp_path))


@pytest.mark.parametrize("form", _spill.FORMATS, ids=lambda form: form.name)
def test_reading_in_order_gives_what_was_written_and_counts_as_one_pass(form, source):
    path = _spill.written(DATA, form, source)
    outcome = run(Job(form.in_order, DATA, path, {"chunks": 1}), source)
    assert np.array_equal(outcome.order, np.arange(20_000))
    assert outcome.read[0] / stored_bytes(path) == pytest.approx(1, abs=0.1)


def test_reads_from_the_spill_file_do_not_count_as_passes(source):
    data = MAPS.scaled(480)
    path = _spill.written(data, _spill.ZARR, source)
    outcome = run(Job(_spill.HEADRACE, data, path, epochs=2), replace(source, uncached=True))
    assert np.divide(outcome.read, stored_bytes(path)) == pytest.approx([1, 0], abs=0.1)
    assert mixing(data, outcome.order) == pytest.approx((1, 1), abs=0.05)


@pytest.mark.parametrize(("column", "error"), [(0, "every row once"), (1, "other rows"), (2, "other rows")])
def test_an_epoch_with_a_wrong_row_is_refused(column, error):
    rows, job = np.arange(DATA.rows), Job("peer", DATA, Path())
    given = np.stack([rows, rows % 7000, rows // 400], axis=1)
    check_epoch(job, given)
    given[5, column] += 1
    with pytest.raises(ValueError, match=error):
        check_epoch(job, given)


def test_mixing_is_a_share_of_a_full_shuffle():
    # A batch of 1,000 has one of 20 chunks, and 3 of 50 labels.
    assert mixing(DATA, np.arange(DATA.rows)) == pytest.approx((1 / 20, 3 / 50))
    assert mixing(DATA, np.arange(DATA.rows).reshape(1000, 20).T.ravel()) == pytest.approx((1, 1))


@pytest.mark.long
@pytest.mark.parametrize("workload", [_spill, _passes, _bounds])
def test_a_workload_runs_at_a_small_size(workload, source):
    assert "Peak MB" in str(next(iter(workload.measure(source, 1, 0))))
