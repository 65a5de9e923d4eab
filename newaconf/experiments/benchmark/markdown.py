"""The leaderboard as a page, made from what benchmark.json holds."""

import html
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from newaconf.experiments.benchmark.ranking import PRIMARY

_TITLES = {"pi_wer": "PI WER", "pi_cer": "PI CER", "wer": "Raw WER", "cer": "Raw CER"}
_MARKUP = re.compile(r"[\\`*_\[\]|~$]")
_GAPS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")


def to_markdown(results: Mapping[str, Any]) -> str:
    view, ranked = results["view"], results["ranked"]
    blocks = [
        "# Benchmark",
        f"{view['utterances']:,} utterances, frozen as `{view['sha256']}`. Rates are in percent, with "
        f"{results['protocol']['confidence']:.0%} bootstrap intervals. PI is punctuation-insensitive.",
    ]
    if ranked:
        rows = ([str(each["rank"]), _text(each["name"]), *_rates(each["metrics"])] for each in ranked)
        blocks.append(_table(["Rank", "System", *_TITLES.values()], rows))
    if results["not_ranked"]:
        rows = ([_text(each["name"]), _text(each["reason"])] for each in results["not_ranked"])
        blocks += ["## Not ranked", _table(["System", "Reason"], rows)]
    if results["comparisons"]:
        blocks += [
            "## Paired tests",
            "The gap is the second system's PI WER less the first's. Holm's p allows for testing every pair.",
            _table(["First", "Second", "Gap", "p", "Holm's p"], map(_comparison, results["comparisons"])),
        ]
    if ranked:
        for source, count in view["sources"].items():
            rows = ([_text(each["name"]), *_rates(each["sources"][source])] for each in ranked)
            blocks += [
                f"## {_text(source)}: {count:,} utterances",
                _table(["System", *_TITLES.values()], rows),
            ]
        rows = ([_text(each["name"]), f"`{each['runs'][0]['sha256']}`"] for each in ranked)
        blocks += ["## Prediction hashes", _table(["System", "SHA-256 of both runs"], rows)]
    return "\n\n".join(blocks) + "\n"


def _comparison(pair: Mapping[str, Any]) -> list[str]:
    gap = pair["gaps"][PRIMARY]
    return [
        _text(pair["first"]),
        _text(pair["second"]),
        _rate(gap),
        f"{gap['p']:.4f}",
        f"{gap['p_holm']:.4f}",
    ]


def _rates(metrics: Mapping[str, Any]) -> list[str]:
    return [_rate(metrics[metric]) for metric in _TITLES]


def _rate(rate: Mapping[str, Any]) -> str:
    low, high = rate["interval"]
    return f"{rate['percent']:.4f} ({low:.2f} to {high:.2f})"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def _text(written: str) -> str:
    """HTML is escaped with entities, since not every kind of Markdown honours a backslash before `<`."""
    return _MARKUP.sub(r"\\\g<0>", html.escape(_GAPS.sub(" ", written).strip(), quote=False))
