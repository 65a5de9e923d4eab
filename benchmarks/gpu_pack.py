"""Pack the wheels and the reference data that gpu_run.py needs on a machine with no network.

    python benchmarks/gpu_pack.py --installed packages.txt --python python3.12

packages.txt is what `pip freeze` prints on that machine, or just the names of its packages. kenlm is compiled
here, so this machine needs a C++ compiler, the other's architecture, and a system that is no newer.
"""

import argparse
import configparser
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from collections.abc import Iterator
from email import message_from_bytes
from pathlib import Path

from gpu_run import KIT, ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

SHARED = Path(os.environ.get("NEWACONF_SHARED", ROOT.parent / "shared"))
MAX_MEBIBYTES = 64
TOOLS = ["pytest>=8", "pytest-xdist>=3.8", "kenlm", "pyctcdecode"]
LEFT_OUT = {"av"}  # Only phone and video formats need it, and it would take half of the room.
WRONG_PINS = {("pyctcdecode", "numpy")}  # It works with numpy 2.
DATA = [
    "checkpoints/nemo3/*",
    "checkpoints/indicconformer/*",
    "checkpoints/nepconformer/small.nemo",
    "checkpoints/nepconformer/expected.*",
    "data/ngram/order3.*",
    "data/slr43/LICENSE",
    "data/slr43/*.jsonl",
    "data/text/nepali.txt.gz",
]
CLIPS_FOR_EACH_STAND_IN = 24


def read_installed(path: Path) -> dict[str, str | None]:
    """The version of each package, or None where the list gives only its name."""
    entries = re.findall(r"^([A-Za-z0-9][\w.-]*)(?:==(\S+))?", path.read_text(), re.MULTILINE)
    return {canonicalize_name(name): version or None for name, version in entries}


def requirements_of(wheel: Path, python_version: str) -> Iterator[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        name = next(name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
        metadata = message_from_bytes(archive.read(name))
    target = {"python_version": python_version, "python_full_version": f"{python_version}.0", "extra": ""}
    for requirement in map(Requirement, metadata.get_all("Requires-Dist", [])):
        is_needed = not requirement.marker or requirement.marker.evaluate(target)
        if is_needed and (metadata["Name"], requirement.name) not in WRONG_PINS:
            yield Requirement(f"{requirement.name}{requirement.specifier}")


def pack_wheels(installed: dict[str, str | None], python: str) -> None:
    """Fetch what the project needs and the machine lacks, then what that needs, and so on."""
    asking = [python, "-c", "import sys; print('%d.%d' % sys.version_info[:2])"]
    python_version = subprocess.check_output(asking, text=True).strip()
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    wanted = [Requirement(line) for line in [*setup["options"]["install_requires"].split(), *TOOLS]]
    wanted = [each for each in wanted if canonicalize_name(each.name) not in LEFT_OUT]
    versions, folder, packed = dict(installed), KIT / "wheels", set()

    def is_met(requirement: Requirement) -> bool:
        version = versions.get(canonicalize_name(requirement.name), "absent")
        return version is None or (version != "absent" and requirement.specifier.contains(version, True))

    while unmet := [each for each in wanted if not is_met(each)]:
        subprocess.run(
            [python, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, *map(str, unmet)], check=True
        )
        for wheel in sorted(set(folder.iterdir()) - packed):
            name, version, *_ = parse_wheel_filename(wheel.name)
            if any(parse_wheel_filename(other.name)[0] == name for other in packed):
                sys.exit(f"The packages disagree about the version of {name}.")
            versions[name] = str(version)
            wanted += requirements_of(wheel, python_version)
            packed.add(wheel)
    # A list of bare names hides old versions, so gpu_run.py checks these on the machine itself.
    (KIT / "requirements.txt").write_text("".join(sorted({f"{each}\n" for each in wanted})))


def pack_data() -> None:
    """Dev and test are whole. Most training clips are links to one that is as long, or a little longer.

    An epoch then has the shapes of a real one, which is all that its speed depends on.
    """

    def clips_of(split: str) -> list[str]:
        rows = map(json.loads, (SHARED / f"data/slr43/{split}.jsonl").read_bytes().splitlines())
        return [
            f"data/slr43/{row['audio_filepath']}" for row in sorted(rows, key=lambda row: -row["duration"])
        ]

    names = [path.relative_to(SHARED).as_posix() for pattern in DATA for path in sorted(SHARED.glob(pattern))]
    with tarfile.open(KIT / "shared.tar.gz", "w:gz", compresslevel=6, dereference=True) as archive:
        for name in [*names, *clips_of("dev"), *clips_of("test")]:
            archive.add(SHARED / name, name)
        train = clips_of("train")
        for start in range(0, len(train), CLIPS_FOR_EACH_STAND_IN):
            stand_in, *others = train[start : start + CLIPS_FOR_EACH_STAND_IN]
            archive.add(SHARED / stand_in, stand_in)
            for name in others:
                link = archive.gettarinfo(SHARED / stand_in, name)
                link.type, link.linkname, link.size = tarfile.LNKTYPE, stand_in, 0
                archive.addfile(link)


def mebibytes_with_the_tree() -> float:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    tree = [ROOT / name for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")]
    return sum(path.stat().st_size for path in [*tree, *KIT.rglob("*")] if path.is_file()) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--installed", type=Path, required=True, help="the packages of the GPU machine")
    parser.add_argument("--python", default="python3.12", help="a Python of the same version as its own")
    options = parser.parse_args()
    if not (SHARED / "checkpoints").is_dir():
        parser.error(f"there is no reference data in {SHARED}; set NEWACONF_SHARED")
    if not options.installed.is_file():
        parser.error(f"there is no file {options.installed}")
    if not (installed := read_installed(options.installed)).keys() >= {"torch"}:
        parser.error(f"{options.installed} must list one package on each line, and torch among them")
    if not shutil.which(options.python) or subprocess.run([options.python, "-m", "pip", "-V"]).returncode:
        parser.error(f"{options.python} does not run, or has no pip; give --python")

    shutil.rmtree(KIT, ignore_errors=True)
    (KIT / "wheels").mkdir(parents=True)
    pack_wheels(installed, options.python)
    pack_data()
    size = mebibytes_with_the_tree()
    print(f"Packed {KIT}. With the working tree, it takes {size:.1f} MiB.")
    if size >= MAX_MEBIBYTES:
        sys.exit(f"That is over {MAX_MEBIBYTES} MiB.")


if __name__ == "__main__":
    main()
