import pytest

from newaconf import files


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    def fail_halfway():
        with files.replacing(tmp_path / "a") as partial:
            partial.write_text("half")
            raise OSError("disk full")

    (tmp_path / "a").write_text("old")
    with pytest.raises(OSError, match="disk full"):
        fail_halfway()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_a_set_that_was_half_replaced_has_no_marker(tmp_path, monkeypatch):
    first, second, marker = (tmp_path / name for name in "abc")
    files.write_outputs({first: b"1", second: b"1", marker: b"same"}, overwrite=False)

    def write_only_the_first(path, content):
        if path != first:
            raise KeyboardInterrupt
        path.write_bytes(content)

    monkeypatch.setattr(files, "write_atomically", write_only_the_first)
    with pytest.raises(KeyboardInterrupt):
        files.write_outputs({first: b"2", second: b"2", marker: b"same"}, overwrite=True)
    assert not marker.exists()
