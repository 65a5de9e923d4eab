"""Reading audio."""
