"""What the rest of the library asks of a model, whatever its family.

Every model is an `AcousticModel`. To be decoded, it is also a `CtcModel` or a `Seq2SeqModel`.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar, cast

import torch
from torch import Tensor, nn

from newaconf.card import Card, Readme, card_files, own_files, render
from newaconf.model.heads import DandaHead, Head, Transducer, TransducerConfig, move_rows
from newaconf.model.low_precision import Precision
from newaconf.model.migration import FORMAT_VERSION, migrate_config
from newaconf.model.padding import Encoded, Length, pad
from newaconf.model.weights import (
    assign_weights,
    build_on_meta,
    check_weights,
    hash_weights,
    read_weights,
    write_weights,
)
from newaconf.text import TextConfig, Tokenizer
from newaconf.utils import settings
from newaconf.utils.errors import UserError, require
from newaconf.utils.files import Content, StrPath, read_json, to_json, write_outputs

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
TOKENIZER_FILE = "tokenizer.model"
TRAINED_ON_FILE = "trained_on.json"
# transformers reads these wherever it finds them, so one model's must not be left beside another.
TRANSFORMERS_FILES = (
    *("vocab.json", "merges.txt", "tokenizer.json", "added_tokens.json", "special_tokens_map.json"),
    *("tokenizer_config.json", "processor_config.json", "preprocessor_config.json", "generation_config.json"),
)

# The memory that attention takes grows with the square of a clip's length.
MAX_CLIP_SECONDS = 120.0

# The tensors that have a row for each piece, and then one for the blank.
_PER_PIECE_WEIGHTS = ("ctc_head.", "transducer.output.", "transducer.embedding.")

# A function such as SpecAugment, which hides parts of features [batch, frames, width] with lengths [batch].
Mask = Callable[[Tensor, Tensor], Tensor]
Interface = TypeVar("Interface", bound="AcousticModel")


class EncoderParts(NamedTuple):
    """The parts of an encoder that training can freeze. The `stem` feeds the first of the `layers`."""

    stem: Sequence[nn.Module]
    layers: Sequence[nn.Module]
    width: int


class AcousticModel(nn.Module, ABC):
    """A network that encodes audio, and the way that it is stored. `folder.FAMILIES` lists the subclasses."""

    NAME: ClassVar[str]  # The family's name in messages, as in "this model is a Conformer".
    # The clips that newaconf has trained the model on, so that they can be kept out of its scores.
    # Each recording's key maps to the offset, duration and channel of each of its clips.
    trained_on: Mapping[str, Sequence[Any]] = {}
    card: Card = Card()  # Its language model, its scores and its origin.

    # Encoding

    @abstractmethod
    def encode(self, audio: Tensor, lengths: Tensor, mask: Mask | None = None) -> Encoded:
        """Encode audio [batch, samples] with lengths [batch]. No clip's result may depend on the others."""

    def forward(self, audio: Tensor, lengths: Tensor, mask: Mask | None = None) -> Encoded:
        return self.encode(audio, lengths, mask)

    def encode_clip(self, clip: Tensor, layer: int | None = None) -> Tensor:
        """From one clip [samples] to what the heads read, or to the output of a `layer`: [frames, width].

        `parts.layers` count from 1, and 0 is the input to the first. By default, only the last can be had.
        """
        last = len(self.parts.layers)
        require(layer in (None, last), f"A {self.NAME} gives only its last layer, which is {last}.")
        encoded: Encoded = self(*pad([clip], self.device))
        return encoded.frames[0, : int(encoded.lengths[0])]

    @property
    def sample_rate(self) -> int:
        return 16_000

    @property
    def max_seconds(self) -> float:
        """The length of the longest clip that can be encoded in one piece."""
        return MAX_CLIP_SECONDS

    @property
    def takes_paragraphs(self) -> bool:
        """Whether the model learnt from clips of several sentences. If not, it does better on each alone."""
        return False

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    @abstractmethod
    def heads(self) -> Sequence[str]:
        """The names of the heads that can decode. An encoder pre-trained without transcripts has none."""

    @property
    def default_head(self) -> str:
        self.require_trained()
        return self.heads[0]

    def require_trained(self) -> None:
        if not self.heads:
            raise UserError(
                f"This {self.NAME} was pre-trained without transcripts, and cannot write yet. "
                "Give it to `newaconf train` as --init."
            )

    def as_a(self, interface: type[Interface], purpose: str) -> Interface:
        """Return this model if it has the `interface`. Otherwise, say that `purpose` needs one that has."""
        if not isinstance(self, interface):
            raise UserError(f"{purpose} needs a {interface.NAME}, and this model is a {self.NAME}.")
        return self

    # Precision. Below fp32, it applies to the layers from `low_precision`.

    @property
    def reference_precision(self) -> Precision:
        """The precision in which training and the recipes score the model on its device."""
        return "fp32"

    @property
    def quickest_precision(self) -> Precision:
        """The quickest on its device of the precisions that are known to cost the family no accuracy."""
        return self.reference_precision

    @property
    def packs_in_int8(self) -> bool:
        """Whether in int8, on one thread, a batch gives each clip the very bits that it gets alone."""
        return False

    # Loading and saving

    @classmethod
    @abstractmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        """Whether a folder with this `config.json` holds a model of the family."""

    @classmethod
    def hub_files(cls, available: Sequence[str], language: str | None) -> Sequence[str]:
        """Patterns for the files that `load` needs, of those `available` in a Hub repository."""
        return CONFIG_FILE, WEIGHTS_FILE, TOKENIZER_FILE

    @classmethod
    @abstractmethod
    def load(cls, folder: StrPath, language: str | None = None) -> Self:
        """Load a model in float32, ready for inference. `language` matters only to one that knows several."""

    @abstractmethod
    def files(self) -> Mapping[str, Content]:
        """The content of each file in the folder. `config.json` is last, as it marks the folder as whole."""

    @abstractmethod
    def untrained_copy(self) -> nn.Module:
        """A new network built from the model's settings. It shows which tensors `load` would expect."""

    def check_savable(self, source: str) -> None:
        """Refuse a model whose tensors would not load again. The message begins with `source`."""
        # Scalars, such as a batch norm's count, are stored as floats.
        weights = {name: each if each.ndim else each.float() for name, each in self.state_dict().items()}
        check_weights(weights, build_on_meta(self.untrained_copy, source).state_dict(), source)

    def save(self, folder: StrPath, *, overwrite: bool = False) -> None:
        """Write the model's folder, with its card. A model that would not load again is refused."""
        folder = Path(folder)
        self.check_savable(f"Not writing {folder}, which would not load: the model")

        files = self.files()
        if self.trained_on:
            files = {TRAINED_ON_FILE: json.dumps(self.trained_on).encode(), **files}
        card, holds_a_model = self.card.for_weights(self.fingerprint), (folder / CONFIG_FILE).is_file()
        # Saving a model where it already is changes nothing, whatever its card has gained there.
        if overwrite or card.lm or not holds_a_model:
            files = {**card_files(card, self.readme(card), folder), **files}
        earlier = [TRAINED_ON_FILE, *TRANSFORMERS_FILES, *own_files(folder)] if overwrite else []
        _write_files(folder, files, earlier if holds_a_model else [], overwrite)

    def save_card(self, folder: StrPath) -> None:
        """Replace only the card and the language model, in a folder that holds this model."""
        folder, card = Path(folder), self.card.for_weights(self.fingerprint)
        _write_files(folder, card_files(card, self.readme(card), folder), own_files(folder), overwrite=True)

    def readme(self, card: Card, repo: str | None = None) -> Readme:
        return render(card, self.NAME, self.parameter_count(), repo)

    def fingerprint(self) -> str:
        """A hash that identifies the model, in whatever format it was stored."""
        return hash_weights(self.state_dict())

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    # Training

    @classmethod
    def preset(cls, device: torch.device) -> str | None:
        """The training preset that fine-tunes the family by default, if it has one of its own."""
        return None

    @property
    @abstractmethod
    def parts(self) -> EncoderParts: ...

    def set_dropout(self, probability: float) -> None:
        """Set every dropout rate. It belongs to a training run, so it is not stored and starts at zero."""
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p = probability


class Loaded(Protocol):
    """A `Recognizer`, for the packages that cannot import it because inference depends on them."""

    model: AcousticModel


def _write_files(folder: Path, files: Mapping[str, Content], earlier: Sequence[str], overwrite: bool) -> None:
    """Write `files`, and then remove those of the `earlier` ones that they have not replaced."""
    write_outputs({folder / name: content for name, content in files.items()}, overwrite=overwrite)
    for name in set(earlier) - set(files):
        (folder / name).unlink(missing_ok=True)


class CtcModel(AcousticModel):
    """A model that scores pieces frame by frame. It gets beam search, word times, `align` and training.

    A new family needs only:

    - `NAME`, `FAMILY` and `CONFIG`;
    - `__init__(config, tokenizer)`, which builds the network and a linear `ctc_head` with `blank + 1`
      outputs. Every tensor must be in the state dict, since loading builds the network without values;
    - `encode`, `frame_count` and `frame_seconds`.

    By default, it is stored as `config.json`, `model.safetensors` and `tokenizer.model`.
    """

    NAME = "model with a CTC or RNN-T head"
    FAMILY: ClassVar[str | None] = None  # The value of "family" in config.json.
    CONFIG: ClassVar[type]  # The class of `config`: a `settings.section` that has a `text: TextConfig`.

    def __init__(self, config: Any, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.config = config
        self.tokenizer = tokenizer
        self.text: TextConfig = config.text
        self.ctc_head: nn.Linear | None = None
        self.transducer: Transducer | None = None
        self.danda_head: DandaHead | None = None

    # Decoding

    @property
    @abstractmethod
    def frame_seconds(self) -> float:
        """The time from one encoded frame to the next."""

    @abstractmethod
    def frame_count(self, samples: Length) -> Length:
        """The number of encoded frames in a clip of this many samples."""

    @property
    def blank(self) -> int:
        return len(self.tokenizer)

    def log_probs(self, frames: Tensor) -> Tensor:
        """From encoded frames [..., width] to float32 log-probabilities [..., pieces + 1], blank last."""
        if self.ctc_head is None:
            raise UserError("This model has no CTC head. Train one with `newaconf train --head hybrid`.")
        return self.ctc_head(frames).float().log_softmax(-1)

    @property
    def heads(self) -> Sequence[Head]:
        return ["ctc"]

    @property
    def default_head(self) -> Head:
        return cast(Head, super().default_head)

    def set_default_head(self, head: Head) -> None:
        """Make `head` the default. This does nothing in a family that has only one."""

    # Loading and saving

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        return "format_version" in config and config.get("family") == cls.FAMILY

    @classmethod
    def load(cls, folder: StrPath, language: str | None = None) -> Self:
        folder = Path(folder)
        values = migrate_config(read_json(folder / CONFIG_FILE), folder)
        values.pop("family", None)
        config: object = settings.build(cls.CONFIG, values, folder / CONFIG_FILE)
        for name in (WEIGHTS_FILE, TOKENIZER_FILE):
            require((folder / name).is_file(), f"{folder} has no {name}. Copy the whole model folder.")
        tokenizer = Tokenizer.load(folder / TOKENIZER_FILE)
        model = build_on_meta(lambda: cls(config, tokenizer), folder)
        return assign_weights(model, read_weights(folder / WEIGHTS_FILE), folder)

    def files(self) -> dict[str, Content]:
        family = {"family": self.FAMILY} if self.FAMILY else {}
        config = {"format_version": FORMAT_VERSION, **family, **settings.as_dict(self.config)}
        return {
            WEIGHTS_FILE: partial(write_weights, self.state_dict()),
            TOKENIZER_FILE: self.tokenizer.serialised,
            CONFIG_FILE: to_json(config).encode(),
        }

    def untrained_copy(self) -> nn.Module:
        """A subclass that names no `FAMILY` of its own is loaded as the class that does."""
        family = next(each for each in type(self).__mro__ if "FAMILY" in vars(each))
        return family(self.config, self.tokenizer)

    # Training

    @property
    def parts(self) -> EncoderParts:
        """By default, everything under the CTC head counts as one layer."""
        encoder = nn.ModuleList(child for child in self.children() if child is not self.ctc_head)
        return EncoderParts([], [encoder], cast(nn.Linear, self.ctc_head).in_features)

    def adapted(
        self, tokenizer: Tokenizer, text: TextConfig, heads: Sequence[Head], transducer: TransducerConfig
    ) -> Self:
        """Return the model to fine-tune, which starts from this one but has this tokenizer and these heads.

        `transducer` gives the sizes of an RNN-T head that the model does not have yet.
        """
        self._require_only_ctc(heads)
        return type(self)(replace(self.config, text=text), tokenizer)._start_from(self)

    def _require_only_ctc(self, heads: Sequence[Head]) -> None:
        require(list(heads) == ["ctc"], f"A {self.NAME} can have only a CTC head. Leave --head out.")

    def _start_from(self, source: "CtcModel") -> Self:
        """Copy the weights that `source` also has. A head's rows are matched by piece, never by index."""
        weights = source.state_dict()
        for name, tensor in self.state_dict().items():
            if name in weights and name.startswith(_PER_PIECE_WEIGHTS):
                tensor.copy_(move_rows(weights[name], source.tokenizer, self.tokenizer))
            elif name in weights:
                tensor.copy_(weights[name])
        return self

    # The feature cache stores the output of an encoder's frozen lower layers, and training runs the rest.
    # By default the whole encoder counts as the lower part, so only the heads can learn from the cache.

    def can_split(self, layers: int) -> bool:
        """Whether `encode_lower` and `encode_upper` can divide the encoder after this many layers."""
        return layers == len(self.parts.layers)

    def lower_fingerprint(self, layers: int) -> str:
        """A hash that changes whenever the output of `encode_lower` would."""
        return self.fingerprint()

    def encode_lower(self, audio: Tensor, lengths: Tensor, layers: int) -> tuple[Tensor, Tensor]:
        """The hidden states [batch, frames, width] after the lowest `layers`, and their lengths [batch]."""
        encoded = self.encode(audio, lengths)
        return encoded.frames, encoded.lengths

    def encode_upper(self, states: Tensor, lengths: Tensor, layers: int, mask: Mask | None = None) -> Encoded:
        """Finish encoding the hidden states that `encode_lower` gave."""
        frames = mask(states, lengths) if mask else states
        return Encoded(frames, lengths, frames)


class Generated(NamedTuple):
    """A clip's text. It is `cut_short` if it reached the model's length limit before it ended."""

    text: str
    cut_short: bool


class Seq2SeqModel(AcousticModel):
    """A model that generates its text with a decoder of its own, and so gives no word times."""

    @abstractmethod
    def generate(self, encoded: Encoded) -> list[Generated]: ...
