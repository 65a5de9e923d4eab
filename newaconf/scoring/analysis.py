"""Errors counted over a corpus: by kind, sign, akshara, speaker and length, and for OOV words."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field

from newaconf.data import row_speaker
from newaconf.scoring.error_kinds import AlignedSpan, ErrorKind, classify_errors, differs_only_in_writing
from newaconf.scoring.rates import ScoredRow, Scores, score_rows
from newaconf.scoring.word_alignment import TokenPair, align_aksharas
from newaconf.text import ANUSVARA, CHANDRABINDU, HALANT, MAX_WORD_CHARACTERS, VISARGA, normalise
from newaconf.utils.errors import UserError
from newaconf.utils.progress import track

SIGNS = {"halant": HALANT, "anusvara": ANUSVARA, "chandrabindu": CHANDRABINDU, "visarga": VISARGA}

# The name of each band of reference lengths, by the fewest words that it takes.
_LENGTH_BANDS = {0: "0", 1: "1–3", 4: "4–6", 7: "7–9", 10: "10–14", 15: "15–19", 20: "20+"}


@dataclass(frozen=True)
class AlignedUtterance:
    """A row of transcripts, with its reference and its hypothesis aligned."""

    row: ScoredRow
    speaker: str | None
    spans: Sequence[AlignedSpan]

    @property
    def errors(self) -> int:
        return sum(span.errors for span in self.spans)


@dataclass(frozen=True)
class SignErrors:
    """How often a sign stands in the references, is missed there, and is added where it does not."""

    occurrences: int
    missed: int
    added: int


@dataclass(frozen=True)
class WordErrors:
    """A number of reference words, and how many of them were substituted or deleted."""

    words: int
    missed: int


@dataclass(frozen=True)
class Analysis:
    """The errors in a file of transcripts, counted in several ways.

    Attributes:
        scores: What `score` gives for the same file.
        kinds: The number of word errors of each kind. They add up to the errors of the raw WER.
        writing_only: How many of the lexical errors normalisation would remove.
        signs: The errors in halant, anusvara, chandrabindu and visarga.
        confusions: How often each akshara was replaced by each other one, deleted or inserted.
        speakers: Each speaker's scores, highest WER first. Empty if no row names a speaker.
        lengths: The scores of each band of reference lengths, in words.
        vocabulary: The errors in words that were "seen" in training, and in "unseen" (OOV) ones.
            Empty if the training set was not given.
        utterances: The alignment of each row.
    """

    scores: Scores
    kinds: Mapping[ErrorKind, int]
    writing_only: int
    signs: Mapping[str, SignErrors]
    confusions: Counter[TokenPair]
    speakers: Mapping[str, Scores]
    lengths: Mapping[str, Scores]
    vocabulary: Mapping[str, WordErrors]
    utterances: Sequence[AlignedUtterance] = field(repr=False)

    @property
    def word_errors(self) -> int:
        return sum(self.kinds.values())

    def as_dict(self) -> dict[str, object]:
        """Return what `newaconf analyze --json` prints."""
        return {
            **self.scores.as_dict(),
            "word_errors": self.word_errors,
            "kinds": self.kinds,
            "writing_only": self.writing_only,
            "signs": {name: asdict(errors) for name, errors in self.signs.items()},
            "speakers": {name: scores.as_dict() for name, scores in self.speakers.items()},
            "lengths": {name: scores.as_dict() for name, scores in self.lengths.items()},
            "vocabulary": {name: asdict(errors) for name, errors in self.vocabulary.items()},
            "confusions": [
                pair._asdict() | {"count": count} for pair, count in self.confusions.most_common()
            ],
        }

    def table(self) -> str:
        """Return what `newaconf analyze` prints."""
        lines = [
            f"{kind:<15} {count:6}  {count / max(self.word_errors, 1):6.1%}\n"
            for kind, count in self.kinds.items()
        ]
        total = (
            f"{self.word_errors} errors in {self.scores.words['raw'].length} words, WER {self.scores.wer:.2f}"
        )
        return "".join(lines) + total + self.scores.trained_on_note() + "\n"


def analyze_rows(
    rows: Sequence[ScoredRow],
    left_out: int,
    function_words: Container[str],
    training_words: Container[str] | None,
) -> Analysis:
    """Align the rows that `read_scored_rows` returned, and count their errors."""
    utterances = []
    confusions: Counter[TokenPair] = Counter()
    spoken_confusions: Counter[TokenPair] = Counter()  # Here a colon that was typed for a visarga is one.
    for row in track(rows, "Analysing"):
        utterances.append(_align_row(row, function_words))
        for span in utterances[-1].spans:
            if span.kind:
                texts = span.reference, span.hypothesis
                confusions.update(_wrong_aksharas(*texts))
                spoken_confusions.update(_wrong_aksharas(*map(normalise, texts)))
    spans = [span for utterance in utterances for span in utterance.spans]
    wrong = [span for span in spans if span.kind]
    lexical = [span.words[0] for span in wrong if span.kind is ErrorKind.LEXICAL]
    return Analysis(
        scores=score_rows(rows, left_out),
        kinds={kind: sum(span.errors for span in wrong if span.kind is kind) for kind in ErrorKind},
        writing_only=sum(map(differs_only_in_writing, lexical)),
        signs=_by_sign(spans, spoken_confusions),
        confusions=confusions,
        speakers=_by_speaker(utterances),
        lengths=_by_length(rows),
        vocabulary={} if training_words is None else _by_vocabulary(spans, training_words),
        utterances=utterances,
    )


def _align_row(row: ScoredRow, function_words: Container[str]) -> AlignedUtterance:
    if any(len(word) > MAX_WORD_CHARACTERS for word in f"{row.reference} {row.hypothesis}".split()):
        raise UserError(
            f"{row.where}: a word has over {MAX_WORD_CHARACTERS:,} characters. Mend or remove the row."
        )
    spans = classify_errors(row.reference, row.hypothesis, function_words)
    return AlignedUtterance(row, row_speaker(row.fields), spans)


def _wrong_aksharas(reference: str, hypothesis: str) -> list[TokenPair]:
    return [pair for pair in align_aksharas(reference, hypothesis) if not pair.correct]


def _by_sign(spans: Iterable[AlignedSpan], confusions: Counter[TokenPair]) -> dict[str, SignErrors]:
    references = " ".join(normalise(span.reference) for span in spans)
    errors = {}
    for name, sign in SIGNS.items():
        losses = [
            count * (pair.reference.count(sign) - pair.hypothesis.count(sign))
            for pair, count in confusions.items()
        ]
        errors[name] = SignErrors(
            occurrences=references.count(sign),
            missed=sum(loss for loss in losses if loss > 0),
            added=-sum(loss for loss in losses if loss < 0),
        )
    return errors


def _by_speaker(utterances: Sequence[AlignedUtterance]) -> dict[str, Scores]:
    if all(utterance.speaker is None for utterance in utterances):
        return {}
    groups = defaultdict(list)
    for utterance in utterances:
        groups[utterance.speaker or "(not named)"].append(utterance.row)
    scores = {speaker: score_rows(rows) for speaker, rows in groups.items()}
    return dict(sorted(scores.items(), key=lambda item: -item[1].wer))


def _by_length(rows: Iterable[ScoredRow]) -> dict[str, Scores]:
    groups = defaultdict(list)
    for row in rows:
        length = len(row.reference.split())
        groups[max(fewest for fewest in _LENGTH_BANDS if fewest <= length)].append(row)
    return {_LENGTH_BANDS[fewest]: score_rows(groups[fewest]) for fewest in sorted(groups)}


def _by_vocabulary(spans: Iterable[AlignedSpan], training_words: Container[str]) -> dict[str, WordErrors]:
    groups: dict[str, list[TokenPair]] = {"seen": [], "unseen": []}
    for span in spans:
        for pair in span.words:
            # Normalisation may cut a word in two, at a hyphen, and leaves nothing of a lone danda.
            if parts := normalise(pair.reference).split():
                is_oov = any(part not in training_words for part in parts)
                groups["unseen" if is_oov else "seen"].append(pair)
    return {
        name: WordErrors(len(pairs), missed=sum(not pair.correct for pair in pairs))
        for name, pairs in groups.items()
    }
