"""The solvers that message passing is compared with."""
