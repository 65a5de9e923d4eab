"""The model that a run starts from."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from newaconf.errors import first_few
from newaconf.model.config import ModelConfig
from newaconf.model.network import Model
from newaconf.model.whisper import Whisper
from newaconf.settings import require
from newaconf.text.normalise import normalise
from newaconf.text.tokenizer import Tokenizer, train_tokenizer, warn_of_foreign_characters
from newaconf.train.config import TrainConfig
from newaconf.train.conformer_learner import ConformerLearner
from newaconf.train.learner import Learner
from newaconf.train.transfer import transfer
from newaconf.train.whisper_learner import WhisperLearner

logger = logging.getLogger(__name__)

_MAX_PARAMETERS = 2_000_000_000


def starting_learner(
    texts: Sequence[str], config: TrainConfig, pretrained: Model | Whisper | None, tokenizer_path: Path | None
) -> Learner:
    if isinstance(pretrained, Whisper):
        require(tokenizer_path is None, "A Whisper keeps its own tokenizer. Leave --tokenizer out.")
        return WhisperLearner(pretrained, config)
    require(config.whisper_seconds is None, "'whisper_seconds' needs a Whisper as --init. Remove it.")
    require(
        bool(pretrained) or not config.freeze.encoder, "A frozen encoder needs a trained one. Give --init."
    )
    return ConformerLearner(starting_model(texts, config, pretrained, tokenizer_path), config)


def starting_model(
    texts: Sequence[str], config: TrainConfig, pretrained: Model | None, tokenizer_path: Path | None
) -> Model:
    """A new or pretrained model whose tokenizer can spell all the training `texts`."""
    targets = [normalise(text, keep_punctuation=config.text.keep_punctuation) for text in texts]
    warn_of_foreign_characters(targets)
    if pretrained and (config.keep_tokenizer or not tokenizer_path):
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

    shape = _as_trained(
        pretrained.config if pretrained else ModelConfig(config.frontend, config.encoder), config
    )
    size = Model.outline(shape, tokenizer, "This run").parameter_count()
    require(
        size <= _MAX_PARAMETERS,
        f"The model would have {size:,} parameters, and the most is {_MAX_PARAMETERS:,}. Lower its widths.",
    )
    torch.manual_seed(config.seed)
    if not pretrained:
        return Model(shape, tokenizer)
    if pretrained.danda_head:
        logger.warning(
            "Dropping the danda head, since its encoder will change. `newaconf danda` fits a new one."
        )
    return transfer(pretrained, shape, tokenizer)


def _as_trained(model: ModelConfig, config: TrainConfig) -> ModelConfig:
    """Only the heads that are trained are kept: any other would no longer fit the encoder."""
    heads = (
        model.heads if config.head is None else ["ctc", "rnnt"] if config.head == "hybrid" else [config.head]
    )
    return replace(
        model,
        text=config.text,
        ctc="ctc" in heads,
        transducer=replace(model.transducer or config.transducer, start="zeros") if "rnnt" in heads else None,
        default_head="rnnt" if "rnnt" in heads else "ctc",
        danda_threshold=None,
    )
