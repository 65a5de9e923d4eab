import math
import re
from collections import defaultdict
from dataclasses import replace
from functools import cache
from itertools import groupby, product
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torchaudio.functional import forced_align, merge_tokens

import newaconf
from newaconf.decode import (
    UNTUNED,
    CtcBeamSearch,
    Fusion,
    SearchFrames,
    SearchSettings,
    TopSymbols,
    batched_search,
    beam_search,
    ctc_beam_batched,
    plain_search,
)
from newaconf.decode.ctc_beam_compiled import compiled_search
from newaconf.decode.ctc_frames import sure_frame
from newaconf.inference import Recognizer
from newaconf.lm.arpa_writer import write_arpa
from newaconf.lm.estimate import estimate
from newaconf.lm.query import load_language_model
from tests.decode.searches import PIECES, WORDS, assert_n_best, exhaustive, tiny_lm
from tests.helpers import GPUS, RATE, tiny_model
from tests.pretend_gpu import counting

WIDE = SearchSettings(beam=4096, lm_weight=0.7, word_bonus=0.9, unseen_cost=1.3, margin=80)
BLANK = len(PIECES)


def through(search, clips, find, device="cpu"):
    frames = SearchFrames(clips, search.lexicon, search.settings)
    return frames.results(find(frames.clips(device)))


def plain(search, clips, count):
    fusion = Fusion(search.lexicon, search.settings, search.word_list)
    return through(search, clips, lambda ready: [plain_search(clip, fusion, count) for clip in ready])


def compiled(search, clips, count):
    return through(search, clips, lambda ready: compiled_search(ready, search.tables, search.settings, count))


def batched(search, clips, count, device="cpu"):
    tables = search.tables.to(device)
    return through(search, clips, lambda ready: batched_search(ready, tables, search.settings, count), device)


def on_cuda(search, clips, count):
    return batched(search, clips, count, "cuda")


FAST = [compiled, batched, pytest.param(on_cuda, marks=pytest.mark.gpu)]


def tiny_search(arpa, settings):
    lm = load_language_model(arpa)
    lm.score = cache(lm.score)  # The plain search asks the same few questions many times.
    return CtcBeamSearch(tiny_model(PIECES), lm, settings)


def every_alignment(log_probs):
    by_pieces = defaultdict(list)
    for path in product(range(1, BLANK + 1), repeat=len(log_probs)):
        pieces = tuple(symbol for symbol, _ in groupby(path) if symbol != BLANK)
        by_pieces[pieces].append(sum(frame[symbol] for frame, symbol in zip(log_probs, path, strict=True)))
    return {pieces: np.logaddexp.reduce(scores) for pieces, scores in by_pieces.items()}


def assert_same(found, expected):
    """The same pieces at the same times, and so the same texts, words and confidences."""
    for ours, theirs in zip(found, expected, strict=True):
        assert [each.tokens for each in ours] == [each.tokens for each in theirs]
        assert [each.score for each in ours] == pytest.approx([each.score for each in theirs], abs=1e-3)


def random_clips(search, lengths, blank_bias=0.0):
    logits = [2 * torch.randn(frames, BLANK + 1) for frames in lengths]
    for each in logits:
        each[:, BLANK] += blank_bias * (torch.rand(len(each)) < 0.7)
    return [search.prepare_clip(each.log_softmax(-1)).frames for each in logits]


@pytest.mark.parametrize("run", [plain, *FAST])
@pytest.mark.parametrize("units", ["words", "pieces"])
def test_a_wide_beam_equals_exhaustive_search(tmp_path, run, units):
    torch.manual_seed(0)
    arpa = tiny_lm(tmp_path, units)
    search = tiny_search(arpa, WIDE)
    clips = [(2 * torch.randn(frames, BLANK + 1)).log_softmax(-1) for frames in (5, 0, 1, 3, 5, 4)]
    for clip, found in zip(
        clips, run(search, [search.prepare_clip(clip).frames for clip in clips], 20), strict=True
    ):
        expected = exhaustive(every_alignment(clip.tolist()), search, arpa)
        hypotheses = {each.text: each for each in map(Fusion(search.lexicon, WIDE).explain, reversed(found))}
        assert_n_best(
            sorted(hypotheses.values(), key=lambda each: -each.score), expected, min(3, len(expected))
        )


@pytest.mark.parametrize("penalty", [0.5, 3])
def test_the_blank_penalty_is_taken_from_the_blanks_logit(tmp_path, penalty):
    torch.manual_seed(2)
    arpa = tiny_lm(tmp_path, "words")
    search = tiny_search(arpa, replace(WIDE, blank_penalty=penalty))
    logits = 2 * torch.randn(4, BLANK + 1)
    (transcript,) = search.transcripts([search.prepare_clip(logits.log_softmax(-1))], n_best=10)
    logits[:, BLANK] -= penalty
    expected = exhaustive(every_alignment(logits.log_softmax(-1).tolist()), search, arpa)
    assert_n_best(transcript.n_best, expected, 10)


def test_an_unknown_that_holds_the_share_of_all_oov_words_scores_them_alike(tmp_path):
    """KenLM's <unk> is one word's part of that share, and SRILM's is the whole."""
    torch.manual_seed(3)
    kenlms, srilms = tmp_path / "kenlm.arpa", tmp_path / "srilm.arpa"
    write_arpa(estimate([WORDS], 2), kenlms)
    line = re.search(r"(\S+)\t<unk>", text := kenlms.read_text("utf-8"))
    srilms.write_text(text.replace(line[0], f"{float(line[1]) + math.log10(len(WORDS) + 1)}\t<unk>"), "utf-8")
    clip = (2 * torch.randn(12, BLANK + 1)).log_softmax(-1)
    searches = [tiny_search(arpa, replace(WIDE, beam=64, unseen_cost=1)) for arpa in (kenlms, srilms)]
    expected, found = (each.transcripts([each.prepare_clip(clip)], 10)[0].n_best for each in searches)
    assert any(each.spelling for each in expected)
    assert [each.text for each in found] == [each.text for each in expected]
    assert [each.score for each in found] == pytest.approx([each.score for each in expected], abs=1e-3)


def test_scores_stay_precise_over_a_long_clip_in_float32(tmp_path):
    torch.manual_seed(4)
    search = tiny_search(tiny_lm(tmp_path, "words"), replace(WIDE, beam=1))
    clips = random_clips(search, [2000])
    assert_same(batched(search, clips, 1), compiled(search, clips, 1))


@pytest.mark.parametrize("run", FAST)
@pytest.mark.parametrize("units", ["words", "pieces"])
@pytest.mark.parametrize(("beam", "choices", "margin"), [(1, 7, 9), (5, 3, 9), (24, 7, 4)])
def test_a_narrow_beam_prunes_as_the_plain_search_does_in_any_batch(
    tmp_path, run, units, beam, choices, margin
):
    torch.manual_seed(1)
    settings = replace(WIDE, beam=beam, pieces_per_frame=choices, margin=margin)
    search = tiny_search(tiny_lm(tmp_path, units), settings)
    clips = random_clips(search, range(0, 40, 3))
    expected = plain(search, clips, 4)
    assert_same(run(search, clips, 4), expected)
    assert_same(run(search, clips[3:4], 4), expected[3:4])


@pytest.mark.parametrize("run", FAST)
def test_on_real_speech_the_tables_agree_with_kenlms_own_binary(shared, slr43_test_audio, run):
    asr = newaconf.load(shared / "checkpoints/nemo3", device="cpu")
    binary, arpa = (
        asr.beam_search(shared / f"data/ngram/order3.{kind}", beam=16) for kind in ("binary", "arpa")
    )
    assert binary.tables is None
    clips = [arpa.prepare_clip(asr.log_probs(audio, RATE)).frames for audio in slr43_test_audio[:12]]
    assert_same(run(arpa, clips, 1), plain(binary, clips, 1))


def test_clear_oov_words_stay_apart_and_a_longer_one_costs_more(tmp_path):
    search = tiny_search(tiny_lm(tmp_path, "words"), UNTUNED["ctc"])

    def best(*path):
        log_probs = (12 * torch.eye(BLANK + 1)[list(path)]).log_softmax(-1)
        return search.transcripts([search.prepare_clip(log_probs)], n_best=1)[0].n_best[0]

    assert best(1, 3, 2, 1, 3, 5).text == "ाक ाका"
    costs = [best(*[3, 2] * length).spelling for length in (1, 2, 3)]
    assert costs[0] > costs[1] > costs[2]


def test_an_oov_word_costs_less_if_it_is_spelt_as_the_known_ones_are(tmp_path):
    search = tiny_search(tiny_lm(tmp_path, "words"), UNTUNED["ctc"])
    usual, strange = (search.lexicon.spelling.score(word, finished=True) for word in ("काका", "ाककक"))
    assert usual > strange + 1


@pytest.mark.parametrize("run", FAST)
@pytest.mark.parametrize("beam", [1, 3])
def test_ties_are_broken_as_in_the_plain_search(run, beam):
    """Pieces often tie in half precision, and without a language model their texts then tie too."""
    torch.manual_seed(5)
    search = Recognizer(tiny_model(PIECES), "cpu").beam_search(beam=beam)
    clips = [search.prepare_clip(-2.0 * torch.randint(1, 3, (2, BLANK + 1))).frames for _ in range(20)]
    assert_same(run(search, clips, beam), plain(search, clips, beam))


def test_skipping_sure_blanks_changes_no_result(tmp_path):
    torch.manual_seed(6)
    search = tiny_search(
        tiny_lm(tmp_path, "words"), replace(UNTUNED["ctc"], beam=6, margin=5, blank_penalty=0)
    )
    clips = random_clips(search, [60, 0, 1, 45], blank_bias=12)
    assert sum(SearchFrames(clips, search.lexicon, search.settings).lengths) < 80
    for spoken, found in zip(clips, compiled(search, clips, 4), strict=True):
        clip = TopSymbols(*map(torch.cat, zip(spoken, sure_frame(BLANK + 1, spoken), strict=True)))
        paths = plain_search(clip, Fusion(search.lexicon, search.settings), 4)  # On every frame.
        assert [each.score for each in found] == pytest.approx([path.score for path in paths], abs=1e-3)
        for result, path in zip(found, paths, strict=True):
            symbols = clip.symbols[range(len(clip.symbols)), path.choices].tolist()
            assert result.pieces == [symbol for symbol, _ in groupby(symbols) if symbol < BLANK]
            assert [symbols[token.frame] for token in result.tokens] == result.pieces


@pytest.mark.parametrize("run", [plain, *FAST])
def test_the_times_of_clear_pieces_are_torchaudios_despite_the_blank_penalty(tmp_path, run):
    """On the frame before each piece, the blank is only a little likelier than that piece."""
    search = tiny_search(tiny_lm(tmp_path, "words"), UNTUNED["ctc"])
    path = [BLANK, BLANK, BLANK, 4, 4, BLANK, 3, BLANK, BLANK, BLANK, BLANK, 2, BLANK]
    logits = 14 * torch.eye(BLANK + 1)[path]
    logits[[2, 5, 10], [4, 3, 2]] = 13.5
    log_probs = logits.log_softmax(-1)
    ((found,),) = run(search, [search.prepare_clip(log_probs).frames], 1)
    aligned, scores = forced_align(log_probs[None], torch.tensor([found.pieces]), blank=BLANK)
    starts = [span.start for span in merge_tokens(aligned[0], scores[0], BLANK)]
    assert [token.frame for token in found.tokens] == starts == [3, 6, 11]
    assert [token.probability for token in found.tokens] == pytest.approx(scores[0, starts].exp().tolist())


def test_clips_share_lanes_with_little_padding():
    lengths = np.random.default_rng(0).integers(40, 300, 200)
    layout = ctc_beam_batched.lay_out(lengths.tolist())
    places = zip(layout.lanes, layout.starts, layout.stops, strict=True)
    rows = np.concatenate([layout.rows[start:stop, lane] for lane, start, stop in places])
    assert rows.tolist() == list(range(lengths.sum()))
    assert len(layout.rows) < lengths.max() + ctc_beam_batched.BLOCK
    assert (layout.rows < 0).mean() < 0.1


@pytest.mark.pretend_gpu
def test_a_frame_takes_few_operations_and_no_wait(tmp_path):
    search = tiny_search(tiny_lm(tmp_path, "words"), replace(UNTUNED["ctc"], beam=4))

    def count(lengths):
        clips = [TopSymbols(*(each.to("pretend") for each in clip)) for clip in random_clips(search, lengths)]
        with counting() as counts:
            batched(search, clips, 2, "pretend")
        return counts.operations.total(), counts.waits.total()

    (short, waits), (long, waits_if_long), many = count([15]), count([31]), count([15, 7, 3, 15, 0])
    assert (long - short) / 16 <= 64
    assert waits_if_long == waits
    assert many == (short, waits)


def test_a_step_changes_its_state_only_in_place(tmp_path):
    """A replayed graph repeats no Python."""
    search = tiny_search(tiny_lm(tmp_path, "words"), replace(UNTUNED["ctc"], beam=4))
    (clip,) = random_clips(search, [ctc_beam_batched.BLOCK])
    beams = ctc_beam_batched.CtcBeams(
        TopSymbols(*(each[:, None] for each in clip)), search.tables, search.settings
    )
    before = dict(vars(beams))
    beams.step()
    assert all(value is before[name] for name, value in vars(beams).items())


@pytest.mark.parametrize(
    ("device", "lengths", "expected"),
    [
        ("cuda", [125], False),
        ("cuda", [750] * 4, False),
        ("cuda", [125] * 360, True),
        ("mps", [125] * 360, False),
    ],
)
def test_only_a_large_job_goes_to_a_gpu(monkeypatch, device, lengths, expected):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    assert beam_search.repays_a_gpu(torch.device(device), lengths, beam=128) is expected


@pytest.mark.parametrize("gpu", GPUS)
def test_a_clip_gets_the_same_result_alone_on_the_cpu_and_among_many_on_a_gpu(tmp_path, gpu):
    torch.manual_seed(7)
    search = Recognizer(tiny_model(PIECES), gpu).beam_search(tiny_lm(tmp_path, "words"), words=["काक"])
    clips = [search.prepare_clip((2 * torch.randn(7, BLANK + 1)).log_softmax(-1)) for _ in range(20)]
    with (
        patch.object(beam_search, "batched_search", wraps=batched_search) as on_gpu,
        patch.object(beam_search, "_GPU_SECONDS_TO_START", 0),
        patch.object(torch, "get_num_threads", lambda: 1),
    ):
        alone = [search.transcripts([clip])[0] for clip in clips[:10]]
        assert not on_gpu.called
        together = search.transcripts(clips)[:10]
        assert on_gpu.called
    assert [(each.text, each.words) for each in alone] == [(each.text, each.words) for each in together]
