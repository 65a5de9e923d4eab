import json
import random

import jiwer
import pytest

from newaconf import UserError, score
from tests.helpers import write_jsonl


def edit_distance(first, second):
    row = list(range(len(second) + 1))
    for i, a in enumerate(first, 1):
        diagonal, row[0] = row[0], i
        for j, b in enumerate(second, 1):
            diagonal, row[j] = row[j], min(row[j] + 1, row[j - 1] + 1, diagonal + (a != b))
    return row[-1]


def test_real_newari_scores_as_published(cli, shared):
    expected = json.loads((shared / "data/scoring/expected.json").read_text())
    found = json.loads(cli("score", shared / "data/scoring/newari-pairs.jsonl", "--json").out)
    assert {key: found[key] for key in expected} == expected


def test_errors_are_pooled_edit_distances_with_spaces_counted():
    chance = random.Random(0)
    references, hypotheses = (
        [" ".join("".join(chance.choices("कि ", k=8)).split()) for _ in range(300)] for _ in "ab"
    )
    scores = score(references, hypotheses)
    for ours, count in ((scores.words, jiwer.process_words), (scores.characters, jiwer.process_characters)):
        theirs = count(references, hypotheses)
        for kind in ("substitutions", "deletions", "insertions"):
            assert getattr(ours["raw"], kind) == getattr(theirs, kind)
    assert scores.cer == pytest.approx(
        100 * sum(map(edit_distance, references, hypotheses)) / sum(map(len, references))
    )
    references, hypotheses = [text.split() for text in references], [text.split() for text in hypotheses]
    assert scores.wer == pytest.approx(
        100 * sum(map(edit_distance, references, hypotheses)) / sum(map(len, references))
    )


def test_the_three_forms_differ_as_stated():
    scores = score(["जित: छन्\u200cकि वन।"], ["जितः छन्कि वन"]).as_dict()
    assert (scores["wer"], scores["pi_wer"], scores["normalised_wer"]) == (100, 66.6667, 0)


def test_lost_vowel_signs_are_errors_in_every_form():
    scores = score(["नेपाल भाषा"], ["नपल भष"])
    assert {(errors.total, errors.length) for errors in scores.words.values()} == {(2, 2)}
    assert {(errors.total, errors.length) for errors in scores.characters.values()} == {(4, 10)}


def test_the_two_encodings_of_a_nukta_letter_are_one_letter():
    scores = score(["\u0958 \u0928\u093c"], ["\u0915\u093c \u0929"])
    assert {errors.total for errors in (*scores.words.values(), *scores.characters.values())} == {0}


def test_references_that_are_or_become_empty():
    scores = score(["", "।", "जि वने"], ["जि", "जि", "जि वने"]).as_dict()
    assert (scores["wer"], scores["pi_wer"]) == (66.6667, 100)


def test_a_failed_clip_counts_as_deleted_words(cli, tmp_path):
    rows = [{"text": "क ख ग", "pred_text": "", "error": "unreadable"}, {"text": "म", "pred_text": "म"}]
    found = json.loads(cli("score", write_jsonl(tmp_path / "hyp.jsonl", rows), "--json").out)
    assert (found["wer"], found["deleted_words"], found["failed"]) == (75, 3, 1)


def test_one_argument_is_a_file_and_is_scored_as_by_the_command(cli, tmp_path):
    path = write_jsonl(tmp_path / "hyp.jsonl", [{"text": "क ख", "pred_text": "क", "cut_short": True}])
    assert score(path) == score(str(path))
    assert (score(path).wer, score(path).cut_short) == (50, 1)
    assert score(path).as_dict() == json.loads(cli("score", path, "--json").out)
    assert "trained" not in cli("score", path).out + cli("score", path, "--json").out


def test_clips_that_the_model_was_trained_on_are_left_out_and_counted(cli, tmp_path):
    new = {"text": "क ख", "pred_text": "क", "trained_on": False}
    old = {"text": "ग म", "pred_text": "ग म", "trained_on": True}
    path = write_jsonl(tmp_path / "hyp.jsonl", [old, new, old | {"error": "unreadable"}])
    expected = score("क ख", "क").as_dict() | {"trained_on": 2, "only_trained_on": False}
    assert json.loads(cli("score", path, "--json").out) == expected
    outcome = cli("score", path)
    assert outcome.out.endswith("0 failed clips; left out 2 clips that the model was trained on\n")
    assert (outcome.status, "Leaving out the 2 rows" in outcome.err) == (0, True)


def test_the_training_set_itself_is_scored_with_a_warning(cli, tmp_path):
    path = write_jsonl(tmp_path / "hyp.jsonl", [{"text": "क ख", "pred_text": "क", "trained_on": True}] * 2)
    scores, outcome = score(path), cli("score", path)
    assert (scores.wer, scores.utterances, scores.trained_on, scores.only_trained_on) == (50, 2, 2, True)
    assert outcome.out.endswith("the model was trained on all 2 clips\n")
    assert (outcome.status, "not a score on new speech" in outcome.err) == (0, True)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no rows"),
        ([{"text": "क"}], ':1: "pred_text" is missing'),
        ([{"pred_text": ""}], '"text" is missing'),
    ],
)
def test_what_cannot_be_scored_is_one_message(cli, tmp_path, rows, message):
    outcome = cli("score", write_jsonl(tmp_path / "hyp.jsonl", rows))
    assert (outcome.status, outcome.out) == (1, "")
    assert message in outcome.err


def test_two_strings_are_one_pair_and_other_mistakes_are_named():
    assert score("the cat sat", "the cat sit").wer == pytest.approx(100 / 3)
    assert score(iter(["the cat sat"]), "the cat").utterances == 1
    with pytest.raises(UserError, match="2 references and 1 hypotheses"):
        score(["a", "b"], "ab")
    with pytest.raises(UserError, match="hold a NoneType"):
        score(["a"], [None])
    with pytest.raises(UserError, match="Give hypotheses"):
        score(["a"])
