import random
from collections import Counter
from pathlib import Path

import pytest

from newaconf.audio.read import Clip
from newaconf.data.manifest import Utterance, read_manifest
from newaconf.data.splits import hold_out, repeated_share
from newaconf.errors import UserError

HELD_OUT = ["test", "dev"]


def utterance(file, text, speaker=None, offset=0.0, seconds=1.0):
    return Utterance(Clip(Path(f"{file}.wav"), offset), str(text), seconds, speaker)


def is_kept_together(units, splits):
    return len(set(zip(units, splits, strict=True))) == len(set(units))


@pytest.fixture
def nepali(shared):
    return [u for split in ("train", *HELD_OUT) for u in read_manifest(shared / f"data/slr43/{split}.jsonl")]


def test_real_speakers_of_unequal_size_stay_on_one_side(nepali):
    splits = hold_out(nepali, HELD_OUT)
    assert is_kept_together([u.speaker for u in nepali], splits)
    for side in HELD_OUT:
        seconds = sum(u.duration for u, split in zip(nepali, splits, strict=True) if split == side)
        assert seconds / sum(u.duration for u in nepali) == pytest.approx(0.1, abs=0.03)


def test_the_order_of_rows_does_not_matter(nepali):
    shuffled = random.Random(0).sample(nepali, len(nepali))
    first, second = (dict(zip(rows, hold_out(rows, HELD_OUT), strict=True)) for rows in (nepali, shuffled))
    assert first == second


def test_three_speakers_fill_three_splits_and_the_largest_trains():
    rows = [utterance(name, name, name, seconds=s) for name, s in (("a", 1), ("b", 100), ("c", 1))]
    splits = hold_out(rows, HELD_OUT)
    assert (splits[1], sorted(splits)) == ("train", ["dev", "test", "train"])


def test_with_two_speakers_a_recording_stays_on_one_side():
    rows = [utterance(n % 10, n, f"speaker{n % 2}", offset=n) for n in range(100)]
    splits = hold_out(rows, HELD_OUT)
    assert is_kept_together([row.clip.path for row in rows], splits)
    assert Counter(splits) == {"train": 80, "dev": 10, "test": 10}


@pytest.mark.parametrize("files", [1, 100], ids=["one-recording", "a-file-each"])
def test_failing_that_a_sentence_in_any_spelling_stays_on_one_side(files):
    rows = [utterance(n % files, f"वाक्य {n % 50}" + "।" * (n // 50), offset=n) for n in range(100)]
    splits = hold_out(rows, HELD_OUT)
    assert splits[:50] == splits[50:]
    assert Counter(splits) == {"train": 80, "dev": 10, "test": 10}


def test_too_few_sentences_is_an_error():
    with pytest.raises(UserError, match="3 splits from 2 different sentences"):
        hold_out([utterance(n, n % 2) for n in range(6)], HELD_OUT)


def test_repeated_share_compares_normalised_text():
    assert repeated_share(["जितः लः", "क"], ["जित: लः।", "जितः  लः", "ख", "ग"]) == 0.5
    assert repeated_share(["क"], []) == 0


def test_a_speaker_stays_on_one_side_however_the_name_is_typed():
    spellings = ["Rām", "RĀM", "Ra\u0304m", "rām.", " Rām", "\uff32ām"]
    names = [*spellings, "Sita", "Hari"]
    splits = hold_out([utterance(name, index, name) for index, name in enumerate(names)], HELD_OUT)
    assert (splits[:6], sorted(splits[6:])) == (["train"] * 6, ["dev", "test"])
