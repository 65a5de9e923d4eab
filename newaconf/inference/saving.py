"""`Transcript.save` and `Transcript.to_text`, through the documents and the ledger that the command uses."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from newaconf.audio import AudioError, Clip, is_recording
from newaconf.data import Utterance
from newaconf.decode import Transcript
from newaconf.inference.documents import Document, Request, clip_document
from newaconf.inference.ledger import IfExists, Ledger, Origin
from newaconf.utils.errors import require
from newaconf.utils.files import AlreadyExists, StrPath, check_writable, digest, file_stamp

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """What a transcript was made from, whether its speakers were told apart, and its file's `stamp` then."""

    utterance: Utterance
    by_speaker: bool
    stamp: object

    @classmethod
    def before_reading(cls, utterance: Utterance, *, by_speaker: bool) -> "Source":
        return cls(utterance, by_speaker, _stamp(utterance.clip))

    @property
    def clip(self) -> Clip:
        return self.utterance.clip

    def kept(self) -> "Source":
        """A source that lets go of any temporary file, and that outlasts a change of the working folder."""
        if self.clip.transient:
            clip = replace(self.clip, path=Path(), transient=replace(self.clip.transient))
        else:
            clip = replace(self.clip, path=self.clip.path.absolute())
        return replace(self, utterance=replace(self.utterance, clip=clip))

    def to_text(self, transcript: Transcript, format: str, timestamps: bool) -> str:
        return self._render(transcript, self._request(None, format, timestamps))[1]

    def save(
        self, transcript: Transcript, path: StrPath, format: str | None, timestamps: bool, overwrite: bool
    ) -> None:
        request, file = self._request(path, format, timestamps), Path(path)
        require(request.output and not request.to_folder, f"'{path}' is a folder. Name a file, as in a.eaf.")
        require(not is_recording(file), f"{file} is a name for audio. Give another.")
        check_writable(file, overwrite=True)
        document, content = self._render(transcript, request)
        # The command knows its own result by the model and the options, and here the transcript stands in.
        method = digest([transcript.to_dict(), request.format, request.timestamps])
        # If the recording has changed since, the command must not take this for a draft of the new one.
        origin = document.origins[0] if _stamp(self.clip) == self.stamp else Origin([], self.stamp)
        ledger = Ledger()
        if file.exists() and not overwrite:
            entry, _ = ledger.find(file)
            if not (entry and entry.method == method and origin.matches(entry)):
                cure = "Write somewhere else, or give overwrite=True, which saves any edits"
                raise AlreadyExists(f"{file} already exists. {cure}.")
            logger.info("Nothing is new, so %s stays as it is.", file)
            return
        if_exists: IfExists = "back up if edited" if overwrite else "keep"
        faults = bool(transcript.error) + transcript.cut_short
        ledger.write(file, content, origin, method, None, faults, if_exists)

    def _request(self, output: StrPath | None, format: str | None, timestamps: bool) -> Request:
        return Request([], output, format, timestamps, 0, (), None, "auto" if self.by_speaker else None)

    def _render(self, transcript: Transcript, request: Request) -> tuple[Document, str]:
        """Only JSON Lines has a place for an error."""
        if transcript.error and request.format != "jsonl":
            raise AudioError(f"There is nothing to write, since the clip failed: {transcript.error}")
        document = clip_document(request, self.utterance)
        return document, document.render([transcript]) or ""


def _stamp(clip: Clip) -> object:
    with suppress(OSError, ValueError):  # The clip fails, or its file is gone.
        return clip.recording and file_stamp(clip.recording)
    return None
