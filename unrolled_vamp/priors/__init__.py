"""Distributions of a signal's entries. Each also serves as its own denoiser."""
