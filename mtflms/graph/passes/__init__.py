"""Each file takes a Step and returns one with the same results. `pipeline/prepare.py` has their order."""
