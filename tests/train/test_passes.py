"""What spares a GPU's host leaves the step as it was: merged batches, rounded lengths and compiled layers."""

import copy
import logging
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from newaconf.model import TransducerConfig, exact_float32, load_model
from newaconf.train import FreezeConfig, MicroBatches, OptimizerConfig, Processes, TrainConfig, TrainStep
from newaconf.train.compiling import LayerCompiler, learning_layers, repays_compiling
from newaconf.train.dataset import collate
from newaconf.train.merging import merge_batches, seconds_that_fit
from tests.helpers import DEVICES, noise, read_jsonl, tiny_model
from tests.pretend_gpu import counting
from tests.train.steps import UNMASKED, first_gradient, make_batches, make_merged, make_train_step
from tests.w2v_berts import tiny_w2v_bert

pytestmark = pytest.mark.usefixtures("_exact_convolutions")

EXACT = replace(UNMASKED, precision="fp32")
HYBRID = TransducerConfig(16, 1, 16)


@pytest.fixture
def _exact_convolutions():
    with exact_float32():
        yield


def clips(*sizes):
    return [(noise(size, size), [2 + size % 3, 5]) for size in sizes]


PAIRS = clips(9001, 4000), clips(6002, 3000), clips(7000, 7001)


def assert_same_gradient(found, expected):
    assert (found - expected)[0].abs() < 1e-5 * expected[0]
    assert (found - expected)[1:].norm() < 1e-4 * expected[1:].norm()


# Merging


@pytest.mark.parametrize("device", DEVICES)
def test_merged_batches_give_the_gradient_that_they_give_one_by_one(device):
    def gradient(step):
        return first_gradient(make_train_step(tiny_model(transducer=HYBRID).to(device), EXACT), step)

    assert_same_gradient(gradient(make_merged(*PAIRS)), gradient(make_batches(*PAIRS)))


def test_merged_batches_move_the_running_statistics_by_their_mean():
    def statistics(step):
        make_train_step(model := tiny_model())(step, 0.0)
        return torch.cat(list(model.encoder.buffers()))

    expected = torch.stack([statistics(make_batches(pair)) for pair in PAIRS]).mean(0)
    torch.testing.assert_close(statistics(make_merged(*PAIRS)), expected)


def test_only_full_batches_are_merged_and_only_within_the_limit():
    seconds, batches = [1, 1, 9, 8, 2, 1, 3, 2, 1], [[0, 1], [2, 3], [8], [6, 7], [4, 5]]
    assert merge_batches(batches, seconds, 2, 18) == [[[0, 1], [4, 5], [6, 7]], [[2, 3]], [[8]]]
    assert sorted(merge_batches(batches, seconds, 2, 1)) == sorted([batch] for batch in batches)
    assert merge_batches([[8]], seconds, 2, 18) == [[[8]]]


@pytest.mark.parametrize(("free", "seconds"), [(4160, 200), (10**6, 600), (100, 0)])
def test_a_pass_may_take_half_of_the_memory_that_the_optimizer_will_leave(monkeypatch, free, seconds):
    answers = {"reset_peak_memory_stats": None, "mem_get_info": (free, 0), "max_memory_allocated": 1100}
    for name, answer in (answers | {"memory_allocated": 1000, "memory_reserved": 1000}).items():
        monkeypatch.setattr(torch.cuda, name, lambda _, answer=answer: answer)
    assert seconds_that_fit(lambda: None, 10, parameters=10, device=torch.device("cuda")) == seconds


def test_a_run_that_merges_and_compiles_is_the_same_and_resumes_with_other_memory(train, work, monkeypatch):
    settings = ["dropout=0", "spec_augment={frequency_masks: 0, time_masks: 0}", "batch_seconds=99"]
    options = [f"--set={each}" for each in (*settings, "epochs=2", "batch_clips=2", "accumulate=4")]
    train(*options, out="plain")
    limits, merged, step = [99.0, 0.0, 99.0], [], TrainStep.__call__

    def measure(rehearse, *_):
        rehearse()
        return limits.pop()

    def record(self, batches, rate):
        merged.append([batch.merged for batch in batches.mine])
        return step(self, batches, rate)

    monkeypatch.setattr("newaconf.train.trainer.seconds_that_fit", measure)

    def compiled(layer, x, *inputs):
        compiled_clips.add(len(x))
        return type(layer).forward(layer, x, *inputs)

    compiled_clips = set()
    monkeypatch.setattr(torch, "compile", lambda *_, **__: compiled)
    monkeypatch.setattr("newaconf.train.compiling._BACKEND", "eager")
    monkeypatch.setattr("newaconf.train.trainer.repays_compiling", lambda *_: True)
    monkeypatch.setattr(TrainStep, "__call__", record)
    for hours in (0, 0, 1):
        train(*options, "--max-hours", hours)
    assert merged == [[4], [1, 1], [4], [2]]
    assert compiled_clips == {8, 2, 4}
    plain, found = (
        [row["loss"] for row in read_jsonl(work / run / "metrics.jsonl")] for run in ("plain", "exp")
    )
    assert found == pytest.approx(plain, rel=1e-4)


@pytest.mark.gpu
def test_a_gpu_has_room_to_merge_a_tiny_models_batches(train, monkeypatch):
    passes, step = [], TrainStep.__call__

    def record(self, batches, rate):
        passes.append(len(batches.mine))
        return step(self, batches, rate)

    monkeypatch.setattr(TrainStep, "__call__", record)
    assert (
        train("--set=batch_clips=2", "--set=accumulate=3", "--set=batch_seconds=99", device="cuda").status
        == 0
    )
    assert set(passes) == {1}


# Rounded lengths


@pytest.mark.parametrize("kind", ["reflect", "zeros", "rotary", "w2v-bert", "cached"])
def test_rounding_a_batchs_length_up_changes_neither_loss_nor_gradient(kind, tmp_path, monkeypatch):
    inputs = [torch.from_numpy(noise(size, size)) for size in (16_400, 9000)]
    if kind in ("w2v-bert", "cached"):
        released = load_model(tiny_w2v_bert(tmp_path))
        model = released.adapted(tiny_model().tokenizer, released.text, ["ctc"], None)
        monkeypatch.setattr("newaconf.model.w2v_bert.HAS_INT8", False)  # As on a GPU.
    else:
        model = (
            tiny_model(positions="rotary") if kind == "rotary" else tiny_model(edges=kind, transducer=HYBRID)
        )
    if kind == "cached":
        inputs = [torch.randn(frames, model.parts.width) for frames in (65, 30)]
    config = replace(EXACT, freeze=FreezeConfig(kind == "cached"))
    items = [(each, np.array([2, 3])) for each in inputs]
    plain, rounded = (collate(items, torch.device(name), cached=kind == "cached") for name in ("cpu", "meta"))
    assert 1.1 < rounded.inputs.shape[1] / plain.inputs.shape[1] <= 1.125
    assert_same_gradient(
        *(
            first_gradient(make_train_step(copy.deepcopy(model), config), MicroBatches([batch], 2))
            for batch in (rounded, plain)
        )
    )


# Compiling


def compiled_step(model, config=EXACT, merged=False):
    train_step = make_train_step(model, config)
    train_step.compiler = LayerCompiler(learning_layers(model), merged)
    return train_step


@pytest.fixture
def _fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def case(device, backend, *marks, positions="relative", precision="fp32", merged=True):
    values = device, backend, positions, precision, merged
    return pytest.param(*values, marks=marks, id="-".join(map(str, values)))


@pytest.mark.usefixtures("_fresh_compiler")
@pytest.mark.parametrize(
    ("device", "backend", "positions", "precision", "merged"),
    [
        case("cpu", "eager"),
        case("cpu", "aot_eager", pytest.mark.slow, precision="fp16", merged=False),
        case("cpu", "aot_eager", pytest.mark.slow, positions="rotary", precision="bf16", merged=False),
        case("cpu", "inductor", pytest.mark.slow),
        case("cuda", "inductor", pytest.mark.gpu),
    ],
)
def test_one_graph_serves_every_layer_and_shape(monkeypatch, device, backend, positions, precision, merged):
    monkeypatch.setattr("newaconf.train.compiling._BACKEND", backend)
    model, config = tiny_model(positions=positions).to(device), replace(EXACT, precision=precision)
    make_step = make_merged if merged else lambda *batches: make_batches(list(chain(*batches)))
    steps = [make_step(*PAIRS), make_step(clips(30_000, 2000), PAIRS[0]), make_batches(clips(5000))]
    for step in steps:
        plain, compiled = make_train_step(copy.deepcopy(model), config), compiled_step(model, config, merged)
        expected, found = first_gradient(plain, step), first_gradient(compiled, step)
        assert compiled.compiler
        if precision == "fp32":
            assert_same_gradient(found, expected)
        assert (found - expected)[1:].norm() < 0.03 * expected[1:].norm()
        torch.testing.assert_close(dict(model.named_buffers()), dict(plain.task.model.named_buffers()))
    assert (counters["stats"]["unique_graphs"], counters["graph_break"]) == (1, {})
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.usefixtures("_fresh_compiler")
def test_dropout_does_not_break_the_graph(monkeypatch):
    monkeypatch.setattr("newaconf.train.compiling._BACKEND", "eager")
    train_step = compiled_step(tiny_model(layers=1), TrainConfig(precision="fp16"))
    assert train_step(make_batches(PAIRS[0]), 1e-3).isfinite()
    assert (counters["stats"]["unique_graphs"], counters["graph_break"]) == (1, {})


@pytest.mark.parametrize("where", ["compile", "forward", "backward"])
def test_a_failure_of_the_compiler_costs_neither_the_run_nor_the_step(monkeypatch, caplog, where):
    calls = []

    def fail(*_):
        raise RuntimeError("Cannot find a working triton installation.\nAdvice")

    def compiled(layer, *inputs):
        """It fails in the second pass, when there already are gradients and new statistics."""
        output = type(layer).forward(layer, *inputs)
        calls.append(layer)
        if len(calls) == 3:
            output.register_hook(fail) if where == "backward" else fail()
        return output

    monkeypatch.setattr("newaconf.train.compiling._BACKEND", "eager")
    monkeypatch.setattr(torch, "compile", lambda *_, **__: fail() if where == "compile" else compiled)
    steps = make_train_step(tiny_model(), EXACT), compiled_step(tiny_model())
    with caplog.at_level(logging.WARNING):
        losses = [[step(make_batches(*PAIRS), 1e-3) for _ in range(2)] for step in steps]
    torch.testing.assert_close(*losses, atol=0, rtol=0)
    torch.testing.assert_close(*(step.state_dict()["model"] for step in steps), atol=0, rtol=0)
    assert caplog.text.count("Cannot find a working triton") == 1


@pytest.mark.parametrize(
    ("device", "count", "layer_passes", "seconds_left", "repays"),
    [
        ("cuda", 1, 1e6, 3600, True),
        ("cuda", 1, 1e4, 3600, False),
        ("cuda", 1, 1e6, 0, False),
        ("cuda", 2, 1e6, 3600, False),
        ("cpu", 1, 1e6, 3600, False),
    ],
)
def test_only_a_long_run_on_one_gpu_compiles(device, count, layer_passes, seconds_left, repays):
    assert repays_compiling(Processes(torch.device(device), 0, count), layer_passes, seconds_left) is repays


# Counting


@pytest.mark.pretend_gpu
def test_the_update_takes_as_many_operations_for_any_number_of_layers_and_never_waits():
    def operations(layers):
        config = TrainConfig(optimiser=OptimizerConfig("muon"))
        train_step, step = (
            make_train_step(tiny_model(layers=layers).to("pretend"), config),
            make_merged(*PAIRS),
        )
        train_step(step, 1e-3)
        with counting() as whole:
            train_step(step, 1e-3)
        with counting() as network:
            train_step._accumulate_gradients(step)
        assert whole.waits == network.waits
        return whole.operations - network.operations

    assert operations(1) == operations(3)
