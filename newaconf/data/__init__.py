"""Manifests, corpus readers, splits, statistics and batching. `prepare` is in the module of its name."""

from newaconf.data.batching import shuffled_batches, sorted_batches
from newaconf.data.corpora.annotated import choose_tiers, is_annotated
from newaconf.data.corpora.entry import CorpusEntry
from newaconf.data.corpora.layouts import open_corpus
from newaconf.data.corpora.search_results import without_search_results
from newaconf.data.manifest import (
    DROPPED_SUFFIX,
    MANIFEST_SUFFIXES,
    SKIPPED,
    Utterance,
    audio_filepath,
    channel_field,
    check_manifest_output,
    check_prepare_finished,
    fingerprint,
    gather_utterances,
    is_manifest,
    read_manifest,
    read_rows,
    read_sentences,
    read_transcribed,
    row_clip,
    row_speaker,
    text_field,
    with_path_from,
)
from newaconf.data.overlap import overlapping, overlapping_record, record_clips
from newaconf.data.rows import parse_seconds
from newaconf.data.segment import segment_recordings
from newaconf.data.splits import hold_out, repeated_share
from newaconf.data.stats import describe, format_description, measure_in_threads, seconds_or_error
from newaconf.data.tokenizer import build_tokenizer
