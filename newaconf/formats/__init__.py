"""Timed transcripts as other programs keep them: subtitles, ELAN and Praat."""
