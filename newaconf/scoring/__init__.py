"""Text in, figures out: error rates, their significance, and the analysis of errors."""

from newaconf.scoring.analysis import Analysis
from newaconf.scoring.corrections import CorrectionScores, RecordingScores
from newaconf.scoring.error_kinds import classify_errors, read_function_words
from newaconf.scoring.rates import Scores, read_scored_rows, score, score_rows
from newaconf.scoring.significance import (
    CONFIDENCE,
    METRICS,
    RESAMPLES,
    SEED,
    UtteranceErrors,
    bootstrap_interval,
    holm_adjusted,
    paired_p_value,
)
from newaconf.scoring.word_alignment import TokenPair, align_tokens
