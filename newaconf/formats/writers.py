"""The table of the formats in which `transcribe` writes one recording."""

from collections.abc import Callable
from typing import NamedTuple

from newaconf.audio import Clip, measure_seconds
from newaconf.formats.elan import to_eaf
from newaconf.formats.rttm import to_rttm
from newaconf.formats.segments import Draft
from newaconf.formats.subtitles import to_srt, to_vtt
from newaconf.formats.textgrid import to_textgrid


class Writer(NamedTuple):
    """The suffix of a format's files, and a function that gives the text of one."""

    suffix: str
    write: Callable[[Draft], str]


def _write_textgrid(draft: Draft) -> str:
    seconds = measure_seconds(Clip(draft.recording)) if draft.recording else draft.seconds
    return to_textgrid(draft.segments, seconds, draft.channel)


# These two formats list clips, of any number of recordings, and `inference` writes them itself.
LIST_SUFFIXES = {"text": ".txt", "jsonl": ".jsonl"}

# Each key is a value of `transcribe --format`.
WRITERS = {
    "srt": Writer(".srt", lambda draft: to_srt(draft.segments)),
    "vtt": Writer(".vtt", lambda draft: to_vtt(draft.segments)),
    "eaf": Writer(".eaf", lambda draft: to_eaf(draft.segments, draft.recording, draft.folder, draft.channel)),
    "textgrid": Writer(".TextGrid", _write_textgrid),
    "rttm": Writer(".rttm", lambda draft: to_rttm(draft.segments, draft.recording, draft.channel)),
}


def format_names() -> list[str]:
    return [*LIST_SUFFIXES, *WRITERS]
