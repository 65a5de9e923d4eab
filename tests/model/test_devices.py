"""What GPUs lack, played on the CPU: float64, kernels for an old card, and the range of float32."""

import copy

import pytest
import soundfile
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import newaconf
from newaconf.decode import decode_greedily
from newaconf.inference import Recognizer
from newaconf.model import TransducerConfig, has_fast_bf16, load_model, pad, save_model
from newaconf.text import Tokenizer
from tests.decode.searches import PIECES, tiny_lm
from tests.helpers import RATE, bursts, tiny_model
from tests.w2v_berts import tiny_w2v_bert

CLIPS = [bursts(RATE), bursts(RATE // 2, seed=1)]


@pytest.fixture(autouse=True)
def _without_int8(monkeypatch):
    monkeypatch.setattr("newaconf.model.w2v_bert.HAS_INT8", False)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    start = load_model(tiny_w2v_bert(tmp_path_factory.mktemp("released")))
    w2v_bert = start.adapted(Tokenizer.from_pieces(PIECES), start.text, ["ctc"], None).eval()
    return {
        "relative": tiny_model(PIECES, transducer=TransducerConfig(8, 1, 8, max_symbols=2)),
        "rotary": tiny_model(PIECES, positions="rotary"),
        "w2v-bert": w2v_bert,
    }


class WithoutFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        if any(
            getattr(each, "dtype", None) in (torch.float64, torch.complex128) for each in tree_leaves(result)
        ):
            raise TypeError(f"{operation} made a float64 tensor, which MPS does not support")
        return result


@pytest.mark.parametrize(
    ("family", "head"), [("relative", "ctc"), ("relative", "rnnt"), ("rotary", "ctc"), ("w2v-bert", "ctc")]
)
def test_decoding_needs_no_float64(models, tmp_path, monkeypatch, family, head):
    asr = Recognizer(models[family], "cpu")
    search = asr.beam_search(tiny_lm(tmp_path, "words"), head=head, beam=4)

    def decode():
        fused = asr.transcribe(CLIPS, RATE, search=search, n_best=1)
        greedy = asr.map_encoded(CLIPS, lambda encoded: decode_greedily(asr.model, head, encoded), RATE)
        return [each.text for each in (*fused, *greedy)], [each.n_best[0].score for each in fused]

    texts, scores = decode()
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    with WithoutFloat64():
        assert decode() == (texts, pytest.approx(scores, abs=1e-3))
        with pytest.raises(TypeError, match="float64"):
            torch.zeros(1).double()


class GpuWithoutKernels(TorchFunctionMode):
    """It can hold zeros and copy them, as a P100 does under a torch that was built for newer cards."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if str(options.get("device")).startswith("cuda"):
            if function not in (torch.zeros, torch.empty):
                raise RuntimeError(
                    "CUDA error: no kernel image is available for execution on the device\nMore."
                )
            options = options | {"device": "cpu"}
        return function(*arguments, **options)


def test_a_gpu_without_kernels_is_passed_over_unless_it_is_named(cli, tmp_path, monkeypatch):
    save_model(tiny_model(), model := tmp_path / "model")
    soundfile.write(audio := tmp_path / "a.wav", CLIPS[0], RATE)
    expected = cli("transcribe", model, audio, "--device", "cpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with GpuWithoutKernels():
        assert newaconf.load(model).model.device.type == "cpu"
        by_default, named = (
            cli("transcribe", model, audio),
            cli("transcribe", model, audio, "--device", "cuda"),
        )
    assert (by_default.status, by_default.out) == (0, expected.out)
    assert "Using the CPU" in by_default.err
    assert named.status == 1
    assert "no kernel image" in " ".join(named.err.split())


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("family", ["relative", "rotary", "w2v-bert"])
@torch.no_grad()
def test_attention_scores_past_the_range_of_fp16_give_what_fp32_gives(models, family, training):
    """Queries, keys and positions fit in fp16, and their products, over 500 * 500, do not."""
    model = copy.deepcopy(models[family]).train(training)
    for name, weight in model.named_parameters():
        if name.endswith(("attention.query.weight", "attention.key.weight")):
            weight.zero_()
        elif name.endswith(("attention.query.bias", "attention.key.bias")):
            weight.fill_(512)
        elif name.endswith(("attention.position.weight", "attention.distances.weight")):
            # Whole numbers, so that rounding does not change which distance wins.
            weight.copy_(512 * torch.eye(*weight.shape))
    audio = pad([torch.from_numpy(clip) for clip in CLIPS], model.device)
    expected = model.encode(*audio).frames
    with torch.autocast("cpu", torch.float16):
        found = model.encode(*audio).frames
    assert expected.isfinite().all()
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0)


@pytest.mark.parametrize("is_new", [False, True])
def test_bf16_is_fast_only_where_it_is_native(monkeypatch, is_new):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0) if is_new else (7, 5))
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_new)
    assert [has_fast_bf16(torch.device(name)) for name in ("cuda", "cpu", "mps")] == [is_new, is_new, False]
