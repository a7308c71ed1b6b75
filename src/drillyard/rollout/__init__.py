"""Playing many episodes at once."""
