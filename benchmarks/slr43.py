"""The material that the search benchmarks share: a small NeMo model, real speech and a 5-gram's text."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

import newaconf
from newaconf.audio import Samples, read_audio
from newaconf.data import CorpusEntry, open_corpus, read_manifest, read_sentences
from newaconf.decode import BeamSearch, SearchSettings
from newaconf.experiments.tune import explore
from newaconf.inference import Recognizer
from newaconf.lm import NGrams
from newaconf.lm.estimate import estimate
from newaconf.scoring import Scores, score
from newaconf.text import normalise

SHARED = Path(os.environ.get("NEWACONF_SHARED", Path(__file__).resolve().parents[2] / "shared"))


@dataclass(frozen=True)
class Split:
    texts: list[str]
    audio: list[Samples]
    log_probs: list[Tensor]
    greedy: Scores

    def decode(self, search: BeamSearch) -> list[str]:
        return [
            each.text for each in search.transcripts([search.prepare_clip(clip) for clip in self.log_probs])
        ]


def load_model(device: str) -> Recognizer:
    return newaconf.load(SHARED / "checkpoints/nemo3/small.nemo", device=device)


def load_split(asr: Recognizer, name: str, limit: int | None = None) -> Split:
    utterances = read_manifest(SHARED / f"data/slr43/{name}.jsonl")[:limit]
    texts, audio = (
        [each.text for each in utterances],
        [read_audio(each.clip, asr.sample_rate) for each in utterances],
    )
    log_probs = [asr.log_probs(clip, asr.sample_rate).to(asr.model.device) for clip in audio]
    greedy = score(texts, [each.text for each in asr.transcribe(audio, asr.sample_rate)])
    return Split(texts, audio, log_probs, greedy)


def read_slr54() -> list[CorpusEntry]:
    """Twenty original clips, from other microphones and both sexes."""
    return list(open_corpus(SHARED / "data/slr54").entries())


def estimate_lm(order: int = 5, split: Callable[[str], Sequence[str]] = str.split) -> NGrams:
    """From the OpenSLR 54 phrases and the training transcripts, with no line dropped."""
    sources = (SHARED / "data/text/nepali.txt.gz", SHARED / "data/slr43/train.jsonl")
    return estimate(
        (split(normalise(text)) for path in sources for text in read_sentences(path)), order, (0, 0, 1)
    )


def tuned(search: BeamSearch, dev: Split) -> BeamSearch:
    def evaluate(settings: SearchSettings) -> Scores:
        return score(dev.texts, dev.decode(search.with_settings(settings)))

    return search.with_settings(explore(evaluate, dev.greedy, search.settings).best)
