"""The solver: one iteration of each algorithm as a pure step, its parts, and the loop over it."""
