"""The precision and recall of `newaconf search`, beside those of searching the transcripts' text.

    python benchmarks/spotting.py MODEL limbu|slr43 SPLIT... [--lm ARPA]

The list has every word of at least five letters in the split's references, and as many words of the training
transcripts that the split lacks, drawn at random. A hit is right if its clip's reference has that whole word,
up to the number of times that it has it. The references have no word times, so a clip is the unit.
"""

import argparse
import random
import time
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import cycle
from pathlib import Path

import numpy as np
from rapidfuzz.distance import Levenshtein
from slr43 import SHARED
from torch import Tensor

import newaconf
from newaconf.audio import Clip
from newaconf.audio.segmentation import Window
from newaconf.data import Utterance, read_manifest
from newaconf.model import CtcModel, Encoded
from newaconf.spotting import DEFAULT_THRESHOLD, LatticeCache, Spotter
from newaconf.spotting.lattice import Lattice, join
from newaconf.text import normalise

MIN_LETTERS = 5
Found = tuple[int, str, float]  # A clip's number, a word and a score.


class Queries:
    def __init__(self, corpus: str, split: str) -> None:
        manifest = SHARED / f"data/{corpus}/{split}.jsonl"
        self.utterances = read_manifest(manifest)
        self.spoken = Counter(long_words(self.utterances))
        present = {word for _, word in self.spoken}
        self.known = {word for _, word in long_words(read_manifest(manifest.with_stem("train")))}
        self.words = sorted(present) + random.Random(0).sample(sorted(self.known - present), len(present))

    def curve(self, found: Iterable[Found]) -> np.ndarray:
        """The threshold, the precision and the recall at each distinct score, from the highest down."""
        left, right, points = self.spoken.copy(), 0, {}
        for count, (clip, word, score) in enumerate(sorted(found, key=lambda each: -each[2]), 1):
            right += left[clip, word] > 0
            left[clip, word] -= 1
            points[score] = score, right / count, right / self.spoken.total()
        return np.array(list(points.values())).T

    def whole_words(self, texts: Sequence[str]) -> list[Found]:
        return [each for each in self.near_words(texts) if each[2] == 1]

    def substrings(self, texts: Sequence[str]) -> list[Found]:
        return [
            (clip, word, 1.0)
            for clip, text in enumerate(texts)
            for word in self.words
            for _ in range(text.count(word))
        ]

    def near_words(self, texts: Sequence[str]) -> list[Found]:
        return [
            (clip, word, score)
            for clip, text in enumerate(texts)
            for written in text.split()
            for word in self.words
            if (score := Levenshtein.normalized_similarity(word, written, score_cutoff=0.5))
        ]


def long_words(utterances: Sequence[Utterance]) -> list[tuple[int, str]]:
    words = [(clip, word) for clip, each in enumerate(utterances) for word in normalise(each.text).split()]
    return [(clip, word.lower()) for clip, word in words if len(word) >= MIN_LETTERS]


def recall_at(curve: np.ndarray, precision: float) -> float:
    return curve[2][curve[1] >= precision].max(initial=0)


def precision_at(curve: np.ndarray, recall: float) -> float:
    return curve[1][curve[2] >= recall].max(initial=0)


def spot(spotter: Spotter, lattices: Sequence[Lattice], clips: Sequence[Clip]) -> list[Found]:
    found = map(spotter.find, lattices, clips)
    return [(number, hit.word, hit.score) for number, hits in enumerate(found) for hit in hits]


def encode_once(model: CtcModel) -> None:
    """Each decoder is given the same batches, and a large encoder would take minutes over them."""
    encode, results = model.encode, {}

    def remembering(audio: Tensor, lengths: Tensor) -> Encoded:
        key = audio.numpy(force=True).tobytes()
        if key not in results:
            results[key] = encode(audio, lengths)
        return results[key]

    model.encode = remembering


def time_an_hour(
    model: CtcModel, queries: Queries, lattices: Sequence[Lattice], clips: Sequence[Clip]
) -> None:
    """The split's lattices are repeated, as one recording, until they come to an hour."""
    lengths = [int(lattice["time"][-1]) / 1000 for lattice in lattices]
    parts, start = [], 0.0
    for lattice, seconds in cycle(zip(lattices, lengths, strict=True)):
        parts.append((Window(start, start, start + seconds, start + seconds), lattice[1:-1]))
        if (start := start + seconds) > 3600:
            break
    hour, size = join(parts), sum(len(zlib.compress(each.tobytes())) for each in lattices)
    print(f"An hour takes {size / sum(lengths) * 3600 / 1e6:.1f} MB in the cache.")
    for count in (10, 500):
        began = time.process_time()
        words = random.Random(0).sample(sorted({*queries.words, *queries.known}), count)
        Spotter(model, words, DEFAULT_THRESHOLD).find(hour, clips[0])
        print(f"{count} words in an hour: {time.process_time() - began:.1f} s of CPU time.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("corpus")
    parser.add_argument("splits", nargs="+")
    parser.add_argument("--lm", type=Path)
    arguments = parser.parse_args()
    asr = newaconf.load(arguments.model)
    model, cache = asr.model, LatticeCache(asr.model, batch_size=32)
    encode_once(model)
    decoders = {"greedy": None} | ({"fused": asr.beam_search(arguments.lm)} if arguments.lm else {})

    for split in arguments.splits:
        queries = Queries(arguments.corpus, split)
        clips = [each.clip for each in queries.utterances]
        lattices = list(cache.lattices(clips))
        print(f"\n{split}: {len(queries.words)} words, spoken {queries.spoken.total()} times.")
        curves = []
        for name, lists in {"one list": [queries.words], "a word at a time": zip(queries.words)}.items():
            found = [each for words in lists for each in spot(Spotter(model, words, 0.15), lattices, clips)]
            curves.append(curve := queries.curve(found))
            _, precision, recall = curve[:, curve[0] >= DEFAULT_THRESHOLD][:, -1]
            print(f"At the default threshold, {name}: precision {precision:.1%}, recall {recall:.1%}.")

        print("| Text search | Precision | Recall | Recall at that precision: by edit distance", end=" ")
        print("| With one list | A word at a time | With one list, precision at twice the recall |")
        for decoder, search in decoders.items():
            texts = [
                normalise(each.text) for each in asr.transcribe(clips, head="ctc", lm=False, search=search)
            ]
            near = queries.curve(queries.near_words(texts))
            for method in (queries.whole_words, queries.substrings):
                _, precision, recall = queries.curve(method(texts))[:, -1]
                figures = [precision, recall, *(recall_at(curve, precision) for curve in (near, *curves))]
                figures.append(precision_at(curves[0], 2 * recall))
                print(f"| {decoder}, {method.__name__} |", *(f"{each:.1%} |" for each in figures), flush=True)
    time_an_hour(model, queries, lattices, clips)


if __name__ == "__main__":
    main()
