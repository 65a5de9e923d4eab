"""`newaconf search` on real speech, its outputs, and its cache."""

import csv
import shutil
from collections import Counter
from pathlib import Path

import pympi
import pytest
import soundfile

import newaconf
from newaconf.data import read_manifest
from newaconf.data.corpora.layouts import open_corpus
from newaconf.model import ConformerModel, save_model
from newaconf.spotting import DEFAULT_THRESHOLD, Hit
from newaconf.spotting.outputs import hits_to_eaf, hits_to_table
from newaconf.text import normalise
from tests.helpers import RATE, TONES, bursts, read_jsonl, snapshot, tiny_model, write_jsonl
from tests.hub_ctcs import tiny_ctc
from tests.whispers import tiny_whisper

SEARCH = "search", "model", "मेरो field", "--words", "words.txt", "--threshold", "0.05"


@pytest.fixture
def archive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("मेरो field/day 2").mkdir(parents=True)
    for seed, name in enumerate(("a", "day 2/a")):
        soundfile.write(f"मेरो field/{name}.wav", bursts(2 * RATE, seed), RATE)
    save_model(tiny_model(), "model")
    Path("words.txt").write_text("".join(f"-{letter}-\n" for letter in TONES) + "him\n", "utf-8")


@pytest.fixture
def encoded(monkeypatch):
    """The number of clips in each batch that a model has encoded."""
    sizes, encode = [], ConformerModel.encode

    def counting(self, audio, *rest):
        sizes.append(len(audio))
        return encode(self, audio, *rest)

    monkeypatch.setattr(ConformerModel, "encode", counting)
    return sizes


def test_it_finds_the_transcripts_words_at_their_times_and_many_that_they_misspell(shared, tmp_path):
    folder = shared / "data/slr43"
    rows = read_jsonl(folder / "dev.jsonl")[:20]
    paths = [folder / row["audio_filepath"] for row in rows]
    manifest = write_jsonl(
        tmp_path / "dev.jsonl",
        [row | {"audio_filepath": str(folder / row["audio_filepath"])} for row in rows],
    )
    references = [normalise(row["text"]).split() for row in rows]
    spoken = Counter((path, word) for path, words in zip(paths, references, strict=True) for word in words)
    words = sorted({word for _, word in spoken if len(word) >= 5})
    asr = newaconf.load(shared / "checkpoints/nemo3/small.nemo")

    hits = newaconf.search(asr, manifest, words).hits
    transcripts = asr.transcribe([each.clip for each in read_manifest(manifest)], head="ctc")
    written = {
        (path, word.text, word.start)
        for path, transcript in zip(paths, transcripts, strict=True)
        for word in transcript.words
        if word.text in words
    }
    exact = sorted((hit.recording, hit.word, hit.start) for hit in hits if hit.score == 1)
    assert exact == [(path, word, pytest.approx(start, abs=0.3)) for path, word, start in sorted(written)]
    right = (Counter((hit.recording, hit.word) for hit in hits) & spoken).total()
    assert right > 2 * len(written)
    assert right > 0.7 * len(hits)


@pytest.mark.usefixtures("archive")
def test_the_table_and_the_tiers_hold_the_same_hits(cli):
    printed = cli(*SEARCH)
    assert printed.status == 0
    assert "lacks their letters: him." in printed.err
    rows = list(csv.DictReader(printed.out.splitlines(), delimiter="\t"))
    assert len(rows) > 4
    for output in ("hits.csv", "found/"):
        assert cli(*SEARCH, "-o", output).out == ""
    saved = csv.DictReader(Path("hits.csv").read_text("utf-8-sig").splitlines())
    assert list(saved) == [row | {"word": f"'{row['word']}"} for row in rows]

    for name in ("a", "day 2/a"):
        eaf = pympi.Eaf(f"found/{name}.found.eaf")
        tiers = [tier for tier in eaf.get_tier_names() if tier.startswith("words-found")]
        assert sorted(each for tier in tiers for each in eaf.get_annotation_data_for_tier(tier)) == sorted(
            (round(1000 * float(row["start"])), round(1000 * float(row["end"])), row["word"])
            for row in rows
            if row["recording"] == str(Path(f"मेरो field/{name}.wav"))
        )
    assert cli("prepare", "found", "data").status == 1  # Hits are not transcripts.
    assert f"[default: {DEFAULT_THRESHOLD}]" in " ".join(cli("search", "--help").out.split())


@pytest.mark.usefixtures("archive")
def test_hits_beside_drafts_hinder_neither_prepare_nor_score(cli):
    assert cli("transcribe", "model", "मेरो field", "-o", "drafts/", "--format", "eaf").status == 0
    for output in ("drafts/", "drafts/hits.csv", "drafts/day 2/more.tsv"):
        assert cli(*SEARCH, "-o", output).status == 0
    Path("drafts/saved.csv").write_bytes(Path("drafts/hits.csv").read_bytes().replace(b",", b";"))
    shutil.copytree("drafts", "corrected")
    scores = newaconf.score("drafts", reference="corrected")
    assert (list(scores.recordings), scores.unpaired, scores.unreadable) == (["a.eaf", "day 2/a.eaf"], [], {})

    def texts():
        return [each.text for each in open_corpus("corrected").entries()]

    before, eaf = texts(), pympi.Eaf("corrected/a.found.eaf")
    eaf.add_tier("transcription")
    eaf.add_annotation("transcription", 0, 900, "typed beside the hits")
    eaf.to_file("corrected/a.found.eaf")
    Path("corrected/a.eaf").unlink()
    assert before
    assert "typed beside the hits" in texts()


def test_the_best_of_overlapping_hits_is_on_the_first_tier(tmp_path):
    spans = {"<a>": (0, 2, 0.5), "b": (1, 3, 0.9), "c": (3, 4, 0.4)}
    hits = [
        Hit(Path("=a.wav"), start, end, word, score, "", 2) for word, (start, end, score) in spans.items()
    ]
    (tmp_path / "a.eaf").write_text(hits_to_eaf(hits, Path("a.wav"), tmp_path), "utf-8")
    data = pympi.Eaf(tmp_path / "a.eaf").get_annotation_data_for_tier
    assert data("words-found-channel2") == [(1000, 3000, "b"), (3000, 4000, "c")]
    assert data("words-found-channel2-overlap1") == [(0, 2000, "<a>")]
    assert hits_to_table(hits, ",", for_spreadsheet=True).split()[1] == "<a>,0.50,'=a.wav,0.000,2.000,,2"


@pytest.mark.usefixtures("archive")
def test_only_new_or_damaged_content_is_encoded(cli, encoded):
    def count(*arguments):
        encoded.clear()
        assert cli(*arguments).status == 0
        return sum(encoded)

    first, each = cli(*SEARCH).out, sum(encoded) // 2
    assert count(*SEARCH) == 0
    shutil.copytree("model", "copy")
    shutil.copy("मेरो field/a.wav", "moved.wav")
    assert count("search", "copy", "moved.wav", "--words", "words.txt") == 0

    one, other = Path("cache").rglob("*.lattice")
    one.write_bytes(one.read_bytes()[:-1])
    other.write_bytes(other.read_bytes()[:50] + b"\0\1" + other.read_bytes()[52:])
    assert count(*SEARCH) == 2 * each
    assert cli(*SEARCH).out == first

    soundfile.write("मेरो field/a.wav", bursts(2 * RATE, 5), RATE)
    assert count(*SEARCH) == each
    save_model(tiny_model(seed=1), "model", overwrite=True)
    assert count(*SEARCH) == 2 * each


@pytest.mark.usefixtures("archive")
def test_a_bad_recording_or_an_unwritable_cache_costs_nothing_else(cli):
    Path("cache").touch()
    first = cli(*SEARCH)
    assert (first.status, first.err.count("Cannot write to")) == (0, 1)
    Path("मेरो field/broken.wav").write_bytes(b"RIFF")
    soundfile.write("मेरो field/silent.wav", 0 * bursts(2 * RATE), RATE)
    second = cli(*SEARCH)
    assert (second.status, second.out) == (3, first.out)
    assert "broken.wav" in second.err


@pytest.mark.usefixtures("archive")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("-o", "kept.csv"), "already exists"),
        (("-o", "words.txt", "--overwrite"), "one of the inputs"),
        (("-o", "hits.eaf"), "cannot hold 2 recordings"),
        (("-o", "hits.wav"), "Name a .tsv, .csv or .eaf"),
        (("--threshold", "nan"), "from 0.05 to 1"),
        (("--words", "kept.csv"), "lacks the letters of notes"),
        (("--words", "absent.txt"), "Cannot read absent.txt"),
        (("draft.eaf",), "Give its recording"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(cli, options, message):
    Path("kept.csv").write_text("notes")
    before = snapshot(Path())
    outcome = cli(*SEARCH, *options)
    assert (outcome.status, outcome.err.count("\n")) == (1, 1)
    assert message in outcome.err
    assert snapshot(Path()) == before


@pytest.mark.usefixtures("archive")
def test_a_hub_ctc_model_is_searched_and_a_whisper_is_refused(tmp_path):
    tiny_ctc(tmp_path / "hub")
    word = newaconf.load("hub").transcribe("मेरो field/a.wav").words[0].text
    for _ in range(2):
        assert newaconf.search("hub", "मेरो field/a.wav", [word]).hits[0].score == 1
    assert len(list(Path("cache").rglob("*.lattice"))) == 1
    tiny_whisper(tmp_path / "whisper")
    with pytest.raises(newaconf.UserError, match="Searching for words needs"):
        newaconf.search("whisper", "मेरो field", [word])
