"""Environments for other programs, over the network."""
