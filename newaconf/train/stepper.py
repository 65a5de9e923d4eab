"""One step of the optimiser, which a non-finite batch cannot spoil."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from newaconf.model.network import Model
from newaconf.train.config import OptimiserConfig, TrainConfig
from newaconf.train.examples import Example
from newaconf.train.losses import batch_loss
from newaconf.train.muon import Muon

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FIRST_CUDA_GENERATION_WITH_BF16 = 8


def choose_precision(setting: str, device: torch.device) -> str:
    if setting != "auto":
        return setting
    if device.type != "cuda":
        return "fp32"
    # Not is_bf16_supported(): that says yes on a T4, which only emulates it.
    return (
        "bf16" if torch.cuda.get_device_capability(device)[0] >= _FIRST_CUDA_GENERATION_WITH_BF16 else "fp16"
    )


class Stepper:
    def __init__(self, model: Model, config: TrainConfig) -> None:
        self.model, self.config = model, config
        self.precision = choose_precision(config.precision, model.device)
        self.optimisers = _optimisers(model, config.optimiser)
        self.scaler = torch.amp.GradScaler(
            model.device.type, init_scale=2.0**10, enabled=self.precision == "fp16"
        )

    def step(self, batches: Sequence[Sequence[Example]], learning_rate: float) -> float | None:
        """Learn from `batches` together, and return their mean loss for a clip.

        If the loss or a gradient is not finite, return None: the weights, the batch-norm statistics and
        the optimisers are then as they were.
        """
        model = self.model.train()
        statistics = [buffer.clone() for buffer in model.encoder.buffers()]
        loss = self._accumulate_gradients(batches)
        for optimiser in self.optimisers:
            self.scaler.unscale_(optimiser)
        norm = nn.utils.clip_grad_norm_(model.parameters(), self.config.optimiser.max_gradient_norm)

        finite = bool((loss + norm + torch.cat(list(model.encoder.buffers())).sum()).isfinite())
        if finite:
            for optimiser in self.optimisers:
                for group in optimiser.param_groups:
                    group["lr"] = learning_rate
                optimiser.step()
        else:
            for buffer, before in zip(model.encoder.buffers(), statistics, strict=True):
                buffer.copy_(before)
        self.scaler.update()
        model.zero_grad()
        return loss.item() if finite else None

    def _accumulate_gradients(self, batches: Sequence[Sequence[Example]]) -> torch.Tensor:
        clips = sum(map(len, batches))
        device = self.model.device
        total = torch.zeros((), device=device)
        for batch in batches:
            with torch.autocast(device.type, _DTYPES[self.precision], enabled=self.precision != "fp32"):
                loss = batch_loss(self.model, batch, self.config) / clips
            self.scaler.scale(loss).backward()
            total += loss.detach()
        return total

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self.optimisers],
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        for optimiser, saved in zip(self.optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)
        if state["scaler"]:  # It is empty if the run began on a device that needs no scaling.
            self.scaler.load_state_dict(state["scaler"])


def _optimisers(model: Model, config: OptimiserConfig) -> list[torch.optim.Optimizer]:
    linear_layers = (module for module in model.encoder.layers.modules() if isinstance(module, nn.Linear))
    matrices = [layer.weight for layer in linear_layers] if config.name == "muon" else []
    taken = set(matrices)
    rest = [parameter for parameter in model.parameters() if parameter not in taken]
    betas = (float(config.beta1), float(config.beta2))
    adamw = torch.optim.AdamW(rest, lr=0.0, betas=betas, weight_decay=config.weight_decay, fused=True)
    return [adamw, Muon(matrices, 0.0, config.weight_decay)] if matrices else [adamw]
