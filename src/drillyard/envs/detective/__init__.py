"""A deduction game: question the suspects, read the evidence, and name the culprit."""
