"""The schedule of a run, and its optimizers: AdamW, and Muon."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from newaconf.data import shuffled_batches
from newaconf.model import AcousticModel, ConformerLayer
from newaconf.train.config import TrainConfig
from newaconf.train.tasks import Task

# Unless `epochs` is set, a run takes as many as give this many steps, within these bounds.
_TARGET_STEPS = 4000
_EPOCH_BOUNDS, _CACHED_EPOCH_BOUNDS = (30, 100), (30, 40)
_WARMUP_SHARE = 0.1
# Adam moves each weight about equally far, so a wider layer's output moves further at the same rate.
_LEARNING_RATE_TIMES_WIDTH = 0.1

_MUON_MOMENTUM = 0.95
_NEWTON_SCHULZ_ROUNDS = (2, 3)  # Five steps in all.
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
# The root mean square of a typical AdamW update. Muon matches it, so that both share one learning rate.
_ADAMW_UPDATE_SIZE = 0.2
_VALUES_IN_A_CORES_CACHE = 1 << 17


class Schedule:
    """Which clips each step sees, and at what learning rate.

    Both follow from the settings and the clips' lengths alone, so that a run can resume at any step.
    `seconds` gives those lengths for an epoch, and `width` is the encoder's.
    """

    def __init__(
        self, seconds: Callable[[int], Sequence[float]], config: TrainConfig, width: int, processes: int = 1
    ) -> None:
        self._seconds, self._config, self._processes = seconds, config, processes
        wanted_epochs = math.ceil(_TARGET_STEPS / len(self.steps(0)))
        fewest, most = _CACHED_EPOCH_BOUNDS if config.cache.enabled else _EPOCH_BOUNDS
        self.epochs = config.epochs or min(max(wanted_epochs, fewest), most)
        self.epoch_steps = [len(self.steps(epoch)) for epoch in range(self.epochs)]
        self.total_steps = sum(self.epoch_steps)
        warmup, peak = config.optimiser.warmup_steps, config.optimiser.learning_rate
        self.warmup_steps = round(_WARMUP_SHARE * self.total_steps) if warmup is None else warmup
        self.peak_rate = _LEARNING_RATE_TIMES_WIDTH / width if peak is None else peak

    def steps(self, epoch: int) -> list[list[list[int]]]:
        """Return the steps of an epoch. Each is a list of batches, and each batch a list of item numbers.

        A batch is as large as those of all processes together, and counts as that many of `accumulate`.
        """
        config = self._config
        random = np.random.default_rng([config.seed, epoch])
        batches = shuffled_batches(
            self._seconds(epoch), config.batch_seconds, config.batch_clips, random, self._processes
        )
        count = math.ceil(config.accumulate / self._processes)
        return [batches[start : start + count] for start in range(0, len(batches), count)]

    def learning_rate(self, step: int) -> float:
        """The rate rises linearly to its peak, then falls linearly or as a cosine. Steps count from zero."""
        if step < self.warmup_steps:
            return self.peak_rate * (step + 1) / self.warmup_steps
        config = self._config.optimiser
        final = min(config.final_learning_rate, self.peak_rate)
        done = (step - self.warmup_steps) / max(self.total_steps - self.warmup_steps, 1)
        left = 1 - done if config.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
        return final + (self.peak_rate - final) * left


def make_optimizers(task: Task, precision: str) -> list[Optimizer]:
    """Return AdamW for the weights that learn, and Muon for the layers' matrices if the settings name it."""
    config = task.config.optimiser
    matrices = _layer_matrices(task.model) if config.name == "muon" else set()
    others, matrices_by_shape = [], defaultdict(list)
    for weight in task.parameters():
        if weight.requires_grad and weight in matrices:
            matrices_by_shape[weight.shape].append(weight)
        elif weight.requires_grad:
            others.append(weight)

    betas = (config.beta1, config.beta2)
    optimizers: list[Optimizer] = [
        AdamW(others, lr=0.0, betas=betas, weight_decay=config.weight_decay, fused=True)
    ]
    if matrices_by_shape:
        groups = [{"params": group} for group in matrices_by_shape.values()]
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        optimizers.append(Muon(groups, lr=0.0, weight_decay=config.weight_decay, dtype=dtype))
    return optimizers


def _layer_matrices(model: AcousticModel) -> set[Tensor]:
    """Return the linear weights of the encoder's layers, and of any Conformer layers in a head."""
    layers = [*model.parts.layers, *(each for each in model.modules() if isinstance(each, ConformerLayer))]
    return {each.weight for layer in layers for each in layer.modules() if isinstance(each, nn.Linear)}


def step_optimizer(optimizer: Optimizer, learning_rate: float, skip: Tensor) -> None:
    """Update the weights, unless the scalar `skip` is true. The GPU reads it, so the host need not wait."""
    for group in optimizer.param_groups:
        group["lr"] = learning_rate
    # This is the attribute through which a GradScaler stops a fused optimizer.
    optimizer.found_inf = skip.float()  # type: ignore[attr-defined]
    optimizer.step()


class Muon(Optimizer):
    """Muon (Jordan et al., 2024): momentum whose update is made nearly orthogonal, in `dtype`.

    torch has one too, but it takes each matrix alone and in bfloat16, which most CPUs and a T4 only emulate.
    Here the matrices of a group share their shape, and are taken together. Like a fused optimizer, it does
    nothing if `found_inf` is 1.
    """

    found_inf = torch.tensor(0.0)

    def __init__(
        self,
        groups: Iterable[dict[str, Any]],
        lr: float,
        weight_decay: float,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            # A user's loss may leave some layers out of a step.
            if not (matrices := [matrix for matrix in group["params"] if matrix.grad is not None]):
                continue
            at_once = len(matrices)
            if matrices[0].is_cpu:
                at_once = torch.get_num_threads() * math.ceil(_VALUES_IN_A_CORES_CACHE / matrices[0].numel())
            for start in range(0, len(matrices), at_once):
                self._update(matrices[start : start + at_once], group["lr"], group["weight_decay"])

    def _update(self, matrices: list[Tensor], rate: float, weight_decay: float) -> None:
        taken = 1 - self.found_inf  # Every change is multiplied by this.
        gradients = torch.stack([cast(Tensor, matrix.grad) for matrix in matrices]).nan_to_num_(0, 0, 0)
        momenta = torch.stack([self._momentum(matrix) for matrix in matrices])
        momenta.lerp_(gradients, (1 - _MUON_MOMENTUM) * taken)
        for matrix, momentum in zip(matrices, momenta, strict=True):
            self.state[matrix]["momentum"] = momentum
        updates = _orthogonalise(gradients.lerp_(momenta, _MUON_MOMENTUM), self._dtype)
        updates *= rate * _ADAMW_UPDATE_SIZE * max(matrices[0].shape) ** 0.5 * taken
        torch._foreach_mul_(matrices, 1 - rate * weight_decay * taken)
        torch._foreach_sub_(matrices, updates.unbind())

    def _momentum(self, matrix: Tensor) -> Tensor:
        state = self.state[matrix]
        return state["momentum"] if state else torch.zeros_like(matrix)


def _orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring the singular values of each of [count, rows, columns] near to one."""
    x = (matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)).to(dtype)
    # Taking steps together saves work on an oblong matrix. It also magnifies rounding errors, beyond what
    # bfloat16 can bear with these rounds, or TF32 with longer ones.
    together = dtype == torch.float32 and max(x.shape[1:]) >= 2 * min(x.shape[1:])
    for steps in _NEWTON_SCHULZ_ROUNDS if together else [1] * sum(_NEWTON_SCHULZ_ROUNDS):
        x = _newton_schulz(x, steps)
    return x.to(matrices.dtype)


def _newton_schulz(x: Tensor, steps: int) -> Tensor:
    """Each step multiplies x by a polynomial of its Gram matrix, the smaller of x xᵀ and xᵀ x.

    The next Gram matrix follows from that polynomial, so x itself is multiplied only once, by their product.
    """
    is_tall = x.shape[1] > x.shape[2]
    gram = x.mT @ x if is_tall else x @ x.mT
    product = factor = _polynomial(gram)
    for _ in range(steps - 1):
        gram = factor @ gram @ factor
        factor = _polynomial(gram)
        product = product @ factor
    return x @ product if is_tall else product.mT @ x


def _polynomial(gram: Tensor) -> Tensor:
    constant, linear, quadratic = _NEWTON_SCHULZ_COEFFICIENTS
    result = torch.baddbmm(gram, gram, gram, beta=linear, alpha=quadratic)
    result.diagonal(dim1=1, dim2=2).add_(constant)
    return result
