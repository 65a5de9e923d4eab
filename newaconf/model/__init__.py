"""The network, its configuration and its folder on disk."""
