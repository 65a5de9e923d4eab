"""Reading NeMo checkpoints without NeMo."""
