"""Runs a user's program in this process, with a quiet log, progress, and a report of any failure."""
