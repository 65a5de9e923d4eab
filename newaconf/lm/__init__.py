"""N-gram language models: their text, their estimation and their ARPA files.

Outside this face are `query.py`, which scores words during a search and loads torch, and `arpa.py` and
`arpa_writer.py`, which load Arrow.
"""

from newaconf.lm.cache import Arrays, cached_arrays
from newaconf.lm.corpus import HeldOutText, gather_sentences
from newaconf.lm.ngrams import END_ID, SPECIAL_UNITS, UNKNOWN_ID, NGrams, measure_perplexity
