"""The methods of a comparison: the public regularizers, and the baselines."""
