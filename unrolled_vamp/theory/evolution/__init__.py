"""State evolution, by running a network's own layers on a model of an infinitely large problem.

The entries of a long signal are represented by weighted samples, called particles (``signals``).
The random matrix is replaced by an operator that acts on particles as the matrix would in the
limit (``stand_in`` and ``rotation``). The denoiser's averages come from quadrature where it is
separable (``limit`` and ``quadrature``). ``driver`` runs the layers once in this setting, and
``recursion`` chooses which runs a prediction needs.
"""
