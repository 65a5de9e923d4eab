"""NeMo's tensors under our names."""

import re
from collections.abc import Mapping

from torch import Tensor

# NeMo's prefix and ours. What follows the prefix, such as `.weight`, is the same in both.
_PREFIXES = {
    "preprocessor.featurizer.window": "frontend.window",
    "preprocessor.featurizer.fb": "frontend.filters",
    "encoder.pre_encode.conv.0": "encoder.subsampler.stages.0",
    "encoder.pre_encode.conv.2": "encoder.subsampler.stages.1",
    "encoder.pre_encode.conv.4": "encoder.subsampler.stages.2",
    "encoder.pre_encode.out": "encoder.subsampler.output",
    "decoder.decoder_layers.0": "ctc_head",
}
_LAYER_PREFIXES = {
    "norm_feed_forward1": "feed_forward1.norm",
    "feed_forward1.linear1": "feed_forward1.expand",
    "feed_forward1.linear2": "feed_forward1.output",
    "norm_self_att": "attention.norm",
    "self_attn.linear_q": "attention.query",
    "self_attn.linear_k": "attention.key",
    "self_attn.linear_v": "attention.value",
    "self_attn.linear_pos": "attention.position",
    "self_attn.linear_out": "attention.output",
    "self_attn.pos_bias_u": "attention.content_bias",
    "self_attn.pos_bias_v": "attention.position_bias",
    "norm_conv": "convolution.norm",
    "conv.pointwise_conv1": "convolution.gate",
    "conv.depthwise_conv": "convolution.depthwise",
    "conv.batch_norm": "convolution.batch_norm",
    "conv.pointwise_conv2": "convolution.output",
    "norm_feed_forward2": "feed_forward2.norm",
    "feed_forward2.linear1": "feed_forward2.expand",
    "feed_forward2.linear2": "feed_forward2.output",
    "norm_out": "norm",
}
_LAYER = re.compile(r"(encoder\.layers\.\d+\.)(.+)")
# Batch norm counts its batches, but with a fixed momentum never uses the count.
_UNUSED_SUFFIX = ".conv.batch_norm.num_batches_tracked"


def rename_weights(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A tensor that is not known keeps its name, so that building the model refuses it by that name."""
    weights = {}
    for name, tensor in tensors.items():
        if not name.endswith(_UNUSED_SUFFIX):
            layer = _LAYER.fullmatch(name)
            ours = layer[1] + _replace(layer[2], _LAYER_PREFIXES) if layer else _replace(name, _PREFIXES)
            weights[ours] = _reshape(ours, tensor)
    return weights


def _replace(name: str, prefixes: Mapping[str, str]) -> str:
    module, _, leaf = name.rpartition(".")
    return f"{prefixes[module]}.{leaf}" if module in prefixes else prefixes.get(name, name)


def _reshape(name: str, tensor: Tensor) -> Tensor:
    if tensor.ndim != 3:
        return tensor
    if name == "frontend.filters":
        return tensor.squeeze(0)
    # NeMo's other one-dimensional convolutions are one frame wide, which makes them linear layers.
    return tensor.unsqueeze(2) if ".depthwise." in name else tensor.squeeze(2)
