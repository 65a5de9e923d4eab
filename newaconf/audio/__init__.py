"""Reading audio, and cutting it at pauses."""
