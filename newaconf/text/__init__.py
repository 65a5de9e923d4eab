"""Devanagari normalisation and the tokenizer."""
