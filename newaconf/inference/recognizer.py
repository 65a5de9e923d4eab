"""Audio in, transcripts out: the one inference path."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, compress
from numbers import Integral
from operator import length_hint
from pathlib import Path
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from newaconf.audio import AudioError, Clip
from newaconf.audio.segmentation import Window
from newaconf.data import overlapping_record
from newaconf.decode import BeamSearch, Decoder, GreedyDecoder, Transcript
from newaconf.diarisation import Speakers
from newaconf.formats import Turn
from newaconf.inference.batches import NOT_FINITE, inference_mode, map_encoded, map_pool, pools
from newaconf.inference.inputs import OneClip, each_input, is_many, list_clips, only_input
from newaconf.inference.saving import Source
from newaconf.inference.search import Lm, OpenSearches, Words, open_search, with_words
from newaconf.inference.sources import (
    Audio,
    AudioSegment,
    as_clip,
    read_whole,
    speech_segments,
    uncut_segments,
    without_traceback,
)
from newaconf.inference.stitching import Decoded, stitch_turns
from newaconf.inference.turns import TurnSegmenter
from newaconf.model import (
    AcousticModel,
    CtcModel,
    Encoded,
    Head,
    Precision,
    PrecisionSetting,
    choose_device,
    choose_precision,
    forget_outdated,
    use_precision,
)
from newaconf.port import open_model
from newaconf.utils.errors import require
from newaconf.utils.files import StrPath
from newaconf.utils.progress import progress_bar

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


def load(
    source: StrPath,
    *,
    language: str | None = None,
    device: str | None = None,
    precision: PrecisionSetting = "auto",
) -> "Recognizer":
    """Open a model folder, a checkpoint that `newaconf convert` reads, or a Hub id.

    `language` is needed only for a multilingual model, or to change the one that a Whisper writes.
    `device` defaults to the best at hand. `Recognizer` explains `precision`.
    """
    return Recognizer(open_model(source, language=language), device, precision)


def as_recognizer(
    model: "StrPath | Recognizer",
    *,
    language: str | None = None,
    device: str | None = None,
    precision: PrecisionSetting = "auto",
) -> "Recognizer":
    """Load `model`, unless it is loaded already. With "auto", one that is keeps its own precision."""
    if not isinstance(model, Recognizer):
        return load(model, language=language, device=device, precision=precision)
    return model if precision == "auto" else Recognizer(model.model, model.model.device, precision)


class Recognizer:
    """Transcribes clips of any length. A clip's result does not depend on the others in its batch.

    `precision` is "fp32", "int8" or "bf16"; "reference", in which training and the recipes score the model;
    or "auto", which is the quickest that is as accurate. With "auto", only transcribing takes that one, and
    `log_probs`, `encode` and `map_encoded` take the reference.
    """

    def __init__(
        self,
        model: AcousticModel,
        device: str | torch.device | None = None,
        precision: PrecisionSetting = "auto",
    ) -> None:
        self.model = model
        model.to(choose_device(device)).eval()
        self.sample_rate = model.sample_rate
        choose_precision(model, precision)  # A wrong one is refused now.
        self.precision_setting = precision
        self._searches = OpenSearches()

    @property
    def precision(self) -> Precision:
        """The precision in which it transcribes."""
        return choose_precision(self.model, self.precision_setting)

    @property
    def _scoring_precision(self) -> Precision:
        return self.model.reference_precision if self.precision_setting == "auto" else self.precision

    @overload
    def transcribe(self, audio: OneClip, sample_rate: int | None = ..., **options: Any) -> Transcript: ...

    @overload
    def transcribe(
        self, audio: Iterable[Any], sample_rate: int | None = ..., **options: Any
    ) -> list[Transcript]: ...

    def transcribe(  # type: ignore[misc]
        self,
        audio: OneClip | Iterable[Any],
        sample_rate: int | None = None,
        *,
        head: Head | None = None,
        lm: Lm = None,
        search: BeamSearch | None = None,
        speakers: int | StrPath | None = None,
        n_best: int = 0,
        batch_size: int = 32,
        words: Words | None = None,
    ) -> Transcript | list[Transcript]:
        """Transcribe one clip. Any iterable of clips, or the path of a manifest, gives a list.

        A clip is a path, a `Clip`, an audio file's bytes, a binary file object, an array with its
        `sample_rate`, an `(array, rate)` pair, or an audio value of the `datasets` library.

        A single clip that cannot be used raises `AudioError`. In a list it gets a transcript with an
        `error`, and the rest go on. `beam_search` explains `words`, and `transcribe_each` the other options.
        """
        if words is not None:  # They join the search that would be used, which then holds any language model.
            search = self._search(lm, search, head)
            search = with_words(search, words) if search else self.beam_search(False, head=head, words=words)
            lm = None
        is_list = is_many(audio)
        clips: Any = audio if is_list else [audio]
        transcripts = self.transcribe_each(
            clips,
            sample_rate,
            head=head,
            lm=lm,
            search=search,
            speakers=speakers,
            n_best=n_best,
            batch_size=batch_size,
            strict=not is_list,
        )
        results = list(transcripts)
        return results if is_list else results[0]

    def transcribe_each(
        self,
        clips: Iterable[Any] | StrPath,
        sample_rate: int | None = None,
        *,
        head: Head | None = None,
        lm: Lm = None,
        search: BeamSearch | None = None,
        speakers: int | StrPath | TurnSegmenter | None = None,
        n_best: int = 0,
        batch_size: int = 32,
        strict: bool = False,
    ) -> Iterator[Transcript]:
        """Yield the transcript of each clip, in order, without waiting for the last.

        `clips` is a manifest or any iterable, which is read about half an hour of audio ahead.
        `head` is "ctc" or "rnnt", and defaults to the model's choice. The model's own language model is used
        if it has one, and otherwise decoding is greedy. `lm` is the path of another, or False for none.
        `search` is one that `beam_search` made. With any search, a transcript can keep `n_best` hypotheses.
        `speakers` gives each segment a speaker. It is their number, "auto", "channels", or an RTTM file.
        With `strict`, a clip that cannot be used raises `AudioError`.
        """
        model, decoder = self.model, self._decoder(head, self._search(lm, search, head), n_best)
        by_speaker = speakers is not None
        if by_speaker:
            require(not n_best, "An n-best list is of a whole clip, so it cannot go with --speakers.")

        # Take the clips as they are needed, each as a file or an array.
        clips = list_clips(clips, "transcribe_each")
        count, inputs = length_hint(clips) or None, each_input(clips)
        if speakers is not None and not isinstance(speakers, TurnSegmenter):
            listed = list(inputs) if Speakers.are_listed(speakers) else []  # An RTTM is matched to them all.
            speakers = TurnSegmenter(Speakers(speakers, (as_clip(each.audio) for each in listed)))
            inputs = chain(listed, inputs)
        sources: deque[Source] = deque()  # Of the clips that are on their way. They hold no samples.

        def read_inputs() -> Iterator[Audio]:
            for each in inputs:
                sources.append(Source.before_reading(each.utterance(sample_rate), by_speaker=by_speaker))
                yield each.audio

        # Read the clips, and cut their speech into segments. An n-best list needs its clip in one piece.
        if speakers is None:
            segments = (uncut_segments if n_best else speech_segments)(model, read_inputs(), sample_rate)
        else:
            segments = speakers.segments(model, read_inputs(), sample_rate)
        parts: dict[Turn | None, list[tuple[Window, Transcript]]] = {}  # A long clip spans several pools.
        with progress_bar("Transcribing", count) as advance:
            for pool in pools(segments, model.sample_rate):
                # Encode a pool of segments in batches, and decode a hypothesis for each position in it.
                prepared = map_pool(model, pool, decoder.prepare, batch_size, advance, self.precision)
                with inference_mode(model):
                    decoded = decoder.transcripts(list(prepared.values()), n_best)
                hypotheses = dict(zip(prepared, decoded, strict=True))

                # At the end of each clip, stitch its hypotheses into a transcript.
                trained_on = _trained_on(model, [source.clip for source in sources])
                for position, item in enumerate(pool):
                    if isinstance(item, AudioSegment):
                        hypothesis = hypotheses.get(position, Transcript("", NOT_FINITE))
                        parts.setdefault(item.turn, []).append((item.window, hypothesis))
                        continue
                    source = sources.popleft()
                    transcript = self._join(parts, source.clip, item.error)
                    if transcript.error and strict:
                        raise without_traceback(item.error or AudioError(transcript.error))
                    if transcript.error:
                        logger.warning("%s", transcript.error)
                    yield replace(transcript, trained_on=source.clip in trained_on, source=source.kept())
                    advance(0 if parts else 1)  # Encoding has counted a clip that has segments.
                    parts = {}

    def beam_search(
        self,
        lm: Lm = None,
        *,
        words: Words | None = None,
        head: Head | None = None,
        beam: int | None = None,
        lm_weight: float | None = None,
        word_bonus: float | None = None,
        unseen_cost: float | None = None,
        blank_penalty: float | None = None,
    ) -> BeamSearch:
        """A search for `transcribe`, fused with the model's own language model if it has one.

        `lm` is an ARPA file or a KenLM binary to take its place, or False for none.
        It favours `words`, which is a list of words and names, or the path of a word list or a lexicon.
        A setting that is left out is what `newaconf tune` chose, or else the default.
        """
        purpose = "A beam search, with or without a language model," if words is None else "A word list"
        model = self.model.as_a(CtcModel, purpose)
        self._check_head(head)
        weights = {
            "lm_weight": lm_weight,
            "word_bonus": word_bonus,
            "unseen_cost": unseen_cost,
            "blank_penalty": blank_penalty,
        }
        search = open_search(model, lm, head, beam=beam, **weights)
        return search if words is None else with_words(search, words)

    def log_probs(self, audio: OneClip, sample_rate: int | None = None) -> Tensor:
        """The CTC head's output for one clip: a CPU tensor [frames, pieces + 1], blank last."""
        model = self.model.as_a(CtcModel, "log_probs")

        def of_only_clip(encoded: Encoded) -> list[Tensor]:
            return [model.log_probs(encoded.frames[0, : int(encoded.lengths[0])]).cpu()]

        clips = [only_input(audio, "log_probs")]
        (result,) = map_encoded(model, clips, of_only_clip, sample_rate, 1, 1, self._scoring_precision)
        if isinstance(result, AudioError):
            raise without_traceback(result)
        return result

    def encode(self, audio: OneClip, sample_rate: int | None = None, *, layer: int | None = None) -> Tensor:
        """The encoder's output for one clip of up to `model.max_seconds`: a CPU tensor [frames, width].

        By default it is what the heads read. `layer` counts as transformers' `hidden_states` do: 0 is the
        input to the first layer, 1 is that layer's output, and -1 is the last one's.
        """
        model, precision = self.model, self._scoring_precision
        if layer is not None:
            last = len(model.parts.layers)
            is_known = isinstance(layer, Integral) and -last - 1 <= layer <= last
            require(is_known, f"This {model.NAME}'s layers are numbered 0 to {last}, so it has no {layer!r}.")
            layer %= last + 1
        samples = read_whole(model, only_input(audio, "encode"), sample_rate)
        if precision != "fp32":
            forget_outdated(model)
        with inference_mode(model), use_precision(precision):
            frames = model.encode_clip(torch.from_numpy(samples), layer)
        if not frames.isfinite().all():
            raise AudioError(NOT_FINITE)
        return frames.to("cpu", torch.float32, copy=True)  # A view would keep all of a Whisper's window.

    def map_encoded(
        self,
        clips: Iterable[Any] | StrPath,
        function: Callable[[Encoded], Sequence[Result]],
        sample_rate: int | None = None,
        batch_size: int = 32,
    ) -> list[Result | AudioError]:
        """For each uncut clip, what `function` gives for its row of an encoded batch, or else its error."""
        model, precision = self.model, self._scoring_precision
        clips = list_clips(clips, "map_encoded")
        audio, count = (each.audio for each in each_input(clips)), length_hint(clips) or None
        results = list(map_encoded(model, audio, function, sample_rate, batch_size, count, precision))
        for result in results:
            if isinstance(result, AudioError):
                logger.warning("%s", result)
        return results

    def save(self, folder: StrPath, *, overwrite: bool = False) -> Path:
        """Write a model folder that stands alone, with the card and any language model, and return it."""
        self.model.save(folder, overwrite=overwrite)
        return Path(folder)

    def _search(self, lm: Lm, search: BeamSearch | None, head: Head | None) -> BeamSearch | None:
        require(not (search and lm), "A search has its own language model. Give `lm` to `beam_search`.")
        self._check_head(head)
        return search or self._searches.get(self.model, lm, head)

    def _decoder(self, head: Head | None, search: BeamSearch | None, n_best: int) -> Decoder[Any]:
        if search is None:
            require(not n_best, "An n-best list needs a beam search. Give --beam or --lm.")
            return GreedyDecoder(self.model, head or self.model.default_head)
        require(search.model is self.model, "That search was made for another model.")
        require(head in (None, search.head), f"That search was made for the {search.head} head.")
        return search

    def _check_head(self, head: Head | None) -> None:
        self.model.require_trained()
        if head is not None:
            heads = self.model.as_a(CtcModel, "Choosing a head").heads
            require(head in heads, f"This model has no '{head}' head, only {' and '.join(heads)}.")

    def _join(self, parts: Mapping[Turn | None, Decoded], clip: Clip, error: AudioError | None) -> Transcript:
        """One clip's transcript, from those of its segments. If any of them failed, the clip has failed."""
        errors = [part.error for own in parts.values() for _, part in own if part.error]
        if errors or error:
            return Transcript("", errors[0] if errors else str(error))
        transcript = stitch_turns(parts, clip.offset)
        name = str(clip)  # A log's record would keep the clip, and so its temporary file.
        if not parts:
            logger.warning("%s: no speech was found", name)
        if transcript.cut_short:
            logger.warning(
                "%s: cut short at Whisper's limit of tokens; unless the text repeats itself, split the clip",
                name,
            )
        if transcript.confidence is None and isinstance(self.model, CtcModel):
            return replace(transcript, confidence=0.0)
        return transcript


def _trained_on(model: AcousticModel, clips: Sequence[Clip]) -> set[Clip]:
    """The clips that share speech with the model's training data."""
    return set(compress(clips, overlapping_record(clips, model.trained_on)))
