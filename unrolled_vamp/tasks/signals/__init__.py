"""Priors and networks for a user's own one-dimensional signals."""
