"""The family of all that transformers' `AutoModelForCTC` loads: wav2vec2, XLS-R, MMS, HuBERT and the rest.

`hub_ctc_folder` reads one from disk, and `hub_vocabulary` matches the rows of its head to our pieces.
"""

import copy
import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from newaconf.model.base import WEIGHTS_FILE, CtcModel, EncoderParts, Mask
from newaconf.model.device import has_fast_bf16
from newaconf.model.heads import Head, TransducerConfig
from newaconf.model.hub_ctc_folder import (
    CONFIG_KEY,
    HEAD_NAMES,
    HubCtcConfig,
    backbone_of,
    files_to_fetch,
    read_hub_ctc,
)
from newaconf.model.hub_vocabulary import HubVocabulary, transformers_tokenizer
from newaconf.model.low_precision import Precision, replace_linears
from newaconf.model.padding import Encoded, Length, padding_mask
from newaconf.model.transformers_folder import loading_from, names_ctc, quiet, saved_files, untrained_network
from newaconf.model.weights import hash_weights, write_weights
from newaconf.text import UNKNOWN, WORD_START, TextConfig, Tokenizer
from newaconf.utils import settings
from newaconf.utils.errors import UserError, require
from newaconf.utils.files import Content, StrPath

# The names that the architectures give to the module that feeds the layers, and to those above them.
_ENCODER_ENTRIES = ("encoder", "encode_positions", "subsampler", "input_linear")
_ABOVE_THE_LAYERS = ("adapter", "intermediate_ffn", "upsample", "out_norm")
# The logit of a piece that has no row. It is not -inf, since a difference of two would be NaN.
_IMPOSSIBLE_LOGIT = -1e4


class HubCtc(CtcModel):
    """A transformers `...ForCTC` network and its feature extractor. With no `vocabulary` it has no head."""

    NAME = "Hub CTC model"
    takes_paragraphs = True

    config: HubCtcConfig
    columns: Tensor

    def __init__(
        self, network: Any, extractor: Any, vocabulary: HubVocabulary | None, config: HubCtcConfig
    ) -> None:
        tokenizer = vocabulary.tokenizer if vocabulary else Tokenizer.from_pieces([UNKNOWN, WORD_START])
        super().__init__(config, tokenizer)
        self.network = network
        self.extractor = extractor
        self.vocabulary = vocabulary
        columns = torch.tensor(vocabulary.columns if vocabulary else (), device=network.device)
        self.register_buffer("columns", columns, persistent=False)

        self._head_name = next(name for name in HEAD_NAMES if hasattr(network, name))
        self._steps = _subsampling_steps(network, extractor)
        # Norms need two frames, and SEW pools several. A shorter clip is padded to this many samples.
        min_frames = max(2, getattr(network.config, "squeeze_factor", 0))
        self._min_samples = bisect_left(range(10 * self.sample_rate), min_frames, key=self._subsampled_length)
        _freeze_fixed_weights(network)
        replace_linears(self.parts.layers)
        self.set_dropout(0.0)
        self.eval()

    # Transcribing

    @property
    def heads(self) -> list[Head]:
        return ["ctc"] if self.vocabulary else []

    @property
    def sample_rate(self) -> int:
        return self.extractor.sampling_rate

    @property
    def quickest_precision(self) -> Precision:
        """Too many architectures have outliers that 8 bits would blur, while bfloat16 has float32's range."""
        return "bf16" if self.device.type == "cpu" and has_fast_bf16(self.device) else "fp32"

    @property
    def frame_seconds(self) -> float:
        return math.prod(step.stride for step in self._steps) / self.sample_rate

    def frame_count(self, samples: Length) -> Length:
        padding = (self._min_samples - samples) * (samples < self._min_samples)
        return self._subsampled_length(samples + padding)

    def _subsampled_length(self, length: Length) -> Length:
        for kernel_size, stride, padding in self._steps:
            length = (length + 2 * padding - kernel_size) // stride + 1
        return length

    def encode(self, audio: Tensor, lengths: Tensor, mask: Mask | None = None) -> Encoded:
        """Clips are encoded one at a time, unless the network is known to ignore padding."""
        clips = [row[:length] for row, length in zip(audio.cpu(), lengths.tolist(), strict=True)]
        inputs = [self._extract(clip) for clip in clips]
        frame_counts = self.frame_count(lengths)
        if len(inputs) > 1 and _ignores_padding(self.network.config):
            batch = self._collate([each["input_values"] for each in inputs])
            frames = self._run_backbone(batch, frame_counts, mask)
            frames = frames.masked_fill(padding_mask(frame_counts, frames.shape[1])[..., None], 0)
        else:
            alone = [self._run_backbone(each, None, mask)[0] for each in inputs]
            frames = pad_sequence(alone, batch_first=True)
        return Encoded(frames, frame_counts, frames)

    def encode_clip(self, clip: Tensor, layer: int | None = None) -> Tensor:
        if layer is None:
            return super().encode_clip(clip)
        inputs = {name: value.to(self.device) for name, value in self._extract(clip.cpu()).items()}
        return backbone_of(self.network)(**inputs, output_hidden_states=True).hidden_states[layer][0]

    def _extract(self, clip: Tensor) -> Mapping[str, Tensor]:
        """From one clip [samples] to the network's inputs, as a batch of one."""
        clip = functional.pad(clip, (0, max(0, self._min_samples - len(clip))))
        with torch.autocast("cpu", enabled=False):
            return self.extractor(clip.numpy(), sampling_rate=self.sample_rate, return_tensors="pt")

    def _collate(self, clips: list[Tensor]) -> dict[str, Tensor]:
        """From clips, each [1, samples] or [1, 1, samples], to one batch and its mask [batch, samples]."""
        lengths = torch.tensor([clip.shape[-1] for clip in clips])
        longest = int(lengths.max())
        values = torch.cat([functional.pad(clip, (0, longest - clip.shape[-1])) for clip in clips])
        name = "padding_mask" if self.network.config.model_type == "omniasr_ctc" else "attention_mask"
        return {"input_values": values, name: (~padding_mask(lengths, longest)).long()}

    def _run_backbone(
        self, inputs: Mapping[str, Tensor], lengths: Tensor | None, mask: Mask | None
    ) -> Tensor:
        """Return frames [batch, frames, width]. `lengths` [batch] count them, or are None for one clip."""
        backbone = backbone_of(self.network)
        with ExitStack() as hooks:
            if mask:

                def mask_input(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
                    states = args[0]
                    whole = torch.tensor([states.shape[1]], device=states.device)
                    return mask(states, whole if lengths is None else lengths), *args[1:]

                entry = backbone.get_submodule(_find_module(backbone, _ENCODER_ENTRIES))
                hooks.enter_context(entry.register_forward_pre_hook(mask_input))
            on_device = {name: value.to(self.device) for name, value in inputs.items()}
            return backbone(**on_device).last_hidden_state

    def log_probs(self, frames: Tensor) -> Tensor:
        self.require_trained()
        head = getattr(self.network, self._head_name)
        logits = functional.linear(frames, head.weight.flatten(1), head.bias).float()
        # A column takes the best of its rows, not their sum, so that the greedy path is transformers' own.
        merged = logits.new_full((*logits.shape[:-1], self.blank + 1), _IMPOSSIBLE_LOGIT)
        return merged.scatter_reduce(-1, self.columns.expand_as(logits), logits, "amax").log_softmax(-1)

    # Loading and saving

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        """Parakeet is ported to a Conformer instead, and a bare w2v-BERT encoder has a family of its own."""
        model_type = config.get("model_type")
        if "format_version" in config or not isinstance(model_type, str) or model_type == "parakeet_ctc":
            return False
        if model_type == "wav2vec2-bert":
            return names_ctc(config)
        from transformers.models.auto.modeling_auto import MODEL_FOR_CTC_MAPPING_NAMES

        return model_type in MODEL_FOR_CTC_MAPPING_NAMES

    @classmethod
    def hub_files(cls, available: Sequence[str], language: str | None) -> Sequence[str]:
        return files_to_fetch(available, language)

    @classmethod
    def load(cls, folder: StrPath, language: str | None = None) -> Self:
        folder = Path(folder)
        with loading_from(folder), torch.no_grad():
            model = cls(*read_hub_ctc(folder, language))
            # Try a short clip, so that a feature extractor that does not fit fails with the folder's name.
            samples = 3 * model._min_samples
            encoded = model.encode(torch.arange(float(samples))[None].sin(), torch.tensor([samples]))
        require(
            encoded.frames.shape[1] == model.frame_count(samples),
            f"The feature extractor in {folder} is not this model's. Copy the one that it was trained with.",
        )
        return model

    def files(self) -> dict[str, Content]:
        import transformers
        from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

        network, parts = self.network, [self.extractor]
        config, weights = copy.deepcopy(network.config), network.state_dict()
        setattr(config, CONFIG_KEY, settings.as_dict(self.config))
        config.architectures = [type(network if self.vocabulary else backbone_of(network)).__name__]
        if self.vocabulary:
            processor_name = PROCESSOR_MAPPING_NAMES.get(config.model_type, "Wav2Vec2Processor")
            parts.insert(0, getattr(transformers, processor_name)(self.extractor, self.vocabulary.source))
        if not self.vocabulary or getattr(config, "tie_word_embeddings", False):
            weights = {name: each for name, each in weights.items() if not name.startswith(self._head_name)}
        # The weights do not go through save_pretrained, which needs room for them twice.
        return {WEIGHTS_FILE: partial(write_weights, weights), **saved_files(*parts, config)}

    def untrained_copy(self) -> nn.Module:
        return untrained_network(self.network)

    def fingerprint(self) -> str:
        names = (self.tokenizer.pieces, self.columns.tolist())
        return hash_weights(self.state_dict(), repr(names).encode())

    # Training

    @classmethod
    def preset(cls, device: torch.device) -> str:
        return "hub-ctc"

    @property
    def parts(self) -> EncoderParts:
        """The last layer includes the modules above it, so that freezing every layer leaves only the head."""
        module, config = backbone_of(self.network), self.network.config
        norm_is_last = getattr(config, "do_stable_layer_norm", False) or (
            config.model_type in ("wav2vec2-conformer", "omniasr_ctc")
        )
        stem: list[nn.Module] = []
        above: list[nn.Module] = []
        # Walk down to the list of layers, and sort what lies beside the path into below and above them.
        for step in _find_module(module, ("layers", "layer")).split("."):
            for name, child in module.named_children():
                if name != step:
                    is_above = name in _ABOVE_THE_LAYERS or (name == "layer_norm" and norm_is_last)
                    (above if is_above else stem).append(child)
            module = getattr(module, step)
        layers = [*module[:-1], nn.ModuleList([module[-1], *above])]
        return EncoderParts(stem, layers, getattr(self.network, self._head_name).weight.shape[1])

    def train(self, mode: bool = True) -> Self:
        """Put only the layers in training mode, for their dropout.

        The modules around them would skip layers, which DDP cannot follow, and draw masks from NumPy's
        global generator, which a resumed run does not restore. Batch norms would see one clip at a time.
        """
        super().train(False)
        self.training = mode
        if mode:
            for module in nn.ModuleList(self.parts.layers).modules():
                module.training = not (isinstance(module, nn.BatchNorm1d) or hasattr(module, "layerdrop"))
        return self

    def set_dropout(self, probability: float) -> None:
        super().set_dropout(probability)
        for module in self.modules():  # Some layers keep the rate as a plain number.
            for name, value in list(vars(module).items()):
                if name.endswith(("dropout", "drop_prob")) and type(value) in (int, float):
                    setattr(module, name, probability)

    def lower_fingerprint(self, layers: int) -> str:
        extraction = self.extractor.to_dict()
        extraction.pop("processor_class", None)
        return hash_weights(backbone_of(self.network).state_dict(), repr(sorted(extraction.items())).encode())

    def adapted(
        self, tokenizer: Tokenizer, text: TextConfig, heads: Sequence[Head], transducer: TransducerConfig
    ) -> Self:
        """The new head has a row for each piece and then the blank. The encoder's memory is shared."""
        self._require_only_ctc(heads)
        shared = {id(weight): nn.Parameter(weight.detach()) for weight in self.network.parameters()}
        network = copy.deepcopy(self.network, shared)
        config = network.config
        with quiet():
            source = transformers_tokenizer(tokenizer, as_vocab_json=self._head_name == "lm_head")
            config.vocab_size, config.pad_token_id = len(source), source.pad_token_id
            if hasattr(config, "blank_token_id"):
                config.blank_token_id = source.pad_token_id
            vocabulary = HubVocabulary.read(source, config, "The tokenizer")

        def new_rows(rows: Tensor) -> Tensor:
            if self.vocabulary:
                return self.vocabulary.move_rows_to(vocabulary, rows.detach())
            return rows.new_empty(len(source), *rows.shape[1:]).normal_(std=0.02)

        outputs = [getattr(network, self._head_name)]
        if config.model_type == "granite_speech5_ctc":
            # Its encoder feeds the head's guesses back in halfway. Untied from the head, that can be frozen.
            config.tie_word_embeddings, config.encoder_config.vocab_size = False, len(source)
            outputs.append(network.encoder.out)
            feedback = network.encoder.out_mid
            feedback.weight = nn.Parameter(new_rows(feedback.weight.T).T.contiguous())
        for layer in outputs:
            layer.weight = nn.Parameter(new_rows(layer.weight))
            layer.bias = nn.Parameter(new_rows(layer.bias))
        return type(self)(network, self.extractor, vocabulary, replace(self.config, text=text))


# What differs from one architecture to the next


class _SubsamplingStep(NamedTuple):
    """A step that shortens a sequence as a convolution does."""

    kernel_size: int
    stride: int
    padding: int = 0

    @classmethod
    def of(cls, module: nn.Module) -> Self:
        conv = next(each for each in module.modules() if isinstance(each, nn.Conv1d))
        return cls(conv.kernel_size[0], conv.stride[0], int(conv.padding[0]))


def _subsampling_steps(network: Any, extractor: Any) -> list[_SubsamplingStep]:
    """The steps from samples to frames. transformers' own count of frames is wrong for some adapters."""
    step, config, backbone = _SubsamplingStep, network.config, backbone_of(network)
    adapter = list(map(step.of, backbone.adapter.layers)) if getattr(backbone, "adapter", None) else []
    if config.model_type == "wav2vec2-bert":  # Its extractor's window and hop are fixed.
        return [step(400, 160), step(1, extractor.stride), *adapter]
    if config.model_type == "lasr_ctc":
        spectrum = step(extractor.win_length, extractor.hop_length)
        return [spectrum, step.of(backbone.subsampler.conv_0), step.of(backbone.subsampler.conv_1)]
    if config.model_type == "granite_speech5_ctc":
        pooling = [step(2, 2)] * len(config.encoder_config.subsample_layers)
        return [step(extractor.hop_length, extractor.hop_length), step(1, extractor.frame_stacking), *pooling]
    for name, module in backbone.named_modules():
        if name.endswith("conv_layers"):
            return [*map(step.of, module), *adapter]
    raise UserError(
        f"This release does not know the frame rate of a '{config.model_type}'. Upgrade newaconf."
    )


def _ignores_padding(config: Any) -> bool:
    """Whether a padded batch gives each clip the frames that it would get alone."""
    if config.model_type in ("wav2vec2", "hubert", "wavlm", "unispeech", "unispeech-sat"):
        mixes_frames = getattr(config, "add_adapter", False) or getattr(config, "conv_pos_batch_norm", False)
        return config.feat_extract_norm == "layer" and not mixes_frames
    return config.model_type == "omniasr_ctc"


def _freeze_fixed_weights(network: Any) -> None:
    """Freeze the waveform's convolutions, and the unused weights, whose gradients DDP would wait for."""
    fixed = {"conv_layers", "masked_spec_embed"}
    if network.config.model_type == "wav2vec2-conformer":
        fixed.add("pos_conv_embed")
    for name, weight in network.named_parameters():
        if fixed.intersection(name.split(".")):
            weight.requires_grad_(False)


def _find_module(root: nn.Module, names: Sequence[str]) -> str:
    """The dotted path of the first module under `root` that has one of these names."""
    # data2vec's positional convolutions are named `layers` too, and come before the encoder's.
    paths = (path for path, _ in root.named_modules() if "pos_conv_embed" not in path)
    return next(path for path in paths if path.split(".")[-1] in names)
