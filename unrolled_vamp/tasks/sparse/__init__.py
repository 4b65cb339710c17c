"""Sparse recovery that needs only A and y."""
