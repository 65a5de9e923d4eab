"""A student of w2v-BERT, with 15 minutes of slr43 transcribed and the rest of its training audio not.

    python benchmarks/few_minutes.py OUT slr43-15min
    python benchmarks/distillation.py OUT

The first command trains the teacher, and builds a 5-gram from the same 15 minutes of transcripts.
"""

import sys
import time
from pathlib import Path

from slr43 import SHARED, read_slr54

import newaconf
from newaconf.data import read_manifest
from newaconf.scoring import score
from newaconf.utils.files import to_json_lines

DATA = SHARED / "data/slr43"
TIMED_CLIPS = 30


def distill(out: Path) -> Path:
    teacher, recordings = out / "slr43-15min", out / "untranscribed.jsonl"
    clips = [each.clip for each in read_manifest(DATA / "train.jsonl")]
    recordings.write_text(to_json_lines({"audio_filepath": str(clip.path.resolve())} for clip in clips))
    manifests = DATA / "train-15min.jsonl", DATA / "dev.jsonl"
    result = newaconf.distill(
        teacher / "model", recordings, *manifests, out / "student", lm=teacher / "words.arpa", device="cpu"
    )
    print(f"{result.epochs} epochs took {result.minutes:.0f} min on {result.device}")
    return result.model


def main(out: Path) -> None:
    student = newaconf.load(distill(out), device="cpu")
    splits = {name: read_manifest(DATA / f"{name}.jsonl") for name in ("dev", "test")}
    for name, utterances in (splits | {"slr54": read_slr54()}).items():
        transcripts = student.transcribe([each.clip for each in utterances])
        scores = score([each.text for each in utterances], [each.text for each in transcripts])
        print(f"{name}: CER {scores.cer:.2f}, WER {scores.wer:.2f}", flush=True)

    timed, speeds = splits["test"][:TIMED_CLIPS], []
    paths = [each.clip.path for each in timed]
    for asr in (newaconf.load(out / "slr43-15min/model", device="cpu"), student):
        asr.transcribe(paths[0], lm=False)  # The first call prepares the weights.
        start = time.perf_counter()
        asr.transcribe(paths, lm=False)
        speeds.append(sum(each.duration for each in timed) / (time.perf_counter() - start))
    print("RTFx from file to text: teacher {:.1f}, student {:.0f}".format(*speeds), end=", ")
    print(f"ratio {speeds[1] / speeds[0]:.0f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
