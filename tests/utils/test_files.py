import errno
import fcntl
import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from newaconf.utils import files


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    def fail_halfway():
        with files.replacing(tmp_path / "a") as partial:
            partial.write_text("half")
            raise OSError("disk full")

    (tmp_path / "a").write_text("old")
    with pytest.raises(OSError, match="disk full"):
        fail_halfway()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_a_set_that_was_half_replaced_has_no_marker_and_no_old_file(tmp_path, monkeypatch):
    first, second, stale, marker = (tmp_path / name for name in "abcd")
    files.write_outputs({first: b"1", second: b"1", stale: b"1", marker: b"same"}, overwrite=False)

    def replace_only_the_first(partial, path):
        if path != first:
            raise KeyboardInterrupt
        partial.rename(path)

    monkeypatch.setattr(Path, "replace", replace_only_the_first)
    with pytest.raises(KeyboardInterrupt):
        files.write_outputs({first: b"2", second: b"2", marker: b"same"}, overwrite=True, stale=[stale])
    assert [(path, path.read_bytes()) for path in tmp_path.iterdir()] == [(first, b"2")]


def test_a_set_is_written_through_links_even_to_one_file(tmp_path):
    (tmp_path / "b").symlink_to("a")
    files.write_outputs({tmp_path / name: b"new" for name in "abc"}, overwrite=False)
    assert (tmp_path / "b").is_symlink()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"] * 3


def test_writers_of_one_file_take_turns(tmp_path):
    def add_one(_):
        with files.replacing(tmp_path / "count") as partial:
            partial.write_text(str(int((tmp_path / "count").read_text()) + 1))

    (tmp_path / "count").write_text("0")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, range(60)))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["60"]


def test_on_a_disk_without_locks_two_writers_still_never_mix(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(errno.ENOLCK, "No locks available")))
    with files.replacing(tmp_path / "a") as partial:
        partial.write_text("first")
        files.write_atomically(tmp_path / "a", "second")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["first"]


def test_where_no_lock_can_be_made_files_that_are_already_there_are_no_error(tmp_path, monkeypatch):
    files.write_outputs({tmp_path / "a": b"same"}, overwrite=False)
    monkeypatch.setattr(os, "open", Mock(side_effect=OSError(errno.EROFS, "Read-only file system")))
    files.write_outputs({tmp_path / "a": b"same"}, overwrite=False)
    with pytest.raises(files.AlreadyExists):
        files.write_outputs({tmp_path / "a": b"other"}, overwrite=False)


@pytest.mark.parametrize("command", ["lm a.txt -o link.txt", "tokenizer a.txt link.txt"])
def test_overwrite_never_costs_an_input(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("जि वने", "utf-8")
    (tmp_path / "link.txt").symlink_to("a.txt")
    assert "one of the inputs" in cli(*command.split(), "--overwrite").err
    assert (tmp_path / "a.txt").read_text("utf-8") == "जि वने"


def test_a_large_file_is_hashed_again_only_if_it_may_have_changed(tmp_path, monkeypatch):
    path, reads, file_digest = tmp_path / "large", [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *given: reads.append(1) or file_digest(*given))
    for settling_seconds, content, total_reads in [(1000, bytes(1 << 20), 2), (-1, bytes(2 << 20), 3)]:
        monkeypatch.setattr("newaconf.utils.files._COARSEST_FILE_SECONDS", settling_seconds)
        path.write_bytes(content)
        assert files.file_sha256(path) == files.file_sha256(path) == hashlib.sha256(content).hexdigest()
        assert len(reads) == total_reads
    path.write_bytes(bytes(3 << 20))
    assert files.file_sha256(path) == hashlib.sha256(bytes(3 << 20)).hexdigest()


def test_a_recording_from_a_clock_that_runs_ahead_is_hashed_once(tmp_path, monkeypatch):
    path, reads, file_digest = tmp_path / "large", [], hashlib.file_digest
    path.write_bytes(bytes(100_000))
    os.utime(path, (time.time() + 3600,) * 2)
    monkeypatch.setattr(hashlib, "file_digest", lambda *given: reads.append(1) or file_digest(*given))
    monkeypatch.setattr(files, "time", SimpleNamespace(time=lambda: time.time() + 10))
    assert files.file_sha256(path) == files.file_sha256(path)
    assert len(reads) == 1
