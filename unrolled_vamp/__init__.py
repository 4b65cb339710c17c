"""Recover x from y = A x + w with AMP and VAMP as torch layers, classical or learned."""

import lazy_loader

# The public names are in __init__.pyi. Each is imported on first use, so that the command line's
# help needs no torch and inference needs no Lightning.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
