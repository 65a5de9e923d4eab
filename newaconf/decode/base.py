"""What all decoders share: their interface, settings and results, and the step to timed words."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, asdict, dataclass, field, replace
from functools import lru_cache
from math import inf, prod
from statistics import fmean
from typing import Annotated, Any, Generic, NamedTuple, Protocol, TypeVar

from pydantic import Field

from newaconf.formats import Segment, Word
from newaconf.model import CtcModel, Encoded, Head, punctuate
from newaconf.text import Script, Tokenizer, check_script, transliterate
from newaconf.utils.errors import UserError
from newaconf.utils.files import StrPath
from newaconf.utils.settings import PositiveInt, section

State = TypeVar("State")
_Weight = Annotated[float, Field(ge=0, le=100)]

# The fields besides `pred_text` that one run may add to a manifest row, and that the next run removes.
RESULT_FIELDS = ("error", "n_best", "cut_short", "pred_segments", "trained_on")
# A piece is emitted on one frame, and its sound goes on. So a word ends as the next begins, or after this.
LONGEST_TAIL_SECONDS = 0.2


class Decoder(ABC, Generic[State]):
    """Turns encoded batches into transcripts.

    It has two steps, because a beam search is fastest on many more clips than the encoder takes at once.
    """

    @abstractmethod
    def prepare(self, encoded: Encoded) -> list[State]:
        """Keep what the decoder needs of each clip in a batch, so that the batch can be freed."""

    @abstractmethod
    def transcripts(self, prepared: Sequence[State], n_best: int = 0) -> list["Transcript"]:
        """Decode the clips of any number of batches, each with up to `n_best` scored hypotheses."""


# Ledgers store a digest of its repr, so its name, its fields and their order must stay.
@section
class SearchSettings:
    """The search maximises: acoustic + lm_weight * (lm + unseen_cost * spelling) + word_bonus * words.

    `spelling` is the score of the OOV words' letters. The acoustic term has `blank_penalty` taken from the
    blank's logit: the language model charges for every piece and never for a blank, so without the penalty
    it pays to skip whatever is unclear. An RNN-T also pays for each frame on which it is silent and greedy
    decoding is not, as `rnnt_beam` explains. A word list adds the bonuses of its entries.

    On each frame the search tries the `pieces_per_frame` likeliest pieces, ignores any step whose acoustic
    score falls `margin` below the best one, in natural logs, and keeps the `beam` best results.
    An RNN-T's hypotheses share their tries: `beam + pieces_per_frame` of them at a time.
    The defaults give the language model no weight.
    """

    beam: Annotated[int, Field(ge=1, le=4096)] = 128
    lm_weight: _Weight = 0.0
    word_bonus: Annotated[float, Field(ge=-100, le=100)] = 0.0
    unseen_cost: _Weight = 1.0
    blank_penalty: _Weight = 0.0
    pieces_per_frame: PositiveInt = 16
    margin: Annotated[float, Field(gt=0, le=80)] = 10.0  # Beyond 80, a probability underflows in float32.

    def __str__(self) -> str:
        weights = f"weight {self.lm_weight:g}, bonus {self.word_bonus:g}, unseen cost {self.unseen_cost:g}"
        return f"beam {self.beam}, {weights}, blank penalty {self.blank_penalty:g}"


# An RNN-T runs its joint and predictor for every hypothesis, so a wide beam costs it far more.
UNTUNED: dict[Head, SearchSettings] = {
    "ctc": SearchSettings(beam=128, lm_weight=0.4, word_bonus=0.5, blank_penalty=1.0),
    "rnnt": SearchSettings(beam=16, lm_weight=0.4, word_bonus=0.5, blank_penalty=1.0),
}
WITHOUT_LM: dict[Head, SearchSettings] = {
    "ctc": SearchSettings(beam=128),
    "rnnt": SearchSettings(beam=16, blank_penalty=0.5),
}


@dataclass(frozen=True)
class Hypothesis:
    """An entry of an n-best list: a text and the terms of its `score`, as `SearchSettings` adds them up.

    The scores are natural logs. `acoustic` sums over the alignments that the search found.
    `listed` is what the entries of a word list have earned, if there was one.
    """

    text: str
    score: float
    acoustic: float
    lm: float
    spelling: float
    words: int
    listed: float | None = None


class Source(Protocol):
    """The audio of a transcript, which a `Recognizer` attaches. It does the work on files."""

    def to_text(self, transcript: "Transcript", format: str, timestamps: bool) -> str: ...

    def save(
        self, transcript: "Transcript", path: StrPath, format: str | None, timestamps: bool, overwrite: bool
    ) -> None: ...


@dataclass(frozen=True)
class Transcript:
    """The result for one clip. A clip that failed has no text, and an `error` that says why.

    `confidence` is the mean probability of the emitted tokens. A Whisper gives none, and no `words`.
    Only a beam search fills `n_best`. Times count from the start of the audio file, or of the array.
    """

    text: str
    error: str | None = None
    n_best: tuple[Hypothesis, ...] = ()
    confidence: float | None = field(default=None, compare=False)
    cut_short: bool = False  # A Whisper ran out of tokens before it ended the text.
    trained_on: bool = field(default=False, compare=False)  # The model was trained on this clip.
    words: tuple[Word, ...] = field(default=(), compare=False, repr=False)
    segments: tuple[Segment, ...] = field(default=(), compare=False, repr=False)
    # It is no field, so `asdict` gives plain values. `replace`, copies and pickles keep it.
    source: InitVar[Source | None] = None

    def __post_init__(self, source: Source | None) -> None:
        vars(self)["source"] = source

    def to_dict(self) -> dict[str, Any]:
        """Every field, as values that JSON holds. The segments and the n-best list are as in JSON Lines."""
        return {
            "text": self.text,
            "confidence": self.confidence,
            "segments": [_segment_row(segment) for segment in self.segments],
            "words": [asdict(word) for word in self.words],
            "n_best": [_hypothesis_row(hypothesis) for hypothesis in self.n_best],
            "error": self.error,
            "cut_short": self.cut_short,
            "trained_on": self.trained_on,
        }

    def to_text(self, format: str = "text", *, timestamps: bool = False) -> str:
        """What `newaconf transcribe --format` prints for this clip, such as "srt" or "eaf"."""
        return self._source().to_text(self, format, timestamps)

    def save(
        self, path: StrPath, format: str | None = None, *, timestamps: bool = False, overwrite: bool = False
    ) -> None:
        """Write the file that `newaconf transcribe -o` would. By default, its name decides the `format`.

        A file that is in the way is replaced only with `overwrite`. If it was edited, a copy is then kept.
        """
        self._source().save(self, path, format, timestamps, overwrite)

    def _source(self) -> Source:
        if source := vars(self).get("source"):
            return source
        raise UserError("Only a transcript that a Recognizer has made can be written.")

    def in_script(self, script: Script) -> "Transcript":
        """This transcript in "newa" or "iso15919", with its words, segments and n-best list."""
        check_script(script)

        def converted(items: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(replace(each, text=transliterate(each.text, script)) for each in items)

        return replace(
            self,
            text=transliterate(self.text, script),
            n_best=converted(self.n_best),
            words=converted(self.words),
            segments=converted([replace(each, words=converted(each.words)) for each in self.segments]),
        )

    def added_to(self, row: Mapping[str, Any], *, timestamps: bool = False) -> dict[str, Any]:
        """A manifest row with this result, in place of any earlier one."""
        result = {key: value for key, value in row.items() if key not in RESULT_FIELDS}
        result["pred_text"] = self.text
        if timestamps:
            result["pred_segments"] = [_segment_row(segment) for segment in self.segments]
        if self.n_best:
            result["n_best"] = [_hypothesis_row(hypothesis) for hypothesis in self.n_best]
        if self.cut_short:
            result["cut_short"] = True
        if self.trained_on and "text" in row:
            result["trained_on"] = True
        if self.error:
            result["error"] = self.error
        return result


def _hypothesis_row(hypothesis: Hypothesis) -> dict[str, Any]:
    return {key: value for key, value in asdict(hypothesis).items() if value is not None}


def _segment_row(segment: Segment) -> dict[str, Any]:
    row = asdict(segment) | {"words": [asdict(word) for word in segment.words]}
    return {key: value for key, value in row.items() if value or key not in ("speaker", "channel")}


class Token(NamedTuple):
    """A piece's id, the encoder frame on which it was emitted, and its probability there."""

    piece: int
    frame: int
    probability: float


class SearchResult(NamedTuple):
    """A text that a beam search found, as one way to spell it in pieces. `tokens` give their times."""

    pieces: list[int]
    score: float
    tokens: Sequence[Token] = ()


def final_dandas(model: CtcModel, encoded: Encoded) -> list[bool]:
    """Whether each clip of a batch should end in a danda, for a model that has a head to decide that."""
    return model.danda_head.decide(encoded) if model.danda_head else [False] * len(encoded.frames)


def to_transcript(model: CtcModel, tokens: Sequence[Token], danda: bool) -> Transcript:
    """The text of `tokens`, with word times. Its confidence leaves out blanks, or silence would score 1."""
    text = punctuate(model.tokenizer.decode([token.piece for token in tokens]), danda)
    confidence = fmean([token.probability for token in tokens]) if tokens else 0.0
    return Transcript(text, confidence=confidence, words=_timed_words(model, tokens, text))


def _timed_words(model: CtcModel, tokens: Sequence[Token], text: str) -> tuple[Word, ...]:
    """The words of the `text` that `tokens` spell. A word's confidence is the product of its pieces'."""
    groups, frame_seconds = _tokens_by_word(model, tokens), model.frame_seconds
    starts = [group[0].frame * frame_seconds for group in groups]
    words = []
    for word, group, start, next_start in zip(text.split(), groups, starts, [*starts[1:], inf], strict=False):
        end = (group[-1].frame + 1) * frame_seconds + LONGEST_TAIL_SECONDS
        words.append(Word(word, start, min(end, next_start), prod([token.probability for token in group])))
    return tuple(words)


def _tokens_by_word(model: CtcModel, tokens: Sequence[Token]) -> list[list[Token]]:
    """A piece that is only a space belongs to no word, since it may be emitted anywhere in a pause."""
    groups: list[list[Token]] = [[]]
    parts = _parts_of_pieces(model.tokenizer)
    for token in tokens:
        first, later = parts[token.piece]
        if first:
            groups[-1].append(token)
        for letters in later:
            groups.append([token] if letters else [])
    return [group for group in groups if group]


@lru_cache(maxsize=4)
def _parts_of_pieces(tokenizer: Tokenizer) -> list[tuple[str, list[str]]]:
    """Each piece's letters before its first space, and those after each space."""
    parts = (tokenizer.surface(piece).split(" ") for piece in range(len(tokenizer)))
    return [(first, later) for first, *later in parts]
