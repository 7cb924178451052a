import sys

import common
import pytest
import torch
import transformers
from common import SAMPLES, Rows, Stream, check_batches, flat, planned

from headrace.stages import Loader
from headrace.store import DataStore
from headrace.trainer import adapt

PHASE, RANKS = sys.argv[1], int(sys.argv[2])


class Texts(Rows):
    """Of different lengths. The first token is the sample's index plus 1."""

    def __init__(self, kind, log=None):
        super().__init__(log)
        self.kind = kind

    def sample(self, index):
        tokens = [index + 1, *(1 + index * place % 23 for place in range(1, 2 + index % 4))]
        return {"input_ids": tokens, "labels": tokens if self.kind == "tokens" else index % 3, "unused": "x"}


def collate(samples):
    def padded(rows, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, value)

    assert all(sample.keys() == {"input_ids", "labels"} for sample in samples)
    tokens, labels = padded([x["input_ids"] for x in samples], 0), [x["labels"] for x in samples]
    labels = padded(labels, -100) if isinstance(labels[0], list) else torch.tensor(labels)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}


def model_for(kind):
    torch.manual_seed(0)
    sizes = {"vocab_size": 24, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "initializer_range": 0.5}
    if kind == "tokens":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False))
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return transformers.BertForSequenceClassification(transformers.BertConfig(**sizes, **still, num_labels=3))


def batch_of(kind, rows):
    return collate([{k: Texts(kind)[row][k] for k in ("input_ids", "labels")} for row in rows])


class Noting(transformers.Trainer):
    """A subclass, as many scripts have."""

    at_batch = None

    def training_step(self, model, inputs, num_items_in_batch=None):
        if self.at_batch:
            self.at_batch(len(self.seen))
        self.seen.append((inputs["input_ids"][:, 0] - 1).tolist())
        self.scales.add(getattr(inputs, "loss_scale", None))
        return super().training_step(model, inputs, num_items_in_batch)


def trainer_for(kind, size, folder, *, train=None, cls=Noting, **arguments):
    sizes = {"per_device_train_batch_size": size // RANKS, "per_device_eval_batch_size": size // RANKS}
    plain = {"optim": "sgd", "learning_rate": 0.05, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    quiet = {"use_cpu": True, "disable_tqdm": True, "logging_strategy": "no", "save_strategy": "no"}
    args = transformers.TrainingArguments(folder, num_train_epochs=2, **sizes | plain | quiet | arguments)
    trainer = cls(model_for(kind), args, collate, train or Texts(kind), Texts(kind))
    trainer.seen, trainer.scales = [], set()
    return trainer


def check_weights(trainer, kind, plan, accumulate=1):
    """They are those of a plain loop in one process, with a mean over each step's tokens or samples."""
    plain = model_for(kind)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.05)
    for batches in plan:
        for first in range(0, len(batches), accumulate):
            plain(**batch_of(kind, flat(batches[first : first + accumulate]))).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(trainer.model.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def check_evaluation(trainer, kind, size):
    trainer.compute_metrics = lambda found: {"count": len(found.label_ids)}
    metrics, found = trainer.evaluate(), trainer.predict(Texts(kind))
    whole = batch_of(kind, range(SAMPLES))
    real = whole["attention_mask"].bool() if kind == "tokens" else slice(None)
    assert metrics["eval_count"] == SAMPLES and found.label_ids.tolist() == whole["labels"].tolist()
    logits = trainer.model(**whole).logits
    torch.testing.assert_close(torch.tensor(found.predictions)[real], logits[real], atol=1e-4, rtol=1e-4)
    # In one process too, the trainer weighs each batch's loss by its samples.
    batches = [list(range(SAMPLES))[first : first + size] for first in range(0, SAMPLES, size)]
    if len(batches[-1]) < RANKS:
        batches[-2:] = [flat(batches[-2:])]
    loss = sum(trainer.model(**batch_of(kind, rows)).loss.item() * len(rows) for rows in batches) / SAMPLES
    assert metrics["eval_loss"] == pytest.approx(loss, 1e-5), (metrics, loss)


def exact_numbers():
    for kind in ("tokens", "classes"):
        for size, accumulate in ((4, 2 if kind == "tokens" else 1), (6, 1)):
            log, plan = f"stored-{kind}-{size}", planned(size, 2, seed=42)
            trainer = trainer_for(
                kind, size, "exact", train=Texts(kind, log), gradient_accumulation_steps=accumulate
            )
            adapt(trainer, store=DataStore())
            trainer.train()
            check_batches(trainer.seen, flat(plan))
            assert common.reads(log) == list(range(SAMPLES))
            assert trainer.scales == {1}  # so a script that applies it does not weigh a share twice
            check_weights(trainer, kind, plan, accumulate)
            check_evaluation(trainer, kind, size)


def evaluates_untrained():
    check_evaluation(adapt(trainer_for("classes", 2, "exact")), "classes", 2)


def resumes_from_every_checkpoint():
    def trainer(size=6, **arguments):
        return adapt(trainer_for("tokens", size, "steps", **arguments), processes=0)

    plan = planned(6, 2, seed=42)
    trainer(save_strategy="steps", save_steps=1, eval_strategy="steps", eval_steps=2).train()
    common.everyones(None)
    for step in range(1, len(plan[0]) + 2):
        (resumed := trainer()).train(f"steps/checkpoint-{step}")
        check_batches(resumed.seen, flat(plan)[step:])
        check_weights(resumed, "tokens", plan)
    with pytest.raises(ValueError, match="seed was 42 and is now 1"):
        trainer(data_seed=1).train("steps/checkpoint-1")
    with pytest.raises(ValueError, match="Restore gradient_accumulation_steps"):
        trainer(gradient_accumulation_steps=2).train("steps/checkpoint-1")
    (anew := trainer(4, ignore_data_skip=True)).train("steps/checkpoint-1")
    check_batches(anew.seen, flat(planned(4, 2, seed=42))[:-1])


def resumes_with_other_batch_sizes():
    def seen(size, path=None, **arguments):
        trainer = trainer_for(
            "tokens", size, f"size-{size}", save_strategy="steps", save_steps=1, **arguments
        )
        adapt(trainer, processes=0).train(path)
        return common.whole_order(trainer.seen)

    wanted = flat(flat(planned(4, 2, seed=42)))
    assert seen(4) == wanted
    assert seen(8, "size-4/checkpoint-2") == wanted[8:]
    assert seen(2, "size-8/checkpoint-3") == wanted[16:]
    assert seen(6, "size-4/checkpoint-2", gradient_accumulation_steps=2) == wanted[8:]
    assert seen(6, "size-4/checkpoint-5") == wanted[SAMPLES:]
    assert seen(8, "size-8/checkpoint-5") == wanted[SAMPLES + 8 :]
    assert seen(10, "size-4/checkpoint-2", max_steps=4) == wanted[8 : SAMPLES + (RANKS > 1) * 10]


def streams():
    def seen(path=None, **arguments):
        arguments |= {"train": Stream(Texts("tokens")), "max_steps": 7, "dataloader_drop_last": True}
        (trainer := adapt(trainer_for("tokens", 4, "stream", **arguments))).train(path)
        common.everyones(None)
        return trainer.seen

    wanted = ([list(range(first, first + 4)) for first in range(0, 16, 4)] * 2)[:7]
    check_batches(seen(save_strategy="steps", save_steps=1), wanted)
    for step in (2, 4, 5):
        check_batches(seen(f"stream/checkpoint-{step}"), wanted[step:])


class Overriding(Noting):
    def get_train_dataloader(self):
        return Loader(
            Texts("tokens"), 6, collate_fn=self._get_collator_with_removed_columns(collate), seed=42
        )

    def get_eval_dataloader(self, eval_dataset=None):
        return Loader(Texts("tokens"), 6, shuffle=False, drop_last=True)


def own_loaders():
    (trainer := adapt(trainer_for("tokens", 6, "own", cls=Overriding))).train("steps/checkpoint-2")
    check_batches(trainer.seen, flat(planned(6, 2, seed=42))[2:])
    with pytest.raises(ValueError, match="batch_size is 6, over all ranks"):
        adapt(trainer_for("tokens", 4, "own", cls=Overriding)).train()
    with pytest.raises(ValueError, match="LengthGroupedSampler"):
        adapt(trainer_for("tokens", 4, "own", train_sampling_strategy="group_by_length")).train()
    with pytest.raises(TypeError, match=r"headrace\.trainer\.adapt"):
        trainer_for("tokens", 6, "own", cls=Overriding).train("steps/checkpoint-2")
    if RANKS > 1:
        with pytest.raises(RuntimeError, match="a batch of 1 does not divide"):
            trainer_for("tokens", 6, "own", cls=Overriding).train()
        with pytest.raises(RuntimeError, match="out of order"):
            trainer_for("tokens", 6, "own", cls=Overriding).evaluate()


def killed(log):
    arguments = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 1}
    return adapt(trainer_for("tokens", 4, "killed", train=Texts("tokens", log), **arguments))


if PHASE == "first":
    exact_numbers()
    evaluates_untrained()
    resumes_from_every_checkpoint()
    resumes_with_other_batch_sizes()
    streams()
    own_loaders()
    trainer = killed(None)
    trainer.at_batch = lambda done: done == 8 and common.kill()
    trainer.train()
else:
    (trainer := killed("resumed")).train(resume_from_checkpoint=True)
    check_batches(trainer.seen, rest := planned(4, 2, seed=42)[1][2:])
    assert common.reads("resumed") == sorted(flat(rest))
    check_weights(trainer, "tokens", planned(4, 2, seed=42), 2)
    common.passed(PHASE)
