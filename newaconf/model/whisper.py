"""The Whisper family, run through transformers, with its prompt fixed to transcribing one language."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from newaconf.model import transformers_folder
from newaconf.model.base import CONFIG_FILE, WEIGHTS_FILE, EncoderParts, Generated, Mask, Seq2SeqModel
from newaconf.model.low_precision import replace_linears
from newaconf.model.padding import Encoded, padding_mask
from newaconf.model.weights import hash_weights
from newaconf.utils.errors import require, suggest
from newaconf.utils.files import StrPath, read_json

_DEFAULT_LANGUAGE = "ne"
_TASK = "transcribe"

_GENERATION_FILE = "generation_config.json"
_REQUIRED_FILES = (
    (WEIGHTS_FILE, transformers_folder.INDEX_FILE),  # Pickled weights are not accepted.
    (_GENERATION_FILE,),
    transformers_folder.EXTRACTOR_FILES,
    ("tokenizer.json", "merges.txt"),
    ("tokenizer.json", "vocab.json"),
)
# The generation settings that describe the model. The others choose a way to decode, which here is greedy,
# and transformers refuses to save those that greedy decoding would not use.
_KEPT_SETTINGS = re.compile(
    r".*(_token_id|_to_id|suppress_tokens)|language|forced_decoder_ids|is_multilingual"
    r"|alignment_heads|max_initial_timestamp_index"
)


class Whisper(Seq2SeqModel):
    """A `WhisperForConditionalGeneration` and its `WhisperProcessor`.

    `language` is a code or an English name. The default is the one that `network` records, or else Nepali.
    """

    NAME = "Whisper"
    takes_paragraphs = True

    def __init__(self, network: Any, processor: Any, language: str | None = None) -> None:
        super().__init__()
        self.network = network
        self.processor = processor
        network.get_encoder().embed_positions.requires_grad_(False)  # Loading unfreezes these sinusoids.

        generation = network.generation_config
        language = language or _recorded_language(generation) or _DEFAULT_LANGUAGE
        self.language = _language_code(language, generation.lang_to_id)
        self.prompt: list[int] = [
            generation.decoder_start_token_id,
            generation.lang_to_id[f"<|{self.language}|>"],
            generation.task_to_id[_TASK],
            generation.no_timestamps_token_id,
        ]
        self.end_of_text: int = processor.tokenizer.eos_token_id
        # These are saved, so that plain transformers uses the same prompt and the same limit.
        generation.language, generation.task, generation.return_timestamps = self.language, _TASK, False
        generation.forced_decoder_ids, generation.max_length = None, self.max_label_length
        replace_linears(network.get_encoder().layers)

    # Transcribing

    @property
    def heads(self) -> list[str]:
        return ["whisper"]

    @property
    def sample_rate(self) -> int:
        return self.processor.feature_extractor.sampling_rate

    @property
    def max_seconds(self) -> int:
        """The length of the window. Every clip is padded to it, and costs as much."""
        return self.processor.feature_extractor.chunk_length

    @property
    def max_label_length(self) -> int:
        """The most tokens in a label or an output, counting the prompt and the end of text."""
        return self.network.config.max_target_positions

    def encode(self, audio: Tensor, lengths: Tensor, mask: Mask | None = None) -> Encoded:
        """Each clip gets the whole window's frames, and `mask` is not used."""
        clips = [row[:length] for row, length in zip(audio.numpy(force=True), lengths.tolist(), strict=True)]
        frames = self.network.get_encoder()(self._features(clips)).last_hidden_state
        return Encoded(frames, torch.full_like(lengths, frames.shape[1]), frames)

    def encode_clip(self, clip: Tensor, layer: int | None = None) -> Tensor:
        """The frames of the silence that fills the window are left out."""
        features = self._features([clip.numpy(force=True)])
        encoded = self.network.get_encoder()(features, output_hidden_states=layer is not None)
        (frames,) = encoded.last_hidden_state if layer is None else encoded.hidden_states[layer]
        return frames[: math.ceil(len(clip) * len(frames) / self.processor.feature_extractor.n_samples)]

    def _features(self, clips: list[np.ndarray]) -> Tensor:
        """From clips, each [samples], to the log-mels of whole windows: [batch, mels, frames]."""
        extractor = self.processor.feature_extractor
        # The extractor would cut a longer clip without saying so.
        require(max(map(len, clips)) <= extractor.n_samples, f"A clip is over {self.max_seconds} s long.")
        with torch.autocast(self.device.type, enabled=False):
            features = extractor(
                clips, sampling_rate=self.sample_rate, return_tensors="pt", device=str(self.device)
            ).input_features
        return features.to(self.device)

    def generate(self, encoded: Encoded) -> list[Generated]:
        """Decode greedily, and drop each clip from the batch as it ends.

        transformers' `generate` gives the same tokens, but runs the whole batch until the last clip ends,
        and a clip that repeats itself does not end before the limit.
        """
        from transformers import DynamicCache, EncoderDecoderCache

        generation, frames = self.network.generation_config, encoded.frames
        suppressed = self._token_mask(generation.suppress_tokens)
        suppressed_first = suppressed | self._token_mask(generation.begin_suppress_tokens)
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        outputs: list[list[int]] = [[] for _ in frames]
        unfinished = list(range(len(frames)))  # The clip in each row of the batch.
        tokens = torch.tensor([self.prompt] * len(frames), device=self.device)

        for step in range(self.max_label_length - len(self.prompt)):
            logits = self._logits(tokens, frames, cache)[:, -1]
            logits = logits.masked_fill(suppressed if step else suppressed_first, -math.inf)
            tokens = logits.argmax(1, keepdim=True)
            continuing = []
            for row, token in enumerate(tokens[:, 0].tolist()):
                if token != self.end_of_text:
                    outputs[unfinished[row]].append(token)
                    continuing.append(row)
            if len(continuing) < len(unfinished):
                unfinished = [unfinished[row] for row in continuing]
                if not unfinished:
                    break
                rows = torch.tensor(continuing, device=self.device)
                tokens, frames = tokens[rows], frames[rows]
                cache.batch_select_indices(rows)
        return [Generated(self._text(output), clip in unfinished) for clip, output in enumerate(outputs)]

    def _token_mask(self, tokens: list[int] | None) -> Tensor:
        """A mask [vocabulary] that is true at `tokens`. Those beyond the vocabulary are ignored."""
        vocabulary = torch.arange(self.network.config.vocab_size, device=self.device)
        return torch.isin(vocabulary, vocabulary.new_tensor(tokens or []))

    def _logits(self, tokens: Tensor, frames: Tensor, cache: Any = None) -> Tensor:
        """Float32 logits [batch, tokens, vocabulary] for what follows each of `tokens` [batch, tokens].

        A `cache` holds the tokens before these, and is brought up to date.
        """
        # The arguments are positional, because transformers has renamed the cache's keyword.
        decoded = self.network.get_decoder()(tokens, None, frames, cache, use_cache=cache is not None)
        return self.network.proj_out(decoded.last_hidden_state).float()

    def _text(self, tokens: list[int]) -> str:
        """The text, on one line. Tokens are runs of bytes, and bytes that make no character are left out."""
        text = self.processor.tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return " ".join(text.replace("\N{REPLACEMENT CHARACTER}", "").split())

    # Training

    @classmethod
    def preset(cls, device: torch.device) -> str:
        return "whisper"

    @property
    def parts(self) -> EncoderParts:
        encoder = self.network.get_encoder()
        return EncoderParts([encoder.conv1, encoder.conv2], list(encoder.layers), self.network.config.d_model)

    def set_dropout(self, probability: float) -> None:
        """Act as if loaded with `dropout=probability`. Each layer keeps its own copy of that setting."""
        for stack in (self.network.get_encoder(), self.network.get_decoder()):
            for module in (stack, *stack.layers):
                module.dropout = probability

    def shorten_window(self, seconds: int) -> None:
        """Keep only the encoder's first positions, so that short clips carry less padding."""
        window = self.max_seconds
        require(1 <= seconds <= window, f"This Whisper's window can be 1 to {window} s, not {seconds}.")
        encoder, extractor = self.network.get_encoder(), self.processor.feature_extractor
        positions = encoder.max_source_positions * seconds // window
        kept = encoder.embed_positions.weight[:positions].clone()
        encoder.embed_positions = nn.Embedding.from_pretrained(kept)
        self.network.config.max_source_positions = encoder.max_source_positions = positions
        extractor.chunk_length = seconds
        extractor.n_samples = seconds * self.sample_rate
        extractor.nb_max_frames = extractor.n_samples // extractor.hop_length

    def labels(self, text: str) -> list[int]:
        """The prompt, the text's tokens and the end of text, even if they exceed `max_label_length`."""
        tokens = self.processor.tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        return [*self.prompt, *tokens, self.end_of_text]

    def loss(self, audio: Tensor, lengths: Tensor, labels: Tensor, label_lengths: Tensor) -> Tensor:
        """Cross-entropy summed over `labels` [batch, tokens]. Each one's first token is given, not scored."""
        logits = self._logits(labels[:, :-1], self(audio, lengths).frames)
        targets = labels.masked_fill(padding_mask(label_lengths, labels.shape[1]), -1)[:, 1:]
        return functional.cross_entropy(
            logits.flatten(0, 1), targets.flatten(), ignore_index=-1, reduction="sum"
        )

    # Loading and saving

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") == "whisper"

    @classmethod
    def hub_files(cls, available: Sequence[str], language: str | None) -> Sequence[str]:
        """A repository also holds the same weights as pickles and for other frameworks. Those are left."""
        return "*.json", "merges.txt", WEIGHTS_FILE, "model-*.safetensors"

    @classmethod
    def load(cls, folder: StrPath, language: str | None = None) -> Self:
        folder = Path(folder)
        transformers_folder.require_files(folder, _REQUIRED_FILES)
        generation = read_json(folder / _GENERATION_FILE)
        require(
            generation.get("is_multilingual") is not False,
            f"{folder} is an English-only Whisper. Use a multilingual one, such as openai/whisper-small.",
        )
        transformers_folder.check_settings(folder)
        with transformers_folder.loading_from(folder):
            from transformers import WhisperProcessor

            with transformers_folder.processor_copy(folder) as copy:
                processor = WhisperProcessor.from_pretrained(copy, trust_remote_code=False)
            network = _load_whisper_network(folder, generation)
        _check_parts_agree(network, processor, folder)
        return cls(network, processor, language).eval()

    def files(self) -> dict[str, bytes]:
        # The extractor also gets a file of its own, which is where other tools look for it.
        return transformers_folder.saved_files(self.network, self.processor, self.processor.feature_extractor)

    def untrained_copy(self) -> nn.Module:
        return transformers_folder.untrained_network(self.network)

    def fingerprint(self) -> str:
        return hash_weights(self.state_dict(), str(self.prompt).encode())


def _load_whisper_network(folder: Path, generation: Mapping[str, Any]) -> Any:
    from transformers import GenerationConfig, WhisperForConditionalGeneration

    values, weights = read_json(folder / CONFIG_FILE), transformers_folder.read_folder_weights(folder)
    kept = {key: value for key, value in generation.items() if _KEPT_SETTINGS.fullmatch(key)}
    network, report = transformers_folder.load_network(
        WhisperForConditionalGeneration, values, weights, folder, generation_config=GenerationConfig(**kept)
    )
    transformers_folder.check_report(network, report, folder)
    return network


def _check_parts_agree(network: Any, processor: Any, folder: Path) -> None:
    """Refuse generation settings, a tokenizer or a feature extractor that belong to another Whisper."""
    config, generation, extractor = network.config, network.generation_config, processor.feature_extractor
    advice = "Copy it from the Whisper that this one was trained from."
    for key in ("lang_to_id", "task_to_id", "no_timestamps_token_id", "decoder_start_token_id"):
        require(bool(getattr(generation, key, None)), f"{folder / _GENERATION_FILE} has no '{key}'. {advice}")
    _check_token_ids(generation, config.vocab_size, folder / _GENERATION_FILE)
    require(
        processor.tokenizer.convert_tokens_to_ids("<|notimestamps|>") == generation.no_timestamps_token_id,
        f"The tokenizer in {folder} is not this model's. {advice}",
    )
    require(
        extractor.feature_size == config.num_mel_bins
        and extractor.nb_max_frames == 2 * config.max_source_positions,
        f"The feature extractor in {folder} is not this model's. {advice}",
    )


def _check_token_ids(generation: Any, vocabulary_size: int, path: Path) -> None:
    def check(key: str, tokens: object, end: int = vocabulary_size) -> None:
        require(
            isinstance(tokens, list) and all(type(token) is int and 0 <= token < end for token in tokens),
            f"{path}: '{key}' must hold token ids from 0 to {vocabulary_size - 1}. Copy the file again.",
        )

    check("decoder_start_token_id", [generation.decoder_start_token_id])
    for key in ("lang_to_id", "task_to_id"):
        ids = getattr(generation, key)
        check(key, list(ids.values()) if isinstance(ids, dict) else None)
    for key in ("suppress_tokens", "begin_suppress_tokens"):  # A smaller model may keep a larger one's lists.
        check(key, getattr(generation, key) or [], end=2**31)
    require(_TASK in generation.task_to_id, f"{path} has no task '{_TASK}'. Copy the file again.")


def _recorded_language(generation: Any) -> str | None:
    """The language in the generation settings. Older fine-tunes have only a token forced at position 1."""
    forced = getattr(generation, "forced_decoder_ids", None) or []
    tokens = (token for token, index in generation.lang_to_id.items() if [1, index] in forced)
    return getattr(generation, "language", None) or next(tokens, None)


def _language_code(language: str, language_tokens: Mapping[str, int]) -> str:
    """The code of a language that is given as any of `ne`, `nepali` and `<|ne|>`."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    codes = {token.strip("<|>"): token.strip("<|>") for token in language_tokens}
    codes |= {name: code for name, code in TO_LANGUAGE_CODE.items() if code in codes}
    name = str(language).lower().strip("<|>")
    require(
        name in codes,
        f"This Whisper has no language '{language}'. Give --language a related one that it has, such as "
        f"{_DEFAULT_LANGUAGE}. {suggest(name, codes)}",
    )
    return codes[name]
