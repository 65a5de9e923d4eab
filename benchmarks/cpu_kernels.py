"""What each CPU trick is worth: how much longer the same work takes without it.

    OMP_NUM_THREADS=1 python benchmarks/cpu_kernels.py [TRICK ...]

The two sides take turns, and the figure is the median ratio of their CPU times, so a busy machine does
little harm. Models have random weights. A trick that saves under 3% everywhere should be deleted.
"""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from statistics import median
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional

from newaconf.model import ConformerConfig, ConformerModel, EncoderConfig, conformer, cpu_kernels, w2v_bert
from newaconf.text import Tokenizer
from newaconf.train import load_config
from newaconf.utils.tables import markdown_table

RATE, ROUNDS = 16_000, 5
Work = Callable[[], object]


def noise(clips: int, seconds: int) -> tuple[Tensor, Tensor]:
    return 0.1 * torch.randn(clips, seconds * RATE), torch.full((clips,), seconds * RATE)


def conformer_model(preset: str) -> ConformerModel:
    encoder: EncoderConfig = load_config(preset, fine_tuning=False).encoder
    tokenizer = Tokenizer.from_pieces(["<unk>", *map(str, range(127))])
    return ConformerModel(ConformerConfig(encoder=encoder), tokenizer)


def training_step(preset: str, clips: int, seconds: int) -> Work:
    model, batch = conformer_model(preset).train(), noise(clips, seconds)
    model.set_dropout(0.1)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        model.log_probs(model(*batch).frames).mean().backward()
        optimizer.step()

    return step


def conformer_encoding(clips: int, seconds: int) -> Work:
    return torch.no_grad()(partial(conformer_model("paper").eval(), *noise(clips, seconds)))


def w2v_bert_encoding(seconds: int) -> Work:
    """Two layers of the released size."""
    encoder = w2v_bert.W2vBertEncoder(w2v_bert.W2vBertEncoderConfig(2, 1024, 16, 4096, 31, 64, 8))
    batch = noise(1, seconds)
    return torch.no_grad()(partial(encoder, *batch))


WORK = {
    "training the default model, 16 clips of 4 s": partial(training_step, "scratch", 16, 4),
    "training NepConformer, 2 clips of 10 s": partial(training_step, "paper", 2, 10),
    "encoding with NepConformer, 6 clips of 5 s": partial(conformer_encoding, 6, 5),
    "encoding with w2v-BERT, 5 s": partial(w2v_bert_encoding, 5),
}
TRAIN_SMALL, TRAIN_LARGE, ENCODE_CONFORMER, ENCODE_W2V_BERT = WORK


def torch_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout: nn.Dropout) -> Tensor:
    return functional.scaled_dot_product_attention(query, key, value, bias, dropout.p)


# For each trick: the patch that puts torch's own code in its place, and the work that it should speed up.
TRICKS = {
    "dropout": (patch.object(cpu_kernels.Dropout, "forward", nn.Dropout.forward), [TRAIN_SMALL, TRAIN_LARGE]),
    "attention": (patch.object(conformer, "biased_attention", torch_attention), [TRAIN_LARGE]),
    "subsampling": (patch.object(cpu_kernels.SubsamplingConv2d, "forward", nn.Conv2d.forward), [TRAIN_LARGE]),
    "by-clip": (
        patch.object(conformer, "is_quicker_by_clip", lambda *_: False),
        [TRAIN_LARGE, ENCODE_CONFORMER],
    ),
    "int8": (patch.object(w2v_bert, "HAS_INT8", False), [ENCODE_W2V_BERT]),
    "huge-pages": (None, [TRAIN_SMALL, TRAIN_LARGE, ENCODE_CONFORMER]),
}


@cache
def warmed_up(work: str) -> Work:
    run = WORK[work]()
    run()
    return run


def cpu_seconds(work: str) -> float:
    run = warmed_up(work)
    start = time.process_time()
    run()
    return time.process_time() - start


@contextmanager
def timer_process(huge_pages: bool) -> Iterator[Callable[[str], float]]:
    """torch reads this setting once, so each side needs a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with patch.dict(os.environ, THP_MEM_ALLOC_ENABLE=str(int(huge_pages))):
            pool.submit(int).result()
        yield lambda work: pool.submit(cpu_seconds, work).result()


def measure(trick: str) -> Iterator[tuple[str, list[float]]]:
    """For each kind of work, the time without the trick over the time with it, in each round."""
    removal, works = TRICKS[trick]
    if removal is None:
        with timer_process(True) as with_trick, timer_process(False) as without_trick:
            for work in works:
                yield work, [without_trick(work) / with_trick(work) for _ in range(ROUNDS)]
        return
    for work in works:
        ratios = []
        for _ in range(ROUNDS):
            seconds = cpu_seconds(work)
            with removal:
                ratios.append(cpu_seconds(work) / seconds)
        yield work, ratios


def main() -> None:
    rows = [
        [trick, work, f"{median(ratios):.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}"]
        for trick in sys.argv[1:] or TRICKS
        for work, ratios in measure(trick)
    ]
    print(markdown_table(["Trick", "Work", "Time without it", "Range"], rows))


if __name__ == "__main__":
    main()
