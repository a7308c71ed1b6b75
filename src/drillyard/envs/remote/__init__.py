"""Environments that another program serves."""
