import gzip

import kenlm
import pytest

from newaconf.lm import read_arpa
from newaconf.lm.arpa_writer import write_arpa
from newaconf.lm.estimate import estimate
from newaconf.utils.errors import UserError
from tests.lm.models import SMALL_ARPA, assert_same_model, entries, random_sentences

SMALL_ENTRIES = {
    "<unk>": (-2, 0),
    "<s>": (-99, -0.5),
    "</s>": (-1, 0),
    "a": (-0.5, -0.25),
    "b": (-0.75, -0.125),
    "c": (-1.5, -0.375),
    "<s> a": (-0.25, -0.0625),
    "a b": (-0.375, -0.75),
    "c a": (-0.125, 0),
    "<s> a b": (-0.0625, 0),
    "a b c": (-0.03125, 0),
}


@pytest.fixture(params=[9, 1 << 20], ids=["many blocks", "one block"])
def read(tmp_path, monkeypatch, request):
    monkeypatch.setattr("newaconf.lm.arpa._BLOCK_BYTES", request.param)
    monkeypatch.setattr("newaconf.lm.arpa._BLOCKS_PER_PART", 2)
    monkeypatch.setattr("newaconf.lm.arpa_lines._FEWEST_BYTES_FOR_ARROW", request.param)

    def read_content(content, name="lm.arpa"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_arpa(tmp_path / name)

    return read_content


@pytest.mark.parametrize(
    "text",
    [
        SMALL_ARPA,
        "\n\nWritten by a toolkit\n# ngram 1=2\n" + SMALL_ARPA,
        "\ufeff" + SMALL_ARPA.replace("\n", "\r\n"),
        SMALL_ARPA.replace("\t", "  ").replace("=", "=    ").replace("\n\n", "\n").rstrip(),
        SMALL_ARPA.replace("-99", "-inf").replace("<unk>", "<UNK>"),
    ],
    ids=["plain", "comments", "Windows", "spaces", "other names"],
)
def test_reads_each_habit_with_the_special_units_first(read, text):
    assert list(entries(read(text)).items()) == list(SMALL_ENTRIES.items())


def test_a_missing_unknown_is_as_likely_as_the_rarest_word(read):
    model = read(SMALL_ARPA.replace("-2\t<unk>\n", "").replace("1=6", "1=5"))
    assert entries(model) == SMALL_ENTRIES | {"<unk>": (-1.5, 0)}
    assert entries(read(SMALL_ARPA.replace("-2\t<unk>", "-99\t<unk>"))) == entries(model)


@pytest.mark.parametrize(
    "spare", ["0\t</s>\t-0.5", "-99\t</s>\t-0.5", "-1\t</s>", "-7\t<UNK>", "-99\t<s>\t-0.5"]
)
@pytest.mark.parametrize("before", ["-0.5\ta\t", "-1.5\tc\t"])
@pytest.mark.parametrize("times", [1, 2])
def test_a_spare_line_for_a_marker_changes_nothing(read, spare, before, times):
    patched = SMALL_ARPA.replace(before, f"{spare}\n" * times + before).replace("1=6", f"1={6 + times}")
    assert entries(read(patched)) == SMALL_ENTRIES


def test_a_file_that_was_patched_for_wav2vec2_gives_the_same_transcript(cli, shared):
    case = shared / "cases/arpa-eos-twice"
    plain, patched = (
        cli("transcribe", shared / "checkpoints/nemo3/small.nemo", case / "clip.opus", "--lm", case / name)
        for name in ("plain.arpa", "patched.arpa")
    )
    assert (patched.status, patched.out) == (0, plain.out)
    assert "मुस्ताङ इमाडी जिल्ला हो" in patched.out


@pytest.mark.parametrize("word", ["क\u00a0ख", "a\0\x1fb", "\\end\\", "-1"])
def test_a_word_may_hold_anything_but_ascii_spaces(read, word):
    assert entries(read(SMALL_ARPA.replace("c", word)))[f"a b {word}"] == SMALL_ENTRIES["a b c"]


def test_an_overlong_line_is_refused_unless_it_follows_the_end(read):
    overlong = "x" * (1 << 20) + "\n"
    assert entries(read(SMALL_ARPA + overlong)) == SMALL_ENTRIES
    with pytest.raises(UserError, match=":17: the line is longer than 1 MiB"):
        read(SMALL_ARPA.replace("-0.125\tc a\n", overlong))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2=3", "2=999999999999999", "19: the header promises 999999999999999 2-grams, but there are 3"),
        ("2=3", "2=2", "19: the header promises 2 "),
        ("2=3", "2=many", "3: expected 'ngram 2=COUNT'"),
        ("ngram 3=2\n", "", r"18: by the header, \\end"),
        ("ngram 1=6\nngram 2=3\nngram 3=2\n", "", "3: the header counts no"),
        ("\n\n\\end\\\n", "", "21: the file is cut off"),
        ("-0.375\ta b", "nan\ta b", "16: a score is not"),
        ("a b\t-0.75", "a b\tnan", "16: a score is not"),
        ("-0.375\ta b", "0.375\ta b", "16: a score is not"),
        ("\tc a", "\tc z", "17: 'z' is not among the 1-grams"),
        ("\tc a", "\tc", "17: expected a score, a 2-gram"),
        ("\tc a", "\tc a b", "17: expected a score, a 2-gram"),
        ("-1.5\tc", "-1.5\tb", "14: the 1-grams above list 'b' twice"),
        ("</s>", "d", "14: the 1-grams above must include"),
    ],
)
def test_faults_name_their_line(read, old, new, message):
    with pytest.raises(UserError, match=f"lm.arpa:{message}"):
        read(SMALL_ARPA.replace(old, new))


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (b"", "lm.arpa", "not an ARPA file"),
        (SMALL_ARPA.encode("utf-16"), "lm.arpa", "UTF-8"),
        (SMALL_ARPA.replace("c", "é").encode("latin-1"), "lm.arpa", "UTF-8"),
        (gzip.compress(SMALL_ARPA.encode(), mtime=0)[:-30], "lm.arpa.gz", "Cannot read"),
    ],
    ids=["empty", "UTF-16", "Latin-1", "cut gzip"],
)
def test_other_files_are_refused(read, content, name, message):
    with pytest.raises(UserError, match=message):
        read(content, name)


@pytest.mark.parametrize("name", ["lm.arpa", "lm.arpa.gz"])
def test_a_written_model_reads_back_exactly(tmp_path, monkeypatch, name):
    monkeypatch.setattr("newaconf.lm.arpa_writer._LINES_PER_PART", 100)
    model = estimate(random_sentences(200, 50, seed=0), 4)
    write_arpa(model, tmp_path / name)
    assert_same_model(read_arpa(tmp_path / name), model, 0)


def test_kenlm_scores_a_rewritten_file_as_its_own_binary(shared, tmp_path):
    folder = shared / "data/ngram"
    write_arpa(read_arpa(folder / "order3.arpa"), tmp_path / "lm.arpa")
    ours, theirs = (kenlm.Model(str(path)) for path in (tmp_path / "lm.arpa", folder / "order3.binary"))
    lines = (folder / "corpus.txt").read_text("utf-8").splitlines()
    assert list(map(ours.score, lines)) == list(map(theirs.score, lines))


@pytest.mark.parametrize("name", ["lm.arpa", "lm.arpa.gz"])
def test_only_another_model_needs_overwrite(tmp_path, name):
    path, first, second = tmp_path / name, estimate(["ab"], 2), estimate(["ba"], 2)
    write_arpa(first, path)
    inode = path.stat().st_ino
    write_arpa(first, path)
    with pytest.raises(UserError, match="--overwrite"):
        write_arpa(second, path)
    assert path.stat().st_ino == inode
    write_arpa(second, path, overwrite=True)
    assert_same_model(read_arpa(path), second, 0)
