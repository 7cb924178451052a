"""The five jobs that are not image classification, in one process and on three ranks."""

import json
import sys
from collections import Counter
from contextlib import chdir

import numpy as np
import pytest

from headrace.scripts.examples import fine_tune_text, imbalanced, live_simulation, own_ddp_loop, weather
from support import example_jobs as jobs
from support.ranks import launch, run

pytestmark = pytest.mark.timeout(600)

KILLED = """
from support import example_jobs as jobs
report(jobs.everything("three"))
group_of(world()).meetings.meet("testing", None)
jobs.imbalanced.run("three/killed", callbacks=[jobs.Kill()])
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("examples")):
        jobs.write_weather()
        yield folder


@pytest.fixture(scope="module")
def one(folder):
    return json.loads(json.dumps(jobs.everything("one")))


@pytest.fixture(scope="module")
def three(folder):
    done = run(3, KILLED, folder)
    assert done.returncode != 0
    assert (folder / "three/killed/checkpoints").exists(), done.stderr
    return [json.loads((folder / f"report-3-{rank}.json").read_text()) for rank in range(3)]


@pytest.mark.parametrize("example", ["run_weather", "run_text", "run_simulation"])
def test_a_stopped_run_goes_on_to_the_same_weights(one, three, example):
    for found in (one, *three):
        assert found[example]["again"] == found[example]["whole"]


@pytest.mark.parametrize("example", ["run_weather", "run_text"])
def test_three_ranks_train_as_one_and_one_can_finish_their_run(one, three, example):
    assert three[0][example]["whole"] == pytest.approx(one[example]["whole"], abs=1e-4)
    assert getattr(jobs, example)(f"three/{example}-elsewhere") == pytest.approx(
        one[example]["whole"], abs=1e-4
    )
    first, *_, last = jobs.metrics(f"one/{example}")
    assert last["loss"] < first["loss"] * 0.9


def test_weather_windows_stay_within_their_parts_and_frames_are_read_once(one, three):
    counts = [jobs.metrics("three/run_weather", mode)[0]["samples"] for mode in ("train", "validation")]
    assert counts == [(40 - 2) + (20 - 12 - 2 - 2), 12 - 2]
    assert sorted(index for found in three for index in found["frames_read"]["asked"]) == list(range(30))
    assert [found["frames_read"]["moments"] for found in three] == [one["frames_read"]["moments"]] * 3


def test_weather_runs_on_a_store_that_xcube_wrote(shared, tmp_path):
    store = str(shared / "formats/zarr/xcube/2.zarr")
    with pytest.raises(ValueError, match="between two gaps in time"):
        weather.train(store, ["conc_chl"], str(tmp_path), validation=0)
    weather.train(store, ["conc_chl", "conc_tsm", "kd489"], str(tmp_path), validation=0, across=True)
    first, *_, last = jobs.metrics(tmp_path)
    assert (last["samples"], last["loss"] < first["loss"]) == (3, True)


def test_the_token_weighted_gradient_is_that_of_the_whole_batch(one, three):
    module = jobs.TinyLanguageModel()
    loss = fine_tune_text.step(module, fine_tune_text.pad(jobs.SEQUENCES[:16]))["loss"]
    (loss.total / loss.weight).backward()
    for found in (one, *three):
        np.testing.assert_allclose(found["accumulated_gradient"], module.weight.grad, atol=1e-12)


def test_every_order_is_one_order(one, three):
    for alone, *shared in zip(one["orders"], *(found["orders"] for found in three), strict=True):
        for rank, share in enumerate(shared):
            assert share == [batch[rank::3] for batch in alone]


@pytest.mark.parametrize("order", imbalanced.ORDERS)
def test_rare_classes_are_learnt_alike_on_three_ranks(one, three, order):
    assert three[0]["imbalanced"][order] == pytest.approx(one["imbalanced"][order], abs=1e-4)
    assert jobs.metrics(f"three/{order}", "validation")[-1]["accuracy"] > 0.85


def test_the_moving_average_survives_a_kill(one, three, folder):
    assert jobs.flat(imbalanced.run("three/killed")) == pytest.approx(one["imbalanced"]["weighted"], abs=1e-4)
    program = (
        "from support import example_jobs as jobs; jobs.imbalanced.run('one/killed', callbacks=[jobs.Kill()])"
    )
    assert run(1, program, folder).returncode == -9
    assert jobs.flat(imbalanced.run("one/killed")) == one["imbalanced"]["weighted"]


def test_every_simulated_sample_is_trained_on_once(one, three):
    lengths = [sum(1 for _ in live_simulation.Pendulum(2 / (1 + rank))) for rank in range(3)]
    assert len(set(lengths)) == 3
    assert [jobs.metrics(f"{name}/run_simulation")[0]["samples"] for name in ("one", "three")] == [
        lengths[0],
        sum(lengths),
    ]
    with pytest.raises(ValueError, match="Resume on as many ranks as before"):
        jobs.run_simulation("three/run_simulation-elsewhere")


def test_ranks_agree_on_a_streams_end_and_state(three):
    found = [each["streams"] for each in three]
    assert [[size for size, _ in each["whole"]] for each in found] == [[4, 3, 2, 2, 2, 1]] * 3
    seen = Counter(number for each in found for _, rows in each["whole"] for number in rows)
    assert seen == Counter([*range(11), 100, 101, 102])
    for each in found:
        assert each["states"] == found[0]["states"]
        assert each["rests"] == [each["whole"][done:] for done in range(1, 7)]


def test_a_rank_that_leaves_a_stream_blocks_no_other(three):
    first, left, last = (each["streams"]["left"] for each in three)
    assert (left, first == last, 20 <= first < 99) == (1, True, True)


def test_a_streams_error_on_one_rank_comes_after_its_batches(three):
    batches = [[number] for number in range(5)]
    assert [each["failing_stream"] for each in three] == [batches, [*batches, "the sensor is gone"], batches]


def test_streams_that_drop_last_cut_short_start_over(three):
    assert [each["dropping_stream"] for each in three] == [[[[0, 1], [2, 3]]] * 3] * 3


TORCHRUN = """
import json
from pathlib import Path
import numpy as np
import torch
from torch import distributed
from headrace.scripts.examples.own_ddp_loop import train
from headrace.stages import Loader

early = len(Loader(np.arange(9), 9).peek().indices)
distributed.init_process_group("gloo")
weights = {}
for name, steps in [("whole", 5), ("again", 2), ("elsewhere", 2), ("again", 5)]:
    weights[name] = train(Path(f"{name}.pt"), steps=steps).weight.item()
    distributed.barrier()
gradient = train(Path("first.pt"), steps=1).weight.grad.item()
# The last batch has one sample for three ranks.
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
*_, batch = Loader(np.float32([[1], [2], [3], [4], [5]]), 4, shuffle=False)
(net(batch["samples"]).mean() * batch.loss_scale).backward()
short = net.module.weight.grad.item()
if distributed.get_rank() == 0:
    print(json.dumps([early, weights, gradient, short]))
distributed.destroy_process_group()
"""


def test_a_users_own_ddp_loop_under_torchrun_equals_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    done = launch(3, "-c", TORCHRUN, cwd=tmp_path, engine="torch")
    assert done.returncode == 0, done.stderr
    early, weights, gradient, short = json.loads(done.stdout)
    assert early == 3
    assert gradient == pytest.approx(
        own_ddp_loop.train(tmp_path / "a.pt", steps=1).weight.grad.item(), rel=1e-6
    )
    alone = own_ddp_loop.train(tmp_path / "b.pt", steps=5).weight.item()
    assert weights["again"] == weights["whole"] == pytest.approx(alone, rel=1e-6)
    assert own_ddp_loop.train(tmp_path / "elsewhere.pt", steps=5).weight.item() == pytest.approx(
        alone, rel=1e-6
    )
    assert short == pytest.approx(5)
