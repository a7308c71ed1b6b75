"""Commands that are not trusted."""
