"""What NeMo calls each of our tensors."""

import re
from collections.abc import Collection, Mapping

from torch import Tensor

# Our prefix and NeMo's. What follows the prefix, such as `.weight`, is the same in both.
_PREFIXES = {
    "frontend.window": "preprocessor.featurizer.window",
    "frontend.filters": "preprocessor.featurizer.fb",
    "encoder.subsampler.stages.0": "encoder.pre_encode.conv.0",
    "encoder.subsampler.stages.1": "encoder.pre_encode.conv.2",
    "encoder.subsampler.stages.2": "encoder.pre_encode.conv.4",
    "encoder.subsampler.stages.1.0": "encoder.pre_encode.conv.2",
    "encoder.subsampler.stages.1.1": "encoder.pre_encode.conv.3",
    "encoder.subsampler.stages.2.0": "encoder.pre_encode.conv.5",
    "encoder.subsampler.stages.2.1": "encoder.pre_encode.conv.6",
    "encoder.subsampler.output": "encoder.pre_encode.out",
    "ctc_head": "decoder.decoder_layers.0",
    "transducer.embedding": "decoder.prediction.embed",
    "transducer.lstm": "decoder.prediction.dec_rnn.lstm",
    "transducer.from_predictor": "joint.pred",
    "transducer.from_encoder": "joint.enc",
    "transducer.output": "joint.joint_net.2",
    "danda_head": "danda_head",
}
_LAYER_PREFIXES = {
    "feed_forward1.norm": "norm_feed_forward1",
    "feed_forward1.expand": "feed_forward1.linear1",
    "feed_forward1.output": "feed_forward1.linear2",
    "attention.norm": "norm_self_att",
    "attention.query": "self_attn.linear_q",
    "attention.key": "self_attn.linear_k",
    "attention.value": "self_attn.linear_v",
    "attention.position": "self_attn.linear_pos",
    "attention.output": "self_attn.linear_out",
    "attention.content_bias": "self_attn.pos_bias_u",
    "attention.position_bias": "self_attn.pos_bias_v",
    "convolution.norm": "norm_conv",
    "convolution.gate": "conv.pointwise_conv1",
    "convolution.depthwise": "conv.depthwise_conv",
    "convolution.batch_norm": "conv.batch_norm",
    "convolution.output": "conv.pointwise_conv2",
    "feed_forward2.norm": "norm_feed_forward2",
    "feed_forward2.expand": "feed_forward2.linear1",
    "feed_forward2.output": "feed_forward2.linear2",
    "norm": "norm_out",
}
_ALTERNATIVES = (
    ("decoder.decoder_layers", "ctc_decoder.decoder_layers"),  # In a hybrid.
    ("joint_net.2", "joint_net.1"),  # In a joint with no dropout.
)
_LAYER = re.compile(r"(encoder\.layers\.\d+\.)(.+)")
# Batch norm counts its batches, but with a fixed momentum never uses the count.
_UNUSED_SUFFIX = "norm.num_batches_tracked"


def nemo_name(name: str, stored: Collection[str] = ()) -> str:
    """NeMo's name for one of our tensors. Where it has two, the one that is among those `stored`."""
    if layer := _LAYER.fullmatch(name):
        return layer[1] + _replace(layer[2], _LAYER_PREFIXES)
    usual = _replace(name, _PREFIXES)
    others = (usual.replace(*alternative) for alternative in _ALTERNATIVES)
    return next((candidate for candidate in (usual, *others) if candidate in stored), usual)


def used_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(_UNUSED_SUFFIX)}


def _replace(name: str, prefixes: Mapping[str, str]) -> str:
    module, _, leaf = name.rpartition(".")
    return f"{prefixes[module]}.{leaf}" if module in prefixes else prefixes[name]
