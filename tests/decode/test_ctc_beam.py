import math
import re
from collections import defaultdict
from dataclasses import replace
from functools import cache
from itertools import groupby, product

import numpy as np
import pytest
import torch
from torch import Tensor

import newaconf
from newaconf.decode import (
    UNTUNED,
    CtcBeamSearch,
    Fusion,
    SearchSettings,
    TopSymbols,
    batched_search,
    ctc_beam_batched,
    plain_search,
)
from newaconf.decode.ctc_beam_compiled import compiled_search
from newaconf.lm.arpa_writer import write_arpa
from newaconf.lm.estimate import estimate
from newaconf.lm.query import load_language_model
from tests.decode.searches import PIECES, WORDS, assert_n_best, exhaustive, tiny_lm
from tests.helpers import RATE, tiny_model

WIDE = SearchSettings(beam=4096, lm_weight=0.7, word_bonus=0.9, unseen_cost=1.3, margin=80)
BLANK = len(PIECES)


def plain(search, clips, count):
    return [plain_search(clip, Fusion(search.lexicon, search.settings))[:count] for clip in clips]


def compiled(search, clips, count):
    return compiled_search(clips, search.tables, search.settings, count)


def batched(search, clips, count, device="cpu"):
    clips = [TopSymbols(*(each.to(device) for each in clip)) for clip in clips]
    return batched_search(clips, search.tables.to(device), search.settings, count)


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


def assert_same(search, found, expected):
    spell = search.model.tokenizer.decode
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = (
            [x for x in each if x.score > each[0].score - search.settings.margin] for each in (ours, theirs)
        )
        assert [spell(each.pieces) for each in ours] == [spell(each.pieces) for each in theirs]
        assert [each.score for each in ours] == pytest.approx([each.score for each in theirs], abs=1e-3)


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
    clips = [search.prepare_clip((2 * torch.randn(2000, BLANK + 1)).log_softmax(-1)).frames]
    assert_same(search, batched(search, clips, 1), compiled(search, clips, 1))


@pytest.mark.parametrize("run", FAST)
@pytest.mark.parametrize("units", ["words", "pieces"])
@pytest.mark.parametrize(("beam", "choices", "margin"), [(1, 7, 9), (5, 3, 9), (24, 7, 4)])
def test_a_narrow_beam_prunes_as_the_plain_search_does_in_any_batch(
    tmp_path, run, units, beam, choices, margin
):
    torch.manual_seed(1)
    settings = replace(WIDE, beam=beam, pieces_per_frame=choices, margin=margin)
    search = tiny_search(tiny_lm(tmp_path, units), settings)
    clips = [
        search.prepare_clip((2 * torch.randn(n, BLANK + 1)).log_softmax(-1)).frames for n in range(0, 40, 3)
    ]
    expected = plain(search, clips, 4)
    assert_same(search, run(search, clips, 4), expected)
    assert_same(search, run(search, clips[3:4], 4), expected[3:4])


@pytest.mark.parametrize("run", FAST)
def test_on_real_speech_the_tables_agree_with_kenlms_own_binary(shared, slr43_test_audio, run):
    asr = newaconf.load(shared / "checkpoints/nemo3", device="cpu")
    binary, arpa = (
        asr.beam_search(shared / f"data/ngram/order3.{kind}", beam=16) for kind in ("binary", "arpa")
    )
    assert binary.tables is None
    clips = [arpa.prepare_clip(asr.log_probs(audio, RATE)).frames for audio in slr43_test_audio[:12]]
    assert_same(arpa, run(arpa, clips, 1), plain(binary, clips, 1))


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


def test_a_step_never_reads_a_value_back_from_its_device(tmp_path):
    """Meta tensors hold no values, so any step that would make a GPU wait for the host fails on them."""
    search = tiny_search(tiny_lm(tmp_path, "words"), replace(UNTUNED["ctc"], beam=8))
    clip = TopSymbols(*(each.to("meta") for each in search.prepare_clip(torch.zeros(5, BLANK + 1)).frames))
    beams = ctc_beam_batched.CtcBeams([clip, clip], search.tables.to("meta"), search.settings)
    tensors = [*beams.texts, *(each for each in vars(beams).values() if isinstance(each, Tensor))]
    beams.step()
    after = [*beams.texts, *(each for each in vars(beams).values() if isinstance(each, Tensor))]
    assert list(map(id, after)) == list(map(id, tensors))  # A replayed graph can only write in place.
