"""Loaders and stores under a real launcher. The scenarios are in support/store_job.py."""

import os
from collections import Counter
from functools import cache

import numpy as np
import pytest
import zarr

from support.pictures import file_of, scene
from support.ranks import reports
from support.store_job import SAMPLE_COUNTS, STORES, Pictures, augmented, described, stores_and_readers

# The first test waits for all four jobs.
pytestmark = [pytest.mark.timeout(800), pytest.mark.long(engine="torch")]

#: Ranks and simulated hosts, in the order in which the jobs run and hand on a loader's state.
JOBS = {2: 1, 3: 1, 1: 1, 4: 2}
MANY = [2, 3, 4]
ROW_BYTES = 8 + 100 * 4


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, engine):
    folder = tmp_path_factory.mktemp("jobs")
    zarr.create_array(folder / "rows.zarr", data=np.ones((240, 100), "f4"), chunks=(10, 100))
    (folder / "pictures").mkdir()
    for number in range(7):
        (folder / "pictures" / f"{number}.png").write_bytes(file_of(scene(8, 10, number)))
    program = "from support.store_job import main; report(main())"
    found = {
        ranks: reports(ranks, program, folder, engine=engine, hosts=hosts) for ranks, hosts in JOBS.items()
    }
    assert not any((folder / "spill").iterdir())
    return {ranks: {name: [each[name] for each in all] for name in all[0]} for ranks, all in found.items()}


def interleaved(shares):
    """Rank r of P has positions r, r+P, and so on."""
    whole = [None] * sum(map(len, shares))
    for rank, share in enumerate(shares):
        whole[rank :: len(shares)] = share
    return whole


def global_batches(by_rank):
    batches = []
    for shares in zip(*by_rank, strict=True):
        assert all((x["at"], x["kind"]) == (shares[0]["at"], shares[0]["kind"]) for x in shares)
        batches.append(shares[0] | {"rows": [tuple(row) for row in interleaved([x["rows"] for x in shares])]})
    return batches


@cache
def unbroken(samples, epochs):
    with augmented(Pictures(samples), 7) as loader:
        return [described(batch) for _ in range(epochs) for batch in loader]


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize(("ranks", "samples"), [(n, count) for n in JOBS for count in SAMPLE_COUNTS[n]])
def test_global_batches_and_augmentations_are_those_of_one_process(jobs, ranks, store, samples):
    assert global_batches([x[f"{store}-{samples}"] for x in jobs[ranks]["batches"]]) == unbroken(samples, 2)


@pytest.mark.parametrize("ranks", JOBS)
def test_inside_trio_too(jobs, ranks):
    assert global_batches(jobs[ranks]["in_trio"]) == unbroken(29, 2)


@pytest.mark.parametrize(
    ("ranks", "store", "kind"), [(n, store, x.__name__) for n in JOBS for store, x in stores_and_readers(n)]
)
def test_a_job_reads_each_sample_once_if_it_has_the_room(jobs, ranks, kind, store):
    counts = Counter(index for x in jobs[ranks]["asked"] for index in x[f"{store}-{kind}"])
    assert sorted(counts) == list(range(43))
    assert (max(counts.values()) == 1) == (store not in ("none", "capped", "node-capped"))


def test_stopped_on_two_ranks_continued_on_three_and_finished_on_one(jobs):
    legs = [global_batches([x["batches"] for x in jobs[ranks]["resumed"]]) for ranks in JOBS]
    assert [batch for leg in legs for batch in leg] == unbroken(29, 3)[:12]
    assert all(x["state"] == jobs[3]["resumed"][0]["state"] for x in jobs[3]["resumed"])


@pytest.mark.parametrize("ranks", MANY)
def test_a_rank_that_peeks_breaks_or_goes_on_alone_harms_no_other(jobs, ranks):
    found = jobs[ranks]["unruly"]
    assert all(x["right"] for x in found)
    assert [x["batches"] for x in found] == [33, *[10] * (ranks - 2), 1]
    assert set(Counter(index for x in found for index in x["asked"]).values()) == {1}


@pytest.mark.parametrize("ranks", MANY)
def test_large_samples_and_sums_are_sent_in_pieces(jobs, ranks):
    assert [right for x in jobs[ranks]["large"] for right in x["right"]] == [True] * 72
    assert [x["sums"] for x in jobs[ranks]["large"]] == [[sum(range(ranks + 1))]] * ranks


@pytest.mark.parametrize("ranks", JOBS)
def test_a_rank_keeps_its_share_and_in_node_mode_a_host_keeps_one_copy(jobs, ranks):
    auto, node = ([x[name] for x in jobs[ranks]["holdings"]] for name in ("auto", "node"))
    assert [x["kept"] for x in auto] == [240 * ROW_BYTES // ranks] * ranks
    assert sum(x["kept"] for x in node) == JOBS[ranks] * 240 * ROW_BYTES
    assert sum(x["total"] for x in auto) == sum(x["total"] for x in node) == 240 * 100
    assert ("exchange" in auto[0]["stages"], "exchange" in node[0]["stages"]) == (ranks > 1, False)


@pytest.mark.parametrize("ranks", JOBS)
def test_a_store_is_freed_when_the_last_rank_drops_it(jobs, ranks):
    assert jobs[ranks]["freed"] == [{"served": True, "gone": True}] * ranks


@pytest.mark.parametrize("ranks", JOBS)
def test_the_chunk_wise_order_is_one_order_and_reads_little_twice(jobs, ranks):
    found = jobs[ranks]["chunk_wise"]
    order = [interleaved(shares) for shares in zip(*(x["order"] for x in found), strict=True)]
    assert order == jobs[1]["chunk_wise"][0]["order"]
    # Whole chunks, and not a sample at a time; ranks that drift apart may read a few again.
    assert sum(x["asked"] for x in found) <= 600 * min(ranks + 0.1, 3)


def test_an_empty_share_of_a_collated_batch_has_its_shapes(jobs):
    assert jobs[3]["collated"] == [[[1, 2], ["a"]], [[0, 2], []], [[0, 2], []]]


@pytest.mark.parametrize("ranks", MANY)
def test_scaled_local_means_average_to_the_global_mean(jobs, ranks):
    assert np.mean(jobs[ranks]["loss_scales"], 0) == pytest.approx(jobs[1]["loss_scales"][0])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("samples", "samples is 10 on rank 0 but 11 on rank 2"),
        ("seed", "seed is 0 on rank 0 but 1 on rank 2"),
        ("batch_size", "batch_size is 4 on rank 0 but 5 on rank 2"),
        ("store", "store is 'None' on rank 0 but 'lazy' on rank 2"),
    ],
)
def test_ranks_that_disagree_all_get_an_error(jobs, name, message):
    assert all(message in x[name] for x in jobs[3]["refusals"])


def test_an_owners_error_reaches_the_rank_that_asked(jobs):
    arguments, notes = jobs[2]["remote_error"][0]
    assert arguments == ["gone"]
    assert notes[0].startswith("while reading sample 1 (Broken).")
    assert notes[1].startswith("raised on rank 1")


@pytest.mark.parametrize("ranks", JOBS)
def test_a_decoded_store_gives_each_rank_the_files_pixels(jobs, ranks):
    assert [right for share in jobs[ranks]["decoded"] for right in share] == [True] * 7 * 4


def test_a_failed_request_keeps_nothing_alive(jobs):
    assert jobs[2]["failed_request"] == [True, True]


def test_ranks_know_their_place_and_one_process_needs_no_mpi(jobs, engine):
    assert [x["place"] for x in jobs[3]["place"]] == [[rank, 3, rank, 3] for rank in range(3)]
    assert sorted(x["place"][2:] for x in jobs[4]["place"]) == [[0, 2], [0, 2], [1, 2], [1, 2]]
    assert [jobs[ranks]["place"][0]["mpi"] for ranks in (1, 2)] == [False, engine == "mpi"]
    assert (jobs[2]["place"][0]["alone"], jobs[2]["place"][0]["child"]) == (9, "1\n")
    if "OMP_NUM_THREADS" not in os.environ:
        assert jobs[3]["place"][0]["threads"] <= max(1, len(os.sched_getaffinity(0)) // 3)


@pytest.mark.parametrize("ranks", JOBS)
@pytest.mark.parametrize("store", ["none", "lazy", "preload", "node"])
def test_all_ranks_know_what_any_has_skipped(jobs, ranks, store):
    found = [x[store] for x in jobs[ranks]["skipping"]]
    for whole, *shares in zip(unbroken(29, 1), *(x["batches"] for x in found), strict=True):
        kept = sorted(row for row in whole["rows"] if row[0] not in (3, 4, 20))
        assert sorted(tuple(row) for share in shares for row in share["rows"]) == kept
        assert {share["at"][2] for share in shares} == {len(kept)}
    assert [x["state"]["skipped"] for x in found] == [[3, 4, 20]] * ranks


@pytest.mark.parametrize("ranks", MANY)
def test_skipping_works_alone_and_trains_as_on_one_rank(jobs, ranks):
    (one,), last = jobs[1]["skipping"], jobs[ranks]["skipping"][-1]
    assert last["alone"] == one["alone"]
    assert last["weights"] == pytest.approx(one["weights"], abs=1e-5)
    assert last["metrics"] == pytest.approx(one["metrics"], rel=1e-4)
    assert last["metrics"]["samples"] == 9
