"""A Conformer's ONNX graphs, laid out as sherpa-onnx and onnx-asr expect NeMo's to be.

Each module below is traced to one part of a graph. The arguments of its `forward` name the part's inputs,
and `OUTPUTS` its outputs. Parts are joined by these names.
"""

import math
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from newaconf.model import (
    LOG_GUARD,
    ConformerEncoder,
    ConformerModel,
    FrontendConfig,
    Transducer,
    is_watched,
    padding_mask,
    position_encoding,
    slaney_corners,
    standardise,
)
from newaconf.port.onnx_parts import Graph, Part, trace

_IMPOSSIBLE_LOG_PROB = -100.0
# What sherpa-onnx does, whatever the metadata says.
_SHERPA_FLOOR = 2.0**-23
_SHERPA_TRANSDUCER_TOP_HZ = 7600
_SHERPA_VARIANCE_GUARD, _SHERPA_SAMPLES_FRAME_SECONDS = 1e-5, 0.02
_LARGEST_NORMALISED_MEAN_SQUARE = 2.0  # It is 1 at most, and this leaves room for rounding.


def trace_graphs(model: ConformerModel) -> dict[str, Graph]:
    """The graphs of every head, by the stems of their files' names."""
    config, device = model.config, model.device
    mels, factor = config.frontend.mels, config.encoder.subsampling_factor
    # Example inputs, which fix the sizes of the axes that are not free.
    audio_signal, length = torch.zeros(2, mels, 99, device=device), torch.tensor([99, 50], device=device)
    x, lengths = torch.zeros(2, 25, config.encoder.width, device=device), length // 4
    same_mels = torch.eye(mels, device=device)

    features = trace(Features(factor), audio_signal, length, same_mels, free=[(0, 2), (0,)])
    features = features._replace(weights=[same_mels], may_round=False)
    encoder = _trace_encoder(model, audio_signal.mT.contiguous(), length, x)
    # With no `normalize_type`, sherpa-onnx leaves that to `Features`.
    metadata = {
        "vocab_size": len(model.tokenizer),
        "subsampling_factor": factor,
        "feat_dim": mels,
        "normalize_type": "",
    }
    graphs = {}
    if model.ctc_head:
        head = trace(CtcHead(model), x, lengths, lengths > 0, free=[(0, 1), (0,), (0,)])
        graphs["model"] = Graph(
            [features, *encoder, head], head.outputs, metadata | {"model_type": "EncDecCTCModelBPE"}
        )
        first = trace(SampleFeatures(model), torch.zeros(1, 16_000, device=device), free=[(1,)])
        last = trace(RepeatedFrames(model), model.log_probs(x).detach(), free=[(0, 1)])
        graphs["model-samples"] = Graph([first._replace(may_round=False), *encoder, head, last], last.outputs)
    if transducer := model.transducer:
        head = trace(projection := Projection(transducer), x, free=[(0, 1)])
        first = features._replace(weights=[_transducer_mel_map(config.frontend)])
        metadata |= {
            "model_type": "EncDecRNNTBPEModel",
            "pred_rnn_layers": transducer.config.predictor_layers,
            "pred_hidden": projection.state_width,
        }
        graphs["encoder-model"] = Graph([first, *encoder, head], ("outputs", "encoded_lengths"), metadata)
        graphs |= _trace_steps(transducer, projection(x[:1, :1]).detach())
    return graphs


def is_as_built(model: ConformerModel) -> bool:
    """Whether the encoder is what its settings describe. A user may have hooked or replaced parts of it."""
    with torch.device("meta"):
        built = ConformerEncoder(model.config.encoder, model.config.frontend.mels)
    return repr(model.encoder) == repr(built) and not is_watched(model.encoder)


def _trace_encoder(model: ConformerModel, features: Tensor, length: Tensor, x: Tensor) -> list[Part]:
    """The layers share one trace, unless the encoder has been changed. `x` is an example of their input."""
    if not is_as_built(model):
        return [trace(WholeEncoder(model), features, length, free=[(0, 1), (0,)])]
    config, layers = model.config.encoder, model.encoder.layers
    weights = [list(layer.state_dict().values()) for layer in layers]
    example = x, position_encoding(config, x.shape[1], x.device), padding_mask(length // 4, x.shape[1])
    free = [(0, 1), (0,) if config.positions == "relative" else (1,), (0, 1)]
    layer = trace(Layer(layers[0]), *example, weights[0], free=free)
    subsampling = trace(Subsampling(model), features, length, free=[(0, 1), (0,)])
    return [subsampling, *(layer._replace(weights=each) for each in weights)]


def _trace_steps(transducer: Transducer, encoder_out: Tensor) -> dict[str, Graph]:
    """The graphs for one frame [1, channels, 1]. onnx-asr wants them as one, and sherpa-onnx as two."""
    module = Decoder(transducer)
    piece, count = encoder_out.new_ones(1, 1, dtype=torch.int32), encoder_out.new_ones(1, dtype=torch.int32)
    state = encoder_out.new_zeros(transducer.config.predictor_layers, 1, module.state_width)
    step = piece, count, state, state.clone()
    decoder, joiner = trace(module, *step), trace(Joiner(transducer), encoder_out, module(*step)[0].detach())
    return {
        "decoder": Graph([decoder], decoder.outputs),
        "joiner": Graph([joiner], joiner.outputs),
        "decoder_joint-model": Graph([decoder, joiner], (*joiner.outputs, *decoder.outputs[1:])),
    }


# Features


class Features(nn.Module):
    """Passes NeMo's normalised features through, and turns sherpa-onnx's log-mels into nearly the same.

    One file serves both. The two are told apart by the mean square of each mel. Left as they are, mels
    differ so much from each other, or over time, that no level of the clip keeps them all near zero.
    """

    OUTPUTS = ("features", "length", "last_is_unread")

    def __init__(self, subsampling_factor: int) -> None:
        super().__init__()
        self.factor = subsampling_factor

    def forward(self, audio_signal: Tensor, length: Tensor, mel_map: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From [batch, mels, frames] to [batch, frames, mels]. `mel_map` turns sherpa-onnx's mels into ours.

        Of a CTC head's frames, sherpa-onnx does not read a last one that is only partly filled.
        """
        given = audio_signal.mT
        squares = given.masked_fill(padding_mask(length, given.shape[1])[..., None], 0).square().sum(1)
        # onnx-asr normalises a single frame to NaN. That fails this test too, and is corrected to zeros.
        is_sherpas = ~(squares <= _LARGEST_NORMALISED_MEAN_SQUARE * length[:, None]).all(1)
        corrected = standardise(_half_a_frame_earlier(_guarded(given) @ mel_map, length), length)
        features = torch.where(is_sherpas[:, None, None], corrected, given)
        # For a clip under 5 ms, sherpa-onnx gives no frame at all, and a convolution needs one.
        missing = cast(int, (length.amax(0) == 0).long().item())
        features = torch.cat((features, features.new_zeros(features.shape[0], missing, features.shape[2])), 1)
        return features, length.clone(), is_sherpas & (length % self.factor > 0)


def _guarded(log_mels: Tensor) -> Tensor:
    """NeMo adds a guard to each energy, where sherpa-onnx has a floor. Under that, the energy is a guess."""
    energies = torch.where(log_mels > math.log(_SHERPA_FLOOR) + 1e-4, log_mels.exp(), _SHERPA_FLOOR / 3)
    return (energies + LOG_GUARD).log()


def _half_a_frame_earlier(features: Tensor, lengths: Tensor) -> Tensor:
    """Cubic interpolation in [batch, frames, mels]. sherpa-onnx's frames are centred 5 ms after NeMo's."""
    clips, times = (torch.arange(size, device=lengths.device) for size in features.shape[:2])
    nearest = (times + times.new_tensor([-2, -1, 0, 1])[:, None, None]).minimum(lengths[:, None] - 1)
    taps = features.new_tensor([-1 / 16, 9 / 16, 9 / 16, -1 / 16])
    return (taps[:, None, None, None] * features[clips[:, None], nearest.clamp(min=0)]).sum(0)


def _transducer_mel_map(config: FrontendConfig) -> Tensor:
    """Cubic interpolation [their mels, our mels]. For a transducer, sherpa-onnx's stop short of 8 kHz."""
    theirs = slaney_corners(config.mels, _SHERPA_TRANSDUCER_TOP_HZ)[1:-1]
    ours = slaney_corners(config.mels, config.sample_rate / 2)[1:-1]
    places = torch.from_numpy(np.interp(ours, theirs, np.linspace(-1, 1, config.mels))).float()
    grid = torch.stack((places, torch.zeros_like(places)), -1)[None, None]
    each_mel = torch.eye(config.mels)[None, :, None]
    return functional.grid_sample(each_mel, grid, "bicubic", "border", align_corners=True)[0, :, 0]


class SampleFeatures(nn.Module):
    """The model's own front end, for the one kind of CTC model to which sherpa-onnx gives samples."""

    OUTPUTS = Features.OUTPUTS

    def __init__(self, model: ConformerModel) -> None:
        super().__init__()
        self.frontend = model.frontend

    def forward(self, samples: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From one clip [1, samples] to what `Features` gives."""
        # The level matters to the guard of the logarithm. sherpa-onnx has divided by sqrt(variance + guard),
        # which leaves the mean square short of 1 by guard / (variance + guard), so it can be restored.
        shortfall = (1 - samples.double().square().mean()).float()
        audio = samples * (shortfall / _SHERPA_VARIANCE_GUARD).clamp(min=1).rsqrt()
        features, length = self.frontend(audio, torch.full((1,), samples.shape[1], device=samples.device))
        return features, length, length < 0  # Here, it reads every frame.


# The encoder and the CTC head


class WholeEncoder(nn.Module):
    """The encoder as one part, which takes seconds for each layer to trace."""

    OUTPUTS = ("x", "encoded_lengths")

    def __init__(self, model: ConformerModel) -> None:
        super().__init__()
        self.encoder = model.encoder

    def forward(self, features: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        encoded = self.encoder(features, length)
        return encoded.frames, encoded.lengths


class Subsampling(nn.Module):
    """The start of the encoder, which gives all that the layers need."""

    OUTPUTS = ("x", "positions", "padding", "encoded_lengths")

    def __init__(self, model: ConformerModel) -> None:
        super().__init__()
        # Tracing goes through every weight that a module holds, so this holds none of the layers'.
        self.subsampler, self.subsample = model.encoder.subsampler, model.encoder.subsample
        self.config = model.encoder.config

    def forward(self, features: Tensor, length: Tensor) -> tuple[Tensor, ...]:
        x, lengths = self.subsample(features, length)
        positions = position_encoding(self.config, x.shape[1], x.device)
        return x, positions, padding_mask(lengths, x.shape[1]), lengths


class Layer(nn.Module):
    """A layer of the encoder that takes its weights as inputs, so that it can stand for the others."""

    OUTPUTS = ("x",)

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer, self.names = layer, list(layer.state_dict())

    def forward(self, x: Tensor, positions: Tensor, padding: Tensor, weights: list[Tensor]) -> Tensor:
        named = dict(zip(self.names, weights, strict=True))
        return torch.func.functional_call(self.layer, named, (x, positions, padding))


class CtcHead(nn.Module):
    """From frames to [batch, frames, pieces + 1]. Every frame past a clip's end is a blank."""

    OUTPUTS = ("logprobs",)

    def __init__(self, model: ConformerModel) -> None:
        super().__init__()
        self.head, self.log_probs, self.blank = model.ctc_head, model.log_probs, model.blank

    def forward(self, x: Tensor, encoded_lengths: Tensor, last_is_unread: Tensor) -> Tensor:
        """A word may end on the last frame. If that is unread, a frame that repeats another makes room."""
        log_probs = self.log_probs(x)
        clips, times = (torch.arange(size, device=x.device) for size in x.shape[:2])
        best = log_probs.argmax(-1)
        repeats = (best == best[:, (times - 1).clamp(min=0)]) & (times < encoded_lengths[:, None])
        is_moved = last_is_unread[:, None] & (times >= (times * repeats).amax(1, keepdim=True))
        sources = times + is_moved
        blank = torch.where(torch.arange(self.blank + 1) == self.blank, 0.0, _IMPOSSIBLE_LOG_PROB).to(x)
        is_real = sources < encoded_lengths[:, None]
        return torch.where(is_real[..., None], log_probs[clips[:, None], sources * is_real], blank)


class RepeatedFrames(nn.Module):
    """sherpa-onnx times the pieces of a model that takes samples as if its frames were 20 ms apart."""

    OUTPUTS = CtcHead.OUTPUTS

    def __init__(self, model: ConformerModel) -> None:
        super().__init__()
        self.repeats = round(model.frame_seconds / _SHERPA_SAMPLES_FRAME_SECONDS)

    def forward(self, logprobs: Tensor) -> Tensor:
        return torch.stack([logprobs] * self.repeats, 2).flatten(1, 2)


# The RNN-T head


class TransducerPart(nn.Module):
    """The base of the parts of an RNN-T.

    The runtimes feed the predictor the blank once, before the first frame. With `start: blank_row`,
    what that stands for depends on the first frame. So the predictor then follows both starts side by side,
    and the encoder has a last channel that tells the joiner which of the two counts.
    """

    def __init__(self, transducer: Transducer) -> None:
        super().__init__()
        self.transducer = transducer
        self.starts = 2 if transducer.config.start == "blank_row" else 1
        self.state_width = self.starts * transducer.config.predictor_width


class Projection(TransducerPart):
    """The joint's projection of the encoder's frames, to [batch, channels, frames]."""

    OUTPUTS = ("outputs",)

    def __init__(self, transducer: Transducer) -> None:
        super().__init__(transducer)
        zeros = transducer.embedding.weight.new_zeros(1, 1, transducer.config.predictor_width)
        self.from_zeros = transducer.predict(zeros)[0].detach()

    def forward(self, x: Tensor) -> Tensor:
        transducer = self.transducer
        encoder_out = transducer.from_encoder(x)
        if self.starts == 2:
            first_is_blank = (
                transducer.join(encoder_out[:, :1], self.from_zeros).argmax(-1) == transducer.blank
            )
            after_first = torch.arange(encoder_out.shape[1], device=encoder_out.device) > 0
            from_blank_row = first_is_blank & after_first
            encoder_out = torch.cat((encoder_out, from_blank_row[..., None].to(encoder_out)), dim=-1)
        return encoder_out.mT


class Decoder(TransducerPart):
    """One step of the predictor."""

    OUTPUTS = ("decoder_outputs", "prednet_lengths", "output_states_1", "output_states_2")

    def forward(
        self, targets: Tensor, target_length: Tensor, input_states_1: Tensor, input_states_2: Tensor
    ) -> tuple[Tensor, ...]:
        """A piece [1, 1] to [1, starts * joint width, 1]. A state is [layers, 1, state width]."""
        from_blank_row = self.transducer.embedding(targets)
        from_zeros = from_blank_row * (targets != self.transducer.blank)[..., None]
        inputs = (from_zeros, from_blank_row)[: self.starts]
        # One start at a time: as a batch, torch 2.10 exports them as a graph that does not load.
        states = zip(
            input_states_1.chunk(self.starts, -1), input_states_2.chunk(self.starts, -1), strict=True
        )
        predicted, new_states = zip(*map(self.transducer.predict, inputs, states), strict=True)
        hiddens, cells = zip(*new_states, strict=True)
        return (
            torch.cat(predicted, -1).mT,
            target_length.clone(),
            torch.cat(hiddens, -1),
            torch.cat(cells, -1),
        )


class Joiner(TransducerPart):
    """The joint, for one frame and one step of the predictor."""

    OUTPUTS = ("outputs",)

    def forward(self, encoder_outputs: Tensor, decoder_outputs: Tensor) -> Tensor:
        """From two tensors [1, channels, 1] to [1, 1, 1, pieces + 1]."""
        if self.starts == 2:
            from_zeros, from_blank_row = decoder_outputs.chunk(2, dim=1)
            decoder_outputs = torch.where(encoder_outputs[:, -1:] > 0.5, from_blank_row, from_zeros)
            encoder_outputs = encoder_outputs[:, :-1]
        return self.transducer.join(encoder_outputs.mT, decoder_outputs.mT)[:, None]
