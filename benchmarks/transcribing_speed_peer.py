"""The half of transcribing_speed.py that runs in NeMo's environment."""

import json
import sys
import time
from pathlib import Path

import soundfile
import torch
from nemo.collections.asr.models import EncDecCTCModelBPE, EncDecRNNTBPEModel
from omegaconf import OmegaConf
from training_speed_peer import build

INDICCONFORMER = """
model_defaults: {enc_hidden: 512, pred_hidden: 640, joint_hidden: 640}
encoder: {n_layers: 17, d_model: 512, n_heads: 8, subsampling_conv_channels: 512}
decoder:
  _target_: nemo.collections.asr.modules.RNNTDecoder
  blank_as_pad: true
  prednet: {pred_hidden: 640, pred_rnn_layers: 1}
joint:
  _target_: nemo.collections.asr.modules.RNNTJoint
  jointnet: {joint_hidden: 640, activation: relu, dropout: 0.2}
decoding: {strategy: greedy_batch, greedy: {max_symbols: 10}}
loss: {loss_name: pytorch}
"""
PIECES_PER_FRAME = 0.3  # About what read Nepali has, with 256 pieces.


def indicconformer(nepconformer: EncDecCTCModelBPE, folder: Path) -> EncDecRNNTBPEModel:
    kept = {name: OmegaConf.to_container(nepconformer.cfg[name]) for name in ("preprocessor", "encoder")}
    rest = {"sample_rate": 16_000, "tokenizer": {"dir": str(folder), "type": "bpe"}}
    config = OmegaConf.merge(kept, rest, OmegaConf.create(INDICCONFORMER))
    model = EncDecRNNTBPEModel(config).eval()
    clips = [soundfile.read(path, dtype="float32")[0] for path in sorted(folder.glob("*.wav"))[:8]]
    shortest = min(map(len, clips))
    emit_as_in_speech(model, torch.stack([torch.from_numpy(clip[:shortest]) for clip in clips]))
    return model


@torch.no_grad()
def emit_as_in_speech(model: EncDecRNNTBPEModel, clips: torch.Tensor) -> None:
    """Make a random RNN-T emit as many pieces as a trained one, since its time depends on their number."""
    encoded, lengths = model(input_signal=clips, input_signal_length=torch.tensor(list(map(len, clips))))
    # A predictor with a memory falls into loops that never end. Without one it takes just as long.
    lstm = model.decoder.prediction.dec_rnn.lstm
    lstm.weight_hh_l0.zero_()
    lstm.bias_hh_l0.chunk(4)[1].fill_(-10)  # The forget gate.
    pieces = torch.randint(model.decoder.blank_idx, (1, 100))
    predicted, _ = model.decoder.predict(pieces, add_sos=False)
    # The frame and the pieces so far get an equal say in what comes next.
    for layer, inputs in ((model.joint.enc, encoded.mT.flatten(0, 1)), (model.joint.pred, predicted[0])):
        layer.weight /= layer(inputs).std(0)[:, None]
        layer.bias.copy_(-layer.weight @ inputs.mean(0))
    biases, low, high = model.joint.joint_net[-1].bias, 0.0, 4.0
    biases[model.tokenizer.unk_id] = -100
    for _ in range(8):
        biases[-1] = middle = (low + high) / 2
        found = model.decoding.rnnt_decoder_predictions_tensor(encoded, lengths)
        emits_too_many = sum(len(each.y_sequence) for each in found) > PIECES_PER_FRAME * lengths.sum()
        low, high = (middle, high) if emits_too_many else (low, middle)


def main(checkpoint: Path, folder: Path, size: str, device: str, runs: int) -> None:
    torch.manual_seed(0)
    model = build(checkpoint, folder)
    model = (indicconformer(model, folder) if size == "indicconformer" else model).to(device).eval()
    OmegaConf.update(model.cfg, "validation_ds", {}, force_add=True)  # NeMo's transcribe() reads it.
    model.save_to(str(folder / "full.nemo"))
    rows = list(map(json.loads, (folder / "train.jsonl").read_text("utf-8").splitlines()))
    paths = [row["audio_filepath"] for row in rows]
    by_length = [row["audio_filepath"] for row in sorted(rows, key=lambda row: row["duration"])]
    found = {}

    def seconds(clips: list[str], **options: int) -> float:
        start = time.perf_counter()
        found.update(zip(clips, model.transcribe(clips, verbose=False, **options), strict=True))
        return time.perf_counter() - start

    seconds(paths[:4])
    results = {"default": min(seconds(paths) for _ in range(runs))}
    for batch in (2, 4, 8) if device == "cpu" else (16, 32, 64):
        results[f"sorted, batch {batch}"] = min(seconds(by_length, batch_size=batch) for _ in range(runs))
    pieces = sum(len(each.y_sequence) for each in found.values())
    report = {"seconds": results, "texts": [found[path].text for path in paths], "pieces": pieces}
    (folder / "peer.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], sys.argv[4], int(sys.argv[5]))
