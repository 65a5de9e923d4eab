"""Plots for a paper. Each returns a matplotlib Figure, or draws into the Axes that it is given as `ax`."""

from newaconf.plot.errors import confusions
from newaconf.plot.figure import to_png
from newaconf.plot.fonts import text_styles
from newaconf.plot.speech import spectrogram
from newaconf.plot.training import training_curves
