"""Opening a beam search: its language model, the settings that `tune` chose for that, and its words."""

import logging
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from newaconf.card import CARD_FILE, LM_FILES, BundledLm
from newaconf.decode import (
    UNTUNED,
    WITHOUT_LM,
    BeamSearch,
    CtcBeamSearch,
    RnntBeamSearch,
    SearchSettings,
    bare_words,
)
from newaconf.formats import read_word_list
from newaconf.lm.estimate import estimate
from newaconf.lm.query import TableModel, is_kenlm_binary, load_language_model
from newaconf.model import AcousticModel, CtcModel, Head
from newaconf.text import TAG, WORD_START, TextCleaner, has_punctuation
from newaconf.utils import settings
from newaconf.utils.errors import UserError, first_few, require
from newaconf.utils.files import StrPath, file_sha256, file_stamp, read_json, to_json, write_atomically

logger = logging.getLogger(__name__)

Lm = StrPath | bool | None  # A file; False for none; or None or True for the model's own, if it has one.
Words = StrPath | Iterable[str]  # A file that `read_word_list` reads, or the words and phrases themselves.

# The search has a state for each beginning of each entry.
_MAX_ENTRY_CHARACTERS, _MAX_LIST_CHARACTERS = 100, 2_000_000
_SEARCHES: dict[Head, type[BeamSearch]] = {"ctc": CtcBeamSearch, "rnnt": RnntBeamSearch}
_TUNED_KEYS = ("beam", "lm_weight", "word_bonus", "unseen_cost", "blank_penalty")
_MAX_OPEN_SEARCHES = 4
_opening = threading.Lock()


def lm_path(model: AcousticModel, lm: Lm) -> Path | None:
    """The file that `lm` stands for with this model, if any."""
    own = _own_lm(model, lm)
    return own.checked_path() if own else given_lm(lm)


def given_lm(lm: Lm) -> Path | None:
    """The file that `lm` names, if it names one."""
    if lm is None or isinstance(lm, bool):
        return None
    require(isinstance(lm, str | PathLike), f"'lm' must be a path or False, not a {type(lm).__name__}.")
    require(Path(lm).is_file(), f"{Path(lm)}: No such file. Give an ARPA file or a KenLM binary.")
    return Path(lm)


def _own_lm(model: AcousticModel, lm: Lm) -> BundledLm | None:
    return model.card.lm if lm is None or lm is True else None


def open_search(model: CtcModel, lm: Lm, head: Head | None, **options: Any) -> BeamSearch:
    """A search for `model`, fused with the language model that `lm` stands for, if there is one.

    `options` are fields of `SearchSettings`. One that is None takes the tuned value, or else the default.
    """
    given = {name: value for name, value in options.items() if value is not None}
    own, lm = _own_lm(model, lm), lm_path(model, lm)
    if lm is None:
        require(
            given.keys() <= {"beam", "blank_penalty"},
            "The language model's weights mean nothing without one. Give --lm.",
        )
        head, empty_lm = head or model.default_head, TableModel(estimate([[]], order=1))
        return _SEARCHES[head](model, empty_lm, replace(WITHOUT_LM[head], **given))

    if own:
        _require_arpa(lm)
        head, tuned = head or own.head, _bundled_settings(own, model)
        require(head in model.heads, f"{lm.with_name(CARD_FILE)} names a head that the model lacks.")
    else:
        tuned = load_tuned_settings(lm, model)
    language_model = load_language_model(lm, set(model.tokenizer.pieces))
    if head is None and "ctc" in model.heads and not isinstance(language_model, TableModel):
        head = "ctc"  # No other can use a KenLM binary.
    elif head is None:  # The model's own choice, unless only the other head is tuned.
        head = model.default_head if not tuned or model.default_head in tuned else next(iter(tuned))
    try:
        search = _SEARCHES[head](model, language_model, replace(tuned.get(head, UNTUNED[head]), **given))
    except UserError as error:
        raise UserError(f"Cannot use {lm}: {error}") from None

    punctuates = model.text.keep_punctuation and any(map(has_punctuation, model.tokenizer.pieces))
    if punctuates and not any(map(has_punctuation, search.lexicon.units)):
        raise UserError(
            f"Cannot use {lm}: it has no punctuation, so the search would drop what this model writes. "
            "Build one with `newaconf lm --model`."
        )
    return search


class OpenSearches:
    """Keeps the latest searches with a language model, so that a loop over clips opens its file only once."""

    def __init__(self) -> None:
        self._searches: dict[object, BeamSearch] = {}

    def get(self, model: AcousticModel, lm: Lm, head: Head | None) -> BeamSearch | None:
        """The search that `open_search` would give now, or None if `lm` stands for no language model."""
        own = _own_lm(model, lm)
        if own:  # Once it is open, its folder is no longer needed.
            source: object = repr(own)
        elif path := lm_path(model, lm):
            source = file_stamp(path), tuning_path(path).is_file() and file_stamp(tuning_path(path))
        else:
            return None
        key = model, source, head
        with _opening:
            search = self._searches.pop(key, None) or open_search(model.as_a(CtcModel, "--lm"), lm, head)
            self._searches = dict([*self._searches.items(), (key, search)][-_MAX_OPEN_SEARCHES:])
        return search


def to_bundle(model: CtcModel, lm: StrPath, head: Head) -> BundledLm:
    """The language model `lm` as a model folder holds it, with the settings that are tuned for `model`."""
    path = Path(lm).absolute()
    _require_arpa(path)
    tuned = {str(name): _tuned_values(chosen) for name, chosen in load_tuned_settings(path, model).items()}
    plain, gzipped = LM_FILES
    return BundledLm(gzipped if path.suffix == ".gz" else plain, file_sha256(path), head, tuned, path)


def _require_arpa(path: Path) -> None:
    """A binary needs the kenlm package, which trusts its file, and a model may come from a stranger."""
    require(not is_kenlm_binary(path), f"{path} is a KenLM binary. A model folder can hold only ARPA files.")


@dataclass(frozen=True)
class ListedWords:
    """Words that have been read, and the `name` that messages give to their list."""

    name: str
    written: list[str]

    def __iter__(self) -> Iterator[str]:
        return iter(self.written)


def list_words(words: Words) -> ListedWords:
    """Read `words`, unless that is done. A pipe or a generator can be read only once."""
    if isinstance(words, ListedWords):
        return words
    if isinstance(words, str | PathLike):
        return ListedWords(str(words), read_word_list(words))
    written = list(words) if isinstance(words, Iterable) else [words]
    require(all(isinstance(each, str) for each in written), "'words' must be a path or a list of strings.")
    return ListedWords("the word list", written)


def with_words(search: BeamSearch, words: Words) -> BeamSearch:
    """The same search, favouring `words`. A warning names those that it cannot use."""
    written = list_words(words)
    name = written.name
    require(
        sum(map(len, written)) <= _MAX_LIST_CHARACTERS,
        f"Cannot use {name}: it has over {_MAX_LIST_CHARACTERS:,} characters. Give a shorter list.",
    )
    pieces = search.model.tokenizer.pieces
    cleaner = TextCleaner.for_model(search.model.text, pieces)
    alphabet = set(" ".join(piece for piece in pieces if not TAG.fullmatch(piece))) - {WORD_START}

    entries = {each: bare_words(cleaner.clean(each)) for each in written if each.strip()}
    require(entries, f"Cannot use {name}: it has no words.")
    unspelt = [each for each, entry in entries.items() if not entry or not alphabet.issuperset(entry)]
    overlong = [each for each, entry in entries.items() if len(entry) > _MAX_ENTRY_CHARACTERS]
    problems = []
    if unspelt:
        lacking = sorted(set("".join(entries.values())) - alphabet)
        reason = f" (it has no {first_few(lacking, 10)})" if lacking else ""
        problems.append(f"{len(unspelt):,} that the model cannot spell{reason}: {first_few(unspelt, 10)}")
    if overlong:
        beginnings = first_few([f"{each[:30]}…" for each in overlong])
        problems.append(f"{len(overlong):,} with over {_MAX_ENTRY_CHARACTERS} characters: {beginnings}")
    left_out = {*unspelt, *overlong}
    require(
        len(left_out) < len(entries),
        f"Cannot use any entry of {name}. It has {'; and '.join(problems)}. "
        "Give a word or a name on each line, in the script that the model writes.",
    )
    for problem in problems:
        logger.warning("Of the %s entries of %s, leaving out %s.", f"{len(entries):,}", name, problem)
    return search.with_entries(entry for each, entry in entries.items() if each not in left_out)


def tuning_path(lm: StrPath) -> Path:
    """The file beside a language model that holds its tuned settings, for each acoustic model and head."""
    return Path(lm).with_name(f"{Path(lm).name}.tuned.json")


def save_tuned_settings(lm: StrPath, model: CtcModel, head: Head, chosen: SearchSettings) -> None:
    """Store `chosen`, and keep what is stored for other models and heads."""
    entry = {_tuning_key(lm, model): {head: _tuned_values(chosen)}}
    write_atomically(tuning_path(lm), to_json(settings.merge(_read_tuning(lm), entry)))


def load_tuned_settings(lm: StrPath, model: CtcModel) -> dict[Head, SearchSettings]:
    """The settings of each head that was tuned with exactly these weights and this language model."""
    stored, path = _read_tuning(lm), tuning_path(lm)
    by_head = stored.get(_tuning_key(lm, model), {}) if stored else {}  # The key is slow to compute.
    require(isinstance(by_head, dict), f"{path} is damaged. Run `newaconf tune` again.")
    heads = [head for head in model.heads if head in by_head]
    tuned = {head: settings.build(SearchSettings, by_head[head], path) for head in heads}
    own = model.card.lm
    if own and own.sha256 == file_sha256(Path(lm)) and model.card.weights == model.fingerprint():
        return _bundled_settings(own, model) | tuned
    return tuned


def _bundled_settings(own: BundledLm, model: CtcModel) -> dict[Head, SearchSettings]:
    heads = [head for head in model.heads if head in own.settings]
    return {head: settings.build(SearchSettings, own.settings[head], CARD_FILE) for head in heads}


def _tuned_values(chosen: SearchSettings) -> dict[str, int | float]:
    return {name: getattr(chosen, name) for name in _TUNED_KEYS}


def _read_tuning(lm: StrPath) -> dict[str, Any]:
    return read_json(tuning_path(lm)) if tuning_path(lm).is_file() else {}


def _tuning_key(lm: StrPath, model: CtcModel) -> str:
    return f"weights {model.fingerprint()[:16]}, language model {file_sha256(Path(lm))[:16]}"
