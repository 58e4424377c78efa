"""Where the work will run, and where it did run."""
