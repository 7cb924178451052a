"""A run that goes on with another batch size."""

import pytest
import torch

from headrace.stages import Loader
from headrace.trainer import Checkpoint
from support.callbacks import Killed, killed
from support.training import classify, hooks, make_model, make_trainer, points, read_log


def launch(folder, batch_size, *callbacks, drop_last=False, accumulate=1):
    """The model and its training batches."""
    seen, model = [], make_model(plain=True)
    note = hooks(on_batch_begin=lambda x: x.mode == "train" and seen.append(x.batch.indices.tolist()))
    loader = Loader(points(21), batch_size, drop_last=drop_last)
    trainer = make_trainer(folder, note, Checkpoint(steps=1), *callbacks, train=loader, accumulate=accumulate)
    if callbacks:
        with pytest.raises(Killed):
            trainer.train(model, epochs=2)
    else:
        trainer.train(model, epochs=2)
    return model, seen


def order(epoch):
    return Loader(points(21), 21).indices_at(epoch, 0).tolist()


def logged(folder):
    return [(line["mode"], line["step"], line["samples"]) for line in read_log(folder)]


def test_two_kills_in_one_epoch_give_the_weights_of_a_plain_loop(tmp_path, caplog):
    launch(tmp_path, 2, killed("on_batch_end", step=2), accumulate=2)
    launch(tmp_path, 5, killed("on_batch_end", step=3), accumulate=2)
    model, seen = launch(tmp_path, 3, accumulate=2)
    assert [x for batch in seen for x in batch] == order(0)[14:] + order(1)
    assert [x[:33] for x in caplog.messages if "batch size was" in x] == [
        "The batch size was 2 and is now 5",
        "The batch size was 5 and is now 3",
    ]
    plain, data = make_model(plain=True), points(21).columns
    for rows in torch.tensor(order(0) + order(1)).split([4, 10, 6, 1, 6, 6, 6, 3]):
        plain.optimizer.zero_grad()
        classify(plain.module, {name: torch.tensor(x)[rows] for name, x in data.items()})[
            "loss"
        ].mean().backward()
        plain.optimizer.step()
        plain.scheduler.step()
    torch.testing.assert_close(model.module.state_dict(), plain.module.state_dict())
    assert logged(tmp_path) == [
        ("train", 4, 21),
        ("validation", 4, 11),
        ("train", 8, 21),
        ("validation", 8, 11),
    ]


def test_an_epoch_whose_rest_fills_no_batch_is_ended(tmp_path):
    launch(tmp_path, 4, killed("on_batch_end", step=5), drop_last=True)
    assert launch(tmp_path, 10, drop_last=True)[1] == [order(1)[:10], order(1)[10:20]]
    assert logged(tmp_path) == [
        ("train", 4, 16),
        ("validation", 4, 11),
        ("train", 6, 20),
        ("validation", 6, 11),
    ]
