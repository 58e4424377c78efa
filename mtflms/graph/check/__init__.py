"""Proves, on the graph that will run, that it does what the optimized step does, and within a bound.

It starts from the two graphs, and from nothing that the planner or `apply` worked out. They give it hints, namely
which node repeats which and which nodes stand in a row, and it verifies those. All that it shares with them is what
TensorFlow's ops mean, and how large the reader finds a tensor to be.
"""
