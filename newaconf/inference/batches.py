"""Encoding any amount of audio in bounded memory: a pool at a time, in batches of similar length."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch

from newaconf.audio import AudioError
from newaconf.audio.segmentation import Window
from newaconf.data import sorted_batches
from newaconf.inference.cores import map_on_cores
from newaconf.inference.sources import Audio, AudioSegment, EndOfClip, speech_segments, uncut_segments
from newaconf.model import (
    AcousticModel,
    Encoded,
    Precision,
    encode_in,
    exact_float32,
    forget_outdated,
    runs_packed,
)
from newaconf.utils.errors import require
from newaconf.utils.progress import progress_bar

Result = TypeVar("Result")
Pool = list[AudioSegment | EndOfClip]

POOL_SECONDS = 1800.0  # This much audio is held, sorted by length and searched at a time.
_POOL_ITEMS = 8192  # Clips that are silent or that fail add no seconds.
_BATCH_SECONDS = 120.0
_CPU_BATCH_SECONDS = 30.0  # More would only overflow the caches.
_SECONDS_AT_ONCE = 480.0  # In the batches of all cores together, which bounds the memory.
NOT_FINITE = "the model's output is not finite"


def pools(stream: Iterable[AudioSegment | EndOfClip], sample_rate: int) -> Iterator[Pool]:
    """The stream in parts of about `POOL_SECONDS`. Each part is emptied when the next is asked for."""
    pool: Pool = []
    samples = 0
    for item in stream:
        pool.append(item)
        samples += len(item.samples) if isinstance(item, AudioSegment) else 0
        if samples >= POOL_SECONDS * sample_rate or len(pool) == _POOL_ITEMS:
            yield pool
            pool.clear()
            samples = 0
    yield pool


def map_encoded(
    model: AcousticModel,
    clips: Iterable[Audio],
    function: Callable[[Encoded], Sequence[Result]],
    array_rate: int | None = None,
    batch_size: int = 32,
    count: int | None = None,
    precision: Precision | None = None,
) -> Iterator[Result | AudioError]:
    """For each uncut clip, in order, its result or its error. `count` is the number of clips, if known.

    `function` gives a result for each row of an encoded batch. This is for work that needs no transcript.
    """
    with progress_bar("Encoding", count) as advance:
        for pool in pools(uncut_segments(model, clips, array_rate), model.sample_rate):
            results = map_pool(model, pool, function, batch_size, advance, precision)
            for position, item in enumerate(pool):
                if isinstance(item, AudioSegment):
                    yield results.get(position, AudioError(NOT_FINITE))
                elif item.error:
                    yield item.error


def map_speech(
    model: AcousticModel,
    clips: Sequence[Audio],
    function: Callable[[Encoded], Sequence[Result]],
    batch_size: int = 32,
    precision: Precision | None = None,
) -> Iterator[list[tuple[Window, Result]] | AudioError]:
    """As `map_encoded`, but a clip may have any length, and gives a result for each window of its speech."""
    parts: list[tuple[Window, Result]] = []
    is_finite = True
    with progress_bar("Encoding", len(clips)) as advance:
        for pool in pools(speech_segments(model, clips, None), model.sample_rate):
            results = map_pool(model, pool, function, batch_size, advance, precision)
            for position, item in enumerate(pool):
                if not isinstance(item, AudioSegment):
                    yield item.error or (parts if is_finite else AudioError(NOT_FINITE))
                    advance(0 if parts else 1)
                    parts, is_finite = [], True
                elif position in results:
                    parts.append((item.window, results[position]))
                else:
                    is_finite = False


def map_pool(
    model: AcousticModel,
    pool: Pool,
    function: Callable[[Encoded], Sequence[Result]],
    batch_size: int,
    advance: Callable[[float], None],
    precision: Precision | None = None,
) -> dict[int, Result]:
    """The result of each segment whose output is finite, by its position in `pool`.

    `advance` moves a progress bar. The default `precision` is the model's reference one.
    """
    require(batch_size >= 1, "'batch_size' must be at least 1.")
    precision = precision or model.reference_precision
    segments = {position: item for position, item in enumerate(pool) if isinstance(item, AudioSegment)}
    seconds = {position: len(segment.samples) / model.sample_rate for position, segment in segments.items()}
    batches, cores = _plan_batches(model, precision, seconds, batch_size)
    if precision != "fp32":
        forget_outdated(model)

    @torch.no_grad()
    def results_of(batch: list[int]) -> dict[int, Result]:
        encoded = encode_in(precision, model, [torch.from_numpy(segments[each].samples) for each in batch])
        rows = encoded.frames.sum((1, 2)).isfinite().nonzero().flatten().tolist()
        if len(rows) < len(batch):
            encoded = Encoded(*(tensor[rows] for tensor in encoded))
        return dict(zip((batch[row] for row in rows), function(encoded) if rows else (), strict=True))

    results: dict[int, Result] = {}
    with inference_mode(model), map_on_cores(cores) as map_batches:
        for batch, own in zip(batches, map_batches(results_of, batches), strict=True):
            results.update(own)
            advance(sum(segments[position].share for position in batch))
    return results


def _plan_batches(
    model: AcousticModel, precision: Precision, seconds: Mapping[int, float], batch_size: int
) -> tuple[list[list[int]], int]:
    """Batches of the positions in `seconds`, and how many cores take one each. With 0, all share each."""
    positions, lengths = list(seconds), list(seconds.values())
    if runs_packed(model, precision):
        longest_batch = max([_CPU_BATCH_SECONDS, *lengths])
        cores = min(torch.get_num_threads(), math.ceil(_SECONDS_AT_ONCE / longest_batch))
        batches = _shrinking_batches(lengths, cores, batch_size)
    else:
        max_seconds = _CPU_BATCH_SECONDS if model.device.type == "cpu" else _BATCH_SECONDS
        batches, cores = sorted_batches(lengths, max_seconds, batch_size), 0
    return [[positions[index] for index in batch] for batch in batches], cores


def _shrinking_batches(seconds: Sequence[float], cores: int, batch_size: int) -> list[list[int]]:
    """Batches of indexes into `seconds` that shrink towards the end, so that all cores finish together."""
    batches: list[list[int]] = []
    left, room = sum(seconds), 0.0
    for index in sorted(range(len(seconds)), key=seconds.__getitem__, reverse=True):
        if not batches or seconds[index] > room or len(batches[-1]) == batch_size:
            batches.append([])
            room = min(_CPU_BATCH_SECONDS, left / (2 * cores - 1))
        batches[-1].append(index)
        left, room = left - seconds[index], room - seconds[index]
    return batches


@contextmanager
def inference_mode(model: AcousticModel) -> Iterator[None]:
    """No gradients, dropout or change of statistics. Afterwards each module gets its own mode back."""
    training = [module for module in model.modules() if module.training]
    if training:
        model.eval()
    try:
        with torch.no_grad(), exact_float32():
            yield
    finally:
        for module in training:
            module.training = True
