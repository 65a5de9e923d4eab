"""How close an export's transcripts come to those of `transcribe`, why they differ, and how fast they are.

    OMP_NUM_THREADS=1 python benchmarks/export.py accuracy OUT [MODEL ...]
    OMP_NUM_THREADS=1 python benchmarks/export.py causes [MODEL ...]
    OMP_NUM_THREADS=1 python benchmarks/export.py speed OUT

`accuracy` exports each model into OUT, unless it is there already, and runs it on slr43's dev clips with the
runtimes' default settings. `causes` gives our own encoder features that differ from its own in one of the
ways that sherpa-onnx's do. `speed` exports the full-size NepConformer with random weights. The default models
are the small checkpoints.
"""

import argparse
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx_asr
import onnxruntime
import torch
from sherpa_onnx import OfflineRecognizer
from slr43 import SHARED
from torch import Tensor
from torch.nn import functional

from newaconf.audio import Samples, read_audio
from newaconf.data import Utterance, read_manifest
from newaconf.decode import decode_greedily
from newaconf.inference import Recognizer
from newaconf.model import LOG_GUARD, ConformerConfig, ConformerModel, slaney_corners, standardise
from newaconf.port import export_onnx, open_model
from newaconf.scoring import score
from newaconf.utils.tables import markdown_table

RATE = 16_000
SMALL = [
    SHARED / "checkpoints" / name
    for name in ("nepconformer/small.nemo", "indicconformer/small.nemo", "kriti/kriti.nemo")
]
SUFFIXES = (".onnx", ".int8.onnx")
LOADERS = {"ctc": ("from_omnilingual_asr_ctc", "from_nemo_ctc"), "rnnt": ("from_transducer",)}
STEMS = {
    "from_omnilingual_asr_ctc": ("model-samples",),
    "from_nemo_ctc": ("model",),
    "from_transducer": ("encoder-model", "decoder", "joiner"),
}
CAUSES = {
    "Frames 5 ms later": {"later"},
    "A floor under the energies": {"floor"},
    "Povey's window": {"povey"},
    "Mels up to 7.6 kHz": {"top"},
    "All four, as for a transducer": {"later", "floor", "povey", "top"},
    "No partly filled last frame": {"last"},
}


def load(source: Path) -> ConformerModel:
    model = open_model(source, language="ne" if "indicconformer" in str(source) else None)
    return model.as_a(ConformerModel, "This benchmark").eval()


def graph_files(folder: Path, loader: str, suffix: str) -> list[Path]:
    return [folder / (stem + suffix) for stem in STEMS[loader]]


def in_sherpa(folder: Path, loader: str, suffix: str) -> Callable[[Samples], str]:
    files = map(str, (*graph_files(folder, loader, suffix), folder / "tokens.txt"))
    options = {"model_type": "nemo_transducer"} if loader == "from_transducer" else {}
    recognizer = getattr(OfflineRecognizer, loader)(*files, **options)

    def recognize(clip: Samples) -> str:
        stream = recognizer.create_stream()
        stream.accept_waveform(RATE, clip)
        recognizer.decode_stream(stream)
        return stream.result.text

    return recognize


def in_onnx_asr(folder: Path, head: str) -> Callable[[Samples], str]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnx_asr.load_model(f"nemo-conformer-{head}", folder, sess_options=options).recognize


def compared(texts: Sequence[str], ours: Sequence[str], theirs: Sequence[str]) -> str:
    """The CER, and in brackets the share of our characters that differ."""
    return f"{score(texts, theirs).cer:.2f} ({score(ours, theirs).cer:.1f})"


def accuracy(
    source: Path, out: Path, rows: Sequence[Utterance], clips: Sequence[Samples]
) -> Iterator[list[str]]:
    model, folder = load(source), out / source.parent.name
    if not (folder / "tokens.txt").exists():
        export_onnx(model, folder)
    model.danda_head = None  # An export has none.
    asr, texts = Recognizer(model, "cpu", "fp32"), [row.text for row in rows]
    for head in model.heads:
        ours = [each.text for each in asr.transcribe([row.clip for row in rows], head=head, lm=False)]
        start = [folder.name, head, f"{score(texts, ours).cer:.2f}"]
        for loader in LOADERS[head]:
            found = (list(map(in_sherpa(folder, loader, suffix), clips)) for suffix in SUFFIXES)
            yield [*start, loader, *map(partial(compared, texts, ours), found), megabytes(folder, loader)]
        yield [*start, "onnx-asr", compared(texts, ours, list(map(in_onnx_asr(folder, head), clips))), "", ""]


def megabytes(folder: Path, loader: str) -> str:
    sizes = (sum(path.stat().st_size for path in graph_files(folder, loader, each)) for each in SUFFIXES)
    return " / ".join(f"{size / 1e6:.1f}" for size in sizes)


def features_with(causes: Collection[str], model: ConformerModel, clip: Samples) -> Tensor:
    """The model's features [1, frames, mels], but for the `causes`."""
    frontend, config = model.frontend, model.config.frontend
    audio = torch.from_numpy(clip)[config.hop // 2 if "later" in causes else 0 :]
    audio = audio - config.preemphasis * functional.pad(audio[:-1], (1, 0))
    window, filters = frontend.window ** (0.85 if "povey" in causes else 1), frontend.filters
    if "top" in causes:
        corners, hz = slaney_corners(config.mels, 7600), np.linspace(0, RATE / 2, filters.shape[1])
        triangles = np.lib.stride_tricks.sliding_window_view(corners, 3)
        filters = torch.tensor(np.array([np.interp(hz, at, (0, 2 / (at[2] - at[0]), 0)) for at in triangles]))
    edges = "reflect" if config.edges == "reflect" else "constant"
    spectrum = torch.stft(
        audio, config.fft_size, config.hop, config.window, window, pad_mode=edges, return_complex=True
    )
    energies = (filters.float() @ spectrum.abs().square()).T[None, : frontend.frame_count(len(audio))]
    log_mels = (energies.clamp(min=2.0**-23) if "floor" in causes else energies + LOG_GUARD).log()
    frames, step = log_mels.shape[1], model.config.encoder.subsampling_factor if "last" in causes else 1
    return standardise(log_mels, torch.tensor([frames]))[:, : frames // step * step]


@torch.no_grad()
def by_cause(source: Path, clips: Sequence[Samples], texts: Sequence[str]) -> list[str]:
    model = load(source)

    def transcribe(causes: Collection[str]) -> list[str]:
        features = (features_with(causes, model, clip) for clip in clips)
        encoded = (model.encoder(each, torch.tensor([each.shape[1]])) for each in features)
        return [decode_greedily(model, model.default_head, each)[0].text for each in encoded]

    ours = transcribe(())
    return [compared(texts, ours, found) for found in (ours, *map(transcribe, CAUSES.values()))]


def speed(out: Path, clips: Sequence[Samples]) -> Iterator[list[str]]:
    torch.manual_seed(0)
    model, folder = ConformerModel(ConformerConfig(), load(SMALL[0]).tokenizer), out / "full-size"
    start = time.process_time()
    export_onnx(model, folder, overwrite=True)
    print(f"Exporting took {time.process_time() - start:.0f} CPU seconds.")
    for loader in LOADERS["ctc"]:
        rates = []
        for suffix in SUFFIXES:
            recognize, start = in_sherpa(folder, loader, suffix), time.process_time()
            for clip in clips:
                recognize(clip)
            rates.append(f"{sum(map(len, clips)) / RATE / (time.process_time() - start):.0f}")
        yield [loader, " / ".join(rates), megabytes(folder, loader)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["accuracy", "causes", "speed"])
    parser.add_argument("paths", nargs="*", type=Path)
    options = parser.parse_args()
    rows = read_manifest(SHARED / "data/slr43/dev.jsonl")[: 10 if options.what == "speed" else None]
    clips, texts = [read_audio(row.clip, RATE) for row in rows], [row.text for row in rows]
    if options.what == "causes":
        sources = options.paths or SMALL[:2]
        columns = [by_cause(source, clips, texts) for source in sources]
        header = ["Difference", *(source.parent.name for source in sources)]
        table = [list(row) for row in zip(("None", *CAUSES), *columns, strict=True)]
    elif options.what == "speed":
        header, table = ["Loader", "RTFx", "MB"], list(speed(options.paths[0], clips))
    else:
        out, *sources = options.paths
        header = ["Model", "Head", "transcribe", "Loader", "fp32", "int8", "MB"]
        table = [row for source in sources or SMALL for row in accuracy(source, out, rows, clips)]
    print(markdown_table(header, table))


if __name__ == "__main__":
    main()
