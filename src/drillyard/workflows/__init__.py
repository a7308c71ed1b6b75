"""The verbs. Each reads from top to bottom."""
