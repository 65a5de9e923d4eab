"""Kriti's four metrics and its ranks, with intervals and a test for each pair of systems."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import combinations
from typing import Any

import jiwer
import numpy as np

from newaconf.experiments.benchmark.view import View
from newaconf.scoring.rates import FORMS, Errors
from newaconf.scoring.significance import bootstrap_interval, holm_adjusted, paired_p_value

PRIMARY = "pi_wer"

_METRICS = {
    "pi_wer": (FORMS["pi"], jiwer.process_words),
    "pi_cer": (FORMS["pi"], jiwer.process_characters),
    "wer": (FORMS["raw"], jiwer.process_words),
    "cer": (FORMS["raw"], jiwer.process_characters),
}


@dataclass(frozen=True)
class Tally:
    """The errors and the reference length of each utterance."""

    errors: np.ndarray
    lengths: np.ndarray

    @property
    def ratio(self) -> Fraction:
        return Fraction(int(self.errors.sum()), max(int(self.lengths.sum()), 1))

    def as_dict(self) -> dict[str, Any]:
        return {
            "percent": round(100 * float(self.ratio), 4),
            "interval": [round(end, 4) for end in bootstrap_interval(self.errors, self.lengths)],
            "errors": int(self.errors.sum()),
            "length": int(self.lengths.sum()),
        }


Tallies = Mapping[str, Tally]


def count_errors(view: View, hypotheses: Sequence[str]) -> Tallies:
    tallies = {}
    for metric, (rewrite, align) in _METRICS.items():
        counts = [
            Errors.counted(align(rewrite(sample.reference), rewrite(hypothesis)))
            for sample, hypothesis in zip(view.samples, hypotheses, strict=True)
        ]
        tallies[metric] = Tally(np.array([c.total for c in counts]), np.array([c.length for c in counts]))
    return tallies


def rank(systems: Mapping[str, Tallies]) -> dict[str, int]:
    """Each system's rank, best first. Equal ratios share one (1, 1, 3), and no other metric parts them."""
    ratios = {name: tallies[PRIMARY].ratio for name, tallies in systems.items()}
    ordered = sorted(ratios.values())
    return {name: ordered.index(ratios[name]) + 1 for name in sorted(ratios, key=ratios.__getitem__)}


def describe(tallies: Tallies, view: View) -> dict[str, Any]:
    """A system's metrics over the whole view, and over each source."""

    def metrics(chosen: np.ndarray | slice) -> dict[str, Any]:
        return {name: Tally(t.errors[chosen], t.lengths[chosen]).as_dict() for name, t in tallies.items()}

    source_ids = np.array([sample.source_id for sample in view.samples])
    sources = {source: metrics(source_ids == source) for source in view.sources}
    return {"metrics": metrics(slice(None)), "sources": sources}


def compare(systems: Mapping[str, Tallies]) -> list[dict[str, Any]]:
    """For each pair in order, the second system's rates less the first's, and how sure that gap is."""
    pairs = list(combinations(systems, 2))
    rows: list[dict[str, Any]] = [{"first": first, "second": second, "gaps": {}} for first, second in pairs]
    for metric in _METRICS:
        tallies = [(systems[first][metric], systems[second][metric]) for first, second in pairs]
        gaps = [Tally(second.errors - first.errors, first.lengths) for first, second in tallies]
        p_values = [paired_p_value(gap.errors) for gap in gaps]
        for row, gap, p, adjusted in zip(rows, gaps, p_values, holm_adjusted(p_values), strict=True):
            row["gaps"][metric] = gap.as_dict() | {"p": round(p, 6), "p_holm": round(adjusted, 6)}
    return rows
