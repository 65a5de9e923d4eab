"""From transcripts and outside text to an ARPA file: all that `newaconf lm` does."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from newaconf.data import read_sentences
from newaconf.lm.arpa_writer import write_arpa
from newaconf.lm.corpus import gather_sentences
from newaconf.lm.estimate import estimate, pruning_thresholds
from newaconf.lm.ngrams import TextFit, measure_perplexity
from newaconf.text import TextCleaner
from newaconf.utils.errors import UserError, require
from newaconf.utils.files import StrPath, StrPaths, as_paths, check_not_read, check_writable

if TYPE_CHECKING:
    from newaconf.model import Loaded

logger = logging.getLogger(__name__)

Units = Literal["words", "pieces"]
_MAX_ESTIMATED_ORDER = 10


@dataclass(frozen=True)
class LmSummary:
    """What `build_lm` wrote. `dev` has the perplexity and the OOV rate, if a dev set was given."""

    path: Path
    ngram_counts: tuple[int, ...]  # The unigrams are first.
    dev: TextFit | None


def build_lm(
    sources: StrPaths,
    out: StrPath,
    *,
    order: int = 5,
    prune: Sequence[int] = (),
    model: "StrPath | Loaded | None" = None,
    language: str | None = None,
    units: Units = "words",
    dev: StrPath | None = None,
    exclude: StrPaths = (),
    overwrite: bool = False,
) -> LmSummary:
    """Estimate a Kneser-Ney n-gram language model, and write it as ARPA.

    Args:
        sources: Training manifests, whose transcripts are all kept, and files of outside text, which is
            cleaned and loses its matches with `dev` and `exclude`.
        out: The .arpa or .arpa.gz file to write.
        order: The length of the longest n-grams.
        prune: For each length, drop the n-grams that occur at most this often, as in (0, 0, 1).
        model: The acoustic model whose spelling to follow: a path, a Hub id or a loaded `Recognizer`.
        language: The language of a multilingual `model` that is not loaded yet.
        units: Whether to count "words", or the "pieces" of the model's tokenizer.
        dev: Text on which to measure the perplexity and the OOV rate. It is excluded too.
        exclude: Text that the model must not learn, such as the test set.
        overwrite: Whether to replace an `out` that holds another model.
    """
    sources, out = as_paths(sources), Path(out)
    held_out = as_paths(dev or ()) + as_paths(exclude)
    require(1 <= order <= _MAX_ESTIMATED_ORDER, f"'order' must be from 1 to {_MAX_ESTIMATED_ORDER}.")
    require(units in ("words", "pieces"), f"'units' must be words or pieces, not {units!r}.")
    thresholds = pruning_thresholds(prune, order)
    check_not_read([out], sources + held_out)
    check_writable(out, overwrite=True)  # What it holds may turn out to be this very model.

    cleaner, split = _cleaner_and_splitter(model, language, units)
    dev_texts = [text for text in map(cleaner.clean, read_sentences(Path(dev)) if dev else ()) if text]
    if dev and not dev_texts:
        raise UserError(f"{dev} has no words to measure perplexity on. Leave --dev out.")

    sentences = gather_sentences(sources, held_out, cleaner)
    ngrams = estimate(map(split, sentences), order, thresholds)
    write_arpa(ngrams, out, overwrite=overwrite)

    counts = tuple(len(level.ids) for level in ngrams.orders)
    logger.info("%s holds %s.", out, ", ".join(f"{count:,} {n}-grams" for n, count in enumerate(counts, 1)))
    fit = measure_perplexity(ngrams, [split(text) for text in dev_texts]) if dev else None
    return LmSummary(out, counts, fit)


def _cleaner_and_splitter(
    source: "StrPath | Loaded | None", language: str | None, units: Units
) -> tuple[TextCleaner, Callable[[str], list[str]]]:
    """How a sentence is to be spelt, and the function that then splits it into units."""
    if source is None:
        require(units == "words", "--units pieces needs the tokenizer of an acoustic model. Give --model.")
        return TextCleaner(), str.split

    from newaconf.model import CtcModel  # These load torch, which estimation does not need.
    from newaconf.port import open_model

    opened = open_model(source, language=language) if isinstance(source, str | PathLike) else source.model
    model = opened.as_a(CtcModel, "--model")
    model.require_trained()
    tokenizer = model.tokenizer
    cleaner = TextCleaner.for_model(model.text, tokenizer.pieces)
    if units == "words":
        return cleaner, str.split
    return cleaner, lambda text: [tokenizer.pieces[index] for index in tokenizer.encode(text)]
