"""Reads an optimized Step into the planner's Program."""
