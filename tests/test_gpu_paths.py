"""Each kind of work gives on a GPU what it gives on the CPU. Without one, the pretend GPU stands in."""

import pytest
import soundfile
import torch

import newaconf
from newaconf.inference import Recognizer
from newaconf.model import TransducerConfig, load_model
from newaconf.text import Tokenizer
from tests.decode.searches import PIECES, tiny_lm
from tests.helpers import GPUS, RATE, TONES, bursts, read_jsonl, tiny_model, tone_corpus
from tests.hub_ctcs import TOKENS, tiny_ctc
from tests.w2v_berts import tiny_w2v_bert
from tests.whispers import tiny_whisper

pytestmark = pytest.mark.parametrize("gpu", GPUS)

CLIPS = [bursts(RATE // 2), bursts(RATE // 3, seed=1)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    tiny_model(PIECES, transducer=TransducerConfig(8, 1, 8, max_symbols=2)).save(folder / "hybrid")
    tiny_model(PIECES, positions="rotary").save(folder / "rotary")
    released = load_model(tiny_w2v_bert(folder / "released"))
    released.adapted(Tokenizer.from_pieces(PIECES), released.text, ["ctc"], None).save(folder / "w2v-bert")
    tiny_ctc(folder / "hub", tokens=(*TOKENS[:5], *TONES, "ा"))
    tiny_whisper(folder / "whisper", max_label_length=18)
    tiny_lm(folder, "words")
    tone_corpus(folder, 3)
    tone_corpus(folder, 2, seed=1, name="dev")
    soundfile.write(folder / "talk.wav", bursts(3 * RATE), RATE)

    # What is loaded on first use is loaded here, or each test's fork would load it again.
    torch.optim.SGD([torch.zeros(1)])
    asr = newaconf.load(folder / "rotary", device="cpu")
    asr.transcribe(CLIPS, RATE, search=asr.beam_search(folder / "words.arpa"))
    return folder


def on_both(folder, gpu):
    """The model on the CPU, in full precision, and on the GPU."""
    for device in ("cpu", gpu):
        model = newaconf.load(folder, language="ne" if folder.name == "whisper" else None, device="cpu").model
        yield Recognizer(model, device, "fp32")


def timed_words(transcripts):
    return [(each.text, [(word.text, word.start, word.end) for word in each.words]) for each in transcripts]


@pytest.mark.parametrize(
    ("model", "head"),
    [("hybrid", "ctc"), ("hybrid", "rnnt"), ("rotary", "ctc"), ("w2v-bert", "ctc"), ("hub", "ctc")],
)
def test_decoding_greedily_and_with_a_language_model(files, gpu, monkeypatch, model, head):
    monkeypatch.setattr("newaconf.decode.beam_search.repays_a_gpu", lambda device, *_: device.type != "cpu")

    def decode(asr):
        search = asr.beam_search(files / "words.arpa", head=head, beam=4, words=["काक"])
        return timed_words(
            asr.transcribe(CLIPS, RATE, head=head) + asr.transcribe(CLIPS, RATE, search=search)
        )

    expected, found = map(decode, on_both(files / model, gpu))
    assert found == expected
    assert any(text for text, _ in found)


def test_whisper(files, gpu):
    expected, found = (asr.transcribe(CLIPS, RATE) for asr in on_both(files / "whisper", gpu))
    assert [each.text for each in found] == [each.text for each in expected]


def test_speakers(files, gpu):
    expected, found = (
        asr.transcribe(files / "talk.wav", speakers=2) for asr in on_both(files / "rotary", gpu)
    )
    assert found.segments
    assert [(each.speaker, each.text) for each in found.segments] == [
        (each.speaker, each.text) for each in expected.segments
    ]


def test_aligning_and_searching(files, gpu, tmp_path, monkeypatch):
    cpu, other = on_both(files / "rotary", gpu)
    (tmp_path / "talk.txt").write_text(text := cpu.transcribe(files / "talk.wav").text, "utf-8")

    def work(asr, name):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))  # A search keeps what the model said.
        newaconf.align(
            asr, files / "talk.wav", tmp_path / "talk.txt", tmp_path / f"{name}.jsonl", min_score=0
        )
        clips = [
            (row["offset"], row["duration"], row["text"]) for row in read_jsonl(tmp_path / f"{name}.jsonl")
        ]
        hits = newaconf.search(asr, files / "talk.wav", text.split()[:1], threshold=0.05).hits
        return clips, [(hit.start, hit.end) for hit in hits]

    clips, hits = work(other, "gpu")
    assert clips
    assert hits
    assert (clips, hits) == work(cpu, "cpu")


@pytest.mark.parametrize("model", ["hybrid", "released", "hub", "whisper"])
def test_training(files, gpu, tmp_path, monkeypatch, model):
    """A released w2v-BERT first learns from cached features, and then has its top layers tuned."""
    monkeypatch.setattr("newaconf.train.checkpoints.plot_curves", lambda epochs: b"")
    changes = ["epochs=1", *(["cache.copies=1", "unfreeze.epochs=1"] if model == "released" else [])]
    options = {"init": files / model, "language": "ne" if model == "whisper" else None, "changes": changes}
    assert newaconf.finetune(
        files / "train.jsonl", files / "dev.jsonl", tmp_path, device=gpu, **options
    ).finished
    assert read_jsonl(tmp_path / "metrics.jsonl")[-1]["loss"] > 0


def test_distilling(files, gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("newaconf.train.checkpoints.plot_curves", lambda epochs: b"")
    manifests = files / "train.jsonl", files / "dev.jsonl"
    options = {"init": files / "rotary", "changes": "epochs=1", "device": gpu}
    assert newaconf.distill(files / "w2v-bert", files / "talk.wav", *manifests, tmp_path, **options).finished
    assert read_jsonl(tmp_path / "metrics.jsonl")[-1]["loss"] > 0
