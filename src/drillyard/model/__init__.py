"""A language model on the token forest."""
