"""A model with the options of one run of `transcribe`, and the digests by which a later run knows them."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, get_args

from newaconf.audio import Clip
from newaconf.decode import BeamSearch, Transcript
from newaconf.diarisation import Speakers
from newaconf.inference.documents import Request
from newaconf.inference.recognizer import Recognizer, as_recognizer
from newaconf.inference.search import Lm, Words, given_lm, list_words, lm_path, tuning_path
from newaconf.inference.turns import TurnSegmenter
from newaconf.model import CtcModel, Head, Precision, PrecisionSetting
from newaconf.text import Script
from newaconf.utils.errors import UserError, first_few, require
from newaconf.utils.files import StrPath, digest, file_sha256, file_stamp

logger = logging.getLogger(__name__)


class Briefing(NamedTuple):
    """What the first process tells the others. `setup` is a digest of its model and options."""

    speakers: Speakers | None
    setup: str
    recording_sizes: Mapping[Path, int | None]


@dataclass(frozen=True)
class Options:
    """How to transcribe, as the user gave it. What is None in `search_settings` is left to its default."""

    model: StrPath | Recognizer
    language: str | None
    device: str | None
    precision: PrecisionSetting
    head: Head | None
    lm: Lm
    words: Words | None
    search_settings: Mapping[str, Any]
    script: Script | None
    batch_size: int


class Transcriber:
    """A function from clips to their transcripts. It loads its model only when that is needed."""

    def __init__(self, request: Request, options: Options, speakers: Speakers | None) -> None:
        self.options, self._request, self._speakers = options, request, speakers
        self._segmenter = TurnSegmenter(speakers) if speakers else None
        self._words = None if options.words is None else list_words(options.words)
        self._words_digest = None if self._words is None else digest(sorted(set(self._words)))
        self._stamp = self._take_stamp()  # Before the model is loaded, in case it is replaced meanwhile.

    def __call__(self, clips: Sequence[Clip]) -> list[Transcript]:
        transcripts = self.recognizer.transcribe_each(
            clips,
            head=self.options.head,
            lm=False,
            search=self._search,
            speakers=self._segmenter,
            n_best=self._request.n_best,
            batch_size=self.options.batch_size,
        )
        return list(transcripts)

    @cached_property
    def recognizer(self) -> Recognizer:
        options = self.options
        return as_recognizer(
            options.model, language=options.language, device=options.device, precision=options.precision
        )

    @cached_property
    def _lm_path(self) -> Path | None:
        return lm_path(self.recognizer.model, self.options.lm)

    @cached_property
    def _search(self) -> BeamSearch | None:
        lm, head, settings = self.options.lm, self.options.head, self.options.search_settings
        if all(option is None for option in (self._lm_path, self._words, *settings.values())):
            return None
        search = self.recognizer.beam_search(lm, words=self._words, head=head, **settings)
        fused = f" and {self._lm_path.name}" if self._lm_path else ""
        logger.info("Searching with the %s head%s: %s.", search.head, fused, search.settings)
        return search

    # Ledgers store the method, so a new option may enter it only when it is given.

    def method(self, clips: Sequence[Clip]) -> str:
        """A digest of the model and all its options."""
        return self._method_in(self.recognizer.precision, clips)

    def accepts(self, method: str, clips: Sequence[Clip]) -> bool:
        """Whether a file that was written with this `method` is what this run would write.

        With "auto", any precision will do, since another machine or release may have chosen another.
        """
        is_auto = self.recognizer.precision_setting == "auto"
        precisions = get_args(Precision) if is_auto else [self.recognizer.precision]
        return any(method == self._method_in(precision, clips) for precision in precisions)

    def _method_in(self, precision: Precision, clips: Sequence[Clip]) -> str:
        speakers = [{"speakers": self._speakers.setting(clips)}] if self._speakers else []
        is_reference = precision == self.recognizer.model.reference_precision
        method = digest([*self._model_and_search, *speakers, *([] if is_reference else [precision])])
        return digest([method, self.options.script]) if self.options.script else method

    def asked_for(self, clips: Sequence[Clip]) -> str | None:
        """A stand-in for `method` that needs no model. It also changes when the model's files are copied."""
        if self._stamp is None:
            return None
        return digest([self._stamp, self._speakers and self._speakers.setting(clips)])

    def _take_stamp(self) -> str | None:
        """A digest of the options and of their files' stamps. A model that is loaded already has none."""
        options, request = self.options, self._request
        if isinstance(options.model, Recognizer):
            return None
        files = [Path(options.model), *sorted(Path(options.model).glob("[!.]*"))]
        if lm := given_lm(options.lm):
            files += [lm, tuning_path(lm)]
        stamps = [file_stamp(path) for path in files if path.is_file()]
        chosen = replace(options, model=str(options.model), lm=options.lm is False, words=self._words_digest)
        return digest([stamps, repr(chosen), request.timestamps, request.n_best])

    @cached_property
    def _model_and_search(self) -> list[object]:
        model, search, request, lm = self.recognizer.model, self._search, self._request, self._lm_path
        pieces = model.tokenizer.pieces if isinstance(model, CtcModel) else None
        searched_with = search and (search.head, repr(search.settings), *search.entries)
        options = request.format, request.timestamps, request.n_best, searched_with
        lm_hash = file_sha256(lm) if lm else None
        return [model.fingerprint(), pieces, self.options.head or model.default_head, lm_hash, options]

    # Several processes

    def briefing(self, clips: Iterable[Clip]) -> Briefing:
        paths = dict.fromkeys(clip.path for clip in clips)
        return Briefing(self._speakers, self._setup(), {path: _size(path) for path in paths})

    def _setup(self) -> str:
        return digest([self._model_and_search, self.options.precision])

    @classmethod
    def like_the_first(cls, request: Request, options: Options, briefing: Briefing) -> "Transcriber":
        """The transcriber of another process, once it is known to give what the first one's does."""
        # A process without the recordings would fail each clip at once, and so take nearly all the parts.
        if differing := [str(path) for path, size in briefing.recording_sizes.items() if _size(path) != size]:
            raise UserError(
                f"Another process finds these missing, or of another size: {first_few(differing)}. "
                "Give every machine the same recordings under the same paths, and let any copying finish."
            )
        transcriber = cls(request, options, briefing.speakers)
        require(
            transcriber._setup() == briefing.setup,
            "The processes differ in their model, language model or options. Give every machine the same.",
        )
        return transcriber


def _size(path: Path) -> int | None:
    with suppress(OSError, ValueError):  # Its clips fail.
        return path.stat().st_size
    return None
