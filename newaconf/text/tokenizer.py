"""A SentencePiece tokenizer that gives back exactly the text that it was given."""

import io
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, Self, get_args

import sentencepiece
from google.protobuf.message import DecodeError
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

from newaconf.text.normalisation import foreign_characters
from newaconf.utils.errors import UserError, first_few, require
from newaconf.utils.files import StrPath, read_bytes

logger = logging.getLogger(__name__)

WORD_START = "▁"
UNKNOWN = "<unk>"
TAG = re.compile(r"<.+>|\[.+\]")  # A piece such as <unk> or [noise], whose letters are not spoken.
MAX_SIZE = 100_000
MAX_TOKENIZER_BYTES = 16 << 20
# The trainer skips what has over 4192 bytes or a mark of its own, and fails if that leaves nothing.
_LEARNABLE = re.compile(r"[^\s▅]{1,1048}")
_PATH_FIELDS = ("input", "model_prefix", "seed_sentencepieces_file", "normalization_rule_tsv")

TokenizerType = Literal["bpe", "unigram", "char"]


class Tokenizer:
    """Turns text into piece ids and back. `serialised` is the content of a `tokenizer.model` file."""

    def __init__(self, serialised: bytes, source: object = "the tokenizer") -> None:
        self.serialised = serialised
        self._processor = processor = sentencepiece.SentencePieceProcessor()
        try:
            processor.load_from_serialized_proto(serialised)
            self.pieces: tuple[str, ...] = tuple(map(processor.id_to_piece, range(len(processor))))
            processor.decode([processor.unk_id()])  # Its text may be invalid UTF-8, like a piece's.
            ModelProto.FromString(serialised)  # This is stricter than sentencepiece's own parser.
        except (RuntimeError, ValueError, DecodeError):
            raise UserError(f"{source} is not a SentencePiece model (a tokenizer.model file).") from None

    @classmethod
    def load(cls, path: StrPath) -> Self:
        return cls(read_bytes(Path(path), MAX_TOKENIZER_BYTES), path)

    @classmethod
    def from_pieces(
        cls,
        pieces: Sequence[str],
        kind: TokenizerType = "unigram",
        *,
        scores: Sequence[float] | None = None,
        marks_first_word: bool = True,
    ) -> Self:
        """Build a tokenizer whose ids are the positions of `pieces`.

        Without `scores`, a unigram model uses as few pieces as it can, and BPE merges them in their order.
        Without `marks_first_word`, WORD_START comes only between words.
        """
        proto = ModelProto(trainer_spec=TrainerSpec(model_type=kind.upper()))
        if not marks_first_word:
            proto.normalizer_spec.add_dummy_prefix = False
        scores = scores or [-index if kind == "bpe" else -1 for index in range(len(pieces))]
        for piece, score in zip(pieces, scores, strict=True):
            proto.pieces.add(piece=piece, score=score, type="UNKNOWN" if piece == UNKNOWN else "NORMAL")
        return cls(proto.SerializeToString(), "the list of pieces")

    @property
    def is_bpe(self) -> bool:
        return ModelProto.FromString(self.serialised).trainer_spec.model_type == TrainerSpec.BPE

    @property
    def scores(self) -> list[float]:
        return list(map(self._processor.get_score, range(len(self))))

    def __len__(self) -> int:
        return len(self.pieces)

    def encode(self, text: str) -> list[int]:
        return self._processor.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self._processor.decode(list(ids)).split())

    def surface(self, piece: int) -> str:
        """Return what a piece adds to the decoded text, spaces included."""
        name = self.pieces[piece]
        return self._processor.decode([piece]) if name.startswith("<") else name.replace(WORD_START, " ")

    def showing_unknown_as(self, text: str) -> Self:
        """Return a copy that decodes the unknown piece as `text`."""
        proto = ModelProto.FromString(self.serialised)
        proto.trainer_spec.unk_surface = text
        return type(self)(proto.SerializeToString())

    def without_provenance(self) -> Self:
        """Return a copy without the paths and the sample sentences that SentencePiece's trainer records."""
        proto = ModelProto.FromString(self.serialised)
        proto.DiscardUnknownFields()
        proto.ClearField("self_test_data")
        for spec in (proto.trainer_spec, proto.normalizer_spec, proto.denormalizer_spec):
            for field, _ in spec.ListFields():
                if field.name in _PATH_FIELDS:
                    spec.ClearField(field.name)
        return type(self)(proto.SerializeToString())

    def respelt(self, pieces: Sequence[str]) -> Self:
        """Return a copy with other text for the same ids."""
        proto = ModelProto.FromString(self.serialised)
        for entry, piece in zip(proto.pieces, pieces, strict=True):
            entry.piece = piece
        return type(self)(proto.SerializeToString())

    def covering(self, texts: Iterable[str]) -> Self:
        """Return a copy with a piece appended for each character of `texts` that it lacks.

        Existing ids stay as they are. SentencePiece's normalisation is turned off, because NeMo's rule folds
        case and compatibility forms, which decoding cannot undo.
        """
        proto = ModelProto.FromString(self.serialised)
        proto.normalizer_spec.name = "identity"
        proto.normalizer_spec.precompiled_charsmap = b""
        characters = {WORD_START, *"".join(texts).replace(" ", WORD_START)}
        lowest_score = min(piece.score for piece in proto.pieces)
        for character in sorted(characters - set(self.pieces)):
            proto.pieces.add(piece=character, score=lowest_score)
        proto.trainer_spec.vocab_size = len(proto.pieces)
        return type(self)(proto.SerializeToString())


def train_tokenizer(texts: Iterable[str], size: int = 128, kind: TokenizerType = "bpe") -> Tokenizer:
    """Learn `size` pieces from normalised texts, or fewer if they are too short to fill that many.

    `char` has a piece for each character, however many those are.
    """
    require(kind in get_args(TokenizerType), f"A tokenizer is bpe, unigram or char, not '{kind}'.")
    sentences = [text for text in texts if text]
    if not sentences:
        raise UserError("There is no text to learn a tokenizer from.")
    characters = sorted(set("".join(sentences)) - {" "})
    # Pieces never span words, and the trainer would skip a long line. It also skips a literal <unk>.
    words = [word for text in sentences for word in _LEARNABLE.findall(text.replace(UNKNOWN, "<unk >"))]
    if kind == "char" or not "".join(words).strip(WORD_START):
        return Tokenizer.from_pieces([UNKNOWN, WORD_START]).covering(sentences)
    needed = len(characters) + len([WORD_START, UNKNOWN])
    if not needed <= size <= MAX_SIZE:
        raise UserError(
            f"The text has {len(characters)} distinct characters, so the tokenizer's size must be "
            f"from {needed} to {MAX_SIZE}, not {size}. Set it with `newaconf tokenizer --size`."
        )
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(words),
        model_writer=written,
        model_type=kind,
        vocab_size=size,
        hard_vocab_limit=False,
        character_coverage=1.0,  # The default drops rare characters.
        normalization_rule_name="identity",  # The default rewrites joiners and compatibility forms.
        bos_id=-1,
        eos_id=-1,
        num_threads=1,  # Unigram scores depend on the number of threads.
        minloglevel=2,
    )
    tokenizer = Tokenizer(written.getvalue()).covering(sentences)
    if len(tokenizer) < size:
        logger.warning("The text fills only %d of the %d pieces asked for.", len(tokenizer), size)
    return tokenizer


def warn_of_foreign_characters(texts: Iterable[str]) -> None:
    """Warn of digits and other scripts, which stay in the targets and take up a piece each."""
    joined = "".join(texts)
    counts = foreign_characters([joined])
    letters = Counter(
        {each: count for each, count in counts.items() if unicodedata.category(each)[0] in "LM"}
    )
    if 2 * letters.total() > len(joined.replace(" ", "")):  # The language is not written in Devanagari.
        counts -= letters
    if counts:
        commonest = first_few([f"{character} ({count})" for character, count in counts.most_common()], 10)
        logger.warning(
            "Keeping %d digits, symbols or letters of other scripts: %s.", counts.total(), commonest
        )
