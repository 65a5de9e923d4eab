"""Plain transformers is the oracle throughout."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import newaconf
from newaconf import UserError
from newaconf.audio import read_audio
from newaconf.data import read_manifest
from newaconf.inference import Recognizer
from newaconf.model import Whisper, load_model, pad, save_model
from newaconf.utils import download
from tests.helpers import RATE, ROOT, bursts, file_size_limit, noise, read_jsonl, snapshot, write_jsonl
from tests.hubs import local_hub
from tests.whispers import PROMPT, tiny_whisper

LIMIT = 18  # Room for 13 bytes and the end of text, or for 14 bytes.
REFERENCES = ["कखगम ग", "क", "मग a", "खगमक?"]
# The first is cut inside a letter, and the last ends on the last position.
HYPOTHESES = ["कखगम", *REFERENCES[1:]]
CLIPS = [
    (0.3 * np.sin(2 * np.pi * hertz * np.arange(samples) / RATE)).astype(np.float32)
    for hertz, samples in ((300, 9000), (900, 16000), (2000, 12000), (5000, 14000))
]


def batch(model, texts):
    labels = [torch.tensor(model.labels(text)) for text in texts]
    return *pad([torch.from_numpy(clip) for clip in CLIPS], model.device), *pad(labels, model.device)


def transformers_texts(folder, clips, **options):
    network, processor = (
        kind.from_pretrained(folder) for kind in (WhisperForConditionalGeneration, WhisperProcessor)
    )
    features = (processor(clip, sampling_rate=RATE, return_tensors="pt").input_features for clip in clips)
    outputs = (network.generate(each, **options)[0] for each in features)
    return [processor.decode(tokens, skip_special_tokens=True).strip() for tokens in outputs]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    return tiny_whisper(tmp_path_factory.mktemp("untrained"), max_label_length=LIMIT, init_std=0.1)


@pytest.fixture(scope="module")
def trained(untrained, tmp_path_factory):
    """A folder whose model has a shortened window, and has learnt `REFERENCES` by heart."""
    model = load_model(untrained).train()
    model.shorten_window(1)
    audio, lengths, labels, label_lengths = batch(model, REFERENCES)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(100):
        optimizer.zero_grad()
        model.loss(audio, lengths, labels[:, :LIMIT], label_lengths).backward()
        optimizer.step()
    folder = tmp_path_factory.mktemp("trained")
    save_model(model, folder)
    return folder


@pytest.fixture
def manifest(tmp_path):
    for number, clip in enumerate(CLIPS):
        soundfile.write(tmp_path / f"{number}.wav", clip, RATE, "FLOAT")
    rows = [{"audio_filepath": f"{number}.wav", "text": text} for number, text in enumerate(REFERENCES)]
    return write_jsonl(tmp_path / "clips.jsonl", rows)


def test_labels_are_those_of_the_tokenizer(untrained):
    model = load_model(untrained)
    tokenizer = WhisperProcessor.from_pretrained(untrained, language="ne", task="transcribe").tokenizer
    assert model.labels("नेवाः भाय्") == tokenizer("नेवाः भाय्").input_ids
    assert tuple(tokenizer.convert_ids_to_tokens(model.labels("")[:-1])) == PROMPT
    assert len(model.labels("<|hi|>")) == 5 + len("<|hi|>")  # Text stays text.


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_the_loss_and_its_dropout_are_those_of_transformers(untrained, dropout):
    model = load_model(untrained).train()
    files = model.files()
    model.set_dropout(dropout)
    audio, lengths, labels, label_lengths = batch(model, HYPOTHESES)
    audio[0, lengths[0] :] = 1  # Padding is ignored.
    torch.manual_seed(0)
    loss = model.loss(audio, lengths, labels, label_lengths)

    plain = WhisperForConditionalGeneration.from_pretrained(untrained, dropout=dropout).train()
    features = WhisperProcessor.from_pretrained(untrained)(CLIPS, sampling_rate=RATE, return_tensors="pt")
    targets = labels.masked_fill(torch.arange(labels.shape[1]) >= label_lengths[:, None], -100)[:, 1:]
    torch.manual_seed(0)
    mean = plain(features.input_features, labels=targets.contiguous()).loss
    torch.testing.assert_close(loss, mean * (targets >= 0).sum())
    assert model.files() == files


def test_a_shorter_window_keeps_the_first_positions_frozen_and_cuts_no_clip(untrained, trained):
    name = "model.encoder.embed_positions.weight"
    before, after = (safetensors.torch.load_file(each / "model.safetensors") for each in (untrained, trained))
    assert torch.equal(after[name], before[name][:50])
    model = load_model(trained)
    assert not model.network.get_parameter(name).requires_grad
    with pytest.raises(UserError, match="over 1 s"):
        model(torch.zeros(1, RATE + 1), torch.tensor([RATE + 1]))
    with pytest.raises(UserError, match="not 2"):
        model.shorten_window(2)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_saved_model_says_the_same_here_and_in_transformers(trained, batch_size):
    transcripts = Recognizer(load_model(trained), "cpu").transcribe(CLIPS, RATE, batch_size=batch_size)
    assert [each.text for each in transcripts] == HYPOTHESES
    assert [each.cut_short for each in transcripts] == [True, False, False, False]
    assert transformers_texts(trained, CLIPS) == ["कखगम \N{REPLACEMENT CHARACTER}", *HYPOTHESES[1:]]


def test_suppressed_tokens_are_those_of_the_folder(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "model")
    letter, first_byte = (load_model(folder).labels(text)[4] for text in "aक")
    edit_json(folder / "generation_config.json", begin_suppress_tokens=[first_byte])
    assert not newaconf.load(folder).transcribe(CLIPS[2], RATE).text.startswith(HYPOTHESES[2])
    edit_json(folder / "generation_config.json", begin_suppress_tokens=None, suppress_tokens=[letter])
    text = newaconf.load(folder).transcribe(CLIPS[2], RATE).text
    assert (text[:2], "a" in text) == ("मग", False)


def test_a_clip_that_has_ended_costs_no_more(trained):
    asr, rows = newaconf.load(trained), []
    asr.model.network.proj_out.register_forward_hook(lambda _, __, logits: rows.append(len(logits)))
    asr.transcribe(CLIPS, RATE)
    assert sum(rows) == sum(min(len(text.encode()) + 1, LIMIT - 4) for text in REFERENCES)


def test_an_output_cut_short_is_kept_and_reported(cli, trained, manifest, tmp_path):
    result = cli("transcribe", trained, manifest, "-o", tmp_path / "out.jsonl")
    warning, total = result.err.strip().splitlines()
    assert (result.status, "0.wav: cut short" in warning, "1 of 4" in total) == (3, True, True)
    rows = read_jsonl(tmp_path / "out.jsonl")
    assert [row["pred_text"] for row in rows] == HYPOTHESES
    assert [row.get("cut_short") for row in rows] == [True, None, None, None]
    scores = json.loads(cli("score", tmp_path / "out.jsonl", "--json").out)
    assert (scores["cut_short"], scores["failed"], scores["deleted_words"]) == (1, 0, 1)
    assert "1 cut short" in cli("score", tmp_path / "out.jsonl").out
    analysis = cli("analyze", tmp_path / "out.jsonl", "-o", tmp_path / "report.html", "--json")
    assert json.loads(analysis.out)["cut_short"] == 1

    again = write_jsonl(tmp_path / "again.jsonl", [rows[0] | {"audio_filepath": "1.wav"}])
    result = cli("transcribe", trained, again, "--format", "jsonl")
    assert (result.status, "cut_short" in result.out) == (0, False)


def test_a_long_recording_is_cut_to_the_window_and_a_loud_clip_fails_alone(trained):
    spaced = np.concatenate([np.pad(bursts(len(clip)), RATE) for clip in CLIPS])
    long, loud, good = newaconf.load(trained).transcribe(
        [spaced + noise(len(spaced)) / 1e3, 1e30 * CLIPS[1], CLIPS[1]], RATE
    )
    assert (long.error, "far out of range" in loud.error, good.text) == (None, True, "क")
    assert long.segments
    assert all(0 < each.end - each.start <= 1 and not each.words for each in long.segments)


def test_the_language_is_the_one_given_or_recorded_or_nepali(cli, untrained, tmp_path):
    assert load_model(untrained).language == "ne"
    assert cli("convert", untrained, tmp_path, "--language", "Hindi").status == 0
    assert WhisperForConditionalGeneration.from_pretrained(tmp_path).generation_config.language == "hi"
    assert newaconf.load(tmp_path).model.language == "hi"
    assert (
        newaconf.load(tmp_path, language="<|ne|>").model.fingerprint() == load_model(untrained).fingerprint()
    )
    assert load_model(tmp_path).fingerprint() != load_model(untrained).fingerprint()
    with pytest.raises(UserError, match="no language 'newari'"):
        newaconf.load(tmp_path, language="newari")


def test_a_language_that_is_only_forced_counts_as_recorded(untrained, tmp_path):
    tokenizer = WhisperProcessor.from_pretrained(untrained).tokenizer
    forced = tokenizer.get_decoder_prompt_ids(task="transcribe", language="marathi")
    folder = shutil.copytree(untrained, tmp_path / "model")
    for pairs, language in ((forced, "mr"), ([(1, None), forced[1]], "ne")):  # The second is a release's.
        edit_json(folder / "generation_config.json", forced_decoder_ids=pairs)
        assert load_model(folder).language == language


def test_converting_can_be_repeated_and_replaces_nothing_unasked(cli, untrained, trained, tmp_path):
    assert [cli("convert", untrained, tmp_path).status for _ in range(2)] == [0, 0]
    before = snapshot(tmp_path)
    assert (cli("convert", trained, tmp_path).status, snapshot(tmp_path)) == (1, before)
    assert cli("convert", trained, tmp_path, "--overwrite").status == 0
    assert load_model(tmp_path).max_seconds == 1
    assert list(load_model(tmp_path).files())[-1] == "config.json"


def test_half_precision_shards_load_as_float32(untrained, tmp_path):
    network = WhisperForConditionalGeneration.from_pretrained(untrained).half()
    network.save_pretrained(tmp_path, max_shard_size="50KB")
    WhisperProcessor.from_pretrained(untrained).save_pretrained(tmp_path)
    assert {each.dtype for each in load_model(tmp_path).parameters()} == {torch.float32}


def test_a_hub_id_fetches_no_pickle(trained, tmp_path, monkeypatch):
    files = {str(name): data for name, data in snapshot(trained).items()}
    with local_hub(monkeypatch, tmp_path) as server:
        server.files = files | {"pytorch_model.bin": b"pickle", "modeling.py": b"code"}
        assert newaconf.load("owner/name").transcribe(CLIPS[1], RATE).text == "क"
    assert server.fetched == set(files)


def test_files_saved_on_windows_read_the_same(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "मेरो model")
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert load_model(folder).files() == load_model(trained).files()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("generation_config.json", {"_from_model_config": True}),
        ("generation_config.json", {"language": "nepali", "temperature": 0.5, "length_penalty": 2.0}),
        ("generation_config.json", {"no_repeat_ngram_size": 1, "num_beams": 2}),
        ("generation_config.json", {"suppress_tokens": [50257]}),
        ("config.json", {"return_dict": False, "output_attentions": True}),
    ],
)
def test_settings_that_a_fine_tune_left_behind_do_no_harm(trained, tmp_path, name, changes):
    folder = shutil.copytree(trained, tmp_path / "theirs")
    edit_json(folder / name, **changes)
    asr = newaconf.load(folder)
    save_model(asr.model, tmp_path / "ours")
    assert (
        [asr.transcribe(CLIPS[2], RATE).text]
        == transformers_texts(tmp_path / "ours", CLIPS[2:3])
        == HYPOTHESES[2:3]
    )


def test_loading_fetches_no_kernels_and_leaves_the_hubs_bars_alone(untrained, capsys):
    huggingface_hub.utils.disable_progress_bars("mine")
    assert not load_model(untrained).network.use_kernels
    assert (huggingface_hub.utils.are_progress_bars_disabled("mine"), capsys.readouterr().err) == (True, "")


def test_the_benchmark_ranks_a_whisper(cli, trained, manifest, tmp_path):
    result = cli("benchmark", manifest, "--system", f"{trained},name=tiny", "--out", tmp_path / "out")
    assert (result.status, "0.wav: cut short" in result.err) == (0, True)
    assert '"head": "whisper"' in (tmp_path / "out/benchmark.json").read_text()


def test_what_needs_a_conformer_says_so(cli, trained, manifest, tmp_path):
    (tmp_path / "words.arpa").touch()  # A missing file is reported before any model is loaded.
    for command in (
        ("transcribe", trained, manifest, "--head", "ctc"),
        ("transcribe", trained, manifest, "--beam", 4),
        ("transcribe", trained, manifest, "--lm", tmp_path / "words.arpa"),
        ("tune", trained, "--lm", tmp_path / "lm.arpa", "--dev", manifest),
        ("danda", trained, "--train", manifest, "--dev", manifest, "--out", tmp_path / "out"),
        ("lm", manifest, "-o", tmp_path / "lm.arpa", "--model", trained),
    ):
        result = cli(*command)
        assert (result.status, result.err.count("\n"), "is a Whisper" in result.err) == (1, 1, True), command
    with pytest.raises(UserError, match="is a Whisper"):
        newaconf.load(trained).log_probs(CLIPS[0], RATE)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", None, "has no model.safetensors"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("generation_config.json", None, "has no generation_config.json"),
        ("processor_config.json", None, "has no preprocessor_config.json"),
        ("model.safetensors", 5000, "damaged or cut short"),
        ("tokenizer.json", 100, r"model.tokenizer.json:\d+: not valid JSON"),
        ("generation_config.json", 100, "not valid JSON"),
        ("config.json", {"encoder_layers": 3}, "lacks tensors .* model.encoder.layers.2"),
        ("config.json", {"encoder_layers": 1}, "no place for: model.encoder.layers.1"),
        ("config.json", {"decoder_ffn_dim": 8}, "do not fit .* model.decoder.layers.0.fc1"),
        ("config.json", {"decoder_ffn_dim": 10**6}, "more than its weights hold"),
        ("config.json", {"hidden_size": 2048}, "more than its weights hold"),
        ("generation_config.json", {"suppress_tokens": [-1]}, "'suppress_tokens' must hold token ids"),
        ("generation_config.json", {"is_multilingual": False}, "English-only"),
        ("generation_config.json", {"lang_to_id": None}, "has no 'lang_to_id'"),
        ("generation_config.json", {"task_to_id": {"translate": 7}}, "has no task 'transcribe'"),
        ("generation_config.json", {"no_timestamps_token_id": 7}, "tokenizer .* is not this model's"),
        ("processor_config.json", {"feature_extractor": {"chunk_length": 30}}, "feature extractor"),
    ],
)
def test_a_faulty_folder_is_refused(untrained, tmp_path, name, damage, message):
    """`damage` is the file's removal, the bytes that are left of it, or changes to its JSON."""
    path = shutil.copytree(untrained, tmp_path / "model") / name
    if damage is None:
        path.unlink()
    elif isinstance(damage, int):
        path.write_bytes(path.read_bytes()[:damage])
    else:
        edit_json(path, **damage)
    with pytest.raises(UserError, match=message):
        newaconf.load(path.parent)


@pytest.mark.slow
def test_the_released_whisper_tiny_agrees_with_transformers():
    folder = download.from_hub("openai/whisper-tiny", Whisper.hub_files([], None), "model")
    utterances = read_manifest(ROOT / "recipes/newari/demo/nepali/dev.jsonl")[:2]
    clips = [read_audio(utterance.clip, RATE) for utterance in utterances]
    asr = newaconf.load(folder, device="cpu")
    asr.model.network.config.max_target_positions = 24  # It may well repeat itself, which takes long.
    expected = transformers_texts(folder, clips, language="ne", task="transcribe", max_new_tokens=20)
    assert all(expected)
    assert [each.text for each in asr.transcribe(clips, RATE)] == [text.strip("\ufffd ") for text in expected]


def test_a_full_temporary_folder_is_one_message(cli, tmp_path):
    source = tiny_whisper(tmp_path / "whisper")
    with file_size_limit(100_000):
        outcome = cli("convert", source, tmp_path / "out")
    assert (outcome.status, outcome.err.count("\n"), "TMPDIR" in outcome.err) == (1, 1, True)
