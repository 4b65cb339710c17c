"""Detecting symbols sent over many antennas, and measuring how well."""
