"""Checkpoints, exported programs and users' files."""
