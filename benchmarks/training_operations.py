"""What the host must ask of a GPU for a training step of the full-size model, counted on the pretend GPU.

The counts do not depend on the layers' width, so narrow ones stand in. The pretend GPU has no autocast.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from slr43 import SHARED

from newaconf.data import read_manifest
from newaconf.train import MicroBatches, Processes, Schedule, TrainStep, load_config, starting_task
from newaconf.train.dataset import bucket_length, collate
from newaconf.train.merging import merge_batches

sys.path.append(str(Path(__file__).parent.parent))
from tests import pretend_gpu

NARROW = ["encoder.width=16", "encoder.subsampling_channels=4", "tokenizer_type=char"]
RATE, PAPERS_EPOCHS = 16_000, 100


def count_step(optimizer: str, passes: int, merged: int) -> pretend_gpu.Counts:
    config = load_config("paper", [*NARROW, f"optimiser.name={optimizer}"], fine_tuning=False)
    device = torch.device("pretend")
    task = starting_task(["कखग"], config, None, None).to(device)
    items = [(torch.randn(RATE // 4), task.targets("क"))] * 2 * merged
    batch = collate(items, device, cached=False)._replace(merged=merged)
    train_step = TrainStep(task, Processes(device))
    train_step(MicroBatches([batch], len(items)), 1e-5)  # The first step also makes the optimizers' state.
    with pretend_gpu.counting() as counts:
        train_step(MicroBatches([batch] * passes, passes * len(items)), 1e-5)
    return counts


def main() -> None:
    pretend_gpu.register()
    print("| Step | Operations | Waits |")
    for optimizer, passes, merged in (("adamw", 1, 1), ("muon", 1, 1), ("adamw", 2, 8), ("adamw", 16, 1)):
        counts = count_step(optimizer, passes, merged)
        operations, waits = counts.operations.total(), counts.waits.total()
        print(f"| {optimizer}, {passes} passes of {merged} batches | {operations} | {waits} |")

    config = load_config("paper", fine_tuning=False)
    seconds = [each.duration for each in read_manifest(SHARED / "data/slr43/train.jsonl")]
    schedule = Schedule(lambda _: seconds, config, config.encoder.width)
    steps = [step for epoch in range(PAPERS_EPOCHS) for step in schedule.steps(epoch)]
    print("\n| Most seconds in a pass | Passes in a step | Padded audio | Shapes | Shapes if not rounded |")
    for limit in (0, 150, 600):
        passes = [np.concatenate(each) for step in steps for each in merge_batches(step, seconds, 4, limit)]
        shapes = [(len(each), round(RATE * max(seconds[number] for number in each))) for each in passes]
        rounded = [(clips, bucket_length(samples)) for clips, samples in shapes]
        padded = sum(clips * samples for clips, samples in rounded) / RATE / PAPERS_EPOCHS
        unrounded = {(clips, samples // config.frontend.hop) for clips, samples in shapes}
        cells = f"{len(passes) / len(steps):.1f} | {padded / sum(seconds):.2f}"
        print(f"| {limit} | {cells} | {len(set(rounded))} | {len(unrounded)} |")


if __name__ == "__main__":
    main()
