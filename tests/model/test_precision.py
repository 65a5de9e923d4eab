"""Products in 8 and 16 bits against torch's own in float32, and the choice between them."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import soundfile
import torch
from torch import nn

import newaconf
from newaconf.inference import Recognizer
from newaconf.model import encode_in, load_model, pad, save_model, use_precision
from newaconf.model.conformer import FeedForward
from newaconf.model.cpu_kernels import SubsamplingConv2d
from newaconf.model.int8_kernels import round_activated_rows
from newaconf.model.low_precision import HAS_FAST_INT8, Linear, int8_works, project
from newaconf.model.w2v_bert import W2vBertEncoder, W2vBertEncoderConfig
from newaconf.utils.errors import UserError
from tests.helpers import RATE, bursts, tiny_model
from tests.w2v_berts import tiny_w2v_bert

pytestmark = pytest.mark.skipif(not HAS_FAST_INT8, reason="the 8-bit kernels are for x86")

LOWER = ["int8", "bf16"]
CLIPS = [bursts(samples, samples) for samples in (1, 159, 700, 9000, 9161, 30_000)]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def run_in(precision, function, *arguments):
    with use_precision(precision):
        return function(*arguments)


def assert_near(found, expected, share):
    assert 0 < (found - expected).norm() < share * expected.norm()


@pytest.mark.parametrize("precision", LOWER)
@torch.no_grad()
def test_products_neither_overflow_nor_let_a_loud_frame_blur_a_quiet_one(precision):
    linear = Linear(256, 8, bias=False)
    linear.weight[0] = 1
    x = torch.stack([torch.full((256,), 1e4), -torch.ones(256), 1e-3 * torch.randn(256), torch.zeros(256)])
    error = (run_in(precision, linear, x) - linear(x)).norm(dim=1)
    assert error.any()
    assert (error <= 0.03 * linear(x).norm(dim=1)).all()


def test_int8_is_the_arithmetic_of_integers_for_one_layer_or_several():
    layers, x = [Linear(64, 8), Linear(64, 8)], torch.randn(2, 5, 64)

    def rounded(rows, largest):
        scales = rows.abs().amax(-1, keepdim=True) / largest
        return (rows / scales).round() * scales

    for layer, together in zip(layers, run_in("int8", project, x, *layers), strict=True):
        expected = rounded(x, 127) @ rounded(layer.weight, 63).T + layer.bias
        torch.testing.assert_close(together, expected)
        assert torch.equal(run_in("int8", layer, x), together)


def test_a_layer_that_was_wrapped_is_still_called():
    layers, x = [Linear(8, 8), nn.Sequential(Linear(8, 8), nn.ReLU())], torch.randn(3, 8)
    assert run_in("int8", project, x, *layers)[1].min() == 0


class Doubled(nn.LayerNorm):
    def forward(self, x):
        return 2 * super().forward(x)


def double(layer):
    layer.register_forward_hook(lambda _layer, _inputs, output: 2 * output)


CHANGES = {
    "hooked": lambda layer: double(layer.attention.value),
    "hooked_norm": lambda layer: double(layer.feed_forward1.norm),
    "hooked_input": lambda layer: layer.feed_forward1.expand.register_forward_pre_hook(lambda _, x: -x[0]),
    "hooked_output": lambda layer: double(layer.feed_forward1.output),
    "hooked_dropout": lambda layer: double(layer.feed_forward1.dropout),
    "hooked_positions": lambda layer: double(layer.attention.position),
    "patched": lambda layer: setattr(layer.attention.value, "forward", torch.sin),
    "subclassed_norm": lambda layer: setattr(layer.feed_forward1, "norm", Doubled(32)),
    "other_norm": lambda layer: setattr(layer.feed_forward1, "norm", nn.RMSNorm(32)),
    "norm_without_bias": lambda layer: setattr(layer.feed_forward1, "norm", nn.LayerNorm(32, bias=False)),
    "key_without_bias": lambda layer: setattr(layer.attention.key, "bias", None),
    "wrapped_positions": lambda layer: setattr(layer.attention, "position", nn.Sequential(Linear(32, 32))),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_to_a_layer_has_the_effect_that_it_has_in_fp32(change):
    model, clips = tiny_model(width=32, layers=1), [torch.from_numpy(CLIPS[4])]
    layer = model.encoder.layers[0]
    # Or else these modules would add too little to tell.
    for weight in (
        layer.attention.position.weight,
        layer.attention.value.weight,
        layer.feed_forward1.output.weight,
    ):
        weight *= 10
    model.encoder.input_scale = 1.0
    before = encode_in("int8", model, clips).frames
    CHANGES[change](layer)
    found, exact = (encode_in(precision, model, clips).frames for precision in ("int8", "fp32"))
    assert_near(found, exact, 0.05)
    if not change.endswith(("bias", "other_norm")):
        assert (found - exact).norm() < (before - exact).norm() / 2


def test_auto_leaves_a_model_with_hooks_or_foreign_layers_in_fp32():
    asr, shapes = Recognizer(tiny_model(width=192, layers=1), "cpu"), []
    with asr.model.encoder.register_forward_hook(lambda _, __, output: shapes.append(output.frames.shape)):
        asr.transcribe(CLIPS[3:5], RATE)
    assert [shape[0] for shape in shapes] == [2]
    assert asr.precision == "int8"
    asr.model.encoder.layers[0].norm = Doubled(192)
    assert asr.precision == "fp32"


@pytest.mark.parametrize(
    "name", ["feed_forward1.expand", "attention.value", "attention.position", "convolution.output"]
)
def test_one_row_that_is_edited_through_data_is_noticed(name):
    asr = Recognizer(tiny_model(layers=1), "cpu", "int8")
    before = asr.log_probs(CLIPS[3], RATE)
    weight = asr.model.encoder.layers[0].get_submodule(name).weight
    weight.data[1, 1:] = weight.data[1, 1:].flip(0)
    after = asr.log_probs(CLIPS[3], RATE)
    assert not torch.equal(after, before)
    assert torch.equal(after, Recognizer(copy.deepcopy(asr.model), "cpu", "int8").log_probs(CLIPS[3], RATE))


@pytest.mark.parametrize("operator", ["qlinear_pointwise", "qconv_pointwise"])
@pytest.mark.parametrize("is_missing", [True, False])
def test_auto_is_fp32_if_torch_has_changed_an_operator(monkeypatch, caplog, operator, is_missing):
    real = getattr(torch.ops.onednn, operator)
    wrong = None if is_missing else SimpleNamespace(default=lambda *arguments: 2 * real(*arguments))
    monkeypatch.setattr(torch.ops.onednn, operator, wrong)
    model, w2v_bert = (
        tiny_model(width=192, layers=1),
        W2vBertEncoder(W2vBertEncoderConfig(1, 8, 2, 8, 3, 4, 2)),
    )
    state = torch.get_rng_state()
    int8_works.cache_clear()
    try:
        assert Recognizer(model, "cpu").precision == w2v_bert.precision == "fp32"
        with pytest.raises(UserError, match="this version of torch"):
            Recognizer(model, "cpu", "int8")
    finally:
        int8_works.cache_clear()
    assert "8 bits" in caplog.text
    assert torch.equal(torch.get_rng_state(), state)


def test_auto_is_fp32_if_numba_does_not_load(monkeypatch, caplog):
    monkeypatch.delattr("newaconf.model.int8_kernels")
    monkeypatch.delitem(sys.modules, "newaconf.model.int8_kernels")
    monkeypatch.delitem(sys.modules, "newaconf.utils.compiling")
    monkeypatch.setitem(sys.modules, "numba", None)
    int8_works.cache_clear()
    try:
        assert Recognizer(tiny_model(width=192, layers=1), "cpu").precision == "fp32"
    finally:
        int8_works.cache_clear()
    assert "numba" in caplog.text


@pytest.mark.parametrize("bias", [torch.ones(1), torch.ones(128).half(), torch.randn(256)[::2]])
@torch.no_grad()
def test_an_unusual_bias_is_read_as_torch_reads_it(bias):
    block, x = FeedForward(64, 2).eval(), torch.randn(20, 64)
    block.expand.bias = nn.Parameter(bias.float())
    expected = block(x)
    block.expand.bias = nn.Parameter(bias)
    assert_near(run_in("int8", block, x), expected, 0.03)
    assert run_in("int8", block, x[None, :0]).shape == (1, 0, 64)


@torch.no_grad()
def test_a_channel_that_a_norm_makes_huge_blurs_no_other():
    block, x = FeedForward(64, 1).eval(), torch.randn(20, 64)
    run_in("int8", block, x)
    block.norm.weight[:3] = torch.tensor([300.0, 0.0, 1.0])
    block.expand.weight[:, :3] *= torch.tensor([1 / 300, 1.0, 0.0])
    assert_near(run_in("int8", block, x), block(x), 0.02)


@pytest.mark.parametrize("columns", [1, 31, 1000])
def test_the_fused_activation_is_torchs_silu_rounded_to_the_nearest_byte(columns):
    sums, bias, scales = torch.randn(40, columns), torch.randn(columns), torch.logspace(-3, 6, 40)
    exact = nn.functional.silu(sums * scales[:, None] + bias)
    rounded, peaks = torch.empty(40, columns, dtype=torch.uint8), scales.clone()
    round_activated_rows(sums.numpy(), bias.numpy(), 127, 128, rounded.numpy(), peaks.numpy())
    steps = peaks[:, None] / 127
    torch.testing.assert_close(peaks, exact.abs().amax(1), atol=2e-4, rtol=1e-6)
    assert (((rounded.float() - 128) * steps - exact).abs() <= 0.501 * steps + 2e-4).all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@torch.no_grad()
def test_rounding_hides_no_value_that_is_not_finite_and_spreads_none(value):
    x = torch.randn(3, 64)
    x[1, 40] = value
    for layer in Linear(64, 8), FeedForward(64, 2).eval():
        assert run_in("int8", layer, x).isfinite().all(1).tolist() == [True, False, True]


@torch.no_grad()
def test_a_weight_that_is_stored_transposed_gives_the_same_product():
    linear, x = Linear(64, 8), torch.randn(3, 64)
    expected = run_in("int8", linear, x)
    linear.weight = nn.Parameter(linear.weight.T.contiguous().T)
    assert torch.equal(run_in("int8", linear, x), expected)


@pytest.mark.parametrize("precision", LOWER)
@pytest.mark.parametrize("frames", [1, 8])
def test_the_subsampling_convolution(precision, frames):
    conv, x = SubsamplingConv2d(16, 8), torch.randn(1, 16, frames, 5).relu()
    assert_near(run_in(precision, conv, x), nn.Conv2d.forward(conv, x), 0.02)


@pytest.mark.parametrize("precision", LOWER)
def test_rounded_weights_follow_the_real_ones(precision):
    linear, x = Linear(64, 8), torch.randn(3, 64)

    def learn():
        linear(x).sum().backward()
        torch.optim.AdamW(linear.parameters(), lr=0.1, fused=True).step()

    for change in (
        lambda: None,
        learn,
        lambda: linear.load_state_dict(Linear(64, 8).state_dict()),
        lambda: linear.weight.data.mul_(2),
        lambda: linear.bias.detach()[1].add_(3),
        lambda: setattr(linear, "weight", nn.Parameter(-linear.weight.detach())),
    ):
        change()
        assert_near(run_in(precision, linear, x), linear(x), 0.02)
    for copied in (copy.deepcopy(linear), pickle.loads(pickle.dumps(linear))):
        assert torch.equal(run_in(precision, copied, x), run_in(precision, linear, x))


@pytest.mark.parametrize(
    ("precision", "shape"),
    [
        ("int8", {}),
        ("int8", {"positions": "rotary", "edges": "reflect"}),
        ("int8", {"width": 36, "depthwise_subsampling": True, "subsampling_factor": 8}),
        ("bf16", {}),
    ],
)
@torch.no_grad()
def test_a_clip_is_near_fp32_and_has_the_same_bits_in_any_batch(precision, shape, monkeypatch):
    monkeypatch.setattr("newaconf.model.conformer._KEPT_POSITIONS", 20)  # The last clip is longer.
    model, clips = tiny_model(**shape), list(map(torch.from_numpy, CLIPS))
    together, exact = encode_in(precision, model, clips), model(*pad(clips, model.device))
    assert together.frames.isfinite().all()
    assert torch.equal(together.lengths, exact.lengths)
    for row, length in enumerate(exact.lengths.tolist()):
        found = together.frames[row, :length]
        assert torch.equal(found, encode_in(precision, model, [clips[row]]).frames[0, :length])
        if length:
            assert_near(found, exact.frames[row, :length], 0.03)


@torch.no_grad()
def test_clips_that_are_encoded_one_by_one_keep_their_intermediate_frames(tmp_path):
    released = load_model(tiny_w2v_bert(tmp_path))
    model = released.adapted(tiny_model().tokenizer, released.text, ["ctc"], None).eval()
    clips = list(map(torch.from_numpy, CLIPS[-2:]))
    together, alone = encode_in("int8", model, clips), model(*pad(clips[:1], model.device))
    assert torch.equal(together.intermediate[0, : alone.lengths[0]], alone.intermediate[0])
    assert not torch.equal(alone.intermediate, alone.frames)


def test_cores_share_the_batches_and_leave_the_thread_count_alone(three_threads):
    asr, counts = Recognizer(tiny_model(), "cpu", "int8"), set()

    def frames(encoded):
        counts.add((torch.get_num_threads(), torch.is_grad_enabled()))
        return [row[:length] for row, length in zip(encoded.frames, encoded.lengths, strict=True)]

    together = asr.map_encoded(CLIPS, frames, RATE)
    assert all(map(torch.equal, together, (asr.map_encoded([clip], frames, RATE)[0] for clip in CLIPS)))
    assert counts == {(1, False)}
    with ThreadPoolExecutor(1) as new_thread:
        assert torch.get_num_threads() == new_thread.submit(torch.get_num_threads).result() == 3


def test_a_clip_that_overflows_is_not_rounded_to_something_finite_and_spoils_no_other():
    clip = torch.from_numpy(CLIPS[-1])
    good, bad = encode_in("int8", tiny_model(), [clip, 1e25 * clip]).frames
    assert (good.isfinite().all(), bad.isfinite().any()) == (True, False)


def test_auto_is_int8_only_for_a_wide_model_and_only_for_transcribing(monkeypatch):
    wide = tiny_model(width=192, layers=1)
    auto, fp32, int8 = (Recognizer(wide, "cpu", each) for each in ("auto", "fp32", "int8"))
    assert (auto.precision, Recognizer(wide, "cpu", "reference").precision) == ("int8", "fp32")
    assert Recognizer(tiny_model(), "cpu").precision == "fp32"
    assert auto.transcribe(CLIPS[-1], RATE) == int8.transcribe(CLIPS[-1], RATE)
    assert torch.equal(auto.log_probs(CLIPS[-1], RATE), fp32.log_probs(CLIPS[-1], RATE))
    assert_near(int8.log_probs(CLIPS[-1], RATE), fp32.log_probs(CLIPS[-1], RATE), 0.01)

    monkeypatch.setattr("newaconf.model.conformer_model.HAS_FAST_INT8", False)
    monkeypatch.setattr("newaconf.model.precision.HAS_INT8", False)
    assert auto.precision == "fp32"
    for setting, message in (("int8", "x86"), ("fp16", "one of auto")):
        with pytest.raises(UserError, match=message):
            Recognizer(wide, "cpu", setting)


def test_a_model_still_learns_after_transcribing():
    model = tiny_model()
    Recognizer(model, "cpu", "int8").transcribe(CLIPS[-1], RATE)
    model.log_probs(model(*pad([torch.from_numpy(CLIPS[-1])], model.device)).frames).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_a_draft_in_any_precision_is_kept_unless_another_is_named(cli, tmp_path):
    save_model(tiny_model(width=192, layers=1), model := tmp_path / "model")
    soundfile.write(audio := tmp_path / "a.wav", CLIPS[-1], RATE)
    for made, same, other in (("fp32", "reference", "int8"), ("auto", "int8", "fp32")):
        newaconf.transcribe(model, audio, output := tmp_path / f"{made}.txt", device="cpu", precision=made)
        command = "transcribe", model, audio, "-o", output, "--device", "cpu", "--precision"
        assert all("Nothing is new" in cli(*command, each).err for each in ("auto", same))
        assert "other options" in cli(*command, other).err
