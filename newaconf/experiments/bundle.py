"""Finishing a model folder: its language model, and the scores and other facts for its card."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

from newaconf.card import HUB_ID, LANGUAGE, LICENSE, BundledLm, Card, Score, Split, read_card
from newaconf.data import overlapping_record, read_transcribed
from newaconf.experiments.stages import Stage
from newaconf.inference import Lm, Recognizer, to_bundle
from newaconf.model import CONFIG_FILE, AcousticModel, CtcModel, family_of, load_model
from newaconf.scoring import Scores, score
from newaconf.utils.errors import UserError, require
from newaconf.utils.files import StrPath, check_writable

logger = logging.getLogger(__name__)

# The recipes' own corpora. Nothing says what language any other is in.
_CORPUS_LANGUAGES = {"ilprl-docse/Nwacha_Muna_A_Newari_ASR_Dataset": "new", "openslr43": "ne"}


def bundle(
    model: StrPath,
    *,
    lm: Lm = None,
    dev: StrPath | None = None,
    test: StrPath | None = None,
    language: str | Sequence[str] = (),
    license: str | None = None,
    base_model: str | None = None,
    base_license: str | None = None,
    device: str | None = None,
    overwrite: bool = False,
) -> Card:
    """Add a language model, scores or other facts to a model folder, and write its card again.

    What is left out stays as it is.

    Args:
        model: The model folder, which is changed in place.
        lm: An ARPA file to copy into it, with the settings that `tune` chose. False deletes its own.
        dev: A manifest on which to score the model, greedily and with its language model.
        test: Another. Clips that the model was trained on are left out of both.
        language: The ISO 639 code of the language that it transcribes, or several.
        license: The Hub's name for its licence, such as "cc-by-nc-4.0".
        base_model: The Hub id of the model that it was trained from, if that was given as a local path.
        base_license: The licence of that model.
        device: Where to score the model. The default is the best at hand.
        overwrite: Whether the language model that the folder holds may be replaced or deleted.
    """
    require(
        not isinstance(model, Recognizer), "Give the model's folder, which its `save` writes and returns."
    )
    folder, languages = Path(model), [language] if isinstance(language, str) else list(language)
    require(family_of(folder), f"{folder} is not a model folder. `newaconf convert` makes one.")
    check_writable(folder / CONFIG_FILE, overwrite=True)
    _check_form(languages, LANGUAGE, "an ISO 639 code of two or three small letters, such as ne or new")
    _check_form([license, base_license], LICENSE, "the Hub's name for a licence, such as cc-by-nc-4.0")
    _check_form([base_model], HUB_ID, "a Hub id, such as facebook/w2v-bert-2.0")
    require(
        not (base_model and Path(base_model).exists()),
        f"{base_model} is a path here, and a card names none. Give the base model's Hub id.",
    )

    asr = Recognizer(_load(folder), device, "reference")
    card = asr.model.card
    card = replace(card, languages=languages or card.languages, license=license or card.license)
    if base_model or base_license:
        base_model = base_model or next(iter(card.based_on), None)
        if base_model is None:
            raise UserError("The card has no base model for that licence. Give --base-model too.")
        others = {name: each for name, each in card.based_on.items() if name != base_model}
        card = replace(card, based_on={base_model: base_license or card.based_on.get(base_model), **others})

    if lm is False:
        require(
            overwrite or not card.lm,
            f"--no-lm deletes the language model of {folder}, and its tuned settings. "
            "If you mean that, give --overwrite too.",
        )
        card = card.with_lm(None)
    elif lm and lm is not True:
        search = asr.beam_search(lm)  # One that does not suit the model is refused here.
        bundled = to_bundle(search.model, lm, search.head)
        require(
            overwrite or not _holds_another(folder, bundled),
            f"{folder} holds another language model. Replace it with --overwrite.",
        )
        if search.head not in bundled.settings:
            logger.warning("%s is not tuned for this model. Run `newaconf tune`, and bundle it again.", lm)
        card = card.with_lm(bundled)

    asr.model.card = card
    for split, manifest in zip(get_args(Split), (dev, test), strict=True):
        if manifest:
            kept = [each for each in card.scores if each.split != split]
            card = replace(card, scores=_in_order([*kept, *_measure(asr, split, Path(manifest))]))
    return _save(asr.model, card, folder)


def bundle_decoded(
    exp_dir: Path, folder: Path, greedy: Path | None, fused: Path | None, lm: Path | None, *, overwrite: bool
) -> None:
    """`bundle` for a recipe, which has already transcribed dev and test into `greedy` and `fused`.

    The folder gets `lm` unless that does worse on dev than greedy decoding.
    """
    model = _load(folder)
    card = model.card
    if not card.languages and (language := _CORPUS_LANGUAGES.get(Stage(exp_dir, "0").recorded("corpus"))):
        card = replace(card, languages=[language])
    if greedy:
        scores = _in_order(list(_read_scores(greedy, model, with_lm=False)))
        if scores != [each for each in card.scores if not each.with_lm]:  # Or else the clips are the same.
            card = replace(card, scores=scores)
    if fused and lm:
        scores = [*(each for each in card.scores if not each.with_lm), *_read_scores(fused, model, True)]
        on_dev = [each for each in scores if each.split == "dev"]
        best = min(on_dev, key=lambda each: (each.cer, each.wer or 0, not each.with_lm), default=None)
        if best and best.with_lm:
            ctc_model = model.as_a(CtcModel, "--lm")
            bundled = to_bundle(ctc_model, lm, next(each for each in ctc_model.heads if each == best.head))
            if overwrite or not _holds_another(folder, bundled):
                card = replace(card, lm=bundled, scores=_in_order(scores))
            else:
                logger.warning(
                    "%s keeps the language model that it has. --overwrite true replaces it.", folder
                )
        else:
            logger.warning("%s does not help on dev, so it is not bundled with the model.", lm)
            card = card.with_lm(None) if overwrite else card
    _save(model, card, folder)


def _check_form(values: Sequence[str | None], pattern: str, form: str) -> None:
    for value in values:
        require(value is None or re.fullmatch(pattern, value), f"'{value}' is not {form}.")


def _load(folder: Path) -> AcousticModel:
    """Load the model, with a card that holds for its present weights."""
    model = load_model(folder)
    model.require_trained()
    weights = model.fingerprint()
    model.card = replace(model.card.for_weights(lambda: weights), weights=weights)
    return model


def _save(model: AcousticModel, card: Card, folder: Path) -> Card:
    model.card = card
    model.save_card(folder)
    logger.info("%s now decodes %s.", folder, "with its language model" if card.lm else "greedily")
    return read_card(folder)


def _holds_another(folder: Path, lm: BundledLm) -> bool:
    own = read_card(folder).lm
    return own is not None and own.sha256 != lm.sha256 and own.is_intact


def _measure(asr: Recognizer, split: Split, manifest: Path) -> Iterator[Score]:
    """Score the model as it decodes by default, and also greedily if it has a language model."""
    model, utterances = asr.model, read_transcribed(manifest, "score against")
    trained_on = overlapping_record([each.clip for each in utterances], model.trained_on)
    new = [each for each, is_trained_on in zip(utterances, trained_on, strict=True) if not is_trained_on]
    require(new, f"The model was trained on all of {manifest}. Give --{split} speech that is new to it.")
    if any(trained_on):
        logger.warning(
            "Leaving out the %d clips of %s that the model was trained on.", sum(trained_on), manifest
        )

    own = model.card.lm
    for with_lm in (False, True) if own else (False,):
        transcripts = asr.transcribe([each.clip for each in new], lm=with_lm)
        failed = sum(each.error is not None for each in transcripts)
        require(failed < len(new), f"No clip of {manifest} can be read.")
        scores = score([each.text for each in new], [each.text for each in transcripts])
        head = own.head if own and with_lm else model.default_head
        yield _card_score(replace(scores, failed=failed), split, head, with_lm)


def _read_scores(decoded: Path, model: AcousticModel, with_lm: bool) -> Iterator[Score]:
    """Each head's transcripts are in a folder of its name, or else the default head's are in `decoded`."""
    folders = {head: decoded / head for head in model.heads if (decoded / head).is_dir()}
    for head, folder in (folders or {model.default_head: decoded}).items():
        for split in get_args(Split):
            scores = score(folder / f"{split}.jsonl")
            if not scores.only_trained_on:
                yield _card_score(scores, split, head, with_lm)


def _card_score(scores: Scores, split: Split, head: str, with_lm: bool) -> Score:
    return Score(split, head, with_lm, scores.cer, scores.wer, scores.utterances, scores.failed)


def _in_order(scores: list[Score]) -> list[Score]:
    return sorted(scores, key=lambda each: (each.split, each.head, each.with_lm))
