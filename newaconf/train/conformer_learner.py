"""Training a Conformer: CTC, RNN-T, or both."""

import math
from dataclasses import replace
from typing import cast

import numpy as np
from torch import Tensor
from torch.nn import functional

from newaconf.audio.read import Samples
from newaconf.decode.greedy import decode_greedily
from newaconf.model.config import Head
from newaconf.model.conformer import Encoded
from newaconf.model.network import Model
from newaconf.model.spec_augment import spec_augment
from newaconf.recognizer import Recognizer
from newaconf.train.config import TrainConfig
from newaconf.train.learner import Batch, Encoder, Learner, Targets
from newaconf.train.transducer_loss import FEWEST_FRAMES, transducer_loss


class ConformerLearner(Learner):
    model: Model

    def __init__(self, model: Model, config: TrainConfig) -> None:
        encoder = model.encoder
        stem = [encoder.subsampler, encoder.dropout]
        super().__init__(model, Encoder(stem, list(encoder.layers), model.config.encoder.width), config)

    def forward(self, batch: Batch) -> Tensor:
        model, config = self.model, self.config
        audio, lengths, targets = (tensor.to(model.device, non_blocking=True) for tensor in batch[:3])
        features, lengths = model.frontend(audio, lengths)
        frame_counts, target_lengths = model.frame_count(batch.lengths), batch.target_lengths
        encoded = model.encoder(spec_augment(features, lengths, config.spec_augment), lengths)

        def ctc(frames: Tensor) -> Tensor:
            log_probs = model.ctc_log_probs(frames).transpose(0, 1)
            return functional.ctc_loss(log_probs, targets, frame_counts, target_lengths, model.blank, "sum")

        losses = []
        if model.ctc_head:
            final, weight = ctc(encoded.frames), config.intermediate_ctc_weight
            # Under frozen layers, the intermediate loss would only pull the head towards the wrong frames.
            guides = weight and encoded.halfway.requires_grad
            losses.append(final.lerp(ctc(encoded.halfway), weight) if guides else final)
        if model.transducer:
            losses.append(
                transducer_loss(model.transducer, encoded.frames, frame_counts, targets, target_lengths)
            )
        return losses[0] if len(losses) == 1 else losses[1].lerp(losses[0], config.ctc_weight)

    def targets(self, text: str) -> Targets:
        return np.array(self.model.tokenizer.encode(text), np.int32)

    def why_unfit(self, samples: int, targets: Targets) -> str | None:
        model = self.model
        if model.transducer and not model.ctc_head:
            needed = math.ceil(len(targets) / model.transducer.config.max_symbols)
        else:  # CTC needs a frame for each piece, and one more for a blank between a piece and its repeat.
            needed = len(targets) + int(np.count_nonzero(targets[1:] == targets[:-1]))
        if model.transducer:
            needed = max(needed, FEWEST_FRAMES)
        if model.frame_count(samples) < needed:
            return f"too short for its text, which needs {needed} frames and has {model.frame_count(samples)}"
        return None

    def transcribe(self, clips: list[Samples]) -> dict[str, list[str]]:
        recognizer, heads = Recognizer(self.model, self.model.device), self.model.config.heads

        def decode(encoded: Encoded) -> list[list[str]]:
            by_head = [decode_greedily(self.model, head, encoded) for head in heads]
            return [[transcript.text for transcript in clip] for clip in zip(*by_head, strict=True)]

        heard = recognizer.map_encoded(clips, decode, recognizer.sample_rate)
        return {
            head: [texts[index] if isinstance(texts, list) else "" for texts in heard]
            for index, head in enumerate(heads)
        }

    def prefer(self, head: str) -> None:
        self.model.config = replace(self.model.config, default_head=cast(Head, head))
