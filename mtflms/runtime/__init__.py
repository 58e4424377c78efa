"""Runs planned steps, checks the first, reports, and recovers when a card has less room than planned."""
