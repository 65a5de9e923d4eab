"""N-gram language models: their text, their estimation and their ARPA files.

`query.py`, which scores words during a search, is outside this face because it loads torch.
"""

from newaconf.lm.arpa import read_arpa
from newaconf.lm.cache import Arrays, cached_arrays
from newaconf.lm.corpus import HeldOutText, gather_sentences
from newaconf.lm.ngrams import END_ID, SPECIAL_UNITS, UNKNOWN_ID, NGrams, measure_perplexity
