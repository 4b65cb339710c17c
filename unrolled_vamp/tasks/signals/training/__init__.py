"""Fitting and choosing a model for example signals."""
