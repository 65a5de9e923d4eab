"""An exported model, run by the programs that it is exported for.

An export takes 20 s, so the quick tests share two: one of IndicConformer, and one of a tiny hybrid.
"""

import copy
import json
import sys
from dataclasses import replace
from itertools import groupby

import numpy as np
import onnx
import onnx_asr
import onnxruntime
import pytest
import torch
from sherpa_onnx import OfflineRecognizer

import newaconf
from newaconf.audio import Clip, read_audio
from newaconf.cli import main
from newaconf.decode import ctc_greedy, decode_greedily
from newaconf.model import FrontendConfig, TransducerConfig, pad, save_model, standardise
from newaconf.port import export_onnx
from newaconf.port.onnx_graphs import Features, is_as_built
from newaconf.port.onnx_parts import trace
from newaconf.scoring import score
from tests.helpers import RATE, ROOT, TONES, noise, read_jsonl, snapshot, tiny_model
from tests.port.archives import NEMO_3, Archive

# These models are too small to share out, and idle threads would spin while other tests need the cores.
ONE_THREAD = onnxruntime.SessionOptions()
ONE_THREAD.intra_op_num_threads = 1


def load_in_onnx_asr(kind, folder, **options):
    return onnx_asr.load_model(kind, folder, sess_options=ONE_THREAD, **options)


def sherpa_results(recognizer, clips):
    streams = [recognizer.create_stream() for _ in clips]
    for stream, clip in zip(streams, clips, strict=True):
        stream.accept_waveform(RATE, clip)
        recognizer.decode_stream(stream)
    return [stream.result for stream in streams]


def by_sherpa(recognizer, clips):
    return [" ".join(result.text.split()) for result in sherpa_results(recognizer, clips)]


def sherpa_transducer(folder, encoder="encoder-model", suffix=".onnx"):
    files = (f"{folder / stem}{suffix}" for stem in (encoder, "decoder", "joiner"))
    return OfflineRecognizer.from_transducer(*files, f"{folder}/tokens.txt", model_type="nemo_transducer")


def sherpa_ctc(folder, suffix=".onnx"):
    return OfflineRecognizer.from_nemo_ctc(f"{folder}/model{suffix}", f"{folder}/tokens.txt")


def sherpa_on_samples(folder, suffix=".onnx"):
    return OfflineRecognizer.from_omnilingual_asr_ctc(
        f"{folder}/model-samples{suffix}", f"{folder}/tokens.txt"
    )


@torch.no_grad()
def encode(model, clips):
    return model.encode(*pad(list(map(torch.from_numpy, clips)), model.device))


def run_graph(path, features, lengths):
    """The first output for features [batch, frames, mels]."""
    inputs = {"audio_signal": features.mT.numpy(), "length": lengths.numpy()}
    return torch.from_numpy(onnxruntime.InferenceSession(path, ONE_THREAD).run(None, inputs)[0])


def unnormalised(model, clips, monkeypatch):
    """Log-mels with a floor, as sherpa-onnx hands them over, and their lengths."""
    with monkeypatch.context() as patch:
        patch.setattr("newaconf.model.features.standardise", lambda log_mels, _: log_mels)
        patch.setattr("newaconf.model.features.LOG_GUARD", 0)
        log_mels, lengths = model.frontend(*pad(list(map(torch.from_numpy, clips)), model.device))
    return log_mels.clamp(min=np.log(np.finfo(np.float32).eps)), lengths


def our_features(model, clips):
    features, lengths = model.frontend(*pad(list(map(torch.from_numpy, clips)), model.device))
    return features.mT.numpy(), lengths.numpy()


def by_onnx_asr_on_our_features(folder, model, clips):
    loaded = load_in_onnx_asr("nemo-conformer-rnnt", folder)
    loaded.asr._preprocessor = lambda *_: our_features(model, clips)
    return [" ".join("".join(each.tokens).split()) for each in loaded.with_timestamps().recognize(clips)]


def by_sherpa_on_our_features(folder, model, clips, scratch):
    """It takes no features, so it gets an encoder that always answers as the real one did to ours."""
    session = onnxruntime.InferenceSession(folder / "encoder-model.onnx", ONE_THREAD)
    encoder, texts = onnx.load(folder / "encoder-model.onnx"), []
    for clip in clips:
        answers = session.run(
            None, dict(zip(("audio_signal", "length"), our_features(model, [clip]), strict=True))
        )
        for field in ("node", "initializer", "value_info"):
            encoder.graph.ClearField(field)
        for output, answer in zip(encoder.graph.output, answers, strict=True):
            value = onnx.numpy_helper.from_array(answer)
            encoder.graph.node.append(onnx.helper.make_node("Constant", [], [output.name], value=value))
        onnx.save(encoder, scratch / "constant.onnx")
        texts += by_sherpa(sherpa_transducer(folder, scratch / "constant"), [clip])
    return texts


def exported(source, folder, language=None):
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(source), str(folder), *(["--language", language] if language else [])])
    return newaconf.load(source, device="cpu", language=language).model, folder


@pytest.fixture(scope="module")
def indic(shared, tmp_path_factory):
    """IndicConformer, its export, and upstream's transcripts."""
    source = shared / "checkpoints/indicconformer"
    model, folder = exported(source / "small.nemo", tmp_path_factory.mktemp("onnx"), "ne")
    return model, folder, read_jsonl(source / "expected.jsonl")


@pytest.fixture(scope="module")
def traces():
    """The parts of `hybrid`'s graphs, by the class of their module."""
    return {}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory, traces):
    """As training makes one. Its predictor's weights are large, so that what it has said matters."""
    pieces, transducer = ("▁", *TONES, "<unk>"), TransducerConfig(8, 2, 12, "tanh", max_symbols=3)
    model = tiny_model(pieces, transducer=transducer, positions="rotary", layers=2)
    model.set_default_head("rnnt")
    for parameter in model.transducer.parameters():
        parameter.data.normal_(0, 0.7)
    model.transducer.output.bias.data[pieces.index("<unk>")] = -100  # Each program spells it its own way.
    # Otherwise one piece would win on nearly every frame.
    model.ctc_head.bias.data = -model.ctc_head.weight.data @ encode(model, [noise(30_000)]).frames[0].mean(0)
    model.ctc_head.bias.data[pieces.index("<unk>")] = -100
    folder = tmp_path_factory.mktemp("hybrid")
    save_model(model, folder)

    def kept_trace(module, *example, **options):
        return traces.setdefault(type(module), trace(module, *example, **options))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("newaconf.port.onnx_graphs.trace", kept_trace)
        return exported(folder, folder / "onnx")


@pytest.fixture
def hybrid_again(hybrid, traces, monkeypatch):
    """A copy of `hybrid`'s model, whose export traces only the parts that the first did not have."""

    def kept_trace(module, *example, **options):
        return traces.get(type(module)) or trace(module, *example, **options)

    monkeypatch.setattr("newaconf.port.onnx_graphs.trace", kept_trace)
    return copy.deepcopy(hybrid[0])


@pytest.mark.parametrize(
    ("head", "stems"),
    [
        ("ctc", ("model", "model-samples")),
        ("rnnt", ("encoder-model", "decoder", "joiner", "decoder_joint-model")),
    ],
)
def test_a_model_with_one_head_replaces_an_earlier_export(cli, hybrid, hybrid_again, tmp_path, head, stems):
    model, (_, whole), out = hybrid_again, hybrid, tmp_path / "onnx"
    setattr(model, "transducer" if head == "ctc" else "ctc_head", None)
    model.config = model.config.trained(model.config.text, [head], model.config.transducer)
    save_model(model, tmp_path / "model")
    out.mkdir()
    for path in whole.iterdir():
        (out / path.name).write_text("an earlier model's")
    assert "--overwrite" in cli("export", tmp_path / "model", out).err
    assert f"'nemo-conformer-{head}'" in cli("export", tmp_path / "model", out, "--overwrite").err
    names = [stem + suffix for stem in stems for suffix in (".onnx", ".int8.onnx")]
    graphs = {path.name: path.read_bytes() for path in out.glob("*.onnx")}
    assert graphs == {name: (whole / name).read_bytes() for name in names}


def test_a_ctc_head_gives_upstreams_log_probs_and_transcripts(indic, shared, slr43_test_audio):
    model, folder, rows = indic
    path = min((shared / "data/slr54").rglob("*.flac"), key=lambda path: path.name)
    features = model.frontend(*pad([torch.from_numpy(read_audio(Clip(path), RATE))], model.device))
    expected = np.load(shared / "checkpoints/indicconformer/expected.npz")[f"{path.stem}.log_probs"]
    np.testing.assert_allclose(run_graph(folder / "model.onnx", *features)[0], expected, atol=1e-3, rtol=0)

    upstream, clips = [row["ctc"] for row in rows[:20]], slr43_test_audio[:20]
    assert score(upstream, by_sherpa(sherpa_on_samples(folder), clips)).cer < 1
    loaded = load_in_onnx_asr("nemo-conformer-ctc", folder)
    alone = [loaded.recognize(clip) for clip in clips]
    assert score(upstream, alone).cer < 5
    assert loaded.recognize(clips[:8]) == alone[:8]
    assert score(upstream, by_sherpa(sherpa_ctc(folder), clips)).cer < 12


@pytest.mark.slow
def test_a_nemo_3_model_gives_nemos_log_probs(tmp_path):
    source, expected = Archive.tiny().only_ctc().write(tmp_path / "a.nemo"), np.load(NEMO_3 / "expected.npz")
    exported(source, tmp_path)
    features = expected["0.features"].T[None]
    inputs = {"audio_signal": features, "length": np.array(features.shape[2:])}
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    np.testing.assert_allclose(found[0], expected["0.log_probs"], atol=1e-3, rtol=0)

    clip = (expected["0.samples"] / 2**15).astype(np.float32)
    assert load_in_onnx_asr("nemo-conformer-ctc", tmp_path).recognize(clip) == expected["0.ctc"]
    assert all(by_sherpa(sherpa_ctc(tmp_path), [clip]))
    assert by_sherpa(sherpa_on_samples(tmp_path), [clip]) == [expected["0.ctc"]]


@pytest.mark.slow
def test_a_ctc_model_keeps_its_cer_on_the_programs_own_features(shared, slr43_test_audio, tmp_path):
    source, clips = shared / "checkpoints/nemo3", slr43_test_audio
    exported(source, tmp_path)
    texts = [row["text"] for row in read_jsonl(shared / "data/slr43/test.jsonl")]
    upstream = [row["ctc"] for row in read_jsonl(source / "expected.jsonl")]
    loaded = load_in_onnx_asr("nemo-conformer-ctc", tmp_path)
    assert score(upstream[:30], [loaded.recognize(clip) for clip in clips[:30]]).cer < 1
    assert score(upstream[:30], by_sherpa(sherpa_on_samples(tmp_path), clips[:30])).cer < 1

    transcripts = by_sherpa(sherpa_ctc(tmp_path), clips)
    assert score(texts, transcripts).cer < score(texts, upstream).cer + 1
    assert score(upstream, transcripts).cer < 9  # Uncorrected, its features change 13% of the characters.


def test_a_transducer_gives_upstreams_transcripts_with_upstreams_start(indic, slr43_test_audio, tmp_path):
    (model, folder, rows), clips = indic, slr43_test_audio[:20]
    upstream = [row["rnnt"] for row in rows[:20]]
    assert upstream != [row["rnnt_zero_start"] for row in rows[:20]]
    assert by_onnx_asr_on_our_features(folder, model, clips) == upstream
    assert by_sherpa_on_our_features(folder, model, clips, tmp_path) == upstream


def test_a_transducer_stays_near_upstream_on_the_programs_own_features(indic, slr43_test_audio):
    (_, folder, rows), clips = indic, slr43_test_audio[:25]
    upstream = [row["rnnt"] for row in rows[:25]]
    assert score(upstream, load_in_onnx_asr("nemo-conformer-rnnt", folder).recognize(clips)).cer < 5
    for suffix in (".onnx", ".int8.onnx"):
        # Uncorrected, sherpa-onnx's features change over a quarter of the characters.
        assert score(upstream, by_sherpa(sherpa_transducer(folder, suffix=suffix), clips)).cer < 20


@pytest.mark.slow
def test_kriti_keeps_its_wer_on_the_programs_own_features(shared, slr43_test_audio, tmp_path):
    _, folder = exported(shared / "checkpoints/kriti", tmp_path)
    rows = read_jsonl(shared / "checkpoints/indicconformer/expected.jsonl")
    loaded = load_in_onnx_asr("nemo-conformer-rnnt", folder)
    texts = [row["text"] for row in read_jsonl(shared / "data/slr43/test.jsonl")]
    upstream = score(texts, [row["rnnt"] for row in rows]).wer
    assert score(texts, [loaded.recognize(clip) for clip in slr43_test_audio]).wer < upstream + 1
    for suffix in (".onnx", ".int8.onnx"):
        transcripts = by_sherpa(sherpa_transducer(folder, suffix=suffix), slr43_test_audio)
        assert score(texts, transcripts).wer < upstream + 1
        assert score([row["rnnt"] for row in rows], transcripts).cer < 20


def test_a_hybrid_keeps_its_default_head(hybrid):
    model, folder = hybrid
    clips = [noise(size, seed) for seed, size in enumerate((9000, 30_000, 21_111))]
    ours = [each.text for each in decode_greedily(model, "rnnt", encode(model, clips))]
    assert len(set("".join(ours))) > 1
    assert json.loads((folder / "config.json").read_text())["model_type"] == "nemo-conformer-rnnt"
    assert by_onnx_asr_on_our_features(folder, model, clips) == ours
    assert all(by_sherpa(sherpa_transducer(folder), clips))
    for kind in ("nemo-conformer-ctc", "nemo-conformer-rnnt"):
        assert load_in_onnx_asr(kind, folder).recognize(clips[1])
        assert load_in_onnx_asr(kind, folder, quantization="int8").recognize(clips[1])


def test_a_rotary_model_gives_its_own_log_probs_in_a_padded_batch(hybrid):
    model, folder = hybrid
    audio = pad([torch.from_numpy(noise(size)) for size in (9000, 30_000, 21_111)], model.device)
    features, lengths = model.frontend(*audio)
    found, in_int8 = (
        run_graph(folder / name, features, lengths) for name in ("model.onnx", "model.int8.onnx")
    )
    for clip, length in enumerate(lengths):
        with torch.no_grad():
            alone = model.log_probs(model.encoder(features[clip, None, :length], length[None]).frames[0])
        torch.testing.assert_close(found[clip, : len(alone)], alone, atol=1e-4, rtol=0)
        assert (found[clip, len(alone) :].argmax(-1) == model.blank).all()
        assert 1e-4 < (in_int8[clip, : len(alone)] - alone).abs().max() < 0.1


@pytest.mark.parametrize("name", ["model.onnx", "model.int8.onnx"])
def test_sherpas_features_give_the_same_in_any_batch(hybrid, monkeypatch, name):
    model, folder = hybrid
    clips = [noise(9000), 9 * noise(30_000, 1), noise(21_111, 2) / 100]
    log_mels, lengths = unnormalised(model, clips, monkeypatch)
    together = run_graph(folder / name, log_mels, lengths)
    for clip, length in enumerate(lengths):
        (alone,) = run_graph(folder / name, log_mels[clip, None, :length], length[None])
        # In int8, a value that lies just between two steps may be rounded the other way.
        assert (together[clip, : len(alone)] - alone).abs().median() < 1e-5


def test_the_last_frame_is_moved_to_where_sherpa_reads_it(hybrid, monkeypatch):
    model, folder = hybrid
    log_mels, lengths = unnormalised(
        model, [noise(160 * (200 + seed), seed) for seed in range(12)], monkeypatch
    )
    found = run_graph(folder / "model.onnx", log_mels, lengths).argmax(-1)
    with torch.no_grad():
        encoded = model.encoder(*Features(4)(log_mels.mT, lengths, torch.eye(80))[:2])
        whole = model.log_probs(encoded.frames).argmax(-1)

    def collapsed(paths, lengths):
        return [
            [key for key, _ in groupby(path[:n].tolist())] for path, n in zip(paths, lengths, strict=True)
        ]

    assert (
        collapsed(found, lengths // 4) == collapsed(whole, encoded.lengths) != collapsed(whole, lengths // 4)
    )


def test_sherpas_features_are_told_from_normalised_ones_at_any_level(indic, slr43_test_audio, monkeypatch):
    """Rumble flattens the mels, so that at some level, as of quiet 16-bit samples, all lie around zero."""
    model, folder, _ = indic
    clip = slr43_test_audio[0][:32_000]
    clip = clip + np.convolve(noise(len(clip)), 0.95 ** np.arange(100, dtype=np.float32), "same") / 10
    log_mels, lengths = unnormalised(model, [clip * 2 ** (step / 2) for step in range(6, 31)], monkeypatch)
    assert log_mels[:, : lengths[0]].mean(1).abs().amax(1).min() < 3
    found = run_graph(folder / "model.onnx", log_mels, lengths).exp()
    assert (found - found[-1]).abs().max() < 1e-3


def test_frames_that_are_5_ms_late_are_moved_back(slr43_test_audio, monkeypatch):
    model, clip = tiny_model(), slr43_test_audio[0][: 160 * 300 + 80]
    ours, _ = model.frontend(*pad([torch.from_numpy(clip)], model.device))
    late, lengths = unnormalised(model, [clip[80:]], monkeypatch)
    corrected, *_ = Features(4)(late.mT, lengths, torch.eye(80))
    before, after = ((each - ours)[:, : lengths[0]].std() for each in (standardise(late, lengths), corrected))
    assert after < 0.65 * before


@pytest.mark.parametrize("level", [3, 0.1, 0.002])
def test_given_samples_sherpa_writes_our_transcript_at_our_times(hybrid, level):
    """The quietest clip is near the guard of the logarithm, so its level has to be restored."""
    model, folder = hybrid
    clip = level * noise(30_123) * np.linspace(0, 1, 30_123, dtype=np.float32)
    clip -= clip.mean()
    encoded = encode(model, [clip])
    (ours,) = ctc_greedy(model.log_probs(encoded.frames), encoded.lengths)
    (found,) = sherpa_results(sherpa_on_samples(folder), [clip])
    assert len(ours) > 3
    assert [each.replace(" ", "▁") for each in found.tokens] == [
        model.tokenizer.pieces[each.piece] for each in ours
    ]
    assert found.timestamps == pytest.approx([each.frame * model.frame_seconds for each in ours], abs=1e-4)


@pytest.mark.parametrize("suffix", [".onnx", ".int8.onnx"])
def test_sherpa_takes_silence_and_the_shortest_clips(indic, suffix):
    model, folder, _ = indic
    clips = [np.zeros(32_000, np.float32), *map(noise, (0, 50, 100, 400))]
    for load, head in ((sherpa_ctc, "ctc"), (sherpa_on_samples, "ctc"), (sherpa_transducer, "rnnt")):
        (silence,) = decode_greedily(model, head, encode(model, clips[:1]))
        assert by_sherpa(load(folder, suffix=suffix), clips)[:3] == [silence.text, "", ""]


@pytest.mark.filterwarnings("ignore:invalid value")
def test_onnx_asr_takes_silence_and_the_shortest_clips(indic):
    _, folder, _ = indic
    for kind in ("nemo-conformer-ctc", "nemo-conformer-rnnt"):
        loaded = load_in_onnx_asr(kind, folder)
        for size in (32_000, 100, 200, 400):
            assert loaded.recognize(np.zeros(size, np.float32)) == ""


def hook_the_encoder(model):
    model.encoder.register_forward_hook(lambda _, __, encoded: encoded._replace(frames=-encoded.frames))


def change_one_layer(model):
    model.encoder.layers[1].norm.eps = 1.0


@pytest.mark.parametrize("change", [hook_the_encoder, change_one_layer])
def test_a_changed_encoder_is_noticed(change):
    model = tiny_model(layers=2)
    assert is_as_built(model)
    change(model)
    assert not is_as_built(model)


@pytest.mark.slow
def test_a_changed_encoder_is_exported_as_it_runs(hybrid_again, tmp_path):
    model, clips = hybrid_again, [noise(30_000)]
    hook_the_encoder(model)
    change_one_layer(model)
    export_onnx(model, tmp_path)
    features = model.frontend(*pad([torch.from_numpy(clips[0])], model.device))
    ours = model.log_probs(encode(model, clips).frames)
    torch.testing.assert_close(run_graph(tmp_path / "model.onnx", *features), ours, atol=1e-4, rtol=0)
    assert 1e-4 < (run_graph(tmp_path / "model.int8.onnx", *features) - ours).abs().max() < 0.1


def test_the_graphs_are_valid_and_hold_no_paths(hybrid):
    _, folder = hybrid
    for path in folder.glob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)
    for content in snapshot(folder).values():
        assert not any(
            str(each).encode() in content for each in (ROOT, folder.parent, "site-packages", "conformer.py")
        )


@pytest.mark.parametrize(
    ("frontend", "out", "message"),
    [(FrontendConfig(), "model", "would be lost"), (FrontendConfig(preemphasis=0.5), "onnx", "needs others")],
)
def test_what_would_not_work_is_refused(cli, tmp_path, frontend, out, message):
    model = tiny_model()
    model.config = replace(model.config, frontend=frontend)
    save_model(model, tmp_path / "model")
    before = snapshot(tmp_path)
    assert message in cli("export", tmp_path / "model", tmp_path / out).err
    assert snapshot(tmp_path) == before


def test_without_the_extra_the_message_says_what_to_install(cli, tmp_path, monkeypatch):
    save_model(tiny_model(), tmp_path / "model")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert 'pip install ".[onnx]"' in cli("export", tmp_path / "model", tmp_path / "onnx").err
