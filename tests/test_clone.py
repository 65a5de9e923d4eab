import shutil
import subprocess

import pytest

from tests.helpers import ROOT, snapshot


@pytest.mark.skipif(not (ROOT / ".git").exists() or not shutil.which("git"), reason="it needs a clone")
def test_git_for_windows_checks_out_the_same_bytes(tmp_path):
    for convert in ("true", "false"):
        checkout = ["checkout-index", "--all", f"--prefix={tmp_path}/{convert}/"]
        subprocess.run(["git", "-c", f"core.autocrlf={convert}", *checkout], cwd=ROOT, check=True)
    assert b"\r" not in (tmp_path / "true/recipes/pipeline.sh").read_bytes()
    windows, others = snapshot(tmp_path / "true"), snapshot(tmp_path / "false")
    assert [name for name in others if windows[name] != others[name]] == []
