"""What each stage of a recipe was made from, so that a run which skips it never builds on stale output."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from newaconf.audio.read import AUDIO_SUFFIXES
from newaconf.errors import UserError
from newaconf.experiments.results import RESULTS_FILE
from newaconf.files import file_sha256, read_json, to_json, write_atomically


def record_stage(experiment: Path, stage: int, inputs: Mapping[str, str], output: Path | None) -> None:
    """Note the inputs of a stage that has just run. If it made something new, the results no longer hold."""
    path = _record_path(experiment, stage)
    made = _fingerprint(str(output), experiment) if output else None
    results = experiment / RESULTS_FILE
    if output != results and path.is_file() and read_json(path)["output"] != made:
        results.unlink(missing_ok=True)
    recorded = {
        name: {"path": _absolute(value), "fingerprint": _fingerprint(value, experiment)}
        for name, value in inputs.items()
    }
    write_atomically(path, to_json({"inputs": recorded, "output": made}))


def check_stage(experiment: Path, stage: int, inputs: Mapping[str, str], output: Path | None) -> None:
    """Refuse to skip a stage whose output is missing, or was made from anything but `inputs`.

    A recorded input that `inputs` leaves out is checked where it was, if it is still there.
    """
    cure = f"Run the recipe with --stage {stage} first."
    if output and not output.exists():
        raise UserError(f"{output} is missing; stage {stage} makes it. {cure}")
    path = _record_path(experiment, stage)
    if not path.is_file():  # The user made the output by other means.
        return
    for name, recorded in read_json(path)["inputs"].items():
        value = inputs.get(name) or (recorded["path"] and _absolute(recorded["path"]))
        if value and _fingerprint(value, experiment) != recorded["fingerprint"]:
            raise UserError(
                f"Stage {stage} was run with another {name.replace('_', ' ')} than {value}. {cure}"
            )


def _record_path(experiment: Path, stage: int) -> Path:
    return experiment / "stages" / f"{stage}.json"


def _absolute(value: str) -> str | None:
    return str(Path(value).resolve()) if Path(value).exists() else None


def _fingerprint(value: str, experiment: Path) -> str:
    """What a value stands for, wherever it lies: the content of a file or folder, or else the value."""
    path = Path(value)
    if path.is_file():
        return file_sha256(path)
    if not path.is_dir():
        return "absent" if path.is_relative_to(experiment) else value
    path, experiment = path.resolve(), experiment.resolve()
    holds_experiment = experiment.is_relative_to(path)
    digest = hashlib.sha256()
    for file in sorted(path.rglob("*")):
        name = file.relative_to(path)
        hidden = any(part.startswith(".") for part in name.parts)
        if file.is_file() and not hidden and not (holds_experiment and file.is_relative_to(experiment)):
            # Training checks the audio itself, so its size will do here.
            content = file.stat().st_size if file.suffix.lower() in AUDIO_SUFFIXES else file_sha256(file)
            digest.update(ascii((name.as_posix(), content)).encode())
    return digest.hexdigest()
