"""One iteration of each algorithm, as a pure step on a small state."""
