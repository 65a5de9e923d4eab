"""What each stage of a recipe was made from, so that no run builds on stale output.

A stage is one of the numbered steps of `recipes/pipeline.sh`, or an experiment of `recipes/experiments.sh`.
When it finishes, hashes of its inputs go into `stages/NAME.json`. It is stale once they no longer match.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from newaconf.audio import AUDIO_SUFFIXES
from newaconf.card import CARD_FILE, CARD_FILES
from newaconf.data import check_prepare_finished, fingerprint, is_manifest, read_manifest
from newaconf.experiments.old_records import upgrade_records
from newaconf.utils.errors import UserError
from newaconf.utils.files import file_sha256, read_json, to_json, write_atomically

RESULTS_FILE = "RESULTS.md"


@dataclass(frozen=True)
class StageRecord:
    """The content of `stages/NAME.json`. Paths start at the experiment folder, so that it can move."""

    finished: bool
    # The hash of each input, or None for one that did not exist.
    inputs: dict[str, str | None] = field(default_factory=dict)
    # The value of each option, or the hash of the file or folder that it named.
    options: dict[str, str] = field(default_factory=dict)
    # The absolute paths of those files and folders.
    option_paths: dict[str, str] = field(default_factory=dict)
    output: str | None = None
    output_hash: str | None = None
    format_version: int = 2


@dataclass(frozen=True)
class Stage:
    """A stage as the recipe describes it now.

    `inputs` and `output` are paths within `exp_dir`. `options` count as they are written, and `path_options`
    by the content of what they name. An option that is left out of both is taken to be as it was recorded.
    """

    exp_dir: Path
    name: str
    inputs: Sequence[str] = ()
    output: str | None = None
    options: Mapping[str, str] = field(default_factory=dict)
    path_options: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        upgrade_records(self.exp_dir)

    def check(self) -> None:
        """Raise a UserError if the stage is stale, so that later stages may not build on it."""
        if reason := self._why_stale():
            raise UserError(f"{reason} Run the recipe with --stage {self.name} first.")

    def is_up_to_date(self) -> bool:
        """Whether the recipe made the output that is wanted, and it has not gone stale since."""
        has_output = self.output is None or _exists(self.exp_dir / self.output)
        return has_output and self._record_path.is_file() and self._why_stale() is None

    def recorded(self, option: str) -> str:
        """What the stage's record has for an option, or nothing."""
        record = self._read_record()
        return record.options.get(option, "") if record else ""

    def mark_unfinished(self) -> None:
        """Make the stage stale until it finishes, because its output is about to be rewritten."""
        self._write_record(StageRecord(finished=False))
        (self.exp_dir / RESULTS_FILE).unlink(missing_ok=True)

    def finish(self) -> None:
        """Record what the stage was made from. If it has made something new, RESULTS.md no longer holds."""
        output_hash = self._hash(self.exp_dir / self.output) if self.output else None
        earlier = self._read_record()
        if earlier and earlier.output_hash != output_hash:
            (self.exp_dir / RESULTS_FILE).unlink(missing_ok=True)
        paths = {name: Path(value) for name, value in self.path_options.items() if value}
        record = StageRecord(
            finished=True,
            inputs={name: self._hash(self.exp_dir / name) for name in self.inputs},
            options=self._hash_options(self.path_options),
            option_paths={name: str(path.resolve()) for name, path in paths.items() if path.exists()},
            output=self.output,
            output_hash=output_hash,
        )
        self._write_record(record)

    def _why_stale(self) -> str | None:
        """Return a sentence that says why the stage's output cannot be used, or None if it can."""
        # Without a record, an output that exists is taken to be one that the user made.
        record = self._read_record() or StageRecord(finished=True, output=self.output)
        if not record.finished:
            return f"Stage {self.name} did not finish."
        if record.output and not _exists(self.exp_dir / record.output):
            return f"{self.exp_dir / record.output} is missing."
        if self._record_path.is_file() and (reason := self._what_changed(record)):
            return reason
        return _why_unusable(self.exp_dir / record.output) if record.output else None

    def _what_changed(self, record: StageRecord) -> str | None:
        changed = f"has changed since stage {self.name}, or is not what it used."
        # A file whose option is left out now is still checked, unless it has moved away.
        paths = {name: path for name, path in record.option_paths.items() if Path(path).exists()}
        paths |= self.path_options
        for name, now in self._hash_options(paths).items():
            before, flag = record.options.get(name, ""), f"--{name.replace('_', '-')}"
            if now == before:
                continue
            if not before:
                return f"Stage {self.name} was run without {flag}."
            if name in paths:
                return f"{paths[name]} {changed}"
            return f"Stage {self.name} was run with another {flag}."
        for name, hash_before in record.inputs.items():
            if self._hash(self.exp_dir / name) != hash_before:
                return f"{self.exp_dir / name} {changed}"
        return None

    def _hash_options(self, paths: Mapping[str, str]) -> dict[str, str]:
        """Return the options as a record holds them. A value that is no path, such as a Hub id, stays."""
        hashes = {name: self._hash(Path(value)) or value for name, value in paths.items() if value}
        return {**self.options, **hashes}

    def _hash(self, path: Path) -> str | None:
        """Hash a file, a folder, or a manifest with its audio. Moving it does not change the hash."""
        if not _exists(path):
            return None
        if path.is_dir():
            return _hash_folder(path.resolve(), self.exp_dir.resolve())
        if is_manifest(path):
            return fingerprint(read_manifest(path, require_text=False))
        return file_sha256(path)

    @property
    def _record_path(self) -> Path:
        return self.exp_dir / "stages" / f"{self.name}.json"

    def _read_record(self) -> StageRecord | None:
        if not self._record_path.is_file():
            return None
        try:
            return StageRecord(**read_json(self._record_path))
        except (UserError, TypeError):  # It is damaged, and running the stage again writes a new one.
            return StageRecord(finished=False)

    def _write_record(self, record: StageRecord) -> None:
        write_atomically(self._record_path, to_json(asdict(record)))


def _why_unusable(output: Path) -> str | None:
    """Manifests name their audio by relative paths, which break if only one of the two is moved."""
    check_prepare_finished(output)
    for manifest in (output / "train.jsonl", output / "pseudo.jsonl"):
        utterances = read_manifest(manifest) if manifest.is_file() else []
        if utterances and not any(utterance.clip.path.exists() for utterance in utterances):
            return f"The audio of {manifest} is not where it was: one of them has moved."
    return None


def _hash_folder(folder: Path, exp_dir: Path) -> str:
    """Hash the files of a folder, leaving out hidden ones, and the experiment if that lies inside it.

    A model's card and language model are left out too, since no stage reads them and a late one adds them.
    So is what is named after them, such as README.md.bak or the files that `tune` writes beside an LM.
    """
    has_card = (folder / CARD_FILE).is_file()
    card = [path for path in folder.iterdir() if has_card and path.name.startswith(CARD_FILES)]
    holds_experiment = exp_dir.is_relative_to(folder)
    digest = hashlib.sha256()
    for file in sorted(set(folder.rglob("*")).difference(card)):
        name = file.relative_to(folder)
        is_hidden = any(part.startswith(".") for part in name.parts)
        if file.is_file() and not is_hidden and not (holds_experiment and file.is_relative_to(exp_dir)):
            # The stages that read the audio hash it through their manifests, so its size is enough here.
            content = file.stat().st_size if file.suffix.lower() in AUDIO_SUFFIXES else file_sha256(file)
            digest.update(ascii((name.as_posix(), content)).encode())
    return digest.hexdigest()


def _exists(path: Path) -> bool:
    """A folder counts only if it holds a visible file, because a killed write leaves hidden ones behind."""
    return any(path.glob("[!.]*")) if path.is_dir() else path.exists()
