"""Readers of the files that users bring, and samplers of episodes."""
