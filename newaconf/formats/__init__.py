"""Timed transcripts in other programs' formats (ELAN, Praat, subtitles), and the audio files they name."""

from newaconf.formats.elan import Eaf, open_blanks, tiers_to_eaf, to_eaf
from newaconf.formats.media import LinkedRecordings, MediaFile
from newaconf.formats.paths import (
    NO_FILE,
    PRAAT_OPENS,
    AudioFinder,
    PathSpeller,
    as_stored,
    closest_paths,
    files_under,
    fold_name,
    is_file,
    relative_path,
    shared_prefix_length,
    wav_first,
)
from newaconf.formats.rttm import Turn, read_rttm, rttm_name
from newaconf.formats.segments import (
    FOUND,
    HIT_COLUMNS,
    WORDS,
    Draft,
    DraftTier,
    Segment,
    Word,
    milliseconds,
    one_line,
)
from newaconf.formats.subtitles import spoken_lines, to_srt, to_vtt
from newaconf.formats.textgrid import read_textgrid, to_textgrid
from newaconf.formats.tiers import (
    BARE_LABEL,
    Tier,
    fill_phrases_from_words,
    list_tiers,
    match_tiers,
    transcript_tiers,
)
from newaconf.formats.word_lists import read_word_list
from newaconf.formats.writers import LIST_SUFFIXES, WRITERS, Writer, format_names
