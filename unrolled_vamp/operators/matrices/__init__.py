"""Operators given by their entries."""
