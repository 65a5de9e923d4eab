"""What `--words` does to the WER, and how many of the words that training never saw it recovers.

OUT keeps the language models and the encoded clips for the next run.
"""

import argparse
import random
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from slr43 import SHARED
from untuned_fusion import EncodedSplit, System, encode_split, language_model, nepali

import newaconf
from newaconf.data import read_sentences
from newaconf.decode import BeamSearch
from newaconf.inference import Recognizer
from newaconf.inference.search import with_words
from newaconf.scoring import score
from newaconf.text import normalise
from newaconf.utils.tables import markdown_table

UNRELATED_WORDS = 10_000
# What `tune` chooses for the small NeMo model and the 5-gram on dev, with no list and a beam of 24.
TUNED = {"lm_weight": 0.8, "word_bonus": 3, "unseen_cost": 0.75, "blank_penalty": 1.5}


def vocabulary(*names: str) -> set[str]:
    sentences = (text for name in names for text in read_sentences(SHARED / "data" / name))
    return {word for text in sentences for word in normalise(text).split()}


def word_lists(split: str, alphabet: set[str]) -> dict[str, list[str]]:
    """Unseen words are in neither the training transcripts nor the language model's text."""
    spoken, known = vocabulary(f"slr43/{split}.jsonl"), vocabulary("slr43/train.jsonl", "text/nepali.txt.gz")

    def unrelated(words: set[str]) -> list[str]:
        return random.Random(0).sample(sorted(filter(alphabet.issuperset, words - spoken)), UNRELATED_WORDS)

    unseen, nepali_words = sorted(spoken - known), unrelated(known)
    return {
        "No list": [],
        "Unseen": unseen,
        "Unrelated Nepali": nepali_words,
        "Unrelated Newari": unrelated(vocabulary("text/newari-raw.txt.gz")),
        "Unseen and Nepali": unseen + nepali_words,
    }


def searches(asr: Recognizer, system: System, out: Path) -> Iterator[tuple[str, BeamSearch]]:
    yield "none", asr.beam_search(False, head=system.head)
    words = language_model(system, "large", out)
    yield "5-gram", asr.beam_search(words, head=system.head)
    if system.head == "ctc":
        yield "5-gram, tuned", asr.beam_search(words, **TUNED)
        yield "pieces", asr.beam_search(language_model(system, "pieces", out))


def measure(search: BeamSearch, split: EncodedSplit, unseen: set[str]) -> str:
    """The WER, the share of the unseen words that are in their clip's transcript, and the CPU time."""
    start = time.process_time()
    texts = [each.text for each in search.transcripts([search.prepare_clip(*clip) for clip in split.clips])]
    seconds = time.process_time() - start
    said = [Counter(word for word in normalise(text).split() if word in unseen) for text in split.references]
    found = sum((words & Counter(text.split())).total() for words, text in zip(said, texts, strict=True))
    recall = found / sum(words.total() for words in said)
    return f"{score(split.references, texts).wer:.2f} / {recall:.0%} / {seconds:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--split", choices=("dev", "test"), default="test")
    options = parser.parse_args()
    out, small, corpus = options.out.resolve(), SHARED / "checkpoints", nepali()
    out.mkdir(parents=True, exist_ok=True)

    rows, lists = [], {}
    for system in (
        System("nemo3-ctc", small / "nemo3/small.nemo", "ctc", corpus),
        System("indicconformer-rnnt", small / "indicconformer/small.nemo", "rnnt", corpus, "ne"),
    ):
        asr = newaconf.load(system.source, language=system.language)
        cache = out / f"{system.name}-{options.split}.pt"
        split = encode_split(asr, system.head, corpus.splits[options.split], cache)
        alphabet = {piece for piece in asr.model.tokenizer.pieces if len(piece) == 1}
        lists = lists or word_lists(options.split, alphabet)
        for name, search in searches(asr, system, out):
            search.transcripts([search.prepare_clip(*split.clips[0])])  # Compiling is not timed.
            tried = list(lists.values())[: None if system.head == "ctc" else 3]  # An RNN-T is slower.
            listed = (with_words(search, words) if words else search for words in tried)
            cells = [measure(each, split, set(lists["Unseen"])) for each in listed]
            rows.append([system.name, name, *cells, *[""] * (len(lists) - len(cells))])
    print(f"{len(lists['Unseen'])} unseen words. WER / unseen words recovered / CPU seconds:\n")
    print(markdown_table(["Model", "Language model", *lists], rows, left_columns=2))


if __name__ == "__main__":
    main()
