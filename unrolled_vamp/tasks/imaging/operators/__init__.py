"""Scanners and cameras as operators."""
