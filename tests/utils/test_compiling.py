import errno
import logging
import runpy

import numba
import pytest

from newaconf.utils.compiling import compiled


@pytest.fixture
def run(tmp_path, monkeypatch, caplog):
    """Call a compiled function as a new process would, and return what it logged."""
    (tmp_path / "loop.py").write_text("def double(x): return 2 * x")
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    caplog.set_level(logging.INFO, "newaconf")

    def run():
        caplog.clear()
        double = compiled("doubling")(runpy.run_path(str(tmp_path / "loop.py"), run_name=__name__)["double"])
        assert (double(21), double(4)) == (42, 8)
        return caplog.messages

    return run


@pytest.mark.parametrize("read_only", [False, True])
def test_only_the_first_run_compiles_and_it_says_so(tmp_path, run, read_only):
    if read_only:  # A file in the folder's place stops even root.
        (tmp_path / "__pycache__").touch()
    (message,) = run()
    assert message.startswith("Compiling doubling")
    assert not run()
    assert any((tmp_path / ("home" if read_only else "__pycache__")).rglob("*.nbi"))


def test_with_no_place_for_the_code_it_runs_and_names_the_cure(tmp_path, run):
    for name in ("__pycache__", "home"):
        (tmp_path / name).touch()
    (message,) = run()
    assert "NUMBA_CACHE_DIR" in message


@pytest.mark.parametrize(("failing", "code"), [("save", errno.ENOSPC), ("load", errno.EACCES)])
def test_it_runs_if_the_disk_is_full_or_the_cache_is_another_users(run, monkeypatch, failing, code):
    def fail(*_):
        raise OSError(code, "Failed")

    monkeypatch.setattr(numba.core.caching.IndexDataCacheFile, failing, fail)
    assert "NUMBA_CACHE_DIR" in run()[-1]


@pytest.mark.parametrize(("pattern", "size"), [("*.nbi", 0), ("*.nbc", 100)])
def test_code_that_a_power_cut_left_incomplete_is_compiled_again(tmp_path, run, pattern, size):
    run()
    (path,) = tmp_path.rglob(pattern)
    path.write_bytes(path.read_bytes()[:size])
    assert run()
    assert not run()
