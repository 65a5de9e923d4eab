"""Corpora as they are published or kept: a module for each layout, and `source` to tell them apart."""
