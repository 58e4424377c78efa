"""Copies the ops that a run needs out of a graph or a function, which stays as it is."""
