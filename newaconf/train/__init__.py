"""Training, from scratch or from a model."""
