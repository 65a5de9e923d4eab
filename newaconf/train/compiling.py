"""Compiling the Conformer layer for a long run on a GPU, whose host then has far fewer kernels to launch."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from newaconf.model import ConformerLayer
from newaconf.train.distributed import Processes
from newaconf.train.tasks import Batch

logger = logging.getLogger(__name__)

# Compiling takes a minute or two, and should save the host about a millisecond each time that a layer runs.
MIN_LAYER_PASSES = 100_000
_MIN_SECONDS_LEFT = 300
_BACKEND = "inductor"
# With the first, Inductor would tie the graph to one shape, and with the second, to a range of sizes.
_OPTIONS: dict[str, Any] = {"layout_optimization": False, "triton.mix_order_reduction": False}
_MAX_GRAPHS = 4  # One should serve for all shapes. If torch wants more than this, the rest run uncompiled.
_NEEDLESS_ADVICE = "TensorFloat32 tensor cores|Torchinductor does not support code generation for complex"


def repays_compiling(processes: Processes, layer_passes: float, seconds_left: float) -> bool:
    """Several processes never compile: if one failed halfway, the others would wait for it forever."""
    is_long = layer_passes >= MIN_LAYER_PASSES and seconds_left >= _MIN_SECONDS_LEFT
    return is_long and processes.device.type == "cuda" and processes.count == 1


def learning_layers(model: nn.Module) -> list[ConformerLayer]:
    layers = (module for module in model.modules() if isinstance(module, ConformerLayer))
    return [layer for layer in layers if layer.norm.weight.requires_grad]


class LayerCompiler:
    """Runs `layers` through one compiled graph, whatever the batch's shape. It compiles on first use.

    Merged batches need another graph than single ones, so it serves the kind that `merged` names. The layers
    are changed only inside `applied`, so that scoring, saving and copying see the plain model.
    """

    def __init__(self, layers: list[ConformerLayer], merged: bool = False) -> None:
        self._layers, self._merged = layers, merged
        self._compiled: Callable[..., Tensor] | None = None

    @contextmanager
    def applied(self, batch: Batch) -> Iterator[None]:
        layers = self._layers if (batch.merged > 1) == self._merged else []
        for layer in layers:
            layer.forward = partial(self._forward, layer)  # type: ignore[method-assign]
        try:
            with (
                torch._dynamo.config.patch(recompile_limit=_MAX_GRAPHS),
                # Or what must stay float32 under autocast would be float16 in the backward pass.
                torch._functorch.config.patch(backward_pass_autocast="off"),
            ):
                yield
        finally:
            for layer in layers:
                del layer.forward

    def _forward(self, layer: ConformerLayer, x: Tensor, positions: Tensor, padding: Tensor) -> Tensor:
        # A size of one, or an input from frozen layers, would each need a graph of its own.
        if 1 in x.shape or not x.requires_grad:
            return ConformerLayer.forward(layer, x, positions, padding)
        if not self._compiled:
            self._compiled = _compile_layer()
        for tensor, axes in ((x, [0, 1]), (padding, [0, 1]), (positions, [0 if positions.ndim == 2 else 1])):
            torch._dynamo.mark_dynamic(tensor, axes)  # A graph for one shape is then an error.
        return self._compiled(layer, x, positions, padding)


def _compile_layer() -> Callable[..., Tensor]:
    logger.info("Compiling the Conformer layer, which can take a minute or two.")
    warnings.filterwarnings("ignore", _NEEDLESS_ADVICE)
    if _BACKEND == "inductor":
        from torch._inductor.lowering import make_fallback  # It takes seconds to load.

        # Inductor ends up calling torch's own kernel for this, but in 2.14 it fixes the length on the way.
        make_fallback(torch.ops.aten.convolution_backward.default, warn=False, override_decomp=True)
    return torch.compile(ConformerLayer.forward, backend=_BACKEND, options=_OPTIONS)
