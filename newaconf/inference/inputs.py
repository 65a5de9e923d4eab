"""The many kinds of audio that a program may hold, each brought to a file or an array.

Bytes and streams are copied to a temporary file. They then meet the very readers and checks that a file does,
and a long one can be read twice without being held in memory. The values of the `datasets` library are known
by their keys and methods, so it is never imported.
"""

import io
import os
import secrets
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from os import PathLike
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from newaconf.audio import AudioError, Clip, Transient, is_named_as_audio
from newaconf.data import Utterance, channel_field, is_manifest, read_manifest
from newaconf.inference.documents import STANDARD_INPUT
from newaconf.inference.sources import Array, Audio, as_clip, has_own_rate
from newaconf.utils.errors import UserError, first_few, first_line, require


class AudioDecoder(Protocol):
    """torchcodec's decoder, which `datasets` gives from its version 4."""

    def get_all_samples(self) -> Any: ...


FileContent = bytes | bytearray | memoryview | IO[bytes]
OneClip = Audio | FileContent | Mapping[str, Any] | AudioDecoder | Utterance


class Input(NamedTuple):
    """A clip's `audio`, its `name` in messages if it has no file, and the row that has `listed` it."""

    audio: Audio
    name: str
    listed: Utterance | None = None

    def utterance(self, array_rate: int | None) -> Utterance:
        """The clip with a row that describes it. It holds no samples."""
        if self.listed:
            return self.listed
        clip = as_clip(self.audio)
        if clip is None:
            clip = Clip(Path(), transient=Transient(self.name, _seconds(self.audio, array_rate)))
        row: dict[str, Any] = {"audio_filepath": str(clip.recording or STANDARD_INPUT)}
        if clip.offset or clip.duration is not None:
            row |= {"offset": clip.offset} | ({} if clip.duration is None else {"duration": clip.duration})
        return Utterance(clip, row=row | channel_field(clip))


def is_many(audio: object) -> bool:
    """Whether `audio` is a manifest or an iterable of clips. Many a single clip is iterable too."""
    if isinstance(audio, str | PathLike):
        return is_manifest(audio)
    if isinstance(audio, np.ndarray):
        return audio.dtype.kind in "OU" and audio.ndim == 1  # A table's column of paths or bytes.
    is_one = isinstance(audio, Tensor | Mapping) or has_own_rate(audio) or is_file_content(audio)
    return isinstance(audio, Iterable) and not is_one


def is_file_content(audio: object) -> bool:
    is_stream = hasattr(audio, "read") and not isinstance(audio, PathLike)
    return is_stream or isinstance(audio, bytes | bytearray | memoryview)


def list_clips(clips: Any, method: str) -> Iterable[Any]:
    """The rows of a manifest, or else the iterable itself. Here, each row of an array is a clip."""
    is_batch = isinstance(clips, Array) and clips.ndim > 1
    require(is_batch or is_many(clips), f"{method} takes a list of clips. For one clip, use transcribe.")
    return read_manifest(clips, require_text=False) if isinstance(clips, str | PathLike) else clips


def only_input(audio: OneClip, method: str) -> Audio:
    require(not is_many(audio), f"{method} takes one clip. Call it for each of them.")
    return next(each_input([audio])).audio


def each_input(clips: Iterable[Any]) -> Iterator[Input]:
    """A clip is taken only when it is asked for, and is done with before the next one is.

    So a generator may close its file, or fill its array again, while the clip waits for the model.
    """
    for number, given in enumerate(clips, 1):
        name = f"clip {number}"
        try:
            audio = _as_audio(given, name)
        except AudioError as error:
            audio = AudioError(str(error))
        if not isinstance(clips, Sequence):
            audio = _with_own_samples(audio)
        yield Input(audio, name, given if isinstance(given, Utterance) and given.row else None)


def _as_audio(given: Any, name: str) -> Audio:
    if given is None:
        raise AudioError(f"{name}: there is no audio, only None")
    if isinstance(given, Utterance):
        return given.clip
    if isinstance(given, str | PathLike) and is_manifest(given):
        raise AudioError(f"{given}: this is a manifest; give it by itself, and not in a list")
    if is_file_content(given):
        return copy_to_file(given, name)
    if isinstance(given, Mapping):
        return _from_dict(given, name)
    if hasattr(given, "get_all_samples"):
        try:
            decoded = given.get_all_samples()
        except (RuntimeError, ValueError) as error:
            raise AudioError(f"{name}: {first_line(error)}") from None
        return decoded.data.T, decoded.sample_rate
    return given


def _from_dict(value: Mapping[str, Any], name: str) -> Audio:
    """An audio value of `datasets`, decoded or not. Beside samples or bytes, its path is only a name."""
    if value.get("array") is not None and value.get("sampling_rate") is not None:
        array = value["array"] if isinstance(value["array"], Array) else np.asarray(value["array"])
        is_by_channel = array.ndim == 2 and len(array) < array.shape[1]
        return array.T if is_by_channel else array, int(value["sampling_rate"])
    if value.get("bytes") is not None:
        return copy_to_file(value["bytes"], str(value.get("path") or name))
    # A dataset's whole row may have a path too, which need not lead to its audio.
    if value and set(value) <= {"bytes", "path"}:
        return _as_audio(value.get("path"), name)
    raise UserError(
        f"Cannot transcribe a dict with the keys {first_few(list(map(repr, value)))}. It needs 'array' and "
        "'sampling_rate', or 'bytes' and 'path'. From a dataset, give row['audio'] or dataset['audio']."
    )


def copy_to_file(content: FileContent, name: str) -> Clip:
    """Bytes, or what is left of a stream, as a clip. Its file is removed when nothing refers to the clip."""
    stream = io.BytesIO(content) if isinstance(content, bytes | bytearray | memoryview) else content
    own_name = getattr(stream, "name", None)
    if isinstance(own_name, str) and not own_name.startswith("<"):  # As in <stdin>.
        name = own_name
    require(not isinstance(stream, io.TextIOBase), f"{name} is open as text. Open it with mode 'rb'.")
    # A few formats, such as GSM, have no header and are known only by their suffix.
    suffix = Path(name).suffix if is_named_as_audio(Path(name)) else ""
    path, transient = Path(tempfile.gettempdir(), f"newaconf-{secrets.token_hex(8)}{suffix}"), Transient(name)
    try:
        _create_temporary_file(path, transient)
        with path.open("wb") as copy:
            shutil.copyfileobj(stream, copy)
    except Exception as error:  # Each kind of stream has its own, such as a ZIP file's or a download's.
        raise AudioError(f"{name}: cannot copy it to {path.parent} ({first_line(error)})") from None
    if not path.stat().st_size:
        cure = "; if it has been read or written already, call seek(0)" if _has_moved(stream) else ""
        raise AudioError(f"{name}: it is empty{cure}")
    return Clip(path, transient=transient)


def _create_temporary_file(path: Path, owner: Transient) -> None:
    """Make `path` an empty file that only this user can read, and that lasts as long as `owner` does.

    On Linux, `path` is only a link to an open file that has no name. So no audio outlasts a killed process.
    """
    weakref.finalize(owner, path.unlink, missing_ok=True)
    if sys.platform == "linux":
        with suppress(OSError), ExitStack() as stack:  # Some file systems and sandboxes do not allow it.
            descriptor = stack.enter_context(tempfile.TemporaryFile(buffering=0)).fileno()
            link = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
            # A pool may hold thousands of short clips, and the program needs to open other files too.
            has_room = descriptor < os.sysconf("SC_OPEN_MAX") // 2
            if has_room and os.path.samestat(link.stat(), os.fstat(descriptor)):
                link.open("r+b").close()
                path.symlink_to(link)
                weakref.finalize(owner, stack.pop_all().close)
                return
    path.touch(0o600, exist_ok=False)


def _has_moved(stream: IO[bytes]) -> bool:
    with suppress(OSError, AttributeError):
        return stream.tell() > 0
    return False


def _with_own_samples(audio: Any) -> Audio:
    if has_own_rate(audio):
        return _with_own_samples(audio[0]), audio[1]  # type: ignore[return-value]
    if isinstance(audio, Tensor):
        return audio.detach().clone()
    return audio.copy() if isinstance(audio, np.ndarray) else audio


def _seconds(audio: Any, array_rate: int | None) -> float:
    """The length of an array, or 0 for what will fail when it is read."""
    array, rate = audio if has_own_rate(audio) else (audio, array_rate)
    return max(array.shape, default=0) / rate if isinstance(array, Array) and rate else 0.0
