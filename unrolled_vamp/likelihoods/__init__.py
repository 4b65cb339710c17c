"""Output channels p(y | z): how each measurement y comes from its entry of z = A x."""
