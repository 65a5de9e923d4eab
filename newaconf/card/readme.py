"""A model card in the Hub's form: a README.md with YAML metadata, and below it any notes of the user's."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml

from newaconf.card.facts import LICENSE, Card, Score
from newaconf.utils.errors import UserError
from newaconf.utils.files import digest, read_text
from newaconf.utils.settings import MAX_YAML_BYTES, parse_yaml
from newaconf.utils.tables import markdown_table

_TASK = "automatic-speech-recognition"
_MARKER = "<!-- newaconf wrote the card above, with checksum {}. Notes below this line are always kept. -->"
_MARKER_LINE = re.compile(_MARKER.format(r"(\w+)") + r"\n?")
_FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---", re.DOTALL)


class Readme(NamedTuple):
    """The `card` that newaconf wrote, its `checksum` at that time, and the `notes` that a user has added."""

    card: str
    checksum: str
    notes: str = ""

    @classmethod
    def read(cls, path: Path | None) -> Self | None:
        """Return None unless the file began as one of newaconf's cards."""
        parts = _MARKER_LINE.split(_text_if_any(path), maxsplit=1)
        return cls(*parts) if len(parts) == len(cls._fields) else None

    @property
    def is_edited(self) -> bool:
        """Whether the card itself was changed, and not only the notes."""
        return digest(self.card) != self.checksum

    def __str__(self) -> str:
        return f"{self.card}{_MARKER.format(self.checksum)}\n{self.notes}"


def license_in(path: Path) -> str | None:
    """The licence in the metadata of anyone's model card, if it names one."""
    with suppress(UserError):
        front = _FRONT_MATTER.match(_text_if_any(path))
        match front and parse_yaml(front[1], path):
            case {"license": str(name) | [str(name)]} if re.fullmatch(LICENSE, name):
                return name
    return None


def _text_if_any(path: Path | None) -> str:
    with suppress(UserError):
        if path and path.is_file():
            return read_text(path, MAX_YAML_BYTES)
    return ""


def render(card: Card, family: str, parameters: int, repo: str | None = None) -> Readme:
    """The card of a model. It is never called by its folder's name, which may be a speaker's."""
    name = repo.partition("/")[2] if repo else f"{family} for speech recognition"
    paragraphs = [
        f"---\n{yaml.safe_dump(_metadata(card, name), sort_keys=False)}---",
        f"# {name}",
        f"This is a {family} with {parameters:,} parameters, made with newaconf {card.version}.",
        "\n".join(f"- {fact}" for fact in _facts(card)),
        *_usage(card, repo),
        *_scores(card),
    ]
    text = "\n\n".join(paragraphs) + "\n\n"
    return Readme(text, digest(text))


def _metadata(card: Card, name: str) -> dict[str, Any]:
    base_model, base_license = next(iter(card.based_on.items()), (None, None))
    results = [
        {
            "task": {"type": _TASK},
            "dataset": {"name": f"Held-out speech ({split})", "type": "custom", "split": split},
            "metrics": [metric for each in card.scores if each.split == split for metric in _metrics(each)],
        }
        for split in sorted({each.split for each in card.scores})
    ]
    metadata: dict[str, object] = {
        "pipeline_tag": _TASK,
        "library_name": "newaconf",
        "language": list(card.languages),
        "license": card.license,
        "base_model": base_model,
        "base_model_license": base_license,
        "model-index": results and [{"name": name, "results": results}],
    }
    return {key: value for key, value in metadata.items() if value}


def _metrics(score: Score) -> list[dict[str, Any]]:
    return [
        {"type": rate, "value": round(value, 2), "name": f"{rate.upper()} ({score.method})"}
        for rate, value in {"cer": score.cer, "wer": score.wer}.items()
        if value is not None
    ]


def _facts(card: Card) -> list[str]:
    bases = [
        f"Based on [{base}](https://huggingface.co/{base}), whose licence is {license or 'not recorded'}."
        for base, license in card.based_on.items()
    ]
    return [
        f"Language: {', '.join(card.languages) or 'not stated'}.",
        f"Licence: {card.license or 'not stated'}.",
        *(bases or ["No base model is recorded."]),
    ]


def _usage(card: Card, repo: str | None) -> list[str]:
    model = repo or "MODEL"
    paragraphs = [
        "## How to run it",
        f"Install newaconf {card.version} or later, with `pip install .` in a clone of its repository."
        + ("" if repo else " `MODEL` is this folder, or its id on the Hub."),
        f"```bash\nnewaconf transcribe {model} recording.wav -o draft.eaf\n```",
        f'```python\nimport newaconf\n\nasr = newaconf.load("{model}")\n'
        'print(asr.transcribe("recording.wav").text)\n```',
    ]
    if card.lm:
        paragraphs.append(
            f"If `{card.lm.file}` is among its files, the model decodes with that language model and its "
            f"{card.lm.head} head, unless you give `--no-lm`. Otherwise it decodes greedily. "
            "A language model holds its text nearly word for word, so share it only as you would that text."
        )
    return paragraphs


def _scores(card: Card) -> list[str]:
    if not card.scores:
        return []
    rows = [
        [
            each.split,
            each.method,
            *("-" if rate is None else f"{rate:.2f}" for rate in (each.cer, each.wer)),
            each.clips or "-",
        ]
        for each in card.scores
    ]
    return [
        "## Scores",
        "These are character and word error rates in percent, on raw text. Clips that newaconf trained the "
        "model on are left out. Choices such as the best epoch are made on dev, so test is the fairer guide.",
        markdown_table(["Split", "Decoding", "CER", "WER", "Clips"], rows, left_columns=2),
    ]
