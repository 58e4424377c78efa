"""Records a few training steps with and without mtflms, and compares the records."""
