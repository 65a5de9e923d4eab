"""Choosing the precision in which a model transcribes, and encoding a batch in it."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor

from newaconf.model.base import AcousticModel
from newaconf.model.low_precision import HAS_INT8, Precision, int8_works, use_precision
from newaconf.model.padding import Encoded, pad
from newaconf.utils.errors import require

PrecisionSetting = Literal["auto", "reference", Precision]


def choose_precision(model: AcousticModel, setting: PrecisionSetting) -> Precision:
    """The precision that a setting stands for, with this model on its present device."""
    check_precision(setting)
    if setting == "auto":
        return model.quickest_precision
    if setting == "reference":
        return model.reference_precision
    if setting == "int8":
        is_x86 = HAS_INT8 and model.device.type == "cpu"
        require(is_x86, "The precision int8 needs --device cpu and an x86 processor. Use auto, fp32 or bf16.")
        require(int8_works(), "The precision int8 does not work in this version of torch or numba. Use fp32.")
    return setting


def check_precision(setting: str) -> None:
    names = get_args(PrecisionSetting)
    require(setting in names, f"The precision must be one of {', '.join(names)}, not '{setting}'.")


def runs_packed(model: AcousticModel, precision: Precision) -> bool:
    """Whether the model packs its batches. A clip's result is then its own only on a single thread."""
    return precision == "int8" and model.packs_in_int8


def encode_in(precision: Precision, model: AcousticModel, clips: Sequence[Tensor]) -> Encoded:
    """Encode clips, each [samples], as one batch.

    In fp32, a batch changes a clip's values by about 1e-6. Rounding them to fewer bits would magnify that
    until it changed letters, so on a CPU each clip is then encoded alone, unless the model packs them.
    """
    with use_precision(precision):
        if precision == "fp32" or model.device.type != "cpu" or runs_packed(model, precision):
            return model(*pad(clips, model.device))
        each_alone: list[Encoded] = [model(*pad([clip], model.device)) for clip in clips]
    frames, _ = pad([each.frames[0] for each in each_alone], model.device)
    intermediate, _ = pad([each.intermediate[0] for each in each_alone], model.device)
    return Encoded(frames, torch.cat([each.lengths for each in each_alone]), intermediate)
