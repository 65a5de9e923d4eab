"""Training with a user's own model object, task and callbacks."""

import copy
import subprocess
import sys
from functools import partial
from statistics import fmean

import pytest
import torch
from torch import nn

import newaconf
from newaconf.model import FAMILIES, ConformerModel, TransducerConfig, load_model
from newaconf.train import Callback, CtcTask, RunFolder, WhisperTask
from newaconf.train.model_changes import ModelChanges
from tests.helpers import RATE, ROOT, bursts, read_jsonl, tiny_model
from tests.hub_ctcs import tiny_ctc
from tests.w2v_berts import tiny_w2v_bert
from tests.whispers import tiny_whisper


@pytest.fixture
def finetune(train):
    def run(*changes, out="exp", **options):
        changes = ["epochs=2", "batch_seconds=4", "optimiser.learning_rate=0.01", *changes]
        options = {"init": tiny_model(layers=1), "device": "cpu"} | options
        return newaconf.finetune("data/train.jsonl", "data/dev.jsonl", out, changes=changes, **options)

    return run


def last_weights(out="exp"):
    return RunFolder(out).load()[1]["model"]


class Pulled(CtcTask):
    """Pulls a parameter of its own towards the frames, and adds a constant for each clip."""

    def __init__(self, model, config, constant=3.0):
        super().__init__(model, config)
        self.constant = constant
        self.centre = nn.Parameter(torch.randn(model.ctc_head.in_features))

    def losses(self, batch, encoded, frame_counts):
        pull = (encoded.frames[:, 0] - self.centre).square().mean(1).sum()
        own = {"pull": pull, "constant": torch.tensor(self.constant * len(batch.inputs))}
        return super().losses(batch, encoded, frame_counts) | own


class Adapted(CtcTask):
    """Adds the output of an adapter of its own to the head's input."""

    def __init__(self, model, config, adapter, only_in_training=False):
        super().__init__(model, config)
        self.adapter = adapter
        model.ctc_head.register_forward_pre_hook(
            lambda head, x: x[0] + adapter(x[0]) if head.training or not only_in_training else None
        )


class Recorder(Callback):
    def __init__(self, last_step=None, last_epoch=None):
        self.steps, self.epochs, self.last_step, self.last_epoch = [], [], last_step, last_epoch

    def after_step(self, task, metrics):
        self.task = task
        self.steps.append(metrics)
        return metrics["step"] == self.last_step

    def after_epoch(self, task, metrics):
        self.epochs.append(metrics)
        return metrics["epoch"] == self.last_epoch


# Tasks and callbacks


def test_each_loss_is_in_the_metrics_and_a_stopped_run_resumes_to_the_same_end(finetune, work):
    whole = Recorder()
    assert finetune("accumulate=2", task=Pulled, callbacks=[whole], out="whole").finished
    assert whole.epochs == read_jsonl(work / "whole/metrics.jsonl")
    assert [each["step"] for each in whole.steps] == list(range(1, whole.epochs[-1]["step"] + 1))
    for row in (*whole.steps, *whole.epochs):
        assert row["loss_constant"] == pytest.approx(3)
        assert row["loss"] == pytest.approx(row["loss_ctc"] + row["loss_pull"] + 3)
    assert whole.epochs[1]["loss_pull"] == fmean(
        each["loss_pull"] for each in whole.steps if each["epoch"] == 2
    )

    first, second = Recorder(last_step=1), Recorder(last_epoch=1)
    for stopper, epochs in ((first, 0), (second, 1)):
        result = finetune("accumulate=2", task=Pulled, callbacks=stopper, resume=True)
        assert (result.finished, result.epochs) == (False, epochs)
    assert first.steps + second.steps == [each for each in whole.steps if each["epoch"] == 1]
    assert second.epochs[0]["loss_pull"] == whole.epochs[0]["loss_pull"]
    assert finetune("accumulate=2", task=Pulled, resume=True).finished
    torch.testing.assert_close(last_weights(), last_weights("whole"), rtol=0, atol=0)
    assert not torch.equal(last_weights()["task.centre"], first.task.centre)
    newaconf.load("exp/model")


def hooked(model):
    model.ctc_head.register_forward_hook(lambda *_: None)
    return model


def frozen(model):
    model.ctc_head.requires_grad_(False)
    return model


@pytest.mark.parametrize("own", ["task", "callbacks", "init"])
def test_a_run_with_own_code_is_reused_only_when_the_user_says_so(finetune, work, own):
    options = {own: {"task": Pulled, "callbacks": Recorder(), "init": hooked(tiny_model(layers=1))}[own]}
    result, last = finetune("epochs=1", **options), work / "exp/checkpoints/last.pt"
    written = last.stat().st_mtime_ns
    with pytest.raises(newaconf.UserError, match=r"resume=True.*overwrite=True"):
        finetune("epochs=1", **options)
    assert finetune("epochs=1", resume=True, overwrite=True, **options) == result
    assert last.stat().st_mtime_ns == written
    finetune("epochs=1", overwrite=True, **options)
    assert last.stat().st_mtime_ns != written


def test_a_task_that_failed_is_mended_in_its_folder_and_no_other_resumes_it(finetune, caplog):
    with pytest.raises(TypeError):
        finetune(task=partial(Pulled, constant=None))
    finetune(task=Pulled, callbacks=Recorder(last_step=1))
    assert "Run again with resume=True" in caplog.text
    for options, message in (
        ({}, "differs from this one in: task"),
        ({"task": CtcTask}, "differs from this one in: task"),
        ({"task": Pulled, "init": frozen(tiny_model(layers=1))}, "differs from this one in: model's changes"),
        ({"task": Pulled, "init": hooked(tiny_model(layers=1))}, "differs from this one in: model's changes"),
        ({"task": type("Pulled", (CtcTask,), {})}, "Your task's weights are not those"),
    ):
        with pytest.raises(newaconf.UserError, match=message):
            finetune(resume=True, **options)


@pytest.mark.parametrize("write", [tiny_whisper, tiny_ctc, tiny_w2v_bert])
def test_a_model_that_was_only_used_has_no_changes(tmp_path, write):
    write(tmp_path / "start")
    asr = newaconf.load(tmp_path / "start", device="cpu")
    asr.encode(bursts(RATE), RATE, layer=1)
    asr.save(tmp_path / "copy")
    assert ModelChanges.of(asr.model, load_model(tmp_path / "copy")) is None


def test_frozen_weights_are_no_code_so_the_same_call_gets_its_result(finetune):
    first, second = (finetune("epochs=1", init=frozen(tiny_model(layers=1))) for _ in range(2))
    assert first == second


def test_a_users_task_gets_its_batches_unmerged_and_may_take_a_second_gradient(finetune, monkeypatch):
    class Penalised(CtcTask):
        def losses(self, batch, encoded, frame_counts):
            assert (batch.merged, len(batch.inputs)) == (1, 2)
            weight = self.model.encoder.subsampler.output.weight
            (grad,) = torch.autograd.grad(encoded.frames[:, 0].sin().sum(), weight, create_graph=True)
            return super().losses(batch, encoded, frame_counts) | {"penalty": grad.square().sum()}

    monkeypatch.setattr("newaconf.train.trainer.seconds_that_fit", lambda *_: 99.0)
    model = tiny_model(layers=1, positions="rotary")
    assert finetune("epochs=1", "batch_clips=2", "accumulate=3", task=Penalised, init=model).finished


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": nn.Identity()}, "without calling it"),
        ({"task": lambda model, _: model}, "It gave a ConformerModel"),
        ({"task": WhisperTask}, "A WhisperTask needs a Whisper"),
        ({"task": type("Each", (CtcTask,), {"losses": lambda *_: {"a": torch.ones(2)}})}, "'a' must be"),
        ({"task": type("Bare", (CtcTask,), {"losses": lambda *_: torch.ones(())})}, "a dict of losses"),
        ({"task": lambda *given: Adapted(*given, nn.LazyLinear(2))}, "cannot be lazy"),
        ({"callbacks": [print]}, "after_step or after_epoch"),
        ({"callbacks": [type("Misspelt", (Callback,), {"on_step": print})()]}, "after_step or after_epoch"),
        ({"init": nn.Linear(1, 1)}, "A Linear is not one of newaconf's models"),
        ({"init": tiny_model().requires_grad_(False)}, "Every weight is frozen"),
        ({"task": lambda *given: Pulled(*given), "nproc": 2}, "cannot be given your code"),
    ],
)
def test_a_mistake_gets_one_clear_message(finetune, options, message):
    with pytest.raises(newaconf.UserError, match=message):
        finetune(**options)


# Models


class Noisy(ConformerModel):
    """It has other arguments than its parent, and a child and a hook that act only in training."""

    def __init__(self, source, rate):
        super().__init__(source.config, source.tokenizer)
        self.load_state_dict(source.state_dict())
        self.rate, self.noise, self.calls = rate, nn.AlphaDropout(), 0
        self.encoder.register_forward_pre_hook(self._add_noise)

    def _add_noise(self, _, inputs):
        self.calls += self.training
        return inputs[0] + self.rate * (self.noise(inputs[0]) - inputs[0]), inputs[1]


def test_the_copy_that_is_trained_has_the_users_classes_hooks_and_frozen_weights(finetune):
    """The tokenizer lacks a letter, so the CTC head grows, and the RNN-T head is dropped."""
    model = Noisy(tiny_model(("<unk>", "▁", *"कखग"), transducer=TransducerConfig(8, 1, 8)), 0.1)
    model.encoder.layers[0].requires_grad_(False)
    model.encoder.layers[1].norm.bias.register_hook(torch.zeros_like)
    columns, recorder, before = [], Recorder(), copy.deepcopy(model.state_dict())
    model.ctc_head.register_full_backward_hook(lambda _, __, grad: columns.append(grad[0].shape[-1]))
    finetune("optimiser.weight_decay=0", init=model, head="ctc", callbacks=[recorder])

    trained, after = recorder.task.model, last_weights()
    assert (type(trained), trained.calls, model.calls) == (Noisy, len(recorder.steps), 0)
    assert columns == [7] * len(recorder.steps)
    same = {name for name in after if "layers" in name and torch.equal(after[name], before[name])}
    assert same == {name for name in after if "layers.0" in name} | {"encoder.layers.1.norm.bias"}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert load_model("exp/checkpoints/best").heads == ["ctc"]


def test_what_a_task_freezes_stays_frozen_in_a_later_stage(finetune):
    def task(model, config):
        made = CtcTask(model, config)
        model.ctc_head.bias.requires_grad_(False)
        return made

    finetune("epochs=1", "freeze.encoder=true", "unfreeze.epochs=1", task=task)
    before, after = tiny_model(layers=1).state_dict(), last_weights()
    assert torch.equal(after["ctc_head.bias"], before["ctc_head.bias"])
    assert not torch.equal(after["encoder.layers.0.norm.bias"], before["encoder.layers.0.norm.bias"])


class Scaled(ConformerModel):
    def __init__(self, config, tokenizer):
        super().__init__(config, tokenizer)
        self.scale = nn.Parameter(torch.full([1], 2.0))

    def log_probs(self, frames):
        return super().log_probs(frames * self.scale)


class ScaledFamily(Scaled):
    FAMILY = "scaled"


def like_tiny(kind):
    source = tiny_model(layers=1)
    return kind(source.config, source.tokenizer)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: like_tiny(Scaled), "has no place for: scale"),
        (lambda _: like_tiny(ScaledFamily), "could not be loaded again"),
        (lambda model: model.ctc_head.register_forward_hook(lambda _, __, y: 2 * y), "changes to ctc_head"),
        (lambda model: setattr(model.encoder, "input_scale", 1.0), "changes to encoder"),
        (lambda model: setattr(model.ctc_head, "forward", lambda x: x), "ctc_head.forward has been replaced"),
    ],
)
def test_a_model_that_its_folder_would_not_be_is_refused_before_training(finetune, work, change, message):
    changed = change(model := tiny_model(layers=1))
    with pytest.raises(newaconf.UserError, match=message):
        finetune(init=changed if isinstance(changed, nn.Module) else model)
    assert not (work / "exp").exists()


def test_a_task_that_adds_weights_to_the_model_is_refused(finetune):
    def task(model, config):
        model.adapter = nn.Linear(2, 2)
        return CtcTask(model, config)

    with pytest.raises(newaconf.UserError, match=r"could not be saved.*adapter"):
        finetune(task=task)


def test_an_adapter_that_starts_at_zero_is_refused_unless_it_serves_only_training(finetune):
    width = tiny_model().ctc_head.in_features
    adapter = nn.Linear(width, width, bias=False)
    nn.init.zeros_(adapter.weight)
    with pytest.raises(newaconf.UserError, match="without your changes to ctc_head"):
        finetune(task=partial(Adapted, adapter=adapter))
    task = partial(Adapted, adapter=adapter, only_in_training=True)
    finetune("optimiser.learning_rate=1e-4", task=task, callbacks=Recorder(last_step=1))
    assert 0 < adapter.weight.abs().max() < 2e-4


def test_a_task_that_changes_a_setting_of_its_model_is_refused(finetune):
    def task(model, config):
        model.encoder.input_scale = 1.0
        return CtcTask(model, config)

    with pytest.raises(newaconf.UserError, match="without your changes to encoder"):
        finetune(task=task)


def test_a_subclass_with_weights_of_its_own_trains_as_a_family(finetune, request):
    FAMILIES.append(ScaledFamily)
    request.addfinalizer(FAMILIES.pop)
    finetune("epochs=1", init=torch.compile(like_tiny(ScaledFamily)))
    assert load_model("exp/checkpoints/best").scale != 2


def test_the_cache_takes_a_task_and_a_hook_above_it_but_no_hook_below(finetune, work):
    model, calls = load_model(tiny_w2v_bert(work / "start")), []
    hook = model.encoder.layers[0].norm.register_forward_hook(lambda *_: None)
    with hook, pytest.raises(newaconf.UserError, match=r"skip your changes to encoder\.layers\.0\.norm"):
        finetune(init=model)
    finetune("epochs=1", "cache.copies=1", init=model, task=Pulled, out="first")
    model = load_model("first/model")
    model.head.narrow.register_forward_hook(lambda module, *_: calls.append(module.training))
    finetune("epochs=1", "cache.copies=1", init=model, task=Pulled)
    assert calls.count(True) == read_jsonl(work / "exp/metrics.jsonl")[0]["step"]


@pytest.mark.parametrize(("write", "kind"), [(tiny_whisper, WhisperTask), (tiny_ctc, CtcTask)])
def test_a_model_from_transformers_keeps_its_hooks_and_frozen_weights(finetune, work, write, kind):
    class Doubled(kind):
        def forward(self, batch):
            return {"doubled": 2 * sum(super().forward(batch).values())}

    write(work / "start")
    model, calls = load_model("start"), []
    name, weight = next((name, each) for name, each in model.named_parameters() if "layers.0" in name)
    weight.requires_grad_(False)
    model.parts.layers[0].register_forward_hook(lambda module, *_: calls.append(torch.is_grad_enabled()))
    finetune("epochs=1", init=model, task=Doubled)
    assert any(calls)
    assert torch.equal(last_weights()[name], weight)
    assert read_jsonl(work / "exp/metrics.jsonl")[0]["loss_doubled"] > 0


SCRIPT = """
import os, sys, torch, newaconf
from newaconf.train import Callback
from tests.helpers import tiny_model
from tests.train.test_own_code import Noisy, Pulled

class Sometimes(Pulled):
    def losses(self, *given):
        losses = super().losses(*given)
        return losses if os.environ["RANK"] == "1" else {"ctc": losses["ctc"]}

class Stop(Callback):
    def after_epoch(self, task, metrics):
        assert task.model.calls and not task.model.ctc_head.bias.requires_grad
        return os.environ["RANK"] == "1"

if __name__ == "__main__":
    model = Noisy(tiny_model(layers=1), 0.1)
    model.ctc_head.bias.requires_grad_(False)
    options = {"init": model, "task": Sometimes, "callbacks": [Stop()], "nproc": int(sys.argv[1])}
    options |= {"device": "cpu", "resume": True}
    newaconf.finetune("data/train.jsonl", "data/dev.jsonl", "exp", changes="epochs=3", **options)
"""


@pytest.mark.slow
@pytest.mark.usefixtures("train")
def test_two_processes_share_their_losses_stop_together_and_resume_under_torchrun(work, monkeypatch):
    (work / "script.py").write_text(SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    for epochs, command in enumerate((["script.py", "2"], [*torchrun, "script.py", "1"]), 1):
        subprocess.run([sys.executable, *command], check=True)
        rows = read_jsonl(work / "exp/metrics.jsonl")
        assert len(rows) == epochs
        assert rows[-1]["loss_constant"] == pytest.approx(1.5)
        assert rows[-1]["loss"] == pytest.approx(rows[-1]["loss_ctc"] + rows[-1]["loss_pull"] + 1.5)
