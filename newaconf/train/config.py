"""The settings of a training run: defaults, then a preset or YAML file, then `--set`."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field
from torch import nn

from newaconf.audio import AugmentationConfig
from newaconf.model import (
    MAX_CLIP_SECONDS,
    EncoderConfig,
    FrontendConfig,
    SpecAugmentConfig,
    TransducerConfig,
)
from newaconf.text import TextConfig, TokenizerType
from newaconf.train.migration import refuse_removed_settings
from newaconf.utils import settings
from newaconf.utils.errors import UserError, require
from newaconf.utils.files import StrPath, read_text
from newaconf.utils.settings import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Share,
    ShareBelowOne,
)

TrainedHeads = Literal["ctc", "rnnt", "hybrid"]

_PRESETS = {path.stem: path for path in (Path(__file__).parent / "presets").glob("*.yaml")}
# These presets list only how they differ from another.
_BASE_PRESETS = {"cpu-hour": "scratch", "student": "scratch", "frozen-then-tuned": "frozen"}
_MAX_EPOCHS = 10_000
_MAX_KEY_PARTS = 10


@settings.section
class OptimizerConfig:
    """The optimizer and its schedule. `muon` updates the layers' matrices, and leaves the rest to AdamW.

    Unset, `learning_rate` falls with the encoder's width, and `warmup_steps` is a tenth of the run.
    """

    name: Literal["adamw", "muon"] = "adamw"
    learning_rate: NonNegativeFloat | None = None
    final_learning_rate: NonNegativeFloat = 1e-6
    warmup_steps: NonNegativeInt | None = None
    decay: Literal["cosine", "linear"] = "cosine"
    beta1: ShareBelowOne = 0.9
    beta2: ShareBelowOne = 0.98
    weight_decay: NonNegativeFloat = 1e-3
    max_gradient_norm: PositiveFloat = 1.0


@settings.section
class FreezeConfig:
    """With `encoder`, only the heads learn, and those parts of the encoder that are excepted."""

    encoder: bool = False
    except_top_layers: NonNegativeInt = 0
    except_subsampler: bool = False

    def __post_init__(self) -> None:
        require(
            self.encoder or not (self.except_top_layers or self.except_subsampler),
            "Nothing is frozen, so nothing can be excepted. Set 'freeze.encoder' to true.",
        )

    def frozen_parts(self, stem: Sequence[nn.Module], layers: Sequence[nn.Module]) -> list[nn.Module]:
        """Return the modules to freeze, of an encoder whose `stem` feeds its `layers`."""
        if not self.encoder:
            return []
        require(
            self.except_top_layers <= len(layers),
            f"'freeze.except_top_layers' is {self.except_top_layers}, and the encoder has {len(layers)}.",
        )
        lower_layers = list(layers[: len(layers) - self.except_top_layers])
        return lower_layers if self.except_subsampler else [*stem, *lower_layers]


@settings.section
class CacheConfig:
    """If `enabled`, the frozen layers encode each clip once, and training reads their output from disk.

    Of a clip's `copies`, all but the first are augmented. Unset, a smaller corpus gets more of them.
    In each epoch the output is also stretched in time by up to `stretch`, and has another clip's added to
    it with a weight of up to `mix`.
    """

    enabled: bool = False
    copies: Annotated[int, Field(ge=1, le=100)] | None = None
    stretch: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    mix: Share = 0.0


@settings.section
class UnfreezeConfig:
    """A second stage of `epochs`, in which the encoder's `top_layers` learn too, with AdamW."""

    epochs: Annotated[int, Field(ge=0, le=_MAX_EPOCHS)] = 0
    top_layers: PositiveInt = 8
    learning_rate: NonNegativeFloat = 5e-5


# A stored run lacks the settings that came later. So a new one defaults to off, or migration.py adds it.
@settings.section
class TrainConfig:
    """All the settings of a run. The defaults are those for fine-tuning a Conformer.

    There are none for low-rank adapters, weight averaging, BPE dropout or consistency-regularised CTC,
    which were each measured and did not lower dev CER.
    """

    head: TrainedHeads | None = None  # Unset: the heads that the model has.
    ctc_weight: float = 0.3
    epochs: Annotated[int, Field(ge=1, le=_MAX_EPOCHS)] | None = None  # Unset: fewer for a larger corpus.
    batch_seconds: Annotated[float, Field(ge=1)] = 60.0  # The most audio in a batch, padding included.
    batch_clips: PositiveInt | None = None
    accumulate: PositiveInt = 1  # The batches whose gradients make one step.
    min_clip_seconds: NonNegativeFloat = 0.1
    max_clip_seconds: float = 30.0
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    dropout: ShareBelowOne = 0.1
    intermediate_ctc_weight: ShareBelowOne = 0.0
    teacher_weight: NonNegativeFloat = 10.0  # Of a student's error in predicting its teacher's states.
    vary_voices: bool = False  # Whether a student's features are warped and mixed.
    tokenizer_type: TokenizerType = "bpe"  # For a run that has to learn its tokenizer.
    keep_tokenizer: bool = False
    replace_foreign_tokenizer: bool = True
    whisper_seconds: PositiveInt | None = None
    best_by: Literal["cer", "wer"] = "cer"
    seed: NonNegativeInt = 0
    freeze: FreezeConfig = FreezeConfig()
    cache: CacheConfig = CacheConfig()
    augmentation: AugmentationConfig = AugmentationConfig()
    optimiser: OptimizerConfig = OptimizerConfig()
    unfreeze: UnfreezeConfig = UnfreezeConfig()
    spec_augment: SpecAugmentConfig = SpecAugmentConfig()
    text: TextConfig = TextConfig()
    frontend: FrontendConfig = FrontendConfig()  # This and `encoder` shape a model made from scratch.
    encoder: EncoderConfig = EncoderConfig()
    transducer: TransducerConfig = TransducerConfig()  # For an RNN-T head that the model does not have yet.
    # The keys that `load_config` was asked to set. A family's own defaults never replace these.
    given: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    def __post_init__(self) -> None:
        require(
            self.min_clip_seconds < self.max_clip_seconds <= MAX_CLIP_SECONDS,
            f"'max_clip_seconds' must be above 'min_clip_seconds' and at most {MAX_CLIP_SECONDS:g}.",
        )
        require(
            0 < self.ctc_weight < 1, "'ctc_weight' must be between 0 and 1. For one head alone, set 'head'."
        )
        require(
            self.freeze.encoder or not self.unfreeze.epochs,
            "Nothing is frozen, so nothing can be unfrozen. Set 'unfreeze.epochs' to 0.",
        )
        require(
            not (self.cache.enabled and self.augmentation.static),
            "The cache makes its own fixed copies. Set 'cache.copies' in place of 'augmentation.static'.",
        )

    def flattened(self) -> dict[str, object]:
        """Return every setting under its dotted key, such as `optimiser.name`."""
        return settings.flatten(settings.as_dict(self))

    def unlike(self, other: "TrainConfig") -> list[str]:
        """Return the settings that have another value in `other`, as `key=value`."""
        theirs = other.flattened()
        return [f"{key}={value}" for key, value in self.flattened().items() if value != theirs[key]]

    def laid_over(self, defaults: "TrainConfig") -> "TrainConfig":
        """Return `defaults`, with the settings that were given or changed here."""
        values, unchanged = settings.as_dict(defaults), TrainConfig().flattened()
        for key, value in self.flattened().items():
            if key in self.given or value != unchanged[key]:
                values = settings.merge(values, _nested(key, value))
        return settings.build(TrainConfig, values, "config")

    def stages(self, layers: int) -> list[Self]:
        """Return the settings of each stage of a run, for an encoder of so many layers."""
        if not self.unfreeze.epochs:
            return [self]
        top_layers = max(min(self.unfreeze.top_layers, layers), self.freeze.except_top_layers)
        unfrozen = replace(
            self,
            epochs=self.unfreeze.epochs,
            freeze=replace(self.freeze, except_top_layers=top_layers),
            cache=CacheConfig(),
            optimiser=OptimizerConfig(learning_rate=self.unfreeze.learning_rate),
        )
        return [self, unfrozen]


def load_config(
    name: StrPath = "default",
    assignments: str | Iterable[str] = (),
    *,
    fine_tuning: bool,
    default: str | None = None,
) -> TrainConfig:
    """Return the settings that `--config name` and a `--set` for each of `assignments` stand for.

    `name` is a preset, or a YAML file to lay over the default. An assignment is `section.key=value`.
    `default` is the preset of the model's family or of the kind of run, if that has one.
    """
    name = os.fspath(name)
    preset = default or (None if fine_tuning else "scratch")
    changes: dict[str, Any] = {}
    sources = []
    if name in _PRESETS:
        preset = name
    elif name != "default":
        if not Path(name).is_file():
            raise UserError(
                f"'{name}' is neither a YAML file nor a preset: default, {', '.join(sorted(_PRESETS))}."
            )
        changes = _read_yaml(Path(name))
        sources.append(name)
    if assignments := [assignments] if isinstance(assignments, str) else list(assignments):
        sources.append("--set")
    for assignment in assignments:
        changes = settings.merge(changes, _parse_assignment(assignment))
    source = " with ".join(sources)
    refuse_removed_settings(changes, source)

    # The changes are checked together, because some settings, such as width and heads, depend on each other.
    values = settings.merge(_read_preset(preset) if preset else {}, changes)
    config = settings.build(TrainConfig, values, source)
    for section in ("frontend", "encoder"):
        if fine_tuning and section in changes:
            raise UserError(f"{source}: '{section}' shapes a new model. Remove it, or train from scratch.")
    return replace(config, given=frozenset(config.flattened() if preset else settings.flatten(changes)))


def _read_preset(name: str) -> dict[str, Any]:
    base = _read_preset(_BASE_PRESETS[name]) if name in _BASE_PRESETS else {}
    return settings.merge(base, _read_yaml(_PRESETS[name]))


def _read_yaml(path: Path) -> dict[str, Any]:
    values = settings.parse_yaml(read_text(path, settings.MAX_YAML_BYTES), path) or {}
    require(isinstance(values, dict), f"{path} must hold 'key: value' settings.")
    return values


def _parse_assignment(assignment: str) -> dict[str, Any]:
    key, equals, text = assignment.partition("=")
    require(bool(equals), f"--set {assignment}: write it as key=value, such as optimiser.learning_rate=1e-4.")
    return _nested(key.strip(), settings.parse_yaml(text, f"--set {assignment}"))


def _nested(key: str, value: Any) -> dict[str, Any]:
    """Turn the dotted key `a.b` and its value into `{"a": {"b": value}}`."""
    for name in reversed(key.split(".", _MAX_KEY_PARTS)):
        value = {name: value}
    return value
