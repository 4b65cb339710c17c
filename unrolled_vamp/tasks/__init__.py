"""Whole jobs. Each folder holds all that is its own."""
