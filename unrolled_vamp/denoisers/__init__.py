"""Estimators of x from r = x + noise that are not a prior's posterior mean."""
