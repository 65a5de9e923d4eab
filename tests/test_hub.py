"""The Hub's client is replaced throughout: these tests reach no network."""

from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from newaconf import hub


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("ilprl-docse/Nwacha_Muna_A_Newari_ASR_Dataset", True),
        ("owner/name@v1.0", True),
        ("here/mistyped", False),
        ("corpus/table.csv", False),
        ("./owner/name", False),
        ("name", False),
    ],
)
def test_ids_are_told_from_paths(source, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("here").mkdir()
    assert hub.is_hub_id(source) is expected


def test_the_revision_and_patterns_reach_the_client(monkeypatch):
    calls = []
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *a, **k: calls.append((a, k)) or "cache")
    assert hub.download("owner/name@v2", ("*.parquet",), "dataset") == Path("cache")
    assert calls == [
        (("owner/name",), {"repo_type": "dataset", "revision": "v2", "allow_patterns": ["*.parquet"]})
    ]


@pytest.mark.parametrize(
    ("error", "cure"),
    [
        (
            GatedRepoError,
            "Accept its terms at https://huggingface.co/datasets/owner/name, run `hf auth login`",
        ),
        (RepositoryNotFoundError, "Check the name"),
        (RevisionNotFoundError, "no revision 'v2'"),
        (ConnectionRefusedError, "give its folder instead"),
    ],
)
def test_a_refused_download_says_what_to_do(cli, tmp_path, monkeypatch, error, cure):
    def refuse(*_, **__):
        raise error.__new__(error, "refused")  # The constructors want an HTTP response, whose type varies.

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    result = cli("prepare", "owner/name@v2", tmp_path / "out")
    assert (result.status, cure in result.err) == (1, True)
    assert not (tmp_path / "out").exists()
