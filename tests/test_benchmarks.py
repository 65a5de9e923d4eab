import ast
import importlib
import os

import pytest

from benchmarks.gpu_run import Step, run
from tests.helpers import ROOT


@pytest.mark.parametrize("script", sorted((ROOT / "benchmarks").glob("*.py")), ids=lambda path: path.stem)
def test_a_benchmark_imports_only_names_that_the_library_has(script):
    """They take too long to run here."""
    for node in ast.walk(ast.parse(script.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("newaconf."):
            module = importlib.import_module(node.module)
            for alias in node.names:
                assert hasattr(module, alias.name) or importlib.util.find_spec(f"{node.module}.{alias.name}")


@pytest.mark.parametrize(
    ("ending", "seconds", "problem"),
    [
        ("", 60, None),
        ("raise SystemExit(2)", 60, "failed with status 2"),
        ("time.sleep(600)", 2, "stopped after 2 s"),
    ],
)
def test_a_step_on_a_gpu_machine_keeps_its_latest_figures_however_it_ends(tmp_path, ending, seconds, problem):
    script = f"import time; print('* Speed | 1 | 9', 'chatter', '* Speed | 2 | 9', sep='\\n'); {ending}"
    rows, succeeded = run(Step("work", 1, ["-Suc", script]), seconds, dict(os.environ), tmp_path / "log")
    assert rows == ["Speed | 2 | 9", *([f"`work` | **{problem}** | "] if problem else [])]
    assert succeeded == (not problem)
