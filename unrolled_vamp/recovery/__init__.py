"""Recovery that needs only A and y, and says how good its answer is."""
