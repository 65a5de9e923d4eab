"""Recordings of any length, and the times and confidence of their words, on real speech."""

from itertools import pairwise

import jiwer
import numpy as np
import pytest
import soundfile

import newaconf
from newaconf.audio.read import Clip
from newaconf.lm.arpa_writer import write_arpa
from newaconf.lm.estimate import estimate
from newaconf.scoring.rates import score
from newaconf.text.normalise import normalise
from tests.helpers import RATE, noise, read_jsonl

CLIPS = 40


@pytest.fixture(scope="module")
def hybrid(shared):
    return newaconf.load(shared / "checkpoints/indicconformer", language="ne")


@pytest.fixture(scope="module")
def references(shared):
    return [normalise(row["text"]) for row in read_jsonl(shared / "data/slr43/test.jsonl")[:CLIPS]]


@pytest.fixture(scope="module")
def recording(slr43_test_audio, tmp_path_factory):
    """The clips joined with pauses and noise, and where each of them lies."""
    pauses = np.random.default_rng(0).integers(RATE // 5, 3 * RATE // 2, CLIPS)
    parts = [
        np.pad(0.05 * clip / clip.std(), (n, 0)) for clip, n in zip(slr43_test_audio, pauses, strict=False)
    ]
    samples, path = np.concatenate(parts), tmp_path_factory.mktemp("long") / "talk.flac"
    soundfile.write(path, samples + noise(len(samples)) / 64, RATE)
    spans = zip(np.cumsum([len(part) for part in parts]), slr43_test_audio, strict=False)
    return [Clip(path, (end - len(clip)) / RATE, len(clip) / RATE) for end, clip in spans]


@pytest.fixture(scope="module")
def lm(shared, tmp_path_factory):
    rows, path = read_jsonl(shared / "data/slr43/train.jsonl"), tmp_path_factory.mktemp("lm") / "words.arpa"
    write_arpa(estimate([normalise(row["text"]).split() for row in rows], 2), path)
    return path


def test_a_recording_is_within_a_point_of_its_clips(shared, recording, references):
    asr = newaconf.load(shared / "checkpoints/nemo3")
    texts = " ".join(each.text for each in asr.transcribe(recording)), asr.transcribe(recording[0].path).text
    by_clip, whole = (score([" ".join(references)], [text]).cer for text in texts)
    assert whole < by_clip + 1


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("head", ["ctc", "rnnt"])
def test_words_lie_in_their_clips_and_the_unsure_are_wrong(hybrid, recording, references, lm, head, fused):
    search = hybrid.beam_search(lm, head=head, beam=4) if fused else None
    heard = hybrid.transcribe(recording[0].path, head=head, search=search)
    assert [word.text for word in heard.words] == heard.text.split()
    assert all(a.start < a.end <= b.start for a, b in pairwise(heard.words))

    # A segment keeps a quarter of a second of each pause, and a word may be emitted there.
    starts, ends = np.array([(clip.offset, clip.offset + clip.duration) for clip in recording]).T
    by_clip = [[] for _ in recording]
    for word in heard.words:
        outside = np.maximum(starts - word.start, word.end - ends)
        assert outside.min() < 0.35
        by_clip[outside.argmin()].append(word)
    texts = [" ".join(word.text for word in words) for words in by_clip]
    assert score(references, texts).cer < score([" ".join(references)], [heard.text]).cer + 1

    right, wrong = [], []
    for words, chunks in zip(by_clip, jiwer.process_words(references, texts).alignments, strict=True):
        for chunk in chunks:
            verdict = right if chunk.type == "equal" else wrong
            verdict += [word.confidence for word in words[chunk.hyp_start_idx : chunk.hyp_end_idx]]
    assert np.mean(np.array(right)[:, None] > np.array(wrong)) > 0.65


def test_times_count_from_the_start_of_the_file(hybrid, recording):
    clip = recording[3]
    samples, _ = soundfile.read(clip.path, round(clip.duration * RATE), round(clip.offset * RATE))
    in_file, alone = hybrid.transcribe([clip, (samples, RATE)])
    assert in_file.words
    assert [w.start - clip.offset for w in in_file.words] == pytest.approx(
        [w.start for w in alone.words], abs=2e-3
    )


@pytest.mark.parametrize("seconds", [3, 30, 100])
def test_silence_and_steady_noise_give_no_text(hybrid, seconds):
    white = noise(seconds * RATE)
    hum = 0.1 * np.sin(2 * np.pi * 50 * np.arange(len(white)) / RATE) + white / 100
    rumble = np.convolve(white, np.full(20, 0.05), "same")
    heard = hybrid.transcribe([0 * white, white, white / 300, hum, rumble], RATE)
    assert {(each.text, each.error, each.segments) for each in heard} == {("", None, ())}


@pytest.mark.parametrize("seconds", [10, 30])
@pytest.mark.parametrize("head", ["ctc", "rnnt"])
def test_no_word_is_heard_in_the_silence_after_speech(hybrid, slr43_test_audio, head, seconds):
    speech = slr43_test_audio[0]
    heard = hybrid.transcribe(np.pad(speech, (0, seconds * RATE)), RATE, head=head)
    assert 0 < heard.words[-1].end < len(speech) / RATE + 0.35
