"""Adds a plan's copies, repeats and edges to the Step that was read."""
