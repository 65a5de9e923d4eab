import json
import os
import shutil
from functools import cache, partial
from importlib.metadata import version

import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch

import newaconf
from newaconf.audio import Clip, read_audio
from newaconf.model import TransducerConfig, family_of, pad
from newaconf.text import TextConfig, train_tokenizer
from newaconf.train import Batch, load_config, starting_task
from tests.helpers import RATE, bursts, read_jsonl, snapshot, tone_corpus, write_jsonl
from tests.hub_ctcs import TOKENS, by_transformers, subword_tokenizer, tiny_ctc, tiny_mms, write_vocab
from tests.hubs import local_hub

LARGE = {"feat_extract_norm": "layer", "do_stable_layer_norm": True}
PLAIN = (
    *("wav2vec2", "data2vec-audio", "hubert", "sew", "sew-d", "unispeech", "unispeech-sat", "wavlm"),
    *("wav2vec2-bert", "wav2vec2-conformer", "lasr_ctc", "granite_speech5_ctc", "omniasr_ctc"),
)
SHAPES = {
    **{kind: {"kind": kind} for kind in PLAIN},
    **{
        f"large {kind}": {"kind": kind, **LARGE}
        for kind in ("wav2vec2", "hubert", "wavlm", "unispeech", "unispeech-sat")
    },
    "wav2vec2 with an adapter": {
        "add_adapter": True,
        "num_adapter_layers": 2,
        "adapter_kernel_size": 5,
        **LARGE,
    },
    "wav2vec2-bert with an adapter": {"kind": "wav2vec2-bert", "add_adapter": True},
}
CLIPS = [bursts(samples, seed) for seed, samples in enumerate((24_000, 9_001, 17_777))]
load = partial(newaconf.load, device="cpu", precision="fp32")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    from transformers import CONFIG_MAPPING

    @cache
    def make(shape):
        if (
            shape == "omniasr_ctc"
            and shape not in CONFIG_MAPPING
            and version("transformers").startswith("5.17.")
        ):
            pytest.skip("the oldest transformers, which only `make test-slow` installs, has no Omnilingual")
        return tiny_ctc(tmp_path_factory.mktemp("model"), **SHAPES[shape])

    return make


@pytest.fixture
def folder(made, tmp_path):
    return shutil.copytree(made("wav2vec2"), tmp_path / "source")


@pytest.fixture(scope="module")
def mms(tmp_path_factory):
    return tiny_mms(tmp_path_factory.mktemp("mms"))


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return tone_corpus(tmp_path_factory.mktemp("corpus"), 6)


def texts(recognizer):
    return [each.text for each in recognizer.transcribe(CLIPS, RATE)]


def expected(source, **options):
    wanted = [text for _, text in by_transformers(source, CLIPS, **options)]
    assert all(wanted)
    return wanted


def change(path, **values):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | values))


def change_weights(path, edit):
    safetensors.torch.save_file(edit(safetensors.torch.load_file(path)), path)


def train(cli, init, corpus, out, *options):
    options = ("--out", out, "--device", "cpu", "--set", "epochs=2", *options)
    dev = tone_corpus(corpus.parent, 2, seed=1, name="dev")
    outcome = cli("train", "--train", corpus, "--dev", dev, "--init", init, *options)
    assert outcome.status == 0, outcome.err
    return out / "model"


def test_every_architecture_is_tested(tmp_path):
    from transformers.models.auto.modeling_auto import MODEL_FOR_CTC_MAPPING_NAMES

    assert set(MODEL_FOR_CTC_MAPPING_NAMES) - set(PLAIN) == {"parakeet_ctc"}
    (tmp_path / "config.json").write_text('{"model_type": "parakeet_ctc"}')
    assert family_of(tmp_path) is None
    change(tmp_path / "config.json", model_type="wav2vec2-bert", architectures=["Wav2Vec2BertModel"])
    assert family_of(tmp_path).NAME == "w2v-BERT"


@pytest.mark.parametrize("shape", SHAPES)
def test_a_batch_gives_what_transformers_gives_for_each_clip_alone(made, shape):
    recognizer, wanted = load(made(shape)), by_transformers(made(shape), CLIPS)
    model, short = recognizer.model, [bursts(1), bursts(401)]
    with torch.no_grad():
        encoded = model.encode(*pad([torch.from_numpy(clip) for clip in CLIPS + short], model.device))
        log_probs = model.log_probs(encoded.frames)
    assert log_probs.isfinite().all()
    for ours, length, (logits, _) in zip(log_probs, encoded.lengths, wanted, strict=False):
        # Rows 0 to 2 write nothing, and so are the blank.
        theirs = torch.cat([logits[:, 3:], logits[:, :3].amax(1, keepdim=True)], 1).log_softmax(1)
        torch.testing.assert_close(ours[:length], theirs, atol=1e-4, rtol=0)
    assert texts(recognizer) == [text for _, text in wanted]
    assert any(text for _, text in wanted)
    more = len(recognizer.log_probs(bursts(24_000 + 25_600), RATE)) - len(wanted[0][0])
    assert more * model.frame_seconds == pytest.approx(1.6)


@pytest.mark.parametrize(
    "shape", [*PLAIN, "large wav2vec2", "wav2vec2 with an adapter", "wav2vec2-bert with an adapter"]
)
def test_each_architecture_learns_and_is_saved_for_transformers(made, shape, tmp_path):
    import transformers

    original = load(made(shape)).model
    original.save(tmp_path / "same")
    assert load(tmp_path / "same").model.fingerprint() == original.fingerprint()

    task = starting_task(["ab कख"], load_config("hub-ctc", fine_tuning=True), original, None).train()
    targets = torch.from_numpy(task.targets("ab कख"))
    audio, lengths = pad([torch.from_numpy(clip) for clip in CLIPS[::2]], original.device)
    batch = Batch(audio, lengths, targets.expand(2, -1), torch.tensor([len(targets)] * 2))

    def loss(seed):
        torch.manual_seed(seed)
        return sum(task(batch).values())

    first = loss(0)
    assert first == loss(0) != loss(1)
    first.backward()
    learning = {name: each for name, each in task.named_parameters() if each.requires_grad}
    assert [name for name, each in learning.items() if each.grad is None] == []  # DDP would wait for them.
    assert not [name for name in learning if "conv_layers" in name]
    torch.optim.SGD(learning.values(), 1e-4).step()
    task.model.save(tmp_path / "trained")
    reopened = load(tmp_path / "trained")
    assert reopened.model.fingerprint() == task.model.fingerprint()
    assert texts(reopened) == expected(tmp_path / "trained")
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "trained")
    assert processor.tokenizer.encode("ab कख", add_special_tokens=False) == targets.tolist()

    frozen = load_config("hub-ctc", ["freeze.encoder=true"], fine_tuning=True)
    model = starting_task(["ab"], frozen, original, None).train().model
    assert [name.split(".")[-2][-4:] for name, each in model.named_parameters() if each.requires_grad] == [
        "head"
    ] * 2
    layers = len(model.parts.layers)
    halves = model.encode_upper(*model.encode_lower(audio, lengths, layers), layers)
    assert torch.equal(halves.frames, model.eval().encode(audio, lengths).frames)
    hidden = model.encode(audio, lengths, lambda states, _: 0 * states)
    assert not torch.allclose(hidden.frames, halves.frames)


def phonemes(folder):
    import transformers

    path = write_vocab(folder, (*TOKENS[:4], "aɪ", "a", "ɪ", "tʃ"))
    return {"tokenizer": transformers.Wav2Vec2PhonemeCTCTokenizer(path, do_phonemize=False)}


@pytest.mark.parametrize("shape", SHAPES)
@torch.no_grad()
def test_encode_gives_the_hidden_states_of_transformers(made, shape):
    import transformers

    folder, clip = made(shape), CLIPS[1]
    asr, network = load(folder), transformers.AutoModelForCTC.from_pretrained(folder)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    inputs = extractor(clip, sampling_rate=RATE, return_tensors="pt")
    expected = network(**inputs, output_hidden_states=True).hidden_states
    assert len(expected) == len(asr.model.parts.layers) + 1
    for layer in (*range(len(expected)), -1):
        torch.testing.assert_close(asr.encode(clip, RATE, layer=layer), expected[layer][0], atol=1e-4, rtol=0)
    torch.testing.assert_close(asr.model.log_probs(asr.encode(clip, RATE)), asr.log_probs(clip, RATE))


BRACKETS = {"unk_token": "[UNK]", "pad_token": "[PAD]"}
VOCABULARIES = {
    "the blank last": lambda _: {"tokens": (*"कखग|", "[UNK]", "[PAD]"), "tokenizer": BRACKETS, "rows": 8},
    "rows with no token": lambda _: {"rows": 16},
    "lower case on decoding": lambda _: {"tokenizer": {"do_lower_case": True}},
    "a space for a delimiter": lambda _: {
        "tokens": (*TOKENS[:4], *" a|b"),
        "tokenizer": {"word_delimiter_token": " "},
    },
    "tags and digraphs": lambda _: {"tokens": (*TOKENS[:5], "[noise]", "ch", "c", " ")},
    "phonemes": phonemes,
    "subwords": lambda _: {"tokenizer": subword_tokenizer()},
}


@pytest.mark.parametrize("name", VOCABULARIES)
def test_vocabularies_decode_as_in_transformers_and_are_saved_so(name, tmp_path):
    recognizer = load(tiny_ctc(tmp_path, **VOCABULARIES[name](tmp_path)))
    assert texts(recognizer) == expected(tmp_path)
    recognizer.model.save(tmp_path / "saved")
    assert texts(load(tmp_path / "saved")) == expected(tmp_path / "saved") == expected(tmp_path)


def test_files_saved_on_windows_are_read(folder, made):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert load(folder).model.fingerprint() == load(made("wav2vec2")).model.fingerprint()


def test_the_fingerprint_covers_the_vocabulary(folder):
    before = load(folder).model.fingerprint()
    change(folder / "vocab.json", A=6, B=5)
    assert load(folder).model.fingerprint() != before


@pytest.mark.parametrize("transcripts", [["bad cab"], ["bad cab", "ABCDE bad cab dead bee"]])
def test_small_letters_take_the_rows_of_capitals(folder, transcripts):
    original = load(folder)
    before = original.log_probs(CLIPS[0], RATE)
    model = starting_task(transcripts, load_config(fine_tuning=True), original.model, None).model
    assert [model.tokenizer.pieces[piece] for piece in model.tokenizer.encode("ab e")] == [*"ab▁e"]
    after = type(original)(model, "cpu").log_probs(CLIPS[0], RATE)
    # Against the word start, since the other columns are not the same ones.
    torch.testing.assert_close(after[:, 2:7] - after[:, 1:2], before[:, 2:7] - before[:, 1:2])


def test_a_tokenizer_of_the_users_keeps_its_pieces(folder, tmp_path):
    tokenizer = train_tokenizer(["कख गम कखग", "गम गम कख | म"], 12)
    model = load(folder).model.adapted(tokenizer, TextConfig(), ["ctc"], TransducerConfig())
    model.save(tmp_path / "saved")
    reopened = load(tmp_path / "saved")
    assert reopened.model.tokenizer.encode("गम कखग |") == tokenizer.encode("गम कखग |")
    assert texts(reopened) == expected(tmp_path / "saved")


def test_the_commands_that_need_a_ctc_head(folder, tmp_path, cli):
    soundfile.write(audio := tmp_path / "a.wav", CLIPS[0], RATE, "FLOAT")
    greedy = load(folder).transcribe(audio)
    assert [word.text for word in greedy.words] == greedy.text.split()
    assert 0 < greedy.confidence < 1
    assert greedy.words[-1].start < 1.5

    (text := tmp_path / "text.txt").write_text("bad cab\ndead bee\na bad cab\n")
    arpa = tmp_path / "lm.arpa"
    assert cli("lm", text, "-o", arpa, "--model", folder, "--order", 2).status == 0
    assert "BAD CAB" in arpa.read_text()
    recognizer = load(folder)
    search = recognizer.beam_search(arpa, lm_weight=1, unseen_cost=10, word_bonus=5)
    fused = recognizer.transcribe(audio, search=search).text.split()
    assert fused
    known = {"A", "BAD", "CAB", "DEAD", "BEE"}
    assert known.issuperset(fused)
    assert not known.issuperset(greedy.text.split())

    dev = write_jsonl(tmp_path / "dev.jsonl", [{"audio_filepath": "a.wav", "text": "BAD CAB"}])
    assert cli("tune", folder, "--lm", arpa, "--dev", dev, "--beam", 4).status == 0
    assert cli("benchmark", dev, "--system", folder, "--out", tmp_path / "board").status == 0
    labels = tmp_path / "labels.jsonl"
    assert cli("pseudo-label", folder, dev, "-o", labels, "--min-confidence", 0, "--min-words", 1).status == 0
    assert len(read_jsonl(labels) + read_jsonl(tmp_path / "labels.dropped.jsonl")) == 1
    text.write_text("bad cab")
    assert cli("align", folder, audio, text, "-o", tmp_path / "clips.jsonl", "--min-score", 0).status == 0
    long = recognizer.transcribe(bursts(40 * RATE), RATE)
    starts = [word.start for word in long.words]
    assert starts == sorted(starts)
    assert 30 < starts[-1] < 40


@pytest.mark.parametrize(("language", "code"), [("new", "new"), ("ne", "npi"), ("eng", "eng")])
def test_a_language_picks_its_adapter_and_stays_with_the_folder(mms, tmp_path, cli, language, code):
    wanted = expected(mms, target_lang=code, ignore_mismatched_sizes=True)
    assert texts(load(mms, language=language)) == wanted
    assert cli("convert", mms, tmp_path, "--language", language).status == 0
    assert texts(load(tmp_path)) == texts(load(tmp_path, language=language)) == expected(tmp_path) == wanted
    with pytest.raises(newaconf.UserError, match=f"no language 'hin'.*: {code}"):
        load(tmp_path, language="hin")


def test_it_never_falls_back_on_english(mms, tmp_path):
    with pytest.raises(newaconf.UserError, match=r"knows 3 languages. Give --language"):
        load(mms)
    copy = shutil.copytree(mms, tmp_path / "mms", ignore=shutil.ignore_patterns("adapter.npi.*"))
    with pytest.raises(newaconf.UserError, match=r"no adapter.npi.safetensors"):
        load(copy, language="npi")
    change_weights(
        copy / "adapter.new.safetensors", lambda all: {k: v for k, v in all.items() if "lm_head" in k}
    )
    with pytest.raises(newaconf.UserError, match=r"lacks tensors: .*adapter_layer"):
        load(copy, language="new")


def test_a_hub_id_fetches_one_adapter_and_one_form_of_the_weights(mms, tmp_path, monkeypatch):
    copy = shutil.copytree(mms, tmp_path / "mms")
    for name in ("preprocessor_config.json", "tokenizer_config.json"):
        change(copy / name, processor_class="Wav2Vec2ProcessorWithLM")
    unwanted = ("pytorch_model.bin", "language_model/attrs.json", "language_model/5gram.bin", "model.py")
    with local_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.files = {str(name): data for name, data in snapshot(copy).items()} | dict.fromkeys(unwanted, b"x")
        with pytest.raises(newaconf.UserError, match=r"no language 'newari'.*: new."):
            load("owner/name", language="newari")
        assert hub.fetched == {"config.json"}
        recognizer = load("owner/name", language="new")
        assert {name for name in hub.fetched if "/" in name or not name.endswith(".json")} == {
            "model.safetensors",
            "adapter.new.safetensors",
        }
    assert texts(recognizer) == texts(load(mms, language="new"))
    recognizer.model.save(tmp_path / "saved")
    assert not any(b"WithLM" in data for data in snapshot(tmp_path / "saved").values())


def test_an_encoder_with_no_head_gets_one_in_training(folder, corpus, tmp_path, cli):
    import transformers

    network = transformers.Wav2Vec2ForPreTraining(transformers.AutoConfig.from_pretrained(folder))
    (bare := tmp_path / "bare").mkdir()
    network.config.architectures = ["Wav2Vec2ForPreTraining"]
    network.config.save_pretrained(bare)
    shutil.copy(folder / "preprocessor_config.json", bare)
    # With the names that weight norm had when these were published.
    old = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}
    weights = network.state_dict()
    for new_name, old_name in old.items():
        weights = {name.replace(new_name, old_name): tensor for name, tensor in weights.items()}
    torch.save(weights, bare / "pytorch_model.bin")

    assert "pre-trained without transcripts" in cli("transcribe", bare, corpus).err
    assert cli("convert", bare, tmp_path / "converted").status == 0
    assert load(tmp_path / "converted").model.heads == []
    assert load(tmp_path / "converted").model.fingerprint() == load(bare).model.fingerprint()
    trained = train(cli, bare, corpus, tmp_path / "exp", "--set", "text.keep_punctuation=true")
    recognizer = load(trained)
    assert recognizer.model.tokenizer.pieces == ("<unk>", "▁", *"कखगम")
    assert recognizer.model.text.keep_punctuation
    assert texts(recognizer) == expected(trained)
    assert load(train(cli, trained, corpus, tmp_path / "further")).model.heads == ["ctc"]


def test_a_resumed_run_ends_on_the_same_weights(made, corpus, tmp_path, cli):
    source, small = made("large wav2vec2"), ("--set", "batch_clips=2", "--set", "accumulate=1")
    whole = train(cli, source, corpus, tmp_path / "whole", *small)
    train(cli, source, corpus, tmp_path / "parts", *small, "--max-hours", 0)
    np.random.seed(1)  # transformers' own masks would follow this.
    parts = train(cli, source, corpus, tmp_path / "parts", *small)
    whole, parts = (each.with_name("checkpoints") / "best" for each in (whole, parts))
    assert snapshot(parts) == snapshot(whole)
    name = "wav2vec2.encoder.layers.0.attention.q_proj.weight"
    before, after = (
        safetensors.torch.load_file(each / "model.safetensors")[name] for each in (source, whole)
    )
    assert not torch.equal(before, after)


def test_only_a_ctc_head_can_be_trained(folder, corpus, tmp_path, cli):
    options = ("--init", folder, "--out", tmp_path / "exp", "--head", "hybrid")
    assert "only a CTC head" in cli("train", "--train", corpus, "--dev", corpus, *options).err


def without(part):
    return lambda folder: change_weights(
        folder / "model.safetensors",
        lambda all: {name: each for name, each in all.items() if part not in name},
    )


class Makes:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def with_code_in_the_pickle(folder):
    (folder / "model.safetensors").unlink()
    torch.save({"weight": Makes(folder / "ran")}, folder / "pytorch_model.bin")


FAULTS = {
    "lacks tensors.*layers.1.attention.q_proj": without("layers.1.attention.q_proj"),
    "lacks tensors.*lm_head": without("lm_head"),
    "no place for.*layers.1": lambda folder: change(folder / "config.json", num_hidden_layers=1),
    "do not fit.*lm_head": lambda folder: change(folder / "config.json", vocab_size=12),
    "describes more than": lambda folder: change(folder / "config.json", intermediate_size=10**9),
    "'num_adapter_layers' must be": lambda folder: change(folder / "config.json", num_adapter_layers=10**9),
    "has no vocab.json": lambda folder: (folder / "vocab.json").unlink(),
    "has no preprocessor_config.json": lambda folder: (folder / "preprocessor_config.json").unlink(),
    "has only 11 rows": lambda folder: change(folder / "vocab.json", F=11),
    "vocab.json:1: not valid JSON": lambda folder: (folder / "vocab.json").write_text("{"),
    "more than tensors": with_code_in_the_pickle,
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_folder_is_refused(folder, message):
    FAULTS[message](folder)
    with pytest.raises(newaconf.UserError, match=message):
        load(folder)
    assert not (folder / "ran").exists()


def test_code_and_kernels_that_a_folder_names_are_not_used(folder, made):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    classes = dict.fromkeys(("AutoConfig", "AutoModelForCTC", "AutoFeatureExtractor"), "own.Own")
    for name in ("config.json", "preprocessor_config.json", "tokenizer_config.json"):
        change(folder / name, auto_map=classes | {"AutoTokenizer": ["own.Own", None]})
    change(folder / "config.json", attn_implementation="owner/name", _attn_implementation="owner/name")
    recognizer = load(folder)
    assert texts(recognizer) == texts(load(made("wav2vec2")))
    assert recognizer.model.network.config._attn_implementation == "sdpa"
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("is_native", [False, True])
def test_auto_takes_bf16_only_on_a_cpu_that_has_it(made, monkeypatch, is_native):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_native)
    asr = load(made("wav2vec2"), precision="auto")
    assert asr.precision == ("bf16" if is_native else "fp32")
    exact, rounded = (
        each.log_probs(CLIPS[0], RATE) for each in (asr, load(made("wav2vec2"), precision="bf16"))
    )
    assert 0 < (rounded - exact).abs().max() < 0.02 * exact.abs().max()


@pytest.mark.slow
def test_the_released_wav2vec2_gives_transformers_transcripts(shared):
    import jiwer

    name, root = "facebook/wav2vec2-base-960h", shared / "data/librispeech"
    rows = read_jsonl(root / "parakeet-expected.jsonl")
    clips = [read_audio(Clip(root / row["audio_filepath"]), RATE) for row in rows]
    ours = [each.text for each in load(name).transcribe(clips, RATE)]
    theirs = [text for _, text in by_transformers(name, clips)]
    wer = jiwer.wer([row["text"].upper() for row in rows], ours)
    print(f"{sum(map(str.__eq__, ours, theirs))} of {len(rows)} identical, WER {wer:.2%}")
    assert ours == theirs
    assert wer < 0.12
