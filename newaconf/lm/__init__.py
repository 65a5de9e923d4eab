"""N-gram language models: their text, estimation, ARPA files and tensor tables."""
