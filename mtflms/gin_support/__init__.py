"""Loads, checks and saves Gin configs."""
