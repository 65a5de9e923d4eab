"""The cache of a large language model's tables. Here every model counts as large."""

import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from newaconf import UserError
from newaconf.decode.fusion import Lexicon
from newaconf.decode.fusion_tables import build_fusion_tables
from newaconf.lm import cache, query
from newaconf.lm.arpa import open_arpa
from newaconf.lm.arpa_writer import write_arpa
from newaconf.lm.estimate import estimate
from newaconf.lm.query import load_language_model
from newaconf.text import Tokenizer
from tests.decode.searches import PIECES, tiny_lm
from tests.lm.models import SMALL_ARPA, assert_scores_as_kenlm, random_sentences


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(query, "_SMALLEST_CACHED_BYTES", 0)
    monkeypatch.setattr(cache, "_SPARE_BYTES", 0)
    return tmp_path / "cache/newaconf/language-models"


@pytest.fixture
def arpa(tmp_path):
    (tmp_path / "lm.arpa").write_text(SMALL_ARPA)
    return tmp_path / "lm.arpa"


@pytest.fixture
def reads(monkeypatch):
    """The ARPA files that were parsed."""
    paths = []
    monkeypatch.setattr(query, "open_arpa", lambda path: paths.append(path) or open_arpa(path))
    return paths


def score(arpa):
    model = load_language_model(arpa)
    return model.score(model.start, "a")[0] / np.log(10)


def test_a_model_is_parsed_once_under_any_name_and_scores_as_kenlm(tmp_path, reads, monkeypatch):
    monkeypatch.setattr("newaconf.lm.automaton._ROWS_PER_PART", 50)
    sentences = random_sentences(300, 40, seed=0)
    for name in ("first.arpa", "copy.arpa"):
        write_arpa(estimate(sentences, 4), tmp_path / name)
        model = load_language_model(tmp_path / name)
        assert_scores_as_kenlm(model, tmp_path / name, sentences[:10] + random_sentences(10, 60, seed=1))
    assert len(reads) == 1


def test_each_tokenizer_gets_the_tables_that_it_would_without_a_cache(tmp_path, monkeypatch):
    def tables(pieces):
        model = load_language_model(tiny_lm(tmp_path, "words"))
        built = build_fusion_tables(Lexicon(Tokenizer.from_pieces(pieces), model), model)
        return [each for each in (*built, *built.lm) if not isinstance(each, tuple)]

    tokenizers = [PIECES, (*PIECES[:-1], "ाा")]
    cached = [tables(pieces) for pieces in tokenizers * 2]
    monkeypatch.setattr(query, "_SMALLEST_CACHED_BYTES", 10**7)
    torch.testing.assert_close(cached, [tables(pieces) for pieces in tokenizers * 2], rtol=0, atol=0)


def test_a_small_model_leaves_nothing(arpa, folder, monkeypatch):
    monkeypatch.setattr(query, "_SMALLEST_CACHED_BYTES", 10**7)
    assert score(arpa) == pytest.approx(-0.25)
    assert not folder.exists()


def test_an_edit_is_noticed_though_size_and_time_stay(arpa):
    score(arpa)
    before = arpa.stat()
    arpa.write_text(SMALL_ARPA.replace("-0.25\t<s> a", "-0.75\t<s> a"))
    os.utime(arpa, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert score(arpa) == pytest.approx(-0.75)


def test_a_file_that_changes_while_it_is_read_is_not_stored(arpa, folder, monkeypatch):
    monkeypatch.setattr(
        query, "open_arpa", lambda path: path.write_text(f"\n{SMALL_ARPA}") and open_arpa(path)
    )
    with pytest.raises(UserError, match="changed while"):
        score(arpa)
    assert not list(folder.iterdir())


@pytest.mark.parametrize(
    "damage",
    [
        lambda _: b"",
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: data[:400] + b"?" + data[401:],
    ],
    ids=["empty", "cut short", "longer", "one byte"],
)
def test_a_damaged_entry_and_what_a_kill_left_are_replaced(arpa, folder, damage):
    score(arpa)
    (entry,) = folder.iterdir()
    sound = entry.read_bytes()
    entry.write_bytes(damage(sound))
    entry.with_suffix(".abc.partial").touch()
    assert score(arpa) == pytest.approx(-0.25)
    assert [path.read_bytes() for path in folder.iterdir()] == [sound]


def test_another_version_builds_its_own(arpa, reads, monkeypatch):
    score(arpa)
    monkeypatch.setattr(cache, "__version__", "0.0.1")
    score(arpa)
    assert len(reads) == 2


def test_only_the_owner_can_read_it(arpa, folder):
    score(arpa)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600]


def test_runs_at_once_parse_it_once(arpa, reads):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(score, [arpa] * 4)) == pytest.approx([-0.25] * 4)
    assert len(reads) == 1


def test_the_entry_that_was_used_longest_ago_makes_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_BYTES", 2500)
    built, held = [], []
    for key in (1, 2, 1, 3, 1, 2):
        held.append(cache.cached_arrays(key, lambda key=key: built.append(key) or {"a": np.full(125, key)}))
        for path in folder.iterdir():  # A file's times are too coarse to tell these steps apart.
            os.utime(path, (0, path.stat().st_mtime - 10))
    assert (built, len(list(folder.iterdir()))) == ([1, 2, 3, 2], 2)
    assert [each["a"][-1] for each in held] == [1, 2, 1, 3, 1, 2]


@pytest.mark.parametrize("fault", ["no folder", "too large", "nearly full", "fills up"])
def test_a_cache_that_cannot_be_written_costs_one_warning(tmp_path, folder, monkeypatch, caplog, fault):
    def filling_up(*_):
        yield b"the beginning"
        raise OSError(errno.ENOSPC, "No space left on device")

    if fault == "no folder":
        (tmp_path / "cache").touch()
    elif fault == "too large":
        monkeypatch.setattr(cache, "_MAX_BYTES", 10)
    elif fault == "nearly full":
        monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=10))
    else:
        monkeypatch.setattr(cache, "_blocks", filling_up)
    model = load_language_model(arpa := tiny_lm(tmp_path, "words"))
    build_fusion_tables(Lexicon(Tokenizer.from_pieces(PIECES), model), model)
    assert_scores_as_kenlm(model, arpa, [["क", "का", "ख"]])
    assert caplog.text.count("XDG_CACHE_HOME") == 1
    assert not list(folder.glob("*"))
