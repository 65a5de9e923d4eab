"""From the output of the network to pieces."""
