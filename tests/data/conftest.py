import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile

RATE = 8000


class Workshop:
    """Builds small corpora in `source`, and reads back what `prepare` writes in `out`."""

    def __init__(self, folder):
        self.source, self.out = folder / "मेरो corpus", folder / "out"
        self.source.mkdir()

    @staticmethod
    def wav(seconds, level=0.25, channels=1):
        stream = io.BytesIO()
        subtype = "PCM_16" if np.isfinite(level) else "FLOAT"
        soundfile.write(
            stream, np.full((round(seconds * RATE), channels), level), RATE, subtype, format="WAV"
        )
        return stream.getvalue()

    def write(self, name, content):
        path = self.source / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def audio(self, name, seconds=0.5, level=0.25):
        return self.write(name, self.wav(seconds, level))

    def manifest(self, name, rows):
        return self.write(name, "".join(json.dumps(row) + "\n" for row in rows))

    def parquet(self, name, rows):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), self.write(name, b""))

    def table(self, count=10):
        for number in range(count):
            self.audio(f"clips/{number}.wav")
        lines = [f"clips/{number}.wav,वाक्य {number}\n" for number in range(count)]
        return self.write("metadata.csv", "audio,text\n" + "".join(lines))

    def rows(self, *names):
        paths = [self.out / f"{name}.jsonl" for name in names or ("train", "dev", "test")]
        return [json.loads(line) for path in paths for line in path.read_bytes().splitlines()]

    def snapshot(self):
        files = [path for path in self.out.rglob("*") if path.is_file()]
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


@pytest.fixture(autouse=True)
def _own_records(tmp_path_factory, monkeypatch):
    """`prepare` records its splits, and many tests make the same corpus."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def shop(tmp_path):
    return Workshop(tmp_path)
