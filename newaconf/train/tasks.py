"""What the training loop asks of a model: a `Task` for each kind, and the model that a run starts from."""

import copy
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from newaconf.audio import AudioError, Clip
from newaconf.data import record_clips
from newaconf.decode import GreedyDecoder
from newaconf.inference import Recognizer
from newaconf.model import (
    AcousticModel,
    ConformerConfig,
    ConformerModel,
    CtcModel,
    Encoded,
    Head,
    Mask,
    MaskedBatchNorm,
    Whisper,
    pad,
    spec_augment,
)
from newaconf.text import UNKNOWN, Tokenizer, train_tokenizer, warn_of_foreign_characters
from newaconf.train.config import TrainConfig
from newaconf.train.rnnt_loss import MIN_RNNT_FRAMES, transducer_loss
from newaconf.utils.errors import UserError, first_few, require

logger = logging.getLogger(__name__)

Targets = NDArray[np.int32]

_OWN_PREFIX = "task."  # In a checkpoint, this marks a tensor that serves the loss and is not the model's.
_HEADS: dict[str, list[Head]] = {"ctc": ["ctc"], "rnnt": ["rnnt"], "hybrid": ["ctc", "rnnt"]}


class Batch(NamedTuple):
    """Padded clips and their targets. They are on the host, so reading a length never waits for a GPU."""

    inputs: Tensor  # [batch, samples], or if `cached` the frozen layers' output [batch, frames, width]
    lengths: Tensor  # [batch]
    targets: Tensor  # [batch, pieces]
    target_lengths: Tensor  # [batch]
    cached: bool = False
    merged: int = 1  # It holds this many batches of one size, each with its own batch-norm statistics.
    teacher_states: Tensor | None = None  # A student's [batch, frames, width], or zero where it has none.


class Task(nn.Module, ABC):
    """A model with its loss. What the settings or the user freeze learns nothing, not even statistics.

    The modules, parameters and buffers that a subclass adds are trained and resumed, but not delivered.
    """

    # Whether it runs a user's code, which then gets its batches unmerged and its layers uncompiled.
    is_customised = False

    def __init__(self, model: AcousticModel, config: TrainConfig) -> None:
        super().__init__()
        self.model, self._run_config = model, config
        model.set_dropout(config.dropout)
        self._paused: list[nn.Parameter] = []  # What the settings have frozen, and a later stage may thaw.
        self.configure(config)

    @abstractmethod
    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the weighted terms of the loss, each summed over the clips, so that batches add up."""

    @abstractmethod
    def targets(self, text: str) -> Targets:
        """Return the tokens that the model should emit. There are none if the normalised text is empty."""

    @abstractmethod
    def transcribe(self, inputs: list[Tensor], *, cached: bool = False) -> dict[str, list[str]]:
        """Return each head's greedy hypotheses. Each of `inputs` is one unpadded row of a `Batch`."""

    @abstractmethod
    def why_untrainable(self, samples: int, targets: Targets) -> str | None:
        """Return why the model cannot learn these targets from a clip of this length, if it cannot."""

    def why_untranscribable(self, samples: int) -> str | None:
        """Return why the model cannot transcribe a clip of this length, if it cannot."""
        return None

    def configure(self, config: TrainConfig) -> None:
        """Take the settings of a stage, and freeze what they say."""
        self.config = config
        for weight in self._paused:
            weight.requires_grad_()
        self._frozen = self._frozen_parts()
        self._paused = [each for part in self._frozen for each in part.parameters() if each.requires_grad]
        for weight in self._paused:
            weight.requires_grad_(False)

    def _frozen_parts(self) -> list[nn.Module]:
        parts = self.model.parts
        return self.config.freeze.frozen_parts(parts.stem, parts.layers)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for part in self._frozen:
            part.eval()
        for module in self.model.modules():
            if isinstance(module, MaskedBatchNorm) and not module.weight.requires_grad:
                module.eval()
        return self

    def record_training_clips(self, clips: Iterable[Clip]) -> None:
        """Add to the clips that the model is known to have been trained on, which no score may use."""
        self.model.trained_on = record_clips(clips, self.model.trained_on)

    def checkpoint_weights(self) -> dict[str, Tensor]:
        """Return the model's and the task's tensors, less a cached encoder's that no stage changes."""
        state, parts = self.model.state_dict(keep_vars=True), self.model.parts
        own = self.state_dict(prefix=_OWN_PREFIX, keep_vars=True)
        state |= {name: each for name, each in own.items() if not name.startswith(f"{_OWN_PREFIX}model.")}
        fixed = set()
        if self._run_config.cache.enabled:
            last_stage = self._run_config.stages(len(parts.layers))[-1]
            frozen = nn.ModuleList(last_stage.freeze.frozen_parts(parts.stem, parts.layers))
            fixed = set(frozen.state_dict(keep_vars=True).values())
        return {name: tensor.detach() for name, tensor in state.items() if tensor not in fixed}

    def load_checkpoint_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Load what `checkpoint_weights` gave. Another model's raise `RuntimeError` or `LookupError`."""
        if weights.keys() != self.checkpoint_weights().keys():
            raise LookupError("other tensors")
        self.model.load_state_dict(weights, strict=False)
        own = {
            name.removeprefix(_OWN_PREFIX): weights[name] for name in weights if name.startswith(_OWN_PREFIX)
        }
        self.load_state_dict(own, strict=False)


# A subclass of `Task`, or a function that makes one from a model and a config.
TaskMaker = Callable[[Any, TrainConfig], Task]


def summed_loss(terms: Mapping[str, Tensor]) -> Tensor:
    """Return the sum of what a task has returned."""
    is_dict = isinstance(terms, Mapping) and bool(terms)
    require(is_dict, 'A task must return a dict of losses, such as `{"ctc": loss}`.')
    for name, term in terms.items():
        if not (isinstance(term, Tensor) and term.ndim == 0):
            raise UserError(
                f"The loss '{name}' must be a tensor with no axes. Sum it over the batch's clips."
            )
    return torch.stack(list(terms.values())).sum()


class CtcTask(Task):
    """Trains any `CtcModel`, with the CTC loss, the RNN-T loss or both. Override `losses` to change that."""

    model: CtcModel

    def __init__(self, model: CtcModel, config: TrainConfig) -> None:
        super().__init__(model.as_a(CtcModel, "A CtcTask"), config)
        freeze = config.freeze
        # With a cache, this many of the encoder's layers run before it.
        self.cached_layers = len(model.parts.layers) - freeze.except_top_layers
        can_cache = freeze.encoder and not freeze.except_subsampler and model.can_split(self.cached_layers)
        require(
            can_cache or not config.cache.enabled,
            f"This {model.NAME} cannot train from a cache with these 'freeze' settings. Freeze the whole "
            "encoder and set 'unfreeze.epochs', or set 'cache.enabled' to false and lower the learning rate.",
        )

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        encoded = self.encode(batch)
        frame_counts = encoded.lengths.cpu() if batch.cached else self.model.frame_count(batch.lengths)
        return self.losses(batch, encoded, frame_counts)

    def encode(self, batch: Batch) -> Encoded:
        """Encode a batch of audio or of cached features, under new masks from SpecAugment."""
        model = self.model
        inputs, lengths = (each.to(model.device, non_blocking=True) for each in (batch.inputs, batch.lengths))
        mask = partial(spec_augment, config=self.config.spec_augment)
        return self._encode_cached(inputs, lengths, mask) if batch.cached else model(inputs, lengths, mask)

    def losses(self, batch: Batch, encoded: Encoded, frame_counts: Tensor) -> dict[str, Tensor]:
        """The terms of the loss, each summed over the clips. `frame_counts` [batch] are on the host."""
        model, config, target_lengths = self.model, self.config, batch.target_lengths
        targets = batch.targets.to(model.device, non_blocking=True)

        def ctc_loss(frames: Tensor) -> Tensor:
            log_probs = model.log_probs(frames).transpose(0, 1)
            return functional.ctc_loss(log_probs, targets, frame_counts, target_lengths, model.blank, "sum")

        losses, ctc_share = {}, 0.0
        if "ctc" in model.heads:
            ctc_share = config.ctc_weight if model.transducer else 1.0
            # Under frozen layers, the intermediate loss would only pull the head towards the wrong frames.
            intermediate_share = config.intermediate_ctc_weight if encoded.intermediate.requires_grad else 0
            losses["ctc"] = ctc_share * (1 - intermediate_share) * ctc_loss(encoded.frames)
            if intermediate_share:
                losses["intermediate_ctc"] = ctc_share * intermediate_share * ctc_loss(encoded.intermediate)
        if model.transducer:
            rnnt = transducer_loss(model.transducer, encoded.frames, frame_counts, targets, target_lengths)
            losses["rnnt"] = (1 - ctc_share) * rnnt
        return losses

    def targets(self, text: str) -> Targets:
        tokenizer = self.model.tokenizer
        return np.array(tokenizer.encode(self.config.text.normalise(text, tokenizer.pieces)), np.int32)

    def transcribe(self, inputs: list[Tensor], *, cached: bool = False) -> dict[str, list[str]]:
        model = self.model
        recognizer = Recognizer(model, model.device)  # This also puts the model in evaluation mode.
        decoders = [GreedyDecoder(model, head) for head in model.heads]
        empty = ("",) * len(decoders)

        def decode(encoded: Encoded) -> list[tuple[str, ...]]:
            """Return each clip's text from each head, for which it is encoded only once."""
            by_head = ([each.text for each in decoder.prepare(encoded)] for decoder in decoders)
            return list(zip(*by_head, strict=True))

        by_clip = []
        if cached:
            with torch.no_grad():
                for states in inputs:
                    batch = pad([states], model.device)
                    by_clip += decode(self._encode_cached(*batch)) if len(states) else [empty]
        else:
            for texts in recognizer.map_encoded(inputs, decode, model.sample_rate):
                by_clip.append(empty if isinstance(texts, AudioError) else texts)
        return {head: [texts[number] for texts in by_clip] for number, head in enumerate(model.heads)}

    def why_untrainable(self, samples: int, targets: Targets) -> str | None:
        model = self.model
        if model.transducer and "ctc" not in model.heads:
            needed = math.ceil(len(targets) / model.transducer.config.max_symbols)
        else:  # CTC needs a frame for each piece, and one more for a blank between a piece and its repeat.
            needed = len(targets) + int(np.count_nonzero(targets[1:] == targets[:-1]))
        if model.transducer:
            needed = max(needed, MIN_RNNT_FRAMES)
        if model.frame_count(samples) < needed:
            return f"too short for its text, which needs {needed} frames and has {model.frame_count(samples)}"
        return None

    def _encode_cached(self, states: Tensor, lengths: Tensor, mask: Mask | None = None) -> Encoded:
        return self.model.encode_upper(states.float(), lengths, self.cached_layers, mask)


class WhisperTask(Task):
    """Trains a Whisper, with the cross-entropy of its decoder."""

    model: Whisper

    def __init__(self, model: Whisper, config: TrainConfig) -> None:
        model.as_a(Whisper, "A WhisperTask")
        require(config.head is None, "A Whisper has no CTC or RNN-T head. Leave --head out.")
        require(not config.cache.enabled, "A Whisper cannot train from a cache. Use its own preset.")
        if config.whisper_seconds:
            model = copy.deepcopy(model)  # The baseline keeps the whole window.
            model.shorten_window(config.whisper_seconds)
        super().__init__(model, config)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        targets, target_lengths = (
            each.to(self.model.device, non_blocking=True) for each in (batch.targets, batch.target_lengths)
        )
        return {"cross_entropy": self.model.loss(batch.inputs, batch.lengths, targets, target_lengths)}

    def targets(self, text: str) -> Targets:
        text = self.config.text.normalise(text)
        return np.array(self.model.labels(text) if text else [], np.int32)

    def transcribe(self, inputs: list[Tensor], *, cached: bool = False) -> dict[str, list[str]]:
        recognizer = Recognizer(self.model, self.model.device, "reference")
        transcripts = recognizer.transcribe(inputs, self.model.sample_rate)
        return {"whisper": [transcript.text for transcript in transcripts]}

    def why_untrainable(self, samples: int, targets: Targets) -> str | None:
        if len(targets) > (limit := self.model.max_label_length):
            return f"its transcript takes {len(targets)} tokens, and Whisper's limit is {limit}"
        return self.why_untranscribable(samples)

    def why_untranscribable(self, samples: int) -> str | None:
        seconds, window = samples / self.model.sample_rate, self.model.max_seconds
        return f"it lasts {seconds:.2f} s, and Whisper's window is {window}" if seconds > window else None

    def _frozen_parts(self) -> list[nn.Module]:
        parts, freeze = super()._frozen_parts(), self.config.freeze
        is_whole = freeze.encoder and not freeze.except_top_layers
        return [*parts, self.model.network.get_encoder().layer_norm] if is_whole else parts


# The families that are not a `CtcModel`, each with its task. These keep their own tokenizers.
_OWN_TASKS: dict[type[AcousticModel], type[Task]] = {Whisper: WhisperTask}


def default_task(model: AcousticModel, config: TrainConfig) -> Task:
    """Return the task with which the model's family is trained."""
    kind: TaskMaker = next(
        (task for family, task in _OWN_TASKS.items() if isinstance(model, family)), CtcTask
    )
    return kind(model, config)


def starting_task(
    texts: Sequence[str], config: TrainConfig, pretrained: AcousticModel | None, tokenizer: Path | None
) -> Task:
    """Return the family's own task for the `starting_model`."""
    return default_task(starting_model(texts, config, pretrained, tokenizer), config)


def starting_model(
    texts: Sequence[str], config: TrainConfig, pretrained: AcousticModel | None, tokenizer: Path | None
) -> AcousticModel:
    """Return the model before its first step: a new or `pretrained` one that can spell all of `texts`."""
    torch.manual_seed(config.seed)  # This also decides the weights that a task adds.
    if pretrained and type(pretrained) in _OWN_TASKS:
        require(not tokenizer, f"A {pretrained.NAME} keeps its own tokenizer. Leave --tokenizer out.")
        return pretrained
    require(config.whisper_seconds is None, "'whisper_seconds' needs a Whisper as --init. Remove it.")
    require(
        bool(pretrained) or not config.freeze.encoder, "A frozen encoder needs a trained one. Give --init."
    )
    source = pretrained.as_a(CtcModel, "Training") if pretrained else None
    chosen_tokenizer = _starting_tokenizer(texts, config, source, tokenizer)
    return _with_heads(config, source, chosen_tokenizer)


def baseline_task(task: Task, pretrained: AcousticModel | None) -> Task | None:
    """Return the unchanged model, which `task` has to beat, if it has one of the heads that are trained."""
    if not pretrained or set(pretrained.heads).isdisjoint(task.model.heads):
        return None
    return default_task(pretrained, replace(task.config, whisper_seconds=None))


def _with_heads(config: TrainConfig, pretrained: CtcModel | None, tokenizer: Tokenizer) -> CtcModel:
    heads: Sequence[Head] = pretrained.heads if pretrained and pretrained.heads else ["ctc"]
    if config.head:
        heads = _HEADS[config.head]
    if not pretrained:
        shape = ConformerConfig(config.frontend, config.encoder)
        return ConformerModel.untrained(shape.trained(config.text, heads, config.transducer), tokenizer)
    if pretrained.danda_head:
        logger.warning(
            "Dropping the danda head, since its encoder will change. `newaconf danda` fits a new one."
        )
    model = pretrained.adapted(tokenizer, config.text, heads, config.transducer)
    model.trained_on, model.card = pretrained.trained_on, pretrained.card.after_training()
    return model


def _starting_tokenizer(
    texts: Sequence[str], config: TrainConfig, pretrained: CtcModel | None, path: Path | None
) -> Tokenizer:
    """Return the pretrained, the given or a new tokenizer, with a piece for each character that it lacked."""
    if pretrained and pretrained.heads and _keeps_tokenizer(pretrained.tokenizer, texts, config, path):
        if path:
            logger.warning("Not using %s: keep_tokenizer keeps the pretrained model's own.", path)
        chosen = pretrained.tokenizer
    elif path:
        chosen = Tokenizer.load(path)
    else:
        chosen = train_tokenizer(map(config.text.normalise, texts), kind=config.tokenizer_type)
    pieces = set(chosen.pieces)
    normalised = [config.text.normalise(text, pieces) for text in texts]
    warn_of_foreign_characters(normalised)
    tokenizer = chosen.covering(normalised)
    if added := tokenizer.pieces[len(chosen) :]:
        logger.info("Added the characters that the tokenizer lacked: %s.", first_few(added, 20))
    return tokenizer


def _keeps_tokenizer(own: Tokenizer, texts: Sequence[str], config: TrainConfig, given: Path | None) -> bool:
    """A pretrained model keeps its own tokenizer, unless another is given or it is for another script."""
    if given:
        return config.keep_tokenizer
    if config.keep_tokenizer or not config.replace_foreign_tokenizer:
        return True
    alphabet = set("".join(set(own.pieces) - {UNKNOWN}).casefold())
    normalised = (config.text.normalise(text, alphabet) for text in texts)
    letters = [each for text in normalised for each in text.casefold() if each.isalpha()]
    is_foreign = 2 * sum(each in alphabet for each in letters) < len(letters)
    if is_foreign:
        logger.info("Learning a new tokenizer, since the model's lacks most of the transcripts' letters.")
    return not is_foreign
