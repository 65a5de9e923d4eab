"""Greedy decoding for Whisper.

transformers' `generate` gives the same tokens. But it runs the whole batch until the last clip ends, and one
clip that repeats itself does not end before the limit.
"""

import math

import torch

from newaconf.decode.transcript import Transcript
from newaconf.model.conformer import Encoded
from newaconf.model.whisper import Whisper


def decode_whisper(model: Whisper, encoded: Encoded) -> list[Transcript]:
    from transformers import DynamicCache, EncoderDecoderCache

    generation, frames = model.network.generation_config, encoded.frames
    # As masks, because the lists may name tokens that the vocabulary does not have.
    vocabulary = torch.arange(model.network.config.vocab_size, device=model.device)
    never, not_first = (
        torch.isin(vocabulary, vocabulary.new_tensor(tokens or []))
        for tokens in (generation.suppress_tokens, generation.begin_suppress_tokens)
    )
    cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
    outputs: list[list[int]] = [[] for _ in frames]
    unfinished = list(range(len(frames)))
    latest = torch.tensor([model.prompt] * len(frames), device=model.device)

    for step in range(model.max_label_length - len(model.prompt)):
        logits = model.logits(latest, frames, cache)[:, -1]
        latest = logits.masked_fill(never if step else never | not_first, -math.inf).argmax(1, keepdim=True)
        going_on = []
        for row, token in enumerate(latest[:, 0].tolist()):
            if token != model.end_of_text:
                outputs[unfinished[row]].append(token)
                going_on.append(row)
        if len(going_on) < len(unfinished):
            unfinished = [unfinished[row] for row in going_on]
            if not unfinished:
                break
            rows = torch.tensor(going_on, device=model.device)
            latest, frames = latest[rows], frames[rows]
            cache.batch_select_indices(rows)
    return [
        Transcript(model.spell(tokens), cut_short=clip in unfinished) for clip, tokens in enumerate(outputs)
    ]
