"""Distances between tasks, on one rank or several."""
