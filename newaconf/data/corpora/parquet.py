"""Parquet files as the Hugging Face Hub serves them, with the audio inside."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from newaconf.audio.read import AUDIO_SUFFIXES, Clip
from newaconf.data.corpora.columns import find_columns
from newaconf.data.corpora.entry import Entry, parse_label, parse_split
from newaconf.data.corpora.finder import AudioFinder
from newaconf.errors import UserError

_ROWS_IN_MEMORY = 32


def read_parquet(path: Path, finder: AudioFinder) -> Iterator[Entry]:
    """The entries one by one, since together their audio may not fit in memory."""
    for number, row in enumerate(_read_rows(path), 1):
        where = f"{path}:{number}"
        text = "" if row["text"] is None else row["text"]
        if not isinstance(text, str):
            raise UserError(f"{where}: the transcript is {type(text).__name__}. Store it as a string.")
        speaker, language = parse_label(row.get("speaker")), parse_label(row.get("language"))
        split = parse_split(str(row["split"]), where) if "split" in row else None
        written, data = _audio(row["audio"], where)
        if data is None:
            audio = finder.find(written, where, path.parent)
        else:
            audio = Path(_file_name(str(row.get("id") or ""), written, data))
        yield Entry(where, Clip(audio), text, speaker, split, embedded=data, language=language)


def _read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The rows, with their cells under the names of their roles."""
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False) as table:
            header = table.schema_arrow.names
            names = {role: header[position] for role, position in find_columns(header).items()}
            if not {"audio", "text"} <= names.keys():
                raise UserError(
                    f"{path} has the columns {', '.join(header)}. It needs an 'audio' and a 'sentence'."
                )
            for batch in table.iter_batches(_ROWS_IN_MEMORY, columns=list(names.values())):
                for row in batch.to_pylist():
                    yield {role: row[name] for role, name in names.items()}
    except (pyarrow.ArrowException, OSError):
        raise UserError(f"{path} is not a parquet file, or not all of one. Download it again.") from None


def _audio(cell: Any, where: str) -> tuple[str, bytes | None]:
    """The path and the bytes of an audio cell, which may hold either or both."""
    match cell:
        case {"bytes": _} | {"path": _} if "array" not in cell:
            return cell.get("path") or "", cell.get("bytes")
        case bytes():
            return "", cell
        case str() | None:
            return cell or "", None
    raise UserError(f"{where}: the audio is neither a file's bytes nor its path. Store one of those.")


def _file_name(utterance_id: str, written: str, data: bytes) -> str:
    """A name that is safe in any folder. It ends in a hash, so different audio never shares one."""
    original = PureWindowsPath(written)  # It splits at both kinds of slash.
    stem = re.sub(r"[^A-Za-z0-9_]+", "-", utterance_id or original.stem).strip("-")[:60] or "clip"
    suffix = original.suffix.lower() if original.suffix.lower() in AUDIO_SUFFIXES else ".wav"
    return f"{stem}-{hashlib.sha256(data).hexdigest()[:16]}{suffix}"
