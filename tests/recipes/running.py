"""Running a recipe as a user does, with no network."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.helpers import ROOT


def run(recipe, *options, cwd, **variables):
    path = f"{cwd}/bin{os.pathsep}{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [ROOT / "recipes" / recipe / "run.sh", *map(str, options)]
    environment = os.environ | {"PATH": path, "HF_HUB_OFFLINE": "1"} | variables
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, encoding="utf-8")


def final_cer(done):
    assert done.returncode == 0, done.stderr
    return float(re.fullmatch(r"Test CER (\S+), WER \S+", done.stdout.splitlines()[-1])[1])
