"""The half of training_speed.py that runs in NeMo's environment.

It calls the model as its `training_step` does, without Lightning, whose own cost NeMo is thereby spared.
"""

import json
import sys
import tarfile
import time
from collections.abc import Iterable
from pathlib import Path

import torch
from nemo.collections.asr.models import EncDecCTCModelBPE
from omegaconf import OmegaConf

FULL_SIZE = {
    "encoder": {"n_layers": 18, "d_model": 256, "n_heads": 4, "conv_kernel_size": 31}
    | {"subsampling_conv_channels": 256, "dropout": 0.1, "dropout_pre_encoder": 0.1, "dropout_att": 0.1},
    "decoder": {"feat_in": 256},
    "spec_augment": {"freq_masks": 2, "freq_width": 27, "time_masks": 2, "time_width": 70},
}


def build(checkpoint: Path, folder: Path) -> EncDecCTCModelBPE:
    with tarfile.open(checkpoint) as archive:
        config = OmegaConf.merge(OmegaConf.load(archive.extractfile("./model_config.yaml")), FULL_SIZE)
        (vocabulary,) = (member for member in archive if member.name.endswith("vocab.txt"))
        (folder / "vocab.txt").write_bytes(archive.extractfile(vocabulary).read())
    config.tokenizer = {"dir": str(folder), "type": "bpe"}
    config.train_ds = config.validation_ds = config.test_ds = None
    model = EncDecCTCModelBPE(config)
    assert model.num_weights == 30_538_625
    return model.train()


def main(checkpoint: Path, folder: Path, device: str, epochs: int) -> None:
    model = build(checkpoint, folder).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-5, (0.9, 0.98), weight_decay=1e-3)

    def seconds(batches: Iterable) -> float:
        start = time.perf_counter()
        for batch in batches:
            audio, lengths, targets, target_lengths = (each.to(device) for each in batch)
            with torch.autocast("cuda", torch.bfloat16, enabled=device != "cpu"):
                log_probs, frames, _ = model(input_signal=audio, input_signal_length=lengths)
                loss = model.loss(
                    log_probs=log_probs, targets=targets, input_lengths=frames, target_lengths=target_lengths
                )
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimiser.step()
            optimiser.zero_grad()
            assert loss.isfinite()
        return time.perf_counter() - start

    warm_up, *batches = torch.load(folder / "batches.pt")
    seconds([warm_up])
    loader = {"manifest_filepath": str(folder / "train.jsonl"), "sample_rate": 16_000, "batch_size": 16}
    workers = {} if device == "cpu" else {"num_workers": 8, "pin_memory": True}
    model.setup_training_data(OmegaConf.create(loader | {"shuffle": True, "max_duration": 16.7} | workers))
    torch.manual_seed(0)
    results = {
        "batches": seconds(batches),
        "epoch": [seconds(model.train_dataloader()) for _ in range(epochs)][-1],
    }
    print(f"NeMo's seconds: {results}", file=sys.stderr)
    (folder / "peer.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
