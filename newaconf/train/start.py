"""The model that a run starts from."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from newaconf.errors import first_few
from newaconf.model.base import AcousticModel, CtcModel
from newaconf.model.config import Head, ModelConfig
from newaconf.model.network import Model
from newaconf.model.whisper import Whisper
from newaconf.settings import require
from newaconf.text.normalise import normalise
from newaconf.text.tokenizer import Tokenizer, train_tokenizer, warn_of_foreign_characters
from newaconf.train.config import TrainConfig
from newaconf.train.ctc_task import CtcTask
from newaconf.train.task import Task
from newaconf.train.whisper_task import WhisperTask

logger = logging.getLogger(__name__)

_HEADS: dict[str, list[Head]] = {"ctc": ["ctc"], "rnnt": ["rnnt"], "hybrid": ["ctc", "rnnt"]}
# The tasks of families that are not a `CtcModel`. These keep their own tokenizers.
_OWN_TASKS: dict[type[AcousticModel], type[Task]] = {Whisper: WhisperTask}


def starting_task(
    texts: Sequence[str], config: TrainConfig, pretrained: AcousticModel | None, tokenizer_path: Path | None
) -> Task:
    if pretrained and (own_task := _OWN_TASKS.get(type(pretrained))):
        require(not tokenizer_path, f"A {pretrained.NAME} keeps its own tokenizer. Leave --tokenizer out.")
        return own_task(pretrained, config)
    require(config.whisper_seconds is None, "'whisper_seconds' needs a Whisper as --init. Remove it.")
    require(
        bool(pretrained) or not config.freeze.encoder, "A frozen encoder needs a trained one. Give --init."
    )
    start = pretrained.as_a(CtcModel, "Training") if pretrained else None
    return CtcTask(starting_model(texts, config, start, tokenizer_path), config)


def starting_model(
    texts: Sequence[str], config: TrainConfig, pretrained: CtcModel | None, tokenizer_path: Path | None
) -> CtcModel:
    """A new or pretrained model whose tokenizer can spell all the training `texts`."""
    targets = [normalise(text, keep_punctuation=config.text.keep_punctuation) for text in texts]
    warn_of_foreign_characters(targets)
    if pretrained and pretrained.heads and (config.keep_tokenizer or not tokenizer_path):
        if tokenizer_path:
            logger.warning("Not using %s: keep_tokenizer keeps the pretrained model's own.", tokenizer_path)
        chosen = pretrained.tokenizer
    elif tokenizer_path:
        chosen = Tokenizer.load(tokenizer_path)
    else:
        chosen = train_tokenizer(targets, kind=config.tokenizer_type)
    tokenizer = chosen.covering(targets)
    if added := tokenizer.pieces[len(chosen) :]:
        logger.info("Added the characters that the tokenizer lacked: %s.", first_few(added, 20))

    heads: Sequence[Head] = (
        _HEADS[config.head] if config.head else (pretrained and pretrained.heads) or ["ctc"]
    )
    torch.manual_seed(config.seed)
    if not pretrained:
        shape = ModelConfig(config.frontend, config.encoder).trained(config.text, heads, config.transducer)
        return Model.untrained(shape, tokenizer)
    if pretrained.danda_head:
        logger.warning(
            "Dropping the danda head, since its encoder will change. `newaconf danda` fits a new one."
        )
    return pretrained.adapted(tokenizer, config.text, heads, config.transducer)
