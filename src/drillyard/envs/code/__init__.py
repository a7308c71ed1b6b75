"""Code repair: read the failing tests, and fix the Python."""
