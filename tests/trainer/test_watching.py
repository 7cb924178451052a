import json
import signal
import time

import numpy as np
import pytest
import torch

from headrace.stages import Loader
from headrace.store._waits import waiting
from headrace.trainer import Callback, Checkpoint, Trainer
from headrace.trainer._metrics._means import Metrics
from headrace.trainer._reporting._timesheet import Timesheet
from headrace.trainer._reporting._timing import DeviceClock
from support.stage_lines import reporting_by
from support.traces import read_trace
from support.training import at, classify, hooks, make_model, make_trainer, points, read_log


def status(folder):
    return json.loads((folder / "status.json").read_text())


def test_the_status_follows_a_run_and_keeps_the_verdict_on_training(tmp_path):
    seen, model = [], make_model()
    trainer = make_trainer(tmp_path, hooks(on_epoch_end=lambda _: seen.append(status(tmp_path)["state"])))
    trainer.train(model, epochs=np.int64(2))
    trained = status(tmp_path)
    assert seen == ["running"] * 2
    expected = {
        "format": 1,
        "state": "finished",
        "ranks": 1,
        "device": "cpu",
        "model": "model",
        "error": None,
    }
    assert trained.items() >= (expected | {"epoch": 2, "step": 6, "steps_per_epoch": 3}).items()
    assert trained["limits"] == {"epochs": 2, "batches": None, "seconds": None}
    assert trained["verdict"]["advice"] and trained["verdict"]["gain"] >= 1
    trainer.evaluate(model)
    assert status(tmp_path)["mode"] == "test"
    make_trainer(tmp_path).train(make_model(), epochs=2)
    assert all(status(tmp_path)[key] == trained[key] for key in ("state", "step", "limits", "verdict"))


def test_an_epochs_steps_are_optimizer_steps(tmp_path):
    make_trainer(tmp_path, accumulate=2).train(make_model(), epochs=1)
    assert (status(tmp_path)["steps_per_epoch"], status(tmp_path)["step"]) == (2, 2)


def test_a_failed_run_leaves_its_error_its_stages_and_its_trace(tmp_path):
    with pytest.raises(ZeroDivisionError):
        make_trainer(tmp_path, at("on_batch_end", lambda _: 1 / 0, step=2), trace=True).train(
            make_model(), epochs=1
        )
    failed = status(tmp_path)
    assert (failed["state"], failed["step"]) == ("failed", 2)
    assert failed["error"] == "ZeroDivisionError: division by zero"
    assert read_log(tmp_path, "stages.jsonl")[-1]["step"] == 2
    assert read_trace(tmp_path / "trace.json")
    make_trainer(tmp_path).train(make_model(), epochs=1)
    assert (status(tmp_path)["state"], status(tmp_path)["error"]) == ("finished", None)


def test_a_signal_leaves_the_run_stopped(tmp_path):
    stop = at("on_batch_end", lambda _: signal.raise_signal(signal.SIGTERM), step=2)
    with pytest.raises(SystemExit):
        make_trainer(tmp_path, stop).train(make_model(), epochs=1)
    assert (status(tmp_path)["state"], status(tmp_path)["step"]) == ("stopped", 2)


def test_neither_a_refused_trainer_nor_a_callbacks_evaluation_ends_the_status(tmp_path):
    def intrude(context):
        with pytest.raises(RuntimeError, match="in use"):
            make_trainer(tmp_path).train(make_model(), epochs=1)
        context.trainer.evaluate(context.model)
        assert (status(tmp_path)["state"], status(tmp_path)["mode"]) == ("running", "train")

    make_trainer(tmp_path, hooks(on_epoch_end=intrude)).train(make_model(), epochs=1)


def test_logs_that_cannot_be_written_do_not_end_the_run(tmp_path, caplog):
    for name in ("status.json", "stages.jsonl"):
        (tmp_path / name).mkdir()
    make_trainer(tmp_path).train(make_model(), epochs=2)
    assert len(read_log(tmp_path)) == 4
    assert caplog.text.count("could not be written") == 1


def test_a_damaged_status_is_replaced_and_a_failed_trace_leaves_no_draft(tmp_path):
    (tmp_path / "status.json").write_text("[" * 100_000)
    block = hooks(on_train_begin=lambda _: (tmp_path / "trace.json").mkdir())
    make_trainer(tmp_path, block, trace=True).train(make_model(), batches=1)
    assert status(tmp_path)["state"] == "finished"
    assert not list(tmp_path.glob("*.partial"))


def test_intervals_grow_from_a_second_to_a_minute(tmp_path):
    now, intervals = [0.0], []

    def tick(_):
        intervals.append(status(tmp_path)["interval"])
        now[0] += intervals[-1] + 1e-6

    loader = Loader(points(240), 2)
    with reporting_by(now=lambda: now[0]):
        trainer = Trainer(
            {"train": loader}, run_dir=tmp_path, callbacks=[hooks(on_batch_end=tick)], progress=False
        )
    trainer.train(make_model(), epochs=1)
    assert (intervals[0], intervals[-1]) == (1, pytest.approx(60, abs=0.01))
    assert intervals == sorted(intervals)
    assert [each["step"] for each in read_log(tmp_path, "stages.jsonl")] == list(range(1, 121))


def numbered(module, batch):
    return {**classify(module, batch), "number": float(3 * batch.epoch + batch.step)}


def test_values_are_means_over_the_interval_also_after_a_resume(tmp_path):
    make_trainer(tmp_path).train(make_model(numbered), batches=1)
    with reporting_by(longest_interval=0):
        make_trainer(tmp_path).train(make_model(numbered), batches=5)
    lines = [each for each in read_log(tmp_path, "stages.jsonl") if each["mode"] == "train"]
    assert [each["values"]["number"] for each in lines] == [0, 1, 2, 3, 4]


def test_an_interval_spans_epochs_and_reads_no_values_between_their_ends(tmp_path, monkeypatch):
    reads, take = [], Metrics._take_waiting
    monkeypatch.setattr(Metrics, "_take_waiting", lambda self: reads.append(len(self._waiting)) or take(self))
    with reporting_by(now=lambda: 0.0):
        trainer = Trainer({"train": Loader(points(24), 8)}, run_dir=tmp_path, progress=False)
    trainer.train(make_model(numbered), epochs=2)
    [line] = read_log(tmp_path, "stages.jsonl")
    assert line["values"]["number"] == 2.5
    assert line["values"]["loss"] == pytest.approx(np.mean([each["loss"] for each in read_log(tmp_path)]))
    assert reads == [3, 3]


class SlowToSave(Callback):
    def state_dict(self):
        time.sleep(0.3)
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("schedule", [{"steps": 1}, {"epochs": 1}], ids=["within a pass", "between passes"])
def test_slow_checkpoints_are_named_in_one_line_and_traced(tmp_path, capsys, schedule):
    loader = Loader(points(8 if "epochs" in schedule else 80), 8)
    callbacks = [SlowToSave(), Checkpoint(**schedule)]
    Trainer({"train": loader}, run_dir=tmp_path, callbacks=callbacks, trace=True).train(
        make_model(), batches=6
    )
    verdict = status(tmp_path)["verdict"]
    assert verdict["bottleneck"] == "checkpoints"
    assert capsys.readouterr().err.count(verdict["advice"] + "\n") == 1
    lines = read_log(tmp_path, "stages.jsonl")
    assert sum(x["waits"]["checkpoints"] * x["stages"]["compute"]["seconds"] for x in lines) > 1.4
    [lanes] = read_trace(tmp_path / "trace.json").values()
    assert [span.name for span in lanes["checkpoint"]] == [f"writing step {step}" for step in range(1, 7)]
    assert {span.name for span in lanes["compute"]} == {"compute", "waiting for data", "checkpoint"}


def test_a_trace_needs_a_run_folder_and_is_off_by_default(tmp_path):
    with pytest.raises(ValueError, match="no run_dir"):
        make_trainer(trace=True)
    with pytest.raises(TypeError, match="Pass True"):
        make_trainer(tmp_path, trace="mine.json")
    make_trainer(tmp_path).train(make_model(), batches=1)
    assert not (tmp_path / "trace.json").exists()


class Gpu:
    """A simulated stream, which runs behind its host. Its events have no way to make the host wait."""

    def __init__(self):
        self.now = self.busy_until = 0.0
        self.events = 0

    def launch(self, seconds):
        self.busy_until = max(self.now, self.busy_until) + seconds

    def event(self):
        self.events += 1
        return GpuEvent(self)


class GpuEvent:
    def __init__(self, gpu):
        self.gpu = gpu

    def record(self):
        self.time = max(self.gpu.now, self.gpu.busy_until)

    def query(self):
        return self.time <= self.gpu.now

    def elapsed_time(self, later):
        assert self.query() and later.query()
        return 1000 * (later.time - self.time)


@pytest.mark.parametrize(
    ("data", "host_waits", "stream_waits", "shares"),
    [
        pytest.param(7, 0, 0, {"compute": 1}, id="a wait for data that the GPU works through"),
        pytest.param(20, 0, 0, {"compute": 0.4, "data": 0.6}, id="a starved GPU"),
        pytest.param(0, 7, 0, {"compute": 1}, id="a wait for ranks that the GPU works through"),
        pytest.param(0, 16, 0, {"compute": 0.5, "ranks": 0.5}, id="a long wait for ranks"),
        pytest.param(9, 0, 2, {"compute": 0.8, "ranks": 0.2}, id="NCCL holds the stream and not the host"),
    ],
)
def test_a_gpus_time_is_divided_by_its_own_events(data, host_waits, stream_waits, shares):
    gpu = Gpu()
    sheet = Timesheet(DeviceClock(gpu.event))

    def batches():
        for number in range(200):
            gpu.now += data
            yield number

    for _ in sheet.timed(batches()):
        gpu.launch(8)
        with sheet.during("ranks"):
            gpu.now += host_waits
            gpu.launch(stream_waits)
    seconds = {path[-1][0] if path else "compute": part for path, part in sheet.on_device().items()}
    measured = {kind: part / sum(seconds.values()) for kind, part in seconds.items()}
    assert measured == pytest.approx({"data": 0, "ranks": 0} | shares, abs=0.01)
    assert gpu.events < 120, "events are used again"


def test_the_gpus_shares_reach_the_log(tmp_path):
    gpu = Gpu()

    def step(module, batch):
        gpu.launch(1)
        with waiting("ranks"):
            gpu.launch(3)
        gpu.now = gpu.busy_until
        return classify(module, batch)

    with reporting_by(of_device=lambda _: DeviceClock(gpu.event)):
        trainer = Trainer({"train": Loader(points(80), 8)}, run_dir=tmp_path, progress=False)
    trainer.train(make_model(step), epochs=1)
    waits = read_log(tmp_path, "stages.jsonl")[0]["waits"]
    assert waits["ranks"] == pytest.approx(0.75, abs=0.01)


def test_a_hook_that_waits_for_the_gpus_step_is_not_blamed_for_it(tmp_path):
    gpu = Gpu()

    def step(module, batch):
        gpu.launch(1)
        return classify(module, batch)

    def read_loss(_):
        time.sleep(0.03)
        gpu.now = gpu.busy_until

    with reporting_by(of_device=lambda _: DeviceClock(gpu.event)):
        trainer = make_trainer(tmp_path, hooks(on_batch_end=read_loss), train=Loader(points(80), 8))
    trainer.train(make_model(step), batches=9)
    verdict = status(tmp_path)["verdict"]
    assert (verdict["bottleneck"], verdict["seconds"]["callbacks"]) == ("compute", 0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_busy_gpu_is_the_limit_although_its_host_is_idle(tmp_path):
    def step(module, batch):
        torch.cuda._sleep(50_000_000)
        return classify(module, batch)

    trainer = Trainer({"train": Loader(points(2400), 8)}, run_dir=tmp_path, device="cuda", progress=False)
    trainer.train(make_model(step), epochs=1)
    assert status(tmp_path)["verdict"]["bottleneck"] == "compute"
    assert status(tmp_path)["device"] == "cuda"
