"""What `--beam`, and `--lm` without `tune`, do to greedy decoding's rates, for each head and family.

OUT keeps the language models and the encoded clips for the next run.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import torch
from slr43 import SHARED

import newaconf
from newaconf.data import Utterance, read_manifest
from newaconf.decode import BeamSearch, decode_greedily, final_dandas
from newaconf.inference import Recognizer
from newaconf.model import Encoded, Head
from newaconf.scoring import Scores, score
from newaconf.utils.files import to_json_lines
from newaconf.utils.tables import markdown_table

_SCORED_CLIPS_OF_A_SPEAKER = 6


@dataclass(frozen=True)
class Corpus:
    """The manifests to score, and the sources of each language model. None has a scored sentence."""

    splits: dict[str, Path]
    texts: dict[str, list[Path]]


@dataclass(frozen=True)
class System:
    name: str
    source: str | Path
    head: Head
    corpus: Corpus
    language: str | None = None


@dataclass(frozen=True)
class EncodedSplit:
    """For each clip: the reference, greedy decoding's text, and what `prepare_clip` takes."""

    references: list[str]
    greedy: list[str]
    clips: list[tuple[torch.Tensor, bool]]

    def searched(self, search: BeamSearch) -> Scores:
        found = search.transcripts([search.prepare_clip(*clip) for clip in self.clips])
        return score(self.references, [each.text for each in found])


def nepali() -> Corpus:
    folder = SHARED / "data/slr43"
    train = folder / "train.jsonl"
    texts = {
        "large": [SHARED / "data/text/nepali.txt.gz", train],
        "tiny": [folder / "train-15min.jsonl"],
        "pieces": [train],
    }
    return Corpus({name: folder / f"{name}.jsonl" for name in ("dev", "test")}, texts)


def english(text: Path, out: Path) -> Corpus:
    """LibriSpeech's speakers go to dev and test in turn, and their later clips to the language models."""
    parts: dict[str, list[Utterance]] = {"dev": [], "test": [], "rest": []}
    everything = read_manifest(SHARED / "data/librispeech/parakeet-expected.jsonl")
    for number, (_, group) in enumerate(groupby(everything, lambda each: each.clip.path.parts[-3])):
        clips = list(group)
        parts["test" if number % 2 else "dev"] += clips[:_SCORED_CLIPS_OF_A_SPEAKER]
        parts["rest"] += clips[_SCORED_CLIPS_OF_A_SPEAKER:]
    paths = {name: out / f"librispeech-{name}.jsonl" for name in parts}
    for name, clips in parts.items():
        rows = ({"audio_filepath": str(each.clip.path), "text": each.text.upper()} for each in clips)
        paths[name].write_text(to_json_lines(rows), "utf-8")
    rest = paths.pop("rest")
    return Corpus(paths, {"large": [text, rest], "tiny": [rest], "pieces": [text, rest]})


def systems(out: Path, rnnt: Path | None, w2v_bert: Path | None, text: Path | None) -> Iterator[System]:
    small, slr43 = SHARED / "checkpoints", nepali()
    yield System("indicconformer-rnnt", small / "indicconformer/small.nemo", "rnnt", slr43, "ne")
    yield System("kriti-rnnt", small / "kriti", "rnnt", slr43)
    if rnnt:
        yield System("trained-rnnt", rnnt, "rnnt", slr43)
    yield System("indicconformer-ctc", small / "indicconformer/small.nemo", "ctc", slr43, "ne")
    yield System("nemo3-ctc", small / "nemo3/small.nemo", "ctc", slr43)
    if w2v_bert:
        yield System("w2v-bert-ctc", w2v_bert, "ctc", slr43)
    if text:
        yield System("wav2vec2-ctc", "facebook/wav2vec2-base-960h", "ctc", english(text, out))


def language_model(system: System, kind: str, out: Path) -> Path:
    """As a user builds it. Nepali words are spelt alike by every model, so those files are shared."""
    is_shared = kind != "pieces" and system.corpus == nepali()
    path = out / f"{'nepali' if is_shared else system.name}-{kind}.arpa"
    if not path.exists():
        newaconf.build_lm(
            system.corpus.texts[kind],
            path,
            prune=(0, 0, 1),
            model=system.source,
            language=system.language,
            units="pieces" if kind == "pieces" else "words",
            exclude=list(system.corpus.splits.values()),
        )
    return path


def encode_split(asr: Recognizer, head: Head, manifest: Path, cache: Path) -> EncodedSplit:
    def keep(encoded: Encoded) -> list[tuple[str, tuple[torch.Tensor, bool]]]:
        rows = encoded.frames if head == "rnnt" else asr.model.log_probs(encoded.frames)
        clips = [clip[:length].clone() for clip, length in zip(rows, encoded.lengths, strict=True)]
        texts = [each.text for each in decode_greedily(asr.model, head, encoded)]
        return list(zip(texts, zip(clips, final_dandas(asr.model, encoded), strict=True), strict=True))

    utterances = read_manifest(manifest)
    if not cache.exists():
        torch.save(asr.map_encoded([each.clip for each in utterances], keep), cache)
    greedy, clips = zip(*torch.load(cache), strict=True)
    return EncodedSplit([each.text for each in utterances], list(greedy), list(clips))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--split", choices=("dev", "test"), default="test")
    parser.add_argument("--rnnt", type=Path, help="a model with an RNN-T head that was trained on slr43")
    parser.add_argument("--w2v-bert", type=Path, help="the slr43/model that few_minutes.py writes")
    parser.add_argument("--english", type=Path, help="plain text, such as Debian's `fortunes`, joined")
    parser.add_argument("--only", nargs="+", help="the names of some rows")
    options = parser.parse_args()
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)

    rows = []
    for system in systems(out, options.rnnt, options.w2v_bert, options.english):
        if options.only and system.name not in options.only:
            continue
        asr = newaconf.load(system.source, language=system.language)
        manifest, cache = system.corpus.splits[options.split], out / f"{system.name}-{options.split}.pt"
        split = encode_split(asr, system.head, manifest, cache)
        greedy, alone = (
            score(split.references, split.greedy),
            split.searched(asr.beam_search(False, head=system.head, beam=16)),
        )
        fused = [
            split.searched(asr.beam_search(language_model(system, kind, out), head=system.head))
            for kind in system.corpus.texts
        ]
        rows.append([system.name, *(f"{each.cer:.2f} / {each.wer:.2f}" for each in (greedy, alone, *fused))])
    print(
        markdown_table(["CER / WER", "Greedy", "--beam 16", "Large", "Tiny", "Pieces"], rows, left_columns=1)
    )


if __name__ == "__main__":
    main()
