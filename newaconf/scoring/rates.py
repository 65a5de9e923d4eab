"""Word and character error rates, pooled over a corpus."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

from rapidfuzz.distance import Levenshtein

from newaconf.data import is_annotated, read_rows, text_field
from newaconf.text import in_one_script, is_romanised, normalise, punctuation_insensitive, raw
from newaconf.utils.errors import UserError, require
from newaconf.utils.files import StrPath

if TYPE_CHECKING:
    from newaconf.scoring.corrections import CorrectionScores

logger = logging.getLogger(__name__)

# Each rate is given for three forms of the text. References and hypotheses are rewritten alike.
FORMS: dict[str, Callable[[str], str]] = {"raw": raw, "pi": punctuation_insensitive, "normalised": normalise}


@dataclass(frozen=True, slots=True)
class EditCounts:
    """The edits that turn references of `length` words, or characters, into their hypotheses."""

    substitutions: int
    deletions: int
    insertions: int
    length: int

    @classmethod
    def of_words(cls, reference: str, hypothesis: str) -> Self:
        return cls._between(reference.split(), hypothesis.split())

    @classmethod
    def of_characters(cls, reference: str, hypothesis: str) -> Self:
        return cls._between(reference, hypothesis, expected_edits=len(reference) // 10)

    @classmethod
    def _between(
        cls, reference: Sequence[str], hypothesis: Sequence[str], expected_edits: int | None = None
    ) -> Self:
        """With `expected_edits`, only a band of the table is filled in. The total is exact all the same."""
        # jiwer counts the same edits from the same library, but first makes objects of the whole alignment.
        found = Levenshtein.editops(reference, hypothesis, score_hint=expected_edits)
        edits = [edit[0] for edit in found.as_list()]
        return cls(edits.count("replace"), edits.count("delete"), edits.count("insert"), len(reference))

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        return cls(
            sum(part.substitutions for part in parts),
            sum(part.deletions for part in parts),
            sum(part.insertions for part in parts),
            sum(part.length for part in parts),
        )

    @property
    def total(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    @property
    def percent(self) -> float:
        # If the references are empty, each insertion counts as a whole error, as it does in jiwer.
        return 100 * self.total / max(self.length, 1)


@dataclass(frozen=True)
class Scores:
    """The error rates of a set of utterances. `wer` and `cer` are those of the raw text, in percent.

    Attributes:
        words: The word edits in each form of the text: "raw", "pi" and "normalised".
        characters: The same for characters, which are code points, spaces included.
        utterances: How many utterances were scored.
        failed: How many of those have no hypothesis, so that their words count as deleted.
        cut_short: How many have a hypothesis that stopped at Whisper's limit of tokens.
        trained_on: How many clips the model had been trained on. They are left out if there are others.
        only_trained_on: Whether there were no others, so that these rates say nothing about new speech.
    """

    words: Mapping[str, EditCounts]
    characters: Mapping[str, EditCounts]
    utterances: int
    failed: int = 0
    cut_short: int = 0
    trained_on: int = 0
    only_trained_on: bool = False

    @property
    def wer(self) -> float:
        return self.words["raw"].percent

    @property
    def cer(self) -> float:
        return self.characters["raw"].percent

    def as_dict(self) -> dict[str, Any]:
        """Return what `newaconf score --json` prints."""
        figures = {}
        for form in FORMS:
            prefix = "" if form == "raw" else f"{form}_"
            figures[f"{prefix}wer"] = round(self.words[form].percent, 4)
            figures[f"{prefix}cer"] = round(self.characters[form].percent, 4)
        words = self.words["raw"]
        figures |= {
            "utterances": self.utterances,
            "failed": self.failed,
            "cut_short": self.cut_short,
            "words": words.length,
            "characters": self.characters["raw"].length,
            "substituted_words": words.substitutions,
            "deleted_words": words.deletions,
            "inserted_words": words.insertions,
        }
        if self.trained_on:
            figures |= {"trained_on": self.trained_on, "only_trained_on": self.only_trained_on}
        return figures

    def table(self) -> str:
        """Return what `newaconf score` prints."""
        lines = [
            f"{form:<10}  CER {self.characters[form].percent:6.2f}  WER {self.words[form].percent:6.2f}\n"
            for form in FORMS
        ]
        counts = f"{self.utterances} utterances, {self.words['raw'].length} words, {self.failed} failed clips"
        if self.cut_short:
            counts += f", {self.cut_short} cut short"
        return "".join(lines) + counts + self.trained_on_note() + "\n"

    def trained_on_note(self) -> str:
        """Return the end of a table's last line, which is empty if the model was trained on no clip."""
        if self.only_trained_on:
            return f"; the model was trained on all {self.trained_on} clips"
        return f"; left out {self.trained_on} clips that the model was trained on" if self.trained_on else ""


@overload
def score(
    references: StrPath,
    *,
    reference: StrPath,
    tiers: str | Sequence[str] = ...,
    until: float | str | None = ...,
) -> "CorrectionScores": ...


@overload
def score(
    references: StrPath | Iterable[str],
    hypotheses: str | Iterable[str] | None = ...,
    *,
    reference: StrPath | None = ...,
    tiers: str | Sequence[str] = ...,
    until: float | str | None = ...,
) -> Scores: ...


def score(
    references: StrPath | Iterable[str],
    hypotheses: str | Iterable[str] | None = None,
    *,
    reference: StrPath | None = None,
    tiers: str | Sequence[str] = (),
    until: float | str | None = None,
) -> Scores:
    """Compute word and character error rates, of texts, of a file of transcripts, or of corrected drafts.

    `score(references, hypotheses)` takes two strings, or two lists of strings that pair up in order.

    `score("hyp.jsonl")` scores the rows that `transcribe` wrote, as the command does. A failed clip's words
    count as deleted, and clips that the model was trained on are left out unless there are no others.

    `score("draft.eaf", reference="corrected.eaf")` says how much of a draft had to be corrected. Each is an
    ELAN or Praat file, or a folder of them. `tiers` are the names or patterns of the tiers to compare, and
    `until` is the time at which correcting stopped, such as 750 or "0:12:30".

    If one side is in Newa and the other in Devanagari, both are compared in Devanagari.

    Raises:
        UserError: The texts or files do not pair up, or the file has no rows with "text" and "pred_text".
    """
    if reference is not None:
        from newaconf.scoring.corrections import score_corrections  # It imports this module.

        if hypotheses is not None or not isinstance(references, str | PathLike):
            raise UserError(
                "reference= goes with the path of a draft. For texts, use score(references, hypotheses)."
            )
        patterns = [tiers] if isinstance(tiers, str) else tiers
        return score_corrections(Path(references), Path(reference), patterns, until)
    require(not tiers and until is None, "--tier and --until are for drafts, so they need --reference.")

    if hypotheses is None:
        if not isinstance(references, str | PathLike):
            raise UserError(
                "Give hypotheses as well as references, or else the path of a file of transcripts."
            )
        require(
            not is_annotated(references) and not Path(references).is_dir(),
            f"To score {references} as a draft, name its corrected copy with --reference.",
        )
        return score_rows(*read_scored_rows(references))

    references, hypotheses = _as_texts(references, "references"), _as_texts(hypotheses, "hypotheses")
    if len(references) != len(hypotheses):
        raise UserError(
            f"There are {len(references)} references and {len(hypotheses)} hypotheses. Pair them."
        )
    return pool_scores(list(map(_score_utterance, *in_one_script(references, hypotheses))))


def _score_utterance(reference: str, hypothesis: str) -> Scores:
    words, characters, counted = {}, {}, {}
    for form, rewrite in FORMS.items():
        texts = rewrite(reference), rewrite(hypothesis)
        if texts not in counted:  # Without punctuation, the forms are mostly alike.
            counted[texts] = EditCounts.of_words(*texts), EditCounts.of_characters(*texts)
        words[form], characters[form] = counted[texts]
    return Scores(words, characters, utterances=1)


def pool_scores(parts: Collection[Scores]) -> Scores:
    """Add up the edits and the utterances of several scores."""
    return Scores(
        {form: EditCounts.pooled([part.words[form] for part in parts]) for form in FORMS},
        {form: EditCounts.pooled([part.characters[form] for part in parts]) for form in FORMS},
        sum(part.utterances for part in parts),
    )


def _as_texts(given: object, name: str) -> list[str]:
    texts = []
    for text in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        if not isinstance(text, str):
            kind = type(text).__name__
            raise UserError(f"The {name} hold a {kind}. Give strings, such as each transcript's text.")
        texts.append(text)
    return texts


@dataclass(frozen=True)
class ScoredRow:
    """A row of a file of transcripts. `where` is its `file:line`, and `fields` is the row as written.

    `error` says why the clip failed, in which case the hypothesis is empty.
    """

    where: str
    reference: str
    hypothesis: str
    error: str | None
    fields: Mapping[str, Any]

    @cached_property
    def scores(self) -> Scores:
        return _score_utterance(self.reference, self.hypothesis)


def warn_if_romanised(references: Sequence[str], hypotheses: Sequence[str], source: StrPath) -> None:
    if is_romanised(references, hypotheses):
        logger.warning(
            "%s: only one of the transcripts and their references is in Latin letters, so nearly every "
            "letter counts as wrong. Transcribe again, with the --script of the references or none.",
            source,
        )


def read_scored_rows(path: StrPath) -> tuple[list[ScoredRow], int]:
    """Return the rows of a file of transcripts that count towards a score, and how many were left out.

    Rows marked "trained_on" would flatter the model, so they are left out, unless there are no others.
    """
    rows = []
    for where, fields in read_rows(Path(path)):
        error = str(fields["error"]) if fields.get("error") else None
        reference = text_field(fields, "text", where)
        hypothesis = "" if error else text_field(fields, "pred_text", where)
        rows.append(ScoredRow(where, reference, hypothesis, error, fields))
    if not rows:
        raise UserError(f"{path} has no rows to score.")
    texts = in_one_script([row.reference for row in rows], [row.hypothesis for row in rows])
    rows = [
        replace(row, reference=one, hypothesis=other) for row, one, other in zip(rows, *texts, strict=True)
    ]
    warn_if_romanised(*texts, path)

    held_out = [row for row in rows if not row.fields.get("trained_on")]
    if not held_out:
        logger.warning("The model was trained on all of %s, so this is not a score on new speech.", path)
        return rows, 0
    left_out = len(rows) - len(held_out)
    if left_out:
        logger.warning("Leaving out the %d rows of %s that the model was trained on.", left_out, path)
    return held_out, left_out


def score_rows(rows: Sequence[ScoredRow], left_out: int = 0) -> Scores:
    """Score what `read_scored_rows` returned, or a part of it."""
    trained_on = sum(bool(row.fields.get("trained_on")) for row in rows)
    return replace(
        pool_scores([row.scores for row in rows]),
        failed=sum(row.error is not None for row in rows),
        cut_short=sum(bool(row.fields.get("cut_short")) for row in rows),
        trained_on=trained_on + left_out,
        only_trained_on=trained_on > 0,
    )
