"""Measured against predicted error, and the verdict on each estimate."""
