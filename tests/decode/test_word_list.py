import random
from dataclasses import replace
from functools import cache

import pytest
import torch

from newaconf.decode import Fusion, WordList, entry_bonuses
from newaconf.inference import Recognizer
from tests.decode import test_ctc_beam as ctc
from tests.decode import test_rnnt_beam as rnnt
from tests.decode.searches import PIECES, exhaustive, tiny_lm
from tests.helpers import tiny_model

# One begins another, one ends another, and the phrases overlap themselves and each other.
ENTRIES = ("का", "काक", "ाक", "क क", "क का", "ा क क")


def earned(text, bonuses):
    """What the text's entries are worth, by counting. A phrase tops up the entries inside it."""

    def count(entry, within):
        return sum(f" {within} ".startswith(f" {entry} ", place) for place in range(len(within)))

    @cache
    def gain(entry):
        inside = sum(count(each, entry) * gain(each) for each in bonuses if len(each) < len(entry))
        return max(bonuses[entry] - inside, 0)

    return sum(count(entry, text) * gain(entry) for entry in bonuses)


def assert_best(hypotheses, without_list, search):
    unigrams = {} if search.lexicon.of_pieces else search.lexicon.units
    bonuses = entry_bonuses(search.entries, unigrams, search.settings.lm_weight)
    rows = [(text, total + earned(text, bonuses), acoustic) for text, (total, acoustic, *_) in without_list]
    expected = sorted(rows, key=lambda row: -row[1])[: len(hypotheses)]
    assert [each.text for each in hypotheses] == [text for text, *_ in expected]
    for each, (text, *terms) in zip(hypotheses, expected, strict=True):
        found = [each.score, each.acoustic, each.listed]
        assert found == pytest.approx([*terms, earned(text, bonuses)], abs=1e-4)


@pytest.mark.parametrize("run", [ctc.plain, *ctc.FAST])
@pytest.mark.parametrize("units", ["words", "pieces"])
def test_a_wide_ctc_beam_equals_exhaustive_search(tmp_path, run, units):
    torch.manual_seed(0)
    arpa = tiny_lm(tmp_path, units)
    search = ctc.tiny_search(arpa, replace(ctc.WIDE, lm_weight=0.2)).with_entries(ENTRIES)
    clips = [torch.randn(frames, len(PIECES) + 1).log_softmax(-1) for frames in (5, 0, 4)]
    fusion = Fusion(search.lexicon, search.settings, search.word_list)
    results = run(search, [search.prepare_clip(clip).frames for clip in clips], 20)
    for clip, found in zip(clips, results, strict=True):
        by_text = {each.text: each for each in map(fusion.explain, reversed(found))}
        hypotheses = sorted(by_text.values(), key=lambda each: -each.score)
        assert_best(hypotheses, exhaustive(ctc.every_alignment(clip.tolist()), search, arpa), search)
        assert hypotheses[0].listed or not len(clip)


@pytest.mark.parametrize("units", ["words", "pieces"])
def test_a_wide_rnnt_beam_equals_exhaustive_search(tmp_path, units):
    arpa = tiny_lm(tmp_path, units)
    search = rnnt.tiny_search(arpa, replace(rnnt.WIDE, lm_weight=0.2), "cpu").with_entries(ENTRIES)
    clip = torch.randn(2, 32)
    (transcript,) = search.transcripts([search.prepare_clip(clip)], n_best=12)
    by_pieces = rnnt.every_alignment(search.model.transducer, clip, search.settings.blank_penalty)
    assert_best(transcript.n_best, exhaustive(by_pieces, search, arpa), search)
    assert any(each.listed for each in transcript.n_best)


@pytest.mark.parametrize("run", ctc.FAST)
def test_a_narrow_beam_prunes_as_the_plain_search_does(tmp_path, run):
    torch.manual_seed(1)
    settings = replace(ctc.WIDE, beam=5, margin=9, lm_weight=0.2)
    search = ctc.tiny_search(tiny_lm(tmp_path, "words"), settings).with_entries(ENTRIES)
    clips = [(2 * torch.randn(frames, len(PIECES) + 1)).log_softmax(-1) for frames in range(0, 40, 6)]
    clips = [search.prepare_clip(clip).frames for clip in clips]
    ctc.assert_same(run(search, clips, 4), ctc.plain(search, clips, 4))


@pytest.mark.parametrize("seed", range(5))
def test_any_text_earns_what_its_entries_are_worth_and_keeps_no_advance(seed):
    chance, pieces = random.Random(seed), (*PIECES, ",", "▁,")
    phrases = (chance.choices(["क", "ा", "का"], k=chance.randint(1, 4)) for _ in range(12))
    bonuses = {" ".join(words): chance.uniform(-1, 4) * len(words) for words in phrases}
    search = Recognizer(tiny_model(pieces), "cpu").beam_search()
    tables = search.tables.with_word_list(WordList(bonuses), search.lexicon)
    rows = [[*chance.choices(range(1, len(pieces)), k=14), search.lexicon.end] for _ in range(300)]
    texts, totals = tables.start(len(rows)), torch.zeros(len(rows))
    for symbols in torch.tensor(rows).T:
        texts, gains = tables.advance(texts, symbols, search.settings)
        totals += gains
    written = (search.model.tokenizer.decode(row[:-1]).replace(",", " ") for row in rows)
    expected = [earned(" ".join(text.split()), bonuses) for text in written]
    assert totals.tolist() == pytest.approx(expected, abs=1e-4)


def test_an_entry_is_worth_more_if_it_is_long_unexpected_or_in_a_short_list():
    few = entry_bonuses(["काक", "काकाका", "ककककाा"], {"ककककाा": -3.0}, 0.4)
    many = entry_bonuses([*few, *map(str, range(10_000))], {}, 0.4)
    assert few["काकाका"] > max(few["काक"], few["ककककाा"], many["काकाका"])


def test_other_settings_give_the_bonuses_that_a_new_search_would(tmp_path):
    search, other = ctc.tiny_search(tiny_lm(tmp_path, "words"), ctc.WIDE), replace(ctc.WIDE, lm_weight=0.1)
    changed, new = search.with_entries(ENTRIES).with_settings(other), search.with_settings(other)
    assert changed.word_list.look_aheads == new.with_entries(ENTRIES).word_list.look_aheads
    assert not search.tables.has_list


def test_a_step_never_reads_a_value_back_from_its_device(tmp_path):
    search = ctc.tiny_search(tiny_lm(tmp_path, "words"), ctc.WIDE).with_entries(ENTRIES)
    tables = search.tables.to("meta")
    tables.advance(tables.start(2, 1, 4), torch.ones(2, 3, 1, dtype=torch.long, device="meta"), ctc.WIDE)
