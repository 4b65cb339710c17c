"""Limits and closed forms, for choosing a system before building it."""
