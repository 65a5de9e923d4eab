"""Fitting a danda head to a model whose encoder stays as it is."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from newaconf.audio import AudioError
from newaconf.data import Utterance, overlapping, read_manifest
from newaconf.inference import Recognizer, as_recognizer
from newaconf.model import DANDA, ConformerModel, pool_statistics
from newaconf.text import normalise
from newaconf.utils.errors import UserError
from newaconf.utils.files import StrPath

_DOUBLE_DANDA = "॥"
_MAX_ITERATIONS = 500


@dataclass(frozen=True)
class DandaFit:
    """The threshold of a new danda head, and how many dev clips end wrongly with the head and without."""

    threshold: float
    dev_clips: int
    dev_errors: int
    dev_errors_without_head: int
    failed_clips: int


def fit_danda(
    model: StrPath | Recognizer,
    train: StrPath,
    dev: StrPath,
    out: StrPath,
    *,
    language: str | None = None,
    device: str | None = None,
    overwrite: bool = False,
) -> DandaFit:
    """Write to the folder `out` a copy of `model` with a head that ends whole sentences with a danda.

    A clip's label is whether its transcript ends in a danda. The threshold is chosen on `dev`.
    """
    recognizer = as_recognizer(model, language=language, device=device)
    conformer = recognizer.model.as_a(ConformerModel, "A danda head")
    train_utterances, dev_utterances = read_manifest(Path(train)), read_manifest(Path(dev))
    _labels(train_utterances, train)  # Fail before any encoding.
    _labels(dev_utterances, dev)
    if any(overlapping([each.clip for each in train_utterances], [each.clip for each in dev_utterances])):
        raise UserError(f"{train} shares audio with {dev}. Take those clips out of one of them.")

    features, labels = _features_and_labels(recognizer, train_utterances, train)
    dev_features, dev_labels = _features_and_labels(recognizer, dev_utterances, dev)
    weight, bias = balanced_logistic_regression(features, labels)
    probabilities = (dev_features @ weight + bias).sigmoid()
    threshold = best_threshold(probabilities, dev_labels)

    weights = {name: tensor.cpu() for name, tensor in conformer.state_dict().items()}
    weights |= {"danda_head.weight": weight[None], "danda_head.bias": bias}
    config = replace(conformer.config, danda_threshold=threshold)
    fitted = ConformerModel.from_weights(config, conformer.tokenizer, weights, "the model")
    fitted.trained_on = conformer.trained_on
    # The head changes the scores, but not the search.
    card = conformer.card.for_weights(conformer.fingerprint)
    fitted.card = replace(card, weights=fitted.fingerprint(), scores=[])
    fitted.save(out, overwrite=overwrite)
    return DandaFit(
        threshold,
        dev_clips=len(dev_labels),
        dev_errors=int(((probabilities >= threshold) != dev_labels).sum()),
        dev_errors_without_head=int(dev_labels.sum()),
        failed_clips=len(train_utterances) - len(labels) + len(dev_utterances) - len(dev_labels),
    )


def _labels(utterances: list[Utterance], manifest: StrPath) -> Tensor:
    """Return whether each transcript ends in a danda, and refuse them unless there are both kinds."""
    texts = (normalise(each.text, keep_punctuation=True) for each in utterances)
    labels = [text.endswith((DANDA, _DOUBLE_DANDA)) for text in texts]
    if len(set(labels)) < 2:
        raise UserError(
            f"{manifest}: {sum(labels)} of {len(labels)} usable transcripts end in a danda. "
            "A danda head needs some that do and some that do not."
        )
    return torch.tensor(labels)


def _features_and_labels(
    recognizer: Recognizer, utterances: list[Utterance], manifest: StrPath
) -> tuple[Tensor, Tensor]:
    """Return float64 features [clips, 2 * width] and labels [clips], of the clips that can be read."""
    clips = [each.clip for each in utterances]
    results = recognizer.map_encoded(clips, lambda encoded: list(pool_statistics(encoded).cpu()))
    features, usable = [], []
    for utterance, result in zip(utterances, results, strict=True):
        if not isinstance(result, AudioError):
            features.append(result)
            usable.append(utterance)
    labels = _labels(usable, manifest)
    return torch.stack(features).double(), labels


def balanced_logistic_regression(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights [features] and bias [1] that fit boolean `labels`, with both classes weighing alike.

    The penalty is half the squared weights of the standardised features.
    """
    mean, deviation = features.mean(0), features.std(0, correction=0).clamp(min=1e-6)
    standard = (features - mean) / deviation
    importance = len(labels) / (2 * torch.where(labels, labels.sum(), (~labels).sum()))
    weight = features.new_zeros(features.shape[1], requires_grad=True)
    bias = features.new_zeros(1, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=_MAX_ITERATIONS, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        logits = standard @ weight + bias
        losses = functional.binary_cross_entropy_with_logits(logits, labels.to(logits), reduction="none")
        loss = (importance * losses).sum() + weight.square().sum() / 2
        loss.backward()
        return loss

    optimizer.step(objective)
    unscaled = weight.detach() / deviation
    return unscaled, bias.detach() - unscaled @ mean


def best_threshold(probabilities: Tensor, labels: Tensor) -> float:
    """Return the threshold with the fewest errors. Of equals, that is the nearest to 0.5."""
    bounds = torch.cat((probabilities, probabilities.new_tensor([0, 1]))).unique()
    candidates = (bounds[:-1] + bounds[1:]) / 2
    missed = torch.searchsorted(probabilities[labels].sort().values, candidates)
    rightly_withheld = torch.searchsorted(probabilities[~labels].sort().values, candidates)
    errors = missed + (~labels).sum() - rightly_withheld
    return float(candidates[(errors + (candidates - 0.5).abs()).argmin()])
