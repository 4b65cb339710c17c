"""The one loop over layers, and the networks built on it."""
