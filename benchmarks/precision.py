"""What each precision costs in accuracy, and gains in speed on one core.

    OMP_NUM_THREADS=1 python benchmarks/precision.py accuracy [--manifest M --model MODEL --clips N]
    OMP_NUM_THREADS=1 python benchmarks/precision.py speed

`accuracy` scores the small checkpoints on slr43's dev clips, or else MODEL. Where the CPU has no bfloat16,
those products are computed in float32 from rounded values and rounded again, as the instructions do it.
`speed` encodes noise with Conformers of several widths, and compares CPU times.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from slr43 import SHARED
from torch import Tensor
from torch.nn import functional

import newaconf
from newaconf.data import read_manifest
from newaconf.inference import Recognizer
from newaconf.model import ConformerConfig, ConformerModel, EncoderConfig, Precision, encode_in, has_fast_bf16
from newaconf.scoring import score
from newaconf.text import Tokenizer
from newaconf.utils.tables import markdown_table

SMALL = ["nemo3/small.nemo", "nepconformer/small.nemo", "indicconformer/small.nemo", "kriti/kriti.nemo"]
PRECISIONS: list[Precision] = ["fp32", "int8", "bf16"]


def by_way_of_float32(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def emulated(x: Tensor, weight: Tensor, bias: Tensor | None = None, *geometry: Any) -> Tensor:
        return product(x.float(), weight.float(), bias if bias is None else bias.float(), *geometry).to(
            x.dtype
        )

    return emulated


def accuracy(options: argparse.Namespace) -> Iterator[list[str]]:
    rows = read_manifest(options.manifest)[: options.clips]
    clips, references = [each.clip for each in rows], [each.text.casefold() for each in rows]
    sources = options.model or [SHARED / "checkpoints" / name for name in SMALL]
    for source in sources:
        is_multilingual = "indicconformer" in str(source) or "kriti" in str(source)
        model = newaconf.load(source, language="ne" if is_multilingual else None, device="cpu").model
        for head in model.heads:
            rates = []
            for precision in options.precisions:
                with ExitStack() as patches:
                    if precision == "bf16" and not has_fast_bf16(model.device):
                        for name in ("linear", "conv2d"):
                            emulated = by_way_of_float32(getattr(functional, name))
                            patches.enter_context(patch.object(functional, name, emulated))
                    transcripts = Recognizer(model, "cpu", precision).transcribe(clips, head=head, lm=False)
                scores = score(references, [each.text.casefold() for each in transcripts])
                rates.append(f"{scores.cer:.2f} / {scores.wer:.2f}")
            yield ["/".join(Path(source).parts[-2:]), head, *rates]


@torch.no_grad()
def speed() -> Iterator[list[str]]:
    clips, tokenizer = list(0.1 * torch.randn(6, 5 * 16_000)), Tokenizer.from_pieces(["<unk>", "a"])
    for width in (96, 128, 192, 256, 512):
        encoder = EncoderConfig(layers=6, width=width, subsampling_channels=width)
        model, seconds = ConformerModel(ConformerConfig(encoder=encoder), tokenizer).eval(), {}
        for precision in PRECISIONS[:2] * 3:
            start = time.process_time()
            encode_in(precision, model, clips)
            seconds[precision] = min(seconds.get(precision, torch.inf), time.process_time() - start)
        yield [str(width), f"{seconds['fp32'] / seconds['int8']:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["accuracy", "speed"])
    parser.add_argument("--model", action="append")
    parser.add_argument("--manifest", type=Path, default=SHARED / "data/slr43/dev.jsonl")
    parser.add_argument("--clips", type=int, help="score only the first so many")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    options = parser.parse_args()
    if options.what == "speed":
        print(markdown_table(["Width", "int8 is faster by"], list(speed())))
    else:
        print(markdown_table(["Model", "Head", *options.precisions], list(accuracy(options))))


if __name__ == "__main__":
    main()
