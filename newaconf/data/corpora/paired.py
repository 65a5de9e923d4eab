"""Clips with a `.lab` or `.txt` file beside each, by speaker, as the Montreal Forced Aligner takes them."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from newaconf.audio import Clip, is_named_as_audio
from newaconf.data.corpora.entry import CorpusEntry, split_named_by
from newaconf.formats import files_under, fold_name, shared_prefix_length, wav_first
from newaconf.utils.files import numbered_lines

_SUFFIXES = (".lab", ".txt")
_NOT_A_SPEAKER = re.compile(r"audios?|clips?|corpus|data|flacs?|mp3s?|recordings?|sounds?|speakers?|wavs?")
_TIMED_LABEL = re.compile(r"\s*[\d.,]+\s+[\d.,]+(\s|$)", re.ASCII)  # As HTK and Audacity write them.

# Text files, by their folders and their folded names.
_TextFiles = dict[tuple[Path, str], Path]


def has_pairs(files: Sequence[Path]) -> bool:
    texts = _text_files(files)
    return bool(texts) and any(_transcript_of(file, texts) for file in files if is_named_as_audio(file))


def read_paired(clips: Sequence[Path], root: Path, language: str | None) -> dict[Path, list[CorpusEntry]]:
    """Return the entry of each clip, also of one with no transcript. A clip in two formats is read once."""
    texts = _text_files(files_under(root))
    pairs: dict[Path, Path] = {}
    for clip in sorted(clips, key=wav_first):
        pairs.setdefault(_transcript_of(clip, texts) or clip, clip)
    speakers = _speakers(clips, root, language)
    entries = {}
    for transcript, clip in sorted(pairs.items()):
        missing = f"there is no {clip.stem}.lab or {clip.stem}.txt beside it"
        text, error = ("", missing) if transcript == clip else _read_transcript(transcript)
        entries[clip] = [CorpusEntry(str(transcript), Clip(clip), text, speakers[clip], error=error)]
    return entries


def _read_transcript(path: Path) -> tuple[str, str | None]:
    """Return the text as one line, and why it cannot be used, if it cannot."""
    lines = [line for _, line in numbered_lines(path)]
    is_timed = lines and all(map(_TIMED_LABEL.match, lines)) and (len(lines) > 1 or "\t" in lines[0])
    error = "it holds labels with times, and not a transcript" if is_timed else None
    return " ".join(map(str.strip, lines)), error


def _text_files(files: Iterable[Path]) -> _TextFiles:
    return {(file.parent, fold_name(file.name)): file for file in files if file.suffix.lower() in _SUFFIXES}


def _transcript_of(clip: Path, texts: _TextFiles) -> Path | None:
    names = (fold_name(name + suffix) for suffix in _SUFFIXES for name in (clip.name, clip.stem))
    return next((texts[clip.parent, name] for name in names if (clip.parent, name) in texts), None)


def _speakers(clips: Sequence[Path], root: Path, language: str | None) -> dict[Path, str | None]:
    """Take each clip's top folder as its speaker.

    Folders that are named for a split, the language or a kind of file do not count, nor does one that holds
    all of the speakers' folders.
    """

    def is_name(folder: str) -> bool:
        is_split = folder.isalpha() and split_named_by(folder)
        is_language = folder.lower() == (language or "").lower()
        return not (is_split or is_language or _NOT_A_SPEAKER.fullmatch(folder.lower()))

    folders = {clip: list(filter(is_name, clip.relative_to(root).parent.parts)) for clip in clips}
    depth = shared_prefix_length(names[:-1] for names in folders.values())
    return {clip: names[depth] if names else None for clip, names in folders.items()}
