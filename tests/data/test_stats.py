import json
import threading
import time

import pytest

from newaconf.data import measure_in_threads


def test_results_keep_their_order_when_slow_work_moves_to_threads():
    def measure(number):
        time.sleep(0.002 * (number >= 30))
        return number, threading.current_thread() is threading.main_thread()

    numbers, were_inline = zip(*measure_in_threads(measure, range(60)), strict=True)
    assert numbers == tuple(range(60))
    assert were_inline[0]
    assert not were_inline[-1]


def test_text_is_counted_raw_and_binned_as_in_the_paper(cli, shop):
    lines = ["क क। क\u200c", *(" ".join("ख" * words) for words in (5, 6, 10, 11)), ""]
    result = cli("stats", shop.write("lines.txt", "\ufeff" + "\r\n".join(lines)), "--json")
    assert json.loads(result.out) == {
        "utterances": 5,
        "words": 35,
        "unique_words": 4,
        "short_sentences": 2,
        "medium_sentences": 2,
        "long_sentences": 1,
        "hours": None,
        "mean_seconds": None,
        "speakers": None,
    }


def test_a_prepared_folder_gives_the_figures_published_with_it(cli, shared):
    stats = json.loads(cli("stats", shared / "data/slr43", "--json").out)
    assert (stats["utterances"], stats["speakers"]) == (1959, 16)
    counts = {name: split["utterances"] for name, split in stats["splits"].items()}
    assert counts == {"train": 1677, "dev": 99, "test": 183}
    assert stats["splits"]["train"]["hours"] == pytest.approx(2.24, abs=0.005)
    assert "| train |  2.24 |      1,677 |" in cli("stats", shared / "data/slr43").out


def test_missing_durations_are_measured_and_failures_listed(cli, shop):
    shop.audio("a.wav", 1.5)
    rows = [{"audio_filepath": f"{name}.wav", "text": "क"} for name in ("a", "noted", "lost")]
    rows[1]["duration"] = 2.1
    result = cli("stats", shop.manifest("m.jsonl", rows), "--json")
    stats = json.loads(result.out)
    assert (result.status, "lost.wav" in result.err) == (3, True)
    assert [stats["utterances"], stats["hours"], stats["mean_seconds"]] == pytest.approx([3, 0.001, 1.8])


def test_files_of_one_name_stay_apart(cli, shop):
    files = [shop.write("a/train.txt", "क ख\n"), shop.write("b/train.txt", "")]
    splits = json.loads(cli("stats", *files, "--json").out)["splits"]
    assert [splits[str(file)]["words"] for file in files] == [2, 0]


def test_a_name_is_shown_as_it_is(cli, shop):
    files = [shop.write(f"nemo_{split}.txt", "क\n") for split in ("train", "val")]
    assert "| nemo_train |" in cli("stats", *files).out


def test_a_table_is_not_counted_as_text(cli, shop):
    result = cli("stats", shop.table())
    assert (result.status, "newaconf prepare" in result.err) == (1, True)
