"""Run the GPU's tests and benchmarks within ten minutes, and print their table for docs/results.md.

    python benchmarks/gpu_run.py

It needs no network if gpu_pack.py has filled gpu-kit/, and installs nothing for good. Without that folder it
takes the packages that are installed, and the reference data. A step that fails or overruns stops no other.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
KIT = ROOT / "gpu-kit"
_FIGURE = "* "  # Begins each line of a benchmark's output that goes into the table.
_TESTS_WITH_UNPACKED_DATA = "small.ckpt or test_speakers"
_DESCRIBE = """import sys, torch
from newaconf.model import choose_device, describe_device
print(f"{describe_device(choose_device(sys.argv[1]))}, with torch {torch.__version__}")"""


class Step(NamedTuple):
    name: str
    share: float  # Of the time that is left, against the shares of the steps that are left.
    arguments: list[str]


def print_figure(what: str, figure: str, goal: str = "") -> None:
    """Report a figure at once, so that an overrun does not lose it. A later one of its name replaces it."""
    print(f"{_FIGURE}{what} | {figure} | {goal}", flush=True)


def list_steps(device: str, small: bool, peers: str | None, is_packed: bool) -> list[Step]:
    # Only these files are collected, since the others import packages that are not packed.
    files = [
        path
        for path in ROOT.glob("tests/**/test_*.py")
        if re.search(rb"DEVICES|GPUS|mark\.gpu", path.read_bytes())
    ]
    tests = ["-m", "pytest", "-v", "--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    tests += ["-m", "pretend_gpu" if device == "cpu" else "gpu and not slow"]
    tests += ["-k", f"not ({_TESTS_WITH_UNPACKED_DATA})"] if is_packed else []
    tests += [] if small else ["--numprocesses", "auto", "--maxprocesses", "6"]

    peers = peers or (sys.executable if find_spec("pyctcdecode") else None)
    options = ["--device", device, *(["--small"] if small else []), *(["--peers", peers] if peers else [])]
    # Training comes last, so that it gets the time that the others leave. Compiling takes most of it.
    shares = {"ctc_search": 3, "rnnt_search": 2, "transcribing": 2, "training": 6}
    benchmarks = [
        Step(name, share, ["benchmarks/gpu_figures.py", name, *options]) for name, share in shares.items()
    ]
    return [Step("tests", 5, [*tests, *map(str, sorted(files))]), *benchmarks]


def unpack(folder: Path) -> dict[str, str]:
    """Put the kit's packages and data into `folder`, and return the variables that lead to them."""
    site, shared = folder / "site", folder / "shared"
    if wheels := list(KIT.glob("wheels/*.whl")):
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--target", site, *wheels], check=True)
    with tarfile.open(KIT / "shared.tar.gz") as archive:
        archive.extractall(shared, filter="data")
    sys.path.insert(0, str(site))
    warn_of_unmet_requirements()
    return {"PYTHONPATH": os.pathsep.join([str(ROOT), str(site)]), "NEWACONF_SHARED": str(shared)}


def warn_of_unmet_requirements() -> None:
    from packaging.requirements import Requirement  # It may have come in the kit.

    for requirement in map(Requirement, (KIT / "requirements.txt").read_text().split()):
        version = next((each.version for each in metadata.distributions(name=requirement.name)), None)
        if version is None or not requirement.specifier.contains(version, True):
            print(f"warning: {requirement} is needed, and this machine has {version}.", file=sys.stderr)


def run(step: Step, seconds: float, environment: dict[str, str], log: Path) -> tuple[list[str], bool]:
    """Return the step's rows of the table, and whether it succeeded. Its output goes to `log`."""
    with log.open("wb") as stream:
        process = subprocess.Popen(
            [sys.executable, *step.arguments],
            cwd=ROOT,
            env=environment,
            stdout=stream,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        problem = process.wait(seconds) and f"failed with status {process.returncode}"
    except subprocess.TimeoutExpired:
        problem = f"stopped after {seconds:.0f} s"
    finally:
        with suppress(ProcessLookupError):  # What it started must not disturb the next step.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    output = log.read_text("utf-8", errors="replace")
    figures = [line.removeprefix(_FIGURE) for line in output.splitlines() if line.startswith(_FIGURE)]
    rows = list({figure.partition(" | ")[0]: figure for figure in figures}.values())
    if "pytest" in step.arguments:
        summary = re.search(r"^=+ (.+) in [\d.]+s", output, re.MULTILINE)
        so_far = f"{output.count('PASSED')} passed and {output.count('FAILED')} failed, so far"
        rows = [
            f"Tests | {re.sub(r', [0-9]+ (deselected|warnings?)', '', summary[1]) if summary else so_far} | "
        ]
    if problem:
        print(*output.splitlines()[-15:], sep="\n", file=sys.stderr)
        rows.append(f"`{step.name}` | **{problem}** | ")
    return rows, not problem


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda", help="with cpu, the tests run on the pretend GPU")
    parser.add_argument("--small", action="store_true", help="little data, to rehearse on a CPU")
    parser.add_argument("--minutes", type=float, default=9.5, help="for all the steps together")
    parser.add_argument("--only", nargs="+", metavar="STEP", help="the steps to run")
    parser.add_argument("--peers", help="the Python of an environment that has pyctcdecode")
    parser.add_argument(
        "--logs", type=Path, default=ROOT / "exp/gpu", help="gets each step's output, and the table"
    )
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    options.logs.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as scratch:
        # With CI set, missing reference data is a failure.
        environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1", "CI": "true"}
        environment["TMPDIR"] = scratch  # A step that is stopped cannot clear up after itself.
        environment |= unpack(Path(scratch)) if KIT.is_dir() else {}
        steps = list_steps(options.device, options.small, options.peers, KIT.is_dir())
        names = [step.name for step in steps]
        if not set(options.only or ()) <= set(names):
            parser.error(f"the steps are {', '.join(names)}")
        steps = [step for step in steps if step.name in (options.only or names)]
        card = subprocess.run(
            [sys.executable, "-c", _DESCRIBE, options.device], env=environment, capture_output=True, text=True
        )
        if card.returncode:
            sys.exit(card.stderr.strip().rpartition("\n")[2])

        table, all_succeeded = [f"Work | {card.stdout.strip()} | Goal", "--- | --- | ---"], True
        for number, step in enumerate(steps):
            seconds = (deadline - time.monotonic()) * step.share / sum(each.share for each in steps[number:])
            print(f"Running {step.name}, for at most {seconds:.0f} s.", file=sys.stderr, flush=True)
            rows, succeeded = run(step, seconds, environment, options.logs / f"{step.name}.log")
            table, all_succeeded = table + rows, all_succeeded and succeeded
            (options.logs / "table.md").write_text(text := "".join(f"| {row} |\n" for row in table), "utf-8")
    print(text, end="")
    sys.exit(0 if all_succeeded else 1)


if __name__ == "__main__":
    main()
