"""T5's own command, off TPU, on a user's tables."""
