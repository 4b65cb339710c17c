"""Compiling, freezing and exporting a network."""
