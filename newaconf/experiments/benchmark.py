"""Kriti's protocol for comparing systems: freeze the test view, run each system twice, and rank them.

A *system* is a model and a way to decode with it. The *view* is the ordered list of test clips, which is
stored and hashed so that every system, now or later, is scored on the same data.
"""

import hashlib
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from itertools import compress, zip_longest
from pathlib import Path
from typing import Any, Self

from newaconf.audio import Clip
from newaconf.data import overlapping_record, read_manifest, read_rows
from newaconf.experiments.leaderboard import (
    PRIMARY_METRIC,
    Leaderboard,
    RunRecord,
    UnrankedSystem,
    ViewSummary,
    compare_systems,
    rank_systems,
)
from newaconf.inference import load
from newaconf.model import Head, choose_device
from newaconf.scoring import CONFIDENCE, METRICS, RESAMPLES, SEED, UtteranceErrors
from newaconf.utils import settings
from newaconf.utils.errors import UserError, first_few, first_line, require
from newaconf.utils.files import (
    StrPath,
    StrPaths,
    already_exists,
    as_paths,
    check_writable,
    file_sha256,
    read_json,
    to_json,
    write_atomically,
    write_outputs,
)

logger = logging.getLogger(__name__)

_VIEW_FILE, _JSON_FILE, _MARKDOWN_FILE = "view.jsonl", "benchmark.json", "benchmark.md"
_COMMA_BEFORE_A_SETTING = re.compile(r",\s*(?=[\w-]+=)")  # Any other comma is part of a path or a name.


def run_benchmark(
    manifests: StrPaths,
    systems: Sequence["System | str"],
    out: StrPath,
    *,
    batch_size: int = 32,
    device: str | None = None,
    overwrite: bool = False,
) -> Leaderboard:
    """Rank `systems` on test manifests, and write the view, the predictions and the leaderboard in `out`.

    A system is left unranked, with the reason, if it was trained on any of the clips, cannot run, fails a
    clip, or gives different results twice. `overwrite` replaces earlier results, but never a frozen view.
    """
    out, manifests = Path(out), as_paths(manifests)
    parsed = [System.parse(each) if isinstance(each, str) else each for each in systems]
    names = [system.name for system in parsed]
    for name in names:
        require(names.count(name) == 1, f"Two systems are called '{name}'. Give each its own name=.")
    protocol = {
        "primary_metric": PRIMARY_METRIC,
        "device": choose_device(device).type,
        "batch_size": batch_size,
        "confidence": CONFIDENCE,
        "resamples": RESAMPLES,
        "seed": SEED,
        "systems": [asdict(system) for system in parsed],
    }
    check_writable(out / _JSON_FILE, overwrite=True)
    view = _read_view(manifests)
    _freeze_view(view, out / _VIEW_FILE)
    if not overwrite and (out / _JSON_FILE).exists():
        _check_could_repeat(out / _JSON_FILE, protocol, parsed)

    trials = {system.name: _run_twice(system, view, device, batch_size) for system in parsed}
    # The runs may take hours and read the audio as they go, so see that it has not changed meanwhile.
    _freeze_view(_read_view(manifests), out / _VIEW_FILE)
    leaderboard = _make_leaderboard(protocol, view, trials)

    outputs = {out / run.record.predictions: run.content for trial in trials.values() for run in trial.runs}
    outputs[out / _MARKDOWN_FILE] = leaderboard.to_markdown().encode()
    outputs[out / _JSON_FILE] = to_json(asdict(leaderboard)).encode()
    write_outputs(outputs, overwrite=overwrite)
    return leaderboard


# Systems


@settings.section
class System:
    """`model` is anything that `newaconf.load` opens. Decoding is greedy without `lm` or `beam`.

    A model's own language model is used only if `lm` names it, so that a system says all that it uses.
    """

    name: str
    model: str
    language: str | None = None
    head: Head | None = None
    lm: str | None = None
    beam: settings.PositiveInt | None = None
    lm_weight: settings.NonNegativeFloat | None = None
    word_bonus: float | None = None
    unseen_cost: settings.NonNegativeFloat | None = None

    def __post_init__(self) -> None:
        require(bool(self.model and self.name.strip()), "the model and its name cannot be empty.")
        require(
            self.lm is not None or self.search_options.keys() <= {"beam"},
            "a language model's weights mean nothing without one. Add lm=FILE.",
        )

    @classmethod
    def parse(cls, argument: str) -> Self:
        """Read `MODEL[,key=value]...`. Without a `name`, the system is called by the whole argument."""
        model, *pairs = _COMMA_BEFORE_A_SETTING.split(argument)
        values: dict[str, str | int] = {"model": model}
        for pair in pairs:
            key, _, value = pair.partition("=")
            key = key.replace("-", "_")
            require(key not in values, f"--system {argument}: '{key}' is given twice.")
            values[key] = int(value) if key == "beam" and value.isdecimal() else value
        return settings.build(cls, {"name": argument} | values, f"--system {argument}")

    @property
    def search_options(self) -> dict[str, Any]:
        """The options of `Recognizer.beam_search` that were given."""
        names = ("lm", "beam", "lm_weight", "word_bonus", "unseen_cost")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def lm_sha256(self) -> str | None:
        return file_sha256(Path(self.lm)) if self.lm else None


def _check_could_repeat(path: Path, protocol: Mapping[str, object], systems: Sequence[System]) -> None:
    """Fail now, and not after the runs, if their results are sure to differ from those at `path`."""
    earlier = read_json(path)
    if earlier.get("protocol") != protocol:
        raise already_exists(path)
    try:
        first_runs = {ranked["name"]: RunRecord(**ranked["runs"][0]) for ranked in earlier["ranked"]}
    except (LookupError, TypeError):
        raise already_exists(path) from None
    for system in systems:
        if run := first_runs.get(system.name):
            model = load(system.model, language=system.language, device="cpu").model
            if (model.fingerprint(), system.lm_sha256()) != (run.weights_sha256, run.lm_sha256):
                raise already_exists(path)


# The view


@dataclass(frozen=True)
class _ViewRow:
    """One test clip. Its source is the test set that it came from."""

    sample_id: str
    source_id: str
    reference: str
    audio_sha256: str
    clip: Clip

    def labels(self) -> dict[str, str]:
        """Return the fields with which the clip's row begins, in the view and in a file of predictions."""
        return {"sample_id": self.sample_id, "source_id": self.source_id, "reference": self.reference}


def _read_view(manifests: Sequence[Path]) -> list[_ViewRow]:
    require(bool(manifests), "Give at least one test manifest.")
    hash_audio = cache(file_sha256)  # Many clips may be cut from one recording.
    view = []
    for manifest in map(Path, manifests):
        utterances = read_manifest(manifest)
        require(bool(utterances), f"{manifest} has no rows. Leave it out.")
        # The name includes the folder, since `prepare` calls every corpus's manifest test.jsonl.
        name = f"{manifest.parent.resolve().name}/{Path(manifest.name.removesuffix('.gz')).stem}"
        rows = zip(read_rows(manifest), utterances, strict=True)
        for number, ((where, row), utterance) in enumerate(rows, 1):
            try:
                audio_sha256 = hash_audio(utterance.clip.path)
            except (OSError, ValueError):
                raise UserError(
                    f"{where}: cannot read {utterance.clip.path}, so no system could be ranked. "
                    "Restore the file, or remove the row."
                ) from None
            sample_id = str(row.get("sample_id", f"{name}:{number}"))
            source_id = str(row.get("source_id", name))
            view.append(_ViewRow(sample_id, source_id, utterance.text, audio_sha256, utterance.clip))

    counts = Counter(row.sample_id for row in view)
    if repeats := [sample_id for sample_id, count in counts.items() if count > 1]:
        raise UserError(
            f"Some samples share an id: {first_few(repeats)}. Give each manifest once, under a name "
            'of its own, and no two rows the same "sample_id".'
        )
    return view


def _freeze_view(view: Sequence[_ViewRow], path: Path) -> None:
    """Write the view to `path`, or check it against the one that is there."""
    content = _view_content(view)
    if not path.exists():
        write_atomically(path, content)
        return
    lines = zip_longest(path.read_bytes().splitlines(), content.splitlines())
    for number, (frozen, now) in enumerate(lines, 1):
        if frozen != now:
            raise UserError(
                f"{path}:{number}: the test view has changed since it was frozen. "
                "Restore its manifests, their order and their audio, or write to a new folder."
            )


def _view_content(view: Iterable[_ViewRow]) -> bytes:
    """Return view.jsonl. Audio is known by its hash and not its path, so the data may be moved."""
    return _compact_json_lines(
        {
            **row.labels(),
            "audio_sha256": row.audio_sha256,
            "offset": row.clip.offset,
            "duration": row.clip.duration,
        }
        for row in view
    )


def _compact_json_lines(rows: Iterable[Mapping[str, object]]) -> bytes:
    """Return the rows in the form that Kriti hashes."""
    return "".join(json.dumps(row, ensure_ascii=False, separators=(",", ":")) + "\n" for row in rows).encode()


# Running a system


@dataclass(frozen=True)
class _Run:
    """One run over the view. `content` is its file of predictions, and `failures` names its failed clips."""

    hypotheses: list[str]
    failures: list[str]
    content: bytes
    record: RunRecord


@dataclass(frozen=True)
class _Trial:
    """The runs that a system finished. It is ranked unless there is a `reason` not to."""

    runs: list[_Run]
    reason: str | None = None


def _run_twice(system: System, view: Sequence[_ViewRow], device: str | None, batch_size: int) -> _Trial:
    runs: list[_Run] = []
    for number in (1, 2):
        logger.info("%s: run %d of 2.", system.name, number)
        try:
            runs.append(_run_once(system, view, device, batch_size, number))
        except (UserError, OSError, RuntimeError, MemoryError) as error:
            # There is no second try in smaller batches or on another device: that would be another system.
            return _Trial(runs, f"Run {number} stopped: {first_line(error)}")
        if failures := runs[-1].failures:
            share = f"{len(failures)} of {len(view)} clips"
            return _Trial(runs, f"{share} failed, the first being {failures[0]}.")

    first, second = (run.hypotheses for run in runs)
    differing = [row.sample_id for row, one, other in zip(view, first, second, strict=True) if one != other]
    if differing:
        share = f"{len(differing)} of {len(view)} clips"
        return _Trial(runs, f"The two runs differ on {share}, the first being {differing[0]}.")
    return _Trial(runs)


def _run_once(
    system: System, view: Sequence[_ViewRow], device: str | None, batch_size: int, number: int
) -> _Run:
    """Load the system afresh, and transcribe the view."""
    recognizer = load(system.model, language=system.language, device=device, precision="reference")
    clips = [row.clip for row in view]
    if trained_on := list(compress(view, overlapping_record(clips, recognizer.model.trained_on))):
        share = f"{len(trained_on)} of {len(view)} clips"
        raise UserError(f"the model was trained on {share}, the first being {trained_on[0].sample_id}.")

    options = system.search_options
    lm = options.pop("lm", False)
    search = recognizer.beam_search(lm, head=system.head, **options) if lm or options else None
    transcripts = recognizer.transcribe(
        clips, head=system.head, lm=False, search=search, batch_size=batch_size
    )

    predictions, failures = [], []
    for row, transcript in zip(view, transcripts, strict=True):
        error_type = "AudioError" if transcript.error else ""
        predictions.append({**row.labels(), "hypothesis": transcript.text, "error_type": error_type})
        if transcript.error:
            failures.append(f"{row.sample_id} ({transcript.error})")
    content = _compact_json_lines(predictions)
    record = RunRecord(
        predictions=f"predictions/{_file_stem(system.name)}.run{number}.jsonl",
        sha256=hashlib.sha256(content).hexdigest(),
        weights_sha256=recognizer.model.fingerprint(),
        head=search.head if search else system.head or recognizer.model.default_head,
        lm_sha256=system.lm_sha256(),
        search=asdict(search.settings) if search else None,
    )
    return _Run([transcript.text for transcript in transcripts], failures, content, record)


def _file_stem(name: str) -> str:
    """Return a name that is safe in any folder. Its hash tells apart names that would come out alike."""
    stem = re.sub(r"[^A-Za-z0-9_]+", "-", name)[-60:].strip("-") or "system"
    return f"{stem}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _make_leaderboard(
    protocol: Mapping[str, object], view: Sequence[_ViewRow], trials: Mapping[str, _Trial]
) -> Leaderboard:
    references, source_ids = [row.reference for row in view], [row.source_id for row in view]
    records = {name: [run.record for run in trial.runs] for name, trial in trials.items()}
    errors, not_ranked = {}, []
    for name, trial in trials.items():
        if trial.reason:
            not_ranked.append(UnrankedSystem(name, records[name], trial.reason))
        else:
            hypotheses = trial.runs[0].hypotheses
            errors[name] = {
                metric: UtteranceErrors.count(metric, references, hypotheses) for metric in METRICS
            }

    ranked = rank_systems(errors, records, source_ids)
    comparisons = compare_systems({system.name: errors[system.name] for system in ranked})
    summary = ViewSummary(
        hashlib.sha256(_view_content(view)).hexdigest(), len(view), dict(Counter(source_ids))
    )
    return Leaderboard(protocol, summary, ranked, not_ranked, comparisons)
