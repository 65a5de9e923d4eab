"""Bring the training folders that earlier releases wrote up to date, so that their runs can resume.

All knowledge of earlier runs is here, and the rest of the package sees only the current format.

- The first runs recorded neither their defaults nor their number of processes.
- Format 1 had one text normalisation, and never replaced a pretrained model's tokenizer by itself.
- `optimiser.head_warmup` and `optimiser.layer_decay` have been removed. Each of them divided the weights
  among several parameter groups, which shows in the optimizers' saved state.
"""

import logging
from collections import defaultdict
from collections.abc import Hashable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from newaconf.model import AcousticModel, from_format_1
from newaconf.utils.errors import UserError

logger = logging.getLogger(__name__)

RUN_FORMAT_VERSION = 2

_REMOVED_OPTIMIZER_SETTINGS = ("head_warmup", "layer_decay")
# When fine-tuning, the first runs had TrainConfig's own defaults. From scratch, they had these.
_FIRST_SCRATCH_DEFAULTS = {
    "intermediate_ctc_weight": 0.3,
    "optimiser": {"name": "muon", "learning_rate": 3e-3, "weight_decay": 1e-2},
    "encoder": {
        "layers": 6,
        "width": 96,
        "kernel_size": 15,
        "subsampling_channels": 32,
        "scale_input": False,
    },
}


def migrate_run(stored: Mapping[str, Any], path: Path) -> dict[str, dict[str, Any]]:
    """Return the `settings`, `defaults` and `inputs` of the `run.json` at `path`, in the current format."""
    version = stored.get("format_version")
    if version not in (1, RUN_FORMAT_VERSION):
        raise UserError(f"{path} was not written by this release or an earlier one.")
    parts = (stored.get("settings"), stored.get("defaults", {}), stored.get("inputs"))
    if not all(isinstance(part, dict) for part in parts):
        raise UserError(f"{path} is damaged. Copy it again, or train in a new folder.")

    inputs = dict(stored["inputs"])  # In their own order, since a run that starts again writes them anew.
    inputs.setdefault("number of processes", 1)
    first_defaults = {} if inputs.get("pretrained model") else _FIRST_SCRATCH_DEFAULTS
    return {
        "settings": _migrate_settings(stored["settings"], version),
        "defaults": _migrate_settings(stored.get("defaults", first_defaults), version),
        "inputs": inputs,
    }


def _migrate_settings(stored: Mapping[str, Any], version: int) -> dict[str, Any]:
    values = {"replace_foreign_tokenizer": False} | from_format_1(stored) if version == 1 else dict(stored)
    if isinstance(section := values.get("optimiser"), dict):
        values["optimiser"] = {key: section[key] for key in section if key not in _REMOVED_OPTIMIZER_SETTINGS}
    return values


def refuse_removed_settings(values: Mapping[str, Any], source: str) -> None:
    """Refuse a user's YAML file or `--set` that names a setting which no longer exists."""
    section = values.get("optimiser")
    for key in _REMOVED_OPTIMIZER_SETTINGS:
        if isinstance(section, dict) and key in section:
            raise UserError(
                f"{source}: 'optimiser.{key}' no longer exists. Remove it. "
                "A run that began with it resumes without it."
            )


def migrate_optimizer_states(
    states: list[dict[str, Any]], optimizers: list[Optimizer], model: AcousticModel
) -> list[dict[str, Any]]:
    """Return the saved state of each optimizer, arranged in the parameter groups that it has now."""
    saved_counts = [len(state["param_groups"]) for state in states]
    if saved_counts == [len(optimizer.param_groups) for optimizer in optimizers]:
        return states

    # head_warmup set the whole encoder apart from the heads, and layer_decay each part of it.
    parts = [nn.ModuleList(model.parts.stem), *model.parts.layers]
    part_of = {weight: number for number, part in enumerate(parts) for weight in part.parameters()}
    for setting, labels in (("head_warmup", dict.fromkeys(part_of, 0)), ("layer_decay", part_of)):
        groups = [_split_groups(optimizer, model, labels) for optimizer in optimizers]
        if saved_counts == list(map(len, groups)):
            logger.warning("This run goes on without 'optimiser.%s', which no longer exists.", setting)
            return list(map(_regroup, states, groups, optimizers))
    return states


def _split_groups(
    optimizer: Optimizer, model: AcousticModel, labels: Mapping[nn.Parameter, int]
) -> list[list[Tensor]]:
    """Return the groups that `optimizer` had when weights with different `labels` were kept apart."""
    group_of = {
        weight: number for number, group in enumerate(optimizer.param_groups) for weight in group["params"]
    }
    groups: dict[Hashable, list[Tensor]] = defaultdict(list)
    for weight in model.parameters():
        if weight in group_of:
            groups[group_of[weight], labels.get(weight)].append(weight)
    return list(groups.values())


def _regroup(
    saved: Mapping[str, Any], saved_groups: list[list[Tensor]], optimizer: Optimizer
) -> dict[str, Any]:
    """Renumber a saved state. An optimizer numbers its weights in the order of its groups."""
    weights = chain.from_iterable(group["params"] for group in optimizer.param_groups)
    number_of = {weight: number for number, weight in enumerate(weights)}
    saved_order = list(chain.from_iterable(saved_groups))
    state = {number_of[saved_order[number]]: moments for number, moments in saved["state"].items()}
    return optimizer.state_dict() | {"state": state}
