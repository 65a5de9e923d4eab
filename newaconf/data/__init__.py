"""Manifests, corpus readers, splits, statistics and batching."""
