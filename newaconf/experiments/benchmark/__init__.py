"""Kriti's benchmark protocol for any set of systems. `protocol` holds the steps in order."""
