"""What a model folder holds besides the network: its language model, its scores and its model card."""

from newaconf.card.facts import (
    CARD_FILE,
    HUB_ID,
    LANGUAGE,
    LICENSE,
    LM_FILES,
    README_FILE,
    BundledLm,
    Card,
    Score,
    Split,
    read_card,
)
from newaconf.card.files import CARD_FILES, card_files, copy_without_comments, own_files
from newaconf.card.readme import Readme, license_in, render
