"""The orthogonal, symmetric and rectangular recursions, of which AMP and VAMP are special cases."""
