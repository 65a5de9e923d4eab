"""`analyze`, and the HTML report that it writes.

The report is one file that needs no network. Its audio is embedded, and its charts are HTML and not
pictures, so that the browser shapes all Devanagari text.
"""

import base64
import io
import logging
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from newaconf.audio import AudioError, Clip, Samples, read_audio
from newaconf.data import read_sentences, row_clip
from newaconf.formats import as_stored
from newaconf.scoring.analysis import SIGNS, AlignedUtterance, Analysis, analyze_rows
from newaconf.scoring.error_kinds import AlignedSpan, ErrorKind, normalised_words, read_function_words
from newaconf.scoring.rates import ScoredRow, read_scored_rows
from newaconf.scoring.word_alignment import TokenPair
from newaconf.text import split_aksharas
from newaconf.utils.errors import UserError
from newaconf.utils.files import StrPath, check_writable, write_atomically
from newaconf.utils.progress import read_ahead, track

logger = logging.getLogger(__name__)

# The most of each that a report shows, so that its size does not grow with the test set.
LIMITS = {"utterances": 200, "spans": 150, "failures": 50, "speakers": 50, "confusions": 15, "examples": 5}
_MAX_PLAYED_SECONDS = 120  # Of one clip.
MAX_TOTAL_SECONDS = 15 * 60

_MP3_SAMPLE_RATE = 16_000
_MP3_BIT_RATE = 32_000
_THREADS = 4


def analyze(
    hypotheses: StrPath,
    output: StrPath | None = None,
    *,
    train: StrPath | None = None,
    audio_dir: StrPath | None = None,
    function_words: StrPath | None = None,
    overwrite: bool = False,
) -> Analysis:
    """Sort the errors in a file of transcripts into kinds, and write a report with charts and audio.

    The rows and the errors are those that `score` counts.

    Args:
        hypotheses: What `transcribe` wrote: JSON rows with "text" and "pred_text".
        output: The .html file to write. Without it, the analysis is only returned.
        train: The training manifest, or a text file, to tell OOV words from the rest.
        audio_dir: Where the rows' paths start, if not at the folder of `hypotheses`.
        function_words: A list of words to replace the built-in one, which is model-written.
        overwrite: Whether to replace an existing report.
    """
    if output is not None:
        if Path(output).suffix.lower() not in (".html", ".htm"):
            raise UserError(f"Cannot write a report to {output}. Name an .html file.")
        check_writable(Path(output), overwrite=overwrite)
    if audio_dir and not Path(audio_dir).is_dir():
        raise UserError(f"{audio_dir} is not a folder. Give --audio-dir the folder that holds the manifest.")
    training_words = normalised_words(read_sentences(Path(train)), train) if train else None

    rows, left_out = read_scored_rows(hypotheses)
    analysis = analyze_rows(rows, left_out, read_function_words(function_words), training_words)
    if output is not None:
        page = _render(analysis, hypotheses, audio_dir, function_words)
        write_atomically(Path(output), page, overwrite=overwrite)
    return analysis


def _find_clips(rows: Sequence[ScoredRow], own_folder: Path, audio_dir: StrPath | None) -> dict[str, Clip]:
    """Return the clip of each row that names one, by the row's `where`.

    Paths start at `audio_dir`, unless the folder of the transcripts leads to more of the audio.
    """
    rows = [row for row in rows if row.fields.get("audio_filepath")]
    paths = {str(row.fields["audio_filepath"]) for row in rows}

    def files_found(folder: Path) -> int:
        return sum(os.path.lexists(as_stored(folder, path)) for path in paths)

    folder = max(Path(audio_dir), own_folder, key=files_found) if audio_dir else own_folder
    return {row.where: row_clip(row.fields, folder, row.where) for row in rows}


# The page


def _render(
    analysis: Analysis, hypotheses: StrPath, audio_dir: StrPath | None, function_words: StrPath | None
) -> str:
    wrong = [utterance for utterance in analysis.utterances if utterance.errors and not utterance.row.error]
    shown = sorted(wrong, key=lambda utterance: -utterance.errors)[: LIMITS["utterances"]]
    clips = _find_clips([utterance.row for utterance in shown], Path(hypotheses).parent, audio_dir)
    playlist = _encode_clips(clips.values())

    without_audio = len(shown) - len(clips)
    if without_audio:
        logger.warning("%d of the utterances in the report name no audio.", without_audio)
    if playlist.unreadable:
        logger.warning(
            "%d of the clips in the report could not be read, such as %s. "
            "If their manifest is in another folder, name that with --audio-dir.",
            len(playlist.unreadable),
            next(iter(playlist.unreadable.values())),
        )

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("newaconf.scoring"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(limits=LIMITS, signs=SIGNS, marked_lines=_marked_lines)
    return environment.get_template("report.html").render(
        title=os.fspath(hypotheses),
        function_words=function_words,
        analysis=analysis,
        examples=_examples_by_kind(wrong),
        confusions=_confusions_by_edit(analysis.confusions),
        failed=[utterance.row for utterance in analysis.utterances if utterance.row.error],
        wrong=wrong,
        shown=shown,
        clips=clips,
        without_audio=without_audio,
        playlist=playlist,
        audio_minutes=MAX_TOTAL_SECONDS // 60,
    )


def _examples_by_kind(utterances: Iterable[AlignedUtterance]) -> dict[ErrorKind, Counter[TokenPair]]:
    examples: dict[ErrorKind, Counter[TokenPair]] = {kind: Counter() for kind in ErrorKind}
    for utterance in utterances:
        for span in utterance.spans:
            if span.kind:
                examples[span.kind][TokenPair(span.reference, span.hypothesis)] += 1
    return examples


def _confusions_by_edit(confusions: Counter[TokenPair]) -> dict[str, Counter[TokenPair]]:
    """Make three lists, since in one the deletions of a few common aksharas would crowd out the rest."""
    return {
        edit.title(): Counter({pair: count for pair, count in confusions.items() if pair.edit == edit})
        for edit in ("substituted", "deleted", "inserted")
    }


def _marked_lines(span: AlignedSpan) -> list[list[tuple[str, bool]]]:
    """Return the reference and the hypothesis as aksharas and spaces, each with whether it is wrong."""

    def mark(text: str, pairs: Iterable[TokenPair]) -> list[tuple[str, bool]]:
        is_wrong = (not pair.correct for pair in pairs)  # Spaces were not aligned, and so have no pair.
        return [(part, part != " " and next(is_wrong)) for part in split_aksharas(text)]

    return [
        mark(span.reference, (pair for pair in span.aksharas if pair.reference)),
        mark(span.hypothesis, (pair for pair in span.aksharas if pair.hypothesis)),
    ]


# The audio in the page


@dataclass(frozen=True)
class _Playlist:
    """A data URL for each clip that can be played, and a reason for each that could not be read.

    A clip in neither came after the playlist was full.
    """

    urls: dict[Clip, str] = field(default_factory=dict)
    unreadable: dict[Clip, str] = field(default_factory=dict)


def _encode_clips(clips: Iterable[Clip]) -> _Playlist:
    """Encode clips in order, until the next would pass `MAX_TOTAL_SECONDS`."""
    playlist, seconds = _Playlist(), 0.0
    unique = list(dict.fromkeys(clips))
    results = read_ahead(_encode, unique, _THREADS)
    for clip, encoded in zip(track(unique, "Encoding audio"), results, strict=True):
        if isinstance(encoded, AudioError):
            playlist.unreadable[clip] = str(encoded)
            continue
        url, length = encoded
        seconds += length
        if seconds > MAX_TOTAL_SECONDS:
            break
        playlist.urls[clip] = url
    return playlist


def _encode(clip: Clip) -> tuple[str, float] | AudioError:
    """Return a clip's data URL and its length in seconds, or why it cannot be read."""
    try:
        samples = read_audio(clip, _MP3_SAMPLE_RATE, _MAX_PLAYED_SECONDS)
    except AudioError as error:
        return error
    if not len(samples):  # Resampling leaves nothing of a sample or two.
        return AudioError(f"{clip}: there are no samples")
    url = "data:audio/mpeg;base64," + base64.b64encode(_to_mp3(samples)).decode()
    return url, len(samples) / _MP3_SAMPLE_RATE


def _to_mp3(samples: Samples) -> bytes:
    """Opus is smaller, but MP3 is what every browser plays."""
    import av  # It is slow to load, but then encodes nearly four times as fast as soundfile does.

    stream = io.BytesIO()
    with av.open(stream, "w", format="mp3", options={"id3v2_version": "0"}) as file:
        sound = file.add_stream("mp3", _MP3_SAMPLE_RATE, layout="mono", bit_rate=_MP3_BIT_RATE)
        frame = av.AudioFrame.from_ndarray(samples.clip(-1, 1)[None], format="fltp", layout="mono")
        frame.rate = _MP3_SAMPLE_RATE
        file.mux([*sound.encode(frame), *sound.encode(None)])
    return stream.getvalue()
