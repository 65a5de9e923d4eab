"""The package as a user gets it: what it holds, what it needs, and what works without torchaudio."""

import ast
import configparser
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import packages_distributions

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from newaconf.model import TransducerConfig, save_model
from tests.helpers import ROOT, TINY_ENCODER, read_jsonl, tiny_model, tone_corpus
from tests.hub_ctcs import tiny_ctc
from tests.whispers import tiny_whisper

TRAIN = "train --train data/train.jsonl --dev data/dev.jsonl --set epochs=1 --device cpu"
FIX = "pip install --force-reinstall --no-deps torchaudio"
KAGGLE = {
    "huggingface-hub": "1.33.0",
    "protobuf": "5.29.5",
    "torch": "2.10.0+cu128",
    "torchaudio": "2.10.0+cu128",
    "transformers": "5.17.0",
}
# Between them, these use every dependency.
ON_THE_FLOORS = (
    "tests/audio/test_augment.py",
    "tests/audio/test_read.py",
    "tests/audio/test_unfinished.py",
    "tests/audio/test_vad.py",
    "tests/data/test_corpora.py",
    "tests/data/test_corpora_spreadsheets.py",
    "tests/decode/test_viterbi.py",
    "tests/inference/test_transcribe.py",
    "tests/lm/test_arpa.py",
    "tests/lm/test_cache.py",
    "tests/model/test_cpu_kernels.py",
    "tests/model/test_hub_ctc.py",
    "tests/model/test_precision.py::test_the_fused_activation_is_torchs_silu_rounded_to_the_nearest_byte",
    "tests/model/test_w2v_bert.py",
    "tests/model/test_whisper.py",
    "tests/plot",
    "tests/port/test_onnx.py",
    "tests/scoring/test_analyze.py",
    "tests/serving/test_openai_api.py",
    "tests/text/test_scripts.py",
    "tests/text/test_tokenizer.py",
    "tests/train/test_rnnt_loss.py",
    "tests/train/test_run.py::test_a_new_transducer_learns_beside_ctc_and_goes_on_alone",
    "tests/utils",
    "tests/test_installation.py::test_beside_a_broken_torchaudio_all_but_rnnt_training_works",
)
# Runs its arguments as commands, all in one process, and prints their statuses last.
COMMANDS = """
import sys
from newaconf.cli import main

statuses = []
for command in sys.argv[1:]:
    try:
        main(command.split())
    except SystemExit as stop:
        statuses.append(stop.code or 0)
print(statuses)
"""


def run(*command, check=True, **options):
    result = subprocess.run(command, capture_output=True, encoding="utf-8", **options)
    assert result.returncode == 0 or not check, result.stderr
    return result


def requirements(section="options", key="install_requires"):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    return {canonicalize_name(each.name): each for each in map(Requirement, setup[section][key].split())}


@pytest.fixture(scope="module")
def tracked():
    if not (ROOT / ".git").exists():
        pytest.skip("not a clone")
    return run("git", "ls-files", "-z", cwd=ROOT).stdout.split("\0")[:-1]


@pytest.fixture(scope="module")
def wheel(tracked, tmp_path_factory):
    """Built in a copy, where no earlier build has left anything."""
    copy = tmp_path_factory.mktemp("source")
    for name in tracked:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    run(sys.executable, "-c", "from setuptools.build_meta import build_wheel; build_wheel('dist')", cwd=copy)
    return next(copy.glob("dist/*.whl"))


@pytest.fixture
def work(tmp_path):
    """A folder with a corpus, settings, an RNN-T and a Whisper."""
    folder = tmp_path / "मेरो work"
    tone_corpus(folder / "data", 4)
    tone_corpus(folder / "data", 2, seed=1, name="dev")
    (folder / "tiny.yaml").write_text(yaml.safe_dump({"encoder": TINY_ENCODER}))
    save_model(tiny_model(transducer=TransducerConfig(8, 1, 8)), folder / "rnnt")
    tiny_whisper(folder / "whisper")
    return folder


def test_the_wheel_holds_every_file_of_the_package_and_no_other(tracked, wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert names == {name for name in tracked if name.startswith("newaconf/")}


def test_what_is_imported_is_declared_and_what_is_declared_is_imported():
    modules = set()
    for path in (ROOT / "newaconf").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [x.name for x in node.names]
                modules |= {name.partition(".")[0] for name in names}
    owners = packages_distributions()
    imported = {
        canonicalize_name(owners.get(name, [name])[0])
        for name in modules - sys.stdlib_module_names - {"newaconf"}
    }
    declared = set(requirements())
    # These are optional: each is asked for by name when it is needed.
    extras = {name for extra in ("serve", "onnx") for name in requirements("options.extras_require", extra)}
    assert imported - declared - extras == {"kenlm", "wandb"}
    assert declared - imported == {"silero-vad"}  # Only its weights are read.


def test_installing_on_kaggle_replaces_none_of_its_stack():
    wanted = requirements()
    assert [name for name, version in KAGGLE.items() if version not in wanted[name].specifier] == []
    assert "0.2.3" not in wanted["sentencepiece"].specifier  # It does not import beside that protobuf.


def test_the_notebook_installs_before_it_imports_a_dependency_or_logs_in():
    cells = json.loads((ROOT / "notebooks/2_fine_tuning.ipynb").read_bytes())["cells"]
    before, _, after = "".join(line for cell in cells for line in cell["source"]).partition(
        '"pip", "install"'
    )
    assert set(re.findall(r"(?m)^(?:import|from) (\w+)", before)) <= sys.stdlib_module_names
    assert ("login(" in before, "login(" in after) == (False, True)


def test_beside_a_broken_torchaudio_all_but_rnnt_training_works(work, tmp_path):
    (tmp_path / "torchaudio.py").write_text("raise OSError('libcudart.so: cannot open shared object file')")
    tiny_ctc(work / "wav2vec2")
    commands = (
        f"{TRAIN} --config tiny.yaml --out ctc",
        "transcribe rnnt data/dev.jsonl --head rnnt",
        "transcribe wav2vec2 data/dev.jsonl",
        "convert whisper converted",
        f"{TRAIN} --config tiny.yaml --out hybrid --head hybrid",
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT)))}
    result = run(sys.executable, "-c", COMMANDS, *commands, cwd=work, env=environment)
    assert result.stdout.splitlines()[-1] == "[0, 0, 0, 0, 1]", result.stderr
    assert all(part in result.stderr.splitlines()[-1] for part in ("libcudart", FIX, "--head ctc"))
    assert not (work / "hybrid").exists()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_new_read_only_installation_works(request, shared, work, tmp_path, source):
    """`git` installs the last commit. NEWACONF_TEST_TORCH may hold pip's arguments for a certain torch."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", venv)
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT).stdout.strip()
    package = request.getfixturevalue("wheel") if source == "wheel" else f"git+{ROOT.as_uri()}@{commit}"
    for wanted in (os.environ.get("NEWACONF_TEST_TORCH", "torch").split(), [package]):
        run(venv / "bin/pip", "install", "--no-compile", *wanted, cwd=work, env=environment)
    run(venv / "bin/pip", "check", env=environment)

    # No cache can be written in the package or at home: a file in a folder's place stops even root.
    for marker in venv.glob("lib/*/site-packages/newaconf/**/__init__.py"):
        marker.with_name("__pycache__").touch()
    (tmp_path / "home").touch()
    environment |= dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(tmp_path / "home"))

    def newaconf(command, **options):
        return run(venv / "bin/newaconf", *command.split(), cwd=work, env=environment, **options)

    shutil.copy(shared / "checkpoints/indicconformer/small.nemo", work)
    newaconf("convert small.nemo ported --language ne")
    newaconf(f"{TRAIN} --init ported --head ctc --out ctc")
    newaconf("lm data/train.jsonl -o lm.arpa --order 2")
    newaconf("transcribe ctc/model data/dev.jsonl --lm lm.arpa -o hyp.jsonl")
    assert len(read_jsonl(work / "hyp.jsonl")) == 2
    assert {"wer", "cer"} <= json.loads(newaconf("score hyp.jsonl --json").stdout).keys()
    newaconf("analyze hyp.jsonl -o report.html")

    expected = read_jsonl(shared / "checkpoints/indicconformer/expected.jsonl")[0]
    shutil.copy(shared / "data/slr43" / expected["audio_filepath"], work / "clip")
    assert newaconf("transcribe ported clip --head rnnt").stdout.strip() == expected["rnnt"]
    newaconf("convert whisper converted")

    hybrid = newaconf(f"{TRAIN} --init ported --out hybrid", check=False)
    has_torchaudio = run(venv / "bin/python", "-c", "import torchaudio", check=False).returncode == 0
    assert (hybrid.returncode, FIX in hybrid.stderr) == ((0, False) if has_torchaudio else (1, True))


def test_the_tests_that_are_run_on_the_floors_exist():
    for name in ON_THE_FLOORS:
        path, _, function = name.partition("::")
        assert (ROOT / path).exists()
        assert not function or f"def {function}(" in (ROOT / path).read_text("utf-8")


@pytest.mark.slow
def test_the_oldest_releases_that_are_allowed_work(wheel, shared, tmp_path):
    wanted = requirements()
    for extra in ("onnx", "serve"):
        wanted |= requirements("options.extras_require", extra)
    floors = {
        name: [x.version for x in each.specifier if x.operator == ">="] for name, each in wanted.items()
    }
    pins = [f"{name}=={floor}" for name, (floor,) in floors.items()]
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    clients = "onnx-asr[cpu]", "sherpa-onnx", "openai", "srt", "webvtt-py"
    run(python, "-m", "pip", "install", "--no-compile", wheel, *pins, "pytest", *clients)
    run(python, "-m", "pip", "check")
    environment = os.environ | {"NEWACONF_SHARED": str(shared), "OMP_NUM_THREADS": "1"}
    result = run(python, "-m", "pytest", *ON_THE_FLOORS, cwd=ROOT, env=environment, check=False)
    assert result.returncode == 0, result.stdout
