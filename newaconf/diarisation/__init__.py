"""Who speaks when: from the voices on one microphone, from a microphone for each, or from an RTTM file."""

from newaconf.diarisation.encoder import INSTALL_ENCODER, voice_encoder_at_hand
from newaconf.diarisation.speakers import Speakers
from newaconf.diarisation.voices import MAX_SPEAKERS
