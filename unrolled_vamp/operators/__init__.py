"""The matrix A with its LMMSE solve."""
