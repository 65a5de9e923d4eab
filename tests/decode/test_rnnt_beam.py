import pickle
from bisect import bisect
from collections import defaultdict
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, combinations_with_replacement, product

import numpy as np
import pytest
import torch

from newaconf.decode import RnntBeamSearch, SearchSettings, rnnt_greedy
from newaconf.decode.rnnt_beam import RnntBeams, rnnt_search
from newaconf.lm.query import load_language_model
from newaconf.model import TransducerConfig
from tests.decode.searches import PIECES, assert_n_best, exhaustive, tiny_lm
from tests.helpers import DEVICES, tiny_model
from tests.pretend_gpu import counting

WIDE = SearchSettings(beam=4096, lm_weight=0.7, word_bonus=0.9, unseen_cost=1.3, margin=80)


@torch.no_grad()
def tiny_search(arpa, settings, device):
    model = tiny_model(PIECES, transducer=TransducerConfig(8, 2, 8, max_symbols=2))
    model.transducer.from_predictor.weight *= 20
    model.transducer.output.weight *= 3
    return RnntBeamSearch(model.to(device), load_language_model(arpa), settings)


@torch.no_grad()
def results(search, clips, n_best=1):
    tables = search.tables.to(search.model.device)
    return rnnt_search(search.model.transducer, tables, search.settings, 0, clips, n_best)


@torch.no_grad()
def logits(transducer, frame, pieces):
    predicted = transducer.predict_targets(torch.tensor([pieces], dtype=torch.long))[0, -1]
    return transducer.join(transducer.from_encoder(frame), predicted)


@torch.no_grad()
def every_alignment(transducer, frames, penalty):
    log_probs, bias = {}, torch.tensor([0.0] * len(PIECES) + [penalty])
    for length in range(2 * len(frames) + 1):
        texts = list(product(range(1, len(PIECES)), repeat=length))
        predicted = transducer.predict_targets(torch.tensor(texts, dtype=torch.long))[:, -1:]
        by_frame = transducer.join(transducer.from_encoder(frames), predicted) - bias
        log_probs.update(zip(texts, by_frame.log_softmax(-1).tolist(), strict=True))

    greedy, spoken = [], set()
    for time, _ in product(range(len(frames)), range(2)):
        if (best := int(logits(transducer, frames[time], greedy).argmax())) != len(PIECES):
            greedy.append(best)
            spoken.add(time)

    by_pieces = defaultdict(list)
    for counts in product(range(2 * len(frames) + 1), repeat=len(frames)):
        ends = list(accumulate(counts))
        if any(end > 2 * (time + 1) for time, end in enumerate(ends)):  # Two for each frame so far.
            continue
        for pieces in product(range(1, len(PIECES)), repeat=sum(counts)):
            total = 0.0
            for time, (count, end) in enumerate(zip(counts, ends, strict=True)):
                total += sum(
                    log_probs[pieces[:place]][time][pieces[place]] for place in range(end - count, end)
                )
                total += log_probs[pieces[:end]][time][-1] - 2 * penalty * (time in spoken and not count)
            by_pieces[pieces].append(total)
    return {pieces: np.logaddexp.reduce(scores) for pieces, scores in by_pieces.items()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("units", ["words", "pieces"])
@pytest.mark.parametrize("penalty", [0, 0.8])
def test_a_wide_beam_equals_exhaustive_search(tmp_path, device, units, penalty):
    arpa = tiny_lm(tmp_path, units)
    search = tiny_search(arpa, replace(WIDE, blank_penalty=penalty), device)
    clips = [torch.randn(frames, 32) for frames in (2, 0, 1, 2)]
    transcripts = search.transcripts([search.prepare_clip(clip) for clip in clips], n_best=12)
    for clip, transcript in zip(clips, transcripts, strict=True):
        expected = exhaustive(every_alignment(search.model.transducer.cpu(), clip, penalty), search, arpa)
        assert_n_best(transcript.n_best, expected, min(3, len(expected)))
        assert transcript.text == expected[0][0]


@pytest.mark.parametrize("device", DEVICES)
def test_a_narrow_beam_gives_a_clip_the_same_result_in_any_batch(tmp_path, device):
    settings = replace(WIDE, beam=4, margin=5, word_bonus=3, blank_penalty=1)
    search = tiny_search(tiny_lm(tmp_path, "words"), settings, device)
    clips = [search.prepare_clip(torch.randn(frames, 32)) for frames in range(0, 30, 3)]
    together = search.transcripts(clips, n_best=3)
    assert len({transcript.text for transcript in together}) > 5
    for clip, transcript in zip(clips, together, strict=True):
        alone = search.transcripts([clip], n_best=3)[0].n_best
        assert [each.text for each in transcript.n_best] == [each.text for each in alone]
        assert [each.score for each in transcript.n_best] == pytest.approx(
            [each.score for each in alone], abs=1e-4
        )


@torch.no_grad()
def test_the_blank_penalty_does_not_flatter_confidence(tmp_path):
    search = tiny_search(tiny_lm(tmp_path, "words"), replace(WIDE, beam=4, blank_penalty=3), "cpu")
    transducer, frames = search.model.transducer, torch.randn(6, 32)
    ((found,),) = results(search, [frames])
    assert found.tokens
    for count, token in enumerate(found.tokens):
        own = logits(transducer, frames[token.frame], found.pieces[:count]).softmax(-1)[token.piece]
        assert token.probability == pytest.approx(float(own), abs=1e-5)


@torch.no_grad()
def test_a_beam_of_one_with_no_weights_is_greedy_decoding(tmp_path):
    search = tiny_search(tiny_lm(tmp_path, "words"), SearchSettings(beam=1), "cpu")
    transducer, frames, lengths = search.model.transducer, 3 * torch.randn(4, 30, 32), [30, 1, 17, 8]
    transducer.output.bias[0] = -100  # Greedy decoding would emit <unk>.
    rows = logits(transducer, frames, ())
    transducer.output.bias[-1] += (rows[..., :-1].amax(-1) - rows[..., -1]).median()
    expected = rnnt_greedy(transducer, frames, torch.tensor(lengths))
    assert {0, 2} <= set(np.bincount([token.frame for token in expected[0]]))
    clips = [clip[:length] for clip, length in zip(frames, lengths, strict=True)]
    for (found,), tokens in zip(results(search, clips), expected, strict=True):
        np.testing.assert_allclose(found.tokens, tokens, atol=1e-5)


@pytest.mark.parametrize("penalty", [0, 2])
def test_times_are_those_of_the_likeliest_alignment_whatever_the_blank_penalty(tmp_path, penalty):
    settings = replace(WIDE, word_bonus=-2, blank_penalty=penalty)
    search = tiny_search(tiny_lm(tmp_path, "pieces"), settings, "cpu")
    frames, seen = 3 * torch.randn(3, 32), set()

    @cache
    def log_probs(pieces):
        return logits(search.model.transducer, frames, pieces).log_softmax(-1).tolist()

    def log_prob(pieces, times):
        emitted = sum(log_probs(pieces[:count])[time][pieces[count]] for count, time in enumerate(times))
        return emitted + sum(log_probs(pieces[: bisect(times, time)])[time][-1] for time in range(3))

    for found in results(search, [frames], 1000)[0]:
        if len(found.pieces) <= 2:  # These fit on any frame.
            alignments = combinations_with_replacement(range(3), len(found.pieces))
            times = max(alignments, key=partial(log_prob, tuple(found.pieces)))
            assert tuple(token.frame for token in found.tokens) == times
            seen.update(times)
    assert len(seen) > 1


def test_a_search_can_be_sent_to_another_process(tmp_path):
    search = tiny_search(tiny_lm(tmp_path, "words"), replace(WIDE, beam=3), "cpu").with_entries(["काक"])
    clips = [search.prepare_clip(torch.randn(5, 32))]
    assert search.transcripts(clips, 2) == pickle.loads(pickle.dumps(search)).transcripts(clips, 2)


def test_the_largest_word_bonus_fills_each_frame_and_ends(tmp_path):
    search = tiny_search(tiny_lm(tmp_path, "words"), replace(WIDE, beam=3, word_bonus=100), "cpu")
    ((found,),) = results(search, [torch.randn(20, 32)])
    assert len(found.pieces) == 2 * 20


@pytest.mark.pretend_gpu
@torch.no_grad()
def test_a_step_never_waits_for_the_host(tmp_path):
    search = tiny_search(tiny_lm(tmp_path, "words"), replace(WIDE, beam=4), "pretend").with_entries(["काक"])
    clips = [torch.randn(frames, 32).to("pretend") for frames in (40, 3)]
    beams = RnntBeams(
        search.model.transducer, search.tables.to(search.model.device), search.settings, 0, clips
    )
    with counting() as counts:
        beams.step()
    assert not counts.waits
    assert counts.operations.total() < 270


@torch.no_grad()
def test_a_step_changes_its_state_only_in_place(tmp_path):
    """A replayed graph repeats no Python."""
    search = tiny_search(tiny_lm(tmp_path, "words"), replace(WIDE, beam=4), "cpu")
    beams = RnntBeams(search.model.transducer, search.tables, search.settings, 0, [torch.randn(5, 32)])
    before = [(owner, *item) for owner in (beams, beams.trail) for item in vars(owner).items()]
    beams.step()
    assert all(getattr(owner, name) is value for owner, name, value in before)
