"""Speech recognition in pure PyTorch for endangered languages written in Devanagari."""

from __future__ import annotations

from typing import TYPE_CHECKING

from newaconf.errors import UserError

if TYPE_CHECKING:
    from os import PathLike

    from newaconf.recognizer import Recognizer

__version__ = "0.4.0"
__all__ = ["UserError", "load"]


def load(
    source: str | PathLike[str], *, language: str | None = None, device: str | None = None
) -> Recognizer:
    """Open a model folder, a checkpoint that `newaconf convert` reads, or a Hub id.

    `language` is needed only for a multilingual model, or to change the one that a Whisper writes.
    `device` defaults to the best at hand.
    """
    # Imported here so that `import newaconf` does not load torch.
    from newaconf.port.source import open_model
    from newaconf.recognizer import Recognizer

    return Recognizer(open_model(source, language=language), device)
