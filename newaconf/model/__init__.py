"""Acoustic models: their interfaces (`base`), the table of families (`folder`), and each family."""

from newaconf.model.base import (
    CONFIG_FILE,
    MAX_CLIP_SECONDS,
    TOKENIZER_FILE,
    TRAINED_ON_FILE,
    TRANSFORMERS_FILES,
    WEIGHTS_FILE,
    AcousticModel,
    CtcModel,
    Loaded,
    Mask,
    Seq2SeqModel,
)
from newaconf.model.conformer import (
    ConformerEncoder,
    ConformerLayer,
    EncoderConfig,
    MaskedBatchNorm,
    position_encoding,
)
from newaconf.model.conformer_model import ConformerConfig, ConformerModel
from newaconf.model.derived import forget_outdated, hooks_of, is_watched, own_attributes
from newaconf.model.device import choose_device, describe_device, exact_float32, has_fast_bf16
from newaconf.model.features import (
    LOG_GUARD,
    FrontendConfig,
    LogMel,
    SpecAugmentConfig,
    slaney_corners,
    slaney_filters,
    spec_augment,
    standardise,
)
from newaconf.model.folder import FAMILIES, family_of, holds_in_earlier_format, load_model, save_model
from newaconf.model.heads import DANDA, Head, Transducer, TransducerConfig, pool_statistics, punctuate
from newaconf.model.low_precision import Precision, use_precision
from newaconf.model.migration import from_format_1
from newaconf.model.padding import Encoded, pad, padding_mask
from newaconf.model.precision import (
    PrecisionSetting,
    check_precision,
    choose_precision,
    encode_in,
    runs_packed,
)
from newaconf.model.transformers_folder import names_ctc
from newaconf.model.weights import hash_weights, read_weights, write_weights
from newaconf.model.whisper import Whisper
