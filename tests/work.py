"""Measures work by counting, so that a test of how it grows does not depend on the machine."""

import sys


def lines_run(function, *args):
    """The number of lines of Python that a call runs, each turn of a loop or a comprehension included."""
    count, before = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        function(*args)
    finally:
        sys.settrace(before)
    return count
