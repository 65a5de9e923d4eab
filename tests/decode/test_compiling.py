import runpy

import numba
import pytest

from newaconf.decode.compiling import compiled


@pytest.mark.parametrize("writable", [True, False])
def test_code_is_kept_if_there_is_a_place_for_it_and_runs_either_way(tmp_path, monkeypatch, writable):
    (tmp_path / "loop.py").write_text("def double(x): return 2 * x")
    if not writable:  # A file in the folder's place stops even root.
        (tmp_path / "__pycache__").touch()
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "__pycache__"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    assert compiled(runpy.run_path(str(tmp_path / "loop.py"), run_name=__name__)["double"])(21) == 42
    assert any(tmp_path.rglob("*.nbi")) is writable
