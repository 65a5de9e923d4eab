"""Audio in, transcripts out. `recognizer` has the one inference path, and `outputs` the files it fills."""

from newaconf.inference.batches import inference_mode, map_encoded, map_speech
from newaconf.inference.documents import Recording, find_recordings, is_eaf, names_a_folder, paths_in_folder
from newaconf.inference.inputs import OneClip, only_input
from newaconf.inference.ledger import LEDGER_FILE
from newaconf.inference.outputs import Transcription, transcribe
from newaconf.inference.recognizer import Recognizer, as_recognizer, load
from newaconf.inference.search import (
    Lm,
    Words,
    lm_path,
    load_tuned_settings,
    save_tuned_settings,
    to_bundle,
    tuning_path,
)
from newaconf.inference.sources import as_source
from newaconf.inference.stitching import fit_within, stitch
