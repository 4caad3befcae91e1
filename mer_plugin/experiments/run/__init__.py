"""Training, comparing and reporting: the command itself."""
